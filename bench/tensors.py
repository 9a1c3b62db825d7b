"""Planned tensors and traffic against measurement: real steps here, and large models' traced on fake ranks."""

import argparse
import itertools
import json
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.shapes import SHAPES
from sapwood._config.load import load
from sapwood._data.batching.batches import Batch
from sapwood._data.examples import TARGET, Example
from sapwood._kernels import nf4
from sapwood._models.files.sources import RandomInit, shapes_of
from sapwood._models.nn.layers import projections
from sapwood._parallel import expert, gradients, parallelize
from sapwood._parallel.mesh import Mesh
from sapwood._plan.plan import Plan
from sapwood._planner.hardware import described, present
from sapwood._planner.memory import MemoryModel
from sapwood._planner.param_stats import ParamStats
from sapwood._planner.shares import shares_of
from sapwood._planner.traffic import Traffic
from sapwood._planner.workload import ForestLoad
from sapwood._runtime.pinned import OffloadPool
from sapwood._runtime.world import World
from sapwood._setup.model_setup import ModelSetup, weight_format_of
from sapwood._setup.planning import layout_for, planner_without_data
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
    ("small-tied", None, 512, "precision=fp32 qat=q4_0"),
    ("small", None, 1024, "precision=fp32 qat=q4_0 lora.rank=16"),
    ("small", None, 1024, "precision=bf16 qat=q4_0 memory.recompute=full"),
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
    ("Llama-405B", "512xH100", 8192, "batch.examples=128 parallel.tensor=8 parallel.pipeline=8 parallel.interleave=2"),
    ("Qwen3-30B-A3B", "8xH100", 4096, "parallel.expert=8"),
    ("gpt-oss-120b", "64xH100", 4096, "batch.examples=128 parallel.expert=8 parallel.pipeline=4"),
    ("DeepSeek-V3", "1024xH100", 4096, "batch.examples=1024 parallel.expert=32 parallel.pipeline=8"),
    ("small-tied", "8xH100", 512, "batch.examples=8 parallel.tensor=2 parallel.pipeline=2"),
    ("small-experts", "8xH100", 512, "batch.examples=16 parallel.expert=2 parallel.pipeline=2 memory.recompute=full"),
]


def bytes_sent(name: str, arguments: tuple) -> float:
    """By one rank of a ring, or in an even all-to-all."""
    if not name.startswith(("c10d::", "_c10d_functional::")) or "_wrap_tensor" in name:
        return 0
    leaves, is_functional = tree_leaves(arguments), name.startswith("_c10d_functional")
    if is_functional:
        ranks = dist.distributed_c10d._resolve_process_group(arguments[-1]).size()
    else:
        ranks = dist.ProcessGroup.unbox(next(one for one in leaves if isinstance(one, torch.ScriptObject))).size()
    whole = max(one.nbytes for one in leaves if isinstance(one, torch.Tensor))
    whole *= ranks if is_functional and "all_gather" in name else 2 if "allreduce" in name.replace("_", "") else 1
    return whole * (ranks - 1) / ranks


class Storages(TorchDispatchMode):
    """The bytes of every storage that an operation has made and that is still alive, their peak, and those sent."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.live = self.peak = 0
        self.is_elsewhere = False
        self.sent = 0.0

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
        self.sent += bytes_sent(operation.name(), arguments)
        result = operation(*arguments, **keywords or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device.type != "meta":
                self.note(
                    tensor.untyped_storage(),
                    not self.is_elsewhere and not operation.is_view and not operation._schema.is_mutable,
                )
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        """FSDP resizes storages in place, a CPU has no second memory, and DTensor infers shapes on fake tensors."""
        resize, infer = torch.UntypedStorage.resize_, ShardingPropagator._propagate_tensor_meta_non_cached

        def resized(storage, size):
            resize(storage, size)
            self.note(storage, is_new=False)

        def uncounted(function):
            def call(*arguments):
                with mock.patch.object(self, "is_elsewhere", True):
                    return function(*arguments)

            return call

        def start_messages(operations):
            self.sent += sum(one.tensor.nbytes for one in operations if one.op is dist.isend)
            return []

        with (
            self,
            mock.patch.object(torch.UntypedStorage, "resize_", resized),
            mock.patch.object(OffloadPool, "to_host", uncounted(OffloadPool.to_host)),
            mock.patch.object(ShardingPropagator, infer.__name__, uncounted(infer)),
            mock.patch.object(dist, "batch_isend_irecv", start_messages),
        ):
            yield


@contextmanager
def faked(rank: int, ranks: int) -> Iterator[World]:
    world = World("cpu")
    with ExitStack() as stack:
        if ranks > 1:
            dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
            stack.callback(dist.destroy_process_group)
            stack.callback(_clear_sharding_prop_cache)  # which holds on to this rank's meshes
            world.rank, world.size = rank, ranks
            stack.enter_context(
                mock.patch.multiple(
                    world,
                    adopt=lambda *_: None,
                    all_gather_object=lambda value: [value, 0 if type(value) is int else value],
                )
            )
        yield world


def load_nothing(model) -> None:
    model.to_empty(device="cpu")
    if model.config.tie_word_embeddings and model.execution.stage.is_last:
        model.lm_head.weight = model.embeddings[0].weight
    for one in projections(model).values():
        one.matmuls.scales = [torch.ones(len(own), 1) for own in (one.shard.outputs, one.shard.inputs)]


class Measured(NamedTuple):
    """On the fullest rank: the peak of its tensors over a step. And the most that any rank sends."""

    planned_memory: int
    memory: int
    planned_traffic: int
    traffic: int
    choices: str


def measure(shape: str, gpus: str | None, length: int, overrides: str) -> Measured:
    """Of a pipeline, each rank that has other stages than those before it is traced."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[shape] | {"max_position_embeddings": length}))
        config = load([folder, f"data.max_length={length}", f"batch.micro_tokens={length}", *overrides.split()])
        hardware = described(gpus) if gpus else present("cpu")
        layout = layout_for(config, hardware)
        planner = planner_without_data(config, hardware, layout)
        setup, found = planner.model, planner.estimate
    assert found.fits
    plan = replace(
        found.plan, attention="tiled", compile=False, compile_loss=False, grouped_experts=False, fused_recurrence=False
    )
    stats = ParamStats.of(setup.spec.meta_model, layout.tensor, weight_format_of(config), layout.expert > 1)
    forests = config.batch.examples // layout.dp_size if layout.pipeline > 1 else 2
    tokens = np.random.default_rng(0).integers(0, 999, (forests * layout.dp_size, length), np.uint32) | TARGET
    batch, load_of_forests, by_rank = Batch(1, list(map(Example, tokens))), ForestLoad(length, length, 1, forests), []
    for share in shares_of(stats, plan):
        memory = MemoryModel(stats, config.optimizer.name, plan, load_of_forests, share, not gpus).tensors().total
        sent = sum(one.bytes for one in Traffic(stats, plan, share, forests, length, 1 - 1 / length).sent.values())
        storages = take_a_step(setup, plan, batch, share.rank * layout.ranks_per_stage, is_traced=bool(gpus))
        by_rank.append((memory, storages.peak, round(sent), round(storages.sent)))
    choices = {"recompute": plan.recompute, "offload": plan.offload, "mlp_chunk": plan.mlp_chunk or "none"}
    chosen = [f"{key}={value}" for key, value in choices.items() if value != "none"]
    memory, peak, _, _ = map(max, zip(*by_rank, strict=True))
    _, _, planned, sent = max(by_rank, key=lambda one: (abs(one[2] - one[3]), one[3]))  # a wrong one, if there is any
    return Measured(memory, peak, planned, sent, " ".join(chosen + ["gathered"] * plan.keep_gathered))


def take_a_step(setup: ModelSetup, plan: Plan, batch: Batch, rank: int, is_traced: bool) -> Storages:
    storages, config = Storages(), setup.config
    nf4._levels()
    with faked(rank, plan.layout.devices) as world, ExitStack() as stack:
        mesh = Mesh(world, plan.layout)
        stack.enter_context(mock.patch.object(parallelize, "load_weights") if is_traced else storages.watching())
        stack.enter_context(mock.patch("sapwood._training.runner.proven", return_value=plan))  # fake ranks send nothing
        runner = ModelRunner(setup.spec, RandomInit(shapes_of(setup.spec.meta_model), 0, 0.02), plan, mesh)
        if is_traced:
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            stack.enter_context(storages.watching())
            stack.enter_context(evenly_routed(setup, plan))
            with mock.patch("torch.nn.modules.module.torch.utils.swap_tensors", side_effect=swap):
                for model, sharding in runner.pipeline.stages.values():
                    load_nothing(model)
                    if plan.gathers_fp8:  # its hooks were on the tensors that have just been replaced
                        sharding.gather_in_fp8()
        held = (pair for model in runner.pipeline.models for pair in model.named_parameters())
        weights = {name: weight for name, weight in held if weight.requires_grad}
        optimizer = Optimizer(weights, config.optimizer, mesh, plan.offloads("optimizer"))
        forests = runner.prepare_inputs(batch)
        storages.peak = storages.live
        runner.pipeline.run(forests, lambda model, inputs: model(inputs, 1.0).loss)
        gradients.sum_over_tensor_ranks(weights, mesh)
        gradients.sum_tied_gradients({name: weights[name] for name in runner._tied}, mesh)
        gradients.squared_norm(weights, mesh)
        if not is_traced:  # in a large model, the update's pieces are too small to matter and too many to trace
            optimizer.step(1e-3, 1.0)
    return storages


def evenly_routed(setup: ModelSetup, plan: Plan) -> AbstractContextManager:
    """Fake tensors have no counts to read."""
    top_k = max((layer.moe.top_k for layer in setup.spec.meta_model.config.layers if layer.moe), default=0)
    rows = plan.micro_tokens * top_k // plan.layout.ranks_per_forest // (plan.mlp_pieces or 1) // plan.layout.expert
    return mock.patch.object(expert, "rows_by_rank", lambda *_: [[rows] * plan.layout.expert] * 2)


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
    columns = "Model", "Devices", "Tokens", "Settings", "Planned", "Predicted MiB", "Measured MiB", "Error"
    print(f"| {' | '.join(columns)} | Bytes sent, planned | And traced |\n{'|---' * 10}|")
    for shape, gpus, length, overrides in [CASES[row] for row in parser.parse_args().rows] or CASES:
        planned, measured, *traffic, choices = measure(shape, gpus, length, overrides)
        cells = shape, f"{gpus}, traced" if gpus else "CPU, real", f"{length:,}", overrides, choices
        figures = f"{planned >> 20:,}", f"{measured >> 20:,}", f"{planned / measured - 1:+.1%}"
        print(f"| {' | '.join((*cells, *figures, *(f'{sent:,}' for sent in traffic)))} |", flush=True)


if __name__ == "__main__":
    main()
