"""Which rows of a linear cross-entropy need matrix products, and how to reach a chunk of them."""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from ...core.arrays import Array
from ...core.broadcast import sum_to_shape
from ...shape import Shape
from ..loss.rows import LabelledRows

# Rows by their positions in C order.
RowSet: TypeAlias = range | Array

GATHER_COST = 32  # copying a row out and back costs about as much as this many classes


def is_shared(array: Any) -> bool:
    """Tell whether all rows see the same values of an array that broadcasts over them."""
    return all(size == 1 for size in array.shape[:-1])


def _needs(rows: LabelledRows, plain_losses: bool) -> tuple[Any, Any]:
    """Tell which rows have a gradient, and which a result. Both broadcast to the kept shape."""
    call, options = rows.call, rows.call.options
    labelled: Any = True
    only_the_label_counts = not (call.dense or options.label_smoothing or options.z_loss)
    if rows.class_weight is not None and only_the_label_counts:
        labelled = rows.mass() != 0
    elif options.ignore_index is not None:
        labelled = rows.labels != options.ignore_index
    weighted = labelled if rows.weights is None else labelled & (rows.weights != 0)
    scored = True if options.return_argmax else labelled if plain_losses else weighted
    return weighted & (rows.loss_factors() != 0), scored


def split_rows(
    rows: LabelledRows, backward: bool, plain_losses: bool, gathers: bool
) -> list[RowSet]:
    """Return the rows to multiply forwards and backwards, and those to multiply only forwards.

    The kernel gives weightless rows zeros in any case, so they stay in unless leaving them out
    saves more than gathering the others costs.
    """
    call = rows.call
    count = math.prod(call.row_shape)
    sets: list[RowSet] = [range(count), range(0)] if backward else [range(0), range(count)]
    if call.classes <= GATHER_COST or not gathers:
        return sets
    trained, scored = (
        np.broadcast_to(need, call.kept_shape) for need in _needs(rows, plain_losses)
    )
    gathered = np.count_nonzero(trained if backward else scored)
    if (count - gathered) * call.classes <= gathered * GATHER_COST:
        return sets
    if not backward:
        return [range(0), np.flatnonzero(scored)]
    return [np.flatnonzero(trained), np.flatnonzero(scored & ~trained)]


class Chunk:
    """Some rows. It reads and writes them in arrays of shape (..., K) that broadcast over rows."""

    def __init__(self, row_shape: Shape, positions: RowSet) -> None:
        self.row_shape, self.positions = row_shape, positions

    def _coordinates(self) -> tuple[Array, ...]:
        rows = self.positions
        flat = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        return np.unravel_index(flat, self.row_shape)

    def _locate(self, array: Array) -> tuple[Array, Any]:
        """Return an array and the index that gives these rows of it as a matrix."""
        positions, shape = self.positions, (*self.row_shape, array.shape[-1])
        if array.shape != shape:
            array = np.broadcast_to(array, shape)
        if array.ndim > 2 and not array.flags.c_contiguous:  # no reshape could merge its axes
            return array, self._coordinates()
        index = slice(positions.start, positions.stop) if type(positions) is range else positions
        return array.reshape(math.prod(self.row_shape), shape[-1]), index

    def matrix(self, array: Array) -> Array:
        """Return these rows, as a view where they form one."""
        source, index = self._locate(array)
        return source[index]

    def view(self, array: Array) -> Array | None:
        """Return these rows if they form a view."""
        source, index = self._locate(array)
        return source[index] if type(index) is slice else None

    def put(self, array: Array, values: Array) -> None:
        target, index = self._locate(array)
        target[index] = values

    def with_rank(self, matrix: Array) -> Array:
        """Give a matrix of these rows the rank of the logits, as the loss expects."""
        rank = len(self.row_shape) + 1
        return matrix.reshape(((1,) * rank + matrix.shape)[-rank:])

    def operand(self, array: Array | None) -> Array | None:
        """Return these rows of an optional argument of the loss."""
        return array if array is None or is_shared(array) else self.with_rank(self.matrix(array))

    def add(self, total: Array, values: Array) -> None:
        """Add each row of `values` to the row of `total` that it was broadcast from."""
        width = total.shape[-1] if total.ndim else 1
        if is_shared(total):
            total += sum_to_shape(values, (width,)).reshape(total.shape)
            return
        if width == 1:
            values = sum_to_shape(values, (len(values), 1))
        lines = total.shape[:-1]
        owners = np.ravel_multi_index(self._coordinates()[-len(lines) :], lines, mode="clip")
        order = np.argsort(owners, kind="stable")
        owners, starts = np.unique(owners[order], return_index=True)
        total.reshape(math.prod(lines), width)[owners] += np.add.reduceat(
            values[order], starts, dtype=total.dtype
        )


def chunks(row_shape: Shape, positions: RowSet, most: int) -> Iterator[Chunk]:
    """Cut rows into the fewest chunks of at most `most`, evenly."""
    count = -(-len(positions) // most)
    for i in range(count):
        start, stop = len(positions) * i // count, len(positions) * (i + 1) // count
        yield Chunk(row_shape, positions[start:stop])
