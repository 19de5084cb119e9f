"""`grad` and `value_and_grad`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core.arrays import as_array
from ...core.specs import array_spec
from ...runtime import takeover  # by module, so that cloudpickle does not meet its ContextVar
from .. import trees
from ..autodiff import checked_gradients
from ..node.expr import PLACEHOLDER, Expr, as_expr, check_current, holds_lazy, variable
from ..node.origins import NOWHERE
from ..node.snapshots import SMALL_BYTES
from ..plans import ARGUMENT_OF
from ..structure import Structure
from .traces import Trace, as_argument, check_callable, check_containers

_Function = Callable[..., Any]
_NAME = ARGUMENT_OF + "grad"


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


def _differentiated(caller: str, f: _Function, argnums: int | Sequence[int]) -> _Function:
    check_callable(caller, f)
    several = isinstance(argnums, (tuple, list, range))
    numbers: Any = tuple(argnums) if several else (argnums,)  # type: ignore[arg-type]
    if not all(isinstance(i, (int, np.integer)) for i in numbers):
        raise TypeError(f"{caller}: argnums must be an int or a tuple of ints, got {argnums!r}")

    @functools.wraps(f)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        # Inside another trace, or on lazy values, the gradients only join the graph.
        outer = takeover.tracing.get()
        nested = outer or holds_lazy(args) or holds_lazy(kwargs.values())
        leaves: list[Any] = []
        wrt: list[Expr] = []

        def stand_in(outline: trees.Outline) -> Expr:
            given = x = leaves[len(wrt)]
            if outline[0] == trees.SPARSE:
                raise TypeError(
                    f"{caller}: a sparse matrix has no gradient; leave it out of argnums"
                )
            if type(x) is not np.ndarray:
                x = as_expr(x) if nested else as_array("argument", x)
            x = leaves[len(wrt)] = x.astype(np.float64) if x.dtype.kind in "biu" else x
            if nested:
                node = variable(as_expr(x))
            else:
                node = Expr(PLACEHOLDER, (), {"name": _NAME}, array_spec(x), NOWHERE)
            wrt.append(as_argument(node, given))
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
        # The plan reads the arguments afterwards. A large one is not worth a copy to be sure.
        seen = [
            (x, x.tobytes()) for x in leaves if type(x) is np.ndarray and x.nbytes <= SMALL_BYTES
        ]
        cost = (outer if type(outer) is Trace else Trace(False)).run(f, traced, kwargs)
        if any(x.tobytes() != before for x, before in seen):
            raise TypeError(f"{caller}: f writes to its argument through another name; pass a copy")
        for i, outline in outlines.items():
            if not isinstance(outline[0], str):
                check_containers(traced[i], outline, wrt)
        if type(cost) is not Expr:
            if not isinstance(cost, (float, np.ndarray, np.generic)):
                raise TypeError(
                    f"{caller}: f must return a float scalar, got {type(cost).__name__}"
                )
            cost = as_expr(cost)
        check_current(cost)

        def results() -> Any:
            found = iter(checked_gradients(caller, cost, wrt))
            by_position = {i: trees.refill(outline, found) for i, outline in outlines.items()}
            gradients = tuple(by_position[i % count] for i in numbers)
            gradient = gradients if several else gradients[0]
            return gradient if caller == "grad" else (cost, gradient)

        if nested:
            return results()
        variant = caller, several, numbers, count, *outlines.values()
        plan, constants = Structure([cost], wrt).plan(
            lambda: trees.flat(results()), variant, len(leaves), {}
        )
        return plan.run(*leaves, *constants)

    vars(differentiated)["traced_parts"] = (f,)
    return differentiated
