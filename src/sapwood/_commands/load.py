"""`sapwood.load`: a model that stays in memory on one device, for many calls from Python."""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sapwood._config.data import Source
from sapwood._config.given_rows import as_json, rows_in
from sapwood._config.schema import Config
from sapwood._config.values import listed
from sapwood._console import progress, quietly
from sapwood._data.read.containers import columnar
from sapwood._data.read.sources import Part, parts_of
from sapwood._export.predictions import with_outcome
from sapwood._process import command_settings
from sapwood._results.conversation import Conversation
from sapwood._results.episode_chat import EpisodeChat, as_row
from sapwood._results.episode_player import EpisodePlayer
from sapwood._results.exporting import export_if_needed
from sapwood._results.predictor import BatchPredictor, make_prompts
from sapwood._results.weights import Step
from sapwood._runtime.stop import StopRequest
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_files import ModelFiles


class LoadedModel:
    """A model that stays in memory on one device, so that it can be asked many times. `sapwood.load` returns one.

    Its `chat` and `predict` give the same replies as `sapwood.chat` and `sapwood.predict`, under the settings that
    `sapwood.load` was given.

        model = sapwood.load("runs/c", "sampling.max_new_tokens=8")
        model.chat("What is 20 + 1?")
        model.predict([{"question": "What is 20 + 1?"}])
    """

    @command_settings()
    def __init__(self, config: Config, run: Path | None, step: Step, plays_episodes: bool = False) -> None:
        """Loads the weights. Call `sapwood.load` to make one."""
        stack = ExitStack()
        weakref.finalize(self, stack.close)  # a temporary export lasts as long as this object
        exported = stack.enter_context(export_if_needed(config, run, step))
        self._files = ModelFiles.of_result(config, run, result=exported)
        self._generation = GenerationSetup(self._files)
        self._player = EpisodePlayer(self._files, self._generation) if plays_episodes else None
        inference = InferenceSetup.here(self._files)
        self._generator = self._generation.generator(inference.engine())

    @command_settings()
    def chat(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        image: Any = None,
        tools: str | os.PathLike[str] | None = None,
        stream: Callable[[str], None] | None = None,
    ) -> str:
        """Returns the text of the model's reply to a prompt. Nothing is remembered from one call to the next.

        With an environment, an agent or tools of its own, the model plays an episode, and its last reply is returned.
        The text may then be a JSON object that has a whole row, and `stream` is called with each turn.

        Args:
            prompt: A text, or a list of messages such as `{"role": "user", "content": "Hello"}`. A text is filled
                into the run's `data.prompt`, if that is a template. Messages are used as they are. Either gets the
                run's system prompt, unless the messages begin with their own.
            image: A file or a PIL image, or a list of them, for a model that takes images.
            tools: A JSON file of the tools to offer: a list of them, a single one, or a request that has `tools`.
            stream: A function that is called with each piece of the reply as it comes.
        """
        with quietly(self._files.config.log.quiet):
            images = [] if image is None else listed(image)
            tools_file = Path(tools) if tools else None
            if self._player and not images and not tools_file:
                episodes = EpisodeChat(self._files, self._generation, self._player)
                return episodes.play(episodes.question(as_json(prompt)), self._generator, stream)
            conversation = Conversation(self._files, self._generation, images, tools_file)
            if isinstance(prompt, str):
                conversation.ask(prompt)
            else:
                conversation.start_from(as_json(prompt))
            return conversation.reply(self._generator, stream).text

    @command_settings()
    def predict(self, rows: Any) -> list[dict[str, Any]]:
        """Returns each row, in order, as a dict of its own columns and the model's `reply`.

        A reward model gives a `score` in place of a reply, and a row that can't be used gets an `error`. With
        `sampling.samples` above 1, a row is returned once for each sample. An episode adds its `messages` and its
        `reward`.

        Args:
            rows: A file's name, a table such as a pandas DataFrame, one dict, or an iterable of dicts, of texts or of
                lists of messages. A text stands for the column that the prompt is made from. A string by itself is
                taken as a file's name, so put a single text in a list.
        """
        is_file = isinstance(rows, str | os.PathLike)
        given_rows: list[Any] = []
        if is_file:
            parts = parts_of(Source(path=rows), "eval", self._files.config.data)
        else:
            items = [rows] if isinstance(rows, Mapping) else rows_in(rows)
            given_rows = [as_row(item, self._files.columns) for item in items]
            parts = [Part("the rows", None, len(given_rows), lambda *_: columnar(map(as_json, given_rows)))]
        prompts = make_prompts(parts, self._files, self._generation, bool(self._player))
        input_rows = list(prompts.rows())

        predictor = BatchPredictor(prompts, self._generation, self._generator, StopRequest(), self._player)
        with quietly(self._files.config.log.quiet), progress("Predicting", len(input_rows)) as show:
            numbered_prompts = {number: prompts.prompt(row) for number, row in enumerate(input_rows)}
            outcomes = predictor.predict(numbered_prompts, lambda rows_done: show(int(rows_done)))
        if outcomes is None:
            outcomes = []

        added_columns = {name for outcome in outcomes for columns in outcome for name in columns}
        contents = [row.content for row in input_rows] if is_file else given_rows
        output_rows = []
        for content, outcome in zip(contents, outcomes, strict=True):
            output_rows += with_outcome(content, outcome, added_columns)
        return output_rows
