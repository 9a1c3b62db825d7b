"""Sapwood trains language models. These functions and errors are all that is public."""

from sapwood._api import (
    chat,
    data,
    eval,
    export,
    import_config,
    load,
    plan,
    predict,
    report,
    serve,
    sweep,
    train,
    verify,
)
from sapwood._errors import Refused, SapwoodError, Stopped

__all__ = [
    "Refused",
    "SapwoodError",
    "Stopped",
    "chat",
    "data",
    "eval",
    "export",
    "import_config",
    "load",
    "plan",
    "predict",
    "report",
    "serve",
    "sweep",
    "train",
    "verify",
]
