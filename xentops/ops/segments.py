"""The softmax family over ragged groups."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, SupportsFloat, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from ..core.arrays import Array
from ..core.dtypes import kernels_for, result_dtype
from ..core.intake import accept, naming
from ..core.op import Binding, Op
from ..core.options import integer_option, optional, scale_option
from ..core.results import deliver, writable_target
from ..core.specs import Dims, Spec, check_logits, check_size, last_dims
from ..runtime.takeover import backend_of, tracing
from ..shape import ShapeError, Size, Symbolic, as_size, same_shape
from .softmax import logits_pullback
from .strong import times

# As the kernel numbers them.
_SOFTMAX, _LOG_SOFTMAX, _LOG_SUM, _LOG_SUM_GRAD, _SOFTMAX_GRAD, _LOG_SOFTMAX_GRAD, _TOTAL = range(7)


def _check(x: Spec, ids: Spec, bias: Any, where: Any) -> np.dtype[Any]:
    dtype = result_dtype("x", x.dtype)
    if ids.dtype.kind not in "iu" and ids.shape != (0,):
        raise TypeError(
            f"segment_ids has dtype {ids.dtype}; it must hold integers, "
            "such as np.unique(labels, return_inverse=True)[1]"
        )
    if not x.ndim or not same_shape(ids.shape, x.shape[:1]):
        raise ShapeError(
            f"segment_ids has shape {ids.shape}, but x has {x.shape}; "
            "it must have one id per entry of the first axis"
        )
    check_logits("x", x, bias, where)
    return dtype


def outside_error(ids: Array, count: int | None) -> ValueError:
    """Name an id that `segment_logsumexp` has no result for."""
    wrong = ids.min() if ids.min() < 0 else ids.max()
    limit = "" if count is None else f" and below num_segments, {count}"
    return ValueError(f"segment_logsumexp: segment_ids holds {wrong}; ids must be from 0 up{limit}")


def _bind_sum(
    x: Spec, ids: Spec, bias: Any, where: Any, num_segments: Any, scale: float
) -> Binding:
    kernel = kernels_for(dtype := _check(x, ids, bias, where)).segments

    def run(x: Array, ids: Array, bias: Any, where: Any) -> Any:
        result = kernel(x, ids, bias, where, None, None, dtype, scale, _LOG_SUM, num_segments)
        if result is None:
            raise outside_error(ids, num_segments)
        return result

    count = as_size("num_segments") if num_segments is None else num_segments
    return check_size(Spec((count, *x.shape[1:]), dtype)), run


def _bind_sum_grad(x: Spec, ids: Spec, bias: Any, where: Any, g: Spec, scale: float) -> Binding:
    kernel = kernels_for(dtype := g.dtype).segments

    def run(x: Array, ids: Array, bias: Any, where: Any, g: Array) -> Any:
        result = kernel(x, ids, bias, where, g, None, dtype, scale, _LOG_SUM_GRAD, len(g))
        if result is None:
            raise outside_error(ids, len(g))
        return result

    return Spec(x.shape, dtype), run


def _bind_softmax(log: bool, x: Spec, ids: Spec, bias: Any, where: Any, scale: float) -> Binding:
    kernel = kernels_for(dtype := _check(x, ids, bias, where)).segments
    name, formula = f"segment_{'log_' * log}softmax", _LOG_SOFTMAX if log else _SOFTMAX

    def run(x: Array, ids: Array, bias: Any, where: Any, out: Any = None) -> Any:
        result = out
        if out is not None:
            result = writable_target(name, out, x.shape, dtype, (x, bias), (ids, where))
        return deliver(kernel(x, ids, bias, where, None, result, dtype, scale, formula), out)

    return Spec(x.shape, dtype), run


def _bind_grad(formula: int, y: Spec, ids: Spec, *upstream: Spec) -> Binding:
    kernel = kernels_for(dtype := (y, *upstream)[-1].dtype).segments
    return (
        Spec(y.shape, dtype),
        lambda y, ids, dy=None: kernel(y, ids, None, None, dy, None, dtype, 1.0, formula),
    )


def _around_ids(gradients: Sequence[Any]) -> list[Any]:
    return [gradients[0], None, *gradients[1:]]


def _sum_pullback(inputs: Any, _y: Any, g: Any, _: Any, num_segments: Size, scale: float) -> Any:
    return _around_ids(logits_pullback(_SUM_GRAD(*inputs, g, scale=scale), scale))


def _sum_grad_pullback(inputs: Any, _dz: Any, upstream: Any, _wanted: Any, scale: float) -> Any:
    *logits, g = inputs
    p, ids = _SUM_GRAD(*logits, np.ones_like(g), scale=scale), logits[1]
    dz = _GRAD(p, ids, times(upstream, g[ids]))
    for_g = (zeros := np.zeros_like(g)).at[ids].add(times(p, upstream).astype(zeros.dtype))
    return [*_around_ids(logits_pullback(dz, scale)), for_g]


def _softmax_pullback(gradient: Op, inputs: Any, y: Any, g: Any, _: Any, scale: float) -> Any:
    return _around_ids(logits_pullback(gradient(y, inputs[1], g), scale))


def _grad_pullback(inputs: Any, _dz: Any, upstream: Any, _wanted: Any) -> Any:
    y, ids, dy = inputs
    for_y = times(upstream, dy - _GROUP_TOTAL(times(y, dy), ids))
    return for_y - times(dy, _GROUP_TOTAL(times(upstream, y), ids)), None, _GRAD(y, ids, upstream)


def _log_grad_pullback(inputs: Any, _dz: Any, upstream: Any, _wanted: Any) -> Any:
    y, ids, dy = inputs
    upstream, dy = (np.where(y == -np.inf, 0, x) for x in (upstream, dy))  # absent entries
    weighted = times(upstream, np.exp(y))
    for_dy = np.where(y == -np.inf, 0, upstream - _GROUP_TOTAL(weighted, ids))
    return times(weighted, -_GROUP_TOTAL(dy, ids)), None, for_dy


def _layout(inputs: Sequence[Any], results: Sequence[Spec], **_: Any) -> Dims:
    dims = [last_dims(x, results[0].ndim) for x in (*inputs, *results)]
    return Dims((dims[0], (0,), *dims[2:-1]), (tuple(range(results[0].ndim)),), (0,))


def _count_option(name: str, value: Any) -> Size:
    if not isinstance(value, Symbolic) and (value := integer_option(name, value)) < 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return value


def _needed_count(segment_ids: Any) -> int:
    """Only the kernel can leave the number of results open until it runs."""
    with naming("segment_logsumexp"):
        if not isinstance(ids := accept("segment_ids", segment_ids), np.ndarray):
            raise TypeError(
                "lazy or Dask segment_ids need num_segments, "
                "since the result's shape would depend on their values"
            )
    return max(int(ids.max()) + 1, 0) if ids.size and ids.dtype.kind in "iu" else 0


_LOGITS = "x", "segment_ids", "bias", "where"
_grouped: Callable[..., Op] = partial(Op, kind="rows", layout=_layout)
_SUM_GRAD = _grouped("segment_logsumexp_grad", (*_LOGITS, "dy"), _bind_sum_grad, _sum_grad_pullback)
_GRAD, _LOG_GRAD = (
    _grouped(name, ("y", "segment_ids", "dy"), partial(_bind_grad, formula), pullback)
    for name, formula, pullback in [
        ("segment_softmax_grad", _SOFTMAX_GRAD, _grad_pullback),
        ("segment_log_softmax_grad", _LOG_SOFTMAX_GRAD, _log_grad_pullback),
    ]
)
# Each entry becomes the sum of its group.
_GROUP_TOTAL: Op = _grouped(
    "segment_total",
    _LOGITS[:2],
    partial(_bind_grad, _TOTAL),
    lambda inputs, y, g, wanted: [_GROUP_TOTAL(g, inputs[1]), None],
)
SEGMENT_LOGSUMEXP = _grouped(
    "segment_logsumexp",
    _LOGITS,
    _bind_sum,
    _sum_pullback,
    options={"num_segments": optional(_count_option), "scale": scale_option},
    required=2,
    takes_logits=True,
)
SEGMENT_SOFTMAX, SEGMENT_LOG_SOFTMAX = (
    _grouped(
        f"segment_{'log_' * log}softmax",
        _LOGITS,
        partial(_bind_softmax, log),
        partial(_softmax_pullback, _LOG_GRAD if log else _GRAD),
        options={"scale": scale_option},
        required=2,
        in_place=(0,),
        takes_logits=True,
    )
    for log in (False, True)
)


def segment_logsumexp(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: SupportsIndex | None = None,
    *,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Any:
    """Return the `logsumexp` of each group of entries along the first axis.

    Parameters
    ----------
    x, scale, bias, where
        As for `softmax`.
    segment_ids : array_like of int
        The group of each entry of the first axis, from 0 up, in any order.
    num_segments : int, optional
        The number of groups; by default the largest id + 1. Lazy and Dask ids need it.

    Returns
    -------
    ndarray
        Of shape ``(num_segments, *x.shape[1:])``, with -inf for an empty group.

    Examples
    --------
    >>> xo.segment_logsumexp([1000.0, 5.0, 1000.0], [2, 0, 2]).round(2)
    array([   5.  ,    -inf, 1000.69])
    """
    if num_segments is None and (tracing.get() or backend_of(x, segment_ids, scale, bias, where)):
        num_segments = _needed_count(segment_ids)
    return SEGMENT_LOGSUMEXP.call((x, segment_ids, bias, where), (num_segments, scale))


def segment_softmax(
    x: ArrayLike,
    segment_ids: ArrayLike,
    *,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    out: Array | None = None,
) -> Any:
    """Return the `softmax` within each group of entries along the first axis.

    Parameters
    ----------
    x, scale, bias, where, out
        As for `softmax`.
    segment_ids : array_like of int
        The group of each entry of the first axis: any integers, in any order.

    Returns
    -------
    ndarray
        Of the shape of `x`.

    Examples
    --------
    >>> xo.segment_softmax([1000.0, 5.0, 1000.0], [70412, -3, 70412])
    array([0.5, 1. , 0.5])
    """
    return SEGMENT_SOFTMAX.call((x, segment_ids, bias, where), (scale,), out)


def segment_log_softmax(
    x: ArrayLike,
    segment_ids: ArrayLike,
    *,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    out: Array | None = None,
) -> Any:
    """Return the `log_softmax` within each group of entries along the first axis.

    Parameters
    ----------
    x, segment_ids, scale, bias, where, out
        As for `segment_softmax`. Entries outside `where` get -inf.

    Returns
    -------
    ndarray
        Of the shape of `x`.

    Examples
    --------
    >>> xo.segment_log_softmax([0.0, 5.0, -40.0], [1, 2, 1])
    array([-4.24835426e-18,  0.00000000e+00, -4.00000000e+01])
    """
    return SEGMENT_LOG_SOFTMAX.call((x, segment_ids, bias, where), (scale,), out)
