"""Clips the gradient and updates the weights, with each rank working on its local shard of them."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from sapwood import _compat
from sapwood._config import schema
from sapwood._errors import Refused
from sapwood._hashing import seed_of
from sapwood._kernels.matmul import local
from sapwood._models.files.sources import TensorSource
from sapwood._parallel.gradients import clear_gradients, local_gradients
from sapwood._parallel.mesh import Mesh
from sapwood._parallel.parts import gathered, region_of
from sapwood._planner.memory import UPCAST_AT_A_TIME
from sapwood._planner.optimizer_state import is_in_a_block
from sapwood._runs.checkpoint import STATE_PREFIX, Part
from sapwood._training.moments import EightBitMoment, Moment, allocate_on_host, eight_bit_block_size, store
from sapwood._training.muon import direction


class ClippedApart(NamedTuple):
    """Some weights whose gradient is clipped by its own norm, so that it has no effect on the others' update."""

    names: Collection[str]
    norm: float


class Optimizer:
    """AdamW or Muon. Its state is sharded as the weights are, and is stored under their names."""

    def __init__(self, weights: dict[str, nn.Parameter], settings: schema.Optimizer, mesh: Mesh, on_host: bool) -> None:
        """With `on_host`, the state is kept in the host's memory between steps."""
        self.weights = weights
        self.settings = settings
        self._mesh = mesh
        self._on_host = on_host
        # Where each local shard lies in its whole weight, as a slice for each dimension.
        self._regions = {name: region_of(weight) for name, weight in weights.items()}
        self._moments = {name: self._new_moments(name) for name in weights}
        if on_host:
            moments = [moment for by_kind in self._moments.values() for moment in by_kind.values()]
            allocate_on_host(moments, mesh.world.device)
        self.updates = 0
        self.has_had_signal = False  # whether any of those updates had a batch with something to teach

    def _uses_muon(self, name: str) -> bool:
        """Returns whether Muon updates a weight. It takes the blocks' matrices, but no convolution."""
        is_matrix = self._has_weight_decay(name) and (self.weights[name].ndim == 2 or ".experts." in name)
        return self.settings.name == "muon" and is_matrix and is_in_a_block(name)

    def _has_weight_decay(self, name: str) -> bool:
        """Returns whether a weight decays. Vectors don't, and nor do stacks of vectors."""
        return self.weights[name].ndim > 1 and not name.endswith(("bias", "magnitude_vector"))

    def _new_moments(self, name: str) -> dict[str, Moment]:
        """Returns zeroed moments for the local shard of a weight, by the names that they have in a checkpoint."""
        weight = self.weights[name]
        local_shard = local(weight.detach())
        columns = self._regions[name][-1]
        has_all_columns = columns.stop - columns.start == weight.shape[-1]
        column_shards = 1 if has_all_columns else self._mesh.layout.tensor
        if self._uses_muon(name):
            return {"momentum": Moment(local_shard, self._on_host)}

        is_expert_bias = ".experts." in name and name.endswith("bias")
        is_stack_of_vectors = name.endswith("magnitude_vector") or is_expert_bias
        if self.settings.name == "adamw8bit" and not is_stack_of_vectors:
            block_size = eight_bit_block_size(weight.shape, column_shards)
            if block_size:
                return {
                    "mean": EightBitMoment(local_shard, self._on_host, block_size, signed=True),
                    "variance": EightBitMoment(local_shard, self._on_host, block_size, signed=False),
                }
        return {"mean": Moment(local_shard, self._on_host), "variance": Moment(local_shard, self._on_host)}

    @torch.no_grad()
    def step(self, lr: float, norm: float, loss_scale: float = 1.0, apart: ClippedApart | None = None) -> None:
        """Clips the gradient and updates the weights.

        `norm` is the norm of all the gradient but what is clipped `apart`, without the loss scale.
        """
        gradients = local_gradients(self.weights)
        if apart and apart.names:
            gradients_apart = {name: gradients.pop(name) for name in apart.names if name in gradients}
            self._update(gradients_apart, lr, apart.norm, loss_scale)
        self._update(gradients, lr, norm, loss_scale)
        self.updates += 1

    def _update(self, gradients: dict[str, Tensor], lr: float, norm: float, loss_scale: float) -> None:
        settings = self.settings
        device = self._mesh.world.device
        clip_factor = max((norm + 1e-6) / settings.clip, 1) if settings.clip else 1
        grad_scale = loss_scale * clip_factor  # what the gradients are divided by

        muon_names = [name for name in gradients if self._uses_muon(name)]
        for name in muon_names:
            self._muon(name, gradients.pop(name) / grad_scale, lr)

        gradients = {name: gradient for name, gradient in gradients.items() if gradient.numel()}
        is_fp32_on_device = settings.name != "adamw8bit" and settings.dtype == "fp32" and not self._on_host
        if is_fp32_on_device:
            for has_weight_decay in (True, False):
                names = [name for name in gradients if self._has_weight_decay(name) == has_weight_decay]
                tensors = [self._fp32_tensors(name, gradients[name], slice(None)) for name in names]
                self._adamw(tensors, lr, grad_scale, has_weight_decay)
        else:
            rng_devices = [] if device.type == "cpu" else [device]
            with torch.random.fork_rng(rng_devices, device_type=device.type):
                for name, gradient in gradients.items():
                    self._adamw_in_chunks(name, gradient, lr, grad_scale)

    def _muon(self, name: str, gradient: Tensor, lr: float) -> None:
        """Updates one weight with Muon.

        Each rank that holds some of a matrix gathers all of it, and keeps only its own part of the update.
        """
        weight = self.weights[name]
        moment = self._moments[name]["momentum"]
        beta = self.settings.betas[0]
        momentum = moment.read(slice(None)).lerp_(gradient, 1 - beta)
        moment.write(slice(None), momentum)
        matrices = gathered(gradient.lerp(momentum, beta), like=weight, from_dim=weight.ndim - 2)
        rows, columns = self._regions[name][-2:]
        update = direction(matrices)[..., rows, columns]
        local(weight).mul_(1 - lr * self.settings.weight_decay).sub_(update, alpha=lr)

    def _fp32_tensors(self, name: str, gradient: Tensor, rows: slice) -> tuple[Tensor, ...]:
        """Returns some rows of a weight, of its gradient and of Adam's two moments, in fp32 on the device.

        Those that are already so are returned as views, and the others as copies.
        """
        weight_rows = local(self.weights[name])[rows].float()
        gradient_rows = gradient[rows].float()
        moment_rows = [moment.read(rows) for moment in self._moments[name].values()]
        return weight_rows, gradient_rows, *moment_rows

    def _adamw_in_chunks(self, name: str, gradient: Tensor, lr: float, grad_scale: float) -> None:
        """Updates one weight with AdamW, bringing a chunk of its rows at a time to fp32 on the device and back."""
        if self.settings.dtype == "bf16":  # ranks that hold the same shard must round it alike
            seed = seed_of(self.updates, name, self._regions[name])
            if gradient.is_cuda and torch.cuda.default_generators:
                torch.cuda.default_generators[gradient.device.index].manual_seed(seed)
            else:
                torch.manual_seed(seed)

        row_size = math.prod(gradient.shape[1:])
        rows_per_chunk = max(UPCAST_AT_A_TIME // row_size, 1)
        for start in range(0, len(gradient), rows_per_chunk):
            rows = slice(start, start + rows_per_chunk)
            tensors = self._fp32_tensors(name, gradient, rows)
            weight, _, *moments = tensors
            self._adamw([tensors], lr, grad_scale, self._has_weight_decay(name))
            store(local(self.weights[name])[rows], weight)
            for moment, values in zip(self._moments[name].values(), moments, strict=True):
                moment.write(rows, values)

    def _adamw(self, tensors: list[tuple[Tensor, ...]], lr: float, grad_scale: float, has_weight_decay: bool) -> None:
        """Runs fused AdamW in place. Each of `tensors` is a weight, its gradient, its mean and its variance."""
        if not tensors:
            return
        settings = self.settings
        device = self._mesh.world.device
        weights, gradients, means, variances = map(list, zip(*tensors, strict=True))
        if grad_scale != 1 and device.type not in ("cpu", "cuda"):  # only those two kernels are known to take a scale
            _compat.foreach_div_(gradients, grad_scale)
            grad_scale = 1
        state_steps = list(torch.full((len(tensors),), float(self.updates), device=device))
        scale_tensor = None
        if grad_scale != 1:
            scale_tensor = torch.full((), float(grad_scale), device=device)
        adamw(
            weights,
            gradients,
            means,
            variances,
            [],
            state_steps,
            fused=True,
            grad_scale=scale_tensor,
            amsgrad=False,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            lr=lr,
            weight_decay=settings.weight_decay if has_weight_decay else 0.0,
            eps=settings.eps,
            maximize=False,
        )

    def zero_grad(self) -> None:
        """Clears the weights' gradients."""
        clear_gradients(self.weights)

    @torch.no_grad()
    def parts(self) -> dict[str, Part]:
        """Returns this rank's shards of the weights and of the optimizer's state, by their keys in a checkpoint."""
        if self._on_host and self._mesh.world.device.type == "cuda":
            torch.accelerator.synchronize()  # state on the host is written without blocking
        weight_parts = {
            name: Part(local(weight).detach(), self._regions[name], tuple(weight.shape))
            for name, weight in self.weights.items()
        }
        return weight_parts | dict(self._state_parts())

    def restore(self, checkpoint: TensorSource, updates: int) -> None:
        """Loads this rank's shards of the optimizer's state from a checkpoint that was saved after `updates`."""
        self.updates = updates
        for key, part in self._state_parts():
            if key not in checkpoint.shapes:
                raise Refused(f"The checkpoint has no {key}. Go on with the optimizer.name that wrote it.")
            part.values.copy_(checkpoint.read(key, part.region))

    def _state_parts(self) -> Iterator[tuple[str, Part]]:
        """Yields the checkpoint key and this rank's shard of each tensor of the optimizer's state."""
        for name, moments in self._moments.items():
            *leading_slices, columns = self._regions[name]
            *leading_sizes, width = self.weights[name].shape
            for kind, moment in moments.items():
                for suffix, values in moment.tensors.items():
                    # An 8-bit moment's scales have one column for each block of the weight's columns.
                    block_size = math.gcd(width, 64) if suffix == "-scales" else 1
                    region = (*leading_slices, slice(columns.start // block_size, columns.stop // block_size))
                    whole_shape = (*leading_sizes, width // block_size)
                    yield f"{STATE_PREFIX}{kind}{suffix}/{name}", Part(values, region, whole_shape)
