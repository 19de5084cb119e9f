"""Multiply a formula out, so that a rule knows it however its terms are ordered and signed."""

import itertools
from collections.abc import Callable, Hashable
from typing import TypeAlias

import numpy as np

from ...ops.strong import times
from ..node.expr import Expr
from ..numpy.elementwise import ADD, MULTIPLY, NEGATIVE, SUBTRACT
from .matching import number

Terms: TypeAlias = dict[frozenset[Hashable], float]  # a coefficient for each product of factors
ARITHMETIC = ADD, SUBTRACT, MULTIPLY, NEGATIVE, times
ONE: frozenset[Hashable] = frozenset()
DEPTH = 5  # keeps the search short on a long chain of additions


def term(*factors: Hashable) -> Terms:
    return {frozenset(factors): 1.0}


def plus(a: Terms, b: Terms, factor: float = 1) -> Terms:
    """Return a + factor * b."""
    total = {key: a.get(key, 0) + factor * b.get(key, 0) for key in {**a, **b}}
    return {key: value for key, value in total.items() if value}


def product(a: Terms, b: Terms) -> Terms | None:
    """Return a * b, unless that has a square or many terms."""
    pairs, total = list(itertools.product(a, b)), dict[frozenset[Hashable], float]()
    if len(pairs) > 16 or any(x & y for x, y in pairs):
        return None
    for x, y in pairs:
        total = plus(total, {x | y: a[x] * b[y]})
    return total


def scipy_name(node: Expr) -> str | None:
    """Return the name of a ufunc, by which rules know SciPy's without importing it."""
    return node.op.ufunc and node.op.name


def expand(node: Expr, known: Callable[[Expr], Terms | None], depth: int = DEPTH) -> Terms:
    """Return `node` in terms of what is `known`. Any other node is a factor of its own."""
    if (value := number(node)) is not None and np.isfinite(value):
        return plus({}, term(), value)
    if (found := known(node)) is not None:
        return found
    wraps = node.dtype.kind == "u" and (node.op is not SUBTRACT or number(node.inputs[0]) != 1)
    if node.op not in ARITHMETIC or not depth or wraps or node.dtype.kind not in "fiu":
        return term(node)
    a, b = [{}, *[expand(x, known, depth - 1) for x in node.inputs]][-2:]
    if node.op in (MULTIPLY, times):
        return product(a, b) or term(node)
    return plus(a, b, 1 if node.op is ADD else -1)
