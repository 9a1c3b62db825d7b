"""A judge that runs on Sapwood's own engine, on the first rank's device."""

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import count

from sapwood._config.load import load
from sapwood._data.records import BadRow, Chat
from sapwood._errors import Refused
from sapwood._evaluation.judge.rubric import Rubric
from sapwood._evaluation.judge.scorer import Keep
from sapwood._evaluation.judge.verdicts import Verdict
from sapwood._hashing import digest
from sapwood._inference.chats import PromptTooLong, chat_tokens
from sapwood._inference.generator import Generator, open_engine
from sapwood._inference.replies import Reply, Request
from sapwood._models.execution import DTYPES
from sapwood._plan.plan import SamplingPlan
from sapwood._planner.sampling import SamplingLoad, WeightCopies, plan_sampling
from sapwood._planner.settings import PlanSettings
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_files import ModelFiles

# It sizes the cache, which stands beside a model that trains. One long request may take all of it.
_LOAD = SamplingLoad(replies=32, prompt_length=512, reply_length=8)
_DECIMALS = 4  # of a score; later ones depend on what a request was batched with


class LocalJudge:
    """A language model that can only answer on the rubric's scale. Its weights load when it is first asked.

    A score is the mean over the verdicts, weighted by their probabilities. That tells apart replies to which a small
    model would always give the same verdict.
    """

    def __init__(self, name: str, rubric: Rubric, device: str, trust_remote_code: bool) -> None:
        self.name = name
        self._rubric = rubric
        sampling = {"choices": list(rubric.scale.scores), "probabilities": True}
        settings = {"model": name, "device": device, "trust_remote_code": trust_remote_code, "sampling": sampling}
        self._files = ModelFiles(load([settings]))
        try:
            has_scoring_head = bool(self._files.base.labels)
        except Refused as refusal:
            raise Refused(f"judge.model can't be used: {refusal}") from None
        if has_scoring_head:
            raise Refused(f"judge.model is a language model, and {name} has a scoring head. Name it in grpo.rewards.")
        self._generation = GenerationSetup(self._files)
        self._inference = InferenceSetup.here(self._files)

    @property
    def weight_bytes(self) -> int:
        """The memory that the weights and the cache take on the device."""
        return self._inference.weight_bytes + self._plan.total_bytes

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the model, with its weights and how it is prompted."""
        files = self._files
        return digest(files.base.fingerprint(with_weights=True), files.template.fingerprint, files.chat_format.system)

    @cached_property
    def _plan(self) -> SamplingPlan:
        inference = self._inference
        settings = PlanSettings.of(self._files.config)
        itemsize = DTYPES[inference.precision].itemsize
        model = inference.spec.meta_model
        return plan_sampling(settings, inference.hardware, model, itemsize, _LOAD, inference.room(), WeightCopies())

    @cached_property
    def _generator(self) -> Generator:
        return self._generation.generator(open_engine(self._inference.load(), self._plan))

    def check(self) -> None:
        """Refuses a model that lacks its weights, or that can't be given even the rubric alone."""
        try:
            _ = self.fingerprint
            self._request(self._rubric.trial_request())
        except (Refused, BadRow) as cause:
            raise Refused(f"The judge {self.name} can't be asked: {cause}") from None

    def judge(self, requests: Mapping[str, str], keep: Keep, on_progress: Callable[[int], None]) -> None:
        """Gives `keep` all the verdicts together, so that a resumed run batches the same requests."""
        verdicts = {}
        tokenized = {}
        for key, text in requests.items():
            try:
                tokenized[key] = self._request(text)
            except PromptTooLong as cause:
                verdicts[key] = Verdict(None, f"the request is too long. {cause}", is_refusal=True)

        done_counts = count(1)
        replies = self._generator.replies(list(tokenized.values()), lambda _: on_progress(next(done_counts)))
        self._generator.engine.clear()  # training needs the cache's memory
        for key, reply in zip(tokenized, replies, strict=True):
            verdicts[key] = self._verdict(reply)
        keep(verdicts)

    def _request(self, text: str) -> Request:
        """Returns the engine's request for a text. Raises `PromptTooLong` if it leaves no room for a verdict."""
        assert self._generation.choices
        longest_verdict = max(map(len, self._generation.choices.values()))
        context = min(self._files.base.context, self._plan.tokens) - longest_verdict
        messages = [{"role": "user", "content": text}]
        if system := self._files.chat_format.system:
            messages.insert(0, {"role": "system", "content": system})
        return Request(chat_tokens(self._files.template, Chat(messages), context), longest_verdict)

    def _verdict(self, reply: Reply) -> Verdict:
        if not reply.probabilities:
            return Verdict(None, f"it gave no verdict: {reply.error}.", is_refusal=True)
        scores = self._rubric.scale.scores
        mean = sum(probability * scores[verdict] for verdict, probability in reply.probabilities.items())
        if not 0 <= round(mean, _DECIMALS) <= 1:
            return Verdict(None, "its probabilities weren't finite.", is_refusal=True)
        return Verdict(round(mean, _DECIMALS))
