"""A plan without data is that of the run which was asked for, on rows of the lengths that it says it assumed."""

import json
import random

import games
import losses
import pytest
import tiny

import sapwood
from bench.shapes import SHAPES, llama
from sapwood._cli import tables

STEPS = 2
RUN = {"steps": STEPS, "lora.rank": 16, "compile": True}
TEACHER = "Llama-8B"
REWARD_MODEL = "reward-model"
ONE_B = llama(2048, 8192, 16, 32, 8, 128256)
CONFIGS = {
    "Llama-1B": ONE_B,
    TEACHER: SHAPES[TEACHER],
    REWARD_MODEL: ONE_B | {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "reward"}},
}
GRPO = {"grpo.rewards": "final_number"}
# The form of each objective's rows, and its settings.
CASES = {
    "sft": ("chat", {}),
    "pretraining": ("text", {"init": "random", "lora": None}),
    "dpo": ("pair", {"objective": "dpo"}),
    "ipo": ("pair", {"dpo.loss": "ipo", "batch.share_prefixes": False}),
    "simpo": ("pair", {"dpo.loss": "simpo"}),
    "orpo": ("pair", {"dpo.loss": "orpo"}),
    "kto": ("labelled", {"objective": "kto"}),
    "grpo": ("prompt", GRPO),
    "grpo-kl-iterations": ("prompt", GRPO | {"grpo.beta": 0.04, "grpo.iterations": 2, "lora": None}),
    "grpo-reward-model": ("prompt", {"grpo.rewards": REWARD_MODEL}),
    "grpo-environment": ("prompt", {"grpo.environment": games.ENVIRONMENT, "grpo.refill": True}),
    "grpo-agent": ("prompt", {"grpo.agent": games.AGENT}),
    "grpo-staleness": ("prompt", GRPO | {"grpo.staleness": 2}),
    "grpo-server": ("prompt", GRPO | {"grpo.server": "http://127.0.0.1:8000"}),
    "distill": ("chat", {"distill.teacher": TEACHER}),
    "distill-on-policy": ("prompt", {"distill.teacher": TEACHER, "distill.on_policy": True}),
    "reward": ("pair", {"head": "reward"}),
    "classify": ("class", {"head": "classify", "data.prompt": "{text}", "data.response": "{label}"}),
    "custom": ("chat", {"loss": f"{losses.__file__}:cross_entropy"}),
    "retain": ("chat", {"retain": 0.5, "data.max_length": 128}),
    "qat": ("chat", {"qat": "q4_0"}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder of models that have a config and a tokenizer, and no weights."""
    folder = tmp_path_factory.mktemp("shapes")
    for name, config in CONFIGS.items():
        tiny.tokenizer().save_pretrained(folder / name)
        (folder / name / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    return folder


@pytest.fixture
def plan(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return lambda *settings, gpu="H100": sapwood.plan("Llama-1B", RUN, *settings, gpu=gpu)


def rows_of(form, lengths):
    """Returns the rows of a run that have these numbers of tokens, by name. A digit is one token."""
    generator = random.Random(0)
    tokenizer = tiny.tokenizer()
    empty_turn = [{"role": "user", "content": ""}]
    frame = len(tokenizer.encode(tokenizer.apply_chat_template(empty_turn, add_generation_prompt=True, tokenize=False)))
    ending = len(tokenizer.encode("<|im_end|>\n"))

    def digits(count):
        return "".join(generator.choices("0123456789", k=count))

    def prompt(tokens):
        return [{"role": "user", "content": digits(tokens - frame)}]

    def reply(tokens):
        return [{"role": "assistant", "content": digits(tokens - ending)}]

    def row(number):
        match form:
            case "text":
                return {"text": digits(lengths["example"] - 1)}
            case "class":
                return {"text": digits(lengths["example"] - 1), "label": str(number % 2)}
            case "chat":
                return {"messages": prompt(frame + 1) + reply(lengths["example"] - frame - 1)}
            case "prompt":
                return {"prompt": prompt(lengths["prompt"]), "answer": "1", "secret": "oak"}
            case "pair":
                sides = {"chosen": reply(lengths["reply"]), "rejected": reply(lengths["reply"])}
                return {"prompt": prompt(lengths["prompt"])} | sides
        return {"prompt": prompt(lengths["prompt"]), "completion": reply(lengths["reply"]), "label": number % 2 == 0}

    return [row(number) for number in range(16 * STEPS)]


def lengths_in(plan):
    return {entry["name"]: entry["tokens"] for entry in plan["assumed"]}


@pytest.mark.parametrize("case", tiny.slow_but(CASES, "sft", "dpo", "kto", "grpo", "distill-on-policy"))
def test_the_plan_without_data_is_near_the_plan_with_rows_of_the_assumed_lengths(plan, case):
    form, settings = CASES[case]
    assumed = plan(settings)
    real = plan(settings, {"data.train": rows_of(form, lengths_in(assumed))})
    assert (assumed["has_data"], real["has_data"]) == (False, True)
    assert assumed["objective"] == real["objective"]
    assert assumed["seconds"] == pytest.approx(real["seconds"], rel=0.15)
    assert assumed["peak_memory_bytes"] == pytest.approx(real["peak_memory_bytes"], rel=0.15)
    assert assumed["memory_bytes"]["weights"] == pytest.approx(real["memory_bytes"]["weights"], rel=0.001)


def test_passes_without_a_gradient_take_their_share_of_the_flops(plan):
    """A forward pass is a third of a step. A copy or a teacher isn't compiled, so it takes up to twice that."""

    def seconds(*settings):
        result = plan({"lora": None, "memory.recompute": "none", "batch.micro_tokens": 4096}, *settings)
        return result["seconds"][0] * (1 - (result["sampling"] or {}).get("time_share", 0))

    assert seconds("objective=dpo") / seconds("dpo.loss=simpo") == pytest.approx(4 / 3)
    grpo = seconds(GRPO)
    assert seconds(GRPO, "grpo.iterations=3") / grpo == pytest.approx(3 + 1 / 3)
    assert 1 / 3 < seconds(GRPO, "grpo.beta=0.1") / grpo - 1 < 2 / 3
    sft = seconds()
    assert 4 / 3 < seconds({"distill.teacher": TEACHER}) / sft - 1 < 10 / 3  # it has five times the FLOPs
    # A reward model of 1.2e9 weights takes two FLOPs with each, for every token of 128 episodes.
    at_peak = STEPS * 128 * 2048 * 2 * 1.24e9 / 989e12
    assert at_peak < seconds({"grpo.rewards": REWARD_MODEL}) - grpo < 2 * at_peak


def test_the_reference_scores_a_pair_once_however_often_it_is_trained_on(plan):
    data = {"data.train": rows_of("pair", {"prompt": 100, "reply": 100}), "lora": None, "steps": 4 * STEPS}
    with_reference = plan(data)["seconds"][0]
    assert with_reference / plan(data, "dpo.loss=simpo")["seconds"][0] == pytest.approx(1 + 1 / 3 / 4)


def test_the_assumed_lengths_are_printed_with_the_settings_that_change_them(plan, capsys):
    result = plan(GRPO, "data.max_length=1000", "sampling.max_new_tokens=300")
    assert result["assumed"] == [
        {"name": "prompt", "tokens": 700, "setting": "data.max_length"},
        {"name": "reply", "tokens": 300, "setting": "sampling.max_new_tokens"},
    ]
    tables.plan(result)
    assert "reply: 300 tokens (sampling.max_new_tokens)" in capsys.readouterr().out
    capped = plan(GRPO, "data.max_length=1000", "sampling.max_new_tokens=4000")
    assert capped["assumed"][1] == {"name": "reply", "tokens": 744, "setting": "data.max_length"}


def test_a_teacher_and_retain_are_planned_from_configs_alone(tmp_path):
    for name in ("Llama-1B", TEACHER):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(CONFIGS[name]))
    alone = sapwood.plan(tmp_path / "Llama-1B", gpu="H100")
    taught = sapwood.plan(tmp_path / "Llama-1B", {"distill.teacher": tmp_path / TEACHER, "retain": 0.5}, gpu="H100")
    assert taught["memory_bytes"]["weights"] - alone["memory_bytes"]["weights"] == 2 * 8_030_261_248


def test_settings_that_contradict_the_objective_are_refused_without_data_too(plan):
    with pytest.raises(sapwood.Refused, match=r"objective=grpo needs grpo\.rewards"):
        plan("objective=grpo")
    with pytest.raises(sapwood.Refused, match="contradicts"):
        plan(GRPO, "objective=dpo")
