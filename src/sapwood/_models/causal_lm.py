"""Defines `CausalLM`, the interface of every model: Sapwood's own "tuned decoder", or a wrapped transformers class.

A model's input is a "forest": a microbatch whose sequences are merged into prefix trees and laid flat. Each token of
a forest is a "node", and each token whose log-prob is wanted is a "target".
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from sapwood._forest import Array, Forest
from sapwood._image import Image
from sapwood._kernels.attention import AttentionKernel
from sapwood._kernels.logprobs import HeadFunction, Scores, Targets
from sapwood._kernels.recurrence import RecurrentKernel
from sapwood._kernels.transfer import to_device
from sapwood._models.cache_shapes import CacheKey, CacheShapes
from sapwood._models.carry import Carry
from sapwood._models.config import ModelConfig
from sapwood._models.costs import ActivationSizes, BlockMemory, BlockTraffic, Flops
from sapwood._models.execution import Execution, Splits
from sapwood._models.files.sources import TensorSource
from sapwood._models.nn.formats import WeightFormat
from sapwood._models.nn.routers import BALANCING_BIAS
from sapwood._models.vision.tower import ImageInputs, Tower, image_nodes

# Takes a decoding step's logits and the step's number. Returns each row's next token, and whether the row is done.
Choose = Callable[[Tensor, int], tuple[Tensor, list[bool]]]


class Feature(Enum):
    """A capability that only some models have. Ask `model.supports(feature)`, never for the model's class."""

    SHARED_PREFIXES = auto()
    CHUNKED_LOSS = auto()
    CHUNKED_MLP = auto()
    ATTENTION_KERNELS = auto()
    SHARDED_FORESTS = auto()  # tensor and context parallelism
    DIVIDED_LAYERS = auto()  # pipeline and expert parallelism
    COMPILATION = auto()
    NF4 = auto()
    LOW_BIT_PROJECTIONS = auto()  # FP8 and `qat`
    LORA_DROPOUT = auto()
    GGUF = auto()
    DECODING = auto()  # `advance` and `logits`; a model that lacks it has `generate`


@dataclass(frozen=True)
class ModelInputs:
    """The tensors and kernels with which one device runs a forest. They are already on that device."""

    forest: Forest
    tokens: Tensor
    positions: Tensor | None
    rows: Tensor  # the indices in `tokens` of the nodes that predict a target
    targets: Targets
    target_places: Tensor  # the indices of this device's targets among the forest's
    kernels: dict[Hashable, AttentionKernel] = field(default_factory=dict)  # one for each kind of attention layer
    recurrence: RecurrentKernel | None = None
    attention_positions: Tensor | None = None
    # LoRA dropout's noise: for this device's nodes, and for the nodes that tensor parallelism gathers.
    noises: tuple[Tensor, Tensor] | tuple[None, None] = (None, None)
    # The experts that sampling chose, if they are replayed: [nodes, moe_layers, top_k], for the same two sets of nodes.
    replayed_experts: tuple[Tensor, Tensor] | None = None
    paths: tuple[Tensor, ...] = ()  # each sequence's nodes and its weight, while the experts' load is counted
    images: ImageInputs | None = None  # on the first stage
    ngrams: Tensor | None = None  # [tokens, order] each token after its nearest ancestors, for n-gram embeddings
    needs_index: bool = False  # whether a sequence is so long that an indexer hides some of its keys
    add_mtp_loss: Callable[[Tensor], None] | None = None  # takes an MTP layer's summed cross-entropy, if that is to run
    mtp_scale: float = 1.0  # multiplies that
    received: Carry | None = None  # from the pipeline stage before
    for_teacher: "ModelInputs | None" = None  # the same forest, if a second model runs it too
    head_function: HeadFunction | None = None  # replaces the head's own function; takes its input and weight
    # The same for a model without the chunked loss. It takes the targets' logits and their weights.
    logits_function: Callable[[Tensor, Tensor], Scores] | None = None


class GenerationInputs(NamedTuple):
    """The inputs of one forward pass while a model generates. They are already on its device."""

    tokens: Tensor  # [tokens] with the padding token in place of an image's
    positions: Tensor  # [tokens], or [tokens, 3] where RoPE gives images rows and columns
    kernels: Mapping[CacheKey, Any]  # each holds its layer's cache
    rows: Tensor | None = None  # the tokens whose hidden states are wanted, or None for all
    images: ImageInputs | None = None
    expert_record: Tensor | None = None  # [tokens, moe_layers, top_k] to which the chosen experts are written
    ngrams: Tensor | None = None  # as in `ModelInputs`
    keep_outputs: Callable[[Tensor], None] | None = None  # takes every token's hidden states, for an MTP layer's drafts


class ModelOutput(NamedTuple):
    """The result of a forward pass.

    The gradient is carried by `loss` if the forward pass was given a scale, and by `log_probs` if not.
    """

    log_probs: Tensor  # [targets] zero for the targets of other devices
    loss: Tensor  # the cross-entropy summed over this device's targets, times the scale
    load_balance: Tensor | None = None  # this device's part of the experts' load-balancing term, times the scale


class CausalLM(nn.Module, ABC):
    """A language model that computes the log-probs of a forest's targets.

    When its constructor returns, it has all of its modules, on the meta device.
    """

    lm_head: Any
    tower: Tower | None = None  # on the first stage of a model that is given images
    path = "tuned"  # how it trains, as `plan` says it
    limiting_reason = ""  # what in the model's config makes it lack features
    takes_padding = False

    def __init__(self, config: ModelConfig, execution: Execution, load_balance: float = 0.0) -> None:
        """`load_balance` is the weight of the experts' load-balancing term, or the rate at which their biases move."""
        super().__init__()
        self.config = config
        self.execution = execution
        self.load_balance = load_balance
        self.expert_loads: dict[int, Tensor] = {}  # by layer, over the forests that trained since it was cleared

    @property
    @abstractmethod
    def blocks(self) -> list[Any]:
        """Returns the transformer blocks that this pipeline stage has."""

    @property
    def main_blocks(self) -> list[Any]:
        """Returns the blocks that every pass runs, which are all but an MTP layer."""
        return self.blocks

    @property
    @abstractmethod
    def embeddings(self) -> list[Any]:
        """Returns the embedding tables that this pipeline stage has, with the token embedding first."""

    @property
    def before_blocks(self) -> list[nn.Module]:
        """Returns the modules that a pipeline's first stage has besides its blocks."""
        return self.embeddings

    @property
    def output_head(self) -> Any:
        """Returns the scoring head if the model has labels, and the language-model head if not."""
        return self.score if self.config.labels else self.lm_head

    @property
    def trains_all(self) -> bool:
        """Returns whether all of the weights train, as opposed to adapters alone."""
        return bool(self.embeddings[0].weight.requires_grad)

    @property
    def counts_loads(self) -> bool:
        """Returns whether the forward pass counts the tokens that each expert gets."""
        return bool(self.load_balance) or self.execution.experts.ranks > 1

    @property
    def balancing_biases(self) -> dict[str, Tensor]:
        """Returns the routers' load-balancing biases that the run updates, by name.

        They have no gradient, but are saved with the weights that train.
        """
        if not self.load_balance:
            return {}
        return {name: buffer for name, buffer in self.named_buffers() if name.endswith(BALANCING_BIAS)}

    def put(self, array: Array) -> Tensor:
        """Copies an array to the model's device, without waiting for the copy."""
        return to_device(array, self.execution.device)

    def token_ids(self, tokens: Array) -> Tensor:
        """Returns some tokens' ids, on the device.

        An image's tokens, which are negative, become padding, which is what Gemma 4's per-layer embeddings get.
        """
        pad_token_id = self.config.pad_token_id or 0
        return self.put(np.where(tokens < 0, pad_token_id, tokens))

    def image_inputs(self, tokens: Array, known: Sequence[Image]) -> ImageInputs | None:
        """Returns the `known` images among some tokens, or None if there are none or this stage has no vision tower."""
        assert self.config.vision or not known
        if not self.tower or not np.any(tokens < 0):
            return None
        images, token_indices, feature_rows = image_nodes(tokens, known)
        return ImageInputs(images, self.put(token_indices), self.put(feature_rows))

    # The forward pass

    @abstractmethod
    def prepare_inputs(self, forest: Forest, dropout_seed: int | None = None) -> ModelInputs:
        """Returns this device's inputs for a forest. LoRA dropout is on only if `dropout_seed` is given."""

    @abstractmethod
    def embed(self, inputs: ModelInputs) -> Carry:
        """Returns the input of the first layer."""

    @abstractmethod
    def run_layers(self, carry: Carry, inputs: ModelInputs, layers: range | None = None) -> Carry:
        """Runs the given layers, or by default all the layers that this pipeline stage has."""

    @abstractmethod
    def run_head(self, carry: Carry, inputs: ModelInputs, scale: float | None) -> ModelOutput:
        """Returns the targets' log-probs and the loss, given the output of the last layer."""

    def forward(self, inputs: ModelInputs, scale: float | None = None) -> ModelOutput | Carry:
        """Runs this pipeline stage. The last stage returns the model's output, and any other returns its carry.

        Given the `scale` of a cross-entropy loss, the head forms its gradient while the logits are at hand.
        """
        carry = inputs.received
        if carry is None:
            carry = self.embed(inputs)
        carry = self.run_layers(carry, inputs)
        if not self.execution.stage.is_last:
            return carry
        return self.run_head(carry, inputs, scale)

    def empty_carry(self, inputs: ModelInputs) -> Carry:
        """Returns uninitialized tensors into which this pipeline stage receives the previous stage's carry."""
        raise NotImplementedError

    # Generating, on a device that has the whole model

    @abstractmethod
    def cache_shapes(self) -> CacheShapes:
        """Returns the shape of what each layer caches while the model generates."""

    def advance(self, inputs: GenerationInputs) -> Tensor:
        """Runs some new tokens through the layers, and returns the hidden states of `inputs.rows`."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns the logits for hidden states from `advance`."""
        raise NotImplementedError

    def draft_logits(self, inputs: GenerationInputs, parent_outputs: Tensor) -> Tensor:
        """Runs tokens through the MTP layer alone, and returns its logits for the tokens after `inputs.rows`.

        `parent_outputs` has the hidden states that the model had at the token before each.
        """
        raise NotImplementedError

    def generate(self, prompts: list[list[int]], max_new_tokens: int, choose: Choose) -> None:
        """Generates replies to the prompts, and calls `choose` for each step's tokens.

        The prompts must be of one length, unless the model `takes_padding`.
        """
        raise NotImplementedError

    # What it can do

    def supports(self, feature: Feature) -> bool:
        """Returns whether the model has the feature."""
        return True

    def why_limited(self) -> str:
        """Returns why the model lacks features, worded as the end of a sentence that refuses one."""
        return ""

    def splits(self, ranks: int, weight_format: WeightFormat, divides_experts: bool = False) -> Splits:
        """Returns which kinds of sublayer tensor parallelism can divide among this many ranks.

        If expert parallelism is on (`divides_experts`), mixtures of experts are left to it.
        """
        is_one_rank = ranks == 1
        return Splits(attention=is_one_rank, mlps=is_one_rank, mixtures=is_one_rank)

    def prunes_last_block(self, tensor_ranks: int, expert_ranks: int) -> bool:
        """Returns whether, in such a layout, the last block drops the nodes that predict no target.

        It drops them after its mixer, which is its attention or recurrent sublayer.
        """
        return False

    def check_packing(self, on_all_ranks: Callable[[bool], bool]) -> bool:
        """Returns whether a forest may hold several examples. Every rank calls it, once the weights are loaded."""
        return True

    def as_published(self, weights: TensorSource) -> TensorSource:
        """Returns the weights in their published form, after any conversion that only a transformers class knows."""
        return weights

    # What it costs

    @abstractmethod
    def idle_parameters(self) -> int:
        """Returns the number of parameters in the experts that a token doesn't go through."""

    @abstractmethod
    def flops(self) -> Flops:
        """Returns the useful FLOPs of a forward and backward pass."""

    @abstractmethod
    def block_memory(self, layer: int, sizes: ActivationSizes) -> BlockMemory:
        """Returns the bytes of activations that one block needs."""

    def block_traffic(self, layer: int, splits: Splits) -> BlockTraffic:
        """Returns what the ranks exchange in one block's forward pass."""
        return BlockTraffic()

    def memory_beside_blocks(self, sizes: ActivationSizes) -> float:
        """Returns the bytes of activations outside the blocks, which no recomputation frees."""
        return 0

    def kernel_scratch(self, sizes: ActivationSizes, longest: int, fused_attention: bool) -> float:
        """Returns the largest working memory, in bytes, that any attention or recurrence kernel needs."""
        return 0
