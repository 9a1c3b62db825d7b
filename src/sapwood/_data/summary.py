"""What a run will train on, in numbers and as text."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from sapwood._console import warn
from sapwood._data.cut import Cutter
from sapwood._data.examples import Example
from sapwood._data.pool import Pool
from sapwood._data.prepare import Prepared
from sapwood._data.steps import Steps
from sapwood._data.tokenizer import Tokenizer
from sapwood._forest import Array

_MANY_PASSES = 4
_MOST_DIGESTS_HELD = 2**23
_TOKENS_SAMPLED = 2**21


def counts(data: Prepared, steps: Steps) -> dict[str, Any]:
    """What is known without reading any index."""
    sources: list[dict[str, Any]] = [
        {
            "path": source.path,
            "examples": len(pool),
            "tokens": pool.totals.tokens,
            "target_tokens": pool.totals.targets,
            "truncated": sum(store.findings.truncated for store in pool.stores),
            "skipped": sum(store.findings.bad.total() for store in pool.stores),
            "passes": round(passes, 4),
        }
        for (source, pool), passes in zip(data.train, _passes(data, steps), strict=True)
    ]
    sums = {key: sum(source[key] for source in sources) for key in sources[0] if key not in ("path", "passes")}
    evals = {name: len(pool) for name, pool in data.evals.items()}
    return sums | {"steps": steps.total, "sources": sources, "eval_examples": evals}


def warn_of_repeats(summary: dict[str, Any], epochs_asked: float) -> None:
    for source in summary["sources"]:
        if source["passes"] > max(_MANY_PASSES, 2 * epochs_asked):
            warn(f"the run makes {source['passes']:,.1f} passes over {source['path']}, and may learn it by heart.")


def details(data: Prepared, steps: Steps, share: bool) -> dict[str, Any]:
    pools = [pool for _, pool in data.train]
    # In a large corpus, only the examples whose digest falls in one class are compared. Duplicates fall together.
    one_in = -(-sum(map(len, pools)) // _MOST_DIGESTS_HELD)
    digests = _digests(pools, one_in)
    distinct = np.unique(digests)
    return {
        "longest": max(pool.totals.longest for pool in pools),
        "histogram": _histogram(pools),
        "sharing_saves": _sharing(steps) if share else 0.0,
        "duplicates": (len(digests) - len(distinct)) * one_in,
        "eval_overlap": int(np.isin(_digests(list(data.evals.values()), one_in), distinct).sum()) * one_in,
        "estimated": one_in > 1,
    }


def first_examples(data: Prepared, count: int) -> list[Example]:
    batches = (batch for _, pool in data.train for batch in pool.in_order(count, count, spread=False))
    return list(islice((example for batch in batches for example in batch), count))


def spans(tokens: Array, is_target: Array, tokenizer: Tokenizer) -> list[tuple[str, bool]]:
    """A sequence as runs of text, each all targets or none."""
    starts = [0, *(np.flatnonzero(np.diff(is_target)) + 1).tolist()]
    found = []
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True):
        # Decoded after the token before it, since a tokenizer may drop a space at the start of a text.
        before, text = (tokenizer.decode(tokens[max(start - 1, 0) : stop].tolist()) for stop in (start, end))
        own = text[len(before) :] if text.startswith(before) else tokenizer.decode(tokens[start:end].tolist())
        found.append((own, bool(is_target[start])))
    return found


def as_text(example: Example, tokenizer: Tokenizer) -> dict[str, Any]:
    runs = [spans(*sequence, tokenizer) for sequence in example.sequences()]
    return {
        "file": example.file,
        "line": example.line,
        "sequences": [tokenizer.decode(tokens.tolist()) for tokens, _ in example.sequences()],
        "targets": [text for sequence in runs for text, is_target in sequence if is_target],
        "runs": [[{"text": text, "target": is_target} for text, is_target in sequence] for sequence in runs],
    }


def _passes(data: Prepared, steps: Steps) -> list[float]:
    pools = steps.stream.pools
    if len(pools) == 1:
        return [steps.end / len(pools[0])] * len(data.train)
    return [
        tokens / pool.totals.tokens for tokens, pool in zip(steps.stream.tokens_by_pool(steps.end), pools, strict=True)
    ]


def _digests(pools: Sequence[Pool], one_in: int) -> Array:
    chunks = (entries["digest"] for pool in pools for _, entries in pool.chunks())
    return np.concatenate([np.zeros(0, np.uint64), *(chunk[chunk % np.uint64(one_in) == 0] for chunk in chunks)])


def _histogram(pools: Sequence[Pool]) -> list[dict[str, int]]:
    bins = np.zeros(32, np.int64)
    for pool in pools:
        for _, entries in pool.chunks():
            bins += np.bincount(np.ceil(np.log2(entries["longest"])).astype(np.int64), minlength=len(bins))
    used = np.flatnonzero(bins)
    return [{"up_to": 2**power, "examples": int(bins[power])} for power in range(used[0], used[-1] + 1)]


def _sharing(steps: Steps) -> float:
    """The share of tokens that needn't be computed, in the run's first steps."""
    tokens = nodes = 0
    for step in islice(steps, 50):
        tokens, nodes = tokens + step.tokens, nodes + sum(map(len, Cutter(step.tokens).forests(step.examples)))
        if tokens > _TOKENS_SAMPLED:
            break
    return 1 - nodes / tokens
