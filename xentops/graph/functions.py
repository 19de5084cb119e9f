"""Leaves, and running the expressions built on them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._array_methods import handles, tracing
from .._arrays import Array
from .._op import (
    CONSTANT,
    LAZY,
    PLACEHOLDER,
    Expr,
    Op,
    Spec,
    array_spec,
    as_expr,
    defer,
    held_array,
)
from ..ops.basics.elementwise import astype
from ..shape import Shape, ShapeError, as_shape, same_shape, size_name, substitute
from . import trees
from .plans import PlanCache, bind, make_plan
from .walk import array_key, topological

_by_structure = PlanCache()
_LARGEST_CACHED_GRAPH = 20_000  # nodes


def lazy(array: ArrayLike) -> Expr:
    """Return a lazy value that reads `array` whenever it is evaluated.

    Examples
    --------
    >>> a = np.zeros(2)
    >>> doubled = 2 * xo.lazy(a)
    >>> a += 1
    >>> doubled.eval()
    array([2., 2.])
    """
    if isinstance(array, Expr):
        return array
    held = held_array("array", array)
    return Expr(LAZY, (), {"array": held}, array_spec(held))


def placeholder(name: str, shape: Any, dtype: DTypeLike = np.float64) -> Expr:
    """Return a lazy value whose array is given later.

    Parameters
    ----------
    name : str
        The keyword under which `Expr.eval` takes it.
    shape : tuple
        Each size is an int or a name. Equal names stand for equal sizes.
    dtype : dtype
        Values are converted to it if their kind fits.

    Examples
    --------
    >>> x = xo.placeholder("x", ("n", 2))
    >>> x.sum(axis=0).eval(x=[[1, 2], [3, 4]])
    array([4., 6.])
    """
    if not isinstance(name, str):
        raise TypeError(f"placeholder: name must be a string, got {name!r}")
    try:
        sizes = as_shape(shape)
    except TypeError:
        raise TypeError(f"placeholder: shape must hold ints and names, got {shape!r}") from None
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ShapeError(f"placeholder: shape {shape} has a negative size; name an unknown one")
    return Expr(PLACEHOLDER, (), {"name": name}, Spec(sizes, array_spec(np.empty(0, dtype)).dtype))


def convert(leaf: Expr, value: Any) -> Array:
    """Return a placeholder's value in its dtype, unless that would change the value's meaning."""
    name, dtype = leaf.params["name"], leaf.dtype
    array = held_array(name, value)
    if array.dtype == dtype:
        return array
    whole = dtype.kind in "iu" and array.dtype.kind in "iu"
    if not (whole or np.can_cast(array.dtype, dtype, "same_kind") or not array.size):
        raise TypeError(f"{name} has dtype {array.dtype}, but its placeholder has {dtype}")
    converted = array.astype(dtype)
    if whole and not np.array_equal(converted, array):
        raise ValueError(f"{name} holds values that do not fit its placeholder's dtype, {dtype}")
    return converted


def bind_sizes(
    leaves: Sequence[Expr], arrays: Sequence[Any], known: Mapping[str, int] | None = None
) -> dict[str, int]:
    """Return the named sizes that the placeholders' values give."""
    sizes = dict(known or {})
    pairs = list(zip(leaves, arrays, strict=True))
    for leaf, array in pairs:
        for size, length in zip(leaf.shape, array.shape, strict=False):
            if (name := size_name(size)) is not None:
                sizes.setdefault(name, length)
    for leaf, array in pairs:
        try:
            expected = substitute(leaf.shape, sizes)
        except KeyError:
            expected = None
        if array.shape != expected:
            values = ", ".join(f"{name} = {size}" for name, size in sizes.items())
            error = ShapeError(
                f"{leaf.params['name']} has shape {array.shape}, but its placeholder has "
                f"{leaf.shape}" + (f" with {values}" if values else "")
            )
            leaf.origin.blame(error)
            raise error
    return sizes


@handles("eval")
def _eval(expr: Expr, values: Mapping[str, Any]) -> Any:
    if tracing.get():
        raise TypeError("eval() needs a value, but this one is being traced; return it as it is")
    return evaluate([expr], (trees.LAZY, None, None), values)


def evaluate(outputs: Sequence[Expr], outline: trees.Outline, values: Mapping[str, Any]) -> Any:
    """Compute a graph with the plan of an earlier one of the same structure, if there was one.

    Its arrays become arguments of the plan, which therefore holds none. Single numbers stay in the
    structure, since rewrites depend on them.
    """
    nodes = topological(outputs)
    number: dict[Any, int | None] = {None: None}
    groups: dict[Hashable, list[Expr]] = {}
    structure: list[Any] = []
    for i, node in enumerate(nodes):
        number[node], op = i, node.op
        if op is CONSTANT and not node.ndim and not node.dtype.hasobject:
            structure.append(array_key(node))
        elif op is CONSTANT or op is LAZY or op is PLACEHOLDER:
            group = groups.setdefault((id(node),) if op is PLACEHOLDER else array_key(node), [])
            group.append(node)
            structure.append((node.spec, number[group[0]]))
        else:
            inputs = [number[x] for x in node.inputs]
            structure.append((op, node.origin[1:], *inputs, *node.params.items()))

    given = {}
    for leaf, *_ in groups.values():
        if leaf.op is PLACEHOLDER:
            if (name := leaf.params["name"]) not in values:
                raise TypeError(f"no value was given for the placeholder {name!r}")
            given[leaf] = convert(leaf, values[name])
    # A size that no placeholder in the graph gives may come as a keyword of its own.
    sizes = {}
    if values:
        names = {leaf.params["name"] for leaf in given}
        known = {k: v for k, v in values.items() if type(v) is int and k not in names}
        sizes = bind_sizes(list(given), list(given.values()), known)

    key = (*structure, tuple([number[x] for x in outputs]), outline, tuple(sizes.items()))
    plan = _by_structure.get(key)
    if plan is None:
        plan = make_plan(outputs, outline, list(groups.values()), sizes)
        # A custom op's functions may close over arrays, and over values that change.
        if len(nodes) <= _LARGEST_CACHED_GRAPH and not any(node.op.opaque for node in nodes):
            _by_structure.add(key, plan)
    return plan(*[given[x] if x in given else x.params["array"] for x, *_ in groups.values()])


class Function:
    """What `function` returns: call it with an array for each input, by position or by name."""

    def __init__(
        self, inputs: Sequence[Expr], outputs: Any, updates: Mapping[Expr, Any], rewrite: bool
    ) -> None:
        self.inputs, self.rewrite = list(inputs), rewrite
        self._names = [x.params["name"] for x in inputs]
        self._targets = [leaf.params["array"] for leaf in updates]
        self._plans = PlanCache()
        results = tuple(outputs) if isinstance(outputs, list) else outputs
        new_values = [_new_value(leaf, value) for leaf, value in updates.items()]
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
        plan = self._plans.get(shapes)
        if plan is None:
            groups, sizes = [[x] for x in self.inputs], bind_sizes(self.inputs, arrays)
            plan = make_plan(self.outputs, self._outline, groups, sizes, self.rewrite)
            self._plans.add(shapes, plan)
        if not self._targets:
            return plan(*arrays)
        if not all(target.flags.writeable for target in self._targets):
            raise ValueError("function: an array in updates is read-only")
        results, new_values = plan(*arrays)
        for target, value in zip(self._targets, new_values, strict=True):
            target[...] = value
        return results

    def _inline(self, values: Sequence[Any]) -> Any:
        if self._targets:
            raise TypeError("a function with updates cannot be traced or take lazy arguments")
        pairs = zip(self.inputs, values, strict=True)
        given = {x: astype(value, x.dtype, casting="same_kind") for x, value in pairs}
        sizes = bind_sizes(self.inputs, list(given.values()))
        return trees.refill(self._outline, bind(self.outputs, given, sizes))


def _new_value(leaf: Any, value: Any) -> Expr:
    if not isinstance(leaf, Expr) or leaf.op is not LAZY:
        raise TypeError(f"function: the keys of updates must come from xentops.lazy, got {leaf!r}")
    if not leaf.params["array"].flags.writeable:
        raise ValueError("function: an array in updates is read-only")
    new = astype(as_expr(value), leaf.dtype, casting="same_kind")
    return new if new.shape == leaf.shape else defer(_UPDATE, (new,), {"shape": leaf.shape})


def _infer_update(new: Expr, shape: Shape) -> Spec:
    if not same_shape(new.shape, shape):
        raise ShapeError(f"a new value of shape {new.shape} does not fit an array of shape {shape}")
    return Spec(shape, new.dtype)


_UPDATE = Op("updates", ("new",), _infer_update, lambda new, shape: new, views=True)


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
