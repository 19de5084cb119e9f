"""Run a linear cross-entropy: logits, loss and gradients for one chunk of rows after another.

The loss kernel turns a chunk's logits into their gradient in place. Every chunk reads all of w and
adds to all of its gradient, so chunks are as tall as BLAS needs to hide that, memory permitting.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.dtypes import FLOAT64
from ...core.results import is_column_major
from ...core.specs import Spec
from ..loss.rows import LabelledRows
from .products import (
    Panel,
    Products,
    WeightGradient,
    convert,
    shaped_like,
    suits_blas,
)
from .rows import Chunk, chunks, is_shared, split_rows

CHUNK_BYTES = 106 << 20  # with the blocks of w, this keeps the workspace within 128 MiB
SPARE_BYTES = 76 << 20  # the most of it that goes to summing a narrow gradient for w
CACHED_BYTES = 16 << 20  # of short rows: enough for BLAS's threads, and the last cache holds it
TALL = 512  # rows that bring BLAS to full speed
EXACT_BIAS = 1 << 18  # the largest bias whose gradient is summed in float64

Gradients = dict[str, Array]


class ChunkedRun:
    """One call. `per_row` holds the arrays that `rows.run` fills, zeroed, in the row shape."""

    make_products: Any = Products
    gathers = True  # the rows that count, where that pays

    def __init__(
        self,
        wrt: dict[str, Spec],
        rows: LabelledRows,
        x: Any,
        w: Array,
        bias: Array | None,
        where: Array | None,
        per_row: Sequence[Array | None],
    ) -> None:
        self.call, self.rows, self.x, self.bias, self.where = rows.call, rows, x, bias, where
        self.per_row = [array if array is None else array[..., None] for array in per_row]
        self.dtype = dtype = rows.call.loss_dtype
        self.products = self.make_products(w, dtype)
        backward = bool(wrt.keys() - {"sample_weight"})
        self.trained, self.scored = split_rows(rows, backward, "sample_weight" in wrt, self.gathers)
        self.dx = self.dw = self.dbias = None
        if "x" in wrt:
            allocate = np.empty if isinstance(self.trained, range) else np.zeros
            self.dx = allocate(x.shape, wrt["x"].dtype, "F" if is_column_major(x) else "C")
        if "w" in wrt:
            self.dw = WeightGradient(w, wrt["w"].dtype, dtype, SPARE_BYTES)
        if bias is not None and "bias" in wrt:
            self.dbias = np.zeros(bias.shape, FLOAT64 if bias.size <= EXACT_BIAS else dtype)
        self.height = self._height()
        tallest = min(self.height, max(len(self.trained), len(self.scored)))
        self.logits = np.empty((tallest, len(w)), dtype)

    def _height(self) -> int:
        """Return the most rows in a chunk."""
        classes, features, itemsize = self.call.classes, self.x.shape[-1], self.dtype.itemsize
        if len(self.trained):
            wanted = max(CACHED_BYTES // ((classes + features + 1) * itemsize), TALL)
        else:  # x is read once, and a narrow w is cheap to read again
            wanted = max(CACHED_BYTES // ((classes + 1) * itemsize), min(features + 64, TALL))
        # At worst a row of x is gathered and converted, and one of its gradient summed.
        return min(self._room(features * (self.x.itemsize + 3 * itemsize)), wanted)

    def _room(self, held: int) -> int:
        """Return how many rows fit in memory, if each holds these bytes of x."""
        call, itemsize = self.call, self.dtype.itemsize
        held += (call.classes + 1) * itemsize
        for array in (self.rows.labels if call.dense else None, self.bias, self.where):
            if array is not None and not is_shared(array):
                held += array.shape[-1] * array.itemsize
        if self.dbias is not None and not is_shared(self.dbias):
            held += call.classes * (itemsize + 2 * self.dbias.itemsize)
        room = CHUNK_BYTES - (self.dw.spare if self.dw else 0)
        room -= 0 if self.dbias is None else call.classes * itemsize  # a chunk's sum
        return max(room // held, 1)

    def run(self) -> tuple[float, Gradients]:
        """Return the reduced loss, and the gradients but the one for the sample weights."""
        row_shape = self.call.row_shape
        loss = 0.0
        for chunk in chunks(row_shape, self.scored, self.height):
            loss += self._score(chunk, self._inputs(chunk), backward=False)[0]
        gradients = {}
        if self.dw is None:
            loss += self._train(None, first_pass=True)
        else:
            losses = [
                self._train(panel, first_pass=i == 0) for i, panel in enumerate(self.dw.panels())
            ]
            loss += losses[0]
            gradients["w"] = self.dw.result()
        if self.dx is not None:
            gradients["x"] = self.dx
        if self.dbias is not None:
            gradients["bias"] = self.dbias.astype(self.call.dtype, copy=False)
        return loss, gradients

    def _inputs(self, chunk: Chunk) -> Any:
        x = chunk.matrix(self.x)
        if suits_blas(x, self.dtype):
            return x
        return convert(x, shaped_like(np.empty(x.size, self.dtype), x), widening=True)

    def _score(self, chunk: Chunk, x: Array, *, backward: bool) -> tuple[float, Array]:
        """Return the chunk's share of the loss, and if `backward` the gradient for z."""
        dz = self.logits[: x.shape[0]]
        self.products.logits(x, dz)
        logits = chunk.with_rank(dz)
        outputs = [a if a is None else np.empty((len(dz), 1), a.dtype) for a in self.per_row]
        loss = self.rows.select(chunk.operand).run(
            logits,
            chunk.operand(self.bias),
            chunk.operand(self.where),
            logits if backward else None,
            1.0,
            *(a if a is None else chunk.with_rank(a) for a in outputs),
        )
        for array, values in zip(self.per_row, outputs, strict=True):
            if array is not None and values is not None:
                chunk.put(array, values)
        return loss, dz

    def _train(self, panel: Panel | None, *, first_pass: bool) -> float:
        """Sum a panel of the gradient for w. The first pass also gives the other gradients."""
        loss, scale = 0.0, self.call.options.scale
        for i, chunk in enumerate(chunks(self.call.row_shape, self.trained, self.height)):
            x = self._inputs(chunk)
            share, dz = self._score(chunk, x, backward=True)
            loss += share
            if panel:
                self.products.add_w_gradient(dz, x, panel, first=i == 0)
            if first_pass and self.dbias is not None:
                chunk.add(self.dbias, dz)
            if first_pass and self.dx is not None:
                self._put_x_gradient(chunk, dz, self.dx)
            del x  # before the next chunk's is made
        if panel and not len(self.trained):
            panel.total.fill(0)
        elif panel and scale != 1:
            np.multiply(panel.total, scale, out=panel.total)
        return loss

    def _put_x_gradient(self, chunk: Chunk, dz: Array, dx: Array) -> None:
        in_place = chunk.view(dx) if dx.dtype == self.dtype else None
        values = np.empty((len(dz), dx.shape[-1]), self.dtype) if in_place is None else in_place
        self.products.x_gradient(dz, values)
        if self.call.options.scale != 1:
            values *= self.call.options.scale
        if in_place is None:
            chunk.put(dx, values)
