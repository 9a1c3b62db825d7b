"""Each guide is followed from top to bottom, with tiny models and files in place of those that it names."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import seeing
import tiny

from bench.shapes import SHAPES

ROOT = Path(__file__).parents[2]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
# How some lines of the output that the guides show begin, whatever the model and the data.
BEGINNINGS = [r"Starting from", r"Examples", r"The result is in runs/\w+", r"Chosen preferred", r"It .*fits?\."]
BEGINNINGS += [r"This conf.*", r"step 0  eval_loss", r"Right function", r"In llama-server,", r"Exact match", r"Rank"]
FIXED = re.compile(f"(?m)^({'|'.join(BEGINNINGS)})")
# In these guides every line that is shown is compared, apart from what depends on the model and the data.
COMPARED_IN_FULL = ("agents", "hosted", "pretraining", "shipping")
NUMBER = r"[-+]?\d[\d,.]*"
SWAPPED_REWARDS = re.compile(r"  eval_reward/(length|peeked) \S+")  # by `as_smoke_run`
VERDICT = "better|worse|within noise|within the margin"


def pattern_of(shown_line):
    """Returns the pattern for the same line with other numbers, verdicts and spacing. "..." stands for any text."""
    pattern = ""
    for piece in re.split(rf"({NUMBER}|\b(?:{VERDICT})$| *\.\.\.| +)", shown_line):
        if re.fullmatch(NUMBER, piece):
            pattern += NUMBER
        elif re.fullmatch(VERDICT, piece):
            pattern += f"(?:{VERDICT})"
        elif piece.endswith("..."):
            pattern += ".*"
        else:
            pattern += " +" if piece.isspace() else re.escape(piece)
    return f"(?m)^{pattern}$"


def lines_not_printed(shown, printed):
    without_examples = re.sub(r"(?m)^(--- .*\n)(.+\n)*", r"\1", shown)
    return [line for line in without_examples.splitlines() if line and not re.search(pattern_of(line), printed)]


def test_a_shown_line_may_differ_only_in_its_numbers_and_verdict():
    shown = "step 60  eval_loss 0.6471 ...\nLoss  +0.0043 (+0.0016 to +0.0071)  within noise\n"
    assert not lines_not_printed(shown, "step 2  eval_loss 5.1  drift 0.1\nLoss    -1.2 (-2 to -1,000)  better\n")
    assert len(lines_not_printed(shown, "step 2  test_loss 5.1\nLoss  -1.2 [-2 to -1]  better\n")) == 2


def tool_call(question, tree):
    call = {"id": "1", "type": "function", "function": {"name": "fell", "arguments": json.dumps({"tree": tree})}}
    messages = [{"role": "user", "content": question}, {"role": "assistant", "tool_calls": [call]}]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "fell", "parameters": {}}}]}


@pytest.fixture
def desk(models, tmp_path):
    shutil.copytree(models("llama"), tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    seeing.make("smolvlm", tmp_path / "HuggingFaceTB/SmolVLM-256M-Instruct")
    tiny.tokenizer().save_pretrained(large := tmp_path / "meta-llama/Llama-3.1-70B")
    (large / "config.json").write_text(json.dumps(SHAPES["Llama-70B"]))
    shutil.copytree(ROOT / "examples/guessing", tmp_path / "examples/guessing")

    texts = [(f"{a} {b}", a) for a in tiny.WORDS[:4] for b in tiny.WORDS]
    labelled_rows = [f"{text} {number},{label}\n" for number in range(30) for text, label in texts]
    (tmp_path / "banking.csv").write_text("text,category\n" + "".join(labelled_rows))
    (tmp_path / "new.csv").write_text("text\nold oak\n")
    (tmp_path / "instructions.json").write_text(json.dumps([{"instruction": a, "output": b} for a, b in texts]))
    (tmp_path / "conversations.json").write_text(json.dumps(tiny.chats(40)))
    (tmp_path / "pairs.json").write_text(json.dumps(tiny.pairs(40)))
    (tmp_path / "shakespeare.txt").write_text(
        "\n\n".join(f"{text} {number}" for number in range(40) for text, _ in texts)
    )
    tiny.write_jsonl(tmp_path / "training.jsonl", [tool_call(text, label) for text, label in texts])
    for folder in "corpus", "scans":
        (tmp_path / folder).mkdir()
    tiny.write_jsonl(tmp_path / "corpus/a.jsonl", [{"text": text} for text, _ in texts])
    for number in range(50):
        seeing.picture(number).save(tmp_path / f"scans/{number}.png")
    (tmp_path / "digits.csv").write_text("scan,digit\n" + "".join(f"scans/{n}.png,{n % 10}\n" for n in range(50)))
    return tmp_path


def run(command, desk, environment, status=0):
    done = subprocess.run(command, cwd=desk, env=environment, input="", capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def serve(desk, with_sapwood_on_the_path):
    """Starts a guide's server on a free port, until the test ends, and returns its address."""
    with ExitStack() as stack:

        def start(command):
            words = [sys.executable, "-m", *command.replace("8000", "0").split()]  # so that a signal reaches it
            how = {"cwd": desk, "env": with_sapwood_on_the_path, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            server = stack.enter_context(subprocess.Popen(words, text=True, **how))
            stack.callback(server.kill)
            return next(found[0] for line in server.stdout if (found := re.search(r"127\.0\.0\.1:\d+", line)))

        yield start


def as_smoke_run(text, desk):
    """Cuts a guide's runs of episodes short, and gives them a reward that varies, since a tiny model never wins."""
    (desk / "length.py").write_text("def length(completions, **_):\n    return [len(str(c)) for c in completions]\n")
    return text.replace(" output=", " steps=2 batch.examples=2 eval.limit=4 grpo.rewards=length.py:length output=")


@pytest.mark.slow
@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_can_be_followed(guide, desk, serve, with_sapwood_on_the_path):
    printed = None
    address = ""
    text = guide.read_text()
    if guide.stem == "agents":
        text = as_smoke_run(text, desk)
    for kind, block in re.findall(r"(?s)```(\w+)\n(.*?)```", text):
        if file := re.match(r"# (\S+)\n", block):
            (desk / file[1]).write_text(block)
        elif kind == "python":
            run([sys.executable, "-c", block.replace("127.0.0.1:8000", address)], desk, with_sapwood_on_the_path)
        elif block.startswith("sapwood serve"):
            address = serve(block)
        elif kind == "sh" and not block.startswith("sbatch"):
            printed = run(
                ["bash", "-ec", block],
                desk,
                with_sapwood_on_the_path,
                status=2 if "# exits with status 2" in block else 0,
            )
        elif kind == "text" and printed:
            assert [line for line in FIXED.findall(block) if line not in printed] == []
            if guide.stem in COMPARED_IN_FULL:
                assert lines_not_printed(SWAPPED_REWARDS.sub("", block), SWAPPED_REWARDS.sub("", printed)) == []
    assert printed is not None


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in ROOT.glob("docs/**/*.md") if f"({page.relative_to(ROOT)})" not in readme] == []
