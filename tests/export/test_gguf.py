"""Exports, run by llama.cpp itself."""

import json
import re
import shutil
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import gguf
import pytest
import tiny
import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, trainers
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35_PATTERN

import sapwood
from sapwood._models.families.registry import FAMILIES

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


DELTANET = {"linear_value_head_dim": 8}
GPT_OSS_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16, "rope_theta": 1.5e5}
GPT_OSS = {"swiglu_limit": 7.0, "rope_parameters": GPT_OSS_YARN}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e3}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 8.0, "original_max_position_embeddings": 64}
THIRD_IS_FULL = {
    "num_hidden_layers": 4,
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding")],
}
CASES = [
    ("llama3", {}),
    ("llama-biased", {}),
    ("llama-yarn", {}),
    ("mistral", {"sliding_window": 256}),
    ("mixtral", {}),
    ("ministral3-vl", {}),
    ("olmo2", {"tie_word_embeddings": True}),
    ("olmo3", THIRD_IS_FULL | {"rope_parameters": {"sliding_attention": PLAIN_ROPE, "full_attention": YARN}}),
    ("granite", {"attention_bias": True, "mlp_bias": True}),
    ("qwen2", {"use_sliding_window": False}),
    ("qwen3", {}),
    ("qwen3-moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
    ("qwen3-vl", {}),
    ("qwen3-next", DELTANET | {"mlp_only_layers": [], "norm_topk_prob": True}),
    ("qwen3.5-vl", DELTANET | {"head_dim": 32}),
    ("qwen3.5-moe", DELTANET),
    ("gemma2", {}),
    ("gemma3", THIRD_IS_FULL | {"rope_parameters": {"sliding_attention": PLAIN_ROPE, "full_attention": LINEAR_ROPE}}),
    ("gemma4-vl", {}),
    ("gemma4-moe", {"final_logit_softcapping": None, "tie_word_embeddings": False}),
    ("gpt-neox", {}),
    ("gpt-oss", GPT_OSS),
    ("deepseek-v3", {"rope_parameters": tiny.YARN | {"mscale": 0.7}}),
    ("deepseek-v3-lite", {}),
    ("glm4-moe", {}),
    ("nemotron-h", {"hybrid_override_pattern": "M-*-M", "mlp_bias": True}),
    ("nemotron-h-latent", {"use_bias": False}),
    ("granite4", {}),
    ("granite4-dense", {"attention_bias": True}),
    ("granite4-dense", {"layer_types": ["full_attention"] * 3}),
    ("lfm2", {"conv_bias": False}),
    ("lfm2-moe", {}),
    ("qwen2.5vl", {"use_sliding_window": False}),
    ("qwen3-vl-moe", {"mlp_only_layers": []}),
    ("gemma4-unified", {}),
    ("glm4-moe-lite", {"rms_norm_eps": 1e-6}),
    ("minimax-m2", {}),
    ("mistral4", {"n_group": 1, "topk_group": 1, "rope_parameters": tiny.MISTRAL4_YARN | {"mscale": 0.7}}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "changes"), CASES, ids=[family for family, _ in CASES])
def test_llama_cpp_gives_transformers_probabilities(job, models, tmp_path, capsys, family, changes):
    result = sapwood.train(job, {"lora.rank": 2, "export.dtype": "fp32"}, model=str(models(family, **changes)))
    file = sapwood.export(result["output"], format="gguf", to=tmp_path / "out/tiny.gguf")
    assert ("language model alone" in capsys.readouterr().err) == (family in tiny.MULTIMODAL)
    ids = torch.randint(3, 300, (40,), generator=torch.Generator().manual_seed(0))
    auto_class = tiny.auto_class(AutoConfig.from_pretrained(result["model"]))
    model = auto_class.from_pretrained(result["model"], attn_implementation="eager")  # SDPA has no softcapping
    expected = model(ids[None]).logits[0, -1].log_softmax(0)
    with served(file) as ask:
        found = ask("completion", prompt=ids.tolist(), n_predict=1, n_probs=50, logit_bias=[["oak", 100]])
    top = found["completion_probabilities"][0]["top_logprobs"]
    assert [one["logprob"] for one in top] == pytest.approx([expected[one["id"]].item() for one in top], abs=1e-3)
    assert len(top) == 50


@pytest.mark.slow
def test_a_fine_tune_of_smollm_tokenizes_answers_and_stops(smollm, tmp_path, no_drift):
    # Rows that differ by a word are learned by a wide margin. By a digit, they leave ties for quantizing to break.
    trees = {"acorns": "oak", "keys": "ash", "conkers": "chestnut", "cones": "pine"}
    answers = {f"Which tree has {fruit}?": f"Look for {fruit} under the {tree}." for fruit, tree in trees.items()}
    rows = [{"prompt": question, "response": answer} for question, answer in answers.items()]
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
            for question in [*answers, *extra]:
                messages = [{"role": "user", "content": question}]
                inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
                reply = model.generate(**inputs, do_sample=False, max_new_tokens=60)[0, inputs["input_ids"].shape[1] :]
                (found,) = ask("v1/chat/completions", messages=messages, temperature=0, max_tokens=60)["choices"]
                assert found["message"]["content"] == tokenizer.decode(reply, skip_special_tokens=True)
                assert question in extra or found["message"]["content"] == answers[question]
                assert found["finish_reason"] == "stop"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3.5-moe", "gpt-oss", "granite4", "lfm2"])
@pytest.mark.parametrize("quantize", ["q4_0", "q4_k_m"])
def test_a_quantized_model_keeps_in_fp32_what_llama_cpp_needs_so(job, models, tmp_path, family, quantize):
    if not shutil.which("llama-quantize"):
        pytest.skip("llama.cpp isn't installed")
    run = sapwood.train(job, model=str(models(family, **dict(CASES)[family])), steps=1)["output"]
    with served(sapwood.export(run, format="gguf", quantize=quantize, to=tmp_path / "tiny.gguf", proof=False)) as ask:
        assert ask("completion", prompt=[5, 6, 7], n_predict=3, logit_bias=[["oak", 100]])["content"] == "oak" * 3


LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT_OSS_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_PATTERN = GPT_OSS_PATTERN.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
DEEPSEEK_PATTERNS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
SPLIT_TEXTS = [*TEXTS, "parseHTTPHeader isn't a.b/c:\n/d", "東京abc 12345x"]
LARGER_VOCABULARY = 450


def trained_bpe(backend, texts, **options):
    trainer = trainers.BpeTrainer(vocab_size=LARGER_VOCABULARY, show_progress=False, **options)
    backend.train_from_iterator(texts, trainer)
    return backend


def byte_level_tokenizer(patterns, ignore_merges):
    """Its merges are learned on unsplit text, so that a split in the wrong place gives other tokens."""
    backend = Tokenizer(BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trained_bpe(backend, SPLIT_TEXTS, special_tokens=["<|im_start|>", "<|im_end|>"], initial_alphabet=alphabet)
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not patterns)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    return backend


def gemma_tokenizer():
    """Bytes stand in for what it doesn't know, and a run of spaces is an added token."""
    backend = Tokenizer(BPE(byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "\u2581")
    backend.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    texts = [line for text in TEXTS[:2] for line in text.split("\n")] + ["  ", "  ", "\n", "\n\n"]
    tokens = ["<|im_start|>", "<|im_end|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    definition = json.loads(trained_bpe(backend, texts, special_tokens=tokens).to_str())
    backend = Tokenizer.from_str(json.dumps(definition | {"added_tokens": definition["added_tokens"][:2]}))
    backend.add_tokens([AddedToken("\u2581\u2581", normalized=False)])
    return backend


def exported_with(backend, job, folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "model")
    special = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tiny.CHATML, **special).save_pretrained(folder)
    run = sapwood.train(job, model=str(folder), steps=1)["output"]
    return sapwood.export(run, format="gguf", to=tmp_path / "tiny.gguf")


def assert_tokenizes_alike(file, backend):
    with served(file) as ask:
        for text in SPLIT_TEXTS:
            ids = ask("tokenize", content=text)["tokens"]
            assert ids == backend.encode(text).ids
            assert ask("detokenize", tokens=ids)["content"] == text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "patterns", "ignore_merges"),
    [
        ("gpt-2", [], False),
        ("llama-bpe", [LLAMA3_PATTERN], True),
        ("dbrx", [LLAMA3_PATTERN], False),
        ("qwen35", [QWEN35_PATTERN], False),
        ("gpt-4o", [GPT_OSS_PATTERN], False),
        ("tekken", [TEKKEN_PATTERN], True),
        ("deepseek-v3", DEEPSEEK_PATTERNS, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_llama_cpp_splits_text_as_the_tokenizer_does(job, models, tmp_path, name, patterns, ignore_merges):
    backend = byte_level_tokenizer(patterns, ignore_merges)
    file = exported_with(backend, job, models("llama", vocab_size=LARGER_VOCABULARY), tmp_path)
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == name
    assert_tokenizes_alike(file, backend)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "gemma4-moe"])
def test_llama_cpp_tokenizes_as_gemma_does(job, models, tmp_path, family):
    backend = gemma_tokenizer()
    file = exported_with(backend, job, models(family, vocab_size=LARGER_VOCABULARY), tmp_path)
    assert_tokenizes_alike(file, backend)


def test_a_way_of_splitting_that_llama_cpp_lacks_is_refused(job, models, tmp_path):
    backend = byte_level_tokenizer([r"\w+"], ignore_merges=False)
    with pytest.raises(sapwood.Refused, match="splits text"):
        exported_with(backend, job, models("llama", vocab_size=LARGER_VOCABULARY), tmp_path)


def test_every_family_that_has_a_form_in_gguf_has_a_case():
    in_gguf = {kind for kind, family in FAMILIES.items() if family.in_gguf}
    assert {tiny.FAMILIES[family][0] for family, _ in CASES} == in_gguf


def test_a_family_that_gguf_lacks_is_refused(job, models, tmp_path):
    run = sapwood.train(job, model=str(models("mpt")))["output"]
    with pytest.raises(sapwood.Refused, match="the mpt family in GGUF"):
        sapwood.export(run, format="gguf", to=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "lack"),
    [
        ("llama", {"hidden_act": "gelu"}, "the activation gelu"),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 8.0}}, "beta_fast"),
        ("qwen3-moe", {"norm_topk_prob": True}, "dense layers among"),
        ("qwen3.5", {}, "keys and values differ"),
        ("qwen3.5", DELTANET | {"layer_types": ["full_attention", *["linear_attention"] * 2]}, "uneven intervals"),
        ("gemma3", {"rope_parameters": {"sliding_attention": PLAIN_ROPE, "full_attention": YARN}}, "yarn RoPE"),
        ("olmo3", {"layer_types": ["sliding_attention"] * 2}, "no layer of full attention"),
        ("gpt-oss", {"rope_parameters": GPT_OSS_YARN}, "limit isn't 7"),
        ("deepseek-v3", {}, "mscale and mscale_all_dim"),
        ("nemotron-h", {}, "dense layers among"),
        ("lfm2", {}, "the bias model.layers.0.conv.in_proj.bias"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(job, models, tmp_path, family, changes, lack):
    run = sapwood.train(job, model=str(models(family, **changes)), steps=1)["output"]
    with pytest.raises(sapwood.Refused, match=rf"{lack}.*\. Use --format hf\.$"):
        sapwood.export(run, format="gguf", to=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_gpt_oss_as_it_is_published_is_exported_with_a_warning(job, models, tmp_path, capsys):
    run = sapwood.train(job, model=models("gpt-oss", swiglu_limit=7.0), steps=1)["output"]
    assert sapwood.export(run, format="gguf", to=tmp_path / "tiny.gguf").exists()
    assert "rounds the ends of YaRN's ramp" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("refusal", ["", "{{ raise_exception('No system turn') if messages[0].role == 'system' }}"])
def test_llama_cpp_asks_and_decodes_by_default_as_the_run_did(job, models, tmp_path, refusal):
    system = "it's the <old> \\ root\n{{ é }}"
    base = models("llama", "{{ greeting }}" + refusal + tiny.CHATML)
    data = {"system": system, "template_args": {"greeting": "larch"}}
    run = sapwood.train(job, data=data, model=base)["output"]
    asked = [{"role": "user", "content": "oak"}]
    turns = (
        [{"role": "user", "content": f"{system}\n\noak"}]
        if refusal
        else [{"role": "system", "content": system}, *asked]
    )
    expected = "larch" + tiny.tokenizer().apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    with served(sapwood.export(run, format="gguf", to=tmp_path / "tiny.gguf")) as ask:
        assert ask("apply-template", messages=asked)["prompt"] == expected
        assert ask("props")["default_generation_settings"]["params"]["temperature"] == 0
