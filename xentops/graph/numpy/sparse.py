"""What stands for a SciPy sparse matrix in lazy code."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from ...core.arrays import Array, is_sparse
from ...core.op import Op, plain
from ...core.specs import Spec
from ...ops.sparse import SPARSE_MATMUL, SPARSE_TRANSPOSE, matrix_spec, pack
from ..node.expr import Expr, as_expr, constant, defer
from ..node.snapshots import snapshot


class _OnlyProducts(TypeError, AttributeError):
    """`hasattr` needs an AttributeError."""


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise _OnlyProducts(
        "a lazy sparse matrix takes only `@` with a dense vector or matrix, .T and "
        "linear_cross_entropy; compute anything else from the SciPy matrix, and pass that in"
    )


class LazySparse:
    """A lazy sparse matrix. It can only be transposed and multiplied."""

    ndim = 2
    __pandas_priority__ = 5000

    def __init__(self, box: Expr) -> None:
        self.sparse_box = box
        self.shape, self.dtype = matrix_spec(box)

    def transpose(self) -> LazySparse:
        return LazySparse(SPARSE_TRANSPOSE(self.sparse_box))

    def dot(self, other: Any) -> Expr:
        return sparse_product(self, other)

    def __rmatmul__(self, other: Any) -> Expr:
        return sparse_product(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Expr:
        return sparse_product(*inputs) if ufunc is np.matmul and not options else _refuse()

    def __repr__(self) -> str:
        return f"<lazy sparse matrix: {self.dtype} {self.shape}>"

    T, __matmul__, __getattr__ = property(transpose), dot, _refuse
    __array__ = __array_function__ = __getitem__ = __len__ = __neg__ = __abs__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __pow__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__


def is_any_sparse(value: Any) -> bool:
    return type(value) is LazySparse or is_sparse(value)


def sparse_product(a: Any, b: Any) -> Expr:
    """Return ``a @ b``, of which one is sparse."""
    matrix, dense = (a, b) if is_any_sparse(a) else (b, a)
    if is_any_sparse(dense):
        _refuse()
    box = matrix.sparse_box if type(matrix) is LazySparse else constant(pack(matrix, snapshot))
    if matrix is a:
        return defer(SPARSE_MATMUL, (box, dense), {"strong": False})
    return SPARSE_MATMUL(SPARSE_TRANSPOSE(box), as_expr(dense).T, strong=False).T


def _read(holder: Array, dtype: np.dtype[Any]) -> Array:
    if (box := pack(holder[()])).dtype != dtype:
        raise ValueError(
            "lazy: a sparse matrix has a new shape or dtype; build the expression again"
        )
    return box


READ_SPARSE = Op("read_sparse", ("holder",), plain(lambda holder, dtype: Spec((), dtype), _read))
