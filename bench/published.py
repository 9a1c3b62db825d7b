"""The planner's time model beside other trainers' published throughputs, for the same models, batches and layouts."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import sapwood
from bench.shapes import SHAPES


class Published(NamedTuple):
    source: str
    shape: str
    gpus: int
    length: int
    examples: int  # in a step
    settings: str
    tokens_per_second: int  # on each GPU


SELECTIVE, FULL = "memory.recompute=selective", "memory.recompute=full"
RUNS = [
    Published("torchtitan", "Llama-8B", 8, 8192, 16, f"{SELECTIVE} compile=false", 5762),
    Published("torchtitan", "Llama-8B", 8, 8192, 16, SELECTIVE, 6667),
    Published("torchtitan", "Llama-8B", 8, 8192, 16, f"{SELECTIVE} precision=fp8", 8532),
    Published("torchtitan", "Llama-8B", 128, 8192, 256, SELECTIVE, 6514),
    Published("torchtitan", "Llama-8B", 8, 65536, 4, f"{FULL} precision=fp8 context=2", 2540),
    Published("torchtitan", "Llama-70B", 256, 8192, 512, f"{FULL} precision=fp8 tensor=8", 829),
    Published(
        "torchtitan", "Llama-405B", 512, 8192, 256, f"{FULL} precision=fp8 tensor=8 pipeline=8 interleave=2", 128
    ),
    Published("Automodel", "Qwen3-30B-A3B", 8, 4096, 512, "expert=8", 12040),
    Published("Automodel", "gpt-oss-20b", 8, 4096, 256, "", 13058),
    Published("Automodel", "gpt-oss-120b", 64, 4096, 512, "", 7626),
    Published("Automodel", "DeepSeek-V3", 1024, 4096, 8192, "pipeline=4 interleave=8 expert=64", 865),
    Published("Megatron", "Llama-8B", 8, 8192, 128, "precision=fp8", 14451),
    Published("Megatron", "Llama-70B", 64, 8192, 128, "precision=fp8 tensor=4 pipeline=8 interleave=5", 1602),
    Published(
        "Megatron", "Llama-405B", 1024, 8192, 512, "precision=fp8 tensor=8 context=2 pipeline=8 interleave=8", 292
    ),
    Published("Megatron", "gpt-oss-120b", 64, 4096, 512, "pipeline=4 expert=8", 5630),
]
_LAYOUT = ("tensor", "context", "pipeline", "interleave", "expert")


def modelled(run: Published) -> float:
    """Tokens a second on each GPU. What the run doesn't state, the planner chooses."""
    settings = [f"parallel.{one}" if one.startswith(_LAYOUT) else one for one in run.settings.split()]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[run.shape] | {"max_position_embeddings": run.length}))
        fixed = {f"parallel.{key}": 1 for key in (*_LAYOUT, "replicas")}  # so that no other layout is weighed
        step = {"data.max_length": run.length, "batch.examples": run.examples, "machine.memory": "2TB"}
        plan = sapwood.plan(folder, fixed | step, *settings, gpu=f"{run.gpus}xH100")
    assert plan["fits"]
    return plan["tokens_per_second"] / run.gpus


def main() -> None:
    print("| Source | Model | H100s | Step | Settings | Published | Modelled | Error |\n" + "|---" * 8 + "|")
    for run in RUNS:
        ours, theirs = modelled(run), run.tokens_per_second
        settings = run.settings.replace("memory.", "").replace("precision=", "")
        cells = run.source, run.shape, f"{run.gpus:,}", f"{run.examples:,} x {run.length:,}", settings
        print(f"| {' | '.join(cells)} | {theirs:,} | {ours:,.0f} | {ours / theirs - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
