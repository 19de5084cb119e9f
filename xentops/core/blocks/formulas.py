"""The softmax family and the loss, as steps on one row. They keep the kernels' digits."""

import math
from collections.abc import Sequence

import numpy as np

from .program import Value, apply

Axes = Sequence[int]


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    dtype = next(x.dtype for x in (a, b, condition) if isinstance(x, Value))
    if dtype.char in "fd":
        condition = condition.astype(dtype)
    return apply("where", condition, a, b)


def times(a: Value, b: Value | float) -> Value:
    """Return a * b, where a zero also cancels infinity and NaN."""
    return apply("strong_multiply", a, b)


def _tail(x: Value) -> Value:
    return apply("tail", x.args[0] if x.step.op == "negative" else x)


def sigmoid(x: Value) -> Value:
    return apply("sigmoid_from", x, _tail(x))


def softplus(x: Value) -> Value:
    return apply("softplus_from", x, apply("log1p", _tail(x)))


def logits(x: Value, bias: Value | None, mask: Value | None, scale: float) -> Value:
    z = x if scale == 1 else x * scale
    z = z if bias is None else z + bias.astype(x.dtype)
    return z if mask is None else where(mask, z, -math.inf)


def _exponentials(z: Value, axes: Axes) -> tuple[Value, Value, Value, Value]:
    """Return the maximum, exp(z - maximum), its sum, and that sum less 1 without cancellation."""
    largest = z.max(axes)
    terms = apply("exp", z - largest)
    total = terms.sum(axes)
    return largest, terms, total, where(total < 2, terms.fold("sum_below_one", axes), total - 1)


def _within_rows(mask: Value | None, ndim: int, axes: Axes) -> Value | None:
    """Return the mask unless it keeps or drops whole rows, which then need no masked logits."""
    return mask if mask is not None and any(mask.padded(ndim).shape[i] > 1 for i in axes) else None


def softmax(x: Value, bias: Value | None, mask: Value | None, axes: Axes, scale: float) -> Value:
    inner = _within_rows(mask, x.ndim, axes)
    _, terms, total, _ = _exponentials(logits(x, bias, inner, scale), axes)
    if mask is None:
        return terms * (1 / total)
    if inner is None:
        return apply("weighted", where(mask, 1 / total, 0), terms)
    return where(mask, terms * (1 / total), 0)


def log_softmax(
    x: Value, bias: Value | None, mask: Value | None, axes: Axes, scale: float
) -> Value:
    z = logits(x, bias, _within_rows(mask, x.ndim, axes), scale)
    largest, _, _, rest = _exponentials(z, axes)
    result = z - largest - apply("log1p", rest)
    return result if mask is None else where(mask, result, -math.inf)


def logsumexp(x: Value, bias: Value | None, mask: Value | None, axes: Axes, scale: float) -> Value:
    largest, _, _, rest = _exponentials(logits(x, bias, mask, scale), axes)
    return where((largest - largest).equal(0), largest + apply("log1p", rest), largest)


def softmax_grad(y: Value, dy: Value, axes: Axes) -> Value:
    return times(y, dy - times(y, dy).sum(axes))


def log_softmax_grad(y: Value, dy: Value, axes: Axes) -> Value:
    present = y.not_equal(-math.inf)
    dy = where(present, dy, 0)
    total = dy.sum(axes)
    near_zero = dy - total - times(total, apply("expm1", y))
    return where(y > -0.5, near_zero, where(present, dy - times(total, apply("exp", y)), 0))


def cross_entropy(
    z: Value,
    labels: Value,
    weights: Value | None,
    class_weight: Value | None,
    factor: Value | float,
    axis: int,
    dense: bool,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
) -> tuple[Value, Value]:
    """Return the weighted loss, and the gradient for `z` of `factor` times that.

    All inputs broadcast to `z`. A bad label or a loss that is not finite is refused, which leaves
    the message and the conventions for such rows to the kernel.
    """
    program, axes, classes = z.program, [axis], z.shape[axis]
    largest, terms, total, rest = _exponentials(z, axes)
    if dense:
        targets = labels.astype(z.dtype)
    else:
        # Only float64 tells every index from what is not one, or from a large `ignore_index`.
        exact = labels.dtype.kind in "biu" and ignore_index is None
        labels = labels.astype(z.dtype if exact else np.dtype(np.float64))
        along = [classes if i == axis else 1 for i in range(z.ndim)]
        names = program.constant(np.arange(classes).reshape(along), labels.dtype)
        targets = labels.equal(names).astype(z.dtype)
        unknown = targets.sum(axes).equal(0)
        if ignore_index is not None:
            counted = labels.not_equal(ignore_index).astype(z.dtype)
            unknown = unknown * counted
            weights = counted if weights is None else times(weights, counted)
        program.refuse(unknown)
    share = apply("strong_divide", factor if weights is None else times(weights, factor), total)
    if dense or label_smoothing or class_weight is not None:
        if label_smoothing:
            targets = targets * (1 - label_smoothing) + label_smoothing / classes
        targets = targets if class_weight is None else targets * class_weight
        mass = targets.sum(axes)
        loss = times(targets, largest - z).sum(axes) + mass * apply("log1p", rest)
        change = terms * mass - targets - targets * rest
    else:
        gap = largest - times(targets, z).sum(axes)
        loss = gap + apply("log1p", rest)
        change = where(targets, apply("expm1", -gap) - rest, terms)
    loss = loss if weights is None else times(weights, loss)
    program.refuse(loss - loss)
    return loss, times(change, share)


def binary_loss(
    z: Value, labels: Value, pos_weight: Value | None, smoothing: float
) -> tuple[Value, Value]:
    """Return the binary loss and its gradient for `z`, each as its asymptote plus a tail."""
    targets = labels * (1 - smoothing) + smoothing / 2 if smoothing else labels
    is_positive, tail = z >= 0, _tail(z)
    limit, rest = is_positive - targets, apply("log1p", tail)
    slope = apply("sigmoid_from", -1.0, tail) * where(is_positive, -1.0, 1.0)
    if pos_weight is not None:
        mass = targets * pos_weight + (1 - targets)
        limit, rest, slope = limit * where(is_positive, 1, pos_weight), rest * mass, slope * mass
    return times(limit, z) + rest, limit + slope
