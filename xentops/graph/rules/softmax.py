"""Hand-written softmax, log-softmax and logsumexp to the kernels, and what those can absorb."""

import math
from typing import Any

import numpy as np

from ...core.op import Op
from ...core.specs import Axes
from ...ops.logsumexp import LOGSUMEXP, logsumexp
from ...ops.loss.op import CROSS_ENTROPY
from ...ops.softmax import LOG_SOFTMAX, SOFTMAX, log_softmax, softmax
from ..node.expr import Expr, defer
from ..numpy.elementwise import ADD, DIVIDE, EXP, LOG, MULTIPLY, NEGATIVE, SUBTRACT, WHERE
from ..numpy.indexing import INDEX
from ..numpy.layout import RESHAPE, TRANSPOSE, reshape
from ..numpy.products import MATMUL
from ..numpy.reductions import ARGMAX, MAX, SUM
from ..rewriting import rewrite, used_once
from .matching import (
    aligned_reduction,
    axes_of,
    axis_param,
    either_order,
    is_kernel_float,
    is_plain,
    number,
    unreshaped,
)


def _unmasked(node: Expr) -> tuple[Expr, Expr | None]:
    """Return x and the mask if `node` is where(mask, x, 0) or mask * x; else itself and None."""
    if node.op is WHERE and number(node.inputs[2]) == 0:
        return node.inputs[1], node.inputs[0]
    for x, mask in either_order(node) if node.op is MULTIPLY else ():
        if mask.dtype == bool:
            return x, mask
    return node, None


def is_exp(node: Expr) -> bool:
    """Tell whether `node` is an exponential, masked or not, that the kernels can take over."""
    e, _ = _unmasked(node)
    return e.op is EXP and is_kernel_float(e) and e.dtype == node.dtype


def exponent(node: Expr) -> Any:
    """Return the input of an exponential, in the dtype that NumPy computes it in."""
    e, mask = _unmasked(node)
    x = e.inputs[0].astype(e.dtype)
    return x if mask is None else np.where(mask, x, np.array(-np.inf, x.dtype))


def _weighted(terms: Expr, op: Op, depth: int = 3) -> tuple[Expr, Expr | None] | None:
    """Find a factor of `terms` made by `op`, and return it with the product of the others."""
    if terms.op is op or (op is EXP and terms.op is WHERE and is_exp(terms)):
        return (terms, None) if is_kernel_float(terms) else None
    if terms.op not in (MULTIPLY, DIVIDE) or not depth:
        return None
    for x, other in either_order(terms) if terms.op is MULTIPLY else [terms.inputs]:
        if x.spec == terms.spec and (found := _weighted(x, op, depth - 1)):
            weights = other.astype(x.dtype) if terms.op is MULTIPLY else 1 / other.astype(x.dtype)
            return found[0], weights if found[1] is None else found[1] * weights
    return None


@rewrite(SOFTMAX, LOG_SOFTMAX, LOGSUMEXP)
def normalize_axis(node: Expr) -> Any:
    """Spell `axis` one way, and make ``keepdims`` a reshape, as for the other reductions."""
    if node.op is LOGSUMEXP and (node.inputs[3] is not None or node.params["return_sign"]):
        return None
    axis = axis_param(axes_of(node))
    if node.params.get("keepdims"):
        params = {**node.params, "axis": axis, "keepdims": False}
        return reshape(defer(node.op, node.inputs, params), node.shape)
    if axis == node.params["axis"]:
        return None
    return defer(node.op, node.inputs, {**node.params, "axis": axis})


@rewrite(DIVIDE, stage="stabilize")
def fuse_softmax(node: Expr) -> Any:
    """exp(x) / sum(exp(x)) -> softmax(x), also as ``e.T / e.sum(1)``."""
    e, total = node.inputs
    flipped = e.op is TRANSPOSE and e.ndim == 2 and total.ndim == 1
    if flipped:
        e, total = e.inputs[0], total[:, None]
    summed = aligned_reduction(total, SUM, e) if is_exp(e) else None
    if summed is not None and is_kernel_float(summed):
        result = softmax(exponent(e), axis_param(axes_of(summed)))
        return result.T if flipped else result
    return None


@rewrite(LOG, stage="stabilize")
def fuse_logsumexp(node: Expr) -> Any:
    """log(sum(exp(x))) -> logsumexp(x), also with a mean or weights, and of a softmax."""
    total, count = unreshaped(node.inputs[0]), 1
    if total.op is DIVIDE:
        total, count = unreshaped(total.inputs[0]), number(total.inputs[1])
    if total.op is MATMUL and total.inputs[1].ndim == 1 and is_exp(total.inputs[0]):
        total = (total.inputs[0] * total.inputs[1]).sum(-1)
    if (
        total.op is not SUM
        or not is_kernel_float(total)
        or count is None
        or not 0 < count < math.inf
    ):
        return None
    (terms,) = total.inputs
    found = _weighted(terms, EXP) or _weighted(terms, SOFTMAX)
    if found is None or total.size != node.size:
        return None
    e, weights = found
    x = np.log(e) if e.op is SOFTMAX else exponent(e)
    result = logsumexp(x, axis_param(axes_of(total)), b=weights)
    return reshape(result if count == 1 else result - math.log(count), node.shape)


@rewrite(SUBTRACT, stage="stabilize")
def fuse_log_softmax(node: Expr) -> Any:
    """x - logsumexp(x) -> log_softmax(x), and logsumexp(x) - x to its negative."""
    for x, other in either_order(node):
        total = aligned_reduction(other, LOGSUMEXP, x)
        if total is not None and is_plain(total):
            result = log_softmax(x, total.params["axis"])
            return result if x is node.inputs[0] else -result
    return None


@rewrite(LOG, EXP, stage="stabilize")
def swap_softmax_and_log(node: Expr) -> Any:
    """log(softmax(x)) <-> log_softmax(x) and exp(log_softmax(x)), through views and indexing."""
    source, target = (SOFTMAX, LOG_SOFTMAX) if node.op is LOG else (LOG_SOFTMAX, SOFTMAX)
    views: list[Expr] = []
    (inner,) = node.inputs
    while inner.op in (INDEX, RESHAPE, TRANSPOSE) and len(views) < 4:
        views.append(inner)
        inner = inner.inputs[0]
    if inner.op is not source or not is_kernel_float(inner):
        return None
    result = defer(target, inner.inputs, inner.params)
    for view in reversed(views):
        result = view.with_inputs((result, *view.inputs[1:]))
    return result


def _unshifted(z: Expr, axes: Axes) -> tuple[Expr, Expr] | None:
    """Return x and m if `z` is x - m, with m a maximum of x that is the same all along `axes`."""
    if z.op is SUBTRACT and is_kernel_float(z):
        x, shift = z.inputs
        largest = aligned_reduction(shift, MAX, x)
        if largest is not None and set(axes) <= set(axes_of(largest)):
            return x, largest
    return None


@rewrite(SOFTMAX, LOG_SOFTMAX, CROSS_ENTROPY)
def drop_max_shift(node: Expr) -> Any:
    """softmax(x - max(x)) -> softmax(x), and the same for log_softmax and cross_entropy."""
    if node.params.get("softcap") or node.params.get("z_loss"):
        return None
    found = _unshifted(node.inputs[0], axes_of(node))
    return found and defer(node.op, (found[0], *node.inputs[1:]), node.params)


@rewrite(ADD, stage="stabilize")
def drop_logsumexp_shift(node: Expr) -> Any:
    """logsumexp(x - max(x)) + max(x) -> logsumexp(x)."""
    for shifted, shift in either_order(node):
        total = unreshaped(shifted)
        if total.op is not LOGSUMEXP or total.params["scale"] != 1:
            continue
        z, weights = total.inputs[0], total.inputs[3]
        if weights is not None and weights.ndim > z.ndim:
            continue
        found = _unshifted(z, axes_of(total))
        if found is None or found[1] is not unreshaped(shift):
            continue
        same_rows = axes_of(found[1]) == axes_of(total) and shift.size == shifted.size
        if total.size == node.size and (same_rows or shift.size == 1):
            return reshape(total.with_inputs((found[0], *total.inputs[1:])), node.shape)
    return None


@rewrite(ARGMAX, stage="stabilize")
def argmax_of_softmax(node: Expr) -> Any:
    """argmax(softmax(z)) -> argmax(z) along the same axis, and the same for log_softmax."""
    (inner,), axis = node.inputs, node.params["axis"]
    if inner.op not in (SOFTMAX, LOG_SOFTMAX) or not is_kernel_float(inner):
        return None
    x, bias, where = inner.inputs
    # In half precision, the kernel's z is wider than any that could be built here.
    if axes_of(inner) != (axis,) or not (is_plain(inner) or inner.dtype.itemsize > 2):
        return None
    z = x.astype(inner.dtype) * inner.params["scale"]
    z = z if bias is None else z + bias.astype(z.dtype)
    return (z if where is None else np.where(where, z, -np.inf)).argmax(axis)


# The three rules below peel z = where(mask, scale * x + bias, -inf) from the outside in.

_ABSORBERS = SOFTMAX, LOG_SOFTMAX, LOGSUMEXP, CROSS_ENTROPY


def _arguments(node: Expr) -> dict[str, Any] | None:
    """Return a kernel's inputs and scale by name, if its first input is its own to take apart."""
    z = node.inputs[0]
    named = dict(zip(node.op.input_names[1:], node.inputs[1:], strict=True))
    if not (is_kernel_float(z) and used_once(z)) or node.params.get("wrt"):
        return None
    return None if named.get("b") is not None else {**named, "scale": node.params["scale"]}


def _absorbed(node: Expr, x: Expr, arguments: dict[str, Any]) -> Any:
    if x.spec != node.inputs[0].spec:
        return None
    params = {**node.params, "scale": arguments.pop("scale")}
    return defer(node.op, (x, *arguments.values()), params)


@rewrite(*_ABSORBERS, stage="absorb")
def absorb_mask(node: Expr) -> Any:
    """softmax(where(mask, x, -inf)) -> softmax(x, where=mask)."""
    z = node.inputs[0]
    if z.op is not WHERE or not (arguments := _arguments(node)) or arguments["scale"] <= 0:
        return None
    if node.params.get("softcap") or node.params.get("label_smoothing"):
        return None  # these tell -inf from an absent entry
    mask, x, fill = z.inputs
    if number(x) == -np.inf:
        mask, x, fill = ~mask, fill, x
    if number(fill) != -np.inf:
        return None
    arguments["where"] = mask if arguments["where"] is None else mask & arguments["where"]
    return _absorbed(node, x, arguments)


@rewrite(*_ABSORBERS, stage="absorb")
def absorb_bias(node: Expr) -> Any:
    """softmax(x + b) -> softmax(x, bias=b)."""
    z = node.inputs[0]
    if z.op not in (ADD, SUBTRACT) or not (arguments := _arguments(node)):
        return None
    x, bias = z.inputs
    if z.op is ADD and (x.spec != z.spec or (bias.spec == z.spec and bias.depth > x.depth)):
        x, bias = bias, x
    factor = arguments["scale"] * (1 if z.op is ADD else -1)
    if arguments["bias"] is not None or (factor != 1 and bias.shape == z.shape):
        return None
    if factor != 1 and (abs(factor) > 1 or z.dtype.itemsize < 4):
        return None  # a bias that masks with the lowest float would overflow
    arguments["bias"] = bias if factor == 1 else bias.astype(z.dtype) * factor
    return _absorbed(node, x, arguments)


@rewrite(*_ABSORBERS, stage="absorb")
def absorb_scale(node: Expr) -> Any:
    """softmax(c * x) -> softmax(x, scale=c), also for x / c and -x."""
    z = node.inputs[0]
    if z.op not in (MULTIPLY, DIVIDE, NEGATIVE) or not (arguments := _arguments(node)):
        return None
    x, factor = z.inputs[0], -1 if z.op is NEGATIVE else number(z.inputs[1])
    if z.op is MULTIPLY and factor is None:
        x, factor = z.inputs[1], number(x)
    if not factor:
        return None
    arguments["scale"] *= 1 / factor if z.op is DIVIDE else factor
    return _absorbed(node, x, arguments) if 1e-30 < abs(arguments["scale"]) < 1e30 else None
