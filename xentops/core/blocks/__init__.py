"""Programs that run in cache-sized blocks of rows, on all threads.

`program` records what happens to one row, `assembly` turns that into loops over a block for the
arrays' layout, `encoding` writes them down for the kernels, and `formulas` spells out the row ops.
"""

from .program import Place, Program, Value, apply
from .running import Runner

__all__ = ["Place", "Program", "Runner", "Value", "apply"]
