"""Arguments and results that nest arrays in tuples, lists and dicts."""

import enum
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

from ..core.arrays import as_array
from ..shape import Symbolic
from .containers import has_own_arithmetic
from .node.expr import Expr
from .node.numbers import Number
from .numpy.sparse import is_any_sparse

# A hashable description of a tree. Plain tuples, since `jit` builds one on every call:
# (ARRAY, shape, dtype), (NUMBER, type, None), (FOREIGN, type, None), (LAZY, None, None),
# (SPARSE, shape, dtype), (STATIC, type, value), or (a container's type, its keys or None, its
# children).
Outline: TypeAlias = tuple[Any, Any, Any]
ARRAY, NUMBER, FOREIGN, LAZY, STATIC = "array", "number", "foreign", "lazy", "static"
SPARSE = "sparse"

# What a trace may depend on by value. Other objects could change behind a cached plan.
_STATIC_TYPES = (
    *(type(None), type(...), bool, str, bytes, type, enum.Enum, np.dtype, np.ufunc),
    *(types.ModuleType, type(np.sum)),
)
# An outline refers to these weakly, since they may hold arrays.
FUNCTION_TYPES = types.FunctionType, types.BuiltinFunctionType


def flatten(tree: Any, leaves: list[Any]) -> Outline:
    """Append the arrays and lazy values in `tree` to `leaves`, and return its outline."""
    kind = type(tree)
    if kind is ndarray:
        leaves.append(tree)
        return ARRAY, tree.shape, tree.dtype
    if kind is tuple or (isinstance(tree, (tuple, list, dict)) and not is_any_sparse(tree)):
        keys = tuple(tree) if kind is not tuple and isinstance(tree, dict) else None
        children = []
        for child in tree if keys is None else tree.values():
            if type(child) is ndarray:  # as above, without the call that a small step would feel
                leaves.append(child)
                children.append((ARRAY, child.shape, child.dtype))
            else:
                children.append(flatten(child, leaves))
        return kind, keys, tuple(children)
    if kind in (float, int, complex) or issubclass(kind, (np.number, np.bool_)):
        leaves.append(tree)
        return NUMBER, kind, None
    if kind in (Expr, Symbolic, Number):
        leaves.append(tree)
        return (NUMBER, tree.__class__, None) if kind is Number else (LAZY, None, None)
    if isinstance(tree, _STATIC_TYPES + FUNCTION_TYPES):
        return STATIC, kind, weakref.ref(tree) if kind in FUNCTION_TYPES else tree
    if is_any_sparse(tree):
        leaves.append(tree)
        return SPARSE, tree.shape, tree.dtype
    if has_own_arithmetic(tree):
        leaves.append(tree)
        return FOREIGN, kind, None
    if hasattr(tree, "__array__") or kind is np.random.Generator:
        return flatten(as_array("argument", tree), leaves)
    raise TypeError(
        f"a traced function takes and returns arrays, numbers, and tuples, lists and dicts of "
        f"them; got {kind.__name__}, so pass its arrays instead, or close over it"
    )


def flat(tree: Any) -> tuple[list[Any], Outline]:
    """Return a tree's leaves and its outline."""
    leaves: list[Any] = []
    return leaves, flatten(tree, leaves)


def static_value(content: Any) -> Any:
    """Return the value that an outline holds."""
    if type(content) is weakref.ref and (content := content()) is None:
        raise TypeError("a traced function cannot return a function that it defines")
    return content


def unflatten(
    outline: Outline,
    leaf: Callable[[Outline], Any],
    static: Callable[[Any], Any] = static_value,
    container: Callable[..., Any] | None = None,
) -> Any:
    """Build the tree again, with `leaf` called for each of its leaves in turn."""
    kind, keys, content = outline
    if isinstance(kind, str):
        return static(content) if kind == STATIC else leaf(outline)
    children = [unflatten(child, leaf, static, container) for child in content]
    return (container or assemble)(kind, keys, children)


def assemble(kind: Any, keys: Sequence[Any] | None, children: Sequence[Any]) -> Any:
    """Return a container of this type. Subclasses with constructors of their own become plain."""
    if keys is not None:
        return (kind if kind is OrderedDict else dict)(zip(keys, children, strict=True))
    if hasattr(kind, "_make"):
        return kind._make(children)
    return tuple(children) if issubclass(kind, tuple) else list(children)


def refill(outline: Outline, leaves: Iterable[Any]) -> Any:
    """Build the tree again with other leaves."""
    remaining = iter(leaves)
    return unflatten(outline, lambda _: next(remaining))
