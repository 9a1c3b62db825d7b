"""Images: gradients and replies against transformers with its own processor, and rows as people have them."""

import json
import os
from functools import cache

import matrix
import methods
import pyarrow
import pytest
import seeing
import tiny
import torch
from peft import PeftModel
from PIL import Image
from pyarrow import parquet
from reference import as_held, errors
from transformers import AutoModelForImageTextToText

import sapwood
from sapwood._data.images import picture_of
from sapwood._kernels import matmul
from sapwood._models.vision import matmuls as tower_matmuls
from sapwood._models.vision.tower import Tower


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    @cache
    def folder_and_processor(family):
        return (folder := tmp_path_factory.mktemp(family)), seeing.make(family, folder)

    return folder_and_processor


@pytest.fixture
def chats(tmp_path):
    return seeing.chats(tmp_path)


@pytest.fixture
def rows(chats, tmp_path):
    return str(tiny.write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat} for chat in chats]))


@pytest.fixture
def job(seer, rows, tmp_path):
    settings = {"model": str(seer("qwen3-vl")[0]), "data.train": rows, "batch.examples": 6, "precision": "fp32"}
    return settings | {"steps": 2, "optimizer.lr": 1e-2, "output": str(tmp_path / "run")}


def their_inputs(processor, messages, folder, add_generation_prompt=False):
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    images = [Image.open(folder / part["image"]) for part in parts if part["type"] == "image"]
    text = processor.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=add_generation_prompt
    )
    text = text if add_generation_prompt else text.removesuffix("\n")
    options = {"add_special_tokens": False, "padding": False, "return_tensors": "pt"}
    return processor(images=[images] if images else None, text=[text], **options)


def their_gradient(model, processor, chats, folder):
    losses = []
    for messages in (chat[: end + 1] for chat in chats for end in range(1, len(chat), 2)):
        whole, start = their_inputs(processor, messages, folder), their_inputs(processor, messages[:-1], folder, True)
        first = start["input_ids"].shape[1]
        logits = model(**whole, use_cache=False).logits[0, first - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, whole["input_ids"][0, first:], reduction="none"))
    (loss := torch.cat(losses).mean()).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return loss.item(), dict(pair for item in gradients.items() for pair in as_held(model.config.model_type, *item))


def without_noise(gradients):
    """A key's bias changes no softmax, so its gradient is rounding alone. Towers also have weights that go unused."""
    return {name: one for name, one in gradients.items() if one.any() and not name.endswith("k_proj.bias")}


@pytest.mark.parametrize("family", tiny.slow_but(seeing.FAMILIES, "idefics3", "qwen3-vl", "gemma3"))
def test_every_gradient_is_transformers(seer, job, chats, tmp_path, monkeypatch, family):
    folder, processor = seer(family)
    loss, expected = their_gradient(
        AutoModelForImageTextToText.from_pretrained(folder).eval(), processor, chats, tmp_path
    )
    encoded, encode = [], Tower._encode
    monkeypatch.setattr(Tower, "_encode", lambda *arguments: encoded.append(1) or encode(*arguments))
    for options in {}, {"batch.micro_tokens": 1, "memory.recompute": "full"}:
        session = matrix.Session(job, {"model": str(folder), "vision.train": "all"}, options)
        found_loss, found = session.loss_and_gradients(next(session.own_batches()))
        assert options or len(encoded) == 3
        assert found_loss == pytest.approx(loss, rel=1e-5)
        assert without_noise(found).keys() == without_noise(expected).keys()
        assert {n: e for n, e in errors(without_noise(found), without_noise(expected)).items() if not e <= 1e-5} == {}


@pytest.mark.parametrize("family", tiny.slow_but(seeing.FAMILIES, "idefics3", "qwen3-vl"))
def test_a_frozen_tower_gives_transformers_gradient_without_mkl(seer, job, chats, tmp_path, monkeypatch, family):
    folder, processor = seer(family)
    model = AutoModelForImageTextToText.from_pretrained(folder).eval()
    _, expected = their_gradient(model, processor, chats, tmp_path)
    monkeypatch.setattr(matmul, "MKL_IS_SLOW", True)
    session = matrix.Session(job, {"model": str(folder), "vision.train": "projector"})
    actual = without_noise(session.loss_and_gradients(next(session.own_batches()))[1])
    assert max(errors(actual, {name: expected[name] for name in actual}).values()) <= 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3)])
@pytest.mark.parametrize("masked", [False, True])
def test_a_towers_attention_keeps_large_scores_apart(monkeypatch, dtype, tolerance, masked):
    monkeypatch.setattr(matmul, "MKL_IS_SLOW", True)
    q, k, v = torch.randn(3, 2, 300, 2, 16, generator=torch.Generator().manual_seed(0)).transpose(2, 3).to(dtype)
    k += 10
    mask = torch.arange(300)[None] < 200
    scores = q.double() @ k.double().mT * 0.3
    expected = (scores.where(mask, -torch.inf) if masked else scores).softmax(-1) @ v.double()
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16), tower_matmuls.without_mkl(q.device):
        actual = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, attn_mask=mask if masked else None, scale=0.3
        )
    assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("family", tiny.slow_but(seeing.FAMILIES, "qwen3-vl"))
def test_the_result_replies_as_it_does_in_transformers_and_peft(seer, job, chats, rows, tmp_path, family):
    folder, processor = seer(family)
    trains = "all" if family in ("gemma3", "gemma4", "qwen3.5") else "projector"
    result = sapwood.train(job, {"model": str(folder), "vision.train": trains, "lora.rank": 2})
    sapwood.predict(job["output"], "sampling.max_new_tokens=5", input=rows, to=tmp_path / "replies.jsonl")
    merged, base = (AutoModelForImageTextToText.from_pretrained(one).eval() for one in (result["model"], folder))
    changed = {name for name, weight in merged.named_parameters() if not torch.equal(weight, base.get_parameter(name))}
    assert any("patch_embed" in name for name in changed) == (trains == "all")
    assert any("language_model" not in name and "text_model" not in name for name in changed)
    adapted = PeftModel.from_pretrained(base, result["adapter"])
    for chat, line in zip(chats, (tmp_path / "replies.jsonl").read_text().splitlines(), strict=True):
        inputs = their_inputs(processor, chat[:-1], tmp_path, add_generation_prompt=True)
        tokens = merged.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert json.loads(line)["reply"] == processor.tokenizer.decode(tokens).removesuffix("<|im_end|>").strip()
        torch.testing.assert_close(adapted(**inputs).logits, merged(**inputs).logits, atol=1e-4, rtol=1e-4)


def test_every_command_takes_images(job, rows, tmp_path):
    job |= {"data.eval": rows, "eval.metrics": "exact_match", "vision.train": "projector", "lora.rank": 2}
    assert sapwood.verify(job)["ok"]
    assert sapwood.plan(job)["trainable_parameters"] > sapwood.plan(job, "vision.train=none")["trainable_parameters"]
    summary = sapwood.data(job, show=1)
    assert (summary["examples_with_images"], summary["image_tokens"]) == (5, 5 * 6 + 2 * 8)
    result = sapwood.train(job)
    assert sapwood.eval(job["output"])["loss"] == pytest.approx(result["eval_loss"], rel=1e-4)
    replies = {sapwood.chat(job["output"], prompt="oak", image=one) for one in (tmp_path / "a.png", seeing.picture(0))}
    assert len(replies) == 1 and sapwood.chat(job["output"], prompt="oak") not in replies
    assert 'class="given"' in sapwood.report(job["output"]).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "kto", "grpo", "distill"])
def test_every_method_verifies_with_images(seer, job, chats, tmp_path, method):
    other = [{"role": "assistant", "content": "old old"}]
    rows = [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]
    if method == "dpo":
        rows = [{"prompt": chat[:-1], "chosen": chat[-1:], "rejected": other} for chat in chats]
    rows = [row | ({"label": number % 2 == 0} if method == "kto" else {}) for number, row in enumerate(rows)]
    if method == "grpo":
        job["grpo"] = {"rewards": methods.EVEN, "group_size": 2}
    if method == "distill":
        job["distill.teacher"] = sapwood.train(job, {"optimizer.lr": 0.1, "output": tmp_path / "teacher"})["model"]
    job["data.train"] = str(tiny.write_jsonl(tmp_path / "own.jsonl", rows))
    assert (found := sapwood.verify(job, "lora.rank=2", "vision.train=projector"))["ok"], found
    assert sapwood.train(job, "lora.rank=2", "sampling.max_new_tokens=4")["step"] == 2


@pytest.mark.slow
def test_every_layout_gives_one_processs_gradient_and_a_rank_may_have_no_image(seer, job, tmp_path):
    layouts = [(1, 2, 1, 1), (1, 1, 2, 1), (1, 1, 1, 2), (1, 1, 1, 1, 2)]
    options = {
        "layout": layouts,
        "family": ["qwen3-vl", "gemma4"],
        "train": ["none", "all"],
        "lora": [None, {"rank": 2, "dropout": 0.1}],
    }

    def settings(case):
        own = {"model": str(seer(case["family"])[0]), "vision.train": case["train"], "lora": case["lora"]}
        return job | own | {"batch.examples": 2, "steps": 3, "data.shuffle": False, "optimizer.eps": 1e-3}

    cases = {str(number): (case["layout"], settings(case)) for number, case in enumerate(matrix.every_pair(options))}
    ranks, done = matrix.launch(tmp_path, 2, cases)
    assert done.returncode == 0, done.stderr[-6000:]
    for name, (_, own) in cases.items():
        for index, step in enumerate(matrix.run_case((mesh := matrix.alone()).world, mesh, own)["steps"]):
            found = matrix.whole([rank[name]["steps"][index]["gradients"] for rank in ranks])
            assert max(errors(without_noise(found), without_noise(matrix.whole([step["gradients"]]))).values()) < 1e-4
            assert ranks[0][name]["steps"][index]["norm"] == pytest.approx(step["norm"], rel=1e-4)


def examples_of(job, file, **settings):
    found = matrix.set_up(job, {"data.train": str(file), "data.shuffle": False}, settings)
    return next(found.data.whole[0].in_order(99))


def test_every_form_gives_the_same_example(job, tmp_path):
    content, answer = (tmp_path / "a.png").read_bytes(), {"role": "assistant", "content": "elm"}

    def in_parts(part):
        return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "oak"}]}, answer]}

    forms = [
        in_parts({"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}}),
        in_parts({"type": "image_url", "image_url": {"url": seeing.data_url(seeing.picture(0))}}),
        in_parts({"type": "image"}) | {"images": ["a.png"]},
        {
            "conversations": [{"from": "human", "value": "<image>oak"}, {"from": "gpt", "value": "elm"}],
            "image": "a.png",
        },
        {"prompt": "oak", "completion": "elm", "images": [str(tmp_path / "a.png")]},
    ]
    found = examples_of(job, tiny.write_jsonl(tmp_path / "forms.jsonl", forms))
    row = {"question": "oak", "answer": "elm", "image": {"bytes": content, "path": "elsewhere.png"}}
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    found += examples_of(job, tmp_path / "rows.parquet")
    (tmp_path / "sheet.csv").write_text("Scan;Tree\na.png;elm\n")
    found += examples_of(
        job, tmp_path / "sheet.csv", data={"image": "scan", "prompt": "<image>oak", "response": "tree"}
    )
    assert len(found) == 7 and len({one.content for one in found}) == 1 and len(found[0].images) == 1


def test_pictures_are_read_as_people_see_them(job, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    seeing.picture(0).save(tmp_path / "turned.png", exif=exif)
    Image.new("RGBA", (16, 16)).save(tmp_path / "clear.png")
    Image.new("I;16", (16, 16), 257 * 100).save(tmp_path / "deep.png")
    Image.new("CMYK", (16, 16), (255, 0, 255, 0)).save(tmp_path / "print.tiff")
    rows = [
        {"prompt": "oak", "completion": "elm", "image": name}
        for name in ("turned.png", "clear.png", "deep.png", "print.tiff")
    ]
    turned, *plain = (
        picture_of(one.images[0]) for one in examples_of(job, tiny.write_jsonl(tmp_path / "r.jsonl", rows))
    )
    assert turned.tobytes() == seeing.picture(0).rotate(-90, expand=True).tobytes()
    assert [one.getpixel((0, 0)) for one in plain] == [(255, 255, 255), (100, 100, 100), (0, 255, 0)]


def test_bad_images_are_named_by_line_and_none_is_cut(job, tmp_path):
    (tmp_path / "torn.png").write_bytes((tmp_path / "a.png").read_bytes()[:200])
    Image.new("1", (9000, 9000)).save(tmp_path / "vast.png")
    names = ["a.png", "gone.png", "torn.png", "vast.png", "https://example.org/a.png", ["a.png", "b.png", "tall.png"]]
    rows = [{"prompt": "oak", "completion": "elm", "image": name} for name in names]
    rows.append({"prompt": "<image><image>", "completion": "elm", "image": "a.png"})
    job |= {
        "data.train": str(tiny.write_jsonl(tmp_path / "bad.jsonl", rows)),
        "data.max_length": 24,
        "data.long_rows": "cut",
    }
    with pytest.raises(sapwood.Refused) as refusal:
        sapwood.data(job)
    for line, cause in enumerate(["missing", "damaged", "pixels", "nothing is fetched", "too long", "as many"], 2):
        assert refusal.match(rf"{cause}.*\n +line {line} ")
    seeing.picture(3).save(tmp_path / "gone.png")
    assert sapwood.data(job, "data.bad_rows=skip")["examples"] == 2


def test_a_changed_image_is_noticed_on_resuming(job, tmp_path):
    sapwood.train(job)
    os.utime(tmp_path / "b.png", (0, 0))
    assert sapwood.train(job, steps=3)["step"] == 3
    seeing.picture(9).save(tmp_path / "b.png")
    with pytest.raises(sapwood.Refused, match="the training data"):
        sapwood.train(job, steps=4)


def test_rows_about_one_image_are_shuffled_together(job, tmp_path):
    for number in range(6):
        seeing.picture(number).save(tmp_path / f"{number}.png")
    rows = [{"prompt": word, "completion": "elm", "image": f"{n}.png"} for word in tiny.WORDS[:4] for n in range(6)]
    found = matrix.set_up(
        job, {"data.train": str(tiny.write_jsonl(tmp_path / "r.jsonl", rows)), "batch.examples": 4, "steps": 6}
    )
    steps = [{example.images for example in batch.examples} for batch in found.batches()]
    assert list(map(len, steps)) == [1] * 6 and len(set.union(*steps)) == 6


def test_settings_for_images_are_used_or_refused(job, model, chats, tmp_path):
    smaller = {"vision.processor": {"size": {"shortest_edge": 64, "longest_edge": 128}}}
    assert sapwood.data(job, smaller)["image_tokens"] < sapwood.data(job)["image_tokens"]
    exported = sapwood.train(job, smaller)["model"]
    assert sapwood.data(job, model=exported)["image_tokens"] == sapwood.data(job, smaller)["image_tokens"]
    text = str(tiny.write_jsonl(tmp_path / "text.jsonl", tiny.chats(4)))
    for settings, words in [
        ({"vision.processor.sise": 1}, 'did you mean "size"'),
        ({"vision.train": "all", "data.train": text}, "has no images"),
        ({"vision.train": "all", "model": str(model)}, "only text"),
        ({"model": str(model)}, "only text"),
    ]:
        with pytest.raises(sapwood.Refused, match=words):
            sapwood.plan(job, settings)
