"""Times a short round of sampling on probes, which have a few of the model's blocks, and counts it up to a step's.

A decoding pass may be one CUDA graph, in which no block can be timed. So a shallow and a deeper probe sample the same
round, and their difference is the time of the further blocks.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sapwood._console import warn
from sapwood._inference.engine import Engine
from sapwood._inference.replies import Reply, Request, SamplingParams, StopCriteria
from sapwood._kernels.compiling import Compiler
from sapwood._kernels.sampling import Distribution
from sapwood._models.spec import ModelSpec
from sapwood._parallel.mesh import Mesh
from sapwood._parallel.pipeline import Pipeline
from sapwood._plan.plan import Plan
from sapwood._setup.measuring.probes import Probe, deeper_probe_of, probe_of
from sapwood._setup.measuring.timeline import Timeline
from sapwood._training.round_engines import RoundEngines

_MAX_SECONDS = 8.0
_MAX_ROUND_SECONDS = 1.5  # as modelled, for the deeper probe
_MAX_NEW_TOKENS = 128
_MIN_NEW_TOKENS = 8
_MAX_EXTRA_BLOCKS = 12
_EXTRA_BLOCKS_OVER_HEAD = 2  # in FLOPs, so that their time stands out from the noise in the head's


class Round(NamedTuple):
    """What one device samples together."""

    prompts: list[list[int]]
    samples: int  # for each prompt
    new_tokens: float


ModelledSeconds = Callable[[Round], float]


def time_sampling(
    spec: ModelSpec, whole: Round, distribution: Distribution, modelled: ModelledSeconds, plan: Plan, mesh: Mesh
) -> float:
    """Returns the seconds in which the model would sample a round, without drafts. Every rank calls it.

    `modelled` sizes the round that is timed, and says how much longer the `whole` one takes.
    """
    assert plan.sampling
    total_blocks = len(spec.meta_model.blocks)
    shallow = probe_of(spec)
    deep = deeper_probe_of(spec, _extra_blocks(spec))
    depth = deep.spec.meta_model.flops().per_token(1) / spec.meta_model.flops().per_token(1)
    short = _shortened(whole, plan.sampling.rows, lambda candidate: depth * modelled(candidate))
    # Replies end at their limit alone, and a tokenizer is needed only to find stop strings.
    params = SamplingParams(StopCriteria(None), distribution, short.samples, tempers_log_probs=True)  # type: ignore[arg-type]

    # The later tokens show the cost of one more. The earlier ones also bear all that is done once in a round.
    timeline = Timeline(mesh.world)
    rounds = {name: _ProbeRound(name, probe, plan, mesh) for name, probe in (("shallow", shallow), ("deep", deep))}

    def sample() -> None:
        for probe_round in rounds.values():
            probe_round.run(short, params, timeline)

    seconds = timeline.medians(sample, _MAX_SECONDS)

    def for_all_blocks(half: str) -> float:
        deep_seconds = seconds[f"deep, {half}"]
        further_blocks = max(len(deep.counts) - len(shallow.counts), 1)
        per_block = max(deep_seconds - seconds[f"shallow, {half}"], 0) / further_blocks
        return deep_seconds + per_block * (total_blocks - len(deep.counts))

    def modelled_up_to(sampled: Round, new_tokens: float) -> float:
        return modelled(sampled._replace(new_tokens=new_tokens))

    earlier_tokens = rounds["deep"].earlier_tokens
    if earlier_tokens >= short.new_tokens:
        return for_all_blocks("earlier") * modelled(whole) / modelled(short)
    whole_earlier = modelled_up_to(whole, earlier_tokens)
    short_earlier = modelled_up_to(short, earlier_tokens)
    earlier = for_all_blocks("earlier") * whole_earlier / short_earlier
    later = for_all_blocks("later") * (modelled(whole) - whole_earlier) / (modelled(short) - short_earlier)
    return earlier + later


def _extra_blocks(spec: ModelSpec) -> int:
    """Returns how many more blocks the deeper probe has."""
    flops = spec.meta_model.flops()
    block_flops = statistics.mean(layer.per_node for layer in flops.layers)
    return min(math.ceil(_EXTRA_BLOCKS_OVER_HEAD * flops.head / block_flops), _MAX_EXTRA_BLOCKS)


def _shortened(whole: Round, max_rows: int, modelled: ModelledSeconds) -> Round:
    """Returns a round whose rows are all decoded together, with fewer tokens and then fewer prompts if it is slow."""
    samples = min(whole.samples, max_rows)
    short = Round(whole.prompts[: max_rows // samples], samples, min(whole.new_tokens, _MAX_NEW_TOKENS))
    while modelled(short) > _MAX_ROUND_SECONDS and short.new_tokens >= 2 * _MIN_NEW_TOKENS:
        short = short._replace(new_tokens=short.new_tokens // 2)
    while modelled(short) > _MAX_ROUND_SECONDS and len(short.prompts) > 1:
        short = short._replace(prompts=short.prompts[: len(short.prompts) // 2])
    return short


class _ProbeRound:
    """A probe in the layout that it would train in, from which engines sample as a run's do."""

    def __init__(self, name: str, probe: Probe, plan: Plan, mesh: Mesh) -> None:
        assert plan.sampling
        self._name = name
        self._plan = replace(plan.sampling, pass_overhead=0)  # drawn weights say nothing of how often drafts are right
        pipeline = Pipeline.build(probe.spec, probe.weights(plan, mesh.world.device), plan, mesh, Compiler(warn))
        self._engines = RoundEngines(probe.spec, pipeline)
        self.earlier_tokens = 0.0  # that a reply had when the last round's later half began

    def run(self, sampled: Round, params: SamplingParams, timeline: Timeline) -> None:
        """Samples a round, whose two halves are parts of the timeline."""
        timeline.begin(f"{self._name}, earlier")
        with self._engines.open(self._plan) as engine:
            replies = _queue(engine, sampled, params)
            while engine.has_work and min(len(reply.tokens) for reply in replies) < sampled.new_tokens / 2:
                engine.step()
            self.earlier_tokens = statistics.mean(len(reply.tokens) for reply in replies)
            timeline.begin(f"{self._name}, later")
            while engine.has_work:
                engine.step()
            timeline.begin(f"{self._name}, earlier")


def _queue(engine: Engine, sampled: Round, params: SamplingParams) -> list[Reply]:
    """Gives an engine a round's requests, and returns the replies that it will fill in."""
    replies = []
    for row, prompt in enumerate(sorted(sampled.prompts)):
        replies += engine.add(Request(prompt, int(sampled.new_tokens), row), params)
    return replies
