"""Which nodes can run in blocks: their loop dimensions, and their steps on one row."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ...core.blocks import formulas
from ...core.blocks.formulas import where
from ...core.blocks.program import Value, apply
from ...core.specs import Dims, Spec, class_axes, last_dims
from ...shape import Slice
from ..node.expr import CONSTANT, Expr
from ..numpy.indexing import ARRAY
from ..numpy.layout import ARANGE

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
MOST_SHARED = 1 << 18  # entries of a product's smallest matrix; wider ones are left to BLAS
VIEW, ELEMENTWISE, OTHER, KERNEL = range(4)


class Form(NamedTuple):
    """How a node runs in blocks."""

    kind: int  # a KERNEL is better left as it is unless it has neighbours
    dims: Dims | None  # None for a reshape
    formula: Callable[..., Any]  # from its inputs' values, None where `dims` has None
    gathers: bool = False  # it reads only parts of its first input, which may be of any size


def _dims(inputs: Iterable[Any], outputs: Iterable[Any], core: Iterable[int]) -> Dims:
    return Dims(tuple(inputs), tuple(outputs), tuple(core))


def _size(x: Any) -> int:
    return x.size


def _is_float(x: Any) -> bool:
    return x.dtype.char in "fd"


def _trailing(node: Expr, ndim: int) -> list[tuple[int, ...] | None]:
    return [last_dims(x, ndim) for x in node.inputs]


def _elementwise(node: Expr, formula: Callable[..., Value], kind: int = ELEMENTWISE) -> Form:
    return Form(kind, _dims(_trailing(node, node.ndim), [tuple(range(node.ndim))], ()), formula)


def _truth(x: Value, source: Expr) -> Value:
    """A bool array may hold any byte, but is read as 0 and 1."""
    if source.dtype.kind == "b":
        return x.floating()
    return (x if _is_float(x) else x.astype(FLOAT64)).not_equal(0)


def _power(x: Value, exponent: float) -> Value:
    if exponent == 0.5:
        return apply("sqrt", x)
    if exponent < 0:
        return _power(1 / x, -exponent)
    if exponent == 1:
        return x
    half = _power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


_ARITHMETIC: dict[str, Callable[..., Value]] = {
    **{
        name: partial(apply, name)
        for name in [
            "add",
            "subtract",
            "multiply",
            "divide",
            "negative",
            "absolute",
            "sign",
            "sqrt",
            "maximum",
            "minimum",
            "power",
            "exp",
            "expm1",
            "log",
            "log1p",
            "tanh",
            "logaddexp",
            "erf",
            "strong_multiply",
            "strong_divide",
            "sigmoid_slope",
            "tanh_slope",
            "if_larger",
        ]
    },
    "positive": lambda x: x,
    "fabs": partial(apply, "absolute"),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "scale": partial(apply, "multiply"),
    "exp2": partial(apply, "power", 2),
    "sigmoid": formulas.sigmoid,
    "softplus": formulas.softplus,
    "expit": formulas.sigmoid,
    "log_expit": lambda x: -formulas.softplus(-x),
}

_COMPARISONS: dict[str, Callable[..., Value]] = {
    "less": Value.__lt__,
    "less_equal": Value.__le__,
    "greater": Value.__gt__,
    "greater_equal": Value.__ge__,
    "equal": Value.equal,
    "not_equal": Value.not_equal,
    "isnan": lambda x: x.not_equal(x),
    "isinf": lambda x: apply("absolute", x).equal(math.inf),
    "isfinite": lambda x: apply("absolute", x) < math.inf,
}
_LOGIC: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("logical_and", "bitwise_and", "multiply"), Value.__mul__),
    **dict.fromkeys(("logical_or", "bitwise_or", "add"), partial(apply, "maximum")),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), Value.not_equal),
    **dict.fromkeys(("logical_not", "invert"), lambda x: x.equal(0)),
}


def _compares_exactly(x: Expr) -> bool:
    """Tell whether float64 orders any integer against `x` as integers do."""
    while x.op.name in ("reshape", "transpose", "broadcast_to"):
        x = x.inputs[0]
    if x.op is CONSTANT and x.size <= MOST_SHARED:
        return bool(np.all(abs(x.params["array"].astype(float)) < 2**52))
    return x.op is ARANGE or x.dtype.itemsize <= 4


def _function(node: Expr) -> Form | None:
    name, inputs, dtype = node.op.name, node.inputs, node.dtype
    formula: Callable[..., Value] | None = None
    if dtype.kind == "b" and name in _LOGIC:
        return _elementwise(node, lambda *values: _LOGIC[name](*map(_truth, values, inputs)))
    if dtype.kind == "b":
        formula, dtype = _COMPARISONS.get(name), np.result_type(*[x.dtype for x in inputs])
        if dtype.kind in "biu" and any(map(_compares_exactly, inputs)):
            dtype = FLOAT64
        elif all(x.dtype.kind in "iu" for x in inputs):
            return None
    elif name == "power" and inputs[1].op is CONSTANT and not inputs[1].ndim:
        exponent = inputs[1].params["array"].item()
        if exponent in (-2, -1, 0.5, 1, 2, 3, 4, 5, 6):
            formula = lambda x, _: _power(x, exponent)  # noqa: E731
    formula = formula or (_ARITHMETIC.get(name) if node.dtype.kind == "f" else None)
    if formula is None or dtype.char not in "fd":
        return None
    return _elementwise(node, lambda *values: formula(*[x.astype(dtype) for x in values]))


def _astype(node: Expr) -> Form | None:
    if node.dtype.kind == "b":
        return _elementwise(node, lambda x: _truth(x, node.inputs[0]))
    return _elementwise(node, lambda x: x.astype(node.dtype))


def _where(node: Expr) -> Form | None:
    return _elementwise(node, lambda condition, a, b: where(condition, a.floating(), b.floating()))


def _reshape(node: Expr) -> Form:
    return Form(VIEW, None, lambda x: x)


def _transpose(node: Expr) -> Form:
    axes = node.params["axes"]
    return Form(VIEW, _dims([tuple(range(len(axes)))], [axes], ()), lambda x: x.transpose(axes))


def _broadcast(node: Expr) -> Form:
    return _elementwise(node, lambda x: x, VIEW)


def _reduction(node: Expr) -> Form:
    name, axes, all_axes = node.op.name, node.params["axes"], range(node.inputs[0].ndim)
    kept = tuple([axis for axis in all_axes if axis not in axes])

    def formula(x: Value) -> Value:
        x = _truth(x, node.inputs[0]) if name in ("any", "all") else x.astype(node.dtype)
        if name == "sum":
            return x.sum(axes)
        return x.max(axes) if name in ("max", "any") else -(-x).max(axes)

    if name in ("sum", "max", "min") and node.dtype.kind == "b":
        return None  # type: ignore[return-value]
    return Form(OTHER, _dims([tuple(all_axes)], [kept], axes * (name != "sum")), formula)


def _matmul(node: Expr) -> Form | None:
    (a, b), name = node.inputs, "multiply" if node.op.name == "matmul" else "strong_multiply"
    batch = max(a.ndim, b.ndim, 2) - 2
    row, inner, column = range(batch, batch + 3)
    if min(math.prod(x.shape[-2:]) for x in (a, b, node)) > MOST_SHARED or not _is_float(node):
        return None
    of_a = (*range(batch + 2 - a.ndim, batch), row, inner)[-a.ndim :]
    of_b = (*range(batch + 2 - b.ndim, batch), inner, column) if b.ndim > 1 else (inner,)
    result = (*range(batch), *[row] * (a.ndim > 1), *[column] * (b.ndim > 1))

    def formula(*pair: Value) -> Value:
        factors = []
        for x, dims in zip(pair, (of_a, of_b), strict=True):
            sizes = dict(zip(dims, x.shape, strict=True))
            factors.append(
                x.astype(node.dtype).reshape(tuple(sizes.get(i, 1) for i in range(column + 1)))
            )
        return apply(name, *factors).sum([inner])

    # Even alone it runs in blocks, since BLAS's threads would go on spinning beside ours.
    return Form(OTHER, _dims([of_a, of_b], [result], ()), formula)


def _counts_along(x: Expr) -> int | None:
    """Return the axis, from the back, along which `x` holds 0, 1, 2 and so on."""
    if x.size not in x.shape:
        return None
    base = x.inputs[0] if x.op.name == "reshape" else x
    counts = base.op is ARANGE or (
        base.op is CONSTANT and np.array_equal(base.params["array"].ravel(), np.arange(_size(x)))
    )
    return x.shape.index(x.size) - x.ndim if counts else None


def _selection(x: Expr, arrays: Sequence[Expr], index: Any) -> Any:
    """For an index that leaves all axes whole but one, return the number of axes selected, the
    selected axis for each of `x` (None for that one), and the position and axes of its array."""
    index = index[index[0] is Ellipsis : len(index) - (index[-1] is Ellipsis)]
    places = [i for i, entry in enumerate(index) if entry == ARRAY]
    if any(entry not in (ARRAY, Slice()) for entry in index) or np.ptp(places) >= len(places):
        return None
    shape = np.broadcast_shapes(*[array.shape for array in arrays])
    end = places[0] + len(shape)
    axes: list[int | None] = [*range(places[0])]
    found = []
    for position, (array, place) in enumerate(zip(arrays, places, strict=True)):
        back = _counts_along(array)
        if back is None or array.size != x.shape[place] or end + back in axes or array.size == 1:
            found.append((position, tuple(range(end - array.ndim, end))))
            back = None
        axes.append(back if back is None else end + back)
    ndim = end + x.ndim - len(axes)
    return (ndim, (*axes, *range(end, ndim)), *found[0]) if len(found) == 1 else None


def _indexed(node: Expr) -> Form | None:
    """A gather, or the scatter-add that is its gradient."""
    adds = node.op.name == "at.add"
    x, arrays = node.inputs[0], node.inputs[1 + adds :]
    if not arrays:
        return None if adds else _sliced(node)
    if not _is_float(node) or not (selection := _selection(x, arrays, node.params["index"])):
        return None
    ndim, axes, position, of_array = selection
    of_x = tuple([ndim if axis is None else axis for axis in axes])
    sources = tuple([of_x.index(i) if i in of_x else None for i in range(ndim)])
    of_arrays = [of_array if i == position else None for i in range(len(arrays))]

    def formula(x: Value, *others: Any) -> Value:
        indices = others[adds + position]
        sizes = dict(zip(of_array, indices.shape, strict=True))
        where_to = indices.reshape(tuple(sizes.get(i, 1) for i in range(ndim))), axes.index(None)
        return x.put(others[0], *where_to, sources) if adds else x.take(*where_to, sources)

    if adds:
        of_terms = tuple(range(ndim - node.inputs[1].ndim, ndim))
        return Form(OTHER, _dims([of_x, of_terms, *of_arrays], [of_x], [ndim]), formula)
    dims = _dims([of_x, *of_arrays], [tuple(range(ndim))], [ndim])
    return Form(OTHER, dims, formula, gathers=True)


def _sliced(node: Expr) -> Form | None:
    (x,), index = node.inputs, [entry for entry in node.params["index"] if entry is not Ellipsis]
    own = iter(range(x.ndim))
    axes: list[int | None] = []
    cuts = []
    for entry in index:
        axis = None if entry is None else next(own)
        if entry is None or isinstance(entry, Slice):
            axes.append(axis)
        if axis is not None and entry != Slice():
            part = range(x.shape[axis])[slice(*entry) if isinstance(entry, Slice) else entry]
            cuts.append((axis, part.start, part.step) if type(part) is range else (axis, part, 1))
    core = frozenset([cut[0] for cut in cuts] + [x.ndim + i for i in range(node.ndim)])
    result = tuple(
        [x.ndim + i if axis is None or axis in core else axis for i, axis in enumerate(axes)]
    )

    def formula(row: Value) -> Value:
        shape = [
            n if dim in core else row.shape[dim] for dim, n in zip(result, node.shape, strict=True)
        ]
        return row.view(tuple(shape), tuple(axes), tuple(cuts))

    return Form(VIEW, _dims([tuple(range(x.ndim))], [result], core), formula)


def _row_op(node: Expr) -> Form | None:
    name, params, x = node.op.name, node.params, node.inputs[0]
    if not _is_float(node) or (name == "logsumexp" and node.inputs[3] is not None):
        return None
    axes = class_axes(params["axis"], x.ndim)

    def formula(first: Value, *others: Any) -> Value:
        first, spelled_out = first.astype(node.dtype), getattr(formulas, name)
        if name.endswith("_grad"):
            return spelled_out(first, others[0].astype(node.dtype), axes)
        return spelled_out(first, *others[:2], axes, params["scale"])

    return Form(KERNEL, node.op.dims(*node.inputs, **params), formula)


def _cross_entropy(node: Expr) -> Form | None:
    z, labels, sample_weight, class_weight, _, mask, _ = node.inputs
    options, wrt = SimpleNamespace(**node.params), node.params["wrt"]
    axis, whole = options.axis % z.ndim, tuple(range(z.ndim))
    rows = whole[:axis] + whole[axis + 1 :]
    weighted = not (sample_weight is class_weight is options.ignore_index is None)
    if (
        not _is_float(z)
        or options.softcap
        or options.z_loss
        or options.return_argmax
        or not {"logits", "bias"}.issuperset(wrt)
        or (options.label_smoothing and mask is not None)
        or (weighted and options.reduction.startswith("mean"))  # the divisor needs all rows first
    ):
        return None
    dense = labels.shape == z.shape
    count = z.size // z.shape[axis] if options.reduction.startswith("mean") else 1

    def formula(x: Value, *others: Any) -> list[Value]:
        def per_row(value: Value | None) -> Any:
            if value is None or value.ndim == z.ndim:
                return value
            if value.ndim != len(rows):
                return value.reshape(())
            return value.reshape((*value.shape[:axis], 1, *value.shape[axis:]))

        labels, weights, by_class, offsets, inside, factor = others
        weights, factor = (v and per_row(v).astype(z.dtype) for v in (weights, factor))
        if by_class:
            by_class = by_class.astype(z.dtype).reshape(
                (by_class.size,) + (1,) * (len(rows) - axis)
            )
        loss, change = formulas.cross_entropy(
            formulas.logits(x, offsets, inside, options.scale),
            per_row(labels),
            weights,
            by_class,
            1 / count if factor is None else factor / count,
            axis,
            dense,
            options.label_smoothing,
            options.ignore_index,
        )
        if inside:  # even if `factor` is not finite
            change = where(inside, change, 0)
        return _loss_results(node, loss, change, offsets, count)

    return Form(KERNEL, node.op.dims(*node.inputs, **node.params), formula)


def _loss_results(node: Expr, loss: Value, change: Value, bias: Any, count: int) -> list[Value]:
    """Return a loss's results from each row's weighted loss, and the gradient for z."""
    params = node.params
    if params["reduction"] != "none":
        loss = (loss * (1 / count)).sum(range(node.inputs[0].ndim))
    results = [loss]
    for name in params["wrt"]:
        if name == "bias":
            shape = bias.padded(node.inputs[0].ndim).shape
            results.append(change.sum([i for i, n in enumerate(shape) if n == 1]))
        else:
            results.append(change if params["scale"] == 1 else change * params["scale"])
    return results


def _binary_loss(node: Any) -> Form | None:
    (z, labels, weights, *_, upstream), params = node.inputs, node.params
    count = node.op.even_rows(node.inputs, params) if params["reduction"].startswith("mean") else 1
    is_aligned = all(x is None or x.ndim in (0, z.ndim) for x in (labels, weights, upstream))
    if not (count and is_aligned and _is_float(z) and {"logits", "bias"} >= {*params["wrt"]}):
        return None

    def formula(x: Value, *others: Any) -> list[Value]:
        y, weights, pos_weight, bias, inside, factor = (v and v.astype(z.dtype) for v in others)
        if inside:
            y, weights = where(inside, y, 0), where(inside, weights or 1, 0)
        if params["checks_labels"]:  # the kernel will name a bad one
            x.program.refuse((y * (1 - y) >= 0).equal(0))
        logits = formulas.logits(x, bias, None, params["scale"])
        loss, change = formulas.binary_loss(logits, y, pos_weight, params["label_smoothing"])
        change = formulas.times(change, factor / count) if factor else change * (1 / count)
        if weights:
            loss, change = formulas.times(weights, loss), formulas.times(weights, change)
        return _loss_results(node, loss, change, bias, count)

    return Form(KERNEL, node.op.dims(*node.inputs, **params), formula)


_FORMS: dict[str, Callable[[Expr], Form | None]] = {
    "astype": _astype,
    "where": _where,
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast_to": _broadcast,
    "cross_entropy": _cross_entropy,
    "binary_cross_entropy": _binary_loss,
    **dict.fromkeys(("sum", "max", "min", "any", "all"), _reduction),
    **dict.fromkeys(("matmul", "strong_matmul"), _matmul),
    **dict.fromkeys(("index", "at.add"), _indexed),
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp"), _row_op),
    **dict.fromkeys(("softmax_grad", "log_softmax_grad"), _row_op),
}


def form_of(node: Expr) -> Form | None:
    """Return how a node runs in blocks, if it can."""
    specs = [node.spec] if type(node.spec) is Spec else node.spec
    if (
        node.op.kind == "opaque"
        or not node.inputs
        or any(spec.dtype.char not in "fd?" for spec in specs)
    ):
        return None
    for x in [*specs, *node.inputs]:
        if x is not None and not (
            x.dtype.char in "fde?bBhHiIlLqQ" and all(type(n) is int and n for n in x.shape)
        ):
            return None
    return _FORMS.get(node.op.name, _function)(node)
