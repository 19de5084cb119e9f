"""A window's options, and the checks and sizes that pooling and patches share."""

import operator
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ...core.dtypes import kernels_for, result_dtype
from ...core.op import Binding
from ...core.options import shape_option
from ...core.specs import Spec, check_size
from ...shape import Shape, ShapeError, at_least, same_shape, window_count

Pair: TypeAlias = int | tuple[int, int] | list[int]
# Keeps the kernels' products of two options, and their places within a window, from overflowing.
LARGEST_OPTION = 2**31 - 1


class Slide(NamedTuple):
    """A window along one axis, as `window_count` takes it."""

    kernel: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool


class Window(NamedTuple):
    """A checked 2-d window."""

    down: Slide
    across: Slide

    def __repr__(self) -> str:
        kernel, stride, padding, dilation, _ = zip(*self, strict=True)
        text = f"kernel {kernel}, stride {stride}"
        if padding != (0, 0):
            text += f", padding {padding}"
        if dilation != (1, 1):
            text += f", dilation {dilation}"
        return text + ", ceil_mode" if self.down.ceil_mode else text

    def counts(self, images: Shape) -> Shape:
        """Return the rows and columns of windows on these images."""
        counts = window_count(images[2], *self.down), window_count(images[3], *self.across)
        if not all(at_least(count, 1) for count in counts):
            raise ShapeError(
                f"the window ({self}) is larger than the padded image; images of shape {images} "
                "need a smaller kernel or more padding"
            )
        return counts

    def packed(self, images: Shape) -> bytes:
        """Return the window on these images as the kernels read it."""
        return b"".join(
            struct.pack("6q", size, window_count(size, *slide), *slide[:4])
            for size, slide in zip(images[2:], self, strict=True)
            if type(size) is int
        )


def _pair(name: str, value: Any, least: int) -> tuple[int, int]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    given = value if isinstance(value, tuple | list) else (value, value)
    if any(isinstance(v, bool) or not hasattr(v, "__index__") for v in given):
        raise TypeError(f"{name} must be an int or a pair of ints, got {value!r}")
    if len(given) != 2:
        raise ValueError(f"{name} must be an int or a pair (rows, columns), got {value!r}")
    rows, columns = map(operator.index, given)
    if not least <= min(rows, columns) <= max(rows, columns) <= LARGEST_OPTION:
        raise ValueError(f"{name} must be from {least} to {LARGEST_OPTION}, got {value!r}")
    return rows, columns


def patch_window(_name: str, options: Sequence[Any], ceil_mode: bool = False) -> Window:
    """Check the kernel, stride, padding and dilation of a convolution, each an int or a pair."""
    pairs = map(_pair, Slide._fields, options, (1, 1, 0, 1))
    return Window(*map(Slide._make, zip(*pairs, (ceil_mode, ceil_mode), strict=True)))


def pooling_window(name: str, options: Sequence[Any]) -> Window:
    """Check the options of a pooling window, which must always reach the image."""
    kernel, stride, padding, ceil_mode = options
    given = kernel, kernel if stride is None else stride, padding, 1
    window = patch_window(name, given, bool(ceil_mode))
    if any(slide.padding >= slide.kernel for slide in window):
        raise ValueError(f"padding must be less than the kernel, {kernel!r}, got {padding!r}")
    return window


def check_images(name: str, shape: Shape) -> None:
    if len(shape) != 4:
        hint = {2: f"; pass {name}[None, None]", 3: f"; pass {name}[None] or {name}[:, None]"}
        raise ShapeError(
            f"{name} has shape {shape}, but must have the 4 axes (N, C, H, W)"
            + hint.get(len(shape), "")
        )


def image_shape(name: str, shape: Any) -> Shape:
    """Check the option `shape` of a function that goes back to images."""
    if len(sizes := shape_option(name, shape)) != 4:
        raise ShapeError(f"{name} must be the images' 4 sizes (N, C, H, W), got {sizes}")
    return sizes


def check_same(name: str, shape: Shape, wanted: Shape, cause: str) -> None:
    if not same_shape(shape, wanted):
        raise ShapeError(f"{name} has shape {shape}, but {cause} {wanted}")


def bind_kernel(kernel: str, name: str, x: Spec, shape: Shape, *arguments: Any) -> Binding:
    """Bind a kernel that turns the one input `name` into a result of this shape."""
    spec = check_size(Spec(shape, result_dtype(name, x.dtype)))
    compute, arguments = getattr(kernels_for(spec.dtype), kernel), (*spec, *arguments)
    return spec, lambda x: compute(x, *arguments)
