"""Everything that is done to a model written for one device, in order, and then its weights."""

from dataclasses import replace
from functools import partial

from sapwood._config.plan import Plan
from sapwood._config.schema import Config
from sapwood._console import warn
from sapwood._errors import Refused
from sapwood._kernels import attention
from sapwood._kernels.compiling import Compiler
from sapwood._kernels.logprobs import score_chunk
from sapwood._model import formats
from sapwood._model.decoder import Decoder
from sapwood._model.interface import Model
from sapwood._model.weights import Weights, fill
from sapwood._parallel import recompute
from sapwood._parallel.context import divide_nodes
from sapwood._parallel.mesh import Mesh, region_of
from sapwood._parallel.shard import Sharding
from sapwood._training.device import set_up_allocator
from sapwood._training.selfcheck import fault_in_flash


def place(model: Model, weights: Weights, config: Config, plan: Plan, mesh: Mesh) -> Sharding:
    """The model must still be on the meta device."""
    set_up_allocator(mesh.world.device)
    if isinstance(model, Decoder):
        weights = _tune(model, weights, config, plan, mesh)
    if plan.recompute != "none":
        recompute.recompute_blocks(model, selective=plan.recompute == "selective")
    if plan.compile and isinstance(model, Decoder):
        recompute.wrap_blocks(model, compiler := Compiler())
        model.lm_head.settings = replace(model.lm_head.settings, compiled=compiler(score_chunk, dynamic=True))
        model.row_multiple = 128
    if plan.offloads("activations"):
        recompute.wrap_blocks(model, recompute.offloading_input)
    sharding = Sharding(model, mesh, plan.keep_gathered)
    with mesh.world.together():
        fill(model, weights, mesh.world.device, region_of)
    return sharding


def _tune(model: Decoder, weights: Weights, config: Config, plan: Plan, mesh: Mesh) -> Weights:
    """What only our own decoder can be given."""
    layout, device = plan.layout, mesh.world.device
    splits = model.splits(layout.tensor, config.is_quantized)
    if plan.attention == "flash" and _flash_works(model, config, mesh):
        model.prepare_attention = partial(attention.prepare, model.flash_kernel)
    with mesh.world.together():
        if config.is_quantized:
            weights = formats.use_nf4(model, weights, device)
        elif plan.is_fp8:
            weights = formats.use_fp8(model, weights, device, plan.precision == "fp8_rowwise", layout.tensor)
    model.lm_head.settings = replace(model.lm_head.settings, chunk=plan.logit_chunk)
    if mesh.tensor is not None:
        from sapwood._parallel.tensor import split_tensors

        split_tensors(model, mesh.tensor, splits)
    if layout.per_forest > 1:
        divide_nodes(model, mesh, splits)
    if plan.mlp_chunk:
        recompute.chunk_mlps(model, plan.mlp_chunk)
    return weights


def _flash_works(model: Decoder, config: Config, mesh: Mesh) -> bool:
    fault = next(filter(None, mesh.world.gather(fault_in_flash(model, mesh.world.device))), None)
    if fault and config.attention == "flash":
        raise Refused(f"The flash kernels can't be used here: {fault}. Use attention=tiled.")
    if fault:
        warn(f"the flash kernels can't be used here ({fault}), so attention is tiled, which is slower.")
    return not fault
