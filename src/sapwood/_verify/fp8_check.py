"""The start-up check's exact comparisons in FP8, whose rounding would hide small faults from the probe.

Each returns what is wrong on this rank, or None.
"""

from typing import Any

import torch
from torch import nn

from sapwood._kernels import fp8
from sapwood._kernels.matmul import local
from sapwood._models.causal_lm import CausalLM
from sapwood._models.nn.layers import projections
from sapwood._parallel.fp8_gather import FP8Gathering
from sapwood._parallel.mesh import Mesh
from sapwood._parallel.parts import region_of
from sapwood._parallel.shard import fully_shard_for_training
from sapwood._verify.agreement import TOLERANCES
from sapwood._verify.plain_fp8 import COMPARED_EXPERTS, compare_fp8_experts


def fault_in_fp8_experts(model: CausalLM, precision: str, device: torch.device) -> str | None:
    """Compares the experts' FP8 matmuls, in each of the model's shapes, with a plain loop in the same format."""
    stacks = [projection for projection in projections(model).values() if projection.stack]
    generator = torch.Generator(device).manual_seed(0)
    for stack in {(stack.inputs, stack.outputs): stack for stack in stacks}.values():
        weight = torch.randn(COMPARED_EXPERTS, stack.outputs, stack.inputs, generator=generator, device=device)
        weight *= torch.rand(COMPARED_EXPERTS, stack.outputs, 1, generator=generator, device=device)  # so scales differ
        for label, actual, expected in compare_fp8_experts(weight, not stack.weight.requires_grad, precision):
            error = (actual - expected).norm().item()
            size = expected.norm().item()
            if not error <= TOLERANCES["same format"].direction * size:  # true for a NaN too
                return f"the experts' {label} was {error / size:.1%} off a plain loop's in the same format"
    return None


def fault_in_fp8_gathering(mesh: Mesh) -> str | None:
    """Checks that weights that FSDP gathers in FP8 cast to the same bits as the whole weights. Every rank calls it."""
    fsdp_meshes = [ranks for ranks in (mesh.weights, mesh.expert_weights) if ranks is not None and ranks.shape[-1] > 1]
    are_exact = [_gathers_exactly(ranks, mesh.world.device) for ranks in fsdp_meshes]  # every rank must run them all
    if all(are_exact):
        return None
    return "a weight that was gathered in FP8 differed from the whole weight's cast"


@torch.no_grad()
def _gathers_exactly(fsdp_mesh: Any, device: torch.device) -> bool:
    """Gathers a matrix that needs padding, and stacks that are sharded by expert and by row. Each is gathered twice."""
    shards = fsdp_mesh.shape[-1]
    shapes = [(2 * shards + 1, 32), (shards, 16, 32), (shards + 1, shards, 32)]
    holder: Any = nn.Module()
    for number, shape in enumerate(shapes):
        holder.register_parameter(str(number), nn.Parameter(torch.zeros(shape, device=device)))
    fully_shard_for_training(holder, fsdp_mesh, torch.bfloat16)
    gathering = FP8Gathering(holder.parameters(), torch.bfloat16)

    generator = torch.Generator().manual_seed(0)
    fp8_dtype, _ = fp8.formats(device)
    differences = []
    for _ in range(2):
        wholes = [torch.randn(shape, generator=generator).to(device) for shape in shapes]
        for weight, whole in zip(holder.parameters(), wholes, strict=True):
            local(weight).copy_(whole[region_of(weight)])
        with gathering.agreed_scales():
            holder.unshard()
        for weight, whole in zip(holder.parameters(), wholes, strict=True):
            by_matrix = (-1, whole.shape[-2] * whole.shape[-1])
            values, scales = fp8.cast(weight.view(by_matrix), fp8_dtype, rowwise=True)
            expected_values, expected_scales = fp8.cast(whole.bfloat16().view(by_matrix), fp8_dtype, rowwise=True)
            differences.append(((values.float() != expected_values.float()) | (scales != expected_scales)).any())
        holder.reshard()
    return not torch.stack(differences).any()
