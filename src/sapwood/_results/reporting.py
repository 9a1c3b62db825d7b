"""Gathers what a report shows of a run: its own files, the details of its data, and the replies that it sampled.

The model's answers before and after training come from `report_answers.py`.
"""

from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from sapwood._config.load import flattened, load
from sapwood._config.schema import Config
from sapwood._data import summary
from sapwood._data.store.dataset import TokenDataset
from sapwood._errors import Refused, SapwoodError, first_line
from sapwood._report.seen import Group, MovedAnswer, ReportedRun
from sapwood._results.report_answers import prompt_messages, with_answers
from sapwood._runs.run import Run, step_of
from sapwood._setup.datasets import batches_of, training_data
from sapwood._setup.model_setup import ModelSetup, model_of_run

_EXAMPLES_READ_AT_A_TIME = 512


def flat_settings(config: Config) -> dict[str, object]:
    """Returns every setting's JSON value by its dotted key."""
    return dict(flattened(config.model_dump(mode="json", by_alias=True)))


def read_run(folder: Path, name: str) -> ReportedRun:
    """Returns what a run's own files say, without reading its data or its model. `name` is what a report calls it."""
    run = Run(folder)
    record = run.record()
    checkpoint_steps = [step_of(checkpoint) for checkpoint in run.checkpoints()]
    settings = flat_settings(load([folder]))
    return ReportedRun(name, settings, record, run.metrics(), record.data, checkpoint_steps, run.evaluations())


def read_run_in_full(run: Run, name: str, num_answers: int, trust_code: bool) -> ReportedRun:
    """Returns what a run's own files say, with its data's details and its model's answers to `num_answers` prompts.

    If the data or the model can't be used, the result says why in place of the answers.
    """
    reported = read_run(run.folder, name)
    measured = [chat for chat in run.general_chats() if chat.drift]
    drifted = sorted(measured, key=lambda chat: chat.drift or 0, reverse=True)[:num_answers]
    moved = [MovedAnswer(chat.prompt, chat.drift or 0, chat.reply) for chat in drifted]
    reported = replace(reported, comparison=_kept_comparison(reported), moved=moved)
    config = load([run.folder])
    setup = None
    datasets: list[TokenDataset] = []
    try:
        if config.trust_remote_code and not trust_code:
            raise Refused("the run's config lets its model run code. Allow that with --trust-code.")
        setup = model_of_run(config, run)
        if config.data.transform:
            raise Refused("the rows go through data.transform, and a report runs no code.")
        data = training_data(setup.files)
        if data.fingerprint != reported.record.identity["data"]:
            raise Refused("the data has changed since the run")
        details = summary.details(data, batches_of(config, data), config.batch.share_prefixes)
        datasets = data.whole
        reported = replace(reported, data=reported.data | details)
        if num_answers:
            reported = with_answers(reported, setup, data, run, num_answers, [chat.context for chat in drifted])
    except (SapwoodError, OSError) as error:  # a run that is going on removes its old checkpoints
        reported = replace(reported, about_answers=f"None can be shown: {first_line(error)}")
    groups = [_group_with_prompt(samples, setup, datasets) for samples in _first_and_last_groups(run)]
    return replace(reported, groups=groups)


def _kept_comparison(reported: ReportedRun) -> dict[str, Any] | None:
    """Returns the latest `eval --against base` of the weights that a run has kept, on any rows, if there was one."""
    on_rows = [entry for entry in reported.evaluations_against_base if entry["differences"] and "tasks" not in entry]
    return on_rows[-1] if on_rows else None


def _first_and_last_groups(run: Run) -> list[list[dict[str, Any]]]:
    """Returns the first group of the first step that logged samples, and that of the last step.

    A group is the replies that were sampled for one prompt, as lines of `samples.jsonl`.
    """
    groups: list[list[dict[str, Any]]] = []
    for _, step_samples in groupby(run.samples(), key=lambda sample: sample["step"]):
        _, samples = next(groupby(step_samples, key=lambda sample: sample["group"]))
        groups[1:] = [list(samples)]  # the first stays, and each later one replaces the one before
    return groups


def _group_with_prompt(samples: list[dict[str, Any]], setup: ModelSetup | None, datasets: list[TokenDataset]) -> Group:
    """Returns a group with its prompt: as messages if the data has it, or else decoded if a tokenizer is at hand."""
    step = samples[0]["step"]
    prompts = [sample["prompt"] for sample in samples if "prompt" in sample]  # which the episodes made themselves
    if prompts:
        is_shared = prompts == prompts[:1] * len(samples)
        return Group(step, "", samples, prompts[0] if is_shared else ())
    prompt_ids = samples[0]["prompt_ids"]
    for dataset in datasets:
        for example in chain.from_iterable(dataset.in_order(_EXAMPLES_READ_AT_A_TIME)):
            if len(example) != len(prompt_ids):
                continue
            tokens, _ = example.sequences()[0]
            if tokens.tolist() == prompt_ids:
                return Group(step, "", samples, prompt_messages(dataset, example))
    if setup:
        with suppress(SapwoodError):
            return Group(step, setup.files.template.tokenizer.decode(prompt_ids), samples)
    return Group(step, "", samples)
