"""A transformer block: a mixer and the feed-forward sublayers, each with its norms and its residual connection.

The "mixer" is the sublayer that mixes tokens: attention or a recurrence. A block may lack its mixer or its feed-forward
sublayers. A "node" is a token of the microbatch.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sapwood._kernels.streams import add_to_streams
from sapwood._models.config import AttentionConfig, DeltaNetConfig, LatentConfig, LayerConfig, MambaConfig, MixerConfig
from sapwood._models.costs import ActivationSizes, BlockMemory, BlockTraffic, SublayerMemory
from sapwood._models.execution import Splits
from sapwood._models.nn.attention import Attention
from sapwood._models.nn.factory import ModuleFactory, NamedModule
from sapwood._models.nn.latent_attention import LatentAttention
from sapwood._models.nn.mlp import MLP, FeedForward
from sapwood._models.nn.moe import Experts, MoE
from sapwood._models.nn.ngrams import NGramInput
from sapwood._models.nn.per_layer import PerLayerInput
from sapwood._models.nn.recurrent import DeltaNet, Mamba, ShortConv
from sapwood._models.nn.streams import StreamGates
from sapwood._models.nn.sublayer import LayerContext, Mixer, Sublayer, select


class BlockOutput(NamedTuple):
    """The hidden states, and what the block returns besides."""

    hidden: Tensor
    routing: Tensor | None  # [nodes, 2, experts] if the block has experts and was asked to report their routing
    keys_and_values: tuple[Tensor, ...]  # empty, unless later layers reuse them


class Block(NamedModule):
    """Layer `number` of the model. It is the unit that is compiled, recomputed and sharded."""

    def __init__(self, factory: ModuleFactory, number: int) -> None:
        config = factory.config
        super().__init__(config)
        layer = config.layers[number]
        self.number = number
        self.layer = layer
        self._mixer_role = "attention" if layer.attends else "recurrent"
        if layer.takes_ngrams and config.ngrams:
            self.add("ngram_input", NGramInput(factory.within("ngram_input"), config.ngrams))
        if layer.mixer:
            mixer = _build_mixer(factory.within(self._mixer_role), layer, layer.mixer)
            self._add_with_norms(factory, "attention", {self._mixer_role: mixer})

        mlp_size = layer.mlp_size
        if mlp_size is None and not layer.moe:
            mlp_size = config.intermediate_size
        feed_forwards: dict[str, Sublayer] = {}
        if mlp_size:
            feed_forwards["mlp"] = MLP(factory.within("mlp"), mlp_size)
        if layer.moe:
            feed_forwards["moe"] = MoE(factory.within("moe"), layer.moe)
        if feed_forwards:
            self._add_with_norms(factory, "mlp", feed_forwards)
        if len(feed_forwards) > 1 and "after" in config.norm_places:  # each is also normed before the two are added
            self.add("mlp_alone_after", factory.norm(config.hidden_size))
            self.add("moe_alone_after", factory.norm(config.hidden_size))
        self._feed_forward_roles = tuple(feed_forwards)

        if config.per_layer_table:
            self.add("per_layer", PerLayerInput(factory, config.per_layer_table[1]))
        if config.scales_blocks:
            self.register_buffer("layer_scalar", torch.ones(1))

    def _add_with_norms(self, factory: ModuleFactory, norm_prefix: str, sublayers: dict[str, Sublayer]) -> None:
        """Adds the sublayers under their roles, between whichever norms the family has before and after them."""
        if self.config.streams:
            role = f"{norm_prefix}_streams"
            self.add(role, StreamGates(factory.within(role), self.config.streams))
        if "before" in self.config.norm_places:
            self.add(f"{norm_prefix}_norm", factory.norm(self.config.hidden_size))
        for role, sublayer in sublayers.items():
            self.add(role, sublayer)
        if "after" in self.config.norm_places:
            self.add(f"{norm_prefix}_after", factory.norm(self.config.hidden_size, self.config.norm_after))

    @property
    def token_mixer(self) -> Mixer | None:
        """Returns the attention or recurrent sublayer, if the block has one."""
        return self.child(self._mixer_role) if self.layer.mixer else None

    @property
    def feed_forwards(self) -> list[FeedForward]:
        """Returns the MLP, the mixture of experts, or both. They take the same input, and their outputs are added."""
        return [self.child(role) for role in self._feed_forward_roles]

    @property
    def routed_experts(self) -> Experts | None:
        """Returns the module that holds the routed experts' weights, if the block has experts."""
        return self.child("moe").child("experts") if self.layer.moe else None

    @property
    def sublayers(self) -> list[Sublayer]:
        """Returns all of the block's sublayers, in the order in which they run."""
        roles = ("ngram_input", "attention_streams", self._mixer_role, "mlp_streams", "mlp", "moe", "per_layer")
        return [self.child(role) for role in roles if self.has(role)]

    def forward(self, hidden: Tensor, context: LayerContext, rows: Tensor | None) -> BlockOutput:
        """Runs the block on hidden: [nodes, hidden_size]. With `rows`, only those nodes go on after the mixer."""
        config = self.config
        if config.streams:
            return self._forward_on_streams(hidden, context, rows)
        block_input = select(rows, hidden)
        residual = block_input

        keys_and_values = ()
        if self.token_mixer is not None:
            mixed = self.token_mixer(self.normalize("attention_norm", hidden), context, rows)
            if isinstance(mixed, tuple):
                keys_and_values = mixed[1:]
                mixed = mixed[0]
            residual = residual.add(self.normalize("attention_after", mixed), alpha=config.residual_scale)

        routing = None
        if self._feed_forward_roles:
            update, routing = self._feed_forward(block_input if config.parallel_residual else residual, context, rows)
            residual = residual.add(update, alpha=config.residual_scale)

        if context.per_layer_input is not None:
            per_layer_input = select(rows, context.per_layer_input)
            noise = select(rows, context.noises[0])
            residual = residual + self.child("per_layer")(residual, per_layer_input, noise)
        if config.scales_blocks:
            residual = residual * self.layer_scalar.to(residual.dtype)
        return BlockOutput(residual, routing, keys_and_values)

    def _forward_on_streams(self, streams: Tensor, context: LayerContext, rows: Tensor | None) -> BlockOutput:
        """Runs the block on several residual streams: [nodes, streams * hidden_size]."""
        noise = context.noises[0]
        if self.layer.takes_ngrams:
            streams = streams + self.child("ngram_input")(streams, context.per_layer_input, context.ngram_kernel, noise)

        mixer_input, gates = self.child("attention_streams")(streams, noise)
        mixed = self.child(self._mixer_role)(mixer_input, context, rows)
        streams = add_to_streams(select(rows, streams), mixed, select(rows, gates))

        mlp_input, gates = self.child("mlp_streams")(streams, select(rows, noise))
        update, routing = self._feed_forward(mlp_input, context, rows)
        return BlockOutput(add_to_streams(streams, update, gates), routing, ())

    def _feed_forward(self, hidden: Tensor, context: LayerContext, rows: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns what the feed-forward sublayers add to the residual, and the routing if the context asks for it."""
        normed = self.normalize("mlp_norm", hidden)
        routing = None
        outputs = []
        for role in self._feed_forward_roles:
            sublayer = self.child(role)
            noise = select(rows, sublayer.noise(context))
            if role == "moe":
                inputs = hidden if sublayer.takes_unnormed_input else normed
                local_experts, gathered_experts = context.replayed_experts
                if context.reports_routing:
                    routing = sublayer.routing(inputs, local_experts)
                replayed = select(rows, gathered_experts if sublayer.is_split else local_experts)
                output = sublayer(inputs, noise, replayed, context.expert_record)
            else:
                output = sublayer(normed, noise)
            outputs.append(self.normalize(f"{role}_alone_after", output))
        total = sum(outputs[1:], outputs[0])
        return self.normalize("mlp_after", total), routing

    def memory(self, sizes: ActivationSizes) -> BlockMemory:
        """Returns the bytes of activations that the block needs up to its mixer's end, and after that."""
        mixer_end = self.sublayers.index(self.token_mixer) + 1 if self.token_mixer else 0
        memories = [sublayer.memory(sizes) for sublayer in self.sublayers]
        return BlockMemory(_together(memories[:mixer_end]), _together(memories[mixer_end:]))

    def traffic(self, splits: Splits) -> BlockTraffic:
        """Returns what the ranks exchange in the block's forward pass."""
        config = self.config
        layer = self.layer
        mixer = self.token_mixer

        kv_width = 0
        if layer.attends:
            heads = config.heads_of(layer)
            kv_width = 2 * heads.keys * heads.dim

        recurrent_width = 0
        if mixer and layer.is_recurrent:
            for path in mixer.active_paths:
                recurrent_width += 2 * sum(projection.outputs for projection in path.in_projections)  # roughly

        routed_width = 0
        if layer.moe:
            expert_input_size = layer.moe.latent_size or config.hidden_size
            routed_width = layer.moe.top_k * expert_input_size

        saves_last_output = "after" in config.norm_places or config.streams is not None
        return BlockTraffic(
            split_sublayers=sum(sublayer.is_split_by(splits) for sublayer in self.sublayers),
            ends_with_a_scatter=self.sublayers[-1].is_split_by(splits) and not saves_last_output,
            keys_and_values=kv_width,
            recurrent=recurrent_width,
            routed=routed_width,
        )


def _together(memories: list[SublayerMemory]) -> SublayerMemory:
    """Returns the memory of sublayers that run one after another."""
    return SublayerMemory(
        saved=sum(memory.saved for memory in memories),
        kept=sum(memory.kept for memory in memories),
        working=max((memory.working for memory in memories), default=0),
    )


def _build_mixer(factory: ModuleFactory, layer: LayerConfig, mixer_config: MixerConfig) -> Mixer:
    match mixer_config:
        case AttentionConfig():
            return Attention(factory, layer, mixer_config)
        case LatentConfig():
            return LatentAttention(factory, layer, mixer_config)
        case DeltaNetConfig():
            return DeltaNet(factory, mixer_config)
        case MambaConfig():
            return Mamba(factory, mixer_config)
    return ShortConv(factory, mixer_config)
