"""Norms, further products, and the solvers of `np.linalg`, on LAPACK."""

from typing import Any, NamedTuple

import numpy as np

from ...core.arrays import Array
from ...core.op import Op, plain, prepared
from ...core.specs import Spec
from ...ops.strong import careful_matmul, finite_test, normal_test, times
from ...shape import Axis, ShapeError, broadcast_shapes, normalize_axes, pad_shape, same_shape
from ..node.expr import Expr, as_expr, defer
from ..node.face import HANDLERS, handles, newer
from .elementwise import astype, where
from .layout import arange, one_axis, reshape
from .pointwise import real
from .products import matmul, strong_matmul, tensordot
from .reductions import product_of_others
from .statistics import NORM


@handles(np.linalg.norm)
def _norm(x: Expr, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Any:
    x = astype(x, float) if x.dtype.kind in "biu" else x
    axes = normalize_axes(axis, x.ndim)
    if ord is None or len(axes) == 1 or ord == "fro":
        return _vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord in (None, "fro") else ord)
    if len(axes) != 2 or ord not in (1, -1, np.inf, -np.inf):
        raise TypeError(f"linalg.norm with ord={ord!r} is not supported on these lazy values")
    rows, columns = (one_axis(i, x.ndim) for i in (axes if axis is None else np.ravel(axis)))
    sums = abs(x).sum(rows if abs(ord) == 1 else columns, keepdims=True)
    return (sums.max if ord > 0 else sums.min)(axes, keepdims=keepdims)


HANDLERS[np.outer] = lambda a, b: reshape(a, (-1, 1)) * reshape(b, (1, -1))


HANDLERS[np.vdot] = lambda a, b: real(reshape(a, -1), "vdot") @ reshape(b, -1)


@handles(np.inner)
def _inner(a: Any, b: Any) -> Expr:
    return tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else as_expr(a).dot(b)


@handles(newer(np.linalg, "vector_norm"))
def _vector_norm(x: Expr, *, axis: Axis = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = astype(x, float) if x.dtype.kind in "biu" else abs(x) if x.dtype.kind == "c" else x
    if ord in (np.inf, -np.inf):
        return (abs(x).max if ord > 0 else abs(x).min)(axis, keepdims=keepdims)
    if ord in (0, 1):
        return (abs(x) if ord else x != 0).sum(axis, x.dtype, keepdims=keepdims)
    total = (np.square(x) if ord == 2 else abs(x) ** float(ord)).sum(axis, keepdims=keepdims)
    return NORM(total, x, astype(1, x.dtype), axes=normalize_axes(axis, x.ndim), order=float(ord))


@handles(newer(np, "vecdot"))
def _vecdot(a: Any, b: Any) -> Expr:
    return matmul(real(as_expr(a), "vecdot")[..., None, :], as_expr(b)[..., None])[..., 0, 0]


HANDLERS[newer(np, "matvec")] = lambda a, b: matmul(a, as_expr(b)[..., None])[..., 0]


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
        plain(lambda a: Spec(a.shape[:-2] if scalar else a.shape, _solver_dtype(a)), impl),
        lambda inputs, y, g, wanted: [gradient(g, y, *inputs)],
    )
    return lambda a: defer(op, (a,), {})


def _compute_inverse(a: Array) -> Any:
    """Give NaN for a singular matrix, which may be one of a stack that a mask discards."""
    try:
        return np.linalg.inv(a)
    except np.linalg.LinAlgError:
        with np.errstate(all="ignore"):
            singular = (np.linalg.slogdet(a)[0] == 0)[..., None, None]
        regular = np.where(singular, np.eye(a.shape[-1], dtype=a.dtype), a)
        return np.where(singular, np.nan, np.linalg.inv(regular))


def _sandwich(outer: Expr, g: Expr, right: Expr) -> Expr:
    return strong_matmul(strong_matmul(outer.mT, g), right)


def _cholesky_gradient(g: Expr, factor: Expr, a: Expr) -> Any:
    """LAPACK reads the lower triangle alone, so that is where the gradient goes."""

    def halved_lower(m: Any) -> Any:
        return (np.tril(m) + np.tril(m, -1)) / 2

    inverse = _inverse(factor)
    both = _sandwich(inverse, halved_lower(strong_matmul(factor.mT, g)), inverse)
    return halved_lower(both + both.mT)


def _prepare_cofactors(a: Any, det: Any) -> Any:
    is_finite, is_normal = finite_test(det.dtype), normal_test(det.dtype)

    def cofactors(a: Array, det: Array) -> Any:
        if is_normal(abs(det)):
            inverse = _compute_inverse(a)
            if is_finite(inverse):
                return np.multiply(inverse, det[..., None, None], out=inverse).swapaxes(-1, -2)
        # Singular, or out of range. Those of a diagonal matrix need no division.
        finite = np.isfinite(a).all((-1, -2), keepdims=True)
        u, values, vh = np.linalg.svd(np.where(finite, a, 0))
        others = product_of_others(values, (-1,)) * np.sign(np.linalg.det(u @ vh))[..., None]
        result = np.where(finite, careful_matmul(times(u, others[..., None, :]), vh), np.nan)
        blank = ~a.any(-1, keepdims=True)
        return np.where(blank.sum(-2, keepdims=True) > blank, 0, result)

    return cofactors


def _cofactors_pullback(inputs: Any, y: Expr, g: Expr, wanted: Any) -> list[Any]:
    """They are linear in each other row, so put in one row of g at a time. No step divides."""
    a, rows = inputs[0], arange(y.shape[-1])
    replaced = (rows[:, None] == rows)[..., None]
    stack = where(replaced, g[..., None, :, :], a[..., None, :, :])
    return [where(replaced, 0, _COFACTORS(stack, _quiet_det(stack))).sum(-3), None]


_COFACTORS: Op = Op(
    "cofactors",
    ("a", "det"),
    prepared(lambda a, det: a, _prepare_cofactors),
    _cofactors_pullback,
    takes_scalars=True,
)


def _inv_gradient(g: Expr, y: Expr, a: Expr) -> Expr:
    return -_sandwich(y, g, y.mT)


def _det_gradient(g: Expr, y: Expr, a: Expr) -> Expr:
    return times(g[..., None, None], _COFACTORS(a, y))


def _log_det_gradient(g: Expr, a: Expr) -> Expr:
    return times(g[..., None, None], _inverse(a).mT)


_inverse = _matrix_op("inv_or_nan", _compute_inverse, _inv_gradient)
_quiet_det = _matrix_op("quiet_det", np.errstate(all="ignore")(np.linalg.det), _det_gradient, True)
_lower_factor = _matrix_op("cholesky", np.linalg.cholesky, _cholesky_gradient)
handles(np.linalg.inv)(_matrix_op("inv", np.linalg.inv, _inv_gradient))
handles(np.linalg.det)(_matrix_op("det", np.linalg.det, _det_gradient, scalar=True))


@handles(np.linalg.cholesky)
def _cholesky(a: Expr, *, upper: bool = False) -> Expr:
    return _lower_factor(a.mT).mT if upper else _lower_factor(a)


_SLOGDET = Op(
    "slogdet",
    ("a",),
    plain(lambda a: (Spec(a.shape[:-2], _solver_dtype(a)),) * 2, np.linalg.slogdet),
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
    for_b = _STRONG_SOLVE(inputs[0].mT, g)
    return [-strong_matmul(for_b, y.mT), for_b]


def _prepare_strong_solve(a: Any, b: Any) -> Any:
    is_finite = finite_test(np.result_type(a.dtype, b.dtype))

    def solve(a: Array, b: Array) -> Any:
        result = np.linalg.solve(a, b)
        return result if is_finite(result) else careful_matmul(_compute_inverse(a), b)

    return solve


_SOLVE = Op("solve", ("a", "b"), plain(_infer_solve, np.linalg.solve), _solve_pullback)
_STRONG_SOLVE = Op(
    "strong_solve", ("a", "b"), prepared(_infer_solve, _prepare_strong_solve), _solve_pullback
)


@handles(np.linalg.solve)
def _solve(a: Any, b: Any) -> Expr:
    a, b = as_expr(a), as_expr(b)
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    # With fewer axes than `a`, NumPy 1 would take `b` for a stack of vectors.
    return defer(_SOLVE, (a, b[(None,) * (a.ndim - b.ndim)] if b.ndim else b), {})
