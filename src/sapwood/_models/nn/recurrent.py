"""The sublayers that mix tokens through a state of fixed size: gated DeltaNet, Mamba-2 and the short convolution.

The input's tokens, or "nodes", form prefix trees. The `RecurrentKernel` in the context knows those trees, and runs the
convolution and the recurrence (the "scan") along each of their branches.

Tensor parallelism leaves these sublayers' weights whole. It divides the projections by nodes, and the scan by heads.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from sapwood._kernels.chunked_scan import SIZES
from sapwood._kernels.pointwise import gate, rms_norm
from sapwood._kernels.recurrence import RecurrentKernel
from sapwood._models.cache_shapes import StateShape
from sapwood._models.config import ConvConfig, DeltaNetConfig, MambaConfig, NormConfig
from sapwood._models.costs import FP32, ActivationSizes, SublayerMemory
from sapwood._models.nn.factory import ModuleFactory
from sapwood._models.nn.layers import Norm, Projection, meta_parameter
from sapwood._models.nn.sublayer import LayerContext, Mixer, select

_L2_EPS = 1e-6
# In a model that starts from random weights, the heads' time steps span this range.
_MIN_INITIAL_DT = 1e-3
_MAX_INITIAL_DT = 1e-1
_CHUNK_PADDING_FACTOR = 1.5  # how much the memory estimate allows for the padding of the scan's chunks


class Convolution(nn.Module):
    """A causal depthwise convolution."""

    def __init__(self, channels: int, taps: int, bias: bool, dilation: int = 1) -> None:
        """`taps` is the kernel size."""
        super().__init__()
        self._dilation = dilation
        self.weight = meta_parameter(channels, 1, taps)
        self.bias = meta_parameter(channels) if bias else None

    def forward(self, x: Tensor, kernel: RecurrentKernel) -> Tensor:
        """Convolves x: [nodes, channels] over each node and its nearest ancestors."""
        weight = self.weight[:, 0].to(x.dtype)
        if self._dilation > 1:  # zeros go between the taps
            weight = functional.pad(weight[..., None], (self._dilation - 1, 0)).flatten(1)[:, self._dilation - 1 :]
        y = kernel.convolve(x, weight)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def cache_shape(self) -> StateShape:
        """Returns the shape of the convolution's cache."""
        channels, _, taps = self.weight.shape
        return StateShape(channels, (taps - 1) * self._dilation + 1)


class RecurrentMixer(Mixer):
    """The base class of the sublayers that have input projections, a convolution, and an output projection."""

    def __init__(self, factory: ModuleFactory, output_sizes: dict[str, int], inner_size: int, bias: bool) -> None:
        """`output_sizes` has the output size of each input projection, by its role."""
        super().__init__(factory, splits_with=None)
        hidden_size = factory.config.hidden_size
        self._input_roles = tuple(output_sizes)
        for role, outputs in output_sizes.items():
            self.add(role, factory.projection(role, hidden_size, outputs, bias))
        self.add("out", factory.projection("out", inner_size, hidden_size, bias))

    @property
    def colwise(self) -> list[Projection]:
        """Returns the input projections."""
        return [self.child(role) for role in self._input_roles]

    @property
    def rowwise(self) -> list[Projection]:
        """Returns the output projection."""
        return [self.child("out")]

    def cache_shape(self) -> StateShape:
        """Returns the shape of the convolution's cache."""
        return self.child("convolution").cache_shape()

    def _memory_from_widths(self, sizes: ActivationSizes, saved: int, working: int) -> SublayerMemory:
        """Returns the sublayer's memory, given how many elements it saves and works in for each node.

        Those counts leave out the projections' inputs and the input projections' outputs, which are added here.
        """
        for_projections, matmul_results = self._projection_memory(sizes, self.active_paths[0], saves_inner=True)
        projected = sum(projection.outputs for projection in self.colwise)
        bytes_per_feature = sizes.rows * sizes.itemsize
        return SublayerMemory(
            saved=self._norm_input_bytes(sizes) + for_projections + (projected + saved) * bytes_per_feature,
            kept=matmul_results + self.child("out").inputs * bytes_per_feature,
            working=working * bytes_per_feature,
        )


class ScanMixer(RecurrentMixer):
    """A sublayer whose convolution feeds a linear recurrence, in which each node sets how fast each head forgets."""

    def _add_decay(self, key_heads: int, heads: int, key_dim: int, value_dim: int) -> None:
        """Records the state's sizes, and adds the parameters that decide each head's decay."""
        self._state_sizes = (key_heads, heads, key_dim, value_dim)
        self.dt_bias = meta_parameter(heads)
        self.A_log = meta_parameter(heads)

    def cache_shape(self) -> StateShape:
        """Returns the shapes of the convolution's cache and of the recurrent state."""
        return super().cache_shape()._replace(state=self._state_sizes[1:])

    def initial_values(self) -> dict[str, Tensor]:
        """Returns the initial values of the decay's parameters, for training from random weights."""
        heads = len(self.A_log)
        dt = torch.logspace(math.log10(_MIN_INITIAL_DT), math.log10(_MAX_INITIAL_DT), heads)
        return {
            "dt_bias": dt.expm1().log(),  # the inverse of softplus
            "A_log": torch.linspace(1, 16, heads).log(),
        }

    def _time_steps(self, raw_dt: Tensor) -> Tensor:
        """Returns the time steps, [nodes, heads] in fp32, given the projection's output for them."""
        return functional.softplus(raw_dt.float() + self.dt_bias)

    def _log_decay(self, dt: Tensor) -> Tensor:
        """Returns the log of the factor by which each head's state decays over the time steps."""
        return -self.A_log.float().exp() * dt

    def scratch(self, sizes: ActivationSizes, longest: int, is_fused: bool) -> float:
        """Returns the bytes of the scan's working memory.

        That holds the backward pass's copies and gradients, its matrices within chunks, and each chunk's state.
        """
        key_heads, heads, key_dim, value_dim = self._state_sizes
        chunk = SIZES[-1]
        per_head = 7 * value_dim + 2 * key_dim + 6 * chunk + 2 * key_dim * value_dim / chunk
        per_node = heads * per_head + 5 * key_heads * key_dim
        return sizes.rows * _CHUNK_PADDING_FACTOR * per_node * FP32


class DeltaNet(ScanMixer):
    """A gated DeltaNet sublayer, as in Qwen3-Next and later."""

    def __init__(self, factory: ModuleFactory, settings: DeltaNetConfig) -> None:
        key_size = settings.key_heads * settings.key_dim
        value_size = settings.value_heads * settings.value_dim
        heads = settings.value_heads
        if settings.fused:
            output_sizes = {"in_proj_qkvz": 2 * key_size + 2 * value_size, "in_proj_ba": 2 * heads}
        else:
            output_sizes = {
                "in_proj_qkv": 2 * key_size + value_size,
                "in_proj_z": value_size,
                "in_proj_b": heads,
                "in_proj_a": heads,
            }
        super().__init__(factory, output_sizes, value_size, bias=False)
        self._settings = settings
        self._qkv_sizes = [key_size, key_size, value_size]
        self.add("convolution", Convolution(sum(self._qkv_sizes), settings.taps, bias=False))
        self.add("mixer_norm", Norm(settings.value_dim, NormConfig(factory.config.norm.eps)))
        self._add_decay(settings.key_heads, heads, settings.key_dim, settings.value_dim)

    def forward(self, hidden: Tensor, context: LayerContext, rows: Tensor | None) -> Tensor:
        """Returns the output for hidden: [nodes, hidden_size], or for its `rows` alone if they are given."""
        kernel = context.recurrence
        assert kernel is not None
        settings = self._settings
        noise = self.noise(context)
        qkv, gates, raw_beta, raw_dt = self._project_inputs(hidden, noise)
        convolved = functional.silu(self.child("convolution")(qkv, kernel))
        q, k, v = convolved.split(self._qkv_sizes, dim=1)
        q = self._l2_normalize(q, settings.key_dim**-0.5)
        k = self._l2_normalize(k, 1.0)
        v = v.unflatten(1, (-1, settings.value_dim))
        log_decay = self._log_decay(self._time_steps(raw_dt))
        beta = raw_beta.float().sigmoid()

        use_delta_rule = True
        mixed = kernel.scan(q, k, v, log_decay, beta, use_delta_rule)
        mixed = select(rows, mixed)
        gated = gate(select(rows, gates), self.normalize("mixer_norm", mixed).flatten(1), settings.output_gate)
        return self.child("out")(gated, select(rows, noise))

    def _project_inputs(self, hidden: Tensor, noise: Tensor | None) -> list[Tensor]:
        """Returns q, k and v side by side, the output gates, and beta and the time steps before their activations."""
        parts = [projection(hidden, noise) for projection in self.colwise]
        if not self._settings.fused:
            return parts
        # The outputs of the fused projections are grouped by key head.
        key_heads = self._settings.key_heads
        qkvz = parts[0].unflatten(1, (key_heads, -1))
        beta_and_dt = parts[1].unflatten(1, (key_heads, -1))
        gate_size = self._qkv_sizes[2]
        sizes_per_head = [size // key_heads for size in (*self._qkv_sizes, gate_size)]
        q, k, v, gates = (part.flatten(1) for part in qkvz.split(sizes_per_head, dim=2))
        qkv = torch.cat([q, k, v], dim=1)
        raw_beta, raw_dt = (part.flatten(1) for part in beta_and_dt.chunk(2, dim=2))
        return [qkv, gates, raw_beta, raw_dt]

    def _l2_normalize(self, x: Tensor, length: float) -> Tensor:
        """Returns x as [nodes, key heads, key_dim], with each head's vector scaled to this L2 norm."""
        key_dim = self._settings.key_dim
        return rms_norm(x.unflatten(1, (-1, key_dim)), length * key_dim**-0.5, _L2_EPS / key_dim)

    def flops_of_state(self, needs_grad: bool) -> int:
        """Returns a node's FLOPs in the recurrence: a recall from the state, a write and a read."""
        _, _, value_size = self._qkv_sizes
        return (18 if needs_grad else 6) * value_size * self._settings.key_dim

    def memory(self, sizes: ActivationSizes) -> SublayerMemory:
        """Returns the bytes of activations that the sublayer needs on one device."""
        key_size, _, value_size = self._qkv_sizes
        channels = 2 * key_size + value_size
        return self._memory_from_widths(sizes, saved=2 * channels + 2 * key_size + 2 * value_size, working=channels)


class Mamba(ScanMixer):
    """A Mamba-2 sublayer, as in Nemotron-H and Granite 4. The paper's x, B and C are called v, k and q here."""

    def __init__(self, factory: ModuleFactory, settings: MambaConfig) -> None:
        value_size = settings.heads * settings.head_dim
        key_size = settings.groups * settings.state_size
        super().__init__(factory, {"in": 2 * value_size + 2 * key_size + settings.heads}, value_size, settings.bias)
        self._settings = settings
        self._vkq_sizes = [value_size, key_size, key_size]
        self.add("convolution", Convolution(sum(self._vkq_sizes), settings.taps, settings.conv_bias))
        self.add("mixer_norm", Norm(value_size, factory.config.norm, settings.groups))
        self._add_decay(settings.groups, settings.heads, settings.state_size, settings.head_dim)
        self.D = meta_parameter(settings.heads)

    def forward(self, hidden: Tensor, context: LayerContext, rows: Tensor | None) -> Tensor:
        """Returns the output for hidden: [nodes, hidden_size], or for its `rows` alone if they are given."""
        kernel = context.recurrence
        assert kernel is not None
        settings = self._settings
        noise = self.noise(context)
        projected = self.child("in")(hidden, noise)
        gates, vkq, raw_dt = projected.split([self._vkq_sizes[0], sum(self._vkq_sizes), settings.heads], dim=1)
        convolved = functional.silu(self.child("convolution")(vkq, kernel))
        v, k, q = convolved.split(self._vkq_sizes, dim=1)
        q = q.unflatten(1, (settings.groups, -1))
        k = k.unflatten(1, (settings.groups, -1))
        v = v.unflatten(1, (settings.heads, -1))
        dt = self._time_steps(raw_dt).clamp(settings.step_limits[0], settings.step_limits[1])

        use_delta_rule = False
        mixed = kernel.scan(q, k, v, self._log_decay(dt), dt, use_delta_rule)
        mixed = mixed.addcmul(v, self.D[:, None].to(v.dtype))  # the skip connection
        gated = gate(select(rows, gates), select(rows, mixed).flatten(1), "silu")
        return self.child("out")(self.normalize("mixer_norm", gated), select(rows, noise))

    def flops_of_state(self, needs_grad: bool) -> int:
        """Returns a node's FLOPs in the recurrence: a write to the state and a read."""
        value_size = self._vkq_sizes[0]
        return (12 if needs_grad else 4) * value_size * self._settings.state_size

    def memory(self, sizes: ActivationSizes) -> SublayerMemory:
        """Returns the bytes of activations that the sublayer needs on one device."""
        channels = sum(self._vkq_sizes)
        value_size = self._vkq_sizes[0]
        return self._memory_from_widths(sizes, saved=2 * channels + 2 * value_size, working=2 * channels)


class ShortConv(RecurrentMixer):
    """LFM2's short convolution sublayer, which has a gate before the convolution and one after."""

    def __init__(self, factory: ModuleFactory, settings: ConvConfig) -> None:
        hidden_size = factory.config.hidden_size
        super().__init__(factory, {"in": 3 * hidden_size}, hidden_size, settings.bias)
        self.add("convolution", Convolution(hidden_size, settings.taps, settings.bias))

    def forward(self, hidden: Tensor, context: LayerContext, rows: Tensor | None) -> Tensor:
        """Returns the output for hidden: [nodes, hidden_size], or for its `rows` alone if they are given."""
        noise = self.noise(context)
        input_gate, output_gate, x = self.child("in")(hidden, noise).chunk(3, dim=1)
        mixed = output_gate * self.child("convolution")(input_gate * x, context.recurrence)
        return self.child("out")(select(rows, mixed), select(rows, noise))

    def memory(self, sizes: ActivationSizes) -> SublayerMemory:
        """Returns the bytes of activations that the sublayer needs on one device."""
        return self._memory_from_widths(sizes, saved=2 * sizes.hidden_size, working=3 * sizes.hidden_size)
