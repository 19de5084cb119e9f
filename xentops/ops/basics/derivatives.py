"""The derivatives of NumPy's and SciPy's ufuncs."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ..._arrays import Array
from ..._op import Expr, Op, Spec, defer
from ...shape import broadcast_shapes
from .logistic import sigmoid

# Per ufunc and input, the gradient from the upstream g, the result y and the inputs.
GRADIENTS: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "subtract": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b * y)),
    "remainder": (lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b)),
    # The guards keep 0 ** 0 and log(0) from turning a gradient of 0 into NaN.
    "power": (
        lambda g, y, a, b: g * b * a ** np.where(b == 0, 1, b.astype(y.dtype) - 1),
        lambda g, y, a, b: g * y * np.log(np.where(a == 0, 1, a.astype(y.dtype))),
    ),
    "maximum": (lambda g, y, a, b: _if_larger(g, a, b), lambda g, y, a, b: _if_larger(g, b, a)),
    "minimum": (lambda g, y, a, b: _if_larger(g, b, a), lambda g, y, a, b: _if_larger(g, a, b)),
    "fmax": (lambda g, y, a, b: g * (y == a), lambda g, y, a, b: g * (y != a)),
    "fmin": (lambda g, y, a, b: g * (y == a), lambda g, y, a, b: g * (y != a)),
    "logaddexp": (lambda g, y, a, b: g * _share(a, b, y), lambda g, y, a, b: g * _share(b, a, y)),
    "logaddexp2": (lambda g, y, a, b: g * np.exp2(a - y), lambda g, y, a, b: g * np.exp2(b - y)),
    "hypot": (lambda g, y, a, b: g * _ratio(a, y), lambda g, y, a, b: g * _ratio(b, y)),
    "copysign": (lambda g, y, a, b: g * np.sign(a) * np.sign(y), None),
    "heaviside": (None, lambda g, y, a, b: g * (a == 0)),
    "arctan2": (
        lambda g, y, a, b: g * b / np.square(np.hypot(a, b)),
        lambda g, y, a, b: -g * a / np.square(np.hypot(a, b)),
    ),
    "negative": (lambda g, y, x: -g,),
    **dict.fromkeys(("positive", "conjugate"), (lambda g, y, x: g,)),
    **dict.fromkeys(("deg2rad", "radians"), (lambda g, y, x: np.deg2rad(g),)),
    **dict.fromkeys(("rad2deg", "degrees"), (lambda g, y, x: np.rad2deg(g),)),
    "absolute": (lambda g, y, x: g * np.sign(x),),
    "fabs": (lambda g, y, x: g * np.sign(x),),
    "square": (lambda g, y, x: 2 * g * x,),
    "sqrt": (lambda g, y, x: 0.5 * g / y,),
    "cbrt": (lambda g, y, x: g / (3 * y * y),),
    "reciprocal": (lambda g, y, x: -g * y * y,),
    "exp": (lambda g, y, x: g * y,),
    "exp2": (lambda g, y, x: math.log(2) * g * y,),
    "expm1": (lambda g, y, x: g * np.exp(x),),
    "log": (lambda g, y, x: g / x,),
    "log2": (lambda g, y, x: g / math.log(2) / x,),
    "log10": (lambda g, y, x: g / math.log(10) / x,),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "sin": (lambda g, y, x: g * np.cos(x),),
    "cos": (lambda g, y, x: -g * np.sin(x),),
    "tan": (lambda g, y, x: g * (1 + y * y),),
    "sinh": (lambda g, y, x: g * np.cosh(x),),
    "cosh": (lambda g, y, x: g * np.sinh(x),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "arcsin": (lambda g, y, x: g / np.sqrt((1 - x) * (1 + x)),),
    "arccos": (lambda g, y, x: -g / np.sqrt((1 - x) * (1 + x)),),
    "arctan": (lambda g, y, x: g / (1 + x * x),),
    "arcsinh": (lambda g, y, x: g / np.hypot(x, 1),),
    "arccosh": (lambda g, y, x: g / np.sqrt((x - 1) * (x + 1)),),
    "arctanh": (lambda g, y, x: g / ((1 - x) * (1 + x)),),
    # SciPy's ufuncs arrive through the same protocol.
    "expit": (lambda g, y, x: g * y * (1 - y),),
    "erf": (lambda g, y, x: 2 / math.sqrt(math.pi) * g * np.exp(-x * x),),
    "erfc": (lambda g, y, x: -2 / math.sqrt(math.pi) * g * np.exp(-x * x),),
    "log_expit": (lambda g, y, x: g * sigmoid(-x),),
    "logit": (lambda g, y, x: g / (x * (1 - x)),),
    "ndtr": (lambda g, y, x: g * np.exp(_log_normal_density(x)),),
    "log_ndtr": (lambda g, y, x: g * np.exp(_log_normal_density(x) - y),),
    "ndtri": (lambda g, y, x: g * np.exp(-_log_normal_density(y)),),
    "gamma": (lambda g, y, x: g * y * _special().psi(x),),
    "gammaln": (lambda g, y, x: g * _special().psi(x),),
    "psi": (lambda g, y, x: g * _special().zeta(2, x),),
    "_zeta": (lambda *_: _refuse_zeta(), lambda g, y, s, x: -g * s * _special().zeta(s + 1, x)),
    "betaln": (lambda g, y, a, b: g * _beta_slope(a, b), lambda g, y, a, b: g * _beta_slope(b, a)),
    "entr": (lambda g, y, x: -g * (np.log(x) + 1),),
    "xlogy": (lambda g, y, a, b: g * np.log(b), lambda g, y, a, b: g * _ratio(a, b)),
    "xlog1py": (lambda g, y, a, b: g * np.log1p(b), lambda g, y, a, b: g * _ratio(a, 1 + b)),
    "rel_entr": (
        lambda g, y, a, b: g * (np.log(a / b) + 1),
        lambda g, y, a, b: -g * _ratio(a, b),
    ),
    "huber": (
        lambda g, y, delta, r: g * np.maximum(abs(r) - delta, 0),
        lambda g, y, delta, r: g * np.clip(r, -delta, delta),
    ),
    "floor_divide": (None, None),
    **dict.fromkeys(("sign", "floor", "ceil", "rint", "trunc"), (None,)),
}
GRADIENTS["float_power"] = GRADIENTS["power"]


def _special() -> Any:
    """Return scipy.special, which whoever called one of its ufuncs has imported."""
    return sys.modules["scipy.special"]


def _refuse_zeta() -> NoReturn:
    raise TypeError("zeta cannot be differentiated by its first argument")


def _share(a: Expr, b: Expr, total: Expr) -> Expr:
    """Return exp(a) / (exp(a) + exp(b)), and 0 where both are -inf, as for logsumexp."""
    return sigmoid(a - np.where(total == -np.inf, 0, b.astype(total.dtype)))


def _ratio(a: Any, b: Any) -> Any:
    """Return a / b, with 0 for 0 / 0."""
    return a / np.where((a == 0) & (b == 0), 1, b)


def _log_normal_density(x: Expr) -> Any:
    return -0.5 * (x * x + math.log(2 * math.pi))


def _beta_slope(a: Expr, b: Expr) -> Any:
    return _special().psi(a) - _special().psi(a + b)


def _if_larger(g: Expr, a: Expr, b: Expr) -> Expr:
    """Return `g` where a > b, half of it where they tie, and 0 elsewhere."""
    return defer(_IF_LARGER, (g, a, b), {})


def _compute_if_larger(g: Array, a: Array, b: Array, out: Array | None = None) -> Array:
    ties, kept = a == b, a >= b
    if out is None:
        out = np.empty_like(kept, g.dtype, shape=np.broadcast(g, kept).shape)
    if g.itemsize <= 8 and g.dtype.isnative:
        # On the bits, since inf * 0 is NaN and `where` is several times slower.
        bits = f"u{g.itemsize}"
        np.multiply(g.view(bits), kept, out=out.view(bits))
    else:
        out[...] = np.where(kept, g, 0)
    return np.divide(out, ties + out.dtype.type(1), out=out) if ties.any() else out


_IF_LARGER = Op(
    "if_larger",
    ("g", "a", "b"),
    lambda g, a, b: Spec(broadcast_shapes(g.shape, a.shape, b.shape), g.dtype),
    _compute_if_larger,
    lambda inputs, y, g, wanted: [_if_larger(g, *inputs[1:]), None, None],
    in_place=(0, 1, 2),
)
