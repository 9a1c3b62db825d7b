"""`sapwood chat`."""

from functools import partial
from pathlib import Path

from sapwood._commands.job import Job
from sapwood._config.schema import Config
from sapwood._console import say
from sapwood._data.records import BadRow, Chat, Message
from sapwood._errors import Refused
from sapwood._results.generate import Generator

_LONGEST_REPLY = 512


def chat(config: Config, run: Path | None, prompt: str | None) -> str:
    job = Job.of_result(config, run)
    template, most = job.template, config.eval.max_new_tokens
    generator = Generator(job.base, template, *job.inference())
    sources = config.data.train or ()
    system = sources[0].system if len(sources) == 1 and sources[0].system else config.data.system
    messages: list[Message] = [{"role": "system", "content": system}] if system else []

    def answer(text: str, streaming: bool) -> str:
        messages.append({"role": "user", "content": text})
        try:
            context = template.tokenizer.encode(template.prompt(Chat(messages)))
        except BadRow as bad:
            raise Refused(f"The prompt can't be used: {bad}.") from None
        room = job.base.context - len(context)
        if not context or room < 1:
            raise Refused(f"The chat has {len(context):,} tokens, and the model takes 1 to {job.base.context - 1:,}.")
        show = partial(print, end="", flush=True) if streaming else None
        reply = generator.reply(context, min(_LONGEST_REPLY if most == "auto" else most, room), show)
        messages.append({"role": "assistant", "content": reply})
        return reply

    if prompt is not None:
        return answer(prompt, streaming=False)
    say("Type a message. Ctrl-D ends the chat.")
    reply = ""
    while True:
        try:
            text = input("\n> ")
        except EOFError:
            return reply
        if text.strip():
            reply = answer(text, streaming=True)
            print()
