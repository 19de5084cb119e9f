"""`bincount` and a ufunc's `reduceat`, as sums into bins."""

from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.dtypes import INT64, is_floating
from ...core.op import Op, plain
from ...core.specs import Spec
from ...ops.segments import segment_logsumexp
from ...runtime.settings import KERNELS
from ...shape import ShapeError, Size, as_size, same_shape
from ..node.expr import CONSTANT, Expr, as_expr, defer
from ..node.face import handles, unsupported
from .axes import moveaxis
from .elementwise import astype
from .layout import one_axis, zeros
from .reductions import accumulator


def _within_bins(ids: Array, size: int, wrap: bool) -> Array:
    low, high = KERNELS["float64"].id_range(ids)
    if low >= 0 and high < size:
        return ids.astype(INT64, copy=False) if wrap else ids
    if wrap:
        return np.arange(size, dtype=INT64)[ids]
    raise ValueError(
        f"the ids hold {low if low < 0 else high}; they must be from 0 up and below {size}, "
        "since a lazy result has exactly `minlength` or `num_segments` entries"
    )


def _run_numbers(starts: Array, size: int) -> Array:
    if starts.size and not 0 <= starts.min() <= starts.max() < size:
        raise IndexError(f"reduceat: an index is out of bounds for an axis of size {size}")
    lengths: Array = np.diff(starts.astype(INT64), prepend=0, append=size)
    if not (lengths[1:] > 0).all():
        raise ValueError(
            "reduceat: indices that are lazy, or for a named size, must rise strictly; "
            "for groups that may be empty, write np.bincount(ids, values, minlength=groups)"
        )
    return np.repeat(np.arange(len(lengths), dtype=INT64), lengths)


# The ids, checked to lie in range(size). With `wrap`, negative ones count from the end.
BINS = Op(
    "bins",
    ("ids",),
    plain(lambda ids, size, wrap: Spec(ids.shape, INT64 if wrap else ids.dtype), _within_bins),
    kind="view",
)
# For each of `size` entries, the number of starts up to it.
_RUNS = Op("runs", ("starts",), plain(lambda starts, size: Spec((size,), INT64), _run_numbers))


def _integer_vector(name: str, value: Any) -> Expr:
    ids = as_expr(value)
    if ids.dtype.kind not in "biu" and ids.shape != (0,):
        raise TypeError(f"{name} has dtype {ids.dtype}; it must hold integers")
    if ids.ndim != 1:
        raise ShapeError(f"{name} has shape {ids.shape}; it must be a vector")
    return ids if ids.dtype.kind in "iu" else astype(ids, INT64)


@handles(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: Size = 0) -> Expr:
    ids, size = _integer_vector("bincount: x", x), as_size(minlength)
    if not isinstance(x, Expr):
        size = len(np.bincount(x, minlength=int(size)))
    elif type(size) is int and size <= 0:
        raise TypeError(
            "bincount of lazy bins needs a minlength above all of them, "
            "since its length would depend on their values"
        )
    ids = defer(BINS, (ids,), {"size": size, "wrap": False})
    if weights is None:
        return zeros((size,), np.intp).at[ids].add(1)
    if not same_shape(ids.shape, np.shape(weights)):
        raise ShapeError(f"bincount: x has shape {ids.shape}, but weights has {np.shape(weights)}")
    return zeros((size,), float).at[ids].add(weights)


def _known_runs(rows: Expr, starts: Array) -> tuple[Expr, Array]:
    """Return the rows that NumPy's rules for any indices sum, and the result that each goes to."""
    np.add.reduceat(np.empty((len(rows), 0)), starts := starts.astype(INT64))  # checks the bounds
    lengths = np.maximum(np.diff(starts, append=len(rows)), 1)
    ids = np.repeat(np.arange(len(starts)), lengths)
    if len(starts) and (starts[1:] > starts[:-1]).all():
        return rows[int(starts[0]) :] if starts[0] else rows, ids
    return rows[np.arange(len(ids)) + (starts + lengths - lengths.cumsum())[ids]], ids


@handles("reduceat")
def _reduceat(ufunc: np.ufunc, array: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Expr:
    if ufunc not in (np.add, np.logaddexp):
        raise unsupported(f"{ufunc.__name__}.reduceat")
    array, starts = as_expr(array), _integer_vector("reduceat: indices", indices)
    dtype = accumulator(array.dtype, dtype) if ufunc is np.add else dtype or np.exp(array).dtype
    rows, count = moveaxis(astype(array, dtype), one_axis(axis, array.ndim), 0), starts.shape[0]
    ids: Any
    if is_known := starts.op is CONSTANT and type(rows.shape[0]) is int:
        rows, ids = _known_runs(rows, starts.params["array"])
    else:  # a first, extra bin takes what comes before the first index
        ids, count = defer(_RUNS, (starts,), {"size": rows.shape[0]}), count + 1
    if ufunc is np.add:  # NumPy sums pairwise, so narrow floats must not drift
        wide = np.promote_types(dtype, float) if is_floating(rows.dtype) else dtype
        sums = zeros((count, *rows.shape[1:]), wide).at[ids].add(rows)
    else:
        sums = segment_logsumexp(rows, ids, count)
    return moveaxis(astype(sums if is_known else sums[1:], dtype), 0, axis)
