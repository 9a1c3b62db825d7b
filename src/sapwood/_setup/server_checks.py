"""Checks that `grpo.server` can sample for a run: before any weights load, and then against the run's own log-probs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch

from sapwood._config.schema import Config
from sapwood._console import say
from sapwood._data.batching.batches import Batch
from sapwood._data.examples import Example
from sapwood._errors import Refused
from sapwood._forest import Array
from sapwood._hashing import seed_of
from sapwood._inference.chat_client import RequestRefused, ServerFailed
from sapwood._inference.remote_engine import sample_reply
from sapwood._inference.remote_server import RemoteAdapter
from sapwood._inference.replies import Request, StopCriteria
from sapwood._kernels.matmul import local
from sapwood._models.spec import ModelSpec
from sapwood._setup.run_setup import RunSetup
from sapwood._setup.served_adapters import ServedAdapters, connect
from sapwood._training.runner import ModelRunner

MAX_MISMATCH = 0.1  # the mean distance between the server's log-probs and the run's, of which bf16 explains less
_PROMPTS = 4
_SAMPLES = 2  # for each prompt
_REPLY_TOKENS = 32
# An adapter starts as zero, so a server that ignores it shows that only with one that moves the log-probs this far.
_TRIAL_EFFECT = 5 * MAX_MISMATCH
_FIRST_NOISE = 1e-3
_MAX_TRIES_AT_NOISE = 12


def check_server(setup: RunSetup, max_length: int, run_folder: Path) -> None:
    """Refuses settings that a server can't honour, and a server that can't load an adapter and sample from it.

    Only the first rank calls it, and it loads no weights. `max_length` is the most tokens that an episode may have.
    """
    config = setup.config
    assert config.grpo and config.grpo.server
    spec = setup.model.spec
    check_server_settings(config, spec)
    with connect(config.grpo.server) as server:
        adapters = ServedAdapters(server, spec, run_folder)
        adapters.remove_leftovers()
        longest_prompt = max(dataset.totals.longest for dataset in setup.data.whole)
        needed = min(longest_prompt + config.training_max_new_tokens, max_length)
        context = adapters.listing.context
        if isinstance(context, int) and context < needed:
            raise Refused(
                f"grpo.server takes {context:,} tokens, and a prompt with its reply may have {needed:,}. "
                f"Give it more (in vLLM, --max-model-len), or set data.max_length={context}."
            )
        adapter = adapters.write({name: torch.zeros(shape) for name, shape in spec.trainable_shapes.items()}, 0)
        try:
            _sample(setup, adapters, adapter, max_new_tokens=1)
        finally:
            adapters.remove(adapter)


def check_server_settings(config: Config, spec: ModelSpec | None) -> None:
    """Refuses settings that `grpo.server` can't honour, if that is set. Without a `spec`, the model isn't checked."""
    if not config.grpo or not config.grpo.server:
        return
    if cause := _why_no_server(config, spec):
        raise Refused(f"grpo.server {cause}. Change that, or sample on the training devices with grpo.server=null.")


def _why_no_server(config: Config, spec: ModelSpec | None) -> str | None:
    """Returns why a server's samples couldn't be those of this run, if they couldn't."""
    if not config.lora:
        return "needs lora, since only an adapter is sent to it"
    if config.training_temperature != 1:
        return f"gives log-probs at a temperature of 1, and sampling.temperature is {config.training_temperature:g}"
    unsupported = {
        "init=random": config.init == "random",
        "lora.dora": config.lora.dora,
        "lora.quantize": config.is_quantized,
        "qat": config.qat,
        f"precision={config.precision}": config.precision.startswith("fp8"),
        "new_tokens": config.new_tokens or (spec and spec.base.new_rows),
        "images": spec and spec.vision,
    }
    for name, is_used in unsupported.items():
        if is_used:
            return f"takes text, for a plain adapter on the base's own weights, and this run has {name}"
    return None


def compare_log_probs(setup: RunSetup, adapters: ServedAdapters, runner: ModelRunner, version: int) -> None:
    """Refuses a server whose log-probs aren't the runner's, with its adapter or a trial one. Every rank calls it."""

    def sample_with_current_weights() -> Batch:
        with adapters.current(runner, version) as adapter:
            return runner.mesh.world.run_on_rank0(lambda: _sample(setup, adapters, adapter, _REPLY_TOKENS))

    replies = sample_with_current_weights()
    log_probs = runner.target_log_probs(replies)
    mismatch = _distance(log_probs, replies.extras["sampled"])
    if not mismatch <= MAX_MISMATCH:
        raise Refused(
            f"grpo.server doesn't have this run's model: its log-probs differ by {mismatch:.2f} on average, and "
            f"rounding explains up to {MAX_MISMATCH}. It must serve {setup.model.spec.base.name}, unquantized."
        )

    with _adding_noise(runner, _noise_that_shows(runner, replies, log_probs)):
        trial_replies = sample_with_current_weights()
        trial_log_probs = runner.target_log_probs(trial_replies)
    trial_mismatch = _distance(trial_log_probs, trial_replies.extras["sampled"])
    effect = _distance(trial_log_probs, runner.target_log_probs(trial_replies))
    if not trial_mismatch <= min(MAX_MISMATCH, effect / 2):
        raise Refused(
            f"grpo.server doesn't apply adapters as this run does: with one that moves the log-probs by {effect:.2f} "
            f"on average, its own differ by {trial_mismatch:.2f}. It may ignore some of the layers in lora.targets."
        )
    say(f"Sampling on {adapters.server.url}, whose log-probs differ by {max(mismatch, trial_mismatch):.1g} on average.")


def _sample(setup: RunSetup, adapters: ServedAdapters, adapter: RemoteAdapter, max_new_tokens: int) -> Batch:
    """Returns the server's replies to a few prompts, which no stop token ends, with their log-probs as `sampled`."""
    assert setup.generation
    params = setup.generation.params
    params = replace(
        params,
        stop_criteria=StopCriteria(params.stop_criteria.tokenizer),
        distribution=params.distribution._replace(temperature=1.0),
    )
    context = setup.model.spec.base.context
    if isinstance(adapters.listing.context, int):
        context = min(context, adapters.listing.context)
    examples = next(setup.data.whole[0].in_order(_PROMPTS, _PROMPTS))
    prompts = [example.sequences()[0][0].tolist()[: context - 1] for example in examples]
    requests = [Request(prompt, min(max_new_tokens, context - len(prompt)), row) for row, prompt in enumerate(prompts)]

    server = adapters.server
    asked = list(product(requests, range(_SAMPLES)))
    futures = [
        server.submit(sample_reply(server, adapter, request, params, sample, is_patient=False))
        for request, sample in asked
    ]
    try:
        replies = [future.result() for future in futures]
    except (RequestRefused, ServerFailed) as failure:
        raise Refused(f"grpo.server can't be used. {failure}\n{adapters.how_to_serve}") from None

    scored = []
    for (request, _), reply in zip(asked, replies, strict=True):
        if max(request.prompt + reply.tokens) >= setup.model.spec.base.text_config.vocab_size:
            raise Refused(f"grpo.server has another vocabulary than this run's model.\n{adapters.how_to_serve}")
        scored.append(Example.of_turn(request.prompt, reply.tokens))
    sampled = np.concatenate([reply.log_probs for reply in replies])
    return Batch.for_evaluation(scored).with_extras(sampled=sampled)


def _distance(log_probs: Array, others: Array) -> float:
    return float(np.abs(log_probs - others).mean())


def _noise_that_shows(runner: ModelRunner, replies: Batch, log_probs: Array) -> float:
    """Returns about the least noise in the adapters that moves some replies' `log_probs` by `_TRIAL_EFFECT`."""
    noise = _FIRST_NOISE
    for _ in range(_MAX_TRIES_AT_NOISE):
        with _adding_noise(runner, noise):
            effect = _distance(log_probs, runner.target_log_probs(replies))
        if effect >= _TRIAL_EFFECT:
            break
        # The effect grows as the noise at first, and later as its square or faster.
        noise *= float(np.clip((_TRIAL_EFFECT / max(effect, 1e-6)) ** 0.5, 1.3, 8))
    return noise


@contextmanager
def _adding_noise(runner: ModelRunner, noise: float) -> Iterator[None]:
    """Adds normal noise to the adapters' B matrices for the block. The copies of a shard all get the same."""
    shards = {name: local(weight).detach() for name, weight in runner.weights.items() if ".lora_B" in name}
    originals = {name: shard.to("cpu", copy=True) for name, shard in shards.items()}
    try:
        for name, shard in shards.items():
            generator = torch.Generator().manual_seed(seed_of(name))
            shard.add_(torch.randn(shard.shape, generator=generator).to(shard), alpha=noise)
        yield
    finally:
        for name, shard in shards.items():
            shard.copy_(originals[name])
