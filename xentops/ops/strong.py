"""The products of a backward pass, in which a zero cancels even infinity and NaN.

So whatever a mask or a zero weight discards adds exactly 0 to a gradient. Either factor may be the
zero: in a second derivative the two change places.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.op import Binding, Op
from ..core.specs import Spec
from ..runtime.settings import KERNELS
from ..shape import broadcast_shapes

_PIECE = 1 << 15  # values


def kernel_ufunc(name: str, inputs: tuple[str, ...], in_numpy: Any, pullback: Any) -> Op:
    """Make the op for one of the kernels' ufuncs. `in_numpy` serves the dtypes that they lack."""

    def bind(*specs: Spec) -> Binding:
        dtype = np.result_type(*[x.dtype for x in specs])
        run = getattr(KERNELS[dtype.name], name) if dtype.name in KERNELS else in_numpy
        return Spec(broadcast_shapes(*[x.shape for x in specs]), dtype), run

    places = tuple(range(len(inputs)))
    return Op(name, inputs, bind, pullback, kind="elementwise", in_place=places, takes_scalars=True)


def _multiply(a: Array, b: Array, out: Array | None = None) -> Any:
    a, b = np.where(b != 0, a, np.zeros_like(a)), np.where(a != 0, b, np.zeros_like(b))
    return np.multiply(a, b, out=out)


def _divide(a: Array, b: Array, out: Array | None = None) -> Any:
    kept = (a != 0) & ~np.isinf(b)
    a, b = np.where(kept, a, np.zeros_like(a)), np.where(kept, b, np.ones_like(b))
    return np.divide(a, b, out=out)


times: Op = kernel_ufunc(
    "strong_multiply",
    ("a", "b"),
    _multiply,
    lambda inputs, y, g, wanted: [times(g, inputs[1]), times(g, inputs[0])],
)
over: Op = kernel_ufunc(
    "strong_divide",
    ("a", "b"),
    _divide,
    lambda inputs, y, g, wanted: [share := over(g, inputs[1]), -times(share, y)],
)


def finite_test(dtype: np.dtype[Any]) -> Callable[[Any], Any]:
    """Return a quick test that all entries are finite. It may say no where it cannot tell."""
    kernels = KERNELS.get(dtype.name)
    return kernels.surely_finite if kernels else lambda x: np.isfinite(x).all()


def normal_test(dtype: np.dtype[Any]) -> Callable[[Any], Any]:
    """Return such a test that no entry has overflowed, underflowed or is negative."""
    is_finite, lowest = finite_test(dtype), np.finfo(dtype if dtype.kind == "f" else "f").tiny
    return lambda x: is_finite(x) and not (np.count_nonzero(x < lowest) if x.ndim else x < lowest)


@np.errstate(invalid="ignore")
def careful_matmul(a: Array, b: Array) -> Any:
    """Return a @ b without the terms that have a zero factor."""
    half = a.shape[-1] // 2
    narrowest = min(a.shape[-2] if a.ndim > 1 else 1, b.shape[-1] if b.ndim > 1 else 1)
    # In pieces, so that the copies below stay small, as long as the partial products do too.
    if max(a.size, b.size) > _PIECE and half > 4 * narrowest:
        rows = zip(np.split(a, [half], -1), np.split(b, [half], max(b.ndim - 2, 0)), strict=True)
        return np.add(*itertools.starmap(careful_matmul, rows))
    pair = a, b
    finite = [np.isfinite(x) for x in pair]
    product = np.matmul(
        *[np.where(ok, x, x.dtype.type(0)) for x, ok in zip(pair, finite, strict=True)]
    )

    def over_wild_terms(measure: Callable[[Array], Array]) -> Any:
        """Sum measure(a) * measure(b) over the terms, once for each factor that is not finite."""
        left, right = (measure(x).astype(np.float32) for x in pair)
        total = 0 if finite[0].all() else (left * ~finite[0]) @ right
        return total if finite[1].all() else total + left @ (right * ~finite[1])

    count = over_wild_terms(lambda x: x != 0)
    if not np.any(count):
        return product
    # The sum is an infinity if all of those terms are that one.
    signs = over_wild_terms(lambda x: (x > 0).astype(np.int8) - (x < 0))
    wild = np.where(abs(signs) == count, signs * np.inf, np.nan)
    return np.where(count != 0, wild.astype(product.dtype), product)
