"""Wraps PyTorch's private and version-dependent interfaces, so that a change to one affects only this file."""

import copy
import ctypes
import importlib.util
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _python_dispatch

# Kernels

MATMUL_AND_ATTENTION_OPS = frozenset({"aten::mm", "aten::_scaled_mm", "mkldnn::_linear_pointwise", "flex_attention"})


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    """PyTorch's class, for code that is never compiled. It spares the seconds that importing the compiler takes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def custom_op(name: str, mutates_args: Sequence[str] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Returns `torch.library.custom_op`'s decorator, for an operator whose first call doesn't import the compiler."""
    hide_from_compiler = torch._disable_dynamo

    def hide_once_imported(function: Callable[..., Any]) -> Callable[..., Any]:
        hidden = hide_from_compiler(function)
        return lambda *args, **kwargs: (hidden if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    def define(function: Callable[..., Any]) -> Any:
        torch._disable_dynamo = hide_once_imported  # type: ignore[assignment]
        try:
            return torch.library.custom_op(name, function, mutates_args=mutates_args)
        finally:
            torch._disable_dynamo = hide_from_compiler

    return define


def scaled_mm(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, dtype: torch.dtype, fast_accumulation: bool
) -> Tensor:
    """Returns `left @ right` for FP8 matrices, multiplied by both scales, in `dtype`."""
    return torch._scaled_mm(left, right, left_scale, right_scale, out_dtype=dtype, use_fast_accum=fast_accumulation)


def scaled_grouped_mm(
    left: Tensor, right: Tensor, left_scales: Tensor, right_scales: Tensor, ends: Tensor, fast_accumulation: bool
) -> Tensor:
    """Returns `grouped_mm` of E4M3 matrices in bf16, with a scale for each row of `left` and column of `right`."""
    return torch._scaled_grouped_mm(
        left, right, left_scales, right_scales, offs=ends, out_dtype=torch.bfloat16, use_fast_accum=fast_accumulation
    )


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Returns `x @ weight.T`, computed by oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def clear_cublas_workspaces() -> None:
    """Frees the scratch memory that PyTorch keeps for cuBLAS on each stream. The next matmul allocates it again."""
    torch._C._cuda_clearCublasWorkspaces()


def stop_allocating_to_pool(pool: tuple[int, int]) -> None:
    """Tells CUDA's allocator that a capture is over. PyTorch 2.11 doesn't if the capture has failed."""
    with suppress(RuntimeError):  # it has been told
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)


def copy_with_children(module: Any, children: dict[str, Any]) -> Any:
    """Returns a copy of a module that shares its parameters, buffers and hooks, with these children replaced."""
    copied = copy.copy(module)
    vars(copied)["_modules"] = module._modules | children
    return copied


def parallel_for_address() -> int:
    """Returns the address of `torch_parallel_for`, a function of PyTorch's stable C interface.

    The symbol is looked up through PyTorch's extension module, which has that library loaded.
    """
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@contextmanager
def autograd_within_an_operator() -> Iterator[None]:
    """Lets autograd record inside a custom operator.

    An operator's body runs below autograd, where nothing is recorded even with gradients enabled.
    """
    keys = torch._C.DispatchKey
    set_excluded = torch._C._SetExcludeDispatchKeyGuard
    with (
        set_excluded(keys.AutogradFunctionality, False),
        set_excluded(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def foreach_norm(tensors: list[Tensor], order: int) -> Tensor:
    """Returns the norm of each tensor, as one fp32 vector."""
    return torch.stack(torch._foreach_norm(tensors, order, dtype=torch.float32))


def foreach_div_(tensors: list[Tensor], divisor: float) -> None:
    """Divides each tensor by `divisor`, in place."""
    torch._foreach_div_(tensors, divisor)


def foreach_copy_(targets: list[Tensor], sources: list[Tensor], non_blocking: bool) -> None:
    """Copies each source into its target."""
    torch._foreach_copy_(targets, sources, non_blocking=non_blocking)


def round_to_bf16_stochastically(values: Tensor) -> Tensor:
    """Rounds fp32 values to bf16 with torchao's stochastic rounding."""
    from torchao.optim.quant_utils import _fp32_to_bf16_sr

    return _fp32_to_bf16_sr(values)


# Variable-length flash attention. The public `varlen_attn` has no backward pass for results that were merged.


class VarlenOptions(NamedTuple):
    """The sequences of one call of variable-length flash attention, and their mask.

    A causal mask lines a sequence's last query up with its last key.
    """

    query_bounds: Tensor  # [sequences + 1] int32
    key_bounds: Tensor
    max_queries: int
    max_keys: int
    is_causal: bool
    window: int  # how many keys a causal query sees, or zero for all
    scale: float


def varlen_flash_attention(q: Tensor, k: Tensor, v: Tensor, options: VarlenOptions) -> tuple[Tensor, Tensor]:
    """Returns the output, [queries, heads, head_dim], and the log-sum-exp, [queries, heads]."""
    kernel = torch.ops.aten._flash_attention_forward
    out, lse, *_ = kernel(q, k, v, *options[:4], return_debug_mask=False, **_varlen_keywords(options))
    if _pads_log_sum_exp():
        return out, lse.mT[_sequences_and_positions(options.query_bounds, len(q))]
    return out, lse.T


def varlen_flash_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: VarlenOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v."""
    if _pads_log_sum_exp():
        kernel_lse = lse.new_zeros(len(options.query_bounds) - 1, lse.shape[1], options.max_queries)
        kernel_lse.mT[_sequences_and_positions(options.query_bounds, len(q))] = lse
    else:
        kernel_lse = lse.T.contiguous()
    no_dropout = {"rng_state": q.new_zeros(2, dtype=torch.uint64), "unused": lse.new_empty(0)}
    kernel = torch.ops.aten._flash_attention_backward
    return kernel(grad, q, k, v, out, kernel_lse, *options[:4], **no_dropout, **_varlen_keywords(options))


def _varlen_keywords(options: VarlenOptions) -> dict[str, Any]:
    keywords = {"dropout_p": 0.0, "is_causal": options.is_causal, "scale": options.scale}
    if options.window:
        keywords |= {"is_causal": False, "window_size_left": options.window - 1, "window_size_right": 0}
    return keywords


@cache
def _pads_log_sum_exp() -> bool:
    """Returns whether the kernel's log-sum-exp is [sequences, heads, longest] and not [heads, queries].

    PyTorch 2.11 on ROCm pads it so.
    """
    if not torch.version.hip:
        return False
    importlib.import_module("torch.nn.attention.varlen")
    q = torch.empty(2, 1, 8, device="meta")
    bounds = torch.empty(2, dtype=torch.int32, device="meta")
    return torch.ops.torch_attn._varlen_attn(q, q, q, bounds, bounds, 2, 2)[1].ndim == 3


def _sequences_and_positions(bounds: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns each row's sequence, and its position there."""
    rows = torch.arange(count, dtype=bounds.dtype, device=bounds.device)
    sequences = torch.searchsorted(bounds, rows, right=True) - 1
    return sequences, rows - bounds[sequences]


# cuDNN's causal attention for one sequence. The public `scaled_dot_product_attention` keeps its log-sum-exp to itself.


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Returns the output, [rows, heads, head_dim], and the log-sum-exp, [rows, heads]."""
    kernel = torch.ops.aten._scaled_dot_product_cudnn_attention
    inputs = map(_as_batch_of_one, (q, k, v))
    out, lse, *_ = kernel(*inputs, attn_bias=None, compute_log_sumexp=True, is_causal=True, scale=scale)
    return out[0].transpose(0, 1), lse.view(-1, len(q)).T


def cudnn_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
) -> tuple[Tensor, ...]:
    """Returns the gradients of q, k and v.

    `grad` and `out` must be contiguous, since PyTorch reuses a kernel that was built for other strides of theirs.
    """
    kernel = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
    inputs = map(_as_batch_of_one, (grad, q, k, v, out))
    kernel_lse = lse.T.contiguous().view(1, -1, len(q), 1)
    unused_seed = q.new_empty((), dtype=torch.int64)
    no_dropout = {"dropout_p": 0.0, "philox_seed": unused_seed, "philox_offset": unused_seed}
    one_sequence = {"cum_seq_q": None, "cum_seq_k": None, "max_q": len(q), "max_k": len(k)}
    gradients = kernel(*inputs, kernel_lse, attn_bias=None, is_causal=True, scale=scale, **no_dropout, **one_sequence)
    return tuple(gradient[0].transpose(0, 1) for gradient in gradients)


def _as_batch_of_one(x: Tensor) -> Tensor:
    """Views [rows, heads, head_dim] as [1, heads, rows, head_dim]."""
    return x[None].transpose(1, 2)


# The compiler


def configure_compiler(max_graphs: int) -> None:
    """Lets a function have `max_graphs` graphs, and has backward graphs compiled with their forward graphs.

    If a backward graph failed to compile later, it would be too late to fall back to eager code.
    """
    from torch._functorch import config

    config.force_non_lazy_backward_lowering = True
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, max_graphs)
    _put_barriers_before_reading_back()


@cache
def _put_barriers_before_reading_back() -> None:
    """Makes Inductor's Triton kernels wait for their own stores before they load them again.

    A reduction's second loop may read a buffer that its first loop wrote. Triton can give the two different threads for
    the same element, and nothing orders them, so stale memory is read (pytorch#190517).
    """
    from torch._inductor.codegen.triton import TritonKernel

    load = TritonKernel.load

    def load_after_barrier(kernel: Any, name: str, index: Any) -> Any:
        if name in kernel.cse.invalidated_stores:
            kernel.body.writeline("tl.debug_barrier()")  # the body ends with the last finished loop
        return load(kernel, name, index)

    TritonKernel.load = load_after_barrier  # type: ignore[method-assign, assignment]
    torch.compiler.config.cache_key_tag += "sapwood-barriers"  # so that no kernel without them comes from the cache


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Asks the compiler not to specialize on the size of this dimension."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def compiler_failures() -> tuple[type[Exception], ...]:
    """Returns the exceptions that `torch.compile` raises when it can't compile a function."""
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


# Collectives that a compiled graph can hold. Each takes the name of its process group, and `size` is the group's.


def launch_all_gather(rows: Tensor, size: int, group: str) -> Tensor:
    """Starts gathering all the ranks' rows, concatenated. Only `wait` may be given the result."""
    return torch.ops._c10d_functional.all_gather_into_tensor(rows, size, group)


def launch_reduce_scatter(rows: Tensor, size: int, group: str) -> Tensor:
    """Starts summing the rows over the ranks, into a shard for each. Only `wait` may be given the result."""
    return torch.ops._c10d_functional.reduce_scatter_tensor(rows, "sum", size, group)


def launch_all_to_all(rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    """Starts sending `sent[r]` rows to each rank, and taking `received[r]`. Only `wait` may be given the result."""
    return torch.ops._c10d_functional.all_to_all_single(rows, received, sent, group)


def wait(pending: Tensor) -> Tensor:
    """Returns the result of a collective that was launched. On a GPU it is the stream that waits, and not the host."""
    return torch.ops._c10d_functional.wait_tensor(pending)


def all_reduce(tensor: Tensor, operation: str, group: str) -> Tensor:
    """Returns the tensor reduced over the ranks by `operation`, such as "sum" or "max"."""
    return wait(torch.ops._c10d_functional.all_reduce(tensor, operation, group))


def extend_all_gather(weight: Any, before: Any, after: Any) -> None:
    """Gives a sharded weight FSDP's hooks around its all-gather, before FSDP first runs.

    FSDP looks for them on the local tensor. They are usually methods of a subclass, which checkpoints would then see.
    """
    weight._local_tensor.fsdp_pre_all_gather = before
    weight._local_tensor.fsdp_post_all_gather = after


# Process groups


def set_timeout(group: Any, seconds: float) -> None:
    """Changes the timeout of an existing process group."""
    setter = getattr(dist, "set_timeout", None)  # public from PyTorch 2.14
    if setter is None:
        setter = dist.distributed_c10d._set_pg_timeout
    setter(timedelta(seconds=seconds), group)


def collectives_entered(group: Any) -> int:
    """Returns how many collectives this rank has entered in the group."""
    return group._get_sequence_number_for_group()


class CollectiveCounts(NamedTuple):
    """How many of a process group's operations have come how far on this rank."""

    entered: int  # by the host
    queued: int  # on the device
    started: int
    finished: int


def note_when_collectives_start(group: Any) -> None:
    """Has NCCL record an event before each of the group's operations, without which it only learns of their ends."""
    if _nccl_id(group) is not None:
        group._enable_collectives_timing()


def _nccl_id(group: Any) -> int | None:
    """Returns this process's number for an NCCL group, or None for another kind or one that a debug mode wraps."""
    if dist.get_backend(group) != "nccl":
        return None
    backend = group._get_backend(torch.device("cuda"))
    return backend.uid if isinstance(backend, dist.ProcessGroupNCCL) else None


def collective_counts(groups: list[Any]) -> list[CollectiveCounts]:
    """Returns each group's counts, from PyTorch's flight recorder. What that doesn't know of counts as finished."""
    entered = [collectives_entered(group) for group in groups]
    # gloo's threads finish in any order, so its last finished number says little.
    gloo_entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json()).get("entries", [])  # type: ignore[attr-defined]
    unfinished = [entry["process_group"][0] for entry in gloo_entries if not entry["retired"]]
    counts = []
    for group, count in zip(groups, entered, strict=True):
        status = nccl_status(group)
        queued = int(status.get("last_enqueued_collective", -1))
        if queued < 0:
            counts.append(CollectiveCounts(count, count, count, count - unfinished.count(group.group_name)))
            continue
        finished = max(int(status["last_completed_collective"]), 0)
        started = max(int(status["last_started_collective"]), finished)
        counts.append(CollectiveCounts(count, queued, started, finished))
    return counts


def nccl_status(group: Any) -> dict[str, str]:
    """Returns what NCCL's own watchdog thread last saw of a group. Reading it makes no call to CUDA, which could hang.

    It is empty for other backends, before the group's first operation, and if the flight recorder is off.
    """
    nccl_id = _nccl_id(group)
    if nccl_id is None:
        return {}
    dump = torch._C._distributed_c10d._dump_nccl_trace_json(includeCollectives=False)  # type: ignore[attr-defined]
    return json.loads(dump)["pg_status"].get(str(nccl_id), {})


# CUDA's allocator


def use_expandable_segments() -> None:
    """Turns on the allocator's `expandable_segments` setting."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


@contextmanager
def recording_cuda_memory(snapshot: Path) -> Iterator[None]:
    """Records CUDA's allocations, and writes them to `snapshot` if the block ends without an error."""
    torch.cuda.memory._record_memory_history(max_entries=100_000)
    try:
        yield
        torch.cuda.memory._dump_snapshot(str(snapshot))
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


# transformers


def use_plain_kernels_on_the_cpu(model: Any) -> None:
    """Makes a transformers model's code run its own PyTorch functions for tensors on the CPU.

    transformers 5.17 replaces those with the kernels of `fla-core`, `mamba-ssm` or `causal-conv1d` wherever it can
    import them, and these run only on a GPU. Later versions look at the device themselves.
    """
    for name in {type(module).__module__ for module in model.modules()}:
        if not name.startswith("transformers.models."):
            continue
        namespace = vars(sys.modules[name])
        for key, function in list(namespace.items()):
            if plain := _replaced_by_a_kernel(function):
                namespace[key] = partial(_call_by_device, plain, function)


def _replaced_by_a_kernel(function: Any) -> Any:
    """Returns the PyTorch function in whose place this one calls another package's kernel on any device, or None."""
    if isinstance(function, torch.nn.Module):  # as the `kernels` package wraps it
        function = inspect.getclosurevars(function.forward).nonlocals.get("func")
    if not inspect.isfunction(function):
        return None
    variables = inspect.getclosurevars(function).nonlocals
    if not variables.get("is_new_implementation") or "supported_devices" in variables:
        return None
    return variables["torch_function"]


def _call_by_device(plain: Any, kernel: Any, *arguments: Any, **keywords: Any) -> Any:
    tensor = next(value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor))
    if not tensor.is_cpu:
        return kernel(*arguments, **keywords)
    parameters = inspect.signature(plain).parameters  # transformers drops the other keywords too
    return plain(*arguments, **{key: value for key, value in keywords.items() if key in parameters})


def pixtral_processor() -> Any:
    """Returns transformers' `PixtralProcessor` class, even where torchvision isn't installed.

    transformers asks for torchvision here on account of one function, which its Pillow backend has too.
    """
    package = "transformers.models.pixtral"
    if not importlib.util.find_spec("torchvision"):
        with_pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
        sys.modules.setdefault(f"{package}.image_processing_pixtral", with_pillow)
    return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
