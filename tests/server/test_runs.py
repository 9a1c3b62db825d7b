"""Runs are served as they were trained, alone or as adapters on one base, and adapters load while the server runs."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import seeing
import tiny
import torch
from peft import LoraConfig, get_peft_model
from published import user
from safetensors.torch import load_file, save_file
from served import serving
from transformers import AutoModelForCausalLM

import sapwood
from sapwood._models.nn.lora import is_adapter
from sapwood._setup.inference import InferenceSetup

LOAD = "/v1/load_lora_adapter"
UNLOAD = "/v1/unload_lora_adapter"
QUESTIONS = ["oak", "the tall pine grows"]
FP32 = {"device": "cpu", "precision": "fp32"}
LORA = {"lora.rank": 4}
NEW_TOKENS = ["grows near", *(f"<{number}>" for number in range(40))]  # more than the tables have spare rows for


def train(model, output, settings):
    rows = [{"prompt": word, "completion": f"{word} grows"} for word in tiny.WORDS]
    common = {"data.train": rows, "batch.examples": 4, "steps": 2, "optimizer.lr": 3e-2, "sampling.max_new_tokens": 8}
    sapwood.train(FP32, common, settings, model=model, output=output)
    return output


@pytest.fixture(scope="module")
def runs(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(model, folder / "lora", LORA | {"data.system": "the old root", "sampling.temperature": 0.7})
    train(model, folder / "dora", LORA | {"lora.dora": True, "export.merge": False, "new_tokens": NEW_TOKENS})
    train(folder / "lora", folder / "chained", LORA | {"lora.targets": "v_proj", "sampling.choices": ["oak", "ash"]})
    return folder


def predicted(run):
    loaded = sapwood.load(run, FP32, "seed=5", "sampling.max_new_tokens=8")
    return [loaded.predict([[user(question)]])[0]["reply"] for question in QUESTIONS]


def replies(server, name):
    return [server.text(question, model=name, seed=5, max_tokens=8) for question in QUESTIONS]


def assert_served_together_as_predicted(*targets):
    expected = [predicted(target) for target in targets]
    assert len(set(map(tuple, expected))) == len(targets)
    with serving(*targets) as server, ThreadPoolExecutor() as clients:
        assert [entry.id for entry in server.client.models.list()] == [target.name for target in targets]
        assert list(clients.map(lambda target: replies(server, target.name), targets)) == expected
    return server.engine


def test_runs_share_their_base_and_each_answers_as_its_predict(model, runs):
    engine = assert_served_together_as_predicted(runs / "lora", model, runs / "dora")
    base = {weight.data_ptr() for weight in engine.model.parameters()}
    copied = {
        name: [
            key for key, weight in adapted.named_parameters() if weight.data_ptr() not in base and not is_adapter(key)
        ]
        for name, adapted in engine._models.items()
    }
    assert copied == {None: [], "lora": [], "dora": ["model.embed_tokens.weight", "lm_head.weight"]}


def test_a_run_is_the_base_of_those_that_were_built_on_it(runs):
    assert_served_together_as_predicted(runs / "lora", runs / "chained")


def test_a_run_brings_its_system_prompt_and_choices_which_a_request_may_replace(runs):
    with serving(runs / "chained") as server:
        for messages, system in ([], "the old root"), ([{"role": "developer", "content": "fir"}], "fir"):
            response = server.chat([*messages, user("oak")], extra_body={"return_token_ids": True})
            assert tiny.tokenizer().decode(response.prompt_token_ids).startswith(f"<|im_start|>system\n{system}<|")
            assert response.choices[0].message.content in ("oak", "ash")
        assert server.text("oak", response_format={"type": "text"}) not in ("oak", "ash")
    with serving(runs / "lora", sampling={"json_schema": {"enum": ["yew"]}, "max_new_tokens": 99}) as server:
        assert server.text("oak", seed=0) == '"yew"'


@pytest.mark.slow
@pytest.mark.parametrize("family", [*tiny.KINDS, "gpt2", "opt", "seeing"])
def test_every_kind_of_model_shares_its_base(models, tmp_path, family):
    base = tmp_path / "base"
    if family == "seeing":
        seeing.make("qwen3-vl", base)
    else:
        base = models(family)
    assert_served_together_as_predicted(train(base, tmp_path / "run", LORA), base)


@pytest.mark.slow
def test_qlora_runs_share_the_rounded_base_and_continued_adapters_the_first(models, runs, model, tmp_path):
    base = models("llama", hidden_size=64, intermediate_size=128)
    qlora = LORA | {"lora.quantize": "nf4", "optimizer.lr": 3e-3}
    first = train(base, tmp_path / "first", qlora)
    second = train(base, tmp_path / "second", qlora | {"export.merge": False, "seed": 1})
    assert_served_together_as_predicted(first, second)
    assert_served_together_as_predicted(second)
    with pytest.raises(sapwood.Refused, match=r"lora\.quantize|weights of its own"):
        sapwood.serve(first, base, port=0)
    assert_served_together_as_predicted(train(runs / "lora/adapter", tmp_path / "continued", LORA), model)


def test_what_cannot_share_the_base_is_refused_before_weights_load(models, model, runs, tmp_path, monkeypatch):
    changed = shutil.copytree(model, tmp_path / "base")
    run = train(changed, tmp_path / "run", LORA)
    weights = load_file(changed / "model.safetensors")
    save_file({name: 2 * values for name, values in weights.items()}, changed / "model.safetensors")
    monkeypatch.setattr(InferenceSetup, "load", None)
    for targets in (run, changed), (runs / "dora", runs / "chained"):
        with pytest.raises(sapwood.Refused, match=r"can't share the base.*trained on other weights"):
            sapwood.serve(*targets, port=0)
    with pytest.raises(sapwood.Refused, match="weights of its own"):
        sapwood.serve(model, models("qwen3"), port=0)


def test_adapters_are_loaded_replaced_and_unloaded(model, runs):
    torch.manual_seed(0)
    settings = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    peft = get_peft_model(AutoModelForCausalLM.from_pretrained(model), settings)
    peft.save_pretrained(runs / "peft")
    config = runs / "peft/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": True}))
    by_peft = peft.generate(input_ids=torch.tensor([[5, 6, 7]]), max_new_tokens=8, do_sample=False)[0, 3:].tolist()
    expected = {name: predicted(runs / name) for name in ("lora", "dora")}

    with serving(model, allow_adapters=runs) as server:
        assert server.ask(LOAD, {"lora_name": "a", "lora_path": str(runs / "lora")})[0] == 200
        assert replies(server, "a") == expected["lora"]
        assert server.ask(LOAD, {"lora_name": "a", "lora_path": "dora"})[0] == 400
        assert server.ask(LOAD, {"lora_name": model.name, "lora_path": "dora", "load_inplace": True})[0] == 400

        options = {"model": "a", "seed": 5, "max_tokens": 150, "extra_body": {"return_token_ids": True}}
        before = server.complete("oak", **options).choices[0].token_ids
        under_way = server.complete("oak", stream=True, **options)
        assert server.ask(LOAD, {"lora_name": "a", "lora_path": "dora", "load_inplace": True})[0] == 200
        assert [token for chunk in under_way for token in chunk.choices[0].token_ids] == before
        assert replies(server, "a") == expected["dora"]

        assert server.ask(LOAD, {"lora_name": "b", "lora_path": "peft"})[0] == 200
        assert server.complete([5, 6, 7], **options | {"model": "b", "max_tokens": 8}).choices[0].token_ids == by_peft
        assert [server.ask(UNLOAD, {"lora_name": name})[0] for name in ("a", "a", model.name)] == [200, 404, 400]
        with pytest.raises(openai.NotFoundError):
            replies(server, "a")
        assert [entry.id for entry in server.client.models.list()] == [model.name, "b"]
        assert len(server.engine._models) == 2


def test_only_a_sound_adapter_under_the_allowed_folder_is_loaded(model, runs, tmp_path):
    def copy(name, **changes):
        folder = shutil.copytree(runs / "lora/adapter", tmp_path / name)
        config = folder / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return folder / "adapter_model.safetensors"

    def refusal(path):
        status, answer = server.ask(LOAD, {"lora_name": "a", "lora_path": str(path)})
        assert status == 400
        return answer["error"]["message"]

    (tmp_path / "link").symlink_to(runs / "lora")
    (weights := copy("linked-weights")).unlink()
    weights.symlink_to(runs / "lora/adapter/adapter_model.safetensors")
    (weights := copy("pickled")).rename(weights.with_name("adapter_model.bin"))
    copy("cut").write_bytes(b"\0" * 20)
    weights = copy("nan")
    save_file({name: values / 0 for name, values in load_file(weights).items()}, weights)
    copy("other-base", base_model_name_or_path=str(runs / "lora/model"))
    copy("missing-base", base_model_name_or_path=str(runs / "missing"))
    copy("other-rank", r=2)
    with_code = shutil.copytree(runs / "lora", tmp_path / "with-code")
    (code := with_code / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef same(row):\n    return row")
    config = (with_code / "config.yaml").read_text().replace("transform: null", f"transform: {code}:same")
    (with_code / "config.yaml").write_text(config.replace("choices: null", "choices: auto"))

    with serving(model, allow_adapters=tmp_path) as server:
        outside = [runs / "lora", runs / "missing", f"../{runs.name}/lora", "link", "missing", "a\0b", "x" * 999]
        assert len(set(map(refusal, outside))) == 1
        assert "outside" in refusal("linked-weights")
        assert "safetensors" in refusal("pickled")
        assert refusal("cut")
        assert "finite" in refusal("nan")
        assert refusal("other-base") == refusal("missing-base") and "other weights" in refusal("other-base")
        assert "lora_A" in refusal("other-rank")
        assert "training data" in refusal("with-code") and not (tmp_path / "ran").exists()
        assert len(server.client.models.list().data) == 1 and server.text("oak", max_tokens=4)
