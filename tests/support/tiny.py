"""Tiny models, tokenizers and data, made on the spot."""

import json
import random
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["oak", "ash", "elm", "fir", "yew", "pine", "birch", "larch", "the", "grows", "near", "tall", "old", "root"]
VOCABULARY = 331  # a prime, so that it never divides evenly
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 9, "sliding_window": 6}
UNGROUPED = {"intermediate_size": ..., "num_key_value_heads": ...}
# A name for each case, with its model type and what it changes.
FAMILIES = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 16, "rope_theta": 5e2}}),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "pad_token_id": 2, "tie_word_embeddings": True},
    ),
    "llama-odd": (
        "llama",
        {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 51},
    ),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "llama-yarn": (
        "llama",
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 9}),
    "olmo2": ("olmo2", {}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3-moe": (
        "qwen3_moe",
        {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    ),
    "gpt2": ("gpt2", UNGROUPED),
    "mpt": (
        "mpt",
        UNGROUPED
        | {
            "hidden_size": 48,
            "num_attention_heads": 6,
            "max_position_embeddings": ...,
            "max_seq_len": 512,
            "attn_config": {"clip_qkv": 1.0},
        },
    ),
}


def sentence(generator, most=8):
    return " ".join(generator.choices(WORDS, k=generator.randint(1, most)))


def chats(count, seed=0):
    """Of one or two exchanges, many with the same system prompt."""
    generator, rows = random.Random(seed), []
    for _ in range(count):
        messages = [{"role": "system", "content": "the old oak grows near the tall pine"}] * (generator.random() < 0.7)
        for role in ("user", "assistant") * generator.randint(1, 2):
            messages.append({"role": role, "content": sentence(generator)})
        rows.append({"messages": messages})
    return rows


def pairs(count, seed=0):
    """The chosen replies name a tree, and the rejected don't."""
    generator = random.Random(seed)

    def turn(role, words, most):
        return [{"role": role, "content": " ".join(generator.choices(words, k=generator.randint(1, most)))}]

    return [
        {
            "prompt": turn("user", WORDS, 8),
            "chosen": turn("assistant", WORDS[:4], 4),
            "rejected": turn("assistant", WORDS[8:], 5),
        }
        for _ in range(count)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def metrics(run, key="loss"):
    entries = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [entry for entry in entries if key in entry]


def command(name, settings, *options):
    overrides = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]
    return [sys.executable, "-m", "sapwood", name, *map(str, options), *overrides]


def run(name, settings, *options, **how):
    return subprocess.run(command(name, settings, *options), capture_output=True, text=True, timeout=600, **how)


@cache
def _definition():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    texts = [" ".join(WORDS), "system\n\n", "user\n\n", "assistant\n\n", *WORDS]
    backend.train_from_iterator(texts, trainer)
    return backend.to_str()


def tokenizer(template=CHATML, eos="<|im_end|>"):
    backend = Tokenizer.from_str(_definition())
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, chat_template=template)


class Models:
    def __init__(self, root):
        self._root, self._made = root, {}

    def __call__(self, family, template=CHATML, eos="<|im_end|>", shard="1GB", **changes):
        key = repr([family, template, eos, shard, changes])
        if key not in self._made:
            kind, own = FAMILIES.get(family, (family, {}))
            settings = {key: value for key, value in (SIZES | own | changes).items() if value is not ...}
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
            with torch.no_grad():  # at their usual start, norms and biases would hide mistakes
                for weight in model.parameters():
                    weight.add_(torch.randn_like(weight) * 0.1)
            folder = self._made[key] = self._root / f"{family}-{len(self._made)}"
            model.save_pretrained(folder, max_shard_size=shard)
            tokenizer(template, eos).save_pretrained(folder)
        return self._made[key]


def slow_but(cases, *quick):
    """A sweep for `parametrize`, of which `make test` runs only the `quick` cases."""
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
