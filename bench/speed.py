"""Times Sapwood beside its peers on the same steps, which they take in turn."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import torch

from bench.turns import Contestant, Hook, Ratio, contestant, duel, processor
from bench.workloads import WORKLOADS

SETUPS = Path("build/bench/microbatches.json")


def run(*arguments: object) -> str:
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return done.stdout


def best_setup(peer: str, name: str, precision: str) -> str:
    """Searched once for each kind of processor."""
    key = f"{processor()} {peer} {name} {precision}"
    known = json.loads(SETUPS.read_text()) if SETUPS.exists() else {}
    if key not in known:
        known[key] = run("bench.peers", peer, name, precision, "best").split()[-1]
        SETUPS.parent.mkdir(parents=True, exist_ok=True)
        SETUPS.write_text(json.dumps(known, indent=2))
    return known[key]


def matmul_rate(precision: str) -> float:
    """FLOPs a second in a large product, by the faster of PyTorch's two libraries."""
    x = torch.randn(2048, 2048, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    matmuls = [lambda: x @ x.T]
    if torch.backends.mkldnn.is_available() and precision == "fp32":
        matmuls.append(lambda: torch.ops.mkldnn._linear_pointwise(x, x, None, "none", [], ""))
    return 2 * len(x) ** 3 / min(statistics.median(timeit.repeat(one, number=1, repeat=5)) for one in matmuls)


def against(
    peer: str, name: str, precision: str, rounds: int, *overrides: str, ranks: int = 1, after_ours: Hook | None = None
) -> tuple[Ratio, Contestant]:
    setup, steps = best_setup("plain" if ranks > 1 else peer, name, precision), rounds + 2
    with tempfile.TemporaryDirectory() as folder:
        settings = [*WORKLOADS[name].settings(Path(folder), steps), f"precision={precision}", *overrides]
        with (
            contestant(["bench.ours", *settings], ranks) as ours,
            contestant(["bench.peers", peer, name, precision, setup, steps], ranks) as theirs,
        ):
            ratio = duel(ours, theirs, rounds, after_ours)
            reference = json.loads(Path(folder, "run/run.json").read_text()).get("reference_seconds", 0) / steps
    if reference:  # Sapwood scores with it once, before training, and the peer in every step
        ours.seconds = [seconds + reference for seconds in ours.seconds]
        ratio = Ratio([their / our for our, their in zip(ours.seconds, theirs.seconds, strict=True)])
    tokens = sum(facts["tokens"] for facts in ours.facts)
    speeds = [f"{tokens / sum(one.seconds):,.0f} tokens/s in {one.gib:.1f} GiB" for one in (ours, theirs)]
    print(f"  {ratio} {peer}: {speeds[0]}, against {speeds[1]} in microbatches of {setup}", flush=True)
    return ratio, ours


def compare(name: str, precision: str, rounds: int, peers: list[str] | None) -> None:
    def note_rate(ours: Contestant) -> None:
        ours.facts[-1]["matmul_rate"] = matmul_rate(precision)

    print(f"\n{name}, {precision}", flush=True)
    peers = peers or list(WORKLOADS[name].peers)
    found = {peer: against(peer, name, precision, rounds, after_ours=note_rate) for peer in peers}
    fastest = min(found, key=lambda peer: found[peer][0].median)
    steps = [step for _, ours in found.values() for step in zip(ours.facts, ours.seconds, strict=True)]
    share = statistics.median(facts["flops"] / seconds / facts["matmul_rate"] for facts, seconds in steps)
    ratio, rate = found[fastest][0], statistics.median(facts["matmul_rate"] for facts, _ in steps)
    print(f"  {ratio} the fastest, {fastest}; useful work at {share:.0%} of the matmul rate, {rate / 1e9:,.0f} GFLOP/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--peers", nargs="+", choices=["plain", "trl", "trl-dpo"], help="each workload's own by default"
    )
    options = parser.parse_args()
    print(f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name in options.workloads:
        compare(name, options.precision, options.rounds, options.peers)


if __name__ == "__main__":
    main()
