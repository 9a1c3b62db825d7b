"""Names the quantizations of each export format, and refuses one that can't be made here."""

from sapwood._errors import Refused

# From the smallest file to the largest.
QUANTIZATIONS = {"gguf": ("q8_0", "f16"), "hf": (), "peft": ()}


def quantizations_to_try(format: str, quantize: str | None) -> list[str | None]:
    """Returns what `--quantize` asks for: one quantization or None, or for `auto` each that can be made, smallest first."""
    if quantize == "auto" and QUANTIZATIONS[format]:
        return list(QUANTIZATIONS[format])
    if quantize and quantize not in QUANTIZATIONS[format]:
        raise Refused("--quantize takes f16 or q8_0, with --format gguf. llama-quantize makes the others from f16.")
    return [quantize]
