"""Finds a run's general chats: in its folder, in the run that it branches from, in the cache, or by writing them."""

import gc
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import torch

from sapwood import _files
from sapwood._console import count, say, warn
from sapwood._errors import SapwoodError, first_line
from sapwood._hashing import digest
from sapwood._inference.generator import open_engine
from sapwood._models.spec import ModelSpec
from sapwood._objectives.retain import Retain
from sapwood._parallel.mesh import Mesh
from sapwood._parallel.whole import whole_model
from sapwood._planner.sampling import SamplingLoad
from sapwood._runs.general_chats import BaseChat, read_base_chats, write_base_chats
from sapwood._setup.run_setup import RunSetup
from sapwood._setup.start import Start
from sapwood._training import chat_writer
from sapwood._training.runner import ModelRunner

# The numbers of the chats in each set. No number is in both, so that `drift` is held out from `retain`.
_NUMBERS = {"drift": range(16), "retain": range(16, 272)}
# A run's identity is the settings and fingerprints that decide its result. These are its keys that decide the base.
_BASE_KEYS = ("base", "new_tokens", "lora.quantize", "qat")


class GeneralChats:
    """The chats on which a run measures `drift`, and those on which it trains `retain`. Every rank takes part."""

    def __init__(self, setup: RunSetup, folder: Path, start: Start, mesh: Mesh) -> None:
        """Reads the sets that have been written before. `folder` is the run's."""
        self._setup = setup
        self._folder = folder
        self._start = start
        self._mesh = mesh
        names = []
        if setup.chat_writer:
            names = ["drift", "retain"] if setup.config.retain else ["drift"]
        self._sets = mesh.world.run_on_rank0(lambda: {name: self._read(name) for name in names})

    @property
    def for_drift(self) -> list[BaseChat]:
        """The chats on which drift is measured. There are none where it has no meaning, or if writing them failed."""
        return self._sets.get("drift", [])

    def retain(self) -> Retain | None:
        """Returns the `retain` term, if it is set. A prompt that drift is measured on too is left out."""
        config = self._setup.config
        if not config.retain:
            return None
        held_out = {chat.prompt for chat in self.for_drift}
        chats = [chat for chat in self._sets["retain"] if chat.prompt not in held_out]
        if not chats:
            raise SapwoodError("retain needs general chats, and the model wrote none to train on. Set retain=0.")
        return Retain(chats, config.retain, config.seed)

    def _files_of(self, name: str) -> tuple[Path, Path]:
        """Returns a set's file in the run's folder, and its file in the cache.

        The first is named by less, since a run keeps its chats when it goes on in another precision or release.
        """
        setup = self._setup
        files = setup.model.files
        writer = setup.chat_writer
        assert writer
        key = digest(name, *map(self._start.identity.get, _BASE_KEYS), writer.opening, writer.closing)
        circumstances = (setup.plan.precision, files.base.length, files.base.unties, chat_writer.VERSION)
        cache_key = digest(key, files.training_template.tokenizer.fingerprint, *circumstances)
        cache = _files.cache_folder(setup.config.data.cache) / "general-chats"
        return self._folder / f"general-chats-{key[:12]}.npz", cache / f"{cache_key}.npz"

    def _read(self, name: str) -> list[BaseChat]:
        """Returns a set from the first place that has it, and leaves it in the run's folder."""
        in_run, in_cache = self._files_of(name)
        places = [in_run, in_cache]
        if checkpoint := self._start.checkpoint:
            places.insert(1, checkpoint.folder.parent.parent / in_run.name)
        for place in places:
            if chats := read_base_chats(place):
                if place != in_run:
                    _keep(in_run, chats)
                return chats
        return []

    def write_missing(self, base: ModelRunner) -> None:
        """Has a runner that holds the base write the sets that weren't found, and keeps them."""
        missing = [name for name, chats in self._sets.items() if not chats]
        if not missing:
            return
        total = sum(len(_NUMBERS[name]) for name in missing)
        say(f"The base writes {count(total, 'general chat')}, once, on which to measure what it forgets.")
        written = write_chats(self._setup, self._setup.model.spec, base, [_NUMBERS[name] for name in missing])
        for name, chats in zip(missing, written, strict=True):
            self._sets[name] = chats
            if chats and self._mesh.world.rank == 0:
                for file in self._files_of(name):
                    _keep(file, chats)

    def load_base_and_write_missing(self) -> None:
        """Loads the base, has it write the sets that weren't found, and frees it. It is for a run that is under way."""
        if all(self._sets.values()):
            return
        model = self._setup.model
        weights = self._mesh.world.rank0_first(model.initial_weights)
        plan = replace(self._setup.plan, compile=False, compile_loss=False)
        self.write_missing(ModelRunner(model.spec, weights, plan, self._mesh))
        gc.collect()


def _keep(file: Path, chats: list[BaseChat]) -> None:
    with suppress(OSError):  # they can be written again, and a full disk is reported for the checkpoints
        write_base_chats(file, chats)


def write_chats(setup: RunSetup, spec: ModelSpec, runner: ModelRunner, sets: list[range]) -> list[list[BaseChat]]:
    """Returns the chats that a runner's model writes for each set of numbers. Every rank calls it.

    The first rank writes them all, so that they don't depend on the layout. A failure leaves the sets empty.
    """
    writer = setup.chat_writer
    assert writer
    world = runner.mesh.world
    load = SamplingLoad(max(map(len, sets)), writer.max_context_tokens, writer.max_reply_tokens)
    plan = world.run_on_rank0(lambda: setup.planner.sampling_before_training(load))
    no_chats: list[list[BaseChat]] = [[] for _ in sets]
    if not plan:
        warn("there isn't the memory for the model to write general chats, so drift isn't measured.")
        return no_chats

    def write_on_rank0() -> list[list[BaseChat]]:
        with ExitStack() as stack:  # which ends without an error, so that the other ranks aren't left waiting
            try:
                model = stack.enter_context(whole_model(spec, runner.pipeline, plan.holds_weights))
                if world.rank == 0:
                    return [writer.write(open_engine(model, plan), numbers) for numbers in sets]
            except Exception as error:  # a model that trains may still be unable to generate, in any way
                warn(f"the model can't write general chats ({first_line(error)[:200]}), so drift isn't measured.")
        return no_chats

    written = write_on_rank0()
    if world.device.type == "cuda":  # training starts with the device as it would have found it
        gc.collect()
        torch.cuda.empty_cache()
    return world.all_gather_object(written)[0]
