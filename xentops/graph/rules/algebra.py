"""Constants, identities, and fewer spellings for the other rules to know."""

import math
from typing import Any

import numpy as np

from ...core.dtypes import is_floating
from ...core.specs import Spec
from ...ops.strong import over, times
from ...shape import Slice, element_count, is_symbolic
from ..node.expr import CONSTANT, VARIABLE, Expr, as_expr, defer
from ..node.snapshots import SMALL_BYTES
from ..numpy.elementwise import (
    ADD,
    ASTYPE,
    DIVIDE,
    EXP,
    MULTIPLY,
    NEGATIVE,
    POWER,
    RECIPROCAL,
    SUBTRACT,
    WHERE,
    ufunc_op,
)
from ..numpy.indexing import INDEX, SCATTER_ADD
from ..numpy.layout import (
    ARANGE,
    BROADCAST_TO,
    RESHAPE,
    TRANSPOSE,
    broadcast_to,
    reshape,
    transpose,
)
from ..numpy.statistics import NORM
from ..numpy.window_views import OVERLAP_ADD
from ..rewriting import rewrite, used_once
from .matching import either_order, is_real, number


@rewrite()
def fold_constants(node: Expr) -> Any:
    """Compute now what depends only on small constants."""
    op = node.op
    for x in node.inputs:
        if x is not None and (x.op is not CONSTANT or x.params["array"].nbytes > SMALL_BYTES):
            return None
    # A broadcast takes no memory as it is, and the loss rules look for `arange`.
    if op.kind in ("mark", "random", "opaque") or op in (BROADCAST_TO, ARANGE):
        return None
    return _folded(node)


def _folded(node: Expr) -> Any:
    specs = [node.spec] if type(node.spec) is Spec else node.spec
    if is_symbolic((*specs, *node.params.values())) or any(
        element_count(spec.shape) * spec.dtype.itemsize > SMALL_BYTES for spec in specs
    ):
        return None
    arrays = [x if x is None else x.params["array"] for x in node.inputs]
    try:
        with np.errstate(all="raise", under="ignore"):
            value = node.op(*arrays, **node.params)
    except (ArithmeticError, IndexError, ValueError):
        return None  # the error or warning belongs to the call
    return as_expr(value) if type(node.spec) is Spec else tuple(map(as_expr, value))


@rewrite(ARANGE, stage="finish")
def fold_arange(node: Expr) -> Any:
    """Make a small `arange` a constant, now that no rule looks for it."""
    return _folded(node)


@rewrite(VARIABLE, stage="finish")
def drop_variable(node: Expr) -> Any:
    """Remove what only marked a value for differentiation."""
    return node.inputs[0]


@rewrite(ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER)
def drop_neutral_operand(node: Expr) -> Any:
    """x + 0, x - 0, x * 1, x / 1 and x ** 1 -> x. Not x * 0 or x - x, which would hide a NaN."""
    neutral = 0 if node.op in (ADD, SUBTRACT) else 1
    for x, other in either_order(node) if node.op in (ADD, MULTIPLY) else [node.inputs]:
        if number(other) == neutral and is_real(node) and x.spec == node.spec:
            return x
    return None


@rewrite(times, over)
def weaken_product(node: Expr) -> Any:
    """A strong product or quotient with a finite constant other than 0 -> the plain one."""
    if any((c := number(x)) and math.isfinite(c) for x in node.inputs):
        return defer(MULTIPLY if node.op is times else DIVIDE, node.inputs, {})
    return None


@rewrite(ASTYPE)
def drop_same_cast(node: Expr) -> Any:
    """A cast to the same dtype -> its input."""
    return node.inputs[0]  # the driver turns down any other dtype


@rewrite(POWER)
def power_to_square(node: Expr) -> Any:
    """x ** 2 -> square(x)."""
    return np.square(node.inputs[0]) if number(node.inputs[1]) == 2 and is_real(node) else None


@rewrite(POWER)
def power_to_exp(node: Expr) -> Any:
    """e ** x -> exp(x)."""
    base, x = node.inputs
    is_e = node.dtype.kind == "f" and number(base) == float(node.dtype.type(np.e))
    return np.exp(x.astype(node.dtype)) if is_e else None


@rewrite(ADD, stage="stabilize")
def gather_builtin_sum(node: Expr) -> Any:
    """x[0] + x[1] + ... + x[-1], which Python's sum(x) builds -> x.sum(0)."""
    last = node.inputs[1]
    x = last.inputs[0] if last.op is INDEX else None
    if x is None or type(x.shape[0] if x.ndim else None) is not int or not is_floating(x.dtype):
        return None

    def is_row(part: Expr, i: int) -> bool:
        index = (i, *[Slice()] * (x.ndim - 1))
        return part.op is INDEX and part.inputs[0] is x and part.params["index"] == index

    for i in range(x.shape[0] - 1, 0, -1):
        if node.op is not ADD or not is_row(node.inputs[1], i):
            return None
        node = node.inputs[0]
    return x.sum(0) if is_row(node, 0) else None


@rewrite(ufunc_op(np.square))
def square_of_norm(node: Expr) -> Any:
    """norm(x) ** 2 -> sum(x ** 2), which is smooth at 0, and so std(x) ** 2."""
    (norm,) = node.inputs
    return norm.inputs[0] if norm.op is NORM and norm.params["order"] == 2 else None


@rewrite(NEGATIVE, ADD, SUBTRACT, MULTIPLY)
def cancel_signs(node: Expr) -> Any:
    """-(-x) -> x, a + (-b) -> a - b, a - (-b) -> a + b and x * -1 -> -x."""
    dtype = node.dtype
    if not (node.inputs[0].dtype == node.inputs[-1].dtype == dtype and is_floating(dtype)):
        return None
    if node.op is NEGATIVE:
        return node.inputs[0].inputs[0] if node.inputs[0].op is NEGATIVE else None
    for a, b in [node.inputs] if node.op is SUBTRACT else either_order(node):
        if node.op is MULTIPLY:
            if number(b) == -1:
                return -a
        elif b.op is NEGATIVE:
            return a - b.inputs[0] if node.op is ADD else a + b.inputs[0]
    return None


@rewrite(MULTIPLY)
def reciprocal_to_division(node: Expr) -> Any:
    """exp(x) * (1 / b) -> exp(x) / b, which may be a softmax."""
    for a, inverse in either_order(node):
        divides = inverse.op is DIVIDE and number(inverse.inputs[0]) == 1
        raised = inverse.op is POWER and number(inverse.inputs[1]) == -1
        if (divides or raised or inverse.op is RECIPROCAL) and is_floating(inverse.dtype):
            b = inverse.inputs[divides]
            if a.op is EXP and b.dtype == inverse.dtype:
                return a / b
    return None


@rewrite(RESHAPE, TRANSPOSE, BROADCAST_TO)
def merge_views(node: Expr) -> Any:
    """Two reshapes, transposes or broadcasts in a row -> one, or none."""
    (inner,) = node.inputs
    if inner.op is not node.op:
        return inner if node.op is not TRANSPOSE else None  # stands only if the shape is the same
    if node.op is TRANSPOSE:
        return transpose(inner.inputs[0], [inner.params["axes"][i] for i in node.params["axes"]])
    return (reshape if node.op is RESHAPE else broadcast_to)(inner.inputs[0], node.shape)


@rewrite(stage="finish")
def postpone_broadcast(node: Expr) -> Any:
    """f(broadcast(a), b) -> broadcast(f(a, b)) for an elementwise f, which then does less."""
    if BROADCAST_TO not in [x.op for x in node.inputs if x is not None] or node.size == 0:
        return None
    if node.op.ufunc is None:
        if node.op is RESHAPE and node.inputs[0].inputs[0].size == 1:
            return broadcast_to(reshape(node.inputs[0].inputs[0], ()), node.shape)
        if node.op not in (WHERE, ASTYPE, times, over):
            return None
    inputs = [x.inputs[0] if x.op is BROADCAST_TO else x for x in node.inputs]
    return broadcast_to(defer(node.op, inputs, node.params), node.shape)


@rewrite(OVERLAP_ADD, stage="finish")
def multiply_while_adding(node: Expr) -> Any:
    """overlap_add(a * b) -> overlap_add(a, b), which never holds all the windows' products."""
    product, factor = node.inputs
    if factor is None and product.op is times and used_once(product):
        factors = [broadcast_to(x.astype(node.dtype), product.shape) for x in product.inputs]
        return defer(OVERLAP_ADD, factors, node.params)
    return None


@rewrite(ADD, stage="finish")
def scatter_into_sum(node: Expr) -> Any:
    """a + zeros.at[i].add(y) -> a.at[i].add(y), so that each gradient of a part costs that part."""
    for a, part in either_order(node):
        alone = part.op is SCATTER_ADD and number(part.inputs[0]) == 0 and used_once(part)
        if alone and a.spec == part.spec:
            return part.with_inputs((a, *part.inputs[1:]))
    return None
