"""Pooling, patches and random draws on Dask arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .._arrays import Array
from .._op import Op, Spec
from .grid import Dims, Grid, Operand, broadcast_operand


def _collect(grid: Grid, cells: Any, specs: Any) -> Any:
    if isinstance(specs, Spec):
        return grid.collect(cells, None, specs, grid.dims)
    return tuple(grid.collect(cells, i, spec, grid.dims) for i, spec in enumerate(specs))


def _on_images(op: Op, batch_ndim: int, params: dict[str, Any], *arrays: Array) -> Any:
    if "shape" in params:
        params = {**params, "shape": arrays[0].shape[:batch_ndim] + params["shape"][batch_ndim:]}
    return op(*arrays, **params)


def by_image(op: Op, inputs: Sequence[Any], specs: Any, **params: Any) -> Any:
    """Recut so that each chunk holds whole planes, or whole images where a patch spans channels."""
    batch_ndim = 1 if op.name in ("im2col", "col2im") else 2
    operands = [broadcast_operand(array, 4) for array in inputs]
    grid = Grid(operands, whole=range(batch_ndim, 4))
    cells = grid.map(op.name, partial(_on_images, op, batch_ndim, params), operands)
    return _collect(grid, cells, specs)


def dropout_grad(op: Op, inputs: Sequence[Any], spec: Spec) -> Any:
    operands = [broadcast_operand(array, len(spec.shape)) for array in inputs]
    grid = Grid(operands)
    return _collect(grid, grid.map(op.name, op, operands), spec)


def _draw_part(op: Op, full: Dims, key: Array, params: dict[str, Any], *arrays: Array) -> Any:
    count = len(arrays) - len(full)
    inputs, bounds = arrays[:count], arrays[count:]
    strides = [math.prod(full[axis + 1 :]) for axis in range(len(full))]
    first = sum(bound["start"].item() * step for bound, step in zip(bounds, strides, strict=True))
    if "shape" in params:
        params = {"shape": tuple(bound["size"].item() for bound in bounds)}
    return op(*inputs, key, **params, place=(first, *strides))


def draw(op: Op, inputs: Sequence[Any], specs: Any, **params: Any) -> Any:
    """Each chunk makes its own part of the one draw that the key and the whole shape decide."""
    shape = params.get("shape", inputs[0].shape)
    *arrays, key = inputs
    operands = [broadcast_operand(array, len(shape)) for array in arrays]
    grid = Grid([*operands, Operand(np.broadcast_to(False, shape), tuple(range(len(shape))))])
    part = partial(_draw_part, op, shape, key, params)
    return _collect(grid, grid.map(op.name, part, operands, bounds=True), specs)
