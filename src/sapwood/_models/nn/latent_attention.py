"""DeepSeek's multi-head latent attention (MLA).

Queries, keys and values are projected up from narrow latent vectors, and all heads share the part of the key that RoPE
rotates. The other part of a query or key, which DeepSeek calls "nope", is called "plain" here.
"""

import torch
from torch import Tensor
from torch.nn import functional

from sapwood._kernels.pointwise import rotate
from sapwood._models.config import LatentConfig, LayerConfig, NormConfig
from sapwood._models.costs import FP32, ActivationSizes, SublayerMemory
from sapwood._models.nn.attention import AttentionMixer
from sapwood._models.nn.factory import ModuleFactory
from sapwood._models.nn.layers import Norm, Projection
from sapwood._models.nn.sublayer import ATTENTION, ActivePath, LayerContext, select

_LATENT_NORM = NormConfig(1e-6)  # whatever the model's other norms are, as in transformers


class LatentAttention(AttentionMixer):
    """A latent attention sublayer. Tensor parallelism divides the heads, and each rank makes the latents itself."""

    def __init__(self, factory: ModuleFactory, layer: LayerConfig, latent: LatentConfig) -> None:
        super().__init__(factory, layer)
        self._latent = latent
        self._q_role = "q_b_proj" if latent.q_rank else "q"
        hidden_size = factory.config.hidden_size
        bias = "qkv" in factory.config.biased
        num_heads = self.heads.queries
        q_size = num_heads * (latent.plain_dim + latent.rope_dim)
        kv_size = num_heads * (latent.plain_dim + latent.value_dim)
        value_size = num_heads * latent.value_dim

        if latent.q_rank:
            self.add("q_a_proj", factory.projection("q_a_proj", hidden_size, latent.q_rank, bias))
            self.add("q_a_layernorm", Norm(latent.q_rank, _LATENT_NORM))
        self._add_colwise(factory, self._q_role, latent.q_rank or hidden_size, q_size)
        self.add("kv_a", factory.projection("kv_a", hidden_size, latent.kv_rank + latent.rope_dim, bias))
        self.add("kv_a_layernorm", Norm(latent.kv_rank, _LATENT_NORM))
        self._add_colwise(factory, "kv_b_proj", latent.kv_rank, kv_size)
        self.add("o", factory.projection("o", value_size, hidden_size, bias, "rowwise", self.is_split))

    def _add_colwise(self, factory: ModuleFactory, role: str, inputs: int, outputs: int) -> None:
        self.add(role, factory.projection(role, inputs, outputs, False, "colwise", self.is_split))

    @property
    def colwise(self) -> list[Projection]:
        """Returns the projection that makes the heads' queries, and the one that makes their keys and values."""
        return [self.child(self._q_role), self.child("kv_b_proj")]

    @property
    def active_paths(self) -> list[ActivePath]:
        """Returns the projections that take the sublayer's input, with the output projection."""
        first_q_projection = self.child("q_a_proj" if self._latent.q_rank else "q")
        return [ActivePath([first_q_projection, self.child("kv_a")], self.child("o"))]

    def can_split(self, ranks: int) -> bool:
        """Returns whether tensor parallelism can divide the heads among this many ranks."""
        return self.heads.queries % ranks == 0

    def forward(self, hidden: Tensor, context: LayerContext, rows: Tensor | None) -> Tensor:
        """Returns the output for hidden: [nodes, hidden_size], or for its `rows` alone if they are given."""
        attention = context.attention
        assert attention is not None and attention.rotation is not None
        latent = self._latent
        noise = self.noise(context)

        q_input = hidden
        if latent.q_rank:
            q_input = self.normalize("q_a_layernorm", self.child("q_a_proj")(hidden, noise))
        q_plain, q_rope = _split_each_head(self.child(self._q_role)(q_input, noise), latent.plain_dim, latent.rope_dim)

        kv_latent, k_rope = self.child("kv_a")(hidden, noise).split([latent.kv_rank, latent.rope_dim], dim=1)
        kv = self.child("kv_b_proj")(self.normalize("kv_a_layernorm", kv_latent), noise)
        k_plain, v = _split_each_head(kv, latent.plain_dim, latent.value_dim)

        k_rope = k_rope[:, None]  # one head, which all heads share
        q_rope = rotate(self._deinterleave(q_rope), *attention.rotation)
        k_rope = rotate(self._deinterleave(k_rope), *attention.rotation)
        q = self._pad_heads(torch.cat([q_plain, q_rope], dim=2))
        if attention.query_scales is not None:
            q = q * attention.query_scales
        k = self._pad_heads(torch.cat([k_plain, k_rope.expand(-1, v.shape[1], -1)], dim=2))
        attended = attention.kernel(q, k, self._pad_heads(v), attention.scoring)
        attended = attended[..., : latent.value_dim]
        return self.child("o")(select(rows, attended).flatten(1), select(rows, noise))

    def _deinterleave(self, x: Tensor) -> Tensor:
        """Moves RoPE's pairs of neighbouring features into two halves, if the family interleaves them."""
        if not self._latent.interleaved:
            return x
        return x.unflatten(2, (-1, 2)).mT.flatten(2)

    def _pad_heads(self, x: Tensor) -> Tensor:
        """Pads each head with zeros to the kernel's head size, since the kernels take keys and values of one size."""
        if x.shape[2] == self.heads.dim:
            return x
        return functional.pad(x, (0, self.heads.dim - x.shape[2]))

    def flops_in(self, needs_grad: bool) -> int:
        """Returns a node's FLOPs in the projections before attention, both down to the latents and up from them."""
        q_down, kv_down = self.active_paths[0].in_projections
        q_up, kv_up = self.colwise
        flops = super().flops_in(needs_grad)
        flops += kv_up.flops(needs_grad or bool(kv_down.rank))
        if self._latent.q_rank:
            flops += q_up.flops(needs_grad or bool(q_down.rank))
        return flops

    def flops_per_key(self, needs_grad: bool) -> int:
        """Returns the FLOPs for each key that a query sees."""
        latent = self._latent
        return (6 if needs_grad else 2) * self.heads.queries * (latent.plain_dim + latent.rope_dim + latent.value_dim)

    def memory(self, sizes: ActivationSizes) -> SublayerMemory:
        """Returns the bytes of activations that the sublayer needs on one device."""
        latent = self._latent
        rows, ranks = sizes.within(sizes.splits[ATTENTION])
        row_bytes = self.heads.queries * self.heads.dim / ranks * sizes.itemsize
        latents = rows * ((latent.q_rank or 0) + latent.kv_rank) * sizes.itemsize
        output = rows * (row_bytes + FP32 * self.heads.queries / ranks)
        for_projections, matmul_results = self._projection_memory(sizes, self.active_paths[0], saves_inner=True)
        for_kernel = (rows + 2 * sizes.nodes) * row_bytes + output
        up_projected = rows * sum(projection.outputs for projection in self.colwise) / ranks * sizes.itemsize
        return SublayerMemory(
            saved=self._norm_input_bytes(sizes) + for_projections + 2 * latents + for_kernel,
            kept=matmul_results + up_projected + output,
            working=for_kernel + sizes.gathered_hidden,
        )


def _split_each_head(x: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    """Splits x: [nodes, heads * sum(sizes)] into one [nodes, heads, size] for each of the sizes."""
    heads = x.unflatten(1, (-1, sum(sizes)))
    return tuple(heads.split(list(sizes), dim=2))
