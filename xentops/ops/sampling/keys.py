"""What dropout and Bernoulli draws share: random keys, and the check of chances.

Only `KEY` is random: it takes 16 bytes from the generator. The draw is a function of that key, so
a gradient repeats it instead of storing a mask, and each chunk of a Dask array makes its own part.
"""

from __future__ import annotations

import os
from typing import Any, TypeAlias

import numpy as np

from ..._array_methods import tracing
from ..._arrays import Array
from ..._numbers import Number
from ..._op import Expr, Op, Spec, constant, defer
from ..._runtime import KERNELS
from .._dtypes import FLOAT64

# Where a part lies in a larger draw: its first position, then a stride per axis.
Place: TypeAlias = tuple[int, ...] | None
_SEEDS = int, np.integer, list, tuple, np.ndarray


def _generator(function: str, rng: Any) -> Any:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{function}: rng must be a Generator, a non-negative seed or None, got {rng!r}"
        ) from None


def new_key(function: str, rng: Any) -> Array:
    """Draw a key now."""
    if rng is None:
        return np.frombuffer(os.urandom(16), FLOAT64)
    # `random` is the quickest of the methods that give full words with every bit generator.
    return (rng if type(rng) is np.random.Generator else _generator(function, rng)).random(2)


def _run_key(rng: Array | None, function: str) -> Array:
    return new_key(function, None if rng is None else rng[()]).view(np.uint64).copy()


KEY = Op(
    "random_key",
    ("rng",),
    lambda _, function: Spec((2,), np.dtype(np.uint64)),
    _run_key,
    random=True,
)


def key_for(function: str, rng: Any, lazy: bool) -> Any:
    """Draw a key now, or return a node that draws one at every evaluation."""
    if not (lazy or tracing.get() or type(rng) is Expr):
        return new_key(function, rng)
    if rng is not None and type(rng) not in (Expr, Number):
        generator = _generator(function, rng)
        # In a traced function, as in the plain one, a seed gives the same draw on each call.
        if tracing.get() and isinstance(rng, (*_SEEDS, np.random.SeedSequence)):
            return constant(_run_key(np.array(generator), function))
        rng = np.array(generator)
    return defer(KEY, [rng], {"function": function})


def check_chances(function: str, p: Array) -> None:
    """Refuse chances outside [0, 1], and name the worst."""
    if p.size == 0 or (p.size == 1 and 0 <= p.item() <= 1):
        return
    if KERNELS["float64" if p.itemsize == 8 else "float32"].are_plain_chances(p):
        return
    with np.errstate(invalid="ignore"):
        if p.min() >= 0 and p.max() <= 1:
            return
        worst = np.unravel_index(p.argmax() if p.min() >= 0 else p.argmin(), p.shape)
    where = f" at {tuple(map(int, worst))}" if p.ndim else ""
    raise ValueError(f"{function}: p must be in [0, 1], got {p[worst]}{where}")
