"""Check and convert options. Each function takes the option's name and its value."""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..runtime.takeover import backend_of
from ..shape import Axis, Shape, ShapeError, as_size
from .arrays import as_array
from .dtypes import DType, is_floating, result_dtype
from .intake import accept


def _unwrapped(name: str, value: Any) -> Any:
    """Convert an option that came in another library's array, as a model's temperature does."""
    if not hasattr(value, "__array__") or isinstance(value, numbers.Number):
        return value
    value = value if backend_of(value) else as_array(name, value)
    return value.item() if type(value) is np.ndarray and value.size == 1 else value


def _as_float(name: str, value: Any) -> float:
    """Convert a real number. Python's ints and fractions may be too large for that."""
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for float64, which ends at 1.8e308") from None


def weak_number(name: str, value: Any, beside: DType) -> Any:
    """Give a Python number the precision of an array beside it, as NumPy does.

    A number that would overflow there, or become 0, keeps double precision.
    """
    if not (is_floating(beside) or beside.kind == "c"):
        return np.asarray(value)
    dtype = np.result_type(beside, 1j) if type(value) is complex else beside
    wide = np.array(value if type(value) is complex else _as_float(name, value))
    with np.errstate(all="ignore"):
        narrow = wide.astype(dtype)
    lost = np.isfinite(narrow) != np.isfinite(wide) or (narrow == 0) != (wide == 0)
    return wide if lost else narrow


def flag(_name: str, value: Any) -> bool:
    return bool(value)


def real_option(name: str, value: Any) -> float:
    """Return an option that must be one finite real number."""
    if type(value) is not float and not isinstance(value := _unwrapped(name, value), numbers.Real):
        got = repr(value)
        owner = backend_of(value)
        if owner is not None or len(getattr(value, "shape", ())):
            got = f"{f'a {owner.NAME}' if owner else 'an'} array of shape {value.shape}"
        raise TypeError(f"{name} must be a single real number, got {got}")
    if not math.isfinite(number := _as_float(name, value)):
        raise ValueError(f"{name} must be finite, got {value}")
    return number


def real_within(low: float, high: float, wording: str) -> Callable[[str, Any], float]:
    """Make the check of a number from `low` to `high`, for an option that "must" be `wording`."""

    def check(name: str, value: Any) -> float:
        if not low <= (number := real_option(name, value)) <= high:
            raise ValueError(f"{name} must {wording}, got {value}")
        return number

    return check


def scale_option(name: str, value: Any) -> Any:
    """Return a number, or a lazy one."""
    if type(value) is float or getattr(backend_of(value), "NAME", None) != "lazy":
        return real_option(name, value)
    if (value := accept(name, value)).shape != ():
        raise ShapeError(f"{name} has shape {value.shape}; it must be one number")
    result_dtype(name, value.dtype)
    return value


def integer_option(name: str, value: Any) -> int:
    """Return an option that must be one int64."""
    if getattr(value, "shape", None) == ():
        value = _unwrapped(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not -(2**63) <= int(value) < 2**63:
        raise ValueError(f"{name} must fit in int64, got {value}")
    return operator.index(value)


def optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    """Let an option be None too."""
    return lambda name, value: None if value is None else check(name, value)


def axis_option(name: str, axis: Any) -> Axis:
    """Return `axis` as an int, a tuple of ints or None; its range is checked with the shape."""
    if axis is None or type(axis) is int:
        return axis
    given = axis if isinstance(axis, tuple | list) else (axis,)
    if not all(np.ndim(a) == 0 and np.asarray(a).dtype.kind in "iu" for a in given):
        raise TypeError(f"{name} must be an int, a tuple of ints or None, got {axis!r}")
    return tuple(map(int, given)) if given is axis else int(axis)


def shape_option(name: str, shape: Any) -> Shape:
    """Return a tuple of sizes."""
    try:
        sizes = tuple(map(as_size, (shape,) if isinstance(shape, str) else shape))
    except TypeError:
        raise TypeError(f"{name} must be a tuple of ints, got {shape!r}") from None
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ValueError(f"{name} must hold no negative size, got {sizes}")
    return sizes
