"""Measures `drift`, the mean KL from the base model on general chats, and decides which evaluations can afford that."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from sapwood._console import warn
from sapwood._errors import first_line
from sapwood._objectives.retain import batch_of, with_kl_head
from sapwood._runs.general_chats import BaseChat, GeneralChat
from sapwood._training.runner import ModelRunner

_MAX_SHARE_OF_RUN = 0.03
_MIN_STEPS_PER_MEASUREMENT = 1 / 3  # however large a step is, a forward pass may take this much of its time
_RESERVED_MEASUREMENTS = 3  # the cost of writing the chats, and of the measurement at the run's end


class DriftMeter:
    """Measures drift with the run's own model, in its layout. Every rank makes the same calls.

    Without any chats, it measures nothing.
    """

    def __init__(
        self,
        runner: ModelRunner,
        chats: Sequence[BaseChat],
        step_nodes: float,
        max_nodes: int,
        record: Callable[[list[GeneralChat]], None],
    ) -> None:
        """A usual step computes `step_nodes` tokens, and the plan has room for a microbatch of `max_nodes`.

        `record` is given the chats after each measurement.
        """
        self._runner = runner
        self._chats = chats
        self._max_nodes = max_nodes
        self._record = record
        self._last_step: int | None = None
        # A measurement is counted as if its tokens were trained on, though it has no backward pass.
        chat_tokens = sum(len(chat.example) for chat in chats)
        self._steps_per_measurement = max(chat_tokens / step_nodes, _MIN_STEPS_PER_MEASUREMENT)

    def is_affordable(self, step: int, previous_step: int) -> bool:
        """Returns whether the steps since the evaluation at `previous_step` have paid for another measurement."""
        return self._measurements_paid_for(step) > self._measurements_paid_for(previous_step)

    def _measurements_paid_for(self, step: int) -> int:
        paid_for = math.floor(_MAX_SHARE_OF_RUN * step / self._steps_per_measurement)
        return max(paid_for - _RESERVED_MEASUREMENTS, 0)

    def measure(self, step: int) -> dict[str, float]:
        """Returns the metric `drift`, or no metric if there are no chats or this step has been measured."""
        if not self._chats or step == self._last_step:
            return {}
        self._last_step = step
        if step == 0:  # the model is still the base
            return {"drift": 0.0}
        batch = batch_of(self._chats)
        try:
            with self._runner.compiler.paused():  # a graph without a backward pass would never repay its compiling
                scores = self._runner.score(batch, partial(with_kl_head, batch), self._max_nodes)
        except Exception as error:  # such as running out of memory, which shouldn't cost the run its last steps
            if self._runner.mesh.world.size > 1:  # ranks can't agree in the middle of a pass to give it up
                raise
            warn(f"drift can't be measured at step {step} ({first_line(error)[:200]}).")
            return {}

        kl_by_chat = (-scores).clip(min=0)  # rounding may leave a sum just under zero
        means = (kl_by_chat / batch.sequence_targets).tolist()
        self._record([as_general_chat(chat, mean, step) for chat, mean in zip(self._chats, means, strict=True)])
        return {"drift": float(kl_by_chat.sum() / batch.targets)}


def as_general_chat(chat: BaseChat, drift: float | None = None, step: int | None = None) -> GeneralChat:
    """Returns a chat in the form that people read. A drift that isn't finite is left out."""
    if drift is None or not math.isfinite(drift):
        return GeneralChat(chat.prompt, chat.reply, chat.context)
    return GeneralChat(chat.prompt, chat.reply, chat.context, drift, step)
