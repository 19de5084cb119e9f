"""Dropout and its gradient."""

from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from ...core.dtypes import BOOL, kernels_for, result_dtype
from ...core.op import Binding, Op
from ...core.options import flag
from ...core.results import deliver, writable_target
from ...core.specs import Spec, check_mask
from ...shape import ShapeError
from ..strong import times
from .keys import Place, check_chances, draw, draw_layout, new_key


def _result(name: str, x: Spec, p: Spec) -> Spec:
    result_dtype("p", p.dtype)
    if p.shape != ():
        raise ShapeError(f"p has shape {p.shape}; it must be one number")
    return Spec(x.shape, result_dtype(name, x.dtype))


def _bind(x: Spec, p: Spec, _key: Any, return_mask: bool) -> Binding:
    shape, dtype = spec = _result("x", x, p)
    kernels = kernels_for(dtype)

    def run(x: Any, p: Any, key: Any, out: Any = None, place: Place = None) -> Any:
        if type(p) is not float or not 0 <= p <= 1:
            check_chances("dropout", p)
        x = x if shape else np.asarray(x)
        key = key if type(key) is np.ndarray else new_key("dropout", key)
        if out is not None:
            out = writable_target("dropout", out, shape, dtype, (x,))
        mask = kernels.new_like(x, BOOL) if return_mask else None
        y = kernels.dropout(x, key, mask, out, dtype, p, place)
        if mask is not None:
            return deliver(y, None), deliver(mask, None)
        return y if shape else y[()]

    return (spec, Spec(shape, BOOL)) if return_mask else spec, run


def _through_divisor(output: Any, upstream: Any, p: Any, wanted: bool) -> Any:
    """Return the gradient for p, with the draw held fixed."""
    return times(output, upstream) / np.where(p < 1, 1 - p, 1) if wanted else None


def _pullback(inputs: Any, output: Any, upstream: Any, wanted: Any, return_mask: bool) -> Any:
    (_, p, key), (_, p_wanted, _) = inputs, wanted
    if return_mask:
        output, upstream = output[0], upstream[0]
    if upstream is None:
        return None, None, None
    for_x = DROPOUT(upstream, p, key, return_mask=False)
    return for_x, _through_divisor(output, upstream, p, p_wanted), None


DROPOUT: Op = Op(
    "dropout",
    ("x", "p", "key"),
    _bind,
    _pullback,
    kind="draw",
    layout=draw_layout,
    options={"return_mask": flag},
    required=2,
    in_place=(0,),
    out_result=lambda return_mask: 0,
    takes_scalars=True,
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
    return draw(DROPOUT, (x, p), (return_mask,), rng)


def _bind_grad(dy: Spec, mask: Spec, p: Spec) -> Binding:
    shape, dtype = spec = _result("dy", dy, p)
    check_mask("mask", mask, "dy", shape)
    kernel = kernels_for(dtype).dropout

    def run(dy: Any, mask: Any, p: Any, out: Any = None) -> Any:
        if type(p) is not float or not 0 <= p <= 1:
            check_chances("dropout_grad", p)
        if out is not None:
            out = writable_target("dropout_grad", out, shape, dtype, (dy,))
        result = kernel(np.asarray(dy), None, np.asarray(mask), out, dtype, p, None)
        return result if shape else result[()]

    return spec, run


def _grad_pullback(inputs: Any, output: Any, upstream: Any, wanted: Any) -> Any:
    (_, mask, p), (_, _, p_wanted) = inputs, wanted
    return DROPOUT_GRAD(upstream, mask, p), None, _through_divisor(output, upstream, p, p_wanted)


DROPOUT_GRAD: Op = Op(
    "dropout_grad",
    ("dy", "mask", "p"),
    _bind_grad,
    _grad_pullback,
    kind="elementwise",
    in_place=(0,),
    takes_scalars=True,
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
    return DROPOUT_GRAD.call((dy, mask, p))
