"""Loop nests and their memory, written down as kernels/blocks/steps.pxd reads them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..arrays import Array
from .program import DType

OWN, RECENT, TOTALS, COMMON, ARRAYS = range(5)  # as in kernels/blocks/evaluator.pyx
_OPERANDS = 4
_CACHE_LINE = 64
_LONGEST_BURST = 4096  # more prefetches at once would wait for each other

# The size, the size per row (0 if it does not depend on the rows), and each operand's stride.
Loop: TypeAlias = tuple[int, int, tuple[int, ...]]


class Buffer:
    """Memory that an operand's offset counts from."""

    __slots__ = ("base", "nbytes", "offset")

    def __init__(self, base: int, nbytes: int = 0, offset: int = 0) -> None:
        self.base, self.offset = base, offset
        self.nbytes = -(-nbytes // _CACHE_LINE) * _CACHE_LINE


class Held(NamedTuple):
    """Where a value lies. The first stride is that of the rows; an axis of length 1 has 0."""

    buffer: Buffer
    offset: int
    strides: tuple[int, ...]
    dtype: DType


class Nest(NamedTuple):
    """One step for the kernels. The first operand is written, and the first loop is innermost."""

    kernel: tuple[int, ...]  # its address, the loops that it runs itself, and its details
    operands: Sequence[Held]
    loops: Sequence[Loop]
    elementwise: bool = False
    cycles: float = 0  # a rough guess, if the entries alone would mislead
    paced: tuple[int, int] = (
        0,
        0,
    )  # the terms with which it prefetches, and the most bytes for each
    ahead: tuple[int, int, int, int] = (OWN, 0, 0, 0)  # base, offset, bytes at once, pace


def merged_loops(
    order: Iterable[int], sizes: Sequence[int], operands: Sequence[Held], overrun: bool = False
) -> list[Loop]:
    """Return loops over the axes in `order`, joining those that continue each other.

    With `overrun`, a short block may be treated as full, so the rows can join a loop around them.
    """
    loops: list[Loop] = []
    for axis in order:
        size, strides = sizes[axis], tuple([x.strides[axis] for x in operands])
        if size == 1:
            continue
        if loops:
            inner, per_row, steps = loops[-1]
            if (overrun or not per_row) and strides == tuple([inner * step for step in steps]):
                loops[-1] = inner * size, 0 if axis else inner, steps
                continue
        loops.append((size, 0 if axis else 1, strides))
    return loops


def single_turn(operands: Sequence[Held]) -> Loop:
    return 1, 0, (0,) * len(operands)


def place_buffers(nests: Sequence[Nest]) -> int:
    """Give the threads' buffers their offsets, reusing the warmest, and return the bytes needed."""
    last_use = {x.buffer: i for i, nest in enumerate(nests) for x in nest.operands}
    free: dict[int, list[int]] = defaultdict(list)
    placed: set[Buffer] = set()
    end = 0
    for i, nest in enumerate(nests):
        result = nest.operands[0]
        buffer = result.buffer
        dead = [x.buffer for x in nest.operands if x.buffer.base == OWN and last_use[x.buffer] == i]
        dead = list(dict.fromkeys(dead))
        if buffer.base == OWN and buffer not in placed:
            placed.add(buffer)
            for old in dead if nest.elementwise else ():
                uses = [x[1:] == result[1:] for x in nest.operands if x.buffer is old]
                if old is not buffer and old.nbytes == buffer.nbytes and all(uses):
                    dead.remove(old)
                    free[old.nbytes].append(old.offset)
                    break
            if free[buffer.nbytes]:
                buffer.offset = free[buffer.nbytes].pop()
            else:
                buffer.offset, end = end, end + buffer.nbytes
        for old in dead:
            free[old.nbytes].append(old.offset)
    return end


def cycles(nest: Nest, vector_bytes: int) -> float:
    """Return a rough guess of the time that a nest takes."""
    entries = math.prod([loop[0] for loop in nest.loops])
    return nest.cycles or 30 + 2 * entries * nest.operands[0].dtype.itemsize / vector_bytes


def with_prefetches(
    nests: Sequence[Nest], costs: Sequence[float], spans: dict[int, tuple[int, int]]
) -> list[Nest]:
    """Spread the reading of the next block, an (offset, bytes) for each array, over all steps."""
    pending = [[base, *span] for base, span in spans.items()]
    left, time_left = sum([nbytes for _, nbytes in spans.values()]), sum(costs)
    result = list(nests)
    for i, (nest, cost) in enumerate(zip(nests, costs, strict=True)):
        if not pending:
            break
        base, offset, nbytes = part = max(pending, key=lambda part: part[2])
        wanted, time_left = min(nbytes, math.ceil(left * cost / time_left)), time_left - cost
        terms, most = nest.paced
        if terms:
            pace = min(-(-wanted // terms), most)
            ahead, done = (base, offset, 0, pace), pace * terms
        else:
            done = min(-(-wanted // _CACHE_LINE) * _CACHE_LINE, _LONGEST_BURST)
            ahead = base, offset, done, 0
        result[i], left = nest._replace(ahead=ahead), left - min(done, nbytes)
        part[1:] = offset + done, nbytes - done
        if done >= nbytes:
            pending.remove(part)
    return result


def encoded(nests: Iterable[Nest]) -> Array:
    words: list[Any] = []
    for (address, inner, *detail), operands, loops, *_, ahead in nests:
        unused = [0] * (_OPERANDS - len(operands))
        loops = [*loops, *[single_turn(operands)] * (inner - len(loops))]
        words += address, inner, len(loops), *detail
        words += [x.buffer.base for x in operands] + unused
        words += [x.buffer.offset + x.offset for x in operands] + unused
        words += ahead
        for size, per_row, strides in loops:
            words += size, per_row, *strides, *unused
    return np.array(words, np.intp)
