"""im2col and its adjoint, col2im."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy import ndarray
from numpy.typing import ArrayLike

from ..._arrays import Array
from ..._op import Op, Spec, accept
from ..._runtime import KERNELS
from ...shape import Shape
from .._arguments import sizes_of
from .._dtypes import DType
from .._rules import cached, names_errors
from .options import Pair, Window, patch_window, window_maker
from .rules import (
    Call,
    call_with_shape,
    check_image_shape,
    check_images,
    check_same,
    plan_call,
    window_counts,
)

_window = window_maker(patch_window)


def _patches_shape(images: Shape, window: Window) -> Shape:
    patch = images[1] * window.down.kernel * window.across.kernel
    return (images[0], *window_counts(images, window), patch)


@names_errors
def _im2col_rule(_function: str, shape: Shape, dtype: DType, window: Window) -> Call:
    check_images("x", shape)
    return plan_call("x", dtype, _patches_shape(shape, window), shape, window)


@names_errors
def _col2im_rule(_function: str, cols: Shape, dtype: DType, shape: Shape, window: Window) -> Call:
    check_image_shape(shape)
    check_same("cols", cols, _patches_shape(shape, window), f"im2col of {shape} with {window} has")
    return plan_call("cols", dtype, shape, shape, window)


_cached_im2col_rule = cached(_im2col_rule)
_cached_col2im_rule = cached(_col2im_rule)


def _infer_im2col(x: Any, window: Window) -> Spec:
    return _im2col_rule("im2col", x.shape, x.dtype, window).spec


def _im2col(x: Array, window: Window) -> Any:
    precision, shape, dtype, geometry = _cached_im2col_rule("im2col", x.shape, x.dtype, window)
    return KERNELS[precision].patches(x, shape, dtype, geometry, False)


def _im2col_pullback(
    inputs: Sequence[Any], _output: Any, upstream: Any, _wanted: Any, window: Window
) -> Sequence[Any]:
    return (COL2IM(upstream, shape=inputs[0].shape, window=window),)


def _infer_col2im(cols: Any, shape: Shape, window: Window) -> Spec:
    return _col2im_rule("col2im", cols.shape, cols.dtype, shape, window).spec


def _col2im(cols: Array, shape: Shape, window: Window) -> Any:
    precision, _, dtype, geometry = _cached_col2im_rule(
        "col2im", cols.shape, cols.dtype, shape, window
    )
    return KERNELS[precision].patches(cols, shape, dtype, geometry, True)


def _col2im_pullback(
    _inputs: Any, _output: Any, upstream: Any, _wanted: Any, shape: Shape, window: Window
) -> Sequence[Any]:
    return (IM2COL(upstream, window=window),)


IM2COL = Op("im2col", ("x",), _infer_im2col, _im2col, _im2col_pullback)
COL2IM = Op("col2im", ("cols",), _infer_col2im, _col2im, _col2im_pullback)


def im2col(
    x: ArrayLike, kernel: Pair, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1
) -> Any:
    """Return each window's pixels as a patch, so that a matrix product is a convolution.

    For filters `w` of shape (F, C, kh, kw), that is ``im2col(x, k) @ w.reshape(F, -1).T``.

    Parameters
    ----------
    x : array_like
        Images, of shape (N, C, H, W).
    kernel : int or pair of ints
        The window's rows and columns of taps.
    stride : int or pair of ints
        The step between windows.
    padding : int or pair of ints
        Zeros beyond each edge.
    dilation : int or pair of ints
        The step between a window's taps.

    Returns
    -------
    ndarray
        Of shape (N, Ho, Wo, C * kh * kw). A patch is ordered by channel, row and column.
        Integers give float64.

    Examples
    --------
    >>> xo.im2col(np.arange(6).reshape(1, 1, 2, 3), 2)
    array([[[[0., 1., 3., 4.],
             [1., 2., 4., 5.]]]])
    """
    window = _window("im2col", kernel, stride, padding, dilation)
    if type(x) is ndarray:
        return _im2col(x, window)
    return IM2COL(accept("im2col", "x", x), window=window)


def col2im(
    cols: ArrayLike,
    shape: Sequence[Any],
    kernel: Pair,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
) -> Any:
    """Add patches back into images: the adjoint, and so the gradient, of `im2col`.

    Parameters
    ----------
    cols : array_like
        Patches, of the shape that `im2col` returns.
    shape : tuple of ints
        The images' shape, (N, C, H, W).
    kernel, stride, padding, dilation
        As for `im2col`.

    Returns
    -------
    ndarray
        Of that shape. Where windows overlap, their values add up.

    Examples
    --------
    >>> xo.col2im(np.ones((1, 1, 2, 4)), (1, 1, 2, 3), 2)
    array([[[[1., 2., 1.],
             [1., 2., 1.]]]])
    """
    sizes, window = sizes_of("col2im", shape), _window("col2im", kernel, stride, padding, dilation)
    if type(cols) is ndarray and sizes is shape:
        return _col2im(cols, sizes, window)
    return call_with_shape(COL2IM, cols, shape=sizes, window=window)
