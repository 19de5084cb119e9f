"""Norms, further products, and the solvers of `np.linalg`, on LAPACK."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from ..._array_methods import HANDLERS, handles, newer
from ..._op import Expr, Op, Spec, as_expr, defer
from ...shape import (
    Axis,
    ShapeError,
    broadcast_shapes,
    normalize_axes,
    pad_shape,
    same_shape,
)
from .axes import ravel
from .elementwise import astype
from .layout import reshape
from .pointwise import real
from .products import matmul, tensordot
from .statistics import root, squared_magnitude


@handles(np.linalg.norm)
def _norm(x: Expr, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Any:
    x = astype(x, float) if x.dtype.kind in "biu" else x
    is_vector = len(normalize_axes(axis, x.ndim)) == 1
    if ord is None or ord == (2 if is_vector else "fro"):
        return root(squared_magnitude(x).sum(axis, keepdims=keepdims))
    if not is_vector or ord in (0, -np.inf):
        raise TypeError(f"linalg.norm with ord={ord!r} is not supported on these lazy values")
    if ord == np.inf:
        return abs(x).max(axis, keepdims=keepdims)
    return (abs(x) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)


HANDLERS[np.outer] = lambda a, b: reshape(a, (-1, 1)) * reshape(b, (1, -1))


HANDLERS[np.vdot] = lambda a, b: real(reshape(a, -1), "vdot") @ reshape(b, -1)


@handles(np.inner)
def _inner(a: Any, b: Any) -> Expr:
    return tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else as_expr(a).dot(b)


@handles(newer(np.linalg, "vector_norm"))
def _vector_norm(x: Expr, *, axis: Axis = None, keepdims: bool = False, ord: Any = 2) -> Any:
    if axis is None and ord != 2:
        return reshape(_norm(ravel(x), ord), (1,) * x.ndim * keepdims)
    return _norm(x, None if ord == 2 else ord, axis, keepdims)


@handles(newer(np, "vecdot"))
def _vecdot(a: Any, b: Any) -> Expr:
    return matmul(real(as_expr(a), "vecdot")[..., None, :], as_expr(b)[..., None])[..., 0, 0]


HANDLERS[newer(np, "matvec")] = lambda a, b: matmul(a, as_expr(b)[..., None])[..., 0]
HANDLERS[np.linalg.multi_dot] = lambda arrays: functools.reduce(matmul, arrays)


@handles(np.kron)
def _kron(a: Any, b: Any) -> Expr:
    ndim = max(np.ndim(a), np.ndim(b))
    pairs = list(zip(pad_shape(np.shape(a), ndim), pad_shape(np.shape(b), ndim), strict=True))
    left = reshape(a, [size for m, _ in pairs for size in (m, 1)])
    right = reshape(b, [size for _, n in pairs for size in (1, n)])
    return reshape(left * right, [m * n for m, n in pairs])


def _solver_dtype(a: Expr, *others: Expr) -> np.dtype[Any]:
    """Check that `a` is a stack of square matrices, and return the dtype that LAPACK works in."""
    if a.ndim < 2 or not same_shape(a.shape[-1:], a.shape[-2:-1]):
        raise _NotSquareError(f"the last two axes must be square, got shape {a.shape}")
    dtypes = [np.dtype(float) if x.dtype.kind in "biu" else x.dtype for x in (a, *others)]
    if any(dtype.char not in "fd" for dtype in dtypes):
        raise TypeError(
            f"lazy values must be float32 or float64, got {', '.join(map(str, dtypes))}"
        )
    return np.result_type(*dtypes)


class _NotSquareError(ShapeError, np.linalg.LinAlgError):
    """A matrix that is not square, which NumPy reports as a LinAlgError."""


def _matrix_op(name: str, impl: Any, gradient: Any, scalar: bool = False) -> Any:
    """Return a lazy function of square matrices. `gradient` sees the upstream, result and input."""
    op = Op(
        name,
        ("a",),
        lambda a: Spec(a.shape[:-2] if scalar else a.shape, _solver_dtype(a)),
        impl,
        lambda inputs, y, g, wanted: [gradient(g, y, *inputs)],
    )
    return lambda a: defer(op, (a,), {})


def _cholesky_gradient(g: Expr, factor: Expr, a: Expr) -> Any:
    """LAPACK reads the lower triangle alone, so that is where the gradient goes."""

    def halved_lower(m: Any) -> Any:
        return (np.tril(m) + np.tril(m, -1)) / 2

    inverse = _inv(factor)
    both = inverse.mT @ halved_lower(factor.mT @ g) @ inverse
    return halved_lower(both + both.mT)


def _log_det_gradient(g: Expr, a: Expr) -> Expr:
    return g[..., None, None] * _inv(a).mT


_inv = _matrix_op("inv", np.linalg.inv, lambda g, y, a: -(y.mT @ g @ y.mT))
_det = _matrix_op("det", np.linalg.det, lambda g, y, a: _log_det_gradient(g * y, a), scalar=True)
handles(np.linalg.inv)(_inv)
handles(np.linalg.det)(_det)
handles(np.linalg.cholesky)(_matrix_op("cholesky", np.linalg.cholesky, _cholesky_gradient))

_SLOGDET = Op(
    "slogdet",
    ("a",),
    lambda a: (Spec(a.shape[:-2], _solver_dtype(a)),) * 2,
    np.linalg.slogdet,
    lambda inputs, y, g, wanted: [None if g[1] is None else _log_det_gradient(g[1], *inputs)],
)


class _SignAndLog(NamedTuple):
    sign: Expr
    logabsdet: Expr


HANDLERS[np.linalg.slogdet] = lambda a: _SignAndLog(*defer(_SLOGDET, (a,), {}))


def _infer_solve(a: Expr, b: Expr) -> Spec:
    dtype = _solver_dtype(a, b)
    if not same_shape(a.shape[-1:], b.shape[-2:-1]):
        raise ShapeError(f"shapes {a.shape} and {b.shape} differ in their number of rows")
    return Spec(broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:], dtype)


def _solve_pullback(inputs: Any, y: Expr, g: Expr, wanted: Any) -> list[Expr]:
    for_b = _solve(inputs[0].mT, g)
    return [-(for_b @ y.mT), for_b]


_SOLVE = Op("solve", ("a", "b"), _infer_solve, np.linalg.solve, _solve_pullback)


@handles(np.linalg.solve)
def _solve(a: Any, b: Any) -> Expr:
    a, b = as_expr(a), as_expr(b)
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    # With fewer axes than `a`, NumPy 1 would take `b` for a stack of vectors.
    return defer(_SOLVE, (a, b[(None,) * (a.ndim - b.ndim)] if b.ndim else b), {})
