"""Record what a program does to one row.

The rows are the points of a *grid*: one axis of the arrays, or several. Values have the shapes that
the arrays would have for a single row, so a formula reads as it does in NumPy and knows no blocks.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]
# For each axis of the grid, the array's axis that it runs along and the entries that one step
# spans there, or None. A span is 1 unless axes were merged, as by x.reshape(rows * span, -1).
Place: TypeAlias = tuple[tuple[int, int] | None, ...]

BEFORE, EACH, AFTER = range(3)  # when a value exists: its inputs are shared, a row's, or totals
_PRODUCTS = ("multiply", "divide", "strong_multiply", "strong_divide")
FLOAT64 = np.dtype(np.float64)


class Step(NamedTuple):
    """How a value is computed from earlier ones."""

    op: str
    args: tuple[int, ...]
    shape: Shape
    dtype: DType
    stage: int
    detail: Any


class Fold(NamedTuple):
    """The detail of a step that folds one value, or sums the products of two."""

    kind: str
    axes: tuple[int, ...]
    over_rows: bool = False


class Port(NamedTuple):
    """An array that a program reads or writes."""

    step: int
    shape: Shape
    dtype: DType
    place: Place


def row_shape(shape: Shape, place: Place) -> Shape:
    """Return what one row has of an array."""
    sizes = list(shape)
    for axis, span in filter(None, place):
        sizes[axis] = min(sizes[axis], span)
    return tuple(sizes)


def _common_shape(shapes: Iterable[Shape]) -> Shape:
    return tuple(map(max, zip(*shapes, strict=True)))


class Program:
    """A list of steps, with equal ones shared."""

    def __init__(self, grid: Shape, dtype: DType) -> None:
        self.grid = grid
        self.dtype = dtype  # holds truth values, unless floats beside them decide
        self.steps: list[Step] = []
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self.faults: list[Value] = []
        self._known: dict[Step, Value] = {}

    def add(
        self,
        op: str,
        args: Sequence[Value],
        shape: Shape,
        dtype: DType,
        detail: Any = None,
        stage: int | None = None,
    ) -> Value:
        if stage is None:
            stage = max([x.step.stage for x in args])
        step = Step(op, tuple([x.index for x in args]), shape, dtype, stage, detail)
        if (value := self._known.get(step)) is None:
            value = self._known[step] = Value(self, len(self.steps), step, args)
            self.steps.append(step)
        return value

    def input(self, shape: Shape, dtype: DType, place: Place) -> Value:
        """Return the next array of a call, of any real dtype."""
        stage = EACH if any(place) else BEFORE
        value = self.add("input", (), row_shape(shape, place), dtype, len(self.inputs), stage)
        self.inputs.append(Port(value.index, shape, dtype, place))
        return value

    def constant(self, numbers: Any, dtype: DType) -> Value:
        array = np.asarray(numbers, dtype)
        return self.add("constant", (), array.shape, dtype, array.tobytes(), BEFORE)

    def output(self, value: Value, shape: Shape, dtype: DType, place: Place) -> None:
        """Make `value` the next result of a call, as float32, float64 or bool."""
        value = (value.floating() if dtype.kind == "b" else value.astype(dtype)).reshape(
            row_shape(shape, place)
        )
        self.outputs.append(Port(value.index, shape, dtype, place))

    def refuse(self, fault: Value) -> None:
        """Let the call give no results unless `fault`, which is never negative, is all 0."""
        count = fault.sum(range(fault.ndim)).reshape(())
        self.faults.append(count.total() if count.step.stage == EACH else count)


def apply(name: str, *operands: Value | float) -> Value:
    """Return one of the kernels' elementwise functions, in the widest float dtype given."""
    values = [x for x in operands if isinstance(x, Value)]
    program = values[0].program
    dtype = max([x.dtype for x in values if x.dtype.char in "fd"], default=program.dtype)
    ndim = max([x.ndim for x in values])
    args = [
        (x.astype(dtype) if isinstance(x, Value) else program.constant(x, dtype)).padded(ndim)
        for x in operands
    ]
    # Signs move outwards, where they often cancel or reach a smaller value.
    for position, x in enumerate(args):
        if x.step.op == "negative":
            bare = [*args[:position], *x.args, *args[position + 1 :]]
            if name == "negative":
                return bare[0]
            if name in _PRODUCTS and x.size == max([y.size for y in args]):
                return -apply(name, *bare)
            if name == "add":
                return bare[1 - position] - bare[position]
            if name == "subtract" and position:
                return bare[0] + bare[1]
    if name == "exp" and args[0].step.op == "subtract":
        name, args = "exp_of_difference", list(args[0].args)
    return program.add(name, args, _common_shape([x.shape for x in args]), dtype)


def _operator(name: str, swapped: bool = False) -> Any:
    return lambda a, b: apply(name, b, a) if swapped else apply(name, a, b)


class Value:
    """One row of an array. Reductions keep their axes, and truth values are 0 and 1."""

    __slots__ = ("args", "dtype", "index", "ndim", "program", "shape", "step")

    def __init__(self, program: Program, index: int, step: Step, args: Sequence[Value]) -> None:
        self.program, self.index, self.step, self.args = program, index, step, args
        self.shape, self.dtype, self.ndim = step.shape, step.dtype, len(step.shape)

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    equal, not_equal = _operator("equal"), _operator("not_equal")

    def __neg__(self) -> Value:
        return apply("negative", self)

    def astype(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        if self.step.op == "view":  # so that all views share one conversion
            return self.args[0].astype(dtype).view(self.shape, *self.step.detail)
        return self.program.add("cast", [self], self.shape, dtype)

    def floating(self) -> Value:
        return self if self.dtype.char in "fd" else self.astype(self.program.dtype)

    def view(self, shape: Shape, axes: tuple[int | None, ...], cuts: Any = ()) -> Value:
        """Return a value whose axes are these of ours, with None for repeats.

        `cuts` holds (axis, start, step) for each of our axes of which it takes a part.
        """
        if shape == self.shape and axes == tuple(range(self.ndim)) and not cuts:
            return self
        return self.program.add("view", [self], shape, self.dtype, (axes, cuts))

    def transpose(self, axes: Sequence[int]) -> Value:
        return self.view(tuple([self.shape[axis] for axis in axes]), tuple(axes))

    def padded(self, ndim: int) -> Value:
        return self if ndim == self.ndim else self.reshape((1,) * (ndim - self.ndim) + self.shape)

    def broadcast_to(self, shape: Shape) -> Value:
        x = self.padded(len(shape))
        return x.view(shape, tuple(i if n == shape[i] else None for i, n in enumerate(x.shape)))

    def reshape(self, shape: Shape) -> Value:
        if shape == self.shape:
            return self
        long = [axis for axis, n in enumerate(self.shape) if n != 1]
        if [self.shape[axis] for axis in long] != [n for n in shape if n != 1]:
            x = self.floating() if self.dtype.kind == "b" else self
            return self.program.add("reshape", [x], shape, x.dtype)
        sources = iter(long)
        return self.view(shape, tuple([None if n == 1 else next(sources) for n in shape]))

    def fold(self, kind: str, axes: Iterable[int], over_rows: bool = False) -> Value:
        """Return the "sum", "max" or "sum_below_one" (of the entries that are not 1)."""
        x = self.floating()
        axes = tuple([axis for axis in axes if x.shape[axis] != 1])
        args: Sequence[Value] = [x]
        if kind == "sum":
            if not (axes or over_rows):
                return x
            if x.step.op == "negative":
                return 0 - x.args[0].fold(kind, axes, over_rows)
            if x.step.op in ("multiply", "strong_multiply"):
                kind, args = x.step.op, x.args
        shape = tuple([1 if axis in axes else n for axis, n in enumerate(x.shape)])
        stage = AFTER if over_rows else None
        return self.program.add("fold", args, shape, x.dtype, Fold(kind, axes, over_rows), stage)

    def sum(self, axes: Iterable[int]) -> Value:
        """A sum of products never stores them, so this is the matrix product too."""
        return self.fold("sum", axes)

    def max(self, axes: Iterable[int]) -> Value:
        return self.fold("max", axes)

    def total(self) -> Value:
        """Return the sum over all rows. It can meet only other totals and shared values."""
        op, _, shape, dtype, _, detail = self.step
        if op == "view" and not detail[1]:
            return self.args[0].total().view(shape, *detail)
        if op == "fold" and detail.kind in ("sum", "multiply", "strong_multiply"):
            over_rows = detail._replace(over_rows=True)
            return self.program.add(op, self.args, shape, dtype, over_rows, AFTER)
        return self.fold("sum", (), over_rows=True)

    def take(self, indices: Value, axis: int, axes: tuple[int | None, ...]) -> Value:
        """Return entries along `axis`. For each axis of `indices`, `axes` names the one of ours
        that broadcasts with it, or None."""
        own = [1 if i is None else self.shape[i] for i in axes]
        shape, args = (
            _common_shape([indices.shape, tuple(own)]),
            [self, self._checked(indices, axis)],
        )
        return self.program.add("take", args, shape, self.dtype, (axis, axes))

    def put(self, terms: Value, indices: Value, axis: int, axes: tuple[int | None, ...]) -> Value:
        """Return this value with `terms` added where `take` reads; if it is shared, all rows'."""
        own = [1 if i is None else self.shape[i] for i in axes]
        shape, indices = _common_shape([indices.shape, tuple(own)]), self._checked(indices, axis)
        if self.step.stage == EACH:
            args = [terms.broadcast_to(shape), indices, self]
            return self.program.add("put", args, self.shape, self.dtype, (axis, axes))
        args = [terms.astype(FLOAT64).broadcast_to(shape), indices]  # one entry may get them all
        total = self.program.add("put", args, self.shape, FLOAT64, (axis, axes), AFTER)
        return (self + total).astype(self.dtype)

    def _checked(self, indices: Value, axis: int) -> Value:
        indices, length = indices.astype(FLOAT64), self.shape[axis]
        self.program.refuse(apply("absolute", indices + 0.5) > length)
        return indices

    @property
    def size(self) -> int:
        return math.prod(self.shape)
