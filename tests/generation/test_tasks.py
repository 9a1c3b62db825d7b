"""`sapwood eval --tasks`, against lm-evaluation-harness's own transformers backend, on tasks that are written here."""

import json
import random
import re
import shutil
import sys
from types import SimpleNamespace

import datasets
import lm_eval.tasks
import numpy as np
import pytest
import tiny
import torch
import yaml
from lm_eval.evaluator import simple_evaluate
from lm_eval.models.huggingface import HFLM
from tokenizers import processors
from transformers import AutoModelForCausalLM

import sapwood
from sapwood._cli import app
from sapwood._config.load import load
from sapwood._errors import Refused
from sapwood._evaluation import task_index
from sapwood._inference import likelihoods
from sapwood._inference.likelihoods import Continuation
from sapwood._models.decoder import Decoder
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_files import ModelFiles

CONTEXT = 48
KINDS = ["choices", "letters", "likelihood", "rolling", "writing"]
ON_TRANSFORMERS = "cohere"
MEAN = {"aggregation": "mean", "higher_is_better": True}


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "datasets")
    for name in "get_git_commit_hash", "add_env_info":  # which start other programs
        monkeypatch.setattr(f"lm_eval.evaluator.{name}", lambda *_: None)


def write_task(folder, name, rows, **definition):
    folder.mkdir(exist_ok=True)
    file = tiny.write_jsonl(folder / f"{name}.jsonl", rows)
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(file)}}, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | source | definition))


def write_choices(folder, name="choices", count=8, **changes):
    generator = random.Random(count)
    rows = []
    for _ in range(count):
        # Among these, one option begins another, two begin alike, and two are the same.
        options = ["old oak", "old oak root", "old ash", tiny.sentence(generator, 3), "old oak"]
        rows.append({"question": tiny.sentence(generator, 12), "options": options, "answer": generator.randrange(4)})
    definition = {
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}:",
        "doc_to_choice": "options",
        "doc_to_target": "answer",
        "metric_list": [{"metric": metric} | MEAN for metric in ("acc", "acc_norm", "acc_mutual_info")],
    }
    write_task(folder, name, rows, **definition | changes)


def write_writing(folder, name="writing", count=8, repeats=1, **options):
    generator = random.Random(0)
    rows = [{"text": tiny.sentence(generator, 20), "target": "oak"} for _ in range(count)]
    definition = {
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "target",
        "generation_kwargs": {"until": ["a", "e", "ir", "\n"], "max_gen_toks": 10, "do_sample": False} | options,
        "metric_list": [{"metric": "exact_match"} | MEAN],
        "repeats": repeats,
    }
    write_task(folder, name, rows, **definition)


def write_every_kind(folder, reference):
    write_choices(folder)
    write_choices(folder, "letters", doc_to_choice=list("ABCD"), target_delimiter="", description="old trees\n")
    write_writing(folder)

    generator = random.Random(1)
    pairs = [
        ("", "oak ash"),
        ("", "<|endoftext|>oak"),
        ("the old ", "oak"),
        ("the\n\n", "elm"),
        ("the bir", "ch tall old root"),
    ]
    pairs += [("<|endoftext|>the", " oak"), ("tall pine " * 60, "old root")]
    for word in tiny.WORDS:
        tokens = torch.tensor([reference.tok_encode(word)])
        pairs.append((word, reference.tok_decode(reference.model(tokens).logits[0, -1].argmax(), False)))
    # lm-eval fails on an ending that merges with its context's last token.
    pairs = [pair for pair in pairs if not pair[0] or reference._encode_pair(*pair)[1]]
    rows = [{"context": context, "ending": ending} for context, ending in pairs]
    definition = {"doc_to_text": "context", "doc_to_target": "ending", "metric_list": [{"metric": "acc"} | MEAN]}
    write_task(folder, "likelihood", rows, output_type="loglikelihood", num_fewshot=0, **definition)

    rows = [{"text": " ".join(generator.choices(tiny.WORDS, k=words))} for words in (1, 9, 60, 130)]
    definition = {"doc_to_text": "", "doc_to_target": "text", "num_fewshot": 0}
    write_task(folder, "rolling", rows, output_type="loglikelihood_rolling", **definition)


def with_bos(model, folder):
    shutil.copytree(model, folder)
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = "<|endoftext|>"
    adds_bos = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.backend_tokenizer.post_processor = adds_bos
    tokenizer.save_pretrained(folder)
    return folder


def hflm(model):
    # Its cache reads the wrong position where two requests have the same tokens, but split them at different places.
    return HFLM(str(model), device="cpu", dtype="float32", batch_size=1, logits_cache=False)


def their_results(reference, names, folder, **options):
    reference.get_model_info = dict  # which would ask the hub
    manager = lm_eval.tasks.TaskManager(include_path=folder, include_defaults=False)
    return simple_evaluate(model=reference, tasks=names, task_manager=manager, **options)


def evaluate(model, tasks, folder, **options):
    return sapwood.eval(model, tasks=tasks, task_path=folder, device="cpu", precision="fp32", **options)


def read_lines(file):
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]]


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list | tuple) else [value]


def about(value, rel):
    return pytest.approx(value, rel=rel) if isinstance(value, float) else value


def assert_same(scores, samples_file, theirs):
    assert scores["tasks"].keys() == theirs["results"].keys()
    for name, expected in theirs["results"].items():
        assert scores["tasks"][name] == {key: about(value, 1e-4) for key, value in expected.items()}
    lines = read_lines(samples_file)
    for name, samples in theirs["samples"].items():
        ours = [line for line in lines if line["task"] == name]
        assert flat([line["arguments"] for line in ours]) == flat([sample["arguments"] for sample in samples])
        expected = flat([sample["resps"] for sample in samples])
        assert flat([line["resps"] for line in ours]) == [about(value, 1e-5) for value in expected]


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(InferenceSetup, "load", lambda *_: pytest.fail("weights were loaded"))


@pytest.mark.parametrize(
    ("family", "has_bos", "chat"),
    [
        ("llama", False, False),
        ("llama", True, True),
        (ON_TRANSFORMERS, True, False),
        pytest.param("gpt2", False, False, marks=pytest.mark.slow),  # which has no position beyond its context
        pytest.param("qwen3.5", True, False, marks=pytest.mark.slow),
    ],
)
def test_every_kind_of_task_scores_as_in_lm_evals_own_backend(models, tmp_path, capsys, family, has_bos, chat):
    model = models(family, max_position_embeddings=CONTEXT * (2 if chat else 1))
    if has_bos:
        model = with_bos(model, tmp_path / "model")
    reference = hflm(model)
    assert reference.tok_encode("oak")[0] == 0 if has_bos else len(reference.tok_encode("oak")) == 1
    write_every_kind(tmp_path / "tasks", reference)
    theirs = their_results(reference, KINDS, tmp_path / "tasks", num_fewshot=2, apply_chat_template=chat)
    capsys.readouterr()

    scores = evaluate(model, KINDS, tmp_path / "tasks", shots=2, chat=chat, predictions=tmp_path / "samples.jsonl")
    assert_same(scores, tmp_path / "samples.jsonl", theirs)
    assert scores["shots"] == theirs["n-shot"]
    assert json.loads(json.dumps(scores, allow_nan=False)) == scores
    assert len({sample["resps"][0][0] for sample in theirs["samples"]["writing"]}) > 1
    assert chat or 0 < scores["tasks"]["likelihood"]["acc,none"] < 1  # some endings are the greedy ones
    messages = capsys.readouterr().err
    assert "was cut off to fit" in messages
    assert "--shots doesn't apply to likelihood and 1 other task" in messages
    assert "it/s" not in messages


def engine_for(model, *settings):
    return InferenceSetup.here(ModelFiles(load([model, "device=cpu", "precision=fp32", *settings]))).engine()


@pytest.mark.parametrize("family", tiny.slow_but(["llama", ON_TRANSFORMERS, "mistral", "qwen3.5"], "llama", "cohere"))
def test_likelihoods_are_transformers_own_over_many_passes_and_waves(models, monkeypatch, family):
    monkeypatch.setattr(likelihoods, "_CONTEXTS_PER_WAVE", 3)
    reference = AutoModelForCausalLM.from_pretrained(models(family))
    generator = random.Random(0)
    prefix = generator.choices(range(3, 300), k=40)
    continuations = []
    for length in (0, 1, 1, 2, 5, 5, 9):
        context = prefix + generator.choices(range(3, 5), k=length)
        greedy = []
        for _ in range(3):
            greedy.append(int(reference(torch.tensor([context + greedy])).logits[0, -1].argmax()))
        endings = [greedy, greedy[:1], [*greedy[:2], 7], [7, *greedy], [7], [8], generator.choices(range(300), k=20)]
        continuations += [Continuation(context, ending) for ending in endings]
    generator.shuffle(continuations)

    engine = engine_for(models(family), "batch.micro_tokens=16" if family != ON_TRANSFORMERS else "seed=0")
    assert (type(engine).__name__ == "PaddedEngine") == (family == ON_TRANSFORMERS)
    results = likelihoods.likelihoods(engine, continuations)
    for (context, tokens), result in zip(continuations, results, strict=True):
        log_probs = reference(torch.tensor([context + tokens])).logits[0, len(context) - 1 : -1].log_softmax(1)
        assert result.log_prob == pytest.approx(log_probs[range(len(tokens)), tokens].sum().item(), rel=1e-5)
        assert result.is_greedy == (log_probs.argmax(1).tolist() == tokens)
    assert sum(result.is_greedy for result in results) >= 14


def test_shots_and_options_are_computed_once_and_only_scored_positions_get_logits(model, monkeypatch):
    computed = SimpleNamespace(tokens=0, logits=0)
    advance, logits = Decoder.advance, Decoder.logits

    def counting_advance(self, inputs):
        computed.tokens += len(inputs.tokens)
        return advance(self, inputs)

    def counting_logits(self, hidden):
        computed.logits += len(hidden)
        return logits(self, hidden)

    engine = engine_for(model, "batch.micro_tokens=64")
    monkeypatch.setattr(Decoder, "advance", counting_advance)
    monkeypatch.setattr(Decoder, "logits", counting_logits)
    shots = list(range(100, 200))
    questions = [[number] * 10 for number in range(20)]
    options = [[1, 2, 3], [1, 2, 4], [1, 5, 6, 7], [8]]
    likelihoods.likelihoods(engine, [Continuation(shots + asked, option) for asked in questions for option in options])
    # The tokens that are read after a question are 1, 1 2, 1 5 and 1 5 6.
    assert computed.tokens == 100 + 20 * (10 + 4)
    assert computed.logits == 20 * (1 + 4)


def test_sampling_follows_the_tasks_options_and_the_seed_and_what_is_not_applied_is_named(model, tmp_path, capsys):
    model = shutil.copytree(model, tmp_path / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": 2, "repetition_penalty": 1.1, "num_beams": 1}')
    sampled = {"do_sample": True, "temperature": 1.0, "until": [], "count": 1, "repeats": 3}
    write_writing(tmp_path, "sampled", **sampled, no_repeat_ngram_size=2)
    write_writing(tmp_path, "top_1", **sampled, top_k=1)
    write_writing(tmp_path, "greedy", until=[], count=1, repeats=3)

    def replies(name, seed):
        evaluate(model, "sampled,top_1,greedy", tmp_path, predictions=tmp_path / name, seed=seed)
        return {line["task"]: line["resps"][0] for line in read_lines(tmp_path / name)}

    first = replies("first", seed=0)
    assert len(set(first["sampled"])) == 3
    assert first["top_1"] == first["greedy"]
    assert replies("again", seed=0) == first
    assert replies("other", seed=1)["sampled"] != first["sampled"]
    unapplied = "no_repeat_ngram_size=2 from the task, repetition_penalty=1.1 from generation_config.json.\n"
    assert f"aren't applied: {unapplied}" in capsys.readouterr().err


def test_a_run_is_scored_at_a_step_against_its_base_and_keeps_the_results(job, tmp_path, capsys, monkeypatch):
    run, folder = tmp_path / "run", tmp_path / "tasks"
    sapwood.train(job | {"lora.rank": 4, "optimizer.lr": 0.1, "checkpoint.keep_every": 1, "data.system": "the old oak"})
    write_choices(folder, "long", count=30)
    write_choices(folder, "short", count=5)
    averages = [{"metric": "acc", "weight_by_size": True}, {"metric": "acc_norm", "weight_by_size": False}]
    group = {"group": "trees", "task": ["long", "short"], "aggregate_metric_list": averages}
    (folder / "trees.yaml").write_text(yaml.safe_dump(group))

    options = {"shots": 1, "eval.limit": 20}
    scores = evaluate(run, "trees", folder, against="base", predictions=tmp_path / "both.jsonl", **options)
    assert_same(
        scores, tmp_path / "both.jsonl", their_results(hflm(run / "model"), ["trees"], folder, num_fewshot=1, limit=20)
    )
    base = their_results(hflm(job["model"]), ["trees"], folder, num_fewshot=1, limit=20)
    lines = read_lines(tmp_path / "both.jsonl")
    base_answers = flat([sample["resps"] for samples in base["samples"].values() for sample in samples])
    assert flat([line["against_resps"] for line in lines]) == [about(value, 1e-5) for value in base_answers]
    for name, expected in base["results"].items():
        assert scores["against"]["tasks"][name] == expected
        for key in "acc,none", "acc_norm,none":
            difference = scores["differences"][name][key]
            assert difference["mean"] == pytest.approx(scores["tasks"][name][key] - expected[key])
            assert difference["low"] < difference["mean"] < difference["high"]
    picks = [[np.argmax(flat(line[key])[:10:2]) for key in ("resps", "against_resps")] for line in lines]
    assert scores["agreement"] == np.mean([ours == theirs for ours, theirs in picks])

    # The export's own template has the run's system prompt as its default.
    sapwood.export(run, step=1, to=tmp_path / "early")
    early = evaluate(run, "short", folder, step=1, chat=True, predictions=tmp_path / "early.jsonl")
    theirs = their_results(hflm(tmp_path / "early"), ["short"], folder, apply_chat_template=True)
    assert "the old oak" in theirs["samples"]["short"][0]["arguments"][0][0]
    assert_same(early, tmp_path / "early.jsonl", theirs)
    kept = [(entry["step"], entry["tasks"]) for entry in read_lines(run / "evaluations.jsonl")]
    assert kept == [(3, scores["tasks"]), (1, early["tasks"])]
    page = sapwood.report(run, answers=0).read_text()
    assert f"trees, acc: {scores['tasks']['trees']['acc,none']:.4f} on 25 rows, a difference of" in page

    capsys.readouterr()
    arguments = [run, "--tasks", "trees", "--task-path", folder, "--shots", 1, "--against", "base", "eval.limit=20"]
    app.app(["eval", *map(str, arguments)], standalone_mode=False)
    printed = capsys.readouterr().out
    long = scores["tasks"]["long"]
    assert re.search(rf"long +acc +1 +20 of 30 +{long['acc,none']:.4f} +{long['acc_stderr,none']:.4f} .* to ", printed)
    assert re.search(r"trees +acc +25 ", printed)
    assert "The prompts were plain text" in printed


def test_a_task_that_shuffles_gives_both_models_the_same_rows_and_leaves_the_callers_generator(model, tmp_path):
    write_choices(tmp_path)
    (tmp_path / "shuffling.py").write_text("import random\ndef options(row): return random.sample(row['options'], 5)")
    (tmp_path / "shuffled.yaml").write_text(
        "include: choices.yaml\ntask: shuffled\ndoc_to_choice: !function shuffling.options"
    )
    theirs = their_results(hflm(model), ["shuffled"], tmp_path)
    random.seed(5)
    scores = evaluate(model, "shuffled", tmp_path, against=str(model), predictions=tmp_path / "samples")
    assert random.random() == random.Random(5).random()
    assert_same(scores, tmp_path / "samples", theirs)
    assert scores["agreement"] == 1
    assert scores["differences"]["shuffled"]["acc,none"]["verdict"] == "within noise"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": "choises"}, 'no task "choises" .* \\(did you mean "choices"\\?\\)'),
        ({"tasks": "helaswag"}, 'did you mean "hellaswag"'),
        ({"tasks": ","}, "--tasks takes the names"),
        ({"tasks": None}, "go with --tasks"),
        ({"task_path": "nowhere"}, "there is no folder nowhere"),
        ({"shots": -1}, "--shots takes a number"),
        ({"shots": 100}, "can't make the tasks' prompts: .*population"),
        ({"tasks": "lost"}, "can't load lost: FileNotFoundError: .*lost.jsonl"),
        ({"tasks": "hellaswag"}, "can't load hellaswag: ConnectionError"),
        ({"tasks": "coding"}, "coding would run model-written code"),
        ({"tasks": "humaneval"}, "humaneval would run model-written code"),
        ({"tasks": "endless"}, "leaves no room for a prompt"),
        ({"chat": True, "data.chat_template": "none"}, "--chat needs a chat template"),
        ({"against": "base"}, "is for a run's folder"),
        ({"against": "model.gguf"}, "takes a run or a model"),
    ],
)
def test_bad_input_is_one_short_message_before_weights_load(model, tmp_path, no_weights, options, message):
    write_choices(tmp_path)
    write_choices(tmp_path, "lost")
    (tmp_path / "lost.jsonl").unlink()
    write_choices(tmp_path, "coding", unsafe_code=True)
    write_writing(tmp_path, "endless", max_gen_toks=512)
    with pytest.raises(Refused, match=message) as refusal:
        sapwood.eval(model, **{"tasks": "choices", "task_path": tmp_path} | options)
    assert "\n" not in str(refusal.value)


def test_a_file_that_is_not_yaml_and_a_missing_extra_are_named(model, tmp_path, no_weights, monkeypatch):
    (tmp_path / "broken.yaml").write_text("task: broken\ndoc_to_text: a: b\n")
    with pytest.raises(Refused, match=r"broken\.yaml can't be read as YAML, at line 2"):
        evaluate(model, "broken", tmp_path)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(Refused, match=r"pip install 'sapwood\[lm-eval\]'"):
        evaluate(model, "broken", tmp_path)


def test_code_that_is_allowed_and_unused_settings_are_warned_of(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(task_index, "folders_by_name", lambda: pytest.fail("lm-eval's own tasks were searched"))
    write_choices(tmp_path, unsafe_code=True)
    scores = evaluate(model, "choices", tmp_path, trust_code=True, sampling={"temperature": 1}, data={"system": "oak"})
    assert scores["tasks"]["choices"]["sample_len"] == 8
    messages = capsys.readouterr().err
    assert "choices will run model-written code" in messages
    assert "--tasks doesn't use sampling.temperature" in messages
    assert "without --chat, --tasks doesn't use data.system" in messages


@pytest.mark.slow
def test_searching_finds_every_name_that_lm_evals_whole_index_has():
    whole = lm_eval.tasks.TaskManager().task_index
    folders = task_index.folders_by_name()
    for name, entry in whole.items():
        for file in [entry.yaml_path] if entry.yaml_path else [whole[member].yaml_path for member in entry.tags]:
            assert any(file.is_relative_to(folder) for folder in folders.get(name, ())), name

    names = ["mmlu", "ai2_arc", "gsm8k", "leaderboard"]
    partial = task_index.index_tasks(names, None, {}).task_index
    members = task_index.with_members(names, whole)
    assert len(members) > 100
    assert [partial.get(name) for name in members] == [whole.get(name) for name in members]
    assert len(partial) < len(whole) / 10
