"""Reads the images that rows refer to, with the model's own processor.

When the data is tokenized, an image is only checked and its tokens are counted. Its pixel values are made later, when
a batch needs them.
"""

import base64
import binascii
import hashlib
import io
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlparse

from sapwood import _files
from sapwood._data.pixels import upright_in_rgb
from sapwood._data.records import BadRow
from sapwood._errors import SapwoodError, first_line
from sapwood._image import MAX_IMAGE_TOKENS, Image, ImageRules

_MAX_PIXELS = 80_000_000
_MAX_BYTES = 2**27
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_TEXT_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "text_replacement_offsets")


class Span(NamedTuple):
    """The place of an image's bytes in a file."""

    file: str
    start: int = 0
    size: int = -1  # to the end


class ImageReader:
    """Finds, measures and processes images for a vision-language model. Its processor is loaded at the first image."""

    def __init__(self, load_processor: Callable[[], Any], token_id: int, fingerprint: str, rules: ImageRules) -> None:
        self._load_processor = load_processor
        self._rules = rules
        self.token_id = token_id  # the placeholder for each of an image's features
        self.fingerprint = fingerprint  # of the processor's settings
        self._lock = threading.Lock()  # images are decoded ahead in another thread, and a tokenizer takes one at a time
        self._cached_measure = lru_cache(4096)(self._measure)

    @cached_property
    def _processor(self) -> Any:
        return self._load_processor()

    @property
    def mark(self) -> str:
        """The text that a chat template writes for an image."""
        return str(self._processor.image_token)

    @property
    def delimited_mark(self) -> str:
        """The text that stands for an image under a chat template that writes none."""
        return self._rules.opening + self.mark + self._rules.closing

    def finder(self, folder: Path, on_file: Callable[[Path], None] = lambda _: None) -> Callable[[Any], Image]:
        """Returns a function that gives the `Image` for a row's cell or content part, or raises `BadRow`.

        Paths are relative to `folder`. `on_file` is called with each file that is tried.
        """

        @lru_cache(256)
        def find_in_file(name: str) -> Image:
            path = folder / _files.path_of(name)
            on_file(path)
            return self._make_image(_read_bytes(path, name), Span(str(path.absolute())), name)

        def find(reference: Any) -> Image:
            source = _source_of(reference)
            if isinstance(source, str):
                return find_in_file(source)
            return self._make_image(source, source, "")

        return find

    def _make_image(self, content: bytes, source: Span | bytes, name: str) -> Image:
        """Checks that a file's bytes can be decoded, and returns their `Image`. `name` is for errors."""
        size = _decode(content, name).size
        text, num_tokens, columns = self._cached_measure(size)
        return Image(_digest_of(content), num_tokens, columns, source, text, self.process, self.fingerprint)

    def _measure(self, size: tuple[int, int]) -> tuple[str, int, int]:
        """Returns the text that stands for an image of this size, its number of tokens, and the width of their grid.

        The width is 0 if the model's positions have no rows and columns.
        """
        from PIL.Image import new

        options = {"add_special_tokens": False, "padding": False, "return_text_replacement_offsets": True}
        mark = self.mark
        blank = new("RGB", size, "white")
        try:
            with self._lock:
                outputs = self._processor(images=[blank], text=mark, **options)
        except (ValueError, ArithmeticError) as error:
            raise BadRow(f"the model's processor refuses an image ({first_line(error)[:100]})") from None
        num_tokens = list(outputs["input_ids"][0]).count(self.token_id)
        max_tokens = self._rules.max_tokens or MAX_IMAGE_TOKENS
        if num_tokens > max_tokens:
            raise BadRow(f"an image is over the limit of {max_tokens:,} tokens (vision.processor can make it smaller)")
        columns = 0
        if self._rules.has_grid:
            columns = int(outputs["image_grid_thw"][0][2]) // self._processor.image_processor.merge_size
        return outputs["text_replacement_offsets"][0][0]["replacement"], num_tokens, columns

    def process(self, images: Sequence[Image]) -> dict[str, Any]:
        """Returns the tensors that the model takes for these images, such as `pixel_values`."""
        pictures = list(map(picture_of, images))
        text = self.mark * len(images)
        with self._lock:
            outputs = self._processor(images=pictures, text=text, padding=False, return_tensors="pt")
        return {key: value for key, value in outputs.items() if key not in _TEXT_OUTPUTS}


def picture_of(image: Image) -> Any:
    """Loads an image as a PIL image, upright and in RGB. Raises if its file has changed since it was checked."""
    source = image.source
    if isinstance(source, bytes):
        return _decode(source, "")
    try:
        with open(source.file, "rb") as file:
            file.seek(source.start)
            content = file.read(source.size)
    except OSError as error:
        raise SapwoodError(f"Can't read the image {source.file}: {error.strerror}.") from None
    if _digest_of(content) != image.digest:
        raise SapwoodError(f"{source.file} has changed since the data was checked. Run the same command again.")
    return _decode(content, source.file)


def _digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _source_of(reference: Any) -> str | bytes:
    """Returns the file name or the bytes of an image, however a row refers to it."""
    if isinstance(reference, dict):  # as `datasets`, OpenAI and Anthropic have it
        if reference.get("type") == "base64":
            return _source_of(f"data:;base64,{reference.get('data')}")
        return _source_of(reference.get("bytes") or reference.get("path") or reference.get("url"))
    if hasattr(reference, "save") and hasattr(reference, "getexif"):  # a PIL image
        return as_png(reference)
    if isinstance(reference, bytes):
        return reference
    if isinstance(reference, Path):
        return str(reference)
    if not isinstance(reference, str) or not reference.strip():
        raise BadRow("an image is neither a path, a data URL nor bytes")

    name = reference.strip()
    if name[:5].lower() == "data:":
        try:
            return base64.b64decode(name.partition(";base64,")[2])
        except binascii.Error:
            raise BadRow("an image's data URL isn't base64") from None
    if name[:7].lower() == "file://":
        return unquote(urlparse(name).path)
    if "://" in name[:12]:
        raise BadRow("an image is a URL, and nothing is fetched (download it, and give its path)", name[:80])
    return name


def as_png(picture: Any) -> bytes:
    """Returns a PIL image as the bytes of a PNG file, upright and in RGB."""
    buffer = io.BytesIO()
    upright_in_rgb(picture).save(buffer, "PNG")
    return buffer.getvalue()


def _read_bytes(path: Path, name: str) -> bytes:
    """Returns the bytes of an image's file, or raises `BadRow`. `name` is how the row spells the path."""
    try:
        if not path.is_file():
            raise BadRow("an image is missing (paths start from the row's file, or from data.image_root)", name[:120])
        if path.stat().st_size > _MAX_BYTES:
            raise BadRow(f"an image is over the limit of {_MAX_BYTES >> 20} MiB", name[:120])
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise BadRow("an image can't be read", f"{name[:120]}: {first_line(error)[:80]}") from None


def _decode(content: bytes, name: str) -> Any:
    """Returns the PIL image in a file's bytes, upright and in RGB, or raises `BadRow`."""
    from PIL import Image as pillow

    too_large = BadRow(f"an image is over the limit of {_MAX_PIXELS:,} pixels", name[:120])
    try:
        with pillow.open(io.BytesIO(content), formats=_FORMATS) as picture:
            if picture.width * picture.height > _MAX_PIXELS:
                raise too_large
            return upright_in_rgb(picture)
    except pillow.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise BadRow(f"an image is damaged, or isn't one of {', '.join(_FORMATS)}", name[:120]) from None
