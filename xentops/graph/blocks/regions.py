"""A region: nodes that run together in blocks, as one step of the plan."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.blocks.program import EACH, Place, Program, Shape, Value, row_shape
from ...core.blocks.running import Runner
from ...core.op import Op
from ...core.specs import Spec
from ..node.expr import CONSTANT, RESULT, Expr
from ..numpy.layout import BROADCAST_TO, RESHAPE, TRANSPOSE
from .forms import FLOAT32, FLOAT64, Form, form_of
from .sites import Site, site_through, specs_of

BLOCKS = Op("blocks", (), NotImplemented)  # its param `region` is what a plan calls


class _Lowering:
    """Turns nodes into a program's steps."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.inputs: list[Expr] = []
        self.values: dict[tuple[Expr, Place], Value] = {}
        self.places: dict[Expr, Place] = {}

    def add(self, node: Expr, form: Form, site: Site, made: Sequence[Expr | None]) -> None:
        inputs = zip(node.inputs, site.inputs, strict=True)
        results = form.formula(*[place and self._read(x, place) for x, place in inputs])
        results = [results] if type(node.spec) is Spec else results
        for x, value, place in zip(made, results, site.outputs, strict=True):
            if x is not None:
                if value.step.stage == EACH and not any(place):
                    value = value.total()
                fit = value.broadcast_to if node.op is BROADCAST_TO else value.reshape
                self.values[x, place], self.places[x] = fit(row_shape(x.shape, place)), place

    def _read(self, x: Expr, place: Place) -> Value:
        program, values = self.program, self.values
        # Views are taken here, so that the program sees which operands are the same array.
        form = form_of(x) if (x, place) not in values and x.op in (RESHAPE, TRANSPOSE) else None
        if form and (site := site_through(x, form, program.grid, place, 0, of_input=False)):
            self.add(x, form, site, [x])
        if (x, place) not in values:
            if x.op is CONSTANT and not x.ndim and x.dtype.char in "fd":
                values[x, place] = program.constant(x.params["array"], x.dtype)
            else:
                values[x, place] = program.input(x.shape, x.dtype, place)
                self.inputs.append(x)
        return values[x, place]


class Region:
    """The program for `members`, which are in order. It reads `inputs` and returns `outputs`."""

    def __init__(
        self,
        grid: Shape,
        members: Sequence[tuple[Expr, Form, Site]],
        made: Mapping[Expr, Sequence[Expr | None]],
        outputs: Sequence[Expr],
    ) -> None:
        self.grid, self.outputs = grid, outputs
        self.members = [node for node, _, _ in members]
        dtypes = {spec.dtype for node in self.members for spec in specs_of(node)}
        lowering = _Lowering(program := Program(grid, FLOAT64 if FLOAT64 in dtypes else FLOAT32))
        for node, form, site in members:
            lowering.add(node, form, site, made[node])
        for x in outputs:
            place = lowering.places[x]
            program.output(lowering.values[x, place], x.shape, x.dtype, place)
        self.inputs, self.runner = lowering.inputs, Runner(program)

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return self.runner(*arrays) or self._unblocked(arrays)

    def _unblocked(self, arrays: Sequence[Array]) -> list[Array]:
        """Leave what the program refuses to the ops themselves, which may raise."""
        known: dict[Expr | None, Any] = {None: None, **dict(zip(self.inputs, arrays, strict=True))}
        for node in self.members:
            _evaluate(node, known)
        return [_evaluate(x, known) for x in self.outputs]


def _evaluate(node: Expr, known: dict[Expr | None, Any]) -> Any:
    """Recursion reaches only results, numbers, and the views and ranges that the program made."""
    if node in known:
        return known[node]
    inputs = [_evaluate(x, known) for x in node.inputs]
    if node.op is CONSTANT:
        return node.params["array"]
    if node.op is RESULT:
        return np.asarray(inputs[0][node.params["position"]])
    try:
        result = node.op.bound(node.inputs, node.params).run(*inputs)
    except Exception as error:
        node.origin.blame(error)
        raise
    return known.setdefault(node, np.asarray(result) if type(node.spec) is Spec else result)
