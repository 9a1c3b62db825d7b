"""Tells from a file's name what it holds, and from its first bytes where the name doesn't say."""

import re
from enum import Enum, auto
from pathlib import Path

from sapwood._data.read import containers, documents, token_shards, workbooks


class Kind(Enum):
    """What a file's name says of it."""

    ROWS = auto()
    WORKBOOK = auto()
    TOKENS = auto()
    PLAIN = auto()  # a document that is read even beside files of rows
    CONVERTED = auto()  # PDF, HTML or Word
    SOURCE = auto()  # code or markup
    UNKNOWN = auto()  # a document, unless its first bytes say otherwise
    PICTURE = auto()
    BINARY = auto()
    KEY = auto()


DOCUMENTS = (Kind.PLAIN, Kind.CONVERTED, Kind.SOURCE, Kind.UNKNOWN)

_SOURCES = """.adoc .c .cc .cpp .cs .css .cu .go .h .hpp .java .js .jsx .kt .lua .mdx .org .php .pl .py .pyi .r .rb .rs
    .rst .scala .sh .sql .swift .tex .tsx"""
_PICTURES = ".avif .bmp .gif .heic .ico .jfif .jp2 .jpeg .jpg .pgm .png .ppm .tif .tiff .webp"
# Some of these are text, but no text that anyone wrote.
_BINARIES = """.7z .a .avi .bz2 .ckpt .class .db .dll .doc .dylib .eps .epub .exe .feather .flac .gguf .h5 .jar .lock
    .lz4 .map .mkv .mo .mov .mp3 .mp4 .npz .o .odt .ogg .onnx .orc .otf .pickle .pkl .ppt .pptx .ps .pt .pth .pyc .rar
    .rtf .safetensors .so .sqlite .svg .tar .tfrecord .tgz .ttf .wasm .wav .whl .woff .woff2 .xz .zip"""
_KEYS = ".env .jks .kdbx .key .keystore .p12 .pem .pfx .ppk .tfstate .tfvars"
_KINDS = {
    **dict.fromkeys(containers.ROW_SUFFIXES, Kind.ROWS),
    **dict.fromkeys(workbooks.SUFFIXES, Kind.WORKBOOK),
    **dict.fromkeys(token_shards.SUFFIXES, Kind.TOKENS),
    **dict.fromkeys(containers.PLAIN_SUFFIXES, Kind.PLAIN),
    **dict.fromkeys(documents.SUFFIXES, Kind.CONVERTED),
    **dict.fromkeys(_SOURCES.split(), Kind.SOURCE),
    **dict.fromkeys(_PICTURES.split(), Kind.PICTURE),
    **dict.fromkeys(_BINARIES.split(), Kind.BINARY),
    **dict.fromkeys(_KEYS.split(), Kind.KEY),
}
_KEY_NAME = re.compile(r"(?i)id_(rsa|dsa|ecdsa|ed25519).*|(credentials|secrets?|htpasswd|_?netrc|kubeconfig)(\.\w+)?")
_HEAD_BYTES = 2**13


def kind_of(name: str) -> Kind:
    """Returns what a file of this name holds. The name has no folder in it."""
    kind = _KINDS.get(containers.suffix_of(name), Kind.UNKNOWN)
    if kind is Kind.UNKNOWN and _KEY_NAME.fullmatch(name):
        return Kind.KEY
    is_office_lock = name.startswith("~$") and kind in (Kind.WORKBOOK, Kind.CONVERTED)
    if is_office_lock or (kind is Kind.WORKBOOK and containers.is_compressed(name)):
        return Kind.BINARY
    return kind


def kind_by_content(file: Path) -> Kind:
    """Returns the kind of a file on this machine, with a look at its first bytes if its name says nothing."""
    kind = kind_of(file.name)
    if kind is not Kind.UNKNOWN:
        return kind
    try:
        with file.open("rb") as raw:
            content = containers.decompressed(raw, file) if containers.is_compressed(file) else raw
            head = content.read(_HEAD_BYTES)
    except OSError:  # which is reported when the file is read
        return kind
    if documents.is_binary(head):
        return Kind.BINARY
    return Kind.KEY if documents.has_private_key(head.decode(errors="replace")) else kind
