"""Runs PyTorch's CUDA build where there is no GPU, on a stand-in driver that launches nothing.

No value is computed, and whatever is read back from the device is zero. Tensors, the caching allocator, pinned memory,
autograd, the argument checks of PyTorch's kernels, and Inductor and Triton down to machine code are real. So it finds
errors and counts work, and says nothing about numbers or time. It is a test aid, and no run on it is a GPU run.

    python -m tests.standin H100 program.py
"""

import ctypes
import hashlib
import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).with_name("driver.c")
PACKAGES = Path(sysconfig.get_paths()["purelib"])
HEADERS = [PACKAGES / "nvidia/cu13/include", PACKAGES / "triton/backends/nvidia/include"]
LIBRARY = "libcuda.so.1"


class Gpu(NamedTuple):
    name: str
    major: int
    minor: int
    mebibytes: int
    processors: int
    shared_kibibytes: int  # the most that one block of threads can have


GPUS = {
    "T4": Gpu("Tesla T4", 7, 5, 14_912, 40, 64),
    "A100": Gpu("NVIDIA A100-SXM4-80GB", 8, 0, 81_050, 108, 163),
    "H100": Gpu("NVIDIA H100 80GB HBM3", 9, 0, 81_079, 132, 227),
    "B200": Gpu("NVIDIA B200", 10, 0, 182_630, 148, 227),
}


def is_possible():
    """It needs a CUDA 13 build of PyTorch, whose wheels bring the headers."""
    return all(folder.exists() for folder in HEADERS)


def environment(gpu, interprets=False):
    """The variables that give a new process this GPU.

    If it `interprets`, copies keep their values and Triton's kernels run in its interpreter. A graph that Inductor has
    compiled into Triton's kernels alone then gives real values. PyTorch's own kernels still compute nothing.
    """
    folder = _built(GPUS[gpu], keeps_values=interprets)
    return os.environ | {
        "TRITON_INTERPRET": str(int(interprets)),
        "LD_PRELOAD": str(folder / LIBRARY),
        "TRITON_LIBCUDA_PATH": str(folder),
        # Kernels that were "tuned" here must never be found by a real GPU of the same name.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def _built(gpu, keeps_values):
    macros = {
        "NAME": f'"{gpu.name}"',
        "MAJOR": gpu.major,
        "MINOR": gpu.minor,
        "BYTES": f"{gpu.mebibytes << 20}ul",
        "PROCESSORS": gpu.processors,
        "SHARED_BYTES": gpu.shared_kibibytes << 10,
        "KEEPS_VALUES": int(keeps_values),
    }
    version = hashlib.sha256(SOURCE.read_bytes() + repr([macros, PACKAGES]).encode()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir(), f"sapwood-standin-{version}")
    if not (folder / LIBRARY).exists():
        folder.mkdir(exist_ok=True)
        partial = folder / f"partial-{os.getpid()}"
        options = [f"-DDEVICE_{key}={value}" for key, value in macros.items()] + [f"-I{path}" for path in HEADERS]
        subprocess.run(
            ["cc", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", *options, SOURCE, "-o", partial], check=True
        )
        partial.replace(folder / LIBRARY)
    return folder


def counter(name):
    """In a process on the stand-in: its `launches`, graph `captures` and `replays`, or the host's `waits`, so far."""
    return ctypes.c_long.in_dll(ctypes.CDLL(LIBRARY), f"standin_{name}").value
