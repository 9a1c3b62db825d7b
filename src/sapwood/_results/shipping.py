"""Makes the export that `sapwood export` asks for, and proves it before it is put in its place."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sapwood import _files
from sapwood._config.load import load
from sapwood._config.schema import Config
from sapwood._console import say, size, warn
from sapwood._errors import Refused, did_you_mean, require_extra
from sapwood._evaluation.proof import Proof
from sapwood._export.folders import exporting, refuse_unless_free
from sapwood._export.quantizations import QUANTIZATIONS, quantizations_to_try
from sapwood._results.exporting import explaining_write_errors, exporter_for
from sapwood._results.proving import Prover
from sapwood._results.weights import Step
from sapwood._results.writing import GGUF_NAME, Exporter, exporting_gguf_file


@dataclass(frozen=True)
class ExportRequest:
    """The options of `sapwood export`, apart from its destination."""

    format: str
    step: Step = None
    quantize: str | None = None
    proves: bool = True
    trusts_code: bool = False  # whether the proof may run `data.transform`


@dataclass(frozen=True)
class Shipped:
    """What an export came to."""

    quantize: str | None
    proof: Proof | None  # None for one that has the very weights that `eval` scores


def export_run(config: Config, folder: Path, request: ExportRequest, to: Path) -> Shipped:
    """Writes the result of the run in `folder`, or one of its checkpoints, at `to`."""
    _check_request(config, folder, request.format, to)
    candidates = quantizations_to_try(request.format, request.quantize)
    is_one_file = to.suffix.lower() == ".gguf"
    with (
        exporter_for(config, folder, request.format, request.step) as exporter,
        explaining_write_errors(to),
        exporting_gguf_file(to) if is_one_file else exporting(to) as draft,
    ):
        gguf_name = to.name if is_one_file else GGUF_NAME
        if request.quantize == "auto":
            shipped = _write_smallest_sound(
                exporter, _prover_for_auto(config, folder, request), candidates, draft, gguf_name
            )
        else:
            exported = exporter.write(draft, request.quantize, gguf_name)
            shipped = Shipped(request.quantize, _proof_of(exported, config, folder, request))
        exporter.write_card(draft, shipped.quantize, shipped.proof.for_card() if shipped.proof else None)
    if shipped.proof:
        (say if shipped.proof.is_sound else warn)(shipped.proof.verdict)
        _log_in_run(shipped.proof, exporter, shipped.quantize)
    return shipped


def _proof_of(exported: Path, config: Config, folder: Path, request: ExportRequest) -> Proof | None:
    """Returns an export's proof, which may only say why there is none. An export that rounds nothing gets None."""
    run_settings = load([folder]).export
    is_scored_model = run_settings.merge and config.export.dtype == run_settings.dtype
    is_exact = request.format == "peft" or (
        request.format == "hf" and (is_scored_model or config.export.dtype == "fp32")
    )
    if is_exact and not request.quantize:
        return None
    if not request.proves:
        return Proof(why_not="--no-proof was given.")
    try:
        prover = Prover(config, folder, request.step, request.format, request.quantize, request.trusts_code)
    except Refused as refusal:
        return Proof(why_not=str(refusal))
    return prover.prove(exported)


def _prover_for_auto(config: Config, folder: Path, request: ExportRequest) -> Prover:
    if not request.proves:
        raise Refused("--quantize auto chooses by the proof, so it can't go with --no-proof.")
    try:
        return Prover(config, folder, request.step, request.format, request.quantize, request.trusts_code)
    except Refused as refusal:
        raise Refused(f"--quantize auto chooses by the proof, and there can be none: {refusal}") from None


def _write_smallest_sound(
    exporter: Exporter, prover: Prover, candidates: list[str | None], draft: Path, gguf_name: str
) -> Shipped:
    """Leaves in `draft` the smallest quantization that isn't measurably worse, or else the unquantized model."""
    for quantize in exporter.smallest_first(candidates):
        for leftover in draft.iterdir():
            _files.delete(leftover)
        proof = prover.prove(exporter.write(draft, quantize, gguf_name))
        if proof.why_unproven:
            raise Refused(f"--quantize auto chooses by the proof, and there can be none: {proof.why_unproven}")
        finding = "is measurably worse" if proof.worse_scores else "isn't measurably worse"
        name = quantize or "The unquantized model"
        say(f"{name} ({size(_files.bytes_in(draft))}) {finding}, and gives {proof.agreement:.0%} of the run's replies.")
        if not proof.worse_scores:
            break
    return Shipped(quantize, proof)


def _log_in_run(proof: Proof, exporter: Exporter, quantize: str | None) -> None:
    """Keeps a proof among the run's evaluations, for its report. A run that is read-only does without."""
    if not proof.engine:
        return
    export = f"{exporter.format} {quantize or ''}".strip()
    entry = {"step": exporter.step, "settings": [], "export": export, "examples": proof.rows, "verdict": proof.verdict}
    with suppress(OSError):
        exporter.run.log_evaluation(
            entry | proof.scores | {"agreement": proof.agreement, "differences": proof.differences}
        )


def _check_request(config: Config, folder: Path, format: str, to: Path) -> None:
    """Refuses an export whose format, place or settings don't suit the run or each other."""
    formats = sorted(QUANTIZATIONS)
    if format not in formats:
        raise Refused(f'The format "{format}"{did_you_mean(format, formats)} isn\'t one of hf, peft, gguf.')
    if format == "peft" and not config.lora:
        raise Refused(f"{folder} trained all weights, so it has no adapter. Use --format hf.")
    if format == "gguf":
        require_extra("gguf", "GGUF")
    refuse_unless_free(to)
    if to.suffix.lower() == ".gguf" and format != "gguf":
        raise Refused(f"{to} would be a folder in the format {format}. Add --format gguf, or name it otherwise.")
    if config.lora != load([folder]).lora:
        raise Refused("lora can't be changed once a run is trained.")
