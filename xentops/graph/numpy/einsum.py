"""`np.einsum` as sums and matrix products, in the order that NumPy finds best."""

import itertools
import re
from functools import lru_cache
from typing import Any

import numpy as np

from ...core.op import Op, plain
from ...shape import Shape, ShapeError, broadcast_shapes, element_count, is_symbolic, same_shape
from ..node.expr import Expr, as_expr, defer, defer_gradients, variable
from ..node.face import handles
from .layout import broadcast_to, reshape, transpose, zeros
from .products import matmul

Labels = list[Any]  # a letter for each axis, or an int for one inside the ellipsis
_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
Terms = tuple[tuple[int, ...], ...]  # the operands' labels as numbers, and last the result's
_MOST_SEARCHED = 5  # operands, for which trying every order is quick
_MOST_LABELS = 52  # NumPy's limit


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


def _in_numpy(function: Any, arrays: Any, terms: Terms, optimize: Any) -> Any:
    pairs = [item for pair in zip(arrays, terms, strict=False) for item in pair]
    return function(*pairs, terms[-1], optimize=optimize)


@lru_cache(maxsize=256)
def _best_path(shapes: tuple[Shape, ...], terms: Terms) -> Any:
    """Prefer an order whose steps are no larger than the operands, if there is one."""
    stand_ins = [np.broadcast_to(False, shape) for shape in shapes]
    search = "optimal" if len(shapes) <= _MOST_SEARCHED else "greedy"
    for optimize in search, (search, 1 << 62):
        _, *path = _in_numpy(np.einsum_path, stand_ins, terms, optimize)[0]
        if max(map(len, path)) <= 2:
            break
    return path


def contracted(nodes: Any, terms: Terms) -> Expr:
    """Multiply the operands two at a time. Named sizes leave them in the given order."""
    pending = [(x, list(labels)) for x, labels in zip(nodes, terms, strict=False)]
    shapes, output = tuple(x.shape for x in nodes), list(terms[-1])
    searched = len(nodes) > 2 and not is_symbolic(shapes) and all(x.size for x in nodes)
    for step in _best_path(shapes, terms) if searched else [range(len(nodes))]:
        result, *group = (pending[i] for i in sorted(step))
        pending = [pair for i, pair in enumerate(pending) if i not in step]
        for i, pair in enumerate(group, 1):
            needed = output + [label for _, later in group[i:] + pending for label in later]
            result = _contract(*result, *pair, needed)
        pending.append(result)
    return _arranged(*pending[0], output)


def _einsum_pullback(inputs: Any, y: Expr, g: Expr, wanted: Any, terms: Terms) -> Any:
    nodes = [variable(x) if needed else x for x, needed in zip(inputs, wanted, strict=True)]
    asked = [x for x, needed in zip(nodes, wanted, strict=True) if needed]
    found = iter(defer_gradients((contracted(nodes, terms) * g).sum(), asked))
    return [next(found) if needed else None for needed in wanted]


# Stands for `contracted` until the named sizes, and so the best order, are known.
EINSUM = Op(
    "einsum",
    (),
    plain(
        lambda *specs, terms: contracted([zeros(*x) for x in specs], terms).spec,
        lambda *arrays, terms: _in_numpy(np.einsum, arrays, terms, True),
    ),
    _einsum_pullback,
)


def _product(
    nodes: list[Expr], terms: list[Labels], dtype: Any = None, casting: Any = "safe"
) -> Expr:
    dtype = np.result_type(*[x.dtype for x in nodes]) if dtype is None else dtype
    nodes = [x.astype(dtype, casting=casting) for x in nodes]
    known = list(dict.fromkeys(label for labels in terms for label in labels))
    numbered = tuple(tuple(map(known.index, labels)) for labels in terms)
    if len(nodes) > 2 and is_symbolic(tuple(x.shape for x in nodes)):
        return defer(EINSUM, nodes, {"terms": numbered})
    return contracted(nodes, numbered)


@handles(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Expr:
    nodes = [as_expr(x) for x in arrays]
    if len(nodes) < 2:
        raise ValueError("multi_dot: there must be at least two arrays")
    if len(nodes) == 2:
        return nodes[0].dot(nodes[1])
    if len(nodes) >= _MOST_LABELS:
        return matmul(_multi_dot(nodes[: len(nodes) // 2]), _multi_dot(nodes[len(nodes) // 2 :]))
    terms = [[i, i + 1] for i in range(len(nodes))]
    terms[0], terms[-1] = terms[0][-nodes[0].ndim :], terms[-1][: nodes[-1].ndim]
    if [x.ndim for x in nodes] != list(map(len, terms)) or not all(
        same_shape(a.shape[-1:], b.shape[:1]) for a, b in itertools.pairwise(nodes)
    ):
        raise ShapeError(f"multi_dot: shapes {[x.shape for x in nodes]} do not form a chain")
    return _product(nodes, [*terms, terms[0][:-1] + terms[-1][1:]])


@handles(np.einsum)
def _einsum(
    subscripts: Any, *operands: Any, optimize: Any = False, dtype: Any = None, casting: Any = "safe"
) -> Expr:
    if not isinstance(subscripts, str):
        raise TypeError("einsum on lazy values takes its subscripts as a string")
    text = subscripts.replace(" ", "")
    given, arrow, wanted = text.partition("->")
    if not re.fullmatch(f"{_TERM}(,{_TERM}){{{len(operands) - 1}}}(->{_TERM})?", text):
        raise ValueError(f"einsum: {subscripts!r} does not describe {len(operands)} operands")
    nodes = [as_expr(x) for x in operands]
    terms = [_labels(term, x.ndim) for term, x in zip(given.split(","), nodes, strict=True)]
    for i, labels in enumerate(terms):
        nodes[i], terms[i] = _diagonals(nodes[i], labels)
    known = {label for labels in terms for label in labels}
    if not arrow:
        wanted = "..." + "".join(sorted(i for i in given if i.isalpha() and given.count(i) == 1))
    output = _labels(wanted, len(wanted.replace("...", "")) + sum(type(i) is int for i in known))
    if len(known.intersection(output)) < len(output):
        raise ValueError(f"einsum: the output of {subscripts!r} must name input axes, each once")
    return _product(nodes, [*terms, output], dtype, casting)
