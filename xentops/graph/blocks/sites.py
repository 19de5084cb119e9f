"""Where a grid of rows lies in a node's inputs and results."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...core.blocks.program import Place, Shape, row_shape
from ...core.specs import Spec
from ..node.expr import Expr
from .forms import MOST_SHARED, Form

_SMALL_ROW = 1 << 13  # entries; a larger row is cut along a further axis, if there is one
_MOST_GRIDS = 3


class Site(NamedTuple):
    """A node in a region. A result is cut along every axis of the grid, or is a total."""

    inputs: Sequence[Place | None]  # None for an input that is not read
    outputs: Sequence[Place]


def specs_of(node: Expr) -> Sequence[Spec]:
    return [node.spec] if type(node.spec) is Spec else node.spec


def site_through(
    node: Expr, form: Form, grid: Shape, place: Place, position: int, of_input: bool
) -> Site | None:
    """Return the site at which one input or result has this `place`, if there is one."""
    if form.dims is None:
        shapes = (node.inputs[0].shape, node.shape)[:: 1 if of_input else -1]
        if (other := _reshaped(place, grid, *shapes)) is None:
            return None
        return Site([place], [other]) if of_input else Site([other], [place])
    dims = (form.dims.inputs if of_input else form.dims.outputs)[position]
    if dims is None:
        return None
    return _site(node, form, [spot and (dims[spot[0]], spot[1]) for spot in place])


def _site(node: Expr, form: Form, loops: Sequence[tuple[int, int] | None]) -> Site | None:
    assert form.dims is not None
    if any(loop and loop[0] in form.dims.core for loop in loops):
        return None

    def placed(dims: tuple[int, ...], shape: Shape) -> Place:
        return tuple([
            (dims.index(loop[0]), loop[1])
            if loop and loop[0] in dims and shape[dims.index(loop[0])] != 1
            else None
            for loop in loops
        ])  # fmt: skip

    def fits(shape: Shape, place: Place) -> bool:
        return math.prod(row_shape(shape, place)) <= MOST_SHARED

    inputs: list[Place | None] = []
    for x, dims in zip(node.inputs, form.dims.inputs, strict=True):
        place = None if dims is None else placed(dims, x.shape)
        if place and not (fits(x.shape, place) or (form.gathers and not inputs)):
            return None
        inputs.append(place)
    outputs = []
    for spec, dims in zip(specs_of(node), form.dims.outputs, strict=True):
        outputs.append(place := placed(dims, spec.shape))
        if (any(place) and not all(place)) or not fits(spec.shape, place):
            return None
    return Site(inputs, outputs)


def _reshaped(place: Place, grid: Shape, old: Shape, new: Shape) -> Place | None:
    """Axes of the grid must stay whole within an axis, and ahead of whatever else it holds."""
    spots: list[tuple[int, int] | None] = [None] * len(place)
    left = list(new)
    distances = [
        (spot[1] * math.prod(old[spot[0] + 1 :]), i) for i, spot in enumerate(place) if spot
    ]
    for distance, i in sorted(distances, reverse=True):
        for axis in range(len(new)):
            leads = distance * grid[i] == left[axis] * math.prod(new[axis + 1 :])
            if leads and left[axis] % grid[i] == 0:
                left[axis] //= grid[i]
                spots[i] = axis, left[axis]
                break
        else:
            return None
    return tuple(spots)


def first_sites(node: Expr, form: Form) -> Iterator[tuple[Shape, Site]]:
    """Yield the grids worth trying for a region that starts at `node`, the likeliest first."""
    assert form.dims is not None
    sizes: dict[int, int] = {}
    arrays = [*zip(node.inputs, form.dims.inputs, strict=True)]
    arrays += zip(specs_of(node), form.dims.outputs, strict=True)
    for x, dims in arrays:
        for dim, n in zip(dims or (), () if dims is None else x.shape, strict=True):
            sizes[dim] = max(n, sizes.get(dim, 1))
    free = [dim for dim in sorted(sizes) if dim not in form.dims.core and sizes[dim] > 1]
    largest = max(sizes[dim] for dim in free) if free else 0
    size = max(math.prod(x.shape) for x, dims in arrays[form.gathers :] if dims is not None)
    choices = []
    for count in range(1, len(free) + 1):  # leading axes, so that a block is one piece of memory
        points = math.prod(sizes[dim] for dim in free[:count])
        if points * 16 >= largest:
            choices.append(free[:count])
            if size <= points * _SMALL_ROW:
                break
    choices = choices[::-1] + [[dim] for dim in free[1:] if 4 * sizes[dim] >= largest]
    found = 0
    for choice in choices:
        if found < _MOST_GRIDS and (site := _site(node, form, [(dim, 1) for dim in choice])):
            found += 1
            yield tuple([sizes[dim] for dim in choice]), site
