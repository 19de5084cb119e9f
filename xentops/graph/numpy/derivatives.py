"""The derivatives of NumPy's and SciPy's ufuncs."""

import math
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ...core.arrays import Array
from ...core.op import Op, plain
from ...core.specs import Spec
from ...ops.strong import over, times
from ...shape import broadcast_shapes
from ..node.expr import Expr, defer
from .logistic import SIGMOID_SLOPE, TANH_SLOPE, sigmoid

Rules = dict[str, tuple[Callable[..., Any] | None, ...]]

# Per ufunc and input, the derivative, from the result y and the inputs. SciPy's ufuncs arrive
# through the same protocol as NumPy's.
_SLOPES: Rules = {
    "multiply": (lambda y, a, b: b, lambda y, a, b: a),
    **dict.fromkeys(("fmax", "fmin"), (lambda y, a, b: y == a, lambda y, a, b: y != a)),
    "logaddexp": (lambda y, a, b: sigmoid(_lead(a, b, y)), lambda y, a, b: sigmoid(_lead(b, a, y))),
    "logaddexp2": (
        lambda y, a, b: sigmoid(math.log(2) * _lead(a, b, y)),
        lambda y, a, b: sigmoid(math.log(2) * _lead(b, a, y)),
    ),
    "hypot": (lambda y, a, b: over(a, y), lambda y, a, b: over(b, y)),
    "copysign": (lambda y, a, b: np.sign(a) * np.sign(y), None),
    "heaviside": (None, lambda y, a, b: a == 0),
    "arctan2": (lambda y, a, b: _over_squares(b, a), lambda y, a, b: -_over_squares(a, b)),
    **dict.fromkeys(("absolute", "fabs"), (lambda y, x: np.sign(x),)),
    "exp": (lambda y, x: y,),
    "expm1": (lambda y, x: np.exp(x),),
    "sin": (lambda y, x: np.cos(x),),
    "tan": (lambda y, x: 1 + y * y,),
    "sinh": (lambda y, x: np.cosh(x),),
    "cosh": (lambda y, x: np.sinh(x),),
    "tanh": (lambda y, x: TANH_SLOPE(x),),
    "expit": (lambda y, x: SIGMOID_SLOPE(x),),
    "log_expit": (lambda y, x: sigmoid(-x),),
    "erfcx": (lambda y, x: _erfcx_slope(y, x),),
    "ndtr": (lambda y, x: np.exp(_log_normal_density(x)),),
    "ndtri": (lambda y, x: np.exp(-_log_normal_density(y)),),
    "gamma": (lambda y, x: y * _special().psi(x),),
    "gammaln": (lambda y, x: _special().psi(x),),
    "psi": (lambda y, x: _special().zeta(2, x),),
    "_zeta": (lambda *_: _refuse_zeta(), lambda y, s, x: -s * _special().zeta(s + 1, x)),
    "betaln": (lambda y, a, b: _BETA_SLOPE(a, b), lambda y, a, b: _BETA_SLOPE(b, a)),
    "entr": (lambda y, x: -1 - np.log(x),),
    "xlogy": (lambda y, a, b: np.log(b), lambda y, a, b: over(a, b)),
    "xlog1py": (lambda y, a, b: np.log1p(b), lambda y, a, b: over(a, 1 + b)),
    "rel_entr": (lambda y, a, b: _log_ratio(a, b) + 1, lambda y, a, b: -over(a, b)),
    "huber": (
        lambda y, delta, r: np.maximum(abs(r) - delta, 0),
        lambda y, delta, r: np.clip(r, -delta, delta),
    ),
    "floor_divide": (None, None),
    **dict.fromkeys(("sign", "floor", "ceil", "rint", "trunc"), (None,)),
}

# The same, for one over the derivative.
_RUNS: Rules = {
    "cbrt": (lambda y, x: 3 * y * y,),
    "log": (lambda y, x: x,),
    "log1p": (lambda y, x: 1 + x,),
    "arcsin": (lambda y, x: np.sqrt((1 - x) * (1 + x)),),
    "arctan": (lambda y, x: 1 + x * x,),
    "arcsinh": (lambda y, x: np.hypot(x, 1),),
    "arccosh": (lambda y, x: np.sqrt(x - 1) * np.sqrt(x + 1),),
    "arctanh": (lambda y, x: (1 - x) * (1 + x),),
    "logit": (lambda y, x: x * (1 - x),),
    "log_ndtr": (lambda y, x: math.sqrt(math.pi / 2) * _special().erfcx(-math.sqrt(0.5) * x),),
}


def _chained(step: Op, rule: Any) -> Any:
    return rule and (lambda g, *values: step(g, rule(*values)))


# Per ufunc and input, the gradient, from the upstream g too. A constant factor goes with g, which
# is often one number.
GRADIENTS: Rules = {
    **{
        name: tuple(_chained(step, rule) for rule in rules)
        for step, table in ((times, _SLOPES), (over, _RUNS))
        for name, rules in table.items()
    },
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "subtract": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "divide": (lambda g, y, a, b: over(g, b), lambda g, y, a, b: -times(over(g, b), y)),
    "remainder": (lambda g, y, a, b: g, lambda g, y, a, b: times(-g, a // b)),
    "power": (
        lambda g, y, a, b: times(times(g, b), a ** _lowered(b, a)),
        lambda g, y, a, b: times(g, y * np.log(np.where(a == 0, 1, a))),
    ),
    "maximum": (lambda g, y, a, b: _if_larger(g, a, b), lambda g, y, a, b: _if_larger(g, b, a)),
    "minimum": (lambda g, y, a, b: _if_larger(g, b, a), lambda g, y, a, b: _if_larger(g, a, b)),
    "negative": (lambda g, y, x: -g,),
    **dict.fromkeys(("positive", "conjugate"), (lambda g, y, x: g,)),
    **dict.fromkeys(("deg2rad", "radians"), (lambda g, y, x: np.deg2rad(g),)),
    **dict.fromkeys(("rad2deg", "degrees"), (lambda g, y, x: np.rad2deg(g),)),
    "square": (lambda g, y, x: times(2 * g, x),),
    "sqrt": (lambda g, y, x: over(0.5 * g, y),),
    "reciprocal": (lambda g, y, x: times(times(-g, y), y),),
    "exp2": (lambda g, y, x: times(math.log(2) * g, y),),
    "log2": (lambda g, y, x: over(g / math.log(2), x),),
    "log10": (lambda g, y, x: over(g / math.log(10), x),),
    "cos": (lambda g, y, x: times(-g, np.sin(x)),),
    "arccos": (lambda g, y, x: over(-g, np.sqrt((1 - x) * (1 + x))),),
    "erf": (lambda g, y, x: times(2 / math.sqrt(math.pi) * g, np.exp(-x * x)),),
    "erfc": (lambda g, y, x: times(-2 / math.sqrt(math.pi) * g, np.exp(-x * x)),),
}
GRADIENTS["float_power"] = GRADIENTS["power"]


def _special() -> Any:
    """Return scipy.special, which whoever called one of its ufuncs has imported."""
    return sys.modules["scipy.special"]


def _refuse_zeta() -> NoReturn:
    raise TypeError("zeta cannot be differentiated by its first argument")


def _lead(a: Expr, b: Expr, total: Expr) -> Any:
    """Return a - b, and -inf where both are -inf, which then get no gradient, as in logsumexp."""
    return a - np.where(total == -np.inf, 0, b)


def _lowered(b: Expr, a: Expr) -> Any:
    """Return the exponent b - 1, but not where the factor b would have to cancel 1 / 0."""
    given = b.inputs[0] if b.op.name == "astype" else b
    # Only a leaf is sure not to be differentiated by later. It then stays one number.
    return np.where((b == 0) & (a == 0) if given.inputs else b == 0, 1, b - 1)


def _over_squares(a: Expr, b: Expr) -> Any:
    """Return a / (a ** 2 + b ** 2)."""
    length = np.hypot(a, b)
    return over(over(a, length), length)


def _log_ratio(a: Expr, b: Expr) -> Any:
    return 2 * np.log(np.sqrt(a) / np.sqrt(b))  # a / b may be out of range


def _log_normal_density(x: Expr) -> Any:
    return -0.5 * (x * x + math.log(2 * math.pi))


def _erfcx_slope(y: Expr, x: Expr) -> Any:
    """The plain formula cancels for large x, where Laplace's continued fraction is short."""
    far, tail = np.where(x > 5, x, 5), 0
    for k in range(20, 0, -1):
        tail = k / 2 / (far + tail)
    return 2 * np.where(x > 5, -tail * y, x * y - 1 / math.sqrt(math.pi))


@np.errstate(all="ignore")
def _compute_beta_slope(a: Array, b: Array) -> Any:
    """Return psi(a) - psi(a + b). Where that cancels, take the difference term by term."""
    first = _special().psi(a)
    slope = np.asarray(first - _special().psi(a + b))
    close = abs(slope) < abs(first) / 64
    if close.any():
        close &= (a > 0) & (b >= 0)
        a, b = (np.broadcast_to(x, slope.shape)[close].astype(float) for x in (a, b))
        u = a + 16  # by the recurrence, to where Stirling's series is short
        growth = np.log1p(b / u)
        total = growth + sum(b / (a + k) / (a + k + b) for k in range(16))
        for n, divisor in (1, 2), (2, 12), (4, -120), (6, 252), (8, -240), (10, 132):
            total -= np.expm1(-n * growth) * u**-n / divisor
        slope[close] = -total
    return slope


def _beta_slope_pullback(inputs: Any, y: Expr, g: Expr, wanted: Any) -> list[Any]:
    own, shared = (_special().zeta(2, x) for x in (inputs[0], inputs[0] + inputs[1]))
    return [times(g, own - shared), times(-g, shared)]


_BETA_SLOPE: Op = Op(
    "betaln_slope",
    ("a", "b"),
    plain(lambda a, b: Spec(broadcast_shapes(a.shape, b.shape), a.dtype), _compute_beta_slope),
    _beta_slope_pullback,
)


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
    plain(
        lambda g, a, b: Spec(broadcast_shapes(g.shape, a.shape, b.shape), g.dtype),
        _compute_if_larger,
    ),
    lambda inputs, y, g, wanted: [_if_larger(g, *inputs[1:]), None, None],
    kind="elementwise",
    in_place=(0, 1, 2),
)
