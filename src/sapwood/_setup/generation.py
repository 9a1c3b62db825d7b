"""Decides how a model's replies are sampled, limited and parsed, for every command that generates."""

from collections.abc import Iterable
from dataclasses import replace

from sapwood._config.sampling import DEFAULT_MAX_NEW_TOKENS
from sapwood._data.chat.reply_parser import ReplyParser
from sapwood._data.prepare import rules_for
from sapwood._data.records import BadRow
from sapwood._data.store.dataset import TokenDataset
from sapwood._data.store.findings import shared_format
from sapwood._errors import Refused, first_line
from sapwood._evaluation.judge.rubric import Rubric
from sapwood._evaluation.questions import Question, questions_in
from sapwood._inference.choices import ChoiceEncoder, answers_in
from sapwood._inference.constraints import Constraints
from sapwood._inference.engine import Engine
from sapwood._inference.generator import Generator
from sapwood._inference.grammars import JsonGrammars
from sapwood._inference.replies import Choices, ReplyReader, SamplingParams, StopCriteria
from sapwood._kernels.sampling import Distribution
from sapwood._setup.datasets import prepare_data
from sapwood._setup.model_files import ModelFiles

_MAX_NEW_TOKENS_FOR_REASONING = 4096


class GenerationSetup:
    """The `sampling` settings, resolved for one model. It loads no weights."""

    def __init__(self, files: ModelFiles, trained_on: Iterable[TokenDataset] = ()) -> None:
        """Resolves the settings. `trained_on` is the training data, if the caller has already prepared it."""
        self._files = files
        self._config = files.config
        chat_format = files.chat_format
        stop_criteria = StopCriteria.of(files.base, files.template, chat_format.stop)
        distribution = Distribution(chat_format.temperature, chat_format.top_k, chat_format.top_p)
        sampling = files.config.sampling
        self.params = SamplingParams(
            stop_criteria, distribution, sampling.samples, files.config.seed, gives_probabilities=sampling.probabilities
        )

        trained_on = list(trained_on)
        findings = [store.findings for dataset in trained_on for store in dataset.stores]
        trained_format = shared_format(findings)
        self._longest_reply = max(chat_format.longest_reply, trained_format.longest_reply)

        self.reader = ReplyReader(stop_criteria, ReplyParser(files.template))
        # The replies in the data are read without `sampling.stop`.
        self._data_reader = replace(self.reader, stop_criteria=StopCriteria.of(files.base, files.template))

        if sampling.constraint_key and files.base.labels:
            raise Refused(f"{sampling.constraint_key} is for a language model. A scoring head has its own labels.")
        self.grammars = JsonGrammars(files.template, self.reader)  # which does no work until it has a schema
        self.json_schema = sampling.fixed_json_schema
        if self.json_schema is not None:
            self.grammars.compile(self.json_schema)  # so that a bad one is refused before any weights load
        rules = rules_for(self._config.data, files.base.context, files.base.text_config.vocab_size)
        self.constraints = Constraints(sampling, ChoiceEncoder(files.template, rules), self.grammars)
        self.choices = self._choices(trained_on)

    def _choices(self, trained_on: list[TokenDataset]) -> Choices | None:
        """Returns the choices that are the same for every prompt, or None if there are none or each row has its own."""
        choices = self._config.sampling.choices
        if choices is None or self.constraints.reads_rows:
            return None
        if choices == "auto":
            return self._choices_from_training(trained_on)
        try:
            return self.constraints.choice_encoder.encode(choices)
        except BadRow as bad:
            raise Refused(f"In sampling.choices, {bad}.") from None

    def refuse_constraints_from_rows(self, asker: str) -> None:
        """Refuses choices or a schema that come from a column, for an `asker` such as "a chat" that has no rows."""
        if self.constraints.reads_rows:
            key = self._config.sampling.constraint_key
            raise Refused(
                f"{key} names a column, and {asker} has no rows. Give one for all prompts, or set {key}=null."
            )

    def _choices_from_training(self, trained_on: list[TokenDataset]) -> Choices:
        """Returns the answers in the training data as choices. It prepares that data if `trained_on` is empty."""
        try:
            if not self._config.data.train:
                raise Refused("data.train isn't set.")
            if self._config.samples_to_train:
                raise Refused("the run's rows were prompts.")
            if not trained_on:
                trained_on = prepare_data(self._files, quiet=True).whole
        except Refused as refusal:
            raise Refused(
                f"sampling.choices=auto takes the answers seen in training, but: {first_line(refusal)}"
            ) from None
        return answers_in(trained_on, self._data_reader)

    def generator(self, engine: Engine) -> Generator:
        """Returns a generator that asks an engine with these settings."""
        return Generator(engine, self.params, self._files.base.context, self.choices)

    def questions(self, dataset: TokenDataset, with_rows: bool = False) -> list[Question]:
        """Returns the trained turns of up to `eval.limit` examples. `with_rows` adds their rows, as a scorer may."""
        settings = self._config.eval
        with_rows = with_rows or settings.reads_rows
        questions = questions_in(dataset, settings.limit, self._data_reader, self.constraints, with_rows)
        if settings.uses_judge:
            Rubric(self._config.judge.rubric or "").check(questions)
        return questions

    def max_new_tokens(self) -> int:
        """Returns the most tokens that a reply to a prompt may have."""
        return max_new_tokens(self._files, self._longest_reply)

    def max_new_tokens_for(self, questions: list[Question], only_matches: bool) -> int:
        """Returns the most tokens that an evaluation's replies may have.

        With `only_matches`, all that is asked is whether a reply equals the expected one, so it may stop once it is
        longer.
        """
        longest_expected = max((question.expected_length for question in questions), default=0)
        if only_matches:
            default = longest_expected * 9 // 8 + 8
        else:
            default = max(_default_limit(self._files, self._longest_reply), 2 * longest_expected)
        limits = (self._config.eval.max_new_tokens, self._config.sampling.max_new_tokens)
        return next((limit for limit in limits if limit != "auto"), default)

    def only_matches(self, questions: list[Question]) -> bool:
        """Returns whether a reply that is longer than the expected one is wrong by every scorer, however it ends."""
        has_calls = any(question.expected_calls for question in questions)  # any text may come before a tool call
        may_reason = self._files.template.invites_reasoning or any(question.expects_reasoning for question in questions)
        return set(self._config.eval.scorers) <= {"exact_match"} and not has_calls and not may_reason


def max_new_tokens(files: ModelFiles, longest_reply: int) -> int:
    """Returns the most tokens that a reply may have. `longest_reply` is the longest that the model was trained on."""
    limits = (files.config.sampling.max_new_tokens, files.config.eval.max_new_tokens)
    default = _default_limit(files, longest_reply)
    return next((limit for limit in limits if limit != "auto"), default)


def _default_limit(files: ModelFiles, longest_reply: int) -> int:
    """Returns what `max_new_tokens=auto` stands for."""
    if not longest_reply and files.template.invites_reasoning:
        return _MAX_NEW_TOKENS_FOR_REASONING
    return max(DEFAULT_MAX_NEW_TOKENS, 2 * longest_reply)
