"""The engine for a model that runs through its transformers class, in padded batches of that class's `generate`."""

from collections import defaultdict, deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood._data.batching.packer import ForestPacker
from sapwood._data.examples import Example
from sapwood._forest import Forest
from sapwood._inference.choices import sample_choices
from sapwood._inference.drawing import TokenSampler, score_candidates
from sapwood._inference.engine import Engine
from sapwood._inference.replies import Reply, Request, SamplingParams, Watch
from sapwood._inference.sequences import SampledSequence, ScoredSequence
from sapwood._models.causal_lm import CausalLM
from sapwood._plan.plan import SamplingPlan


class _ChoiceRequest(NamedTuple):
    """A request that is restricted to choices, with all that is needed to answer it."""

    model: CausalLM
    request: Request
    params: SamplingParams
    replies: list[Reply]
    watch: Watch


class PaddedEngine(Engine):
    """Each step takes one batch to the end of its replies. Nothing is cached from one step to the next, or drafted."""

    def __init__(self, model: CausalLM, plan: SamplingPlan) -> None:
        super().__init__(model, plan)
        self.reset()

    def reset(self) -> None:
        self._waiting: list[SampledSequence] = []
        self._choice_requests = deque[_ChoiceRequest]()
        # Sequences are scored together only if they agree in their tokens' and their scored positions' numbers.
        self._scored_by_shape = defaultdict[tuple[int, int], list[ScoredSequence]](list)

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._choice_requests or self._scored_by_shape)

    def _queue(
        self, model: CausalLM, request: Request, params: SamplingParams, replies: list[Reply], watch: Watch
    ) -> None:
        if request.choices:
            self._choice_requests.append(_ChoiceRequest(model, request, params, replies, watch))
        else:
            self._waiting += SampledSequence.group_of(model, request, params, replies, watch)

    def _queue_scored(self, sequence: ScoredSequence) -> None:
        self._scored_by_shape[len(sequence.tokens), len(sequence.candidates)].append(sequence)

    def _drop_aborted(self) -> None:
        self._waiting = [sequence for sequence in self._waiting if not sequence.reply.is_aborted]
        self._choice_requests = deque(asked for asked in self._choice_requests if not asked.replies[0].is_aborted)

    def _step(self) -> None:
        if self._choice_requests:
            _choose(*self._choice_requests.popleft())
        if self._scored_by_shape:
            _score(self._take_scored())
        if self._waiting:
            _generate(self._take_batch())
            self._drop_aborted()

    def _take_scored(self) -> list[ScoredSequence]:
        """Removes and returns as many sequences of one shape as a pass has room for."""
        shape, sequences = self._scored_by_shape.popitem()
        length, _ = shape
        count = max(self.plan.micro_tokens // length, 1)
        if len(sequences) > count:
            self._scored_by_shape[shape] = sequences[count:]
        return sequences[:count]

    def _take_batch(self) -> list[SampledSequence]:
        """Removes and returns the oldest sequence, with those nearest to it in length that can run beside it."""
        oldest = self._waiting[0]
        model = oldest.model

        def padding_for(sequence: SampledSequence) -> int:
            return abs(len(sequence.tokens) - len(oldest.tokens))

        others = [sequence for sequence in self._waiting[1:] if sequence.model is model]
        if not model.takes_padding:
            others = [sequence for sequence in others if not padding_for(sequence)]
        batch = [oldest]
        longest = len(oldest.tokens)
        tokens_left = oldest.tokens_left
        for sequence in sorted(others, key=padding_for)[: self.plan.rows - 1]:
            longest = max(longest, len(sequence.tokens))
            tokens_left = max(tokens_left, sequence.tokens_left)
            # A row that has ended goes on being fed, and may not outrun a table of learned positions.
            outruns_positions = longest + tokens_left > (model.config.learned_positions or np.inf)
            if outruns_positions or (len(batch) + 1) * (longest + tokens_left) > self.plan.tokens:
                break
            batch.append(sequence)
        in_batch = set(batch)
        self._waiting = [sequence for sequence in self._waiting if sequence not in in_batch]
        return batch


def _generate(batch: list[SampledSequence]) -> None:
    """Samples until each sequence's turn has ended, with one call to the model's `generate`."""
    model = batch[0].model
    has_ended = [False] * len(batch)

    def choose_tokens(logits: Tensor, _: int) -> tuple[Tensor, list[bool]]:
        """Extends the turns that go on. Returns each row's next input, and whether each row has ended."""
        rows = [row for row, ended in enumerate(has_ended) if not ended]
        sampler = TokenSampler([batch[row] for row in rows], [1] * len(rows), logits.device)
        sampler.draw(logits[rows])
        for row, drawn in zip(rows, sampler.results(), strict=True):
            sequence = batch[row]
            has_ended[row] = not sequence.append(drawn) or sequence.reply.is_aborted
            sequence.watch(sequence.reply)
        return model.put(np.array([sequence.tokens[-1] for sequence in batch])), has_ended

    prompts = [list(sequence.tokens) for sequence in batch]
    model.generate(prompts, max(sequence.tokens_left for sequence in batch), choose_tokens)


def _score(batch: list[ScoredSequence]) -> None:
    """Scores sequences of one shape in one pass, which has no padding, and logits only where there are candidates."""
    model = batch[0].model
    no_targets = np.zeros(len(batch[0].tokens), bool)
    numbered = [(number, np.array(sequence.tokens), no_targets) for number, sequence in enumerate(batch)]
    forest = Forest.grow(numbered, share=False)
    nodes = np.flatnonzero(forest.positions >= batch[0].first_output)
    placeholders = np.zeros_like(nodes)
    forest = replace(forest, target_nodes=nodes, target_tokens=placeholders, target_weights=placeholders)
    inputs = model.prepare_inputs(forest)
    outputs = model.run_layers(model.embed(inputs), inputs).hidden.flatten(0, 1)
    for sequence, rows in zip(batch, inputs.targets.rows.view(len(batch), -1), strict=True):
        sequence_logits = model.logits(outputs[rows])
        sequence.extend(score_candidates(sequence_logits, sequence.candidates, finds_likeliest=True))
        sequence.on_scored(sequence.log_probs)


def _choose(model: CausalLM, request: Request, params: SamplingParams, replies: list[Reply], watch: Watch) -> None:
    """Scores each choice after the prompt in a training pass of its own, and samples the replies from among them."""
    assert request.choices
    log_probs = []
    for tokens in request.choices.values():
        example = Example.of_turn(request.prompt, tokens, model.config.learned_positions, request.images)
        forests = ForestPacker(1, False).forests([example])
        log_probs.append(torch.cat([model(model.prepare_inputs(forest)).log_probs for forest in forests]).tolist())
    sample_choices(request, params, replies, log_probs)
    for reply in replies:
        watch(reply)
