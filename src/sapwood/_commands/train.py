"""`sapwood train`."""

from pathlib import Path
from typing import Any

import torch

from sapwood import _files
from sapwood._commands.export import write_result
from sapwood._commands.job import Job, anchored
from sapwood._config.load import RUN_CONFIG, dump
from sapwood._config.schema import Config
from sapwood._console import say
from sapwood._data import summary
from sapwood._data.cut import Cutter
from sapwood._errors import Refused
from sapwood._model.build import DTYPES, first_weights, outline
from sapwood._model.weights import fill
from sapwood._plan.flops import Flops
from sapwood._plan.hardware import present
from sapwood._plan.plan import learning_rate, make_plan
from sapwood._training import loop
from sapwood._training.device import keep_freed_memory
from sapwood._training.meters import Meter
from sapwood._training.optimizer import Optimizer
from sapwood._training.schedule import Rates, in_steps
from sapwood._training.trainer import Trainer


class _Live:
    def __init__(self, tensors: dict[str, torch.nn.Parameter]) -> None:
        self._tensors, self.shapes = tensors, {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def read(self, name: str, region: tuple[slice, ...] = ()) -> torch.Tensor:
        return self._tensors[name].detach()[region].cpu()


def train(config: Config) -> dict[str, Any]:
    folder = Path(config.output or "")
    if folder.exists() and any(folder.iterdir()):
        raise Refused(f"{folder} isn't empty. Choose another output.")
    job = Job(config)
    steps = job.steps()
    summary.warn_of_repeats(summary.counts(job.data, steps), 0 if config.steps else config.epochs)
    plan = make_plan(config, present(config.device)[0], max(pool.totals.longest for pool in steps.stream.pools))
    model = outline(job.base, config.lora, DTYPES[plan.precision])
    model.device = torch.device(plan.hardware.kind)
    flops = Flops.of(model)
    start = first_weights(model, job.base, config.init, config.seed)
    keep_freed_memory()
    fill(model, start, model.device, lambda _: ())
    folder.mkdir(parents=True, exist_ok=True)
    _files.write_text(folder / RUN_CONFIG, dump(anchored(config)))
    cutter = Cutter(plan.micro_tokens, config.batch.share_prefixes, key_cost=flops.key_cost)
    trainer = Trainer(model, cutter, config.seed if config.lora and config.lora.dropout else None)
    optimizer = Optimizer(model, config.optimizer)
    warmup = in_steps(config.schedule.warmup, steps.total)
    rates = Rates(config.schedule, learning_rate(config, model.shape.width), steps.total, warmup)
    meter = Meter(flops, plan, model.device)
    last = loop.run(config, trainer, optimizer, steps, rates, meter, job.data.evals, folder)
    write_result(job, _Live(optimizer.weights), folder)
    say(f"The result is in {folder}.")
    return last
