"""Containers with arithmetic of their own, where they meet lazy values in a traced function.

A pandas object or a tensor passes its kind on to what is computed from it, as it does in the plain
function. Such a value takes the operations whose meaning is known here, and refuses the others.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import as_array, is_dask, is_from, is_masked
from ..core.specs import array_spec
from .node.expr import Expr, variable
from .node.numbers import Number, Tape, answer

_ELEMENTWISE = {"astype", "clip", "copy", "round", "around", "nan_to_num"}
_SKIPPING_NAN: dict[str, Any] = {
    **{"sum": np.nansum, "mean": np.nanmean, "prod": np.nanprod},
    **{"max": np.nanmax, "amax": np.nanmax, "min": np.nanmin, "amin": np.nanmin},
}
_QUESTIONS = {"shape", "ndim", "size", "result_type", "to_numpy"}
_OTHER_FOR_TENSORS = {"std", "var", "transpose", "repeat", "max", "min"}


class Container(NamedTuple):
    """What a lazy value would be in the plain function."""

    kind: Any
    axes: tuple[Any, ...] | None  # pandas' labels of each axis; None for a tensor


def has_own_arithmetic(value: Any) -> bool:
    """Tell whether NumPy's operators and methods may mean something else for an array."""
    kind = type(value)
    if is_masked(value) or is_dask(value) or is_from("pandas", value, "Index", "ExtensionArray"):
        return False
    if issubclass(kind, np.ndarray):
        return any(getattr(kind, n) is not getattr(np.ndarray, n) for n in ("__mul__", "sum"))
    is_array = hasattr(kind, "__array_ufunc__") and hasattr(kind, "sum") and kind is not Expr
    return is_array or is_from("torch", value, "Tensor")


def container_of(value: Any) -> Container | None:
    """Return the kind that an operand passes on, if any."""
    if type(value) is Expr:
        return value.container
    if is_from("pandas", value, "Series", "DataFrame"):
        return Container(type(value), tuple(value.axes))
    if is_from("torch", value, "Tensor"):
        return Container(type(value), None)
    if has_own_arithmetic(value):
        as_array("operand", value)
        raise TypeError(
            f"a {type(value).__name__} has arithmetic of its own, which lazy values do not follow; "
            "pass np.asarray of it"
        )
    return None


def stand_in(argument: Number, tape: Tape) -> Expr:
    """Return a parameter for a container that `jit` is passed. Its labels may change."""
    container = container_of(tape.value(argument))
    array = tape.compute(partial(as_array, "argument"), argument)
    tape.compute(array_spec, array, ties=True)
    node = tape.parameter(array)
    if container and container.axes:
        axes = [tape.compute(_labels, argument, i) for i in range(node.ndim)]
        container = container._replace(axes=tuple(axes))
    node.container = container
    return node


def _labels(table: Any, axis: int) -> Any:
    return table.axes[axis]


def _equal(a: Any, b: Any) -> bool:
    return a.equals(b)


def call(name: str, apply: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Apply the function of this name, or an "elementwise" one, to operands of such a kind."""
    containers = list(map(container_of, args))
    first: Any = next(filter(None, containers))
    args = [variable(x) if type(x) is Expr and x.container else x for x in args]
    axes: Any = None
    if name in _QUESTIONS:
        return apply(*args, **kwargs)
    if first.axes is None:
        if name in _OTHER_FOR_TENSORS and (name in ("std", "var") or args[1:] or kwargs):
            raise _refusal(f"{name} of a tensor is not NumPy's", "tensor.numpy()")
        result = apply(*args, **kwargs)
    elif name == "elementwise" or name in _ELEMENTWISE:
        result = apply(*args, **kwargs)
        labels = [c.axes for c in containers if c and c.axes]
        axes = max(labels, key=len)
        _check_labels(
            *[pair for own in labels for pair in zip(own[::-1], axes[::-1], strict=False)]
        )
        first = next(c for c in containers if c and c.axes is axes)
    elif name == "matmul":
        result = apply(*args, **kwargs)
        a, b = (
            c.axes if c and c.axes else [None] * np.ndim(x)
            for c, x in zip(containers, args, strict=True)
        )
        _check_labels(*zip(a[-1:], b[:1], strict=False))
        axes = (*a[:-1], *b[1:])
    elif name in _SKIPPING_NAN and containers[0]:
        axis: Any = [*args[1:2], kwargs.get("axis")][0]
        if axis is None and len(first.axes) > 1:
            raise _refusal(f"{name} of a DataFrame without an axis is not NumPy's")
        result = _SKIPPING_NAN[name](*args, **kwargs)
        axes = (first.axes[1 - axis % 2],) if result.ndim else ()
    elif (
        containers[0]
        and name not in ("where", "dot")
        and (hasattr(first.kind, name) or name == "reduce")
    ):
        raise _refusal(f"{name.replace('index', 'indexing')} means something else to pandas")
    else:
        return apply(*args, **kwargs)  # NumPy reads the object as an array
    if type(result) is Expr and (result.ndim or axes is None):
        result.container = Container(first.kind, axes)
    return result


def _check_labels(*pairs: tuple[Any, Any]) -> None:
    for a, b in pairs:
        if a is not None and b is not None and not answer(_equal, a, b):
            raise _refusal("pandas would align these operands, whose labels differ")


def _refusal(reason: str, conversion: str = "its to_numpy()") -> TypeError:
    return TypeError(f"{reason}; for NumPy's meaning, compute this value from {conversion}")
