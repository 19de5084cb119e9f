"""The lazy layer: tracing, gradients, rewrites, memory planning and execution."""

from .autodiff import gradients
from .custom import custom_op
from .functions import function
from .leaves import lazy, placeholder
from .node.expr import Expr
from .report import explain
from .tracing.grad import grad, value_and_grad
from .tracing.jit import jit

# isort: split
from . import stored  # noqa: F401 (last, since it registers the named tuples of the rest)

__all__ = [
    "Expr",
    "custom_op",
    "explain",
    "function",
    "grad",
    "gradients",
    "jit",
    "lazy",
    "placeholder",
    "value_and_grad",
]
