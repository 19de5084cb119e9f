"""Which line of the user's code a node comes from."""

import functools
import itertools
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...shape import ShapeError

_Function = TypeVar("_Function", bound=Callable[..., Any])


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
next_serial = itertools.count().__next__
_LIBRARIES = (
    __file__[: __file__.rindex(os.path.join("graph", "node"))],
    os.path.dirname(np.__file__) + os.sep,
)


class inheriting:
    """Within this context, new nodes take `origin` instead of the calling line."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._token = _inherited_origin.set(self._origin)

    def __exit__(self, *error: object) -> None:
        _inherited_origin.reset(self._token)


def isolated(function: _Function) -> _Function:
    """Run `function` in a context of its own, so that no interrupt can leave a variable set."""
    return functools.wraps(function)(lambda *args: copy_context().run(function, *args))  # type: ignore[return-value]


def is_library_code(code: Any) -> bool:
    """Tell whether a code object is xentops' or NumPy's."""
    return code.co_filename.startswith(_LIBRARIES)


def current_origin() -> Origin:
    """Find the innermost line outside xentops and NumPy."""
    if origin := _inherited_origin.get():
        return origin
    frame: Any = sys._getframe(2)
    while (file := frame.f_code.co_filename).startswith(_LIBRARIES) and frame.f_back:
        frame = frame.f_back
    return tuple.__new__(Origin, (next_serial(), file, frame.f_lineno))  # at half Origin()'s cost
