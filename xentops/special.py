"""The softmax family with the signatures and defaults of `scipy.special`."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .core.arrays import is_dask as _is_dask
from .core.intake import accept as _accept
from .core.options import weak_number as _weak_number
from .ops.logsumexp import logsumexp as _logsumexp
from .ops.softmax import log_softmax as _log_softmax
from .ops.softmax import softmax as _softmax
from .shape import Axis

__all__ = ["log_softmax", "logsumexp", "softmax"]


def softmax(x: ArrayLike, axis: Axis = None) -> Any:
    """Return ``exp(x) / sum(exp(x))``, as `scipy.special.softmax` does.

    Parameters
    ----------
    x : array_like
    axis : int, tuple of ints or None
        The default is all axes, where `xentops.softmax` takes the last.

    Returns
    -------
    ndarray
        Of the shape of `x`.

    Examples
    --------
    >>> xo.special.softmax([[0, 0], [0, 0]])
    array([[0.25, 0.25],
           [0.25, 0.25]])
    """
    return _softmax(x, axis)


def log_softmax(x: ArrayLike, axis: Axis = None) -> Any:
    """Return ``x - logsumexp(x)``, as `scipy.special.log_softmax` does.

    Parameters
    ----------
    x : array_like
    axis : int, tuple of ints or None
        The default is all axes, where `xentops.log_softmax` takes the last.

    Returns
    -------
    ndarray
        Of the shape of `x`.

    Examples
    --------
    >>> xo.special.log_softmax([1000.0, 1.0])
    array([   0., -999.])
    """
    return _log_softmax(x, axis)


def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """Return ``log(sum(b * exp(a)))``, as `scipy.special.logsumexp` does.

    Parameters
    ----------
    a : array_like
    axis, b, keepdims, return_sign
        As for `xentops.logsumexp`.

    Returns
    -------
    result : ndarray or scalar
    sign : ndarray or scalar
        Only with `return_sign`.

    Examples
    --------
    >>> result, sign = xo.special.logsumexp([1, 2], None, [1, -1], return_sign=True)
    >>> round(float(result), 4), float(sign)
    (1.5413, -1.0)
    """
    # As in SciPy, a Python number takes the precision of b, and a scalar counts as a vector.
    if type(a) in (int, float, complex) and isinstance(b, np.ndarray) and b.dtype.kind in "fc":
        a = _weak_number("a", a, b.dtype)
    if (keepdims or type(axis) is tuple) and (np.isscalar(a) or getattr(a, "ndim", 1) == 0):
        a = _accept("a", a)[None] if _is_dask(a) else np.reshape(a, (1,))
    return _logsumexp(a, axis, b=b, keepdims=keepdims, return_sign=return_sign)
