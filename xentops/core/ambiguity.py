"""Refuse arguments that have two readings, and say how to ask for each."""

import sys
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

from ..shape import Shape, ShapeError
from .arrays import is_from
from .specs import Dims


def may_be_ambiguous(names: Sequence[str], given: Sequence[Any], inputs: Sequence[Any]) -> bool:
    """Tell whether a call has labelled arrays, or a vector as its bias."""
    for x in given:
        if hasattr(type(x), "loc") or (hasattr(type(x), "container") and x.container):
            return True
    return "bias" in names and getattr(inputs[names.index("bias")], "ndim", 0) == 1


def check_readings(
    names: Sequence[str], given: Sequence[Any], inputs: Sequence[Any], dims: Dims | None
) -> None:
    """Refuse the arguments of a call if they could as well line up in another way than `dims`."""
    if dims is None:
        return
    axes: list[tuple[str, int, Any, Any]] = []
    for name, value, x, places in zip(names, given, inputs, dims.inputs, strict=True):
        if name == "bias" and x is not None and x.ndim == 1:
            _check_vector(name, x.shape, inputs[0].shape, dims)
        labels = zip(places or (), _axis_labels(value), strict=False)
        axes += [(name, place, *own) for place, own in labels]
    for name, place, _, index in list(axes):
        # Unless another argument names the classes, they count from 0; value_counts() does not.
        if name == "class_weight" and index is not None and [a[1] for a in axes].count(place) == 1:
            counted = sys.modules["pandas"].RangeIndex(len(index))
            axes.insert(0, ("the classes", place, None, counted))
    for (a, place, dim, index), (b, other_place, other_dim, other) in combinations(axes, 2):
        if place == other_place and _ask(_is_shuffled, index, other):
            raise ValueError(
                f"{a} and {b} have the same index in a different order; to pair them by label, "
                f"reindex {b} first, and to pair them by position, pass {b}.to_numpy()"
            )
        if place != other_place and dim is not None and dim == other_dim:
            raise ValueError(
                f"{a} and {b} have the dimension {dim!r} on different axes; to pair them by name, "
                f"use xarray.apply_ufunc, and by position, pass {b}.to_numpy()"
            )


def _check_vector(name: str, vector: Shape, shape: Shape, dims: Dims) -> None:
    """Refuse a vector that fits the classes, but would only shift each row as a whole."""
    sizes = dict(zip(dims.inputs[0] or (), shape, strict=True))
    last = max(sizes, default=0)
    fitting = [dim for dim in dims.core if (sizes.get(dim),) == vector == shape[-1:]]
    if fitting and last not in dims.core and vector[0] not in (0, 1):
        axis = dims.core[0] if len(dims.core) == 1 else dims.core
        raise ShapeError(
            f"{name} of shape {vector} is ambiguous for an input of shape {shape} and axis {axis}; "
            f"pass {name}[:{', None' * (last - fitting[0])}] for one value per class, along axis "
            f"{fitting[0]}, or {name}[None, :] to broadcast it along the last axis"
        )


def _axis_labels(value: Any) -> list[tuple[Any, Any]]:
    """Return each axis' name and index, either of which may be None."""
    if is_from("xentops", value, "Expr"):  # what stands for a pandas object
        return [(None, index) for index in (value.container and value.container.axes) or ()]
    if is_from("xarray", value, "DataArray"):
        return [(dim, value.indexes.get(dim)) for dim in value.dims]
    return [(None, i) for i in value.axes] if is_from("pandas", value, "NDFrame") else []


def _ask(question: Callable[[Any, Any], bool], a: Any, b: Any) -> bool:
    """The labels of an argument of `jit` are asked, so that it can ask again on later calls."""
    asked = [x for x in (a, b) if hasattr(type(x), "answer")]
    return asked[0].answer(question, a, b) if asked else question(a, b)


def _is_shuffled(a: Any, b: Any) -> bool:
    if a is None or b is None or len(a) != len(b) or a.nlevels != b.nlevels or a.equals(b):
        return False
    return bool(a.isin(b).all() and b.isin(a).all())
