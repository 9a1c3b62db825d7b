"""Scores a language model's answers by the built-in measures, and describes each for `--predictions`."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from sapwood._data.chat.tokenizer import Tokenizer
from sapwood._evaluation.outcomes import Outcome, RowLoss
from sapwood._evaluation.questions import Answer, Question, Row
from sapwood._evaluation.scorers import Scores, exact_match
from sapwood._evaluation.tool_calls import tool_scores
from sapwood._inference.replies import finish_reason


def outcomes_of(
    answers: Sequence[Answer], scores_by_title: Mapping[str, Scores], tokenizer: Tokenizer, samples: int = 1
) -> list[Outcome]:
    """Returns each answer's outcome: its scores in `scores_by_title`, its exact match, and its tool calls' scores."""
    has_several_turns = any(answer.question.turn for answer in answers)
    outcomes = []
    for index, answer in enumerate(answers):
        question = answer.question
        given_scores = {title: scores[index] for title, scores in scores_by_title.items()}
        scores: dict[str, float | None] = dict(given_scores)
        if question.expected or question.expected_calls:
            scores |= {"exact_match": exact_match(answer), **tool_scores(answer)}

        place: dict[str, Any] = {"file": question.file, "line": question.line}
        if has_several_turns:
            place["turn"] = question.turn + 1
        if samples > 1:
            place["sample"] = answer.sample
        describe = partial(_describe, answer, place, given_scores, tokenizer)
        outcomes.append(
            Outcome(question.row, question.turn, answer.sample, answer.reply, scores, describe, answer.is_cut)
        )
    return outcomes


def _describe(answer: Answer, place: dict[str, Any], scores: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns where an answer's question is, what was expected, what was said, and its scores."""
    question = answer.question
    line = place | {
        "prompt": tokenizer.decode(question.context.tolist()),
        "expected": question.expected,
        "prediction": answer.text,
        "finish_reason": finish_reason(answer.is_cut),
        "match": exact_match(answer),
    }
    if answer.error:
        line["error"] = answer.error
    if answer.reply.reasoning:
        line["reasoning"] = answer.reply.reasoning
    if question.expected_calls or answer.reply.calls:
        line["expected_calls"] = question.expected_calls
        line["predicted_calls"] = answer.reply.calls
    return line | scores


def losses_by_row(questions: Sequence[Question], losses: Sequence[float | None]) -> dict[Row, RowLoss]:
    """Adds up each row's loss over its questions. It leaves out a row that has a question with no loss."""
    by_row = {}
    for row, turns in groupby(zip(questions, losses, strict=True), key=lambda turn: turn[0].row):
        row_questions, row_losses = zip(*turns, strict=True)
        if None not in row_losses:
            targets = [token for question in row_questions for token in question.expected_tokens]
            by_row[row] = RowLoss.of(sum(row_losses), targets)
    return by_row
