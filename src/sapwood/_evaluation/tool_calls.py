"""Tells apart the ways in which a turn's tool calls go wrong."""

from collections import Counter

from sapwood._evaluation.questions import Answer
from sapwood._evaluation.scorers import tool_call


def tool_scores(answer: Answer) -> dict[str, bool | None]:
    """Returns those of the scores for tool calls that apply to an answer.

    Where calls are expected, the answer may have missed them, named the right functions, and given those the right
    arguments. Where tools are on offer and no call is expected, any call is a false one.
    """
    question = answer.question
    made = answer.reply.calls
    if not question.expected_calls:
        return {"false_call": bool(made)} if question.tools else {}

    is_all_right = tool_call(answer)
    has_right_functions = Counter(call["name"] for call in made) == Counter(
        call["name"] for call in question.expected_calls
    )
    scores = {"tool_call_match": is_all_right, "right_function": has_right_functions, "missed_call": not made}
    if has_right_functions:
        scores["right_arguments"] = is_all_right
    return scores
