"""Hands a run's adapters to `grpo.server`: each is written in the run's folder, loaded, and removed afterwards."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from sapwood._config.methods import SERVER_KEY_VARIABLE
from sapwood._errors import Refused, UsersCodeFailed, first_line
from sapwood._export.huggingface import write_peft_files
from sapwood._hashing import digest
from sapwood._inference.chat_client import ServerFailed, key_for
from sapwood._inference.engine import Engine
from sapwood._inference.remote_engine import RemoteEngine
from sapwood._inference.remote_server import RemoteAdapter, RemoteServer
from sapwood._kernels.matmul import local
from sapwood._models.files.sources import InMemorySource
from sapwood._models.spec import ModelSpec
from sapwood._parallel.parts import gathered
from sapwood._training.runner import ModelRunner

_FOLDER = ".probe-adapters.partial"  # named as a run's passing files are, so that it is never taken for someone else's


class ServedAdapters:
    """The adapters that one run has on its server. Only the first rank writes and removes them."""

    def __init__(self, server: RemoteServer, spec: ModelSpec, run_folder: Path) -> None:
        """Raises `Refused` if the server doesn't answer."""
        self.server = server
        self.run_folder = Path(os.path.realpath(run_folder))
        self._spec = spec
        self._prefix = f"{self.run_folder.name[:40]}-{digest(self.run_folder)[:8]}-version-"
        try:
            self.listing = server.submit(server.listing()).result()
        except ServerFailed as failure:
            raise Refused(f"grpo.server can't be used. {failure}\n{self.how_to_serve}") from None

    @property
    def how_to_serve(self) -> str:
        """The advice that ends a refusal of the server."""
        return (
            f"Start it as `sapwood serve {self._spec.base.name} --allow-adapters {self.run_folder.parent}`, or start "
            "vLLM as docs/serving.md says. It must find the run's folder at the same path."
        )

    def remove_leftovers(self) -> None:
        """Unloads and removes the adapters that this run had when it was killed."""
        for name in self.listing.ids:
            if name.startswith(self._prefix):
                self.server.submit(self.server.unload(name)).result()
        shutil.rmtree(self.run_folder / _FOLDER, ignore_errors=True)

    def write(self, weights: dict[str, Tensor], version: int) -> RemoteAdapter:
        """Writes an adapter under a new name. The server loads it with its first request."""
        spec = self._spec
        assert spec.lora
        name = f"{self._prefix}{version}-{secrets.token_hex(4)}"
        adapter = RemoteAdapter(name, self.run_folder / _FOLDER / name)
        # The server may have the base under another name. Its log-probs show whether the weights are the same.
        base = replace(spec.base, name=str(self.listing.base or spec.base.name), revision=None)
        try:
            adapter.folder.mkdir(parents=True)
            write_peft_files(adapter.folder, base, InMemorySource(weights), spec.lora, spec.meta_model)
        except (OSError, SafetensorError) as error:
            self.remove(adapter)
            raise UsersCodeFailed(f"The adapter for grpo.server can't be written: {first_line(error)}") from None
        return adapter

    def remove(self, adapter: RemoteAdapter) -> None:
        """Unloads an adapter, and removes its files."""
        self.server.submit(self.server.unload(adapter.name)).result()
        shutil.rmtree(adapter.folder, ignore_errors=True)
        with suppress(OSError):  # it still holds others
            adapter.folder.parent.rmdir()

    @contextmanager
    def current(self, runner: ModelRunner, version: int) -> Iterator[RemoteAdapter]:
        """Yields an adapter with the runner's weights as they are now. Every rank calls it."""
        world = runner.mesh.world
        weights = _whole_weights(runner)
        adapter = world.run_on_rank0(lambda: self.write(weights, version))
        weights.clear()
        try:
            yield adapter
        finally:
            if world.rank == 0:
                self.remove(adapter)

    @contextmanager
    def open_snapshot(self, runner: ModelRunner, version: int) -> Iterator[Engine]:
        """Yields an engine that samples on the server, with the runner's weights as they are now."""
        with self.current(runner, version) as adapter:
            engine = RemoteEngine(self._spec.meta_model, self.server, adapter)
            try:
                yield engine
            finally:
                engine.reset()


def connect(url: str) -> closing[RemoteServer]:
    """Returns the connection to `grpo.server`, as a context manager."""
    return closing(RemoteServer(url, key_for(url, SERVER_KEY_VARIABLE), SERVER_KEY_VARIABLE))


@torch.no_grad()
def _whole_weights(runner: ModelRunner) -> dict[str, Tensor]:
    """Gathers the weights that train, in any layout. Every rank calls it, and the first gets them all, on its host."""
    world = runner.mesh.world
    layout = runner.plan.layout
    is_first_in_stage = world.rank % layout.ranks_per_stage == 0
    weights = {}
    for name, weight in runner.weights.items():
        whole = gathered(local(weight), like=weight)
        if is_first_in_stage:
            weights[name] = whole.detach().cpu()
    if layout.pipeline > 1:
        for stage_weights in world.all_gather_object(weights):
            weights = weights | stage_weights
    return weights
