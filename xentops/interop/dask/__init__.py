"""Run ops on Dask arrays. Imported only when one arrives."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from ...core.arrays import as_array
from ...core.op import Bound, Op
from ...core.specs import Axes, Dims, Spec
from ...shape import Shape
from . import chains, linear, segments, split_rows
from .grid import Grid, Operand

NAME = "Dask"


def accept(array: Any, name: str = "the array") -> Any:
    """Refuse the arrays that cannot be cut into chunks of numbers."""
    if not isinstance(array, da.Array):  # dask-array's optimiser would slice through our rows
        raise TypeError(
            f"{name} is a {type(array).__module__}.Array; create it with dask.array or, with "
            "Dask's array.query-planning off, convert it with "
            f"dask.array.Array({name}.dask, {name}.name, {name}.chunks, {name}.dtype)"
        )
    if any(map(math.isnan, array.shape)):
        raise ValueError(
            f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes() first"
        )
    as_array(name, array._meta)
    return array


def run(op: Op, inputs: Sequence[Any], params: dict[str, Any]) -> Any:
    """Return the Dask results of a call, without computing anything."""
    if (dims := op.dims(*inputs, **params)) is None:
        raise TypeError(f"{op.name}: Dask arrays are not supported; use map_blocks")
    bound = op.bound(inputs, params)
    if op.kind == "loss":
        return linear.run_loss(op, inputs, params)
    operands = [
        Operand(x, d) if d is not None else Operand(None, ())
        for x, d in zip(inputs, dims.inputs, strict=True)
    ]
    results = split_rows.run(op, operands, dims.core, bound.specs, params)
    results = results or chains.run(op, operands, dims, bound.specs)
    results = results or segments.run(op, operands, dims.core, bound.specs, params)
    if results is None:
        results = _in_whole_cores(op, operands, dims, bound, params, inputs[-1])
    return results[0] if type(bound.results) is Spec else tuple(results)


def _in_whole_cores(
    op: Op, operands: list[Operand], dims: Dims, bound: Bound, params: dict[str, Any], key: Any
) -> list[Any]:
    """Recut so that each chunk holds whole rows, planes or images, and run the op on each."""
    shape, is_placed = bound.specs[0].shape, op.kind == "draw" or "shape" in params
    spanning = [Operand(np.broadcast_to(False, shape), dims.outputs[0])] * (op.kind == "draw")
    grid = Grid([*operands, *spanning], whole=dims.core)
    task = (
        partial(_run_part, op, params, shape, dims.core, key)
        if is_placed
        else partial(op, **params)
    )
    cells = grid.map(op.name, task, operands, bounds=is_placed)
    positions = [None] if type(bound.results) is Spec else range(len(bound.specs))
    return list(map(partial(grid.collect, cells), positions, bound.specs, dims.outputs))


def _run_part(
    op: Op, params: dict[str, Any], full: Shape, core: Axes, key: Any, *arrays: Any
) -> Any:
    """Run an op that is told its result's shape, or makes its part of one draw, on a chunk."""
    inputs, bounds = arrays[: len(op.input_names)], arrays[len(op.input_names) :]
    if "shape" in params:
        sizes = [full[i] if i in core else bound["size"].item() for i, bound in enumerate(bounds)]
        params = {**params, "shape": tuple(sizes)}
    if op.kind != "draw":
        return op(*inputs, **params)
    strides = [math.prod(full[axis + 1 :]) for axis in range(len(full))]
    starts = [bound["start"].item() for dim, bound in enumerate(bounds) if dim not in core]
    first = sum(start * step for start, step in zip(starts, strides, strict=True))
    inputs = *(x if x is None else np.asarray(x) for x in inputs[:-1]), key
    return op.bound(inputs, params).run(*inputs, place=(first, *strides))
