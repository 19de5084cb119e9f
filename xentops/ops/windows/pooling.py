"""Max and average pooling, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from ..._arrays import Array
from ..._op import Op, Spec, accept
from ..._runtime import KERNELS
from ...shape import Shape, ShapeError, at_least
from .._ambiguity import check_order
from .._arguments import sizes_of
from .._dtypes import INT64, DType
from .._rules import cached, names_errors
from .options import Pair, Window, pooling_window, window_maker
from .rules import (
    Call,
    call_with_shape,
    check_image_shape,
    check_images,
    check_same,
    plan_call,
    window_counts,
)

_window = window_maker(pooling_window)


def _pooled_shape(images: Shape, window: Window) -> Shape:
    if not all(at_least(size, 1) for size in images[2:]):
        raise ShapeError(f"images of shape {images} have no pixels; H and W must be at least 1")
    return (*images[:2], *window_counts(images, window))


@names_errors
def _pool_rule(_function: str, shape: Shape, dtype: DType, window: Window) -> Call:
    check_images("x", shape)
    return plan_call("x", dtype, _pooled_shape(shape, window), shape, window)


_cached_pool_rule = cached(_pool_rule)


def _infer_max(x: Any, window: Window, return_indices: bool) -> Any:
    spec = _pool_rule("max_pool2d", x.shape, x.dtype, window).spec
    return (spec, Spec(spec.shape, INT64)) if return_indices else spec


def _max_pool(x: Array, window: Window, return_indices: bool) -> Any:
    precision, shape, dtype, geometry = _cached_pool_rule("max_pool2d", x.shape, x.dtype, window)
    return KERNELS[precision].max_pool(x, shape, dtype, geometry, INT64 if return_indices else None)


def _max_pullback(
    inputs: Sequence[Any], output: Any, upstream: Any, _: Any, window: Window, return_indices: bool
) -> Sequence[Any]:
    (x,) = inputs
    if return_indices:
        upstream = upstream[0]
    else:
        output = MAX_POOL(x, window=window, return_indices=True)
    return (None if upstream is None else MAX_POOL_GRAD(upstream, output[1], shape=x.shape),)


MAX_POOL = Op("max_pool2d", ("x",), _infer_max, _max_pool, _max_pullback)


def max_pool2d(
    x: ArrayLike,
    kernel: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    *,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Return the maximum of each window. A window that holds NaN gives NaN.

    Parameters
    ----------
    x : array_like
        Images, of shape (N, C, H, W).
    kernel : int or pair of ints
        The window's rows and columns.
    stride : int or pair of ints, optional
        The step between windows; the kernel if left out.
    padding : int or pair of ints
        How far windows reach beyond each edge. Less than the kernel.
    ceil_mode : bool
        Keep a last window that hangs over the padding, unless it starts in it.
    return_indices : bool
        Also return where each maximum lies, for `max_pool2d_grad`.

    Returns
    -------
    y : ndarray
        Of shape (N, C, Ho, Wo), in the memory order of `x`. Integers give float64.
    indices : ndarray of int64
        ``h * W + w`` of each window's first maximum, if asked for.

    Examples
    --------
    >>> x = np.array([[[[1.0, 2.0, 5.0, 5.0], [4.0, 3.0, 0.0, 1.0]]]])
    >>> xo.max_pool2d(x, 2, return_indices=True)
    (array([[[[4., 5.]]]]), array([[[[4, 2]]]]))
    """
    window = _window("max_pool2d", kernel, stride, padding, ceil_mode)
    if type(x) is ndarray:
        return _max_pool(x, window, return_indices)
    x = accept("max_pool2d", "x", x)
    return MAX_POOL(x, window=window, return_indices=bool(return_indices))


@names_errors
def _max_grad_rule(
    _function: str, dy: Shape, dtype: DType, indices: Shape, index_dtype: DType, shape: Shape
) -> Call:
    check_images("dy", dy)
    check_image_shape(shape)
    check_same("indices", indices, dy, "dy has")
    check_same("dy", dy, (*shape[:2], *dy[2:]), f"N and C of the shape {shape} need")
    if index_dtype.kind not in "iu":
        raise TypeError(f"indices has dtype {index_dtype}; it must hold integers")
    return plan_call("dy", dtype, shape)


_cached_max_grad_rule = cached(_max_grad_rule)


def _infer_max_grad(dy: Any, indices: Any, shape: Shape) -> Spec:
    given = dy.shape, dy.dtype, indices.shape, indices.dtype
    return _max_grad_rule("max_pool2d_grad", *given, shape).spec


def _max_pool_grad(dy: Array, indices: Array, shape: Shape) -> Any:
    precision, _, dtype, _ = _cached_max_grad_rule(
        "max_pool2d_grad", dy.shape, dy.dtype, indices.shape, indices.dtype, shape
    )
    result = KERNELS[precision].max_unpool(dy, indices, shape, dtype)
    if result is None:
        pixels = shape[2] * shape[3]
        worst = indices.argmin() if indices.min() < 0 else indices.argmax()
        position = tuple(map(int, np.unravel_index(worst, indices.shape)))
        raise ValueError(
            f"max_pool2d_grad: indices holds {indices[position]} at {position}, but images of "
            f"{shape[2]} x {shape[3]} pixels need indices in [0, {pixels})"
        )
    return result


def _max_grad_pullback(
    inputs: Sequence[Any], _output: Any, upstream: Any, _wanted: Any, shape: Shape
) -> Sequence[Any]:
    indices = inputs[1]
    n, c, rows, columns = indices.shape
    planes = upstream.reshape(n, c, shape[2] * shape[3])
    picked = np.take_along_axis(planes, indices.reshape(n, c, rows * columns), 2)
    return picked.reshape(indices.shape), None


MAX_POOL_GRAD = Op(
    "max_pool2d_grad", ("dy", "indices"), _infer_max_grad, _max_pool_grad, _max_grad_pullback
)


def max_pool2d_grad(dy: ArrayLike, indices: ArrayLike, shape: Sequence[Any]) -> Any:
    """Return the gradient for the input of `max_pool2d`: each dy, added at its index.

    Parameters
    ----------
    dy : array_like
        The gradient for the pooled images.
    indices : array_like of int
        As `max_pool2d` returned them. One outside [0, H * W) is a ValueError.
    shape : tuple of ints
        The shape of the input, (N, C, H, W).

    Returns
    -------
    ndarray
        Of that shape, in the dtype and memory order of `dy`.

    Examples
    --------
    >>> xo.max_pool2d_grad([[[[1.0, 2.0]]]], [[[[4, 2]]]], (1, 1, 2, 4))
    array([[[[0., 0., 2., 0.],
             [1., 0., 0., 0.]]]])
    """
    sizes = sizes_of("max_pool2d_grad", shape)
    if type(dy) is type(indices) is ndarray and sizes is shape:
        return _max_pool_grad(dy, indices, sizes)
    check_order("max_pool2d_grad", {"dy": dy, "indices": indices})
    return call_with_shape(MAX_POOL_GRAD, dy, indices, shape=sizes)


def _infer_avg(x: Any, window: Window, count_include_pad: bool) -> Spec:
    return _pool_rule("avg_pool2d", x.shape, x.dtype, window).spec


def _avg_pool(x: Array, window: Window, count_include_pad: bool) -> Any:
    precision, shape, dtype, geometry = _cached_pool_rule("avg_pool2d", x.shape, x.dtype, window)
    return KERNELS[precision].avg_pool(x, shape, dtype, geometry, count_include_pad, False)


def _avg_pullback(
    inputs: Sequence[Any], _output: Any, upstream: Any, _wanted: Any, **options: Any
) -> Sequence[Any]:
    return (AVG_POOL_GRAD(upstream, shape=inputs[0].shape, **options),)


AVG_POOL = Op("avg_pool2d", ("x",), _infer_avg, _avg_pool, _avg_pullback)


def avg_pool2d(
    x: ArrayLike,
    kernel: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """Return the mean of each window.

    Parameters
    ----------
    x, kernel, stride, padding, ceil_mode
        As for `max_pool2d`.
    count_include_pad : bool
        Count the padding as zeros. What `ceil_mode` hangs over the padding never counts.

    Returns
    -------
    ndarray
        Of shape (N, C, Ho, Wo), in the memory order of `x`. Integers give float64.

    Examples
    --------
    >>> xo.avg_pool2d(np.arange(8).reshape(1, 1, 2, 4), 2)
    array([[[[2.5, 4.5]]]])
    """
    window = _window("avg_pool2d", kernel, stride, padding, ceil_mode)
    if type(x) is ndarray:
        return _avg_pool(x, window, count_include_pad)
    x = accept("avg_pool2d", "x", x)
    return AVG_POOL(x, window=window, count_include_pad=bool(count_include_pad))


@names_errors
def _avg_grad_rule(_function: str, dy: Shape, dtype: DType, shape: Shape, window: Window) -> Call:
    check_image_shape(shape)
    check_same("dy", dy, _pooled_shape(shape, window), f"pooling {shape} with {window} gives")
    return plan_call("dy", dtype, shape, shape, window)


_cached_avg_grad_rule = cached(_avg_grad_rule)


def _infer_avg_grad(dy: Any, shape: Shape, window: Window, count_include_pad: bool) -> Spec:
    return _avg_grad_rule("avg_pool2d_grad", dy.shape, dy.dtype, shape, window).spec


def _avg_pool_grad(dy: Array, shape: Shape, window: Window, count_include_pad: bool) -> Any:
    precision, _, dtype, geometry = _cached_avg_grad_rule(
        "avg_pool2d_grad", dy.shape, dy.dtype, shape, window
    )
    return KERNELS[precision].avg_pool(dy, shape, dtype, geometry, count_include_pad, True)


def _avg_grad_pullback(
    _inputs: Any, _output: Any, upstream: Any, _wanted: Any, shape: Shape, **options: Any
) -> Sequence[Any]:
    return (AVG_POOL(upstream, **options),)


AVG_POOL_GRAD = Op("avg_pool2d_grad", ("dy",), _infer_avg_grad, _avg_pool_grad, _avg_grad_pullback)


def avg_pool2d_grad(
    dy: ArrayLike,
    shape: Sequence[Any],
    kernel: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """Return the gradient for the input of `avg_pool2d`: each dy, shared out over its window.

    Parameters
    ----------
    dy : array_like
        The gradient for the pooled images.
    shape : tuple of ints
        The shape of the input, (N, C, H, W).
    kernel, stride, padding, ceil_mode, count_include_pad
        As given to `avg_pool2d`.

    Returns
    -------
    ndarray
        Of that shape, in the dtype and memory order of `dy`.

    Examples
    --------
    >>> xo.avg_pool2d_grad([[[[4.0, 8.0]]]], (1, 1, 2, 4), 2)
    array([[[[1., 1., 2., 2.],
             [1., 1., 2., 2.]]]])
    """
    name = "avg_pool2d_grad"
    sizes, window = sizes_of(name, shape), _window(name, kernel, stride, padding, ceil_mode)
    if type(dy) is ndarray and sizes is shape:
        return _avg_pool_grad(dy, sizes, window, count_include_pad)
    return call_with_shape(
        AVG_POOL_GRAD, dy, shape=sizes, window=window, count_include_pad=bool(count_include_pad)
    )
