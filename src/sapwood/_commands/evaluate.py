"""`sapwood eval`."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sapwood import _files
from sapwood._commands.held_out import evaluation_sets
from sapwood._commands.model_files import ModelFiles, inference_dtype_and_device
from sapwood._config.schema import Config, Eval
from sapwood._console import progress
from sapwood._data.dataset import TokenDataset
from sapwood._data.examples import Example
from sapwood._data.packer import ForestPacker
from sapwood._errors import Refused
from sapwood._generation.calls import calls_in
from sapwood._generation.generator import Generator
from sapwood._models.causal_lm import CausalLM, Feature
from sapwood._models.execution import Execution
from sapwood._models.initial_weights import initial_weights
from sapwood._models.loading import load_weights
from sapwood._models.spec import ModelSpec
from sapwood._objectives.dpo import rejected_sequences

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
    files = ModelFiles.of_result(config, run)
    base = files.base  # first, since a misspelt run has no data.eval either
    if config.data.eval is None:
        raise Refused("data.eval isn't set. Name the rows to evaluate on, as in data.eval=test.jsonl")
    datasets, trained = evaluation_sets(files, run)
    has_answers = any(batch[0].last_reply() for dataset in datasets.values() for batch in dataset.in_order(1, 64))
    if predictions and not has_answers:
        raise Refused("Plain text has no answers, so there are no predictions to write.")
    tallies = _scored(files, datasets)
    if has_answers:
        generator = Generator(base, files.template, *inference_dtype_and_device(files))
        for name, dataset in datasets.items():
            tallies[name].answers = [{"set": name} | answer for answer in _answers(generator, dataset, config.eval)]
    if predictions:
        lines = (json.dumps(answer, ensure_ascii=False) + "\n" for one in tallies.values() for answer in one.answers)
        _files.write_text(predictions, "".join(lines))
    by_set = {name: _metrics(one) for name, one in tallies.items()}
    return _metrics(*tallies.values()) | {"sets": by_set, "trained_examples": trained}


def _scored(files: ModelFiles, datasets: dict[str, TokenDataset]) -> dict[str, _Tally]:
    (dtype, device), batch = inference_dtype_and_device(files), files.config.batch
    spec = ModelSpec(files.base, is_frozen=True)
    model = spec.build(Execution(dtype, device=device))
    load_weights(model, initial_weights(spec))
    packer = ForestPacker(_MICRO_TOKENS if batch.micro_tokens == "auto" else batch.micro_tokens, batch.share_prefixes)
    if not model.supports(Feature.SHARED_PREFIXES):
        packer = ForestPacker(1, share=False)
    tallies = {name: _Tally() for name in datasets}
    for name, dataset in datasets.items():
        for examples in dataset.in_order(_ANSWERED_TOGETHER, files.config.eval.limit):
            _score(model, packer, examples, tallies[name])
    return tallies


def _score(model: CausalLM, packer: ForestPacker, examples: list[Example], tally: _Tally) -> None:
    """A rejected reply doesn't count towards the loss."""
    log_probs, targets = np.zeros((2, sum(len(example.sequences()) for example in examples)))
    for forest in packer.forests(examples):
        np.add.at(log_probs, forest.target_sequences, model(model.prepare_inputs(forest)).log_probs.cpu().numpy())
        np.add.at(targets, forest.target_sequences, 1)
    rejected = rejected_sequences(examples)
    means = log_probs / targets.clip(1)
    tally.examples += len(examples)
    tally.loss -= float(np.delete(log_probs, rejected).sum())
    tally.targets += int(np.delete(targets, rejected).sum())
    tally.preferred += (means[rejected - 1] > means[rejected]).tolist()


def _answers(generator: Generator, dataset: TokenDataset, settings: Eval) -> Iterator[dict[str, Any]]:
    """For each example with an answer, the greedy reply to its last turn."""
    done = 0
    with progress("Answering", min(settings.limit or len(dataset), len(dataset))) as update:

        def show(answered: int) -> None:
            update(done + answered)

        for examples in dataset.in_order(_ANSWERED_TOGETHER, settings.limit):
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


def _metrics(*sets: _Tally) -> dict[str, Any]:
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
