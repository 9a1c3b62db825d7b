"""Replies that are restricted to a JSON schema, or to their own row's choices."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import published
import pyarrow.parquet
import pytest
import tiny
import torch
from reference import ours, theirs
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import sapwood
from sapwood._config.load import load
from sapwood._data.chat.reply_parser import ReplyParser
from sapwood._data.chat.template import Template
from sapwood._data.chat.tokenizer import Tokenizer
from sapwood._export.journal import Journal
from sapwood._inference.generator import Generator, open_engine
from sapwood._inference.grammars import JsonGrammars
from sapwood._inference.passes import ForwardPass
from sapwood._inference.replies import Reply, ReplyReader, Request, SamplingParams, StopCriteria
from sapwood._plan.plan import SamplingPlan
from sapwood._setup.inference import InferenceSetup

NOTE = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "sizes": {"type": "array", "items": {"type": "integer"}}},
    "required": ["text"],
}
TREE = {
    "type": "object",
    "properties": {"tree": {"enum": ["oak", "ash"]}, "is_old": {"type": "boolean"}},
    "required": ["tree", "is_old"],
    "additionalProperties": False,
}
TREES = [{"tree": tree, "is_old": is_old} for tree in ("oak", "ash") for is_old in (True, False)]


def read(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.fixture
def no_weights(monkeypatch):
    for name in "load", "runner":
        monkeypatch.setattr(InferenceSetup, name, lambda *_, **__: pytest.fail("The weights were loaded."))


# Grammars


class Follower:
    """Feeds texts to the grammars of one tokenizer."""

    def __init__(self, pretrained, stops=(), strings=()):
        self.pretrained = pretrained
        self.tokenizer = Tokenizer(pretrained)
        template = Template(self.tokenizer, None, {})
        self.stops = StopCriteria(self.tokenizer, frozenset([pretrained.eos_token_id, *stops]), strings)
        self.grammars = JsonGrammars(template, ReplyReader(self.stops, ReplyParser(template)))

    def matcher_after(self, text, schema=NOTE, prompt=""):
        """Returns None if the grammar forbids one of the text's tokens."""
        matcher = self.grammars.compile(schema, self.tokenizer.encode(prompt), True).start()
        reply = Reply()
        for token in self.tokenizer.encode(text):
            if reply.is_done or not matcher.allowed(len(self.pretrained))[token]:
                return None
            self.stops.extend(reply, token, 0.0, 10**6)
            matcher.advance(reply)
            assert not reply.error
        return matcher

    def allows(self, text, **how):
        return self.matcher_after(text, **how) is not None

    def allows_turn(self, text, **how):
        return self.allows(text + self.pretrained.eos_token, **how)


def sentencepiece_tokenizer():
    """As transformers converts Llama's: with a mark for spaces, which also starts a text, and a token for each byte."""
    pieces = ["<unk>", "<|im_start|>", "<|im_end|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "{", '"', ":", "▁{", '▁{"', '":', '▁"', "▁▁"]
    merges = [("▁", "{"), ("▁{", '"'), ('"', ":"), ("▁", '"'), ("▁", "▁")]
    backend = Backend(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(pieces[:3])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=tiny.CHATML)


@pytest.mark.parametrize("make_tokenizer", [tiny.tokenizer, sentencepiece_tokenizer])
def test_json_may_be_spaced_in_the_usual_ways_and_nothing_else_is_allowed(make_tokenizer):
    follower = Follower(make_tokenizer())
    value = {"text": 'café "old"\n🌳', "sizes": [1, -20], "more": {"deeper": [{"still": None}]}}
    for style in {"separators": (",", ":")}, {}, {"indent": 4}, {"indent": "\t"}, {"ensure_ascii": False}:
        assert follower.allows_turn(json.dumps(value, **style)), style
    assert follower.allows_turn('\n{"text": "oak"}\n')

    for unfinished in "", '{"text": "oak', '{"text": "oak"':
        assert follower.allows(unfinished) and not follower.allows_turn(unfinished)
    for wrong in "oak", '{"text": 1', "{}", '{"text": "<|im_start|>', '{"text": ""} oak', "<think>":
        assert not follower.allows(wrong), wrong
    for before in "", "{", '{"text":', '{"text": "oak"}':
        for space in " \n\t":
            assert not follower.allows(before + space * 200)


def test_every_stop_token_ends_a_whole_reply_whatever_the_size_of_the_vocabulary():
    size = len(tiny.tokenizer())
    stops = [0, 2, size + 3]
    follower = Follower(tiny.tokenizer(), stops)
    within = follower.matcher_after('{"text": "').allowed(size + 100)
    assert within.shape == (size + 100,) and not within[size:].any() and not within[:3].any()
    assert np.array_equal(follower.matcher_after('{"text": "').allowed(size - 40), within[:-140])
    assert follower.matcher_after('{"text": ""}').allowed(size + 100)[stops].all()


def test_an_end_of_turn_of_several_tokens_comes_only_after_the_json():
    follower = Follower(tiny.tokenizer(), strings=("[END OF TURN]",))
    assert follower.allows('{"text": "oak"}\n[END OF TURN]')
    assert follower.allows('{"text": "[END OF TURN?"}[END OF TURN]')
    assert not follower.allows('{"text": "[END OF TURN]')


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "gptoss", "glm4moe", "diffusion_gemma"])
@pytest.mark.parametrize("tags_are_tokens", [False, True])
def test_reasoning_is_free_and_the_answer_is_not(name, tags_are_tokens):
    pretrained = published.tokenizer.__wrapped__(name)
    if tags_are_tokens:
        pretrained.add_tokens(["<think>", "</think>"])
    follower = Follower(pretrained)
    prompt = published.rendered(name, [published.user("oak")], add_generation_prompt=True)
    opens, closes = {
        "qwen3": ("<think>\n", "\n</think>\n\n"),
        "deepseek_r1_distill": ("", "\n</think>\n\n"),  # its prompt opens the reasoning
        "gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        "glm4moe": ("\n<think>", "</think>\n"),
        "diffusion_gemma": ("<|channel>thought\n", "\n<channel|>"),
    }[name]
    for thought in "", 'An oak, {"or": 1 <so> ...\n\n\n\nyes':
        assert follower.allows_turn(opens + thought + closes + '{"text": "oak"}', prompt=prompt)
        assert not follower.allows(opens + thought + closes + "oak", prompt=prompt)
        assert not follower.allows_turn(opens + thought + '{"text": "oak"}', prompt=prompt)
    assert follower.allows_turn('{"text": "oak"}', prompt=prompt) == bool(opens)


def test_the_grammar_goes_on_from_what_the_prompt_has_written():
    follower = Follower(published.tokenizer("qwen3"))
    closed = published.rendered("qwen3", [published.user("oak")], add_generation_prompt=True, enable_thinking=False)
    assert follower.allows_turn('{"text": "oak"}', prompt=closed)
    assert not follower.allows("<think>", prompt=closed)
    assert follower.allows_turn('oak"}', prompt=closed + '{"text": "')
    with pytest.raises(sapwood.Refused, match="begins the reply"):
        follower.allows("", prompt=closed + "Here it is:")

    asks_to_think = "<|im_start|>user\nThink in <think> tags.<|im_end|>\n<|im_start|>assistant\n"
    assert Follower(tiny.tokenizer()).allows_turn('<think>so</think>{"text": ""}', prompt=asks_to_think)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "strng"}, "Invalid type: strng"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "other.json"}, "never fetched"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "Use anyOf"),
        ({"type": "string", "pattern": "("}, "pattern"),
        ({"enum": ["oak" * 100_000]}, "over the limit"),
        ({"name": "tree", "schema": TREE}, "would allow anything"),
        ({"const": float("nan")}, "isn't JSON"),
        ([TREE], "should be an object"),
    ],
)
def test_a_schema_that_cannot_be_used_is_refused_in_one_line(schema, cause):
    with pytest.raises(sapwood.Refused, match=cause) as refusal:
        Follower(tiny.tokenizer()).grammars.compile(schema, [], True)
    assert "\n" not in str(refusal.value)


def test_threads_may_compile_at_once():
    follower = Follower(tiny.tokenizer())

    def takes_only_its_number(number):
        schema = {"const": number % 100}
        return follower.allows_turn(str(number % 100), schema=schema) and not follower.allows_turn("100", schema=schema)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(takes_only_its_number, range(200)))


# The setting


def test_a_schema_may_be_given_in_any_form_and_replaces_an_earlier_one(model, tmp_path):
    (tmp_path / "tree.json").write_text(json.dumps(TREE, indent=2), encoding="utf-8-sig")
    earlier = {"sampling": {"json_schema": NOTE}}
    for given in TREE, tmp_path / "tree.json", json.dumps(TREE):
        schema = load([model, earlier, {"sampling.json_schema": given}]).sampling.fixed_json_schema
        assert json.dumps(schema) == json.dumps(TREE)
    assert load([model, "sampling.json_schema={type: object}"]).sampling.fixed_json_schema == {"type": "object"}

    for key, expected in ("json_schema", "{Form}"), ("choices", ("{Form}",)):
        (tmp_path / "run.yaml").write_text(f"model: {model}\nsampling:\n  {key}: {{Form}}\n")
        for arguments in [tmp_path / "run.yaml"], [model, f"sampling.{key}={{Form}}"]:
            assert getattr(load(arguments).sampling, key) == expected
    assert load([model, "sampling.choices=[{a},{b},no]"]).sampling.choices == ("{a}", "{b}", "no")


@pytest.mark.parametrize(
    ("sampling", "cause"),
    [
        ({"json_schema": {"type": "strng"}}, "Invalid type"),
        ({"json_schema": "absent.json"}, "can't be read"),
        ({"json_schema": '{"type": "object"'}, "isn't JSON"),
        ({"json_schema": TREE, "choices": ["oak"]}, "choices or json_schema"),
        ({"probabilities": True}, "needs choices"),
        ({"choices": "{options}"}, "a chat has no rows"),
        ({"json_schema": "{form}"}, "a chat has no rows"),
    ],
)
def test_chat_refuses_before_the_weights_load(model, no_weights, sampling, cause):
    with pytest.raises(sapwood.Refused, match=cause):
        sapwood.chat(model, prompt="oak", sampling=sampling)


def test_training_refuses_a_bad_schema_and_constrained_samples(job, tmp_path):
    with pytest.raises(sapwood.Refused, match="Invalid type"):
        sapwood.train(job, sampling={"json_schema": {"type": "strng"}})
    with pytest.raises(sapwood.Refused, match="Training samples freely"):
        sapwood.train(job, sampling={"json_schema": TREE}, grpo={"rewards": ["exact_match"]})


# Replies under a schema


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_a_random_model_writes_only_what_the_schema_allows(models, family):
    folder = models(family, **(tiny.UNGROUPED | {"ffn_dim": 48} if family == "opt" else {}))
    loaded = sapwood.load(folder, sampling={"json_schema": TREE, "samples": 6, "max_new_tokens": 400})
    replies = [json.loads(row["reply"]) for row in loaded.predict(["oak", "the tall pine"])]
    assert all(reply in TREES for reply in replies) and len(set(map(str, replies))) > 1
    assert json.loads(loaded.chat("oak")) in TREES


def test_a_model_that_follows_the_schema_replies_as_it_would_without(tmp_path):
    answer = json.dumps(TREES[1], indent=2)
    context = published.rendered("qwen3", [published.user("oak")], add_generation_prompt=True)
    folder = published.reciting("qwen3", tmp_path, context, f"<think>\nan old one?\n</think>\n\n{answer}<|im_end|>")
    (row,) = sapwood.load(folder, sampling={"json_schema": TREE}).predict(["oak"])
    assert (row["reasoning"], row["reply"], row["finish_reason"]) == ("an old one?", answer, "stop")


def test_each_row_has_its_own_schema_or_its_own_error(model, tmp_path):
    forms = [{"const": 7}, json.dumps({"enum": ["elm"]}), {"type": "strng"}, "{", None, [1], {"$ref": "#"}, TREE]
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "oak", "Form": form} for form in forms])
    result = sapwood.predict(model, "sampling.json_schema={form}", input=source, to=tmp_path / "out.jsonl")
    seven, elm, *bad, tree = read(tmp_path / "out.jsonl")
    assert (seven["reply"], elm["reply"]) == ("7", '"elm"') and json.loads(tree["reply"]) in TREES
    assert result["bad_rows"] == 5
    for row, cause in zip(bad, ["Invalid type", "not JSON", "empty", "it has [1]", "couldn't follow"], strict=True):
        assert row["reply"] is None and cause in row["error"]


def test_a_run_keeps_its_schema_when_the_file_is_gone(job, tmp_path):
    (tmp_path / "tree.json").write_text(json.dumps(TREE))
    settings = {"data.eval": 0.2, "eval.metrics": "valid_json", "eval.max_new_tokens": 400, "steps": 1}
    result = sapwood.train(job, settings, f"sampling.json_schema={tmp_path / 'tree.json'}")
    assert result["eval_valid_json"] == 1
    (tmp_path / "tree.json").unlink()
    run = (tmp_path / "run").rename(tmp_path / "moved")

    assert sapwood.eval(run)["valid_json"] == 1
    assert sapwood.eval(run, "sampling.json_schema=null", "eval.max_new_tokens=8")["valid_json"] == 0
    assert json.loads(sapwood.chat(run, prompt="oak")) in TREES
    assert "These files don't" in (run / "model/README.md").read_text()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"const": 1}, {"const": 2}),
        (TREE, TREE | {"properties": dict(reversed(TREE["properties"].items()))}),
    ],
)
@pytest.mark.parametrize("through", ["file", "transform"])
def test_predict_starts_again_when_a_schema_has_changed(model, tmp_path, monkeypatch, before, after, through):
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "oak"}])
    settings = {"sampling.json_schema": tmp_path / "form.json"}
    if through == "transform":
        settings = {"sampling.json_schema": "{form}", "data.transform": f"{tmp_path}/forms.py:with_form"}

    def predict(schema, to):
        (tmp_path / "form.json").write_text(json.dumps(schema))
        code = f"def with_form(row):\n    return row | {{'form': open({str(tmp_path / 'form.json')!r}).read()}}\n"
        (tmp_path / "forms.py").write_text(code)
        sapwood.predict(model, settings, input=source, to=tmp_path / to)
        return read(tmp_path / to)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Journal, "entries", lambda _: 1 / 0)
        predict(before, "out.jsonl")
    assert predict(after, "out.jsonl") == predict(after, "afresh.jsonl")


# Each row's own choices

QUIZ = [
    {"prompt": "oak", "Options": ["ash", "elm", "elm tall"]},
    {"prompt": "the tall pine", "Options": ["yew, old", "fir", "larch"]},
    {"prompt": "oak", "Options": ["birch"]},
]


def log_prob_by_transformers(reference, prompt, reply):
    with torch.no_grad():
        logits = reference(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(1)[range(len(reply)), reply].sum().item()


def likeliest_options(folder):
    tokenizer = tiny.tokenizer()
    reference = theirs(folder)
    best = []
    for row in QUIZ:
        prompt = tokenizer.encode(f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n")
        replies = [tokenizer.encode(f"{option}<|im_end|>") for option in row["Options"]]
        best.append(
            row["Options"][np.argmax([log_prob_by_transformers(reference, prompt, reply) for reply in replies])]
        )
    return best


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv", "a column for each"])
def test_each_row_gets_the_likeliest_of_its_own_options(model, tmp_path, form):
    choices = "{options}"
    source = tmp_path / f"in.{form}"
    if form == "jsonl":
        tiny.write_jsonl(source, QUIZ)
    elif form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(QUIZ), source)
    else:
        table = [["prompt", "Options"], *([row["prompt"], json.dumps(row["Options"])] for row in QUIZ)]
        if form != "csv":
            choices = '["{a}", "{b}", "{c}"]'
            table = [["prompt", "A", "B", "C"], *([row["prompt"], *row["Options"], "", ""][:4] for row in QUIZ)]
        source = tmp_path / "in.csv"
        with source.open("w", newline="") as file:
            csv.writer(file).writerows(table)
    sapwood.predict(model, f"sampling.choices={choices}", input=source, to=tmp_path / "out.jsonl")
    rows = read(tmp_path / "out.jsonl")
    assert [row["reply"] for row in rows] == likeliest_options(model)
    assert not any("probability" in row for row in rows)


def test_a_row_with_bad_options_gets_an_error(model):
    causes = ["no choices", "empty", "not JSON", "is blank", "neither text", "it has 3", "can't be a reply", "are over"]
    options = [[], None, "oak, ash", ["oak", " "], [["oak"]], 3, ["oak " * 2000], ["oak " * 200]]
    rows = [{"prompt": "oak " * 160, "options": cell} for cell in [*options, [1.5, 2, True]]]
    *bad, good = sapwood.load(model, "sampling.choices={options}", "sampling.probabilities=true").predict(rows)
    assert list(good["probabilities"]) == ["1.5", "2", "true"]
    for row, cause in zip(bad, causes, strict=True):
        assert row["reply"] is None and cause in row["error"], row["error"]


def test_evaluations_use_each_rows_options(job, model, tmp_path, capsys):
    rows = [row | {"answer": best, "id": 1} for row, best in zip(QUIZ, likeliest_options(model), strict=True)]
    quiz = tiny.write_jsonl(tmp_path / "quiz.jsonl", rows)
    settings = {"data.eval": quiz, "sampling.choices": "{options}"}
    assert sapwood.eval(model, settings)["exact_match"] == 1
    assert "Not used: id." in capsys.readouterr().err

    sapwood.train(job, settings, {"data.train": quiz, "eval.metrics": "exact_match", "steps": 1})
    assert tiny.metrics(job["output"], "eval_exact_match")[0]["eval_exact_match"] == 1
    assert "birch" in sapwood.report(job["output"]).read_text()


def test_a_run_that_learnt_from_rewards_is_evaluated_with_each_rows_options(job, tmp_path):
    quiz = tiny.write_jsonl(tmp_path / "quiz.jsonl", [{"prompt": "oak", "answer": "elm", "options": ["elm"]}])
    settings = {"data.train": quiz, "data.eval": quiz, "grpo.rewards": ["exact_match"], "sampling.max_new_tokens": 4}
    assert sapwood.eval(job["model"], settings, "sampling.choices={options}")["reward"] == 1


def test_eval_names_a_row_without_options(model, tmp_path, no_weights):
    rows = [{"prompt": "oak", "answer": "ash", "options": options} for options in (["ash"], "ash")]
    quiz = tiny.write_jsonl(tmp_path / "quiz.jsonl", rows)
    with pytest.raises(sapwood.Refused, match=r"quiz.jsonl, line 2 can't be used with sampling.choices: \"options\""):
        sapwood.eval(model, {"data.eval": quiz}, "sampling.choices={options}")
    with pytest.raises(sapwood.Refused, match='did you mean "options"'):
        sapwood.eval(model, {"data.eval": quiz}, "sampling.choices={option}")


# The search for the likeliest choice


def chooser(folder, **params):
    plan = SamplingPlan(rows=5, bytes=2**30, micro_tokens=24)
    stop_criteria = StopCriteria(Tokenizer(tiny.tokenizer()))
    return Generator(open_engine(ours(folder), plan), SamplingParams(stop_criteria, **params), context=512)


def forked_choices(generator, count):
    """They are of nearly one length and share beginnings, so that the likeliest first token is often a wrong turn."""
    token_lists = [generator.integers(5, 9, generator.integers(3, 5)).tolist() for _ in range(count)]
    token_lists.append([*token_lists[0], 9])  # which has another as its beginning
    return {str(tokens): tokens for tokens in token_lists}


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5", "nemotron-h", "gpt2", "opt"])
def test_the_search_finds_the_choice_that_transformers_scores_highest(models, family):
    folder = models(family, **(tiny.UNGROUPED | {"ffn_dim": 48} if family == "opt" else {}))
    reference = theirs(folder)
    generator = np.random.default_rng(0)
    requests = []
    for row, count in enumerate([1, 3, 8, 12, 12]):
        prompt = generator.integers(3, tiny.VOCABULARY, 1 + 7 * row).tolist()
        requests.append(Request(prompt, 9, row, choices=forked_choices(generator, count)))
    requests.append(Request([4, 5], 9, choices={"only": [7, 8, 2]}))

    for request, reply in zip(requests, chooser(folder).replies(requests), strict=True):
        totals = {
            text: log_prob_by_transformers(reference, request.prompt, tokens)
            for text, tokens in request.choices.items()
        }
        assert reply.choice == max(totals, key=totals.get)
        assert sum(reply.log_probs) == pytest.approx(totals[reply.choice], abs=1e-4)


def test_a_choice_is_scored_as_far_as_a_table_of_positions_goes(models):
    folder = models("gpt2")
    prompt = [5] * 510
    choices = {"ash": [6, 7, 8, 9], "elm": [6, 8, 8], "fir": [7, 7, 7]}
    totals = {text: log_prob_by_transformers(theirs(folder), prompt, tokens[:2]) for text, tokens in choices.items()}
    (reply,) = chooser(folder).replies([Request(prompt, 9, choices=choices)])
    assert reply.choice == max(totals, key=totals.get)


def test_a_sure_model_is_fed_only_its_own_choice(tmp_path, monkeypatch):
    tokenizer = published.tokenizer("qwen3")
    folder = published.reciting("qwen3", tmp_path, "the old root", "oak grows near elm<|im_end|>")
    texts = [f"{first} grows near {second}" for first in tiny.WORDS[:6] for second in tiny.WORDS[:6]]
    choices = {text: tokenizer.encode(f"{text}<|im_end|>") for text in texts}
    request = Request(tokenizer.encode("the old root"), 99, choices=choices)

    fed = []
    begin_pass = ForwardPass.__init__

    def counting(self, model, cache, chains, *arguments, **options):
        fed.extend(chain.length for chain in chains)
        begin_pass(self, model, cache, chains, *arguments, **options)

    monkeypatch.setattr(ForwardPass, "__init__", counting)
    (reply,) = chooser(folder).replies([request])
    assert reply.choice == "oak grows near elm"
    assert sum(fed) == len(request.prompt) + len(reply.tokens) - 1  # as a greedy reply is

    fed.clear()
    chooser(folder, gives_probabilities=True).replies([request])
    beginnings = {tuple(tokens[:length]) for tokens in choices.values() for length in range(1, len(tokens))}
    assert sum(fed) == len(request.prompt) + len(beginnings)
