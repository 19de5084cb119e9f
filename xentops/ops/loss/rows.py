"""The rows of a cross-entropy: their labels, weights and divisor, and the kernel call on them.

Rows are weighed once, so the logits may then come whole or in chunks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ..._arrays import Array
from ..._runtime import KERNELS
from .._ambiguity import binary_advice
from .._broadcast import chunk_of, sum_to_shape
from .._dtypes import FLOAT64, INT64
from .rules import LossPlan


@np.errstate(all="ignore")
def reject_labels(plan: LossPlan, labels: Array, origin: Any = 0) -> NoReturn:
    """Name the first bad index; `origin` is where `labels` starts in the user's array."""
    values = labels.astype(np.float64) if labels.dtype.kind not in "iu" else labels
    bad = ~((values >= 0) & (values < plan.classes) & (values % 1 == 0))
    ignore_index = plan.options.ignore_index
    if ignore_index is not None:
        bad &= values != ignore_index
    position = tuple(map(int, np.unravel_index(np.argmax(bad), bad.shape)))
    value = labels[position]
    position = tuple(np.add(position, origin).astype(int).tolist())
    advice = (
        f" (to skip such rows, pass ignore_index={value})" if value < 0 and value % 1 == 0 else ""
    )
    binary = f". {binary_advice(plan.function)}" if plan.classes == value == 1 else ""
    raise ValueError(
        f"{plan.function}: labels holds {value} at position "
        f"{position[0] if len(position) == 1 else position}; a class index must be a whole "
        f"number in [0, {plan.classes})"
        + (advice if ignore_index is None else f", or the ignore_index {ignore_index}")
        + binary
    )


def _as_indices(plan: LossPlan, labels: Array) -> Array:
    if labels.dtype.kind in "biu":
        return labels.astype(INT64)
    with np.errstate(invalid="ignore"):
        indices = labels.astype(INT64)
        if not np.array_equal(indices, labels):
            reject_labels(plan, labels)
    return indices


def _per_row(plan: LossPlan, values: Array) -> Array:
    """Return float64 values that broadcast to the logits."""
    values = values.astype(FLOAT64, copy=False)
    if values.ndim == len(plan.kept_shape):
        return values
    if values.size == 1:
        return values.reshape(())
    return values[(slice(None),) * plan.axis + (None,)]


class Rows:
    """Checked labels and weights. Every array per row broadcasts to the logits, but `labels`,
    which may have the row shape."""

    __slots__ = ("class_weight", "divisor", "factor", "labels", "plan", "upstream", "weights")

    def __init__(
        self,
        plan: LossPlan,
        labels: Array,
        sample_weight: Array | None,
        class_weight: Array | None,
        upstream: Array | None,
    ) -> None:
        self.plan = plan
        self.labels = labels if plan.dense or labels.dtype == INT64 else _as_indices(plan, labels)
        self.weights = None if sample_weight is None else _per_row(plan, sample_weight)
        self.class_weight = class_weight
        if class_weight is not None and (later_axes := len(plan.row_shape) - plan.axis):
            self.class_weight = class_weight.reshape(class_weight.shape + (1,) * later_axes)
        # The upstream gradient is one factor, or an array per row.
        self.factor, self.upstream = 1.0, None
        if upstream is not None and upstream.size == 1:
            self.factor = float(upstream.item())
        elif upstream is not None:
            self.upstream = _per_row(plan, upstream)

        divisor = self._divisor(class_weight)
        if divisor is None:
            reject_labels(plan, labels)
        self.divisor: float = divisor

    def _divisor(self, class_weight: Array | None) -> Any:
        """Return None for a bad label."""
        plan, weights = self.plan, self.weights
        if not plan.options.reduction.startswith("mean"):
            weights = class_weight = None
        if plan.dense and class_weight is not None:
            mass = self.label_mass().astype(FLOAT64, copy=False)
            weights = mass if weights is None else times_unless_zero(weights, mass)
            class_weight = None
        elif weights is not None and weights.shape != plan.kept_shape:
            weights = np.broadcast_to(weights, plan.kept_shape)
        labels = None if plan.dense else self.labels
        return KERNELS[plan.precision].loss_divisor(labels, weights, class_weight, plan.counting)

    @np.errstate(all="ignore")
    def label_mass(self) -> Array:
        """Return each row's weight for a sample_weight of 1, in the kept shape."""
        plan = self.plan
        mass = np.ones(plan.kept_shape, plan.loss_dtype)
        if plan.dense:
            if self.class_weight is not None:
                KERNELS[plan.precision].row_sums(
                    self.labels, self.class_weight, mass, 1 << plan.axis
                )
            return mass
        labels = self.labels.reshape(plan.kept_shape)
        if self.class_weight is not None and plan.classes:
            mass[...] = self.class_weight.reshape(-1).take(labels, mode="clip")
        if plan.options.ignore_index is not None:
            mass[labels == plan.options.ignore_index] = 0
        return mass

    def chunk(self, chunk: tuple[slice, ...]) -> Rows:
        """Return the rows in a slice of the logits, with the divisor of all."""
        return self.select(lambda array: chunk_of(array, chunk))

    def select(self, pick: Callable[[Any], Any]) -> Rows:
        """Return the rows that `pick` takes from each optional array that matches the logits."""
        part = object.__new__(Rows)
        part.plan, part.class_weight = self.plan, self.class_weight
        part.divisor, part.factor = self.divisor, self.factor
        labels = self.labels if self.plan.dense else self.labels.reshape(self.plan.kept_shape)
        part.labels, part.weights, part.upstream = map(pick, (labels, self.weights, self.upstream))
        return part

    def run(
        self,
        logits: Array,
        bias: Array | None,
        where: Array | None,
        grad: Array | None,
        grad_scale: float,
        losses: Array | None = None,
        plain_losses: Array | None = None,
        argmax: Array | None = None,
    ) -> float:
        """Return these rows' share of the reduced loss, and fill the arrays that are given.

        `grad` gets the gradient for ``scale * logits + bias`` times `grad_scale`. `losses` is for
        the reduction "none"; `plain_losses` gets the losses before their sample weights.
        """
        plan = self.plan
        return KERNELS[plan.precision].cross_entropy(
            logits,
            self.labels,
            self.weights,
            self.class_weight,
            bias,
            where,
            self.upstream,
            plan.kernel_options,
            plan.axis,
            plan.dense,
            self.divisor,
            self.factor * grad_scale,
            grad,
            losses,
            plain_losses,
            argmax,
        )

    def loss_factors(self) -> Any:
        """Return the derivative of ``sum(upstream * loss)`` by each row's weighted loss."""
        factor = self.factor / self.divisor if self.divisor else 0.0
        return np.float64(factor) if self.upstream is None else self.upstream * factor

    @np.errstate(all="ignore")
    def weight_gradient(self, plain_losses: Array, loss: float, mass: Array, shape: Any) -> Array:
        """Return the gradient for a sample_weight of `shape`; `mass` is `label_mass()`."""
        change = plain_losses.astype(FLOAT64)
        if self.plan.options.reduction == "mean":
            change -= times_unless_zero(mass, np.float64(loss))
        assert self.weights is not None
        gradient = sum_to_shape(times_unless_zero(self.loss_factors(), change), self.weights.shape)
        return gradient.reshape(shape).astype(self.plan.dtype)


@np.errstate(all="ignore")
def times_unless_zero(weight: Any, values: Any) -> Array:
    """Return ``weight * values``, where a zero weight also cancels infinity and NaN."""
    return np.where(weight == 0, 0.0, weight * values)
