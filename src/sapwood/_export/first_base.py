"""Finds the model at the start of a chain of runs, each of which was trained from the result of the one before.

Every export notes it in `generation_config.json`, so it is known even once the earlier runs are gone.
"""

from contextlib import suppress

import yaml

from sapwood._export.public_names import public_name
from sapwood._inference.stops import SAPWOOD_SECTION, generation_settings
from sapwood._models.files.pretrained import PretrainedModel


def first_base(base: PretrainedModel) -> dict[str, str]:
    """Returns the `name` of the first model in the chain that leads to `base`, and its `revision` if it is on the hub.

    That is `base` itself, unless Sapwood made it.
    """
    noted = generation_settings(base).get(SAPWOOD_SECTION, {}).get("first_base") or _named_by_card(base)
    if not isinstance(noted, dict) or not noted.get("name"):
        noted = {"name": base.name, "revision": base.revision}
    return {key: public_name(str(noted[key])) for key in ("name", "revision") if noted.get(key)}


def _named_by_card(base: PretrainedModel) -> dict[str, str] | None:
    """Returns the base that is named in the card of an export from before they noted it, if `base` is one."""
    with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        card = (base.folder / "README.md").read_text(encoding="utf-8")
        if "Made with Sapwood" in card:
            section = card.split("## Base model\n\n```yaml\n")[1].partition("```")[0]
            facts = yaml.safe_load(section)
            return {"name": facts["base_model"], "revision": facts.get("revision")}
    return None
