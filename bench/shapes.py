"""Model shapes, for benchmarks that need no weights."""


def llama(width: int, mlp: int, layers: int, heads: int, groups: int, vocabulary: int, **more: object) -> dict:
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return {"model_type": "llama", "num_attention_heads": heads, "num_key_value_heads": groups, **sizes, **more}


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
DELTANET = {"model_type": "qwen3_5_text", "linear_num_key_heads": 16, "linear_num_value_heads": 32, "head_dim": 256}
GEMMA4 = {"model_type": "gemma4_text", "num_kv_shared_layers": 18, "final_logit_softcapping": 30.0}
SHAPES = {
    "small": llama(256, 768, 8, 4, 2, 4096),
    "small-tied": llama(256, 768, 8, 4, 2, 16384, tie_word_embeddings=True),
    "small-qwen3": llama(256, 768, 8, 4, 2, 4096, model_type="qwen3", head_dim=128),
    "small-experts": llama(256, 768, 8, 4, 2, 4096, model_type="mixtral", num_local_experts=4),
    "Llama-2.65B": llama(2560, 6912, 32, 20, 20, 50368, tie_word_embeddings=True),
    "Mistral-7B": llama(4096, 14336, 32, 32, 8, 32768),
    "Llama-8B": llama(4096, 14336, 32, 32, 8, 128256),
    "Qwen3-30B-A3B": llama(2048, 6144, 48, 32, 4, 151936, model_type="qwen3_moe", head_dim=128, **EXPERTS),
    "Llama-70B": llama(8192, 28672, 80, 64, 8, 128256),
    "Qwen3.5-9B": llama(4096, 12288, 32, 16, 4, 248320, **DELTANET),
    "Gemma-4-E4B": llama(2560, 10240, 42, 8, 2, 262144, **GEMMA4),
    "gpt-oss-20b": llama(2880, 2880, 24, 64, 8, 201088, model_type="gpt_oss", num_local_experts=32),
    "gpt-oss-120b": llama(2880, 2880, 36, 64, 8, 201088, model_type="gpt_oss", num_local_experts=128),
    "Llama-405B": llama(16384, 53248, 126, 128, 8, 128256),
    "DeepSeek-V3": llama(7168, 18432, 61, 128, 128, 129280, model_type="deepseek_v3"),  # whose other sizes are defaults
}
