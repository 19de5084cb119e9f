"""Fast, accurate softmax, logsumexp and cross-entropy for NumPy."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from . import interop, special  # noqa: F401 (it registers the backends)
from .ops.entropy import entropy
from .ops.linear import linear_cross_entropy, linear_cross_entropy_and_grad
from .ops.logsumexp import logsumexp
from .ops.loss import cross_entropy, cross_entropy_and_grad
from .ops.sampling.bernoulli import bernoulli
from .ops.sampling.dropout import dropout, dropout_grad
from .ops.softmax import log_softmax, softmax
from .ops.softmax_grad import log_softmax_grad, softmax_grad
from .ops.windows.patches import col2im, im2col
from .ops.windows.pooling import avg_pool2d, avg_pool2d_grad, max_pool2d, max_pool2d_grad
from .runtime.settings import get_num_threads, set_num_threads, show_config
from .shape import ShapeError

if TYPE_CHECKING:
    from .graph import (
        Expr,
        custom_op,
        explain,
        function,
        grad,
        gradients,
        jit,
        lazy,
        placeholder,
        value_and_grad,
    )

__version__ = "0.2.0"

__all__ = [
    "Expr",
    "ShapeError",
    "avg_pool2d",
    "avg_pool2d_grad",
    "bernoulli",
    "col2im",
    "cross_entropy",
    "cross_entropy_and_grad",
    "custom_op",
    "dropout",
    "dropout_grad",
    "entropy",
    "explain",
    "function",
    "get_num_threads",
    "grad",
    "gradients",
    "im2col",
    "jit",
    "lazy",
    "linear_cross_entropy",
    "linear_cross_entropy_and_grad",
    "log_softmax",
    "log_softmax_grad",
    "logsumexp",
    "max_pool2d",
    "max_pool2d_grad",
    "placeholder",
    "set_num_threads",
    "show_config",
    "softmax",
    "softmax_grad",
    "special",
    "value_and_grad",
]


def _published(public: Any) -> Any:
    """Have pickles find a public name at the package's top level, wherever its code lies."""
    if not isinstance(public, type):
        public.__module__ = __name__
    return public


for _name in set(__all__) & set(globals()) - {"special"}:
    _published(globals()[_name])


if not TYPE_CHECKING:  # a checker that saw this would accept every misspelt name

    def __getattr__(name: str) -> Any:
        """Load the lazy layer on first use."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        graph = _import_module("xentops.graph")
        return globals().setdefault(name, _published(getattr(graph, name)))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
