"""Readies the tuned decoder for sampling, so that no work on its weights is repeated for each token.

A model is never changed. It gets a "twin": a copy of its tree of modules that shares every parameter, and in which
projections, norms and tables run from tensors that were derived once.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn

from sapwood import _compat
from sapwood._kernels import cpu
from sapwood._kernels.matmul import Matmuls
from sapwood._models.causal_lm import CausalLM, Feature
from sapwood._models.nn.factory import NamedModule
from sapwood._models.nn.fusion import FusedProjections
from sapwood._models.nn.layers import Embedding, Norm, OutputHead, Projection, TokenTable, projections
from sapwood._models.nn.prepared import (
    Derived,
    Multiply,
    PanelMatmul,
    PlainMatmul,
    PreparedLinear,
    UnpackedStack,
    dense_weight,
    embed_with_new_rows,
    head_logits,
    side_by_side,
)

MAX_KEPT_ADAPTER_BYTES = 2**28  # between two rounds of sampling
_MAX_FUSED_PROJECTIONS = 4  # q, k, v and a gate, whose B matrices along a diagonal take four times their own room

Overrides = dict[str, Any]  # the attributes and methods that a module's twin has in place of the module's


class SamplingWeights:
    """The derived tensors of a base model and of its adapters' models, which share those of the base's weights.

    If it `copies_base`, the base's matrices are copied into their fastest form: panels on a CPU, and elsewhere
    unpacked from NF4 or FP8. All else that is derived is small.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device, copies_base: bool) -> None:
        self._dtype = dtype
        self._copies_base = copies_base
        self._uses_panels = copies_base and device.type == "cpu" and cpu.packs_weights(dtype)
        # The twins own these, so that an adapter's go when it does.
        self._base_copies = WeakValueDictionary[Hashable, Derived]()
        self._adapter_copies = WeakSet[Derived]()
        self._vectors = WeakSet[Derived]()
        self._is_stale = False

    @torch.no_grad()
    def prepare(self, model: CausalLM) -> CausalLM:
        """Returns the model's twin, whose `advance` and `logits` give the model's results sooner."""
        overrides: dict[nn.Module, Overrides] = {}
        fused: set[nn.Module] = set()
        for module in model.modules():  # a sublayer comes before its projections
            if isinstance(module, FusedProjections) and self._can_fuse(module.colwise):
                overrides[module] = {"project": self._linear(module.colwise).project}
                fused.update(module.colwise)
            elif module not in fused:
                overrides[module] = self._overrides(module)
        return _twin(model, overrides, {})

    def release(self) -> bool:
        """Frees the large tensors, and marks all as out of date. Returns whether any will be at a new address."""
        self._is_stale = True
        large = list(self._base_copies.values())
        adapter_bytes = sum(derived.value.nbytes for derived in self._adapter_copies if derived.value is not None)
        if adapter_bytes > MAX_KEPT_ADAPTER_BYTES:
            large += self._adapter_copies
        for derived in large:
            derived.release()
        return bool(large)

    @torch.no_grad()
    def refresh(self) -> None:
        """Derives every tensor from the weights as they now are, if `release` has been called since that was done."""
        if not self._is_stale:
            return
        for derived in (*self._base_copies.values(), *self._adapter_copies, *self._vectors):
            derived.refresh()
        self._is_stale = False

    def _overrides(self, module: nn.Module) -> Overrides:
        if isinstance(module, Projection):
            return self._stack(module) if module.stack else {"forward": self._linear([module]).forward}
        if isinstance(module, Norm):
            return self._norm(module)
        if isinstance(module, OutputHead):
            return {"logits": self._head(module)}
        if isinstance(module, Embedding) and module.new_rows:
            return {"forward": partial(embed_with_new_rows, module.weight, module.new_rows, self._trained_rows(module))}
        return {}

    def _vector(self, compute: Callable[[], Tensor]) -> Derived:
        return _add_derived(self._vectors, compute)

    def _adapter_copy(self, compute: Callable[[], Tensor]) -> Derived:
        return _add_derived(self._adapter_copies, compute)

    def _base_copy(self, weights: Sequence[Tensor], compute: Callable[[], Tensor]) -> Derived:
        """Returns the one copy of these weights. It refers to them, so their addresses can't pass to others."""
        key = tuple((weight.data_ptr(), weight.shape) for weight in weights)
        derived = self._base_copies.get(key)
        if derived is None:
            derived = self._base_copies[key] = Derived(compute)
        return derived

    def _unpacks(self, members: Sequence[Projection]) -> bool:
        return self._copies_base and any(member.is_packed for member in members)

    def _can_fuse(self, members: Sequence[Projection]) -> bool:
        """Returns whether these projections' weights lie side by side, or are copied anyway."""
        if self._uses_panels or self._unpacks(members):
            return True
        return side_by_side([member.matrix() for member in members]) is not None

    def _linear(self, members: Sequence[Projection]) -> PreparedLinear:
        dtype = self._dtype
        matrices = [member.matrix() for member in members]
        # An adapter's model may be removed while others go on with the copy, which must not keep the adapter alive.
        dense = partial(dense_weight, matrices, [member.matmuls for member in members], dtype)
        multiply: Multiply
        if self._uses_panels:
            panels = self._base_copy(matrices, partial(_panels, dense))
            outputs = sum(member.outputs for member in members)
            multiply = PanelMatmul(panels, outputs, members, dtype, self._adapter_copy)
        elif self._unpacks(members):
            multiply = PlainMatmul(self._base_copy(matrices, dense), Matmuls(), members, dtype, self._adapter_copy)
        else:
            whole = side_by_side(matrices)
            assert whole is not None
            multiply = PlainMatmul(Derived(whole.detach), members[0].matmuls, members, dtype, self._adapter_copy)
        return PreparedLinear(multiply, members, dtype, self._vector)

    def _stack(self, stack: Projection) -> Overrides:
        overrides: Overrides = {}
        if self._unpacks([stack]):
            unpack = partial(stack.matmuls.unpack, stack.weight, self._dtype)
            overrides["matmuls"] = UnpackedStack(self._base_copy([stack.weight], unpack))
        if stack.is_dora:
            factors = self._vector(stack.dora_factors)
            overrides["dora_factors"] = lambda: factors.value
        return overrides

    def _norm(self, norm: Norm) -> Overrides:
        """Returns a norm's parameters in the dtype that it uses them in, with any offset added."""
        config = norm.norm
        dtype = self._dtype
        computations: dict[str, Callable[[], Tensor]] = {"weight": norm.weight.detach}
        if config.centres:
            computations = {name: partial(weight.detach().to, dtype) for name, weight in norm.named_parameters()}
        elif config.offset:
            computations = {"weight": lambda: norm.weight.float() + config.offset}
        derived = {name: self._vector(compute) for name, compute in computations.items()}
        values = {name: vector.value for name, vector in derived.items()}
        return {"norm": replace(config, offset=0.0), "derived": derived, **values}

    def _trained_rows(self, table: TokenTable) -> Derived:
        return self._vector(partial(table.token_adapter.trainable_tokens_delta.detach().to, self._dtype))

    def _head(self, head: OutputHead) -> Multiply:
        weight = head.weight.detach()
        multiply: Multiply
        if self._uses_panels:
            panels = self._base_copy([weight], partial(_panels, partial(weight.to, self._dtype)))
            multiply = PanelMatmul(panels, len(weight), (), self._dtype, self._adapter_copy)
        else:
            multiply = PlainMatmul(Derived(weight.detach), Matmuls(), (), self._dtype, self._adapter_copy)
        trained = self._trained_rows(head) if head.new_rows else None
        return partial(head_logits, multiply, head.new_rows, trained, head.settings.cap)


def derived_bytes(model: CausalLM, itemsize: int, is_cpu: bool, is_low_bit: bool) -> tuple[int, int]:
    """Returns the most bytes that `SamplingWeights` takes for a model's adapters, and for a copy of its base.

    The model's own weights are plain, and `is_low_bit` says whether its frozen projections will be in NF4 or FP8.
    """
    if not model.supports(Feature.DECODING):
        return 0, 0
    adapter_values = 0
    base_values = model.output_head.weight.numel() if is_cpu else 0
    for projection in projections(model).values():
        is_unpacked = is_low_bit and not projection.weight.requires_grad
        if is_unpacked or (is_cpu and not projection.stack):
            base_values += projection.weight.numel()
        if not projection.stack:
            adapter_values += projection.rank * (projection.inputs + _MAX_FUSED_PROJECTIONS * projection.outputs)
    adapter_itemsize = torch.float32.itemsize if is_cpu else itemsize
    return adapter_values * adapter_itemsize, base_values * itemsize


def _add_derived(owner: WeakSet[Derived], compute: Callable[[], Tensor]) -> Derived:
    derived = Derived(compute)
    owner.add(derived)
    return derived


def _panels(dense: Callable[[], Tensor]) -> Tensor:
    from sapwood._kernels.cpu import packed

    return packed.pack(dense())


def _twin(module: Any, overrides: dict[nn.Module, Overrides], twins: dict[nn.Module, nn.Module]) -> Any:
    """Returns a module's twin, or the module itself if nothing within it has overrides. It adds to `twins`."""
    if module in twins:
        return twins[module]
    children = {name: _twin(child, overrides, twins) for name, child in module.named_children()}
    twin = module
    if overrides.get(module) or children != dict(module.named_children()):
        twin = _compat.copy_with_children(module, children)
        vars(twin).update(overrides.get(module, {}))
        if isinstance(module, NamedModule):
            twin.pin_children({role: _twin(module.child(role), overrides, twins) for role in module.roles})
    twins[module] = twin
    return twin
