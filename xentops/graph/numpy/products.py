"""Matrix products, on NumPy's BLAS."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.op import Op, plain, prepared
from ...core.specs import Spec
from ...ops.strong import careful_matmul, finite_test, times
from ...shape import ShapeError, broadcast_shapes, element_count, reduce_shape, same_shape
from ..node.expr import Expr, as_expr, defer
from ..node.face import handles
from .layout import TRANSPOSE, one_axis, reshape, transpose
from .sparse import is_any_sparse, sparse_product

# `dot` starts sooner than `matmul`, but clears its result first, which shows above this size.
_SMALL_PRODUCT = 4096
_SMALL_OPERANDS = 4096  # reading this many values is quicker than silencing NumPy's warnings


def contracted_axis(b: Expr) -> int:
    """Return the axis of the right operand that a product sums over."""
    return max(b.ndim - 2, 0)


def _product_dtype(a: Expr, b: Expr) -> np.dtype[Any]:
    if not (a.ndim and b.ndim and same_shape(a.shape[-1:], (b.shape[contracted_axis(b)],))):
        raise ShapeError(f"shapes {a.shape} and {b.shape} have no matching axis to sum over")
    return np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[-1]


def _infer_matmul(a: Expr, b: Expr) -> Spec:
    dtype = _product_dtype(a, b)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return Spec(batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ()), dtype)


def _prepare_matmul(a: Any, b: Any) -> Callable[..., Any]:
    plain = len(a.shape) == len(b.shape) == 2 and a.dtype.char == b.dtype.char in "fd"
    return np.ndarray.dot if plain and a.shape[0] * b.shape[1] <= _SMALL_PRODUCT else np.matmul


def _prepare_strong_matmul(a: Any, b: Any) -> Callable[..., Any]:
    """Multiply as usual, and look at the operands or the result, whichever is less to read."""
    multiply = _prepare_matmul(a, b)
    quietly = np.errstate(invalid="ignore")(multiply)
    batch = element_count(broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    entries = batch * element_count(a.shape[-2:-1] + b.shape[1:][-1:])
    by_operands = element_count(a.shape) + element_count(b.shape) <= max(entries, _SMALL_OPERANDS)
    is_finite = finite_test(np.result_type(a.dtype, b.dtype))

    def product(a: Any, b: Any) -> Any:
        if by_operands and is_finite(a) and is_finite(b):
            return multiply(a, b)
        result = quietly(a, b)
        return result if is_finite(result) or np.isfinite(result).all() else careful_matmul(a, b)

    return product


def _matmul_pullback(inputs: Any, y: Expr, g: Expr, wanted: Any) -> list[Any]:
    a, b = inputs
    if a.ndim == b.ndim == 1:
        return [times(g, b), times(g, a)]
    if b.ndim == 1:
        return [times(g[..., None], b), _strong_tensordot(g, a, g.ndim)]
    if a.ndim == 1:
        return [strong_matmul(b, g[..., None])[..., 0], times(a[:, None], g[..., None, :])]
    if b.ndim > 2:
        return [strong_matmul(g, b.mT), strong_matmul(a.mT, g)]
    # One product over all the rows, laid out as the array behind `b` is.
    rows = (range(a.ndim - 1),) * 2
    for_b = _strong_tensordot(g, a, rows).T if b.op is TRANSPOSE else _strong_tensordot(a, g, rows)
    return [strong_matmul(g, b.T), for_b]


# The product of a backward pass: a term with a zero factor is 0, whatever the other is.
strong_matmul = Op(
    "strong_matmul", ("a", "b"), prepared(_infer_matmul, _prepare_strong_matmul), _matmul_pullback
)
MATMUL = Op("matmul", ("a", "b"), prepared(_infer_matmul, _prepare_matmul), _matmul_pullback)


@handles(np.matmul)
def matmul(a: Any, b: Any) -> Expr:
    """Multiply stacks of matrices, broadcasting the stacks."""
    if type(a) is not type(b) and (is_any_sparse(a) or is_any_sparse(b)):
        return sparse_product(a, b)
    return defer(MATMUL, (a, b), {})


def _dot_pullback(inputs: Any, y: Expr, g: Expr, wanted: Any) -> list[Any]:
    a, b = inputs
    from_a, from_b = range(a.ndim - 1), range(a.ndim - 1, g.ndim)
    kept_of_b = [axis for axis in range(b.ndim) if axis != contracted_axis(b)]
    return [
        _strong_tensordot(g, b, (from_b, kept_of_b)),
        transpose(_strong_tensordot(a, g, (from_a, from_a)), [*range(1, b.ndim - 1), 0, -1]),
    ]


DOT = Op(
    "dot",
    ("a", "b"),
    plain(
        lambda a, b: Spec(a.shape[:-1] + b.shape[:-2] + b.shape[-1:], _product_dtype(a, b)),
        lambda a, b: np.tensordot(a, b, (-1, -2)),
    ),
    _dot_pullback,
)


@handles(np.dot)
def dot(a: Any, b: Any) -> Expr:
    """Multiply every matrix of `a` with every matrix of `b`."""
    a, b = as_expr(a), as_expr(b)
    if not a.ndim or not b.ndim:
        return a.astype(a.dtype) * b.astype(b.dtype)
    return defer(DOT if a.ndim > 1 and b.ndim > 2 else MATMUL, (a, b), {})


@handles(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Expr:
    """Sum products over pairs of axes."""
    return _tensordot(MATMUL, as_expr(a), as_expr(b), axes)


def _strong_tensordot(a: Expr, b: Expr, axes: Any) -> Expr:
    return _tensordot(strong_matmul, a, b, axes)


def _tensordot(multiply: Op, a: Expr, b: Expr, axes: Any) -> Expr:
    if isinstance(axes, (int, np.integer)):
        axes = range(a.ndim - axes, a.ndim), range(axes)
    of_a, of_b = (
        [one_axis(axis, x.ndim) for axis in np.atleast_1d(given)]
        for x, given in zip((a, b), axes, strict=True)
    )
    summed = tuple(a.shape[axis] for axis in of_a)
    if not same_shape(summed, tuple(b.shape[axis] for axis in of_b)):
        raise ShapeError(f"tensordot: shapes {a.shape} and {b.shape} differ along axes {axes}")

    def as_matrix(x: Expr, last: list[int]) -> Expr:
        moved = transpose(x, [axis for axis in range(x.ndim) if axis not in last] + last)
        kept = reduce_shape(x.shape, last)
        # With `summed` spelled out, a mismatch of named sizes becomes a check.
        return reshape(moved, (element_count(kept), element_count(summed)))

    product = multiply(as_matrix(a, of_a), as_matrix(b, of_b).T)
    return reshape(product, reduce_shape(a.shape, of_a) + reduce_shape(b.shape, of_b))
