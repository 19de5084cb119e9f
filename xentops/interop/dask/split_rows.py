"""The softmax family on rows that cross chunks, and need not fit in memory.

They stay where they are: each chunk sums up its part of them, the summaries merge in a tree, and a
second pass writes the results.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...core.arrays import Array, is_dask
from ...core.dtypes import FLOAT64, DType, compute_dtype, is_real
from ...core.op import Op
from ...core.specs import Axes, Spec
from ...ops import softmax_numpy
from ...ops.logsumexp import LOGSUMEXP, logsumexp
from ...ops.softmax import LOG_SOFTMAX, SOFTMAX
from ...ops.softmax_grad import LOG_SOFTMAX_GRAD, SOFTMAX_GRAD
from ...shape import reduce_shape
from .grid import Grid, Operand, chunk_limit, reduce


def _working_dtype(dtype: DType) -> DType:
    return compute_dtype(dtype) if is_real(dtype) else dtype


class _Rows:
    """An op's arguments on one grid, and the axes that its rows lie along."""

    def __init__(self, operands: Sequence[Operand], axes: Axes) -> None:
        self.operands, self.axes, self.grid = operands, axes, Grid(operands)
        self.kept_shape = reduce_shape(self.grid.shape, axes, keepdims=True)

    def collect(self, cells: Any, spec: Spec, index: int | None = None) -> Any:
        return self.grid.collect(cells, index, spec, self.grid.dims)

    def map(self, name: str, function: Any, *per_row: Any) -> Any:
        extra = [Operand(array, self.grid.dims) for array in per_row]
        return self.grid.map(name, function, [*self.operands, *extra])

    def summarize(self, function: Any, dtype: DType) -> Any:
        """Return each whole row's summary, from `function`'s for the parts of it."""
        spec = Spec(self.kept_shape, _summary_dtype(dtype))
        parts = self.grid.pieces(self.map("summarize", function), None, spec, self.grid.dims)
        return reduce(parts, _merge, self.axes)


def _summary_dtype(dtype: DType) -> DType:
    """A summary stands for ``sign * exp(peak + log_rest)``; two terms keep the winner's digits."""
    wide = np.promote_types(_working_dtype(dtype), FLOAT64)
    return np.dtype([("peak", wide), ("log_rest", np.finfo(wide).dtype), ("sign", wide)])


def _summary(peak: Any, log_rest: Array, sign: Array) -> Array:
    summary = np.empty(log_rest.shape, _summary_dtype(sign.dtype))
    summary["peak"], summary["log_rest"], summary["sign"] = peak, log_rest, sign
    return summary


def _merge(parts: Array, axis: Axes, keepdims: bool) -> Array:
    peak = softmax_numpy.peak_of(parts["peak"], axis)
    terms = parts["log_rest"] + (parts["peak"] - peak)
    return _summary(peak, *logsumexp(terms, axis, b=parts["sign"], keepdims=True, return_sign=True))


def _summarize_logits(
    dtype: DType, axes: Axes, scale: float, x: Array, bias: Array | None, where: Array | None
) -> Array:
    plain = scale == 1 and bias is where is None and x.dtype == dtype
    z = x if plain else softmax_numpy.logits(x, bias, where, scale, dtype)
    peak = np.maximum(softmax_numpy.peak_of(z, axes), np.finfo(dtype).min)
    return _summary(peak, *logsumexp(z, axes, bias=-peak, keepdims=True, return_sign=True))


def _normalize(
    dtype: DType,
    log: bool,
    scale: float,
    x: Array,
    bias: Array | None,
    where: Array | None,
    summary: Array,
) -> Array:
    z = softmax_numpy.logits(x, bias, where, scale, dtype)
    z -= summary["peak"].astype(dtype)
    log_sum = summary["log_rest"] + np.log(summary["sign"])
    if log:
        z -= log_sum.astype(dtype)
    else:
        np.exp(z, out=z)
        z *= np.exp(-log_sum).astype(dtype)
    if where is not None:
        np.copyto(z, -np.inf if log else 0, where=~where)
    return z


def _softmax(log: bool, rows: _Rows, spec: Spec, axis: Any, scale: float) -> list[Any]:
    dtype = _working_dtype(spec.dtype)
    summary = rows.summarize(partial(_summarize_logits, dtype, rows.axes, scale), dtype)
    return [
        rows.collect(rows.map("softmax", partial(_normalize, dtype, log, scale), summary), spec)
    ]


def _summarize_sum(dtype: DType, axes: Axes, scale: float, x: Array, *others: Any) -> Array:
    x = x if x.dtype.itemsize >= 4 else x.astype(dtype)  # keeps the partial sums' digits
    params = {"axis": axes, "scale": scale, "keepdims": True, "return_sign": True}
    return _summary(0, *LOGSUMEXP(x, *others, **params))


def _summarize_signed(
    dtype: DType, axes: Axes, scale: float, x: Array, bias: Any, where: Any, b: Array
) -> Array:
    """Sum in double precision and apart from the peak, for the digits that cancelling lays bare."""
    wide = np.promote_types(dtype, FLOAT64)
    z = softmax_numpy.logits(np.broadcast_arrays(x, b)[0], bias, where, scale, wide)
    peak = np.nan_to_num(softmax_numpy.peak_of(np.where(b == 0, -np.inf, z.real), axes), posinf=0)
    return _summary(peak, *logsumexp(z - peak, axes, b=b, keepdims=True, return_sign=True))


def _may_cancel(b: Any) -> bool:
    if b is None or b.dtype.kind in "bu":
        return False
    return is_dask(b) or b.dtype.kind == "c" or bool((b < 0).any())


def _logarithm(return_sign: bool, summary: Array) -> Any:
    log_size, sign = summary["peak"].real + summary["log_rest"], summary["sign"]
    return (log_size, sign) if return_sign else log_size + np.log(sign)


def _log_sum(
    rows: _Rows, *specs: Spec, scale: float, keepdims: bool, return_sign: bool, **_: Any
) -> list[Any] | None:
    grid, dtype = rows.grid, _working_dtype(specs[-1].dtype)
    signed = _may_cancel(rows.operands[-1].array)
    if signed and math.prod(grid.shape[axis] for axis in rows.axes) <= chunk_limit(dtype):
        return None  # any entry may be all that is left, so no summary of a part is exact
    summarize = _summarize_signed if signed else _summarize_sum
    summary = rows.summarize(partial(summarize, dtype, rows.axes, scale), dtype)
    cells = grid.map("logsumexp", partial(_logarithm, return_sign), [Operand(summary, grid.dims)])
    kept = tuple(0 if dim in rows.axes and not keepdims else slice(None) for dim in grid.dims)
    return [
        rows.collect(cells, Spec(rows.kept_shape, spec.dtype), i if return_sign else None)[kept]
        for i, spec in enumerate(specs)
    ]


def _present(log: bool, y: Array) -> Array:
    return y != (-np.inf if log else 0)


def _upstream_sum(dtype: DType, log: bool, axes: Axes, y: Array, dy: Array) -> Array:
    y, dy = y.astype(dtype, copy=False), dy.astype(dtype, copy=False)
    return np.where(_present(log, y), dy if log else y * dy, 0).sum(axes, FLOAT64, keepdims=True)


def _gradient(dtype: DType, log: bool, y: Array, dy: Array, total: Array) -> Array:
    y, dy, total = (array.astype(dtype, copy=False) for array in (y, dy, total))
    if not log:
        return np.where(_present(log, y), y * (dy - total), 0)
    # Near y = 0, expm1 keeps a confident winner's digits.
    gradient = np.where(y > -0.5, (dy - total) - total * np.expm1(y), dy - np.exp(y) * total)
    return np.where(_present(log, y), gradient, 0)


def _softmax_grad(log: bool, rows: _Rows, spec: Spec, axis: Any) -> list[Any]:
    dtype = compute_dtype(spec.dtype)
    sums = rows.map("upstream_sum", partial(_upstream_sum, dtype, log, rows.axes))
    total = rows.collect(sums, Spec(rows.kept_shape, FLOAT64))
    return [rows.collect(rows.map("softmax_grad", partial(_gradient, dtype, log), total), spec)]


_METHODS: dict[Op, Callable[..., list[Any] | None]] = {
    SOFTMAX: partial(_softmax, False),
    LOG_SOFTMAX: partial(_softmax, True),
    LOGSUMEXP: _log_sum,
    SOFTMAX_GRAD: partial(_softmax_grad, False),
    LOG_SOFTMAX_GRAD: partial(_softmax_grad, True),
}


def run(
    op: Op, operands: Sequence[Operand], core: Axes, specs: Any, params: Any
) -> list[Any] | None:
    """Return an op's results if its rows cross chunks, and it has a way to leave them there."""
    if op in _METHODS and (rows := _Rows(operands, core)).grid.is_split(core):
        return _METHODS[op](rows, *specs, **params)
    return None
