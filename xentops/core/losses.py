"""What all losses share: weights, upstream, the reductions and a mean's divisor.

A row's weight is its `sample_weight` times its *mass*, which the loss decides and is usually 1.
"mean" divides by the total weight, and "mean_nonzero" by the number of rows that have any.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..shape import Shape, ShapeError, broadcasts_to, reduce_shape
from .arrays import Array
from .broadcast import sum_to_shape
from .dtypes import FLOAT64, DType, compute_dtype, kernels_for, result_dtype
from .op import Op
from .results import deliver
from .specs import Axes, Dims, Spec, last_dims

REDUCTIONS = ("none", "sum", "mean", "mean_nonzero")


@dataclass(eq=False, repr=False, kw_only=True)
class Loss(Op):
    """An op with the input `sample_weight`, the last input `upstream` and the option `reduction`.

    Its results are the loss, a gradient for each name in its last option `wrt`, then any others.
    """

    # Makes `Rows` from all the inputs' specs, the arrays in `weighed_by` by name, and the params.
    weigh: Callable[..., Rows]
    weighed_by: tuple[str, ...] = ()
    masses: tuple[str, ...] = ()  # inputs and params without which every row's mass is 1

    def __post_init__(self) -> None:
        self.kind, self.options = "loss", {**self.options, "wrt": self._gradient_names}
        super().__post_init__()

    def _gradient_names(self, name: str, wrt: Any) -> tuple[str, ...]:
        if wrt is False:  # the loss alone
            return ()
        names = tuple(wrt) if isinstance(wrt, tuple | list) else (wrt,)
        if not names or not all(isinstance(x, str) and x in self.gradients for x in names):
            raise ValueError(f"{name} must be one or a tuple of {self.gradients}, got {wrt!r}")
        return names

    def even_rows(self, inputs: Sequence[Any], params: Mapping[str, Any]) -> Any:
        """Return the number of rows if each has a weight of 1, and otherwise None."""
        given = dict(zip(self.input_names, inputs, strict=True), **params)
        if any(given[name] is not None for name in ("sample_weight", *self.masses)):
            return None
        unreduced = {**params, "reduction": "none", "wrt": ()}
        return self.bound([*inputs[:-1], None], unreduced).specs[0].size


def reduction_option(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in REDUCTIONS:
        raise ValueError(f"{name} must be one of {REDUCTIONS}, got {value!r}")
    return value


def group_gradients(results: Sequence[Any], wrt: Any) -> Any:
    """Turn (loss, *gradients, *others) into (loss, gradients, *others), unless `wrt` is a name."""
    if isinstance(wrt, str):
        return results
    return results[0], tuple(results[1 : 1 + len(wrt)]), *results[1 + len(wrt) :]


def loss_dims(
    specs: Mapping[str, Any], results: Any, ndim: int, core: Axes, wrt: Any, **placed: Axes
) -> Dims:
    """Lay a call on the logits' `ndim` dimensions. Inputs that are not `placed` are per row."""
    rows = tuple(dim for dim in range(ndim) if dim not in core)
    dims: dict[str, Any] = {}
    for name, x in specs.items():
        if x is None or name in ("bias", "where"):
            dims[name] = last_dims(x, ndim)
        else:
            dims[name] = placed.get(name, {ndim: (*range(ndim),), len(rows): rows}.get(x.ndim, ()))
    outputs = [rows if results[0].ndim else (), *[dims[name] for name in wrt], rows]
    return Dims(tuple(dims.values()), tuple(outputs[: len(results)]), core)


class LossCall:
    """A checked call on logits of some shape, whose rows lie along `axes`: one axis, or none."""

    def __init__(
        self,
        function: str,
        specs: Mapping[str, Any],
        logits: tuple[Shape, DType],
        axes: Axes,
        params: Mapping[str, Any],
    ) -> None:
        reduction, wrt, self.scale = params["reduction"], params["wrt"], params["scale"]
        self.function, self.axes, self.reduction, self.wrt = function, axes, reduction, wrt
        shape, self.dtype = logits  # the dtype is that of the gradients
        self.loss_dtype, self.kernels = compute_dtype(self.dtype), kernels_for(self.dtype)
        self.row_shape = reduce_shape(shape, axes)
        self.kept_shape = reduce_shape(shape, axes, keepdims=True)
        if (upstream := specs["upstream"]) and reduction != "none" and upstream.size != 1:
            raise ShapeError(
                f"upstream has shape {upstream.shape}; it must be a scalar unless reduction is "
                "'none'"
            )
        for name in ("sample_weight", "upstream"):
            if specs[name] is not None:
                self._check_per_row(name, specs[name])
        loss = Spec(self.row_shape if reduction == "none" else (), self.loss_dtype)
        for name in wrt:
            if specs[name] is None:
                raise ValueError(f"wrt names {name!r}, but no {name} was given; pass one")
        self.results: tuple[Spec, ...] = loss, *[Spec(specs[x].shape, self.dtype) for x in wrt]
        # The gradient for the bias is then a sum of that for the logits.
        self.sums_bias = {"bias", "logits"} <= {*wrt} and self.scale == 1
        self.sums_bias &= self.dtype == self.loss_dtype
        # Known now for a reduced loss without weights or upstream, if the masses are 1.
        self.even_divisor = None
        if reduction != "none" and specs["sample_weight"] is upstream is None:
            self.even_divisor = 1 if reduction == "sum" else math.prod(self.row_shape)

    @cached_property
    def row_outputs(self) -> list[Spec | None]:
        wanted = self.reduction == "none", "sample_weight" in self.wrt
        losses = [Spec(self.row_shape, self.loss_dtype) if needed else None for needed in wanted]
        return [*losses, *self.results[1 + len(self.wrt) :]]

    def _check_per_row(self, name: str, given: Spec) -> None:
        result_dtype(name, given.dtype)
        target = self.kept_shape if given.ndim == len(self.kept_shape) else self.row_shape
        fits = given.ndim == len(target) and broadcasts_to(given.shape, target)
        if given.size != 1 and not fits:
            raise ShapeError(
                f"{name} has shape {given.shape}; it must have one element, or broadcast to the "
                f"row shape {self.row_shape} with the same number of axes (add axes of length 1 to "
                "say which is which)"
            )

    def per_row(self, values: Array | None) -> Any:
        """Return values per row as the kernel reads them. They broadcast to the logits."""
        if values is None:
            return None
        values = values.astype(FLOAT64, copy=False)
        if values.ndim == len(self.kept_shape):
            return values
        if values.size == 1:
            return values.reshape(())
        return values[(slice(None),) * self.axes[0] + (None,)]


class Rows:
    """The weights of a call's rows, and their divisor. The logits may then come in chunks."""

    sliced: tuple[str, ...] = ("weights", "upstream")  # the attributes that `select` cuts

    def __init__(self, call: Any, given: Mapping[str, Any]) -> None:
        self.call, self.given, self.weights = call, given, call.per_row(given["sample_weight"])
        # The upstream gradient is one factor, or an array per row.
        self.factor, self.upstream = 1.0, call.per_row(given.get("upstream"))
        if self.upstream is not None and self.upstream.size == 1:
            self.factor, self.upstream = float(self.upstream.item()), None
        self.divisor: float = self.count()
        # The kernel may overwrite the labels.
        self._first_mass = self.mass() if "sample_weight" in call.wrt else None

    def mass(self) -> Array | None:
        """Return the rows' masses, which broadcast to the logits, or None for ones."""
        return None

    def count(self) -> float:
        """Return the divisor."""
        shape, reduction = self.call.kept_shape, self.call.reduction
        if not reduction.startswith("mean"):
            return 1.0
        factors = [x for x in (self.weights, self.mass()) if x is not None]
        if not factors or 0 in shape:
            return float(math.prod(shape))
        factors = [x != 0 if reduction == "mean_nonzero" else x for x in factors]
        first, second, *_ = *np.broadcast_arrays(*factors), None
        total = np.empty((1,) * first.ndim)
        kernels_for(FLOAT64).row_sums(first, second, total, (1 << first.ndim) - 1)
        return total.item() * (math.prod(shape) // first.size)

    def moderate_weights(self) -> tuple[Any, float]:
        """Return the weights and the divisor, in a range that float32 holds too."""
        size = abs(self.divisor) if self.call.reduction == "mean" else 1
        if self.weights is not None and (0 < size < 1e-9 or 1e15 < size < math.inf):
            return self.weights / np.float64(self.divisor), 1.0
        return self.weights, self.divisor

    def divisor_slope(self, name: str) -> Any:
        """Return the derivative of a mean's divisor by an input, or None if it has none."""
        if name != "sample_weight":
            return None
        mass = np.broadcast_to(1.0 if (mass := self.mass()) is None else mass, self.call.kept_shape)
        return sum_to_shape(mass.astype(FLOAT64), self.weights.shape)

    def select(self, pick: Callable[[Any], Any]) -> Self:
        """Return the rows that `pick` takes from each optional array, with the divisor of all."""
        part = copy.copy(self)
        vars(part).update({name: pick(getattr(self, name)) for name in self.sliced})
        return part

    def loss_factors(self) -> Any:
        """Return the derivative of ``sum(upstream * loss)`` by each row's weighted loss."""
        factor = np.float64(self.factor / self.divisor if self.divisor else 0.0)
        return factor if self.upstream is None else self.upstream * factor

    def outputs(self, allocate: Callable[..., Array]) -> list[Any]:
        """Return what the kernel is to fill per row: losses, those before weights, and others."""
        return [spec and allocate(*spec) for spec in self.call.row_outputs]

    def results(
        self, loss: float, gradients: dict[str, Any], outputs: Any, wrt: Any, **outs: Any
    ) -> tuple[Any, ...]:
        """Return an op's results from the kernel's. `outs` receive the gradients of their names."""
        losses, plain_losses, *others = outputs
        if plain_losses is not None:
            gradients["sample_weight"] = self._weight_gradient(plain_losses, loss)
        # Only now, since they may share memory with the weights or upstream.
        found = [deliver(gradients[name], outs.get(name)) for name in wrt]
        first = self.call.loss_dtype.type(loss) if losses is None else deliver(losses, None)
        return first, *found, *[deliver(x, None) for x in others]

    @np.errstate(all="ignore")
    def _weight_gradient(self, plain_losses: Array, loss: float) -> Array:
        call, mass = self.call, self._first_mass
        change = plain_losses.astype(FLOAT64).reshape(call.kept_shape)
        if call.reduction == "mean":
            change -= times_unless_zero(1.0 if mass is None else mass, np.float64(loss))
        gradient = sum_to_shape(times_unless_zero(self.loss_factors(), change), self.weights.shape)
        return gradient.reshape(self.given["sample_weight"].shape).astype(call.dtype)


def entry_error(name: str, position: Axes, before: str, after: str) -> ValueError:
    """Make an error that keeps these arguments as its `entry`, for Dask to move the position."""
    place = position[0] if len(position) == 1 else position
    error = ValueError(f"{before} at position {place}; {after}")
    vars(error)["entry"] = name, position, before, after
    return error


def bad_entry(function: str, name: str, values: Array, bad: Array, rule: str) -> ValueError:
    """Report the first of the `values` that is `bad`."""
    position = tuple(map(int, np.unravel_index(np.argmax(bad), bad.shape)))
    return entry_error(name, position, f"{function}: {name} holds {values[position]}", rule)


@np.errstate(all="ignore")
def times_unless_zero(weight: Any, values: Any) -> Array:
    """Return ``weight * values``, where a zero weight also cancels infinity and NaN."""
    return np.where(weight == 0, 0.0, weight * values)


def per_row(values: Any, ndim: int, axis: int) -> Any:
    """Return lazy weights so that they broadcast to a row shape of `ndim` axes."""
    if values.size == 1:
        return values.reshape(())
    return values.squeeze(axis) if values.ndim > ndim else values


def reduce_losses(losses: Any, mass: Any, reduction: str) -> Any:
    """Reduce lazy weighted losses, given each row's weight."""
    if reduction in ("none", "sum"):
        return losses if reduction == "none" else losses.sum()
    divisor = mass.sum() if reduction == "mean" else (mass != 0).sum(dtype=losses.dtype)
    return np.where(divisor == 0, 0, losses.sum() / np.where(divisor == 0, 1, divisor))
