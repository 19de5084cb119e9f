"""How lazy values take over a call of one of xentops' functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.dtypes import compute_dtype, is_real, result_dtype
from ..core.op import Op
from ..ops.strong import times
from .node.expr import Expr, as_expr, defer

NAME = "lazy"


def accept(value: Any, name: str = "") -> Expr:
    return as_expr(value)


def run(op: Op, inputs: Sequence[Any], params: dict[str, Any]) -> Any:
    """Build the nodes. The kernels take no lazy `scale`, so that is multiplied into the input."""
    if type(scale := params.get("scale")) is not Expr:
        return defer(op, inputs, params)
    x, name, params = as_expr(inputs[0]), op.input_names[0], {**params, "scale": 1.0}
    unscaled = defer(op, inputs, params)  # checks the call, and knows the results' dtypes
    dtype = result_dtype(name, x.dtype, numpy_path=True)
    if is_real(dtype):
        dtype = compute_dtype(dtype)  # half precision would round the product, or overflow
    results = defer(op, (SCALED(x.astype(dtype), scale.astype(dtype)), *inputs[1:]), params)
    if type(results) is not tuple:
        return results.astype(unscaled.dtype)
    # A loss is followed by its gradients, of which the first input's passes the product too.
    gradients = dict(enumerate(params.get("wrt", ()), 1))
    return tuple(
        (result * scale if gradients.get(i) == name else result).astype(unscaled[i].dtype)
        for i, result in enumerate(results)
    )


SCALED = Op(
    "scale",
    ("x", "scale"),
    lambda x, _: (x, np.errstate(all="ignore")(np.multiply)),
    lambda inputs, y, g, wanted: [times(g, inputs[1]), times(g, inputs[0])],
    kind="elementwise",
    in_place=(0,),
)
