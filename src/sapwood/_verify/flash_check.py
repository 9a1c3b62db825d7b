"""Checks the fused attention kernels at start-up, and chooses the version of FlashAttention.

The kernels are compared with tiled attention on a few forests: microbatches whose sequences' equal prefixes are merged.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import attention as torch_attention

from sapwood._console import say, warn
from sapwood._errors import first_line
from sapwood._forest import Forest
from sapwood._kernels import attention, cudnn
from sapwood._models.config import ModelConfig
from sapwood._models.nn.attention import fused_kernel, score_config
from sapwood._runtime.world import World

Fault = TypeVar("Fault")

_TOLERANCE = 5e-2  # a wrong mask is wrong by far more than half precision is
_MAX_WINDOW = 200  # so that it hides some keys in each forest, and leaves some chains their whole prefix
# In order of preference: the module that PyTorch imports for each version, and the GPUs' major compute capabilities.
_VERSIONS = {"FA3": ("flash_attn_interface", (9,)), "FA4": ("flash_attn.cute", (9, 10))}


def first_fault(world: World, fault: Fault | None) -> Fault | None:
    """Returns the fault of the first rank that has one, so that all ranks decide alike. Every rank calls it."""
    return next(filter(None, world.all_gather_object(fault)), None)


def choose_flash_version(world: World, find_fault: Callable[[], str | None]) -> str | None:
    """Activates the first version of FlashAttention that every rank has installed and finds no fault in.

    The last resort is PyTorch's built-in FlashAttention 2, whose fault is returned. With it, cuDNN is turned off if
    the fault goes with it. Every rank calls it.
    """
    installed = world.all_gather_object(installed_versions(world.device))
    for version in _VERSIONS:
        if not all(version in versions for versions in installed):
            continue
        name = version.replace("FA", "FlashAttention ")
        local_fault = _activate(version) or find_fault()
        fault = first_fault(world, local_fault)
        if fault is None:
            say(f"Attention runs on {name}.")
            return None
        warn(f"the run goes on without {name}. In the start-up check, {fault}.")
    if any(installed) and torch_attention.current_flash_attention_impl():
        torch_attention.restore_flash_attention_impl()
    fault = first_fault(world, find_fault())
    if fault and any(world.all_gather_object(cudnn.is_faster_on(world.device))):
        return _fault_without_cudnn(world, find_fault, fault)
    return fault


def _fault_without_cudnn(world: World, find_fault: Callable[[], str | None], fault_with_cudnn: str) -> str | None:
    """Turns cuDNN's attention off for the whole process, and returns the fault that is left."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    fault = first_fault(world, find_fault())
    if fault is None:
        warn(
            f"the run goes on without cuDNN, and so is slower on long rows. In the start-up check, {fault_with_cudnn}."
        )
    return fault


def installed_versions(device: torch.device) -> list[str]:
    """Returns PyTorch's names for the later versions of FlashAttention that are installed and suit the device."""
    if device.type != "cuda" or torch.version.hip:
        return []
    major, _ = torch.cuda.get_device_capability(device)
    versions = []
    for version, (module, majors) in _VERSIONS.items():
        if major in majors and _is_installed(module):
            versions.append(version)
    return versions


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # the package around it is missing
        return False


def _activate(version: str) -> str | None:
    """Activates a version of FlashAttention. Returns the cause if that fails, and otherwise None."""
    try:
        torch_attention.activate_flash_attention_impl(version)
    except Exception as error:  # a package that was built for another PyTorch can raise anything
        return first_line(error)[:200]
    return None


def fault_in_flash(config: ModelConfig, dtype: torch.dtype, device: torch.device) -> str | None:
    """Returns what is wrong, if anything, with the output or a gradient, for the model's heads, windows and scores."""
    cases = set()
    long_chain_cases = set()
    for layer in config.layers:
        if not layer.attends:
            continue
        window = min(layer.window, _MAX_WINDOW) if layer.window else layer.window
        layer_heads = config.heads_of(layer)
        fused = fused_kernel(config, layer)
        cases.add((fused, window, layer_heads))
        if config.is_two_way(layer) and fused == "flash":
            cases.add(("flex", window, layer_heads))  # for the forests that have images
        fits_long_chains = (layer.window or cudnn.MIN_LENGTH) >= cudnn.MIN_LENGTH
        if fused == "flash" and fits_long_chains and cudnn.min_length(layer_heads.queries, layer_heads.dim, device):
            long_chain_cases.add((fused, None, layer_heads))

    generator = torch.Generator().manual_seed(0)
    scoring = score_config(config, partial(torch.tensor, device=device))
    trials = [*product(_forests(), cases), *product([_long_chains()], long_chain_cases)]
    for forest, (fused, window, (heads, kv_heads, head_dim)) in trials:
        q, k, v, grad = (
            torch.randn(len(forest), count, head_dim, generator=generator).to(device, dtype)
            for count in (heads, kv_heads, kv_heads, heads)
        )
        grad[forest.computed :] = 0  # the rest is padding
        inputs = [tensor.requires_grad_() for tensor in (q, k, v)]
        results = []
        cudnn_length = cudnn.MIN_LENGTH if cudnn.min_length(heads, head_dim, device) else None
        try:
            for name in ("tiled", fused):
                kernel = attention.prepare(name, forest, np.arange(len(forest)), window, device, False, cudnn_length)
                out = kernel(q, k, v, scoring)
                results.append((out[: forest.computed], *torch.autograd.grad(out, inputs, grad)))
        except Exception as error:  # a compiler or a driver can raise anything
            return first_line(error)[:200]
        if not all(map(_is_close, *results)):  # tiled attention's results, and the fused kernel's
            return "the kernels disagreed with tiled attention"
    return None


def _is_close(expected: Tensor, actual: Tensor) -> bool:
    expected = expected.detach().float()
    error = (actual.detach() - expected).norm().item()
    return error <= _TOLERANCE * expected.norm().item()


def _forests() -> list[Forest]:
    """Returns a forest for each way in which flash attention is called. Each ends in padding."""
    no_branches = _tree(0, 0, (7, 130, 270))
    gathered_prefix = _tree(0, 30, (7, 130, 270))
    shared_prefix = _tree(0, 150, (7, 20, 30, 40, 140))
    several_shared_prefixes = _tree(0, 130, (1, 9, 20, 30)) + _tree(1, 160, (2, 10, 35))
    shapes = (no_branches, gathered_prefix, shared_prefix, several_shared_prefixes)
    return [_padded_forest(sequences, 512) for sequences in shapes]


def _long_chains() -> Forest:
    """Returns a forest with two chains for cuDNN, of which the second has ancestors. One kernel serves both."""
    sequences = _tree(0, 30, (cudnn.MIN_LENGTH, cudnn.MIN_LENGTH + 1))
    return _padded_forest(sequences, 2 * cudnn.MIN_LENGTH + 128)


def _tree(first_token: int, prefix_length: int, branch_lengths: tuple[int, ...]) -> list[np.ndarray]:
    """Returns sequences that share a prefix, and then each go on for one of these lengths."""
    prefix = np.full(prefix_length, first_token)
    return [np.r_[prefix, np.full(length, length)] for length in branch_lengths]


def _padded_forest(sequences: list[np.ndarray], size: int) -> Forest:
    numbered = [(number, tokens, tokens > 0) for number, tokens in enumerate(sequences)]
    return Forest.grow(numbered).padded(size)
