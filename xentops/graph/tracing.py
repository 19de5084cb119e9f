"""jit and grad: running plain NumPy code on lazy values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from .. import _array_methods  # by module, so that cloudpickle does not meet its ContextVar
from .._array_methods import call_traced
from .._op import PLACEHOLDER, Expr, array_spec, as_expr, holds_lazy, variable
from .._origins import NOWHERE
from . import trees
from .autodiff import checked_gradients
from .plans import GRAD_ARGUMENT, PlanCache, make_plan
from .structure import Structure

_Function = Callable[..., Any]


def trace(
    f: _Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Expr], list[Expr], trees.Outline]:
    """Call `f` on placeholders for its arguments; return them and its flattened results."""
    leaves: list[Any] = []
    parameters: list[Expr] = []

    def stand_in(outline: trees.Outline) -> Expr:
        node = leaves[len(parameters)]
        if type(node) is not Expr:
            node = Expr(PLACEHOLDER, (), {"name": f"arg{len(parameters)}"}, array_spec(node))
            node.weak = outline[0] == trees.NUMBER
        parameters.append(node)
        return node

    outputs: list[Any] = []
    args, kwargs = trees.unflatten(trees.flatten((args, kwargs), leaves), stand_in)
    outline = trees.flatten(call_traced(f, args, kwargs), outputs)
    return parameters, [as_expr(x) for x in outputs], outline


def jit(f: _Function) -> _Function:
    """Return `f` as a fused plan, traced once for each set of shapes and dtypes.

    Parameters
    ----------
    f : callable
        Plain NumPy code. It takes and returns arrays, numbers, and tuples, lists and dicts of
        them. Its side effects, and its reads of other variables, happen only while it is traced.
        A new value of a bool, string or None argument traces it again.

    Examples
    --------
    >>> stable = xo.jit(lambda x: np.log(np.exp(x).sum()))
    >>> float(stable(np.array([1000.0, -np.inf])))
    1000.0
    """
    _check_callable("jit", f)
    plans = PlanCache()

    @functools.wraps(f)
    def jitted(*args: Any, **kwargs: Any) -> Any:
        if _array_methods.tracing.get():
            return f(*args, **kwargs)
        # Plain arrays by position need no flattening, which a small call would feel.
        leaves: Any = args
        key: Any = []
        for x in args:
            if type(x) is not ndarray:
                key = None
                break
            key += x.shape, x.dtype
        if key is None or kwargs:
            leaves = []
            key = trees.flatten((args, kwargs) if kwargs else args, leaves), not kwargs
        plan = plans.get(key := tuple(key))
        if plan is None:
            if Expr in map(type, leaves):
                return f(*args, **kwargs)
            parameters, outputs, outline = trace(f, args, kwargs)
            plan = plans.add(key, make_plan(outputs, outline, [[x] for x in parameters], {}))
        return plan(*leaves)

    return jitted


def value_and_grad(f: _Function, argnums: int | Sequence[int] = 0) -> _Function:
    """Return a function that gives the value of `f` and its gradient.

    Parameters
    ----------
    f : callable
        Plain NumPy code that returns a scalar. It runs on every call; wrap the result in `jit`
        to skip that.
    argnums : int or tuple of ints
        The positional arguments to differentiate by. Each is an array, a number, or a tuple, list
        or dict of them, and its gradient is nested alike. Integers count as float64.

    Examples
    --------
    >>> value, gradient = xo.value_and_grad(lambda x: (x**2).sum())(np.array([1.0, 2.0]))
    >>> float(value), gradient
    (5.0, array([2., 4.]))
    """
    return _differentiated("value_and_grad", f, argnums)


def grad(f: _Function, argnums: int | Sequence[int] = 0) -> _Function:
    """Return a function that gives the gradient of `f`.

    Parameters
    ----------
    f, argnums
        As for `value_and_grad`.

    Examples
    --------
    >>> float(xo.grad(xo.grad(lambda x: x**3))(2.0))
    12.0
    """
    return _differentiated("grad", f, argnums)


def _check_callable(caller: str, f: object) -> None:
    if not callable(f):
        raise TypeError(f"{caller}: f must be a function, got {type(f).__name__}")


def _differentiated(caller: str, f: _Function, argnums: int | Sequence[int]) -> _Function:
    _check_callable(caller, f)
    several = isinstance(argnums, (tuple, list, range))
    numbers: Any = tuple(argnums) if several else (argnums,)  # type: ignore[arg-type]
    if not all(isinstance(i, (int, np.integer)) for i in numbers):
        raise TypeError(f"{caller}: argnums must be an int or a tuple of ints, got {argnums!r}")

    @functools.wraps(f)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        # Inside another trace, or on lazy values, the gradients only join the graph.
        nested = _array_methods.tracing.get() or holds_lazy(args) or holds_lazy(kwargs.values())
        leaves: list[Any] = []
        wrt: list[Expr] = []

        def stand_in(outline: trees.Outline) -> Expr:
            x = leaves[len(wrt)]
            weak = x.weak if type(x) is Expr else outline[0] == trees.NUMBER
            if x.dtype.kind in "biu":
                x = leaves[len(wrt)] = x.astype(np.float64)
            if nested:
                node = variable(as_expr(x))
            else:
                node = Expr(PLACEHOLDER, (), {"name": GRAD_ARGUMENT}, array_spec(x), NOWHERE)
            node.weak = weak
            wrt.append(node)
            return node

        traced, count = [*args], len(args)
        outlines: dict[int, trees.Outline] = {}
        for i in numbers:
            if not -count <= i < count:
                raise TypeError(
                    f"{caller}: argnums is {argnums}, but the call has {count} positional arguments"
                )
            if i % count not in outlines:
                outlines[i % count] = outline = trees.flatten(args[i], leaves)
                traced[i] = trees.unflatten(outline, stand_in)
        cost = call_traced(f, traced, kwargs)
        if type(cost) is not Expr:
            if not isinstance(cost, (float, np.ndarray, np.generic)):
                raise TypeError(
                    f"{caller}: f must return a float scalar, got {type(cost).__name__}"
                )
            cost = as_expr(cost)

        def results() -> Any:
            found = iter(checked_gradients(caller, cost, wrt))
            by_position = {i: trees.refill(outline, found) for i, outline in outlines.items()}
            gradients = tuple(by_position[i % count] for i in numbers)
            gradient = gradients if several else gradients[0]
            return gradient if caller == "grad" else (cost, gradient)

        if nested:
            return results()
        variant = caller, several, numbers, count, *outlines.values()
        return Structure(cost, wrt).run(results, variant, leaves, {})

    return differentiated
