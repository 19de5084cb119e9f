"""What the kernel ops share: dtype rules, argument checks, `out=` and sums."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np

from .._arrays import Array, as_array, is_masked, named_error
from .._op import Expr, is_dask
from .._runtime import KERNELS
from ..shape import Shape, ShapeError, broadcasts_to

DType: TypeAlias = np.dtype[Any]
# An optional argument as a shape rule sees it: its shape and dtype, or None.
Described: TypeAlias = tuple[Shape, DType] | None
_Rule = TypeVar("_Rule", bound=Callable[..., Any])

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


def describe(value: Any) -> Described:
    """Return what a cached shape rule may know of an optional argument."""
    return None if value is None else (value.shape, value.dtype)


def names_errors(rule: _Rule) -> _Rule:
    """Put a rule's first argument, the public function's name, in front of its errors."""

    @functools.wraps(rule)
    def named(function: str, *args: Any) -> Any:
        try:
            return rule(function, *args)
        except (TypeError, ValueError) as error:
            raise named_error(function, error) from None

    return named  # type: ignore[return-value]


def cached(rule: _Rule) -> _Rule:
    """Remember a rule's answers for concrete shapes, so that small calls stay cheap."""
    return functools.lru_cache(maxsize=1024, typed=True)(rule)  # type: ignore[return-value]


def is_real(dtype: DType) -> bool:
    """Tell whether the kernels can read this dtype."""
    return dtype.kind in "biu" or dtype.char in "efd" or dtype.name == "bfloat16"


def result_dtype(name: str, dtype: DType, *, numpy_path: bool = False) -> DType:
    """Return the dtype of results for the main input `name`."""
    if dtype.kind in "biu":
        return FLOAT64
    if is_real(dtype) or (numpy_path and dtype.kind in "fc"):
        return dtype if dtype.isnative else dtype.newbyteorder("=")
    raise TypeError(
        f"{name} has dtype {dtype}; it must hold float16, bfloat16, float32, float64, "
        f"{'longdouble, complex, ' * numpy_path}integer or bool values"
    )


def compute_dtype(dtype: DType) -> DType:
    """Return the dtype that results of this dtype are computed in."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def check_broadcast(name: str, shape: Shape, target_name: str, target: Shape) -> None:
    if not broadcasts_to(shape, target):
        raise ShapeError(
            f"{name} has shape {shape}, which does not broadcast to the shape of {target_name}, "
            f"{target}"
        )


def check_bias_and_where(
    bias: Described, where: Described, name: str, shape: Shape, *, numpy_path: bool = False
) -> None:
    """Check the two arguments that turn the main input `name` into z."""
    if bias is not None:
        result_dtype("bias", bias[1], numpy_path=numpy_path)
        check_broadcast("bias", bias[0], name, shape)
    if where is not None:
        if where[1].kind != "b":
            raise TypeError(f"where has dtype {where[1]}; it must be boolean, as in mask != 0")
        check_broadcast("where", where[0], name, shape)


def real_option(name: str, value: Any) -> float:
    """Return an option that must be one finite real number."""
    if type(value) is float and math.isfinite(value):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.size == 1 and is_real(value.dtype):
        value = value.item()
    if not isinstance(value, numbers.Real):
        got = f"an array of shape {value.shape}" if hasattr(value, "shape") else repr(value)
        raise TypeError(f"{name} must be a single real number, got {got}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def accept(function: str, name: str, value: Any) -> Any:
    """Convert a required argument to an array, unless it is lazy or a Dask array."""
    if type(value) is np.ndarray or isinstance(value, Expr) or is_dask(value):
        return value
    try:
        return as_array(name, value)
    except (TypeError, ValueError) as error:
        raise named_error(function, error) from None


def accept_optional(function: str, name: str, value: Any) -> Any:
    return None if value is None else accept(function, name, value)


def accept_logits(function: str, name: str, x: Any, scale: Any, where: Any) -> tuple[Any, ...]:
    """Return (x, scale, where), with a mask moved to `where` and a lazy scale moved to x."""
    where = accept_optional(function, "where", where)
    if is_masked(x):
        mask, x = np.ma.getmask(x), x.data
        if where is not None:
            _check_where(function, describe(where), name, x.shape)
        if mask is not np.ma.nomask:
            where = ~mask if where is None else where & ~mask
    x = accept(function, name, x)
    if isinstance(scale, Expr):
        if scale.shape != ():
            raise ShapeError(f"{function}: scale has shape {scale.shape}; it must be one number")
        dtype = result_dtype(name, x.dtype, numpy_path=True)
        # Absent entries may hold NaN, which must not reach the gradient for the scale.
        present = x if where is None else np.where(where, x, np.zeros((), x.dtype))
        return (scale * present).astype(dtype), 1.0, where
    if hasattr(scale, "__dlpack__"):  # a model's temperature is often a 0-d tensor
        scale = accept(function, "scale", scale)
    return x, _real_option(function, "scale", scale), where


@names_errors
def _real_option(_function: str, name: str, value: Any) -> float:
    return real_option(name, value)


@names_errors
def _check_where(_function: str, where: Described, name: str, shape: Shape) -> None:
    check_bias_and_where(None, where, name, shape)


def axis_bits(axes: Iterable[int]) -> int:
    """Return axes as the kernels take them."""
    return sum(1 << axis for axis in axes)


def new_rows(model: Array, shape: Shape, dtype: Any) -> Array:
    """Return an empty array for a reduction of `model`, in its C or F order."""
    if len(shape) < 2 or model.flags.c_contiguous:
        return np.empty(shape, dtype)
    fortran = model.flags.f_contiguous or 0 < abs(model.strides[0]) < abs(model.strides[-1])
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


def sum_to_shape(array: Array, shape: Shape) -> Array:
    """Sum a real array over the axes along which `shape` was broadcast, into a new array."""
    dtype, precision, kept_shape, axes = _sum_rule(array.shape, array.dtype, shape)
    result = np.empty(kept_shape, dtype)
    KERNELS[precision].row_sums(array, None, result, axes)
    return result.reshape(shape)


@cached
def _sum_rule(full: Shape, dtype: DType, shape: Shape) -> tuple[DType, str, Shape, int]:
    check_broadcast("the sum", shape, "its terms", full)
    kept_shape = (1,) * (len(full) - len(shape)) + shape
    dtype = result_dtype("array", dtype)
    axes = axis_bits(axis for axis, size in enumerate(kept_shape) if size == 1)
    return dtype, compute_dtype(dtype).name, kept_shape, axes


def row_chunks(model: Array, axis: int, budget: int) -> Iterator[tuple[slice, ...]]:
    """Cover `model` with slices of whole rows along `axis`, of about `budget` values each."""
    steps = list(model.shape)
    size = max(model.shape[axis], 1)
    for dim in sorted(set(range(model.ndim)) - {axis}, key=lambda d: abs(model.strides[d])):
        steps[dim] = max(min(model.shape[dim], budget // size), 1)
        size *= steps[dim]
    steps[axis] = max(steps[axis], 1)
    counts = [-(-length // step) for length, step in zip(model.shape, steps, strict=True)]
    counts[axis] = 1
    for index in np.ndindex(*counts):
        yield tuple(slice(i * step, (i + 1) * step) for i, step in zip(index, steps, strict=True))


def chunk_of(array: Any, chunk: tuple[slice, ...]) -> Any:
    """Slice an optional array that broadcasts to the one being cut, without broadcasting it."""
    if array is None:
        return None
    own = chunk[len(chunk) - array.ndim :]
    cuts = (slice(None) if size == 1 else cut for size, cut in zip(array.shape, own, strict=True))
    return array[(*cuts, ...)]
