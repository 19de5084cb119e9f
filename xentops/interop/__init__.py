"""Other libraries' arrays, and stored data."""

from ..runtime.takeover import register
from . import format_1  # noqa: F401

register("lazy", "xentops.graph.backend", [("xentops", n) for n in ("Expr", "Number", "Symbolic")])
register("Dask", "xentops.interop.dask", [("dask", "Array"), ("dask_array", "Array")])
