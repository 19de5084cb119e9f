"""Check a chain's arguments, and run the kernel on them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from ...core.arrays import Array
from ...core.dtypes import FLOAT64, INT64, compute_dtype, result_dtype
from ...core.op import Binding
from ...core.specs import Dims, Spec, check_broadcast, check_size, last_dims
from ...runtime.settings import KERNELS
from ...shape import ShapeError, at_least, same_shape

# What a walk returns after the scores. Gradients are marginals times an upstream, with the pairs
# summed over the sequences.
Walk: TypeAlias = Literal["scores", "marginals", "gradients", "messages", "path"]


def result_specs(kind: Walk, emissions: Any) -> tuple[Spec, ...]:
    """Return the specs of a walk's results."""
    shape, dtype = emissions.shape, result_dtype("emissions", emissions.dtype)
    scores, square = Spec(shape[:-2], dtype), shape[-1:] * 2
    if kind in ("scores", "path"):
        return (scores, Spec(shape[:-1], INT64))[: 1 + (kind == "path")]
    if kind == "messages":
        return Spec(scores.shape, FLOAT64), Spec(shape, FLOAT64)
    if kind == "gradients":
        dtype = compute_dtype(dtype)
        return Spec(scores.shape, dtype), Spec(shape, dtype), Spec(square, dtype)
    return scores, Spec(shape, dtype), check_size(Spec(scores.shape + square, dtype))


def bind(
    kind: Walk, emissions: Spec, transitions: Spec, initial: Any, lengths: Any, *_upstream: Spec
) -> Binding:
    """Bind a walk along whole sequences."""
    if emissions.ndim < 2 or not at_least(emissions.shape[-1], 1):
        raise ShapeError(
            f"emissions has shape {emissions.shape}; it must be (..., steps, states), "
            "with at least one state"
        )
    for name, x, ndim in ("transitions", transitions, 2), ("initial", initial, 1):
        if x is not None:
            result_dtype(name, x.dtype)
            if not same_shape(x.shape, wanted := emissions.shape[-1:] * ndim):
                raise ShapeError(
                    f"{name} has shape {x.shape}, but emissions of shape {emissions.shape} "
                    f"need {wanted}"
                )
    if kind == "path" and not at_least(1 << 16, emissions.shape[-1]):
        raise ShapeError(f"emissions has shape {emissions.shape}; at most 65536 states are allowed")
    if lengths is not None:
        if lengths.dtype.kind not in "iu":
            raise TypeError(f"lengths has dtype {lengths.dtype}; it must hold integers")
        check_broadcast("lengths", lengths.shape, "the sequences", emissions.shape[:-2])
    specs = result_specs(kind, emissions)
    return specs, partial(_walk_whole, specs)


def check_lengths(lengths: Array, steps: int) -> Array:
    """Return the lengths, if they are all possible."""
    if lengths.size and not 0 <= lengths.min() <= lengths.max() <= steps:
        wrong = lengths[(lengths < 0) | (lengths > steps)][0]
        raise ValueError(f"lengths holds {wrong}; each must be from 0 to the {steps} steps given")
    return lengths


def _walk_whole(
    specs: Sequence[Spec], emissions: Array, transitions: Array, initial: Any, lengths: Any,
    upstream: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    if lengths is not None:
        check_lengths(lengths, emissions.shape[-2])
    return walk(specs, emissions, transitions, initial, lengths, upstream)


def walk(
    specs: Sequence[Spec], emissions: Array, transitions: Array, initial: Any, lengths: Any,
    upstream: Any = None, following: Any = None, leaving: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    """Run the kernel, which explains the arguments."""
    batch, is_half = specs[0].shape, specs[0].dtype.itemsize == 2
    if lengths is not None and lengths.shape != batch:
        lengths = np.broadcast_to(lengths, batch)
    found = [np.empty(shape, "f" if is_half and kind != INT64 else kind) for shape, kind in specs]
    if len(found) == 2 and specs[1].dtype == FLOAT64:
        found[1].fill(-np.inf)  # messages, past the ends
    scores, states, pairs = [*found, None, None][:3]
    KERNELS["float64"].walk_chains(
        emissions,
        transitions,
        initial,
        lengths,
        upstream,
        following,
        scores,
        states,
        pairs,
        leaving,
    )
    if is_half:
        with np.errstate(over="ignore"):
            found = [x.astype(spec.dtype, copy=False) for x, spec in zip(found, specs, strict=True)]
    return found[0] if batch else found[0][()], *found[1:]


def layout(inputs: Sequence[Any], results: Sequence[Spec]) -> Dims:
    """The dimensions are the batch's, the steps, the states, and the states that follow."""
    steps = inputs[0].ndim - 2
    own, square = tuple(range(steps + 2)), (steps + 1, steps + 2)
    given = own, square, inputs[2] and square[:1], last_dims(inputs[3], steps)
    outputs = [own[: x.ndim] for x in results[:2]] + [own[:steps] + square] * (len(results) - 2)
    return Dims(given, tuple(outputs), (steps, *square))
