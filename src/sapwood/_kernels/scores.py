"""What every attention kernel is told about the scores."""

from typing import NamedTuple

from torch import Tensor


class ScoreConfig(NamedTuple):
    """How a query and a key make a score."""

    scale: float
    cap: float = 0.0  # scores are softly held within plus and minus this; zero for none
    slopes: Tensor | None = None  # [heads] ALiBi's penalty for each step of distance
    sinks: Tensor | None = None  # [heads] a score that joins each query's softmax, and has no value
