"""Training on samples from a real `sapwood serve`: what it samples, what is refused, and a server that dies."""

import socket
from contextlib import ExitStack
from pathlib import Path

import games
import pytest
import taught
import tiny
import torch
from safetensors.torch import load_file
from served import COMPLETIONS, serving

import sapwood
from sapwood._inference import remote_server
from sapwood._setup.shared_base import Adapter
from sapwood._training.runner import ModelRunner

pytestmark = pytest.mark.xdist_group("player")
SERVERS_SETTINGS = {"sampling.top_k": 1, "sampling.temperature": 0.1, "sampling.stop": "a"}


def token_sum(completion_ids):
    return [sum(ids) for ids in completion_ids]


def url_of(server):
    return f"http://127.0.0.1:{server.port}/v1"


def adapter_of(result):
    return load_file(Path(result["output"], "adapter/adapter_model.safetensors"))


def assert_nothing_is_left(server, run):
    assert [model.id for model in server.client.models.list().data] == [server.id]
    assert not list(Path(run).glob(".probe*"))


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(remote_server, "_RETRY_SECONDS", 0.05)


@pytest.fixture
def plain(job):
    rows = [{"prompt": word} for word in tiny.WORDS]
    settings = {"grpo.rewards": token_sum, "grpo.group_size": 3, "sampling.max_new_tokens": 5, "log.samples": "all"}
    return job | settings | {"data.train": rows, "batch.examples": 2, "lora.rank": 2, "export.dtype": "fp32"}


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    """A server whose own settings would cut and narrow the samples, unless the run's requests say otherwise."""
    with serving(model, SERVERS_SETTINGS, allow_adapters=tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture
def no_weights_load(monkeypatch):
    monkeypatch.setattr(ModelRunner, "__init__", lambda *_: pytest.fail("weights were loaded"))


def test_a_step_is_sampled_on_the_server_by_the_adapter_of_its_version(plain, server, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    batches = {}
    forward_backward = ModelRunner.forward_backward

    def recording(runner, objective, batch, *arguments):
        assert objective._corrects_samples
        assert runner.plan.sampling is None
        batches[batch.step] = batch
        return forward_backward(runner, objective, batch, *arguments)

    monkeypatch.setattr(ModelRunner, "forward_backward", recording)
    settings = {"grpo.server": url_of(server), "grpo.staleness": 1, "steps": 4, "checkpoint": {"every": 1, "keep": 9}}
    result = sapwood.train(plain, settings)

    model = AutoModelForCausalLM.from_pretrained(sapwood.export(result["output"], step=2, to=tmp_path / "earlier"))
    expected = []
    for example in batches[4].examples:
        ((tokens, is_target),) = example.sequences()
        tokens = torch.tensor(tokens.astype(int))
        log_probs = model(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])
        expected += log_probs[is_target[1:], 0].tolist()
    assert batches[4].extras["sampled"] == pytest.approx(expected, abs=1e-4)
    mismatches = [entry["sampler_mismatch"] for entry in tiny.metrics(result["output"])]
    assert mismatches[0] < 1e-5 < 1e-3 < mismatches[-1]

    replies = [sample["completion_ids"] for sample in taught.lines_of(Path(result["output"], "samples.jsonl"))]
    assert len(set(map(tuple, replies))) == len(replies) == 24
    assert all(len(reply) == 5 or reply[-1] == tiny.tokenizer().eos_token_id for reply in replies)
    assert_nothing_is_left(server, result["output"])


@pytest.mark.parametrize(
    "episodes",
    [
        {"grpo.environment": games.ENVIRONMENT, "grpo.refill": True},
        pytest.param({"grpo.agent": games.AGENT, "grpo.staleness": 1}, marks=pytest.mark.slow),
    ],
)
def test_episodes_are_played_on_the_server(game, player, episodes, tmp_path, monkeypatch):
    monkeypatch.setenv("SAPWOOD_API_KEY", "the-servers-secret")
    with serving(player, allow_adapters=tmp_path, key="the-servers-secret") as server:
        monkeypatch.delenv("SAPWOOD_API_KEY")
        settings = game | episodes | {"grpo.server": url_of(server), "sampling.temperature": 1}
        with pytest.raises(sapwood.Refused, match=r"refuses the key\. Set it in SAPWOOD_GRPO_API_KEY"):
            sapwood.train(settings)
        monkeypatch.setenv("SAPWOOD_GRPO_API_KEY", "the-servers-secret")
        result = sapwood.train(settings)
        assert_nothing_is_left(server, result["output"])
    first, second = tiny.metrics(result["output"])
    assert first["turns"] > 2
    assert first["grad_norm"] > 0
    assert first["sampler_mismatch"] < 1e-5
    assert (second["sampler_mismatch"] < 1e-5) == ("grpo.staleness" not in episodes)
    for file in filter(Path.is_file, Path(result["output"]).rglob("*")):
        assert b"the-servers-secret" not in file.read_bytes()
    assert "127.0.0.1" not in Path(result["model"], "README.md").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora.rank": None, "lora": None}, "needs lora"),
        ({"sampling.temperature": 0.7}, "at a temperature of 1"),
        ({"lora.dora": True}, "has lora.dora"),
        ({"lora.quantize": "nf4"}, "has lora.quantize"),
        ({"new_tokens": ["<new>"]}, "has new_tokens"),
        ({"init": "random"}, "init=random"),
        ({"grpo.server": "http://me:secret@127.0.0.1:1/v1"}, "would be saved"),
    ],
)
def test_what_a_server_cannot_honour_is_refused_first(plain, server, changes, message, no_weights_load):
    settings = plain | {"grpo.server": url_of(server)} | changes
    for command in sapwood.plan, sapwood.train:
        with pytest.raises(sapwood.Refused, match=message):
            command({key: value for key, value in settings.items() if value is not None})


def test_a_server_that_cannot_take_the_adapter_is_refused_first(plain, model, tmp_path, no_weights_load):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(sapwood.Refused, match="can't be reached"):
            sapwood.train(plain, {"grpo.server": f"http://127.0.0.1:{deaf.getsockname()[1]}"})
    (tmp_path / "elsewhere").mkdir()
    for folder, message in (None, "doesn't allow any"), (tmp_path / "elsewhere", "under the folder that is allowed"):
        with serving(model, allow_adapters=folder) as server, pytest.raises(sapwood.Refused, match=message) as refusal:
            sapwood.train(plain, {"grpo.server": url_of(server)})
        assert f"--allow-adapters {tmp_path}" in str(refusal.value)
    assert not Path(plain["output"]).exists()


def test_another_checkpoint_is_refused(plain, job, tmp_path):
    tuned = sapwood.train(job, output=tmp_path / "tuned")["model"]
    with serving(tuned, allow_adapters=tmp_path) as server:
        with pytest.raises(sapwood.Refused, match="doesn't have this run's model"):
            sapwood.train(plain, {"grpo.server": url_of(server)})
        assert_nothing_is_left(server, plain["output"])


@pytest.mark.slow
def test_a_server_in_bf16_passes(plain, model, tmp_path):
    with serving(model, allow_adapters=tmp_path, precision="bf16") as server:
        result = sapwood.train(plain, {"grpo.server": url_of(server), "steps": 1})
    assert 1e-5 < tiny.metrics(result["output"])[0]["sampler_mismatch"] < 0.05


def test_a_server_that_ignores_adapters_is_refused(plain, server, monkeypatch):
    monkeypatch.setattr(Adapter, "load", lambda _, base: base)
    with pytest.raises(sapwood.Refused, match="doesn't apply adapters as this run does"):
        sapwood.train(plain, {"grpo.server": url_of(server)})


def test_a_server_that_comes_back_is_given_its_adapters_again(plain, model, server, tmp_path, monkeypatch, capsys):
    settings = plain | {"grpo.staleness": 1}
    undisturbed = sapwood.train(settings, {"grpo.server": url_of(server)}, output=tmp_path / "undisturbed")

    with ExitStack() as first, ExitStack() as second:
        mortal = first.enter_context(serving(model, SERVERS_SETTINGS, allow_adapters=tmp_path))
        warn = remote_server.warn

        def restart(text):
            warn(text)
            second.enter_context(serving(model, SERVERS_SETTINGS, allow_adapters=tmp_path, port=mortal.port))

        def kill(event, step):
            if (event, step) == ("step", 1):
                first.close()

        monkeypatch.setattr(remote_server, "warn", restart)
        disturbed = sapwood.train(settings, {"grpo.server": url_of(mortal)}, callbacks=[kill])
    printed = capsys.readouterr().err
    assert printed.count("the run waits for it for up to 10.0 min") == printed.count("grpo.server is back") == 1
    torch.testing.assert_close(adapter_of(disturbed), adapter_of(undisturbed))


def test_a_server_that_stays_dead_ends_the_run_saved_and_another_goes_on(game, player, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(remote_server, "PATIENCE_SECONDS", 0.3)
    settings = game | {"grpo.agent": games.AGENT, "sampling.temperature": 1, "grpo.group_size": 2}
    with ExitStack() as stack:
        mortal = stack.enter_context(serving(player, allow_adapters=tmp_path))
        with pytest.raises(sapwood.SapwoodError, match=r"(?s)grpo.server failed.*can't be reached.*Step 1 is saved"):
            sapwood.train(settings, {"grpo.server": url_of(mortal)}, callbacks=[lambda event: stack.close()])
    assert "episodes" not in capsys.readouterr().err

    run = Path(settings["output"])
    with pytest.raises(sapwood.Refused, match="would send your rows and SAPWOOD_GRPO_API_KEY"):
        sapwood.train(run, {"grpo.agent": games.AGENT, "callbacks": []})
    with pytest.raises(sapwood.Refused, match=r"differs from this one in:\n  grpo.server"):
        sapwood.train(settings)
    with serving(player, allow_adapters=tmp_path) as server:
        sapwood.train(settings, {"grpo.server": url_of(server)})
    assert [(entry["step"], entry["retried_episodes"]) for entry in tiny.metrics(run)] == [(1, 0), (2, 0)]


def test_what_a_killed_run_left_is_removed(plain, server, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    settings = plain | {"grpo.server": url_of(server), "steps": 1}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sapwood._setup.served_adapters.ServedAdapters.remove", interrupt)
        sapwood.train(settings)
    assert len(server.client.models.list().data) == 2
    assert list(Path(plain["output"]).glob(".probe*/*/adapter_config.json"))
    sapwood.train(settings)
    assert_nothing_is_left(server, plain["output"])


@pytest.mark.slow
def test_evaluations_and_verify_sample_on_the_training_devices(plain, server):
    settings = plain | {"grpo.server": url_of(server), "steps": 1}
    assert sapwood.verify(settings)["ok"]
    result = sapwood.train(settings, {"data.eval": plain["data.train"][:2]})
    assert len(tiny.metrics(result["output"], "eval_reward")) == 2
    assert sapwood.plan(settings)["sampling"] is None
    scores = sapwood.eval(result["output"], {"grpo.rewards": token_sum, "sampling.temperature": 0.5})
    assert "reward" in str(scores)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"parallel.tensor": 2}, {"parallel.pipeline": 2}])
def test_each_layout_sends_its_whole_adapter(plain, server, layout, tmp_path):
    settings = plain | {"grpo.server": url_of(server), "grpo.rewards": f"{__file__}:token_sum", "steps": 2}
    alone = sapwood.train(settings, output=tmp_path / "alone")
    result = sapwood.train(settings, layout, {"parallel.devices": 2})
    assert all(entry["sampler_mismatch"] < 1e-5 for entry in tiny.metrics(result["output"]))
    assert Path(result["output"], "samples.jsonl").read_text() == Path(alone["output"], "samples.jsonl").read_text()
    assert_nothing_is_left(server, result["output"])


def test_stop_token_ids_end_a_reply_and_are_among_its_ids(server):
    def ids(**fields):
        body = {"model": server.id, "prompt": [5, 6], "max_tokens": 3, "return_token_ids": True} | fields
        return server.ask(COMPLETIONS, body)[1]["choices"][0]["token_ids"]

    tokens = ids(ignore_eos=True)
    assert ids(stop_token_ids=tokens[:1]) == tokens[:1] != tokens
