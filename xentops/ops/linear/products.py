"""The three matrix products of a linear layer, for a chunk of rows and in bounded memory.

dz is the gradient for the logits. Its exact zeros, in ignored rows and absent classes, must cancel
whatever x and w hold there. NaN or infinity in that factor spoils every row of a product, so
looking at the first row tells when to multiply again without them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...core.arrays import Array
from ...core.dtypes import FLOAT32, DType
from ...core.results import is_column_major
from ...runtime.settings import KERNELS

BLOCK_BYTES = 6 << 20  # of w or its gradient at a time: large for BLAS, small for the last cache
FEW_CLASSES = 32  # up to here BLAS is faster at the transpose of the gradient for w


def suits_blas(matrix: Array, dtype: DType) -> bool:
    """Tell whether `np.matmul` would read this matrix where it lies."""
    if matrix.dtype != dtype or not matrix.flags.aligned:
        return False
    lines = matrix.T if is_column_major(matrix) else matrix
    return lines.strides[1] == dtype.itemsize and lines.strides[0] >= lines[:1].nbytes


def shaped_like(memory: Array, matrix: Array) -> Array:
    """Return the start of a flat array in the shape and order of `matrix`."""
    return memory[: matrix.size].reshape(
        matrix.shape, order="F" if is_column_major(matrix) else "C"
    )


def convert(stored: Array, packed: Array, *, widening: bool) -> Array:
    """Copy `stored` to `packed`, a matrix that BLAS can use, or back. Return `packed`."""
    pair = (stored.T, packed.T) if is_column_major(packed) else (stored, packed)
    KERNELS[packed.dtype.name].convert(*pair, widening)
    return packed


def is_spoiled(product: Array) -> bool:
    first = product[:1]
    return not math.isfinite(np.vdot(first, first))


def finite_part(values: Array) -> Array:
    return np.nan_to_num(values, posinf=0.0, neginf=0.0)


def w_product(dz: Array, x: Array, out: Array) -> Array:
    """out = dz.T @ x"""
    if 2 < len(out) <= FEW_CLASSES < len(x) // 4:
        out[...] = (x.T @ dz).T
        return out
    return np.matmul(dz.T, x, out=out)


class Products:
    """Multiplies by one matrix w, of any dtype and layout, in the dtype `dtype`."""

    def __init__(self, w: Array, dtype: DType) -> None:
        self.w, self.dtype = w, dtype
        self.ready = suits_blas(w, dtype)
        classes, features = w.shape
        self.step = max(min(BLOCK_BYTES // dtype.itemsize // max(features, 1), classes), 1)
        self.scratch = np.empty(self.step * features, dtype)

    def _cuts(self, classes: int) -> Iterator[slice]:
        return (slice(start, start + self.step) for start in range(0, max(classes, 1), self.step))

    def _blocks(self, *, finite: bool = False) -> Iterator[tuple[slice, Array]]:
        if self.ready and not finite:
            yield slice(None), self.w
            return
        for classes in self._cuts(len(self.w)):
            block = self.w[classes]
            block = convert(block, shaped_like(self.scratch, block), widening=True)
            yield classes, finite_part(block) if finite else block

    def logits(self, x: Array, out: Array) -> None:
        """out = x @ w.T"""
        for classes, block in self._blocks():
            np.matmul(x, block.T, out=out[:, classes])

    def x_gradient(self, dz: Array, out: Array) -> None:
        """out = dz @ w"""
        for finite in (False, True):
            for classes, block in self._blocks(finite=finite):
                if classes.start:
                    out += dz[:, classes] @ block
                else:
                    np.matmul(dz[:, classes], block, out=out)
            if not is_spoiled(out):
                break

    def add_w_gradient(self, dz: Array, x: Array, panel: Panel, *, first: bool) -> None:
        """Add its part of dz.T @ x to a panel, or put it there the first time."""
        dz, x, total = dz[:, panel.classes], x[:, panel.features], panel.total
        for classes in [slice(0, None)] if first else self._cuts(len(total)):
            own = total[classes]
            product = own if first else shaped_like(self.scratch, own)
            w_product(dz[:, classes], x, product)
            if classes.start == 0 and is_spoiled(product):
                x = finite_part(x)
                w_product(dz[:, classes], x, product)
            if not first:
                own += product


class Panel(NamedTuple):
    """A part of the gradient for w, and the array in which it is summed."""

    classes: slice
    features: slice
    total: Array


class WeightGradient:
    """The gradient for w, summed over chunks of rows in `dtype` whatever its own dtype is.

    A narrower gradient lends its memory to the sums. Where that and `spare` bytes cannot hold them
    all, they come in panels, each of which needs a pass over the rows and finishes at least half of
    what is left of a half-precision gradient summed in float32.
    """

    def __init__(self, w: Array, own: DType, dtype: DType, spare: int) -> None:
        self.dtype, self.transposed = dtype, is_column_major(w)
        self.lines, self.length = w.shape[::-1] if self.transposed else w.shape
        self.spare = 0
        if own != dtype and w.size:
            line_bytes = self.length * dtype.itemsize
            self.spare = max(min(w.size * (dtype.itemsize - own.itemsize), spare), line_bytes)
        # A whole number of sums fits, so those that end with the memory are aligned.
        count = -(-(w.size * own.itemsize + self.spare) // dtype.itemsize)
        self.memory = np.empty(count * dtype.itemsize // own.itemsize, own)

    def panels(self) -> Iterator[Panel]:
        """Yield each panel in turn. Resuming takes its sum as final."""
        if not self.spare:
            yield Panel(slice(None), slice(None), self.result())
            return
        done, sums = 0, self.memory.view(self.dtype)
        while done < self.lines:
            free = self.memory[done * self.length :].nbytes // sums.itemsize
            count = min(free // self.length, self.lines - done)
            total = sums[-count * self.length :].reshape(count, -1)
            own, every = slice(done, done + count), slice(None)
            yield Panel(every, own, total.T) if self.transposed else Panel(own, every, total)
            self._narrow(total, done)
            done += count

    def _narrow(self, total: Array, first_line: int) -> None:
        # Going forwards through a copy, no line is overwritten before it is read.
        step = max(BLOCK_BYTES // total[0].nbytes, 1)
        for start in range(0, len(total), step):
            block = total[start : start + step].copy()
            place = shaped_like(self.memory[(first_line + start) * self.length :], block)
            if block.dtype == FLOAT32:  # the kernels narrow nothing else
                convert(place, block, widening=False)
            else:
                place[...] = block

    def result(self) -> Array:
        """Return the gradient, and give back the spare memory. The panels become invalid."""
        self.memory.resize((self.lines, self.length), refcheck=False)
        return self.memory.T if self.transposed else self.memory
