"""Defines the general chats that a run's base model wrote, in the form that people read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GeneralChat:
    """A model-written chat, and how far training has moved the model's reply to it."""

    prompt: str
    reply: str  # the base's, which may be cut short
    context: list[int]  # the prompt's tokens, through the generation prompt
    drift: float | None = None  # the mean KL from the base over the reply's tokens, at the latest measurement
    step: int | None = None  # of that measurement
