"""`sapwood eval`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood._commands.job import Job
from sapwood._config.schema import Config, Eval
from sapwood._console import progress
from sapwood._data.cut import Cutter
from sapwood._data.pool import Pool
from sapwood._errors import Refused
from sapwood._model.build import first_weights, outline
from sapwood._model.foreign import Foreign
from sapwood._model.weights import fill
from sapwood._results.generate import Generator

_MICRO_TOKENS = 2048
_ANSWERED_TOGETHER = 1024


@dataclass(frozen=True)
class _Sums:
    examples: int
    loss: float
    targets: int
    matches: list[bool]


def evaluate(config: Config, run: Path | None) -> dict[str, Any]:
    if config.data.eval is None:
        raise Refused("data.eval isn't set. Name the rows to evaluate on, as in data.eval=test.jsonl")
    job = Job.of_result(config, run)
    pools, limit = job.prepare(eval_only=True).evals, config.eval.limit
    losses = _losses(job, pools)
    has_answers = any(batch[0].last_reply() for pool in pools.values() for batch in pool.in_order(1, 64))
    generator = Generator(job.base, job.template, *job.inference()) if has_answers else None
    sums = {
        name: _Sums(min(limit or len(pool), len(pool)), *losses[name], _matches(generator, pool, config.eval))
        for name, pool in pools.items()
    }
    return _figures(*sums.values()) | {"sets": {name: _figures(one) for name, one in sums.items()}}


def _losses(job: Job, pools: dict[str, Pool]) -> dict[str, tuple[float, int]]:
    (dtype, device), batch = job.inference(), job.config.batch
    model = outline(job.base, None, dtype, dtype).requires_grad_(False)
    fill(model, first_weights(model, job.base, "pretrained", 0), device)
    cutter = Cutter(_MICRO_TOKENS if batch.micro_tokens == "auto" else batch.micro_tokens, batch.share_prefixes)
    if isinstance(model, Foreign):
        cutter = Cutter(1, share=False)
    sums = {}
    for name, pool in pools.items():
        loss, targets = 0.0, 0
        for examples in pool.in_order(_ANSWERED_TOGETHER, job.config.eval.limit):
            loss += sum(float(model(model.stage(forest)).loss) for forest in cutter.forests(examples))
            targets += sum(example.targets for example in examples)
        sums[name] = loss, targets
    return sums


def _matches(generator: Generator | None, pool: Pool, settings: Eval) -> list[bool]:
    """For each example with an answer, whether the greedy reply to its last turn is that answer."""
    found: list[bool] = []
    with progress("Answering", min(settings.limit or len(pool), len(pool))) as update:
        for examples in pool.in_order(_ANSWERED_TOGETHER, settings.limit):
            turns = [turn for example in examples if (turn := example.last_reply())]
            if generator is None or not turns:
                continue
            most = settings.max_new_tokens
            most = max(len(reply) for _, reply in turns) * 9 // 8 + 8 if most == "auto" else most
            for number, reply in generator.replies([context for context, _ in turns], most):
                found.append(reply.strip() == generator.text(turns[number][1]).strip())
                update(len(found))
    return found


def _figures(*sets: _Sums) -> dict[str, Any]:
    loss = sum(one.loss for one in sets) / sum(one.targets for one in sets)
    matches = [match for one in sets for match in one.matches]
    return {
        "examples": sum(one.examples for one in sets),
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "exact_match": sum(matches) / len(matches) if matches else None,
    }
