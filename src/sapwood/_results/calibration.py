"""Samples a run's training rows as the text on which llama.cpp computes an importance matrix."""

from dataclasses import replace

from sapwood._data.chat.tokenizer import Tokenizer
from sapwood._data.prepare import Datasets

CHUNK_TOKENS = 512  # llama.cpp cuts the text into chunks, and runs each alone
_MAX_TOKENS = 16_384
_MIN_TOKENS = 4 * CHUNK_TOKENS  # llama.cpp needs two whole chunks, so the rows of a smaller data set are repeated
_MAX_TOKENS_OF_A_ROW = 1_024  # so that a few long rows don't make up the sample


def calibration_text(data: Datasets, tokenizer: Tokenizer, seed: int) -> tuple[str, int]:
    """Returns some rows as they were trained, with their chat template and special tokens, and how many they are.

    They are drawn at random from all sources, by the sources' weights. A long row gives its end, where the reply is,
    and a preference pair its longer side. Images are left out, as they are from a GGUF file.
    """
    sampler = replace(data, shuffle=True).sampler(seed)
    num_examples = sum(len(dataset) for dataset in sampler.datasets)
    texts: list[str] = []
    num_tokens = 0
    for entry in sampler.from_position(0):
        (example,) = sampler.read([entry])
        tokens = max((tokens for tokens, _ in example.sequences()), key=len)
        tokens = tokens[tokens >= 0][-_MAX_TOKENS_OF_A_ROW:]
        texts.append(tokenizer.decode(tokens.tolist()))
        num_tokens += len(tokens)
        if num_tokens >= (_MAX_TOKENS if len(texts) < num_examples else _MIN_TOKENS):
            break
    return "".join(texts), min(len(texts), num_examples)
