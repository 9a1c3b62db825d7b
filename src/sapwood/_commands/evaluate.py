"""`sapwood eval`."""

import math
from pathlib import Path
from typing import Any

import torch

from sapwood._commands.job import Job
from sapwood._config.schema import Config
from sapwood._console import progress
from sapwood._data.cut import Cutter
from sapwood._data.pool import Pool
from sapwood._errors import Refused
from sapwood._model.build import DTYPES, first_weights, outline
from sapwood._model.weights import fill
from sapwood._plan.hardware import present
from sapwood._plan.plan import make_plan
from sapwood._results.generate import Generator
from sapwood._training.trainer import Trainer


def evaluate(config: Config, run: Path | None) -> dict[str, Any]:
    if config.data.eval is None:
        raise Refused("data.eval isn't set. Name the rows to evaluate on, as in data.eval=test.jsonl")
    job = Job.of_result(config, run)
    pools, limit = job.prepare(eval_only=True).evals, config.eval.limit
    plan = make_plan(config, present(config.device)[0], max(pool.totals.longest for pool in pools.values()))
    dtype, device = DTYPES[plan.precision], torch.device(plan.hardware.kind)
    model = outline(job.base, None, dtype).to(dtype)
    model.device = device
    fill(model, first_weights(model, job.base, "pretrained", 0), device, lambda _: ())
    trainer = Trainer(model, Cutter(plan.micro_tokens, config.batch.share_prefixes))
    sums = [trainer.evaluate(pool, limit) for pool in pools.values()]
    generator = Generator(job.base, job.template, dtype, device)
    matches = [match for pool in pools.values() for match in _matches(generator, pool, config)]
    loss = sum(loss for loss, _ in sums) / sum(count for _, count in sums)
    return {"examples": len(matches), "loss": loss, "perplexity": math.exp(loss), "exact_match": sum(matches) / len(matches)}


def _matches(generator: Generator, pool: Pool, config: Config) -> list[bool]:
    turns = [turn for batch in pool.in_order(256, config.eval.limit) for e in batch if (turn := e.last_reply())]
    most = config.eval.max_new_tokens
    most = max(len(reply) for _, reply in turns) + 8 if most == "auto" else most
    found = []
    with progress("Answering", len(turns)) as update:
        for number, reply in generator.replies([context for context, _ in turns], most):
            found.append(reply.strip() == generator.text(turns[number][1]).strip())
            update(len(found))
    return found
