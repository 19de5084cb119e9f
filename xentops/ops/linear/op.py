"""The linear cross-entropy op, with the results of the cross-entropy op."""

import contextvars
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...core.dtypes import FLOAT32, compute_dtype, result_dtype
from ...core.losses import Loss, loss_dims
from ...core.op import Binding, Run
from ...core.results import is_column_major
from ...core.specs import Dims, Spec
from ...shape import ShapeError, same_shape
from ..loss.calls import OPTIONS, CrossEntropyCall
from ..loss.labels import check_binary
from ..loss.op import CROSS_ENTROPY, bind_loss, weigh
from ..loss.rows import LabelledRows
from ..sparse import SPARSE_MATMUL, is_box, matrix_spec
from .chunks import ChunkedRun
from .narrow import is_narrow, run_narrow
from .products import is_spoiled, w_product
from .rows import GATHER_COST
from .sparse import SparseRun

INPUTS = ("x", "w", *CROSS_ENTROPY.input_names[1:])
GRADIENTS = ("x", "w", "bias", "sample_weight")
SMALL, TINY = 1 << 22, 1 << 14  # values in x, w and the logits together
# Running in a copy of this silences NumPy's warnings as `np.errstate` does, in a tenth of the time.
with np.errstate(all="ignore"):
    _QUIET = contextvars.copy_context()


def _logits(x: Any, w: Any) -> Spec:
    """Return what ``x @ w.T`` would be."""
    x = matrix_spec(x)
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
    is_sparse, x = is_box(x), matrix_spec(x)
    if is_sparse and "x" in wrt:
        raise TypeError("x is sparse, and has no gradient; leave 'x' out of wrt")
    inner = tuple(dict.fromkeys("logits" if name in ("x", "w") else name for name in wrt))
    call = CrossEntropyCall(function, (logits, *others), inner, **options)
    gradients: Any = dict(zip(inner, call.results[1:], strict=False))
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
    narrow = not is_sparse and values < math.inf and is_narrow(call, x, w, *others[3:5])
    run = partial(_by_rows, SparseRun if is_sparse else ChunkedRun, narrow, call, gradients, wrt)
    if not (is_sparse or narrow) and values <= most and x.dtype == w.dtype == call.loss_dtype:
        loss = bind_loss(function, logits, *others, wrt=inner, **options)[1]
        run = partial(_whole, loss, inner, wrt, values <= TINY, cancels, run)
    return results, lambda *inputs: _QUIET.copy().run(run, *inputs)


def _by_rows(
    kind: Any, narrow: bool, call: CrossEntropyCall, specs: dict[str, Spec], wrt: Any, *inputs: Any
) -> Any:
    x, w, labels, *_, bias, where, _ = inputs
    if call.may_be_binary:
        check_binary(call.function, labels)
    rows = LabelledRows(call, dict(zip(INPUTS, inputs, strict=True)))
    if narrow and (found := run_narrow(specs, rows, x, w, bias, where)):
        return rows.results(*found, wrt)
    outputs = rows.outputs(np.zeros)
    loss, gradients = kind(specs, rows, x, w, bias, where, outputs).run()
    return rows.results(loss, gradients, outputs, wrt)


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
    # `dot` starts sooner, but clears its result first.
    multiply: Any = np.ndarray.dot if tiny else np.matmul
    logits = multiply(matrix, w.T) if flat else multiply(matrix, w.T).reshape(*x.shape[:-1], -1)
    if "logits" not in inner:
        return loss(logits, *others)
    results = loss(logits, *others) if tiny else loss(logits, *others, out=logits)
    gradients = {name: results[i] for i, name in enumerate(inner, 1)}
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
    return results[0], *map(gradients.get, wrt), *results[1 + len(inner) :]


def _unfused_loss(x: Any, w: Any, *others: Any, **options: Any) -> Any:
    dtype = compute_dtype(result_dtype("x", _logits(x, w).dtype))
    w = w.astype(dtype).T
    z = SPARSE_MATMUL(x, w, strong=False) if is_box(x) else x.astype(dtype) @ w
    return CROSS_ENTROPY(z, *others, None, **options, wrt=())[0]


def _layout(inputs: Sequence[Any], results: Any, wrt: Any, **_: Any) -> Dims:
    named, ndim = dict(zip(INPUTS, inputs, strict=True)), matrix_spec(inputs[0]).ndim
    core = ndim - 1, ndim  # the classes, then the features
    x = () if is_box(inputs[0]) else (*range(ndim - 1), ndim)
    return loss_dims(named, results, ndim, core, wrt, x=x, w=core, class_weight=core[:1])


def _weigh(specs: Sequence[Any], given: Any, **params: Any) -> LabelledRows:
    function = LINEAR_CROSS_ENTROPY.title(params)
    return weigh(function, (_logits(*specs[:2]), *specs[2:]), given, **params)


LINEAR_CROSS_ENTROPY: Loss = Loss(
    "linear_cross_entropy",
    INPUTS,
    _bind,
    layout=_layout,
    options=OPTIONS,
    defaults=CROSS_ENTROPY.defaults,
    required=3,
    gradients=GRADIENTS,
    formula=_unfused_loss,
    weigh=_weigh,
    weighed_by=CROSS_ENTROPY.weighed_by,
    masses=CROSS_ENTROPY.masses,
)
