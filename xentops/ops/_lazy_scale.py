"""A `scale` that is lazy. The kernels take only numbers, so it is multiplied into the input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._op import Expr, Op, as_expr
from ._dtypes import compute_dtype, is_real, result_dtype


def with_scale(op: Op, scale: Any, where: Any = None) -> Callable[..., Any]:
    """Return `op`, or for a lazy `scale` a stand-in that applies it to the first input.

    `where` tells which entries of that input are present.
    """
    if not isinstance(scale, Expr):
        return op

    def call(x: Any, *others: Any, **params: Any) -> Any:
        x, name = as_expr(x), op.input_names[0]
        unscaled = op(x, *others, **params)  # checks the call, and knows the results' dtypes
        dtype = result_dtype(name, x.dtype, numpy_path=True)
        if is_real(dtype):
            dtype = compute_dtype(dtype)  # half precision would round the product, or overflow
        # Absent entries may hold NaN, which must not reach the gradient for the scale.
        present = x if where is None else np.where(where, x, np.zeros((), x.dtype))
        results = op(_cast(scale * _cast(present, dtype), dtype), *others, **params)
        if type(results) is not tuple:
            return _cast(results, unscaled.dtype)
        # A loss is followed by its gradients, of which the first input's passes the product too.
        gradients = dict(enumerate(params.get("wrt", ()), 1))
        return tuple(
            _cast(result * scale if gradients.get(i) == name else result, unscaled[i].dtype)
            for i, result in enumerate(results)
        )

    return call


def _cast(value: Any, dtype: Any) -> Any:
    return value if value.dtype == dtype else value.astype(dtype)
