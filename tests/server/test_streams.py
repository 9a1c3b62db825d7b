"""A reply that is read a token at a time is the one that the parser reads whole, and it comes as it is written."""

from contextlib import suppress

import published
import pytest
import tiny
from published import assistant, calling, user
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from sapwood._data.chat.reply_parser import ReplyParser
from sapwood._data.chat.template import Template
from sapwood._data.chat.tokenizer import Tokenizer
from sapwood._data.read.messages import link_calls, with_reasoning
from sapwood._data.records import BadRow, Chat
from sapwood._inference.replies import Reply, ReplyReader, Request, StopCriteria
from sapwood._inference.streaming import TextStream, TurnStream
from sapwood._server.token_bytes import TokenBytes

TOOLS = [{"type": "function", "function": {"name": "fell", "description": "Fells.", "parameters": {"properties": {}}}}]
ANSWER = "if a < b[0]: <b>é木</b> {old}\n\n the end."
REASONING = "the <i>root</i> is [deep]."


def pieces_of(stream, tokens):
    return [stream.add([token], is_done=index == len(tokens)) for index, token in enumerate(tokens, 1)]


def test_streamed_text_holds_back_half_a_character_and_the_start_of_a_stop_string():
    tokenizer = tiny.tokenizer()
    stream = TextStream(StopCriteria(Tokenizer(tokenizer), strings=("STOP",)))
    pieces = pieces_of(stream, tokenizer.encode("é STO 木 STOP more"))
    assert list(filter(None, pieces)) == ["é", " ", "STO ", "木", " "]


def test_a_sentencepiece_completion_keeps_its_spaces_and_its_bytes():
    vocabulary = ["<unk>", "▁oak", "▁", "a", "o", "k", "▁o", "▁oa", "<0xC3>", "<0xA9>"]
    merges = [("▁", "o"), ("▁o", "a"), ("▁oa", "k")]
    backend = Backend(models.BPE({piece: id_ for id_, piece in enumerate(vocabulary)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))
    tokens = tokenizer.encode("oak é oak")
    assert "".join(pieces_of(TextStream(StopCriteria(tokenizer), context=[1]), tokens)) == " oak é oak"
    assert b"".join(map(TokenBytes(tokenizer), tokens)) == " oak é oak".encode()


def reader_of(name):
    template = Template(Tokenizer(published.tokenizer(name)), None, {})
    return template, ReplyReader(StopCriteria(template.tokenizer), ReplyParser(template))


@pytest.mark.parametrize("name", tiny.slow_but(published.NAMES, "qwen3", "gptoss", "llama3_1", "gemma4", "glm4moe"))
def test_every_templates_turns_stream_without_their_marks(name, monkeypatch):
    template, reader = reader_of(name)
    call = calling("fell", tree="oak")
    messages = [assistant(ANSWER), with_reasoning(assistant(ANSWER), REASONING), call, call | {"content": "I will."}]
    turns = []
    for message in [*messages, with_reasoning(call, REASONING)]:
        with suppress(BadRow):
            chat = Chat(link_calls([user("q"), message]), from_columns=True)
            turns += template.turns(chat, "last", 2**30)[0]
    assert turns
    for turn in turns:
        text = turn.reply.removesuffix(template.end_of_calls).removesuffix(template.end_of_turn)
        tokens = template.tokenizer.encode(text, at_start=False)
        request = Request(template.tokenizer.encode(turn.context), 99, tools=TOOLS)
        whole = reader.last_turn(request, Reply(tokens=tokens))
        parsed_texts = []
        with monkeypatch.context() as patch:
            parse = reader.parser.parse
            patch.setattr(reader.parser, "parse", lambda text, a=parsed_texts, b=parse: a.append(text) or b(text))
            stream = TurnStream(reader, request)
            for token in tokens:
                stream.add([token])
                assert whole.reasoning.startswith(stream.reasoning.strip())
                assert whole.content.strip().startswith(stream.answer.strip())
        assert stream.reasoning.strip() == whole.reasoning
        if ANSWER in text:
            assert stream.answer.strip().startswith(ANSWER.removesuffix(" end."))
        assert len(parsed_texts) <= 8  # once for each mark


def test_ordinary_tokens_that_spell_a_mark_stay_text():
    template, reader = reader_of("gptoss")
    tokenizer = template.tokenizer
    tokens = tokenizer.encode("<|channel|>final<|message|>" + tokenizer.escape("type <|end|> to end"), at_start=False)
    stream = TurnStream(reader, Request([], 99))
    for token in tokens:
        stream.add([token])
    assert stream.answer == "type "
