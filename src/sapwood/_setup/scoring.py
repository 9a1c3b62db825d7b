"""Builds the scorers of an evaluation, with the judge if the config names one."""

from sapwood._evaluation.scorers import Scorers
from sapwood._setup.model_files import ModelFiles


def scorers_for(files: ModelFiles) -> Scorers:
    """Returns the scorers that `eval.metrics` and `eval.best` name. It refuses one that can't work."""
    return Scorers(files.config.eval.scorers)
