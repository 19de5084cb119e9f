"""Dropout and its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from ..._arrays import Array, is_dask, named_error
from ..._op import Expr, Op, Spec, accept
from ..._runtime import KERNELS
from ...shape import Shape, ShapeError
from .._ambiguity import check_order
from .._dtypes import BOOL, DType, compute_dtype, result_dtype
from .._results import writable_target
from .._rules import cached, check_broadcast, names_errors
from .._strong import times
from .keys import Place, check_chances, key_for


def _one_chance(function: str, p: Any) -> Any:
    """Return `p` as a float in [0, 1], or as a lazy or Dask scalar."""
    if type(p) is float and 0 <= p <= 1:
        return p
    p = accept(function, "p", p)
    try:
        result_dtype("p", p.dtype)
    except TypeError as error:
        raise named_error(function, error) from None
    if p.shape != ():
        raise ShapeError(f"{function}: p has shape {p.shape}; it must be one number")
    if isinstance(p, Expr) or is_dask(p):
        return p
    p = np.asarray(p)
    check_chances(function, p)
    return float(p)


@cached
@names_errors
def _dtype_rule(_function: str, name: str, dtype: DType) -> tuple[str, DType]:
    dtype = result_dtype(name, dtype)
    return compute_dtype(dtype).name, dtype


def _infer_dropout(x: Any, _p: Any, _key: Any, return_mask: bool) -> Any:
    spec = Spec(x.shape, _dtype_rule("dropout", "x", x.dtype)[1])
    return (spec, Spec(x.shape, BOOL)) if return_mask else spec


def _dropout(
    x: Array, p: Any, key: Array, return_mask: bool, out: Array | None = None, place: Place = None
) -> Any:
    precision, dtype = _dtype_rule("dropout", "x", x.dtype)
    kernels = KERNELS[precision]
    if type(p) is not float:
        p = _one_chance("dropout", p)
    if out is not None:
        out = writable_target("dropout", out, x.shape, dtype, (x,))
    mask = kernels.new_like(x, BOOL) if return_mask else None
    y = kernels.dropout(x, key, mask, out, dtype, p, place)
    if not x.ndim:
        y, mask = y[()], None if mask is None else mask[()]
    return (y, mask) if return_mask else y


def _through_divisor(output: Any, upstream: Any, p: Any, wanted: bool) -> Any:
    """Return the gradient for p, with the draw held fixed."""
    return times(output, upstream) / np.where(p < 1, 1 - p, 1) if wanted else None


def _dropout_pullback(
    inputs: Sequence[Any], output: Any, upstream: Any, wanted: Sequence[bool], return_mask: bool
) -> Sequence[Any]:
    (_, p, key), (_, p_wanted, _) = inputs, wanted
    if return_mask:
        output, upstream = output[0], upstream[0]
    if upstream is None:
        return None, None, None
    for_x = DROPOUT(upstream, p, key, return_mask=False)
    return for_x, _through_divisor(output, upstream, p, p_wanted), None


DROPOUT = Op(
    "dropout",
    ("x", "p", "key"),
    _infer_dropout,
    _dropout,
    _dropout_pullback,
    in_place=(0,),
    out_result=lambda return_mask: 0,
)


def dropout(x: ArrayLike, p: SupportsFloat, *, rng: Any = None, return_mask: bool = False) -> Any:
    """Set each entry to 0 with the chance p, and divide the others by 1 - p.

    Parameters
    ----------
    x : array_like
        Of any shape. A dropped entry is exactly 0, even if it held NaN.
    p : float
        The chance to drop, in [0, 1].
    rng : Generator, seed or None
        What `numpy.random.default_rng` takes; a Generator advances. The draw depends on it and on
        the shape alone. A lazy result draws afresh on every evaluation.
    return_mask : bool
        Also return which entries were kept, for `dropout_grad`.

    Returns
    -------
    y : ndarray
        Of the shape of `x`. Integers give float64.
    mask : ndarray of bool
        True where kept, if asked for.

    Examples
    --------
    >>> y, mask = xo.dropout(np.ones(1000), 0.75, rng=0, return_mask=True)
    >>> np.unique(y), np.array_equal(mask, y == 4)
    (array([0., 4.]), True)
    """
    if not (type(x) is ndarray and type(p) is float and 0 <= p <= 1):
        x, p = accept("dropout", "x", x), _one_chance("dropout", p)
    precision, dtype = _dtype_rule("dropout", "x", x.dtype)  # before the generator advances
    key = key_for("dropout", rng, Expr in (type(x), type(p)))
    if type(x) is type(key) is ndarray and type(p) is float:
        if x.ndim and not return_mask:
            return KERNELS[precision].dropout(x, key, None, None, dtype, p, None)
        return _dropout(x, p, key, return_mask)
    return DROPOUT(x, p, key, return_mask=bool(return_mask))


@names_errors
def _grad_rule(
    function: str, shape: Shape, dtype: DType, mask_shape: Shape, mask_dtype: DType
) -> tuple[str, DType]:
    dtype = result_dtype("dy", dtype)
    if mask_dtype != BOOL:
        raise TypeError(f"mask has dtype {mask_dtype}; it must be boolean, as in mask != 0")
    check_broadcast("mask", mask_shape, "dy", shape)
    return compute_dtype(dtype).name, dtype


_cached_grad_rule = cached(_grad_rule)


def _infer_grad(dy: Any, mask: Any, _p: Any) -> Spec:
    return Spec(dy.shape, _grad_rule("dropout_grad", dy.shape, dy.dtype, mask.shape, mask.dtype)[1])


def _dropout_grad(dy: Array, mask: Array, p: Any, out: Array | None = None) -> Any:
    name = "dropout_grad"
    precision, dtype = _cached_grad_rule(name, dy.shape, dy.dtype, mask.shape, mask.dtype)
    if out is not None:
        out = writable_target(name, out, dy.shape, dtype, (dy,))
    if not (type(p) is float and 0 <= p <= 1):
        p = _one_chance(name, p)
    result = KERNELS[precision].dropout(dy, None, mask, out, dtype, p, None)
    return result if dy.ndim else result[()]


def _grad_pullback(
    inputs: Sequence[Any], output: Any, upstream: Any, wanted: Sequence[bool]
) -> Sequence[Any]:
    (_, mask, p), (_, _, p_wanted) = inputs, wanted
    return DROPOUT_GRAD(upstream, mask, p), None, _through_divisor(output, upstream, p, p_wanted)


DROPOUT_GRAD = Op(
    "dropout_grad", ("dy", "mask", "p"), _infer_grad, _dropout_grad, _grad_pullback, in_place=(0,)
)


def dropout_grad(dy: ArrayLike, mask: ArrayLike, p: SupportsFloat) -> Any:
    """Return the gradient for the input of `dropout`: ``dy / (1 - p)`` where kept, or else 0.

    Parameters
    ----------
    dy : array_like
        The gradient for the output of `dropout`.
    mask : array_like of bool
        As `dropout` returned it. Broadcasts to `dy`.
    p : float
        As given to `dropout`.

    Returns
    -------
    ndarray
        Of the shape and dtype of `dy`.

    Examples
    --------
    >>> xo.dropout_grad([1.0, 2.0, 3.0], [True, False, True], 0.5)
    array([2., 0., 6.])
    """
    if type(dy) is type(mask) is ndarray and type(p) is float:
        return _dropout_grad(dy, mask, p)
    name = "dropout_grad"
    check_order(name, {"dy": dy, "mask": mask})
    return DROPOUT_GRAD(accept(name, "dy", dy), accept(name, "mask", mask), _one_chance(name, p))
