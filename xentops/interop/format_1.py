"""Opens pickles of format 1, which the release 0.2.0 wrote.

They hold the attributes of its objects, and name classes by the modules of that time. Stand-ins
for those modules load the lazy layer once a pickle asks for one of their names.
"""

import sys
from functools import cache, partial
from types import ModuleType
from typing import Any

_NAMES = {
    "xentops._op": ("Expr", "Spec", "_find_op"),
    "xentops._origins": ("Origin",),
    "xentops._sizes": (
        *("Symbolic", "_Atom"),
        *("_floor_divide", "_positive_part", "broadcast_size", "wrap"),
    ),
    "xentops.ops.basics": (),
    "xentops.ops.basics.elementwise": ("ufunc_op",),
    "xentops.ops.basics.linalg": ("_SignAndLog",),
    "xentops.ops.loss.rules": ("LossOptions",),
    "xentops.ops.windows.options": ("Slide", "Window"),
}


class _LossOptions:
    """Loads as the params that have taken its place."""

    def __new__(cls, *values: Any) -> Any:
        names = "axis reduction label_smoothing ignore_index scale softcap z_loss return_argmax"
        return dict(zip(names.split(), values, strict=True))


def _set_node(node: Any, state: tuple[None, dict[str, Any]]) -> None:
    old = state[1]
    params = {**old["params"].get("options", {}), **old["params"]}
    params.pop("options", None)
    node.__init__(old["op"], old["inputs"], params, old["spec"], old["origin"], old["checks"])
    node.weak = old["weak"]


@cache
def _successors() -> dict[str, Any]:
    """Teach today's classes the old attributes, and return what the old names stand for."""
    from .. import shape
    from ..graph import stored, trees
    from ..graph.functions import Function
    from ..graph.node.expr import Expr

    def set_function(f: Any, old: dict[str, Any]) -> None:
        tree = trees.refill(old["_outline"], old["outputs"])
        results, updates = stored.split_updates(tree, old["outputs"], old["_targets"])
        f.__init__(old["inputs"], results, updates, old["rewrite"])

    Expr.__setstate__, Function.__setstate__ = _set_node, set_function  # type: ignore[attr-defined]
    return {
        **vars(shape),
        **stored.TUPLES,
        "Expr": Expr,
        "LossOptions": _LossOptions,
        "_SignAndLog": stored.TUPLES["SignAndLog"],
        "_find_op": lambda _module, name: stored.load_op(name),
        "ufunc_op": stored.load_op,
    }


def _look_up(module: str, name: str) -> Any:
    if name not in _NAMES[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return _successors()[name]


for _name in _NAMES:
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name]).update(__getattr__=partial(_look_up, _name), __path__=[])
