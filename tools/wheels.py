"""Wheels for a GPU machine with no network that has the usual PyTorch stack.

`gather` runs beforehand, where there is a network. `install` runs on the machine, with the machine's own Python.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

try:
    from packaging import requirements, tags, utils
except ImportError:  # a bare Python has only pip's copy
    from pip._vendor.packaging import requirements, tags, utils

Requirement = requirements.Requirement
ROOT = Path(__file__).resolve().parent.parent
WHEELS, SITE = Path("build/wheels"), Path("build/site")
MOST_BYTES = 50_000_000
# Too large to carry, so the machine must have them, with whatever they depend on.
USUAL_STACK = {"torch", "transformers", "huggingface-hub", "numpy", "pyarrow", "matplotlib", "tensorboard"}
# Too large as well, and only for the CPU's kernels, which no figure rests on. The machine's own version will do.
ANY_VERSION = {"numba"}
# pip takes each manylinux tag literally, so every glibc up to that of llguidance's wheels is named.
PLATFORMS = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 32))]


def needed() -> list[Requirement]:
    """By Sapwood, tests/cuda/test_gpu.py and bench/gpu.py."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *project["optional-dependencies"]["torchao"], "peft", "pytest"]
    requirements = map(Requirement, lines)
    return [Requirement(wanted.name) if name_of(wanted) in ANY_VERSION else wanted for wanted in requirements]


def name_of(requirement: Requirement) -> str:
    return utils.canonicalize_name(requirement.name)


def applies(requirement: Requirement, environment: dict[str, str]) -> bool:
    return requirement.marker is None or requirement.marker.evaluate(environment | {"extra": ""})


def dependencies(wheel: Path) -> list[Requirement]:
    info = next(folder for folder in zipfile.Path(wheel).iterdir() if folder.name.endswith(".dist-info"))
    return [Requirement(line) for line in metadata.PathDistribution(info).requires or ()]


def pip(*arguments: object) -> None:
    command = [sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps", "--disable-pip-version-check"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"pip {arguments[0]} failed:\n{result.stderr.strip()}")


def download(folder: Path, python: str, machine: str) -> None:
    """Level by level, because pip's own resolver can't be told to leave PyTorch out."""
    environment = {
        "python_version": python,
        "python_full_version": f"{python}.0",
        "platform_machine": machine,
        "platform_system": "Linux",
        "sys_platform": "linux",
    }
    target = [f"--python-version={python}", "--implementation=cp", "--only-binary=:all:"]
    target += [f"--platform={platform}_{machine}" for platform in PLATFORMS]
    wanted, settled = needed(), USUAL_STACK | ANY_VERSION
    while wanted := [one for one in wanted if name_of(one) not in settled and applies(one, environment)]:
        earlier = set(folder.glob("*.whl"))
        pip("download", *target, "--dest", folder, *(f"{one.name}{one.specifier}" for one in wanted))
        settled |= set(map(name_of, wanted))
        wanted = [one for wheel in set(folder.glob("*.whl")) - earlier for one in dependencies(wheel)]


def gather(folder: Path, python: str, machine: str) -> None:
    """A failure leaves the folder as it was, since make takes wheels there as the sign to use the machine's Python."""
    with tempfile.TemporaryDirectory() as draft:
        download(Path(draft), python, machine)
        wheels = sorted(Path(draft).glob("*.whl"), key=lambda wheel: wheel.stat().st_size)
        total = sum(wheel.stat().st_size for wheel in wheels)
        summary = f"{len(wheels)} wheels for Python {python} on {machine} Linux take {total / 1e6:.1f} MB"
        if total > MOST_BYTES:
            sys.exit(f"{summary}, over the limit of {MOST_BYTES / 1e6:g} MB. The largest is {wheels[-1].name}.")
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob("*.whl"):
            stale.unlink()
        for wheel in wheels:
            shutil.move(wheel, folder)
    print(f"{summary}, in {folder}.")


def own_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def choose(
    wanted: list[Requirement], folder: Path, version_of: Callable[[str], str | None] = own_version
) -> tuple[list[Path], list[str]]:
    """The wheels that stand in for what this Python lacks, and the requirements that are met in neither place."""
    supported, carried = set(tags.sys_tags()), {}
    for wheel in folder.glob("*.whl"):
        name, version, _, wheel_tags = utils.parse_wheel_filename(wheel.name)
        if wheel_tags & supported:
            carried[name] = version, wheel

    chosen, missing, queue = set(), {}, list(wanted)
    while queue:
        requirement = queue.pop(0)
        own, allowed = version_of(requirement.name), requirement.specifier
        if not applies(requirement, {}) or (own and allowed.contains(own, prereleases=True)):
            continue
        version, wheel = carried.get(name_of(requirement), (None, None))
        if wheel is None or not allowed.contains(version, prereleases=True):
            found = f" (it has {own})" if own else ""
            missing.setdefault(name_of(requirement), f"{requirement.name}{allowed}{found}")
        elif wheel not in chosen:
            chosen.add(wheel)
            queue += dependencies(wheel)
    return sorted(chosen), sorted(missing.values())


def install(folder: Path, site: Path) -> None:
    """Afresh each time: the site may have been filled for another Python, or from other wheels."""
    shutil.rmtree(site, ignore_errors=True)
    wheels, missing = choose(needed(), folder)
    if missing:
        python = f"{sys.executable} (Python {sys.version_info.major}.{sys.version_info.minor})"
        sys.exit(f"Neither {python} nor the wheels for it in {folder} have {', '.join(missing)}.")
    if wheels:
        pip("install", "--no-index", "--no-compile", "--no-cache-dir", "--target", site, *wheels)
    added = ", ".join(" ".join(wheel.name.split("-")[:2]) for wheel in wheels) or "nothing"
    print(f"Using {sys.executable} and its torch {own_version('torch')}. Added in {site}: {added}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    gathering = commands.add_parser("gather", help=f"download the wheels into {WHEELS}")
    gathering.add_argument("--python", required=True, help="the machine's Python version, such as 3.12")
    gathering.add_argument("--machine", required=True, help="its processor, as `uname -m` names it")
    commands.add_parser("install", help=f"install those that this Python lacks into {SITE}, for PYTHONPATH")
    options = parser.parse_args()
    os.chdir(ROOT)
    if options.command == "gather":
        gather(WHEELS, options.python, options.machine)
    else:
        install(WHEELS, SITE)


if __name__ == "__main__":
    main()
