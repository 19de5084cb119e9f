"""The rewrite rules. Importing a module registers its rules, which are tried in that order."""

from . import (
    algebra,
    entropy,
    linear,
    log_products,
    logistic,
    loss,
    merging,
    products,
    segments,
    softmax,
)

from . import binary, divergence, probabilities  # isort: skip

__all__ = [
    "algebra",
    "entropy",
    "linear",
    "log_products",
    "logistic",
    "loss",
    "merging",
    "products",
    "segments",
    "softmax",
]
__all__ += ["binary", "divergence", "probabilities"]
