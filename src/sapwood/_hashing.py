"""Stable names and seeds for values."""

import hashlib
import json


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def seed_of(*parts: object) -> int:
    """Sixty bits that depend on the parts alone."""
    return int(digest(*parts)[:15], 16)
