"""SciPy's sparse matrices, and their products with dense ones.

Ops take such a matrix in a *box*: a 0-d array whose dtype tells its shape and its values' dtype. So
a plan depends on those two, and not on the format or the number of entries.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.dtypes import DType, is_real
from ..core.op import Binding, Op, plain
from ..core.specs import Spec
from ..runtime.settings import KERNELS
from ..shape import ShapeError, same_shape
from .strong import times


class Compressed(NamedTuple):
    """A checked matrix in compressed rows, or if `transposed` in compressed columns."""

    starts: Array
    indices: Array
    values: Array
    transposed: bool
    shape: tuple[int, ...]

    @property
    def T(self) -> Compressed:
        return Compressed(*self[:3], not self.transposed, self.shape[::-1])

    def lines(self) -> Array:
        """Return the compressed coordinate of each entry."""
        return np.arange(len(self.starts) - 1).repeat(np.diff(self.starts))

    def multiply(self, b: Array, out: Array, adds: bool = False, strong: bool = False) -> Array:
        """Put or add the product with the matrix `b` into `out`, a contiguous float matrix."""
        # The kernel is faster along rows, which repays a copy that is no larger than the entries.
        b = b.astype(out.dtype, "C" if b.size <= len(self.values) else "K", copy=False)
        if out.size <= len(self.values) and not out.flags.c_contiguous:
            out[...] = self.multiply(b, out.copy(), adds, strong)
        else:
            b = b if b.flags.aligned else b.copy()
            KERNELS[out.dtype.name].sparse_product(*self[:4], b, out, adds, strong)
        return out


def from_coordinates(rows: Array, columns: Array, values: Array, shape: Any) -> Compressed:
    """Compress the rows. Duplicates stay apart, as their sum may not fit their dtype."""
    order = np.argsort(rows, kind="stable")
    starts = np.searchsorted(rows[order], np.arange(shape[0] + 1))
    return Compressed(starts, columns[order].astype(starts.dtype), values[order], False, shape)


def _are_below(indices: Array, size: int) -> bool:
    return not indices.size or bool(indices.min() >= 0 and indices.max() < size)


def _compress(matrix: Any) -> Compressed | None:
    """Return a SciPy matrix for the kernels, which trust it, or None if it is corrupt."""
    shape, is_compressed = matrix.shape, matrix.format in ("csr", "csc")
    matrix = matrix if is_compressed else matrix.tocoo(copy=False)
    first, second = (matrix.indptr, matrix.indices) if is_compressed else (matrix.row, matrix.col)
    values = np.require(matrix.data, matrix.dtype.newbyteorder("="), ("C", "A"))
    if {first.dtype.kind, second.dtype.kind} - {*"iu"} or first.ndim != 1 or values.ndim != 1:
        return None
    kind = np.int32 if first.dtype == second.dtype == np.int32 else np.int64
    first, second = (np.require(x, kind, ("C", "A")) for x in (first, second))
    if not is_compressed:
        fits = first.shape == second.shape == values.shape
        fits = fits and _are_below(first, shape[0]) and _are_below(second, shape[1])
        return from_coordinates(first, second, values, shape) if fits else None
    lines, length = shape[::-1] if (transposed := matrix.format == "csc") else shape
    if len(first) != lines + 1 or first[0] or (first[1:] < first[:-1]).any():
        return None
    indices, values = second[: first[-1]], values[: first[-1]]
    fits = indices.shape == values.shape == (first[-1],) and _are_below(indices, length)
    return Compressed(first, indices, values, transposed, shape) if fits else None


@lru_cache(maxsize=256)
def _box_dtype(shape: tuple[int, ...], dtype: DType) -> DType:
    return np.dtype([("sparse", object), ("like", dtype, (0, *shape))])


def _boxed(matrix: Compressed) -> Array:
    box = np.empty((), _box_dtype(matrix.shape, matrix.values.dtype))
    box["sparse"][()] = matrix
    return box


def pack(matrix: Any, keep: Callable[[Array], Array] = np.asarray) -> Array:
    """Return the box for a SciPy matrix. `keep` may copy its arrays."""
    if len(matrix.shape) != 2:
        raise ShapeError(f"a sparse array has shape {matrix.shape}; reshape it to two axes")
    if (checked := _compress(matrix)) is None:
        raise ValueError(
            f"a sparse {type(matrix).__name__} is corrupt: its index arrays do not fit its shape, "
            f"{matrix.shape}, or its data"
        )
    starts, indices, values = map(keep, checked[:3])
    return _boxed(Compressed(starts, indices, values, *checked[3:]))


def unpack(box: Array) -> Compressed:
    return box["sparse"][()]  # type: ignore[return-value]


def is_box(x: Any) -> bool:
    return x.dtype.names == ("sparse", "like")


def matrix_spec(x: Any) -> Spec:
    """Return the spec of the matrix in a box, or of any other array."""
    if not is_box(x):
        return Spec(x.shape, x.dtype)
    return Spec(x.dtype["like"].shape[1:], x.dtype["like"].base)


def _transposed_spec(box: Spec) -> Spec:
    shape, dtype = matrix_spec(box)
    return Spec((), _box_dtype(shape[::-1], dtype))


def _bind_product(box: Spec, b: Spec, strong: bool) -> Binding:
    shape, own = matrix_spec(box)
    if b.ndim not in (1, 2) or not same_shape(b.shape[:1], shape[1:]):
        raise ShapeError(
            f"a sparse matrix of shape {shape} takes a vector or a matrix with {shape[1]} entries "
            f"along the summed axis, not one of shape {b.shape}"
        )
    half = b.dtype.itemsize == 2 and b.dtype.kind in "fV"  # which SciPy computes in float32
    dtype = np.promote_types(own, np.float32 if half else b.dtype)
    result = Spec((shape[0], *b.shape[1:]), dtype)
    return result, partial(
        _product if is_real(own) and dtype.char in "fd" else _any_product, result, strong
    )


def _product(result: Spec, strong: bool, box: Array, b: Array) -> Array:
    out = np.empty(*result)
    columns = np.s_[:, None] if b.ndim == 1 else ()
    unpack(box).multiply(b[columns], out[columns], strong=strong)
    return out


def _any_product(result: Spec, strong: bool, box: Array, b: Array) -> Array:
    """Multiply in a dtype that the kernels lack, a column at a time."""
    matrix, out = unpack(box), np.zeros(*result)
    rows, columns = (matrix.lines(), matrix.indices)[:: -1 if matrix.transposed else 1]
    values, multiply = matrix.values.astype(out.dtype), times if strong else np.multiply
    for total, factors in zip(*np.atleast_2d(out.T, b.T), strict=True):
        np.add.at(total, rows, multiply(values, factors[columns]))
    return out


SPARSE_TRANSPOSE = Op(
    "sparse_transpose", ("a",), plain(_transposed_spec, lambda box: _boxed(unpack(box).T))
)
SPARSE_MATMUL: Op = Op(
    "sparse_matmul",
    ("a", "b"),
    _bind_product,
    lambda inputs, y, g, wanted, strong: [
        None,
        SPARSE_MATMUL(SPARSE_TRANSPOSE(inputs[0]), g, strong=True),
    ],
    defaults={"strong": False},
)
