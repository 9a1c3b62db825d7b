"""Refuses `qat` for a model that couldn't then be exported in the format that it trains for."""

from sapwood._errors import Refused
from sapwood._export.gguf.convert import convert
from sapwood._models.causal_lm import Feature
from sapwood._models.shipped_roundings import block_projections, shipped_roundings
from sapwood._models.spec import ModelSpec


def check_qat(spec: ModelSpec, qat: str) -> None:
    """Refuses a model that the format `qat` can't hold, or of which it would round no layer."""
    model = spec.meta_model
    if not model.supports(Feature.LOW_BIT_PROJECTIONS):
        raise Refused(f"qat can't be used: {model.why_limited()}.")
    if qat == "q4_0":
        _check_goes_in_gguf(spec)
    roundings = shipped_roundings(model, qat)
    if not any(f"{name}.weight" in roundings for name in block_projections(model)):
        raise Refused(
            f"qat={qat} would round none of this model's layers. It takes those that are stored as nn.Linear and "
            "whose inputs are a multiple of 32. Leave out qat."
        )


def _check_goes_in_gguf(spec: ModelSpec) -> None:
    spec = spec.without_mtp
    model = spec.meta_model
    try:
        if not model.supports(Feature.GGUF):
            raise Refused(f"Because of {model.limiting_reason}, this model can't be put in GGUF.")
        convert(spec.base, model.config, spec.base_shapes)
    except Refused as refusal:
        cause = str(refusal).removesuffix(" Use --format hf.")
        raise Refused(f"qat=q4_0 trains for a GGUF file. {cause} Use qat=int4, or leave out qat.") from None
