"""What happens to NumPy's calls while a user's function runs on lazy values.

A node never changes, so ``a += b`` makes a new one. To give NumPy's result all the same, the values
that would share memory are tracked, and those that such a write has made stale cannot be used.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import containers, trees
from ..node.expr import Expr, check_current, is_weak, variable
from ..node.face import HANDLERS, Memory, Tracer, call_traced
from ..node.numbers import TAKE_OPERANDS, as_operand, tied
from ..node.origins import next_serial

# The functions whose results NumPy makes views, by name.
_VIEWS = {
    *("reshape", "ravel", "transpose", "swapaxes", "moveaxis", "matrix_transpose", "squeeze"),
    *("expand_dims", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_to", "broadcast_arrays"),
    *("flip", "flipud", "fliplr", "split", "array_split", "hsplit", "vsplit", "unstack", "real"),
    *("diag", "diagonal", "sliding_window_view", "to_numpy"),
}
# Their 0-d results are arrays, which can be written to, and not scalars.
_NEVER_SCALARS = {"where", "copy", "zeros", "ones", "full", "empty"}
_ARRAY_KEYWORDS = "a", "x", "m", "arr", "ary", "array", "val", "v"
_PLAIN = {np.ndarray, int, float, bool, tuple, list, slice, str, type, type(None)}


class Trace(Tracer):
    """One run of a user's function."""

    def __init__(self, has_numbers: bool) -> None:
        self.has_numbers = has_numbers
        self.repeatable = True

    def call_ufunc(
        self, ufunc: np.ufunc, apply: Callable[..., Any], operands: Sequence[Any]
    ) -> Any:
        operands = list(map(as_operand, operands))
        if any(map(containers.container_of, operands)):
            name = ufunc.__name__ if ufunc.signature else "elementwise"
            return containers.call(name, apply, operands, {})
        return apply(*operands)

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        handler, name = HANDLERS[function], getattr(function, "__name__", function)
        if not args:  # the array came by keyword
            args = [kwargs.pop(key) for key in _ARRAY_KEYWORDS if key in kwargs][:1]
        if self.has_numbers and function not in TAKE_OPERANDS and name not in ("index", "outer"):
            args, kwargs = [*args[:1], *tied(args[1:])], tied(kwargs)
        start = next_serial()
        if name in ("reduce", "accumulate", "outer") and type(args[0]) is np.ufunc:
            handler, args = functools.partial(handler, args[0]), args[1:]
        for x in args:
            if x.container if type(x) is Expr else type(x) not in _PLAIN and _is_foreign(x):
                result = containers.call(name, handler, args, kwargs)
                break
        else:
            result = handler(*args, **kwargs)
        if type(result) is Expr:
            return self._placed(result, name, args, kwargs, start)
        if type(result) in (list, tuple) and result and type(result[0]) is Expr:
            return type(result)([self._placed(x, name, args, kwargs, start) for x in result])
        return result

    def _placed(
        self, result: Expr, name: str, args: Sequence[Any], kwargs: dict[str, Any], start: int
    ) -> Expr:
        """Give a result the memory that it has in NumPy."""
        if name == "index":
            key = args[1] if type(args[1]) is tuple else args[1:]
            copies = any(type(i) in (list, tuple) or getattr(i, "ndim", 0) for i in key)
            views = not copies and bool(result.ndim or any(i is ... for i in key))
        else:
            views = name in _VIEWS or (name == "einsum" and len(args) == 2)
            views |= name == "diff" and result is args[0]
            views |= kwargs.get("copy", True) is False and (name != "astype" or result is args[0])
        base = result
        while views and base is not None and not any(base is x for x in args):
            base = base.inputs[0] if base.inputs and base.origin.serial > start else None  # type: ignore[assignment]
        base = args[0] if views and base is None and name != "diag" else base
        if views and type(base) is Expr and (base.ndim or base.memory):
            result.memory = base.memory = base.memory or Memory()
            return result
        if result.origin.serial < start:  # a copy that needed no node
            check_current(result)
            result = variable(result)
        is_array = not result.shape and name.removesuffix("_like") in _NEVER_SCALARS
        result.memory = Memory() if is_array else None
        return result

    def run(self, f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call `f`. If it catches a refusal, it goes another way than the plain function."""
        result = call_traced(f, args, kwargs, self)
        if self.refusal:
            raise TypeError(self.refusal)
        return result

    def overwrite(self, target: Expr) -> None:
        memory = target.memory = target.memory or Memory()
        if memory.is_argument:
            raise TypeError(
                "a traced function cannot write to its argument, as the caller would not see it; "
                "write `a = a + b` for `a += b`, or a.at[index].add(b), and return the new value"
            )
        memory.overwritten_in = self


def _is_foreign(value: Any) -> bool:
    return hasattr(type(value), "__array__") and containers.container_of(value) is not None


def check_callable(caller: str, f: object) -> None:
    if not callable(f):
        raise TypeError(f"{caller}: f must be a function, got {type(f).__name__}")


def as_argument(node: Expr, given: Any) -> Expr:
    """Have a new node behave as the argument that it stands for."""
    if type(given) is not np.ndarray:
        node.weak, node.container = is_weak(given), containers.container_of(given)
    if node.shape or type(given) is np.ndarray:
        node.memory = Memory(is_argument=True)
    return node


def check_containers(tree: Any, outline: trees.Outline, given: Sequence[Any]) -> None:
    """Refuse changes to the lists and dicts of an argument, built from the `given` leaves."""
    places = {id(x): i for i, x in enumerate(given)}
    leaves: list[Any] = []

    def skeleton(outline: trees.Outline) -> Any:
        return trees.unflatten(outline, lambda _: ..., repr, lambda _, *rest: rest)

    same = skeleton(trees.flatten(tree, leaves)) == skeleton(outline)
    order = [places.get(id(x), -1) for x in leaves]
    if not same or -1 in order or order != sorted(set(order)):
        raise TypeError(
            "a traced function cannot change a list or dict that it is passed, as the caller would "
            "not see it; return a new one, such as {**params, key: value}"
        )
