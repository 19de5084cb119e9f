"""Bernoulli draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from ..._array_methods import tracing
from ..._arrays import Array
from ..._op import Expr, Op, Spec, accept
from ..._runtime import KERNELS
from ...shape import Shape, is_symbolic
from .._arguments import sizes_of
from .._dtypes import BOOL, DType, compute_dtype, result_dtype
from .._rules import cached, check_broadcast, check_size, names_errors
from .keys import Place, check_chances, key_for, new_key


@names_errors
def _bernoulli_rule(_function: str, p_shape: Shape, dtype: DType, shape: Shape) -> str:
    check_broadcast("p", p_shape, "the draw", shape)
    if not is_symbolic(shape):
        check_size(shape, BOOL)
    return compute_dtype(result_dtype("p", dtype)).name


_cached_bernoulli_rule = cached(_bernoulli_rule)


def _infer_bernoulli(p: Any, _key: Any, shape: Shape) -> Spec:
    _bernoulli_rule("bernoulli", p.shape, p.dtype, shape)
    return Spec(shape, BOOL)


def _draw(precision: str, p: Array, key: Array, shape: Shape, place: Place) -> Any:
    kernels = KERNELS[precision]
    if p.size == 1:
        result = np.empty(shape, BOOL)
        kernels.bernoulli(None, p.item(), key, result, place)
    else:
        result = kernels.new_like(p, BOOL) if p.shape == shape else np.empty(shape, BOOL)
        kernels.bernoulli(p, 0.0, key, result, place)
    return result if shape else result[()]


def _bernoulli(p: Array, key: Array, shape: Shape, place: Place = None) -> Any:
    precision = _cached_bernoulli_rule("bernoulli", p.shape, p.dtype, shape)
    check_chances("bernoulli", p)
    return _draw(precision, p, key, shape, place)


BERNOULLI = Op("bernoulli", ("p", "key"), _infer_bernoulli, _bernoulli)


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
    name = "bernoulli"
    if type(p) is float and 0 <= p <= 1 and type(rng) is not Expr and not tracing.get():
        try:
            result = np.empty(() if shape is None else shape, BOOL)
        except (TypeError, ValueError):
            pass  # a symbolic shape, or a bad one, which gets its message below
        else:
            KERNELS["float64"].bernoulli(None, p, new_key(name, rng), result, None)
            return result if result.ndim else result[()]
    chances = accept(name, "p", p)
    if shape is None:
        sizes, lazy = chances.shape, type(chances) is Expr
    else:
        sizes = sizes_of(name, shape if type(shape) is tuple or np.iterable(shape) else (shape,))
        lazy = type(chances) is Expr or (sizes is not shape and is_symbolic(sizes))
    rule = _bernoulli_rule if lazy else _cached_bernoulli_rule
    precision = rule(name, chances.shape, chances.dtype, sizes)
    if type(chances) is ndarray:
        check_chances(name, chances)
    key = key_for(name, rng, lazy)
    if type(key) is type(chances) is ndarray:
        return _draw(precision, chances, key, sizes, None)
    return BERNOULLI(chances, key, shape=sizes)
