"""Describes devices for the planner: from a table of known GPUs, or by asking the devices that are present."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from sapwood._config.devices import Machine
from sapwood._config.values import size_in_bytes
from sapwood._console import size
from sapwood._errors import Refused
from sapwood._models.execution import DTYPES
from sapwood._plan.parallel_dims import ParallelDims

GIB = 2**30
_BARE_CONTEXT = GIB // 2  # the part of a CUDA context that is taken to exist before any library has loaded its kernels
_GLOO_BANDWIDTH = 2.0  # GB/s between processes on one machine
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # v2 and v1


class Warmed(NamedTuple):
    """What the GPUs of a run measured once the communicators of its layout were warm."""

    layout: ParallelDims
    free_bytes: int  # on the device that has the least
    communicator_bytes: int  # on the device where they take the most

    def figures(self) -> dict[str, int]:
        """Returns the measurements by name, as a run's record keeps them."""
        return {"free_bytes": self.free_bytes, "communicator_bytes": self.communicator_bytes}

    def describe(self) -> str:
        """Returns a sentence that gives the measurements."""
        if self.layout.devices == 1:
            return f"The device has {size(self.free_bytes)} free now."
        return (
            f"The fullest device has {size(self.free_bytes)} free now, "
            f"after NCCL has taken {size(self.communicator_bytes)}."
        )


@dataclass(frozen=True)
class Hardware:
    """One kind of device, as the planner sees it."""

    name: str
    kind: str  # PyTorch's device type
    memory: int  # bytes that a process can have
    dtypes: tuple[str, ...]  # those that its arithmetic is fast in
    half_peak: float | None = None  # dense TFLOP/s in bf16 or fp16; never another device's
    fp8_peak: float | None = None
    flash: bool = False  # whether FlexAttention and the variable-length flash kernel run on it
    architecture: str | None = None  # "Hopper" or "Blackwell"; no choice depends on which other one it is
    count: int = 1  # how many are present on this machine, or were named
    per_machine: int = 8
    link: float = 32  # GB/s each way within a machine: PCIe 4, unless more is on record
    network: float = 3  # GB/s each way between machines, for each device
    host_memory: int | None = None  # bytes in a machine, if it is at hand or they were stated
    warmed: Warmed | None = None

    def peak(self, precision: str) -> float | None:
        """Returns the peak FLOP/s in this precision, or None if it isn't known. No fp32 rates are on record."""
        if precision == "fp32":
            return None
        tflops = self.fp8_peak if precision.startswith("fp8") else self.half_peak
        return tflops * 1e12 if tflops else None

    def host_memory_with(self, devices: int) -> int:
        """Returns the host memory of one machine in a run on this many devices.

        A machine that isn't at hand is taken to have what the leaner of those for rent have.
        """
        if self.host_memory:
            return self.host_memory
        per_device = max(int(1.6 * self.memory), 32 * GIB)
        return min(devices, self.per_machine) * per_device

    def after_warming(self, warmed: Warmed) -> "Hardware":
        """Returns this hardware without the memory that other programs hold.

        What the context and the communicators have taken stays in `memory`, since a plan's reserve counts it.
        """
        memory = warmed.free_bytes + warmed.communicator_bytes + _BARE_CONTEXT
        return replace(self, memory=min(self.memory, memory), warmed=warmed)

    def with_stated(self, machine: Machine) -> "Hardware":
        """Returns this hardware with whatever the `machine` settings state in place of what is on record."""
        stated: dict[str, Any] = {
            "per_machine": machine.gpus,
            "half_peak": machine.tflops,
            "link": machine.link,
            "network": machine.network,
        }
        if machine.memory != "auto":
            stated["host_memory"] = size_in_bytes(machine.memory)
        if machine.tflops != "auto" and "fp8" in self.dtypes:
            stated["fp8_peak"] = 2 * machine.tflops
        return replace(self, **{key: value for key, value in stated.items() if value != "auto"})


# GPUs that are on record

# GB/s each way for a GPU, within a machine and between machines, as the makers' own servers are built.
_PCIE_BANDWIDTHS = (Hardware.link, Hardware.network)
_GPUS_BY_BANDWIDTHS = {
    (16, 3): "T4 P100 V100-PCIe V100-PCIe-32GB",
    (64, 3): "H100-PCIe H100-NVL H800-PCIe RTX-5090 RTX-PRO-6000",
    (150, 6): "V100 V100-32GB",
    (200, 12.5): "MI250X",
    (200, 25): "A800 A800-40GB",
    (300, 25): "A100 A100-40GB",
    (200, 50): "H800",
    (450, 50): "H100 H20 GH200 H200 MI300X MI325X MI355X",
    (900, 50): "B200 GB200 B300",
}
_GPUS_BY_ARCHITECTURE = {
    "Hopper": "H100 H100-PCIe H100-NVL H800 H800-PCIe H20 GH200 H200",
    "Blackwell": "B200 GB200 B300 RTX-5090 RTX-PRO-6000",
}
_ARCHITECTURES_BY_CAPABILITY = {9: "Hopper", 10: "Blackwell", 12: "Blackwell"}  # by NVIDIA's major version


def _gpu_dtypes(has_bf16: bool, has_fp8: bool) -> tuple[str, ...]:
    dtypes = ["fp32", "fp16"]
    if has_bf16:
        dtypes.append("bf16")
    if has_fp8:
        dtypes.append("fp8")
    return tuple(dtypes)


def _gpu(name: str, gib: float, half_peak: float, fp8_peak: float | None = None, modern: bool = True) -> Hardware:
    """Returns an entry of the table. The peaks are in TFLOP/s. A `modern` GPU has bf16 and runs the flash kernels."""
    dtypes = _gpu_dtypes(has_bf16=modern, has_fp8=bool(fp8_peak))
    listed = (bandwidths for bandwidths, names in _GPUS_BY_BANDWIDTHS.items() if name in names.split())
    link, network = next(listed, _PCIE_BANDWIDTHS)
    architecture = next((key for key, names in _GPUS_BY_ARCHITECTURE.items() if name in names.split()), None)
    gpu = Hardware(name, "cuda", int(gib * GIB), dtypes, half_peak, fp8_peak, flash=modern, link=link, network=network)
    return replace(gpu, architecture=architecture)


# A name's words must all stand in the driver's name for the device. Memory is a little under what the label says,
# as drivers report it. The rates are makers' dense peaks as other trainers' tables give them; none is measured.
GPUS = (
    _gpu("T4", 14.5, 65, modern=False),
    _gpu("P100", 15.9, 18.7, modern=False),
    _gpu("V100", 15.7, 125, modern=False),
    _gpu("V100-32GB", 31.7, 125, modern=False),
    _gpu("V100-PCIe", 15.7, 112, modern=False),
    _gpu("V100-PCIe-32GB", 31.7, 112, modern=False),
    _gpu("A10", 22.0, 125),
    _gpu("A40", 44.3, 149.7),
    _gpu("A6000", 47.4, 154.8),
    _gpu("L40", 44.3, 181, 362),
    _gpu("A10G", 22.0, 70),
    _gpu("L4", 22.0, 121, 242),
    _gpu("L40S", 44.3, 362, 733),
    _gpu("A100", 79.1, 312),
    _gpu("A100-40GB", 39.3, 312),
    _gpu("A800", 79.1, 312),
    _gpu("A800-40GB", 39.3, 312),
    _gpu("H100", 79.1, 989, 1979),
    _gpu("H100-PCIe", 79.1, 756, 1513),
    _gpu("H100-NVL", 93.0, 835, 1671),
    _gpu("H800", 79.1, 989, 1979),
    _gpu("H800-PCIe", 79.1, 756, 1513),
    _gpu("H20", 95.0, 148, 296),
    _gpu("GH200", 94.5, 989, 1979),
    _gpu("H200", 139.7, 989, 1979),
    _gpu("B200", 178.3, 2250, 4500),
    _gpu("GB200", 184.0, 2500, 5000),
    _gpu("B300", 267.0, 2250, 4500),
    _gpu("RTX-3090", 23.5, 71),
    _gpu("RTX-4090", 23.5, 165, 330),
    _gpu("RTX-5090", 31.3, 209.5, 419),
    _gpu("RTX-PRO-6000", 95.0, 504, 1008),
    _gpu("MI250X", 63.9, 191.5),
    _gpu("MI300X", 191.5, 1307, 2615),
    _gpu("MI325X", 255.5, 1307, 2615),
    _gpu("MI355X", 287.5, 2517, 5033),
)
_OTHER_VARIANTS = {"nvl", "ti", "d", "laptop", "mig"}  # words that make a listed name another device
# Words that a user may add to a listed name without meaning another device.
_HARMLESS_WORD = re.compile(r"nvidia|amd|tesla|geforce|instinct|rtx|blackwell|gpus?|pcie|sxm\d?|hbm\de?|\d+gb")


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower()))


def known_gpu(name: str) -> Hardware | None:
    """Returns the most specific entry of `GPUS` that the name fits, or None. Words match whole: an L40S is no L4."""
    words = _words(name)
    fitting = [gpu for gpu in GPUS if _words(gpu.name) <= words]
    if not fitting:
        return None
    gpu = max(fitting, key=lambda gpu: len(gpu.name))
    extra_words = words - _words(gpu.name)
    return None if extra_words & _OTHER_VARIANTS else gpu


def is_same_gpu(name: str, drivers_name: str) -> bool:
    """Returns whether a GPU's name, on record or not, means the one that a driver reports."""
    if on_record := known_gpu(name):
        return on_record == known_gpu(drivers_name)
    return _words(name) <= _words(drivers_name)


def described(text: str, tflops: float | None = None, memory: int | None = None) -> Hardware:
    """Returns the GPUs that a user names, as in `4xT4`, `T4 x2`, `H100:8`, `8 H100` or `A100-40GB`.

    No word is passed over: a name that isn't on record is refused, unless its peak and its memory are given.
    """
    name = text.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x")
    name, count = _split_off_count(name)
    name = re.sub(r"(?:rtx[ -]?)?([345]090)|rtx[ -]?(?=pro)", r"rtx-\1", name)  # "4090" becomes "rtx-4090"
    name = re.sub(r"(\d+) ?g(?:i?b)?\b(?<!a10g)", r"\1gb", name)  # "40 gib" and "40g" become "40gb"

    gpu = known_gpu(name)
    if gpu is None or not all(_HARMLESS_WORD.fullmatch(word) for word in _words(name) - _words(gpu.name)):
        if tflops and memory:
            return replace(_gpu(name.strip().upper(), memory / GIB, tflops), count=count)
        raise Refused(
            f"{text} isn't a GPU on record. These are: {', '.join(gpu.name for gpu in GPUS)}. "
            "To describe another, set machine.tflops and memory.limit."
        )
    label = re.search(r"(\d+)gb", name)
    if label and not 0.85 < gpu.memory / GIB / int(label[1]) <= 1:
        raise Refused(f"No {gpu.name} with {label[1]} GB is on record. Use the nearest, and set memory.limit.")
    return replace(gpu, count=count)


def _split_off_count(name: str) -> tuple[str, int]:
    """Returns the name without a count before or after it, and that count. It is one if none is stated."""
    match = re.match(r"([1-9]\d*) ?[x*] ?|([1-9]\d{0,2}) ", name)
    if match is None:
        match = re.search(r"(?: x| ?[*:]|(?<=\d)x) ?([1-9]\d*)$", name)
    if match is None:
        return name, 1
    count = int(match[match.lastindex or 1])
    return name.replace(match[0], "", 1), count


# Devices that are present


def present(device: str) -> Hardware:
    """Returns this machine's devices of the type that the setting `device` asks for."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = accelerator.type if accelerator else "cpu"
    kind = available if device == "auto" else device
    if kind not in (available, "cpu"):
        raise Refused(f"device={device}, but PyTorch {torch.__version__} finds none here. Use device={available}.")
    if kind == "cpu":
        dtypes = ("fp32", "bf16") if _bf16_is_faster() else ("fp32",)
        return Hardware("CPU", kind, host_memory(), dtypes, link=_GLOO_BANDWIDTH, host_memory=host_memory())
    if kind == "mps":
        return Hardware("Apple GPU", kind, torch.mps.recommended_max_memory(), ("fp32", "fp16", "bf16"))

    properties = torch.get_device_module(kind).get_device_properties(0)
    count = torch.accelerator.device_count()
    hardware = Hardware(
        name=properties.name,
        kind=kind,
        memory=properties.total_memory,
        dtypes=("fp32", "fp16", "bf16"),
        count=count,
        per_machine=count,
        host_memory=host_memory(),
    )
    return _with_cuda_facts(hardware, properties) if kind == "cuda" else hardware


def _with_cuda_facts(hardware: Hardware, properties: Any) -> Hardware:
    """Adds what a CUDA or ROCm device's architecture supports, and its speeds if they are on record."""
    if torch.version.hip:
        architecture = properties.gcnArchName.partition(":")[0]
        is_modern = architecture in ("gfx90a", "gfx942", "gfx950")
        has_fp8 = architecture in ("gfx942", "gfx950")
    else:
        is_modern = properties.major >= 8
        has_fp8 = (properties.major, properties.minor) >= (8, 9)
    on_record = known_gpu(hardware.name) or hardware
    return replace(
        hardware,
        dtypes=_gpu_dtypes(has_bf16=is_modern, has_fp8=has_fp8),
        flash=is_modern,
        architecture=None if torch.version.hip else _ARCHITECTURES_BY_CAPABILITY.get(properties.major),
        half_peak=on_record.half_peak,
        fp8_peak=on_record.fp8_peak,
        link=on_record.link,
        network=on_record.network,
    )


def host_memory() -> int:
    """Returns the bytes of this machine's memory, or a container's limit if that is less."""
    limits = [int(psutil.virtual_memory().total)]
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            limits.append(int(Path(file).read_text()))
    return min(limits)


@cache
def _bf16_is_faster() -> bool:
    """Returns whether this CPU multiplies matrices faster in bf16 than in fp32.

    Without bf16 instructions it is many times slower, and with them not always faster, so it is timed.
    """
    features = torch.cpu.get_capabilities()
    if not any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")):
        return False
    return matmul_flops("bf16") > 1.25 * matmul_flops("fp32")


@cache
def matmul_flops(precision: str) -> float:
    """Measures this process's FLOP/s on the CPU, from the fastest of a few matmuls."""
    matrix = torch.ones(640, 640, dtype=DTYPES[precision])
    times: list[float] = []
    while len(times) < 6 and sum(times) < 0.2:
        start = time.perf_counter()
        matrix @ matrix.T
        times.append(time.perf_counter() - start)
    return 2 * len(matrix) ** 3 / min(times)
