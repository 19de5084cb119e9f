"""Where results go: new arrays, and `out=`."""

from typing import Any

import numpy as np

from ..runtime.settings import KERNELS
from ..shape import Shape, ShapeError
from .arrays import Array, is_masked
from .dtypes import DType


def is_column_major(array: Array) -> bool:
    return not array.flags.c_contiguous and 0 < abs(array.strides[0]) < abs(array.strides[-1])


def new_rows(model: Array, shape: Shape, dtype: Any) -> Array:
    """Return an empty array for a reduction of `model`, in its C or F order."""
    if len(shape) < 2 or model.flags.c_contiguous:
        return np.empty(shape, dtype)
    fortran = model.flags.f_contiguous or is_column_major(model)
    return np.empty(shape, dtype, "F" if fortran else "C")


def writable_target(
    function: str,
    out: Any,
    shape: Shape,
    dtype: DType,
    in_step: tuple[Array | None, ...] = (),
    others: tuple[Array | None, ...] = (),
) -> Array:
    """Check `out`, and return the array that the kernel should write.

    That is `out` itself unless it is unaligned, byte-swapped, broadcast or overlaps an input; pass
    both to `deliver`. `out` may be exactly one of `in_step`, whose values are read before they are
    written.
    """
    if type(out) is not np.ndarray and (not isinstance(out, np.ndarray) or is_masked(out)):
        raise TypeError(f"{function}: out must be a NumPy array, got {type(out).__name__}")
    if KERNELS["float64"].can_write(out, shape, dtype, in_step, others):  # alike in every build
        return out
    if out.shape != shape:
        raise ShapeError(f"{function}: out has shape {out.shape}, but the result has {shape}")
    if not np.can_cast(dtype, out.dtype, "equiv"):
        raise TypeError(f"{function}: out has dtype {out.dtype}, but the result has {dtype}")
    if not out.flags.writeable:
        raise ValueError(f"{function}: out is read-only; pass a writable array")
    return np.empty(shape, dtype)


def deliver(result: Array, out: Array | None) -> Any:
    """Return a result as users get it: in `out` if given, and as a scalar if 0-d."""
    if out is None:
        return result if result.ndim else result[()]
    if result is not out:
        np.copyto(out, result)
    return out
