"""Prints settings.md from the schema: python docs/settings.py > docs/settings.md"""

import json
from typing import Literal, get_args, get_origin

from sapwood._config.explain import section_of, settings

HEAD = """# Settings

Give them in a YAML file, as `dotted.key=value` overrides after it, or both. An unknown key or impossible value is
refused. Paths are relative to the working folder. This page is generated from the schema by `docs/settings.py`.

| Key | Default | Choices | Meaning |
|---|---|---|---|
"""


def words(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for inner in get_args(annotation) for word in words(inner)]


def page() -> str:
    rows = []
    for key, field in settings():
        if field.description and not key.startswith("data.eval."):
            default = "" if field.is_required() else f"`{json.dumps(field.default)}`".replace('"', "")
            choices = "" if section_of(field.annotation) else ", ".join(words(field.annotation))
            rows.append(f"| `{key}` | {default} | {choices} | {' '.join(field.description.split())} |\n")
    return HEAD + "".join(rows)


if __name__ == "__main__":
    print(page(), end="")
