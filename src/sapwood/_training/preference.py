"""Preference tuning: DPO, IPO and SimPO, and the store that stands in for a reference model."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sapwood._config.schema import Dpo
from sapwood._data.examples import Example
from sapwood._data.steps import Step
from sapwood._errors import SapwoodError
from sapwood._forest import Array, Forest
from sapwood._model.interface import Model, Staged
from sapwood._parallel.mesh import Mesh
from sapwood._training.trainer import Trainer

_RECORD = np.dtype([("digest", "<u8"), ("log_probs", "<f4", 2)])
_SCORED_TOGETHER = 64


def pair_losses(settings: Dpo, ratios: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair's loss and reward margin. ratios, lengths: [pairs, 2] of the chosen and the rejected; a ratio is the
    reply's log-prob less the reference's."""
    by_sum, by_mean = (values[:, 0] - values[:, 1] for values in (ratios, ratios / lengths))
    if settings.loss == "simpo":
        return -functional.logsigmoid(settings.beta * by_mean - settings.target_margin), settings.beta * by_mean
    if settings.loss == "ipo":
        return (by_mean - 0.5 / settings.beta).square(), settings.beta * by_sum
    return -functional.logsigmoid(settings.beta * by_sum), settings.beta * by_sum


def chosen_targets(step: Step) -> int:
    return sum(int(example.sequences()[0][1].sum()) for example in step.examples)


class ReferenceScores:
    """The reference's log-probs for each pair, by the pair's tokens. Its file only grows, a few pairs at a time."""

    def __init__(self, file: Path | None = None) -> None:
        self._file = file
        content = file.read_bytes() if file and file.exists() else b""
        records = np.frombuffer(content, _RECORD, len(content) // _RECORD.itemsize)  # a crash may tear the last
        self._length = records.nbytes
        self._known = dict(zip(records["digest"].tolist(), map(tuple, records["log_probs"].tolist()), strict=True))

    def of(self, pairs: Sequence[Example]) -> Array:
        return np.array([self._known[_digest(pair)] for pair in pairs], np.float32).reshape(-1, 2)

    def lacking(self, pairs: Iterable[Example]) -> Iterator[Example]:
        seen = set()
        for pair in pairs:
            if (digest := _digest(pair)) not in self._known and digest not in seen:
                seen.add(digest)
                yield pair

    def add(self, trainer: Trainer, pairs: Iterable[Example], show: Callable[[int], None] = lambda _: None) -> None:
        """Every rank calls it, with a trainer that holds the reference."""
        world, lacking, done = trainer.mesh.world, self.lacking(pairs), 0
        while batch := list(islice(lacking, _SCORED_TOGETHER * trainer.cutter.ranks)):
            records = np.zeros(len(batch), _RECORD)
            records["digest"], records["log_probs"] = list(map(_digest, batch)), _scores(trainer, batch)
            self._known.update(zip(records["digest"].tolist(), map(tuple, records["log_probs"].tolist()), strict=True))
            with world.together():
                if self._file and world.rank == 0:
                    self._append(self._file, records)
            show(done := done + len(batch))

    def _append(self, path: Path, records: Array) -> None:
        try:
            with path.open("ab") as file:
                file.truncate(self._length)
                self._length += file.write(records.tobytes())
        except OSError as error:
            raise SapwoodError(f"Can't write {path}: {error.strerror}. Mend that, and run the same command.") from None


class Preference:
    """A step's sequences are numbered in order, so pair n has 2n for its chosen and 2n + 1 for its rejected."""

    def __init__(self, settings: Dpo, reference: ReferenceScores, mesh: Mesh, balance: float = 0.0) -> None:
        self._settings, self._reference, self._mesh, self._balance = settings, reference, mesh, balance
        self._chosen_targets = lru_cache(1)(chosen_targets)
        self.names: tuple[str, ...] = ("loss", "reward_margin", "reward_accuracy", *["load_balance"] * bool(balance))

    def weight(self, step: Step) -> int:
        return len(step.examples)

    def loss(self, model: Model, staged: Staged, step: Step, scale: float) -> tuple[Tensor, Tensor]:
        settings, scored = self._settings, model(staged)
        numbers, places = _places(staged.forest)
        own = _summed(model, scored.log_probs, places, len(numbers))
        ratios = log_probs = own + (self._mesh.sum_over_context(own) - own.detach())
        if settings.loss != "simpo":
            ratios = log_probs - model.put(self._reference.of([step.examples[number] for number in numbers]))
        lengths = np.bincount(places, minlength=2 * len(numbers)).reshape(-1, 2).astype(np.float32)
        losses, margins = pair_losses(settings, ratios, model.put(lengths))
        loss = losses.sum()
        if settings.sft_weight:  # a mean over the chosen replies' tokens
            loss = loss - settings.sft_weight * log_probs[:, 0].sum() * self.weight(step) / self._chosen_targets(step)
        figures = torch.stack([loss, margins.sum(), (margins > 0).sum()]).detach() / self._mesh.layout.per_forest
        if scored.balance is not None:
            balance = scored.balance * self.weight(step) / step.targets
            loss, figures = loss + self._balance * balance, torch.cat([figures, balance.detach()[None]])
        return loss * scale, figures * scale


def _digest(pair: Example) -> int:
    return int.from_bytes(hashlib.blake2b(pair.packed.tobytes(), digest_size=8).digest(), "little")


def _places(forest: Forest) -> tuple[Array, Array]:
    """The numbers of the forest's pairs; and for each target, which of those pairs' sequences it is in."""
    sequences = np.sort(forest.sequence_ids)
    return sequences[::2] // 2, np.searchsorted(sequences, forest.target_sequences)


def _summed(model: Model, log_probs: Tensor, places: Array, pairs: int) -> Tensor:
    return log_probs.new_zeros(2 * pairs).index_add(0, model.put(places), log_probs).view(pairs, 2)


def _scores(trainer: Trainer, pairs: list[Example]) -> Array:
    found = np.zeros((len(pairs), 2), np.float32)
    with trainer.inferring():
        for staged in trainer.stage(Step(0, pairs)):
            numbers, places = _places(staged.forest)
            found[numbers] = _summed(trainer.model, trainer.model(staged).log_probs, places, len(numbers)).cpu().numpy()
    parts = trainer.mesh.world.gather(found if trainer.mesh.tensor_rank == 0 else np.zeros_like(found))
    return np.sum(parts, axis=0)
