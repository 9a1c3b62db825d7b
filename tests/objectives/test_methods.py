"""Every method in every layout, in `verify`, and from start to result."""

import json
import math
from functools import cache

import matrix
import methods
import pytest
import tiny
from matrix import whole
from reference import errors

import sapwood
from sapwood._training.runner import ModelRunner

TRAINED = {"all": None, "lora": {"rank": 3, "dropout": 0.1}, "nf4": {"rank": 3, "quantize": "nf4"}}
CASES = {
    "-".join(map(str, case.values())): case
    for case in matrix.every_pair(
        {
            "method": methods.NAMES,
            "layout": [(1, 2, 1, 1), (1, 1, 2, 1), (1, 1, 1, 2), (1, 1, 1, 1, 2)],
            "trained": list(TRAINED),
            "recompute": ["none", "selective", "full"],
            "micro_tokens": [24, 4096],
            "retain": [0, 0.7],
        },
        is_allowed=lambda case: not (case["retain"] and case["method"] in ("reward", "classify")),
    )
}
REPLAYED = matrix.every_pair(
    {
        "layout": [(1, 2, 1, 1), (1, 1, 2, 1), (1, 1, 1, 2), (1, 1, 1, 1, 2), (1, 2, 1, 1, 1, 2)],
        "family": ["mixtral", "glm4-moe"],  # tensor parallelism splits only the first one's experts
        "trained": ["all", "lora"],
        "recompute": ["none", "full"],
        "micro_tokens": [48, 4096],
        "retain": [0, 0.7],
        "mlp_chunk": ["none", 32],
        "load_balance": [0, 0.1],
    },
    is_allowed=lambda case: not (case["load_balance"] and (case["family"], case["trained"]) == ("glm4-moe", "lora")),
)
ALL_WEIGHTS = {"trained": "all", "retain": 0, "micro_tokens": 4096}
REPLAYED += [ALL_WEIGHTS | {"layout": (1, 1, 2, 1), "family": "gemma4-moe", "recompute": "selective"}]
REPLAYED += [ALL_WEIGHTS | {"layout": (1, 1, 1, 2), "family": "mixtral", "recompute": "full", "compile": True}]
CASES |= {"-".join(map(str, ["replay", *case.values()])): case | {"method": "replay"} for case in REPLAYED}


@pytest.fixture(scope="module")
def teacher(models):
    return models("gemma2", hidden_size=48)


@pytest.fixture
def method(job, teacher, tmp_path):
    return lambda name: job | methods.settings(name, tmp_path, teacher)


@pytest.fixture(scope="module")
def results(models, teacher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")

    def settings(case):
        return methods.settings(case["method"], folder, teacher) | {
            "model": str(models(case.get("family", "llama"))),
            "lora": TRAINED[case["trained"]],
            "steps": 2,
            "retain": case["retain"],
            "memory.recompute": case.get("recompute", "none"),
            "memory.mlp_chunk": case.get("mlp_chunk", "auto"),
            "load_balance": case.get("load_balance", 0),
            "compile": case.get("compile", False),
            "batch": {"examples": 3, "micro_tokens": case.get("micro_tokens", 64)},
            "optimizer": {"eps": 1e-3},
            "precision": "fp32",
        }

    @cache
    def on_two_ranks():
        return matrix.launch(folder, 2, {name: (case["layout"], settings(case)) for name, case in CASES.items()})

    def results(name):
        ranks, done = on_two_ranks()
        assert done.returncode == 0, done.stderr[-6000:]
        mesh = matrix.alone()
        decisive = ("method", "family", "trained", "retain", "load_balance")
        alone = {key: value for key, value in CASES[name].items() if key in decisive}
        return matrix.run_case(mesh.world, mesh, settings(alone)), [rank[name] for rank in ranks]

    return results


@pytest.mark.slow
@pytest.mark.xdist_group("methods")
@pytest.mark.parametrize("name", CASES)
def test_a_method_gives_one_processs_gradient_with_every_option(results, name):
    alone, ranks = results(name)
    for index, step in enumerate(alone["steps"]):
        found = whole([rank["steps"][index]["gradients"] for rank in ranks])
        assert max(errors(found, whole([step["gradients"]])).values()) <= 1e-4
        assert ranks[0]["steps"][index]["loss"] == pytest.approx(step["loss"], abs=1e-5)
        assert ranks[0]["steps"][index].get("retain_kl", 0) == pytest.approx(step.get("retain_kl", 0), rel=1e-5)
        assert ranks[0]["steps"][index].get("reward") == step.get("reward")


@pytest.mark.parametrize("lora", [None, {"rank": 2, "dropout": 0.1}], ids=["all", "lora"])
@pytest.mark.parametrize("name", methods.NAMES)
def test_a_method_verifies_and_a_gradient_that_is_off_does_not(method, monkeypatch, name, lora):
    result = sapwood.verify(method(name), lora=lora)
    assert result["ok"] and result["gradient_error"] < 1e-4, result
    if lora:
        return
    forward_backward = ModelRunner.forward_backward

    def faulty(self, *arguments):
        result = forward_backward(self, *arguments)
        self.weights["model.layers.0.mlp.up_proj.weight"].grad.mul_(0.9)
        return result

    monkeypatch.setattr(ModelRunner, "forward_backward", faulty)
    assert not sapwood.verify(method(name))["ok"]


@pytest.mark.parametrize("name", tiny.slow_but(methods.NAMES, "grpo", "classify"))
def test_a_method_trains_evaluates_goes_on_and_is_reported(method, tmp_path, capsys, name):
    job = method(name) | {"data.eval": 0.3, "lora": {"rank": 2}, "schedule": {"name": "constant", "warmup": 0}}
    if name == "environment":  # a run that has finished has no steps in flight, so extending it gives other samples
        job |= {"grpo": job["grpo"] | {"staleness": 0}}
    whole_run = sapwood.train(job, output=tmp_path / "whole")
    sapwood.train(job, steps=1)
    assert "Warning" not in capsys.readouterr().err
    result, key = sapwood.train(job), "eval_reward" if "grpo" in job else "eval_loss"
    assert (result["loss"], result[key]) == (whole_run["loss"], whole_run[key]) and math.isfinite(result[key])
    assert sapwood.plan(job)["fits"] and sapwood.data(job, show=1)["shown"]
    assert "Curves" in sapwood.report(job["output"]).read_text()
    if name != "on-policy":  # whose rows have no replies
        found = sapwood.eval(job["output"], trust_code=True, predictions=tmp_path / "found.jsonl")
        assert json.loads(json.dumps(found))["examples"] == sapwood.data(job)["eval_examples"]["eval"] > 0
        if name in ("grpo", "gspo-kl", "reward", "classify"):
            assert found[key.removeprefix("eval_")] == pytest.approx(result[key], rel=1e-4)


def test_the_plan_counts_the_second_model(method, models):
    def weights(settings):
        return sapwood.plan(settings)["memory_bytes"]["weights"]

    plain, teacher = weights(method("grpo")), method("distill")["distill"]["teacher"]
    assert weights(method("gspo-kl")) == weights(method("kto")) == 2 * plain
    assert weights(method("distill")) == plain + 4 * sapwood.plan(teacher)["parameters"]
    assert sapwood.plan(method("grpo"))["sampling"]["rows"] == 12


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("grpo", {"head": "reward"}, "a run takes one"),
        ("grpo", {"sampling": {"temperature": 0}}, "would learn nothing"),
        ("grpo", {"objective": "sft"}, "contradicts grpo.rewards"),
        ("grpo", {"grpo": {"rewards": "exact_match"}}, "needs each row's answer"),
        ("grpo", {"grpo": {"rewards": "final_numbr"}}, 'did you mean "final_number"'),
        ("grpo", {"grpo.tools": f"{methods.REWARDS}:fell"}, "no place for tools"),
        ("grpo", {"grpo.tools": methods.EVEN}, "can't be described"),
        ("kto", {"objective": "sft", "kto": None}, "labelled false too"),
        ("kto", {"batch.examples": 1}, "Raise batch.examples"),
        ("distill", {"distill": None, "head": "reward"}, "learns from preference pairs"),
        ("classify", {"data.response": "knd"}, 'did you mean "kind"'),
    ],
)
def test_what_a_method_cannot_honour_is_refused(method, name, more, message):
    with pytest.raises(sapwood.Refused, match=message):
        sapwood.train(method(name), more)
