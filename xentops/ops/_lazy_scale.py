"""A `scale` that is lazy. The kernels take only numbers, so it is multiplied into the input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._arrays import Array
from .._numbers import as_operand
from .._op import Expr, Op, Spec, as_expr
from ._dtypes import compute_dtype, is_real, result_dtype
from ._strong import times


@np.errstate(all="ignore")
def _impl(x: Array, scale: Array, out: Array | None = None) -> Any:
    return np.multiply(x, scale, out=out)


def _pullback(inputs: Sequence[Any], _output: Any, upstream: Any, _wanted: Any) -> Sequence[Any]:
    x, scale = inputs
    return times(upstream, scale), times(upstream, x)


SCALED = Op(
    "scale", ("x", "scale"), lambda x, _: Spec(x.shape, x.dtype), _impl, _pullback, in_place=(0,)
)


def with_scale(op: Op, scale: Any) -> Callable[..., Any]:
    """Return `op`, or for a lazy `scale` a stand-in that applies it to the first input."""
    if not isinstance(scale := as_operand(scale), Expr):
        return op

    def call(x: Any, *others: Any, **params: Any) -> Any:
        x, name = as_expr(x), op.input_names[0]
        unscaled = op(x, *others, **params)  # checks the call, and knows the results' dtypes
        dtype = result_dtype(name, x.dtype, numpy_path=True)
        if is_real(dtype):
            dtype = compute_dtype(dtype)  # half precision would round the product, or overflow
        results = op(SCALED(x.astype(dtype), scale.astype(dtype)), *others, **params)
        if type(results) is not tuple:
            return results.astype(unscaled.dtype)
        # A loss is followed by its gradients, of which the first input's passes the product too.
        gradients = dict(enumerate(params.get("wrt", ()), 1))
        return tuple(
            (result * scale if gradients.get(i) == name else result).astype(unscaled[i].dtype)
            for i, result in enumerate(results)
        )

    return call
