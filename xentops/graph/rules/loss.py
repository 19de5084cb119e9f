"""Negative log-likelihoods to `cross_entropy`.

Each row's term becomes an unreduced loss first; its sum or mean is absorbed later.
"""

from typing import Any

from ...core.losses import Loss
from ...ops.logsumexp import LOGSUMEXP
from ...ops.loss.op import CROSS_ENTROPY
from ...ops.softmax import LOG_SOFTMAX, softmax
from ...shape import Shape, pad_shape, reduce_shape
from ..node.expr import RESULT, SIZE, Expr, defer
from ..numpy.elementwise import ASTYPE, DIVIDE, EXP, MULTIPLY, NEGATIVE, SUBTRACT
from ..numpy.indexing import ARRAY, INDEX, WRAP_INDEX
from ..numpy.layout import ARANGE, BROADCAST_TO, RESHAPE, broadcast_to, reshape
from ..numpy.reductions import SUM
from ..rewriting import rewrite, used_once
from .matching import axes_of, either_order, is_kernel_float, is_plain, is_real, number, unreshaped
from .softmax import exponent, is_exp


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _picked_labels(pick: Expr, axis: int) -> Expr | None:
    """Return the labels, in the row shape, if `pick` takes one class from every row in order."""
    x, *arrays = pick.inputs
    index, rows = pick.params["index"], reduce_shape(x.shape, (axis,))
    if x.ndim == 1 and len(index) == 1 and type(index[0]) is int:
        return broadcast_to(index[0], ())
    if index != (ARRAY,) * x.ndim or x.size == 0:
        return None
    labels, places = arrays.pop(axis), _long_axes(pick.shape)
    if [pick.shape[i] for i in places] != [size for size in rows if size != 1]:
        return None
    for size, array in zip(rows, arrays, strict=True):
        place = [] if size == 1 else [places.pop(0)]
        counts = unreshaped(array).op is ARANGE and array.size == size
        if not counts or _long_axes(pad_shape(array.shape, pick.ndim)) != place:
            return None
    return reshape(broadcast_to(labels, pick.shape), rows)


def _row_losses(logp: Expr, labels: Expr) -> Any:
    """Return the cross-entropy of each row of a log_softmax node, in that node's dtype."""
    (x, bias, where), (axis,) = logp.inputs, axes_of(logp)
    if labels.ndim < x.ndim:  # NumPy counts negative indices from the end; the loss refuses them
        labels = defer(WRAP_INDEX, (labels,), {"size": x.shape[axis]})
    elif labels.ndim == 1 or x.shape[axis] == 1:  # lest integers be taken for binary labels
        labels = labels.astype(logp.dtype if labels.dtype.kind in "biu" else labels.dtype)
    params = {
        **CROSS_ENTROPY.defaults,
        "axis": axis,
        "reduction": "none",
        "scale": logp.params["scale"],
    }
    return CROSS_ENTROPY(x, labels, None, None, bias, where, None, **params, wrt=())[0].astype(
        logp.dtype
    )


def _has_one_class_axis(node: Expr, op: Any) -> bool:
    return node.op is op and is_kernel_float(node) and len(axes_of(node)) == 1


@rewrite(INDEX, stage="stabilize")
def fuse_picked_loss(node: Expr) -> Any:
    """log_softmax(x)[arange(n), y] -> -cross_entropy(x, y), and so `take_along_axis`."""
    logp = node.inputs[0]
    if not _has_one_class_axis(logp, LOG_SOFTMAX):
        return None
    labels = _picked_labels(node, *axes_of(logp))
    return None if labels is None else -reshape(_row_losses(logp, labels), node.shape)


@rewrite(RESHAPE, stage="stabilize")
def flatten_rows_first(node: Expr) -> Any:
    """log_softmax(x).reshape(-1, C) -> log_softmax(x.reshape(-1, C)), for a pick to fuse with."""
    (logp,) = node.inputs
    if not (_has_one_class_axis(logp, LOG_SOFTMAX) and is_plain(logp) and used_once(logp)):
        return None
    if axes_of(logp) != (logp.ndim - 1,) or node.shape[-1:] != logp.shape[-1:]:
        return None
    inputs = reshape(logp.inputs[0], node.shape), None, None
    return defer(LOG_SOFTMAX, inputs, {**logp.params, "axis": node.ndim - 1})


def _same_rows(pick: Expr, other: Expr, node: Expr, reduced: Expr) -> bool:
    """Tell whether `node` pairs each row's picked entry with that row's reduction."""
    pick = unreshaped(pick)
    return (
        pick.op is INDEX
        and pick.inputs[0] is reduced.inputs[0]
        and pick.size == other.size == node.size
        and _picked_labels(pick, *axes_of(reduced)) is not None
    )


@rewrite(SUBTRACT, stage="stabilize")
def pick_before_logsumexp(node: Expr) -> Any:
    """logsumexp(x) - x[arange(n), y] -> -log_softmax(x)[arange(n), y], either way round."""
    for pick, other in either_order(node):
        total = unreshaped(other)
        plain = _has_one_class_axis(total, LOGSUMEXP) and is_plain(total)
        if plain and _same_rows(pick, other, node, total):
            params = {"axis": total.params["axis"], "scale": 1.0}
            result = _pick_from(defer(LOG_SOFTMAX, total.inputs[:3], params), pick, node)
            return result if pick is node.inputs[0] else -result
    return None


@rewrite(DIVIDE, stage="stabilize")
def pick_before_division(node: Expr) -> Any:
    """e[arange(n), y] / e.sum(axis) -> softmax(x)[arange(n), y], for e = exp(x)."""
    pick, other = node.inputs
    total = unreshaped(other)
    sums_exp = _has_one_class_axis(total, SUM) and is_exp(total.inputs[0])
    if sums_exp and pick.op is EXP and total.inputs[0].op is EXP:
        (e,), inner = total.inputs, unreshaped(pick.inputs[0])
        if inner.op is INDEX and inner.inputs[0] is e.inputs[0]:  # picked before the exponential
            pick = _pick_from(e, inner, pick)
    if sums_exp and _same_rows(pick, other, node, total):
        return _pick_from(softmax(exponent(total.inputs[0]), *axes_of(total)), pick, node)
    return None


def _pick_from(source: Expr, pick: Expr, node: Expr) -> Expr:
    pick = unreshaped(pick)
    return reshape(defer(INDEX, (source, *pick.inputs[1:]), pick.params), node.shape)


@rewrite(SUM, stage="stabilize")
def fuse_dense_loss(node: Expr) -> Any:
    """sum(t * log_softmax(x)) -> -cross_entropy(x, t), if the sum covers the class axis."""
    (terms,), axes = node.inputs, node.params["axes"]
    negated = terms.op is NEGATIVE
    terms = terms.inputs[0] if negated else terms
    if terms.op is not MULTIPLY or terms.dtype != node.dtype or node.size == 0:
        return None
    for targets, logp in either_order(terms):
        flips = [x.op is NEGATIVE and is_kernel_float(x) for x in (targets, logp)]
        targets, logp = (
            x.inputs[0] if f else x for x, f in zip((targets, logp), flips, strict=True)
        )
        if (
            _has_one_class_axis(logp, LOG_SOFTMAX)
            and logp.shape == terms.shape
            and is_real(targets)
        ):
            (axis,) = axes_of(logp)
            if axis in axes:
                losses = _row_losses(logp, broadcast_to(targets, logp.shape)).astype(node.dtype)
                rest = tuple(a - (a > axis) for a in axes if a != axis)
                total = losses.sum(rest) if rest else losses
                return total if (negated + sum(flips)) % 2 else -total
    return None


def _signed_loss(node: Expr, reduction: str) -> tuple[int, Expr] | None:
    """Return the sign and the loss behind `node`, if only it uses that loss and its `reduction`."""
    sign = 1
    while node.op in (NEGATIVE, RESHAPE, ASTYPE) and used_once(node) and is_kernel_float(node):
        sign *= -1 if node.op is NEGATIVE else 1
        (node,) = node.inputs
    if node.op is not RESULT or node.params["position"] or not used_once(node):
        return None
    (loss,) = node.inputs
    if loss.op.kind != "loss" or loss.params["wrt"] or not used_once(loss):
        return None
    return (sign, loss) if loss.params["reduction"] == reduction else None


def _reduced(node: Expr, sign: int, loss: Expr, reduction: str) -> Expr:
    total = defer(loss.op, loss.inputs, {**loss.params, "reduction": reduction})[0].astype(
        node.dtype
    )
    return reshape(total if sign > 0 else -total, node.shape)


@rewrite(SUM, stage="absorb")
def absorb_sum(node: Expr) -> Any:
    """sum(cross_entropy(reduction="none")) -> cross_entropy(reduction="sum")."""
    found = node.size == 1 and is_kernel_float(node) and _signed_loss(node.inputs[0], "none")
    return _reduced(node, *found, "sum") if found else None


@rewrite(DIVIDE, stage="absorb")
def absorb_mean(node: Expr) -> Any:
    """cross_entropy(reduction="sum") / rows -> cross_entropy(reduction="mean")."""
    found = is_kernel_float(node) and _signed_loss(node.inputs[0], "sum")
    if not (found and node.size == 1 and isinstance(op := found[1].op, Loss)):
        return None
    rows = op.even_rows(found[1].inputs, found[1].params)
    is_mean = rows not in (None, 0) and _count(node.inputs[1]) == rows
    return _reduced(node, *found, "mean") if is_mean else None


def _count(node: Expr) -> Any:
    size = node.inputs[0] if node.op is ASTYPE else node
    return size.params["size"] if size.op is SIZE else number(node)


@rewrite(stage="finish")
def drop_upstream_broadcast(node: Expr) -> Any:
    """A loss's broadcast upstream -> what was broadcast, and an upstream of 1 -> none."""
    upstream = node.inputs[-1] if node.op.kind == "loss" else None
    if upstream is None:
        return None
    if number(upstream) == 1:
        upstream = None
    elif upstream.op is BROADCAST_TO:
        (given,) = upstream.inputs
        upstream = reshape(given, () if given.size == 1 else pad_shape(given.shape, upstream.ndim))
    else:
        return None
    return defer(node.op, (*node.inputs[:-1], upstream), node.params)
