"""Turns `sampling.choices` and `sampling.json_schema` into what restricts the reply to one prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sapwood._config.sampling import Sampling
from sapwood._data.read.constraints import RowConstraint, constraint_columns, read_constraint
from sapwood._data.records import BadRow
from sapwood._errors import Refused
from sapwood._inference.choices import ChoiceEncoder
from sapwood._inference.grammars import JsonGrammars
from sapwood._inference.replies import Choices, Grammar, Request


class Constraint(NamedTuple):
    """What restricts the replies to one prompt. Choices that are the same for every prompt are the `Generator`'s."""

    choices: Choices | None = None
    grammar: Grammar | None = None

    def applied_to(self, request: Request) -> Request:
        """Returns the request with this constraint."""
        return request._replace(choices=self.choices, grammar=self.grammar)


@dataclass(frozen=True)
class Constraints:
    """Makes each prompt's constraint for one model, from the settings and from the prompt's row."""

    sampling: Sampling
    choice_encoder: ChoiceEncoder
    grammars: JsonGrammars

    @property
    def reads_rows(self) -> bool:
        """Whether each row has its own choices or schema."""
        return bool(constraint_columns(self.sampling))

    def for_prompt(self, prompt: Sequence[int], is_chat: bool, from_row: RowConstraint) -> Constraint:
        """Returns the constraint on the replies to a prompt. Raises `BadRow` if it can't be made."""
        if from_row.choices:
            return Constraint(choices=self.choice_encoder.encode(from_row.choices))
        schema = self.sampling.fixed_json_schema if from_row.json_schema is None else from_row.json_schema
        if schema is None:
            return Constraint()
        try:
            return Constraint(grammar=self.grammars.compile(schema, prompt, is_chat))
        except Refused as refusal:
            sentence = str(refusal)
            raise BadRow(sentence[0].lower() + sentence[1:].removesuffix(".")) from None

    def for_example(self, prompt: Sequence[int], is_chat: bool, row: Any, file: str, line: int) -> Constraint:
        """Returns the constraint for an example that is evaluated. Raises `Refused`, naming its row, if it has none."""
        try:
            return self.for_prompt(prompt, is_chat, read_constraint(row, self.sampling))
        except BadRow as bad:
            raise Refused(f"{file}, line {line} can't be used with {self.sampling.constraint_key}: {bad}.") from None
