"""Ufuncs, `where` and casts."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ...core.op import Op, plain
from ...core.specs import Spec
from ...shape import Symbolic, broadcast_shapes
from ..node.expr import Expr, as_expr, constant, defer, is_weak
from ..node.face import HANDLERS, handles, newer
from ..node.numbers import as_operand
from .derivatives import GRADIENTS

_COMPARISONS = {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}
_PYTHON_TYPES = {"i": int, "f": float, "c": complex}
_UFUNC_OPS: dict[np.ufunc, Op] = {}


@lru_cache(maxsize=1024)
def _loop_dtypes(ufunc: np.ufunc, *given: Any) -> tuple[np.dtype[Any], ...]:
    return ufunc.resolve_dtypes((*given, None))


def gradient_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype of a backward pass, in which half precision would stall or underflow."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def ufunc_op(ufunc: np.ufunc) -> Op:
    """Return the one op that applies an elementwise `ufunc`."""
    if ufunc in _UFUNC_OPS:
        return _UFUNC_OPS[ufunc]
    if ufunc.signature or ufunc.nout != 1:
        raise TypeError(f"{ufunc.__name__} is not supported on lazy values")

    def infer(*inputs: Expr) -> Spec:
        dtype = _loop_dtypes(ufunc, *[x.dtype for x in inputs])[-1]
        return Spec(broadcast_shapes(*[x.shape for x in inputs]), dtype)

    def pullback(inputs: Any, y: Expr, g: Expr, wanted: Any) -> list[Any]:
        dtype = gradient_dtype(y.dtype)
        if ufunc is not np.multiply:  # which reads a mask as it is
            inputs = [astype(x, dtype) for x in inputs]
        y = y if y.dtype == dtype else ufunc(*inputs)
        rules = zip(GRADIENTS[ufunc.__name__], wanted, strict=True)
        return [rule(g, y, *inputs) if rule and needed else None for rule, needed in rules]

    op = Op(
        ufunc.__name__,
        ("x1", "x2")[: ufunc.nin],
        plain(infer, ufunc),
        pullback if ufunc.__name__ in GRADIENTS else None,
        kind="elementwise",
        in_place=tuple(range(ufunc.nin)),
        takes_scalars=True,
        ufunc=ufunc,
    )
    return _UFUNC_OPS.setdefault(ufunc, op)


ADD, SUBTRACT, NEGATIVE = map(ufunc_op, (np.add, np.subtract, np.negative))
MULTIPLY, DIVIDE, RECIPROCAL = map(ufunc_op, (np.multiply, np.divide, np.reciprocal))
MAXIMUM, MINIMUM = map(ufunc_op, (np.maximum, np.minimum))
EXP, LOG, POWER = map(ufunc_op, (np.exp, np.log, np.power))


def _operand(value: Any) -> Any:
    """Return a node, or a Python number that still waits for its dtype."""
    value = as_operand(value)
    return value if type(value) in (int, float, complex) else as_expr(value)


def _promotion_type(operand: Any) -> Any:
    if type(operand) is not Expr:
        return type(operand)
    return _PYTHON_TYPES.get(operand.dtype.kind, operand.dtype) if operand.weak else operand.dtype


@handles("ufunc")
def apply_ufunc(ufunc: np.ufunc, *values: Any, dtype: Any = None, **unsupported: Any) -> Expr:
    """Build the node for a call of a ufunc."""
    if unsupported:
        raise TypeError(f"{ufunc.__name__}: lazy values do not support {', '.join(unsupported)}=")
    if dtype is not None:
        values = tuple(astype(value, dtype, casting="same_kind") for value in values)
    node = _apply_operator(ufunc, values)
    node.weak = False  # unlike an operator, a ufunc makes a NumPy scalar of Python numbers
    return node


@handles("operator")
def _apply_operator(ufunc: np.ufunc, values: Sequence[Any]) -> Expr:
    """Python numbers get their dtype here, so no op needs to know of them."""
    if ufunc in HANDLERS:
        return HANDLERS[ufunc](*values)
    op = ufunc_op(ufunc)
    weak = list(map(is_weak, values))
    if True not in weak:
        return defer(op, values, {})
    operands = list(map(_operand, values))
    kinds = list(map(_promotion_type, operands))
    if False not in weak and ufunc in (np.add, np.subtract, np.negative):
        kinds = [int if kind == np.bool_ else kind for kind in kinds]  # Python's bools count
    dtypes = _loop_dtypes(ufunc, *kinds)
    for i, operand in enumerate(operands):
        # An integer that the other side's dtype cannot hold still compares exactly.
        if weak[i] and not (ufunc in _COMPARISONS and dtypes[i].kind in "iu"):
            operands[i] = astype(operand, dtypes[i])
    node = defer(op, operands, {})
    node.weak = False not in weak
    return node


ASTYPE: Op = Op(
    "astype",
    ("x",),
    lambda x, dtype: (Spec(x.shape, dtype), operator.methodcaller("astype", dtype)),
    lambda inputs, y, g, wanted, dtype: [g],
    kind="elementwise",
    takes_scalars=True,
)


def _fit_integer(x: Any, dtype: np.dtype[Any]) -> Any:
    """Raise as NumPy 2 does for a Python int; NumPy 1 would let it wrap around."""
    fitted = x.astype(dtype)
    if fitted.item() != x.item():
        raise OverflowError(f"Python integer {x.item()} out of bounds for {dtype}")
    return fitted


_FIT_INTEGER = Op("fit_integer", ("x",), plain(lambda x, dtype: Spec(x.shape, dtype), _fit_integer))


@handles("astype", newer(np, "astype"))
def astype(x: Any, dtype: Any, *, casting: Any = "unsafe", copy: bool = True) -> Expr:
    """Return `x` as a node of exactly this dtype."""
    dtype = np.dtype(dtype)
    if type(x) is int and dtype.kind in "iu":
        return constant(_fit_integer(np.array(x), dtype))
    if type(x) in (int, float, complex):
        return constant(np.array(x, dtype))
    x = as_expr(x)
    if x.dtype == dtype and not x.weak:
        return x
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"cannot cast {x.dtype} to {dtype} by the rule {casting!r}")
    narrows = x.weak and x.dtype != dtype and x.dtype.kind == "i" and dtype.kind in "iu"
    return defer(_FIT_INTEGER if narrows else ASTYPE, (x,), {"dtype": dtype})


@handles(np.result_type)
def result_type(*values: Any) -> np.dtype[Any]:
    """Return the dtype that `values` promote to."""
    lazy = (Expr, Symbolic)
    kinds = [_promotion_type(as_expr(v)) if isinstance(v, lazy) else None for v in values]
    stand_ins = [
        value if kind is None else kind() if isinstance(kind, type) else kind
        for value, kind in zip(values, kinds, strict=True)
    ]
    return np.result_type(*stand_ins)


WHERE: Op = Op(
    "where",
    ("condition", "x", "y"),
    plain(
        lambda condition, x, y: Spec(broadcast_shapes(condition.shape, x.shape, y.shape), x.dtype),
        np.where,
    ),
    lambda inputs, y, g, wanted: [None, np.where(inputs[0], g, 0), np.where(inputs[0], 0, g)],
    kind="elementwise",
    takes_scalars=True,
)


@handles(np.where)
def where(condition: Any, *branches: Any) -> Expr:
    """Choose between two values."""
    if len(branches) != 2:
        raise TypeError("where needs both x and y: alone, its shape would depend on lazy values")
    x, y = map(_operand, branches)
    dtype = result_type(x, y)
    return defer(WHERE, (astype(condition, bool), astype(x, dtype), astype(y, dtype)), {})
