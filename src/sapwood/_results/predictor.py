"""Predicts for a batch of rows on one rank, for `sapwood predict` and `LoadedModel.predict`.

A row's outcome is the columns that are added to it: once for each sampled reply, once with what a scoring head says,
or once with the error that makes the row unusable.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from sapwood._console import count
from sapwood._data.chat.reply_parser import ParsedReply
from sapwood._data.prompts import Prompt, Prompts
from sapwood._data.read.sources import Part
from sapwood._data.read.transform import Transform
from sapwood._data.records import BadRow
from sapwood._data.store.tasks import Task
from sapwood._errors import Refused, first_line
from sapwood._export.predictions import Outcome
from sapwood._export.tables import Row
from sapwood._inference.generator import Generator
from sapwood._inference.heads import head_outputs, probabilities_of
from sapwood._inference.replies import Reply, Request, finish_reason
from sapwood._results.episode_player import EpisodePlayer, episode_columns
from sapwood._runtime.stop import StopRequest
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.model_files import ModelFiles

_ROWS_TRIED_FIRST = 100


def make_prompts(parts: list[Part], files: ModelFiles, generation: GenerationSetup, plays_episodes: bool) -> Prompts:
    """Returns the reader that turns the rows of a source's `parts` into this model's prompts.

    Unless it `plays_episodes`, the prompts offer none of the run's tools, and none of their code is loaded.
    """
    room_to_reply = max(map(len, generation.choices.values())) if generation.choices else 1
    ignored = tuple(name.strip().casefold() for name in files.config.data.ignore)
    transform_name = files.config.data.transform
    transform = Transform(transform_name) if transform_name else None
    task = files.task if files.base.labels or plays_episodes else Task()
    max_prompt_tokens = files.base.context - room_to_reply
    return Prompts(
        parts, files.columns, files.template, task, max_prompt_tokens, ignored, transform, files.config.sampling
    )


def check_and_count_rows(prompts: Prompts, source: str, player: EpisodePlayer | None) -> int:
    """Returns the number of rows. It reads them all, so that an unusable file is refused before any weights load."""
    causes = Counter[str]()  # of the first rows' errors
    questions = []
    total = 0
    for total, row in enumerate(prompts.rows(), 1):
        if total <= _ROWS_TRIED_FIRST:
            prompt = prompts.prompt(row)
            if isinstance(prompt, BadRow):
                causes[prompt.cause] += 1
            elif player:
                with suppress(Refused):  # it gets its error when its turn comes
                    questions.append(player.question(total, prompt))
    if not total:
        raise Refused(f"{source} has no rows.")
    if causes.total() == min(total, _ROWS_TRIED_FIRST):
        commonest_cause, _ = causes.most_common(1)[0]
        raise Refused(f"None of the first {count(causes.total(), 'row')} of {source} can be used: {commonest_cause}.")
    if player:
        player.try_on(questions)
    return total


class _Interrupted(Exception):
    """Raised from within generation, to leave it when a stop was requested."""


class BatchPredictor:
    """Gives each row of a batch its replies, or a scoring head's output. A row that can't be used gets its error."""

    def __init__(
        self,
        prompts: Prompts,
        generation: GenerationSetup,
        generator: Generator,
        stop: StopRequest,
        player: EpisodePlayer | None,
    ) -> None:
        """With a `player`, each reply is the last of an episode."""
        self._player = player
        self._prompts = prompts
        self._reader = generation.reader
        self._constraints = generation.constraints
        self._max_new_tokens = generation.max_new_tokens()
        self._generator = generator
        self._stop = stop

    def predict(self, rows: dict[int, Prompt | BadRow], on_progress: Callable[[float], None]) -> list[Outcome] | None:
        """Returns each row's outcome, in order, or None if a stop was requested.

        `rows` are keyed by their numbers in the source. `on_progress` is called with how many of them are done.
        """
        main_column = "score" if self._prompts.task.kind == "reward" else "reply"
        usable: dict[int, Prompt] = {}
        outcomes: dict[int, Outcome] = {}
        for number, prompt in rows.items():
            if isinstance(prompt, Prompt):
                usable[number] = prompt
                outcomes[number] = []
            else:
                outcomes[number] = [{main_column: None, "error": str(prompt)}]

        try:
            if self._prompts.task.has_head:
                predictions = self._score(usable)
            elif self._player:
                predictions = self._play(self._player, usable, on_progress)
            else:
                predictions = self._generate(usable, on_progress)
        except _Interrupted:
            return None
        for number, columns in predictions:
            outcomes[number].append(columns)
        on_progress(len(rows))
        return list(outcomes.values())

    def _score(self, prompts: dict[int, Prompt]) -> list[tuple[int, Row]]:
        """Runs the scoring head. Returns each row's number, with the columns to add to it."""
        engine = self._generator.engine
        labels = self._prompts.task.labels
        sequences = [tokens for prompt in prompts.values() for tokens in prompt.sequences]
        logits_by_sequence = iter(head_outputs(engine.model, sequences, engine.plan.micro_tokens))
        predictions = []
        for number, prompt in prompts.items():
            columns: Row
            if len(labels) == 1:  # a reward model, whose row is one sequence or a preference pair
                names = ("score", "rejected_score")[: len(prompt.sequences)]
                columns = {name: float(next(logits_by_sequence)[0]) for name in names}
            else:
                logits = next(logits_by_sequence)
                probabilities = dict(zip(labels, probabilities_of(logits).tolist(), strict=True))
                likeliest = max(probabilities, key=probabilities.__getitem__)
                columns = {"reply": likeliest, "probability": probabilities[likeliest], "probabilities": probabilities}
            predictions.append((number, columns))
        return predictions

    def _generate(self, prompts: dict[int, Prompt], on_progress: Callable[[float], None]) -> list[tuple[int, Row]]:
        """Generates the replies. Returns, for each sample, its row's number and the columns to add to that row."""
        predictions: list[tuple[int, Row]] = []
        requests = []
        for number, prompt in prompts.items():
            try:
                requests.append(self._request(number, prompt))
            except BadRow as bad:
                predictions.append((number, {"reply": None, "error": str(bad)}))
        replies_done = 0

        def on_reply(reply: Reply) -> None:
            nonlocal replies_done
            if reply.is_done:
                replies_done += 1
                on_progress(replies_done / self._generator.params.samples)
                if self._stop.signal:
                    raise _Interrupted

        for reply in self._generator.replies(requests, on_reply):
            request = requests[reply.request]
            predictions.append((request.row, self._reply_columns(request, reply)))
        return predictions

    def _play(
        self, player: EpisodePlayer, prompts: dict[int, Prompt], on_progress: Callable[[float], None]
    ) -> list[tuple[int, Row]]:
        """Plays the episodes. Returns, for each, its row's number and the columns to add to that row."""
        predictions: list[tuple[int, Row]] = []
        questions = {}
        for number, prompt in prompts.items():
            try:
                questions[number] = player.question(number, prompt)
            except Refused as refusal:
                predictions.append((number, {"reply": None, "error": first_line(refusal)}))

        def on_episode(rows_done: float) -> None:
            on_progress(rows_done)
            if self._stop.signal:
                raise _Interrupted

        for trajectory in player.play(list(questions.values()), self._generator, on_episode):
            answer = trajectory.answer(questions[trajectory.group])
            columns = self._columns(trajectory.sample, trajectory.last_reply, trajectory.is_cut, trajectory.error)
            predictions.append((trajectory.group, columns | episode_columns(trajectory, answer)))
        return predictions

    def _request(self, number: int, prompt: Prompt) -> Request:
        """Returns a row's request. Raises `BadRow` if its own choices or schema can't be used."""
        (tokens,) = prompt.sequences
        room = self._generator.context - len(tokens)
        is_chat = prompt.chat is not None
        constraint = self._constraints.for_prompt(tokens, is_chat, prompt.constraint)
        if constraint.choices and max(map(len, constraint.choices.values())) > room:
            raise BadRow(f"the prompt and its longest choice are over the model's {self._generator.context:,} tokens")
        tools = prompt.chat.tools if prompt.chat else None
        request = Request(tokens, min(self._max_new_tokens, room), number, prompt.images, tools, is_chat=is_chat)
        return constraint.applied_to(request)

    def _reply_columns(self, request: Request, reply: Reply) -> Row:
        """Returns the columns that one sampled reply adds to its row."""
        columns = self._columns(reply.sample, self._reader.last_turn(request, reply), reply.is_cut, reply.error)
        if reply.probabilities and reply.choice and not reply.error:
            columns["probability"] = reply.probabilities[reply.choice]
            columns["probabilities"] = reply.probabilities
        return columns

    def _columns(self, sample: int, parsed: ParsedReply, is_cut: bool, error: str | None) -> Row:
        """Returns the columns that hold a reply, or else its error."""
        columns: Row = {}
        if self._generator.params.samples > 1:
            columns["sample"] = sample
        if error:
            return columns | {"reply": None, "error": error}
        columns["reply"] = parsed.text.strip()
        columns["finish_reason"] = finish_reason(is_cut)
        if parsed.reasoning:
            columns["reasoning"] = parsed.reasoning
        if parsed.calls:
            columns["tool_calls"] = list(parsed.calls)
        return columns
