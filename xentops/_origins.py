"""Which line of the user's code a node comes from."""

from __future__ import annotations

import itertools
import os
import sys
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from .shape import ShapeError


class Origin(NamedTuple):
    """The line of the user's code that a node comes from."""

    serial: int  # rises in the order in which the user built the nodes
    file: str
    line: int

    def blame(self, error: BaseException) -> None:
        """Add this line to `error`."""
        import linecache

        where = f'File "{self.file}", line {self.line}'
        where += f": {code}" if (code := linecache.getline(self.file, self.line).strip()) else ""
        if type(error) in (ShapeError, ValueError, TypeError, IndexError) and len(error.args) == 1:
            error.args = (f"{error.args[0]}\n  {where}",)
        else:
            error.add_note(where)


NOWHERE = Origin(-1, "", 0)  # of a leaf that no error can be about
_inherited_origin: ContextVar[Origin | None] = ContextVar("inherited_origin", default=None)
_serials = itertools.count()
_LIBRARIES = (os.path.dirname(__file__) + os.sep, os.path.dirname(np.__file__) + os.sep)


class inheriting:
    """Within this context, new nodes take `origin` instead of the calling line."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._token = _inherited_origin.set(self._origin)

    def __exit__(self, *error: object) -> None:
        _inherited_origin.reset(self._token)


def current_origin() -> Origin:
    """Find the innermost line outside xentops and NumPy."""
    if origin := _inherited_origin.get():
        return origin
    frame: Any = sys._getframe(2)
    while (file := frame.f_code.co_filename).startswith(_LIBRARIES) and frame.f_back:
        frame = frame.f_back
    return tuple.__new__(Origin, (next(_serials), file, frame.f_lineno))  # at half Origin()'s cost
