"""Chains whose steps cross chunks. A message passes from chunk to chunk, forward and then back."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from ...core.arrays import Array, is_dask
from ...core.dtypes import FLOAT64, INT64
from ...core.op import Op
from ...core.specs import Dims, Spec
from ...ops.chains.derivatives import MARGINALS, PATH, SCORES
from ...ops.chains.walks import Walk, check_lengths, result_specs, walk
from .grid import Grid, Operand

WALKS: dict[Op, Walk] = {SCORES: "scores", MARGINALS: "marginals", PATH: "path"}


def _walk_part(kind: Walk, start: int, steps: int, *arrays: Any) -> tuple[Array, ...]:
    """Return a walk's results in float64, and the message for the next part."""
    given: Any = [x if x is None else np.asarray(x) for x in arrays]
    emissions, transitions, initial, lengths, following = given
    lengths = np.array(steps) if lengths is None else check_lengths(lengths, steps).astype(INT64)
    specs = result_specs(kind, Spec(emissions.shape, FLOAT64))
    leaving = np.empty(specs[0].shape + emissions.shape[-1:])
    left = np.asarray(np.maximum(lengths - start, 0))
    found = walk(specs, emissions, transitions, initial, left, None, following, leaving)
    lost = found[0][..., None]
    return *found, np.where(np.isfinite(lost), leaving, lost)


def _handed_back(kind: Walk, start: int, steps: int, dtype: Any, *arrays: Any) -> tuple[Any, ...]:
    """Return the states or path of a part, any pairs, and what the part before follows."""
    _, states, *pairs, _ = _walk_part(kind, start, steps, *arrays)
    first = states[..., 0] if kind == "path" else states[..., 0, :]
    return states.astype(dtype, copy=False), *pairs, first.copy()


def _scores_and_message(kind: Walk, start: int, steps: int, *arrays: Any) -> tuple[Array, Array]:
    found = _walk_part(kind, start, steps, *arrays)
    return found[0], found[-1]


def run(op: Op, operands: Sequence[Operand], dims: Dims, specs: Sequence[Spec]) -> list[Any] | None:
    """Return the results, or None unless `op` is a chain whose steps are cut."""
    array = operands[0].array
    sizes = [n for n in array.chunks[-2] if n] if op in WALKS and is_dask(array) else []
    if len(sizes) < 2:
        return None
    emissions, transitions, message, lengths = operands
    kind, steps, parts, totals = WALKS[op], array.shape[-2], [], []
    batch, square = dims.outputs[0], dims.core[1:]
    per_state = Spec(specs[0].shape + array.shape[-1:], FLOAT64), (*batch, square[0])
    following = Operand(None, ())
    for start, size in zip(np.cumsum([0, *sizes]).tolist(), sizes, strict=False):
        own = Operand(array[..., start : start + size, :], emissions.dims)
        given = [own, transitions, message, lengths]
        grid = Grid(given, whole=dims.core)
        task = partial(_scores_and_message, "path" if op is PATH else "scores", start, steps)
        cells = grid.map(op.name, task, [*given, following])
        totals.append(grid.collect(cells, 0, Spec(specs[0].shape, FLOAT64), batch))
        message = Operand(grid.collect(cells, 1, *per_state), per_state[1])
        parts.append((start, grid, given))
    results = [da.stack(totals).sum(0).astype(specs[0].dtype)]
    if op is SCORES:
        return results
    handed = (Spec(specs[0].shape, INT64), batch) if op is PATH else per_state
    pieces, pairs = [], []
    for start, grid, given in reversed(parts):
        task = partial(_handed_back, kind, start, steps, specs[1].dtype)
        cells = grid.map(op.name, task, [*given, following])
        piece = result_specs(kind, given[0].array)[1]
        pieces.append(grid.collect(cells, 0, piece, dims.outputs[1]))
        if op is MARGINALS:
            pairs.append(grid.collect(cells, 1, Spec(specs[2].shape, FLOAT64), dims.outputs[2]))
        following = Operand(grid.collect(cells, -1, *handed), handed[1])
    results.append(da.concatenate(pieces[::-1], len(batch)))
    return [*results, da.stack(pairs).sum(0).astype(specs[2].dtype)] if pairs else results
