"""Tokens a second on one GPU, beside transformers and PEFT compiled. Needs no network: weights and tokens are drawn."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from bench.shapes import SHAPES

WARM_UP, TIMED = 3, 5


@dataclass(frozen=True)
class Case:
    shape: str
    length: int
    examples: int  # in a step
    lora: bool = True
    precision: str = "bf16"
    shared: int = 0  # tokens of system prompt
    share: bool = True
    target: str = ""


EIGHT, THREE = Case("Llama-8B", 4096, 4, target="16,000"), Case("Llama-2.65B", 2048, 16, lora=False, target="29,000")
CASES = {
    "8b-lora": EIGHT,
    "8b-lora-peer": replace(EIGHT, target=""),
    "8b-lora-fp8": replace(EIGHT, precision="fp8", target="1.2x bf16"),
    "3b": THREE,
    "3b-peer": replace(THREE, target=""),
    "3b-fp8": replace(THREE, precision="fp8", target="36,000"),
    "8b-prompt": Case("Llama-8B", 1100, 64, shared=1000, target="6x unshared"),
    "8b-prompt-unshared": Case("Llama-8B", 1100, 16, shared=1000, share=False),
}


def tokens_for(case: Case, step: int) -> np.ndarray:
    tokens = np.random.default_rng(step).integers(0, SHAPES[case.shape]["vocab_size"], (case.examples, case.length))
    tokens[:, : case.shared] = tokens[0, : case.shared]
    return tokens


class DrawnOnDevice:
    """Drawing billions of weights on the host would take longer than the benchmark."""

    def __init__(self, shapes: dict, device: torch.device) -> None:
        self.shapes, self._device = shapes, device

    def read(self, name: str, region: tuple = ()) -> torch.Tensor:
        shape = self.shapes[name]
        return (torch.randn(shape, device=self._device) * 0.02 + (len(shape) == 1))[region]


def sapwood(case: Case, device: str):
    from sapwood._commands.job import Job
    from sapwood._commands.plan import Planning
    from sapwood._config.layout import Layout
    from sapwood._config.load import load
    from sapwood._data.examples import TARGET, Example
    from sapwood._data.steps import Step
    from sapwood._model.weights import shapes_of
    from sapwood._parallel.mesh import Mesh
    from sapwood._parallel.world import World
    from sapwood._plan.hardware import present
    from sapwood._training.trainer import Trainer

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[case.shape] | {"max_position_embeddings": 8192}))
        settings = {"data.max_length": case.length, "batch": {"examples": case.examples, "share_prefixes": case.share}}
        job = Job(load([folder, settings, {"precision": case.precision, "lora": {} if case.lora else None}]))
        plan, world = Planning(job, present(device), Layout()).assessment.plan, World(device)
        model = job.outline(plan)
    trainer = Trainer(model, DrawnOnDevice(shapes_of(model), world.device), job.config, plan, Mesh(world, Layout()))
    flags = (np.arange(case.length) > case.shared).astype(np.uint32) * TARGET
    packed = (tokens_for(case, number).astype(np.uint32) | flags for number in range(WARM_UP + TIMED))
    for step in trainer.ahead(Step(number, list(map(Example, rows))) for number, rows in enumerate(packed, 1)):
        assert trainer.take(step, 1e-5).is_finite
        yield


def peer(case: Case, device: str):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(device):
        config = AutoConfig.for_model(**SHAPES[case.shape], use_cache=False)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if case.lora else torch.float32)
    for block in model.model.layers if device != "cpu" else ():
        block.compile()
    if case.lora:
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-5, fused=True)
    for number in range(WARM_UP + TIMED):
        for ids in torch.from_numpy(tokens_for(case, number)).to(device).split(max(4096 // case.length, 1)):
            with torch.autocast(device, torch.bfloat16):
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield


def measure(name: str, rehearse: bool) -> None:
    case, device, ends = CASES[name], "cpu" if rehearse else "cuda", []
    if rehearse:
        case = replace(case, shape="small", length=case.length // 64, shared=case.shared // 100, examples=2)
    for _ in (peer if name.endswith("peer") else sapwood)(case, device):
        torch.get_device_module(device).synchronize()
        ends.append(time.perf_counter())
    rate = TIMED * case.examples * case.length / (ends[-1] - ends[-1 - TIMED])
    memory = "" if rehearse else f"{torch.cuda.max_memory_reserved() / 2**30:6.1f} GiB"
    print(
        f"{name:20}{rate:10,.0f} tokens/s {memory}  {case.target and f'(target on an H100: {case.target})'}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes on the CPU, to check the benchmark itself")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    if len(options.cases) == 1 or options.rehearse:
        for name in options.cases:
            measure(name, options.rehearse)
        return
    print(torch.cuda.get_device_name(), "torch", torch.__version__, flush=True)
    deadline = time.monotonic() + 570
    for name in options.cases:
        try:
            subprocess.run([sys.executable, "-m", "bench.gpu", name], timeout=max(deadline - time.monotonic(), 1))
        except subprocess.TimeoutExpired:
            print(f"{name:20} didn't end within the ten minutes; run it alone with ARGS={name}")


if __name__ == "__main__":
    main()
