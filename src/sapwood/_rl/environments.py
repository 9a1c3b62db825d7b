"""Episodes in which the model calls tools: plain functions, or the methods of an environment as TRL defines one."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sapwood._config.methods import Grpo
from sapwood._data.chat.template import Template
from sapwood._data.chat.tokenizer import MAX_CHARACTERS_PER_TOKEN
from sapwood._data.records import BadRow, Chat, Message
from sapwood._errors import Refused, UsersCodeFailed
from sapwood._evaluation.questions import Answer, Question
from sapwood._inference.replies import ReplyReader, Request
from sapwood._rl.episode_loop import Episode
from sapwood._rl.episodes import Limits, Policy, UsersEpisodes, as_reward
from sapwood._rl.rewards import Rewards
from sapwood._rl.tools import Tools, methods_of
from sapwood._rl.trajectory import Trajectory, Turn, trajectory_of
from sapwood._rl.user_calls import EpisodeFailed, UsersCalls
from sapwood._user_code import USERS_ERRORS, accepted, called, described, load_function

_ROWS_TRIED = 4


class ToolEpisodes(UsersEpisodes):
    """An episode goes on for as long as the model calls tools. With an environment, each has a new instance of it."""

    def __init__(
        self, settings: Grpo, template: Template, reader: ReplyReader, limits: Limits, rewards: Rewards
    ) -> None:
        """Loads the tools and the environment, and raises `Refused` if the chat template can't carry them."""
        self._settings = settings
        self._template = template
        self._reader = reader
        self._limits = limits
        self._rewards = rewards
        self._factory = load_function(settings.environment) if settings.environment else None
        self.tools = Tools(settings, template, reader.parser, limits.max_new_tokens)

    def try_on(self, questions: Sequence[Question]) -> None:
        """Resets an environment for the first rows, until one gives a prompt. It refuses one that fails on them all."""
        if not self._factory:
            return
        for question in questions[:_ROWS_TRIED]:
            try:
                environment = called(self._factory, {})
                try:
                    self._first_prompt(question, called(environment.reset, _row_for_reset(environment, question)))
                finally:
                    _finish(environment)
            except EpisodeFailed as failure:
                cause = str(failure)
            except USERS_ERRORS as error:
                cause = described(error)
            else:
                if not self._settings.rewards and not hasattr(environment, "get_reward"):
                    raise Refused(f"{self._settings.environment} has no get_reward. Add one, or set grpo.rewards.")
                return
        raise Refused(f"{self._settings.environment} can't start on {question.file}, line {question.line}: {cause}")

    def play(self, question: Question, sample: int, policy: Policy) -> Episode[Trajectory]:
        calls = UsersCalls(self._settings.timeout_seconds)
        environment = None
        try:
            observation = None
            if self._factory:
                environment = yield from calls.result("The environment", self._factory)
                reset = partial(environment.reset, **_row_for_reset(environment, question))
                observation = yield from calls.result("reset", reset)
            prompt_messages, prompt = self._first_prompt(question, observation)
            methods = methods_of(environment) if self._factory else {}
            trajectory = yield from self._turns(question, sample, prompt, policy, calls, methods)
            trajectory = replace(trajectory, prompt=prompt_messages)
            if not self._factory:
                return trajectory
            rewards = yield from self._rewards_from(environment, trajectory.answer(question), policy.step, calls)
            return replace(trajectory, rewards=rewards)
        finally:
            calls.close(None if environment is None else partial(_finish, environment))

    def _first_prompt(self, question: Question, observation: Any) -> tuple[list[Message] | None, list[int]]:
        """Returns an episode's prompt, as messages if it isn't just its row's, and as tokens.

        As in TRL, what `reset` has returned is added to the end of the last message.
        """
        assert question.original
        *earlier, last = question.original.messages
        if observation is None:
            if not last["content"] and not question.images:
                raise EpisodeFailed("the row has no prompt, and reset returned none. Name a column with data.prompt")
            return None, question.context.tolist()
        if not isinstance(observation, str):
            raise EpisodeFailed(f"reset returned a {type(observation).__name__}, and it should return text or None")
        if question.images:
            raise EpisodeFailed("reset returned text, which can't be added to a prompt that has images")

        messages = [*earlier, last | {"content": last["content"] + observation}]
        chat = replace(question.original.chat or Chat([]), messages=messages, tools=question.tools)  # type: ignore[arg-type]
        try:
            prompt = self._template.prompt_tokens(chat, self._check_length)
        except BadRow as bad:
            raise EpisodeFailed(f"the prompt can't be used: {bad}") from None
        if self._limits.room_after(prompt) < 1:
            raise EpisodeFailed(
                f"the prompt has {len(prompt):,} tokens, and data.max_length is {self._limits.max_length:,}"
            )
        return messages, prompt

    def _check_length(self, text: str) -> None:
        if len(text) > self._limits.max_length * MAX_CHARACTERS_PER_TOKEN:
            raise BadRow(f"it has {len(text):,} characters, far more than data.max_length allows")

    def _turns(
        self,
        question: Question,
        sample: int,
        prompt: list[int],
        policy: Policy,
        calls: UsersCalls,
        methods: Mapping[str, Callable[..., Any]],
    ) -> Episode[Trajectory]:
        """Samples turns until the model makes no call or reaches a limit. Tools' results count towards its tokens."""
        params = replace(policy.generator.params, samples=1)
        max_length = len(prompt) + self._limits.room_after(prompt)
        request: Request = question.request(0, 0)._replace(prompt=prompt)
        turns: list[Turn] = []
        messages: list[Message] = []
        while True:
            row = policy.row_for(question, sample, len(turns))
            request = request._replace(max_new_tokens=max_length - len(request.prompt), row=row)
            (reply,) = yield from policy.replies(request, params)
            turns.append(Turn(request.prompt, reply))
            parsed = self._reader.last_turn(request, reply)
            is_cut = reply.is_cut
            if (
                is_cut
                or reply.error
                or not parsed.calls
                or not self.tools.definitions
                or len(turns) >= self._settings.max_turns
            ):
                break
            results, result_tokens = yield from self.tools.run(parsed.calls, methods, request.template_args, calls)
            context = request.prompt + reply.tokens + result_tokens
            if len(context) >= max_length:
                is_cut = True
                break
            messages += [parsed.message(self._reader.parser.reasoning_key), *results]
            request = request._replace(prompt=context)

        messages.append(parsed.message(self._reader.parser.reasoning_key))
        completion = self._reader.completion(reply, earlier_tokens=request.prompt[len(prompt) :])
        return trajectory_of(turns, Answer(question, sample, parsed, [], completion, messages, is_cut))

    def _rewards_from(
        self, environment: Any, answer: Answer, step: int, calls: UsersCalls
    ) -> Episode[dict[str, float | None]]:
        """Returns the rewards that need the instance: its own, and those of the functions that take `environments`."""
        rewards = {}
        if hasattr(environment, "get_reward"):
            value = yield from calls.result("get_reward", environment.get_reward)
            rewards[type(environment).__name__] = as_reward("get_reward", value)
        if self._rewards.reads_environments:
            (outcome,) = yield from calls.outcomes([partial(self._rewards.of_episode, answer, environment, step)])
            if outcome.error is not None:
                cause = outcome.error if isinstance(outcome.error, UsersCodeFailed) else described(outcome.error)
                raise EpisodeFailed(str(cause))
            rewards |= outcome.value
        return rewards


def _row_for_reset(environment: Any, question: Question) -> dict[str, Any]:
    """Returns a copy of those of a row's columns that an environment's `reset` takes."""
    assert question.original
    return copy.deepcopy(accepted(environment.reset, question.original.columns))


def _finish(environment: Any) -> None:
    """Lets an instance free what it holds, if it is a context manager. A method called `close` would be a tool."""
    for name in "__aexit__", "__exit__":
        if hasattr(environment, name):
            called(partial(getattr(environment, name), None, None, None), {})
            return
