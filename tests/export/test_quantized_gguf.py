"""GGUF's quantizations: our own q4_0, and K-quants through llama.cpp's programs."""

import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import psutil
import pytest
import tiny
import torch
from safetensors.torch import load_file

import sapwood
from sapwood._config.load import load
from sapwood._export.gguf import k_quants, writer
from sapwood._export.gguf.programs import run_program
from sapwood._export.quantizations import quantizations_to_try
from sapwood._kernels.block_rounding import Q4_0, Q8_0
from sapwood._results.calibration import calibration_text
from sapwood._results.exporting import exporter_for
from sapwood._setup.datasets import training_data
from sapwood._setup.model_files import ModelFiles

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp isn't installed")
K_WIDTHS = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


def export(run, file, quantize, **options):
    sapwood.export(run, format="gguf", quantize=quantize, to=file, proof=False, **options)
    return gguf.GGUFReader(file)


def install_program(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


def test_q4_0_holds_the_rounded_weights_and_needs_no_llama_cpp(job, tmp_path, monkeypatch):
    run = sapwood.train(job, steps=1)
    monkeypatch.setenv("PATH", str(tmp_path))
    tensors = {tensor.name: tensor for tensor in export(run["output"], tmp_path / "a.gguf", "q4_0").tensors}
    weights = load_file(Path(run["model"], "model.safetensors"))
    for name, source, rounded in [
        ("token_embd", "model.embed_tokens", Q8_0().rounded),
        ("output", "lm_head", Q8_0().rounded),
        ("blk.1.ffn_up", "model.layers.1.mlp.up_proj", Q4_0().rounded),
        ("blk.1.ffn_down", "model.layers.1.mlp.down_proj", lambda weight: weight.half().float()),  # 48 wide
    ]:
        tensor = tensors[f"{name}.weight"]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        assert torch.equal(values, rounded(weights[f"{source}.weight"]))

    with pytest.raises(sapwood.Refused, match="q6_k needs llama-quantize, which isn't on the PATH"):
        export(run["output"], tmp_path / "b.gguf", "q6_k")
    assert quantizations_to_try("gguf", "auto") == ["q4_0", "q8_0", None]


@pytest.mark.parametrize(
    ("format", "quantize", "said"),
    [("hf", "q4_0", "needs --format gguf"), ("gguf", "q4_km", 'q4_k_m"\\?'), ("peft", "int4", "An adapter can't")],
)
def test_a_quantization_that_the_format_lacks_is_refused(format, quantize, said):
    with pytest.raises(sapwood.Refused, match=said):
        quantizations_to_try(format, quantize)


def test_the_importance_matrix_is_computed_on_rows_as_they_were_trained(job, tmp_path):
    tokenizer = tiny.tokenizer()

    def text_of(rows):
        files = ModelFiles(load([job], {"data.train": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))}))
        return calibration_text(training_data(files), files.template.tokenizer, seed=0)

    def as_trained(row):
        return tokenizer.apply_chat_template(row["messages"], tokenize=False).rstrip()

    few = tiny.chats(3)
    text, num_rows = text_of(few)
    assert num_rows == 3 and all(as_trained(row) in text for row in few)
    assert len(tokenizer.encode(text)) >= 1024  # the two chunks that llama.cpp needs

    many = tiny.chats(2000)
    text, num_rows = text_of(many)
    assert len(tokenizer.encode(text)) < 16_600
    assert sum(as_trained(row) in text for row in many[1000:]) == pytest.approx(num_rows / 2, rel=0.25)


@needs_llama_cpp
def test_a_k_quant_uses_the_rows_and_names_none_of_them(job, models, tmp_path, capsys):
    rows = tiny.write_jsonl(tmp_path / "secret-rows.jsonl", tiny.chats(8))
    settings = {"data.train": str(rows), "data.cache": str(tmp_path / "cache"), "lora.rank": 2}
    run = sapwood.train(job, settings, model=models("llama", **K_WIDTHS), steps=1)["output"]
    with_matrix = export(run, tmp_path / "a.gguf", "q4_k_m")
    assert {tensor.tensor_type.name for tensor in with_matrix.tensors} == {"F32", "Q4_K", "Q6_K"}
    assert with_matrix.fields["quantize.imatrix.entries_count"].contents() == 7
    content = (tmp_path / "a.gguf").read_bytes()
    assert not any(text.encode() in content for text in ("secret", tmp_path.name, "scratch"))
    assert not list((tmp_path / "cache").glob(".scratch*")) and "multiples of 256" not in capsys.readouterr().err

    rows.unlink()
    without = export(run, tmp_path / "b.gguf", "q4_k_m")
    assert "without an importance matrix" in capsys.readouterr().err
    assert "quantize.imatrix.file" not in without.fields
    assert any((a.data != b.data).any() for a, b in zip(with_matrix.tensors, without.tensors, strict=True))


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [K_WIDTHS | {"vocab_size": 8192}, {"hidden_size": 160, "intermediate_size": 576}], ids=["wide", "narrow"]
)
def test_auto_goes_by_real_sizes_and_prepares_once(job, models, tmp_path, monkeypatch, capsys, changes):
    run = Path(sapwood.train(job, model=models("llama", **changes), steps=1)["output"])
    calls = []
    write, write_matrix = writer.GGUFModel.write, k_quants.write_importance_matrix
    monkeypatch.setattr(writer.GGUFModel, "write", lambda *args: calls.append(args[-1]) or write(*args))
    monkeypatch.setattr(
        k_quants, "write_importance_matrix", lambda *args: calls.append("matrix") or write_matrix(*args)
    )
    sizes = []
    with exporter_for(load([run]), run, "gguf", None) as exporter:
        candidates = exporter.smallest_first(quantizations_to_try("gguf", "auto"))
        for quantize in candidates:
            (folder := tmp_path / str(quantize)).mkdir()
            sizes.append(sum(tensor.n_bytes for tensor in gguf.GGUFReader(exporter.write(folder, quantize)).tensors))
    assert sizes == sorted(sizes) and len(sizes) == 6
    assert sorted(calls) == ["f16", "matrix", "q4_0", "q8_0"]
    is_wide = "vocab_size" in changes
    assert candidates[0] == ("q4_k_m" if is_wide else "q4_0")
    assert ("this model has rows of 160, 576" in capsys.readouterr().err) != is_wide


def test_a_runs_transform_isnt_run_for_the_matrix_without_trust(job, tmp_path):
    (tmp_path / "change.py").write_text("def keep(row):\n    return row\n")
    run = sapwood.train(job, {"data.transform": f"{tmp_path}/change.py:keep"}, steps=1)["output"]
    with pytest.raises(sapwood.Refused, match="--trust-code"):
        export(run, tmp_path / "a.gguf", "Q4_K_M")


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo loading; echo 'load: error: bad magic' >&2; echo 'failed again'; exit 1", "load: error: bad magic"),
        ("kill -9 $$", "it was ended by signal 9."),
    ],
)
def test_a_programs_failure_is_one_line(tmp_path, monkeypatch, script, said):
    install_program(tmp_path, "llama-quantize", script)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(sapwood.SapwoodError) as failure:
        run_program("llama-quantize", [], tmp_path)
    assert str(failure.value) == f"llama-quantize failed: {said}"


def test_a_program_dies_with_a_command_that_is_killed(tmp_path):
    os.mkfifo(tmp_path / "alive")
    install_program(tmp_path, "llama-imatrix", "exec >alive; echo $$; exec sleep 60")
    code = "from sapwood._export.gguf.programs import run_program; run_program('llama-imatrix', [], '.')"
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, env=environment)
    with command, (tmp_path / "alive").open() as pipe:
        assert psutil.pid_exists(int(pipe.readline()))
        command.kill()
        assert select.select([pipe], [], [], 30)[0] and not pipe.read()  # its end of the pipe has closed
