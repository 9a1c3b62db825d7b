"""The plan: every `auto` resolved once. Nothing downstream probes hardware or guesses."""

from dataclasses import dataclass

from sapwood._config.layout import Layout
from sapwood._config.schema import Config
from sapwood._errors import Refused
from sapwood._plan.hardware import Hardware


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    layout: Layout
    precision: str
    micro_tokens: int
    recompute: str = "none"
    keep_gathered: bool = False  # a frozen model stays whole on each rank for all of a step's forests


def make_plan(config: Config, hardware: Hardware, layout: Layout, parameters: int, longest: int) -> Plan:
    precision = config.precision
    if precision == "auto":
        precision = "bf16" if "bf16" in hardware.formats else "fp32"
    elif precision not in hardware.formats and hardware.kind != "cpu":
        raise Refused(f"{hardware.name} has no {precision}. Use precision=fp32.")
    micro_tokens = config.batch.micro_tokens
    if micro_tokens == "auto":
        micro_tokens = longest + (1024 if hardware.kind == "cpu" else 8192)
    recompute = "none" if config.memory.recompute == "auto" else config.memory.recompute
    keep_gathered = bool(config.lora) and 16 * parameters < hardware.memory
    return Plan(hardware, layout, precision, micro_tokens, recompute, keep_gathered)


def inference_precision(asked: str, hardware: Hardware, weight_bytes: int) -> str:
    """On a CPU, fp32 while the model is small: a reply then doesn't depend on what it is batched with."""
    if asked in ("fp32", "bf16", "fp16"):
        return asked
    if hardware.kind == "cpu":
        return "fp32" if 8 * weight_bytes < hardware.memory else "bf16"
    return "bf16" if "bf16" in hardware.formats else "fp16"


def learning_rate(config: Config, width: int) -> float:
    """From the model and the kind of training alone, so that it is the same on any hardware."""
    if config.optimizer.lr != "auto":
        return config.optimizer.lr
    if config.init == "random":
        return min(0.6 / width, 3e-3)
    return 2e-4 if config.lora else 2e-5
