"""The options of cross-entropy, and what they and the shapes decide about a call."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core.dtypes import INT64, object_hint, result_dtype
from ...core.losses import REDUCTIONS, LossCall, reduction_option
from ...core.options import flag, integer_option, optional, real_within, scale_option
from ...core.specs import Spec, check_logits
from ...shape import Shape, ShapeError, normalize_axes, reduce_shape, same_shape

INPUTS = ("logits", "labels", "sample_weight", "class_weight", "bias", "where", "upstream")
GRADIENTS = ("logits", "bias", "sample_weight", "labels")


class LossOptions(NamedTuple):
    """The options that are not arrays, once checked."""

    axis: int = -1
    reduction: str = "mean"
    label_smoothing: float = 0.0
    ignore_index: int | None = None
    scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    return_argmax: bool = False


OPTIONS: dict[str, Any] = {
    "axis": integer_option,
    "reduction": reduction_option,
    "label_smoothing": real_within(0, 1, "be from 0 to 1"),
    "ignore_index": optional(integer_option),
    "scale": scale_option,
    "softcap": optional(real_within(1e-30, 1e30, "be positive (1e-30 to 1e30) or None")),
    "z_loss": real_within(0, math.inf, "not be negative"),
    "return_argmax": flag,
}


class CrossEntropyCall(LossCall):
    """A checked call, for the specs of `INPUTS`. Errors at run time name the `function`."""

    def __init__(
        self, function: str, specs: Sequence[Any], wrt: tuple[str, ...], **options: Any
    ) -> None:
        logits, labels, _, class_weight, bias, where, _ = specs
        self.options = LossOptions(**options)
        axis, reduction, smoothing, ignore_index, scale, softcap, z_loss, argmax = self.options
        shape, dtype = logits.shape, result_dtype("logits", logits.dtype)
        if labels.dtype.kind in "OSUT":
            raise TypeError(
                f"labels has dtype {labels.dtype}; turn names into class indices first, as in "
                "classes, labels = np.unique(names, return_inverse=True)"
                + object_hint("labels", labels.dtype)
            )
        result_dtype("labels", labels.dtype)
        (self.axis,) = (axis,) = normalize_axes(axis, len(shape))
        named, self.classes = dict(zip(INPUTS, specs, strict=True)), shape[axis]
        super().__init__(function, named, (shape, dtype), (axis,), {**options, "wrt": wrt})
        self.dense = self._labels_are_dense(labels.shape, shape)
        self.may_be_binary = self.dense and may_be_binary(labels, axis)
        if self.dense and ignore_index is not None:
            raise ValueError(
                "ignore_index needs class indices, but labels has the shape of the logits and so "
                "is dense; give those rows a sample_weight of 0 instead"
            )
        check_logits("logits", logits, bias, where)
        if class_weight is not None:
            result_dtype("class_weight", class_weight.dtype)
            if not same_shape(class_weight.shape, (self.classes,)):
                raise ShapeError(
                    f"class_weight has shape {class_weight.shape}; it must be {(self.classes,)}, "
                    "one weight per class"
                )
        if argmax and self.classes == 0:
            raise ValueError(
                f"return_argmax needs at least one class, but logits has shape {shape}"
            )
        if "labels" in wrt and not self.dense:
            raise ValueError(f"wrt='labels' needs dense labels of shape {shape}, not class indices")
        self.results += (Spec(self.row_shape, INT64),) * argmax
        # Labels from 2**63 become negative in the kernel, and must not match.
        if labels.dtype.kind == "u" and (ignore_index or 0) < 0:
            ignore_index = None
        self.kernel_options = scale, smoothing, softcap or 0.0, z_loss, ignore_index
        rows = math.prod(self.row_shape)
        self.counting = rows, self.classes, ignore_index, REDUCTIONS.index(reduction)

    def _labels_are_dense(self, labels: Shape, logits: Shape) -> bool:
        # A class axis of length 1 is told from a full one by its own size, which may be symbolic.
        if len(labels) == len(logits) and (labels[self.axis] != 1 or self.classes == 1):
            if same_shape(labels, logits):
                return True
        elif same_shape(labels, self.kept_shape if len(labels) == len(logits) else self.row_shape):
            return False
        fitting = [i for i in range(len(logits)) if reduce_shape(logits, (i,)) == labels]
        hint = ""
        if fitting and not self.function.startswith("linear"):
            hint = f"; if axis {fitting[0]} holds the classes, pass axis={fitting[0]}"
        raise ShapeError(
            f"labels has shape {labels}; for logits of shape {logits} and axis {self.axis}, it "
            f"must be {self.row_shape} for class indices or {logits} for dense labels{hint}"
        )


def may_be_binary(labels: Any, axis: int) -> bool:
    """Tell whether the values of such dense labels decide if a call is ambiguous."""
    return labels.dtype.kind in "biu" and (labels.ndim == 1 or labels.shape[axis:][:1] == (1,))
