"""Refuse arguments that have two readings, and say how to ask for each."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays import Array, is_from
from .._op import Expr
from .._origins import _inherited_origin
from ..shape import Axis, Shape, ShapeError
from ._dtypes import DType
from ._rules import Described, class_axes, names_errors

_PLAIN = {np.ndarray, type(None), list, int, float, Expr}


def is_derived() -> bool:
    """Tell whether a rewrite or a pullback is calling. Those mean what NumPy's rules say."""
    return _inherited_origin.get() is not None


@names_errors
def check_bias_axis(_function: str, shape: Shape, axis: Axis, bias: Described) -> None:
    """Refuse a vector that fits the classes, but would only shift each row as a whole."""
    last = len(shape) - 1
    if bias is None or last < 1 or bias[0] != shape[last:] or shape[last] in (0, 1):
        return
    axes = class_axes(axis, len(shape))
    fitting = [a for a in axes if shape[a] == shape[last]]
    if fitting and last not in axes and not is_derived():
        raise ShapeError(
            f"bias of shape {bias[0]} is ambiguous for an input of shape {shape} and axis {axis}; "
            f"pass bias[:{', None' * (last - fitting[0])}] for one value per class, along axis "
            f"{fitting[0]}, or bias[None, :] to broadcast it along the last axis"
        )


def may_be_binary(shape: Shape, dtype: DType, axis: int) -> bool:
    """Tell whether dense labels like these could as well be a binary classifier's."""
    return dtype.kind in "biu" and (len(shape) == 1 or shape[axis:][:1] == (1,))


def check_binary(function: str, labels: Array) -> None:
    """Refuse such labels if they hold several ones, among zeros or -1."""
    if len(labels.nonzero()[0]) < 2 or labels.max() != 1 or labels.min() not in (0, -1):
        return
    if np.count_nonzero(labels == 1) > 1:
        dense = "one row of dense targets" if labels.ndim == 1 else "targets of a single class"
        raise ValueError(
            f"{function}: labels has the logits' shape, {labels.shape}, and looks binary, which is "
            f"ambiguous. {binary_advice(function)}. For {dense}, pass labels.astype(float)"
        )


def binary_advice(function: str) -> str:
    two_classes = (
        "np.vstack([0 * w, w]) as w"
        if function.startswith("linear")
        else "np.stack([np.zeros_like(z), z], axis=-1) as the logits"
    )
    return (
        "For the binary loss (binary_cross_entropy) of one score z per sample, with labels of 0 "
        f"and 1, pass {two_classes}"
    )


def _may_be_labelled(arguments: Mapping[str, Any]) -> bool:
    return not _PLAIN.issuperset(map(type, arguments.values()))


def _axis_labels(value: Any) -> list[tuple[Any, Any]]:
    """Return each axis' name and index, either of which may be None."""
    if not hasattr(type(value), "loc"):
        return []
    if is_from("pandas", value, "Series", "DataFrame"):
        return [(None, index) for index in value.axes]
    if is_from("xarray", value, "DataArray"):
        return [(dim, value.indexes.get(dim)) for dim in value.dims]
    return []


def _is_shuffled(a: Any, b: Any) -> bool:
    if a is None or b is None or len(a) != len(b) or a.nlevels != b.nlevels or a.equals(b):
        return False
    return bool(a.isin(b).all() and b.isin(a).all())


def check_order(
    function: str, arguments: Mapping[str, Any], places: Mapping[str, Sequence[int]] = {}
) -> None:
    """Refuse labelled arrays that pair up differently by position and by label.

    An argument's axes lie on the last ones of its `places`, or else on the input's last ones.
    """
    if not _may_be_labelled(arguments):
        return
    axes = [
        (name, place, *labels)
        for name, value in arguments.items()
        if (own := _axis_labels(value))
        for place, labels in zip(
            places.get(name, range(-len(own), 0))[::-1], own[::-1], strict=False
        )
    ]
    for name, place, _, index in list(axes):
        # Unless another argument names the classes, they count from 0; value_counts() does not.
        if name == "class_weight" and index is not None and [a[1] for a in axes].count(place) == 1:
            axes.insert(
                0, ("the classes", place, None, sys.modules["pandas"].RangeIndex(len(index)))
            )
    for (a, place, dim, index), (b, other_place, other_dim, other) in itertools.combinations(
        axes, 2
    ):
        if place == other_place and _is_shuffled(index, other):
            raise ValueError(
                f"{function}: {a} and {b} have the same index in a different order; to pair them "
                f"by label, reindex {b} first, and to pair them by position, pass {b}.to_numpy()"
            )
        if place != other_place and dim is not None and dim == other_dim:
            raise ValueError(
                f"{function}: {a} and {b} have the dimension {dim!r} on different axes; to pair "
                f"them by name, use xarray.apply_ufunc, and by position, pass {b}.to_numpy()"
            )


def check_loss_order(function: str, arguments: Mapping[str, Any], ndim: int, axis: int) -> None:
    """As `check_order`, for the inputs of a loss whose logits have `ndim` axes."""
    if not _may_be_labelled(arguments):
        return
    classes = axis - ndim if axis >= 0 else axis
    rows = [a for a in range(-ndim, 0) if a != classes]
    places = {"class_weight": [classes], "x": [*rows, 0], "w": [classes, 0]}  # 0: the features
    for name in "labels", "sample_weight", "upstream":
        if getattr(arguments[name], "ndim", ndim) < ndim:
            places[name] = rows
    check_order(function, arguments, places)
