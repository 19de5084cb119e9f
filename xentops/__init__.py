"""Fast, accurate softmax, logsumexp and cross-entropy for NumPy."""

from importlib import import_module as _import_module

from . import _op, special
from ._runtime import get_num_threads, set_num_threads, show_config
from .ops.linear import linear_cross_entropy, linear_cross_entropy_and_grad
from .ops.logsumexp import logsumexp
from .ops.loss import cross_entropy, cross_entropy_and_grad
from .ops.softmax import log_softmax, log_softmax_grad, softmax, softmax_grad
from .shape import ShapeError

__version__ = "0.1.0"

_op.Op.on_dask = lambda *call: _import_module("xentops._dask").run(*call)

__all__ = [
    "ShapeError",
    "cross_entropy",
    "cross_entropy_and_grad",
    "get_num_threads",
    "linear_cross_entropy",
    "linear_cross_entropy_and_grad",
    "log_softmax",
    "log_softmax_grad",
    "logsumexp",
    "set_num_threads",
    "show_config",
    "softmax",
    "softmax_grad",
    "special",
]
