"""Classifiers and reward models: what transformers and PEFT make of them, `eval`, `predict`, and as a reward."""

import json
import math

import methods
import pytest
import tiny
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

import sapwood


def predicted(run, rows, tmp_path):
    sapwood.predict(run, input=tiny.write_jsonl(tmp_path / "in.jsonl", rows), to=tmp_path / "out.jsonl")
    return list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen3", {"rank": 4}),
        *(pytest.param(one, None, marks=pytest.mark.slow) for one in ("llama", "gpt2", "gemma2", "qwen3-next")),
    ],
)
def test_a_classifier_learns_and_is_transformers_pipeline(job, models, tmp_path, family, lora):
    rows = methods.rows("classes", 80)
    rows[0]["kind"] = f" {rows[0]['kind'].upper()}"  # the same label
    job |= {
        "model": str(models(family)),
        "data.train": tiny.write_jsonl(tmp_path / "rows.jsonl", rows),
        "data.eval": 0.2,
    }
    job |= {"head": "classify", "data.prompt": "text", "data.response": "kind", "batch.examples": 16, "steps": 40}
    result = sapwood.train(job, lora=lora)
    found = sapwood.eval(result["output"])
    assert found["exact_match"] == pytest.approx(result["eval_accuracy"]) and result["accuracy"] > 0.9
    assert {one["label"] for one in found["labels"]["per_label"]} == set("abc")

    texts = [row["text"] for row in rows[:5]]
    expected = pipeline("text-classification", result["model"], top_k=None)(texts)
    for row, their in zip(
        predicted(result["output"], [{"text": text} for text in texts], tmp_path), expected, strict=True
    ):
        assert row["probabilities"] == pytest.approx({one["label"]: one["score"] for one in their}, abs=1e-5)
        assert (row["reply"], row["probability"]) == (their[0]["label"], row["probabilities"][row["reply"]])
    if lora:
        base = AutoModelForSequenceClassification.from_pretrained(job["model"], num_labels=3)
        logits = PeftModel.from_pretrained(base, result["adapter"])(
            torch.tensor([tiny.tokenizer().encode(texts[0])])
        ).logits
        assert logits.softmax(1).max().item() == pytest.approx(expected[0][0]["score"], abs=1e-5)
    with pytest.raises(sapwood.Refused, match="doesn't chat"):
        sapwood.chat(result["output"], prompt="oak")


def test_a_new_head_begins_with_no_opinion(job, models, tmp_path):
    job |= methods.settings("classify", tmp_path, None) | {"model": str(models("llama", initializer_range=0.5))}
    assert sapwood.train(job, steps=1)["loss"] == pytest.approx(math.log(3), abs=0.1)


def test_a_reward_model_scores_as_in_transformers_and_rewards_grpo(job, tmp_path):
    rows = methods.rows("pairs", 40)
    result = sapwood.train(
        job, {"data.train": tiny.write_jsonl(tmp_path / "pairs.jsonl", rows), "data.eval": 0.2}, head="reward", steps=12
    )
    assert sapwood.eval(result["output"])["chosen_preferred"] == result["eval_reward_accuracy"] == 1
    model = AutoModelForSequenceClassification.from_pretrained(result["model"])

    def their_score(messages):
        ids = AutoTokenizer.from_pretrained(result["model"]).apply_chat_template(messages, return_tensors="pt")
        return pytest.approx(model(**ids).logits.item(), abs=1e-4)

    prompt, chosen, rejected = rows[0].values()
    pair, chat = predicted(result["output"], [rows[0], {"messages": prompt + rejected}], tmp_path)
    assert pair["score"] == their_score(prompt + chosen)
    assert pair["rejected_score"] == their_score(prompt + rejected) and chat["score"] == their_score(prompt + rejected)

    settings = {"data.train": tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt}]), "steps": 1}
    sapwood.train(
        job, settings, grpo={"rewards": result["output"]}, sampling={"max_new_tokens": 4}, output=tmp_path / "rl"
    )
    lines = map(json.loads, (tmp_path / "rl/samples.jsonl").read_text().splitlines())
    for line in (line for line in lines if "<|" not in line["completion"]):  # a special token in a reply stays text
        assert line["reward"] == their_score([*prompt, {"role": "assistant", "content": line["completion"]}])
    with pytest.raises(sapwood.Refused, match="isn't a reward model"):
        sapwood.train(job, settings, grpo={"rewards": job["model"]}, output=tmp_path / "other")
