"""Where results go: new arrays, and `out=`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from .._arrays import Array, is_masked
from ..shape import Shape, ShapeError
from ._dtypes import DType


def is_column_major(array: Array) -> bool:
    return not array.flags.c_contiguous and 0 < abs(array.strides[0]) < abs(array.strides[-1])


def new_rows(model: Array, shape: Shape, dtype: Any) -> Array:
    """Return an empty array for a reduction of `model`, in its C or F order."""
    if len(shape) < 2 or model.flags.c_contiguous:
        return np.empty(shape, dtype)
    fortran = model.flags.f_contiguous or is_column_major(model)
    return np.empty(shape, dtype, "F" if fortran else "C")


def _same_view(a: Array, b: Array) -> bool:
    same_layout = (a.shape, a.strides, a.itemsize) == (b.shape, b.strides, b.itemsize)
    return same_layout and a.ctypes.data == b.ctypes.data


def _overlap(a: Array, b: Array) -> bool:
    if a.base is None and b.base is None:
        return a is b
    return np.may_share_memory(a, b, 10_000)  # type: ignore[arg-type]


def _repeats(array: Array) -> bool:
    return any(n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True))


def writable_target(
    function: str,
    out: Any,
    shape: Shape,
    dtype: DType,
    in_step: Iterable[Array | None] = (),
    others: Iterable[Array | None] = (),
) -> Array:
    """Check `out`, and return the array that the kernel should write.

    That is `out` itself unless it is unaligned, byte-swapped, broadcast or overlaps an input; pass
    both to `deliver`. `out` may be exactly one of `in_step`, whose values are read before they are
    written.
    """
    if type(out) is not np.ndarray and (not isinstance(out, np.ndarray) or is_masked(out)):
        raise TypeError(f"{function}: out must be a NumPy array, got {type(out).__name__}")
    if out.shape != shape:
        raise ShapeError(f"{function}: out has shape {out.shape}, but the result has {shape}")
    native = out.dtype == dtype
    if not native and out.dtype.newbyteorder("=") != dtype:
        raise TypeError(f"{function}: out has dtype {out.dtype}, but the result has {dtype}")
    flags = out.flags
    if not flags.writeable:
        raise ValueError(f"{function}: out is read-only; pass a writable array")
    safe = native and flags.aligned and (flags.forc or not _repeats(out))
    for array in in_step:
        if array is not None and array is not out and _overlap(out, array):
            safe = safe and _same_view(out, array)
    for array in others:
        if array is not None and _overlap(out, array):
            safe = False
    return out if safe else np.empty(shape, dtype)


def deliver(result: Array, out: Array | None) -> Any:
    """Return a result as users get it: in `out` if given, and as a scalar if 0-d."""
    if out is None:
        return result if result.ndim else result[()]
    if result is not out:
        np.copyto(out, result)
    return out
