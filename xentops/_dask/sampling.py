"""Dropout and random draws on Dask arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .._arrays import Array
from .._op import Op, Spec
from .grid import Dims, Grid, Operand, broadcast_operand


def dropout_grad(op: Op, inputs: Sequence[Any], spec: Spec) -> Any:
    operands = [broadcast_operand(array, len(spec.shape)) for array in inputs]
    grid = Grid(operands)
    return grid.collect_all(grid.map(op.name, op, operands), spec)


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
    return grid.collect_all(grid.map(op.name, part, operands, bounds=True), specs)
