"""`plan --measure` on the stand-in: `measuring.py FOLDER` works through cases.json, and writes each plan.

Every stretch of time there is 50 ms, so only what is run and what is said can be checked.
"""

import json
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import sapwood
import standin
from sapwood._setup.measuring import timeline
from sapwood._verify import selfcheck
from standin.runs import fake_ranks


def measure(settings):
    """The plan, any fallback, and how many CUDA graphs were replayed."""
    warnings = []
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(timeline, "_MAX_REPEATS", 1))
        stack.enter_context(mock.patch.object(selfcheck, "warn", warnings.append))
        if ranks := settings.pop("ranks", None):
            stack.enter_context(fake_ranks(ranks))
        replays = standin.counter("replays")
        gpu = settings.pop("gpu", None)
        plan = sapwood.plan(settings, gpu=gpu, measure=True)
    return {"plan": plan, "warnings": warnings, "replays": standin.counter("replays") - replays}


def main(folder):
    results = []
    for settings in json.loads((folder / "cases.json").read_text()):
        try:
            results.append(measure(settings))
        except Exception:
            results.append({"error": traceback.format_exc()[-3000:]})
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
