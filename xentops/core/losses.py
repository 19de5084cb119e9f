"""What all losses share.

An op of the kind "loss" has the input `sample_weight`, the last input `upstream`, the option
`reduction` and the last option `wrt`. Its results are the loss, a gradient for each name in `wrt`,
then any others.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..shape import Shape, ShapeError, broadcasts_to
from .dtypes import result_dtype
from .specs import Spec

REDUCTIONS = ("none", "sum", "mean", "mean_nonzero")


def reduction_option(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in REDUCTIONS:
        raise ValueError(f"{name} must be one of {REDUCTIONS}, got {value!r}")
    return value


def gradient_names(allowed: tuple[str, ...]) -> Callable[[str, Any], tuple[str, ...]]:
    """Make the check of `wrt`, which is False for the loss alone."""

    def check(name: str, wrt: Any) -> tuple[str, ...]:
        if wrt is False:
            return ()
        names = tuple(wrt) if isinstance(wrt, tuple | list) else (wrt,)
        if not names or not all(isinstance(x, str) and x in allowed for x in names):
            raise ValueError(f"{name} must be one or a tuple of {allowed}, got {wrt!r}")
        return names

    return check


def group_gradients(results: Sequence[Any], wrt: Any) -> Any:
    """Turn (loss, *gradients, *others) into (loss, gradients, *others), unless `wrt` is a name."""
    if isinstance(wrt, str):
        return results
    return results[0], tuple(results[1 : 1 + len(wrt)]), *results[1 + len(wrt) :]


def check_per_row(name: str, given: Spec | None, rows: Shape, kept: Shape) -> None:
    """Check weights, which have the shape `rows`, or `kept` with the class axis at length 1."""
    if given is None:
        return
    result_dtype(name, given.dtype)
    target = kept if given.ndim == len(kept) else rows
    if any(size != 1 for size in given.shape) and not (
        given.ndim == len(target) and broadcasts_to(given.shape, target)
    ):
        raise ShapeError(
            f"{name} has shape {given.shape}; it must have one element, or broadcast to the row "
            f"shape {rows} with the same number of axes (add axes of length 1 to say which is "
            "which)"
        )


def check_upstream(upstream: Spec | None, reduction: str, rows: Shape, kept: Shape) -> None:
    if upstream is not None and reduction != "none" and any(n != 1 for n in upstream.shape):
        raise ShapeError(
            f"upstream has shape {upstream.shape}; it must be a scalar unless reduction is 'none'"
        )
    check_per_row("upstream", upstream, rows, kept)


def per_row(values: Any, ndim: int, axis: int) -> Any:
    """Return weights so that they broadcast to a row shape of `ndim` axes."""
    if values.size == 1:
        return values.reshape(())
    return values.squeeze(axis) if values.ndim > ndim else values


def reduce_losses(losses: Any, mass: Any, reduction: str) -> Any:
    """Reduce weighted losses, given each row's share of the total weight."""
    if reduction in ("none", "sum"):
        return losses if reduction == "none" else losses.sum()
    divisor = mass.sum() if reduction == "mean" else (mass != 0).sum(dtype=losses.dtype)
    return np.where(divisor == 0, 0, losses.sum() / np.where(divisor == 0, 1, divisor))
