"""Fast, accurate softmax, logsumexp and cross-entropy for NumPy."""

# ruff: noqa: F401 (what is imported here is public; __init__.pyi has its types)

from importlib import import_module as _import_module
from typing import Any as _Any

from . import interop, special  # interop registers the backends
from .ops.chains import chain_argmax, chain_logsumexp, chain_marginals
from .ops.entropy import entropy
from .ops.linear import linear_cross_entropy, linear_cross_entropy_and_grad
from .ops.log_products import logmatmulexp
from .ops.logsumexp import logsumexp
from .ops.loss import cross_entropy, cross_entropy_and_grad
from .ops.loss.binary import binary_cross_entropy, binary_cross_entropy_and_grad
from .ops.loss.divergence import kl_divergence, kl_divergence_and_grad
from .ops.prefixes import logcumsumexp
from .ops.sampling.bernoulli import bernoulli
from .ops.sampling.categorical import categorical
from .ops.sampling.dropout import dropout, dropout_grad
from .ops.sampling.top_k import log_softmax_top_k
from .ops.segments import segment_log_softmax, segment_logsumexp, segment_softmax
from .ops.softmax import log_softmax, softmax
from .ops.softmax_grad import log_softmax_grad, softmax_grad
from .ops.windows.patches import col2im, im2col
from .ops.windows.pooling import avg_pool2d, avg_pool2d_grad, max_pool2d, max_pool2d_grad
from .runtime.settings import get_num_threads, set_num_threads, show_config
from .shape import ShapeError

__version__ = "0.2.0"

_EAGER = [name for name, value in globals().items() if callable(value) and name[0] != "_"]
_LAZY = ["Expr", "custom_op", "explain", "function", "gradients", "lazy", "placeholder"]
_LAZY += ["grad", "jit", "value_and_grad"]
__all__ = sorted([*_EAGER, *_LAZY, "special"])


def _publish(name: str, public: _Any) -> _Any:
    """Have pickles find a public name at the package's top level, wherever its code lies."""
    if not isinstance(public, type):
        public.__module__ = __name__
    return globals().setdefault(name, public)


for _name in _EAGER:
    _publish(_name, globals()[_name])


def __getattr__(name: str) -> _Any:
    """Load the lazy layer on first use."""
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _publish(name, getattr(_import_module("xentops.graph"), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
