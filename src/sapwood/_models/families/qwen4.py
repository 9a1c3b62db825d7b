"""Describes Qwen4, which adds residual streams, indexed attention and n-gram embeddings to Qwen3.5."""

from dataclasses import replace

from sapwood._models.config import AttentionConfig, IndexerConfig, ModelConfig, NGramConfig, StreamsConfig
from sapwood._models.families.common import Families, Family, with_experts
from sapwood._models.families.hf_config import HFConfig, Unsupported
from sapwood._models.families.qwen import moe_with_shared_expert, qwen3_5

_NAMES = {
    "attention_streams": "attn_hyper_connection",
    "mlp_streams": "mlp_hyper_connection",
    "final_streams": "hyper_connection_mixer",
    "ngram_input": "ple",
}


def _qwen4(config: HFConfig) -> ModelConfig:
    if config.indexer_kv_heads != 1:
        raise Unsupported("indexer_kv_heads")
    indexer = IndexerConfig(
        heads=config.indexer_n_heads,
        head_dim=config.indexer_head_dim,
        budget=config.indexer_budget,
        group_size=config.indexer_compress_ratio,
    )
    model = qwen3_5(config, output_gate=config.output_gate_type or "silu", attention=AttentionConfig(indexer=indexer))
    return replace(
        model,
        streams=StreamsConfig(config.hc_count, config.hc_lowrank),
        norm_places=(),
        names={**model.names, **_NAMES},
        unadapted=("index_qk_proj",),  # no gradient reaches it
    )


def _qwen4_moe(config: HFConfig) -> ModelConfig:
    moe = moe_with_shared_expert(config, normalized=config.norm_topk_prob, files="either")
    model = with_experts(_qwen4(config), moe)
    end_tokens = config.eos_token_id
    ngrams = NGramConfig(
        order=config.ngram_size,
        heads_per_order=config.heads_per_ngram,
        size=config.ple_embed_dim,
        min_rows=config.ngram_vocab_size_base,
        row_multiple=config.make_ngram_vocab_size_divisible_by,
        shards=config.split_ngram_parts,
        seed=config.seed,
        taps=config.ple_conv_kernel_size,
        end_token=end_tokens[0] if isinstance(end_tokens, list) else end_tokens,
    )
    numbers = [layer_id - 1 for layer_id in config.ple_layer_ids]
    return replace(
        model,
        layers=tuple(replace(layer, takes_ngrams=number in numbers) for number, layer in enumerate(model.layers)),
        ngrams=ngrams if numbers else None,
        # The tables stand beside the token embedding here, and within their layers in the files.
        stored_names={f"ngram_tables.{number}.": f"layers.{number}.ple.ple_embedding." for number in numbers},
    )


FAMILIES: Families = {
    "qwen4_text": Family(_qwen4),
    "qwen4_moe_text": Family(_qwen4_moe),
    "qwen4_exp_text": Family(_qwen4_moe),
}
