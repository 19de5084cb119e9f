"""From a graph to a plan: bind the sizes, fuse, differentiate, tidy, schedule, generate code."""

import gc
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.specs import Spec
from ..shape import ShapeError, is_symbolic, substitute
from . import trees
from .autodiff import differentiate
from .blocks import in_blocks
from .caches import Plan
from .codegen import generate
from .memory import Schedule
from .node.expr import GRADIENT, PLACEHOLDER, VARIABLE, Expr, defer, variable
from .node.origins import inheriting, isolated
from .rewriting import Fired, run_stage, transform
from .rules.algebra import drop_variable
from .rules.merging import merge_calls
from .walk import topological

ARGUMENT_OF = "argument of "  # starts the name of the placeholders of jit and grad

_LARGEST_HEAP_BLOCK = 31 << 20
_LARGE_GRAPH = 10_000  # nodes


def missing_value(name: str) -> TypeError:
    """Return the error for a placeholder that a call does not bind."""
    if name.startswith(ARGUMENT_OF):
        return TypeError(
            f"a lazy value that depends on an {name} was used after that call, or in another "
            "thread, where it has no numbers; return what you want to keep, or compute it outside"
        )
    return TypeError(f"no value was given for the placeholder {name!r}")


@isolated
def make_plan(
    outputs: Sequence[Expr],
    outline: trees.Outline,
    parameters: Sequence[Sequence[Expr]],
    sizes: Mapping[str, int],
    rewrite: bool = True,
) -> Plan:
    """Return a function that takes an array for each group of leaves in `parameters`."""
    arguments = [
        Expr(PLACEHOLDER, (), {}, substitute(group[0].spec, sizes), group[0].origin)
        for group in parameters
    ]
    given = {x: new for group, new in zip(parameters, arguments, strict=True) for x in group}
    # Graphs have no cycles, yet searching a large one for them takes a third of the time.
    pause = gc.isenabled() and len(topological(outputs)) > _LARGE_GRAPH
    try:
        if pause:
            gc.disable()
        schedule = Schedule(optimize(bind(outputs, given, sizes), rewrite, []))
        # glibc keeps freed memory up to twice the largest block it has seen freed. Without this
        # untouched one, each call would fault its buffers in anew and take twice as long.
        np.empty(min(operator.index(schedule.peak_bytes()), _LARGEST_HEAP_BLOCK), np.uint8)
        constants = [x.params["array"] for x in schedule.nodes if "array" in x.params]
        return Plan(generate(schedule, arguments, outline), constants, len(schedule.nodes))
    finally:
        if pause:
            gc.enable()


@isolated
def bind(
    outputs: Sequence[Expr], given: Mapping[Expr, Expr], sizes: Mapping[str, int] | None
) -> list[Expr]:
    """Copy a graph onto the `given` leaves, put in the `sizes` and run the checks on them.

    Whatever is differentiated by becomes a variable, so that no rewrite can fuse it away.
    """
    nodes = topological(outputs)
    wrt = {x for node in nodes if node.op is GRADIENT for x in node.inputs[1:]}
    new: dict[Any, Any] = {None: None}
    memo: dict[Any, Any] = {}
    for node in nodes:
        inputs = tuple([new[x] for x in node.inputs])
        if node in given:
            copy = given[node]
        elif node.op is PLACEHOLDER and sizes is not None:
            raise missing_value(node.params["name"])
        elif node.op is VARIABLE and node not in wrt:
            copy = inputs[0]
        elif sizes or (sizes is not None and is_symbolic(tuple(node.params.values()))):
            copy = _with_sizes(node, inputs, sizes, memo)
        else:
            copy = node.with_inputs(inputs)
        new[node] = variable(copy) if node in wrt and node.op is not VARIABLE else copy
    return [new[x] for x in outputs]


def _with_sizes(
    node: Expr, inputs: tuple[Any, ...], sizes: Mapping[str, int], memo: dict[Any, Any]
) -> Expr:
    def refuse(problem: object) -> ShapeError:
        error = ShapeError(f"{node.op.name}: {problem}")
        node.origin.blame(error)
        return error

    try:
        params = {key: substitute(value, sizes, memo) for key, value in node.params.items()}
    except KeyError as name:
        raise refuse(f"no input gives the size {name}") from None
    if node.op.kind == "mark":
        return Expr(node.op, inputs, params, substitute(node.spec, sizes, memo), node.origin)
    # The shape rule runs again, so a mismatch reads as it would have without names.
    with inheriting(node.origin):
        copy = defer(node.op, inputs, params)
    for check in node.checks:
        if substitute(check, sizes, memo).verdict() is False:
            values = ", ".join(f"{name} = {size}" for name, size in sizes.items())
            raise refuse(f"the shapes fit only if {check}, but {values}")
    substitute(node.shape, sizes, memo)  # in this order, deeply nested sizes need no recursion
    return copy if type(node.spec) is Spec else copy[0].inputs[0]


@isolated
def optimize(outputs: Sequence[Expr], rewrite: bool, log: list[Fired]) -> list[Expr]:
    """Return a bound graph as it will run."""
    has_gradient = any(node.op is GRADIENT for node in topological(outputs))
    if rewrite:
        for stage in ("stabilize", "absorb", "specialize"):
            outputs = run_stage(outputs, stage, log)
    if has_gradient:
        outputs = differentiate(outputs)
    if rewrite:
        return in_blocks(merge_calls(run_stage(outputs, "finish", log), log))
    if has_gradient:
        return transform(outputs, lambda op: [drop_variable] * (op is VARIABLE), log)
    return list(outputs)
