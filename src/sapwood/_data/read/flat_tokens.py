"""The kinds of shard for flat token files: NumPy's `.npy`, and the `.bin` of nanoGPT and llm.c."""

import io
import math
from tokenize import TokenError

import numpy as np

from sapwood._data.read.packed_tokens import Layout, PackedShard, check_size
from sapwood._data.read.shard import Reading
from sapwood._errors import ShardFailed, first_line

_HEAD_BYTES = 2**14
_NPY_HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}

# llm.c's header is 256 int32s: a magic number, a version and the number of tokens, and then zeros.
_LLM_C_HEADER_BYTES = 1024
_LLM_C_DTYPES: dict[tuple[int, int], np.dtype] = {(20240520, 1): np.dtype("<u2"), (20240801, 7): np.dtype("<u4")}
_LLM_C_MAGIC_NUMBERS = range(20240000, 20250000)  # dates; its weights and its tokenizers have one too
_MIN_TOKENS_TO_JUDGE = 256
_MAX_UPPER_HALF = 4  # of a 32-bit id, in a vocabulary of up to 327,680


class NpyShard(PackedShard):
    """An array of whole numbers: packed tokens, or a table with a sequence in each row. Nothing is unpickled."""

    def _read_layout(self, reading: Reading) -> Layout:
        name = self.file.name
        with reading.open(self.file) as raw:
            head = io.BytesIO(raw.read(_HEAD_BYTES))
        if not head.getvalue().startswith(np.lib.format.MAGIC_PREFIX):
            raise ShardFailed(f"{name} has no NumPy header. If it is bare 16-bit tokens, give it the suffix .bin.")
        try:
            shape, is_fortran_order, dtype = _NPY_HEADER_READERS[np.lib.format.read_magic(head)](head)
        except (ValueError, KeyError, TypeError, SyntaxError, TokenError) as error:
            raise ShardFailed(f"{name} is damaged: {first_line(error)[:200]}") from None
        if dtype.kind not in "iu" or len(shape) not in (1, 2):
            raise ShardFailed(
                f"{name} holds an array of {dtype} with the shape {shape}. "
                "Tokens are whole numbers, in one or two dimensions."
            )
        if is_fortran_order:
            raise ShardFailed(f"{name} is stored by columns. Save np.ascontiguousarray of it.")
        check_size(self.file, head.tell() + math.prod(shape) * dtype.itemsize, "its header")
        return Layout(dtype, head.tell(), row_length=shape[1] if len(shape) == 2 else 0)


class BinShard(PackedShard):
    """Bare uint16 tokens, as nanoGPT writes them, or tokens after llm.c's header, which modded-nanogpt uses too."""

    def _read_layout(self, reading: Reading) -> Layout:
        name = self.file.name
        with reading.open(self.file) as raw:
            head = raw.read(_HEAD_BYTES)
        magic, version, num_tokens = np.frombuffer(head.ljust(12, b"\0"), "<i4", 3).tolist()
        if (magic, version) in _LLM_C_DTYPES:
            dtype = _LLM_C_DTYPES[magic, version]
            check_size(self.file, _LLM_C_HEADER_BYTES + num_tokens * dtype.itemsize, "its header")
            return Layout(dtype, _LLM_C_HEADER_BYTES)
        if magic in _LLM_C_MAGIC_NUMBERS and 0 < version < 256:
            raise ShardFailed(f"{name} has llm.c's header {magic}, version {version}, which isn't that of tokens.")

        if self.file.size % 2:
            raise ShardFailed(f"{name} is cut short, or isn't 16-bit tokens: it has an odd number of bytes.")
        halves = np.frombuffer(head, "<u2")
        if len(halves) >= _MIN_TOKENS_TO_JUDGE and halves[1::2].max() <= _MAX_UPPER_HALF < halves[::2].max():
            raise ShardFailed(
                f"{name} seems to hold tokens of more than 16 bits, and has no header or .idx file that says so. "
                "Save them as .npy."
            )
        return Layout(np.dtype("<u2"))
