"""For a process that is Sapwood's own: the command, or a rank. A program that imports Sapwood keeps its settings."""

import atexit
import gc

# A full collection walks all of PyTorch's and transformers' modules. By default their imports set off several.
_YOUNGER_COLLECTIONS_FOR_A_FULL_ONE = 200


def spare_the_collector() -> None:
    """Saves about a second at the start, and one or two at the end."""
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNGER_COLLECTIONS_FOR_A_FULL_ONE)
    atexit.register(gc.freeze)
