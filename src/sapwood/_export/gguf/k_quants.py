"""Makes K-quants with llama.cpp's own programs, from an unquantized GGUF file.

An importance matrix holds the mean square of each input of each layer, over some text. The quantizer then spends its
precision on the weights that meet large inputs.
"""

import re
from collections import Counter
from pathlib import Path

import gguf
import torch

from sapwood import _files
from sapwood._console import say
from sapwood._errors import SapwoodError
from sapwood._export.gguf.programs import run_program

_K_BLOCK = 256
# The programs run in these files' folder and get bare names, since they write what they are given into the metadata.
_TEXT_NAME = "training-rows.txt"
_MATRIX_NAME = "imatrix.gguf"


def write_importance_matrix(model: Path, text: str, chunk_tokens: int) -> None:
    """Writes beside a GGUF file its importance matrix on `text`, which must fill at least two chunks."""
    _files.write_text(model.with_name(_TEXT_NAME), text)
    files = ["--model", model.name, "--file", _TEXT_NAME, "--output", _MATRIX_NAME]
    sizes = ["--ctx-size", chunk_tokens, "--batch-size", chunk_tokens, "--threads", torch.get_num_threads()]
    run_program("llama-imatrix", [*files, *sizes, "--parse-special", "--no-escape", "--no-ppl"], model.parent)


def write_k_quant(model: Path, file: Path, quantization: str) -> None:
    """Quantizes the GGUF file `model` into `file`, with the importance matrix that is beside it, if there is one."""
    options = ["--imatrix", _MATRIX_NAME] if model.with_name(_MATRIX_NAME).exists() else []
    arguments = [*options, model.name, file.absolute(), quantization.upper(), torch.get_num_threads()]
    run_program("llama-quantize", arguments, model.parent)


def k_quant_bytes(model: Path, quantization: str) -> float:
    """Returns the size that the tensors of a GGUF file would have in a K-quant, or 0 if llama.cpp doesn't say."""
    try:
        output = run_program("llama-quantize", ["--dry-run", model.name, quantization.upper()], model.parent)
    except SapwoodError:  # older builds have no dry run
        return 0
    size = re.search(r"quant size\s*=\s*([\d.]+) MiB", output)
    return float(size[1]) * 2**20 if size else 0


def report_fallbacks(file: Path, quantization: str) -> str | None:
    """Says which of a K-quant file's weights llama.cpp put in other types, and returns that in a few words."""
    weights_by_type: Counter[str] = Counter()
    widths = set()
    matrices = [tensor for tensor in gguf.GGUFReader(file).tensors if tensor.tensor_type.name != "F32"]
    for tensor in matrices:
        width = int(tensor.shape[0])
        if width % _K_BLOCK:
            widths.add(width)
            weights_by_type[tensor.tensor_type.name.lower()] += tensor.n_elements
    if not widths:
        return None
    share = weights_by_type.total() / sum(tensor.n_elements for tensor in matrices)
    fallbacks = f"{share:.0%} of the weights are in {' or '.join(sorted(weights_by_type))}"
    say(
        f"K-quants need rows in multiples of {_K_BLOCK}, and this model has rows of "
        f"{', '.join(map(str, sorted(widths)))}. So in {quantization}, {fallbacks}, which is larger."
    )
    return fallbacks
