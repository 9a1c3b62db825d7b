"""Tiny models, tokenizers and data, made on the spot."""

import copy
import json
import random
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import drafting
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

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
HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}
DELTANET = HYBRID | {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
# A head whose query misses its keys gives next to nothing, and a smaller eps would norm fp32's rounding up to 1e-5.
DELTANET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12, "rms_norm_eps": 1e-4}
SHARED = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
BY_BIAS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16, "routed_scaling_factor": 1.5}
BY_BIAS |= {"n_group": 4, "topk_group": 2}
LATENT = {"kv_lora_rank": 12, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6, "num_key_value_heads": 4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8, "mscale": 1.0, "mscale_all_dim": 0.7}
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 6, "final_logit_softcapping": 2.0, "pad_token_id": 0}
GEMMA4_SMALL = GEMMA4 | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 12}
GEMMA4_SMALL |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_SPARSE = GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_SPARSE |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
NEMOTRON = {"num_hidden_layers": ..., "head_dim": 8, "mamba_num_heads": 6, "mamba_head_dim": 8, "ssm_state_size": 4}
NEMOTRON |= BY_BIAS | {"n_groups": 2, "chunk_size": 8, "moe_shared_expert_intermediate_size": 24}
GRANITE = {"embedding_multiplier": 2.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 3.0}
GRANITE4 = (
    GRANITE | HYBRID | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8, "shared_intermediate_size": 24}
)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"num_position_embeddings": 16, "patch_size": 2}
WINDOWED_TOWER = {key: value for key, value in QWEN_TOWER.items() if key != "num_position_embeddings"}
WINDOWED_TOWER |= {"window_size": 16, "fullatt_block_indexes": [1]}
SECTIONS = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [1, 2, 1]}
QWEN4 = DELTANET | {"hc_count": 3, "hc_lowrank": 8, "output_gate_type": "sigmoid", "indexer_kv_heads": 1}
# With so many heads no rating is zero, and so none tie: transformers leaves ties to `topk`.
QWEN4 |= {"indexer_n_heads": 24, "indexer_head_dim": 12, "indexer_budget": 9, "indexer_compress_ratio": 3}
QWEN4 |= {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}}
QWEN4_MOE = QWEN4 | SHARED | {"intermediate_size": ..., "ple_layer_ids": [1, 3], "heads_per_ngram": 2}
QWEN4_MOE |= {"ngram_vocab_size_base": 53, "make_ngram_vocab_size_divisible_by": 8, "split_ngram_parts": 3}
MISTRAL4_YARN = YARN | {"llama_4_scaling_beta": 0.3, "rope_theta": 1e4}
LFM_LAYERS = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
UNIFIED_TOWER = {"patch_size": 2, "pooling_kernel_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16}
MUSE = {"out_hidden_size": 64, "projector_hidden_size": 16}
MUSE_TOWER = TOWER | {"patch_size": 2, "pos_emb_height": 4, "pos_emb_width": 4}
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
    "gpt-neox": ("gpt_neox", {"num_key_value_heads": ..., "rotary_pct": 0.5}),
    "olmo3": ("olmo3", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}),
    "granite": ("granite", GRANITE),
    "ministral3": ("ministral3", {"head_dim": 8, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}}),
    "qwen3.5": ("qwen3_5_text", DELTANET),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTANET | SHARED | {"intermediate_size": ...}),
    "qwen3-next": ("qwen3_next", DELTANET | SHARED | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "gemma4": ("gemma4_text", GEMMA4_SMALL),
    "gemma4-moe": ("gemma4_text", GEMMA4_SPARSE),
    "gpt-oss": (
        "gpt_oss",
        {"head_dim": 16, "sliding_window": 5, "num_local_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 0.8},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        BY_BIAS | LATENT | {"q_lora_rank": 20, "first_k_dense_replace": 1, "rope_parameters": YARN},
    ),
    "deepseek-v3-lite": (
        "deepseek_v3",
        BY_BIAS
        | LATENT
        | {"q_lora_rank": None, "first_k_dense_replace": 1, "rope_interleave": False, "v_head_dim": 16},
    ),
    "glm4-moe": (
        "glm4_moe",
        BY_BIAS | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2},
    ),
    "nemotron-h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*EM"}),
    "nemotron-h-latent": (
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "M*E", "moe_latent_size": 16, "use_bias": True},
    ),
    "granite4": ("granitemoehybrid", GRANITE4 | {"num_local_experts": 4, "tie_word_embeddings": True}),
    "granite4-dense": ("granitemoehybrid", GRANITE4 | {"num_local_experts": 0, "position_embedding_type": "rope"}),
    "lfm2": (
        "lfm2",
        {
            "layer_types": ["conv", "full_attention", "conv"],
            "num_hidden_layers": 3,
            "conv_bias": True,
            "block_multiple_of": 16,
        },
    ),
    "qwen3-vl": ("qwen3_vl_text", {"head_dim": 16}),
    "qwen3-vl-moe": (
        "qwen3_vl_moe_text",
        {"head_dim": 16, "num_experts": 6, "moe_intermediate_size": 24, "mlp_only_layers": [0]},
    ),
    "qwen4": ("qwen4_text", QWEN4),
    "qwen4-moe": ("qwen4_moe_text", QWEN4_MOE | {"output_gate_type": None, "ple_layer_ids": [3], "ngram_size": 2}),
    "qwen4-exp": ("qwen4_exp_text", QWEN4_MOE | {"norm_topk_prob": False}),
    "gemma4-unified": (
        "gemma4_unified_text",
        {key: value for key, value in GEMMA4_SMALL.items() if "per_layer" not in key} | {"attention_k_eq_v": True},
    ),
    "glm4-moe-lite": ("glm4_moe_lite", BY_BIAS | LATENT | {"q_lora_rank": 20}),
    "mistral4": ("mistral4", BY_BIAS | LATENT | {"q_lora_rank": 20, "rope_parameters": MISTRAL4_YARN}),
    "minimax-m2": ("minimax_m2", {"head_dim": 16, "rotary_dim": 8, "num_local_experts": 6, "num_experts_per_tok": 2}),
    "lfm2-moe": ("lfm2_moe", LFM_LAYERS | {"num_dense_layers": 1, "num_experts": 6, "moe_intermediate_size": 16}),
    "lfm3": (
        "lfm3",
        LFM_LAYERS
        | {"layer_types": ["conv", "full_attention", "sliding_attention"], "head_dim": 16, "sliding_window": 5},
    ),
    "muse-glimmer": (
        "muse_glimmer_text",
        {"head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 2.0, "post_norm_eps": 1e-3},
    ),
    "qwen2.5vl": (
        "qwen2_5_vl_text",
        {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1, "rope_parameters": SECTIONS},
    ),
}
# The cases that are multimodal models: the type of the whole, and its vision tower.
MULTIMODAL = {
    "qwen3-vl": ("qwen3_vl", QWEN_TOWER),
    "qwen3-vl-moe": ("qwen3_vl_moe", QWEN_TOWER),
    "qwen2.5vl": ("qwen2_5_vl", WINDOWED_TOWER),
    "gemma4-unified": ("gemma4_unified", UNIFIED_TOWER),
    "muse-glimmer": ("muse_glimmer", MUSE_TOWER),
    "qwen4-vl": ("qwen4", QWEN_TOWER),
    "qwen4-moe": ("qwen4_moe", QWEN_TOWER),
    "qwen4-exp-vl": ("qwen4_exp", QWEN_TOWER),
    "qwen3.5-vl": ("qwen3_5", QWEN_TOWER),
    "qwen3.5-moe-vl": ("qwen3_5_moe", QWEN_TOWER),
    "gemma3-vl": ("gemma3", TOWER | {"image_size": 32}),
    "gemma4-vl": ("gemma4", TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}),
    "ministral3-vl": ("mistral3", TOWER | {"model_type": "pixtral", "head_dim": 8}),
}
FAMILIES |= {name: FAMILIES[name.removesuffix("-vl")] for name in MULTIMODAL if name not in FAMILIES}
# The oldest transformers that is tested lacks some.
FAMILIES = {name: case for name, case in FAMILIES.items() if case[0] in CONFIG_MAPPING}
MULTIMODAL = {name: case for name, case in MULTIMODAL.items() if name in FAMILIES}


# Between them, every kind of layer that Llama and Mixtral don't have.
KINDS = ["qwen3.5-moe", "gemma4", "gemma4-moe", "gpt-oss", "deepseek-v3", "nemotron-h", "granite4", "lfm2", "qwen4-exp"]


def auto_class(config):
    is_causal = config.get_text_config() is config and config.model_type != "mistral4"
    return AutoModelForCausalLM if is_causal else AutoModelForImageTextToText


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


def as_format_1(run, **changes):
    """Rewrites a run's record with the fields that the first release wrote, and these."""
    record = json.loads((run / "run.json").read_text())
    fields = ("identity", "steps", "unbroken_steps", "finished", "tracker_id", "revisions", "data", "plan", "saved")
    (run / "run.json").write_text(json.dumps({"format": 1} | {name: record[name] for name in fields} | changes))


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


def keep_affinities_from_zero(model):
    """Qwen4 takes the root of each n-gram key's affinity with a stream, whose slope at zero magnifies all rounding.

    So the last features of keys and streams share a constant, with a sign that differs from stream to stream.
    """
    for name, weight in model.named_parameters():
        if name.endswith(("embed_tokens.weight", "ngram_embedding.weight")):
            weight[:, -4:] += 0.6
        if name.endswith("ple.key_proj.weight"):
            for stream, rows in enumerate(weight.split(model.config.get_text_config().hidden_size)):
                rows[-4:] += 0.1 * (-1) ** stream


class Models:
    def __init__(self, root):
        self._root, self._made = root, {}

    def __call__(self, family, template=CHATML, eos="<|im_end|>", shard="1GB", **changes):
        key = repr([family, template, eos, shard, changes])
        if key not in self._made and family.endswith("-mtp"):
            folder = self._made[key] = self._root / f"{family}-{len(self._made)}"
            drafting.save_with_mtp(partial(self, **changes), family.removesuffix("-mtp"), folder)
        if key not in self._made:
            kind, own = FAMILIES.get(family, (family, {}))
            settings = {key: value for key, value in (SIZES | own | changes).items() if value is not ...}
            torch.manual_seed(0)
            if family in MULTIMODAL:
                (kind, tower), text = MULTIMODAL[family], settings | {"model_type": kind}
                settings = {"text_config": text, "vision_config": dict(tower)}
                if kind == "muse_glimmer":
                    settings |= MUSE
                settings |= {key: text[key] for key in ["tie_word_embeddings"] if key in text}
            config = AutoConfig.for_model(kind, **copy.deepcopy(settings))
            model = auto_class(config).from_config(config)
            with torch.no_grad():  # at their usual start, norms and biases would hide mistakes
                for name, weight in model.named_parameters():
                    weight.add_(torch.randn_like(weight) * 0.1)
                    if name.endswith("dt_bias"):  # and a state would be forgotten within a token
                        weight.copy_(torch.linspace(-5, -2, len(weight)))
                    if name.endswith("k_norm.weight") and "gemma4" in kind:  # which has no other scale for its scores
                        weight.mul_(len(weight) ** -0.5)
                if getattr(config.get_text_config(), "ple_layer_ids", None):
                    keep_affinities_from_zero(model)
                for name, buffer in model.named_buffers():
                    if name.endswith(("correction_bias", "expert_bias", "layer_scalar")):
                        buffer.add_(torch.randn_like(buffer) * 0.1)
            folder = self._made[key] = self._root / f"{family}-{len(self._made)}"
            model.save_pretrained(folder, max_shard_size=shard)
            tokenizer(template, eos).save_pretrained(folder)
        return self._made[key]


def wide(*cases):
    """Cases for `parametrize` that `make test-slow` runs, and CI leaves out."""
    return [pytest.param(case, marks=[pytest.mark.slow, pytest.mark.wide]) for case in cases]


def slow_but(cases, *quick):
    """A sweep for `parametrize`, of which `make test` runs only the `quick` cases."""
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
