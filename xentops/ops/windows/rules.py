"""The checks and shape rules that pooling and patches share."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from ..._op import Op, Spec, defer
from ..._windows import Window, geometry, window_count
from ...shape import Shape, ShapeError, at_least, is_symbolic, same_shape
from .._arguments import accept
from .._dtypes import DType, compute_dtype, result_dtype
from .._rules import cached, names_errors

Pair: TypeAlias = int | tuple[int, int] | list[int]
_SIMPLE = frozenset({int, bool, type(None)})


class Call(NamedTuple):
    """What a kernel needs for a call. Sizes that are symbolic leave `geometry` empty."""

    precision: str
    shape: Shape
    dtype: DType
    geometry: bytes = b""

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)


def window_maker(make: Callable[..., Window]) -> Callable[..., Window]:
    """Wrap `make` to take the function's name first, and to remember the usual options.

    The `last` option is the dilation of patches, or the ceil_mode of pooling.
    """

    @names_errors
    def checked(_function: str, *options: Any) -> Window:
        return make(*options)

    remembered = cached(checked, typed=True)

    def window(function: str, kernel: Any, stride: Any, padding: Any, last: Any) -> Window:
        if (
            type(kernel) is type(padding) is int
            and type(stride) in _SIMPLE
            and type(last) in _SIMPLE
        ):
            return remembered(function, kernel, stride, padding, last)
        for option in (kernel, stride, padding, last):
            # The cache tells 2 from 2.0, but not (2, 2) from (2.0, 2.0).
            if type(option) not in _SIMPLE and not (
                type(option) is tuple
                and len(option) == 2
                and type(option[0]) is type(option[1]) is int
            ):
                return checked(function, kernel, stride, padding, last)
        return remembered(function, kernel, stride, padding, last)

    return window


def check_images(name: str, shape: Shape) -> None:
    if len(shape) != 4:
        hint = {2: f"; pass {name}[None, None]", 3: f"; pass {name}[None] or {name}[:, None]"}
        raise ShapeError(
            f"{name} has shape {shape}, but must have the 4 axes (N, C, H, W)"
            + hint.get(len(shape), "")
        )


def call_with_shape(op: Op, *inputs: Any, shape: Shape, **params: Any) -> Any:
    """Call an op that goes back to images. Symbolic sizes make it lazy, whatever the inputs."""
    given = [accept(op.name, *named) for named in zip(op.input_names, inputs, strict=True)]
    if is_symbolic(shape):
        return defer(op, given, {"shape": shape, **params})
    return op(*given, shape=shape, **params)


def check_image_shape(shape: Shape) -> None:
    """Check the argument `shape` of a function that goes back to images."""
    if len(shape) != 4:
        raise ShapeError(f"shape must be the images' 4 sizes (N, C, H, W), got {shape}")


def check_same(name: str, shape: Shape, wanted: Shape, cause: str) -> None:
    if not same_shape(shape, wanted):
        raise ShapeError(f"{name} has shape {shape}, but {cause} {wanted}")


def window_counts(images: Shape, window: Window) -> Shape:
    """Return the rows and columns of windows on these images."""
    counts = window_count(images[2], *window.down), window_count(images[3], *window.across)
    if not all(at_least(count, 1) for count in counts):
        raise ShapeError(
            f"the window ({window}) is larger than the padded image; images of shape {images} "
            "need a smaller kernel or more padding"
        )
    return counts


def plan_call(
    name: str, dtype: DType, result: Shape, images: Shape = (), window: Window | None = None
) -> Call:
    """Describe a call whose main input `name` has this dtype."""
    dtype = result_dtype(name, dtype)
    call = Call(compute_dtype(dtype).name, result, dtype)
    if is_symbolic((result, images)):
        return call
    if math.prod(max(size, 1) for size in result) * dtype.itemsize > sys.maxsize:
        raise ValueError(f"the result, of shape {result}, would be larger than any array can be")
    return call if window is None else call._replace(geometry=geometry(window, *images[2:]))
