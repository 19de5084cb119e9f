"""Run a program: cut the grid into blocks and shares, and keep its code for each layout."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...runtime.settings import KERNELS, get_num_threads
from ..arrays import Array
from .assembly import Assembly
from .encoding import cycles, encoded, place_buffers, with_prefetches
from .program import EACH, Port, Program, Shape, Step

_MOST_SHARES = 64
_FEWEST_SHARES = 8
_ALL_TOTALS_BYTES = 1 << 20  # to clear and merge more would cost what the extra threads gain
_BYTES_PER_CYCLE = 8  # what the row kernels get through, by which threads count work
_MOST_LAYOUTS = 16


class Code(NamedTuple):
    """What the kernel `run_blocks` takes."""

    before: Array
    each: Array
    merge: Array
    after: Array
    grid: Array
    grid_strides: Array
    constants: Array
    rows: int
    blocks: int
    shares: int
    period: int  # blocks whose sums are added up before they join their share's
    own_bytes: int
    totals_bytes: int
    common_bytes: int
    work: int


def _packed_strides(port: Port) -> Shape:
    return tuple(
        math.prod(port.shape[i + 1 :]) * port.dtype.itemsize for i in range(len(port.shape))
    )


@lru_cache(maxsize=128)
def _compile(
    steps: tuple[Step, ...],
    inputs: tuple[Port, ...],
    outputs: tuple[Port, ...],
    grid: Shape,
    _target: object,
    *strides: Shape,
) -> Code:
    strides += tuple(map(_packed_strides, outputs))
    assembly = Assembly(steps, inputs, outputs, grid, strides)
    before, each, after = assembly.nests
    own_bytes, totals_bytes = place_buffers(assembly.nests[EACH]), assembly.totals_bytes
    blocks = math.prod(grid[:-1]) * -(-grid[-1] // assembly.rows)
    affordable = max(_FEWEST_SHARES, _ALL_TOTALS_BYTES // (totals_bytes or 1) // 8 * 8)
    shares = min(blocks, _MOST_SHARES, affordable)
    grid_strides = [
        own[spot[0]] * spot[1] if spot else 0
        for port, own in zip(inputs + outputs, strides, strict=True)
        for spot in port.place
    ]
    costs = [cycles(nest, assembly.vector_bytes) for nest in each]
    each = with_prefetches(each, costs, assembly.spans)
    return Code(
        before=encoded(before),
        each=encoded(each),
        merge=encoded(assembly.merges),
        after=encoded(after),
        grid=np.array(grid, np.intp),
        grid_strides=np.array(grid_strides + [0] * len(grid), np.intp),
        constants=np.frombuffer(bytes(assembly.constants), np.uint8).copy(),
        rows=assembly.rows,
        blocks=blocks,
        shares=shares,
        period=max(math.isqrt(blocks // shares), 16),
        own_bytes=own_bytes,
        totals_bytes=totals_bytes,
        common_bytes=assembly.common_bytes,
        work=int(blocks * sum(costs) * _BYTES_PER_CYCLE),
    )


class Runner:
    """A finished program, as a function of its input arrays."""

    def __init__(self, program: Program) -> None:
        self._results = len(program.outputs)
        for fault in program.faults:
            program.output(fault, (), fault.dtype, (None,) * len(program.grid))
        self._inputs, self._outputs = tuple(program.inputs), tuple(program.outputs)
        self._key = tuple(program.steps), self._inputs, self._outputs, program.grid
        self._codes: dict[Any, Code] = {}

    def _code(self, strides: Sequence[Shape]) -> Code:
        layout = KERNELS["float64"], *strides
        if (code := self._codes.get(layout)) is None:
            if len(self._codes) >= _MOST_LAYOUTS:
                self._codes.clear()
            code = self._codes[layout] = _compile(*self._key, *layout)
        return code

    def __call__(self, *inputs: Array) -> list[Array] | None:
        """Return new arrays, or None if the program refuses these values."""
        kernels = KERNELS["float64"]
        arrays = list(map(kernels.block_operand, inputs))
        code = self._code([array.strides for array in arrays])
        results = [np.empty(port.shape, port.dtype) for port in self._outputs]
        kernels.run_blocks(code, [*arrays, *results, code.constants])
        return None if any(results[self._results :]) else results[: self._results]

    def footprint(self) -> tuple[int, int]:
        """Return the rows of a block, and the bytes of working memory, for C-ordered inputs."""
        code = self._code(list(map(_packed_strides, self._inputs)))
        threads = min(get_num_threads(), code.shares)
        shared = code.common_bytes + code.shares * code.totals_bytes
        return code.rows, shared + threads * (code.own_bytes + code.totals_bytes)
