"""Runs an exported folder in transformers, with nothing but the folder's own files, as a user's program would."""

import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch

from sapwood import _compat
from sapwood._data.chat.template import Template
from sapwood._errors import SapwoodError, first_line
from sapwood._evaluation.outside import OutsideModel, Prompting, Response, answer_from
from sapwood._evaluation.questions import Question

_TOKENS_PER_BATCH = 2**13
_MAX_BATCH = 32


class TransformersModel(OutsideModel):
    """A language model in transformers, which is asked greedily and for text alone."""

    def __init__(self, folder: Path, device: str, dtype: torch.dtype, runs_code: bool) -> None:
        import transformers

        self.engine = f"transformers {transformers.__version__}"
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=runs_code)
            with redirect_stderr(io.StringIO()):  # compressed-tensors has progress bars that can't be turned off
                self._model = transformers.AutoModelForCausalLM.from_pretrained(
                    folder, dtype=dtype, trust_remote_code=runs_code
                ).to(device)
        except Exception as error:  # transformers and its quantizers raise many kinds
            raise SapwoodError(f"transformers can't load it: {first_line(error)}") from None
        _compat.use_plain_kernels_on_the_cpu(self._model)

    def has_tokens_of(self, template: Template, question: Question) -> bool:
        return bool(self._tokenizer.get_vocab() == template.tokenizer.pretrained.get_vocab())

    @torch.no_grad()
    def respond(
        self,
        questions: Sequence[Question],
        prompting: Prompting,
        max_new_tokens: int,
        on_progress: Callable[[int], None],
    ) -> list[Response]:
        prompts = [self._prompt_tokens(question, prompting) for question in questions]
        waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        responses = {}
        while waiting:
            size = min(max(_TOKENS_PER_BATCH // (len(prompts[waiting[0]]) + max_new_tokens), 1), _MAX_BATCH)
            batch = waiting[:size]
            waiting = waiting[size:]
            batch_prompts = [prompts[index] for index in batch]
            replies = self._generate(batch_prompts, max_new_tokens)
            losses = self._losses(batch_prompts, [list(questions[index].expected_tokens) for index in batch])
            for index, (tokens, is_cut), loss in zip(batch, replies, losses, strict=True):
                # All that it generated is kept, so that a reply which runs past its end is seen to.
                reply = prompting.reader.parser.parse(
                    self._text(prompts[index], tokens, prompting), questions[index].tools
                )
                responses[index] = Response(answer_from(questions[index], 0, reply, is_cut), prompts[index], loss)
            on_progress(len(responses))
        return [responses[index] for index in range(len(prompts))]

    def _prompt_tokens(self, question: Question, prompting: Prompting) -> list[int]:
        text = prompting.text_of(question)
        if text is not None:
            return list(self._tokenizer.encode(text))
        messages = list(map(prompting.template.adapt_message, prompting.messages_of(question)))
        is_begun = messages[-1]["role"] == "assistant"
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=question.tools,
                add_generation_prompt=not is_begun,
                continue_final_message=is_begun,
                tokenize=False,
                **prompting.template_args_of(question),
            )
        except Exception as error:  # a template is a program, and can raise anything
            where = f"{question.file}, line {question.line}"
            raise SapwoodError(f"its chat template refuses {where}: {first_line(error)}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _generate(self, prompts: list[list[int]], max_new_tokens: int) -> list[tuple[list[int], bool]]:
        """Returns each reply's tokens without the stop token, and whether it went on to its limit."""
        inputs = self._padded_on_the_left(prompts)
        settings = self._model.generation_config
        stop_tokens = (
            torch.tensor(settings.eos_token_id if settings.eos_token_id is not None else []).flatten().tolist()
        )
        output = self._model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=max_new_tokens,
            pad_token_id=stop_tokens[0] if stop_tokens else 0,
            tokenizer=self._tokenizer,
        )
        replies = []
        for tokens in output[:, inputs["input_ids"].shape[1] :].tolist():
            end = next((index for index, token in enumerate(tokens) if token in stop_tokens), len(tokens))
            replies.append((tokens[:end], end == max_new_tokens))
        return replies

    def _text(self, prompt: list[int], tokens: list[int], prompting: Prompting) -> str:
        """Returns a turn's text up to any of the folder's stop strings, with any start of it that the prompt wrote."""
        text = prompting.template.tokenizer.decode_escaped(tokens)
        for stop in self._model.generation_config.stop_strings or ():
            text = text.partition(stop)[0]
        return prompting.reader.parser.opening(prompt) + text

    def _losses(self, prompts: list[list[int]], replies: list[list[int]]) -> list[float | None]:
        """Returns the summed loss of each reply after its prompt, or None for an empty one."""
        losses: list[float | None] = []
        for prompt, reply in zip(prompts, replies, strict=True):
            if not reply:
                losses.append(None)
                continue
            tokens = torch.tensor([prompt + reply], device=self._model.device)
            logits = self._model(tokens[:, :-1], logits_to_keep=len(reply)).logits[0, -len(reply) :]
            losses.append(
                torch.nn.functional.cross_entropy(logits.float(), tokens[0, len(prompt) :], reduction="sum").item()
            )
        return losses

    def _padded_on_the_left(self, sequences: list[list[int]]) -> dict[str, Any]:
        width = max(map(len, sequences))
        tokens = [[0] * (width - len(sequence)) + sequence for sequence in sequences]
        mask = [[0] * (width - len(sequence)) + [1] * len(sequence) for sequence in sequences]
        device = self._model.device
        return {"input_ids": torch.tensor(tokens, device=device), "attention_mask": torch.tensor(mask, device=device)}
