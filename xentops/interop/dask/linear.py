"""The linear loss for a w in several chunks, which stay where they are."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...core.arrays import Array, is_dask
from ...core.dtypes import DType
from ...core.specs import Spec
from ...ops.linear.op import LINEAR_CROSS_ENTROPY
from ...ops.loss.op import CROSS_ENTROPY
from ...ops.sparse import is_box
from . import losses
from .grid import Grid, Operand, chunk_limit


def _logits(dtype: DType, x: Array, w: Array) -> Array:
    return x.astype(dtype, copy=False) @ w.astype(dtype, copy=False).T


def _x_gradient(dz: Array, w: Array) -> Array:
    return dz @ w.astype(dz.dtype, copy=False)


def _w_gradient(dz: Array, x: Array) -> Array:
    used = dz.any(axis=-1, keepdims=True)  # ignored rows may hold NaN
    rows = list(range(x.ndim - 1))
    return np.tensordot(dz, np.where(used, x.astype(dz.dtype, copy=False), 0), (rows, rows))


def run_loss(op: Any, inputs: Sequence[Any], params: dict[str, Any]) -> tuple[Any, ...]:
    """Pass the logits through Dask in chunks, or else run as any other loss."""
    if is_box(inputs[0]):
        raise TypeError(f"{op.title(params)}: x is sparse, so compute the Dask arguments first")
    if not (
        op is LINEAR_CROSS_ENTROPY and is_dask(inputs[1]) and math.prod(inputs[1].numblocks) > 1
    ):
        return losses.run(op, inputs, params)
    losses.check_now(op, inputs, params)
    specs, wrt = op.bound(inputs, params).specs, params["wrt"]
    places: Any = op.dims(*inputs, **params)
    x, w = map(Operand, inputs[:2], places.inputs)
    dims, dtype = tuple(range(x.array.ndim)), specs[0].dtype
    grid = Grid((x, w), whole=(len(dims),))
    grid.shrink(dims, chunk_limit(dtype), whole=dims[-1:])
    products = grid.map("logits", partial(_logits, dtype), (x, w))
    logits = grid.collect(products, None, Spec(grid.shape[:-1], dtype), dims)

    inner_wrt = tuple(dict.fromkeys("logits" if name in ("x", "w") else name for name in wrt))
    loss, *rest = losses.run(CROSS_ENTROPY, (logits, *inputs[2:]), {**params, "wrt": inner_wrt})
    inner, results = dict(zip(inner_wrt, rest, strict=False)), [loss]
    for name, spec in zip(wrt, specs[1:], strict=False):
        if name in ("x", "w"):
            product, own, other = (_x_gradient, x, w) if name == "x" else (_w_gradient, w, x)
            cells = grid.map(f"{name}_gradient", product, (Operand(inner["logits"], dims), other))
            total = grid.collect(cells, None, Spec(spec.shape, dtype), own.dims)
            results.append(losses.like(total, spec, own.array))
        else:
            results.append(inner[name].astype(spec.dtype))
    return (*results, *rest[len(inner_wrt) :])
