"""Hand-written products of exponentials to `logmatmulexp`."""

import math
from typing import Any

import numpy as np

from ...ops.log_products import LOGMATMULEXP
from ...ops.logsumexp import LOGSUMEXP
from ...shape import is_symbolic, pad_shape
from ..node.expr import Expr
from ..numpy.elementwise import ADD, LOG
from ..numpy.layout import TRANSPOSE, reshape, transpose, zeros
from ..numpy.products import MATMUL
from ..rewriting import rewrite, used_once
from .matching import axes_of, is_kernel_float, is_real
from .softmax import exponent, is_exp

_LEAST_TERMS = 4096  # below this, the extra steps of a product's gradient cost more than they save
_LEAST_REUSE = 3  # terms per exponential that a product takes


def _logs_and_weights(x: Expr) -> tuple[Any, Expr | None]:
    """Write x as ``weights * exp(logs)``."""
    if x.op is TRANSPOSE and is_exp(x.inputs[0]):
        return x.with_inputs((exponent(x.inputs[0]),)), None
    return (exponent(x), None) if is_exp(x) else (zeros(x.shape, x.dtype), x)


@rewrite(LOG, stage="stabilize")
def fuse_logmatmulexp(node: Expr) -> Any:
    """log(exp(a) @ B) -> logmatmulexp(a, log(B)), where B may have any sign, or be on the left."""
    (product,) = node.inputs
    if product.op is not MATMUL or not is_kernel_float(product):
        return None
    left, right = product.inputs
    if not (is_real(left) and is_real(right)):
        return None
    (a, u), (b, v) = map(_logs_and_weights, product.inputs)
    if (u is not None and v is not None) or (right.ndim == 1 and v is not None):
        return None  # the latter is a weighted logsumexp
    a, u = (x if x is None or x.ndim > 1 else x[None] for x in (a, u))
    return reshape(LOGMATMULEXP(a, b if b.ndim > 1 else b[:, None], u, v), node.shape)


@rewrite(LOGSUMEXP, stage="specialize")
def logsumexp_as_product(node: Expr) -> Any:
    """logsumexp(a[..., None] + b, axis=-2) -> logmatmulexp(a, b), for any order of the axes."""
    z, bias, where, weights = node.inputs
    if z.op is not ADD or where is not None or weights is not None or node.params["return_sign"]:
        return None
    if node.params["scale"] != 1 or not (is_kernel_float(z) and used_once(z)):
        return None
    if is_symbolic(z.shape) or z.size < _LEAST_TERMS:
        return None
    inner = list(axes_of(node))
    a, b = (reshape(x.astype(z.dtype), pad_shape(x.shape, z.ndim)) for x in z.inputs)
    rows, columns = ([i for i in range(z.ndim) if x.shape[i] < z.shape[i]] for x in (b, a))
    batch = [i for i in range(z.ndim) if i not in inner + rows + columns]
    m, k, n = (math.prod(z.shape[i] for i in axes) for axes in (rows, inner, columns))
    if set(inner) & {*rows, *columns} or m * n < _LEAST_REUSE * (m + n):
        return None
    if bias is not None and any(pad_shape(bias.shape, z.ndim)[i] != 1 for i in inner):
        return None
    order, stack = batch + rows + inner + columns, [z.shape[i] for i in batch]
    a, b = (
        reshape(transpose(a, order), (*stack, m, k)),
        reshape(transpose(b, order), (*stack, k, n)),
    )
    kept = [1 if i in inner else z.shape[i] for i in order]
    found = transpose(reshape(LOGMATMULEXP(a, b, None, None), kept), np.argsort(order).tolist())
    return reshape(found if bias is None else found + bias.astype(z.dtype), node.shape)
