"""Reading and updating by NumPy's basic and integer-array indices.

The param `index` has an entry per axis (an int, a `Slice` or `ARRAY`) and None for each new axis.
The index arrays are the op's last inputs, one for each `ARRAY`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ...core.arrays import Array
from ...core.dtypes import is_floating
from ...core.op import Op, plain, prepared
from ...core.specs import Spec
from ...shape import (
    Shape,
    ShapeError,
    Size,
    Slice,
    Symbolic,
    as_size,
    at_least,
    broadcast_shapes,
    broadcasts_to,
    element_count,
)
from ..node.expr import CONSTANT, Expr, as_expr, defer
from ..node.face import handles
from ..node.numbers import as_operand
from .elementwise import astype, where
from .layout import arange, reshape, zeros

ARRAY = "<array>"
_WHOLE = Slice()
_CROWDED = 256  # terms for each entry
Index = tuple[Any, ...]


def _index_array(value: Any) -> Expr:
    node = as_expr(value)
    array = node.params["array"] if node.op is CONSTANT else None
    if array is not None and not array.size and not isinstance(value, np.ndarray):
        return astype(node, np.intp)  # an empty list has no dtype of its own
    if node.dtype.kind not in "iub":
        raise IndexError(f"an index array must hold integers or booleans, got {node.dtype}")
    if array is not None and node.dtype.kind != "b" and _counts_up(array):
        counted = arange(array.size)
        return counted if array.ndim == 1 else reshape(counted, array.shape)
    return node


def _counts_up(array: Array) -> bool:
    """Tell whether `array` holds 0, 1, 2 and so on, along one axis."""
    size = array.size
    if size not in array.shape or (size and array.item(-1) != size - 1):
        return False
    return array.astype(np.intp, copy=False).tobytes() == np.arange(size, dtype=np.intp).tobytes()


def _entry(item: Any) -> Any:
    """Return one item of the user's index as an entry, or as a node if it is an array."""
    if (item := as_operand(item)) is None or item is Ellipsis:
        return item
    if isinstance(item, slice):
        step = 1 if item.step is None else operator.index(item.step)
        if step == 0:
            raise ValueError("slice step cannot be zero")
        start, stop = (end if end is None else as_size(end) for end in (item.start, item.stop))
        return Slice(start, stop, step)
    if isinstance(item, (int, np.integer, Symbolic)) and not isinstance(item, bool):
        return as_size(item)
    return _index_array(item)


def _axes_taken(entry: Any) -> int:
    if type(entry) is Expr and entry.dtype.kind == "b":
        return entry.ndim
    return entry is not None and entry is not Ellipsis


def _mask_positions(mask: Expr, shape: Shape) -> list[Expr]:
    if mask.op is not CONSTANT or not mask.ndim:
        raise TypeError(
            "indexing with a lazy boolean mask is not supported, since the result's shape "
            "would depend on its values; use np.where(mask, x, 0)"
        )
    if mask.shape != shape:
        raise IndexError(f"a boolean index of shape {mask.shape} does not match axes {shape}")
    return [_index_array(positions) for positions in mask.params["array"].nonzero()]


def _parse(shape: Shape, key: Any) -> tuple[Index, list[Expr]]:
    """Split the user's index into the param and the arrays."""
    entries = list(map(_entry, key if isinstance(key, tuple) else (key,)))
    taken = list(map(_axes_taken, entries))
    spare = len(shape) - sum(taken)
    if spare < 0:
        raise IndexError(f"too many indices for an array of shape {shape}")
    index: list[Any] = []
    arrays: list[Expr] = []
    axis, has_ellipsis = 0, False
    for entry, count in zip(entries, taken, strict=True):
        if entry is Ellipsis:
            if has_ellipsis:
                raise IndexError("an index can only have a single ellipsis")
            # Even an ellipsis that stands for nothing separates the arrays around it.
            index += [_WHOLE] * spare or [Ellipsis]
            axis, spare, has_ellipsis = axis + spare, 0, True
        elif type(entry) is Expr:
            is_mask = entry.dtype.kind == "b"
            found = _mask_positions(entry, shape[axis : axis + count]) if is_mask else [entry]
            index += [ARRAY] * len(found)
            arrays += found
        else:
            index.append(entry)
        axis += count
    if has_ellipsis and not arrays:
        index = [entry for entry in index if entry is not Ellipsis]
    return (*index, *[_WHOLE] * spare), arrays


def _selected_shape(shape: Shape, index: Index, arrays: Sequence[Expr]) -> Shape:
    sizes = iter(shape)
    result: list[Size] = []
    advanced = []  # per integer or array: its place in the index, and in the result
    for place, entry in enumerate(index):
        if entry is None:
            result.append(1)
        elif isinstance(entry, Slice):
            result.append(entry.length(next(sizes)))
        elif entry is not Ellipsis:
            size = next(sizes)
            if entry != ARRAY and not (at_least(size, entry + 1) and at_least(size, -entry)):
                raise IndexError(f"index {entry} is out of bounds for an axis of size {size}")
            advanced.append((place, len(result)))
    if arrays:
        adjacent = advanced[-1][0] - advanced[0][0] == len(advanced) - 1
        start = advanced[0][1] if adjacent else 0
        try:
            result[start:start] = broadcast_shapes(*(array.shape for array in arrays))
        except ShapeError as error:
            raise _IndexShapeError(f"the index arrays' {error}") from None
    return tuple(result)


class _IndexShapeError(ShapeError, IndexError):
    """Index arrays that do not broadcast, which NumPy reports as an IndexError."""


def _numpy_key(index: Index, arrays: Sequence[Any]) -> tuple[Any, ...]:
    remaining = iter(arrays)
    return tuple(
        slice(*entry) if isinstance(entry, Slice) else next(remaining) if entry == ARRAY else entry
        for entry in index
    )


def _prepare_index(x: Spec, *arrays: Spec, index: Index) -> Callable[..., Any]:
    if not arrays:
        return operator.itemgetter(_numpy_key(index, ()))
    if all(entry == ARRAY for entry in index):
        return lambda x, *arrays: x[arrays]
    return lambda x, *arrays: x[_numpy_key(index, arrays)]


def _index_pullback(inputs: Any, y: Expr, g: Expr, wanted: Any, index: Index) -> list[Any]:
    x, *arrays = inputs
    scattered = defer(SCATTER_ADD, (zeros(x.shape, g.dtype), g, *arrays), {"index": index})
    return [scattered] + [None] * len(arrays)


INDEX = Op(
    "index",
    (),
    prepared(
        lambda x, *arrays, index: Spec(_selected_shape(x.shape, index, arrays), x.dtype),
        _prepare_index,
    ),
    _index_pullback,
    kind="view",
)


@handles("index")
def _getitem(x: Expr, key: Any) -> Expr:
    index, arrays = _parse(x.shape, key)
    node = defer(INDEX, (x, *arrays), {"index": index})
    sizes = iter(x.shape)
    for entry in index:
        if not (entry is None or (next(sizes, 0), entry) in ((1, 0), (1, -1)) or entry == _WHOLE):
            return node
    return reshape(x, node.shape)  # it only adds and drops axes of length 1


def _infer_scatter(x: Expr, y: Expr, *arrays: Expr, index: Index) -> Spec:
    selected = _selected_shape(x.shape, index, arrays)
    if not broadcasts_to(y.shape, selected):
        raise ShapeError(f"values of shape {y.shape} do not broadcast to the selected {selected}")
    return Spec(x.shape, x.dtype)


def _prepare_scatter_add(x: Any, y: Any, *arrays: Any, index: Index) -> Callable[..., Any]:
    selected = _selected_shape(x.shape, index, arrays)
    whole_rows = len(index) > 1 and index == (ARRAY,) + (_WHOLE,) * (len(index) - 1)
    # A running sum of many terms drifts in a narrow dtype, and then stalls.
    crowded = element_count(selected) > _CROWDED * element_count(x.shape)
    widens = crowded and is_floating(x.dtype) and x.dtype.itemsize < 8

    def add_at(out: Array, y: Array, arrays: Sequence[Array]) -> Array:
        # `add.at` reads past the end of some values that it should broadcast.
        y = y if y.shape in ((), selected) else np.broadcast_to(y, selected)
        if whole_rows and out.flags.c_contiguous and out.size:
            # An embedding's gradient. Only with one flat index does `add.at` take its quick loop.
            width, rows = out[0].size, np.arange(len(out))[arrays[0]]
            flat = rows[..., None] * width + np.arange(width)
            np.add.at(out.reshape(-1), flat.ravel(), y.ravel() if y.ndim else y)
        else:
            np.add.at(out, _numpy_key(index, arrays), y)
        return out

    def scatter_add(x: Array, y: Array, *arrays: Array, out: Any = None) -> Array:
        out = x.copy() if out is None else out
        if not arrays:
            out[_numpy_key(index, ())] += y
        elif widens:
            out[...] = add_at(out.astype(float), y.astype(float), arrays)
        else:
            add_at(out, y, arrays)
        return out

    return scatter_add


def _scatter_set(x: Array, y: Array, *arrays: Array, index: Index, out: Any = None) -> Array:
    out = x.copy() if out is None else out
    out[_numpy_key(index, arrays)] = y
    return out


def _add_pullback(inputs: Any, result: Expr, g: Expr, wanted: Any, index: Index) -> list[Any]:
    arrays = inputs[2:]
    return [g, defer(INDEX, (g, *arrays), {"index": index})] + [None] * len(arrays)


def _set_pullback(inputs: Any, result: Expr, g: Expr, wanted: Any, index: Index) -> list[Any]:
    arrays, params = inputs[2:], {"index": index}
    gradients = _add_pullback(inputs, result, g, wanted, index)
    gradients[0] = defer(SCATTER_SET, (g, zeros((), g.dtype), *arrays), params)
    if arrays:  # of several values written to one place, only the last has any effect
        ids = reshape(arange(gradients[1].size), gradients[1].shape)
        written = defer(SCATTER_SET, (zeros(g.shape, np.intp), ids, *arrays), params)
        gradients[1] = where(defer(INDEX, (written, *arrays), params) == ids, gradients[1], 0)
    return gradients


SCATTER_ADD = Op(
    "at.add", (), prepared(_infer_scatter, _prepare_scatter_add), _add_pullback, in_place=(0,)
)
SCATTER_SET = Op("at.set", (), plain(_infer_scatter, _scatter_set), _set_pullback, in_place=(0,))


@handles("at")
class _At:
    """What ``x.at`` returns."""

    def __init__(self, x: Expr) -> None:
        self._x = x

    def __getitem__(self, key: Any) -> _Place:
        return _Place(self._x, key)


class _Place:
    """What ``x.at[index]`` returns."""

    def __init__(self, x: Expr, key: Any) -> None:
        self._x, self._key = x, key

    def __getitem__(self, key: Any) -> NoReturn:
        raise TypeError("at takes a single index; write x.at[i, j] for x.at[i][j]")

    def add(self, y: Any) -> Expr:
        """Return `x` with `y` added at the index, once for each time a position occurs."""
        np.add.resolve_dtypes((self._x.dtype, np.result_type(self._x, as_expr(y)), self._x.dtype))
        return self._scatter(SCATTER_ADD, y)

    def set(self, y: Any) -> Expr:
        """Return `x` with `y` written at the index."""
        return self._scatter(SCATTER_SET, y)

    def _scatter(self, op: Op, y: Any) -> Expr:
        x, y, key = self._x, astype(y, self._x.dtype), self._key
        if isinstance(key, Expr) and key.dtype == bool and key.shape == x.shape and not y.ndim:
            return where(key, x + y if op is SCATTER_ADD else y, x)
        index, arrays = _parse(x.shape, key)
        while y.shape[:1] == (1,):  # assignment ignores leading axes of length 1
            y = reshape(y, y.shape[1:])
        return defer(op, (x, y, *arrays), {"index": index})


# Looking indices up in 0 ... size - 1 wraps the negative ones and refuses those out of range.
WRAP_INDEX = Op(
    "wrap_index",
    ("indices",),
    prepared(
        lambda indices, size: Spec(indices.shape, np.dtype(np.intp)),
        lambda indices, size: (
            np.arange(size).__getitem__
            if size <= 1024
            else lambda i: (
                np.arange(size)[i]
                if i.size > size or i.min(initial=0) < 0 or i.max(initial=0) >= size
                else i.astype(np.intp)
            )
        ),
    ),
)
