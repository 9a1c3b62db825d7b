"""Exports, run by llama.cpp itself."""

import json
import re
import shutil
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sapwood

TEXTS = [
    "Hello, world! It's 3:45pm; we've 1234567 items.",
    "  two spaces\tand a tab\n\nnew lines  ",
    "naïve café, 東京, 🌳",
    "def f(x):\n    return x**2  # ok\n",
]


@contextmanager
def served(file):
    if not (program := shutil.which("llama-server")):
        pytest.skip("llama.cpp's llama-server isn't installed")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **body):
        request = urllib.request.Request(f"{listening[1]}/{path}", json.dumps(body).encode() if body else None)
        return json.load(opener.open(request, timeout=120))

    command = [program, "-m", file, "--host", "127.0.0.1", "--port", "0", "-c", "512", "-t", "1", "--jinja"]
    with (log := file.with_name("server.log")).open("w") as output:
        server = subprocess.Popen([*command, "-ctk", "f32", "-ctv", "f32", "-fa", "off"], stdout=output, stderr=output)
    try:
        # The server takes a port itself, and names it once the model is loaded.
        deadline = time.monotonic() + 120
        while not (listening := re.search(r"listening on (http://\S+)\s", said := log.read_text(errors="replace"))):
            assert server.poll() is None and time.monotonic() < deadline, said[-2000:]
            time.sleep(0.1)
        yield ask
    finally:
        server.kill()
        server.wait()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama3", {}),
        ("llama-biased", {}),
        ("llama-yarn", {}),
        ("mistral", {"sliding_window": 256}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3", {}),
        ("mixtral", {}),
        ("qwen3-moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
    ],
)
def test_llama_cpp_gives_transformers_probabilities(job, models, tmp_path, family, changes):
    result = sapwood.train(job, {"lora.rank": 2, "export.dtype": "fp32"}, model=str(models(family, **changes)))
    file = sapwood.export(result["output"], format="gguf", to=tmp_path / "out/tiny.gguf")
    ids = torch.randint(3, 300, (40,), generator=torch.Generator().manual_seed(0))
    expected = AutoModelForCausalLM.from_pretrained(result["model"])(ids[None]).logits[0, -1].log_softmax(0)
    with served(file) as ask:
        found = ask("completion", prompt=ids.tolist(), n_predict=1, n_probs=50, logit_bias=[["oak", 100]])
    top = found["completion_probabilities"][0]["top_logprobs"]
    assert [one["logprob"] for one in top] == pytest.approx([expected[one["id"]].item() for one in top], abs=1e-3)
    assert len(top) == 50


@pytest.mark.slow
def test_a_fine_tune_of_smollm_tokenizes_answers_and_stops(smollm, tmp_path):
    trees = ["oak", "ash", "elm", "yew"]
    rows = [
        {"prompt": f"Name tree {number}.", "response": f"Tree {number} is the {trees[number]}."} for number in range(4)
    ]
    data = {"train": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows)), "prompt": "prompt", "response": "response"}
    settings = {"lora.rank": 8, "optimizer.lr": 2e-3, "batch.examples": 4, "export.dtype": "fp16"}
    result = sapwood.train(settings, model=smollm, data=data, steps=20, precision="fp32", output=str(tmp_path / "run"))
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    model = AutoModelForCausalLM.from_pretrained(result["model"], dtype=torch.float32)
    for kind, extra in ("f16", ["What is the capital of France?"]), ("q8_0", []):
        folder = sapwood.export(result["output"], format="gguf", quantize=kind, to=tmp_path / kind)
        assert 'PARAMETER stop "<|im_end|>"' in (folder / "Modelfile").read_text()
        with served(folder / "model.gguf") as ask:
            assert [ask("tokenize", content=text)["tokens"] for text in TEXTS] == tokenizer(TEXTS)["input_ids"]
            for question in [row["prompt"] for row in rows] + extra:
                messages = [{"role": "user", "content": question}]
                inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
                reply = model.generate(**inputs, do_sample=False, max_new_tokens=60)[0, inputs["input_ids"].shape[1] :]
                (found,) = ask("v1/chat/completions", messages=messages, temperature=0, max_tokens=60)["choices"]
                assert found["message"]["content"] == tokenizer.decode(reply, skip_special_tokens=True)
                assert found["finish_reason"] == "stop"


def test_a_family_that_gguf_lacks_is_refused(job, models, tmp_path):
    run = sapwood.train(job, model=str(models("gemma2")))["output"]
    with pytest.raises(sapwood.Refused, match="Llama, Mistral and Qwen"):
        sapwood.export(run, format="gguf", to=tmp_path / "out")
    assert not (tmp_path / "out").exists()
