"""Plays an episode on what is typed, for `sapwood chat` and `LoadedModel.chat`, and spells out its turns."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sapwood._config.data import Columns
from sapwood._console import printable, warn
from sapwood._data.chat.transcript import speaker_of, text_of
from sapwood._data.prompts import InputRow
from sapwood._data.read.patterns import fields_in
from sapwood._data.records import BadRow, parse_json
from sapwood._errors import Refused, UsersCodeFailed
from sapwood._evaluation.questions import Question
from sapwood._inference.generator import Generator
from sapwood._results.episode_player import EpisodePlayer, whole_chat
from sapwood._results.predictor import make_prompts
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.model_files import ModelFiles


def as_row(item: Any, columns: Columns) -> dict[str, Any]:
    """Returns a dict, a list of messages or a text as a row. A text becomes the column that prompts come from."""
    if isinstance(item, Mapping):
        return dict(item)
    pattern = columns.prompt or columns.text  # a column's name, or a template
    if not isinstance(item, str):
        return {"messages": item}
    if fields := fields_in(pattern):
        return {fields[0]: item}
    return {pattern or "prompt": item}


class EpisodeChat:
    """Turns each thing that is typed into a row, and plays one episode on it. Making it loads no weights."""

    def __init__(self, files: ModelFiles, generation: GenerationSetup, player: EpisodePlayer) -> None:
        # What is typed isn't a row of the data's files, so it goes through no transform.
        data = files.config.data.model_copy(update={"transform": None})
        files = files.with_config(files.config.model_copy(update={"data": data}))
        self._prompts = make_prompts([], files, generation, plays_episodes=True)
        self._player = player

    def question(self, typed: Any, number: int = 0) -> Question:
        """Returns the question for a text, a JSON object as text, or a list of messages. `number` seeds its samples."""
        if isinstance(typed, str) and typed.lstrip().startswith("{"):
            with suppress(BadRow):
                typed = parse_json(typed)
        row = InputRow("the chat", number + 1, as_row(typed, self._prompts.columns))
        prompt = self._prompts.prompt(row)
        if isinstance(prompt, BadRow):
            raise Refused(f"The prompt can't be used: {prompt}.")
        question = self._player.question(number, prompt)
        try:
            self._player.try_on([question])
        except Refused as refusal:
            raise Refused(f"{refusal}\nTo give a row more columns, type it as a JSON object.") from None
        return question

    def play(self, question: Question, generator: Generator, show: Callable[[str], None] | None) -> str:
        """Plays an episode, and returns its last reply. `show` is called with each turn, and then with the reward."""
        generator = replace(generator, params=replace(generator.params, samples=1))
        (trajectory,) = self._player.play([question], generator)
        if trajectory.error is not None:
            raise UsersCodeFailed(f"The episode failed twice. {trajectory.error}")
        if show:
            for message in whole_chat(trajectory.answer(question)):
                show(printable(f"{speaker_of(message)}: {text_of(message)}\n"))
            show("No reward." if trajectory.reward is None else f"Reward: {trajectory.reward:g}")
        if trajectory.is_cut:
            warn("the episode was cut. sampling.max_new_tokens sets the limit.")
        return trajectory.last_reply.text
