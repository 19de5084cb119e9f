"""Matrix products in log space, and the one op that all of their derivatives are made of."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..core.arrays import Array
from ..core.dtypes import FLOAT32, DType, kernels_for, result_dtype
from ..core.op import Binding, Op
from ..core.results import deliver
from ..core.specs import Dims, Spec, check_size
from ..shape import ShapeError, broadcast_shapes, element_count, same_shape
from .strong import times

_MODERATE = 128  # rounding a logarithm below this costs its exponential few digits


def _product_spec(a: Spec, b: Spec, *others: Spec | None) -> Spec:
    result_dtype("a", a.dtype), result_dtype("b", b.dtype)
    if not (a.ndim and b.ndim and same_shape(a.shape[-1:], b.shape[-2:][:1])):
        raise ShapeError(f"shapes {a.shape} and {b.shape} have no matching axis to sum over")
    dtypes: set[DType] = {a.dtype, b.dtype}
    if len(dtypes) > 1:  # NumPy cannot promote bfloat16
        dtypes = {FLOAT32 if dtype.name == "bfloat16" else dtype for dtype in dtypes}
    batch = broadcast_shapes(*[x.shape[:-2] for x in (a, b, *others) if x is not None])
    shape = batch + a.shape[-2:-1] + b.shape[1:][-1:]
    return check_size(Spec(shape, result_dtype("a", np.result_type(*dtypes))))


def _is_zeros(x: Array) -> bool:
    return x.size > 0 and not any(x.strides) and x.flat[0] == 0


@np.errstate(all="ignore")
def _plain_product(a: Array, b: Array, c: Any, u: Any, v: Any) -> Any:
    """Compute `SHARES` by BLAS, or return None unless every exponential is of ordinary size.

    Only for rewrites, where one matrix of logarithms is all zeros: they then cost no speed.
    """
    if all(x is None or any(x.strides) for x in (a, b, c)):
        return None
    logs = [None if x is None or _is_zeros(x) else x for x in (a, b, c)]
    if (logs[0] is None and u is None) or (logs[1] is None and v is None):
        return None
    if {a.dtype.char, b.dtype.char} - {"f", "d"}:
        return None
    limit = 30 if FLOAT32 in (a.dtype, b.dtype) else 250
    if not all(x is None or (x.size and x.min() > -limit and x.max() < limit) for x in logs):
        return None
    found = _weighted(logs[0], u) @ _weighted(logs[1], v)
    found = found if logs[2] is None else _weighted(c, found)
    return found if np.isfinite(found).all() else None


def _weighted(logs: Any, weights: Any) -> Any:
    if logs is None:
        return weights
    found = np.exp(logs)
    if weights is None:
        return found
    fits = (found.shape, found.dtype) == (weights.shape, weights.dtype)
    return np.multiply(found, weights, out=found if fits else None)


def _bind(a: Spec, b: Spec, u: Spec | None, v: Spec | None) -> Binding:
    spec = _product_spec(a, b, u, v)
    kernels, shape = kernels_for(spec.dtype), spec.shape
    rows, columns = a.shape[-2:-1] or (1,), b.shape[1:][-1:] or (1,)
    full = (*shape[: len(shape) - (a.ndim > 1) - (b.ndim > 1)], *rows, *columns)
    # With one row or column, each exponential is used once, as in a logsumexp.
    is_thin = 1 in (*rows, *columns) and u is None and v is None
    shares_b = a.ndim > 2 and b.ndim == 2 and u is None and (v is None or v.ndim == 2)

    def run(a: Array, b: Array, u: Any, v: Any) -> Any:
        if (
            not (u is None and v is None)
            and (found := _plain_product(a, b, None, u, v)) is not None
        ):
            return np.log(found, out=found)
        result = np.empty(shape, spec.dtype)
        a, b, out = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b, result
        if shares_b and a.size and a.flags.c_contiguous:
            a = a.reshape(-1, a.shape[-1])
            out = out.reshape(len(a), *columns)
        elif out.ndim != len(full):
            out = out.reshape(full)
        if is_thin and 1 in out.shape[-2:]:
            x, bias = a[..., None, :], b.mT[..., None, :, :]
            x, bias = (x, bias) if x.size >= bias.size else (bias, x)
            x = np.broadcast_to(x, (*out.shape, x.shape[-1]))
            kernels.logsumexp(x, bias, None, None, out, None, 1 << out.ndim, 1.0)
        else:
            kernels.multiply_exponentials(a, b, u, v, None, out, a.shape[-1])
        return deliver(result, None)

    return spec, run


def _layout(inputs: Sequence[Any], results: Sequence[Spec]) -> Dims:
    a, b = inputs[:2]
    batch = results[0].ndim - (a.ndim > 1) - (b.ndim > 1)
    rows, inner = (batch,) * (a.ndim > 1), batch + (a.ndim > 1)
    columns = (inner + 1,) * (b.ndim > 1)
    own = [(*rows, inner), (inner, *columns)] * 2
    dims = [
        None if x is None else (*range(batch - x.ndim + len(last), batch), *last)
        for x, last in zip(inputs, own, strict=True)
    ]
    return Dims(tuple(dims), ((*range(batch), *rows, *columns),), (inner,))


def _bind_shares(a: Spec, b: Spec, c: Spec, u: Spec | None, v: Spec | None) -> Binding:
    spec = _product_spec(a, b, c, u, v)
    kernel = kernels_for(spec.dtype).multiply_exponentials

    def run(a: Array, b: Array, c: Array, u: Any, v: Any) -> Array:
        if (result := _plain_product(a, b, c, u, v)) is None or result.shape != spec.shape:
            kernel(a, b, u, v, c, result := np.empty(*spec), a.shape[-1])
        return result

    return spec, run


def _flipped(x: Any) -> Any:
    return None if x is None else x.mT


def shares_of_right(a: Any, b: Any, c: Any, u: Any, g: Any) -> Any:
    """Return ``sum_i u[i, k] * g[i, j] * exp(a[i, k] + b[k, j] + c[i, j])``.

    If `b` is one matrix, the sum also runs over the stack.
    """
    if b.ndim == 2 and a.ndim > 2 and a.shape[:-1] == c.shape[:-1]:
        rows = element_count(a.shape[:-1])
        a, c, u, g = (
            x if x is None else np.broadcast_to(x, like.shape).reshape(rows, like.shape[-1])
            for x, like in ((a, a), (c, c), (u, a), (g, c))
        )
    return SHARES(a.mT, c, b, _flipped(u), g)


def _factor_gradients(a: Any, b: Any, c: Any, u: Any, v: Any, g: Any, wanted: Any) -> list[Any]:
    """Return the gradients of `SHARES` for a, b, u and v."""
    for_u = for_v = None
    if (wanted[0] or wanted[2]) and a.ndim < b.ndim and (u is None or u.ndim == a.ndim):
        for_u = shares_of_right(b.mT, a.mT, c.mT, _flipped(v), g.mT).mT
    elif wanted[0] or wanted[2]:
        for_u = SHARES(c, b.mT, a, g, _flipped(v))
    if wanted[1] or wanted[3]:
        is_stacked = v is not None and v.ndim > b.ndim
        for_v = SHARES(a.mT, c, b, _flipped(u), g) if is_stacked else shares_of_right(a, b, c, u, g)
    logs = [x if x is None or w is None else times(w, x) for w, x in ((u, for_u), (v, for_v))]
    return [*logs, for_u, for_v]


def _shares_pullback(inputs: Any, y: Any, g: Any, wanted: Any) -> list[Any]:
    a, b, c, u, v = inputs
    c = np.broadcast_to(c, y.shape)
    found = _factor_gradients(a, b, c, u, v, g, [*wanted[:2], *wanted[3:]])
    return [*found[:2], times(g, y), *found[2:]]


def log_reciprocal(y: Any) -> Any:
    """Return -y, but -inf for an empty sum, which has nothing to share out."""
    return np.where(y == -np.inf, y, -y)


def _divisor(y: Array, g: Array, a: Array, b: Array, u: Any, v: Any) -> tuple[Array, Array]:
    """Return c and h such that ``h * exp(c)`` is g over the sums whose logarithms y holds."""
    if abs(y).max(initial=0) < _MODERATE:
        return -y, g.copy()
    c = log_reciprocal(y)
    total = SHARES(a, b, c, u, v)  # 1, but for the rounding of y
    return c, g / np.where(total == 0, 1, total)


def _divisor_pullback(inputs: Any, _outputs: Any, upstream: Any, _wanted: Any) -> list[Any]:
    for_c, for_h = upstream
    for_g = None if for_h is None else DIVISOR(inputs[0], for_h, *inputs[2:])[1]
    return [None if for_c is None else -for_c, for_g, None, None, None, None]


def _pullback(inputs: Any, y: Any, g: Any, wanted: Any) -> list[Any]:
    widened: Any = [x if x is None else x.astype(g.dtype) for x in (*inputs, y)]
    a, b, u, v, y = widened
    if b.ndim == 1:
        b, y, g = b[:, None], y[..., None], g[..., None]
    if a.ndim == 1:
        a, y, g = a[None], y[..., None, :], g[..., None, :]
    c, g = DIVISOR(y, g, a, b, u, v)
    found = _factor_gradients(a, b, c, u, v, g, wanted)
    if inputs[1].ndim == 1 and found[1] is not None:
        found[1] = found[1][..., 0]
    return found


# log((u * exp(a)) @ (v * exp(b))). The weights come from rewrites, and need matrices.
LOGMATMULEXP = Op(
    "logmatmulexp", ("a", "b", "u", "v"), _bind, _pullback, layout=_layout, required=2
)
# ((u * exp(a)) @ (v * exp(b))) * exp(c), in which any factor of 0 cancels its term.
SHARES = Op("logmatmulexp_grad", ("a", "b", "c", "u", "v"), _bind_shares, _shares_pullback)
DIVISOR = Op(
    "logmatmulexp_divisor",
    ("y", "g", "a", "b", "u", "v"),
    lambda y, *_: ((y, y), _divisor),
    _divisor_pullback,
)


def logmatmulexp(a: ArrayLike, b: ArrayLike) -> Any:
    """Return ``log(exp(a) @ exp(b))``, for values of any range.

    Parameters
    ----------
    a, b : array_like
        Vectors, matrices or stacks of them, as for `numpy.matmul`.

    Returns
    -------
    ndarray or scalar
        Of the product's shape, and -inf where a sum has no terms.

    Examples
    --------
    >>> xo.logmatmulexp([[0.0, -1000.0]], [[-1000.0], [0.0]])
    array([[-999.30685282]])
    """
    return LOGMATMULEXP.call((a, b, None, None))
