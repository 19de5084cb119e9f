"""The NumPy that losses and small models use, as ops on lazy values.

Importing this package registers its handlers with `Expr`. Only what needs its own loop or pullback
is an op; the rest is written in terms of those, which leaves the rewrites fewer spellings to know.
"""

from . import arranging, bins, einsum, keywords, linalg, ufunc_methods, window_views
from .elementwise import (
    ADD,
    ASTYPE,
    DIVIDE,
    EXP,
    LOG,
    MAXIMUM,
    MINIMUM,
    MULTIPLY,
    NEGATIVE,
    POWER,
    RECIPROCAL,
    SUBTRACT,
    WHERE,
)
from .indexing import ARRAY, INDEX, SCATTER_ADD, WRAP_INDEX
from .layout import ARANGE, BROADCAST_TO, RESHAPE, TRANSPOSE
from .products import DOT, MATMUL
from .reductions import ARGMAX, MAX, SUM

__all__ = [
    "ADD",
    "ARANGE",
    "ARGMAX",
    "ARRAY",
    "ASTYPE",
    "BROADCAST_TO",
    "DIVIDE",
    "DOT",
    "EXP",
    "INDEX",
    "LOG",
    "MATMUL",
    "MAX",
    "MAXIMUM",
    "MINIMUM",
    "MULTIPLY",
    "NEGATIVE",
    "POWER",
    "RECIPROCAL",
    "RESHAPE",
    "SCATTER_ADD",
    "SUBTRACT",
    "SUM",
    "TRANSPOSE",
    "WHERE",
    "WRAP_INDEX",
    "arranging",
    "bins",
    "einsum",
    "linalg",
    "ufunc_methods",
    "window_views",
]

keywords.complete_signatures()
