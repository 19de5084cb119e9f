"""The softmax family in plain NumPy, for what the kernels leave out.

That is complex and longdouble input, and weighted sums whose leading terms cancel.
"""

from typing import Any

import numpy as np

from ..core.arrays import Array

Axes = tuple[int, ...]


@np.errstate(all="ignore")
def logits(x: Array, bias: Array | None, where: Any, scale: float, dtype: Any) -> Array:
    """Return z as a new array, with -inf for absent entries."""
    z = x.astype(dtype)
    if scale != 1:
        z *= scale
    if bias is not None:
        z += bias
    if where is not None:
        np.copyto(z, -np.inf, where=~where)
    return z


def peak_of(z: Array, axes: Axes) -> Array:
    """Return each row's entry of largest real part, keeping the axes."""
    return np.max(z, axes, keepdims=True, initial=-np.inf)


def _shifted_log_sum(z: Array, b: Any, peak: Array, axes: Axes) -> tuple[Array, Array]:
    """Return log|S| and the sign of S, for S = sum(b * exp(z - peak)), keeping the axes."""
    present = z.real != -np.inf
    at_peak = (z == peak) & present
    top = np.sum(np.where(at_peak, b, 0), axes, z.dtype, keepdims=True)
    lower = present & ~at_peak
    if z.dtype.kind == "c":  # an infinite peak would make NaN of the others' phases
        lower &= ~(np.isfinite(z) & (peak.real == np.inf))
    below = np.sum(np.where(lower, b * np.exp(z - peak), 0), axes, keepdims=True)
    total = top + below
    size = np.abs(total)
    # log1p of |total|**2 - 1 keeps a small `below` beside a top of size 1.
    excess = (np.abs(top) ** 2 - 1) + (below.conj() * (2 * top + below)).real
    log_size = np.where(np.abs(excess) < 0.5, np.log1p(excess) / 2, np.log(size))
    return log_size, np.where(size == 0, 0, total / size) if z.dtype.kind == "c" else np.sign(total)


def _infinite_log_sum(z: Array, axes: Axes) -> tuple[Array, Array]:
    """As in SciPy, a complex row whose peak is infinite follows C's rules for exp and log."""
    total = np.array(np.sum(np.exp(z), axes, keepdims=True, where=~np.isfinite(z)))
    log_size = np.log(np.abs(total))
    for part in total.real, total.imag:
        part[...] = np.where(np.isinf(part), np.sign(part), part)
    return log_size, np.where(total == 0, total, total / np.abs(total))


def _opposed_infinities(z: Array, b: Array, axes: Axes) -> Any:
    """Tell which rows of a real weighted sum hold inf - inf, keeping the axes."""
    infinite = z == np.inf
    added, subtracted = (np.any(infinite & side, axes, keepdims=True) for side in (b > 0, b < 0))
    return added & subtracted


@np.errstate(all="ignore")
def softmax(z: Array, where: Array | None, axes: Axes, log: bool) -> Array:
    """Overwrite z with its softmax or log_softmax."""
    peak = peak_of(z, axes)
    z -= np.where(np.isfinite(peak), peak, np.nan)
    if log:
        log_size, sign = _shifted_log_sum(z, 1, np.zeros_like(peak), axes)
        z -= log_size + 1j * np.angle(sign) if z.dtype.kind == "c" else log_size
    else:
        np.exp(z, out=z)
        z /= np.sum(z, axes, keepdims=True)
    if where is not None:
        np.copyto(z, -np.inf if log else 0, where=~where)
    return z


@np.errstate(all="ignore")
def logsumexp(z: Array, b: Array | None, axes: Axes) -> tuple[Array, Array]:
    """Return log|sum(b * exp(z))|, which is real, and the sum's sign, keeping the axes."""
    if b is not None:
        z = np.where(b == 0, -np.inf, z)
    peak = peak_of(z, axes)
    log_size, sign = _shifted_log_sum(z, 1 if b is None else b, peak, axes)
    result = peak.real + log_size
    if z.dtype.kind == "c":
        sign = np.where(sign == 0, 0, sign * np.exp(1j * peak.imag))
        if b is None and (infinite := np.isinf(peak.real)).any():
            result, sign = np.where(infinite, _infinite_log_sum(z, axes), (result, sign))
            result = result.real
    elif b is not None:
        result = np.where(_opposed_infinities(z, b, axes), np.nan, result)
    return result, np.where(np.isnan(result), np.nan, sign)


@np.errstate(all="ignore")
def cancelling_logsumexp(z: Array, b: Array) -> tuple[Array, Array]:
    """As `logsumexp` for each row of two matrices, however the weights cancel or differ in size.

    The weights of equal entries are added first, and then move into the exponent.
    """
    order = np.argsort(z, axis=1)
    z, b = np.take_along_axis(z, order, 1), np.take_along_axis(b, order, 1)
    starts = np.ones(z.shape, bool)
    starts[:, 1:] = z[:, 1:] != z[:, :-1]
    weights, shrunk = np.zeros_like(z), np.zeros_like(z)
    b, first = b.astype(z.dtype).ravel(), np.flatnonzero(starts)
    weights[starts], shrunk[starts] = np.add.reduceat([b, b * 2.0**-40], first, axis=1)
    overflowed = ~np.isfinite(weights)
    weights[overflowed] = shrunk[overflowed]
    weights[z == -np.inf] = 0
    weights[_opposed_infinities(z, b.reshape(z.shape), (1,))[:, 0]] = np.nan
    # Measured from the largest entry that is left, so that a large z keeps the weights' digits.
    peak = np.max(z, axis=1, keepdims=True, where=weights != 0, initial=np.finfo(z.dtype).min)
    exponents = np.where(z == peak, 0, z - peak) + np.log(np.abs(weights))
    result, sign = logsumexp(exponents + overflowed * np.log(2.0**40), np.sign(weights), (1,))
    return (peak + result)[:, 0], sign[:, 0]
