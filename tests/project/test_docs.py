import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml

import sapwood
from bench.shapes import SHAPES
from sapwood._config.explain import settings
from sapwood._config.load import load

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
LARGE = {"mistralai/Mistral-7B-Instruct-v0.3": "Mistral-7B", "deepseek-ai/DeepSeek-V3": "DeepSeek-V3"}


@pytest.mark.parametrize("name", ["settings.md", "families.md", "speed.svg"])
def test_a_generated_page_is_what_the_code_gives(name):
    file = ROOT / "docs" / name
    assert file.read_text() == runpy.run_path(str(file.with_suffix(".py")))["page"]()


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.yaml")), ids=lambda file: file.name)
def test_an_example_config_loads(file):
    assert load([file]).output


@pytest.mark.parametrize("page", PAGES + GUIDES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_settings_and_configs_exist(page):
    text, known = page.read_text(), dict(settings())
    assert [link for link in re.findall(r"\]\(([^)#]+)", text) if not (page.parent / link).exists()] == []
    sections = [
        (page.parent / (file or page.name), anchor) for file, anchor in re.findall(r"\]\(([^)#]*)#([^)]+)", text)
    ]
    assert [(file.name, anchor) for file, anchor in sections if anchor not in anchors_of(file)] == []
    keys = {key for key in re.findall(r"[ `]([a-z_]+\.[a-z_]+)=", text) if key.partition(".")[0] != "model_config"}
    assert keys - known.keys() <= {"dotted.key"}
    for block in re.findall(r"(?s)```yaml\n(.*?)```", text):
        assert load([yaml.safe_load(block)]).model


@pytest.fixture(scope="module")
def desk(models, tmp_path_factory):
    """The files that the docs name. Folders stand in for hub models, and a tiny model for SmolLM2."""
    desk, template = tmp_path_factory.mktemp("desk"), "{{ tools | tojson if tools }}" + tiny.CHATML
    model = shutil.copytree(models("llama", template), desk / "HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, shape in LARGE.items():
        (desk / name).mkdir(parents=True)
        (desk / name / "config.json").write_text(json.dumps(SHAPES[shape]))
    for name in "tickets.csv", "test.csv":
        (desk / name).write_text("message,team\n" + "".join(f"{a} {b},{a}\n" for a in tiny.WORDS for b in "xyz"))
    tiny.write_jsonl(desk / "chats.jsonl", tiny.chats(8))
    tiny.write_jsonl(desk / "pairs.jsonl", tiny.pairs(30))
    (desk / "tools.json").write_text('[{"type": "function", "function": {"name": "fell", "parameters": {}}}]')
    (desk / "torchtune.yaml").write_text("model: {_component_: torchtune.models.llama3.llama3_8b}\nbatch_size: 2\n")
    (desk / "run.yaml").write_text(f"model: {model}\ndata: {{train: chats.jsonl}}\nparallel: {{devices: 2}}\n")
    data = {"train": desk / "tickets.csv", "prompt": "message", "response": "team"}
    for name, steps in ("a", 220), ("b", 2):
        settings = {"lora.rank": 2, "batch.examples": 1, "checkpoint.keep_every": 100, "eval.max_new_tokens": 4}
        sapwood.train(settings, model=model, data=data, steps=steps, output=desk / "runs" / name)
    return desk


def scripts():
    for page in PAGES:
        for kind, block in re.findall(r"(?s)```(sh|python)\n((?:import )?sapwood.*?)```", page.read_text()):
            yield pytest.param(["bash", "-ec", block] if kind == "sh" else [sys.executable, "-c", block], id=page.name)


@pytest.mark.slow
@pytest.mark.parametrize("script", list(scripts()))
def test_the_docs_commands_run(desk, script, with_sapwood_on_the_path):
    environment = with_sapwood_on_the_path
    done = subprocess.run(script, cwd=desk, env=environment, input="", capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
