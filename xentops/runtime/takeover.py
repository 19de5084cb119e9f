"""How a value that is no NumPy array takes over a call, as with NumPy's `__array_function__`.

The package's top floor registers each backend, so that the floors below know none of them.
"""

from collections.abc import Collection, Sequence
from contextvars import ContextVar
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, Protocol


class Backend(Protocol):
    """A module that carries out ops on its own kind of array."""

    NAME: str

    def accept(self, value: Any, name: str = "") -> Any:
        """Return a value of one of its classes, or a list that holds one, as its own array."""

    def run(self, op: Any, inputs: Sequence[Any], params: dict[str, Any]) -> Any:
        """Return an op's results."""


# Set while code runs on lazy values on behalf of jit or grad, which then have no numbers.
tracing: ContextVar[Any] = ContextVar("tracing", default=None)
# By name, in order of precedence: the module, and its classes as (package, name).
_registered: dict[str, tuple[str, Collection[tuple[str, str]]]] = {}


def register(name: str, module: str, classes: Collection[tuple[str, str]]) -> None:
    """Have `module`, which is imported on first use, take over calls on these classes."""
    _registered[name] = module, classes


@cache
def backend(name: str) -> Backend:
    """Return a registered backend."""
    return import_module(_registered[name][0])


@lru_cache(maxsize=256)
def class_names(kind: type) -> frozenset[tuple[str, str]]:
    """Name a class and its bases, so that another package's can be told without importing it."""
    return frozenset((cls.__module__.partition(".")[0], cls.__name__) for cls in kind.__mro__)


@lru_cache(maxsize=256)
def _backend_of(kinds: tuple[type, ...]) -> Backend | None:
    names = frozenset().union(*map(class_names, kinds))
    return next((backend(name) for name, own in _registered.items() if names & {*own[1]}), None)


def backend_of(*values: Any) -> Backend | None:
    """Return the backend that takes over a call on these values, if any."""
    return _backend_of(tuple(map(type, values)))
