"""Plants a fault in every Python process that a test starts, ranks included, through `sitecustomize`."""

import json
import os
from pathlib import Path


def environment(fault, **details):
    folder = str(Path(__file__).with_name("planted"))
    path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "PLANTED_FAULT": json.dumps({"fault": fault, **details})}
