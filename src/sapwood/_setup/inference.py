"""Plans and loads a model that is used for inference, and doesn't train."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from sapwood._config.sampling import DEFAULT_MAX_NEW_TOKENS
from sapwood._config.values import size_in_bytes
from sapwood._console import warn
from sapwood._inference.engine import Engine
from sapwood._inference.generator import open_engine
from sapwood._kernels.grouped import fused_forward_agrees
from sapwood._models.causal_lm import CausalLM
from sapwood._models.execution import DTYPES, Execution
from sapwood._models.files.sources import TensorSource
from sapwood._models.spec import ModelSpec
from sapwood._models.weights.initial_weights import initial_weights
from sapwood._models.weights.loading import load_weights
from sapwood._parallel.mesh import Mesh
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._plan.plan import Plan, SamplingPlan
from sapwood._planner.hardware import GIB, Hardware, present
from sapwood._planner.planner import inference_precision, restrict_plan_to_model
from sapwood._planner.sampling import SamplingLoad, WeightCopies, plan_sampling
from sapwood._planner.settings import PlanSettings
from sapwood._runtime.device import set_up_allocator
from sapwood._runtime.world import World
from sapwood._setup.model_files import ModelFiles
from sapwood._training.runner import ModelRunner

_USUAL_PROMPT_TOKENS = 512
_MICRO_TOKENS = 2048  # in an evaluation's microbatch, unless `batch.micro_tokens` is set
_MAX_MEMORY_FOR_FP32 = 0.7  # the fraction of the memory limit that weights in fp32 may take


@dataclass(frozen=True)
class InferenceSetup:
    """The precision, memory and kernels with which a model that doesn't train runs on some hardware."""

    files: ModelFiles
    hardware: Hardware
    sharing: int = 1  # how many ranks divide the device's memory, as they do a CPU's

    @classmethod
    def here(cls, files: ModelFiles, device: str | None = None) -> "InferenceSetup":
        """Returns the setup for this machine's hardware. `device` overrides the config's."""
        return cls(files, present(device or files.config.device))

    @cached_property
    def spec(self) -> ModelSpec:
        """The spec of the frozen model, with its vision tower if it can be given images."""
        files = self.files
        return ModelSpec(files.base, is_frozen=True, vision="none" if files.images else None, mtp=files.uses_mtp)

    @cached_property
    def parameters(self) -> int:
        """The number of parameters in the model."""
        return sum(weight.numel() for weight in self.spec.meta_model.parameters())

    @property
    def precision(self) -> str:
        """The precision to run in. Under `auto`, a model that needs fp32 gets it if there is room."""
        requested = self.files.config.precision
        if requested == "auto" and self.files.needs_fp32 and 4 * self.parameters < _MAX_MEMORY_FOR_FP32 * self.limit:
            return "fp32"
        return inference_precision(requested, self.hardware, 2 * self.parameters)

    @property
    def weight_bytes(self) -> int:
        """The memory that the whole model's weights take."""
        return self.parameters * DTYPES[self.precision].itemsize

    @property
    def limit(self) -> int:
        """The bytes that this rank may use on its device."""
        requested = self.files.config.memory.limit
        if requested in ("auto", "none"):
            return self.hardware.memory // self.sharing
        return size_in_bytes(requested)

    @cached_property
    def groups_experts(self) -> bool:
        """Whether the model has experts that can run in a grouped matmul, which is first checked on the device."""
        config = self.spec.meta_model.config
        moe = next((layer.moe for layer in config.layers if layer.moe), None)
        if not moe or not self.hardware.flash:
            return False
        device = torch.device(self.hardware.kind)
        agrees = fused_forward_agrees(config.hidden_size, moe.intermediate_size, DTYPES[self.precision], device)
        if not agrees:
            warn("the grouped matmul is wrong on this device, so the experts run one by one, which is slower.")
        return agrees

    def room(self, shards: int = 1) -> float:
        """Returns the bytes that are left beside the libraries, the driver and one of `shards` parts of the weights."""
        return self.limit - self.weight_bytes / shards - 0.8 * GIB

    def sampling(self, shards: int = 1, max_bytes: float = math.inf, is_serving: bool = False) -> SamplingPlan:
        """Returns the plan for sampling. The prompts aren't known yet, so the cache may grow into the spare memory.

        It takes at most `max_bytes` of that. While `is_serving`, many more prefixes stay cached.
        """
        model = self.spec.meta_model
        context = self.files.base.context
        prompt_length = min(_USUAL_PROMPT_TOKENS, context)
        reply_length = min(DEFAULT_MAX_NEW_TOKENS, context)
        load = SamplingLoad(2**31, prompt_length, reply_length, is_open_ended=True, is_serving=is_serving)
        load = load._replace(has_turns=bool(self.files.config.grpo and self.files.config.grpo.has_turns))

        # Streaming a sharded model takes room for two whole blocks, and for all that is outside the blocks.
        block_parameters = sum(weight.numel() for block in model.blocks for weight in block.parameters())
        block_fraction = block_parameters / self.parameters
        streamed_bytes = self.weight_bytes * (1 - block_fraction + 2 * block_fraction / len(model.blocks))
        copies = WeightCopies(self.weight_bytes, streamed_bytes) if shards > 1 else WeightCopies()

        itemsize = DTYPES[self.precision].itemsize
        settings = PlanSettings.of(self.files.config)
        free_bytes = min(self.room(shards), max_bytes)
        return plan_sampling(settings, self.hardware, model, itemsize, load, free_bytes, copies)

    def engine(self) -> Engine:
        """Loads the whole model on one device, and returns an engine for it."""
        return open_engine(self.load(), self.sampling())

    def load(self, weights: TensorSource | None = None, device: torch.device | None = None) -> CausalLM:
        """Loads the whole model on one device. If `weights` are given, they stand in for the model's own."""
        device = device or torch.device(self.hardware.kind)
        set_up_allocator(device)
        model = self.spec.build(Execution(DTYPES[self.precision], device=device, grouped_experts=self.groups_experts))
        load_weights(model, weights or initial_weights(self.spec))
        return model

    def runner(self, weights: TensorSource | None = None) -> ModelRunner:
        """Loads the model whole on this process's device, in a runner that can evaluate it and sample from it.

        If `weights` are given, they stand in for the model's own.
        """
        batch = self.files.config.batch
        plan = Plan(
            layout=ParallelDims(),
            precision=self.precision,
            micro_tokens=_MICRO_TOKENS if batch.micro_tokens == "auto" else batch.micro_tokens,
            grouped_experts=self.groups_experts,
            shares_prefixes=batch.share_prefixes,
        )
        mesh = Mesh(World(self.hardware.kind, is_alone=True), plan.layout)
        return ModelRunner(
            self.spec, weights or initial_weights(self.spec), restrict_plan_to_model(self.spec.meta_model, plan), mesh
        )
