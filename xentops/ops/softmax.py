"""softmax and log_softmax."""

from functools import partial
from typing import Any, SupportsFloat

from numpy.typing import ArrayLike

from ..core.arrays import Array
from ..core.dtypes import kernels_for, result_dtype
from ..core.op import Binding, Op
from ..core.options import axis_option, scale_option
from ..core.results import deliver, writable_target
from ..core.specs import Spec, axis_bits, check_logits, class_axes
from ..shape import Axis
from . import softmax_numpy
from .softmax_grad import LOG_SOFTMAX_GRAD, SOFTMAX_GRAD


def _bind(log: bool, x: Spec, bias: Any, where: Any, axis: Axis, scale: float) -> Binding:
    name, dtype = "log_" * log + "softmax", result_dtype("x", x.dtype, numpy_path=True)
    axes, kernels = class_axes(axis, x.ndim), kernels_for(dtype)
    check_logits("x", x, bias, where)
    shape, bits = x.shape, axis_bits(axes)

    def run(x: Array, bias: Any, where: Any, out: Any = None) -> Any:
        result = out
        if out is not None:
            result = writable_target(name, out, shape, dtype, (x, bias), (where,))
        if kernels is None:
            z = softmax_numpy.logits(x, bias, where, scale, dtype)
            return deliver(softmax_numpy.softmax(z, where, axes, log), out)
        result = kernels.softmax(x, bias, where, result, dtype, bits, scale, log)
        return result if (out is None and shape) or result is out else deliver(result, out)

    return Spec(shape, dtype), run


def _pullback(gradient: Op, _inputs: Any, y: Any, g: Any, _: Any, axis: Axis, scale: float) -> Any:
    return logits_pullback(gradient(y, g, axis=axis), scale)


def logits_pullback(dz: Any, scale: float) -> tuple[Any, Any, None]:
    """Turn the gradient for z into those for x, bias and where."""
    return dz if scale == 1 else dz * scale, dz, None


SOFTMAX, LOG_SOFTMAX = (
    Op(
        "log_" * log + "softmax",
        ("x", "bias", "where"),
        partial(_bind, log),
        partial(_pullback, LOG_SOFTMAX_GRAD if log else SOFTMAX_GRAD),
        kind="rows",
        options={"axis": axis_option, "scale": scale_option},
        required=1,
        in_place=(0,),
        takes_logits=True,
    )
    for log in (False, True)
)


def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    *,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    out: Array | None = None,
) -> Any:
    """Return ``exp(z) / sum(exp(z))`` for ``z = scale * x + bias``, without overflow.

    Parameters
    ----------
    x : array_like
        Logits. The mask of a masked array acts as `where`.
    axis : int, tuple of ints or None
        The axes to normalise over; None means all.
    scale : float
        A temperature T is ``scale=1/T``.
    bias : array_like, optional
        Added after scaling. Broadcasts to `x`; a vector that would also fit `axis`, if that is
        not the last, is refused as ambiguous.
    where : array_like of bool, optional
        Entries outside it are absent, whatever they hold, and get 0. Broadcasts to `x`.
    out : ndarray, optional
        Receives the result. It may be `x`.

    Returns
    -------
    ndarray
        Of the shape of `x`. Integers give float64; floats keep their dtype. A row that holds NaN
        or +inf, or only -inf, is NaN.

    Examples
    --------
    >>> xo.softmax([[0.0, 0.0], [1000.0, 1000.0 + np.log(3)]]).round(2)
    array([[0.5 , 0.5 ],
           [0.25, 0.75]])
    >>> xo.softmax([1.0, np.nan, 1.0], where=[True, False, True])
    array([0.5, 0. , 0.5])
    """
    return SOFTMAX.call((x, bias, where), (axis, scale), out)


def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    *,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    out: Array | None = None,
) -> Any:
    """Return ``z - logsumexp(z)`` for ``z = scale * x + bias``, keeping the winner's digits.

    Parameters
    ----------
    x, axis, scale, bias, where, out
        As for `softmax`. Entries outside `where` get -inf.

    Returns
    -------
    ndarray
        Of the shape of `x`.

    Examples
    --------
    >>> xo.log_softmax([0.0, -40.0])
    array([-4.24835426e-18, -4.00000000e+01])
    """
    return LOG_SOFTMAX.call((x, bias, where), (axis, scale), out)
