"""The checks and shape rules that pooling and patches share."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from ..._op import Op, Spec, accept, defer
from ...shape import Shape, ShapeError, at_least, is_symbolic, same_shape, window_count
from .._dtypes import DType, compute_dtype, result_dtype
from .._rules import check_size
from .options import Window


class Call(NamedTuple):
    """What a kernel needs for a call. Sizes that are symbolic leave `geometry` empty."""

    precision: str
    shape: Shape
    dtype: DType
    geometry: bytes = b""

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)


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


def _geometry(window: Window, height: int, width: int) -> bytes:
    """Pack a window on an image as the kernels read it."""
    return b"".join(
        struct.pack("6q", size, window_count(size, *slide), *slide[:4])
        for size, slide in zip((height, width), window, strict=True)
    )


def plan_call(
    name: str, dtype: DType, result: Shape, images: Shape = (), window: Window | None = None
) -> Call:
    """Describe a call whose main input `name` has this dtype."""
    dtype = result_dtype(name, dtype)
    call = Call(compute_dtype(dtype).name, result, dtype)
    if is_symbolic((result, images)):
        return call
    check_size(result, dtype)
    return call if window is None else call._replace(geometry=_geometry(window, *images[2:]))
