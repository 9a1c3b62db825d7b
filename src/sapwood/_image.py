"""Represents an image in a sequence, as a run of tokens that are derived from the image's content.

Each token encodes the image's key, which is the start of its hash, and the token's index within the image. The tokens
are negative, so they clash with nothing in the vocabulary. Where a microbatch (a forest) merges equal prefixes, equal
images then merge, and different ones don't.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sapwood._errors import SapwoodError

_INDEX_BITS = 17
MAX_IMAGE_TOKENS = 2**_INDEX_BITS


class ImageRules(NamedTuple):
    """What a model asks of its images' tokens, beyond what its processor says."""

    has_grid: bool  # their positions have a row and a column
    max_tokens: int | None  # the most that one image may have
    opening: str = ""  # what goes before an image where the chat template writes none
    closing: str = ""  # and what goes after it


@dataclass(frozen=True)
class Image:
    """A reference to an image. It holds no pixels, which are decoded only when a forest needs them."""

    digest: str  # of its file's bytes, in hexadecimal
    tokens: int  # how many it takes in a sequence
    columns: int = 0  # of its grid of tokens, where positions have a row and a column
    source: Any = field(default=None, compare=False, repr=False)  # a file, a span of one, or the bytes themselves
    text: str = field(default="", compare=False, repr=False)  # what stands for it in a rendered chat
    # Takes some images, and returns what transformers' processor makes of them.
    process: Callable[[Sequence["Image"]], dict[str, Any]] = field(default=lambda _: {}, compare=False, repr=False)
    processor: str = field(default="", compare=False, repr=False)  # the fingerprint of that processor's settings

    def __deepcopy__(self, _: object) -> Self:
        return self

    @property
    def key(self) -> int:
        """The first 46 bits of the digest, which identify the image in its tokens."""
        return int(self.digest[:12], 16) >> 2

    def as_tokens(self) -> NDArray[np.int64]:
        """Returns the negative tokens that stand for this image in a sequence."""
        return ~((self.key << _INDEX_BITS) | np.arange(self.tokens))


def decode_image_tokens(tokens: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Decodes image tokens. Returns the key of each token's image, and the token's index within that image."""
    keys = ~tokens >> _INDEX_BITS
    indices = ~tokens & (MAX_IMAGE_TOKENS - 1)
    return keys, indices


def images_by_key(images: Iterable[Image]) -> dict[int, Image]:
    """Returns a dict from key to image. Raises SapwoodError if two different images have the same key."""
    keyed: dict[int, Image] = {}
    for image in images:
        if keyed.setdefault(image.key, image).digest != image.digest:
            raise SapwoodError("Two images' hashes begin alike, which is a chance in trillions. Save either again.")
    return keyed


def images_in(tokens: NDArray[Any], known: Iterable[Image]) -> tuple[Image, ...]:
    """Returns the `known` images whose tokens are among `tokens`, in order, and once for each occurrence."""
    keys, indices = decode_image_tokens(tokens[tokens < 0])
    if not len(keys):
        return ()
    keyed = images_by_key(known)
    return tuple(keyed[key] for key in keys[indices == 0].tolist())


def with_images(tokens: NDArray[Any], is_placeholder: NDArray[np.bool_], images: Sequence[Image]) -> NDArray[np.int64]:
    """Returns a copy of `tokens` whose placeholders are replaced by the tokens of the images, in order."""
    tokens = tokens.astype(np.int64)
    if images:
        tokens[is_placeholder] = np.concatenate([image.as_tokens() for image in images])
    return tokens
