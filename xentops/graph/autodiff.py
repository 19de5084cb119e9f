"""Reverse-mode differentiation.

`gradients` only marks what is wanted. The backward pass runs when a plan is made: by then the sizes
are known and the cost is fused, so it differentiates stable kernels.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..core.dtypes import is_floating
from ..shape import ShapeError
from .losses import loss_pullback
from .node.expr import GRADIENT, RESULT, VARIABLE, Expr, as_expr, defer_gradients, results
from .node.face import call_traced
from .node.origins import inheriting
from .numpy.elementwise import ASTYPE, astype, gradient_dtype
from .numpy.layout import RESHAPE, TRANSPOSE, zeros
from .numpy.reductions import unbroadcast
from .rewriting import transform
from .walk import topological


def gradients(cost: Expr, wrt: Expr | Sequence[Expr]) -> Any:
    """Return the gradient of a scalar expression.

    Parameters
    ----------
    cost : Expr
        A floating-point scalar.
    wrt : Expr, or a list of them
        Leaves or intermediate values, of floating-point dtype.

    Returns
    -------
    Expr, or a list of them
        Each has the shape and dtype of its `wrt`, and is 0 if `cost` does not depend on it.

    Examples
    --------
    >>> x = xo.placeholder("x", ("n",))
    >>> xo.gradients((x**2).sum(), x).eval(x=[1.0, 2.0])
    array([2., 4.])
    """
    targets: list[Any] = list(wrt) if isinstance(wrt, (list, tuple)) else [wrt]
    for x in cost, *targets:
        if not isinstance(x, Expr):
            raise TypeError(
                f"gradients: cost and wrt must be lazy values, got {type(x).__name__}; "
                "start from xentops.lazy or xentops.placeholder"
            )
    found = checked_gradients("gradients", cost, targets)
    # Report a missing pullback now, though the plan's backward pass would find it too.
    if any(x.op.pullback is None and x.op.kind == "opaque" for x in _dependents(cost, targets)):
        differentiate(found)
    return list(found) if isinstance(wrt, (list, tuple)) else found[0]


def checked_gradients(caller: str, cost: Expr, wrt: Sequence[Expr]) -> tuple[Expr, ...]:
    """Mark the gradients as wanted, if they exist."""
    if cost.shape != ():
        raise ShapeError(
            f"{caller}: the cost has shape {cost.shape}; reduce it to a scalar, as with .sum()"
        )
    for x in cost, *wrt:
        if not is_floating(x.dtype):
            what = "the cost" if x is cost else "a value to differentiate by"
            raise TypeError(f"{caller}: {what} has dtype {x.dtype}; it must be real floating-point")
    return defer_gradients(cost, wrt)


def differentiate(outputs: Sequence[Expr]) -> list[Expr]:
    """Replace every gradient mark by its backward pass, inner ones first."""
    return call_traced(transform, (outputs, lambda op: [_backward] * (op is GRADIENT), []), {})


def _dependents(cost: Expr, wrt: Sequence[Expr]) -> dict[Expr, None]:
    """Return, in order, the nodes behind `cost` that vary smoothly with `wrt`."""
    targets = set(wrt)
    found: dict[Expr, None] = {}
    for node in topological([cost], min((x.depth for x in wrt), default=0)):
        if node in targets or (
            node.dtype.kind not in "biu" and any(x in found for x in node.inputs)
        ):
            found[node] = None
    return found


def _backward(mark: Expr) -> tuple[Expr, ...]:
    cost, *wrt = mark.inputs
    varying = _dependents(cost, wrt)
    upstreams: dict[Expr, Any] = {cost: astype(1, cost.dtype)}
    for node in reversed(varying):
        wanted = [x in varying for x in node.inputs]
        if node not in upstreams or not any(wanted):
            continue
        if node.op is RESULT:
            (source,), position = node.inputs, node.params["position"]
            parts = upstreams.setdefault(source, [None] * len(source.spec))
            parts[position] = _add(parts[position], upstreams[node])
            continue
        with inheriting(node.origin):
            pulled = _pull_back(node, upstreams[node], wanted)
            for x, needed, g in zip(node.inputs, wanted, pulled, strict=True):
                if needed and g is not None:
                    g = as_expr(g)
                    g = unbroadcast(g if g.shape == x.shape else _widened(g), x.shape)
                    g = g if g.dtype == x.dtype else astype(g, gradient_dtype(x.dtype))
                    upstreams[x] = _add(upstreams.get(x), g)
    return tuple(
        astype(upstreams[x], x.dtype) if x in upstreams else zeros(x.shape, x.dtype) for x in wrt
    )


def _widened(g: Expr) -> Expr:
    """Half precision is rounded to once, at the end, and is widened before any arithmetic."""
    return astype(g, gradient_dtype(g.dtype))


def _add(total: Expr | None, g: Expr) -> Expr:
    return g if total is None else _widened(total) + _widened(g)


def _pull_back(node: Expr, upstream: Any, wanted: list[bool]) -> Sequence[Any]:
    pullback = partial(loss_pullback, node.op) if node.op.kind == "loss" else node.op.pullback
    if pullback is None or any(x is not None and x.dtype.kind == "c" for x in node.inputs):
        reason = "it has no pullback" if pullback is None else "its input is complex"
        error = TypeError(f"{node.op.name} cannot be differentiated: {reason}")
        node.origin.blame(error)
        raise error

    def fitted(g: Expr | None, y: Expr) -> Expr | None:
        if g is None or node.op in (ASTYPE, RESHAPE, TRANSPOSE, VARIABLE):
            return g
        return astype(g, y.dtype) if node.op.kind == "opaque" else _widened(g)

    if type(upstream) is list:
        outputs = results(node)
        upstream = tuple(map(fitted, upstream, outputs))
        return pullback(node.inputs, outputs, upstream, wanted, **node.params)
    return pullback(node.inputs, node, fitted(upstream, node), wanted, **node.params)
