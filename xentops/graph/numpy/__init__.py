"""The NumPy that losses and small models use, as ops on lazy values.

Importing this package registers its handlers with `Expr`. Only what needs its own loop or pullback
is an op; the rest is written in terms of those, which leaves the rewrites fewer spellings to know.
"""

from . import arranging, bins, einsum, keywords, linalg, ufunc_methods, window_views  # noqa: F401

keywords.complete_signatures()
