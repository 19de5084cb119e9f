"""The rest of NumPy's signatures. A handler names only the arguments that it acts on."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ..node.face import HANDLERS

# These concern only how an array is stored, which is for the plan to decide.
_STORAGE = {"copy", "device", "order", "overwrite_input", "subok"}


def _completed(function: Any, handler: Any) -> Callable[..., Any]:
    code = handler.__code__
    most = 64 if code.co_flags & inspect.CO_VARARGS else code.co_argcount
    own = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) <= most and (not kwargs or kwargs.keys() <= own):
            return handler(*args, **kwargs)
        try:
            parameters = inspect.signature(function).parameters
        except ValueError:  # an older NumPy does not describe its compiled functions
            return handler(*args, **kwargs)
        given = dict(zip(list(parameters)[most:], args[most:], strict=False), **kwargs)
        for name in given.keys() - own:
            default = parameters[name].default if name in parameters else inspect.Parameter.empty
            if given.pop(name) is not default and name not in _STORAGE:
                raise TypeError(f"{function.__name__}: lazy values do not support {name}=")
        return handler(*args[:most], **given)

    return call


def complete_signatures() -> None:
    """Let each handler take NumPy's other arguments at their defaults, or refuse them by name."""
    for function, handler in HANDLERS.items():
        passes_on = (
            handler.__code__.co_flags & inspect.CO_VARKEYWORDS
            if inspect.isfunction(handler)
            else True
        )
        if not (passes_on or isinstance(function, (str, np.ufunc))):
            HANDLERS[function] = _completed(function, handler)
