"""The rows of a cross-entropy: their labels, weights and divisor, and the kernel call on them.

Rows are weighed once, so the logits may then come whole or in chunks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.broadcast import chunk_of, sum_to_shape
from ...core.dtypes import FLOAT64, INT64
from ...core.results import deliver
from .calls import LossCall
from .labels import as_indices, reject_labels


def _per_row(call: LossCall, values: Array) -> Array:
    """Return float64 values that broadcast to the logits."""
    values = values.astype(FLOAT64, copy=False)
    if values.ndim == len(call.kept_shape):
        return values
    if values.size == 1:
        return values.reshape(())
    return values[(slice(None),) * call.axis + (None,)]


class Rows:
    """Checked labels and weights. Every array per row broadcasts to the logits, but `labels`,
    which may have the row shape."""

    __slots__ = ("call", "class_weight", "divisor", "factor", "labels", "upstream", "weights")

    def __init__(
        self,
        call: LossCall,
        labels: Array,
        sample_weight: Array | None,
        class_weight: Array | None,
        upstream: Array | None,
    ) -> None:
        self.call = call
        self.labels = labels if call.dense or labels.dtype == INT64 else as_indices(call, labels)
        self.weights = None if sample_weight is None else _per_row(call, sample_weight)
        self.class_weight = class_weight
        if class_weight is not None and (later_axes := len(call.row_shape) - call.axis):
            self.class_weight = class_weight.reshape(class_weight.shape + (1,) * later_axes)
        # The upstream gradient is one factor, or an array per row.
        self.factor, self.upstream = 1.0, None
        if upstream is not None and upstream.size == 1:
            self.factor = float(upstream.item())
        elif upstream is not None:
            self.upstream = _per_row(call, upstream)

        divisor = self._divisor(class_weight)
        if divisor is None:
            reject_labels(call, labels)
        self.divisor: float = divisor

    def _divisor(self, class_weight: Array | None) -> Any:
        """Return None for a bad label."""
        call, weights = self.call, self.weights
        if not call.options.reduction.startswith("mean"):
            weights = class_weight = None
        if call.dense and class_weight is not None:
            mass = self.label_mass().astype(FLOAT64, copy=False)
            weights = mass if weights is None else times_unless_zero(weights, mass)
            class_weight = None
        elif weights is not None and weights.shape != call.kept_shape:
            weights = np.broadcast_to(weights, call.kept_shape)
        labels = None if call.dense else self.labels
        return call.kernels.loss_divisor(labels, weights, class_weight, call.counting)

    @np.errstate(all="ignore")
    def label_mass(self) -> Array:
        """Return each row's weight for a sample_weight of 1, in the kept shape."""
        call = self.call
        mass = np.ones(call.kept_shape, call.loss_dtype)
        if call.dense:
            if self.class_weight is not None:
                call.kernels.row_sums(self.labels, self.class_weight, mass, 1 << call.axis)
            return mass
        labels = self.labels.reshape(call.kept_shape)
        if self.class_weight is not None and call.classes:
            mass[...] = self.class_weight.reshape(-1).take(labels, mode="clip")
        if call.options.ignore_index is not None:
            mass[labels == call.options.ignore_index] = 0
        return mass

    def chunk(self, chunk: tuple[slice, ...]) -> Rows:
        """Return the rows in a slice of the logits, with the divisor of all."""
        return self.select(lambda array: chunk_of(array, chunk))

    def select(self, pick: Callable[[Any], Any]) -> Rows:
        """Return the rows that `pick` takes from each optional array that matches the logits."""
        part = object.__new__(Rows)
        part.call, part.class_weight = self.call, self.class_weight
        part.divisor, part.factor = self.divisor, self.factor
        labels = self.labels if self.call.dense else self.labels.reshape(self.call.kept_shape)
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
        call = self.call
        return call.kernels.cross_entropy(
            logits,
            self.labels,
            self.weights,
            self.class_weight,
            bias,
            where,
            self.upstream,
            call.kernel_options,
            call.axis,
            call.dense,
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


class RowResults:
    """The arrays that `Rows.run` fills for a call, and the call's results from them."""

    def __init__(self, rows: Rows, allocate: Callable[..., Array]) -> None:
        call, self.rows = rows.call, rows
        self.mass = rows.label_mass() if "sample_weight" in call.wrt else None
        wanted = call.options.reduction == "none", self.mass is not None, call.options.return_argmax
        dtypes = call.loss_dtype, call.loss_dtype, INT64
        self.arrays: list[Any] = [
            allocate(call.row_shape, dtype) if needed else None
            for needed, dtype in zip(wanted, dtypes, strict=True)
        ]

    def results(
        self, loss: float, gradients: dict[str, Any], wrt: tuple[str, ...], out: Any = None
    ) -> tuple[Any, ...]:
        call, (losses, _, argmax) = self.rows.call, self.arrays
        if self.mass is not None:
            gradients["sample_weight"] = self._weight_gradient(loss)
        arrays = [gradients[name] for name in wrt] + [argmax] * (argmax is not None)
        first = call.loss_dtype.type(loss) if losses is None else deliver(losses, None)
        return first, *[x if x is out else deliver(x, None) for x in arrays]

    @np.errstate(all="ignore")
    def _weight_gradient(self, loss: float) -> Array:
        rows, call = self.rows, self.rows.call
        change = self.arrays[1].astype(FLOAT64).reshape(call.kept_shape)
        if call.options.reduction == "mean":
            change -= times_unless_zero(self.mass, np.float64(loss))
        assert rows.weights is not None
        gradient = sum_to_shape(times_unless_zero(rows.loss_factors(), change), rows.weights.shape)
        return gradient.reshape(call.results[1 + call.wrt.index("sample_weight")].shape).astype(
            call.dtype
        )


@np.errstate(all="ignore")
def times_unless_zero(weight: Any, values: Any) -> Array:
    """Return ``weight * values``, where a zero weight also cancels infinity and NaN."""
    return np.where(weight == 0, 0.0, weight * values)
