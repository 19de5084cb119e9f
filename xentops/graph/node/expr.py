"""The one node type, its leaves and marks, and how nodes are built."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ...core.arrays import Array, as_array
from ...core.op import Op, plain
from ...core.specs import Spec, array_spec
from ...runtime.takeover import tracing
from ...shape import Check, Symbolic, is_symbolic
from .face import ArrayMethods, dispatch
from .numbers import Number, as_operand
from .origins import NOWHERE, Origin, current_origin
from .snapshots import snapshot

_NO_SPEC = Spec((), np.dtype(object))
_BORROWERS = {"arange", "eye"} | {
    name + suffix for name in ("empty", "full", "ones", "zeros") for suffix in ("", "_like")
}


class Expr(ArrayMethods):
    """A lazy array: an op applied to other lazy arrays.

    It takes operators, indexing, the usual array methods, NumPy's functions and xentops'.
    Make one with `lazy` or `placeholder`, and compute it with `eval` or `function`.

    Examples
    --------
    >>> x = xo.placeholder("x", ("n", 3))
    >>> total = np.square(x).sum(axis=1)
    >>> total.shape
    (n,)
    >>> total.eval(x=[[1, 2, 3]])
    array([14.])
    """

    __slots__ = ("checks", "depth", "inputs", "op", "origin", "params", "spec")

    def __init__(
        self,
        op: Op,
        inputs: tuple[Any, ...],
        params: dict[str, Any],
        spec: Any,
        origin: Origin | None = None,
        checks: tuple[Check, ...] = (),
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.params = params
        self.spec = spec  # a plain tuple for a node with several results, which users never see
        self.shape, self.dtype = spec if type(spec) is Spec else _NO_SPEC
        self.origin = origin or current_origin()
        self.checks = checks
        self.weak = False
        self.memory = self.container = None
        depth = 0
        for x in inputs:
            if x is not None and x.depth > depth:
                depth = x.depth
        self.depth: int = depth + 1

    def with_inputs(self, inputs: tuple[Any, ...]) -> Expr:
        """Return this node on other inputs of the same shapes and dtypes."""
        return Expr(self.op, inputs, self.params, self.spec, self.origin, self.checks)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = dispatch(function, args, kwargs)
        # What only borrows our shape, as zeros_like does, must still lead `eval` to its sizes.
        if function.__name__ in _BORROWERS and is_symbolic(result.shape):
            return variable(result, self)
        return result

    def __repr__(self) -> str:
        return f"<Expr {self.params.get('name', self.op.name)}: {self.dtype} {self.shape}>"


def defer(op: Op, inputs: Sequence[Any], params: dict[str, Any]) -> Any:
    """Build the node, or the tuple of nodes, for a call of `op`."""
    nodes = []
    for x in inputs:
        if type(x) is not Expr:
            x = x if x is None else as_expr(x)
        elif x.memory:
            check_current(x)
        nodes.append(x)
    try:
        spec, _, checks = op.bound(nodes, params)
    except (TypeError, ValueError, IndexError) as error:
        current_origin().blame(error)
        raise
    node = Expr(op, tuple(nodes), params, spec, current_origin(), checks)
    return node if type(spec) is Spec else results(node)


def check_current(x: Expr) -> Expr:
    """Refuse a value that NumPy would have changed since it was made."""
    if x.memory and x.memory.overwritten_in is (tracing.get() or False):
        raise TypeError(
            "this array was changed in place through another name or a view, which a traced "
            "function cannot follow; write `a = a + b` for `a += b`, or a.at[index].add(b)"
        )
    return x


def results(node: Expr) -> tuple[Expr, ...]:
    """Return a node for each result of an op that has several."""
    found: list[Expr] = []
    for spec in node.spec:
        found.append(Expr(RESULT, (node,), {"position": len(found)}, spec, node.origin))
    return tuple(found)


def structural_op(name: str, pullback: Callable[..., Sequence[Any]] | None = None) -> Op:
    """Make an op that marks a place in the graph, and is neither bound nor run."""
    return Op(name, (), NotImplemented, pullback, kind="mark")


PLACEHOLDER = structural_op("placeholder")  # an argument, with the param `name`
LAZY = structural_op("lazy")  # the param `array`, read anew at every evaluation
CONSTANT = structural_op("constant")  # the param `array`, which never changes
RESULT = structural_op("result")  # the result at `position` of a node that has several
# Its first input, as something to differentiate by. No rewrite looks through it or merges it.
VARIABLE = structural_op("variable", lambda inputs, y, g, wanted: [g, None][: len(inputs)])
# The gradients of its first input for the others, worked out when a plan is made.
GRADIENT = structural_op("gradient")
SIZE = Op("size", (), plain(lambda size: Spec((), np.dtype(np.intp)), lambda size: np.intp(size)))


def variable(x: Expr, *sized_by: Expr) -> Expr:
    """Return `x` as a node of its own, keeping a node that binds its sizes within reach."""
    return Expr(VARIABLE, (check_current(x), *sized_by), {}, x.spec)


def defer_gradients(cost: Expr, wrt: Sequence[Expr]) -> tuple[Expr, ...]:
    """Return the gradients of a scalar. A pullback may use this on its own `variable` nodes."""
    return results(Expr(GRADIENT, (cost, *wrt), {}, tuple([x.spec for x in wrt]), cost.origin))


def is_weak(value: object) -> bool:
    """Tell whether `value` is, or stands for, a Python number, which yields to arrays' dtypes."""
    return value.weak if type(value) is Expr else value.__class__ in (int, float, complex, Symbolic)


def as_expr(value: Any) -> Expr:
    """Return an operand as a node."""
    if type(value) is Expr:
        return value
    if type(value) is np.ndarray:
        return constant(snapshot(value))
    if type(value) is Number:
        return as_expr(as_operand(value))
    if isinstance(value, (list, tuple)) and holds_lazy(value):
        return np.stack([as_expr(item) for item in value])  # type: ignore[return-value]
    if type(value) is Symbolic:
        node = defer(SIZE, (), {"size": value})
    else:
        node = constant(snapshot(as_array("operand", value)))
    node.weak = is_weak(value)
    return node


def constant(array: Array) -> Expr:
    """Return a node for an array that nobody will write to."""
    return Expr(CONSTANT, (), {"array": array}, array_spec(array), NOWHERE)


def holds_lazy(values: Iterable[Any]) -> bool:
    """Tell whether any of `values` is, or nests, a lazy value or a named size."""
    for value in values:
        if type(value) in (Expr, Symbolic, Number):
            return True
        if isinstance(value, (list, tuple, dict)) and holds_lazy(
            value.values() if isinstance(value, dict) else value
        ):
            return True
    return False
