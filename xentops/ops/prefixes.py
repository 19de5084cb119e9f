"""logcumsumexp. With p[i, j] the share of entry j in the sum at i, its Jacobian is p."""

from functools import partial
from typing import Any, SupportsIndex

from numpy.typing import ArrayLike

from ..core.dtypes import kernels_for, result_dtype
from ..core.op import Binding, Op
from ..core.options import flag, integer_option
from ..core.specs import Spec
from ..shape import normalize_axes
from .strong import times

_LOG_SUM, _MEAN, _GRADIENT = range(3)  # as the kernel numbers them


def _bind(formula: int, x: Spec, *weights: Spec, axis: int, reverse: bool) -> Binding:
    dtype, (axis,) = result_dtype("x", (x, *weights)[-1].dtype), normalize_axes(axis, x.ndim)
    kernel = kernels_for(dtype).prefixes
    return Spec(x.shape, dtype), lambda x, w=None: kernel(x, w, dtype, axis, reverse, formula)


def _mean_pullback(inputs: Any, mean: Any, g: Any, _wanted: Any, **params: Any) -> Any:
    x, w = inputs
    for_w = _GRAD(x, g, **params)
    return times(w, for_w) - _GRAD(x, times(g, mean), **params), for_w


def _grad_pullback(inputs: Any, dx: Any, g: Any, _wanted: Any, **params: Any) -> Any:
    x, w = inputs
    mean = _RUNNING_MEAN(x, g, **params)
    return times(g, dx) - _GRAD(x, times(w, mean), **params), mean


# p @ w and w @ p
_RUNNING_MEAN = Op("running_mean", ("x", "w"), partial(_bind, _MEAN), _mean_pullback, kind="rows")
_GRAD = Op("logcumsumexp_grad", ("x", "dy"), partial(_bind, _GRADIENT), _grad_pullback, kind="rows")
LOGCUMSUMEXP = Op(
    "logcumsumexp",
    ("x",),
    partial(_bind, _LOG_SUM),
    lambda inputs, y, g, wanted, **params: [_GRAD(inputs[0], g, **params)],
    kind="rows",
    options={"axis": integer_option, "reverse": flag},
)


def logcumsumexp(x: ArrayLike, axis: SupportsIndex = -1, *, reverse: bool = False) -> Any:
    """Return ``log(cumsum(exp(x)))``, for any range of values.

    Parameters
    ----------
    x : array_like
        An entry of -inf adds nothing.
    axis : int
        The axis to sum along.
    reverse : bool
        Sum from each entry to the end, as over the risk sets of a Cox model.

    Returns
    -------
    ndarray
        Of the shape of `x`.

    Examples
    --------
    >>> xo.logcumsumexp([-1000.0, -np.inf, 1000.0, 1000.0]).round(2)
    array([-1000.  , -1000.  ,  1000.  ,  1000.69])
    """
    return LOGCUMSUMEXP.call((x,), (axis, reverse))
