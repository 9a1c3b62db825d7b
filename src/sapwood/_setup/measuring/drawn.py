"""Draws the tokens that a run's data doesn't give: its samples' replies, its images' tokens, or all of its rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sapwood._data.examples import DESIRABLE, IMAGE, STARTS_REPLY, Example
from sapwood._forest import Array
from sapwood._models.config import ModelConfig
from sapwood._planner.workload import Assumption
from sapwood._setup.method import Method


class DrawnTokens:
    """Makes examples whose tokens are drawn at random, and are the same on every rank."""

    def __init__(self, model: ModelConfig) -> None:
        self._model = model
        self._generator = np.random.default_rng(0)

    def _draw(self, length: int) -> Array:
        return self._generator.integers(0, self._model.vocab_size, length, np.uint32)

    def row(self, method: Method, assumed: Sequence[Assumption]) -> Example:
        """Returns a row of the kind that a method reads, with the lengths that a plan without data assumed."""
        first, *others = (assumption.tokens for assumption in assumed)
        prompt = self._draw(first)
        if method.kind.takes_pairs:
            return Example.of_pair(self._with_reply(prompt, others[0]), self._with_reply(prompt, others[0]))
        if not method.kind.takes_labels:
            return Example.of_sequences([self._sequence(prompt, first_target=1)])

        example = Example.of_sequences([self._with_reply(prompt, others[0])])
        example.packed[0] |= DESIRABLE
        example.packed[first] |= STARTS_REPLY
        return example

    def _with_reply(self, prompt: Array, length: int) -> tuple[Array, range]:
        """Returns the sequence of a prompt and a drawn reply, with its targets."""
        return self._sequence(np.concatenate([prompt, self._draw(length)]), len(prompt))

    def _sequence(self, tokens: Array, first_target: int) -> tuple[Array, range]:
        """Returns a sequence with its targets. Under a scoring head, its one target is a label at its end."""
        if self._model.labels:
            tokens[-1] = 0
            first_target = len(tokens) - 1
        return tokens, range(first_target, len(tokens))

    def episodes(self, prompts: Sequence[Example], samples: int, mean_length: float) -> list[Example]:
        """Returns `samples` episodes for each prompt, whose replies bring them to `mean_length` tokens."""
        length = max(round(mean_length - np.mean(list(map(len, prompts)))), 1)
        episodes = []
        for prompt in prompts:
            tokens, _ = prompt.sequences()[0]
            episodes += [Example.of_sequences([self._with_reply(tokens, length)]) for _ in range(samples)]
        return episodes

    def without_images(self, example: Example) -> Example:
        """Returns an example that has text in place of its images, since a probe has no vision tower."""
        if not example.images:
            return example
        is_image = (example.packed & IMAGE) == IMAGE
        as_text = (example.packed & ~IMAGE) | self._draw(len(example))
        return replace(example, packed=np.where(is_image, as_text, example.packed), images=())
