"""`drift` and `retain`: the general chats, the KL on them against transformers, and what a run keeps of them."""

import shutil
from pathlib import Path

import matrix
import methods
import pytest
import tiny
import torch
from reference import errors, theirs
from transformers import AutoTokenizer

import sapwood
from sapwood._errors import Refused
from sapwood._kernels.top_k_kl import TopKDivergence
from sapwood._objectives.base import Context
from sapwood._objectives.retain import Retain
from sapwood._runs.general_chats import read_base_chats
from sapwood._runs.run import Run
from sapwood._training.chat_writer import ChatWriter

CONSTANT = {"schedule": {"name": "constant", "warmup": 0}}


@pytest.fixture(scope="module")
def peaked(models):
    """A model that, like a trained one, has nearly all of its probability in its likeliest tokens."""
    return models("llama", initializer_range=0.6)


def chats_of(output):
    return Run(Path(output)).general_chats()


def kept_chats(output):
    """The set for drift, and then any for retain."""
    return sorted(map(read_base_chats, Path(output).glob("general-chats-*.npz")), key=len)


def weights_of(output):
    return (Path(output) / "model/model.safetensors").read_bytes()


def forbid_writing(monkeypatch):
    monkeypatch.setattr(ChatWriter, "write", lambda *_: pytest.fail("chats were written again"))


def reply_log_probs(model, chat):
    tokens = torch.tensor([chat.context + chat.reply_tokens])
    return model(tokens).logits[0, len(chat.context) - 1 : -1].double().log_softmax(1)


@torch.no_grad()
def exact_kl(base, trained, chat):
    """The sum over a reply's tokens, and over the whole vocabulary."""
    before = reply_log_probs(base, chat)
    return float((before.exp() * (before - reply_log_probs(trained, chat))).sum())


@pytest.mark.parametrize("family", ["llama", "starcoder2"], ids=["tuned", "transformers"])
def test_drift_is_just_under_transformers_exact_kl(job, models, family):
    model = models(family, initializer_range=0.6)
    result = sapwood.train(job, model=model, lora={"rank": 2})
    (chats,) = kept_chats(job["output"])
    base = theirs(model)
    trained = theirs(result["model"])
    sums = [exact_kl(base, trained, chat) for chat in chats]
    exact = sum(sums) / sum(len(chat.reply_tokens) for chat in chats)
    assert exact > 0.01 and 0.99 * exact < result["drift"] < 1.0001 * exact

    shown = chats_of(job["output"])
    assert len(shown) > 12 and {chat.step for chat in shown} == {3}
    means = [total / len(chat.reply_tokens) for total, chat in zip(sums, chats, strict=True)]
    assert [chat.drift for chat in shown] == pytest.approx(means, rel=0.02)
    assert [entry["step"] for entry in result["history"]] == [1, 2, 3]  # without evaluations, it is in a step's entry


@pytest.mark.parametrize("family", ["llama", "gemma2", "starcoder2"])
def test_retain_adds_the_gradient_of_transformers_exact_kl(models, family):
    """The base is another model here, whose whole distribution is kept."""
    base = theirs(models("llama", initializer_range=0.6))
    model = theirs(models(family))
    chats = matrix.general_chats(k=tiny.VOCABULARY)[1:]
    total = 0
    for chat in chats:
        before = reply_log_probs(base, chat).detach()
        chat.top_probs[:] = before.exp().gather(1, torch.from_numpy(chat.top_tokens).long()).numpy()
        total = total + (before.exp() * (before - reply_log_probs(model, chat))).sum()
    kl = total / sum(len(chat.reply_tokens) for chat in chats)
    (0.7 * kl).backward()

    session = matrix.Session({"model": str(models(family)), "precision": "fp32", "data.max_length": 64})
    batch = matrix.steps()[0]
    loss, without = session.loss_and_gradients(batch)
    session.objective.context = Context(session.runner, added_term=Retain(chats, 0.7, seed=0))
    metrics = session.forward_backward(batch).metrics
    added = {name: gradient - without[name] for name, gradient in session.gradients().items()}
    assert metrics == pytest.approx({"loss": loss, "retain_kl": kl.item()}, rel=1e-5)
    assert max(errors(added, {name: weight.grad for name, weight in model.named_parameters()}).values()) < 1e-4


def test_the_bucket_keeps_its_digits_where_the_model_is_sure_of_itself():
    logits = torch.tensor([[40.0, 0.0, 0.0]], requires_grad=True)
    scores = TopKDivergence(torch.tensor([[0]]), torch.tensor([[0.5]])).from_logits(logits, torch.ones(1))
    scores.loss.backward()
    # The rest has 2e^-40, so the KL is 0.5 log(0.5) + 0.5 log(0.5 / 2e^-40).
    assert scores.loss.item() == pytest.approx(20 - 1.5 * 0.693147)
    assert logits.grad[0].tolist() == pytest.approx([0.5, -0.25, -0.25])


def test_the_chats_come_from_the_model_and_its_template_alone(job, model, tmp_path, monkeypatch):
    sapwood.train(job, {"data.cache": str(tmp_path / "first")}, steps=1)
    chats = chats_of(job["output"])
    tokenizer = AutoTokenizer.from_pretrained(model)
    for chat in chats:
        messages = [{"role": "user", "content": chat.prompt}]
        assert chat.context == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    other = {"seed": 5, "lora.rank": 2, "data.system": "the tall yew", "sampling.temperature": 2, "steps": 1}
    sapwood.train(job, other, {"data.cache": str(tmp_path / "second")}, output=tmp_path / "other")
    forbid_writing(monkeypatch)
    sapwood.train(job, other, {"data.cache": str(tmp_path / "first")}, output=tmp_path / "cached")
    for name in ("other", "cached"):
        assert [chat.reply for chat in chats_of(tmp_path / name)] == [chat.reply for chat in chats]


def test_a_model_without_a_template_goes_on_with_plain_text(job, models, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "text.jsonl", [{"text": word * 5} for word in tiny.WORDS])
    model = models("llama", template=None)
    assert sapwood.train(job, {"data.train": str(rows)}, model=model)["drift"] > 0
    tokenizer = AutoTokenizer.from_pretrained(model)
    chat = chats_of(job["output"])[0]
    assert tokenizer.decode(chat.context) == tokenizer.eos_token + chat.prompt


def test_measuring_changes_no_bit_and_a_failure_to_write_chats_stops_nothing(job, tmp_path, monkeypatch, capsys):
    job |= {"data.eval": 0.3, "eval.every": 1, "lora": {"rank": 2, "dropout": 0.1}}
    monkeypatch.setattr("sapwood._training.drift.DriftMeter.is_affordable", lambda *_: True)
    sapwood.train(job, {"data.cache": str(tmp_path / "first")})
    assert [entry["step"] for entry in tiny.metrics(job["output"], "drift")] == [0, 1, 2, 3]

    monkeypatch.setattr(ChatWriter, "write", lambda *_: 1 / 0)
    job["data.cache"] = str(tmp_path / "second")
    assert "drift" not in sapwood.train(job, output=tmp_path / "without")
    assert "can't write general chats (division by zero)" in capsys.readouterr().err
    assert weights_of(tmp_path / "without") == weights_of(job["output"])


def test_running_out_of_memory_while_measuring_stops_nothing(job, monkeypatch, capsys):
    monkeypatch.setattr(TopKDivergence, "_kl_and_gradient", lambda *_: torch.empty(2**50))
    result = sapwood.train(job, steps=1)
    assert result["model"] and "drift" not in result
    assert "drift can't be measured at step 1" in capsys.readouterr().err


def test_frequent_evaluations_measure_it_as_their_tokens_allow(job, monkeypatch):
    monkeypatch.setattr("sapwood._training.drift._MAX_SHARE_OF_RUN", 3.0)
    result = sapwood.train(job, {"data.eval": 0.3, "eval.every": 2, "batch.share_prefixes": False}, steps=25)
    measured = [entry["step"] for entry in tiny.metrics(job["output"], "drift") if "eval_loss" in entry]
    assert measured[0] == 0 and measured[-1] == 25 and 2 < len(measured) < 10
    (chats,) = kept_chats(job["output"])
    chat_tokens = sum(len(chat.context) + len(chat.reply_tokens) for chat in chats)
    trained_tokens = sum(entry.get("tokens", 0) for entry in result["history"])
    assert (len(measured) - 1) * chat_tokens < 3.0 * trained_tokens


def test_a_run_that_a_callback_stops_measures_it_there(job):
    def stop(step):
        return step == 2

    result = sapwood.train(job, callbacks=[stop])
    assert "loss" in result["history"][-1]  # which programs read
    assert all(chat.step == 2 and chat.drift > 0 for chat in Run(Path(result["output"])).general_chats())


def test_a_run_that_goes_on_keeps_its_chats_and_an_older_one_gets_the_bases(job, peaked, tmp_path, monkeypatch):
    job |= CONSTANT | {"model": str(peaked), "data.cache": str(tmp_path / "cache")}
    expected = sapwood.train(job, output=tmp_path / "whole")["drift"]
    sapwood.train(job, {"checkpoint.mirror": str(tmp_path / "mirror")}, steps=1)
    shutil.rmtree(tmp_path / "cache")

    older = shutil.copytree(job["output"], tmp_path / "older", ignore=shutil.ignore_patterns("general-chats*"))
    assert sapwood.train(job, {"data.cache": str(tmp_path / "other")}, output=older)["drift"] == expected

    forbid_writing(monkeypatch)
    assert sapwood.train(job, resume_from=job["output"], output=tmp_path / "branch")["drift"] == expected
    assert sapwood.train(job)["drift"] == expected
    restored = sapwood.train(job, {"checkpoint.mirror": str(tmp_path / "mirror")}, output=tmp_path / "restored")
    assert restored["drift"] == expected


@pytest.mark.slow
def test_retain_lowers_drift_on_other_chats_and_resumes_to_the_same_bits(job, tmp_path):
    job |= CONSTANT | {"steps": 8}
    plain = sapwood.train(job, output=tmp_path / "plain")
    job["retain"] = 5
    retained = sapwood.train(job, output=tmp_path / "whole")
    assert retained["drift"] < plain["drift"] / 2
    assert retained["history"][0]["retain_kl"] == pytest.approx(0, abs=1e-5) and retained["retain_kl"] > 1e-3
    for_drift, for_retain = kept_chats(tmp_path / "whole")
    assert [chat.reply for chat in for_drift] == [chat.reply for chat in chats_of(tmp_path / "plain")]
    assert len(for_retain) > 200

    sapwood.train(job, steps=3)
    with pytest.raises(Refused, match=r"retain \(was 5.0, is None\)"):
        sapwood.train(job, retain=0)
    sapwood.train(job)
    assert weights_of(job["output"]) == weights_of(tmp_path / "whole")


def test_steps_go_through_all_the_chats_in_an_order_that_the_seed_decides():
    def lengths(seed):
        retain = Retain(matrix.general_chats(), 1.0, seed)
        return [count for step in range(1, 7) for count in retain.batch_for(step).sequence_targets]

    assert all(sorted(lengths(0)[start : start + 3]) == [3, 9, 14] for start in range(0, 12, 3))
    assert lengths(0) != lengths(1)


@pytest.mark.parametrize("name", tiny.slow_but(["sft", "experts", "grpo", "distill", "kto", "custom"], "sft"))
def test_retain_verifies_and_a_wrong_gradient_does_not(job, models, tmp_path, monkeypatch, name):
    job |= {"retain": 2, "lora": {"rank": 2, "dropout": 0.1}}
    if name == "experts":
        job |= {"model": str(models("mixtral")), "load_balance": 0.5, "lora": None}
    elif name != "sft":
        job |= methods.settings(name, tmp_path, models("gemma2", hidden_size=48))
    result = sapwood.verify(job)
    assert result["ok"] and result["gradient_error"] < 1e-4, result

    kl_and_gradient = TopKDivergence._kl_and_gradient

    def faulty(*arguments):
        kl, gradient = kl_and_gradient(*arguments)
        return kl, 0.9 * gradient

    monkeypatch.setattr(TopKDivergence, "_kl_and_gradient", faulty)
    assert not sapwood.verify(job)["ok"]


def test_the_plan_counts_retains_chats(job):
    plain = sapwood.plan(job)["memory_bytes"]
    assert sapwood.plan(job, retain=0.5)["memory_bytes"]["activations"] > 1.5 * plain["activations"]


def test_nothing_is_measured_where_it_has_no_meaning_and_retain_is_refused(job, tmp_path):
    classifier = methods.settings("classify", tmp_path, None)
    for name, more in {"random weights": {"init": "random"}, "a scoring head": classifier}.items():
        with pytest.raises(Refused, match=name):
            sapwood.train(job, more, retain=0.5)
        assert "drift" not in sapwood.train(job, more, steps=1, output=tmp_path / name)
        assert chats_of(tmp_path / name) == []


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"tensor": 2}, {"pipeline": 2}], ids=str)
def test_a_layout_writes_the_same_chats_and_measures_the_same_drift(job, peaked, tmp_path, layout):
    job |= {"model": str(peaked), "optimizer.eps": 1e-3}
    sapwood.train(job)
    parallel = {"devices": 2} | layout
    sapwood.train(job, {"data.cache": str(tmp_path / "cache")}, parallel=parallel, output=tmp_path / "ranks")
    alone = chats_of(job["output"])
    on_ranks = chats_of(tmp_path / "ranks")
    assert [chat.reply for chat in on_ranks] == [chat.reply for chat in alone]
    assert [chat.drift for chat in on_ranks] == pytest.approx([chat.drift for chat in alone], rel=1e-3)
