"""How lazy values, sizes and the results of `function` are pickled and copied.

Each becomes a call ``xentops.Expr.restore(version, kind, *fields)``, so that code can move freely.
The fields hold ops and named tuples by name. To change one of those is to change the format.
"""

import copyreg
import math
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from .. import shape
from ..core.op import OPS, Op
from ..runtime.takeover import tracing
from . import plans, trees
from .functions import Function
from .leaves import lazy
from .node.expr import LAZY, Expr
from .numpy.elementwise import ufunc_op
from .walk import topological

VERSION = 2

_UFUNC_HOMES = "numpy", "scipy.special", "scipy.special._ufuncs"
_ATOMS: dict[str, Any] = {
    "floor_divide": shape._floor_divide,
    "positive_part": shape._positive_part,
    "wrap": shape.wrap,
    "broadcast": shape.broadcast_size,
}
_ATOM_NAMES = {compute: name for name, compute in _ATOMS.items()}
# The named tuples that the ops have defined, and so all that params can hold.
TUPLES: dict[str, Any] = {
    kind.__name__.lstrip("_"): kind
    for kind in tuple.__subclasses__()
    if kind.__module__.startswith("xentops.") and ".interop." not in kind.__module__
}


def restore(version: int, kind: str, *fields: Any) -> Any:
    """Rebuild a stored object. Pickles call this; programs have no need to."""
    if version != VERSION:
        raise _too_new(f"has format {version}, not {VERSION}")
    if kind not in _LOADERS:
        raise _too_new(f"holds an unknown {kind!r}")
    return _LOADERS[kind](*fields)


def _too_new(reason: str) -> ValueError:
    return ValueError(f"this pickle {reason}; upgrade xentops to the version that wrote it")


def _call(kind: str, *fields: Any) -> tuple[Any, ...]:
    return restore, (VERSION, kind, *fields)


class _Progress(dict[int, bool]):
    """By id, the nodes that one pickler has been given, and whether it has come to them.

    Only that pickler's memo keeps this alive. It saves time and stack, and changes no result.
    """

    latest = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def _ahead_of(node: Expr) -> list[Any]:
    """Return what a pickler should write before `node`, so that it never has to recurse."""
    progress, ahead = getattr(_Progress.latest, "ref", lambda: None)(), []
    if progress is None or progress.get(id(node)):  # no pickler asks twice
        ahead.append(progress := _Progress())
        _Progress.latest.ref = weakref.ref(progress)
    progress[id(node)], found = True, [node]
    for user in found:
        for x in user.inputs:
            if x is not None and id(x) not in progress:
                progress[id(x)] = False
                found.append(x)
    return ahead + sorted(found[1:], key=lambda x: x.depth)


def _reduce_node(x: Expr) -> tuple[Any, ...]:
    if tracing.get():  # a copy must stay tied to the traced function's arguments
        return lambda: x.copy(), ()
    fields = _stored_op(x.op), x.inputs, x.params, x.spec, x.origin, x.checks
    return _call("node", _ahead_of(x), x.weak, *fields)


def _load_node(_ahead: Any, weak: bool, op: Any, *fields: Any) -> Expr:
    node = Expr(load_op(op), *fields)
    node.weak = weak
    return node


def _stored_op(op: Op) -> Any:
    """Return an op's name, its ufunc's module and name, or else a user's ufunc or op itself."""
    if op.ufunc is None:
        return op.name if OPS.get(op.name) is op else op
    # A ufunc itself pickles by a private module, or by a search of all modules that can warn.
    for home in _UFUNC_HOMES:
        if getattr(sys.modules.get(home), "__dict__", {}).get(op.name) is op.ufunc:
            return home, op.name
    return op.ufunc


def load_op(op: Any) -> Op:
    """Return the op that a pickle stands for."""
    if isinstance(op, str):
        if op not in OPS:
            raise _too_new(f"holds the unknown op {op!r}")
        return OPS[op]
    if isinstance(op, tuple):
        op = getattr(import_module(op[0]), op[1])
    return op if isinstance(op, Op) else ufunc_op(op)


def _reduce_size(size: shape.Symbolic) -> tuple[Any, ...]:
    """Write each term as a coefficient and its factors: names, or (function, *arguments)."""
    terms = [
        (c, *[(_ATOM_NAMES[a.compute], *a.args) if a.compute else a.text for a in atoms])
        for atoms, c in size.terms
    ]
    return _call("size", *terms)


def _load_size(*terms: Any) -> Any:
    def factor(atom: Any) -> Any:
        return _ATOMS[atom[0]](*atom[1:]) if type(atom) is tuple else shape.as_size(atom)

    return sum(math.prod(map(factor, term)) for term in terms)


def split_updates(tree: Any, outputs: Sequence[Expr], targets: Sequence[Any]) -> tuple[Any, Any]:
    """Return the `outputs` and `updates` of a `Function` that computes this tree."""
    if not targets:
        return tree, {}
    # Through its own leaf, an array stays shared even if the pickler writes arrays apart.
    leaves = {id(x.params["array"]): x for x in topological(outputs) if x.op is LAZY}
    keys = [leaves[id(a)] if id(a) in leaves else lazy(a) for a in targets]
    return tree[0], dict(zip(keys, tree[1], strict=True))


def _reduce_function(f: Function) -> tuple[Any, ...]:
    outputs = iter(f.outputs)

    def leaf(own: trees.Outline) -> Any:
        x = next(outputs)
        return x.params["array"].item() if own[1] in (int, float, complex) else x

    results, updates = split_updates(trees.unflatten(f._outline, leaf), f.outputs, f._targets)
    return _call("function", f.inputs, results, updates, f.rewrite)


def _register(name: str, kind: Any) -> None:
    _LOADERS[name] = kind
    copyreg.pickle(kind, lambda value: _call(name, *value))


_LOADERS: dict[str, Callable[..., Any]] = {
    "node": _load_node,
    "size": _load_size,
    "function": Function,
}
copyreg.pickle(Expr, _reduce_node)
copyreg.pickle(shape.Symbolic, _reduce_size)
copyreg.pickle(Function, _reduce_function)
for _entry in TUPLES.items():
    _register(*_entry)

Expr.__module__ = restore.__module__ = "xentops"
restore.__qualname__ = "Expr.restore"
Expr.restore = staticmethod(restore)  # type: ignore[attr-defined]
# Format 1 can name this before any of the modules that wake its migration.
vars(plans).setdefault("PlanCache", dict)
