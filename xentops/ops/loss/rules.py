"""The options and shape rule of cross-entropy."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

from ..._op import Spec
from ...shape import Shape, ShapeError, broadcasts_to, normalize_axes, reduce_shape, same_shape
from .._ambiguity import may_be_binary
from .._arguments import integer_option, real_option, unwrapped
from .._dtypes import INT64, DType, compute_dtype, object_hint, result_dtype
from .._rules import Described, cached, check_bias_and_where, names_errors

INPUTS = ("logits", "labels", "sample_weight", "class_weight", "bias", "where", "upstream")
REDUCTIONS = ("none", "sum", "mean", "mean_nonzero")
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


# The options as the user gave them, in the order of `LossOptions`. A bare tuple is quicker to make.
GivenOptions: TypeAlias = tuple[Any, ...]
AXIS, IGNORE_INDEX, SCALE = map(LossOptions._fields.index, ("axis", "ignore_index", "scale"))


@names_errors
def _check_options(_function: str, *given: Any) -> LossOptions:
    axis, reduction, smoothing, ignore_index, scale, softcap, z_loss, return_argmax = given
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, got {reduction!r}")
    options = LossOptions(
        integer_option("axis", axis),
        reduction,
        real_option("label_smoothing", smoothing),
        None if ignore_index is None else integer_option("ignore_index", ignore_index),
        real_option("scale", scale),
        None if softcap is None else real_option("softcap", softcap),
        real_option("z_loss", z_loss),
        bool(return_argmax),
    )
    if not 0 <= options.label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {smoothing}")
    if options.softcap is not None and not 1e-30 <= options.softcap <= 1e30:
        raise ValueError(f"softcap must be positive (1e-30 to 1e30) or None, got {softcap}")
    if options.z_loss < 0:
        raise ValueError(f"z_loss must not be negative, got {z_loss}")
    return options


cached_loss_options = cached(_check_options, typed=True)


def loss_options(function: str, given: GivenOptions, scale: Any) -> LossOptions:
    """Check the options, with `scale` in place of the given one, which may have been lazy."""
    if scale is not given[SCALE]:
        given = (*given[:SCALE], scale, *given[SCALE + 1 :])
    try:
        return cached_loss_options(function, *given)
    except TypeError:
        pass  # perhaps only an array or a tensor, which can change and so is never cached
    named = zip(LossOptions._fields, given, strict=True)
    return _check_options(function, *(unwrapped(function, *option) for option in named))


def gradient_names(function: str, wrt: Any, allowed: tuple[str, ...]) -> tuple[str, ...]:
    """Return `wrt` as a tuple of names."""
    if type(wrt) is str and wrt in allowed:
        return (wrt,)
    names = tuple(wrt) if isinstance(wrt, tuple | list) else (wrt,)
    if not names or not all(isinstance(name, str) and name in allowed for name in names):
        raise ValueError(f"{function}: wrt must be one or a tuple of {allowed}, got {wrt!r}")
    return names


class LossPlan(NamedTuple):
    """What the shapes, dtypes and options of a call decide."""

    function: str
    options: LossOptions
    wrt: tuple[str, ...]
    axis: int
    classes: Any
    row_shape: Shape
    kept_shape: Shape  # the row shape with the class axis at length 1
    dense: bool
    may_be_binary: bool  # the labels' values decide whether the call is ambiguous
    dtype: DType  # of gradients
    loss_dtype: DType
    precision: str
    kernel_options: tuple[Any, ...]
    counting: tuple[Any, ...]  # as the kernel `loss_divisor` takes it
    sums_bias: bool  # the gradient for the bias is a sum of that for the logits
    one_step: tuple[Any, ...] | None  # for the kernel `reduced_cross_entropy`, if it suits the call
    results: tuple[Spec, ...]


def _labels_are_dense(
    function: str, labels: Shape, logits: Shape, rows: Shape, kept: Shape, axis: int
) -> bool:
    # A class axis of length 1 is told from a full one by its own size, which may be symbolic.
    if len(labels) == len(logits) and (labels[axis] != 1 or logits[axis] == 1):
        if same_shape(labels, logits):
            return True
    elif same_shape(labels, kept if len(labels) == len(logits) else rows):
        return False
    fitting = [i for i in range(len(logits)) if reduce_shape(logits, (i,)) == labels]
    hint = ""
    if fitting and not function.startswith("linear"):
        hint = f"; if axis {fitting[0]} holds the classes, pass axis={fitting[0]}"
    raise ShapeError(
        f"labels has shape {labels}; for logits of shape {logits} and axis {axis}, it must be "
        f"{rows} for class indices or {logits} for dense labels{hint}"
    )


def _check_per_row(name: str, given: Described, rows: Shape, kept: Shape) -> None:
    if given is None:
        return
    shape, dtype = given
    result_dtype(name, dtype)
    target = kept if len(shape) == len(kept) else rows
    if any(size != 1 for size in shape) and not (
        len(shape) == len(target) and broadcasts_to(shape, target)
    ):
        raise ShapeError(
            f"{name} has shape {shape}; it must have one element, or broadcast to the row shape "
            f"{rows} with the same number of axes (add axes of length 1 to say which is which)"
        )


@names_errors
def loss_rule(
    function: str, described: tuple[Any, ...], options: LossOptions, wrt: tuple[str, ...]
) -> LossPlan:
    """Check a call, given the `Described` of each of `INPUTS`."""
    (shape, dtype), (label_shape, label_dtype), *optional = described
    sample_weight, class_weight, bias, where, upstream = optional
    dtype = result_dtype("logits", dtype)
    if label_dtype.kind in "OSUT":
        raise TypeError(
            f"labels has dtype {label_dtype}; turn names into class indices first, as in "
            "classes, labels = np.unique(names, return_inverse=True)"
            + object_hint("labels", label_dtype)
        )
    result_dtype("labels", label_dtype)
    (axis,) = normalize_axes(options.axis, len(shape))
    rows, kept = reduce_shape(shape, (axis,)), reduce_shape(shape, (axis,), keepdims=True)
    dense = _labels_are_dense(function, label_shape, shape, rows, kept, axis)
    if dense and options.ignore_index is not None:
        raise ValueError(
            "ignore_index needs class indices, but labels has the shape of the logits and so is "
            "dense; give those rows a sample_weight of 0 instead"
        )
    check_bias_and_where(bias, where, "logits", shape)
    _check_per_row("sample_weight", sample_weight, rows, kept)
    if options.reduction != "none" and upstream is not None:
        upstream_shape, _ = upstream
        if any(size != 1 for size in upstream_shape):
            raise ShapeError(
                f"upstream has shape {upstream_shape}; it must be a scalar unless reduction is "
                "'none'"
            )
    _check_per_row("upstream", upstream, rows, kept)
    if class_weight is not None:
        weight_shape, weight_dtype = class_weight
        result_dtype("class_weight", weight_dtype)
        if not same_shape(weight_shape, (shape[axis],)):
            raise ShapeError(
                f"class_weight has shape {weight_shape}; it must be {(shape[axis],)}, "
                "one weight per class"
            )
    if options.return_argmax and shape[axis] == 0:
        raise ValueError(f"return_argmax needs at least one class, but logits has shape {shape}")

    loss_dtype = compute_dtype(dtype)
    results = [Spec(rows if options.reduction == "none" else (), loss_dtype)]
    arguments = {"bias": bias, "sample_weight": sample_weight, "labels": (label_shape, dtype)}
    for name in wrt:
        argument = arguments.get(name, (shape, dtype))
        if argument is None:
            raise ValueError(f"wrt names {name!r}, but no {name} was given; pass one")
        if name == "labels" and not dense:
            raise ValueError(f"wrt='labels' needs dense labels of shape {shape}, not class indices")
        results.append(Spec(argument[0], dtype))
    if options.return_argmax:
        results.append(Spec(rows, INT64))
    ignored_label = options.ignore_index
    if label_dtype.kind == "u" and (ignored_label or 0) < 0:
        ignored_label = None  # labels from 2**63 become negative in the kernel, and must not match
    scale, softcap = options.scale, options.softcap or 0.0
    kernel_options = scale, options.label_smoothing, softcap, options.z_loss, ignored_label
    counting = math.prod(rows), shape[axis], ignored_label, REDUCTIONS.index(options.reduction)
    sums_bias = "bias" in wrt and "logits" in wrt and scale == 1 and dtype == loss_dtype
    in_one_step = (
        options.reduction != "none"
        and not options.return_argmax
        and (wrt in ((), ("logits",)) or (wrt == ("logits", "bias") and sums_bias))
        and (dense or label_dtype.kind in "biu")
        and (sample_weight is None or sample_weight[0] in (rows, kept))
        and (class_weight is None or (not dense and axis == len(rows)))
    )
    one_step = kernel_options, counting, axis, dense, dtype if wrt else None
    return LossPlan(
        function,
        options,
        wrt,
        axis,
        shape[axis],
        rows,
        kept,
        dense,
        dense and may_be_binary(shape, label_dtype, axis),
        dtype,
        loss_dtype,
        loss_dtype.name,
        kernel_options,
        counting,
        sums_bias,
        one_step if in_one_step else None,
        tuple(results),
    )


cached_loss_rule = cached(loss_rule)
