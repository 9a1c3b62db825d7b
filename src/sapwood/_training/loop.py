"""The one loop."""

import json
from pathlib import Path
from typing import Any

from sapwood._config.schema import Config
from sapwood._console import progress, say
from sapwood._data.pool import Pool
from sapwood._data.steps import Steps
from sapwood._training.meters import Meter
from sapwood._training.optimizer import Optimizer
from sapwood._training.schedule import Rates
from sapwood._training.trainer import Trainer


def run(
    config: Config,
    trainer: Trainer,
    optimizer: Optimizer,
    steps: Steps,
    rates: Rates,
    meter: Meter,
    evals: dict[str, Pool],
    folder: Path,
) -> dict[str, Any]:
    last: dict[str, Any] = {}

    def write(entry: dict[str, Any]) -> None:
        last.update(entry)
        with (folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def evaluate(step: int) -> None:
        if evals:
            sums = [trainer.evaluate(pool, config.eval.limit) for pool in evals.values()]
            write({"step": step, "eval_loss": sum(loss for loss, _ in sums) / sum(count for _, count in sums)})
            say(f"step {step}  eval loss {last['eval_loss']:.4f}")

    evaluate(0)
    with progress("Training", steps.total, every_update=True) as update:
        for step in steps:
            meter.start()
            forests = trainer.cutter.forests(step.examples)
            loss, norm = float(trainer.backward(step, forests)), float(optimizer.squared_norm().sqrt())
            optimizer.update(rates.at(step.number), norm)
            optimizer.clear()
            entry = {"step": step.number, "loss": loss, "grad_norm": norm, "lr": rates.at(step.number)}
            if step.number % config.log.every == 0 or step.number == steps.total:
                write(entry | meter.read(step, forests))
                update(
                    step.number,
                    f"step {step.number}/{steps.total}  loss {loss:.4f}",
                )
            if step.number == steps.total or (config.eval.every and step.number % config.eval.every == 0):
                evaluate(step.number)
    return last
