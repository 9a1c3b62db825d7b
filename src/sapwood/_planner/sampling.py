"""Sizes the engine's cache from the memory that the weights leave."""

import math
from typing import NamedTuple

import torch

from sapwood._config.values import Auto
from sapwood._kernels import cuda
from sapwood._models.cache_shapes import CacheSize
from sapwood._models.causal_lm import CausalLM, Feature
from sapwood._models.costs import FP32
from sapwood._models.nn.routers import empty_record
from sapwood._models.sampling_weights import MAX_KEPT_ADAPTER_BYTES, derived_bytes
from sapwood._plan.plan import SamplingPlan
from sapwood._planner.hardware import Hardware
from sapwood._planner.settings import PlanSettings

_STEPS_BETWEEN_WAITS = 8
_MIN_MICRO_TOKENS = 256
_SPARE_TOKENS_PER_ROW = 32  # a row takes its slots a page at a time, and the next page is kept free
# What a forward pass costs apart from its tokens, in units of one more token's cost: mostly, reading the weights.
_CPU_PASS_OVERHEAD = 8.0  # about 10 for a model of 135M parameters, where Python's share is at its largest
_GPU_PASS_OVERHEAD = 300.0  # an 8B Llama on an H100 has 330
_MAX_SHARE_FOR_BASE_COPY = 0.5  # of the spare memory; the cache needs the rest
_IDLE_TOKENS = 4096  # enough for a system prompt, or for the chat that goes on next
_MAX_IDLE_TOKENS_ON_A_CPU = 2**16  # of a server, whose idle prefixes may also take only twice the bytes of its weights
_MIN_IDLE_BYTES_ON_A_CPU = 2**25


class SamplingLoad(NamedTuple):
    """The most that a device is asked to generate at once."""

    replies: int
    prompt_length: int
    reply_length: int
    is_open_ended: bool = False  # longer ones may come, so the cache may take all that is spare
    is_serving: bool = False  # many clients may come back to their chats
    has_turns: bool = False  # each reply's tokens are needed again by its episode's next turn
    max_length: int | None = None  # of an episode, however the user's code makes it
    records_experts: bool = False  # each token's chosen experts are kept
    group_size: int = 1  # replies that share each prompt


class WeightCopies(NamedTuple):
    """The bytes of the whole weights, in the compute dtype, that sampling needs besides those of training.

    Copies are needed where the weights in training are sharded or in another dtype.
    """

    resident: float = 0  # if all of them are kept for a round of sampling
    streamed: float = 0  # if one block at a time is gathered, for each token
    is_low_bit: bool = False  # whether the projections are kept in NF4 or FP8, which sampling may unpack
    must_be_resident: bool = False  # since training changes the weights while they sample
    has_bf16_values: bool = False  # whether bf16 holds the base exactly, so that a CPU's panels are in that dtype


def plan_sampling(
    settings: PlanSettings,
    hardware: Hardware,
    model: CausalLM,
    itemsize: int,
    load: SamplingLoad,
    free_bytes: float,
    copies: WeightCopies,
) -> SamplingPlan:
    """Returns how a device generates within `free_bytes` of memory.

    The plan's `total_bytes` is over `free_bytes` only if even one reply at a time doesn't fit.
    """
    is_cpu = hardware.kind == "cpu"
    rows = rows_wanted(settings, hardware, load)
    micro_tokens = settings.micro_tokens
    if micro_tokens == "auto":
        micro_tokens = 2048 if is_cpu else 8192
        if load.is_serving:  # every running reply waits for a pass that prefills
            micro_tokens //= 4

    shapes = model.cache_shapes()
    length = load.prompt_length + load.reply_length

    record_bytes = empty_record(model.config, 1, torch.device("meta")).nbytes if load.records_experts else 0
    kept_record_bytes = record_bytes if is_cpu else 0  # a pass writes its tokens' experts, and the host keeps them

    def bytes_needed(rows: int, tokens: int, prefilled: int) -> int:
        if not model.supports(Feature.DECODING):  # a transformers class prefills all its rows at once
            prefilled = rows * load.prompt_length
        records = (rows + prefilled) * record_bytes + tokens * kept_record_bytes
        return shapes.bytes_for(CacheSize(rows, tokens, prefilled), itemsize) + records

    min_bytes = bytes_needed(1, length, min(micro_tokens, _MIN_MICRO_TOKENS))
    adapter_bytes, base_bytes = derived_bytes(model, itemsize, is_cpu, copies.is_low_bit)
    holds_weights = copies.must_be_resident or copies.resident + adapter_bytes + min_bytes <= free_bytes
    weight_bytes = copies.resident + adapter_bytes if holds_weights else copies.streamed
    copies_base = holds_weights and base_bytes <= (free_bytes - weight_bytes - min_bytes) * _MAX_SHARE_FOR_BASE_COPY
    if copies_base:
        weight_bytes += base_bytes
    usable_fraction = 0.5 if is_cpu else 0.85  # a CPU's memory isn't ours alone
    spare_bytes = max((free_bytes - weight_bytes) * usable_fraction, min_bytes)
    while micro_tokens > _MIN_MICRO_TOKENS and bytes_needed(1, length, micro_tokens) > spare_bytes / 2:
        micro_tokens = max(micro_tokens // 2, _MIN_MICRO_TOKENS)
    # Rows hold only what they use, which on average is far less than the longest prompt with the longest reply.
    while rows > 1 and bytes_needed(rows, max(rows * length // 4, length), micro_tokens) > spare_bytes:
        rows = rows * 7 // 8

    bytes_per_token = max(shapes.bytes_per_token(itemsize) + kept_record_bytes, 1)
    tokens = max(int(spare_bytes - bytes_needed(rows, 0, micro_tokens)) // bytes_per_token, length)
    if not load.is_open_ended:
        tokens = min(tokens, rows * (length + _SPARE_TOKENS_PER_ROW))
    idle_tokens = max(rows * length, _IDLE_TOKENS) if load.has_turns else _IDLE_TOKENS
    if load.has_turns and load.max_length:  # an episode that waits for a tool keeps its tokens
        tokens = min(tokens, load.replies * (load.max_length + _SPARE_TOKENS_PER_ROW))
        idle_tokens = tokens
    if load.is_serving:
        idle_tokens = _idle_tokens_on_a_cpu(model, itemsize, bytes_per_token) if is_cpu else tokens

    # The cache and a pass's tensors are made as they are needed, so short sequences never reach the limits.
    expected_tokens = min(_expected_tokens(load, rows, idle_tokens), tokens)
    expected_prefill = min(expected_tokens, micro_tokens)
    max_bytes = bytes_needed(rows, tokens, micro_tokens)
    unused_bytes = max_bytes - bytes_needed(rows, expected_tokens, expected_prefill)
    if is_cpu and copies_base and copies.has_bf16_values and itemsize == FP32:
        unused_bytes += base_bytes // 2
    idle_bytes = copies.resident if copies.must_be_resident else 0
    if holds_weights and adapter_bytes <= MAX_KEPT_ADAPTER_BYTES:
        idle_bytes += adapter_bytes

    can_replay_steps = model.supports(Feature.DECODING) and (holds_weights or not copies.streamed)
    graphs = hardware.kind == "cuda" and can_replay_steps and not cuda.lacks_triton()  # the plain attention waits
    return SamplingPlan(
        rows=rows,
        bytes=max_bytes,
        micro_tokens=micro_tokens,
        tokens=tokens,
        idle_tokens=min(idle_tokens, tokens),
        graphs=graphs,
        steps_at_once=_STEPS_BETWEEN_WAITS if graphs else 1,
        pass_overhead=_pass_overhead(settings.sampling_speculate, is_cpu, rows),
        mtp_cost=_mtp_cost(model) if model.config.has_mtp else 0.0,
        holds_weights=holds_weights,
        copies_base=copies_base,
        weight_bytes=math.ceil(weight_bytes),
        unused_bytes=unused_bytes,
        idle_bytes=math.ceil(idle_bytes),
        is_invariant=is_cpu and load.has_turns,
        records_experts=load.records_experts,
    )


def _expected_tokens(load: SamplingLoad, rows: int, idle_tokens: int) -> int:
    """Returns the most tokens in the cache if no sequence is longer than was assumed.

    They are those of the `rows` running replies, and up to `idle_tokens` of the replies that aren't running.
    """

    def tokens_of(replies: int) -> int:
        prompts = math.ceil(replies / load.group_size)
        return prompts * load.prompt_length + replies * (load.reply_length + _SPARE_TOKENS_PER_ROW)

    return min(tokens_of(load.replies), tokens_of(rows) + idle_tokens)


def rows_wanted(settings: PlanSettings, hardware: Hardware, load: SamplingLoad) -> int:
    """Returns how many sequences a device decodes together if it has the memory."""
    max_rows = settings.sampling_batch
    if max_rows == "auto":
        max_rows = 128 if hardware.kind == "cpu" else 512
    return min(max_rows, load.replies)


def _idle_tokens_on_a_cpu(model: CausalLM, itemsize: int, bytes_per_token: int) -> int:
    """Returns how many tokens a server keeps cached for later requests, in memory that other programs could use."""
    model_bytes = sum(weight.numel() for weight in model.parameters()) * itemsize
    idle_bytes = max(2 * model_bytes, _MIN_IDLE_BYTES_ON_A_CPU)
    return min(idle_bytes // bytes_per_token, _MAX_IDLE_TOKENS_ON_A_CPU)


def _mtp_cost(model: CausalLM) -> float:
    """Returns the FLOPs of the model's multi-token prediction layer and its head, over those of a whole pass."""
    flops = model.flops()
    *main_layers, mtp_layer = (layer.per_node for layer in flops.layers)
    head = flops.head / 2
    return (mtp_layer + head) / (sum(main_layers) + head)


def _pass_overhead(speculate: bool | Auto, is_cpu: bool, rows: int) -> float:
    """Returns the plan's `pass_overhead`. `speculate=true` drafts for a full batch as a GPU would for one row."""
    if speculate == "auto":
        return _CPU_PASS_OVERHEAD if is_cpu else _GPU_PASS_OVERHEAD
    return _GPU_PASS_OVERHEAD * rows if speculate else 0.0
