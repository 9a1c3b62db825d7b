"""Names the quantizations of each export format, and refuses one that can't be made here."""

from sapwood._console import say
from sapwood._errors import Refused, did_you_mean
from sapwood._export.gguf.programs import INSTALL_ADVICE, find_program

K_QUANTS = ("q4_k_m", "q5_k_m", "q6_k")  # which llama.cpp's programs make
# From the smallest file to the largest, as a rule. `Exporter.smallest_first` has the order for one model.
QUANTIZATIONS = {"gguf": ("q4_0", *K_QUANTS, "q8_0", "f16"), "hf": ("int4", "fp8"), "peft": ()}


def quantizations_to_try(format: str, quantize: str | None) -> list[str | None]:
    """Returns what `--quantize` asks for: one quantization, or None for the unquantized weights.

    For `auto` it returns each that the installed programs can make, and then None.
    """
    if not quantize:
        return [None]
    choices = QUANTIZATIONS[format]
    if not choices:
        raise Refused("An adapter can't be quantized. Use --format hf or gguf, which merge it into its base.")
    missing = next((name for name in ("llama-quantize", "llama-imatrix") if not find_program(name)), None)

    if quantize == "auto":
        left_out = ["f16"]  # None stands for it, unless it would round the training away
        if missing and format == "gguf":
            say(f"K-quants aren't tried, since {missing} isn't on the PATH. {INSTALL_ADVICE}")
            left_out += K_QUANTS
        return [*(name for name in choices if name not in left_out), None]
    if quantize not in choices:
        for other_format, other_choices in QUANTIZATIONS.items():
            if quantize in other_choices:
                raise Refused(f"--quantize {quantize} needs --format {other_format}.")
        hint = did_you_mean(quantize, [*choices, "auto"])
        raise Refused(f'With --format {format}, --quantize takes {", ".join(choices)} or auto, not "{quantize}"{hint}.')
    if missing and quantize in K_QUANTS:
        raise Refused(f"{quantize} needs {missing}, which isn't on the PATH. {INSTALL_ADVICE} q4_0 and q8_0 need none.")
    return [quantize]
