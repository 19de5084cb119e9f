"""The linear cross-entropy op, with the results of the cross-entropy op."""

import contextvars
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...core.dtypes import FLOAT32, compute_dtype, result_dtype
from ...core.losses import gradient_names
from ...core.op import Binding, Op, Run
from ...core.results import is_column_major
from ...core.specs import Dims, Spec
from ...shape import ShapeError, same_shape
from ..loss.calls import OPTIONS, LossCall, loss_dims
from ..loss.labels import check_binary
from ..loss.op import CROSS_ENTROPY, bind_loss
from ..loss.rows import RowResults, Rows
from .chunks import ChunkedRun
from .products import is_spoiled, w_product
from .rows import GATHER_COST

INPUTS = ("x", "w", *CROSS_ENTROPY.input_names[1:])
GRADIENTS = ("x", "w", "bias", "sample_weight")
SMALL, TINY = 1 << 22, 1 << 14  # values in x, w and the logits together
# Running in a copy of this silences NumPy's warnings as `np.errstate` does, in a tenth of the time.
with np.errstate(all="ignore"):
    _QUIET = contextvars.copy_context()


def _logits(x: Any, w: Any) -> Spec:
    """Return what ``x @ w.T`` would be."""
    dtypes = result_dtype("x", x.dtype), result_dtype("w", w.dtype)
    if not x.shape:
        raise ShapeError("x has shape (); it must be (..., features)")
    features = x.shape[-1]
    if len(w.shape) != 2 or not same_shape(w.shape[1:], (features,)):
        transposed = len(w.shape) == 2 and w.shape[0] == features
        raise ShapeError(
            f"w has shape {w.shape}; for x of shape {x.shape} it must be (classes, {features})"
            + (": pass w.T, which costs nothing" if transposed else "")
        )
    try:
        dtype = np.promote_types(x.dtype, w.dtype)
    except TypeError:  # bfloat16 has no common dtype with float16 or the wider integers
        dtype = max(*dtypes, FLOAT32, key=lambda each: each.itemsize)
    return Spec((*x.shape[:-1], w.shape[0]), dtype)


def _bind(x: Spec, w: Spec, *others: Any, wrt: tuple[str, ...], **options: Any) -> Binding:
    function, logits = LINEAR_CROSS_ENTROPY.title({"wrt": wrt}), _logits(x, w)
    inner = tuple(dict.fromkeys("logits" if name in ("x", "w") else name for name in wrt))
    call = LossCall(function, (logits, *others), inner, **options)
    gradients = dict(zip(inner, call.results[1:], strict=False))
    for name, (shape, dtype) in ("x", x), ("w", w):
        gradients[name] = Spec(
            shape, call.dtype if dtype.kind in "biu" else result_dtype(name, dtype)
        )
    gradients = {name: gradients[name] for name in wrt}
    results = call.results[0], *map(gradients.get, wrt), *call.results[1 + len(inner) :]

    _, sample_weight, class_weight, _, where, upstream = others
    # Rows or classes may then be weightless or absent.
    cancels = options["ignore_index"] is not None or any(
        (sample_weight, class_weight, where, upstream)
    )
    sizes = [spec.size for spec in (x, w, logits)]
    values = sum(sizes) if all(type(size) is int and size for size in sizes) else math.inf
    # For many classes, skipping rows is soon worth a closer look.
    most = SMALL // 16 if values <= SMALL and cancels and call.classes > GATHER_COST else SMALL
    run = partial(_in_chunks, call, gradients, wrt)
    if values <= most and x.dtype == w.dtype == call.loss_dtype:
        loss = bind_loss(function, logits, *others, wrt=inner, **options)[1]
        run = partial(_whole, loss, inner, wrt, values <= TINY, cancels, run)
    return results, lambda *inputs: _QUIET.copy().run(run, *inputs)


def _in_chunks(call: LossCall, specs: dict[str, Spec], wrt: tuple[str, ...], *inputs: Any) -> Any:
    x, w, labels, sample_weight, class_weight, bias, where, upstream = inputs
    if call.may_be_binary:
        check_binary(call.function, labels)
    rows = Rows(call, labels, sample_weight, class_weight, upstream)
    outputs = RowResults(rows, np.zeros)
    return outputs.results(*ChunkedRun(specs, rows, x, w, bias, where, outputs.arrays).run(), wrt)


def _whole(
    loss: Run,
    inner: Any,
    wrt: Any,
    tiny: bool,
    cancels: bool,
    otherwise: Run,
    x: Any,
    w: Any,
    *others: Any,
) -> Any:
    """Multiply, run the loss and multiply again, for small logits that need no converting."""
    if not (flat := x.ndim == 2) and not x.flags.c_contiguous:
        return otherwise(x, w, *others)
    matrix = x if flat else x.reshape(-1, x.shape[-1])
    multiply: Any = (
        np.ndarray.dot if tiny else np.matmul
    )  # `dot` starts sooner, but clears its result
    logits = multiply(matrix, w.T) if flat else multiply(matrix, w.T).reshape(*x.shape[:-1], -1)
    if "logits" not in inner:
        return loss(logits, *others)
    value, *rest = loss(logits, *others, out=None if tiny else logits)
    gradients = dict(zip(inner, rest, strict=False))
    dz = gradients["logits"] if flat else gradients["logits"].reshape(len(matrix), -1)
    if "w" in wrt and is_column_major(w):
        gradients["w"] = multiply(matrix.T, dz).T
    elif "w" in wrt:
        gradients["w"] = multiply(dz.T, matrix) if tiny else w_product(dz, matrix, np.empty_like(w))
    if "x" in wrt:
        gradients["x"] = multiply(w.T, dz.T).T if is_column_major(x) else multiply(dz, w)
    if cancels and any(is_spoiled(gradients[name]) for name in ("x", "w") if name in wrt):
        return otherwise(x, w, *others)
    if "x" in wrt and not flat:
        gradients["x"] = gradients["x"].reshape(x.shape)
    return value, *map(gradients.get, wrt), *rest[len(inner) :]


def _unfused_loss(x: Any, w: Any, *others: Any, **options: Any) -> Any:
    dtype = compute_dtype(result_dtype("x", _logits(x, w).dtype))
    return CROSS_ENTROPY(x.astype(dtype) @ w.astype(dtype).T, *others, None, **options, wrt=())[0]


def _layout(inputs: Sequence[Any], results: Any, wrt: Any, **_: Any) -> Dims:
    return loss_dims(inputs, results, inputs[0].ndim, inputs[0].ndim - 1, wrt, INPUTS)


LINEAR_CROSS_ENTROPY: Op = Op(
    "linear_cross_entropy",
    INPUTS,
    _bind,
    kind="loss",
    layout=_layout,
    options={**OPTIONS, "wrt": gradient_names(GRADIENTS)},
    defaults=CROSS_ENTROPY.defaults,
    required=3,
    gradients=GRADIENTS,
    formula=_unfused_loss,
)
