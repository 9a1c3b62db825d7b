"""The engine for Sapwood's own decoder: continuous batching over a paged cache, with prefix caching and drafting.

Each step runs one forward pass for each adapter in use. A pass takes a "chain" of new tokens from each running
sequence: a piece of its prompt, or its reply's latest token with any drafts.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from weakref import WeakSet

import numpy as np
from torch import Tensor

from sapwood._forest import Array
from sapwood._inference.cache import Cache
from sapwood._inference.choice_search import ChoiceSearch
from sapwood._inference.drafts import Drafter
from sapwood._inference.drawing import TokenSampler, score_candidates
from sapwood._inference.engine import Engine
from sapwood._inference.expert_records import ExpertRecords
from sapwood._inference.graphs import DecodeGraphs
from sapwood._inference.mtp_drafts import MTPDrafter
from sapwood._inference.passes import ForwardPass
from sapwood._inference.replies import Reply, Request, SamplingParams, Watch
from sapwood._inference.scheduler import Scheduler
from sapwood._inference.sequences import Chain, Drawn, SampledSequence, Scored, ScoredSequence
from sapwood._kernels import cuda
from sapwood._kernels.invariant import InvariantOperations
from sapwood._models.causal_lm import CausalLM
from sapwood._models.sampling_weights import SamplingWeights
from sapwood._plan.plan import SamplingPlan
from sapwood._verify.triton_check import triton_agrees


class PagedEngine(Engine):
    """Runs requests together, and keeps their prefixes cached for later ones until it is `reset`."""

    def __init__(self, model: CausalLM, plan: SamplingPlan) -> None:
        super().__init__(model, plan)
        self._cache = Cache(model.cache_shapes(), model.execution.dtype, model.execution.device)
        self._uses_triton = triton_agrees(model, reads_packed_weights=plan.holds_weights and not plan.copies_base)
        # A graph can't wait for the device, as plain attention on a GPU does, and a loop over the experts.
        attention_waits = model.execution.device.type == "cuda" and not self._uses_triton
        experts_wait = model.config.has_experts and not model.execution.grouped_experts
        self._uses_graphs = plan.graphs and not attention_waits and not experts_wait
        self._graphs: dict[CausalLM, DecodeGraphs] = {}
        self._is_invariant = plan.is_invariant and not self._cache.states  # a recurrence rounds by its chunks
        self._already_invariant = WeakSet[CausalLM]()  # the models that run no operation that has to be replaced
        self._weights = SamplingWeights(model.execution.dtype, model.execution.device, plan.copies_base)
        self.clear()
        self._models[None] = self._prepared(model)

    def add_adapter(self, name: str, model: CausalLM) -> None:
        super().add_adapter(name, self._prepared(model))

    def _prepared(self, model: CausalLM) -> CausalLM:
        """Returns a model readied for sampling, unless its weights come and go a block at a time."""
        return self._weights.prepare(model) if self.plan.holds_weights else model

    def reset(self) -> None:
        self.clear()
        if self._weights.release():  # the graphs hold the addresses of what was freed
            self._graphs.clear()

    def clear(self) -> None:
        self._cache.clear()
        self._scheduler = Scheduler(self._cache, self.plan)
        mtp = MTPDrafter(self._cache, self.plan.micro_tokens) if self.model.config.has_mtp else None
        self._drafter = Drafter(self.plan, mtp)
        self._records = ExpertRecords(self.model) if self.plan.records_experts else None

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.running)

    def _queue(
        self, model: CausalLM, request: Request, params: SamplingParams, replies: list[Reply], watch: Watch
    ) -> None:
        if request.choices:
            search = ChoiceSearch(model, request, params, replies, watch, self._hurry)
            self._scheduler.waiting += search.next_round()
        else:
            self._scheduler.waiting += SampledSequence.group_of(model, request, params, replies, watch)

    def _queue_scored(self, sequence: ScoredSequence) -> None:
        self._scheduler.waiting.append(sequence)

    def _hurry(self, sequences: Sequence[ScoredSequence]) -> None:
        """Puts sequences at the front of the queue, so that they start while their prefixes are still cached."""
        self._scheduler.waiting.extendleft(reversed(sequences))

    def _drop_aborted(self) -> None:
        self._scheduler.drop_aborted()

    def _step(self) -> None:
        self._weights.refresh()
        chains_by_model = defaultdict[CausalLM, list[Chain]](list)
        for chain in self._scheduler.schedule():
            chains_by_model[chain.sequence.model].append(chain)
        with cuda.in_use(self._uses_triton):
            for model, chains in chains_by_model.items():
                with self._invariant_operations(model, chains):
                    if any(chain.prefilled for chain in chains):
                        self._run_eagerly(model, chains)
                    else:
                        self._decode(model, chains)

        self._drafter.keep_only(self._scheduler.running)
        in_use = {*self._models.values(), *chains_by_model}
        self._scheduler.keep_only(in_use)
        self._graphs = {model: graphs for model, graphs in self._graphs.items() if model in in_use}

    @contextmanager
    def _invariant_operations(self, model: CausalLM, chains: list[Chain]) -> Iterator[None]:
        """Replaces the operations that depend on the batch, if the plan asks for that and the model has any."""
        if not self._is_invariant or model in self._already_invariant:
            yield
            return
        reaches_the_head = any(chain.outputs for chain in chains)
        with InvariantOperations() as operations:
            yield
        if reaches_the_head and not operations.has_replaced:
            self._already_invariant.add(model)

    def _decode(self, model: CausalLM, chains: list[Chain]) -> None:
        """Runs chains that prefill nothing: with drafts where they pay, and as a graph where there can be one."""
        reserve = self._scheduler.reserve
        # A graph takes each draft as a row of its own, which a recurrence can't.
        if not (self._uses_graphs and self._cache.states):
            drafted = zip(chains, self._drafter.with_drafts(chains), strict=True)
            chains = [
                longer if reserve(chain.sequence, chain.start + longer.length) else chain for chain, longer in drafted
            ]
        # A graph can't wait for the device, as attention does once an indexer has to choose.
        furthest = max(chain.start + chain.length for chain in chains) + self.plan.steps_at_once
        if not self._uses_graphs or furthest > model.config.dense_length:
            self._run_eagerly(model, chains)
            return

        sequences = [chain.sequence for chain in chains if isinstance(chain.sequence, SampledSequence)]
        steps = min(self.plan.steps_at_once, *(sequence.tokens_left for sequence in sequences))
        needs_the_host = any(chain.drafts for chain in chains) or any(sequence.matcher for sequence in sequences)
        if needs_the_host or not all(reserve(chain.sequence, chain.start + steps) for chain in chains):
            steps = 1
        if model not in self._graphs:
            self._graphs[model] = DecodeGraphs(model, self._cache, self._drafter.max_rows, self.plan.records_experts)
        graphs = self._graphs[model]
        graphs.load(chains)
        sampler = TokenSampler(sequences, [chain.length for chain in chains], model.execution.device)
        for step in range(steps):
            graphs.advance(sampler.draw(model.logits(graphs.run())))
            if self._records and graphs.expert_record is not None:
                self._records.store(chains, graphs.expert_record, step)

        results = iter(sampler.results())
        for chain in chains:
            drawn = list(islice(results, chain.length * steps))
            kept = self._extend(chain, drawn)
            self._report(chain, is_state_exact=kept == steps)

    def _run_eagerly(self, model: CausalLM, chains: list[Chain]) -> None:
        """Runs any chains in one pass, and samples or scores where they ask for it."""
        chains = sorted(chains, key=lambda chain: chain.length > 1)
        forward_pass = ForwardPass(model, self._cache, chains, self._is_invariant)
        if self._records:
            expert_record = self._records.buffer_for(sum(chain.length for chain in chains))
            hidden = forward_pass.run(expert_record)
            self._records.store(chains, expert_record)
        else:
            hidden = forward_pass.run()
        counts = [chain.outputs for chain in chains]
        is_sampled = np.repeat([isinstance(chain.sequence, SampledSequence) for chain in chains], counts)
        drawn = _draw(model, chains, _select(model, hidden, is_sampled))
        scores = self._score(model, chains, _select(model, hidden, ~is_sampled))

        kept_lengths = []
        for chain, count in zip(chains, counts, strict=True):
            sequence = chain.sequence
            sequence.computed = chain.end
            if isinstance(sequence, ScoredSequence):
                sequence.extend(islice(scores, count))
            elif count:
                self._extend(chain, list(islice(drawn, count)))
            kept_lengths.append(sequence.computed - chain.start)
        forward_pass.commit(kept_lengths)
        self._scheduler.take_snapshots(model)
        for chain, count in zip(chains, counts, strict=True):
            if count:
                self._report(chain)

    def _score(self, model: CausalLM, chains: list[Chain], hidden: Tensor) -> Iterator[Scored]:
        """Returns the log-probs of the candidates at each position that the chains score. `hidden` has those rows."""
        candidates: list[list[int]] = []
        finds_likeliest = False
        for chain in chains:
            if isinstance(chain.sequence, ScoredSequence):
                done = len(chain.sequence.log_probs)
                candidates += chain.sequence.candidates[done : done + chain.outputs]
                finds_likeliest |= chain.sequence.likeliest is not None
        scores = []
        for first in range(0, len(candidates), self._drafter.max_rows):  # the plan has room for so many rows of logits
            rows = slice(first, first + self._drafter.max_rows)
            scores += score_candidates(model.logits(hidden[rows]), candidates[rows], finds_likeliest)
        return iter(scores)

    def _extend(self, chain: Chain, drawn: list[Drawn]) -> int:
        """Adds a chain's drawn tokens to its reply, up to the first wrong draft or the turn's end. Returns how many."""
        sequence = chain.sequence
        assert isinstance(sequence, SampledSequence)
        for count, token in enumerate(drawn, 1):
            self._drafter.observe(sequence, token.token)
            is_after_a_wrong_draft = count <= len(chain.drafts) and chain.drafts[count - 1] != token.token
            if not sequence.append(token) or is_after_a_wrong_draft:
                break
        sequence.computed = chain.end - 1 + count
        return count

    def _report(self, chain: Chain, is_state_exact: bool = True) -> None:
        """Passes on what a chain has given, and releases its sequence if that has ended.

        Unless `is_state_exact`, the recurrent state has run on beyond the reply's end.
        """
        sequence = chain.sequence
        if self._records:  # reading the chain's results has waited for the device
            self._records.receive()
        if isinstance(sequence, ScoredSequence):
            if sequence.computed == len(sequence.tokens):
                self._scheduler.release(sequence, keeps_state=False)
                sequence.on_scored(sequence.log_probs)
            return
        assert isinstance(sequence, SampledSequence)
        if self._records and sequence.params.gives_experts:
            self._records.give_to(sequence)
        if sequence.reply.is_done:
            self._scheduler.release(sequence, is_state_exact)
        sequence.watch(sequence.reply)


def _select(model: CausalLM, hidden: Tensor, is_selected: Array) -> Tensor:
    """Returns some rows of the hidden states, without waiting for the device."""
    if is_selected.all():
        return hidden
    return hidden.index_select(0, model.put(np.flatnonzero(is_selected)))


def _draw(model: CausalLM, chains: list[Chain], hidden: Tensor) -> Iterator[Drawn]:
    """Returns a token for each output of the chains that sample. `hidden` has those rows."""
    if not len(hidden):
        return iter(())
    sequences = []
    lengths = []
    for chain in chains:
        if isinstance(chain.sequence, SampledSequence):
            sequences.append(chain.sequence)
            lengths.append(chain.outputs)
    sampler = TokenSampler(sequences, lengths, model.execution.device)
    sampler.draw(model.logits(hidden))
    return iter(sampler.results())
