"""Find the parts of a graph that are independent along an axis, and run them in blocks of rows."""

from .partition import in_blocks
from .regions import BLOCKS, Region

__all__ = ["BLOCKS", "Region", "in_blocks"]
