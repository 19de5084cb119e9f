"""The op record, which serves eager calls, plans and Dask tasks alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ..runtime.takeover import Backend, backend_of
from ..shape import Check, is_symbolic, pending_checks
from .ambiguity import check_readings, may_be_ambiguous
from .arrays import as_array
from .intake import accept_inputs, naming, ready_backend
from .signature import Signatures, recall, remember
from .specs import Dims, Layout, Spec, along, array_spec

# - elementwise: each entry of the result follows from the same entry of its broadcast inputs.
# - rows: the same for whole rows, windows or matrices, as its layout says.
# - loss: see core/losses.py.
# - draw: elementwise or by rows, but for its last input, the key of its random numbers.
# - view: the result may share memory with the first input. Other ops return new arrays.
# - random: each node draws afresh on every evaluation, and is never merged or folded.
# - opaque: users' code, which may keep its inputs or return memory that is not ours.
# - mark: a place in the graph, which is neither bound nor run.
Kind: TypeAlias = Literal[
    "elementwise", "rows", "loss", "draw", "view", "random", "opaque", "mark", "other"
]
Run: TypeAlias = Callable[..., Any]
Binding: TypeAlias = tuple[Any, Run]
OPS: dict[str, Op] = {}  # by name, as pickles know them


class Bound(NamedTuple):
    """An op for some shapes, dtypes and params."""

    results: Any  # a spec, or a plain tuple of them
    run: Run
    checks: tuple[Check, ...]  # what must hold of named sizes

    @property
    def specs(self) -> tuple[Spec, ...]:
        return (self.results,) if type(self.results) is Spec else self.results


@dataclass(eq=False, repr=False)
class Op(Signatures):
    """An operation on arrays, of which those after the `required` ones may be None.

    - ``bind(*specs, **params)`` checks a call, whose sizes may be symbolic. It returns the result's
      spec, or a plain tuple of them, and a function that computes from the arrays. That takes
      ``out=`` if the op has `in_place` inputs, which ``out`` may be. With several results,
      ``out_result(**params)`` tells which one ``out`` receives, or None.
    - ``pullback(inputs, output, upstream, wanted, **params)`` returns one gradient or None per
      input, written with ordinary ops. With several results, `output` and `upstream` are tuples,
      and an unused result's upstream is None. A gradient may keep its broadcast shape and dtype.
    - `layout` declares the core axes, from which Dask's chunks and a plan's blocks follow.
    - `options` has, for each param of the public function, what checks and converts it.
    - `takes_logits`: it works on ``scale * x + bias`` inside `where`, for its first input x.
    - `takes_scalars`: it runs on scalars in place of 0-d arrays.
    - ``finish(given, inputs, params, out)`` carries out a user's call once that is converted.
    """

    name: str
    input_names: tuple[str, ...]
    bind: Callable[..., Binding]
    pullback: Callable[..., Sequence[Any]] | None = None
    _: KW_ONLY
    kind: Kind = "other"
    layout: Layout | None = None
    options: Mapping[str, Callable[[str, Any], Any]] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # params that reports leave out
    required: int | None = None
    in_place: tuple[int, ...] = ()
    out_result: Callable[..., int | None] | None = None
    takes_logits: bool = False
    takes_scalars: bool = field(default_factory=bool)
    finish: Callable[..., Any] | None = None
    gradients: tuple[str, ...] = ()  # that a loss can return
    formula: Callable[..., Any] | None = None  # a loss, in simpler ops
    ufunc: np.ufunc | None = None  # that it stands for

    def __post_init__(self) -> None:
        if self.kind != "opaque" and self.ufunc is None:
            OPS.setdefault(self.name, self)
        if self.kind in ("elementwise", "rows"):
            self.layout = self.layout or along()

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __deepcopy__(self, memo: object) -> Op:
        return self

    def __reduce__(self) -> Any:
        if OPS.get(self.name) is self:
            return _find_op, (self.name,)
        return partial(Op, **vars(self), takes_scalars=self.takes_scalars), ()

    def title(self, params: Mapping[str, Any]) -> str:
        """Name the public function."""
        return self.name + "_and_grad" * bool(self.kind == "loss" and params["wrt"])

    def bound(self, inputs: Sequence[Any], params: dict[str, Any]) -> Bound:
        """Bind the op to anything that has the inputs' shapes and dtypes, or recall that."""
        key = None if self.kind == "opaque" else self.spec_key(inputs, params)
        if (bound := recall(key)) is None:
            specs = [x if x is None else array_spec(x) for x in inputs]
            checks: list[Check] = []
            context = copy_context()
            context.run(pending_checks.set, checks)
            with naming(self.title(params)):
                results, run = context.run(self.bind, *specs, **params)
            remember(key, bound := Bound(results, run, tuple(checks)))
        return bound

    def dims(self, *inputs: Any, **params: Any) -> Dims | None:
        """Tell how the axes of a call line up, if the op declares that."""
        specs = [x if x is None else array_spec(x) for x in inputs]
        return self.layout and self.layout(specs, self.bound(specs, params).specs, **params)

    def __call__(self, *inputs: Any, out: Any = None, **params: Any) -> Any:
        """Compute on arrays and checked params, unless an input or a size takes the call over."""
        if (backend := backend_for(inputs, params)) is None:
            arrays = [x if x is None else as_array("an input", x) for x in inputs]
            run = self.bound(arrays, params).run
            return run(*arrays) if out is None else run(*arrays, out=out)
        if out is not None:
            raise TypeError(f"{self.title(params)}: out cannot be used with lazy or Dask arguments")
        return backend.run(self, inputs, params)

    def convert(self, given: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Any, Any]:
        """Return the inputs and params of a user's call, having checked it."""
        params = recall(key := self.call_key((), options))
        with naming(self.title({"wrt": not options or options[-1] is not False})):
            if params is None:
                checks = zip(self.options.items(), options, strict=True)
                remember(key, params := {name: check(name, x) for (name, check), x in checks})
            inputs = accept_inputs(self.input_names, given, self.required, self.takes_logits)
            if may_be_ambiguous(self.input_names, given, inputs):
                fixed = {**params, "scale": 1.0} if "scale" in params else params  # it may be lazy
                check_readings(self.input_names, given, inputs, self.dims(*inputs, **fixed))
        if (key := self.call_key(given, options)) is not None:
            remember(key, self.bound(inputs, params).run)
        return inputs, params

    def convert_and_call(self, given: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
        """Carry out a user's call that `call` has not seen, or cannot take as it is."""
        # `grad` makes the same lazy calls on every run.
        backend = ready_backend(tuple(map(type, given)), self.required)
        params = recall(self.call_key((), options)) if backend and out is None else None
        if backend and params is not None and not may_be_ambiguous(self.input_names, given, given):
            return backend.run(self, given, params)
        inputs, params = self.convert(given, options)
        if self.finish:
            return self.finish(given, inputs, params, out)
        return self(*inputs, out=out, **params)


def backend_for(inputs: Sequence[Any], params: Mapping[str, Any]) -> Backend | None:
    """Return the backend that takes over a call, for an input, a lazy scale or a named size."""
    return backend_of(*inputs, params.get("scale"), *params.get("shape", ()))


def _find_op(name: str) -> Op:
    return OPS[name]


def plain(rule: Callable[..., Any], compute: Run) -> Callable[..., Binding]:
    """Bind by a shape rule and a function of the arrays, which both take the params too."""
    return lambda *specs, **params: (
        rule(*specs, **params),
        partial(compute, **params) if params else compute,
    )


def prepared(rule: Callable[..., Any], prepare: Callable[..., Run]) -> Callable[..., Binding]:
    """Bind by a shape rule, and by what chooses the function once the sizes are known."""

    def bind(*specs: Any, **params: Any) -> Binding:
        results, is_open = rule(*specs, **params), is_symbolic((*specs, *params.values()))
        return results, NotImplemented if is_open else prepare(*specs, **params)

    return bind
