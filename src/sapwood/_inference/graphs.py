"""Replays the forward passes that only decode as CUDA graphs, so that the host launches one thing and not hundreds.

A graph reads its inputs from fixed tensors, and takes each token as a row of its own, a draft too. Rows are rounded up
to one of a few sizes, and lengths are not: a kernel reads only the keys that a row has.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood import _compat
from sapwood._console import warn
from sapwood._errors import first_line
from sapwood._inference.cache import PADDING_SLOT, PADDING_STATE, Cache
from sapwood._inference.passes import attention_kernels, ngrams_of, positions_of, rope_shift, slot_table, tokens_of
from sapwood._inference.sequences import Chain
from sapwood._kernels.paged import PagedQueries
from sapwood._kernels.resumed_recurrence import RecurrentChains, ResumedRecurrence
from sapwood._models.causal_lm import CausalLM, GenerationInputs
from sapwood._models.nn.routers import empty_record

_MIN_TABLE_LENGTH = 2**20
_MIN_FREE_BYTES = 2**31  # for a graph's pool, and for the driver's copy of it
_FAILED_GRAPHS: list[Any] = []  # never freed, since PyTorch's allocator of pinned memory still points to them


class _Rows(NamedTuple):
    """What a graph knows of its rows. The fields are [rows] each, and the defaults are those of a padding row."""

    tokens: Any = 0
    positions: Any = 0
    rope_positions: Any = 0
    starts: Any = 0  # in the table of slots
    states: Any = PADDING_STATE
    increments: Any = 0  # what each step adds to the positions


class DecodeGraphs:
    """The graphs of one model on one cache. They stay valid while the model's weights keep their addresses."""

    def __init__(self, model: CausalLM, cache: Cache, max_rows: int, records_experts: bool = False) -> None:
        self._model = model
        self._cache = cache
        self._rows = model.put(np.zeros((len(_Rows()), padded_rows(max_rows)), np.int64))
        self._table = model.put(np.zeros(0, np.int64))
        width = model.config.stream_count * model.config.hidden_size
        self._hidden = self._rows.new_empty(self._rows.shape[1], width, dtype=model.execution.dtype)
        ngrams = model.config.ngrams
        self._ngrams = self._rows.new_zeros(self._rows.shape[1], ngrams.order) if ngrams else None
        self.expert_record: Tensor | None = None  # to which each `run` writes its rows' chosen experts
        if records_experts:
            self.expert_record = empty_record(model.config, self._rows.shape[1], model.execution.device)
        self._row_count = 0
        self._replays: dict[int, Callable[[], None]] = {}  # by the number of rows, with the padding
        self._addresses: list[int] = []  # of the tensors that may move, when the graphs were captured
        self._capture: _GraphCapture | None = _GraphCapture()  # None once a capture has failed

    def load(self, chains: Sequence[Chain]) -> None:
        """Copies chains that decode to the graphs' inputs. Only a model without recurrent layers may have drafts."""
        lengths = np.array([chain.length for chain in chains])
        table, starts = slot_table(chains, lengths)
        positions = positions_of(chains, lengths)
        rows = _Rows(
            tokens=[token for chain in chains for token in tokens_of(chain)],
            positions=positions,
            rope_positions=positions + np.repeat([rope_shift(chain.sequence) for chain in chains], lengths),
            starts=starts + 1,  # the padding rows' slot comes first
            states=np.repeat([chain.sequence.state for chain in chains], lengths),
            increments=np.ones_like(positions),
        )
        self._row_count = len(positions)
        padded = np.repeat(np.array(_Rows())[:, None], self._rows.shape[1], axis=1)
        padded[:, : self._row_count] = rows
        self._rows.copy_(self._model.put(padded))
        if self._ngrams is not None and self._model.config.ngrams:
            self._ngrams[: self._row_count] = self._model.put(ngrams_of(chains, self._model.config.ngrams))

        table = np.concatenate([[PADDING_SLOT], table])
        if len(table) > len(self._table):
            self._table = self._table.new_empty(max(2 * len(table), _MIN_TABLE_LENGTH))
        self._table[: len(table)] = self._model.put(table)
        addresses = [tensor.data_ptr() for tensor in (self._table, *self._cache.tensors_read_by_address())]
        if addresses != self._addresses:
            self._addresses = addresses
            self._replays.clear()
            self._capture = self._capture and _GraphCapture()

    def run(self) -> Tensor:
        """Runs the loaded tokens through the model, and returns their hidden states."""
        size = padded_rows(self._row_count)
        if size in self._replays:
            self._replays[size]()
        else:
            rows = _Rows(*self._rows[:, :size])
            states = RecurrentChains(np.ones(size, np.int64), rows.states)
            record = None if self.expert_record is None else self.expert_record[:size]
            ngrams = None if self._ngrams is None else self._ngrams[:size]
            outputs = (self._hidden[:size], record)
            # It doesn't refer to `self`: in a cycle, dropped graphs would keep the weights until the next collection.
            forward = partial(_forward, self._model, self._cache, self._table, rows, states, ngrams, *outputs)
            forward()  # capturing runs nothing, and needs the kernels to have run before
            self._replays[size] = self._captured(forward)
        return self._hidden[: self._row_count]

    def advance(self, tokens: Tensor) -> None:
        """Loads each row's next token, without the host. The rows must have slots for them, and no drafts."""
        rows = _Rows(*self._rows)
        rows.tokens[: len(tokens)] = tokens
        if self._ngrams is not None:
            self._ngrams.copy_(torch.cat([self._ngrams[:, 1:], rows.tokens[:, None]], dim=1))
        rows.positions.add_(rows.increments)
        rows.rope_positions.add_(rows.increments)

    def _captured(self, forward: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that replays `forward`, or `forward` itself if graphs can't be captured."""
        if self._capture is None:
            return forward
        try:
            return self._capture(forward)
        except RuntimeError as error:
            warn(f"decoding can't be captured as a CUDA graph, and so is slower: {first_line(error)[:200]}")
            self._capture = None
            return forward


def _forward(
    model: CausalLM,
    cache: Cache,
    table: Tensor,
    rows: _Rows,
    states: RecurrentChains,
    ngrams: Tensor | None,
    hidden: Tensor,
    expert_record: Tensor | None,
) -> None:
    """Runs the rows through the model, and writes their hidden states to `hidden` and their experts to any record."""
    queries = PagedQueries(table, rows.starts, rows.positions, rows.positions, states.lengths)
    kernels = attention_kernels(model, cache, queries, queries)
    kernels |= {layer: ResumedRecurrence(states, stored) for layer, stored in cache.states.items()}
    inputs = GenerationInputs(
        rows.tokens,
        rows.rope_positions,
        kernels,
        expert_record=expert_record,
        ngrams=ngrams,
        keep_outputs=cache.output_keeper(queries),
    )
    hidden.copy_(model.advance(inputs))


def padded_rows(rows: int) -> int:
    """Returns the size of the graph for this many rows: a power of two up to 32, and then ever closer to the rows."""
    power_of_two = 1 << (rows - 1).bit_length()
    multiple = max(power_of_two // 8, min(power_of_two, 16))
    return -(-rows // multiple) * multiple


class _GraphCapture:
    """Captures functions as CUDA graphs that share one pool of memory.

    `torch.cuda.graph` would empty the allocator's cache for each, and stay on its own stream if a capture failed.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, function: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that replays this one. It keeps this one, and so the tensors that the graph reads."""
        free_bytes, _ = torch.cuda.mem_get_info()
        if free_bytes < _MIN_FREE_BYTES:  # during a capture the allocator can't give back what it has cached
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), _undisturbed():
            # Other threads, which fetch batches and save checkpoints, go on using the device meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                function()
            except BaseException:
                with suppress(RuntimeError):  # which would hide the cause
                    self._end(graph)
                raise
            self._end(graph)
        return partial(_replay, graph, function)

    def _end(self, graph: Any) -> None:
        """Ends a capture. If the driver has refused it, this undoes what PyTorch leaves as if it were still going."""
        try:
            graph.capture_end()
        except RuntimeError:
            _FAILED_GRAPHS.append(graph)
            _compat.stop_allocating_to_pool(self._pool)
            # The random generator refuses to draw until some capture has ended well.
            empty_graph = torch.cuda.CUDAGraph()
            empty_graph.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._stream.device)
            empty_graph.capture_end()
            raise


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keeps other graphs from harming the one that is captured.

    The garbage collector could destroy one, which ends a capture with an error. And cuBLAS's workspace, which PyTorch
    keeps for each stream, could be in the pool of one that is dropped first. So each capture gets its own.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    _compat.clear_cublas_workspaces()
    try:
        yield
    finally:
        _compat.clear_cublas_workspaces()
        if was_collecting:
            gc.enable()


def _replay(graph: Any, captured: Callable[[], None]) -> None:
    graph.replay()
