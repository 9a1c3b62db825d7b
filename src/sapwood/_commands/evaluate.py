"""`sapwood eval`."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sapwood import _files
from sapwood._commands.job import Job
from sapwood._config.schema import Config, Eval
from sapwood._console import progress
from sapwood._data.cut import Cutter
from sapwood._data.examples import Example
from sapwood._data.pool import Pool
from sapwood._errors import Refused
from sapwood._model.build import first_weights, outline
from sapwood._model.foreign import Foreign
from sapwood._model.interface import Model
from sapwood._model.weights import fill
from sapwood._results.calls import calls_in
from sapwood._results.generate import Generator

_MICRO_TOKENS = 2048
_ANSWERED_TOGETHER = 1024


@dataclass
class _Tally:
    examples: int = 0
    loss: float = 0.0
    targets: int = 0
    preferred: list[bool] = field(default_factory=list)  # for each pair, whether the chosen is likelier by the token
    answers: list[dict[str, Any]] = field(default_factory=list)


def evaluate(config: Config, run: Path | None, predictions: Path | None) -> dict[str, Any]:
    if predictions and (predictions.exists() or not predictions.absolute().parent.is_dir()):
        raise Refused(f"--predictions takes a new file in a folder that exists, which {predictions} isn't.")
    job = Job.of_result(config, run)
    base = job.base  # first, since a misspelt run has no data.eval either
    if config.data.eval is None:
        raise Refused("data.eval isn't set. Name the rows to evaluate on, as in data.eval=test.jsonl")
    pools = job.prepare(eval_only=True).evals
    has_answers = any(batch[0].last_reply() for pool in pools.values() for batch in pool.in_order(1, 64))
    if predictions and not has_answers:
        raise Refused("Plain text has no answers, so there are no predictions to write.")
    tallies = _scored(job, pools)
    if has_answers:
        generator = Generator(base, job.template, *job.inference())
        for name, pool in pools.items():
            tallies[name].answers = [{"set": name} | answer for answer in _answers(generator, pool, config.eval)]
    if predictions:
        lines = (json.dumps(answer, ensure_ascii=False) + "\n" for one in tallies.values() for answer in one.answers)
        _files.write_text(predictions, "".join(lines))
    return _figures(*tallies.values()) | {"sets": {name: _figures(one) for name, one in tallies.items()}}


def _scored(job: Job, pools: dict[str, Pool]) -> dict[str, _Tally]:
    (dtype, device), batch = job.inference(), job.config.batch
    model = outline(job.base, None, dtype, dtype).requires_grad_(False)
    fill(model, first_weights(model, job.base, "pretrained", 0), device)
    cutter = Cutter(_MICRO_TOKENS if batch.micro_tokens == "auto" else batch.micro_tokens, batch.share_prefixes)
    if isinstance(model, Foreign):
        cutter = Cutter(1, share=False)
    tallies = {name: _Tally() for name in pools}
    for name, pool in pools.items():
        for examples in pool.in_order(_ANSWERED_TOGETHER, job.config.eval.limit):
            _score(model, cutter, examples, tallies[name])
    return tallies


def _score(model: Model, cutter: Cutter, examples: list[Example], tally: _Tally) -> None:
    """Of a pair, only the chosen reply counts towards the loss."""
    ends = np.cumsum([len(example.sequences()) for example in examples])
    log_probs, targets = np.zeros((2, ends[-1]))
    for forest in cutter.forests(examples):
        np.add.at(log_probs, forest.target_sequences, model(model.stage(forest)).log_probs.cpu().numpy())
        np.add.at(targets, forest.target_sequences, 1)
    rejected = ends[[example.is_pair for example in examples]] - 1
    means = log_probs / targets.clip(1)
    tally.examples += len(examples)
    tally.loss -= float(np.delete(log_probs, rejected).sum())
    tally.targets += int(np.delete(targets, rejected).sum())
    tally.preferred += (means[rejected - 1] > means[rejected]).tolist()


def _answers(generator: Generator, pool: Pool, settings: Eval) -> Iterator[dict[str, Any]]:
    """For each example with an answer, the greedy reply to its last turn."""
    done = 0
    with progress("Answering", min(settings.limit or len(pool), len(pool))) as update:

        def show(answered: int) -> None:
            update(done + answered)

        for examples in pool.in_order(_ANSWERED_TOGETHER, settings.limit):
            turns = [(example, *turn) for example in examples if (turn := example.last_reply())]
            most = settings.max_new_tokens
            most = max((len(reply) for *_, reply in turns), default=0) * 9 // 8 + 8 if most == "auto" else most
            replies = generator.replies([context for _, context, _ in turns], most, show)
            done += len(examples)
            for (example, context, expected), reply in zip(turns, replies, strict=True):
                place = {"file": example.file, "line": example.line, "prompt": generator.tokenizer.decode(context)}
                yield place | _judged(generator.text(expected).strip(), reply.strip())


def _judged(expected: str, prediction: str) -> dict[str, Any]:
    found = {"expected": expected, "prediction": prediction, "match": prediction == expected}
    if calls := calls_in(expected):
        made = calls_in(prediction)
        return found | {"match": made == calls, "expected_calls": calls, "predicted_calls": made}
    return found


def _figures(*sets: _Tally) -> dict[str, Any]:
    def share(flags: list[bool]) -> float | None:
        return sum(flags) / len(flags) if flags else None

    loss = sum(one.loss for one in sets) / sum(one.targets for one in sets)
    answers = [answer for one in sets for answer in one.answers]
    return {
        "examples": sum(one.examples for one in sets),
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "exact_match": share([answer["match"] for answer in answers]),
        "tool_call_match": share([answer["match"] for answer in answers if "expected_calls" in answer]),
        "chosen_preferred": share([flag for one in sets for flag in one.preferred]),
    }
