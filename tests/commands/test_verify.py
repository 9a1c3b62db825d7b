"""`verify` passes what is right, and fails for a fault planted in any precision and objective."""

import json
import sys

import pytest
import tiny

import sapwood
from sapwood._cli.app import main
from sapwood._kernels import fp8, grouped_fp8, pointwise
from sapwood._objectives.dpo import DPO
from sapwood._setup import gradient_check
from sapwood._training.runner import ModelRunner

PRECISIONS = ["fp32", "fp16", "bf16", "fp8", "fp8_rowwise"]
OBJECTIVES = ["sft", "sigmoid", "ipo", "simpo"]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", tiny.pairs(8))


@pytest.fixture
def run_verify(job, pairs, monkeypatch, capsys):
    """The command's exit status and what it printed."""

    def run(objective, **more):
        settings = job | more | ({} if objective == "sft" else {"data.train": str(pairs), "dpo.loss": objective})
        monkeypatch.setattr(sys, "argv", ["sapwood", *tiny.command("verify", settings)[3:]])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, capsys.readouterr().out

    return run


def plant_factor(patch, name, factor, precision=None):
    right = ModelRunner.forward_backward

    def wrong(runner, *arguments):
        result = right(runner, *arguments)
        runner.weights[name].grad *= factor if precision in (None, runner.plan.precision) else 1
        return result

    patch.setattr(ModelRunner, "forward_backward", wrong)


@pytest.mark.parametrize("objective", tiny.slow_but(OBJECTIVES, "sft", "sigmoid"))
@pytest.mark.parametrize("precision", tiny.slow_but(PRECISIONS, "bf16"))
def test_a_right_run_passes_and_a_shortened_or_lost_gradient_fails(run_verify, monkeypatch, precision, objective):
    assert run_verify(objective, precision=precision)[0] == 0
    for name, factor in ("model.layers.0.self_attn.k_proj.weight", 0.9), ("model.layers.1.input_layernorm.weight", 0):
        with monkeypatch.context() as patch:
            plant_factor(patch, name, factor)
            status, said = run_verify(objective, precision=precision)
        assert status == 1 and f"in {name}" in said, said


@pytest.mark.parametrize("objective", OBJECTIVES[1:])
@pytest.mark.parametrize("precision", tiny.slow_but(PRECISIONS, "fp32"))
def test_a_wrong_beta_fails(run_verify, monkeypatch, precision, objective):
    right = DPO.sums

    def wrong(self, *arguments):
        dpo = self.settings.model_copy(update={"beta": 1.2 * self.settings.beta})
        return right(DPO(self.context, dpo), *arguments)

    monkeypatch.setattr(DPO, "sums", wrong)
    assert run_verify(objective, precision=precision)[0] == 1


@pytest.mark.parametrize(("precision", "factor"), [("fp16", 0.9), ("bf16", 0.9), ("fp8", 0.5)])
def test_a_fault_in_the_low_precision_alone_fails(job, monkeypatch, precision, factor):
    plant_factor(monkeypatch, "model.layers.0.mlp.up_proj.weight", factor, precision)
    checks = sapwood.verify(job, precision=precision)["checks"]
    assert [name for name, found in checks.items() if not found["ok"]] == ["the step"]


def test_a_loss_that_is_right_only_at_a_zero_margin_fails(run_verify, monkeypatch):
    """This one has the sigmoid loss's value and slope there."""
    monkeypatch.setattr("torch.nn.functional.logsigmoid", lambda margin: margin / 2 - 0.69314718)
    assert run_verify("sigmoid", precision="bf16")[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "method", "lora"),
    [(fp8.FP8, "grad_weight", {}), (fp8.FP8, "grad_input", {}), (fp8.FrozenFP8, "grad_input", {"lora.rank": 4})],
)
@pytest.mark.parametrize("precision", ["fp8", "fp8_rowwise"])
def test_a_small_fault_in_an_fp8_matmul_fails(job, monkeypatch, precision, kind, method, lora):
    right = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *arguments: 0.98 * right(*arguments))
    result = sapwood.verify(job, lora, precision=precision)
    assert not result["ok"] and result["checks"]["the FP8 matmuls"]["scale_error"] == pytest.approx(0.02, abs=2e-3)


def test_a_fault_in_the_experts_fp8_that_the_start_up_check_allows_fails(job, models, monkeypatch):
    right = grouped_fp8._grad_weight
    monkeypatch.setattr(grouped_fp8, "_grad_weight", lambda *arguments: 0.99 * right(*arguments))
    matmuls = sapwood.verify(job, model=models("mixtral"), precision="fp8_rowwise")["checks"]["the FP8 matmuls"]
    assert not matmuls["ok"] and ".experts." in matmuls["worst_scale_tensor"]


@pytest.mark.slow
def test_smollm_passes_in_bf16_and_fp32_and_fails_with_a_shortened_gradient(run_verify, smollm, monkeypatch):
    assert run_verify("sft", model=smollm, precision="bf16", **{"batch.examples": 2})[0] == 0
    plant_factor(monkeypatch, name := "model.layers.3.self_attn.q_proj.lora_A.weight", 0.9)
    status, said = run_verify("sigmoid", model=smollm, **{"lora.rank": 8, "batch.examples": 2})
    assert status == 1 and f"in {name}" in said


@pytest.mark.parametrize(
    "more", [{}, {"lora": {"rank": 2, "dropout": 0.1}}, {"precision": "bf16"}, {"precision": "fp16"}]
)
def test_a_sound_config_verifies(job, more):
    result = sapwood.verify(job, more, memory={"recompute": "selective"})
    assert result["ok"]
    assert (result["gradient_error"] < 1e-5) == ("precision" not in more)


@pytest.mark.slow
def test_a_pipeline_of_divided_experts_verifies(job, models):
    layout = {"devices": 4, "pipeline": 2, "expert": 2}
    result = sapwood.verify(job, model=str(models("gpt-oss")), parallel=layout)
    assert result["ok"] and result["layout"] == "shards 2 x pipeline 2, expert 2"


@pytest.mark.slow
def test_a_layout_verifies_through_the_command(job, tmp_path):
    done = tiny.run("verify", job | {"parallel.tensor": 2, "lora.rank": 2, "precision": "fp16"}, "--json", cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["layout"]) == (0, "tensor 2")
    assert list(tmp_path.iterdir()) == []


def test_a_planted_wrong_gradient_is_named(job, monkeypatch, capsys):
    right, calls = pointwise._RMSNorm.backward, []

    def wrong(ctx, grad):
        grad_x, grad_weight, _ = right(ctx, grad)
        calls.append(1)
        return grad_x, grad_weight * (1.01 if len(calls) == 2 else 1), None

    monkeypatch.setattr(pointwise._RMSNorm, "backward", staticmethod(wrong))
    monkeypatch.setattr(sys, "argv", ["sapwood", *tiny.command("verify", job)[3:]])
    with pytest.raises(SystemExit) as ending:
        main()
    assert ending.value.code == 1
    assert "model.layers.1.post_attention_layernorm.weight" in capsys.readouterr().out


@pytest.mark.parametrize(("most", "said"), [(40_000, "to 2 layers."), (20_000, "2 times narrower")])
def test_a_model_too_large_for_the_reference_is_cut_down(job, models, monkeypatch, capsys, most, said):
    monkeypatch.setattr(gradient_check, "_MAX_PARAMETERS", most)
    result = sapwood.verify(job, model=models("llama", num_hidden_layers=6))
    assert result["ok"] and result["cut_down"]
    assert said in capsys.readouterr().err


@pytest.mark.slow
def test_a_model_that_magnifies_rounding_passes(job, pythia):
    """Its last layers' attention scores are in the tens of thousands."""
    found = sapwood.verify(job, "data.chat_template=basic", model=pythia, lora={"rank": 8})
    assert found["ok"] and 5e-4 < found["direction_error"] < found["gradient_tolerance"] <= 0.04
