"""Reads the environment variables in which a launcher tells a process that it is one rank of several."""

import os
from pathlib import Path

from sapwood._errors import Refused, RefusedByRank

LAUNCHER = "SAPWOOD_LAUNCHER"  # names the folder that our own launcher shares with its ranks
MEMORY_RESTARTS = "SAPWOOD_MEMORY_RESTARTS"  # counts the times that a rank has replaced itself, for want of memory
_USE_A_LAUNCHER = "Start the ranks with torchrun or srun, which set these for each."


def launcher_folder() -> Path | None:
    """Returns the folder that our launcher shares with its ranks, or None if it didn't start this process."""
    return Path(os.environ[LAUNCHER]) if LAUNCHER in os.environ else None


def has_elastic_launcher() -> bool:
    """Returns whether `torchrun` or our launcher started this process. Both set every variable that a rank needs."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def size_from_environment() -> int | None:
    """Returns the number of ranks if `torchrun`, `srun` or our launcher started this process as one, or else None.

    Under `srun`, it also sets the environment variables that `torchrun` would have. It refuses variables that describe
    a rank only in part, since each process would then train alone.
    """
    if has_elastic_launcher():
        return _number("WORLD_SIZE")
    _take_rank_from_srun()
    size = _number("WORLD_SIZE")
    rank = _number("RANK")
    if size is None and rank is not None and os.environ.get("MASTER_ADDR"):
        raise RefusedByRank(f"RANK and MASTER_ADDR are set, but WORLD_SIZE isn't. {_USE_A_LAUNCHER}")
    if size is None or size <= 1:  # a cluster may describe a lone pod as a world of one
        return None
    if rank is None:
        raise RefusedByRank(f"WORLD_SIZE is {size}, but RANK isn't set. {_USE_A_LAUNCHER} Or unset WORLD_SIZE.")
    if rank >= size:
        raise RefusedByRank(f"RANK is {rank} and WORLD_SIZE is {size}, but ranks count from 0. {_USE_A_LAUNCHER}")
    _number("LOCAL_RANK")
    return size


def store_address() -> tuple[str, int]:
    """Returns the host and the port at which the ranks meet."""
    host = os.environ.get("MASTER_ADDR")
    port = _number("MASTER_PORT")
    if not host or port is None:
        missing = "MASTER_PORT" if host else "MASTER_ADDR"
        raise RefusedByRank(f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but {missing} isn't set. {_USE_A_LAUNCHER}")
    return host, port


def _take_rank_from_srun() -> None:
    """Makes each of `srun`'s tasks a rank. A batch script exports the same to all tasks, so Slurm's numbers win."""
    tasks = _number("SLURM_STEP_NUM_TASKS") or 1
    if tasks == 1:
        return
    size = _number("WORLD_SIZE") or tasks
    if size != tasks and _number("RANK") is not None:
        return  # each task is a launcher, which has numbered its own processes
    os.environ["RANK"] = os.environ["SLURM_PROCID"]
    os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
    os.environ["WORLD_SIZE"] = str(size)
    if size != tasks:
        raise Refused(f"WORLD_SIZE is {size}, but srun started {tasks} tasks. Start one for each device, and unset it.")
    if not os.environ.get("MASTER_ADDR"):
        raise Refused("Under srun, export MASTER_ADDR as the first machine's name, as examples/slurm.sh does.")
    os.environ.setdefault("MASTER_PORT", "29500")


def _number(name: str) -> int | None:
    """Returns a variable's value as a whole number, or None if it is unset or empty."""
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if not text.isdecimal():
        raise RefusedByRank(f"{name} must be a whole number, and is {text!r}. {_USE_A_LAUNCHER}")
    return int(text)
