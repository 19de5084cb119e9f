"""The rewrite rules. Importing a module registers its rules, which are tried in that order."""

from . import algebra, linear, logistic, loss, products, softmax
from .algebra import drop_variable
from .merging import merge_losses
from .pooling import share_pools

__all__ = [
    "algebra",
    "drop_variable",
    "linear",
    "logistic",
    "loss",
    "merge_losses",
    "products",
    "share_pools",
    "softmax",
]
