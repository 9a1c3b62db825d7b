"""Sapwood trains language models. These functions and errors are all that is public."""

from sapwood._api import chat, data, eval, export, train
from sapwood._errors import Refused, SapwoodError

__all__ = ["Refused", "SapwoodError", "chat", "data", "eval", "export", "train"]
