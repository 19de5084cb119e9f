"""Fast, accurate softmax, logsumexp and cross-entropy for NumPy."""

from .shape import ShapeError

__version__ = "0.1.0"

__all__ = ["ShapeError"]
