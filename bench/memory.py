"""The memory model against measurement: real steps on this CPU, and steps of large models traced with fake tensors."""

import argparse
import itertools
import json
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.shapes import SHAPES
from sapwood._commands.job import Job
from sapwood._commands.plan import Planner, layout_for
from sapwood._config.load import load
from sapwood._data.batches import Batch
from sapwood._data.examples import TARGET, Example
from sapwood._kernels import nf4
from sapwood._models.layers import projections
from sapwood._models.sources import RandomInit, shapes_of
from sapwood._parallel import parallelize, recompute
from sapwood._parallel.mesh import Mesh
from sapwood._planner.hardware import described, present
from sapwood._planner.memory import ForestLoad, MemoryModel
from sapwood._planner.param_stats import ParamStats
from sapwood._runtime.world import World
from sapwood._training import gradients
from sapwood._training.optimizer import Optimizer
from sapwood._training.runner import ModelRunner

# A shape, the GPUs to trace for (none: a real run here), the sequence length, and overrides.
CASES = [
    ("small", None, 512, "precision=fp32"),
    ("small", None, 512, "precision=bf16"),
    ("small", None, 1024, "precision=fp32 lora.rank=16"),
    ("small", None, 1024, "precision=bf16 lora.rank=16 lora.dropout=0.1"),
    ("small", None, 1024, "precision=fp32 lora.rank=8 lora.targets=q_proj,v_proj"),
    ("small", None, 1024, "precision=fp32 memory.recompute=selective"),
    ("small", None, 1024, "precision=fp32 memory.recompute=full"),
    ("small", None, 1024, "precision=fp32 lora.rank=16 memory.mlp_chunk=128"),
    ("small", None, 1024, "precision=fp32 lora.rank=16 lora.quantize=nf4"),
    ("small", None, 1024, "optimizer.dtype=bf16"),
    ("small", None, 1024, "precision=fp32 optimizer.name=adamw8bit"),
    ("small-tied", None, 512, "precision=fp32"),
    ("small-qwen3", None, 1024, "precision=fp32 lora.rank=16"),
    ("Llama-8B", "A100", 2048, "lora.rank=16 lora.quantize=nf4 memory.limit=7.4GiB"),
    ("Llama-8B", "A100", 131072, "lora.rank=16"),
    ("Mistral-7B", "4xT4", 32768, "lora.rank=64 batch.examples=4"),
    ("Llama-8B", "H100", 2048, "optimizer.dtype=bf16"),
    ("Llama-8B", "H100", 4096, "lora.rank=16 precision=fp8_rowwise memory.recompute=selective"),
    ("Llama-8B", "8xH100", 8192, ""),
    ("Llama-8B", "8xH100", 4096, "lora.rank=16"),
    ("Llama-8B", "64xH100", 32768, "parallel.context=4 parallel.replicas=2"),
    ("Llama-70B", "64xH100", 8192, "parallel.tensor=4 memory.recompute=full"),
    ("Llama-70B", "512xH100", 8192, "memory.recompute=full"),
    ("Qwen3.5-9B", "H100", 4096, "lora.rank=16"),
    ("Qwen3.5-9B", "8xH100", 8192, "memory.recompute=full"),
    ("Gemma-4-E4B", "H100", 4096, "lora.rank=16"),
    ("Gemma-4-E4B", "8xH100", 8192, ""),
    ("gpt-oss-20b", "H100", 4096, "lora.rank=16"),
    ("gpt-oss-20b", "L4", 2048, "lora.rank=16 lora.quantize=nf4"),
    ("gpt-oss-20b", "8xH100", 8192, ""),
]


class Storages(TorchDispatchMode):
    """The bytes of every storage that an operation has made and that is still alive, and their peak."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.live = self.peak = 0
        self.is_on_host = False

    def note(self, storage: torch.UntypedStorage, is_new: bool = True) -> None:
        key = id(storage)
        if key not in self.sizes:
            if not is_new:
                return
            self.sizes[key] = 0
            weakref.finalize(storage, self._set, key, None)
        self._set(key, storage.nbytes())

    def _set(self, key: int, size: int | None) -> None:
        self.live += (size or 0) - self.sizes.pop(key)
        if size is not None:
            self.sizes[key] = size
        self.peak = max(self.peak, self.live)

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # a DTensor then calls again with its parts
        if "wait_tensor" in operation.name():
            return arguments[0]  # as the real one does
        result = operation(*arguments, **keywords or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device.type != "meta":
                self.note(
                    tensor.untyped_storage(),
                    not self.is_on_host and not operation.is_view and not operation._schema.is_mutable,
                )
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        """FSDP resizes storages in place, and a CPU has no second memory to offload to."""
        resize, to_host = torch.UntypedStorage.resize_, recompute.to_host

        def resized(storage, size):
            resize(storage, size)
            self.note(storage, is_new=False)

        def uncounted(tensor):
            with mock.patch.object(self, "is_on_host", True):
                return to_host(tensor)

        patches = {"to_host": uncounted, "from_host": lambda saved: saved[0].clone()}
        with (
            self,
            mock.patch.object(torch.UntypedStorage, "resize_", resized),
            mock.patch.multiple(recompute, **patches),
        ):
            yield


@contextmanager
def faked(ranks: int) -> Iterator[World]:
    world = World("cpu")
    with ExitStack() as stack:
        if ranks > 1:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
            stack.callback(dist.destroy_process_group)
            world.size = ranks
            stack.enter_context(
                mock.patch.multiple(world, adopt=lambda _: None, all_gather_object=lambda value: [value])
            )
        yield world


def load_nothing(model) -> None:
    model.to_empty(device="cpu")
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.embeddings[0].weight
    for one in projections(model).values():
        one.matmuls.scales = [torch.ones(len(own), 1) for own in (one.shard.outputs, one.shard.inputs)]


def measure(shape: str, gpus: str | None, length: int, overrides: str) -> tuple[int, int, str]:
    """The predicted and the measured peak of tensors, over two forests and an update; and the plan's choices."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[shape] | {"max_position_embeddings": length}))
        config = load([folder, f"data.max_length={length}", f"batch.micro_tokens={length}", *overrides.split()])
        job, hardware = Job(config), described(gpus) if gpus else present("cpu")
        found = Planner(job, hardware, layout := layout_for(config, hardware)).estimate
    assert found.fits
    plan = replace(
        found.plan, attention="tiled", compile=False, compile_loss=False, grouped_experts=False, fused_recurrence=False
    )
    stats = ParamStats.of(job.spec.meta_model, layout.tensor, config.is_quantized)
    predicted = MemoryModel(stats, config.optimizer.name, plan, ForestLoad(length, length)).tensors().total
    tokens = np.random.default_rng(0).integers(0, 999, (2 * layout.dp_size, length), np.uint32) | TARGET
    batch, storages = Batch(1, list(map(Example, tokens))), Storages()
    nf4._levels()
    with faked(layout.devices) as world, ExitStack() as stack:
        mesh = Mesh(world, layout)
        if gpus:
            stack.enter_context(mock.patch.object(parallelize, "load_weights"))
        else:
            stack.enter_context(storages.watching())
        runner = ModelRunner(job.spec, RandomInit(shapes_of(job.spec.meta_model), 0, 0.02), config, plan, mesh)
        if gpus:
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            stack.enter_context(storages.watching())
            with mock.patch("torch.nn.modules.module.torch.utils.swap_tensors", side_effect=swap):
                load_nothing(runner.model)
        weights = {name: weight for name, weight in runner.model.named_parameters() if weight.requires_grad}
        optimizer = Optimizer(weights, config.optimizer, mesh, plan.offloads("optimizer"))
        forests = runner.prepare_inputs(batch)
        storages.peak = storages.live
        for inputs in forests:
            runner._sharding.before_forest(last=inputs is forests[-1])
            runner.model(inputs, 1.0).loss.backward()
        gradients.sum_over_tensor_ranks(weights, mesh)
        gradients.squared_norm(weights, mesh)
        if not gpus:  # in a large model, the update's pieces are too small to matter and too many to trace
            optimizer.step(1e-3, 1.0)
    choices = {"recompute": plan.recompute, "offload": plan.offload, "mlp_chunk": plan.mlp_chunk or "none"}
    return predicted, storages.peak, " ".join(f"{key}={value}" for key, value in choices.items() if value != "none")


def swap(first: torch.Tensor, second: torch.Tensor) -> None:
    """`swap_tensors` refuses a tensor that is weakly referred to, as every fake one is."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    for slot in itertools.chain(*(getattr(kind, "__slots__", ()) for kind in type(first).__mro__)):
        mine, theirs = getattr(first, slot), getattr(second, slot)
        setattr(first, slot, theirs), setattr(second, slot, mine)
    torch._C._swap_tensor_impl(first, second)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, help="all by default; from 0")
    print(
        "| Model | Devices | Tokens | Settings | Planned | Predicted MiB | Measured MiB | Error |\n" + "|---" * 8 + "|"
    )
    for shape, gpus, length, overrides in [CASES[row] for row in parser.parse_args().rows] or CASES:
        predicted, measured, choices = measure(shape, gpus, length, overrides)
        cells = shape, f"{gpus}, traced" if gpus else "CPU, real", f"{length:,}", overrides, choices
        figures = f"{predicted >> 20:,}", f"{measured >> 20:,}", f"{predicted / measured - 1:+.1%}"
        print(f"| {' | '.join((*cells, *figures))} |", flush=True)


if __name__ == "__main__":
    main()
