"""Any loss on Dask arrays, from its declaration.

Chunks are recut to hold whole rows. A mean's divisor D comes first, without the logits. Each chunk
then runs the op as a sum with its weights divided by D, which gives its share of the loss L and of
the gradients. Where D depends on an argument a, ``L / D * dD/da`` comes off last.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from ...core.arrays import Array, is_dask
from ...core.dtypes import FLOAT32, FLOAT64, compute_dtype
from ...core.losses import Loss, entry_error, times_unless_zero
from ...core.specs import Spec, array_spec
from .grid import Grid, Operand, rechunk
from .tasks import run_task

SCALAR = Spec((), FLOAT64)


def _on_chunk(task: Callable[..., Any], places: dict[str, Any], *arrays: Any) -> Any:
    """Give a task the specs of all inputs' chunks, and the arrays that it got, by name."""
    given, bounds = dict(zip(places, arrays, strict=False)), arrays[len(places) :]
    specs: list[Any] = []
    for spec, dims in places.values():
        sizes = [1 if spec.shape[i] == 1 else bounds[d]["size"].item() for i, d in enumerate(dims)]
        specs.append(spec and Spec(tuple(sizes), spec.dtype))
    try:
        return task(specs, given)
    except ValueError as error:  # report a bad entry's position in the whole array
        if not hasattr(error, "entry"):
            raise
        name, position, *message = error.entry
        starts = [bounds[dim]["start"].item() for dim in places[name][1]]
        raise entry_error(name, (*map(int, np.add(position, starts)),), *message) from None


def _divisor(op: Loss, params: dict[str, Any], specs: Any, given: dict[str, Any]) -> float:
    return op.weigh(specs[:-1], given, **params).divisor


def _over(values: Any, divisor: Any) -> Array:
    values = np.asarray(values, FLOAT64)
    return values / divisor if divisor else np.zeros_like(values)


def _share(op: Loss, params: Any, through: Any, specs: Any, given: dict[str, Any]) -> list[Any]:
    """Return a chunk's share of each result, then of the divisor's slopes for `through`."""
    divisor, wrt, slopes = given.pop("divisor"), params["wrt"], []
    if through:
        rows = op.weigh(specs[:-1], given, **params)
        slopes = [rows.divisor_slope(name).reshape(given[name].shape) for name in through]
    if set(wrt) - {op.input_names[0]}:  # shares that are yet to be added need more digits
        for name in op.input_names[: op.required]:
            if given[name].dtype.name in ("float16", "bfloat16"):
                given[name] = given[name].astype(FLOAT32)
    if divisor is not None:
        weight = given["sample_weight"]
        given["sample_weight"] = _over(1 if weight is None else weight, divisor)
        params = {**params, "reduction": "sum"}
    results = list(op(*given.values(), **params))
    for index, name in enumerate(wrt, 1):
        if name == "sample_weight" and divisor is not None:
            results[index] = _over(results[index], divisor)
    return results + slopes


def _through_divisor(gradient: Array, slope: Array, loss: Any, divisor: Any, upstream: Any) -> Any:
    factor = _over(1 if upstream is None else upstream, divisor)
    correction = times_unless_zero(factor, times_unless_zero(slope, loss))
    return (gradient - correction).astype(gradient.dtype)


def like(result: Any, spec: Spec, argument: Any) -> Any:
    """Give a gradient its own shape and dtype, and the chunks of its argument."""
    result = result[(None,) * (len(spec.shape) - result.ndim)].astype(spec.dtype)
    return rechunk(result, argument.chunks) if is_dask(argument) else result


def check_now(op: Loss, inputs: Sequence[Any], params: dict[str, Any]) -> None:
    """Report a bad label at once if it is in memory."""
    given = dict(zip(op.input_names, inputs, strict=True))
    held = {name: None if is_dask(x) else x for name, x in given.items()}
    if all(held[name] is not None for name in {*op.weighed_by} & {*op.input_names[: op.required]}):
        specs = [x if x is None else array_spec(x) for x in inputs]
        op.weigh(specs, held, **{**params, "reduction": "none"})


def run(op: Loss, inputs: Sequence[Any], params: dict[str, Any]) -> tuple[Any, ...]:
    check_now(op, inputs, params)
    specs, wrt, reduction = op.bound(inputs, params).specs, params["wrt"], params["reduction"]
    dims: Any = op.dims(*inputs, **params)
    given = dict(zip(op.input_names, inputs, strict=True))
    operands = {
        name: Operand(
            x if x is None or x.ndim == len(own) else x[(0,) * x.ndim + (...,)], own or ()
        )
        for (name, x), own in zip(given.items(), dims.inputs, strict=True)
    }
    grid, nothing = Grid(operands.values(), whole=dims.core), Operand(None, ())
    places = {k: (x if x is None else array_spec(x), own) for k, (x, own) in operands.items()}
    places["divisor"] = None, ()

    def on_chunks(name: str, task: Any, arrays: list[Operand]) -> Any:
        return grid.map(name, partial(_on_chunk, task, places), arrays, bounds=True)

    def gradient(index: int, name: str, dtype: Any) -> Any:
        return grid.collect(cells, index, Spec(operands[name][0].shape, dtype), operands[name][1])

    divisor: Any = None
    if reduction.startswith("mean") and (count := op.even_rows(inputs, params)) is not None:
        divisor = np.array(count, FLOAT64)
    elif reduction.startswith("mean"):
        read = [operands[x] if x in (*op.weighed_by, "sample_weight") else nothing for x in places]
        parts = on_chunks("divisor", partial(_divisor, op, params), read)
        divisor = grid.collect(parts, None, SCALAR, ())
    # The masses depend on the inputs in `weighed_by` only if something makes them differ.
    is_uneven = any({**given, **params}[name] is not None for name in op.masses)
    in_divisor = ("sample_weight", *op.weighed_by * is_uneven) * (reduction == "mean")
    through = [name for name in wrt if name in in_divisor]

    task = partial(_share, op, params, through)
    cells = on_chunks(op.name, task, [*operands.values(), Operand(divisor, ())])
    loss = grid.collect(cells, 0, specs[0] if reduction == "none" else SCALAR, dims.outputs[0])
    results = [loss.astype(specs[0].dtype)]
    for index, name in enumerate(wrt, 1):
        dtype = specs[index].dtype
        result = gradient(index, name, dtype if name == op.input_names[0] else compute_dtype(dtype))
        if name in through:
            slope = gradient(len(specs) + through.index(name), name, FLOAT64)
            terms = result, slope, loss, divisor, operands["upstream"].array
            result = da.map_blocks(partial(run_task, _through_divisor), *terms, meta=result._meta)
        results.append(like(result, specs[index], given[name]))
    others = range(len(results), len(specs))
    return *results, *[grid.collect(cells, i, specs[i], dims.outputs[i]) for i in others]
