"""Turns the trained turns of an evaluation set into questions, and generates a model's answers to them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from sapwood._console import warn
from sapwood._data.chat.reply_parser import Call, Definitions, ParsedReply
from sapwood._data.examples import Example
from sapwood._data.records import Message
from sapwood._data.store.dataset import TokenDataset
from sapwood._data.store.originals import Original, Place, originals
from sapwood._forest import Array
from sapwood._image import Image
from sapwood._inference.constraints import Constraint, Constraints
from sapwood._inference.generator import Generator
from sapwood._inference.replies import Reply, ReplyReader, Request

_QUESTIONS_PER_BATCH = 2048


class Row(NamedTuple):
    """Names an example of a set, in the same way whichever model it was tokenized for."""

    place: Place = ("", 0, None)
    repeat: int = 0  # how many equal rows came before it on the same line


class RowNamer:
    """Names the examples of one set, which it must be given in order."""

    def __init__(self) -> None:
        self._seen = Counter[Place]()

    def __call__(self, example: Example) -> Row:
        place = (example.file, example.line, example.row_digest)
        self._seen[place] += 1
        return Row(place, self._seen[place] - 1)


@dataclass(frozen=True)
class Question:
    """One of an example's trained turns, split into the context to prompt with and the answer to expect."""

    number: int  # its index in its set, which decides its samples
    file: str
    line: int
    context: Array  # the prompt's tokens
    expected: str  # the text after any reasoning
    expected_length: int  # in tokens
    original: Original | None = None  # its row of data, if a scorer needs that
    images: Sequence[Image] = ()
    expected_calls: tuple[Call, ...] = ()
    expects_reasoning: bool = False
    constraint: Constraint = field(default_factory=Constraint)
    row: Row = Row()  # noqa: RUF009
    turn: int = 0  # its index among its example's trained turns
    expected_tokens: Sequence[int] = ()

    @property
    def tools(self) -> Definitions:
        """The tools on offer, if its row was read and has any."""
        return self.original.chat.tools if self.original and self.original.chat else None

    def request(self, max_new_tokens: int, row: int) -> Request:
        """Returns the request that asks this question. `row` decides its samples, along with the seed."""
        request = self.constraint.applied_to(Request(self.context.tolist(), max_new_tokens, row, self.images))
        if not self.original:
            return request
        if chat := self.original.chat:
            return request._replace(tools=chat.tools, template_args=chat.template_args)
        return request._replace(is_chat=False)

    def constrained(self, constraints: Constraints) -> "Question":
        """Returns the question with its choices or its grammar. It must have its `original` if those come from rows."""
        if not constraints.sampling.constraint_key:
            return self
        request = self.request(0, 0)
        row = self.original.columns if self.original else {}
        constraint = constraints.for_example(request.prompt, request.is_chat, row, self.file, self.line)
        return replace(self, constraint=constraint)


@dataclass(frozen=True)
class QuestionSet:
    """One evaluation set's questions, and the limit on the length of the replies to them."""

    questions: list[Question]
    max_new_tokens: int


@dataclass(frozen=True)
class Answer:
    """One sampled reply to one question, in the forms that scorers read."""

    question: Question
    sample: int
    reply: ParsedReply  # its last turn
    tokens: list[int] = field(default_factory=list)
    completion: str = ""  # all its turns, as they were written
    messages: Sequence[Message] = ()  # all its turns and any tools' results, as TRL gives a chat's to a reward
    is_cut: bool = False  # whether it reached its limit
    error: str | None = None  # why it ended before it was whole

    @classmethod
    def of(cls, question: Question, reply: Reply, reader: ReplyReader) -> "Answer":
        """Decodes and parses a sampler's reply to a question."""
        parsed = reader.last_turn(question.request(0, 0), reply)
        completion = reader.completion(reply)
        # TRL parses a reply only where it runs tools, or where the tokenizer has a response template.
        as_trl_has_it = parsed if reader.parser.is_published else ParsedReply.plain(completion)
        messages = [as_trl_has_it.message(reader.parser.reasoning_key)]
        return cls(question, reply.sample, parsed, reply.tokens, completion, messages, reply.is_cut, reply.error)

    @property
    def text(self) -> str:
        """The text that follows any reasoning, without the white space around it."""
        return self.reply.text.strip()


def questions_in(
    dataset: TokenDataset, limit: int | None, reader: ReplyReader, constraints: Constraints, with_rows: bool = False
) -> list[Question]:
    """Returns a question for each trained turn of up to `limit` examples. With `with_rows`, each has its original row.

    Plain text gives no question, and nor does a reply that is labelled undesirable.
    """
    questions = list[Question]()
    row_of = RowNamer()
    for example in chain.from_iterable(dataset.in_order(_QUESTIONS_PER_BATCH, limit)):
        row = row_of(example)
        if example.is_desirable is False:
            continue
        for turn, (context, reply) in enumerate(example.replies()):
            question = Question(len(questions), example.file, example.line, context, "", 0, None, example.images)
            question = replace(question, row=row, turn=turn)
            questions.append(_expecting(question, _through_first_stop(reply.tolist(), reader), reader))

    # Tool calls need the rows too, since a row's tools give the types of the calls' arguments.
    if with_rows or constraints.reads_rows or any(question.expected_calls for question in questions):
        rows = originals(dataset, [question.row.place for question in questions])
        questions = [_with_row(question, row, reader) for question, row in zip(questions, rows, strict=True)]
    return [question.constrained(constraints) for question in questions]


def _through_first_stop(tokens: list[int], reader: ReplyReader) -> list[int]:
    stops = (index for index, token in enumerate(tokens) if token in reader.stop_criteria.tokens)
    return tokens[: next(stops, len(tokens)) + 1]


def _expecting(question: Question, tokens: Sequence[int], reader: ReplyReader) -> Question:
    """Returns a question whose expected reply is these tokens."""
    expected = reader.parsed(question.context.tolist(), tokens, question.tools)
    return replace(
        question,
        expected=expected.text.strip(),
        expected_length=len(tokens),
        expected_tokens=tokens,
        expected_calls=expected.calls,
        expects_reasoning=bool(expected.reasoning),
    )


def _with_row(question: Question, row: Original, reader: ReplyReader) -> Question:
    question = replace(question, original=row.at_turn(question.turn))
    return _expecting(question, question.expected_tokens, reader) if question.expected_calls else question


def generate_answers(
    questions: Sequence[Question],
    generator: Generator,
    reader: ReplyReader,
    max_new_tokens: int,
    on_progress: Callable[[int], None],
) -> Iterator[Answer]:
    """Generates the answers to some questions, and yields them in order. `on_progress` is told how many are done."""
    generator = replace(generator, params=replace(generator.params, gives_probabilities=False))  # no scorer reads them
    done_count = 0

    def count_if_done(reply: Reply) -> None:
        nonlocal done_count
        if reply.is_done:
            done_count += 1
            on_progress(done_count)

    def max_new_tokens_for(question: Question) -> int:
        room = max(generator.context - len(question.context), question.expected_length)
        return min(max_new_tokens, room)

    for start in range(0, len(questions), _QUESTIONS_PER_BATCH):
        batch = questions[start : start + _QUESTIONS_PER_BATCH]
        requests = [question.request(max_new_tokens_for(question), question.number) for question in batch]
        for reply in generator.replies(requests, count_if_done):
            question = batch[reply.request]
            if reply.error:
                warn(f"{question.file}, line {question.line} is scored as far as its reply got: {reply.error}.")
            yield Answer.of(question, reply, reader)
