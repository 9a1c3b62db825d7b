"""`sapwood verify`: this config's loss and gradient on the user's own data, against a plain reference."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch

from sapwood._commands.job import Job
from sapwood._commands.plan import Planning
from sapwood._commands.preference import check_preferences
from sapwood._commands.ranks import Result, on_every_device
from sapwood._config.layout import Layout
from sapwood._config.schema import Config
from sapwood._console import say
from sapwood._data.steps import Step
from sapwood._hashing import seed_of
from sapwood._model.base import Base
from sapwood._model.build import first_weights, outline
from sapwood._model.formats import as_rounded_by_nf4
from sapwood._model.overrides import overridden
from sapwood._model.weights import Drawn, Held, Layered, Weights, shapes_of
from sapwood._parallel.mesh import Mesh, region_of
from sapwood._parallel.watch import watched
from sapwood._parallel.world import World
from sapwood._plan.hardware import Hardware, host_memory
from sapwood._training.preference import Preference, ReferenceScores
from sapwood._training.reference import Reference, relative_errors
from sapwood._training.trainer import Trainer

# Of the loss, and of the worst gradient tensor.
TOLERANCES = {"fp32": (1e-5, 5e-4), "fp16": (2e-3, 3e-2), "bf16": (2e-2, 2e-1), "fp8": (1e-1, 6e-1)}
_MOST_TOKENS = 8192
_MOST_PARAMETERS = 1.5e9
_BYTES_FOR_A_PARAMETER = 48  # two models with their gradients, and room to work


def verify(config: Config) -> Result:
    return on_every_device("verify", config, partial(_verify, config))


def _verify(config: Config, world: World, hardware: Hardware, layout: Layout) -> Result:
    job = Job(config)
    step = _shortened(next(iter(world.first_then_rest(job.steps))))
    plan = world.on_first(lambda: Planning(job, hardware, layout).assessment.plan)
    world.first_then_rest(lambda: check_preferences(job, plan))
    if config.dpo.reference:
        say("Both sides take the model itself as the reference, since dpo.reference only supplies constants.")
    base, is_narrowed = _cut_down(
        job.base, world.on_first(lambda: min(_MOST_PARAMETERS, host_memory() / _BYTES_FOR_A_PARAMETER))
    )
    config, model = job.config, job.outline(plan, base)
    shapes = shapes_of(model)
    if is_narrowed:
        start = first_weights(model, base, "random", config.seed, config.lora)
    else:
        start = world.first_then_rest(lambda: job.first_weights(job.outline(plan)))
    weights = Layered(_moved_adapters(shapes, config.seed), start)
    plain = as_rounded_by_nf4(model, weights) if config.is_quantized else weights

    with _scratch(world) as folder, watched(world, folder):
        trainer = Trainer(model, weights, config, plan, Mesh(world, layout))
        if job.has_pairs:
            (scores := ReferenceScores()).add(trainer, step.examples)
            trainer.objective = Preference(config.dpo, scores, trainer.mesh, model.balance)
        outcome = trainer.gradient(step)
        loss, expected = math.nan, dict[str, torch.Tensor]()
        if world.rank == 0:
            reference = Reference(base, plain, config.lora)
            loss, expected = reference.gradient(step, trainer.dropout_seed(step), model.balance, config.dpo)
        differences = _differences(trainer, outcome.loss_scale, expected)

    def judge() -> Result:
        errors = {name: _or_huge(error) for name, error in relative_errors(differences, expected).items()}
        worst, loss_error = max(errors, key=errors.__getitem__), _or_huge(abs(outcome.figures["loss"] / loss - 1))
        loss_tolerance, tolerance = TOLERANCES[plan.precision.removesuffix("_rowwise")]
        return {
            "ok": loss_error <= loss_tolerance and errors[worst] <= tolerance,
            "loss_error": loss_error,
            "gradient_error": errors[worst],
            "worst_tensor": worst,
            "loss_tolerance": loss_tolerance,
            "gradient_tolerance": tolerance,
            "tensors": len(errors),
            "examples": len(step.examples),
            "precision": plan.precision,
            "layout": str(layout),
            "cut_down": base is not job.base,
        }

    return world.on_first(judge)


def _or_huge(error: float) -> float:
    """JSON has no infinity."""
    return error if math.isfinite(error) else 1e30


def _shortened(step: Step) -> Step:
    """The reference is slow, so a large step gives only its shorter examples."""
    examples = sorted(step.examples, key=len)
    fitting = sum(tokens <= _MOST_TOKENS for tokens in accumulate(map(len, examples)))
    return replace(step, examples=examples[: max(fitting, 1)])


def _cut_down(base: Base, most_parameters: float) -> tuple[Base, bool]:
    """First to its first layers; if that isn't enough, narrower too, which leaves no use for its weights."""

    def is_too_large(candidate: Base) -> bool:
        return sum(map(math.prod, shapes_of(outline(candidate, None)).values())) > most_parameters

    if not is_too_large(base):
        return base, False
    config = base.text_config
    kinds = getattr(config, "layer_types", None) or []
    layers = min(max([2, *(kinds.index(kind) + 1 for kind in kinds)]), config.num_hidden_layers)
    changes = {"num_hidden_layers": layers}
    widths = [
        name
        for name in ("hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim")
        if getattr(config, name, None)
    ]
    divisor = 1
    while is_too_large(small := overridden(base, changes)) and divisor < 16:
        divisor *= 2
        changes |= {name: getattr(config, name) // divisor for name in widths}
    narrower = f", {divisor} times narrower and with random weights" if divisor > 1 else ""
    say(f"The model is too large for the reference, so this is its architecture cut down to {layers} layers{narrower}.")
    return small, divisor > 1


def _moved_adapters(shapes: dict[str, tuple[int, ...]], seed: int) -> Weights:
    """LoRA's B starts at zero, where a broken backward pass would pass."""
    drawn = Drawn({name.replace("lora_B", "moved"): shape for name, shape in shapes.items()}, seed_of(seed), 0.01)
    return Held({name: drawn.read(name.replace("lora_B", "moved")) for name in shapes if "lora_B" in name})


def _differences(trainer: Trainer, loss_scale: float, expected: dict[str, torch.Tensor]) -> dict[str, float]:
    """On the first rank, each tensor's distance from the reference. Every copy of every part is compared."""
    world, found = trainer.mesh.world, {}
    for name, gradient in trainer.optimizer.gradients().items():
        weight = trainer.optimizer.weights[name]
        parts = world.gather((region_of(weight), gradient.cpu().float() / loss_scale))
        if world.rank == 0:
            squares = sum(
                float((part - (expected[name][region] if name in expected else 0)).double().square().sum())
                for region, part in parts
            )
            found[name] = math.sqrt(squares / trainer.mesh.copies(weight))
    return found | {name: math.inf for name in expected if name not in found}


@contextmanager
def _scratch(world: World) -> Iterator[Path]:
    """For the traces of a failure. It is here, where all machines are likeliest to see it, and goes if it is empty."""
    folder = Path(
        world.on_first(lambda: tempfile.mkdtemp(prefix="sapwood-verify-", dir="." if world.size > 1 else None))
    )
    try:
        yield folder.absolute()
    finally:
        if world.rank == 0 and not any(folder.iterdir()):
            folder.rmdir()
