"""What an op knows of its arrays before it runs: shapes, dtypes, and how their axes line up."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..shape import Axis, Shape, ShapeError, broadcasts_to, element_count, normalize_axes
from .dtypes import DType, is_real, result_dtype


class Spec(NamedTuple):
    """An array's shape and dtype."""

    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return element_count(self.shape)


def array_spec(array: Any) -> Spec:
    """Return an array's spec, in native byte order as every computed result is."""
    dtype = array.dtype
    return tuple.__new__(Spec, (array.shape, dtype if dtype.isnative else dtype.newbyteorder()))


Axes: TypeAlias = tuple[int, ...]


class Dims(NamedTuple):
    """Per input and result, the dimension of the op's loop that each axis lies on.

    An axis of length 1 broadcasts. The loop can be cut along all dimensions but the `core` ones,
    and the parts of a result that lacks such a dimension add up.
    """

    inputs: tuple[Axes | None, ...]
    outputs: tuple[Axes, ...]
    core: Axes


Layout: TypeAlias = Callable[..., Dims]  # from the inputs' specs, the results', and the params


def last_dims(spec: Spec | None, ndim: int) -> Axes | None:
    """Place an array as NumPy's broadcasting does."""
    return None if spec is None else tuple(range(ndim - spec.ndim, ndim))


def along(*core: int) -> Layout:
    """Declare an op whose inputs broadcast, and that works along `core`, or else its param `axis`.

    A result has all the dimensions, or only the others.
    """

    def layout(inputs: Sequence[Any], results: Sequence[Spec], **params: Any) -> Dims:
        ndim = max(x.ndim for x in (*inputs, *results) if x is not None)
        axes = core or class_axes(params.get("axis", ()), ndim)
        rows = tuple(dim for dim in range(ndim) if dim not in axes)
        outputs = [tuple(range(ndim)) if x.ndim == ndim else rows for x in results]
        return Dims(tuple(last_dims(x, ndim) for x in inputs), tuple(outputs), axes)

    return layout


def class_axes(axis: Axis, ndim: int) -> Axes:
    """As in NumPy's reductions, a scalar takes axis 0 and -1."""
    return () if ndim == 0 and axis in (0, -1) else normalize_axes(axis, ndim)


def axis_bits(axes: Iterable[int]) -> int:
    """Return axes as the kernels take them."""
    return sum(1 << axis for axis in axes)


def check_broadcast(name: str, shape: Shape, target_name: str, target: Shape) -> None:
    if not broadcasts_to(shape, target):
        raise ShapeError(
            f"{name} has shape {shape}, which does not broadcast to the shape of {target_name}, "
            f"{target}"
        )


def check_size(spec: Spec) -> Spec:
    """Refuse a result that no array could hold."""
    sizes = (max(size, 1) for size in spec.shape if type(size) is int)
    if math.prod(sizes) * spec.dtype.itemsize > sys.maxsize:
        raise ValueError(
            f"the result, of shape {spec.shape}, would be larger than any array can be"
        )
    return spec


def check_logits(name: str, x: Spec, bias: Spec | None, where: Spec | None) -> None:
    """Check the two arguments that turn the main input `name` into z."""
    if bias is not None:
        is_wide = not is_real(x.dtype) and np.can_cast(bias.dtype, x.dtype)
        result_dtype("bias", bias.dtype, numpy_path=is_wide)
        check_broadcast("bias", bias.shape, name, x.shape)
    if where is not None:
        check_mask("where", where, name, x.shape)


def check_mask(name: str, mask: Spec, target_name: str, target: Shape) -> None:
    if mask.dtype.kind != "b":
        raise TypeError(f"{name} has dtype {mask.dtype}; it must be boolean, as in mask != 0")
    check_broadcast(name, mask.shape, target_name, target)
