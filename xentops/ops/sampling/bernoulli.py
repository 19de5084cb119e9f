"""Bernoulli draws."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...core.dtypes import BOOL, kernels_for, result_dtype
from ...core.intake import accept, naming
from ...core.op import Binding, Op
from ...core.options import shape_option
from ...core.specs import Spec, check_broadcast, check_size
from ...shape import Shape
from .keys import Place, check_chances, draw, draw_layout, new_key


def _bind(p: Spec, _key: Any, shape: Shape) -> Binding:
    check_broadcast("p", p.shape, "the draw", shape)
    kernels, is_single = kernels_for(result_dtype("p", p.dtype)), p.size == 1

    def run(p: Any, key: Any, place: Place = None) -> Any:
        if type(p) is not float or not 0 <= p <= 1:
            check_chances("bernoulli", p)
        key = key if type(key) is np.ndarray else new_key("bernoulli", key)
        if is_single:
            result = np.empty(shape, BOOL)
            kernels.bernoulli(None, p if type(p) is float else p.item(), key, result, place)
        else:
            result = kernels.new_like(p, BOOL) if p.shape == shape else np.empty(shape, BOOL)
            kernels.bernoulli(p, 0.0, key, result, place)
        return result if shape else result[()]

    return check_size(Spec(shape, BOOL)), run


BERNOULLI = Op(
    "bernoulli",
    ("p", "key"),
    _bind,
    kind="draw",
    layout=draw_layout,
    options={"shape": shape_option},
    required=1,
    takes_scalars=True,
)


def bernoulli(p: ArrayLike, shape: int | Sequence[Any] | None = None, *, rng: Any = None) -> Any:
    """Return booleans that are True with the chance p.

    Parameters
    ----------
    p : array_like
        Chances in [0, 1], each met to within 2**-33. Broadcasts to `shape`.
    shape : int or tuple of ints, optional
        That of `p` if left out.
    rng : Generator, seed or None
        As for `dropout`.

    Returns
    -------
    ndarray of bool

    Examples
    --------
    >>> xo.bernoulli([0.0, 0.3, 1.0], (100_000, 3), rng=0).mean(axis=0).round(2)
    array([0. , 0.3, 1. ])
    """
    if shape is None:
        with naming("bernoulli"):
            shape = () if type(p) is float else (p := accept("p", p)).shape
    return draw(
        BERNOULLI, (p,), (shape if type(shape) is tuple or np.iterable(shape) else (shape,),), rng
    )
