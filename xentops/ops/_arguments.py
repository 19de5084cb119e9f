"""Turn the arguments of a public function into the inputs and params of an op."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any

import numpy as np

from .._arrays import is_dask, is_masked, mask_of, named_error
from .._op import Expr, accept, is_floating
from ..shape import Axis, Shape, ShapeError, as_size
from ._dtypes import DType, is_real, result_dtype
from ._rules import check_bias_and_where, describe

# The types of optional arguments that need no conversion.
ARRAY_OR_NONE = frozenset({np.ndarray, type(None)})


def unwrapped(function: str, name: str, value: Any) -> Any:
    """Convert an option that came in another library's array, as a model's temperature does."""
    return accept(function, name, value) if hasattr(value, "__array__") else value


def _as_float(name: str, value: Any) -> float:
    """Convert a real number. Python's ints and fractions may be too large for that."""
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for float64, which ends at 1.8e308") from None


def weak_number(function: str, name: str, value: Any, beside: DType) -> Any:
    """Give a Python number the precision of an array beside it, as NumPy does.

    A number that would overflow there, or become 0, keeps double precision.
    """
    if not (is_floating(beside) or beside.kind == "c"):
        return value
    dtype = np.result_type(beside, 1j) if type(value) is complex else beside
    if 1e-4 < abs(value.real) < 6e4 and not value.imag:  # fits even float16
        return np.array(value, dtype)
    try:
        wide = np.array(value if type(value) is complex else _as_float(name, value))
    except ValueError as error:
        raise named_error(function, error) from None
    with np.errstate(all="ignore"):
        narrow = wide.astype(dtype)
    lost = np.isfinite(narrow) != np.isfinite(wide) or (narrow == 0) != (wide == 0)
    return wide if lost else narrow


def real_option(name: str, value: Any) -> float:
    """Return an option that must be one finite real number."""
    if type(value) is float and math.isfinite(value):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.size == 1 and is_real(value.dtype):
        value = value.item()
    if not isinstance(value, numbers.Real):
        got = repr(value)
        if getattr(value, "shape", ()) or isinstance(value, Expr) or is_dask(value):
            kind = "a Dask" if is_dask(value) else "a lazy" if isinstance(value, Expr) else "an"
            got = f"{kind} array of shape {value.shape}"
        raise TypeError(f"{name} must be a single real number, got {got}")
    if not math.isfinite(number := _as_float(name, value)):
        raise ValueError(f"{name} must be finite, got {value}")
    return number


def integer_option(name: str, value: Any) -> int:
    """Return an option that must be one int64."""
    if isinstance(value, np.ndarray) and value.shape == ():
        value = value[()]
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not -(2**63) <= int(value) < 2**63:
        raise ValueError(f"{name} must fit in int64, got {value}")
    return operator.index(value)


def hashable_axis(function: str, axis: Any) -> Axis:
    """Return `axis` as an int, a tuple of ints or None; its range is checked with the shape."""
    if axis is None or type(axis) is int:
        return axis
    given = axis if isinstance(axis, tuple | list) else (axis,)
    if not all(np.ndim(a) == 0 and np.asarray(a).dtype.kind in "iu" for a in given):
        raise TypeError(f"{function}: axis must be an int, a tuple of ints or None, got {axis!r}")
    return tuple(map(int, given)) if given is axis else int(axis)


def sizes_of(function: str, shape: Any) -> Shape:
    """Return the argument `shape` as a tuple of sizes; the same object if it is one of ints."""
    if type(shape) is tuple:
        for size in shape:
            if type(size) is not int or size < 0:
                break
        else:
            return shape
    try:
        sizes = tuple(map(as_size, (shape,) if isinstance(shape, str) else shape))
    except TypeError:
        raise TypeError(f"{function}: shape must be a tuple of ints, got {shape!r}") from None
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ValueError(f"{function}: shape must hold no negative size, got {sizes}")
    return sizes


def accept_optional(function: str, name: str, value: Any) -> Any:
    return None if value is None else accept(function, name, value)


def accept_logits(function: str, name: str, x: Any, bias: Any, where: Any) -> tuple[Any, Any, Any]:
    """Return x, bias and where, with the mask of x moved to `where`."""
    masked = x if is_masked(x) else None
    x = accept(function, name, x if masked is None else x.data)
    bias, where = accept_optional(function, "bias", bias), accept_optional(function, "where", where)
    if masked is not None:
        try:
            check_bias_and_where(None, describe(where), name, x.shape)
        except (TypeError, ValueError) as error:
            raise named_error(function, error) from None
        if (mask := mask_of(masked)) is not None:
            where = ~mask if where is None else where & ~mask
    return x, bias, where


def accept_scale(function: str, scale: Any) -> float:
    """Return the scale for the kernels. That is 1 for a lazy one, which `with_scale` applies."""
    scale = unwrapped(function, "scale", scale)
    try:
        if isinstance(scale, Expr):
            if scale.shape != ():
                raise ShapeError(f"scale has shape {scale.shape}; it must be one number")
            result_dtype("scale", scale.dtype)
            return 1.0
        return real_option("scale", scale)
    except (TypeError, ValueError) as error:
        raise named_error(function, error) from None
