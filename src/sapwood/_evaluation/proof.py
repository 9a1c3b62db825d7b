"""Holds what an export's proof found, and finds the faults that aren't a matter of rounding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

from sapwood._console import count
from sapwood._data.chat.tokenizer import Tokenizer
from sapwood._evaluation.outside import Response
from sapwood._evaluation.questions import Answer
from sapwood._evaluation.score_names import WORSE, name_of

# With enough rows, any rounding has a measurably higher loss. This much, 1% of perplexity, isn't held against it.
_LOSS_MARGIN = 0.01
_TOKENS_QUOTED = 12
_MIN_ROWS = 10  # on fewer, even an export that answers everything differently is within noise


@dataclass(frozen=True)
class Proof:
    """How an export, in its own engine, answers held-out rows beside the run that it came from."""

    engine: str | None = None  # None if it couldn't be run
    why_not: str | None = None
    rows: int = 0
    replies: int = 0
    agreement: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    run_scores: dict[str, float] = field(default_factory=dict)
    differences: dict[str, dict[str, Any]] = field(default_factory=dict)  # the export's scores less the run's
    faults: Sequence[str] = ()  # each is worded to follow "It"

    @property
    def worse_scores(self) -> list[str]:
        """The keys of the scores on which the export is measurably worse than the run."""
        return [key for key, difference in self.differences.items() if difference["verdict"] == WORSE]

    @property
    def is_sound(self) -> bool | None:
        """Whether the export has no fault and isn't measurably worse, or None if that can't be told."""
        if self.faults or self.worse_scores:
            return False
        return None if self.why_unproven else True

    @property
    def why_unproven(self) -> str | None:
        """Why finding nothing wrong would prove nothing, if so: the export wasn't run, or on too few rows."""
        if not self.engine:
            return self.why_not
        if self.rows < _MIN_ROWS:
            return f"it takes {_MIN_ROWS} held-out rows, and has {self.rows}. Name more, with data.eval=FILE"
        return None

    @property
    def verdict(self) -> str:
        """The finding, in a sentence or two."""
        problems = list(self.faults)
        if self.worse_scores:
            problems.append(
                f"is measurably worse in {', '.join(name_of(key).title.lower() for key in self.worse_scores)}"
            )
        if problems:
            return f"The export does NOT answer as the run was scored. It {'. It '.join(problems)}."
        if self.why_unproven:
            return f"The export is NOT proven: {self.why_unproven}"
        return f"The export isn't measurably worse than the run, on {count(self.rows, 'held-out row')}."

    def as_json(self) -> dict[str, Any]:
        """Returns the proof as `export --json` has it, with the export's own scores at the top."""
        facts = {"engine": self.engine, "rows": self.rows, "replies": self.replies, "agreement": self.agreement}
        findings = {"ok": self.is_sound, "verdict": self.verdict, "faults": list(self.faults)}
        return facts | self.scores | {"run": self.run_scores, "differences": self.differences} | findings

    def for_card(self) -> dict[str, Any]:
        """Returns the facts for a model card, which is made to be published and so quotes no row."""
        if not self.engine:
            return {"verdict": "The export is NOT proven, as it couldn't be run on held-out rows."}
        faults = [fault.partition(":")[0] for fault in self.faults]
        verdict = replace(self, faults=faults).verdict
        facts: dict[str, Any] = {"verdict": verdict, "engine": self.engine, "rows": self.rows}
        facts["agreement"] = f"{self.agreement:.1%} of {self.replies:,} replies are the run's"
        for key, difference in self.differences.items():
            name = name_of(key)
            facts[key] = {
                "export": round(self.scores[key], 4),
                "run": round(self.run_scores[key], 4),
                "difference": name.format_difference(difference),
            }
        return facts


def with_loss_margin(differences: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Returns an export's differences, in which a loss is worse only if it is surely so by more than the margin."""
    loss = differences.get("loss")
    if loss and loss["verdict"] == WORSE and loss["low"] <= _LOSS_MARGIN:
        return differences | {"loss": loss | {"verdict": "within the margin"}}
    return differences


def find_faults(answers: Sequence[Answer], responses: Sequence[Response], tokenizer: Tokenizer) -> Iterator[str]:
    """Yields what an export does otherwise than the run, whatever its weights. What follows a colon may quote a row.

    `answers` are the run's, and `responses` the export's to the same questions.
    """
    total = len(responses)
    told = [response for response in responses if response.prompt_tokens is not None]
    misasked = [response for response in told if response.prompt_tokens != response.answer.question.context.tolist()]
    if misasked:
        example = _first_difference(misasked[0], tokenizer)
        yield f"makes other tokens of {len(misasked):,} of the {total:,} prompts than training did: {example}"

    ended = [
        (answer, response.answer) for answer, response in zip(answers, responses, strict=True) if not answer.is_cut
    ]
    ran_on = sum(_runs_on(answer, exported) for answer, exported in ended)
    if ran_on > len(ended) / 2:
        yield f"goes on past the end of {ran_on:,} of the run's {len(ended):,} replies, so its stop token is wrong"

    failed = [response.answer.error for response in responses if response.answer.error]
    if failed:
        yield f"gives no reply to {len(failed):,} of the {total:,} prompts: {failed[0]}"


def _runs_on(answer: Answer, exported: Answer) -> bool:
    """Returns whether the export gave all of the run's reply, and didn't stop there."""
    has_more = exported.is_cut or len(exported.text) > len(answer.text)
    return not answer.reply.calls and has_more and exported.text.startswith(answer.text)


def _first_difference(response: Response, tokenizer: Tokenizer) -> str:
    """Says where an export's prompt first differs from the trained one."""
    question = response.answer.question
    trained = question.context.tolist()
    exported = response.prompt_tokens or []
    start = len(commonprefix([trained, exported]))  # noqa: RUF071
    trained_text = tokenizer.decode(trained[start : start + _TOKENS_QUOTED])
    exported_text = tokenizer.decode(exported[start : start + _TOKENS_QUOTED])
    return f"for {question.file}, line {question.line}, it has {exported_text!r} where training had {trained_text!r}"
