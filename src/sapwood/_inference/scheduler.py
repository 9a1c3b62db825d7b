"""Decides which sequences run in each step, and gives them their room in the cache.

Sequences are admitted in order, each from its longest cached prefix. None reserves room for tokens that it may never
generate. If the cache fills up, the newest sequence is preempted: it waits again, and later recomputes what is gone.

A recurrent layer can go on only from a prefix whose state was kept, which is called a snapshot. Snapshots are taken at
the end of a prompt, at the end of a reply, and where a prompt is seen to branch off from an earlier one.
"""

from collections import defaultdict, deque

import numpy as np

from sapwood._inference.cache import ZERO_STATE, Cache
from sapwood._inference.prefix_tree import Prefix, PrefixTree
from sapwood._inference.sequences import Chain, TokenSequence
from sapwood._models.cache_shapes import max_snapshots
from sapwood._models.causal_lm import CausalLM
from sapwood._plan.plan import SamplingPlan

_PAGE = 16  # a growing reply takes this many slots at a time
_MIN_TOKENS_SAVED_BY_A_BRANCH_SNAPSHOT = 16


class Scheduler:
    """The queue of waiting sequences, the running ones, and the prefixes that are cached."""

    def __init__(self, cache: Cache, plan: SamplingPlan) -> None:
        self.waiting = deque[TokenSequence]()
        self.running: list[TokenSequence] = []  # the oldest first
        self._cache = cache
        self._plan = plan
        self._tree = PrefixTree()
        self._roots = defaultdict[CausalLM, Prefix](Prefix)  # each adapter's keys and values are its own
        self._is_recurrent = bool(cache.states)
        self._max_snapshots = max_snapshots(plan.rows)
        self._snapshots: dict[Prefix, int] = {}  # each one's state, with the least recently used first
        self._due_snapshots: dict[Prefix, TokenSequence] = {}  # those that this step computes, and who does

    def schedule(self) -> list[Chain]:
        """Returns the work of the next step. The caller calls `take_snapshots` after each pass that prefills."""
        was_preempted = self._make_room_to_decode()
        chains = []
        budget = self._plan.micro_tokens
        for sequence in self.running:
            if budget > 0 or sequence.computed == len(sequence.tokens) - 1:
                chains.append(self._next_chain(sequence, budget))
                budget -= chains[-1].prefilled
        if not was_preempted:
            chains += self._admit(budget)
        while self._tree.idle_tokens > self._plan.idle_tokens:
            self._evict()
        return chains

    # Room in the KV cache

    def _make_room_to_decode(self) -> bool:
        """Gives every running sequence a slot for its latest token. Returns whether any was preempted for that."""
        count_before = len(self.running)
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if self.reserve(sequence, len(sequence.tokens), at_any_cost=len(self.running) == 1):
                index += 1
            else:
                self.requeue(self.running[-1])
        return len(self.running) < count_before

    @property
    def _available_slots(self) -> int:
        """The slots that are free, can be evicted, or can be added within the plan."""
        cache = self._cache
        return cache.free_slots + self._tree.idle_tokens + max(self._plan.tokens - cache.slot_count, 0)

    def reserve(self, sequence: TokenSequence, length: int, at_any_cost: bool = False) -> bool:
        """Gives a sequence slots for its first `length` tokens if there is room, and returns whether it has them.

        With `at_any_cost`, the cache grows beyond the plan if it must.
        """
        count = length - len(sequence.slots)
        if count <= 0:
            return True
        available = self._available_slots
        if count > available and not at_any_cost:
            return False
        count = max(count, min(_PAGE, available))
        cache = self._cache
        room_to_grow = max(self._plan.tokens - cache.slot_count, 0)
        while cache.free_slots + room_to_grow < count and self._tree.idle_tokens:
            self._evict()
        if cache.free_slots < count:
            cache.grow(count - cache.free_slots, self._plan.tokens)
        sequence.slots = np.concatenate([sequence.slots, cache.take_slots(count)])
        return True

    def _evict(self) -> None:
        prefix = self._tree.evict()
        self._cache.return_slots(prefix.slots)
        if prefix in self._snapshots:
            self._cache.return_state(self._snapshots.pop(prefix))

    # Admitting and prefilling

    def _admit(self, budget: int) -> list[Chain]:
        """Starts as many waiting sequences as have room, and returns their first chains."""
        chains = []
        deferred: list[TokenSequence] = []  # those that can start from a snapshot, once this step has computed it
        state_copies = []
        while self.waiting and budget > 0 and len(self.running) + len(deferred) < self._plan.rows:
            sequence = self.waiting[0]
            prefix, cached_length = self._lock_reusable_prefix(sequence)
            if prefix in self._due_snapshots:
                self._tree.unlock(prefix)
                deferred.append(self.waiting.popleft())
                continue
            # A page stays free for each running sequence, or the newcomer would soon be preempted.
            needed = len(sequence.tokens) - prefix.length + _PAGE * len(self.running)
            if self.running and needed > self._available_slots:
                self._tree.unlock(prefix)
                break

            self.running.append(self.waiting.popleft())
            sequence.prefix = prefix
            sequence.computed = prefix.length
            sequence.slots = prefix.all_slots()
            self.reserve(sequence, len(sequence.tokens), at_any_cost=True)
            if not sequence.reply.tokens:
                sequence.reply.cached_tokens = min(prefix.length, len(sequence.request.prompt))
            if self._is_recurrent:
                state_copies.append(self._resume_state(sequence, prefix, cached_length))
            chains.append(self._next_chain(sequence, budget))
            budget -= chains[-1].prefilled
        self.waiting.extendleft(reversed(deferred))
        self._cache.copy_states(state_copies)
        return chains

    def _lock_reusable_prefix(self, sequence: TokenSequence) -> tuple[Prefix, int]:
        """Locks the longest prefix that a sequence can go on from. Returns it, and how many tokens are cached."""
        root = self._roots[sequence.model]
        cached = self._tree.match(root, np.array(sequence.tokens[: sequence.first_output], np.int64))
        if not self._is_recurrent:
            return cached, cached.length
        reusable = next((prefix for prefix in cached.upwards() if prefix in self._snapshots), root)
        self._tree.unlock(cached, kept=reusable)
        return reusable, cached.length

    def _next_chain(self, sequence: TokenSequence, budget: int) -> Chain:
        """Returns a sequence's next tokens, up to `budget` of them but for the rest of an image.

        Prefilled tokens join the tree at once. A pass stores all its keys before it reads any, so a sequence that is
        admitted to the same pass can already share them.
        """
        tokens = sequence.tokens
        start = sequence.computed
        if start == len(tokens) - 1:
            return Chain(sequence, start, start + 1)
        end = min(start + budget, len(tokens), *sequence.snapshot_lengths)
        while end < len(tokens) and tokens[end - 1] < 0 and tokens[end] < 0:  # an image's tokens may see each other
            end += 1
        self._publish(sequence, end)
        if end in sequence.snapshot_lengths and self._allocate_snapshot(sequence):
            assert sequence.prefix
            self._due_snapshots[sequence.prefix] = sequence
        sequence.snapshot_lengths = [length for length in sequence.snapshot_lengths if length > end]
        return Chain(sequence, start, end)

    def _publish(self, sequence: TokenSequence, length: int) -> None:
        """Adds a sequence's first tokens to the tree. Where the tree has them already, both keep their own slots."""
        assert sequence.prefix
        tokens = np.array(sequence.tokens[:length], np.int64)
        sequence.prefix = self._tree.insert(sequence.prefix, tokens, sequence.slots)

    # Recurrent states

    def _take_state(self) -> int:
        return self._cache.take_state(self._plan.rows + self._max_snapshots)

    def _resume_state(self, sequence: TokenSequence, prefix: Prefix, cached_length: int) -> tuple[int, int]:
        """Gives a sequence its state, and plans its snapshots. Returns the copy that starts it from the prefix's."""
        source = ZERO_STATE
        if prefix.length:
            source = self._snapshots.pop(prefix)
            self._snapshots[prefix] = source
        sequence.state = self._take_state()
        lengths = {len(sequence.request.prompt) - 1}
        if cached_length >= prefix.length + _MIN_TOKENS_SAVED_BY_A_BRANCH_SNAPSHOT:
            lengths.add(cached_length)
        sequence.snapshot_lengths = sorted(length for length in lengths if length > prefix.length)
        return source, sequence.state

    def _allocate_snapshot(self, sequence: TokenSequence) -> bool:
        """Gives a sequence's locked prefix a state, unless it has one or none is spare. Returns whether it did."""
        assert sequence.prefix
        if sequence.prefix in self._snapshots or not self._make_room_for_snapshot():
            return False
        self._snapshots[sequence.prefix] = self._take_state()
        return True

    def _make_room_for_snapshot(self) -> bool:
        """Drops the least recently used snapshot if there are too many. Returns whether another can be kept."""
        if len(self._snapshots) < self._max_snapshots:
            return True
        oldest = next((prefix for prefix in self._snapshots if prefix not in self._due_snapshots), None)
        if oldest:
            self._cache.return_state(self._snapshots.pop(oldest))
        return oldest is not None

    def take_snapshots(self, model: CausalLM) -> None:
        """Copies the states that this model's pass has computed to the snapshots that were waiting for them."""
        due = [prefix for prefix, sequence in self._due_snapshots.items() if sequence.model is model]
        self._cache.copy_states([(self._due_snapshots.pop(prefix).state, self._snapshots[prefix]) for prefix in due])

    # Leaving

    def release(self, sequence: TokenSequence, keeps_state: bool = True) -> None:
        """Stops running a sequence, and leaves its computed tokens in the cache.

        With `keeps_state`, its recurrent state becomes their snapshot, and so must be the state after exactly those.
        """
        self.running.remove(sequence)
        self._publish(sequence, sequence.computed)
        prefix = sequence.prefix
        assert prefix
        computed_slots = sequence.slots[: sequence.computed]
        self._cache.return_slots(sequence.slots[sequence.computed :])
        self._cache.return_slots(computed_slots[computed_slots != prefix.all_slots()])
        if self._is_recurrent:
            if keeps_state and prefix not in self._snapshots and self._make_room_for_snapshot():
                self._snapshots[prefix] = sequence.state
            else:
                self._cache.return_state(sequence.state)
        self._tree.unlock(prefix)
        sequence.prefix = None

    def requeue(self, sequence: TokenSequence, keeps_state: bool = True) -> None:
        """Releases a running sequence, and makes it the first that waits."""
        self.release(sequence, keeps_state)
        self.waiting.appendleft(sequence)

    def drop_aborted(self) -> None:
        """Removes the sequences whose replies were aborted."""
        self.waiting = deque(sequence for sequence in self.waiting if not sequence.reply.is_aborted)
        for sequence in [sequence for sequence in self.running if sequence.reply.is_aborted]:
            self.release(sequence)

    def keep_only(self, models: set[CausalLM]) -> None:
        """Lets go of every other model. The prefixes that those computed are evicted in their turn."""
        for model in self._roots.keys() - models:
            del self._roots[model]
