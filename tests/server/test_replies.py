"""What the `openai` client gets from a server, against transformers and `predict`."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import published
import pydantic
import pytest
import seeing
import tiny
import torch
from published import assistant, calling, user
from served import CHAT, joined, serving
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import sapwood

WITH_IDS = {"extra_body": {"return_token_ids": True}}
TOKENIZER = tiny.tokenizer()
FP32 = {"device": "cpu", "precision": "fp32"}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": {"type": "object", "properties": {}}},
    }
    for name in ("fell", "plant")
]


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "sampling.max_new_tokens=12") as server:
        yield server


@pytest.fixture(scope="module")
def reference(model):
    return AutoModelForCausalLM.from_pretrained(model)


def ids_of(text):
    return TOKENIZER.apply_chat_template([user(text)], add_generation_prompt=True)["input_ids"]


def greedy(reference, prompt, count=12):
    return reference.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


def test_the_model_is_listed_by_its_folders_name(server, model):
    assert [entry.id for entry in server.client.models.list()] == [model.name]
    assert server.client.models.retrieve(model.name).max_model_len == 512
    assert server.ask("/health")[0] == 200
    with pytest.raises(openai.NotFoundError, match=model.name) as caught:
        server.chat("oak", model="gpt-4")
    assert caught.value.code == "model_not_found"


def test_a_greedy_chat_is_transformers_with_its_usage_and_token_ids(server, reference):
    prompt = ids_of("the old oak")
    expected = greedy(reference, prompt)
    response = server.chat("the old oak", **WITH_IDS)
    (choice,) = response.choices
    assert (response.prompt_token_ids, choice.token_ids, choice.finish_reason) == (prompt, expected, "length")
    assert (choice.message.role, choice.message.content) == ("assistant", TOKENIZER.decode(expected).strip())
    usage = response.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (len(prompt), 12, len(prompt) + 12)
    assert usage.prompt_tokens_details.cached_tokens < len(prompt) - 5
    again = server.chat("the old oak", max_completion_tokens=3).usage
    assert (again.prompt_tokens_details.cached_tokens, again.completion_tokens) == (len(prompt) - 1, 3)


def test_completions_take_texts_and_token_ids(server, reference):
    texts = ["the tall pine", "<|im_start|>birch"]
    prompts = [TOKENIZER.encode(text) for text in texts]
    expected = [greedy(reference, prompt, 5) for prompt in prompts]
    for given in texts, prompts:
        choices = server.complete(given, max_tokens=5, n=2, temperature=0, **WITH_IDS).choices
        assert [choice.index for choice in choices] == [0, 1, 2, 3]
        assert [choice.prompt_token_ids for choice in choices[::2]] == prompts
        assert [choice.token_ids for choice in choices[1::2]] == expected
        assert [choice.text for choice in choices[::2]] == [TOKENIZER.decode(tokens) for tokens in expected]
    chunks = list(server.complete(prompts[0], max_tokens=5, stream=True, **WITH_IDS))
    assert "".join(chunk.choices[0].text for chunk in chunks) == TOKENIZER.decode(expected[0])
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == expected[0]
    assert [getattr(chunk.choices[0], "prompt_token_ids", None) for chunk in chunks][:1] == prompts[:1]


def test_a_stream_adds_up_to_the_whole_response(server):
    options = {"n": 3, "seed": 4, "max_tokens": 40, "logprobs": True, **WITH_IDS}
    whole = server.chat("yew", **options)
    *chunks, last = server.chat("yew", stream=True, stream_options={"include_usage": True}, **options)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids
    for expected in whole.choices:
        parts = [choice for chunk in chunks for choice in chunk.choices if choice.index == expected.index]
        assert joined(chunks, index=expected.index) == expected.message.content
        assert [token for part in parts for token in part.token_ids] == expected.token_ids
        assert sum(len(part.logprobs.content) for part in parts) == len(expected.token_ids)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [expected.finish_reason]
        assert joined(chunks, "role", expected.index) == "assistant"


def test_logprobs_are_transformers(server, reference):
    options = {"seed": 0, "temperature": 0.8, "max_tokens": 30, **WITH_IDS}
    (choice,) = server.chat("elm", logprobs=True, top_logprobs=3, **options).choices
    prompt = ids_of("elm")
    with torch.no_grad():
        expected = reference(torch.tensor([prompt + choice.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    of_tokens = pytest.approx(expected[range(len(expected)), choice.token_ids].tolist(), abs=1e-4)
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == of_tokens
    top = torch.tensor([[candidate.logprob for candidate in entry.top_logprobs] for entry in entries])
    torch.testing.assert_close(top, expected.topk(3).values, atol=1e-4, rtol=0)
    spelled = b"".join(bytes(entry.bytes) for entry in entries)
    assert spelled.decode(errors="replace") == TOKENIZER.decode(choice.token_ids) and not spelled.isascii()

    columns = server.complete(prompt, logprobs=2, **options).choices[0].logprobs
    assert columns.token_logprobs == of_tokens and columns.tokens == [entry.token for entry in entries]
    assert [max(top.values()) for top in columns.top_logprobs] == pytest.approx(top[:, 0].tolist(), abs=1e-4)


def test_a_stop_string_ends_a_reply_and_is_left_out(server):
    whole = server.text("fir", seed=1, temperature=1, max_tokens=60)
    stop = next(whole[start : start + 2] for start in range(8, 99) if whole[start : start + 2].isascii())
    options = {"seed": 1, "temperature": 1, "max_tokens": 60, "stop": stop}
    (choice,) = server.chat("fir", **options).choices
    assert (choice.message.content, choice.finish_reason) == (whole.partition(stop)[0].strip(), "stop")
    assert joined(server.chat("fir", stream=True, **options)) == choice.message.content


def test_a_seed_gives_predicts_samples_and_no_seed_gives_fresh_ones(server, model):
    sampling = {"samples": 3, "top_k": 20, "top_p": 0.9, "max_new_tokens": 12}
    rows = sapwood.load(model, FP32, seed=7, sampling=sampling).predict([[user("ash")]])
    choices = server.chat("ash", seed=7, n=3, top_p=0.9, extra_body={"top_k": 20}).choices
    assert [choice.message.content for choice in choices] == [row["reply"] for row in rows]
    assert len({row["reply"] for row in rows}) == 3
    assert len({server.text("ash", temperature=1) for _ in range(3)}) == 3
    assert server.text("ash", temperature=1e-30) == server.text("ash", top_p=0) == server.text("ash")


@pytest.mark.parametrize("family", tiny.slow_but(["llama", "qwen3.5-moe", "opt"], "llama"))
def test_a_reply_is_the_same_alone_among_64_others_with_drafting_and_from_predict(models, family):
    model = models(family)
    generator = random.Random(0)
    asked = [(tiny.sentence(generator, 20), seed, seed % 3 * 0.4) for seed in range(65)]

    def reply(server, text, seed, temperature):
        options = {"seed": seed, "temperature": temperature, "max_tokens": 24}
        return joined(server.chat(text, stream=True, **options)) if seed % 2 else server.text(text, **options)

    with serving(model, "sampling.speculate=false") as server:
        alone = [reply(server, *request) for request in asked[:6]]
    together = []
    for speculate in "false", "true":
        with serving(model, f"sampling.speculate={speculate}") as server, ThreadPoolExecutor(65) as clients:
            together.append(list(clients.map(lambda request, server=server: reply(server, *request), asked)))
    assert together[0] == together[1] and together[0][:6] == alone
    for (text, seed, temperature), expected in zip(asked[:3], alone, strict=False):
        loaded = sapwood.load(model, FP32, seed=seed, sampling={"temperature": temperature, "max_new_tokens": 24})
        assert loaded.predict([[user(text)]])[0]["reply"] == expected


class Tree(pydantic.BaseModel):
    is_old: bool
    is_tall: bool


def test_a_response_format_is_followed(server):
    options = {"temperature": 1, "seed": 0, "max_tokens": 400}
    parse = server.client.chat.completions.parse
    response = parse(model=server.id, messages=[user("oak")], response_format=Tree, n=2, **options)
    assert all(isinstance(choice.message.parsed, Tree) for choice in response.choices)
    schema = {"type": "array", "items": {"enum": ["oak", "ash"]}, "minItems": 2, "maxItems": 3}
    wanted = {"type": "json_schema", "json_schema": {"name": "trees", "schema": schema}}
    jsonschema.validate(json.loads(joined(server.chat("oak", response_format=wanted, stream=True, **options))), schema)
    (choice,) = server.complete("oak", extra_body={"response_format": wanted}, **options).choices
    jsonschema.validate(json.loads(choice.text), schema)
    assert server.text("oak", response_format={"type": "json_object"}, **options).startswith("{")
    with pytest.raises(openai.BadRequestError, match="JSON schema"):
        server.chat("oak", response_format={"type": "json_schema", "json_schema": {"schema": {"type": "tree"}}})


def reciter(name, folder, script, **options):
    return published.reciting(
        name, folder, published.rendered(name, [user("q")], add_generation_prompt=True, **options), script
    )


def calls_in(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def test_reasoning_and_tool_calls_come_apart_and_results_go_back(tmp_path):
    calls = calling("fell", tree="é", count=2)["tool_calls"] + calling("plant")["tool_calls"]
    written = assistant("I will.", reasoning_content="It is old.", tool_calls=calls)
    script = published.reply_in("qwen3", [user("q")], written, tools=TOOLS)
    expected = [("fell", {"tree": "é", "count": 2}), ("plant", {})]
    with serving(reciter("qwen3", tmp_path, script, tools=TOOLS)) as server:
        (whole,) = server.chat("q", tools=TOOLS).choices
        with server.client.chat.completions.stream(model=server.id, messages=[user("q")], tools=TOOLS) as stream:
            (streamed,) = stream.get_final_completion().choices
        for choice in whole, streamed:
            message = choice.message
            assert (message.content, calls_in(message), choice.finish_reason) == ("I will.", expected, "tool_calls")
            assert message.reasoning_content == message.reasoning == "It is old."
            assert len({call.id for call in message.tool_calls}) == 2
        assert calls_in(server.chat("q", tools=TOOLS, parallel_tool_calls=False).choices[0].message) == expected[:1]

        results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in whole.message.tool_calls]
        response = server.chat([user("q"), whole.message, *results], tools=TOOLS, max_tokens=1, **WITH_IDS)
        decode = published.tokenizer("qwen3").decode
        rendered = published.rendered("qwen3", [user("q"), written, *results], tools=TOOLS, add_generation_prompt=True)
        assert decode(response.prompt_token_ids) == rendered

        extra = {"return_token_ids": True, "chat_template_kwargs": {"enable_thinking": False}}
        response = server.chat("q", tools=TOOLS, tool_choice="none", max_tokens=1, extra_body=extra)
        rendered = published.rendered("qwen3", [user("q")], add_generation_prompt=True, enable_thinking=False)
        assert decode(response.prompt_token_ids) == rendered and not response.choices[0].message.tool_calls


def test_a_model_that_would_not_call_a_tool_can_be_made_to(tmp_path):
    script = published.reply_in("qwen2_5", [user("q")], calling("fell", tree="oak"), tools=TOOLS)
    with serving(reciter("qwen2_5", tmp_path, script.replace("<tool_call>", "#tool_call>"), tools=TOOLS)) as server:
        assert server.chat("q", tools=TOOLS).choices[0].finish_reason == "stop"
        for tool_choice in "required", {"type": "function", "function": {"name": "fell"}}:
            (choice,) = server.chat("q", tools=TOOLS, tool_choice=tool_choice).choices
            assert (calls_in(choice.message), choice.message.content) == ([("fell", {"tree": "oak"})], None)
            assert not joined(server.chat("q", tools=TOOLS, tool_choice=tool_choice, stream=True))
        with pytest.raises(openai.InternalServerError, match="can't be read"):  # it recites in the wrong place
            server.chat("q" * 30, tools=TOOLS, tool_choice="required")
        with pytest.raises(openai.BadRequestError, match="isn't among"):
            server.chat("q", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "prune"}})


def test_images_come_as_data_urls_and_in_no_other_way(tmp_path):
    processor = seeing.make("qwen3-vl", tmp_path)
    reference = AutoModelForImageTextToText.from_pretrained(tmp_path)

    def showing(*urls):
        parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
        return [{"role": "user", "content": [*parts, {"type": "text", "text": "oak"}]}]

    with serving(tmp_path) as server:
        for picture in seeing.picture(0), seeing.picture(1):
            messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "oak"}]}]
            text = processor.apply_chat_template(messages, add_generation_prompt=True)
            inputs = processor(images=[picture], text=text, return_tensors="pt")
            expected = reference.generate(**inputs, max_new_tokens=6, do_sample=False)[0].tolist()
            response = server.chat(showing(seeing.data_url(picture)), max_tokens=6, **WITH_IDS)
            assert response.prompt_token_ids + response.choices[0].token_ids == expected

        picture.save(file := tmp_path / "picture.png")
        good = seeing.data_url(picture)
        refused = {
            "neither fetches": [[str(file)], [file.as_uri()], [f"http://127.0.0.1:{server.port}/health"]],
            "damaged": [[good[:-400]], ["data:image/png;base64,AAAA"]],
            "pixels": [[seeing.data_url(picture.convert("1").resize((9000, 9000)))]],
            "processor refuses": [[seeing.data_url(picture.resize((1000, 1)))]],
            "images alone": [[seeing.data_url(picture.resize((32, 32)))] * 40],
        }
        for cause, cases in refused.items():
            for urls in cases:
                status, body = server.ask(CHAT, {"messages": showing(*urls)})
                assert status == 400 and cause in body["error"]["message"]
