"""Spells single tokens, for the `logprobs` of a response."""

import re

from sapwood._data.chat.tokenizer import Tokenizer


class TokenBytes:
    """Gives the bytes that a token stands for in the middle of a text. They may be only part of a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self._tokenizer = tokenizer
        self._word = tokenizer.encode("a")  # after which a token keeps its leading space
        self._word_length = len(tokenizer.decode(self._word))
        self._byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        self._cache: dict[int, bytes] = {}

    def __call__(self, token: int) -> bytes:
        if token not in self._cache:
            self._cache[token] = self._spell(token)
        return self._cache[token]

    def _spell(self, token: int) -> bytes:
        text = self._tokenizer.decode([*self._word, token])[self._word_length :]
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return text.encode()
        piece = self._tokenizer.pretrained.convert_ids_to_tokens(token)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):  # SentencePiece's token for one byte
            return bytes.fromhex(piece[3:5])
        if all(character in self._byte_of for character in piece):  # a token of byte-level BPE
            return bytes(self._byte_of[character] for character in piece)
        return text.encode()
