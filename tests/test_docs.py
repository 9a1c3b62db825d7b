import re
import runpy
from pathlib import Path

import pytest
import yaml

from sapwood._config.explain import settings
from sapwood._config.load import load

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_settings_page_is_the_schemas():
    assert (ROOT / "docs/settings.md").read_text() == runpy.run_path(str(ROOT / "docs/settings.py"))["page"]()


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.yaml")), ids=lambda file: file.name)
def test_an_example_config_loads(file):
    assert load([file]).output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_settings_and_configs_exist(page):
    text, known = page.read_text(), dict(settings())
    assert [link for link in re.findall(r"\]\(([^)#]+)", text) if not (page.parent / link).exists()] == []
    keys = {key for key in re.findall(r"[ `]([a-z_]+\.[a-z_]+)=", text) if key.partition(".")[0] != "model_config"}
    assert keys - known.keys() <= {"dotted.key"}
    for block in re.findall(r"(?s)```yaml\n(.*?)```", text):
        assert load([yaml.safe_load(block)]).model
