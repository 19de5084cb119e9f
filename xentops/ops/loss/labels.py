"""Errors about the values of labels."""

from typing import NoReturn

import numpy as np

from ...core.arrays import Array
from ...core.dtypes import INT64
from ...core.losses import bad_entry
from .calls import CrossEntropyCall


@np.errstate(all="ignore")
def reject_labels(call: CrossEntropyCall, labels: Array) -> NoReturn:
    """Name the first bad index."""
    values = labels.astype(np.float64) if labels.dtype.kind not in "iu" else labels
    bad = ~((values >= 0) & (values < call.classes) & (values % 1 == 0))
    ignore_index = call.options.ignore_index
    if ignore_index is not None:
        bad &= values != ignore_index
    value, rule = labels[bad][0], f"a class index must be a whole number in [0, {call.classes})"
    if ignore_index is not None:
        rule += f", or the ignore_index {ignore_index}"
    elif value < 0 and value % 1 == 0:
        rule += f" (to skip such rows, pass ignore_index={value})"
    binary = f". {binary_advice(call.function)}" if call.classes == value == 1 else ""
    raise bad_entry(call.function, "labels", labels, bad, rule + binary)


def as_indices(call: CrossEntropyCall, labels: Array) -> Array:
    if labels.dtype.kind in "biu":
        return labels.astype(INT64)
    with np.errstate(invalid="ignore"):
        indices = labels.astype(INT64)
        if not np.array_equal(indices, labels):
            reject_labels(call, labels)
    return indices


def check_binary(function: str, labels: Array) -> None:
    """Refuse dense labels that could as well be a binary classifier's: ones among zeros or -1."""
    if (
        len(labels.nonzero()[0]) > 1
        and labels.min() in (0, -1)
        and labels.max() == 1 < (labels == 1).sum()
    ):
        dense = "one row of dense targets" if labels.ndim == 1 else "targets of a single class"
        raise ValueError(
            f"{function}: labels has the logits' shape, {labels.shape}, and looks binary, which is "
            f"ambiguous. {binary_advice(function)}. For {dense}, pass labels.astype(float)"
        )


def binary_advice(function: str) -> str:
    scores = "x @ w.T" if function.startswith("linear") else "logits"
    return (
        "For the binary loss of one score per sample, with labels of 0 and 1, call "
        f"xo.binary_cross_entropy({scores}, labels)"
    )
