"""Records the experts that the routers choose for each token in the KV cache, so that training can replay them.

A "slot" is a token's place in that cache. The records have the same slots, so a cached prefix keeps its own. They are
on the host: each pass starts a copy there, which has arrived by the time that the pass's tokens have been read.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sapwood._forest import Array
from sapwood._inference.sequences import Chain, SampledSequence
from sapwood._models.causal_lm import CausalLM
from sapwood._models.nn.routers import empty_record


class ExpertRecords:
    """The chosen experts of every slot in one engine's cache."""

    def __init__(self, model: CausalLM) -> None:
        self._model = model
        self._by_slot: Array = empty_record(model.config, 0, torch.device("cpu")).numpy()  # [slots, moe_layers, top_k]
        self._arriving: list[tuple[Array, Tensor]] = []  # each pass's slots and experts, with the oldest first

    def buffer_for(self, tokens: int) -> Tensor:
        """Returns a tensor on the device, to which a pass over so many tokens can write its experts."""
        return empty_record(self._model.config, tokens, self._model.execution.device)

    def store(self, chains: Sequence[Chain], experts: Tensor, step: int = 0) -> None:
        """Starts to copy a pass's experts to its chains' slots. The chains have moved on by `step` tokens."""
        slots = np.concatenate([chain.sequence.slots[chain.start + step :][: chain.length] for chain in chains])
        on_host = experts[: len(slots)].to("cpu", non_blocking=experts.is_cuda, copy=True)
        self._arriving.append((slots, on_host))

    def receive(self) -> None:
        """Takes in what has been stored. The host must have waited for the device since then."""
        for slots, experts in self._arriving:
            missing = slots.max() + 1 - len(self._by_slot)
            if missing > 0:
                self._by_slot = np.pad(self._by_slot, [(0, max(missing, len(self._by_slot))), (0, 0), (0, 0)])
            self._by_slot[slots] = experts.numpy()
        self._arriving.clear()

    def give_to(self, sequence: SampledSequence) -> None:
        """Gives a sequence the experts of its newly computed tokens, and its reply all of them once that is done.

        So a sequence that is preempted and computed again keeps the experts with which its tokens were sampled.
        """
        sequence.experts.append(self._by_slot[sequence.slots[sequence.recorded : sequence.computed]])
        sequence.recorded = sequence.computed
        if sequence.reply.is_done:
            sequence.reply.experts = np.concatenate(sequence.experts)
