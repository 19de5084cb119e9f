"""The pullback of every loss.

The derivatives that its kernel does not give, of higher order or for class weights, come from
differentiating its formula.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.dtypes import is_floating
from ..core.losses import per_row
from ..core.op import Op
from .node.expr import as_expr, defer_gradients, variable


def loss_pullback(
    op: Op, inputs: Sequence[Any], _outputs: Any, upstreams: Any, wanted: Any, **params: Any
) -> list[Any]:
    """Return the gradients for the inputs of an op of the kind "loss"."""
    asked, wrt = tuple(itertools.compress(op.input_names, wanted)), params.pop("wrt")
    if not wrt and set(asked) <= set(op.gradients):
        _, *found = op(*inputs[:-1], upstreams[0], **params, wrt=asked)
    else:
        named = dict(zip(op.input_names, inputs, strict=True))
        for name in {*asked, *wrt}:
            x = named[name]
            named[name] = variable(x if is_floating(x.dtype) else x.astype(np.float64))
        *arguments, weights = named.values()
        assert op.formula
        results = [loss := op.formula(*arguments, **params)]
        if wrt and weights is not None:
            loss = loss * per_row(weights, loss.ndim, params.get("axis", -1))
        results += defer_gradients(loss.sum(), [named[name] for name in wrt]) if wrt else ()
        total = sum(
            (u * x).sum() for u, x in zip(upstreams, results, strict=False) if u is not None
        )
        found = list(defer_gradients(as_expr(total), [named[name] for name in asked]))
    by_name = dict(zip(asked, found, strict=False))  # other results may follow
    return [by_name.get(name) for name in op.input_names]
