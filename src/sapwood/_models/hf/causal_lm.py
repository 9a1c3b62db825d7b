"""Trains any causal model that the tuned decoder doesn't implement, through its transformers class.

The tuned decoder is Sapwood's own implementation. A forest is a microbatch, and here its sequences share no prefixes.
"""

import inspect
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sapwood._config.schema import Lora
from sapwood._errors import Refused
from sapwood._forest import Array, Forest
from sapwood._kernels import logprobs
from sapwood._kernels.logprobs import Targets, importance_ratios
from sapwood._models.cache_shapes import CacheShapes, KeysShape
from sapwood._models.carry import Carry
from sapwood._models.causal_lm import CausalLM, Choose, Feature, ModelInputs, ModelOutput
from sapwood._models.config import Heads, LayerConfig, ModelConfig, NormConfig
from sapwood._models.costs import ActivationSizes, BlockMemory, Flops, LayerFlops, SublayerMemory
from sapwood._models.execution import Execution
from sapwood._models.files.pretrained import PretrainedModel
from sapwood._models.files.sources import InMemorySource, TensorSource
from sapwood._models.hf.classes import (
    as_stored,
    find_blocks,
    is_composite,
    is_linear,
    language_model_of,
    without_weights,
)
from sapwood._models.hf.experts import active_share, adapt_experts, is_of_experts, modules_in
from sapwood._models.hf.probe import ClassProbe, HeadForm
from sapwood._models.nn.factory import ModuleFactory
from sapwood._models.nn.formats import WeightShape
from sapwood._models.nn.layers import Projection, projections
from sapwood._models.nn.lora import adapter_for, unadapted_in

_ALWAYS_MISSING = "tensor, context, pipeline and expert parallelism, compilation, FP8, qat and LoRA dropout"
_READ_DIRECTLY = ("dt_proj", "gate", "router")  # such layers' parents use the weight without calling them


class _ReachedTheHead(Exception):
    """Ends a transformers class's forward pass at its head, with the head's input."""


class HFCausalLM(CausalLM):
    """A `CausalLM` that wraps a transformers model. It takes forests without branches.

    The class goes from token ids to logits in one call, so `embed` passes the ids on, and `run_layers` gives logits.
    Where the `probe` allows the chunked loss, it stops at the head and gives that head's input instead.
    `reason` is what the tuned decoder lacks for this model.
    """

    def __init__(
        self,
        base: PretrainedModel,
        lora: Lora | None,
        execution: Execution,
        is_frozen: bool,
        reason: str,
        probe: ClassProbe,
    ) -> None:
        hf_model = without_weights(base)
        if hf_model.config.is_encoder_decoder:
            raise Refused(f"{base.name} is an encoder-decoder model, and Sapwood trains only causal ones.")
        if is_composite(base):
            _freeze_towers(hf_model)
        blocks = list(find_blocks(language_model_of(hf_model)))
        super().__init__(_estimated_config(base, hf_model, len(blocks)), execution)
        if lora and base.new_rows:
            raise Refused("This model trains through transformers, where new_tokens needs all weights to train.")
        unadapted = () if base.is_plain_transformers else unadapted_in(base.config.model_type)
        kept = () if base.keeps_class else probe.read_directly
        factory = ModuleFactory(self.config, lora, execution, is_frozen)
        _replace_linear_layers(hf_model, blocks, factory, unadapted, kept)
        if lora and not base.is_plain_transformers:
            adapt_experts(hf_model, blocks, factory)
        self._active_share = active_share(base.text_config)

        # The model's children are registered here, and a tuple keeps the model itself from being registered, so that
        # parameters have the same names as in transformers.
        self._unregistered = (hf_model,)
        self._blocks = blocks
        for name, child in hf_model.named_children():
            self.add_module(name, child)

        self._probe = probe
        self.limiting_reason = reason
        self._forward_arguments = inspect.signature(hf_model.forward).parameters
        self.takes_padding = "position_ids" in self._forward_arguments
        self.path = f"transformers, because of {reason}; it lacks {self._missing_features}"
        self._packs = False  # until `check_packing` has shown that sequences can go end to end in one row
        factory.set_trainable(self)

    @property
    def _hf_model(self) -> Any:
        return self._unregistered[0]

    @property
    def blocks(self) -> list[Any]:
        return self._blocks

    @property
    def embeddings(self) -> list[Any]:
        return [self._hf_model.get_input_embeddings()]

    def prepare_inputs(self, forest: Forest, dropout_seed: int | None = None) -> ModelInputs:
        """Returns the forest as a [batch, length] grid of tokens on the device."""
        return self._make_inputs(forest, self._packs)

    def _make_inputs(self, forest: Forest, packs: bool) -> ModelInputs:
        """Lays the sequences end to end in one row if `packs`, and otherwise each in a right-padded row."""
        padded = forest.padded(1)
        # Each token's row and column in the grid. A sequence starts wherever the position is zero.
        row = np.cumsum(padded.positions == 0) - 1
        column = padded.positions
        if packs:
            row = np.zeros_like(row)
            column = np.arange(len(padded))
        tokens, positions = np.zeros((2, row.max() + 1, column.max() + 1), np.int64)
        tokens[row, column] = padded.tokens
        positions[row, column] = padded.positions

        # Logits are kept only for the columns that have a target, as [batch * kept columns, vocab_size].
        kept_columns, column_of_target = np.unique(column[padded.target_nodes], return_inverse=True)
        logit_rows = row[padded.target_nodes] * len(kept_columns) + column_of_target
        put = self.put
        targets = Targets(put(logit_rows), put(padded.target_tokens), put(padded.target_weights))
        target_places = put(np.arange(len(logit_rows)))
        return ModelInputs(
            forest, put(tokens), put(positions) if packs else None, put(kept_columns), targets, target_places
        )

    def embed(self, inputs: ModelInputs) -> Carry:
        """Passes the token ids on, since the transformers model embeds them itself."""
        return Carry(inputs.tokens)

    def run_layers(self, carry: Carry, inputs: ModelInputs, layers: range | None = None) -> Carry:
        """Runs the class, and returns its logits or its head's input, as [batch, columns with targets, ...]."""
        if layers not in (None, range(len(self.blocks))):
            raise Refused(f"The layers can't be run apart: {self.why_limited()}.")
        options: dict[str, Any] = {}
        if inputs.positions is not None:
            options["position_ids"] = inputs.positions
        if "logits_to_keep" in self._forward_arguments:
            options["logits_to_keep"] = inputs.rows
        with self._autocast():
            outputs = self._call_class(input_ids=carry.hidden, use_cache=False, **options)
        if "logits_to_keep" not in options:
            outputs = outputs[:, inputs.rows]
        return Carry(outputs)

    def _call_class(self, **arguments: Any) -> Tensor:
        """Returns the class's logits, or under the chunked loss its head's input."""
        if not self._probe.head:
            return self._hf_model(**arguments).logits

        def stop(_: nn.Module, head_inputs: tuple[Tensor]) -> None:
            raise _ReachedTheHead(head_inputs[0])

        with self._hf_model.get_output_embeddings().register_forward_pre_hook(stop):
            try:
                self._hf_model(**arguments)
            except _ReachedTheHead as reached:
                return reached.args[0]
        raise AssertionError("the probe saw the class call its head")

    def _autocast(self) -> torch.autocast:
        dtype = self.execution.dtype
        return torch.autocast(self.execution.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)

    def run_head(self, carry: Carry, inputs: ModelInputs, scale: float | None) -> ModelOutput:
        """Returns the targets' log-probs and their weighted cross-entropy, from what `run_layers` gave."""
        if self._probe.head:
            return self._chunked_head(carry.hidden.flatten(0, 1), inputs, scale, self._probe.head)
        rows, tokens, weights, temperature, sampled = inputs.targets
        logits = carry.hidden.flatten(0, 1)
        if inputs.logits_function and weights is not None:
            return ModelOutput(*inputs.logits_function(logits[rows].float(), weights * (scale or 1)))
        log_probs = -functional.cross_entropy(logits[rows].float() / temperature, tokens, reduction="none")
        if weights is not None and sampled is not None:
            weights = weights * importance_ratios(log_probs, sampled)
        loss = -(log_probs * weights).sum() * (scale or 1)  # type: ignore[operator]
        return ModelOutput(log_probs, loss)

    def _chunked_head(self, hidden: Tensor, inputs: ModelInputs, scale: float | None, form: HeadForm) -> ModelOutput:
        """Runs Sapwood's own head, with the class's weight, on hidden: [batch * columns with targets, hidden_size]."""
        targets = inputs.targets
        hidden = (hidden.index_select(0, targets.rows) * form.scale).to(self.execution.dtype)
        weights = None if scale is None or targets.weights is None else targets.weights * scale
        targets = targets._replace(rows=inputs.target_places, weights=weights)
        head_function = inputs.head_function or logprobs.log_probs
        settings = replace(self.execution.head, cap=form.cap)
        return ModelOutput(*head_function(hidden, self._hf_model.get_output_embeddings().weight, targets, settings))

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns the fp32 logits for some rows of what `run_layers` gave, which may be the logits already."""
        form = self._probe.head
        if not form:
            return hidden.float()
        with self._autocast():
            logits = form.scale * self._hf_model.get_output_embeddings()(hidden).float()
        return logprobs.soft_capped(logits, form.cap)

    def cache_shapes(self) -> CacheShapes:
        """Returns a generous guess at the KV cache's shapes: every layer attends, and no heads are grouped."""
        config = self.config
        heads = max(config.num_heads, 1)
        keys = KeysShape(Heads(heads, heads, config.hidden_size // heads))
        layers = range(len(self.blocks))
        return CacheShapes(dict.fromkeys(layers, keys), config.vocab_size, 32 * config.hidden_size)

    def generate(self, prompts: list[list[int]], max_new_tokens: int, choose: Choose) -> None:
        """Runs transformers' `generate`, in which `choose` picks each next token and says which sequences are done."""
        from transformers import GenerationConfig

        prompt_length = max(map(len, prompts))
        left_padded = [[-1] * (prompt_length - len(prompt)) + prompt for prompt in prompts]
        ids = self.put(np.array(left_padded))
        is_done: list[bool] = []

        def force_chosen_tokens(input_ids: Tensor, logits: Tensor) -> Tensor:
            num_generated = input_ids.shape[1] - prompt_length
            tokens, now_done = choose(logits.float(), num_generated)
            is_done[:] = now_done
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        def should_stop(*_: Any, **__: Any) -> Tensor:
            return self.put(np.array(is_done))

        greedy = GenerationConfig(do_sample=False, max_new_tokens=max_new_tokens, pad_token_id=0)
        self._hf_model.generation_config = greedy
        with self._autocast():
            self._hf_model.generate(
                input_ids=ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                logits_processor=[force_chosen_tokens],
                stopping_criteria=[should_stop],
            )

    def supports(self, feature: Feature) -> bool:
        """Returns whether the model has the feature. It has at most two, which its probe must have allowed."""
        allowed = {Feature.CHUNKED_LOSS: self._probe.head is not None, Feature.NF4: self._probe.can_pack_weights}
        return allowed.get(feature, False)

    @property
    def _missing_features(self) -> str:
        names = {Feature.CHUNKED_LOSS: "the chunked loss", Feature.NF4: "NF4"}
        missing = [name for feature, name in names.items() if not self.supports(feature)]
        return ", ".join(["shared prefixes", *missing, _ALWAYS_MISSING])

    def why_limited(self) -> str:
        """Returns a clause for messages that says why the model lacks features, and which."""
        return (
            f"because of {self.limiting_reason}, this model trains through its transformers class, "
            f"which lacks {self._missing_features}"
        )

    def check_packing(self, on_all_ranks: Callable[[bool], bool]) -> bool:
        """Turns packing on if the model keeps packed sequences apart on every rank, and returns whether it does."""
        self._packs = on_all_ranks(self._keeps_sequences_apart())
        return self._packs

    @torch.no_grad()
    def _keeps_sequences_apart(self) -> bool:
        """Returns whether a packed sequence scores as it does alone, and is unmoved by the one before it.

        Refuses a model that isn't causal at all. Every rank runs the same passes, which may hold collectives.
        """
        sequence, other, another = np.random.default_rng(0).integers(0, self.config.vocab_size, (3, 12))

        def log_probs(*sequences: Array, packs: bool) -> Tensor:
            numbered = [(number, tokens, np.ones(len(tokens), bool)) for number, tokens in enumerate(sequences)]
            forest = Forest.grow(numbered, share=False)
            return self(self._make_inputs(forest, packs)).log_probs

        tolerance = 1e-3 if self.execution.dtype == torch.float32 else 0.3
        alone = log_probs(sequence, packs=False)
        with_other_end = log_probs(np.r_[sequence[:6], other[6:]], packs=False)
        if not torch.allclose(with_other_end[:5], alone[:5], atol=tolerance):
            raise Refused("This model's tokens see those after them, so it can't be trained as a causal model.")
        if "position_ids" not in self._forward_arguments:
            return False

        after_other = log_probs(other, sequence, packs=True)[-len(alone) :]
        after_another = log_probs(another, sequence, packs=True)[-len(alone) :]
        rounding = 1e-5 if self._active_share < 1 else 0  # an expert's matmul depends on how many rows it gets
        is_unmoved = torch.allclose(after_other, after_another, rtol=0, atol=rounding)
        return is_unmoved and torch.allclose(after_other, alone, atol=tolerance)

    def as_published(self, weights: TensorSource) -> TensorSource:
        """Returns the weights as the published files have them. They are all read only if any name differs there."""
        on_meta = {name: torch.empty(shape, device="meta") for name, shape in weights.shapes.items()}
        if as_stored(self._hf_model, on_meta).keys() == on_meta.keys():
            return weights
        return InMemorySource(as_stored(self._hf_model, {name: weights.read(name) for name in weights.shapes}))

    def _matrices(self) -> Iterator[tuple[Tensor, float]]:
        """Yields each of the blocks' matrices, with the share of it that a token goes through."""
        for block in self.blocks:
            for name, weight in block.named_parameters(prefix="block"):
                if weight.ndim > 1:
                    share = self._active_share if is_of_experts(name, weight) else 1
                    yield weight, share

    def idle_parameters(self) -> int:
        """Returns the number of parameters in the experts that a token doesn't go through."""
        return round(sum(weight.numel() * (1 - share) for weight, share in self._matrices()))

    def flops(self) -> Flops:
        """Estimates the FLOPs from the model's matrices, which are all that is known of the class."""
        config = self.config
        # For each weight, two FLOPs go forward, two to the input's gradient, and two to its own if it trains.
        per_node = sum(
            weight.numel() * share * (6 if weight.requires_grad else 4) for weight, share in self._matrices()
        )
        head_matmuls = 3 if self.trains_all else 2
        head = 2 * config.vocab_size * config.hidden_size * head_matmuls
        per_key = 12 * config.num_heads * config.head_dim
        num_layers = len(config.layers)
        layers = (LayerFlops(per_node / num_layers, per_key),) * num_layers
        return Flops(round(per_node), head, {math.inf: per_key * num_layers}, layers, head)

    def block_memory(self, layer: int, sizes: ActivationSizes) -> BlockMemory:
        """Returns a generous guess at a block's activation memory, since the class's code is unknown."""
        outputs = sum(projection.outputs for projection in projections(self.blocks[layer]).values())
        output_bytes = sizes.rows * max(outputs, 12 * sizes.hidden_size) * sizes.itemsize
        return BlockMemory(
            SublayerMemory(3 * output_bytes, output_bytes, output_bytes), SublayerMemory(sizes.hidden, 0, 0)
        )


class _BatchedProjection(Projection):
    """A `Projection` that stands in for `nn.Linear`: it takes any leading dimensions, and follows autocast."""

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        dtype = x.dtype
        if torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
        output = super().forward(x.reshape(-1, self.inputs).to(dtype))
        return output.view(*x.shape[:-1], self.outputs).clone()


def _freeze_towers(hf_model: Any) -> None:
    """Freezes a multimodal model's other towers, which text never reaches."""
    decoder = language_model_of(hf_model)
    head = hf_model.get_output_embeddings()
    trained = {*decoder.parameters(), *head.parameters()}
    for weight in hf_model.parameters():
        weight.requires_grad_(weight in trained)


def _estimated_config(base: PretrainedModel, hf_model: Any, num_layers: int) -> ModelConfig:
    """Returns a rough `ModelConfig`, which is enough for the planner.

    The embedding and the head count as tied, since FSDP must keep them together if they are.
    """
    config = base.text_config
    vocab_size, hidden_size = hf_model.get_input_embeddings().weight.shape
    heads = getattr(config, "num_attention_heads", 0)
    return ModelConfig(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=4 * hidden_size,
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=hidden_size // max(heads, 1),
        layers=(LayerConfig(),) * num_layers,
        tie_word_embeddings=True,
        norm=NormConfig(0),
        init_std=getattr(config, "initializer_range", 0.02),
    )


def _replace_linear_layers(
    hf_model: nn.Module, blocks: list[Any], factory: ModuleFactory, unadapted: tuple[str, ...], kept: Collection[str]
) -> None:
    """Replaces the blocks' linear layers with Sapwood's projections, so that they can have adapters and be in NF4.

    Those whose names within a block are in `kept` stay as they are.
    """
    in_blocks = modules_in(blocks)
    kept_layers = {layer for block in blocks for name, layer in block.named_modules() if name in kept}
    for path, parent in list(hf_model.named_modules()):
        if parent not in in_blocks:
            continue
        for name, layer in list(parent.named_children()):
            if name in _READ_DIRECTLY or layer in kept_layers or not is_linear(layer):
                continue
            transposed = type(layer).__name__ == "Conv1D"
            weight: Any = layer.weight
            inputs, outputs = weight.shape if transposed else reversed(weight.shape)
            adapter = adapter_for(f"{path}.{name}", factory.lora, factory.execution.lora_in_place, unadapted=unadapted)
            storage = factory.storage(WeightShape(inputs, outputs, transposed))
            projection = _BatchedProjection(inputs, outputs, layer.bias is not None, transposed, adapter, storage)
            if not projection.is_packed:
                projection.weight = weight  # the same parameter, since it may be tied to another
            setattr(parent, name, projection)
