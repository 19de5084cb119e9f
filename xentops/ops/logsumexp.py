"""logsumexp, with SciPy's weights and signs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from .._arrays import Array
from .._op import Op, Spec
from .._runtime import KERNELS
from ..shape import Axis, Shape, ShapeError, broadcast_shapes, pad_shape, reduce_shape
from . import softmax_numpy
from ._ambiguity import check_bias_axis, check_order
from ._arguments import (
    ARRAY_OR_NONE,
    accept_logits,
    accept_optional,
    accept_scale,
    hashable_axis,
    weak_number,
)
from ._dtypes import FLOAT32, DType, precision_of, result_dtype
from ._lazy_scale import with_scale
from ._results import deliver, new_rows, writable_target
from ._rules import Described, axis_bits, cached, class_axes, describe, names_errors
from ._strong import times
from .softmax import SOFTMAX, check_logits, logits_pullback

DOUBTFUL = 2  # the kernel's sign for a row whose weights cancelled or overflowed
REDO_CHUNK = 1 << 16


class _Plan(NamedTuple):
    full_shape: Shape
    shape: Shape
    dtype: DType
    precision: str | None
    axes: tuple[int, ...]
    axis_bits: int


def _promote(x: DType, b: DType) -> DType:
    result_dtype("b", b, numpy_path=True)
    if x != b:  # NumPy cannot promote bfloat16
        x, b = (FLOAT32 if dtype.name == "bfloat16" else dtype for dtype in (x, b))
    return result_dtype("x", np.promote_types(x, b), numpy_path=True)


@names_errors
def _rule(
    _function: str,
    shape: Shape,
    x_dtype: DType,
    bias: Described,
    where: Described,
    b: Described,
    axis: Axis,
    scale: float,
    keepdims: bool,
) -> _Plan:
    dtype = result_dtype("x", x_dtype, numpy_path=True)
    if b is not None:
        b_shape, b_dtype = b
        dtype = _promote(x_dtype, b_dtype)
        try:
            shape = broadcast_shapes(shape, b_shape)
        except ShapeError:
            raise ShapeError(
                f"b has shape {b_shape}, which does not broadcast with the shape of x, {shape}"
            ) from None
    axes = class_axes(axis, len(shape))
    check_logits(dtype, shape, bias, where, scale)
    reduced = reduce_shape(shape, axes, keepdims)
    return _Plan(shape, reduced, dtype, precision_of(dtype), axes, axis_bits(axes))


@cached
def _cached_rule(direct: bool, shape: Shape, dtype: DType, *others: Any) -> _Plan:
    bias, _, _, axis, *_ = others
    plan = _rule("logsumexp", shape, dtype, *others)
    if direct:
        check_bias_axis("logsumexp", plan.full_shape, axis, bias)
    return plan


def _real_part(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _infer(
    x: Any,
    bias: Any,
    where: Any,
    b: Any,
    axis: Axis,
    scale: float,
    keepdims: bool,
    return_sign: bool,
) -> Spec | tuple[Spec, Spec]:
    operands = describe(bias), describe(where), describe(b)
    plan = _rule("logsumexp", x.shape, x.dtype, *operands, axis, scale, keepdims)
    spec = Spec(plan.shape, plan.dtype)
    return (Spec(plan.shape, _real_part(plan.dtype)), spec) if return_sign else spec


def _redo_doubtful(
    plan: _Plan, operands: Sequence[Array | None], scale: float, result: Array, sign: Array
) -> None:
    """Compute the rows that the kernel marked again, slowly and in at least float64."""
    classes = tuple(range(-len(plan.axes), 0))
    views = [
        a if a is None else np.moveaxis(np.broadcast_to(a, plan.full_shape), plan.axes, classes)
        for a in operands
    ]
    row_shape = (1, *reduce_shape(plan.full_shape, plan.axes))
    result, sign = result.reshape(row_shape), sign.reshape(row_shape)
    doubtful = np.nonzero(sign == DOUBTFUL)
    step = max(REDO_CHUNK * sign.size // int(np.prod(plan.full_shape)), 1)
    for start in range(0, len(doubtful[0]), step):
        rows = tuple(index[start : start + step] for index in doubtful)
        x, bias, where, b = (
            a if a is None else a[None][rows].reshape(len(rows[0]), -1) for a in views
        )
        z = softmax_numpy.logits(x, bias, where, scale, np.float64)  # type: ignore[arg-type]
        with np.errstate(all="ignore"):
            result[rows], sign[rows] = softmax_numpy.cancelling_logsumexp(z, b)  # type: ignore[arg-type]


def _impl(
    x: Array,
    bias: Array | None,
    where: Array | None,
    b: Array | None,
    axis: Axis,
    scale: float,
    keepdims: bool,
    return_sign: bool,
    out: Array | None = None,
    direct: bool = False,  # the user's own arguments, which may be ambiguous
) -> Any:
    full_shape, shape, dtype, precision, axes, bits = plan = _cached_rule(
        direct,
        x.shape,
        x.dtype,
        None if bias is None else describe(bias),
        None if where is None else describe(where),
        None if b is None else describe(b),
        axis,
        scale,
        keepdims,
    )
    if b is not None and x.shape != full_shape:
        x = np.broadcast_to(x, full_shape)
    log_dtype = _real_part(dtype) if return_sign else dtype
    if out is None:
        result = new_rows(x, shape, log_dtype)
    else:
        result = writable_target("logsumexp", out, shape, log_dtype, (), (x, bias, where, b))
    if b is None and not return_sign and precision is not None:
        KERNELS[precision].logsumexp(x, bias, where, None, result, None, bits, scale)
        return deliver(result, out)

    sign = new_rows(x, shape, dtype)
    if precision is None:
        z = softmax_numpy.logits(x, bias, where, scale, dtype)
        result[...], sign[...] = (a.reshape(shape) for a in softmax_numpy.logsumexp(z, b, axes))
    else:
        doubtful = KERNELS[precision].logsumexp(x, bias, where, b, result, sign, bits, scale)
        # The kernel adds up the weights of +inf entries, which hides inf - inf.
        if b is not None and np.count_nonzero(infinite := result == np.inf):
            sign[infinite], doubtful = DOUBTFUL, True
        if doubtful:
            _redo_doubtful(plan, (x, bias, where, b), scale, result, sign)
    if return_sign:
        np.copyto(sign, result, where=result != result)  # inf - inf has no sign
        return deliver(result, out), deliver(sign, None)
    if dtype.kind == "c":
        result.imag = np.angle(sign)
    else:
        np.copyto(result, np.array(np.nan, dtype), where=sign == -1)
    return deliver(result, out)


def _pullback(
    inputs: Sequence[Any],
    output: Any,
    upstream: Any,
    _wanted: Any,
    axis: Axis,
    scale: float,
    keepdims: bool,
    return_sign: bool,
) -> Sequence[Any]:
    x, bias, where, b = inputs
    if return_sign:
        if upstream[0] is None:
            return None, None, None, None
        output, upstream = output[0], times(upstream[0], output[1])
    axes = class_axes(axis, max(x.ndim, 0 if b is None else b.ndim))
    output, upstream = (a if keepdims else np.expand_dims(a, axes) for a in (output, upstream))
    if b is None:
        present = output != -np.inf if where is None else where & (output != -np.inf)
        dz = times(SOFTMAX(x, bias, present, axis=axis, scale=scale), upstream)
        return *logits_pullback(dz, scale), None
    z = x.astype(upstream.dtype) * scale
    z = z if bias is None else z + bias.astype(z.dtype)
    z = z if where is None else np.where(where, z, -np.inf)
    shares = _SHARES(np.broadcast_arrays(z, b)[0], output, b, axis=axis)
    return *logits_pullback(times(times(b, shares), upstream), scale), times(shares, upstream)


@np.errstate(all="ignore")
def _compute_shares(z: Array, total: Array, b: Array, axis: Axis) -> Any:
    """Return exp(z - total), for the logsumexp of z with weights b, or 0 if that is -inf."""
    shifted = np.asarray(z - total)
    if np.count_nonzero(abs(total) > 32):  # so large that its rounding error would show
        lost, _ = _impl(shifted, None, None, b, axis, 1.0, keepdims=True, return_sign=True)
        shifted -= np.where(np.isfinite(lost), lost, 0)
        np.copyto(shifted, -np.inf, where=total == -np.inf)
    return np.exp(shifted, out=shifted)


_SHARES = Op(
    "logsumexp_shares",
    ("z", "total", "b"),
    lambda z, total, b, axis: z.spec,
    _compute_shares,
    lambda inputs, y, g, wanted, axis: [dz := times(g, y), -dz, None],
)
LOGSUMEXP = Op("logsumexp", ("x", "bias", "where", "b"), _infer, _impl, _pullback)


def logsumexp(
    x: ArrayLike,
    axis: Axis = None,
    *,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    out: Array | None = None,
) -> Any:
    """Return ``log(sum(b * exp(z)))`` for ``z = scale * x + bias``, without overflow.

    Parameters
    ----------
    x : array_like
        The mask of a masked array acts as `where`.
    axis : int, tuple of ints or None
        The axes to sum over; the default is all.
    b : array_like, optional
        Weights of any sign, which broadcast with `x`. A zero weight removes its entry.
    keepdims : bool
        Keep the summed axes at length 1.
    return_sign : bool
        Return the logarithm of the sum's size, and its sign. Otherwise a negative sum gives NaN.
    scale, bias, where
        As for `softmax`.
    out : ndarray, optional
        Receives the logarithm.

    Returns
    -------
    result : ndarray or scalar
        -inf for a sum of nothing.
    sign : ndarray or scalar
        Only with `return_sign`.

    Examples
    --------
    >>> float(xo.logsumexp([1000.0, 1000.0]) - np.log(2))
    1000.0
    >>> result, sign = xo.logsumexp([1000, 1000, 999], b=[1, -1, -1], return_sign=True)
    >>> float(result), float(sign)
    (999.0, -1.0)
    """
    if (
        type(x) is ndarray
        and type(scale) is float
        and (axis is None or type(axis) is int)
        and (b is bias is where is None or {type(b), type(bias), type(where)} <= ARRAY_OR_NONE)
    ):
        return LOGSUMEXP.impl(
            x, bias, where, b, axis, scale, bool(keepdims), return_sign, out, True
        )
    check_order("logsumexp", {"x": x, "b": b, "bias": bias, "where": where})
    axis = hashable_axis("logsumexp", axis)
    logits, bias, where = accept_logits("logsumexp", "x", x, bias, where)
    if type(b) in (bool, int, float, complex):
        b = weak_number("logsumexp", "b", b, logits.dtype)
    b = accept_optional("logsumexp", "b", b)
    shape = logits.shape if b is None else pad_shape(logits.shape, max(logits.ndim, b.ndim))
    check_bias_axis("logsumexp", shape, axis, describe(bias))
    return with_scale(LOGSUMEXP, scale)(
        logits,
        bias,
        where,
        b,
        axis=axis,
        scale=accept_scale("logsumexp", scale),
        keepdims=bool(keepdims),
        return_sign=bool(return_sign),
        out=out,
    )
