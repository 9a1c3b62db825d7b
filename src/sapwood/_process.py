"""The settings of the whole process. A program that imports Sapwood gets its own back after each call."""

import atexit
import gc
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from sapwood._console import on_terminal

# A full collection walks all of PyTorch's and transformers' modules. By default their imports set off several.
_YOUNGER_COLLECTIONS_FOR_A_FULL_ONE = 200
_ONEDNN_CACHE_LIMITS = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_SET_FOR_RANKS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT")
_SET_FOR_SOCKETS = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_LOGGERS = ("transformers", "torch.utils._pytree", "torchao")  # importing torchao warns of kernels that aren't used

_is_sapwoods_own = threading.Event()


def take_over_the_process() -> None:
    """Says that this process is the `sapwood` command or one of its ranks, so that no setting need be put back."""
    _is_sapwoods_own.set()
    spare_the_collector()


def is_sapwoods_own() -> bool:
    """Returns whether this process is the `sapwood` command or one of its ranks, and not a program of the user's."""
    return _is_sapwoods_own.is_set()


def spare_the_collector() -> None:
    """Makes full garbage collections rare, which saves about a second at the start, and one or two at the end."""
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNGER_COLLECTIONS_FOR_A_FULL_ONE)
    atexit.register(gc.freeze)


def leave_cores_to_clients() -> None:
    """Has OpenMP's threads sleep soon when they wait for each other. It must be called before PyTorch is imported.

    A step of decoding has hundreds of short parallel calls. While another program has one of the cores, a thread that
    spins keeps its partner off the other.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")


@contextmanager
def command_settings() -> Iterator[None]:
    """Sets the libraries up for one command, and then puts back the environment and the logging that it found."""
    with ExitStack() as undo:
        for name in (*_ONEDNN_CACHE_LIMITS, *_SET_FOR_RANKS, *_SET_FOR_SOCKETS):
            undo.callback(_set_variable, name, os.environ.get(name))
        limit_onednn_caches()
        _quiet_libraries(undo)
        if _is_sapwoods_own.is_set():
            undo.pop_all()
            _freeze_imports()
        yield


@cache
def _freeze_imports() -> None:
    """Hides all that exists by the first command's start from the garbage collector. It is the libraries' modules."""
    gc.freeze()


def limit_onednn_caches() -> None:
    """oneDNN keeps a kernel, with its buffers, for each of the last 1,024 shapes, and each microbatch brings new ones.

    A layer needs about 128 for 4,096 tokens. oneDNN reads the limits at its first matmul.
    """
    for name in _ONEDNN_CACHE_LIMITS:
        os.environ.setdefault(name, "128")


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _quiet_libraries(undo: ExitStack) -> None:
    """Leaves only the libraries' errors, and on a terminal the bars of downloads."""
    import huggingface_hub.utils as hub
    from transformers import logging as transformers_logging

    for logger in map(logging.getLogger, _LOGGERS):
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
    undo.callback(hub.disable_progress_bars if hub.are_progress_bars_disabled() else hub.enable_progress_bars)
    if transformers_logging.is_progress_bar_enabled():
        undo.callback(transformers_logging.enable_progress_bar)
    transformers_logging.disable_progress_bar()
    if on_terminal():
        hub.enable_progress_bars()
