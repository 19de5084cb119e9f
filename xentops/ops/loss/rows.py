"""The rows of a cross-entropy: their labels and masses, and the kernel call on them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.broadcast import chunk_of, row_chunks
from ...core.dtypes import INT64
from ...core.losses import Rows, times_unless_zero
from . import gradients
from .calls import CrossEntropyCall
from .labels import as_indices, reject_labels


class LabelledRows(Rows):
    """Rows with checked labels. Every array here broadcasts to the logits."""

    call: CrossEntropyCall
    sliced = (*Rows.sliced, "labels")

    def __init__(self, call: CrossEntropyCall, given: Mapping[str, Any]) -> None:
        labels, self.class_weight = given["labels"], given["class_weight"]
        if not call.dense:
            labels = labels if labels.dtype == INT64 else as_indices(call, labels)
        self.labels = labels if call.dense else labels.reshape(call.kept_shape)
        if self.class_weight is not None and (later_axes := len(call.row_shape) - call.axis):
            self.class_weight = self.class_weight.reshape(-1, *[1] * later_axes)
        super().__init__(call, given)

    def count(self) -> float:
        """The pass that checks class indices also weighs them."""
        call, weights = self.call, self.weights
        if call.dense:
            return super().count()
        if weights is not None and weights.shape != call.kept_shape:
            weights = np.broadcast_to(weights, call.kept_shape)
        scanned = self.labels, weights, self.given["class_weight"]
        if (divisor := call.kernels.loss_divisor(*scanned, call.counting)) is None:
            reject_labels(call, self.given["labels"])
        return divisor

    @np.errstate(all="ignore")
    def mass(self) -> Array | None:
        call, ignore_index = self.call, self.call.options.ignore_index
        if self.class_weight is None:
            return None if ignore_index is None else self.labels != ignore_index
        mass = np.ones(call.kept_shape, call.loss_dtype)
        if call.dense:
            call.kernels.row_sums(self.labels, self.class_weight, mass, 1 << call.axis)
        elif call.classes:
            mass[...] = self.class_weight.reshape(-1).take(self.labels, mode="clip")
        if ignore_index is not None:
            mass[self.labels == ignore_index] = 0
        return mass

    def divisor_slope(self, name: str) -> Any:
        if name != "labels" or self.class_weight is None:
            return super().divisor_slope(name)
        weights, where = (1.0 if x is None else x for x in (self.weights, self.given["where"]))
        return np.broadcast_to(weights * self.class_weight * where, self.labels.shape)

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

        `grad` gets the gradient for ``scale * logits + bias`` times `grad_scale`.
        """
        call = self.call
        inputs = logits, self.labels, self.weights, self.class_weight, bias, where, self.upstream
        settings = call.kernel_options, call.axis, call.dense, self.divisor
        return call.kernels.cross_entropy(
            *inputs, *settings, self.factor * grad_scale, grad, losses, plain_losses, argmax
        )

    @np.errstate(all="ignore")
    def label_gradient(self, logits: Array, bias: Array | None, where: Array | None) -> Array:
        call = self.call
        kernels, options = call.kernels, call.options
        # Class weights make a mean's divisor depend on the labels.
        through_divisor = options.reduction == "mean" and self.class_weight is not None
        offset = self.run(logits, bias, where, None, 1.0) if through_divisor else 0.0
        gradient = kernels.new_like(logits, call.dtype)
        for chunk in row_chunks(logits, call.axis, gradients.CHUNK):
            part, inside = self.select(partial(chunk_of, chunk=chunk)), chunk_of(where, chunk)
            inputs = logits[chunk], chunk_of(bias, chunk), inside, None
            settings = call.loss_dtype, 1 << call.axis, options.scale, True, options.softcap or 0.0
            change = kernels.softmax(*inputs, *settings)
            if options.label_smoothing == 1:
                change.fill(0)
            change *= options.label_smoothing - 1
            change -= offset
            factors = part.loss_factors()
            if part.weights is not None:
                factors = times_unless_zero(part.weights, factors)
            for factor in (factors, self.class_weight, inside):
                if factor is not None:
                    change *= factor.astype(call.loss_dtype)
                    if not factor.all():
                        np.copyto(change, 0, where=factor == 0)
            gradient[chunk] = change
        return gradient
