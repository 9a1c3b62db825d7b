import gc
import os
import re
import shutil
import socket
import sys
from pathlib import Path
from unittest import mock

import faults
import pytest
import tiny
import torch
import warm

from sapwood._process import spare_the_collector

# These run with CUDA's quirks. Inductor's tests don't, since it generates other code in PyTorch's deterministic mode.
WITH_QUIRKS = re.compile(
    r"checkpoint/|objectives/|parallel/|kernels/test_(?!compiled|flash_gradients)|cuda/test_quirks"
    r"|models/test_(experts|families|gradients|images|weights)|training/test_(fitting|qat)|generation/test_engine"
)


@pytest.fixture(scope="session", autouse=True)
def _session_setup(tmp_path_factory):
    from huggingface_hub import constants

    spare_the_collector()
    os.environ["HF_HOME"] = constants.HF_HOME  # models stay where they are
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
        if sys.platform == "linux":
            warm.start()


@pytest.fixture(autouse=True)
def _quick_collections():
    """Hides the libraries and their caches from the collector, or each `gc.collect()` in Sapwood would walk them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _cuda_quirks(request):
    if not WITH_QUIRKS.match(request.path.relative_to(Path(__file__).parent).as_posix()):
        yield
        return
    import cuda_quirks

    with cuda_quirks.turn_on(), mock.patch.dict(os.environ, faults.with_cuda_quirks()):
        yield


@pytest.fixture
def cold(monkeypatch):
    """The processes that this test starts import everything anew, as a user's do."""
    monkeypatch.setenv(warm.COLD, "1")


@pytest.fixture(scope="session")
def with_sapwood_on_the_path(tmp_path_factory):
    """The environment for a shell script."""
    folders = warm.command_in(tmp_path_factory.mktemp("bin")), Path(sys.executable).parent, os.environ["PATH"]
    return os.environ | {"PATH": os.pathsep.join(map(str, folders))}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Where SAPWOOD_EXPECTED_SKIPS is set, as in CI, a test fails if it is skipped for a reason that doesn't match."""
    report = yield
    expected = os.environ.get("SAPWOOD_EXPECTED_SKIPS")
    if report.skipped and expected and not re.search(expected, reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"Skipped for a reason that isn't expected here: {reason}"
    return report


@pytest.fixture(scope="session")
def samples():
    if not os.environ.get("SAPWOOD_SAMPLES"):
        pytest.skip("SAPWOOD_SAMPLES doesn't name the folder of sample data")
    return Path(os.environ["SAPWOOD_SAMPLES"])


def _from_hub(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} can't be fetched: {error}")
    return name


@pytest.fixture(scope="session")
def smollm():
    return _from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def pythia():
    return _from_hub("EleutherAI/pythia-70m")


@pytest.fixture(scope="session")
def gpt2():
    return _from_hub("openai-community/gpt2")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models("qwen3", tie_word_embeddings=True)` is the folder of a tiny model with a tokenizer."""
    return tiny.Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def model(models):
    return models("llama")


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "chats.jsonl", tiny.chats(22))


@pytest.fixture(scope="session")
def taught_run(models, tmp_path_factory):
    """A run whose tiny model answers its held-out rows. Tests may add to its evaluations, and change nothing else."""
    import taught

    return taught.train(models, tmp_path_factory.mktemp("taught"))


@pytest.fixture(scope="session")
def player(models, tmp_path_factory):
    """A tiny model that plays `games.Game` at random, through tool calls."""
    import games

    return games.teach(models, tmp_path_factory.mktemp("player"))


@pytest.fixture
def game(player, tmp_path):
    """Settings for a short run of episodes, which needs `grpo.environment` or `grpo.agent`."""
    import games

    return games.settings(player, tmp_path)


@pytest.fixture
def llama_cpp():
    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp's llama-server isn't installed")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A real S3 server with an empty bucket, at which the environment points."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS, which conda-forge has")
    from s3 import Server

    with Server(tmp_path_factory.mktemp("s3")).running() as server:
        yield server


@pytest.fixture
def no_drift(monkeypatch):
    """Runs write no general chats, which takes a published model half a minute."""
    monkeypatch.setattr("sapwood._setup.general_chats.GeneralChats.write_missing", lambda *_: None)


@pytest.fixture
def fresh_compiler():
    """Forgets earlier tests' graphs, so that a planted fault is traced and graphs can be counted."""
    from torch._dynamo.utils import counters

    torch._dynamo.reset()
    counters.clear()


@pytest.fixture
def port():
    """A port for a server that has to be told one. Were it let go, another test's process could be given it.

    It stays bound, with nothing listening, which leaves it open to a server that asks for it by number.
    """
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def job(model, chats, tmp_path):
    """Settings for a short run."""
    return {
        "model": str(model),
        "data.train": str(chats),
        "batch.examples": 4,
        "steps": 3,
        "optimizer.lr": 1e-2,
        "precision": "fp32",
        "device": "cpu",
        "output": str(tmp_path / "run"),
    }
