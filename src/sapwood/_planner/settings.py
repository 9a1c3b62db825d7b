"""The settings that the planner reads. This is the one place in the package that sees a whole `Config`."""

from dataclasses import dataclass

from sapwood._config.schema import Config, Memory
from sapwood._config.values import Auto


@dataclass(frozen=True)
class PlanSettings:
    """The settings that the planner reads, as the user gave them: any `auto` is still unresolved."""

    precision: str
    attention: str
    compile: bool | Auto
    memory: Memory
    micro_tokens: int | Auto
    share_prefixes: bool
    optimizer_name: str
    optimizer_dtype: str
    lora_rank: int | None  # None without LoRA
    lora_dropout: float  # zero without LoRA
    lora_quantize: str  # "none" without LoRA
    qat: str | None
    parallel_replicas: int
    parallel_context: int
    parallel_tensor: int
    parallel_overlap: bool | Auto
    sampling_batch: int | Auto
    sampling_speculate: bool | Auto
    staleness: int  # how far ahead of training the devices themselves sample
    writes_model: bool  # whether the run ends by writing all of the model's weights
    data_cache: str | None
    vision_cache_size: str
    may_generate: bool  # samples, replies to score, or the general chats of a model that has been trained before

    @classmethod
    def of(cls, config: Config) -> "PlanSettings":
        """Returns the planner's part of a config."""
        lora = config.lora
        return cls(
            precision=config.precision,
            attention=config.attention,
            compile=config.compile,
            memory=config.memory,
            micro_tokens=config.batch.micro_tokens,
            share_prefixes=config.batch.share_prefixes,
            optimizer_name=config.optimizer.name,
            optimizer_dtype=config.optimizer.dtype,
            lora_rank=lora.rank if lora else None,
            lora_dropout=lora.dropout if lora else 0.0,
            lora_quantize=config.base_quantization,
            qat=config.qat,
            parallel_replicas=config.parallel.replicas,
            parallel_context=config.parallel.context,
            parallel_tensor=config.parallel.tensor,
            parallel_overlap=config.parallel.overlap,
            sampling_batch=config.sampling.batch,
            sampling_speculate=config.sampling.speculate,
            staleness=config.grpo.staleness if config.grpo and not config.grpo.server else 0,
            writes_model=config.export.merge,
            data_cache=config.data.cache,
            vision_cache_size=config.vision.cache_size,
            may_generate=bool(config.samples_to_train or config.eval.scorers or config.init != "random"),
        )
