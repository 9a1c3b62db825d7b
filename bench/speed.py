"""Times Sapwood beside its peers on the same steps, each in a process of its own. The first step isn't counted."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from bench.workloads import MODEL, RANK, WORKLOADS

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
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.jsonl")
        rows.write_text("".join(json.dumps(row) + "\n" for row in workload.rows(steps)))
        settings = [f"model={MODEL}", f"data.train={rows}", "data.shuffle=false", f"batch.examples={workload.examples}"]
        settings += [f"lora.rank={RANK}", "export.merge=false"] if workload.lora else []
        run("sapwood", "train", *settings, "device=cpu", f"precision={precision}", f"output={folder}/run", *overrides)
        return [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]


def compare(name: str, precision: str, steps: int) -> None:
    workload = WORKLOADS[name]
    sizes = {peer: best_size(peer, name, precision) for peer in workload.peers}
    ours = sapwood_run(name, precision, steps)
    tokens, seconds = (sum(step[key] for step in ours[1:]) for key in ("tokens", "seconds"))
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
    target = workload.target if precision == "fp32" else 1
    print(f"  {tokens / seconds / rates[fastest]:.2f}x {fastest} (target {target}x)", flush=True)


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
