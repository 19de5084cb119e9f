"""Draws from a softmax."""

from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from ...core.dtypes import INT64, kernels_for, result_dtype
from ...core.op import Binding, Op
from ...core.options import integer_option, optional, real_within, scale_option
from ...core.specs import Spec, check_logits
from ...shape import normalize_axes, reduce_shape
from .keys import Place, draw, draw_layout, new_key


def _bind(
    logits: Spec, bias: Any, where: Any, _key: Any, axis: int, scale: float, top_k: Any, top_p: Any
) -> Binding:
    dtype, [axis] = result_dtype("logits", logits.dtype), normalize_axes(axis, logits.ndim)
    check_logits("logits", logits, bias, where)
    shape, kernel = reduce_shape(logits.shape, (axis,)), kernels_for(dtype).categorical
    if top_k is not None and top_k < 1:
        raise ValueError(f"top_k must be at least 1, or None for all classes, got {top_k}")
    if logits.shape[axis] == 0 and 0 not in shape:
        raise ValueError(f"logits of shape {logits.shape} have no class to draw along axis {axis}")

    def run(logits: Any, bias: Any, where: Any, rng: Any, place: Place = None) -> Any:
        # Only the draw finds a bad row, so the generator is then set back.
        state = rng.bit_generator.state if isinstance(rng, np.random.Generator) else None
        key = rng if type(rng) is np.ndarray else new_key("categorical", rng)
        result = np.empty(shape, INT64)
        if kernel(logits, bias, where, key, result, axis, scale, top_k or 0, top_p or 1, place):
            return result if shape else result[()]
        if state is not None:
            rng.bit_generator.state = state
        row = ", ".join(map(str, np.unravel_index(result.argmin(), shape)))
        raise ValueError(
            f"categorical: {f'row [{row}]' if row and not place else 'a row'} has nothing to draw; "
            "inside where, scale * logits + bias must have a finite entry, and no NaN or +inf"
        )

    return Spec(shape, INT64), run


CATEGORICAL = Op(
    "categorical",
    ("logits", "bias", "where", "key"),
    _bind,
    kind="draw",
    layout=draw_layout,
    options={
        "axis": integer_option,
        "scale": scale_option,
        "top_k": optional(integer_option),
        "top_p": optional(real_within(5e-324, 1, "be above 0 and at most 1")),
    },
    required=1,
    takes_logits=True,
)


def categorical(
    logits: ArrayLike,
    axis: int = -1,
    *,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    rng: Any = None,
) -> Any:
    """Draw one index per row, with the probabilities ``softmax(scale * logits + bias)``.

    Parameters
    ----------
    logits, scale, bias, where
        As for `softmax`. A row whose softmax is NaN or all 0 is a ValueError.
    axis : int
        The one axis of the classes.
    top_k : int, optional
        Keep at most this many classes, in the order of `log_softmax_top_k`.
    top_p : float, optional
        Then keep the shortest run of them that holds at least this share of their mass.
    rng : Generator, seed or None
        As for `dropout`.

    Returns
    -------
    ndarray or scalar of int64
        Of the shape of `logits` without `axis`.

    Examples
    --------
    >>> logits = np.broadcast_to(np.log([0.2, 0.6, 0.05, 0.15]), (100_000, 4))
    >>> (np.bincount(xo.categorical(logits, top_p=0.7, rng=0)) / 100_000).round(2)
    array([0.25, 0.75])
    """
    return draw(CATEGORICAL, (logits, bias, where), (axis, scale, top_k, top_p), rng)
