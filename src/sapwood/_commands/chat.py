"""`sapwood chat`: replies to one prompt, or talks with the user on the terminal."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sapwood._config.schema import Config
from sapwood._console import say
from sapwood._data.chat.reply_parser import Call, ParsedReply
from sapwood._data.read.messages import with_reasoning
from sapwood._errors import Refused, UsersCodeFailed
from sapwood._inference.generator import Generator
from sapwood._process import command_settings
from sapwood._results.conversation import Conversation
from sapwood._results.episode_chat import EpisodeChat
from sapwood._results.episode_player import EpisodePlayer
from sapwood._results.exporting import export_if_needed
from sapwood._results.weights import Step
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_files import ModelFiles


@command_settings()
def chat(
    config: Config,
    run: Path | None,
    prompt: str | None,
    tools_file: Path | None,
    stream: Callable[[str], None] | None = None,
    images: Sequence[Any] = (),
    step: Step = None,
    plays_episodes: bool = False,
) -> str:
    """Returns the model's reply to `prompt`. Without one, it chats on the terminal and returns the last reply.

    If it `plays_episodes`, each prompt starts an episode of its own.
    """
    with export_if_needed(config, run, step) as exported:
        files = ModelFiles.of_result(config, run, result=exported)
        generation = GenerationSetup(files)
        inference = InferenceSetup.here(files)
        if config.sampling.samples > 1:
            say("A chat has one reply to each message, whatever sampling.samples is.")
        if plays_episodes:
            episodes = EpisodeChat(files, generation, EpisodePlayer(files, generation))
            if prompt is None:
                return _play_on_the_terminal(episodes, generation.generator(inference.engine()))
            question = episodes.question(prompt)  # which may be refused, before the weights load
            return episodes.play(question, generation.generator(inference.engine()), stream)

        conversation = Conversation(files, generation, images, tools_file)
        generator = generation.generator(inference.engine())
        if prompt is None:
            return _chat_on_the_terminal(conversation, generator)
        conversation.ask(prompt)
        return conversation.reply(generator, stream).text


def _play_on_the_terminal(episodes: EpisodeChat, generator: Generator) -> str:
    """Plays and prints an episode for each line that is typed until the input ends, and returns the last reply."""
    say("Type a prompt, or a row as a JSON object. Each starts an episode. Ctrl-D ends the chat.")
    reply = ""
    number = 0
    while True:
        try:
            text = input("\n> ")
        except EOFError:
            return reply
        if not text.strip():
            continue
        try:
            reply = episodes.play(episodes.question(text, number), generator, partial(print, end="", flush=True))
            print()
        except (Refused, UsersCodeFailed) as failure:
            say(str(failure))
        number += 1


def _chat_on_the_terminal(conversation: Conversation, generator: Generator) -> str:
    """Reads messages and prints replies until the input ends, and returns the last reply.

    When the model calls tools, the user types each call's result in place of a message.
    """
    say("Type a message. Ctrl-D ends the chat.")
    reply = ParsedReply()
    calls: Sequence[Call] = ()
    while True:
        try:
            if calls:
                results = [input(f"\nResult of {call['name']}> ") for call in calls]
            else:
                text = input("\n> ")
        except EOFError:
            return reply.text
        if calls:
            conversation.messages.extend({"role": "tool", "content": result} for result in results)
        elif text.strip():
            conversation.ask(text)
        else:
            continue

        reply = conversation.reply(generator, partial(print, end="", flush=True))
        print()
        calls = reply.calls if conversation.tools else ()
        kept_reply = reply if calls else ParsedReply.plain(reply.text)
        conversation.messages.append(with_reasoning(kept_reply.message(), reply.reasoning))
