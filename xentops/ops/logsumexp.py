"""logsumexp, with SciPy's weights and signs."""

import math
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from ..core.arrays import Array
from ..core.dtypes import FLOAT32, kernels_for, result_dtype
from ..core.intake import naming
from ..core.op import Binding, Op, plain
from ..core.options import axis_option, flag, scale_option, weak_number
from ..core.results import deliver, new_rows, writable_target
from ..core.specs import Axes, Spec, axis_bits, check_logits, class_axes
from ..shape import Axis, ShapeError, broadcast_shapes, reduce_shape
from . import softmax_numpy
from .softmax import SOFTMAX, logits_pullback
from .strong import times

DOUBTFUL = 2  # the kernel's sign for a row whose weights cancelled or overflowed
REDO_CHUNK = 1 << 16


def _weighted(x: Spec, b: Spec) -> Spec:
    """Return the spec of the weighted terms."""
    result_dtype("b", b.dtype, numpy_path=True)
    dtypes = [x.dtype, b.dtype]
    if x.dtype != b.dtype:  # NumPy cannot promote bfloat16
        dtypes = [FLOAT32 if dtype.name == "bfloat16" else dtype for dtype in dtypes]
    try:
        return Spec(broadcast_shapes(x.shape, b.shape), np.promote_types(*dtypes))
    except ShapeError:
        raise ShapeError(
            f"b has shape {b.shape}, which does not broadcast with the shape of x, {x.shape}"
        ) from None


def _bind(
    x: Spec,
    bias: Any,
    where: Any,
    b: Any,
    axis: Axis,
    scale: float,
    keepdims: bool,
    return_sign: bool,
) -> Binding:
    result_dtype("x", x.dtype, numpy_path=True)
    terms = x if b is None else _weighted(x, b)
    dtype, axes = result_dtype("x", terms.dtype, numpy_path=True), class_axes(axis, terms.ndim)
    check_logits("x", terms, bias, where)
    shape, kernels, bits = (
        reduce_shape(terms.shape, axes, keepdims),
        kernels_for(dtype),
        axis_bits(axes),
    )
    log_dtype = np.finfo(dtype).dtype if return_sign and dtype.kind == "c" else dtype

    def run(x: Array, bias: Any, where: Any, b: Any, out: Any = None) -> Any:
        if b is not None and x.shape != terms.shape:
            x = np.broadcast_to(x, terms.shape)
        if out is None:
            result = new_rows(x, shape, log_dtype)
        else:
            result = writable_target("logsumexp", out, shape, log_dtype, (), (x, bias, where, b))
        if b is None and not return_sign and kernels:
            kernels.logsumexp(x, bias, where, None, result, None, bits, scale)
            return deliver(result, out)

        sign = new_rows(x, shape, dtype)
        if kernels is None:
            z = softmax_numpy.logits(x, bias, where, scale, dtype)
            result[...], sign[...] = (a.reshape(shape) for a in softmax_numpy.logsumexp(z, b, axes))
        else:
            doubtful = kernels.logsumexp(x, bias, where, b, result, sign, bits, scale)
            # The kernel adds up the weights of +inf entries, which hides inf - inf.
            if b is not None and np.count_nonzero(infinite := result == np.inf):
                sign[infinite], doubtful = DOUBTFUL, True
            if doubtful:
                _redo_doubtful((x, bias, where, b), axes, scale, result, sign)
        if return_sign:
            np.copyto(sign, result, where=result != result)  # inf - inf has no sign
            return deliver(result, out), deliver(sign, None)
        if dtype.kind == "c":
            result.imag = np.angle(sign)
        else:
            np.copyto(result, np.array(np.nan, dtype), where=sign == -1)
        return deliver(result, out)

    spec = Spec(shape, dtype)
    return (Spec(shape, log_dtype), spec) if return_sign else spec, run


def _redo_doubtful(operands: Any, axes: Axes, scale: float, result: Array, sign: Array) -> None:
    """Compute the rows that the kernel marked again, slowly and in at least float64."""
    shape, classes = operands[0].shape, tuple(range(-len(axes), 0))
    views = [
        a if a is None else np.moveaxis(np.broadcast_to(a, shape), axes, classes) for a in operands
    ]
    row_shape = (1, *reduce_shape(shape, axes))
    result, sign = result.reshape(row_shape), sign.reshape(row_shape)
    doubtful = np.nonzero(sign == DOUBTFUL)
    step = max(REDO_CHUNK * sign.size // math.prod(shape), 1)
    for start in range(0, len(doubtful[0]), step):
        rows = tuple(index[start : start + step] for index in doubtful)
        parts: Any = [a if a is None else a[None][rows].reshape(len(rows[0]), -1) for a in views]
        z = softmax_numpy.logits(parts[0], parts[1], parts[2], scale, np.float64)
        with np.errstate(all="ignore"):
            result[rows], sign[rows] = softmax_numpy.cancelling_logsumexp(z, parts[3])


def _pullback(
    inputs: Any,
    output: Any,
    upstream: Any,
    _: Any,
    axis: Axis,
    scale: float,
    keepdims: bool,
    return_sign: bool,
) -> Any:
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
        lost, _ = logsumexp(shifted, axis, b=b, keepdims=True, return_sign=True)
        shifted -= np.where(np.isfinite(lost), lost, 0)
        np.copyto(shifted, -np.inf, where=total == -np.inf)
    return np.exp(shifted, out=shifted)


def _finish(given: Any, inputs: list[Any], params: dict[str, Any], out: Any) -> Any:
    if type(b := given[3]) in (bool, int, float, complex):
        with naming("logsumexp"):
            inputs[3] = weak_number("b", b, inputs[0].dtype)
    return LOGSUMEXP(*inputs, out=out, **params)


_SHARES = Op(
    "logsumexp_shares",
    ("z", "total", "b"),
    plain(lambda z, total, b, axis: z, _compute_shares),
    lambda inputs, y, g, wanted, axis: [dz := times(g, y), -dz, None],
    kind="rows",
)
LOGSUMEXP: Op = Op(
    "logsumexp",
    ("x", "bias", "where", "b"),
    _bind,
    _pullback,
    kind="rows",
    options={"axis": axis_option, "scale": scale_option, "keepdims": flag, "return_sign": flag},
    required=1,
    takes_logits=True,
    finish=_finish,
)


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
    return LOGSUMEXP.call((x, bias, where, b), (axis, scale, keepdims, return_sign), out)
