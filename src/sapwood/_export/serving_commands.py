"""Writes the commands with which a model card says how to serve its model."""

from pathlib import Path
from shlex import quote

from sapwood._models.files.pretrained import PretrainedModel


def gguf_commands(file: Path) -> str:
    """Returns the commands that serve a GGUF file, from its folder."""
    return f"llama-server -m {quote(file.name)} --jinja\nollama create NAME -f Modelfile\n"


def folder_commands(base: PretrainedModel, suits_vllm: bool, needs_fp32: bool) -> str:
    """Returns the commands that serve a model's or an adapter's folder, from within it."""
    lines = []
    if suits_vllm:
        options = {
            "--runner pooling": base.labels,
            "--dtype float32": needs_fp32,
            "--trust-remote-code": base.runs_code,
        }
        lines.append(" ".join(["vllm serve .", *(option for option, is_needed in options.items() if is_needed)]))
    if not base.labels:
        lines.append("sapwood serve . trust_remote_code=true" if base.runs_code else "sapwood serve .")
    return "".join(f"{line}\n" for line in lines)
