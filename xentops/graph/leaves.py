"""The leaves that users make, and the values and sizes that placeholders are given."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..core.arrays import Array, as_array, is_sparse
from ..core.op import Op, plain
from ..core.specs import Spec, array_spec
from ..ops.sparse import pack
from ..runtime.takeover import tracing
from ..shape import Shape, ShapeError, as_shape, size_name, substitute
from .node.expr import LAZY, PLACEHOLDER, Expr, as_expr, defer, holds_lazy
from .node.numbers import Number
from .numpy.elementwise import astype
from .numpy.sparse import READ_SPARSE, LazySparse


def lazy(array: ArrayLike) -> Expr:
    """Return a lazy value that reads `array` whenever it is evaluated.

    Examples
    --------
    >>> a = np.zeros(2)
    >>> doubled = 2 * xo.lazy(a)
    >>> a += 1
    >>> doubled.eval()
    array([2., 2.])
    """
    if type(array) in (Expr, Number):
        return astype(array, as_expr(array).dtype)
    if tracing.get() and holds_lazy([array]):
        return as_expr(array)
    if type(array) is LazySparse:
        return array  # type: ignore[return-value]
    box = np.empty((), object)
    if is_sparse(array):
        box.fill(array)
        return LazySparse(READ_SPARSE(lazy(box), dtype=pack(array).dtype))  # type: ignore[return-value]
    held = as_array("array", array)
    is_lasting = np.isscalar(array) or np.may_share_memory(held, as_array("array", array))
    if (is_lasting or isinstance(array, np.ndarray)) and not hasattr(array, "to_numpy"):
        return Expr(LAZY, (), {"array": held}, array_spec(held))
    box[()] = array
    shape, dtype = array_spec(held)
    return defer(_READ, [lazy(box)], {"shape": shape, "dtype": dtype})


def _read(box: Array, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Convert a list or a table, whose numbers no array can refer to."""
    array = as_array("lazy: the array", box[()])
    if array.shape != shape or not np.can_cast(array.dtype, dtype, "same_kind"):
        raise ValueError(
            f"lazy: a {type(box[()]).__name__} of {dtype} {shape} has become {array.dtype} "
            f"{array.shape}; build the expression again"
        )
    return array.astype(dtype, copy=False)


_READ = Op(
    "read", ("box",), plain(lambda box, shape, dtype: Spec(shape, dtype), _read), kind="view"
)


def placeholder(name: str, shape: Any, dtype: DTypeLike = np.float64) -> Expr:
    """Return a lazy value whose array is given later.

    Parameters
    ----------
    name : str
        The keyword under which `Expr.eval` takes it.
    shape : tuple
        Each size is an int or a name. Equal names stand for equal sizes.
    dtype : dtype
        Values are converted to it if their kind fits.

    Examples
    --------
    >>> x = xo.placeholder("x", ("n", 2))
    >>> x.sum(axis=0).eval(x=[[1, 2], [3, 4]])
    array([4., 6.])
    """
    if not isinstance(name, str):
        raise TypeError(f"placeholder: name must be a string, got {name!r}")
    try:
        sizes = as_shape(shape)
    except TypeError:
        raise TypeError(f"placeholder: shape must hold ints and names, got {shape!r}") from None
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ShapeError(f"placeholder: shape {shape} has a negative size; name an unknown one")
    return Expr(PLACEHOLDER, (), {"name": name}, Spec(sizes, array_spec(np.empty(0, dtype)).dtype))


def convert(leaf: Expr, value: Any) -> Array:
    """Return a placeholder's value in its dtype, unless that would change the value's meaning."""
    name, dtype = leaf.params["name"], leaf.dtype
    array = as_array(name, value)
    if array.dtype == dtype:
        return array
    whole = dtype.kind in "iu" and array.dtype.kind in "iu"
    if not (whole or np.can_cast(array.dtype, dtype, "same_kind") or not array.size):
        raise TypeError(f"{name} has dtype {array.dtype}, but its placeholder has {dtype}")
    converted = array.astype(dtype)
    if whole and not np.array_equal(converted, array):
        raise ValueError(f"{name} holds values that do not fit its placeholder's dtype, {dtype}")
    return converted


def bind_sizes(
    leaves: Sequence[Expr], arrays: Sequence[Any], known: Mapping[str, int] | None = None
) -> dict[str, int]:
    """Return the named sizes that the placeholders' values give."""
    sizes = dict(known or {})
    pairs = list(zip(leaves, arrays, strict=True))
    for leaf, array in pairs:
        for size, length in zip(leaf.shape, array.shape, strict=False):
            if (name := size_name(size)) is not None:
                sizes.setdefault(name, length)
    for leaf, array in pairs:
        try:
            expected = substitute(leaf.shape, sizes)
        except KeyError:
            expected = None
        if array.shape != expected:
            values = ", ".join(f"{name} = {size}" for name, size in sizes.items())
            error = ShapeError(
                f"{leaf.params['name']} has shape {array.shape}, but its placeholder has "
                f"{leaf.shape}" + (f" with {values}" if values else "")
            )
            leaf.origin.blame(error)
            raise error
    return sizes
