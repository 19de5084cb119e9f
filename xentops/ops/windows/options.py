"""A window's options, and their checks."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from .._rules import cached, names_errors

Pair: TypeAlias = int | tuple[int, int] | list[int]
_SIMPLE = frozenset({int, bool, type(None)})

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
