"""Pooling and patches on Dask arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from .._arrays import Array
from .._op import Op
from .grid import Grid, broadcast_operand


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
    return grid.collect_all(cells, specs)
