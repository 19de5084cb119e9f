"""A pickle names a function or class by its module, so that name has to outlive a move."""

import sys
from typing import Any

from .ops import softmax, softmax_grad
from .ops.loss import rules as loss_rules
from .ops.windows import options as window_options


def published(public: Any) -> Any:
    """Have pickles find a public function at the package's top level."""
    if not isinstance(public, type):
        public.__module__ = "xentops"
    return public


# Pickles of version 0.1.0 name these places; graph/functions.py has two more.
for _module in ("bernoulli", "dropout", "windows_patches", "windows_pooling"):
    sys.modules[f"xentops.ops.{_module}"] = sys.modules["xentops"]
sys.modules["xentops.ops.loss_rules"], sys.modules["xentops._windows"] = loss_rules, window_options
for _name in ("softmax_grad", "log_softmax_grad"):
    setattr(softmax, _name, getattr(softmax_grad, _name))
