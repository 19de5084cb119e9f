"""Users' own ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.arrays import Array, as_array
from ..core.dtypes import is_floating
from ..core.op import Binding, Op
from ..core.specs import Spec
from ..runtime import takeover  # by module, so that cloudpickle does not meet its ContextVar
from ..shape import ShapeError, as_shape, broadcasts_to
from .node.expr import Expr, as_expr, defer, holds_lazy, is_weak


def custom_op(
    forward: Callable[..., Any],
    shape: Callable[..., Any],
    pullback: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Return `forward` as a function that also takes lazy values.

    Parameters
    ----------
    forward : callable
        ``forward(*arrays)`` returns an array. Its inputs are read-only. The result is converted
        to the dtype that the floating-point inputs promote to, or to float64 if there are none.
    shape : callable
        ``shape(*shapes)`` returns the result's shape. The sizes may be symbolic.
    pullback : callable, optional
        ``pullback(inputs, output, upstream)`` returns one gradient or None per input. It is
        called on lazy values, so it can be differentiated in turn.

    Examples
    --------
    >>> softplus = xo.custom_op(
    ...     lambda x: np.logaddexp(0, x),
    ...     lambda shape: shape,
    ...     lambda inputs, output, upstream: [-upstream * np.expm1(-output)],
    ... )
    >>> xo.grad(lambda x: softplus(x).sum())(np.zeros(2))
    array([0.5, 0.5])
    """
    if not (callable(forward) and callable(shape) and (pullback is None or callable(pullback))):
        raise TypeError("custom_op: forward, shape and pullback must be functions")
    name = getattr(forward, "__name__", type(forward).__name__)

    def run(spec: Spec, *arrays: Array) -> Array:
        result = as_array(f"{name}: the result", forward(*map(_read_only, arrays)))
        if result.shape != spec.shape:
            raise ShapeError(
                f"{name}: the result has shape {result.shape}, but {spec.shape} was declared"
            )
        return result.astype(spec.dtype, casting="same_kind", copy=False)

    def checked_pullback(inputs: Sequence[Expr], y: Expr, g: Expr, wanted: Any) -> list[Any]:
        assert pullback is not None
        found = pullback(inputs, y, g)
        found = found if isinstance(found, (tuple, list)) else [found]
        if len(found) != len(inputs):
            raise ValueError(
                f"{name}: the pullback gave {len(found)} gradients for {len(inputs)} inputs"
            )
        found = [g if g is None else as_expr(g) for g in found]
        for x, g in zip(inputs, found, strict=True):
            if g is not None and not broadcasts_to(x.shape, g.shape):
                raise ShapeError(
                    f"{name}: the pullback gave shape {g.shape} for an input of shape {x.shape}"
                )
        return found

    def bind(*specs: Spec) -> Binding:
        spec = Spec(as_shape(shape(*[x.shape for x in specs])), _float_dtype(specs))
        return spec, functools.partial(run, spec)

    op = Op(name, (), bind, checked_pullback if pullback else None, kind="opaque")

    @functools.wraps(forward)
    def call(*args: Any) -> Any:
        lazy = holds_lazy(args)
        inputs = [as_expr(a) if lazy else as_array("argument", a) for a in args]
        # A Python float takes the arrays' precision, as in NumPy.
        weak = [is_weak(a) and x.dtype.kind == "f" for a, x in zip(args, inputs, strict=True)]
        dtype = _float_dtype([x for x, yields in zip(inputs, weak, strict=True) if not yields])
        inputs = [x.astype(dtype) if yields else x for x, yields in zip(inputs, weak, strict=True)]
        if lazy:
            return defer(op, inputs, {})
        if tracer := takeover.tracing.get():
            tracer.repeatable = False  # nobody knows what `forward` reads
        result = op(*inputs)
        return result if result.ndim else result[()]

    vars(call)["traced_parts"] = shape, pullback
    return call


def _float_dtype(inputs: Sequence[Any]) -> np.dtype[Any]:
    dtypes = [x.dtype for x in inputs if is_floating(x.dtype) or x.dtype.kind == "c"]
    return np.result_type(*dtypes or [np.float64])


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
