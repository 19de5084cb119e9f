"""`jit`: tracing a function once, and knowing when its plan no longer fits a call."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ...core.specs import array_spec
from ...ops.sparse import pack
from ...runtime import takeover  # by module, so that cloudpickle does not meet its ContextVar
from .. import containers, trees
from ..caches import PlanCache
from ..node.expr import PLACEHOLDER, Expr, as_expr, check_current, holds_lazy, is_weak
from ..node.numbers import NUMBER_TYPES, Number, Tape, tied
from ..numpy.sparse import LazySparse
from ..plans import ARGUMENT_OF, make_plan
from ..structure import Structure
from .traces import Trace, as_argument, check_callable, check_containers
from .watch import Watch

_Function = Callable[..., Any]
# The arguments to pass as they are, in turn, should the function fail on their stand-ins.
_TIED_TYPES = (), (int, np.integer), NUMBER_TYPES, object


class Traced(NamedTuple):
    """One run of a function on stand-ins for its arguments."""

    outputs: list[Expr]
    outline: trees.Outline
    tape: Tape
    watch: Watch
    functions: list[Any]  # among the arguments
    repeatable: bool  # its plan can serve later calls


def _placeholder(value: Any) -> Expr:
    node = Expr(PLACEHOLDER, (), {"name": ARGUMENT_OF + "jit"}, array_spec(np.asarray(value)))
    node.weak = is_weak(value)
    return node


def trace(f: _Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Traced:
    """Call `f` on placeholders for its arguments."""
    leaves, outline = trees.flat((args, kwargs))
    statics: list[Any] = []
    trees.unflatten(outline, lambda _: None, lambda x: statics.append(trees.static_value(x)))
    functions = list(filter(callable, statics))
    watch = Watch(f, statics)
    others = [x for x in leaves if type(x) not in (ndarray, Expr)]
    attempts: dict[int, Any] = {}
    for kinds in _TIED_TYPES[2:] if "type" in watch.variables else _TIED_TYPES:  # no fooling that
        attempts.setdefault(sum(isinstance(x, kinds) for x in others), kinds)
    *earlier, last = attempts.values()
    for kinds in earlier:
        try:
            return Traced(*_run(f, outline, leaves, kinds, watch), functions, watch.repeatable)
        except Exception:
            if not watch.is_unchanged():
                raise
    return Traced(*_run(f, outline, leaves, last, watch), functions, watch.repeatable)


def _run(
    f: _Function, outline: trees.Outline, leaves: list[Any], tied_types: Any, watch: Watch
) -> tuple[list[Expr], trees.Outline, Tape, Watch]:
    tape, tracer = Tape(leaves, _placeholder), Trace(has_numbers=False)
    stand_ins: list[Any] = []

    def stand_in(own: trees.Outline) -> Any:
        x = leaves[len(stand_ins)]
        handle = Number(tape, len(stand_ins))
        if own[0] == trees.NUMBER:
            x, tracer.has_numbers = tied(handle) if isinstance(x, tied_types) else handle, True
        elif own[0] == trees.ARRAY:
            x = as_argument(tape.parameter(handle), x)
        elif own[0] == trees.SPARSE:
            x = LazySparse(tape.parameter(tape.compute(pack, handle)))
        elif own[0] == trees.FOREIGN and tied_types is object:
            tracer.repeatable = False  # it does its own arithmetic, on every call
        elif own[0] == trees.FOREIGN:
            x = as_argument(node := containers.stand_in(handle, tape), node)
        stand_ins.append(x)
        return x

    args, kwargs = passed = trees.unflatten(outline, stand_in)
    try:
        outputs, results = tracer.run(_flat_results, (f, args, kwargs), {})
    finally:
        place = watch.take_back_lazy_values()
    if place:
        raise TypeError(
            f"jit: the function stores a traced value in {place}, which later calls would not "
            "update; return the value, and store it outside"
        )
    check_containers(passed, outline, stand_ins)
    if watch.has_written_to([x for x in leaves if type(x) is ndarray]):
        raise TypeError(
            "jit: the function writes to its argument through another name; pass a copy"
        )
    watch.repeatable &= tracer.repeatable and watch.is_unchanged()
    return outputs, results, tape, watch


def _flat_results(f: _Function, args: Any, kwargs: Any) -> tuple[list[Expr], trees.Outline]:
    outputs, outline = trees.flat(f(*args, **kwargs))
    return [check_current(as_expr(x)) for x in outputs], outline


def jit(f: _Function) -> _Function:
    """Return `f` as a fused plan, traced once for each set of shapes and dtypes.

    Parameters
    ----------
    f : callable
        Plain NumPy code. It takes and returns arrays, numbers, and tuples, lists and dicts of
        them. It is traced again when a variable that it reads has changed, and for a new value of
        a bool, a string, or a number that Python needs. Its other side effects, such as printing,
        happen only while it is traced.

    Examples
    --------
    >>> stable = xo.jit(lambda x: np.log(np.exp(x).sum()))
    >>> float(stable(np.array([1000.0, -np.inf])))
    1000.0
    """
    check_callable("jit", f)
    plans = PlanCache()

    @functools.wraps(f)
    def jitted(*args: Any, **kwargs: Any) -> Any:
        if takeover.tracing.get():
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
        outdated = False
        for plan in plans.get(key := tuple(key), ()):
            replay, state_holds, _ = plan.guard
            if (parameters := leaves if replay is None else replay(leaves)) is not None:
                if state_holds():
                    return plan.run(*parameters)
                plans.discard(key, plan)
                outdated = True
                break
        if holds_lazy(leaves) or LazySparse in map(type, leaves):
            return f(*args, **kwargs)
        return _plan_and_run(trace(f, args, kwargs), plans, key, outdated)

    vars(jitted)["traced_parts"] = (f,)
    return jitted


def _plan_and_run(traced: Traced, plans: PlanCache, key: Hashable, outdated: bool) -> Any:
    outputs, outline, tape, watch, functions, repeatable = traced
    nodes = list(tape.parameters.values())
    if repeatable and not outdated:
        plan = make_plan(outputs, outline, [[x] for x in nodes], {})
    else:  # what changed once may do so again, so its arrays stay out of the plan
        plan, constants = Structure(outputs, nodes).plan(
            lambda: traced[:2], outline, len(nodes), {}
        )
        run = plan.run
        plan = plan._replace(run=lambda *arrays: run(*arrays, *constants), arrays=constants)
    if repeatable:
        cache = weakref.ref(plans)

        def forget(_: object) -> None:
            if (alive := cache()) is not None:
                alive.discard(key)

        # A function among the arguments takes its plans with it, and the arrays that they hold.
        ends = [weakref.ref(x, forget) for x in functions if type(x) in trees.FUNCTION_TYPES]
        replay = None if all(type(x) is ndarray for x in tape.values) else tape.replayer()
        arrays = [*plan.arrays, *[array for pair in watch.state.arrays for array in pair]]
        plans.add(key, plan._replace(arrays=arrays, guard=(replay, watch.state.holds, ends)))
    return plan.run(*[np.asarray(tape.values[i]) for i in tape.parameters])
