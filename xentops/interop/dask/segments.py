"""Groups and prefixes that cross chunks. As in split_rows.py, the chunks stay where they are."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from ...core.arrays import Array
from ...core.dtypes import FLOAT64, DType, compute_dtype
from ...core.op import Op
from ...core.specs import Axes, Spec
from ...ops import softmax_numpy
from ...ops.logsumexp import logsumexp
from ...ops.prefixes import LOGCUMSUMEXP, logcumsumexp
from ...ops.segments import (
    SEGMENT_LOG_SOFTMAX,
    SEGMENT_LOGSUMEXP,
    SEGMENT_SOFTMAX,
    outside_error,
    segment_logsumexp,
)
from .grid import FAN_IN, Grid, Operand, map_chunks
from .tasks import run_task


class _Summary(NamedTuple):
    """The groups of some chunks, whose sums are ``exp(peak + log_rest)``."""

    ids: Array  # in rising order
    peak: Array
    log_rest: Array


def _summary(ids: Array, z: Array, log_rest: Array | None = None) -> _Summary:
    distinct, numbers = np.unique(ids, return_inverse=True)
    # Finite, so that infinities come through the subtraction.
    limits = np.finfo(z.dtype)
    peak = np.full((len(distinct), *z.shape[1:]), limits.min)
    np.maximum.at(peak, numbers, z)
    np.minimum(peak, limits.max, out=peak)
    rest = segment_logsumexp(z - peak[numbers], numbers, len(distinct), bias=log_rest)
    return _Summary(distinct, peak.astype(FLOAT64), rest.astype(FLOAT64))


def _summarize(dtype: DType, scale: float, x: Array, ids: Array, *others: Any) -> _Summary:
    return _summary(ids, softmax_numpy.logits(x, others[0], others[1], scale, dtype))


def _merge(parts: Any, axis: Axes, keepdims: bool) -> _Summary:
    parts = parts if type(parts) is list else [parts]
    return _summary(*map(np.concatenate, zip(*parts, strict=True)))


def _whole_groups(grid: Grid, operands: Sequence[Operand], spec: Spec, scale: float) -> Any:
    """Return cells with one summary for each column of chunks."""
    task = partial(_summarize, compute_dtype(spec.dtype), scale)
    return da.reduction(
        grid.map("summarize", task, operands),
        lambda part, axis, keepdims: part,
        partial(run_task, _merge),
        axis=0,
        keepdims=True,
        dtype=FLOAT64,
        split_every=FAN_IN,
        concatenate=False,
        name="merge",
        meta=np.empty((0,) * spec.ndim),
    )


def _log_sums(spec: Spec, summary: _Summary) -> Array:
    ids, count = summary.ids, spec.shape[0]
    if len(ids) and not 0 <= ids[0] <= ids[-1] < count:
        raise outside_error(ids, count)
    result = np.full((count, *summary.peak.shape[1:]), -np.inf, spec.dtype)
    result[ids] = summary.peak + summary.log_rest
    return result


def _log_sum(grid: Grid, operands: Sequence[Operand], spec: Spec, scale: float, **_: Any) -> Any:
    task, chunks = partial(run_task, _log_sums, spec), [spec.shape[:1], *grid.chunks[1:]]
    cells = _whole_groups(grid, operands, spec, scale)
    return map_chunks("segment_logsumexp", task, cells, spec.dtype, chunks)


def _normalize(
    dtype: DType, log: bool, scale: float, x: Array, ids: Array, bias: Any, where: Any, groups: Any
) -> Array:
    numbers = np.searchsorted(groups.ids, ids)
    z = softmax_numpy.logits(x, bias, where, scale, dtype) - groups.peak[numbers]
    log_rest = groups.log_rest[numbers]
    z -= np.where(log_rest == np.inf, np.nan, log_rest)
    z = z if where is None else np.where(where, z, -np.inf)
    return z if log else np.exp(z)


def _softmax(log: bool, grid: Grid, operands: Sequence[Operand], spec: Spec, scale: float) -> Any:
    groups = Operand(_whole_groups(grid, operands, spec, scale), grid.dims)
    task = partial(_normalize, compute_dtype(spec.dtype), log, scale)
    cells = grid.map("segment_softmax", task, [*operands, groups])
    return grid.collect(cells, None, spec, grid.dims)


def _chunk_total(dtype: DType, axis: int, x: Array) -> Array:
    return logsumexp(x.astype(dtype, copy=False), axis, keepdims=True)


def _sums_before(axis: int, reverse: bool, totals: Array) -> Array:
    sums = np.roll(logcumsumexp(totals, axis, reverse=reverse), -1 if reverse else 1, axis)
    np.moveaxis(sums, axis, 0)[-1 if reverse else 0] = -np.inf
    return sums


def _continued(dtype: DType, axis: int, reverse: bool, x: Array, before: Array) -> Array:
    parts = [before, x][:: -1 if reverse else 1]
    sums = logcumsumexp(np.concatenate(parts, axis, dtype=dtype), axis, reverse=reverse)
    return sums[(slice(None),) * axis + (slice(-1) if reverse else slice(1, None),)]


def _prefixes(grid: Grid, operands: Sequence[Operand], spec: Spec, axis: int, reverse: bool) -> Any:
    """Each chunk starts from the sum of the chunks before it."""
    x, dtype, axis = grid.cut(operands[0]), compute_dtype(spec.dtype), axis % spec.ndim
    chunks = [(1,) * len(own) if dim == axis else own for dim, own in enumerate(grid.chunks)]
    totals = map_chunks("total", partial(run_task, _chunk_total, dtype, axis), x, FLOAT64, chunks)
    task = partial(run_task, _sums_before, axis, reverse)
    before = map_chunks("before", task, totals.rechunk({axis: -1}), FLOAT64).rechunk(tuple(chunks))
    cells = da.blockwise(
        partial(run_task, _continued, dtype, axis, reverse),
        grid.dims,
        *(x, grid.dims, before, grid.dims),
        token="logcumsumexp",
        adjust_chunks={axis: grid.chunks[axis]},
        align_arrays=False,
        meta=np.empty((0,) * spec.ndim),
    )
    return grid.collect(cells, None, spec, grid.dims)


_METHODS: dict[Op, Callable[..., Any]] = {
    SEGMENT_LOGSUMEXP: _log_sum,
    SEGMENT_SOFTMAX: partial(_softmax, False),
    SEGMENT_LOG_SOFTMAX: partial(_softmax, True),
    LOGCUMSUMEXP: _prefixes,
}


def run(
    op: Op, operands: Sequence[Operand], core: Axes, specs: Any, params: Any
) -> list[Any] | None:
    """Return the result of one of these ops, if its groups or sequences cross chunks."""
    if op in _METHODS and (grid := Grid(operands)).is_split(core):
        return [_METHODS[op](grid, operands, *specs, **params)]
    return None
