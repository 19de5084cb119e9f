"""im2col and its adjoint, col2im."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from ...core.op import Binding, Op
from ...core.specs import Spec, along
from ...shape import Shape
from .geometry import Pair, Window, bind_kernel, check_images, check_same, image_shape, patch_window


def _patches_shape(images: Shape, window: Window) -> Shape:
    return images[0], *window.counts(images), images[1] * window.down.kernel * window.across.kernel


def _bind_im2col(x: Spec, window: Window) -> Binding:
    check_images("x", x.shape)
    shape = _patches_shape(x.shape, window)
    return bind_kernel("patches", "x", x, shape, window.packed(x.shape), False)


def _bind_col2im(cols: Spec, shape: Shape, window: Window) -> Binding:
    cause = f"im2col of {shape} with {window} has"
    check_same("cols", cols.shape, _patches_shape(shape, window), cause)
    return bind_kernel("patches", "cols", cols, shape, window.packed(shape), True)


IM2COL: Op = Op(
    "im2col",
    ("x",),
    _bind_im2col,
    lambda inputs, y, g, wanted, window: [COL2IM(g, shape=inputs[0].shape, window=window)],
    kind="rows",
    layout=along(1, 2, 3),
    options={"window": patch_window},
)
COL2IM: Op = Op(
    "col2im",
    ("cols",),
    _bind_col2im,
    lambda inputs, y, g, wanted, shape, window: [IM2COL(g, window=window)],
    kind="rows",
    layout=along(1, 2, 3),
    options={"shape": image_shape, "window": patch_window},
)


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
    return IM2COL.call((x,), ((kernel, stride, padding, dilation),))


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
    return COL2IM.call((cols,), (shape, (kernel, stride, padding, dilation)))
