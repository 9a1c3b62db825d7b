"""Times Sapwood beside its peers on the same steps, each in a process of its own. The first step isn't counted."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import torch

from bench.workloads import WORKLOADS

SIZES = Path("build/bench/microbatch-sizes.json")


def run(*arguments: object) -> str:
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return done.stdout


def peer_run(peer: str, name: str, precision: str, size: object, steps: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        run("bench.peers", peer, name, precision, size, steps, result := Path(folder, "result.json"))
        return json.loads(result.read_text())


def best_size(peer: str, name: str, precision: str) -> int:
    """Searched once for each kind of processor."""
    key = f"{torch.cpu.get_capabilities()['cpu_name']} {peer} {name} {precision}"
    known = json.loads(SIZES.read_text()) if SIZES.exists() else {}
    if key not in known:
        known[key] = peer_run(peer, name, precision, "best", 0)["size"]
        SIZES.parent.mkdir(parents=True, exist_ok=True)
        SIZES.write_text(json.dumps(known, indent=2))
    return known[key]


def sapwood_run(name: str, precision: str, steps: int, *overrides: str) -> list[dict]:
    """Its steps' metrics. The time of a reference pass is divided among them."""
    with tempfile.TemporaryDirectory() as folder:
        run("sapwood", "train", *WORKLOADS[name].settings(Path(folder), steps), f"precision={precision}", *overrides)
        found = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]
        reference = json.loads(Path(folder, "run/run.json").read_text()).get("reference_seconds", 0)
    for step in found:
        step["flops"] = 1e12 * step["tflops_per_device"] * step["seconds"]
        step["seconds"] += reference * step["tokens"] / sum(other["tokens"] for other in found)
    return found


def matmul_rate(precision: str) -> float:
    """FLOPs a second in a large product, by the faster of PyTorch's two libraries."""
    x = torch.randn(2048, 2048, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    matmuls = [lambda: x @ x.T]
    if torch.backends.mkldnn.is_available() and precision == "fp32":
        matmuls.append(lambda: torch.ops.mkldnn._linear_pointwise(x, x, None, "none", [], ""))
    return 2 * len(x) ** 3 / min(statistics.median(timeit.repeat(one, number=1, repeat=11)) for one in matmuls)


def compare(name: str, precision: str, steps: int) -> None:
    workload = WORKLOADS[name]
    sizes = {peer: best_size(peer, name, precision) for peer in workload.peers}
    before, ours, after = matmul_rate(precision), sapwood_run(name, precision, steps), matmul_rate(precision)
    tokens, seconds, flops = (sum(step[key] for step in ours[1:]) for key in ("tokens", "seconds", "flops"))
    print(f"\n{name}, {precision}\n  {'':10}{'tokens/s':>9}{'peak GiB':>10}  microbatch")
    print(f"  {'sapwood':10}{tokens / seconds:9,.0f}{ours[-1]['peak_memory_bytes'] / 2**30:10.2f}  auto", flush=True)
    rates = {}
    for peer, size in sizes.items():
        found = peer_run(peer, name, precision, size, steps)
        rates[peer] = tokens / sum(found["seconds"])
        print(f"  {peer:10}{rates[peer]:9,.0f}{found['memory'] / 2**30:10.2f}  {size} examples", flush=True)
    fastest = max(rates, key=rates.get)
    as_many = sizes[fastest] * tokens // (workload.examples * (steps - 1))
    memory = sapwood_run(name, precision, 2, f"batch.micro_tokens={as_many}")[-1]["peak_memory_bytes"]
    print(f"  {'sapwood':10}{'':9}{memory / 2**30:10.2f}  {as_many:,} tokens, as many as {fastest}")
    target, rate = workload.target if precision == "fp32" else 1, (before + after) / 2
    print(f"  {tokens / seconds / rates[fastest]:.2f}x {fastest} (target {target}x)")
    print(f"  useful work at {flops / seconds / rate:.0%} of the matmul rate, {rate / 1e9:,.0f} GFLOP/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    print(f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name in options.workloads:
        compare(name, options.precision, options.steps)


if __name__ == "__main__":
    main()
