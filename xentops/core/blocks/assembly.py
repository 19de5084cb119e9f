"""From a row's steps to loops over a block: choose the rows, and each value's axis of lanes.

Here axis 0 is the block's rows, and a value's own axes follow. Vectors run along a long axis, or
else across the rows, where every broadcast and reduction is plain arithmetic. A value that is
needed with other lanes is transposed once.
"""

import math
import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ...runtime.settings import KERNELS
from .encoding import (
    ARRAYS,
    COMMON,
    OWN,
    RECENT,
    TOTALS,
    Buffer,
    Held,
    Loop,
    Nest,
    merged_loops,
    single_turn,
)
from .program import AFTER, BEFORE, EACH, DType, Port, Shape, Step

_VALUE_BYTES = 1 << 14  # two or three such values stay in the first-level cache
_INPUT_BYTES = 1 << 15
_MOST_VALUE_BYTES = 1 << 17  # and these in the second
_ACROSS_BYTES = 256  # of rows side by side, which pay for starting a loop
_CACHED_BYTES = 1 << 18  # a smaller array needs no prefetching
_LONG_VECTORS = 4
_FEWEST_BLOCKS = 8
_MOVES = ("view", "reshape", "cast")
_ADDS, _STRONG = 1, 2
_BFLOAT16 = 256  # NumPy numbers other libraries' dtypes from here


def live_steps(steps: Sequence[Step], outputs: Sequence[Port]) -> list[int]:
    live = {port.step for port in outputs}
    for index in range(len(steps) - 1, -1, -1):
        if index in live:
            live.update(steps[index].args)
    return sorted(live)


@cache
def _offered(kernels: Any) -> dict[Any, tuple[int, int, int]]:
    return kernels.block_maps() | kernels.block_copies() | kernels.block_folds()


def _bytes(step: Step) -> int:
    return math.prod(step.shape) * step.dtype.itemsize


def _held_array(base: int, port: Port, strides: Shape, shape: Shape) -> Held:
    rows = port.place[-1]
    own = [0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True)]
    return Held(Buffer(base), 0, (strides[rows[0]] * rows[1] if rows else 0, *own), port.dtype)


def _reshaped(held: Held, old: Shape, new: Shape) -> Held | None:
    runs = merged_loops(range(len(old), 0, -1), (1, *old), [held])[::-1]
    strides = []
    for n in new[::-1]:
        size, _, (stride,) = runs.pop() if n > 1 else (1, 0, (0,))
        if size % n:
            return None
        if size > n:
            runs.append((size // n, 0, (stride * n,)))
        strides.append(stride)
    return held._replace(strides=(held.strides[0], *strides[::-1]))


def _viewed(held: Held, step: Step) -> Held:
    (axes, cuts), offset, strides = step.detail, held.offset, list(held.strides)
    for axis, start, pace in cuts:
        offset += start * strides[axis + 1]
        strides[axis + 1] *= pace
    own = [0 if i is None or n == 1 else strides[i + 1] for i, n in zip(axes, step.shape)]  # noqa: B905
    return Held(held.buffer, offset, (strides[0], *own), held.dtype)


def _in_memory_order(model: Held, first: int | None = None) -> list[int]:
    """Return the axes from the innermost, with those that `model` lacks last."""
    strides = model.strides
    order = sorted(range(len(strides) - 1, -1, -1), key=lambda i: abs(strides[i]) or math.inf)
    return order if first is None else [first, *[axis for axis in order if axis != first]]


class Assembly:
    """The loop nests of a program, for the strides of its inputs and then its outputs."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        grid: Shape,
        strides: Sequence[Shape],
    ) -> None:
        self._steps = steps
        self._kernels = {"f": _offered(KERNELS["float32"]), "d": _offered(KERNELS["float64"])}
        self.vector_bytes: int = KERNELS["float32"].vector_bytes()
        self.nests: tuple[list[Nest], ...] = [], [], []  # by stage
        self.merges: list[Nest] = []
        self.constants = bytearray()
        self.common_bytes = self.totals_bytes = 0
        self._constant_buffer = Buffer(ARRAYS + len(strides))
        self._held: dict[int, list[Held]] = {}

        arrays = [
            _held_array(ARRAYS + i, port, strides[i], steps[port.step].shape)
            for i, port in enumerate([*inputs, *outputs])
        ]
        for port, held in zip(inputs, arrays, strict=False):
            self._held[port.step] = [held]
        self._targets: dict[int, list[tuple[Held, int]]] = {}
        for port, held in zip(outputs, arrays[len(inputs) :], strict=True):
            self._aim(port.step, held, EACH if any(port.place) else AFTER)
        live = live_steps(steps, outputs)
        self._choose_rows(live, grid)
        self.spans: dict[int, tuple[int, int]] = {}  # of the next block, where it is one piece
        for port, held in zip([*inputs, *outputs], arrays, strict=True):
            pitch, item = held.strides[0], port.dtype.itemsize
            shape = steps[port.step].shape
            row = math.prod(shape) * item
            reach = sum([abs(s) * (n - 1) for s, n in zip(held.strides[1:], shape, strict=True)])
            if reach < pitch <= 2 * row and math.prod(port.shape) * item > _CACHED_BYTES:
                self.spans[held.buffer.base] = self.rows * pitch, self.rows * pitch
        for index in live:
            step = steps[index]
            if step.op not in ("input", "view"):
                getattr(self, f"_emit_{step.op}", self._emit_map)(index, step)
            for target, stage in self._targets.get(index, ()):
                lane = _in_memory_order(target)[0]
                source = self._fetch(index, lane if self._has(index, lane) else None)
                if source is not target:
                    self._copy(target, source, self._sizes(step.shape, stage), stage)

    def _aim(self, index: int, target: Held, stage: int) -> None:
        """Note where a result goes, undoing transposes so that it can be computed in place."""
        step = self._steps[index]
        if step.op == "view" and not step.detail[1]:
            source = self._steps[step.args[0]].shape
            if math.prod(source) == math.prod(step.shape):
                by_axis = dict(zip(step.detail[0], target.strides[1:], strict=True))
                strides = target.strides[0], *[by_axis.get(i, 0) for i in range(len(source))]
                return self._aim(step.args[0], target._replace(strides=strides), stage)
        return self._targets.setdefault(index, []).append((target, stage))

    def _choose_rows(self, live: Sequence[int], grid: Shape) -> None:
        """Choose the rows of a block, and the length from which an axis takes the lanes."""
        steps: list[Step] = []
        each: list[Step] = []
        shared: set[int] = set()  # by a block's rows, though not by all blocks
        for index in live:
            step = self._steps[index]
            lacks = step.op == "input" and not self._held[index][0].strides[0]
            if lacks or (step.op in _MOVES and step.args[0] in shared):
                shared.add(index)
            if step.op not in ("view", "reshape"):
                steps.append(step)
                each += [step] * (step.stage == EACH and index not in shared)
        widest = max(map(_bytes, each), default=1)
        made = max([_bytes(step) for step in each if step.op != "input"], default=1)
        item = min([step.dtype.itemsize for step in each if step.dtype.char in "fd"], default=8)
        lanes = self.vector_bytes // item
        self._long = lanes * (_LONG_VECTORS if 2 * lanes * widest <= _MOST_VALUE_BYTES else 1)
        shapes = {(step.stage, step.shape) for step in steps if math.prod(step.shape) > 1}
        if len(shapes) == 1 and len({step.shape for step in each}) == 1:
            self._long = 2  # nothing tells the axes apart, so their loops will join
        inputs = [(self._steps[i], self._held[i][0]) for i in live if i in self._held]
        read = [held for step, held in inputs if _bytes(step) == widest > 8]
        if in_columns := any(x.strides[0] == x.dtype.itemsize for x in read):
            self._long = 1 << 62  # the rows lie side by side already
        many_rows = (
            any(1 < max(step.shape, default=1) < self._long for step in each)
            or any(_bytes(step) > widest for step in steps)  # which each block reads or adds to
        )
        rows = min(_VALUE_BYTES // made, _INPUT_BYTES // widest)
        if many_rows:
            rows = max(rows, min(_ACROSS_BYTES // item, _MOST_VALUE_BYTES // widest))
        # Few rows would waste the cache lines of columns, or the passes over a large shared value.
        if in_columns or any(_bytes(step) > _MOST_VALUE_BYTES for step in steps):
            wanted = _ACROSS_BYTES // item // (1 if in_columns else 2)
            rows = max(rows, min(wanted, 3 * _MOST_VALUE_BYTES // widest))
        rows = max(min(rows, -(-math.prod(grid) // _FEWEST_BLOCKS)), 1)
        unit = max([n for n in (1, 4, lanes, 2 * lanes, 4 * lanes) if n <= rows])
        self.rows = min(rows // unit * unit, grid[-1])

    def _sizes(self, shape: Shape, stage: int) -> Shape:
        return self.rows if stage == EACH else 1, *shape

    def _lane(self, sizes: Shape, model: Held) -> int:
        """Return the axis of lanes for elementwise work whose largest input is `model`."""
        order = _in_memory_order(model)
        across = sizes[0] * model.dtype.itemsize >= self.vector_bytes
        if across and not order[0] and model.strides[0]:
            return 0
        for axis in order:
            if axis and sizes[axis] >= self._long:
                return axis
        return 0 if across else max(order, key=sizes.__getitem__)

    def _new(
        self, step: Step, order: Sequence[int], index: int | None = None, sizes: Shape = ()
    ) -> Held:
        """Return memory for a value. If it is the result of step `index`, that may be an output."""
        sizes = sizes or self._sizes(step.shape, step.stage)
        nbytes = item = step.dtype.itemsize
        for target, stage in self._targets.get(index, ()):  # type: ignore[arg-type]
            fits = target.dtype == step.dtype and target.strides[order[0]] == item
            if fits and stage == step.stage == EACH:
                return target
        strides = [0] * len(sizes)
        for axis in order:
            if sizes[axis] > 1:
                strides[axis], nbytes = nbytes, nbytes * sizes[axis]
        buffer = Buffer(OWN, nbytes)
        if step.stage != EACH:
            buffer.base, buffer.offset = COMMON, self.common_bytes
            self.common_bytes += buffer.nbytes
        return Held(buffer, 0, tuple(strides), step.dtype)

    def _new_total(self, index: int, step: Step, order: Sequence[int]) -> Held:
        """Return the zeros that blocks add to, and arrange for them to be merged."""
        held = self._new(step._replace(stage=EACH), [axis for axis in order if axis])
        size, item = math.prod(step.shape), step.dtype.itemsize
        recent, whole = (
            held._replace(buffer=Buffer(base, size * item, self.totals_bytes))
            for base in (RECENT, TOTALS)
        )
        self.totals_bytes += recent.buffer.nbytes
        self._held[index] = [whole]
        loop: Loop = size, 0, (item,) * 3
        self.merges.append(self._map_nest("add", [whole, whole, recent], [loop]))
        return recent

    def _copies(self, index: int) -> list[Held]:
        step = self._steps[index]
        if step.op != "view":
            return self._held[index]
        return [_viewed(x, step) for x in self._copies(step.args[0])] + self._held.get(index, [])

    def _has(self, index: int, lane: int) -> bool:
        return any(x.strides[lane] in (0, x.dtype.itemsize) for x in self._copies(index))

    def _fetch(self, index: int, lane: int | None = None) -> Held:
        """Return a value so that it is contiguous or repeated along `lane`."""
        copies, step = self._copies(index), self._steps[index]
        for held in copies:
            if lane is None or held.strides[lane] in (0, held.dtype.itemsize):
                return held
        assert lane is not None
        if step.op == "view" and not step.detail[1]:  # so that all views share the copy
            return _viewed(self._fetch(step.args[0], lane and step.detail[0][lane - 1] + 1), step)
        return self._rearranged(index, _in_memory_order(copies[0], lane))

    def _rearranged(self, index: int, order: Sequence[int]) -> Held:
        step, source = self._steps[index], self._fetch(index)
        sizes = self._sizes(step.shape, step.stage if source.strides[0] else BEFORE)
        held = self._new(step, order, sizes=sizes)
        self._copy(held, source, sizes, step.stage)
        self._held.setdefault(index, []).append(held)
        return held

    def _kernel(self, name: Any, dtype: DType, detail: int = 0) -> tuple[int, ...]:
        return *self._kernels[dtype.char][name], detail

    def _map_nest(self, name: str, operands: Sequence[Held], loops: Sequence[Loop]) -> Nest:
        return Nest(self._kernel(name, operands[0].dtype), operands, loops, elementwise=True)

    def _copy(self, to: Held, source: Held, sizes: Shape, stage: int) -> None:
        """Copy between any two layouts, converting to float32, float64 or bool."""
        operands, item = [to, source], to.dtype.itemsize
        loops = merged_loops(_in_memory_order(to), sizes, operands)
        if not loops or loops[0][2][0] != item:
            loops.insert(0, single_turn(operands))
        runs = [loop for loop in loops if loop[2][1] == item and source.dtype == to.dtype]
        if to.dtype.kind == "b":
            nest = Nest(self._kernel("to_bool", source.dtype), operands, loops)
        elif source.dtype == to.dtype and loops[0][2][1] in (0, item):
            nest = self._map_nest("copy", operands, loops)._replace(elementwise=False)
        elif runs:
            loops.remove(runs[0])
            nest = Nest(
                self._kernel("transpose", to.dtype), operands, [loops[0], runs[0], *loops[1:]]
            )
        else:
            code = min(source.dtype.num, _BFLOAT16)
            nest = Nest(self._kernel("convert", to.dtype, code), operands, loops)
        self.nests[stage].append(nest)

    def _emit_constant(self, index: int, step: Step) -> None:
        self.constants += bytes(-len(self.constants) % 8)
        model = np.empty(step.shape, step.dtype)
        strides = [0 if n == 1 else s for n, s in zip(step.shape, model.strides, strict=True)]
        held = Held(self._constant_buffer, len(self.constants), (0, *strides), step.dtype)
        self._held[index] = [held]
        self.constants += step.detail

    def _emit_cast(self, index: int, step: Step) -> None:
        source = self._fetch(step.args[0])
        sizes = self._sizes(step.shape, step.stage if source.strides[0] else BEFORE)
        held = self._new(step, _in_memory_order(source), index if sizes[0] > 1 else None, sizes)
        self._copy(held, source, sizes, step.stage)
        self._held[index] = [held]

    def _emit_reshape(self, index: int, step: Step) -> None:
        (source,) = step.args
        old = self._steps[source].shape
        held = _reshaped(self._fetch(source), old, step.shape)
        if held is None:
            order = [*range(len(old), 0, -1)]
            order.insert(0 if _in_memory_order(self._fetch(source))[0] == 0 else len(old), 0)
            held = _reshaped(self._rearranged(source, order), old, step.shape)
        assert held is not None
        self._held[index] = [held]

    def _largest(self, args: Sequence[int], sizes: Shape, lane: int | None = None) -> Held:
        def entries(held: Held) -> int:
            return math.prod([n for n, stride in zip(sizes, held.strides, strict=True) if stride])

        copies = [self._fetch(arg, lane) for arg in args]
        return max(copies, key=entries) if len(args) > 1 else copies[0]

    def _emit_map(self, index: int, step: Step) -> None:
        sizes = self._sizes(step.shape, step.stage)
        lane = self._lane(sizes, self._largest(step.args, sizes))
        order = _in_memory_order(self._largest(step.args, sizes, lane), lane)
        operands = [self._new(step, order, index), *[self._fetch(arg, lane) for arg in step.args]]
        overrun = all(x.buffer.base == OWN or not x.strides[0] for x in operands)
        loops = merged_loops(order, sizes, operands, overrun)
        self.nests[step.stage].append(self._map_nest(step.op, operands, loops))
        self._held[index] = operands[:1]

    def _fold_lane(self, step: Step, sizes: Shape, folded: set[int]) -> int:
        """Return the cheapest axis of lanes, counting in cycles, roughly."""
        lanes, terms = self.vector_bytes // step.dtype.itemsize, math.prod(sizes)
        results = terms // math.prod([sizes[axis] for axis in folded])
        copies = [self._fetch(arg) for arg in step.args]
        entries = [math.prod([n for n, s in zip(sizes, x.strides) if s]) for x in copies]  # noqa: B905
        per_vector = 0.5 if max(entries) < terms else 1
        result_sizes = tuple([1 if axis in folded else n for axis, n in enumerate(sizes)])
        wanted = self._lane(result_sizes, copies[entries.index(max(entries))])

        def cost(lane: int) -> float:
            cycles = terms / sizes[lane] * -(-sizes[lane] // lanes) * per_vector
            for arg, count in zip(step.args, entries, strict=True):
                if self._steps[arg].stage == EACH and not self._has(arg, lane):
                    cycles += 3 * count / lanes
            if lane in folded:
                return cycles + 2 * terms / sizes[lane]
            transposed = lane != wanted and not step.detail.over_rows
            return cycles + (0.5 + 3 * transposed) * results / min(lanes, sizes[lane])

        spanned = [i for i, n in enumerate(sizes) if n > 1 and any(x.strides[i] for x in copies)]
        return min(spanned, key=cost) if spanned else sizes.index(max(sizes))

    def _spanning(self, index: int, lane: int, size: int) -> Held:
        """Return a value that is contiguous along `lane`, repeating it in memory if need be."""
        held, step = self._fetch(index, lane), self._steps[index]
        if held.strides[lane] or size == 1:
            return held
        shape = tuple([size if axis == lane else n for axis, n in enumerate(step.shape, 1)])
        sizes = self._sizes(shape, step.stage if lane else EACH)
        spread = self._new(step, _in_memory_order(held, lane), sizes=sizes)
        self._copy(spread, held, sizes, step.stage)
        return spread

    def _emit_fold(self, index: int, step: Step) -> None:
        kind, axes, over_rows = step.detail
        stage = EACH if over_rows else step.stage
        shapes = [self._steps[arg].shape for arg in step.args]
        sizes = self._sizes(tuple(map(max, zip(*shapes, strict=True))), stage)
        folded = {axis + 1 for axis in axes} | ({0} if over_rows else set())
        lane = self._fold_lane(step, sizes, folded)
        first, second = step.args[0], step.args[-1]
        if not self._fetch(second, lane).strides[lane]:
            first, second = second, first
        b = self._spanning(second, lane, sizes[lane])
        a = self._spanning(first, lane, sizes[lane]) if lane in folded else self._fetch(first, lane)
        a = a if len(step.args) > 1 else b
        if lane in folded:
            loops = merged_loops([lane, *sorted(folded - {lane})[::-1]], sizes, [a, b])
            if len(loops) > 1 and all(map(operator.eq, map(bool, a.strides), map(bool, b.strides))):
                # Folding lanes is slow, so the other axes go first.
                folded.remove(lane)
                partly = tuple([1 if axis in folded else n for axis, n in enumerate(sizes)])
                order = _in_memory_order(b, lane)
                c = self._new(step._replace(stage=stage), order, sizes=partly)
                self._fold(kind, [c, a, b], sizes, lane, folded, stage, False)
                kind, a, b, sizes, folded = "max" if kind == "max" else "sum", c, c, partly, {lane}
        inner = lane
        if lane in folded:  # the results of a tile lie along another axis, which `b` should have
            kept = [axis for axis, n in enumerate(sizes) if n > 1 and axis not in folded]
            own = [[i for i in kept if not x.strides[i]] for x in (a, b)]
            inner = max(own[0] + own[1] if all(own) else kept, key=sizes.__getitem__, default=lane)
            a, b = (a, b) if b.strides[inner] else (b, a)
        if over_rows:
            c = self._new_total(index, step, _in_memory_order(b, inner))
        else:
            c = self._new(step, _in_memory_order(b, inner), index)
            self._held[index] = [c]
        self._fold(kind, [c, a, b], sizes, lane, folded, stage, over_rows)

    def _fold(
        self,
        kind: str,
        operands: list[Held],
        sizes: Shape,
        lane: int,
        folded: set[int],
        stage: int,
        adds: bool,
    ) -> None:
        """Give the loops the roles that kernels/blocks/folds.pyx expects."""
        c, _, b = operands
        loops = merged_loops(_in_memory_order(b, lane), sizes, operands)
        along = loops.pop(0) if sizes[lane] > 1 else single_turn(operands)

        def pick(*choices: list[Loop]) -> Loop:
            loop = max(next(filter(None, choices), [single_turn(operands)]))
            if loop in loops:
                loops.remove(loop)
            return loop

        if lane in folded:
            second = pick([x for x in loops if x[2][0] == c.dtype.itemsize])
            product = "paired" if second[2][1] else "shared"
        else:
            second = pick([x for x in loops if not x[2][0]])
            product = "paired" if along[2][1] or sizes[lane] == 1 else "scalar"
        results = [x for x in loops if x[2][0]]
        third = pick([x for x in results if not x[2][2]], results)
        if not adds and (adds := any(not x[2][0] for x in loops)):
            kept = tuple([1 if axis in folded else n for axis, n in enumerate(sizes)])
            self._fill(c, -np.inf if kind == "max" else 0, kept, stage)
        name = product if kind.endswith("multiply") else kind
        flags = _ADDS * adds + _STRONG * (kind == "strong_multiply")
        kernel = self._kernel((name, lane in folded), c.dtype, flags)
        nest = Nest(kernel, operands, [along, second, third, *loops])
        self.nests[stage].append(self._paced(nest) if name in ("shared", "scalar") else nest)

    def _paced(self, product: Nest) -> Nest:
        """Count the terms of a product's tiles, which are as in kernels/blocks/folds.pyx."""
        (along, _, _), _, (rows, _, strides), *_ = product.loops
        tiles = rows if strides[2] else -(-rows // 6)
        vectors = -(-along * product.operands[0].dtype.itemsize // self.vector_bytes)
        vectors *= math.prod([loop[0] for loop in product.loops]) // along // rows
        width = 4 if self.vector_bytes == 64 or rows <= 2 * tiles else 2
        paced = -(-vectors * tiles // width), 128 if rows <= 3 * tiles else 64
        return product._replace(cycles=30 + vectors * max(rows / 2, tiles), paced=paced)

    def _fill(self, held: Held, number: float, sizes: Shape, stage: int) -> None:
        data = np.array(number, held.dtype).tobytes()
        self._emit_constant(
            -1, Step("constant", (), (1,) * len(sizes[1:]), held.dtype, BEFORE, data)
        )
        self._copy(held, self._held[-1][0], sizes, stage)

    def _emit_indexed(self, name: str, step: Step, table: Held, part: Held, sizes: Shape) -> None:
        axis, axes = step.detail
        shape = step.shape if name == "put" else self._steps[step.args[0]].shape
        lined_up = _viewed(table, step._replace(shape=sizes[1:], detail=(axes, ())))
        operands = [
            *((lined_up, part) if name == "put" else (part, lined_up)),
            self._fetch(step.args[1]),
        ]
        loops = merged_loops(_in_memory_order(part), sizes, operands)
        kernel = *self._kernel(name, step.dtype)[:2], shape[axis], table.strides[axis + 1]
        self.nests[min(step.stage, EACH)].append(Nest(kernel, operands, loops))

    def _emit_take(self, index: int, step: Step) -> None:
        table, sizes = self._fetch(step.args[0]), self._sizes(step.shape, step.stage)
        model = _viewed(table, step._replace(detail=(step.detail[1], ())))
        part = self._new(step, _in_memory_order(model, self._lane(sizes, model)), index)
        self._held[index] = [part]
        self._emit_indexed("take", step, table, part, sizes)

    def _emit_put(self, index: int, step: Step) -> None:
        if step.stage == AFTER:
            table = self._new_total(index, step, range(len(step.shape), 0, -1))
        else:
            start, sizes = self._fetch(step.args[2]), self._sizes(step.shape, EACH)
            table = self._new(step, _in_memory_order(start, self._lane(sizes, start)), index)
            self._copy(table, start, sizes, EACH)
            self._held[index] = [table]
        sizes = self._sizes(self._steps[step.args[0]].shape, EACH)
        self._emit_indexed("put", step, table, self._fetch(step.args[0]), sizes)
