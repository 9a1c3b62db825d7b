"""The disk that a run needs."""

import math

from sapwood._commands.job import Job
from sapwood._config.schema import Config
from sapwood._export.huggingface import export_dtype
from sapwood._models.execution import DTYPES
from sapwood._models.sources import shapes_of


def room_needed(job: Job, steps: int) -> int:
    """Bytes on disk, for the checkpoints and the result."""
    config = job.config
    trained = sum(map(math.prod, job.spec.trainable_shapes.values()))
    with_moments = DTYPES[config.optimizer.dtype].itemsize * (1.6 if config.optimizer.name == "adamw8bit" else 3)
    parameters = sum(map(math.prod, shapes_of(job.spec.meta_model).values()))
    model = parameters * export_dtype(job.files.base, config.export.dtype).itemsize if config.export.merge else 0
    adapter = 4 * trained if config.lora else 0
    return int(with_moments * trained) * _most_checkpoints(config, steps) + model + adapter


def _most_checkpoints(config: Config, steps: int) -> int:
    """One more than is kept exists while the newest is written, and the best evaluation's is kept too."""
    every, milestones = config.checkpoint.every, int(steps // (config.checkpoint.keep_every or math.inf))
    saves = -(-steps // every) if isinstance(every, int) else steps
    saves += steps // (config.eval.every or steps + 1)
    return min(min(config.checkpoint.keep + 1 + bool(config.eval.every), saves) + milestones, steps)
