"""Both cross-entropies on Dask arrays.

Chunks are recut to hold whole rows. A mean's divisor D comes first, from the labels and weights
alone. Each chunk then runs the op as a sum with its weights divided by D, which gives its share of
the loss L and of the gradients. Where D depends on an argument a, ``L / D * dD/da`` comes off last.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from ...core.arrays import Array, is_dask
from ...core.broadcast import sum_to_shape
from ...core.dtypes import FLOAT32, FLOAT64, DType, compute_dtype
from ...core.op import Op
from ...core.specs import Axes, Spec, array_spec
from ...ops.linear.op import LINEAR_CROSS_ENTROPY
from ...ops.loss.calls import LossCall, LossOptions
from ...ops.loss.labels import reject_labels
from ...ops.loss.op import CROSS_ENTROPY
from ...ops.loss.rows import Rows, times_unless_zero
from .grid import Grid, Operand, chunk_limit, rechunk
from .tasks import run_task

SCALAR = Spec((), FLOAT64)
FOR_DIVISOR = ("labels", "sample_weight", "class_weight")


def _rows(call: LossCall, labels: Array, sample_weight: Any, class_weight: Any) -> Rows:
    """Weigh a chunk of the rows that `call` was made for."""
    shape = list(labels.shape)
    if not call.dense:
        shape[call.axis : call.axis + (len(shape) == len(call.kept_shape))] = [call.classes]
    own = _call(call.function, tuple(shape), (labels, sample_weight, class_weight), call.options)
    return Rows(own, labels, sample_weight, class_weight, None)


def _call(function: str, shape: Axes, for_divisor: Sequence[Any], options: LossOptions) -> LossCall:
    return LossCall(
        function, (Spec(shape, FLOAT64), *for_divisor, None, None, None), (), **options._asdict()
    )


def _checked_labels(call: LossCall, labels: Array, *bounds: Array) -> Array:
    """Report a bad index by its position in the whole array."""
    try:
        _rows(call, labels, None, None)
    except ValueError:
        pass
    else:
        return labels
    reject_labels(call, labels, [bound["start"].item() for bound in bounds] or 0)


def _weigh(
    call: LossCall, dependents: Sequence[str], labels: Array, weight: Any, *others: Any
) -> list[Any]:
    """Return a chunk's share of the divisor, then its derivatives by the `dependents`."""
    class_weight, where = others
    rows = _rows(call, labels, weight, class_weight)
    weights: Any = 1.0 if rows.weights is None else rows.weights
    results: list[Any] = [rows.divisor]
    for name in dependents:
        if name == "sample_weight":
            mass = rows.label_mass().astype(FLOAT64)
            results.append(sum_to_shape(mass, weights.shape).reshape(weight.shape))
        else:
            change = weights * rows.class_weight * (1 if where is None else where)
            results.append(np.broadcast_to(change, labels.shape))
    return results


def _over(values: Any, divisor: Any) -> Array:
    values = np.asarray(values, FLOAT64)
    return values / divisor if divisor else np.zeros_like(values)


def _share(
    op: Op, options: LossOptions, wrt: tuple[str, ...], divisor: Any, *arrays: Any
) -> list[Any]:
    """Return a chunk's share of each result."""
    given = dict(zip(op.input_names, arrays, strict=True))
    if set(wrt) - {"logits", "x"}:  # shares that are yet to be added need more than half precision
        for main in given.keys() & {"logits", "x", "w"}:
            if given[main].dtype.name in ("float16", "bfloat16"):
                given[main] = given[main].astype(FLOAT32)
    if divisor is not None:
        weight = given["sample_weight"]
        given["sample_weight"] = _over(1 if weight is None else weight, divisor)
        options = options._replace(reduction="sum")
    results = list(op(*given.values(), **options._asdict(), wrt=wrt))
    for index, argument in enumerate(wrt, 1):
        if argument == "sample_weight" and divisor is not None:
            results[index] = _over(results[index], divisor)
    return results


def _through_divisor(gradient: Array, change: Array, loss: Any, divisor: Any, upstream: Any) -> Any:
    factor = _over(1 if upstream is None else upstream, divisor)
    correction = times_unless_zero(factor, times_unless_zero(change, loss))
    return (gradient - correction).astype(gradient.dtype)


def _place(
    op: Op, given: dict[str, Any], params: dict[str, Any]
) -> tuple[dict[str, Operand], Axes]:
    """Lay the arguments on the op's dimensions, and return the core ones too."""
    dims: Any = op.dims(*given.values(), **params)
    operands = {
        name: Operand(
            x if x is None or x.ndim == len(own) else x[(0,) * x.ndim + (...,)], own or ()
        )
        for (name, x), own in zip(given.items(), dims.inputs, strict=True)
    }
    return operands, dims.core


def _like(result: Any, spec: Spec, argument: Any) -> Any:
    """Give a gradient its own shape and dtype, and the chunks of its argument."""
    result = result[(None,) * (len(spec.shape) - result.ndim)].astype(spec.dtype)
    return rechunk(result, argument.chunks) if is_dask(argument) else result


def _in_whole_rows(
    op: Op, given: dict[str, Any], specs: Sequence[Spec], call: LossCall, wrt: tuple[str, ...]
) -> tuple[Any, ...]:
    options, ndim = call.options, len(call.kept_shape)
    operands, core = _place(op, given, {**options._asdict(), "wrt": wrt})
    grid = Grid(operands.values(), whole=core)
    row_dims = tuple(dim for dim in range(ndim) if dim != call.axis)

    def gradient(cells: Any, index: int, name: str, dtype: DType) -> Any:
        array, dims = operands[name]
        return grid.collect(cells, index, Spec(array.shape, dtype), dims)

    divisor, changes = None, {}
    if options.reduction in ("mean", "mean_nonzero"):
        weighing = [operands[name] for name in FOR_DIVISOR]
        if options.reduction == "mean":
            direct = ["sample_weight", *["labels"] * (given["class_weight"] is not None)]
            changes = dict.fromkeys(name for name in direct if name in wrt)
        weighing.append(operands["where"] if "labels" in changes else Operand(None, ()))
        if given["sample_weight"] is given["class_weight"] is options.ignore_index is None:
            divisor = np.array(math.prod(call.row_shape), FLOAT64)
        else:
            weighed = grid.map("divisor", partial(_weigh, call, tuple(changes)), weighing)
            divisor = grid.collect(weighed, 0, SCALAR, ())
            for index, name in enumerate(changes, 1):
                changes[name] = gradient(weighed, index, name, FLOAT64)

    share = partial(_share, op, options, wrt)
    cells = grid.map(op.name, share, [Operand(divisor, ()), *operands.values()])
    if options.reduction == "none":
        loss = grid.collect(cells, 0, specs[0], row_dims)
    else:
        loss = grid.collect(cells, 0, SCALAR, ())
    results = [loss.astype(specs[0].dtype)]
    for index, name in enumerate(wrt, 1):
        dtype = specs[index].dtype
        result = gradient(cells, index, name, dtype if name == "logits" else compute_dtype(dtype))
        if name in changes:
            terms = result, changes[name], loss, divisor, operands["upstream"].array
            result = da.map_blocks(partial(run_task, _through_divisor), *terms, meta=result._meta)
        results.append(_like(result, specs[index], given[name]))
    if options.return_argmax:
        results.append(grid.collect(cells, len(results), specs[-1], row_dims))
    return tuple(results)


def _logits(dtype: DType, x: Array, w: Array) -> Array:
    return x.astype(dtype, copy=False) @ w.astype(dtype, copy=False).T


def _x_gradient(dz: Array, w: Array) -> Array:
    return dz @ w.astype(dz.dtype, copy=False)


def _w_gradient(dz: Array, x: Array) -> Array:
    used = dz.any(axis=-1, keepdims=True)  # ignored rows may hold NaN
    rows = list(range(x.ndim - 1))
    return np.tensordot(dz, np.where(used, x.astype(dz.dtype, copy=False), 0), (rows, rows))


def _with_split_weights(
    given: dict[str, Any], specs: Sequence[Spec], call: LossCall, wrt: tuple[str, ...]
) -> tuple[Any, ...]:
    """Leave each chunk of w where it is, and pass the logits through Dask in chunks instead."""
    placed, _ = _place(LINEAR_CROSS_ENTROPY, given, {**call.options._asdict(), "wrt": wrt})
    operands = {name: placed[name] for name in ("x", "w")}
    given = {name: array for name, array in given.items() if name not in operands}
    x, w = operands["x"], operands["w"]
    dims, dtype = tuple(range(x.array.ndim)), specs[0].dtype
    grid = Grid((x, w), whole=(len(dims),))
    grid.shrink(dims, chunk_limit(dtype), whole=(call.axis,))
    products = grid.map("logits", partial(_logits, dtype), (x, w))
    logits = grid.collect(products, None, Spec(grid.shape[:-1], dtype), dims)

    inner_wrt = tuple(dict.fromkeys("logits" if name in operands else name for name in wrt))
    given = {"logits": logits, **given}
    inner_specs = CROSS_ENTROPY.bound(
        [*given.values()], {**call.options._asdict(), "wrt": inner_wrt}
    ).specs
    loss, *rest = _in_whole_rows(CROSS_ENTROPY, given, inner_specs, call, inner_wrt)
    inner = dict(zip(inner_wrt, rest, strict=False))
    results = [loss]
    for name, spec in zip(wrt, specs[1:], strict=False):
        if name in operands:
            product, other = (_x_gradient, w) if name == "x" else (_w_gradient, x)
            cells = grid.map(f"{name}_gradient", product, (Operand(inner["logits"], dims), other))
            total = grid.collect(cells, None, Spec(spec.shape, dtype), operands[name].dims)
            results.append(_like(total, spec, operands[name].array))
        else:
            results.append(inner[name].astype(spec.dtype))
    return (*results, *rest[len(inner_wrt) :])


def run_loss(op: Op, inputs: Sequence[Any], params: dict[str, Any]) -> tuple[Any, ...]:
    specs, wrt = op.bound(inputs, params).specs, params["wrt"]
    options = LossOptions(*[params[name] for name in LossOptions._fields])
    given = dict(zip(op.input_names, inputs, strict=True))
    labels, w = given["labels"], given.get("w")
    shape = inputs[0].shape if w is None else (*inputs[0].shape[:-1], w.shape[0])
    call = _call(op.title(params), shape, (labels, None, None), options)
    if not call.dense:
        check = partial(_checked_labels, call)
        if is_dask(labels):
            operands = [Operand(labels, tuple(range(labels.ndim)))]
            grid = Grid(operands)
            checked = grid.map("check_labels", check, operands, bounds=True)
            given["labels"] = grid.collect(checked, None, array_spec(labels), grid.dims)
        else:
            check(labels)
    if w is not None and is_dask(w) and math.prod(w.numblocks) > 1:
        return _with_split_weights(given, specs, call, wrt)
    return _in_whole_rows(op, given, specs, call, wrt)
