"""Reads rows that come already tokenized: `input_ids`, with any `labels` and masks beside them."""

from sapwood._data.read.fields import Fields, is_empty, structured
from sapwood._data.records import BadRow, Tokens

_TOKEN_MASKS = (
    "completion_mask",
    "assistant_masks",
    "assistant_mask",
    "assistant_tokens_mask",
    "loss_mask",
    "label_mask",
)
IGNORED_LABEL = -100


def read_tokens(fields: Fields) -> Tokens:
    """Returns a row's tokens without their padding. A token is a target if its label and all the masks say so."""
    ids = _take_integers(fields, "input_ids") or []
    labels = _take_integers(fields, "labels", len(ids))
    attention_mask = _take_integers(fields, "attention_mask", len(ids))
    loss_masks = []
    for name in _TOKEN_MASKS:
        mask = _take_integers(fields, name, len(ids))
        if mask is not None:
            loss_masks.append(mask)
    for mask in (*loss_masks, attention_mask or []):
        if any(flag not in (0, 1) for flag in mask):
            raise BadRow("a mask holds something other than 0 and 1")

    positions = _take_integers(fields, "position_ids", len(ids))
    unpadded = [index for index in range(len(ids)) if attention_mask is None or attention_mask[index]]
    sequence_lengths = _take_integers(fields, "seq_lengths") or []
    positions_restart = positions and any(positions[index] == 0 for index in unpadded[1:])
    if len(sequence_lengths) > 1 or positions_restart:
        raise BadRow("the row holds several packed sequences; give each its own row, and Sapwood packs them")

    if labels is not None:
        if any(labels[index] not in (ids[index], IGNORED_LABEL) for index in unpadded):
            raise BadRow(f"a label is neither its token nor {IGNORED_LABEL} (labels aren't shifted)")
        loss_masks.append([label != IGNORED_LABEL for label in labels])
    is_target = None
    if loss_masks:
        is_target = [all(mask[index] for mask in loss_masks) for index in unpadded]
    return Tokens([ids[index] for index in unpadded], is_target)


def _take_integers(fields: Fields, name: str, length: int | None = None) -> list[int] | None:
    """Returns a column's list of integers, which must have `length` if that is given, or None if the cell is empty."""
    cell = fields.take(name)
    if is_empty(cell):
        return None
    values = structured(cell)
    if not (isinstance(values, list) and all(isinstance(value, int) for value in values)):
        raise BadRow(f"{name} isn't a list of whole numbers")
    if length is not None and len(values) != length:
        raise BadRow(f"{name} isn't as long as input_ids")
    return values
