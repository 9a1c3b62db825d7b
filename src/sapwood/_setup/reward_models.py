"""Scores GRPO's samples with reward models, on the tuned decoder or else through their transformers class.

The "tuned decoder" is Sapwood's own implementation of a model.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from sapwood._config.load import load
from sapwood._config.scorers import JUDGE, NAMED_SCORERS, is_code
from sapwood._data.records import Chat
from sapwood._data.store.tasks import Rendered
from sapwood._errors import Refused
from sapwood._evaluation.judge.scorer import Judge
from sapwood._evaluation.questions import Answer
from sapwood._evaluation.scorers import Scores
from sapwood._hashing import digest
from sapwood._inference.heads import head_outputs
from sapwood._models.hf.classifier import HFClassifier
from sapwood._planner.hardware import Hardware
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_files import ModelFiles
from sapwood._setup.scoring import judge_for

_MICRO_TOKENS = 2048


class RewardModel:
    """A sequence classifier with one label, which scores replies. Its weights load when it is first called.

    It is unsharded on the first rank's device, and reads each chat through its own tokenizer and template.
    """

    def __init__(self, name: str, device: str, trust_remote_code: bool) -> None:
        config = load([{"model": name, "device": device, "trust_remote_code": trust_remote_code}])
        self._files = ModelFiles(config)
        if len(self._files.base.labels) != 1:
            raise Refused(f"The reward {name} isn't a reward model: a sequence classifier with one label.")
        self._inference = InferenceSetup.here(self._files)
        self._is_tuned = self._inference.spec.tuned_config is not None

    @property
    def parameters(self) -> int:
        """The number of parameters in the model."""
        return self._inference.parameters if self._is_tuned else self._classifier.weight_bytes // 4

    def weight_bytes_on(self, hardware: Hardware) -> int:
        """Returns the memory that the model's weights take on a device, which may be one that is only named."""
        if not self._is_tuned:
            return self._classifier.weight_bytes
        is_present = hardware.kind == self._inference.hardware.kind
        return (self._inference if is_present else InferenceSetup(self._files, hardware)).weight_bytes

    @cached_property
    def _classifier(self) -> HFClassifier:
        return HFClassifier(self._files.base, torch.device(self._inference.hardware.kind))

    @cached_property
    def _model(self) -> Any:
        return self._inference.load()

    def fingerprint(self) -> str:
        """Returns a digest of the model, with its weights and its chat template."""
        return digest(self._files.base.fingerprint(with_weights=True), self._files.template.source)

    def __call__(self, answers: Sequence[Answer]) -> Scores:
        """Returns a score for each answer."""
        chats = [self._chat(answer) for answer in answers]
        if self._is_tuned:
            outputs = head_outputs(self._model, [self._tokens(chat) for chat in chats], _MICRO_TOKENS)
            return outputs[:, 0].tolist()
        if self._files.template.source:
            return list(self._classifier.scores([{"input_ids": self._tokens(chat)} for chat in chats]))
        return list(self._classifier.scores([self._encode_as_pair(chat) for chat in chats]))

    def _chat(self, answer: Answer) -> Chat:
        """Returns the chat to score: the prompt and the reply's last turn, as TRL gives it.

        If the prompt had begun the assistant's turn, the reply follows that prefill.
        """
        assert answer.question.original
        prompt = list(answer.question.original.messages)
        prefill = ""
        if prompt[-1]["role"] == "assistant":
            prefill = prompt.pop()["content"]
        content = answer.messages[-1]["content"]
        if not content.startswith(prefill):
            content = prefill + content
        system = self._files.chat_format.system
        if system and prompt[0]["role"] != "system":
            prompt.insert(0, {"role": "system", "content": system})
        return Chat([*prompt, {"role": "assistant", "content": content}])

    def _tokens(self, chat: Chat) -> list[int]:
        """Returns a chat's tokens, or only the last of them if the chat is too long for the model."""
        template = self._files.template
        task = self._files.task
        rendered = Rendered(template.whole(chat), not template.source)
        tokens = task.tokens(rendered, template.tokenizer.encode(rendered.text), template.tokenizer.begin)
        return tokens[1 - self._max_length :]

    def _encode_as_pair(self, chat: Chat) -> dict[str, list[int]]:
        """Encodes a chat for an encoder without a chat template, which reads a question and an answer as a pair."""
        *prompt, reply = (message["content"] for message in chat.messages)
        options = {"truncation": True, "max_length": self._max_length, "split_special_tokens": True}
        return dict(self._files.template.tokenizer.pretrained("\n\n".join(prompt), reply, **options))

    @property
    def _max_length(self) -> int:
        if self._is_tuned:
            return self._files.base.context
        return int(min(self._files.base.context, self._files.template.tokenizer.pretrained.model_max_length))


ScoringModels = dict[str, RewardModel | Judge]  # by title


def reward_models(files: ModelFiles) -> ScoringModels:
    """Returns the models that score a run's replies: the reward models in `grpo.rewards`, and any judge."""
    config = files.config
    rewards = config.grpo.scorers if config.grpo else {}
    names = {title: name for title, name in rewards.items() if name not in NAMED_SCORERS and not is_code(name)}
    models: ScoringModels = {}
    for title, name in names.items():
        models[title] = RewardModel(name, config.device, config.trust_remote_code)
    if config.uses_judge:
        models[JUDGE] = judge_for(config)
    return models


def judge_among(models: ScoringModels) -> Judge | None:
    """Returns the judge, if it is one of the models. A reward model may have the same title."""
    model = models.get(JUDGE)
    return model if isinstance(model, Judge) else None
