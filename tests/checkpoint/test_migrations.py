"""What earlier releases stored opens as the current record."""

import json
from pathlib import Path

import pytest
import tiny

import sapwood
from sapwood._runs.migrations import read_record
from sapwood._runs.record import RunRules
from sapwood._runs.run import Run

BARE = {"format": 1, "identity": {}, "steps": 6, "unbroken_steps": 6, "data": {}, "plan": {"path": "tuned"}}
BY_TOKENS = {"held_out_by": "tokens", "is_literal": True, "must_tie": True}
ON_CLASS = {"keeps_class": True}


@pytest.mark.parametrize(
    ("stored", "rules"),
    [
        ({}, BY_TOKENS),
        ({"split": "tokens"}, BY_TOKENS),
        (
            {"plan": {"path": "transformers, because of its type"}},
            BY_TOKENS | ON_CLASS | {"is_plain_transformers": True},
        ),
        ({"split": "rows", "plan": {"path": "transformers"}}, ON_CLASS | {"held_out_by": "row", "is_literal": True}),
    ],
)
def test_a_record_of_format_1_gets_the_rules_that_its_run_had(stored, rules):
    assert read_record(BARE | stored, "run").rules == RunRules(**rules, leaves_mtp=True)


@pytest.mark.parametrize("split", [{}, {"split": "rows"}], ids=["first", "with-a-split"])
def test_a_run_that_began_through_transformers_stays_there_and_gets_the_current_format(job, tmp_path, split):
    run = Path(sapwood.train(job)["output"])
    tiny.as_format_1(run, plan={"path": "transformers, because of the model type llama"}, **split)
    assert sapwood.train(job, steps=4)["step"] == 4
    assert json.loads((run / "run.json").read_text())["format"] == 2
    sapwood.train(job, steps=5, resume_from=run, output=tmp_path / "branch")
    assert all(Run(folder).record().plan["path"].startswith("transformers") for folder in (run, tmp_path / "branch"))


def test_opening_a_stored_run_leaves_its_record_as_it_is(job):
    run = Path(sapwood.train(job)["output"])
    tiny.as_format_1(run, split="rows")
    before = (run / "run.json").read_bytes()
    sapwood.report(run, answers=0)
    sapwood.train(job)
    assert (run / "run.json").read_bytes() == before
