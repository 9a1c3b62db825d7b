"""Runs a recurrent layer's convolution and recurrence while a model generates, going on from each sequence's state.

A forward pass takes "chains": for each sequence, a run of consecutive new tokens. The chains of one token come first.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sapwood._forest import Array
from sapwood._kernels.chunked_scan import ChunkedScan
from sapwood._kernels.transfer import to_device


@dataclass
class RecurrentStates:
    """What one recurrent layer remembers of each of some sequences."""

    histories: Tensor  # [states, taps - 1, channels] the convolution's latest inputs
    matrices: Tensor  # [states, heads, key size, value size] in fp32


class RecurrentChains:
    """The chains of one forward pass, as all of its recurrent layers need them."""

    def __init__(self, lengths: Array, states: Tensor) -> None:
        """`states` is [chains] on the device, and has the number of each chain's state."""
        self.lengths = lengths
        self.states = states
        self.single_tokens = int((lengths == 1).sum())
        self.ends = np.cumsum(lengths)
        # The longer chains as a forest, in which each is a tree without branches.
        longer = lengths[self.single_tokens :]
        subtree_end = np.repeat(np.cumsum(longer), longer)
        positions = np.arange(len(subtree_end)) - subtree_end + np.repeat(longer, longer)
        self.tree = torch.from_numpy(np.stack([subtree_end, positions]))
        self._windows: dict[int, Tensor] = {}

    def windows(self, taps: int) -> Tensor:
        """Returns each token's inputs to the convolution, as [tokens, taps] indices with the token's own last.

        They index the chains' histories, laid end to end, followed by the pass's tokens.
        """
        if taps in self._windows:
            return self._windows[taps]
        chains = np.repeat(np.arange(len(self.lengths)), self.lengths)[:, None]
        first_tokens = (self.ends - self.lengths)[chains]
        tokens = np.arange(len(chains))[:, None] + np.arange(1 - taps, 1)
        in_history = (chains + 1) * (taps - 1) + tokens - first_tokens
        in_pass = len(self.lengths) * (taps - 1) + tokens
        self._windows[taps] = to_device(np.where(tokens < first_tokens, in_history, in_pass), self.states.device)
        return self._windows[taps]


class ResumedRecurrence:
    """One recurrent layer's kernels for one forward pass. They update the chains' states in place.

    With `defers_commit`, the longer chains' states are left as they were until `commit` says how much of each is kept.
    """

    def __init__(self, chains: RecurrentChains, stored: RecurrentStates, defers_commit: bool = False) -> None:
        self._chains = chains
        self._stored = stored
        self._defers_commit = defers_commit
        self._convolved: Tensor | None = None  # the histories and the tokens, until they are committed
        self._scan: ChunkedScan | None = None  # of the longer chains, likewise

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """Returns the depthwise causal convolution of x: [tokens, channels] with weight: [channels, taps]."""
        chains = self._chains
        histories = self._stored.histories
        inputs = torch.cat([histories[chains.states].flatten(0, 1), x])
        windows = inputs[chains.windows(weight.shape[1])]
        histories[chains.states[: chains.single_tokens]] = windows[: chains.single_tokens, 1:]
        if chains.single_tokens < len(x):
            self._convolved = inputs
            self._commit_unless_deferred()
        return (windows * weight.T).sum(1)

    def scan(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, use_delta_rule: bool) -> Tensor:
        """Returns the output of the linear recurrence, which is Mamba-2's unless `use_delta_rule` is set."""
        chains = self._chains
        singles = chains.single_tokens
        matrices = self._stored.matrices
        outputs = []
        if singles:
            states = matrices.index_select(0, chains.states[:singles])
            inputs = tuple(tensor[:singles] for tensor in (q, k, v, log_decay, beta))
            outputs.append(_scan_step(inputs, use_delta_rule, states))
            matrices.index_copy_(0, chains.states[:singles], states)
        if singles < len(q):
            inputs = tuple(tensor[singles:] for tensor in (q, k, v, log_decay, beta))
            self._scan = ChunkedScan(inputs, chains.tree, use_delta_rule, matrices[chains.states[singles:]])
            outputs.append(self._scan.output())
            self._commit_unless_deferred()
        return torch.cat(outputs)

    def _commit_unless_deferred(self) -> None:
        if not self._defers_commit:
            self.commit(self._chains.lengths)

    def commit(self, kept_lengths: Array) -> None:
        """Stores each longer chain's state as it was after its first tokens. kept_lengths: [chains], at least one."""
        chains = self._chains
        singles = chains.single_tokens
        last_tokens = (chains.ends - chains.lengths + kept_lengths - 1)[singles:]
        states = chains.states[singles:]
        if self._convolved is not None:
            histories = self._stored.histories
            windows = chains.windows(histories.shape[1] + 1)[to_device(last_tokens, states.device)]
            histories[states] = self._convolved[windows[:, 1:]]
            self._convolved = None
        if self._scan is not None:
            self._stored.matrices[states] = self._scan.states_at(last_tokens - singles)
            self._scan = None


def _scan_step(inputs: tuple[Tensor, ...], use_delta_rule: bool, states: Tensor) -> Tensor:
    """Returns the recurrence's output for one new token in each row, and updates `states` in place.

    `inputs` are q, k, v, log_decay and beta. states: [rows, heads, key size, value size] in fp32.
    """
    q, k, v, log_decay, beta = inputs
    heads = v.shape[1]
    q = q.float().repeat_interleave(heads // q.shape[1], 1)[:, :, None]
    k = k.float().repeat_interleave(heads // k.shape[1], 1)[:, :, None]
    states.mul_(log_decay.exp()[..., None, None])
    written = v.float()[:, :, None]
    if use_delta_rule:
        written = written - k @ states
    states.addcmul_(k.mT, written * beta[..., None, None])
    return (q @ states)[:, :, 0].to(v.dtype)
