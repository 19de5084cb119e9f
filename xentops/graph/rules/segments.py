"""Hand-written sums of exponentials over groups and prefixes to the kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import compute_dtype
from ...ops.logsumexp import logsumexp
from ...ops.prefixes import LOGCUMSUMEXP, logcumsumexp
from ...ops.segments import (
    SEGMENT_LOG_SOFTMAX,
    SEGMENT_LOGSUMEXP,
    SEGMENT_SOFTMAX,
    segment_logsumexp,
    segment_softmax,
)
from ...ops.strong import times
from ...shape import Slice
from ..node.expr import CONSTANT, Expr, defer
from ..numpy.bins import BINS
from ..numpy.elementwise import ASTYPE, DIVIDE, EXP, LOG, SUBTRACT
from ..numpy.indexing import ARRAY, INDEX, SCATTER_ADD
from ..numpy.layout import RESHAPE, TRANSPOSE
from ..numpy.reductions import CUMSUM
from ..rewriting import rewrite
from .matching import either_order, is_kernel_float, number
from .softmax import absorb_bias, absorb_mask, absorb_scale, exponent, is_exp


def _uncast(node: Expr) -> Expr:
    while node.op is ASTYPE and is_kernel_float(node) and is_kernel_float(node.inputs[0]):
        node = node.inputs[0]
    return node


def _behind_views(node: Expr) -> tuple[Expr, Callable[[Expr], Expr]]:
    """Return what `node` only rearranges or rounds, and what rearranges another alike."""
    views: list[Expr] = []
    while (node := _uncast(node)).op in (INDEX, RESHAPE, TRANSPOSE) and len(views) < 4:
        views.append(node)
        node = node.inputs[0]

    def rearrange(x: Expr) -> Expr:
        for view in reversed(views):
            x = defer(view.op, (x, *view.inputs[1:]), view.params)
        return x

    return node, rearrange


def _logarithm(terms: Expr, user: Expr) -> Expr | None:
    """Return x if `terms` is exp(x), in enough precision for both that and `user`."""
    e, rearrange = _behind_views(terms)
    if not (is_exp(e) and is_kernel_float(user)):
        return None
    return rearrange(exponent(e).astype(max(e.dtype, user.dtype, key=lambda d: d.itemsize)))


def _takes_rows(node: Expr, ids: Expr) -> bool:
    """Tell whether `node` reads or updates at ``[ids]``, for a vector of ids."""
    first, *others = node.params["index"] or (None,)
    return first == ARRAY and all(entry == Slice() for entry in others) and ids.ndim == 1


def _same_ids(a: Expr, b: Expr) -> bool:
    while a.op is BINS or (a.op is ASTYPE and np.can_cast(a.inputs[0].dtype, a.dtype)):
        if a is b:
            return True
        a = a.inputs[0]
    return a is b or (
        a.op is b.op is CONSTANT and np.array_equal(a.params["array"], b.params["array"])
    )


def _gathered(node: Expr) -> tuple[Expr, Expr] | None:
    """Return the table and the ids, if `node` is ``table[ids]``."""
    node = _uncast(node)
    if node.op is INDEX and _takes_rows(node, node.inputs[-1]):
        return _uncast(node.inputs[0]), node.inputs[1]
    return None


class _Groups(NamedTuple):
    """``base.at[ids].add(exp(x))``"""

    x: Expr
    ids: Expr
    base: Expr | None  # None for zeros. Those of ``lazy(np.zeros(n))`` may be overwritten later.
    log_sums: Expr


def _groups(sums: Expr, user: Expr) -> _Groups | None:
    if sums.op is not SCATTER_ADD or not _takes_rows(sums, sums.inputs[-1]):
        return None
    base, terms, ids = sums.inputs
    is_zero = number(base) == 0 or (base.op is CONSTANT and not base.params["array"].any())
    x = _logarithm(terms, user)
    if x is None or x.shape != (*ids.shape, *sums.shape[1:]) or not is_kernel_float(sums):
        return None
    if ids.op is not BINS or ids.params["size"] != sums.shape[0]:
        ids = defer(BINS, (ids,), {"size": sums.shape[0], "wrap": True})
    return _Groups(x, ids, None if is_zero else base, segment_logsumexp(x, ids, sums.shape[0]))


@rewrite(LOG, stage="stabilize")
def fuse_logcumsumexp(node: Expr) -> Any:
    """log(cumsum(exp(x))) -> logcumsumexp(x), through views and indexing on either side."""
    sums, rearrange = _behind_views(node.inputs[0])
    if sums.op is not CUMSUM or not is_kernel_float(sums):
        return None
    x = _logarithm(sums.inputs[0], node)
    return x if x is None else rearrange(logcumsumexp(x, sums.params["axis"])).astype(node.dtype)


@rewrite(INDEX)
def reverse_logcumsumexp(node: Expr) -> Any:
    """logcumsumexp(x[::-1])[::-1] -> logcumsumexp(x, reverse=True)."""
    sums = node.inputs[0]
    if sums.op is not LOGCUMSUMEXP or sums.inputs[0].op is not INDEX:
        return None
    flipped, axis = sums.inputs[0], sums.params["axis"] % sums.ndim
    flip = tuple(Slice(None, None, -1) if i == axis else Slice() for i in range(sums.ndim))
    if node.params["index"] == flipped.params["index"] == flip:
        return logcumsumexp(flipped.inputs[0], axis, reverse=not sums.params["reverse"])
    return None


@rewrite(LOG, stage="stabilize")
def fuse_segment_logsumexp(node: Expr) -> Any:
    """log(bincount(ids, exp(x))) -> segment_logsumexp(x, ids), also for reduceat and at.add."""
    sums, rearrange = _behind_views(node.inputs[0])
    if (groups := _groups(sums, node)) is None:
        return None
    result = groups.log_sums
    if groups.base is not None:
        weights = np.stack([groups.base, np.ones_like(groups.base)])
        result = logsumexp(np.stack([np.zeros_like(result), result]), 0, b=weights)
    return rearrange(result).astype(node.dtype)


@rewrite(DIVIDE, stage="stabilize")
def fuse_segment_softmax(node: Expr) -> Any:
    """e / bincount(ids, e)[ids] -> segment_softmax(x, ids), for e = exp(x)."""
    e, total = node.inputs
    if not (found := _gathered(total)) or (groups := _groups(found[0], node)) is None:
        return None
    if _uncast(found[0].inputs[1]) is not _uncast(e) or not _same_ids(groups.ids, found[1]):
        return None
    result = segment_softmax(groups.x, groups.ids)
    if groups.base is not None:
        result = result / (1 + times(groups.base, _inverse(groups.log_sums)))[groups.ids]
    return result.astype(node.dtype)


def _inverse(log_sums: Any) -> Any:
    """exp(-log_sums), short of overflow."""
    log_sums = log_sums.astype(compute_dtype(log_sums.dtype))
    return np.exp(np.minimum(-log_sums, np.log(np.finfo(log_sums.dtype).max / 2)))


@rewrite(SUBTRACT, stage="stabilize")
def fuse_segment_log_softmax(node: Expr) -> Any:
    """x - segment_logsumexp(x, ids)[ids] -> segment_log_softmax(x, ids), and its negative."""
    for x, other in either_order(node):
        if not (found := _gathered(other)) or (sums := found[0]).op is not SEGMENT_LOGSUMEXP:
            continue
        z, ids, bias, where = sums.inputs
        is_plain = sums.params["scale"] == 1 and bias is where is None
        if is_plain and _uncast(z) is _uncast(x) and _same_ids(ids, found[1]):
            if ids.op is not BINS:  # the log-softmax would take any ids
                ids = defer(BINS, (ids,), {"size": sums.shape[0], "wrap": False})
            result = SEGMENT_LOG_SOFTMAX(z, ids, None, None, scale=1.0).astype(node.dtype)
            return result if x is node.inputs[0] else -result
    return None


@rewrite(LOG, EXP, stage="stabilize")
def swap_segment_softmax_and_log(node: Expr) -> Any:
    """log(segment_softmax(x)) <-> segment_log_softmax(x), through views and indexing."""
    source, target = (SEGMENT_SOFTMAX, SEGMENT_LOG_SOFTMAX)[:: 1 if node.op is LOG else -1]
    inner, rearrange = _behind_views(node.inputs[0])
    if inner.op is not source or inner.dtype.itemsize < node.dtype.itemsize:
        return None
    return rearrange(defer(target, inner.inputs, inner.params)).astype(node.dtype)


for _rule in absorb_mask, absorb_bias, absorb_scale:
    rewrite(SEGMENT_LOGSUMEXP, SEGMENT_SOFTMAX, SEGMENT_LOG_SOFTMAX, stage="absorb")(_rule)
