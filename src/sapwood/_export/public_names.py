"""Names files and models without their folders or buckets, for whatever is made to be published."""

import os
import re
from pathlib import PurePath

from sapwood._remote import is_url


def public_name(name: str) -> str:
    """Returns an absolute path or a store's address without its folders, and any other text as it is."""
    if is_url(name) or re.fullmatch(r"/[^/\n]+/[^\n]+", name):
        return last_name(name)
    return name


def last_name(place: str) -> str:
    """Returns the last part of a path or URL. A run's `model` or `adapter` folder keeps the run's name before it."""
    # The first parts are a URL's scheme and bucket, or a path's root.
    parts = PurePath(place).parts[2:] if is_url(place) else PurePath(os.path.abspath(place)).parts[1:]
    if not parts:
        return "a store"
    if parts[-1] in ("model", "adapter"):
        return "/".join(parts[-2:])
    return parts[-1]
