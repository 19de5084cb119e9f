"""The op record and the one node type: how a call goes eager or lazy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._arrays import as_array, named_error
from .shape import Shape


class Spec(NamedTuple):
    """What a shape rule knows of a value."""

    shape: Shape
    dtype: np.dtype[Any]


class Op:
    """An operation with its shape rule, implementation and pullback.

    Inputs are arrays (None for one left out); params are hashable options.

    - ``infer(*inputs, **params)`` reads only the inputs' shape and dtype, and returns a
      `Spec`, or a plain tuple of them for an op with several results.
    - ``impl(*arrays, **params)`` computes. It also takes ``out=`` if `in_place` is not empty.
    - ``pullback(inputs, output, upstream, wanted, **params)`` returns one gradient or None per
      input, written with ordinary ops. `wanted` tells, per input, whether its gradient is
      needed. With several results, `output` and `upstream` are tuples, and the upstream of an
      unused result is None.
    - `in_place` lists the inputs that ``out`` may be.
    """

    __slots__ = ("impl", "in_place", "infer", "input_names", "name", "pullback")

    # Set by the package's top floor: runs an op whose inputs include a Dask array.
    on_dask: Callable[[Op, Sequence[Any], dict[str, Any]], Any]

    def __init__(
        self,
        name: str,
        input_names: tuple[str, ...],
        infer: Callable[..., Any],
        impl: Callable[..., Any],
        pullback: Callable[..., Sequence[Any]] | None = None,
        *,
        in_place: tuple[int, ...] = (),
    ) -> None:
        self.name = name
        self.input_names = input_names
        self.infer = infer
        self.impl = impl
        self.pullback = pullback
        self.in_place = in_place

    def __call__(self, *inputs: Any, out: Any = None, **params: Any) -> Any:
        """Compute now, or build a node or a Dask graph if an input is one."""
        arrays = []
        deferred = None
        for name, value in zip(self.input_names, inputs, strict=True):
            if value is None or type(value) is np.ndarray:
                pass
            elif isinstance(value, Expr):
                deferred = defer
            elif is_dask(value):
                deferred = deferred or Op.on_dask
            else:
                try:
                    value = as_array(name, value)
                except (TypeError, ValueError) as error:
                    raise named_error(self.name, error) from None
            arrays.append(value)
        if deferred is None:
            if out is not None:
                params["out"] = out
            return self.impl(*arrays, **params)
        if out is not None:
            raise TypeError(f"{self.name}: out cannot be used with lazy or Dask arguments")
        return deferred(self, arrays, params)


def is_dask(value: object) -> bool:
    """Recognise a Dask array without importing Dask."""
    return type(value).__module__.startswith("dask.array")


class Expr:
    """A lazy value: an op applied to other lazy values."""


def defer(op: Op, inputs: Sequence[Any], params: dict[str, Any]) -> Any:
    """Build the node, or the tuple of nodes, for a call of `op`."""
    raise TypeError(f"{op.name}: lazy arguments are not supported")
