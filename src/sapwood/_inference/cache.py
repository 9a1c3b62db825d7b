"""The device's memory of what has been computed: the paged KV cache, and the states of recurrent layers.

Each token's keys and values have a "slot", which is the same in every layer. Each running sequence, and each snapshot
of a cached prefix, has a numbered state. The tensors start empty, and grow as slots and states are taken.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from sapwood._forest import Array
from sapwood._kernels.paged import PagedKV, PagedQueries, with_slots
from sapwood._kernels.resumed_recurrence import RecurrentStates
from sapwood._kernels.transfer import to_device
from sapwood._models.cache_shapes import CacheKey, CacheShapes, KeysShape, StateShape

# The rows that pad a batch write to these.
PADDING_SLOT = 0
PADDING_STATE = 0
ZERO_STATE = 1  # the state before any token; it is never written
_MIN_SLOTS = 1024


class Cache:
    """The caches of all of a model's layers, with the lists of their free slots and states."""

    def __init__(self, shapes: CacheShapes, dtype: torch.dtype, device: torch.device) -> None:
        self.shapes = shapes
        self._device = device
        self.keys_and_values: dict[CacheKey, PagedKV] = {}
        self.states: dict[CacheKey, RecurrentStates] = {}
        self.outputs = torch.empty(0, shapes.output_size, dtype=dtype, device=device)  # by slot, for an MTP layer
        latest_by_window: dict[int | None, PagedKV] = {}
        for layer, shape in shapes.layers.items():
            if isinstance(shape, KeysShape):
                if not shape.is_borrowed:
                    _, kv_heads, head_dim = shape.heads
                    latest_by_window[shape.window] = PagedKV(kv_heads, head_dim, dtype, device, shape.index_size)
                self.keys_and_values[layer] = latest_by_window[shape.window]
            else:
                self.states[layer] = self._no_states(shape, dtype)
        self.clear()

    def _no_states(self, shape: StateShape, dtype: torch.dtype) -> RecurrentStates:
        histories = torch.zeros(0, shape.taps - 1, shape.channels, dtype=dtype, device=self._device)
        return RecurrentStates(histories, torch.zeros(0, *shape.state, device=self._device))

    def clear(self) -> None:
        """Frees every slot and state, and gives their memory back."""
        self.slot_count = 0  # apart from the padding's
        self._free_slots: list[int] = []  # the last is taken first, so that memory in use is used again
        self._resize_slots(0)
        self._state_count = ZERO_STATE + 1
        self._free_states: list[int] = []
        self._resize_states(0)

    # Slots

    @property
    def free_slots(self) -> int:
        """The number of slots that can be taken before the cache must grow."""
        return len(self._free_slots)

    def grow(self, more_slots: int, max_slots: int) -> None:
        """Adds at least `more_slots` free slots, and as many as double the cache if that stays within `max_slots`."""
        doubled = min(max(2 * self.slot_count, _MIN_SLOTS), max_slots)
        count = max(self.slot_count + more_slots, doubled)
        self._resize_slots(count + 1)
        self._free_slots[:0] = range(count, self.slot_count, -1)
        self.slot_count = count

    def _resize_slots(self, slots: int) -> None:
        for layer_cache in dict.fromkeys(self.keys_and_values.values()):
            layer_cache.resize(slots)
        self.outputs = with_slots(self.outputs, slots)

    def take_slots(self, count: int) -> Array:
        """Returns this many free slots, which the caller then owns."""
        first = len(self._free_slots) - count
        slots = np.array(self._free_slots[first:][::-1], np.int64)
        del self._free_slots[first:]
        return slots

    def return_slots(self, slots: Array) -> None:
        """Makes these slots free."""
        self._free_slots += slots[::-1].tolist()

    # Recurrent states

    def state_tensors(self) -> Iterator[Tensor]:
        """Yields the recurrent layers' tensors, each of which has a row for each state."""
        for stored in self.states.values():
            yield stored.histories
            yield stored.matrices

    def tensors_read_by_address(self) -> Iterator[Tensor]:
        """Yields the tensors that may move, and whose addresses a CUDA graph holds."""
        yield from self.state_tensors()
        by_slot = [self.outputs, *(layer_cache.index_states for layer_cache in self.keys_and_values.values())]
        yield from (tensor for tensor in by_slot if tensor.numel())

    def output_keeper(self, queries: PagedQueries) -> Callable[[Tensor], None] | None:
        """Returns a function that stores a pass's final hidden states by slot, or None if they aren't kept."""

        def keep(hidden: Tensor) -> None:
            self.outputs[queries.table[queries.starts + queries.positions]] = hidden

        return keep if self.shapes.output_size else None

    def take_state(self, max_states: int) -> int:
        """Returns a free state, which the caller then owns. At most `max_states` may be owned at once."""
        if not self._free_states:
            count = min(4 * self._state_count, max_states + ZERO_STATE + 1)
            self._resize_states(count)
            self._free_states += range(count - 1, self._state_count - 1, -1)
            self._state_count = count
        return self._free_states.pop()

    def _resize_states(self, count: int) -> None:
        def resized(tensor: Tensor) -> Tensor:
            new_tensor = tensor.new_zeros(count, *tensor.shape[1:])
            new_tensor[: len(tensor)] = tensor[:count]
            return new_tensor

        for stored in self.states.values():
            stored.histories = resized(stored.histories)
            stored.matrices = resized(stored.matrices)

    def return_state(self, state: int) -> None:
        """Makes a state free."""
        self._free_states.append(state)

    def copy_states(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copies states, given as pairs of a source and a target. All are read before any is written."""
        if copies:
            sources, targets = to_device(np.array(copies).T, self._device)
            for tensor in self.state_tensors():
                tensor[targets] = tensor[sources]
