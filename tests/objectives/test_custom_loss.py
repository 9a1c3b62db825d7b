import losses
import matrix
import pytest
import tiny
import torch
from reference import errors
from transformers import AutoModelForCausalLM, AutoTokenizer

import sapwood

# It rewrites earlier replies, so each turn is a sequence of its own.
REWRITING = tiny.CHATML.replace(
    "{{ m.content }}", "{{ 'old' if m.role == 'assistant' and not loop.last else m.content }}"
)
CROSS_ENTROPY, WEIGHTED = (f"{losses.__file__}:{name}" for name in ("cross_entropy", "weighted"))
ROWS = [row | {"weight": number % 3 / 2} for number, row in enumerate(tiny.chats(12))]


def test_the_gradient_is_that_of_the_same_loss_on_transformers(job, models):
    model, tokenizer = (
        kind.from_pretrained(models("llama", REWRITING)) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    for row in ROWS:
        messages, found = row["messages"], []
        for end in (number for number, one in enumerate(messages) if one["role"] == "assistant"):
            start = len(tokenizer.apply_chat_template(messages[:end], add_generation_prompt=True)["input_ids"])
            text = tokenizer.apply_chat_template(messages[: end + 1], tokenize=False).removesuffix("\n")
            ids = torch.tensor(tokenizer(text)["input_ids"])
            found.append(model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None])[:, 0])
        (losses.weighted(torch.cat(found), row["weight"])[0] / sum(one["weight"] for one in ROWS)).backward()
    job |= {"model": models("llama", REWRITING), "data.train": ROWS, "batch.examples": 12, "data.ignore": "weight"}
    for micro_tokens in 1, 4096:
        session = matrix.Session(job, {"loss": WEIGHTED, "batch.micro_tokens": micro_tokens})
        _, found = session.loss_and_gradients(next(session.own_batches()))
        assert max(errors(found, {name: one.grad for name, one in model.named_parameters()}).values()) < 1e-5


@pytest.mark.slow
def test_on_four_ranks_cross_entropy_gives_the_built_ins_gradient_and_another_loss_one_processs(job, models, tmp_path):
    job |= {"model": str(models("llama", REWRITING)), "data.train": str(tiny.write_jsonl(tmp_path / "r.jsonl", ROWS))}
    job |= {"batch": {"examples": 3, "micro_tokens": 48}, "data.ignore": "weight", "steps": 2, "optimizer.eps": 1e-3}
    layouts = [(2, 2, 1, 1), (1, 1, 2, 2), (1, 2, 1, 1, 2)]
    cases = {
        f"{layout} {loss}": (layout, job | {"loss": loss}) for layout in layouts for loss in (CROSS_ENTROPY, WEIGHTED)
    }
    ranks, done = matrix.launch(tmp_path, 4, cases)
    assert done.returncode == 0, done.stderr[-6000:]
    for name, (_, own) in cases.items():
        alone = matrix.run_case((mesh := matrix.alone()).world, mesh, job if own["loss"] == CROSS_ENTROPY else own)
        for index, step in enumerate(alone["steps"]):
            found = matrix.whole([rank[name]["steps"][index]["gradients"] for rank in ranks])
            assert max(errors(found, matrix.whole([step["gradients"]])).values()) < 1e-4, name
            assert ranks[0][name]["steps"][index]["loss"] == pytest.approx(step["loss"], rel=1e-5)


def test_it_plans_verifies_and_trains(job, monkeypatch):
    job |= {"data.train": ROWS, "loss": losses.weighted, "data.eval": ROWS[:4]}
    assert sapwood.plan(job)["fits"] and sapwood.verify(job)["ok"]
    result = sapwood.train(job)
    assert result["eval_loss"] < result["history"][0]["eval_loss"]
    monkeypatch.setattr("sapwood._objectives.base.ForestScores.in_batch_order", lambda self: self.log_probs.flip(0))
    assert not sapwood.verify(job)["ok"]


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda log_probs: -log_probs.sum(), "should give a tensor of one number and a weight"),
        (lambda log_probs, columns: columns["size"], r"failed on .*line \d+: KeyError: 'size'"),
        (lambda log_probs: (-log_probs.sum(), log_probs.exp().sum().item()), "depends on the log-probs"),
    ],
)
def test_a_loss_that_cant_be_used_is_named(job, loss, words):
    with pytest.raises(sapwood.SapwoodError, match=words):
        sapwood.train(job, loss=loss)
