"""What all draws share: random keys, and the check of chances.

Only `KEY` is random: it takes 16 bytes from the generator. The draw is a function of that key, so
a gradient repeats it instead of storing a mask, and each chunk of a Dask array makes its own part.
"""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ...core.arrays import Array, is_from
from ...core.dtypes import FLOAT64
from ...core.op import Op, backend_for, plain
from ...core.signature import recall
from ...core.specs import Dims, Spec, along
from ...runtime.settings import KERNELS
from ...runtime.takeover import backend, backend_of, tracing

# Where a part lies in a larger draw: its first position, then a stride per axis.
Place: TypeAlias = tuple[int, ...] | None
_GENERATORS = "Generator", "BitGenerator", "RandomState"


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
    plain(lambda _, function: Spec((2,), np.dtype(np.uint64)), _run_key),
    kind="random",
)


def draw_layout(inputs: Sequence[Any], results: Sequence[Spec], **params: Any) -> Dims:
    """Declare that every entry or row needs the whole key."""
    return along()([*inputs[:-1], None], results, **params)


def draw(op: Op, given: tuple[Any, ...], options: tuple[Any, ...], rng: Any) -> Any:
    """Carry out a user's call of a draw. The generator advances only if the arguments are good.

    So the op runs on a key, or on the generator to take it from.
    """
    run = recall(op.call_key((*given, None), options))
    if run and (rng is None or type(rng) is np.random.Generator) and not tracing.get():
        return run(*given, rng)
    (*inputs, _), params = op.convert((*given, None), options)
    bound = op.bound((*inputs, None), params)
    if type(chances := dict(zip(op.input_names, inputs, strict=False)).get("p")) is np.ndarray:
        check_chances(op.name, chances)
    owner = backend_for((rng, *inputs), params)
    if owner is None and not tracing.get():
        return bound.run(*inputs, rng if rng is None else _generator(op.name, rng))
    is_seed = not (rng is None or backend_of(rng) or is_from("numpy", rng, *_GENERATORS))
    source = rng if rng is None or backend_of(rng) else np.array(_generator(op.name, rng))
    # In a traced function, as in the plain one, a seed gives the same draw on each call.
    is_lazy = not is_seed if tracing.get() else getattr(owner, "NAME", None) == "lazy"
    keying = {"function": op.name}
    key = backend("lazy").run(KEY, [source], keying) if is_lazy else KEY(source, **keying)
    return op(*inputs, key, **params)


def check_chances(function: str, p: Any) -> None:
    """Refuse chances outside [0, 1], and name the worst."""
    p = np.asarray(p)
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
