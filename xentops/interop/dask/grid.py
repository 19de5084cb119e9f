"""Cut an op's arguments into matching chunks, run a function on each, and collect the results.

Only calls that both of Dask's array backends have are used: no reshape, squeeze or `chunksize`.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.array.rechunk import plan_rechunk

from ...core.arrays import is_dask
from ...core.specs import Axes, Spec
from .tasks import run_task

# Partial results added at once. Each may be as large as a weight matrix.
FAN_IN = 4


class Operand(NamedTuple):
    """A NumPy or Dask array, or None, with the grid dimension of each axis in rising order."""

    array: Any
    dims: Axes


def _expanded(index: int | None, axes: Axes, dtype: Any, results: Any) -> Any:
    result = np.asarray(results if index is None else results[index])
    with np.errstate(over="ignore"):
        return np.expand_dims(result.astype(dtype, copy=False), axes)


def _split(chunks: Axes, parts: int) -> Axes:
    """Cut each chunk on its own, so that data only moves between neighbours."""
    pieces = ((size + i) // parts for size in chunks for i in range(parts))
    return tuple(filter(None, pieces)) or (0,)


def chunk_limit(dtype: Any) -> float:
    """Return the number of values that Dask's settings allow in a chunk."""
    return dask.utils.parse_bytes(dask.config.get("array.chunk-size")) / dtype.itemsize


def rechunk(array: Any, chunks: Sequence[Axes]) -> Any:
    """Rechunk without passing through chunks larger than the old or the new."""
    if not hasattr(array, "expr"):
        return array.rechunk(tuple(chunks), block_size_limit=1)
    # With query planning, Dask builds a broken graph for a rechunk of several steps.
    for step in plan_rechunk(array.chunks, tuple(chunks), array.dtype.itemsize, block_size_limit=1):
        array = array.rechunk(step, threshold=math.inf, method="tasks")
    return array


def map_chunks(
    name: str, function: Callable[..., Any], array: Any, dtype: Any, chunks: Sequence[Axes] = ()
) -> Any:
    """As `map_blocks`, whose keyword for a name depends on Dask's version."""
    dims = tuple(range(array.ndim))
    return da.blockwise(
        function,
        dims,
        array,
        dims,
        token=name,
        adjust_chunks=dict(enumerate(chunks)),
        align_arrays=False,
        meta=np.empty((0,) * array.ndim, dtype),
    )


class Grid:
    """Chunks along numbered dimensions, taken from the first Dask operand that spans each.

    The dimensions in `whole` get one chunk, and the others are cut finer to make up for it.
    """

    def __init__(self, operands: Collection[Operand], whole: Collection[int] = ()) -> None:
        found: dict[int, Any] = {}
        sizes: dict[int, int] = {}
        for array, dims in operands:
            for axis, dim in enumerate(dims):
                if sizes.get(dim, 1) == 1:
                    sizes[dim] = array.shape[axis]
                if array.shape[axis] != 1 and is_dask(array):
                    found.setdefault(dim, _split(array.chunks[axis], 1))
        self.shape = tuple(sizes[dim] for dim in range(len(sizes)))
        self.dims = tuple(range(len(sizes)))
        self.chunks = [found.get(dim, (sizes[dim],)) for dim in self.dims]
        for dim in whole:
            self.chunks[dim] = (sizes[dim],)
        chunked = [operand for operand in operands if is_dask(operand.array)]
        largest = max(math.prod(map(max, array.chunks)) for array, _ in chunked)
        for array, dims in chunked if whole else ():
            spanned = [dim for dim, size in zip(dims, array.shape, strict=True) if size != 1]
            self.shrink(spanned, largest, whole)

    def shrink(self, dims: Sequence[int], limit: float, whole: Collection[int]) -> None:
        """Cut those of `dims` that are not in `whole`, until a chunk over `dims` fits `limit`."""
        factor = math.prod(max(self.chunks[dim]) for dim in dims) / max(limit, 1)
        for dim in (dim for dim in dims if dim not in whole):
            parts = max(min(math.ceil(factor), max(self.chunks[dim])), 1)
            self.chunks[dim] = _split(self.chunks[dim], parts)
            factor /= parts

    def is_split(self, dims: Iterable[int]) -> bool:
        return any(len(self.chunks[dim]) > 1 for dim in dims)

    def _chunks_along(self, dim: int, size: int) -> Axes:
        return self.chunks[dim] if size == self.shape[dim] else (size,)

    def cut(self, operand: Operand) -> Any:
        """Return the operand as a Dask array with the grid's chunks."""
        array, dims = operand
        chunks = tuple(map(self._chunks_along, dims, array.shape))
        if is_dask(array):
            return rechunk(array, chunks)
        return da.from_array(np.asarray(array), chunks)

    def map(
        self,
        name: str,
        function: Callable[..., Any],
        operands: Sequence[Operand],
        bounds: bool = False,
    ) -> Any:
        """Call `function` on the operands' chunks in each cell; pass the result to `collect`.

        With `bounds`, the cell's "start" and "size" follow, as one record per dimension.
        """
        arguments: list[Any] = []
        for operand in operands:
            arguments += (
                (None, None) if operand.array is None else (self.cut(operand), operand.dims)
            )
        for dim, sizes in enumerate(self.chunks if bounds else ()):
            records = np.empty(len(sizes), [("start", np.int64), ("size", np.int64)])
            records["start"], records["size"] = np.cumsum(sizes) - sizes, sizes
            arguments += da.from_array(records, 1), (dim,)
        spanned = {dim for dims in arguments[1::2] for dim in dims or ()}
        return da.blockwise(
            functools.partial(run_task, function),
            self.dims,
            *arguments,
            token=name,
            new_axes={dim: self.chunks[dim] for dim in self.dims if dim not in spanned},
            align_arrays=False,
            meta=np.empty((0,) * len(self.dims)),
        )

    def pieces(self, cells: Any, index: int | None, spec: Spec, dims: Axes) -> Any:
        """Lay result number `index` of every cell side by side; None takes the only result.

        Each cell gets length 1 along the dimensions that a result of this spec does not span.
        """
        sizes = dict(zip(dims, spec.shape, strict=True))
        chunks = []
        for dim, count in enumerate(cells.numblocks):
            own = self._chunks_along(dim, sizes.get(dim, 1))
            chunks.append(own if len(own) == count else own * count)
        missing = tuple(dim for dim in self.dims if dim not in dims)
        expand = functools.partial(_expanded, index, missing, spec.dtype)
        return map_chunks("result", expand, cells, spec.dtype, chunks)

    def collect(self, cells: Any, index: int | None, spec: Spec, dims: Axes) -> Any:
        """Join the cells' results along the dimensions they span, and add the rest in a tree."""
        result = self.pieces(cells, index, spec, dims)
        sizes = dict(zip(dims, spec.shape, strict=True))
        summed = tuple(dim for dim in self.dims if result.shape[dim] != sizes.get(dim, 1))
        if summed:
            result = reduce(result, _add, summed)
        return result[tuple(slice(None) if dim in dims else 0 for dim in self.dims)]


def _add(parts: Any, axis: Axes, keepdims: bool) -> Any:
    return parts.sum(axis, keepdims=keepdims)


def reduce(parts: Any, merge: Callable[..., Any], axes: Axes) -> Any:
    """Merge the cells' partial results along `axes` in a tree, keeping the axes."""
    task = functools.partial(run_task, merge)
    return da.reduction(
        parts,
        _unchanged,
        task,
        axis=axes,
        keepdims=True,
        dtype=parts.dtype,
        split_every=FAN_IN,
        name=merge.__name__.strip("_"),
        meta=parts._meta,
    )


def _unchanged(part: Any, axis: Axes, keepdims: bool) -> Any:
    return part
