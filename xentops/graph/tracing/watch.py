"""What a function can read besides its arguments, so that `jit` notices when that changes.

The search starts at the function, and follows the variables that its code names, all items of
collections, and those attributes that any code found so far names. It reads no library's code.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import getattr_static
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from ..node.bindings import MISSING, State, look_up, same_bits, same_items
from ..node.expr import holds_lazy
from ..node.snapshots import watched_copy
from .names import Use, merge, names_in

_ATOMS = {type(None), bool, int, float, complex, str, bytes, range, np.ufunc, object}
_COLLECTIONS = list, set, deque, dict
_GENERATORS = np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random
# Libraries draw from this one without being given it.
_GLOBAL_GENERATOR = np.random.normal.__self__  # type: ignore[attr-defined]
# Their functions make a generator, perhaps from the system's entropy, or read a clock.
_UNREPEATABLE = "numpy.random", "random", "secrets", "uuid", "time", "datetime"
_BY_ANY_NAME = {"getattr", "vars", "attrgetter", "asdict", "astuple", "__dict__"}
_NOT_IMPLICIT = {"__init__", "__post_init__", "__new__", "__del__", "__repr__", "__setstate__"}
_LIBRARY_DEPTH = 3  # of objects inside a library's object
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


@functools.cache
def _source(module: str) -> str:
    """Tell whether a module is "standard", "installed", or the "user"'s own."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    if module.partition(".")[0] in ("xentops", "numpy", *sys.builtin_module_names):
        return "standard"
    if module != "__main__" and ("site-packages" in file or "dist-packages" in file):
        return "installed"
    return "standard" if module != "__main__" and file.startswith(_STANDARD_LIBRARY) else "user"


def _generator_state(generator: Any) -> bytes:
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))  # in half the time of the whole
    return os.urandom(8) if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


class Watch:
    """The state behind a function `f` and the `others` that it is given, before it runs."""

    def __init__(self, f: Callable[..., Any], others: Sequence[Any] = ()) -> None:
        self.state = State()
        self.variables: set[str] = set()  # all that the code names
        self._written = State()
        self.repeatable = True  # running it again would do the same, while the state holds
        self._generators: list[tuple[Any, bytes]] = []
        self._attributes: dict[str, Use] = {}
        self._package = str(getattr(f, "__module__", "")).partition(".")[0]
        self._seen: dict[int, Any] = {}
        self._objects: list[tuple[Any, int, dict[str, Use]]] = []
        self._pending = [(value, 0) for value in (_GLOBAL_GENERATOR, *others, f)]
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            for entry in self._objects:
                self._follow_attributes(*entry)

    def is_unchanged(self) -> bool:
        """Tell whether the function has neither drawn numbers nor changed what it reads."""
        drew = any(_generator_state(rng) != state for rng, state in self._generators)
        return not drew and self.state.holds()

    def has_written_to(self, arrays: Sequence[Any]) -> bool:
        """Tell whether the function has changed the memory of one of `arrays`."""
        pairs = [
            pair for pair in self.state.arrays for x in arrays if np.may_share_memory(pair[0], x)
        ]
        return not all(same_bits(*pair) for pair in pairs)

    def take_back_lazy_values(self) -> str | None:
        """Undo the function's writes of lazy values, and name a place that it wrote to."""
        place = None
        for state in self._written, self.state:
            for holder, name, old in state.bindings:
                if (new := look_up(holder, name)) is not old and holds_lazy([new]):
                    place = "a variable" if name == "cell_contents" else repr(name)
                    _rebind(holder, name, old)
            for (keys, old_keys), (items, old) in zip(
                [(None, ()), *state.collections], state.collections, strict=False
            ):
                if not same_items(items, old) and holds_lazy(items):
                    place = "a dict" if hasattr(items, "mapping") else f"a {type(items).__name__}"
                    _refill(keys if hasattr(items, "mapping") else items, old_keys, old)
        return place

    def _is_users(self, module: Any) -> bool:
        source = _source(str(module))
        return source == "user" or (
            source == "installed" and module.partition(".")[0] == self._package
        )

    def _bind(self, holder: Any, name: str, use: Use, depth: int = 0) -> None:
        value = look_up(holder, name)
        is_output = value is MISSING or type(value) in _ATOMS or isinstance(value, _COLLECTIONS)
        if use is Use.WRITTEN and is_output:
            self._written.bindings.append((holder, name, value))
            _note_items(self._written, value)
        elif value is not MISSING:
            self.state.bindings.append((holder, name, value))
            if use is not Use.HELD:
                self._pending.append((value, depth))

    def _visit(self, value: Any, depth: int) -> None:
        kind = type(value)
        if kind in _ATOMS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        parts: Any = ()
        if kind is FunctionType:
            parts = self._visit_function(value)
        elif isinstance(value, _GENERATORS):
            self._generators.append((value, _generator_state(value)))
        elif isinstance(value, (np.ndarray, bytearray, memoryview)) or hasattr(kind, "__dlpack__"):
            parts = self._visit_array(value)
        elif hasattr(kind, "equals") and hasattr(kind, "copy"):  # pandas and xarray
            self.state.tables.append((value, value.copy()))
        elif kind in (MethodType, BuiltinFunctionType) and isinstance(value.__self__, _GENERATORS):
            return self._visit(value.__self__, depth)
        elif kind in (MethodType, BuiltinFunctionType):
            owner = value.__self__
            parts = [getattr(value, "__func__", None), *[owner] * (type(owner) is not ModuleType)]
        elif isinstance(value, functools.partial):
            parts = value.func, value.args, value.keywords
        elif isinstance(value, (staticmethod, classmethod, property, functools.cached_property)):
            parts = [getattr(value, name, None) for name in ("__func__", "fget", "func")]
        elif isinstance(value, Iterator):
            self.repeatable &= getattr(value, "writable", bool)()  # unless it is a log file
        elif isinstance(value, (*_COLLECTIONS, tuple, frozenset)):
            _note_items(self.state, value)
            parts = [*value, *value.values()] if isinstance(value, dict) else value
        self._pending += [(part, depth) for part in parts if type(part) not in _ATOMS]

        module = str(getattr(value if callable(value) else kind, "__module__", ""))
        if callable(value) and not self._is_users(module):
            draws = module.startswith("numpy.random") or "rand" in getattr(value, "__name__", "")
            self.repeatable &= not (draws or module in _UNREPEATABLE)
        is_plain = kind in (*_COLLECTIONS, tuple, np.ndarray, MethodType, BuiltinFunctionType)
        is_table = hasattr(kind, "equals") or hasattr(kind, "__dlpack__")
        ours = kind.__module__.partition(".")[0] == "xentops"
        if not (is_plain or ours or (is_table and not isinstance(value, np.ndarray))):
            self._objects.append((value, depth, {}))

    def _visit_function(self, f: FunctionType) -> list[Any]:
        module, cells = f.__globals__.get("__name__", ""), f.__closure__ or ()
        if module.partition(".")[0] == "xentops":
            return list(getattr(f, "traced_parts", ()))
        if not self._is_users(module):  # it may wrap the user's
            return [x for cell in cells if callable(x := look_up(cell, "cell_contents"))]
        names, closure = names_in(f.__code__), dict(zip(f.__code__.co_freevars, cells, strict=True))
        merge(self._attributes, names.attributes)
        self.variables.update(names.variables)
        for name, use in names.variables.items():
            if name in closure:
                self._bind(closure[name], "cell_contents", use)
            else:
                self._bind(f.__globals__, name, use)
        imported = [part for name in names.imports for part in (name, name.partition(".")[0])]
        return [f.__defaults__, f.__kwdefaults__, *map(sys.modules.get, imported)]

    def _visit_array(self, value: Any) -> Any:
        if not isinstance(value, (np.ndarray, bytearray, memoryview)):
            with contextlib.suppress(BufferError, RuntimeError, TypeError, ValueError):
                self._pending.append((np.from_dlpack(getattr(value, "data", value)), 0))
            return ()
        array = np.asarray(value)
        self.state.arrays.extend(watched_copy(array))
        return array.flat if array.dtype == object else [getattr(value, "_mask", None)]

    def _follow_attributes(self, value: Any, depth: int, done: dict[str, Use]) -> None:
        kind, own = type(value), getattr(value, "__dict__", {})
        is_class, is_module = isinstance(value, type), isinstance(value, ModuleType)
        module = value.__name__ if is_module else (value if is_class else kind).__module__
        users, names = self._is_users(module), self._attributes
        classes = [c for c in (value if is_class else kind).__mro__ if self._is_users(c.__module__)]
        methods = [name for c in classes for name in vars(c) if name.startswith("__")]
        if not (is_class or is_module or kind is FunctionType):
            inherits = any(
                _source(c.__module__) == "installed" for c in kind.__mro__[len(classes) :]
            )
            unread = inherits or (not users and isinstance(value, (Mapping, Sequence)))
            depth += unread
            if depth > _LIBRARY_DEPTH:
                return
            if unread or "__getattr__" in methods or _BY_ANY_NAME & {*names, *self.variables}:
                slots = [name for c in classes for name in vars(c).get("__slots__", ())]
                names = dict.fromkeys([*own, *slots], Use.READ) | names
        elif is_module and users and "getattr" in self.variables:
            names = {name: Use.READ for name in own if not name.startswith("__")} | names
        implicit = {name: Use.READ for name in methods if is_class or name not in _NOT_IMPLICIT}
        for name, use in (implicit | names).items():
            if done.get(name, 0) >= use:
                continue
            done[name] = use
            found = own.get(name, MISSING) if is_module else getattr_static(value, name, MISSING)
            is_code = hasattr(type(found), "__get__") and type(found) is not MemberDescriptorType
            if is_module and not users:
                self._pending.append((found, _LIBRARY_DEPTH - 1))
            elif is_code and (is_class or name not in own):
                if classes and type(own) is dict and name not in implicit:
                    self.state.bindings.append((own, name, MISSING))  # as a cached property adds
                for c in classes:  # also those that `super` leads to
                    if type(method := vars(c).get(name)) is FunctionType:
                        self._bind(c, name, Use.READ)
                    self._pending.append((method, depth))
            elif name not in implicit and (found is not MISSING or (users and use is Use.WRITTEN)):
                self._bind(value, name, use, depth)


def _note_items(state: State, value: Any) -> None:
    if isinstance(value, _COLLECTIONS):
        views = (value, value.values()) if isinstance(value, dict) else (value,)
        state.collections.extend((view, tuple(view)) for view in views)


def _rebind(holder: Any, name: str, value: Any) -> None:
    if type(holder) is dict:
        holder.pop(name) if value is MISSING else holder.update({name: value})
    else:
        delattr(holder, name) if value is MISSING else setattr(holder, name, value)


def _refill(collection: Any, keys: tuple[Any, ...], items: tuple[Any, ...]) -> None:
    collection.clear()
    add = collection.update if isinstance(collection, (dict, set)) else collection.extend
    add(zip(keys, items, strict=True) if isinstance(collection, dict) else items)
