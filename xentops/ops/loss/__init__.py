"""`cross_entropy` and `cross_entropy_and_grad`."""

from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from ...core.arrays import Array
from ...core.losses import group_gradients
from .op import CROSS_ENTROPY


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int = -1,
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
    """Return the softmax cross-entropy of `logits` against `labels`.

    A row is one slice along `axis`, and its loss is ``-sum(class_weight * t * log_softmax(z))``
    for targets t and ``z = scale * logits + bias``.

    Parameters
    ----------
    logits : array_like
        The mask of a masked array acts as `where`, and a row that is all masked has no weight.
    labels : array_like
        Class indices, one per row, or dense targets of the shape of `logits`. For a vector or a
        single class, several ones among zeros must be floats: integers look like binary labels.
    axis : int
        The class axis.
    reduction : {"mean", "sum", "none", "mean_nonzero"}
        "mean" divides by the total row weight, and "mean_nonzero" by the number of rows whose
        weight is not 0. A divisor of 0 gives 0.
    sample_weight : array_like, optional
        Multiplies each row's loss. One element, or the rank of the rows.
    class_weight : array_like, optional
        One weight per class.
    label_smoothing : float
        For s from 0 to 1, the targets are ``(1 - s) * labels + s / classes``.
    ignore_index : int, optional
        Rows with this label add nothing, whatever they hold.
    scale, bias, where
        As for `softmax`. A label outside `where` gives +inf.
    softcap : float, optional
        Replace z by ``softcap * tanh(z / softcap)``.
    z_loss : float
        Add ``z_loss * logsumexp(z)**2`` to each row's loss.
    return_argmax : bool
        Also return each row's first largest class.

    Returns
    -------
    loss : scalar or ndarray
        float32 for float32 and half-precision logits, otherwise float64.
    argmax : ndarray
        Only with `return_argmax`.

    Examples
    --------
    >>> logits = np.log([[1.0, 1.0], [1.0, 3.0]])
    >>> np.exp(-xo.cross_entropy(logits, [0, 1], reduction="none"))
    array([0.5 , 0.75])
    """
    if type(labels) is not np.ndarray and issubclass(type(labels), (int, np.integer)):
        labels = np.array(labels)
    results = CROSS_ENTROPY.call(
        (logits, labels, sample_weight, class_weight, bias, where, None),
        (axis, reduction, label_smoothing, ignore_index, scale, softcap, z_loss,
         return_argmax, False),
    )  # fmt: skip
    return results if return_argmax else results[0]


def cross_entropy_and_grad(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    wrt: str | Sequence[str] = "logits",
    upstream: ArrayLike | None = None,
    out: Array | None = None,
    axis: int = -1,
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
    """Return `cross_entropy` and its gradient, from one trip through memory.

    Parameters
    ----------
    wrt : {"logits", "bias", "sample_weight", "labels"}, or a tuple of them
        What to differentiate by. "labels" needs dense labels.
    upstream : array_like, optional
        The gradients are those of ``sum(upstream * loss)``. A scalar, or for the reduction "none"
        an array shaped like a `sample_weight`.
    out : ndarray, optional
        Receives the gradient for the logits. It may be `logits`.
    logits, labels, and the other options
        As for `cross_entropy`.

    Returns
    -------
    loss : scalar or ndarray
    grad : ndarray, or a tuple of them if `wrt` is one
        Each in the shape of its argument.
    argmax : ndarray
        Only with `return_argmax`.

    Examples
    --------
    >>> loss, grad = xo.cross_entropy_and_grad(np.log([[1.0, 3.0]]), [1])
    >>> grad
    array([[ 0.25, -0.25]])
    """
    if type(labels) is not np.ndarray and issubclass(type(labels), (int, np.integer)):
        labels = np.array(labels)
    results = CROSS_ENTROPY.call(
        (logits, labels, sample_weight, class_weight, bias, where, upstream),
        (axis, reduction, label_smoothing, ignore_index, scale, softcap, z_loss,
         return_argmax, wrt),
        out,
    )  # fmt: skip
    return results if type(wrt) is str else group_gradients(results, wrt)
