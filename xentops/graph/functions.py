"""Running expressions: `Expr.eval` and `function`."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.op import Op, plain
from ..core.specs import Spec
from ..runtime.takeover import tracing
from ..shape import Shape, ShapeError, same_shape
from . import trees
from .caches import PlanCache
from .leaves import bind_sizes, convert
from .node.expr import LAZY, PLACEHOLDER, Expr, as_expr, defer
from .node.face import handles
from .numpy.elementwise import astype
from .plans import bind, make_plan, missing_value
from .structure import Structure
from .walk import topological


@handles("eval")
def _eval(expr: Expr, values: Mapping[str, Any]) -> Any:
    if tracing.get():
        raise TypeError("eval() needs a value, but this one is being traced; return it as it is")
    structure = Structure([expr])
    names = [leaf.params["name"] for leaf in structure.placeholders]
    for name in names:
        if name not in values:
            raise missing_value(name)
    arrays = [convert(leaf, values[leaf.params["name"]]) for leaf in structure.placeholders]
    # A size that no placeholder in the graph gives may come as a keyword of its own.
    known = {k: v for k, v in values.items() if type(v) is int and k not in names}
    sizes = bind_sizes(structure.placeholders, arrays, known) if values else {}
    plan, constants = structure.plan(
        lambda: trees.flat(expr), tuple(sizes.items()), len(arrays), sizes
    )
    return plan.run(*arrays, *constants)


class Function:
    """What `function` returns: call it with an array for each input, by position or by name."""

    def __init__(
        self, inputs: Sequence[Expr], outputs: Any, updates: Mapping[Expr, Any], rewrite: bool
    ) -> None:
        self.inputs, self.rewrite = list(inputs), rewrite
        self._names = [x.params["name"] for x in inputs]
        self._plans = PlanCache()
        results = tuple(outputs) if isinstance(outputs, list) else outputs
        new_values = [_new_value(leaf, value) for leaf, value in updates.items()]
        self._targets = [leaf.params["array"] for leaf in updates]
        self._check_targets()
        leaves: list[Any] = []
        self._outline = trees.flatten((results, new_values) if updates else results, leaves)
        self.outputs = [as_expr(leaf) for leaf in leaves]
        known = set(inputs)
        for node in topological(self.outputs):
            if node.op is PLACEHOLDER and node not in known:
                raise ValueError(
                    f"function: the outputs need the placeholder {node.params['name']!r}; "
                    "add it to the inputs"
                )

    def arrays(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """Return a call's arguments in the inputs' order and dtypes."""
        if named or len(args) != len(self._names):
            rest = self._names[len(args) :]
            if len(args) > len(self._names) or sorted(named) != sorted(rest):
                raise TypeError(
                    f"this function takes ({', '.join(self._names)}), "
                    f"but got {len(args)} values by position and {sorted(named)} by name"
                )
            args = [*args, *(named[name] for name in rest)]
        return [
            a
            if type(a) is Expr or (type(a) is np.ndarray and a.dtype is x.dtype)
            else convert(x, a)
            for x, a in zip(self.inputs, args, strict=True)
        ]

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        arrays = self.arrays(args, named)
        if tracing.get() or Expr in map(type, arrays):
            return self._inline(arrays)
        shapes = tuple([a.shape for a in arrays])
        if plans := self._plans.get(shapes):
            run = plans[0].run
        else:
            groups, sizes = [[x] for x in self.inputs], bind_sizes(self.inputs, arrays)
            plan = make_plan(self.outputs, self._outline, groups, sizes, self.rewrite)
            run = self._plans.add(shapes, plan).run
        if not self._targets:
            return run(*arrays)
        self._check_targets()
        results, new_values = run(*arrays)
        # Python looks for Ctrl-C only between its own instructions, and this is a single one.
        list(map(operator.setitem, self._targets, itertools.repeat(...), new_values))
        return results

    def _check_targets(self) -> None:
        if not all(target.flags.writeable for target in self._targets):
            raise ValueError("function: an array in updates is read-only")

    def _inline(self, values: Sequence[Any]) -> Any:
        if self._targets:
            raise TypeError("a function with updates cannot be traced or take lazy arguments")
        pairs = zip(self.inputs, values, strict=True)
        given = {x: astype(value, x.dtype, casting="same_kind") for x, value in pairs}
        sizes = bind_sizes(self.inputs, list(given.values()))
        return trees.refill(self._outline, bind(self.outputs, given, sizes))


def _new_value(leaf: Any, value: Any) -> Expr:
    if not isinstance(leaf, Expr) or leaf.op is not LAZY:
        raise TypeError(
            f"function: a key of updates must be xentops.lazy of an array, got {leaf!r}"
        )
    new = astype(as_expr(value), leaf.dtype, casting="same_kind")
    return new if new.shape == leaf.shape else defer(_UPDATE, (new,), {"shape": leaf.shape})


def _infer_update(new: Expr, shape: Shape) -> Spec:
    if not same_shape(new.shape, shape):
        raise ShapeError(f"a new value of shape {new.shape} does not fit an array of shape {shape}")
    return Spec(shape, new.dtype)


_UPDATE = Op("updates", ("new",), plain(_infer_update, lambda new, shape: new), kind="view")


def function(
    inputs: Sequence[Expr],
    outputs: Any,
    *,
    updates: Mapping[Expr, Any] | None = None,
    rewrite: bool = True,
) -> Function:
    """Return a callable that computes `outputs` from arrays.

    Parameters
    ----------
    inputs : list of Expr
        Placeholders, in the order of the callable's arguments.
    outputs : Expr, or a list of them
        The callable returns one array or a tuple accordingly.
    updates : dict, optional
        Maps `lazy` leaves to new values. These are written into the leaves' arrays after every
        read, and only if the call succeeds.
    rewrite : bool
        False runs the graph as it was written.

    Examples
    --------
    >>> total = np.zeros(2)
    >>> x, state = xo.placeholder("x", (2,)), xo.lazy(total)
    >>> accumulate = xo.function([x], state.sum(), updates={state: state + x})
    >>> float(accumulate([1, 2])), float(accumulate([1, 2])), total
    (0.0, 3.0, array([2., 4.]))
    """
    leaves = [inputs] if isinstance(inputs, Expr) else list(inputs)
    if not all(isinstance(x, Expr) and x.op is PLACEHOLDER for x in leaves):
        raise TypeError(f"function: inputs must be a list of placeholders, got {inputs!r}")
    if len(set(leaves)) < len(leaves):
        raise ValueError("function: inputs names a placeholder twice")
    return Function(leaves, outputs, dict(updates or {}), rewrite)
