"""Max and average pooling, and their gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...core.arrays import Array
from ...core.dtypes import INT64, kernels_for, result_dtype
from ...core.op import Binding, Op
from ...core.options import flag
from ...core.specs import Spec, along, check_size
from ...shape import Shape, ShapeError, at_least
from .geometry import (
    Pair,
    Window,
    bind_kernel,
    check_images,
    check_same,
    image_shape,
    pooling_window,
)

_pooling_op = partial(Op, kind="rows", layout=along(2, 3))


def _pooled_shape(images: Shape, window: Window) -> Shape:
    check_images("x", images)
    if not all(at_least(size, 1) for size in images[2:]):
        raise ShapeError(f"images of shape {images} have no pixels; H and W must be at least 1")
    return *images[:2], *window.counts(images)


def _bind_max(x: Spec, window: Window, return_indices: bool) -> Binding:
    shape, indices = _pooled_shape(x.shape, window), INT64 if return_indices else None
    spec, run = bind_kernel("max_pool", "x", x, shape, window.packed(x.shape), indices)
    return (spec, Spec(shape, INT64)) if return_indices else spec, run


def _max_pullback(
    inputs: Any, output: Any, upstream: Any, _: Any, window: Window, return_indices: bool
) -> Any:
    (x,) = inputs
    if return_indices:
        upstream = upstream[0]
    else:
        output = MAX_POOL(x, window=window, return_indices=True)
    return (None if upstream is None else MAX_POOL_GRAD(upstream, output[1], shape=x.shape),)


MAX_POOL: Op = _pooling_op(
    "max_pool2d",
    ("x",),
    _bind_max,
    _max_pullback,
    options={"window": pooling_window, "return_indices": flag},
)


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
    return MAX_POOL.call((x,), ((kernel, stride, padding, ceil_mode), return_indices))


def _bind_max_grad(dy: Spec, indices: Spec, shape: Shape) -> Binding:
    check_images("dy", dy.shape)
    check_same("indices", indices.shape, dy.shape, "dy has")
    check_same("dy", dy.shape, (*shape[:2], *dy.shape[2:]), f"N and C of the shape {shape} need")
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices has dtype {indices.dtype}; it must hold integers")
    spec = check_size(Spec(shape, result_dtype("dy", dy.dtype)))
    kernel = kernels_for(spec.dtype).max_unpool

    def run(dy: Array, indices: Array) -> Any:
        if (result := kernel(dy, indices, *spec)) is not None:
            return result
        worst = indices.argmin() if indices.min() < 0 else indices.argmax()
        position = tuple(map(int, np.unravel_index(worst, indices.shape)))
        raise ValueError(
            f"max_pool2d_grad: indices holds {indices[position]} at {position}, but images of "
            f"{shape[2]} x {shape[3]} pixels need indices in [0, {shape[2] * shape[3]})"
        )

    return spec, run


def _max_grad_pullback(inputs: Any, _output: Any, upstream: Any, _: Any, shape: Shape) -> Any:
    indices = inputs[1]
    n, c, rows, columns = indices.shape
    planes = upstream.reshape(n, c, shape[2] * shape[3])
    picked = np.take_along_axis(planes, indices.reshape(n, c, rows * columns), 2)
    return picked.reshape(indices.shape), None


MAX_POOL_GRAD = _pooling_op(
    "max_pool2d_grad",
    ("dy", "indices"),
    _bind_max_grad,
    _max_grad_pullback,
    options={"shape": image_shape},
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
    return MAX_POOL_GRAD.call((dy, indices), (shape,))


def _bind_avg(x: Spec, window: Window, count_include_pad: bool) -> Binding:
    shape = _pooled_shape(x.shape, window)
    return bind_kernel("avg_pool", "x", x, shape, window.packed(x.shape), count_include_pad, False)


def _bind_avg_grad(dy: Spec, shape: Shape, window: Window, count_include_pad: bool) -> Binding:
    check_same("dy", dy.shape, _pooled_shape(shape, window), f"pooling {shape} with {window} gives")
    return bind_kernel("avg_pool", "dy", dy, shape, window.packed(shape), count_include_pad, True)


AVG_POOL: Op = _pooling_op(
    "avg_pool2d",
    ("x",),
    _bind_avg,
    lambda inputs, y, g, wanted, **params: [AVG_POOL_GRAD(g, shape=inputs[0].shape, **params)],
    options={"window": pooling_window, "count_include_pad": flag},
)
AVG_POOL_GRAD: Op = _pooling_op(
    "avg_pool2d_grad",
    ("dy",),
    _bind_avg_grad,
    lambda inputs, y, g, wanted, shape, **params: [AVG_POOL(g, **params)],
    options={"shape": image_shape, **AVG_POOL.options},
)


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
    return AVG_POOL.call((x,), ((kernel, stride, padding, ceil_mode), count_include_pad))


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
    window = kernel, stride, padding, ceil_mode
    return AVG_POOL_GRAD.call((dy,), (shape, window, count_include_pad))
