"""The lazy layer: tracing, gradients, rewrites, memory planning and execution."""

from .._op import Expr
from ..ops.custom import custom_op
from .autodiff import gradients
from .functions import function
from .gradient_functions import grad, value_and_grad
from .jit_function import jit
from .leaves import lazy, placeholder
from .report import explain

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
