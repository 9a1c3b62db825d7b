"""Times generating on one GPU, with an 8B Llama whose weights are drawn on the device. It needs no network.

A step's "floor" is the time to read the weights and the rows' keys and values once, at an H100's measured bandwidth.
Nothing is drafted, since a random model repeats itself. Its logits are nearly flat, which is top-p's slowest case.
"""

import argparse
import gc
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from bench.shapes import SHAPES
from sapwood._config.schema import Lora
from sapwood._inference.graphs import _Rows
from sapwood._inference.paged_engine import PagedEngine
from sapwood._inference.replies import Reply, Request, SamplingParams, StopCriteria
from sapwood._kernels.sampling import Distribution
from sapwood._models.files.pretrained import find_pretrained
from sapwood._models.files.sources import shapes_of
from sapwood._models.spec import ModelSpec
from sapwood._parallel.mesh import Mesh
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._plan.plan import Plan, SamplingPlan
from sapwood._runtime.world import World
from sapwood._training.runner import ModelRunner

BANDWIDTH = 3.0e12
PARTS = ["decode", "top_p", "prefill", "rows", "lora", "nf4", "transformers"]
PLAN = SamplingPlan(rows=512, bytes=2**35, micro_tokens=8192, tokens=2**17, graphs=True, steps_at_once=8)
RANDOM = Distribution(1.0)


class DrawnWeights:
    """Random weights that are drawn on the device. Norms' weights are ones."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], device: torch.device) -> None:
        self.shapes = shapes
        self._device = device

    def read(self, name: str, region: tuple[slice, ...] = ()) -> torch.Tensor:
        weight = torch.ones(self.shapes[name], dtype=torch.bfloat16, device=self._device)
        return (weight.normal_(0, 0.02) if weight.ndim > 1 else weight)[region]


class Bench:
    """Each name in `PARTS` is a method, which prints its figures."""

    def __init__(self, folder: Path, is_rehearsal: bool, profiles: bool) -> None:
        self._device = torch.device("cpu" if is_rehearsal else "cuda")
        self._config = SHAPES["small" if is_rehearsal else "Llama-8B"] | {"max_position_embeddings": 8192}
        self._plan = replace(PLAN, graphs=not is_rehearsal)
        self._max_rows = 2 if is_rehearsal else PLAN.rows
        self._prompt_length = 8 if is_rehearsal else 256
        self._steps = 8 if is_rehearsal else 48
        self._profiles = profiles
        self._random = np.random.default_rng(0)
        (folder / "config.json").write_text(json.dumps(self._config))
        self._base = find_pretrained(str(folder))

    def decode(self) -> None:
        with self._engine(self._plain_runner) as engine:
            for rows in 1, 16, 64, 256:
                self._time_decoding("bf16", engine, rows, profiles=rows in (1, 256))
            self._time_decoding("bf16", engine, 1, prompt_length=24 * self._prompt_length)

    def top_p(self) -> None:
        with self._engine(self._plain_runner) as engine:
            for rows in 1, 256:
                self._time_decoding("top_p=0.9", engine, rows, Distribution(1.0, top_p=0.9))
            self._time_decoding("top_k=50, top_p=0.9", engine, 256, Distribution(1.0, 50, 0.9))

    def prefill(self) -> None:
        with self._engine(self._plain_runner) as engine:
            for rows, length in (32, 2 * self._prompt_length), (2, 32 * self._prompt_length):
                rows = min(rows, self._max_rows)
                for _ in range(2):  # the first time warms up
                    engine.reset()
                    self._add(engine, rows, length, 1, RANDOM)
                    seconds = self._seconds(lambda: self._run_until(engine, lambda: not engine.has_work))
                print(f"prefill, {rows} prompts of {length}: {rows * length / seconds:,.0f} tokens/s")

    def rows(self) -> None:
        """The cost of a pass against its rows, which the planner's `pass_overhead` stands for."""
        counts = sorted({min(rows, self._max_rows) for rows in (1, 8, 32, 128, 256, 512)})
        with self._engine(self._plain_runner) as engine:
            seconds = [self._time_decoding("short rows", engine, rows, prompt_length=8) for rows in counts]
        per_row, fixed = np.polyfit(counts, seconds, 1)
        print(f"a step costs {1e3 * fixed:.2f} ms, and {1e6 * per_row:.1f} us a row: {fixed / per_row:.0f} rows' worth")

    def lora(self) -> None:
        runner = self._runner(Lora(rank=16))
        for label in "LoRA", "LoRA, second round":
            with self._engine(runner) as engine:
                for rows in 1, 64:
                    self._time_decoding(label, engine, rows)

    def nf4(self) -> None:
        runner = self._runner(Lora(rank=16, quantize="nf4"))
        with self._engine(runner, copies_base=False) as engine:
            for rows in 1, 16, 64:
                self._time_decoding("NF4 with LoRA, packed", engine, rows, profiles=rows == 1)
        with self._engine(runner, copies_base=True) as engine:
            self._time_decoding("NF4 with LoRA, unpacked for the round", engine, 1)

    def transformers(self) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        with self._device:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**self._config), dtype=torch.bfloat16).eval()

        def seconds_for(rows: int, tokens: int) -> float:
            ids = torch.randint(self._config["vocab_size"], (rows, self._prompt_length), device=self._device)
            settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": True, "top_k": 0}
            mask = torch.ones_like(ids)
            return self._seconds(lambda: model.generate(ids, attention_mask=mask, pad_token_id=0, **settings))

        steps = self._steps // 2
        for rows in 1, min(64, self._max_rows):
            seconds_for(rows, steps + 1)  # attention may be planned anew for each length
            seconds = (seconds_for(rows, steps + 1) - seconds_for(rows, 1)) / steps
            print(f"transformers, {rows} rows: {rows / seconds:,.0f} tokens/s, {1e3 * seconds:.2f} ms a step")

    @cached_property
    def _plain_runner(self) -> ModelRunner:
        return self._runner(None)

    def _runner(self, lora: Lora | None) -> ModelRunner:
        spec = ModelSpec(self._base, lora, is_frozen=lora is None)
        precision = "fp32" if self._device.type == "cpu" else "bf16"
        plan = Plan(ParallelDims(), precision, micro_tokens=2048, quantize=lora.quantize if lora else "none")
        mesh = Mesh(World(self._device.type, is_alone=True), plan.layout)
        return ModelRunner(spec, DrawnWeights(shapes_of(spec.meta_model), self._device), plan, mesh)

    @contextmanager
    def _engine(self, runner: ModelRunner, **changes: object) -> Iterator[PagedEngine]:
        """Yields the engine for a round of sampling, as a run that trains gets it."""
        started = self._now()
        with runner.sampling(replace(self._plan, **changes)) as engine:
            print(f"the round began in {self._now() - started:.2f} s")
            yield engine

    def _add(self, engine: PagedEngine, rows: int, length: int, new_tokens: int, how: Distribution) -> list[Reply]:
        params = SamplingParams(StopCriteria(tokenizer=None), how)
        prompts = self._random.integers(self._config["vocab_size"], size=(rows, length)).tolist()
        return [engine.add(Request(prompt, new_tokens, row), params)[0] for row, prompt in enumerate(prompts)]

    def _time_decoding(
        self,
        label: str,
        engine: PagedEngine,
        rows: int,
        how: Distribution = RANDOM,
        prompt_length: int | None = None,
        profiles: bool = False,
    ) -> float:
        """Prints and returns the seconds of a step, with the host's work, once every row has been prefilled."""
        rows = min(rows, self._max_rows)
        prompt_length = prompt_length or self._prompt_length
        engine.reset()
        last = self._add(engine, rows, prompt_length, 1000, how)[-1]
        start_up = self._seconds(lambda: self._run_until(engine, lambda: len(last.tokens) > 8))
        before = len(last.tokens)
        seconds = self._seconds(lambda: self._run_until(engine, lambda: len(last.tokens) >= before + self._steps))
        seconds /= len(last.tokens) - before

        context = prompt_length + before + self._steps // 2
        line = f"{label}, {rows} rows of {context}: {rows / seconds:,.0f} tokens/s, {1e3 * seconds:.2f} ms a step"
        line += f" (floor {1e3 * self._bytes_read(engine, rows * context) / BANDWIDTH:.2f}"
        for graphs in engine._graphs.values():
            _Rows(*graphs._rows).positions.sub_(1).clamp_(min=0)  # back to the last that have slots
            replay_seconds = self._seconds(lambda graphs=graphs: [graphs.run() for _ in range(8)]) / 8
            line += f", the graph alone {1e3 * replay_seconds:.2f}"
        print(f"{line}); the first 9 tokens took {start_up:.2f} s")
        if profiles and self._profiles:
            self._print_kernels(engine, last)
        return seconds

    def _bytes_read(self, engine: PagedEngine, tokens: int) -> int:
        weights = [weight for name, weight in engine.model.named_parameters() if "embed_tokens" not in name]
        bytes_per_token = engine.model.cache_shapes().bytes_per_token(engine.model.execution.dtype.itemsize)
        return sum(weight.nbytes for weight in weights) + tokens * bytes_per_token

    def _print_kernels(self, engine: PagedEngine, reply: Reply) -> None:
        before = len(reply.tokens)
        with torch.profiler.profile() as profile:
            self._seconds(engine.step)
        steps = len(reply.tokens) - before
        kernels = [event for event in profile.key_averages() if event.device_type.name == self._device.type.upper()]
        kernels.sort(key=lambda kernel: -kernel.self_device_time_total)
        launches = sum(kernel.count for kernel in kernels) / steps
        print(f"  {launches:.0f} kernels a step, in {sum(k.self_device_time_total for k in kernels) / steps:.0f} us")
        for kernel in kernels[:18]:
            print(f"  {kernel.self_device_time_total / steps:7.0f} us {kernel.count / steps:6.1f} x {kernel.key[:90]}")

    @staticmethod
    def _run_until(engine: PagedEngine, is_done: Callable[[], bool]) -> None:
        while engine.has_work and not is_done():
            engine.step()

    def _seconds(self, function: Callable[[], object]) -> float:
        started = self._now()
        function()
        return self._now() - started

    def _now(self) -> float:
        torch.get_device_module(self._device).synchronize()
        return time.perf_counter()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--profile", action="store_true", help="print the kernels of one step")
    parser.add_argument("--rehearse", action="store_true", help="run a tiny model on the CPU; its times mean nothing")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if not options.rehearse:
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")

    failed = []
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.rehearse, options.profile)
        for part in options.parts:
            started = time.perf_counter()
            try:
                getattr(bench, part)()
            except Exception:
                traceback.print_exc()
                failed.append(part)
            gc.collect()
            torch.cuda.empty_cache()
            print(f"[{part}: {time.perf_counter() - started:.0f} s]")
    if failed:
        print(f"Failed: {', '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
