"""`sapwood plan`: says how a config would be trained, on this machine or on GPUs that are only named."""

from typing import Any

from sapwood._config.schema import Config
from sapwood._config.values import size_in_bytes
from sapwood._console import warn
from sapwood._errors import Refused
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._planner.hardware import Hardware, described, present
from sapwood._process import command_settings
from sapwood._setup.model_files import ModelFiles
from sapwood._setup.planning import Planner, layout_for, planner_without_data
from sapwood._setup.run_setup import set_up_run
from sapwood._setup.server_checks import check_server_settings


@command_settings()
def plan(config: Config, gpu: str | None) -> dict[str, Any]:
    """Returns the plan with its estimates, and the machines that it takes. `gpu` names GPUs, as in `4xT4`."""
    hardware = hardware_to_plan_for(config, gpu)
    planner = planner_for(config, hardware, layout_for(config, hardware))
    return planner.summary() | planner.what_to_rent()


def hardware_to_plan_for(config: Config, gpu: str | None) -> Hardware:
    """Returns the GPUs that `gpu` names, or else this machine's devices."""
    if gpu and config.device not in ("auto", "cuda"):
        raise Refused(f"--gpu and device={config.device} contradict each other.")
    tflops = None if config.machine.tflops == "auto" else config.machine.tflops
    limit = config.memory.limit
    memory_bytes = None if limit in ("auto", "none") else size_in_bytes(limit)
    return described(gpu, tflops, memory_bytes) if gpu else present(config.device)


def planner_for(config: Config, hardware: Hardware, layout: ParallelDims) -> Planner:
    """Returns the planner of a config, having read its data if it has any."""
    spec = None
    if not config.data.train:
        planner = planner_without_data(config, hardware, layout, is_sketch="vocab_size" in config.overrides)
    elif ModelFiles(config).lacks_tokenizer:
        warn("the model has no tokenizer, so the data isn't read, and its lengths are assumed.")
        no_data = config.data.model_copy(update={"train": None})
        planner = planner_without_data(config.model_copy(update={"data": no_data}), hardware, layout)
    else:
        # The reference is gone before training starts, so the plan doesn't need it, and it needn't exist yet.
        no_reference = config.dpo.model_copy(update={"reference": None})
        setup = set_up_run(config.model_copy(update={"dpo": no_reference}), hardware, layout)
        planner = setup.planner
        spec = setup.model.spec
    check_server_settings(config, spec)
    return planner
