"""`np.einsum` as sums and matrix products, taking the operands from left to right."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from ..._array_methods import handles
from ..._op import Expr, as_expr
from ...shape import ShapeError, broadcast_shapes, element_count, same_shape
from .layout import broadcast_to, reshape, transpose

Labels = list[Any]  # a letter for each axis, or an int for one inside the ellipsis
_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


def _labels(term: str, ndim: int) -> Labels:
    before, dots, after = term.partition("...")
    spare = ndim - len(before) - len(after)
    if spare < 0 or (spare and not dots):
        raise ShapeError(f"einsum: the subscripts {term!r} do not fit {ndim} dimensions")
    return [*before, *range(-spare, 0), *after]


def _diagonals(x: Expr, labels: Labels) -> tuple[Expr, Labels]:
    """Take a diagonal for each label that is repeated."""
    for i, label in enumerate(labels):
        if (first := labels.index(label)) < i:
            if not same_shape((x.shape[first],), (x.shape[i],)):
                raise ShapeError(f"einsum: the axes {label!r} of shape {x.shape} differ in length")
            rest = [other for j, other in enumerate(labels) if j not in (first, i)]
            return _diagonals(x.diagonal(0, first, i), [*rest, label])
    return x, labels


def _arranged(x: Expr, labels: Labels, order: Labels) -> Expr:
    """Sum over the axes that `order` lacks, and put the others in that order."""
    summed = tuple(i for i, label in enumerate(labels) if label not in order)
    kept = [label for label in labels if label in order]
    return transpose(x.sum(summed, x.dtype) if summed else x, [kept.index(i) for i in order])


def _contract(a: Expr, of_a: Labels, b: Expr, of_b: Labels, needed: Labels) -> tuple[Expr, Labels]:
    size = dict(zip(of_a, a.shape, strict=True))
    for label, length in zip(of_b, b.shape, strict=True):
        (size[label],) = broadcast_shapes((size.get(label, 1),), (length,))
    batch = [i for i in of_a if i in of_b and i in needed]
    inner = [i for i in of_a if i in of_b and i not in needed]
    rows = [i for i in of_a if i not in of_b and i in needed]
    columns = [i for i in of_b if i not in of_a and i in needed]
    if not rows and not columns:  # as a product and a sum, which rewrites can take for a loss
        order = batch + inner
        return _arranged(_arranged(a, of_a, order) * _arranged(b, of_b, order), order, batch), batch

    def matrices(x: Expr, labels: Labels, first: Labels, second: Labels) -> Expr:
        order = batch + first + second
        x = broadcast_to(_arranged(x, labels, order), [size[i] for i in order])
        sides = [element_count(size[i] for i in side) for side in (first, second)]
        return reshape(x, (*x.shape[: len(batch)], *sides))

    left, right = matrices(a, of_a, rows, inner), matrices(b, of_b, inner, columns)
    labels = batch + rows + columns
    return reshape(left @ right if inner else left * right, [size[i] for i in labels]), labels


@handles(np.einsum)
def _einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Expr:
    if not isinstance(subscripts, str):
        raise TypeError("einsum on lazy values takes its subscripts as a string")
    text = subscripts.replace(" ", "")
    given, arrow, wanted = text.partition("->")
    if not re.fullmatch(f"{_TERM}(,{_TERM}){{{len(operands) - 1}}}(->{_TERM})?", text):
        raise ValueError(f"einsum: {subscripts!r} does not describe {len(operands)} operands")
    nodes = [as_expr(x) for x in operands]
    dtype = np.result_type(*[x.dtype for x in nodes])
    terms = [_labels(term, x.ndim) for term, x in zip(given.split(","), nodes, strict=True)]
    for i, labels in enumerate(terms):
        nodes[i], terms[i] = _diagonals(nodes[i], labels)
    known = {label for labels in terms for label in labels}
    if not arrow:
        wanted = "..." + "".join(sorted(i for i in given if i.isalpha() and given.count(i) == 1))
    output = _labels(wanted, len(wanted.replace("...", "")) + sum(type(i) is int for i in known))
    if len(known.intersection(output)) < len(output):
        raise ValueError(f"einsum: the output of {subscripts!r} must name input axes, each once")
    result, labels = nodes[0].astype(dtype), terms[0]
    for i in range(1, len(nodes)):
        needed = output + [label for later in terms[i + 1 :] for label in later]
        result, labels = _contract(result, labels, nodes[i].astype(dtype), terms[i], needed)
    return _arranged(result, labels, output)
