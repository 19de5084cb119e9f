"""The op record and the one node type: how a call goes eager or lazy."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from typing import Any, NamedTuple

import numpy as np

from ._array_methods import ArrayMethods, dispatch, tracing
from ._arrays import Array, as_array, is_dask, named_error
from ._numbers import Number, as_operand
from ._origins import NOWHERE, Origin, current_origin
from ._snapshots import snapshot
from .shape import Check, Shape, Symbolic, is_symbolic, pending_checks


class Spec(NamedTuple):
    """What a shape rule knows of a value."""

    shape: Shape
    dtype: np.dtype[Any]


class Op:
    """An operation with its shape rule, implementation and pullback.

    Inputs are arrays (None for one left out); params are hashable options.

    - ``infer(*inputs, **params)`` reads only the inputs' shape and dtype, and returns a
      `Spec`, or a plain tuple of them for an op with several results.
    - ``impl(*arrays, **params)`` computes. It also takes ``out=`` if `in_place` is not empty.
    - ``pullback(inputs, output, upstream, wanted, **params)`` returns one gradient or None per
      input, written with ordinary ops. `wanted` tells, per input, whether its gradient is
      needed. With several results, `output` and `upstream` are tuples, and the upstream of an
      unused result is None. A gradient may keep its broadcast shape and any float dtype.
    - ``prepare(*specs, **params)``, if given, is called once per plan with concrete sizes. It
      returns a quicker stand-in for `impl` that takes the arrays (and ``out=``) but no params.
    - `in_place` lists the inputs that ``out`` may be. With several results,
      ``out_result(**params)`` tells which one ``out`` receives, or None.
    - `views`: the result may share memory with the first input. Other ops return new arrays.
    - `random`: each node draws afresh on every evaluation, and is never merged or folded. Pass
      the Generator as an input, so that plans are shared between generators: `impl` receives
      it as a 0-d object array.
    - `opaque`: users' code, which may keep its inputs or return memory that is not ours.
    - `takes_scalars`: `impl` accepts NumPy scalars in place of 0-d arrays.
    """

    # Set by the package's top floor: runs an op whose inputs include a Dask array.
    on_dask: Callable[[Op, Sequence[Any], dict[str, Any]], Any]

    def __init__(
        self,
        name: str,
        input_names: tuple[str, ...],
        infer: Callable[..., Any],
        impl: Callable[..., Any],
        pullback: Callable[..., Sequence[Any]] | None = None,
        *,
        prepare: Callable[..., Callable[..., Any]] | None = None,
        in_place: tuple[int, ...] = (),
        out_result: Callable[..., int | None] | None = None,
        views: bool = False,
        random: bool = False,
        opaque: bool = False,
        takes_scalars: bool = False,
    ) -> None:
        self.name = name
        self.input_names = input_names
        self.infer = infer
        self.impl = impl
        self.pullback = pullback
        self.prepare = prepare
        self.in_place = in_place
        self.out_result = out_result
        self.views = views
        self.random = random
        self.opaque = opaque
        self.takes_scalars = takes_scalars
        # Ops are told apart by identity, so a pickle names one. Users' go by value.
        self.pickled_as: Any = None
        module = sys._getframe(1).f_globals.get("__name__", "")
        if module.startswith("xentops.") and not opaque:
            _OPS[name] = self
            self.pickled_as = _find_op, (module, name)

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __deepcopy__(self, memo: object) -> Op:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.pickled_as or super().__reduce_ex__(protocol)

    def __call__(self, *inputs: Any, out: Any = None, **params: Any) -> Any:
        """Compute now, or build a node or a Dask graph if an input is one."""
        arrays = []
        # A draw made while tracing would be frozen into the plan.
        deferred: Callable[..., Any] | None = defer if self.random and tracing.get() else None
        for name, value in zip(self.input_names, inputs, strict=True):
            if value is not None and type(value) is not np.ndarray:
                value = accept(self.name, name, value)
                if type(value) is Expr:
                    deferred = defer
                elif not isinstance(value, np.ndarray):
                    deferred = deferred or Op.on_dask
            arrays.append(value)
        if deferred is None:
            if out is not None:
                params["out"] = out
            return self.impl(*arrays, **params)
        if out is not None:
            raise TypeError(f"{self.name}: out cannot be used with lazy or Dask arguments")
        return deferred(self, arrays, params)


_OPS: dict[str, Op] = {}


def _find_op(_module: str, name: str) -> Op:
    """Look up a pickled op by its name alone, since it may have moved."""
    importlib.import_module("xentops.graph")
    return _OPS[name]


def accept(function: str, name: str, value: Any) -> Any:
    """Convert a required argument to an array, unless it is lazy or a Dask array."""
    if type(value) is np.ndarray or type(value) is Expr or is_dask(value):
        return value
    # `jit` traces a list of numbers one by one.
    if tracing.get() and type(value) is not Symbolic and holds_lazy([value]):
        return as_expr(value)
    try:
        return as_array(name, value)
    except (TypeError, ValueError) as error:
        raise named_error(function, error) from None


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


# What the shape rules have answered. `grad` builds the same nodes again on every call.
_inferred: dict[tuple[Any, ...], tuple[Any, tuple[Check, ...]]] = {}
_MOST_INFERRED = 4096


def defer(op: Op, inputs: Sequence[Any], params: dict[str, Any]) -> Any:
    """Build the node, or the tuple of nodes, for a call of `op`."""
    nodes = []
    question: list[Any] = [op, *params.items()] if params else [op]
    for x in inputs:
        if x is None:
            question.append(None)
        else:
            x = x if type(x) is Expr else as_expr(x)
            if x.memory:
                check_current(x)
            question.append(x.spec)
        nodes.append(x)
    answer = _inferred.get(key := tuple(question))
    if answer is None:
        answer = copy_context().run(_infer, op, nodes, params)
        if len(_inferred) >= _MOST_INFERRED:
            _inferred.clear()
        if not op.opaque:
            _inferred[key] = answer
    spec, checks = answer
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


def _infer(op: Op, nodes: Sequence[Any], params: dict[str, Any]) -> tuple[Any, tuple[Check, ...]]:
    checks: list[Check] = []
    pending_checks.set(checks)
    try:
        return op.infer(*nodes, **params), tuple(checks)
    except (TypeError, ValueError, IndexError) as error:
        if len(error.args) == 1 and not str(error).startswith(op.name):
            error.args = (f"{op.name}: {error}",)
        current_origin().blame(error)
        raise


def results(node: Expr) -> tuple[Expr, ...]:
    """Return a node for each result of an op that has several."""
    found: list[Expr] = []
    for spec in node.spec:
        found.append(Expr(RESULT, (node,), {"position": len(found)}, spec, node.origin))
    return tuple(found)


def structural_op(name: str, pullback: Callable[..., Sequence[Any]] | None = None) -> Op:
    """Make an op that marks a place in the graph, and is neither inferred nor run."""
    return Op(name, (), NotImplemented, NotImplemented, pullback)


PLACEHOLDER = structural_op("placeholder")  # an argument, with the param `name`
LAZY = structural_op("lazy")  # the param `array`, read anew at every evaluation
CONSTANT = structural_op("constant")  # the param `array`, which never changes
RESULT = structural_op("result")  # the result at `position` of a node that has several
# Its first input, as something to differentiate by. No rewrite looks through it or merges it.
VARIABLE = structural_op("variable", lambda inputs, y, g, wanted: [g, None][: len(inputs)])
# The gradients of its first input for the others, worked out when a plan is made.
GRADIENT = structural_op("gradient")
SIZE = Op("size", (), lambda size: Spec((), np.dtype(np.intp)), lambda size: np.intp(size))


def variable(x: Expr, *sized_by: Expr) -> Expr:
    """Return `x` as a node of its own, keeping a node that binds its sizes within reach."""
    return Expr(VARIABLE, (check_current(x), *sized_by), {}, x.spec)


def defer_gradients(cost: Expr, wrt: Sequence[Expr]) -> tuple[Expr, ...]:
    """Return the gradients of a scalar. A pullback may use this on its own `variable` nodes."""
    return results(Expr(GRADIENT, (cost, *wrt), {}, tuple([x.spec for x in wrt]), cost.origin))


def is_floating(dtype: np.dtype[Any]) -> bool:
    """Tell whether values of this dtype can have a gradient."""
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name == "bfloat16")


def array_spec(array: Any) -> Spec:
    """Return an array's spec, in native byte order as every computed result is."""
    dtype = array.dtype
    return tuple.__new__(Spec, (array.shape, dtype if dtype.isnative else dtype.newbyteorder()))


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


Symbolic.as_value = as_expr
