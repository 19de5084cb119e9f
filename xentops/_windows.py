"""The arithmetic of sliding windows, for ints and symbolic sizes alike."""

from __future__ import annotations

import operator
import struct
from typing import Any, NamedTuple

from ._sizes import Size

# Keeps the kernels' products of two options, and their places within a window, from overflowing.
LARGEST_OPTION = 2**31 - 1


def window_count(
    size: Size,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    ceil_mode: bool = False,
) -> Size:
    """Return how many windows lie along an axis; below 1 if the window does not fit.

    Parameters
    ----------
    size : int or symbolic size
        The axis' length, without padding.
    kernel, stride, padding, dilation : int
        The window's taps, its step, the padding at each end and the taps' spacing.
    ceil_mode : bool
        Count a last window that hangs over the padding, unless it starts in it.

    Examples
    --------
    >>> from xentops.shape import window_count
    >>> window_count(5, 2, 2), window_count(5, 2, 2, ceil_mode=True)
    (2, 3)
    """
    # Where the last window may start, from the end of the axis. It does not depend on `size`.
    last_start = 2 * padding - (kernel - 1) * dilation - 1
    if ceil_mode:
        last_start = min(last_start + stride - 1, padding - 1)
    return (size + last_start) // stride + 1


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


def patch_window(
    kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool = False
) -> Window:
    """Check the options of a convolution's window, each an int or a pair."""
    pairs = (
        _pair("kernel", kernel, 1),
        _pair("stride", stride, 1),
        _pair("padding", padding, 0),
        _pair("dilation", dilation, 1),
        (ceil_mode, ceil_mode),
    )
    return Window(*map(Slide._make, zip(*pairs, strict=True)))


def pooling_window(kernel: Any, stride: Any, padding: Any, ceil_mode: Any) -> Window:
    """Check the options of a pooling window, which must always reach the image."""
    window = patch_window(kernel, kernel if stride is None else stride, padding, 1, bool(ceil_mode))
    if any(slide.padding >= slide.kernel for slide in window):
        raise ValueError(f"padding must be less than the kernel, {kernel!r}, got {padding!r}")
    return window


def geometry(window: Window, height: int, width: int) -> bytes:
    """Pack a window on an image as the kernels read it."""
    return b"".join(
        struct.pack("6q", size, window_count(size, *slide), *slide[:4])
        for size, slide in zip((height, width), window, strict=True)
    )
