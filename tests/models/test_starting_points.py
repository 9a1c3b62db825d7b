"""New tokens, earlier adapters, bare shapes and tokenizers, and models that can't be trained."""

import http.server
import io
import json
import os
import shutil
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import sentencepiece
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from reference import assert_same, our_gradient, ours, random_examples, their_gradient, theirs
from safetensors.torch import load_file
from transformers import AutoTokenizer

import sapwood
from sapwood._config import schema
from sapwood._config.schema import Lora
from sapwood._models.files import hub
from sapwood._parallel.mesh import Mesh
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._runtime.world import World
from sapwood._training.optimizer import Optimizer

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("family", ["llama-biased", "gpt2"])
@pytest.mark.parametrize("lora", [Lora(rank=4, dora=True), Lora(rank=4, rslora=True)], ids=["dora", "rslora"])
def test_dora_and_rank_stabilised_lora_are_pefts(job, models, family, lora):
    model, examples = ours(models(family), lora), random_examples(np.random.default_rng(0), 6, tiny.VOCABULARY)
    assert_same(our_gradient(model, examples), their_gradient(theirs(models(family), model, lora), examples), 2e-5)
    last = sapwood.train(job, model=models(family), lora=lora.model_dump())
    merged = PeftModel.from_pretrained(theirs(models(family)), last["adapter"]).merge_and_unload()
    torch.testing.assert_close(theirs(last["model"]).state_dict(), merged.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["all", "lora"])
@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["untied", "tied"])
def test_new_tokens_start_as_their_pieces_train_and_are_exported(job, models, tmp_path, family, lora):
    first = len(tiny.tokenizer())
    template, base = tmp_path / "own.jinja", models(family, vocab_size=first)
    template.write_text(tiny.CHATML.replace("<|im_end|>", "<end>"))
    job |= {"model": base, "lora": lora, "new_tokens": ["<end>", "old oak"], "data.chat_template": template}
    still = sapwood.train(job, {"optimizer.lr": 0}, output=tmp_path / "still")
    old, start = (theirs(folder).get_input_embeddings().weight for folder in (base, still["model"]))
    torch.testing.assert_close(start[first + 1], old[tiny.tokenizer().encode("old oak")].mean(0))
    assert sapwood.verify(job)["gradient_error"] < 2e-5

    last = sapwood.train(job, {"data.eval": job["data.train"], "eval.limit": 3})
    result, tokenizer = theirs(last["model"]), AutoTokenizer.from_pretrained(last["model"])
    assert tokenizer.encode("<end>old oak") == [first, first + 1]
    assert first in result.generation_config.eos_token_id
    assert (result.get_input_embeddings().weight[first:] != start[first:]).all()
    assert torch.equal(result.get_input_embeddings().weight[:first], old) == bool(lora)
    if lora:
        grown = theirs(base)
        grown.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        ids = torch.tensor([[5, first + 1, first]])
        torch.testing.assert_close(PeftModel.from_pretrained(grown, last["adapter"])(ids).logits, result(ids).logits)
        shutil.rmtree(last["model"])
    assert sapwood.eval(job["output"], "eval.max_new_tokens=2")["loss"] == pytest.approx(last["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("setting", ["lora.dropout=0.1", "lora.quantize=nf4"])
def test_a_dora_adapter_doesnt_go_on_with_what_dora_lacks(job, tmp_path, setting):
    settings = LoraConfig(r=3, target_modules=["q_proj"], use_dora=True)
    get_peft_model(theirs(job["model"]), settings).save_pretrained(tmp_path / "adapter")
    with pytest.raises(sapwood.Refused, match="is DoRA"):
        sapwood.train(job, setting, model=tmp_path / "adapter")


def test_a_peft_adapter_goes_on_training(job, tmp_path):
    settings = LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(theirs(job["model"]), settings).save_pretrained(tmp_path / "adapter")
    job |= {"model": tmp_path / "adapter", "optimizer.lr": 0}
    last = sapwood.train(job, lora={})
    torch.testing.assert_close(
        *(load_file(Path(one, "adapter_model.safetensors")) for one in (last["adapter"], job["model"]))
    )
    assert sapwood.train(job, lora={}) == last
    merged = sapwood.train(job, output=tmp_path / "merged")
    assert merged["loss"] == pytest.approx(last["loss"], rel=1e-5)
    with pytest.raises(sapwood.Refused, match="the adapter that is to go on has 3"):
        sapwood.train(job, "lora.rank=8", output=tmp_path / "other")


def test_model_config_changes_the_model_and_is_exported(job, tmp_path):
    plain, last = sapwood.train(job, output=tmp_path / "plain"), sapwood.train(job, "model_config.rope_theta=1e1")
    assert theirs(last["model"]).config.rope_parameters["rope_theta"] == 10
    assert last["loss"] != plain["loss"]
    with pytest.raises(sapwood.Refused, match='did you mean "rope_theta"'):
        sapwood.plan(job, "model_config.rope_teta=10")


@pytest.fixture
def from_sentencepiece(job, tmp_path):
    """A run's result from a shape and a SentencePiece file; a text; and its tokens by SentencePiece."""
    text = [" ".join(message["content"] for message in row["messages"]) for row in tiny.chats(200)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text), model_writer=(trained := io.BytesIO()), vocab_size=300, model_type="bpe",
        byte_fallback=True, minloglevel=2,
    )  # fmt: skip
    (tmp_path / "tokenizer.model").write_bytes(trained.getvalue())
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 8, "num_attention_heads": 2}
    job |= {"model": "llama", "model_config": shape, "init": "random", "tokenizer": tmp_path / "tokenizer.model"}
    rows = tiny.write_jsonl(tmp_path / "text.jsonl", [{"text": line} for line in text])
    last = sapwood.train(job, {"data.train": rows, "optimizer.lr": 0}, steps=1)
    expected = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()).encode(text[0], add_bos=True)
    return last["model"], text[0], expected


@pytest.mark.slow
def test_transformers_4_loads_a_result_that_began_as_a_sentencepiece_file(from_sentencepiece):
    python = EXAMPLES.parent / "build/transformers-4/bin/python"
    if not python.exists():
        pytest.skip("needs `make build/transformers-4/.ready`")
    folder, text, expected = from_sentencepiece
    code = "import sys, transformers; t = transformers.AutoTokenizer.from_pretrained(sys.argv[1]); "
    code += "print([t.encode(sys.argv[2]), t.decode(t.encode(sys.argv[2])[1:]), t.eos_token, sorted(t('a'))])"
    done = subprocess.run([python, "-c", code, folder, text], capture_output=True, text=True)
    assert done.stdout.strip() == str([expected, text, "</s>", ["attention_mask", "input_ids"]]), done.stderr


def test_a_shape_and_a_sentencepiece_file_are_enough_to_pretrain(from_sentencepiece):
    folder, text, expected = from_sentencepiece
    assert AutoTokenizer.from_pretrained(folder).encode(text) == expected
    block = theirs(folder).model.layers[0]
    assert (block.mlp.up_proj.weight.std().item(), block.mlp.down_proj.weight.std().item()) == pytest.approx(
        (0.02, 0.005), rel=0.05
    )


def test_muon_follows_pytorchs():
    torch.manual_seed(0)
    own, reference = (torch.nn.Parameter(torch.ones(48, 32)) for _ in range(2))
    settings = schema.Optimizer(name="muon", clip=None, weight_decay=0.1, betas=(0.95, 0.99))
    optimizer = Optimizer({"layers.0.weight": own}, settings, Mesh(World("cpu"), ParallelDims()), False)
    other = torch.optim.Muon([reference], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        own.grad = torch.randn(48, 32)
        reference.grad = own.grad.clone()
        optimizer.step(0.01, 1.0)
        other.step()
    assert (own - reference).norm() < 0.03 * (reference - 1).norm()  # PyTorch's iterates in bf16


def test_the_1b_example_has_its_parameters_and_fits():
    plan = sapwood.plan(
        EXAMPLES / "pretrain-1b.yaml", "data.train=null", "data.eval=null", "tokenizer=null", gpu="8xH100"
    )
    assert (plan["parameters"], plan["fits"], plan["recompute"]) == (1_055_991_808, True, "selective")


def test_a_gguf_or_quantized_model_gets_one_line(job, tmp_path):
    (tmp_path / "one").mkdir()
    (tmp_path / "one/weights.gguf").touch()
    packed = shutil.copytree(job["model"], tmp_path / "two")
    (packed / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": {"bits": 4}}))
    for model, cause in (
        (tmp_path / "one", "GGUF"),
        (tmp_path / "one/weights.gguf", "GGUF"),
        (packed, "already quantized"),
    ):
        with pytest.raises(sapwood.Refused, match=f"^.*{cause}.*$"):
            sapwood.train(job, model=model)


def test_cached_files_are_asked_for_again_only_when_the_hubs_commit_has_moved(tmp_path, monkeypatch):
    repo = tmp_path / "models--some--model"
    (repo / "refs").mkdir(parents=True)
    (repo / "refs/main").write_text("a" * 40)
    for commit in "a" * 40, "b" * 40:
        (repo / "snapshots" / commit).mkdir(parents=True)
        (repo / "snapshots" / commit / "config.json").write_text("{}")
    info = SimpleNamespace(sha="a" * 40, siblings=[SimpleNamespace(rfilename="config.json")])
    download = mock.Mock(return_value=str(repo / "snapshots" / ("b" * 40) / "config.json"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: info)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)

    assert hub.download("some/model", None, ["*.json"]).name == "a" * 40
    assert not download.called
    info.sha = "b" * 40
    assert hub.download("some/model", None, ["*.json"]).name == "b" * 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "cause"), [("GatedRepo", "is gated"), ("RepoNotFound", "spelling"), (None, "didn't give it")]
)
def test_a_gated_misspelt_or_unreachable_model_gets_one_line(code, cause):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403 if code == "GatedRepo" else 404)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever if code else server.server_close, daemon=True).start()
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        done = tiny.run("plan", {"model": "someone/some-model"}, env=environment)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert cause in done.stderr
