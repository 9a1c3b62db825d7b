"""Computes the gradient that `verify` trusts, the plain way: transformers' model in fp32, one sequence at a time."""

import inspect
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood._config.schema import Lora
from sapwood._errors import Refused
from sapwood._forest import Array, Forest
from sapwood._hashing import seed_of
from sapwood._image import Image, images_in
from sapwood._kernels.linear import dropout_mask
from sapwood._models.files.sources import InMemorySource, Region, TensorSource, cast, shapes_of
from sapwood._models.hf.classes import fixed_names
from sapwood._models.nn.layers import projections, salt_of
from sapwood._models.nn.lora import is_adapter
from sapwood._models.nn.noise import node_noise
from sapwood._models.nn.score_head import SCORE
from sapwood._models.peft.adapters import merge_adapter
from sapwood._models.shipped_roundings import shipped_roundings
from sapwood._models.spec import ModelSpec
from sapwood._models.weights.published import gradients_from_transformers, to_transformers_model
from sapwood._verify.forced_experts import ForcedExperts
from sapwood._verify.plain_rounding import plainly_rounded


class PlainModel:
    """The reference model: the transformers class in fp32, with eager attention.

    Adapters are merged into the weights, and the chain rule takes the weights' gradients back to them. Dropout can't be
    put that way, so under it the adapters run beside their layers. Under `qat` the merged weights are rounded, and
    their gradients pass the rounding unchanged.

    Any images that its sequences will hold are among `images`. A `teacher` is there for distillation to ask.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: TensorSource,
        dropout_seed: int | None = None,
        images: Sequence[Image] = (),
        teacher: "PlainModel | None" = None,
        qat: str | None = None,
    ) -> None:
        self.teacher = teacher
        spec = spec.without_mtp
        meta_model = spec.meta_model
        lora = spec.lora
        if lora and lora.dropout and any(layer.stack and layer.rank for layer in projections(meta_model).values()):
            raise Refused("The reference has no LoRA dropout for experts. Verify with lora.dropout=0.")
        self._spec = spec
        self._dropout_seed = dropout_seed
        self._images = images
        self._load_balance = 0 if meta_model.config.balances_by_bias else spec.load_balance
        self._noise: Tensor | None = None  # what the dropout masks of the current sequence are made from
        self._balance_terms: list[Tensor] = []  # the load-balancing losses since the last backward pass

        adapter_names = filter(is_adapter, shapes_of(meta_model))
        self._adapters = {name: weights.read(name).float().clone().requires_grad_() for name in adapter_names}
        self._weights = {
            name: cast(weights.read(name), torch.float32) for name in spec.base_shapes | spec.vision_shapes
        }
        if lora and meta_model.config.labels:  # a scoring head trains beside the adapters
            self._weights[SCORE] = self._weights[SCORE].clone().requires_grad_()
            self._adapters[SCORE] = self._weights[SCORE]
        rounded = self._rounded_weights(spec, qat) if qat else {}
        if lora:
            self._merge_adapters(spec, lora)

        merged = InMemorySource(self._weights | rounded)
        self._model = to_transformers_model(spec, merged, torch.float32, attn_implementation="eager").eval()
        if spec.is_tuned:  # Sapwood's own implementation runs it, and not its transformers class
            _fix_rope(self._model, spec.base.length or spec.base.context)
        else:
            for name in fixed_names(spec.base):
                self._model.get_parameter(name).requires_grad_(False)
        if lora and lora.dropout:
            adapted_modules = {name.partition(".lora_")[0] for name in self._adapters if ".lora_" in name}
            for module in adapted_modules:
                self._model.get_submodule(module).register_forward_hook(partial(self._add_adapter, module, lora))

    @torch.no_grad()
    def _rounded_weights(self, spec: ModelSpec, qat: str) -> dict[str, Tensor]:
        """Returns the weights that `qat` rounds: each is cut to bf16 as its adapter is, merged with it, and rounded."""
        adapters = {name: tensor.bfloat16().float() for name, tensor in self._adapters.items()}
        rounded = {}
        for name, rounding in shipped_roundings(spec.meta_model, qat).items():
            if name not in self._weights:  # a tied head
                continue
            weight = self._weights[name].bfloat16().float()
            if spec.lora:
                weight = merge_adapter(name, weight, adapters.get, spec.merge_config(spec.lora))
            rounded[name] = plainly_rounded(weight, rounding)
        return rounded

    def _merge_adapters(self, spec: ModelSpec, lora: Lora) -> None:
        """Merges the adapters into the weights, except for those that have dropout."""
        mergeable = {name: tensor for name, tensor in self._adapters.items() if not (lora.dropout and ".lora_" in name)}
        config = spec.merge_config(lora)
        self._weights = {
            name: merge_adapter(name, weight, mergeable.get, config) for name, weight in self._weights.items()
        }

    def _add_adapter(self, name: str, lora: Lora, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        """Adds an adapter's output, with dropout, to that of the layer `name`. It is the layer's forward hook."""
        x = inputs[0]
        lora_a = self._adapters[f"{name}.lora_A.weight"]
        lora_b = self._adapters[f"{name}.lora_B.weight"]
        if self._noise is not None:
            x = x * dropout_mask(self._noise, salt_of(name), x.shape[-1], lora.dropout) / (1 - lora.dropout)
        return output + lora.scale * (x @ lora_a.T @ lora_b.T)

    def log_probs(
        self, tokens: Array, is_target: Array, temperature: float = 1.0, experts: Array | None = None
    ) -> Tensor:
        """Returns the log-probs of one sequence's targets, as [targets]. `torch.no_grad()` turns dropout off.

        Its first tokens go to any `experts` that are given, as [tokens, moe_layers, top_k].
        """
        labels = torch.from_numpy(tokens[1:][is_target[1:]].astype(np.int64))
        with nullcontext() if experts is None else ForcedExperts(experts, self._spec.meta_model.config.num_experts):
            logits = self.logits(tokens, is_target)
        return -nn.functional.cross_entropy(logits / temperature, labels, reduction="none")

    def logits(self, tokens: Array, is_target: Array) -> Tensor:
        """Returns the logits that predict one sequence's targets, as [targets, vocab_size]."""
        predicts_target = torch.from_numpy(is_target[1:])
        return self._forward(tokens, is_target)[:-1][predicts_target]

    def logits_without_balancing(self, tokens: Array, is_target: Array) -> Tensor:
        """Returns what `logits` does, for a sequence that doesn't count in the load-balancing loss."""
        terms_before = len(self._balance_terms)
        logits = self.logits(tokens, is_target)
        del self._balance_terms[terms_before:]
        return logits

    def label_logits(self, tokens: list[int]) -> Tensor:
        """Returns a sequence classifier's logits for one sequence, as [labels]."""
        return self._forward(np.array(tokens), np.zeros(len(tokens), bool))

    def _forward(self, tokens: Array, is_target: Array) -> Tensor:
        """Returns all the logits for one sequence, and notes its load-balancing loss if it trains."""
        is_training = torch.is_grad_enabled()
        self._noise = None
        if is_training and self._dropout_seed is not None:
            forest = Forest.grow([(0, tokens, is_target)], images=self._images)
            self._noise = torch.from_numpy(node_noise(forest, self._dropout_seed))
        balances_load = is_training and self._load_balance
        options = {"output_router_logits": True} if balances_load else {}
        predicts_target = torch.from_numpy(is_target[1:])
        output = self._model(**self._model_inputs(tokens), use_cache=False, **options)
        if balances_load:
            self._balance_terms.append(self._load_balance * predicts_target.sum() * output.aux_loss)
        return output.logits[0]

    def _model_inputs(self, tokens: Array) -> dict[str, Any]:
        """Returns the transformers model's arguments for one sequence, in which negative tokens stand for images."""
        ids = torch.from_numpy(tokens.astype(np.int64))[None]
        images = images_in(tokens, self._images)
        if not self._images:
            return {"input_ids": ids}
        config = self._model.config
        arguments = inspect.signature(self._model.forward).parameters
        token_types = {name: (ids < 0).long() for name in ("token_type_ids", "mm_token_type_ids") if name in arguments}
        if config.image_token_id in tokens:  # a sampled reply may hold it, and transformers would look for features
            unused_ids = np.setdiff1d(np.arange(len(tokens) + 1), tokens)
            config.image_token_id = int(unused_ids[-1])
        pixels = images[0].process(images) if images else {}
        return {"input_ids": ids.where(ids >= 0, config.image_token_id), **token_types, **pixels}

    def gradient(self, losses: Iterable[Tensor], targets: int) -> tuple[float, dict[str, Tensor]]:
        """Returns the sum of the losses, and its gradient by Sapwood's names for the weights.

        The gradient includes that of load balancing, which is divided by the number of `targets`.
        """
        total = 0.0
        for loss in losses:
            (loss + sum(self._balance_terms) / targets).backward()
            self._balance_terms.clear()
            total += loss.item()
        gradients = gradients_from_transformers(self._spec, self._model)
        if not self._adapters:
            return total, gradients

        merged = [name for name, weight in self._weights.items() if weight.requires_grad and name in gradients]
        torch.autograd.backward([self._weights[name] for name in merged], [gradients[name] for name in merged])
        adapter_gradients = {name: tensor.grad for name, tensor in self._adapters.items() if tensor.grad is not None}
        tower_gradients = {name: gradients[name] for name in self._spec.vision_shapes if name in gradients}
        return total, adapter_gradients | tower_gradients


class JitteredSource:
    """A `TensorSource` of the same weights but for their last bit, to show how far rounding alone moves a gradient."""

    def __init__(self, weights: TensorSource) -> None:
        self.shapes = weights.shapes
        self._weights = weights

    def read(self, name: str, region: Region = ()) -> Tensor:
        values = cast(self._weights.read(name), torch.float32)
        if not values.is_floating_point():
            return values[region]
        generator = torch.Generator().manual_seed(seed_of(name))
        signs = torch.randint(-1, 2, values.shape, generator=generator)
        return (values * (1 + signs * torch.finfo(torch.float32).eps))[region]


def _fix_rope(model: Any, length: int) -> None:
    """Fixes the model's RoPE frequencies at those for `length`.

    transformers rescales some kinds of RoPE for each sequence, but a run fixes them once, for its longest.
    """
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    for module in model.modules():
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            init_rope = ROPE_INIT_FUNCTIONS[module.rope_type]
            module.inv_freq, module.attention_scaling = init_rope(model.config.get_text_config(), "cpu", length)
            module.rope_type = "default"
