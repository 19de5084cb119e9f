"""Run ops on Dask arrays. Imported only when one arrives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np

from .._arrays import as_array, is_dask, is_masked, named_error
from .._op import Op
from . import loss, sampling, softmax, windows
from .grid import map_chunks

# By op name: called with the op, its inputs, what its shape rule gave, and its params.
ADAPTERS: dict[str, Callable[..., Any]] = {
    "softmax": softmax.softmax,
    "log_softmax": softmax.softmax,
    "logsumexp": softmax.log_sum,
    "softmax_grad": softmax.softmax_grad,
    "log_softmax_grad": softmax.softmax_grad,
    "cross_entropy": loss.cross_entropy,
    "linear_cross_entropy": loss.cross_entropy,
    "max_pool2d": windows.by_image,
    "max_pool2d_grad": windows.by_image,
    "avg_pool2d": windows.by_image,
    "avg_pool2d_grad": windows.by_image,
    "im2col": windows.by_image,
    "col2im": windows.by_image,
    "dropout": sampling.draw,
    "dropout_grad": sampling.dropout_grad,
    "bernoulli": sampling.draw,
}


def _check_chunks(name: str, array: Any) -> None:
    if not isinstance(array, da.Array):  # dask-array's optimiser would slice through our rows
        raise TypeError(
            f"{name} is a {type(array).__module__}.Array; create it with dask.array, or convert it "
            f"with dask.array.Array({name}.dask, {name}.name, {name}.chunks, {name}.dtype)"
        )
    if any(map(math.isnan, array.shape)):
        raise ValueError(
            f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes() first"
        )


def run(op: Op, inputs: Sequence[Any], params: dict[str, Any]) -> Any:
    """Return the Dask results of a call, without computing anything."""
    if op.name not in ADAPTERS:
        raise TypeError(
            f"{op.name}: Dask arrays are not supported; apply it to each chunk with map_blocks"
        )
    given = dict(zip(op.input_names, inputs, strict=True))
    maskable, mask = op.input_names[0] if "where" in given and "w" not in given else None, None
    try:
        for name, array in given.items():
            if is_dask(array):
                _check_chunks(name, array)
                if name == maskable and is_masked(array._meta):
                    mask = map_chunks("mask", np.ma.getmaskarray, array, bool)
                    given[name] = map_chunks("data", np.ma.getdata, array, array.dtype)
                as_array(name, given[name]._meta)
    except (TypeError, ValueError) as error:
        raise named_error(op.name, error) from None
    specs = op.infer(*given.values(), **params)
    if mask is not None:
        given["where"] = ~mask if given["where"] is None else ~mask & given["where"]
    return ADAPTERS[op.name](op, list(given.values()), specs, **params)
