"""Answers lm-evaluation-harness's requests with Sapwood's engine, by the rules of its own transformers backend."""

import gc
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError
from lm_eval.api.model import TemplateLM
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
from lm_eval.models.utils import (
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
    resolve_max_length,
)
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from sapwood._console import count, progress, warn
from sapwood._data.chat.template import Template
from sapwood._errors import Refused, first_line
from sapwood._inference.engine import Engine
from sapwood._inference.likelihoods import Continuation, Likelihood, likelihoods
from sapwood._inference.replies import Reply, Request, SamplingParams, StopCriteria
from sapwood._inference.stops import generation_settings, stop_token_ids
from sapwood._kernels.sampling import Distribution
from sapwood._models.files.pretrained import PretrainedModel

_logger = logging.getLogger("lm_eval")  # whose warnings are shown once each
_TRANSFORMERS_TOP_K = 50
_APPLIED_OPTIONS = {"until", "max_gen_toks", "max_length", "do_sample", "temperature", "top_k", "top_p"}
# The options of transformers' `generate` that change a reply and that the engine lacks, each with its neutral value.
_LACKED_OPTIONS = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "min_p": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "repetition_penalty": 1,
    "sequence_bias": None,
    "suppress_tokens": None,
    "typical_p": 1,
}


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """A model as lm-eval calls it. Its weights are loaded only when all the tasks' prompts have been made."""

    def __init__(
        self,
        base: PretrainedModel,
        template: Template,
        open_engine: Callable[[], Engine],
        *,
        is_chat: bool = False,
        system: str | None = None,
        seed: int = 0,
    ) -> None:
        """If it `is_chat`, prompts go through the chat template, and a chat with no system prompt gets `system`."""
        super().__init__()
        if is_chat and template.source is None:
            raise Refused(f"--chat needs a chat template, and {base.name} has none. Name one with data.chat_template.")
        self.tokenizer = template.tokenizer.pretrained
        if self.prefix_token_id is None:
            raise Refused(f"lm-eval starts a text with the BOS or EOS token, and {base.name}'s tokenizer has neither.")
        self.is_chat = is_chat
        self.is_working = False  # it stays set if the work fails
        self.max_length = min(resolve_max_length(base.config, self.tokenizer), base.context)
        self._template = template
        self._system = system
        self._seed = seed
        self._open_engine = open_engine
        self._engine: Engine | None = None
        self._prefix_text = self.tokenizer.decode(self.prefix_token_id)
        self._generation_config = generation_settings(base)
        self._stop_criteria = StopCriteria(template.tokenizer, frozenset(stop_token_ids(self._generation_config)))
        if is_chat:
            self._stop_criteria = StopCriteria.of(base, template)
        self._encode = lru_cache(maxsize=4)(self.tokenizer.encode)  # a question's options come in turn
        self._stderr = sys.stderr

    @property
    def is_loaded(self) -> bool:
        """Whether the weights have been loaded."""
        return self._engine is not None

    def close(self) -> None:
        """Frees the weights and the cache."""
        self._engine = None
        gc.collect()  # an engine's parts refer to each other

    def _loaded_engine(self) -> Engine:
        if self._engine is None:
            self._engine = self._open_engine()
        return self._engine

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Marks the block as the model's work, whose messages aren't hidden as lm-eval's are."""
        self.is_working = True
        with redirect_stderr(self._stderr):
            yield
        self.is_working = False

    # Text and tokens

    @property
    def eot_token_id(self) -> int | None:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int | None:
        """The token that stands in for an empty context."""
        bos_token_id = self.tokenizer.bos_token_id
        return self.eot_token_id if bos_token_id is None else bos_token_id

    @property
    def tokenizer_name(self) -> str:
        """The name under which lm-eval would cache prompts."""
        return self._template.fingerprint

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Tokenizes a text. By default the tokenizer adds its BOS token, if it would and the text lacks it."""
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._prefix_text)
        return self._encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Returns a chat's prompt. If the template refuses the chat, it is tried again without its system prompt."""
        if self._system and chat_history[0]["role"] != "system":
            chat_history = [{"role": "system", "content": self._system}, *chat_history]
        source = self._template.source
        options = {
            "chat_template": source["default"] if isinstance(source, dict) else source,
            "tokenize": False,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
            **self._template.arguments,
        }
        try:
            return self.tokenizer.apply_chat_template(chat_history, **options)
        except TemplateError as error:
            if chat_history[0]["role"] != "system":
                raise Refused(f"The chat template refuses a task's chat: {first_line(error)[:200]}") from None
        _logger.warning("The chat template refuses a system prompt, so the task's description is left out.")
        return self.tokenizer.apply_chat_template(chat_history[1:], **options)

    # Scoring

    def _loglikelihood_tokens(self, requests: list[tuple[Any, list[int], list[int]]], **_: Any) -> list[Any]:
        """Returns the log-prob of each continuation after its context, and whether it is the greedy one."""
        with self._working():
            continuations = [self._within_context(context, tokens) for _, context, tokens in requests]
            pairs = zip(requests, continuations, strict=True)
            self._warn_of_cuts(sum(len(kept.context) < len(context) for (_, context, _), kept in pairs))
            return list(map(tuple, self._likelihoods(continuations)))

    def _within_context(self, context: list[int], tokens: list[int]) -> Continuation:
        """Cuts the start of a context so that the model reads at most `max_length` tokens. It never reads the last."""
        if not 0 < len(tokens) <= self.max_length:
            raise Refused(
                f"A task asks for the likelihood of {count(len(tokens), 'token')}, after "
                f"{self.tokenizer.decode(context[-8:])!r}. It must be from 1 to the model's {self.max_length:,}."
            )
        room = self.max_length + 1 - len(tokens)
        if len(context) > room:
            context = context[-room:]
        return Continuation(context or [self.prefix_token_id or 0], tokens)  # a context of white space has no tokens

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        """Returns the log-prob of each whole text, which is scored in windows if it is longer than the context."""
        with self._working():
            windows = []
            text_numbers = []
            for number, request in enumerate(requests):
                (text,) = request.args
                tokens = self.tok_encode(text)
                for window in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1):
                    windows.append(Continuation(*make_disjoint_window(window)))
                    text_numbers.append(number)
            totals = [0.0] * len(requests)
            for number, likelihood in zip(text_numbers, self._likelihoods(windows), strict=True):
                totals[number] += likelihood.log_prob
            return totals

    def _likelihoods(self, continuations: list[Continuation]) -> list[Likelihood]:
        engine = self._loaded_engine()
        with progress("Scoring", len(continuations)) as show:
            return likelihoods(engine, continuations, show)

    def _warn_of_cuts(self, num_cut: int) -> None:
        if num_cut:
            warn(f"the start of {count(num_cut, 'prompt')} was cut off to fit the model's {self.max_length:,} tokens.")

    # Generating

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """Returns the text that the model writes after each context, up to the first of the request's stop strings."""
        with self._working():
            options = [normalize_gen_kwargs(request.args[1], DEFAULT_MAX_GEN_TOKS) for request in requests]
            self._warn_of_unapplied(options)
            prompts = [self.tok_encode(request.args[0]) or [self.prefix_token_id or 0] for request in requests]
            engine_requests = [self._request(prompts[row], options[row], row) for row in range(len(requests))]
            pairs = zip(prompts, engine_requests, strict=True)
            self._warn_of_cuts(sum(len(request.prompt) < len(prompt) for prompt, request in pairs))

            params = list(map(self._sampling_params, options))
            texts = []
            for reply, reply_params in zip(self._replies(engine_requests, params), params, strict=True):
                text = self.tokenizer.decode(reply.tokens, skip_special_tokens=True)
                texts.append(postprocess_generated_text(text, list(reply_params.stop_criteria.strings), None))
            return texts

    def _request(self, prompt: list[int], options: dict[str, Any], row: int) -> Request:
        """Returns a request whose prompt has lost as much of its start as leaves room for the longest reply."""
        max_new_tokens = options["max_gen_toks"]
        room = self.max_length - max_new_tokens
        if room <= 0:
            raise Refused(
                f"A task's replies may have {max_new_tokens:,} tokens, which leaves no room for a prompt in the "
                f"model's {self.max_length:,}. Lower max_gen_toks in a copy of the task, and name it with --task-path."
            )
        prompt = prompt[-room:]
        if "max_length" in options:
            max_new_tokens = min(options["max_length"], self.max_length) - len(prompt)
        return Request(prompt, max_new_tokens, row, is_chat=False)

    def _sampling_params(self, options: dict[str, Any]) -> SamplingParams:
        """Returns how a task's options decode. What they leave open comes from the model, as in transformers."""
        distribution = Distribution()
        if options["do_sample"]:
            settings = self._generation_config | options
            top_k = settings.get("top_k", _TRANSFORMERS_TOP_K) or 0
            distribution = Distribution(options.get("temperature", 1.0), max(top_k, 0), settings.get("top_p") or 1.0)
        until = handle_stop_sequences(options["until"], eos=self.tokenizer.eos_token)
        stop_criteria = replace(self._stop_criteria, strings=(*until, *self._stop_criteria.strings))
        return SamplingParams(stop_criteria, distribution, seed=self._seed)

    def _warn_of_unapplied(self, options: list[dict[str, Any]]) -> None:
        """Names the options of the tasks and of the model that transformers would apply, and the engine doesn't."""
        from_model = {key: value for key, value in self._generation_config.items() if key in _LACKED_OPTIONS}
        unapplied = set()
        for task_options in options:
            for key, value in (from_model | task_options).items():
                if key not in _APPLIED_OPTIONS and value not in (None, _LACKED_OPTIONS.get(key)):
                    source = "the task" if key in task_options else "generation_config.json"
                    unapplied.add(f"{key}={value} from {source}"[:100])
        if unapplied:
            warn(f"replies may differ from lm-eval's own, since these aren't applied: {', '.join(sorted(unapplied))}.")

    def _replies(self, requests: list[Request], params: list[SamplingParams]) -> list[Reply]:
        """Returns a reply to each request, under that request's sampling parameters."""
        engine = self._loaded_engine()
        num_done = 0

        def count_done(reply: Reply) -> None:
            nonlocal num_done
            num_done += reply.is_done

        replies = {}
        for request in sorted(requests, key=lambda request: request.prompt):  # so that a common prefix stays cached
            (replies[request.row],) = engine.add(request, params[request.row], count_done)
        with progress("Answering", len(requests)) as show:
            while engine.has_work:
                engine.step()
                show(num_done)
        return [replies[request.row] for request in requests]
