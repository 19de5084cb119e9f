"""Cross-entropy of a linear layer's logits, which are never all held."""

from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from ...core.arrays import is_sparse
from ...core.intake import naming
from ...core.losses import group_gradients
from ...runtime.takeover import backend_of
from ..sparse import pack
from .op import LINEAR_CROSS_ENTROPY

_BOTH = ("x", "w")


def _sparse_box(function: str, x: Any, *others: Any) -> Any:
    """Return the box for a sparse x, or None. Lazy code must not see later changes to it."""
    if not is_sparse(x):
        return getattr(x, "sparse_box", None)
    with naming(function):  # as a scalar, since `call` tells arrays' dtypes apart only by kind
        return pack(x, np.copy if backend_of(*others) else np.asarray)[()]


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: str = "mean",
    sample_weight: ArrayLike | None = None,
    class_weight: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_argmax: bool = False,
) -> Any:
    """Return ``cross_entropy(x @ w.T, labels, ...)`` without holding all the logits.

    The logits are made and used in chunks of rows, within 128 MiB. Rows that are ignored or have
    zero weight are not multiplied.

    Parameters
    ----------
    x : array_like, shape (..., D), or a SciPy sparse matrix
        The features of each row.
    w : array_like, shape (C, D)
        One row of weights per class. Pass a (D, C) matrix as ``w.T``, which costs nothing. Half
        precision is converted block by block.
    labels : array_like
        Class indices of shape (...), or dense targets of shape (..., C).
    bias : array_like, optional
        Added to the logits after `scale`; usually of shape (C,).
    reduction, sample_weight, and the other options
        As for `cross_entropy`, with the classes last.

    Returns
    -------
    loss : scalar or ndarray
        float32 if ``x @ w.T`` is float32 or half precision, otherwise float64.
    argmax : ndarray
        Only with `return_argmax`.

    Examples
    --------
    >>> x, w = np.eye(2), np.log([[1.0, 1.0], [1.0, 3.0]])
    >>> np.exp(-xo.linear_cross_entropy(x, w, [0, 1], reduction="none"))
    array([0.5 , 0.75])
    """
    others = w, labels, sample_weight, class_weight, bias, where, None
    box = None if type(x) is np.ndarray else _sparse_box("linear_cross_entropy", x, scale, *others)
    results = LINEAR_CROSS_ENTROPY.call(
        (x if box is None else box, *others),
        (
            -1,
            reduction,
            label_smoothing,
            ignore_index,
            scale,
            softcap,
            z_loss,
            return_argmax,
            False,
        ),
    )
    return results if return_argmax else results[0]


def linear_cross_entropy_and_grad(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    wrt: str | Sequence[str] = _BOTH,
    upstream: ArrayLike | None = None,
    reduction: str = "mean",
    sample_weight: ArrayLike | None = None,
    class_weight: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_argmax: bool = False,
) -> tuple[Any, ...]:
    """Return `linear_cross_entropy` and its gradients, from one product each.

    Parameters
    ----------
    wrt : {"x", "w", "bias", "sample_weight"}, or a tuple of them
        What to differentiate by. A sparse `x` has no gradient: by default, None takes its place.
    upstream : array_like, optional
        The gradients are those of ``sum(upstream * loss)``. A scalar, or for the reduction "none"
        an array shaped like a `sample_weight`.
    x, w, labels, and the other options
        As for `linear_cross_entropy`.

    Returns
    -------
    loss : scalar or ndarray
    grad : ndarray, or a tuple of them if `wrt` is one
        Each in the shape of its argument. Those for floating `x` and `w` keep their dtype.
    argmax : ndarray
        Only with `return_argmax`.

    Examples
    --------
    >>> loss, (dx, dw) = xo.linear_cross_entropy_and_grad([[1.0, 2.0]], np.zeros((2, 2)), [1])
    >>> dw
    array([[ 0.5,  1. ],
           [-0.5, -1. ]])
    """
    others = w, labels, sample_weight, class_weight, bias, where, upstream
    options = -1, reduction, label_smoothing, ignore_index, scale, softcap, z_loss, return_argmax
    function = "linear_cross_entropy_and_grad"
    if type(x) is not np.ndarray and (box := _sparse_box(function, x, scale, *others)) is not None:
        x = box
        if wrt is _BOTH:
            loss, dw, *argmax = LINEAR_CROSS_ENTROPY.call((x, *others), (*options, "w"))
            return loss, (None, dw), *argmax
    return group_gradients(LINEAR_CROSS_ENTROPY.call((x, *others), (*options, wrt)), wrt)
