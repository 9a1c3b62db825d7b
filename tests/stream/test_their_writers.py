"""Files that MosaicML's and Megatron's own writers wrote give what those projects' readers give."""

import json
import subprocess
from pathlib import Path

import pytest
from token_files import END, READING, documents_in, reading_with, rows_in

ROOT = Path(__file__).parents[2]
MDS = ["bytes", "zstd", "zstd-7", "hashed", "gzip", "bzip2", "brotli", "nested"]
MEGATRON = ["uint16.bin", "int32.bin", "sentences.bin"]


@pytest.mark.slow
def test_their_writers_files_give_their_readers_tokens(tmp_path):
    python = ROOT / "build/writers/bin/python"
    if not python.exists():
        pytest.skip("needs `make build/writers/.ready`")
    subprocess.run([python, ROOT / "tests/support/their_writers.py", tmp_path, str(END)], check=True)
    theirs = json.loads((tmp_path / "read.json").read_text())
    assert list(theirs) == [*MDS, "text", *MEGATRON] and all(theirs.values())

    for span_bytes in 2**30, 1001:
        for name in MDS:
            assert documents_in(tmp_path / name, reading_with(end_token=None), span_bytes) == theirs[name], name
        for name in MEGATRON:
            assert documents_in(tmp_path / name, READING, span_bytes) == theirs[name], name
    assert rows_in(tmp_path / "text") == theirs["text"]
