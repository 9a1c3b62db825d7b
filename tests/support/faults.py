"""Plants a fault in every Python process that a test starts, ranks included, through `sitecustomize`."""

import json
import os
from pathlib import Path


def environment(fault, **details):
    return {"PYTHONPATH": _python_path(), "PLANTED_FAULT": json.dumps({"fault": fault, **details})}


def with_cuda_quirks():
    return {"PYTHONPATH": _python_path(), "CUDA_QUIRKS": "1"}


def _python_path():
    folders = [str(Path(__file__).with_name("planted")), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return os.pathsep.join(dict.fromkeys(filter(None, folders)))
