"""What a function can read besides its arguments, so that `jit` notices when that changes.

The search starts at the function, and follows the variables that its code names, all items of
collections, and those attributes that any code found so far names. It reads no library's code, so
a function that reaches a library which is not known to be pure must run on every call.
"""

import builtins
import contextlib
import functools
import os
import pickle
import random
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from inspect import getattr_static
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from ...core.arrays import is_sparse
from ..node.bindings import MISSING, State, look_up, same_bits, same_items
from ..node.expr import holds_lazy
from ..node.snapshots import watched_copy
from .names import Use, merge, names_in

_ATOMS = {type(None), bool, int, float, complex, str, bytes, range, slice, np.ufunc, object}
_DESCRIPTORS = staticmethod, classmethod, property, functools.cached_property
_COLLECTIONS = list, set, deque, dict
_GENERATORS = np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random
# Libraries draw from this one without being given it.
_GLOBAL_GENERATOR = np.random.normal.__self__  # type: ignore[attr-defined]
# No result depends on the state of the first. The others' depend on arguments and attributes alone.
_INERT = {"xentops", "logging", "warnings", "typing", "re", "abc", "ml_dtypes"}
_PURE = {"numpy", "scipy", "math", "cmath", "operator", "_operator", "functools", "_functools"}
_PURE |= {"itertools", "collections", "types", "argparse", "dataclasses", "enum", "copy", "numbers"}
_PURE |= {"contextlib", "fractions", "builtins", "None", *_INERT}
_IMPURE = "numpy.random", "scipy.stats"
_IMPURE_NAMES = {"open", "input", "globals", "eval", "exec"}
_BY_ANY_NAME = {"getattr", "vars", "attrgetter", "asdict", "astuple", "__dict__"}
_NOT_IMPLICIT = {"__init__", "__post_init__", "__new__", "__del__", "__repr__", "__setstate__"}
_OPERATORS = {f"__{x}__" for x in ("call", "getattr", "getitem", "iter", "array", "add", "mul")}
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


@functools.cache
def _is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_named = module.partition(".")[0] in ("xentops", "None", *sys.builtin_module_names)
    is_installed = file.startswith(_STANDARD_LIBRARY) or re.search("(site|dist)-packages", file)
    return module != "__main__" and bool(is_named or is_installed)


def _is_pure(module: str) -> bool:
    return module.partition(".")[0] in _PURE and not module.startswith(_IMPURE)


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
        self._keys: dict[tuple[str, Any], Use] = {}
        self._package = str(getattr(f, "__module__", "")).partition(".")[0]
        self._seen: dict[int, Any] = {}
        self._objects: list[tuple[Any, dict[str, Use]]] = []
        self._pending = [_GLOBAL_GENERATOR, *others, f]
        self._keyed: list[tuple[dict[Any, Any], str, dict[Any, Use]]] = []
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for entry in self._objects:
                self._follow_attributes(*entry)
            for table, name, done in self._keyed:
                for (owner, key), use in self._keys.items():
                    if owner == name and done.get(key, 0) < use:
                        done[key] = use
                        self._bind(table, key, use)
        self.repeatable &= _IMPURE_NAMES.isdisjoint(self.variables)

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

    def _is_users(self, module: str) -> bool:
        package = module.partition(".")[0]
        return not _is_library(module) or (package == self._package and package not in _PURE)

    def _bind(self, holder: Any, name: str, use: Use, variable: str = "") -> None:
        value = look_up(holder, name)
        is_output = value is MISSING or type(value) in _ATOMS or isinstance(value, _COLLECTIONS)
        if use is Use.WRITTEN and is_output:
            self._written.bindings.append((holder, name, value))
            return _note_items(self._written, value)
        self.state.bindings.append((holder, name, value))
        if use is Use.KEYED and type(value) is dict:
            self._keyed.append((value, variable or name, {}))
        elif use is not Use.HELD:
            self._pending.append(value)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in _ATOMS or id(value) in self._seen or isinstance(value, (np.generic, np.dtype)):
            return
        self._seen[id(value)] = value
        is_code = callable(value) and hasattr(value, "__qualname__")
        module = str(getattr(value if is_code else kind, "__module__", None))
        if isinstance(value, _GENERATORS):
            self._generators.append((value, _generator_state(value)))
        elif kind is FunctionType:
            self._visit_function(value)
        elif kind in (MethodType, BuiltinFunctionType, MethodWrapperType) and not isinstance(
            owner := value.__self__, (ModuleType, type(None))
        ):
            function = None if isinstance(owner, _GENERATORS) else getattr(value, "__func__", None)
            self._pending += owner, function
        elif isinstance(value, (np.ndarray, bytearray, memoryview)):
            self.state.arrays.extend(watched_copy(array := np.asarray(value)))
            self._pending += array.flat if array.dtype == object else [getattr(value, "_mask", 0)]
        elif hasattr(kind, "equals") and hasattr(kind, "copy"):  # pandas and xarray
            self.state.tables.append((value, value.copy()))
        elif hasattr(kind, "__dlpack__") and hasattr(kind, "__array__"):  # PyTorch and JAX
            with contextlib.suppress(BufferError, RuntimeError, TypeError, ValueError):
                self._pending.append(np.from_dlpack(getattr(value, "data", value)))
        elif isinstance(value, functools.partial):
            self._pending += value.func, value.args, value.keywords
        elif isinstance(value, _DESCRIPTORS):
            self._pending += [getattr(value, name, None) for name in ("__func__", "fget", "func")]
        elif isinstance(value, (*_COLLECTIONS, tuple, frozenset)) and not is_sparse(value):
            _note_items(self.state, value)
            self._pending += [*value, *value.values()] if isinstance(value, dict) else value
            self._objects += [(value, {})] * (module != "builtins")
        elif self._is_users(module) or kind is ModuleType:
            self._objects.append((value, {}))
        elif is_code or module.partition(".")[0] in _INERT:
            self.repeatable &= _is_pure(module)
        elif _is_pure(module) and hasattr(value, "__dict__") and not isinstance(value, Iterator):
            self._objects.append((value, {}))
        else:
            is_numpys = module.startswith("numpy") and not isinstance(value, Iterator)
            self.repeatable &= is_numpys or kind.__name__ in ("lock", "RLock", "ellipsis")

    def _visit_function(self, f: FunctionType) -> None:
        module, cells = f.__globals__.get("__name__", ""), f.__closure__ or ()
        if module.partition(".")[0] in _INERT:
            self._pending += getattr(f, "traced_parts", ())
            return
        if not self._is_users(module):  # it may wrap the user's
            self.repeatable &= _is_pure(module)
            self._pending += [look_up(cell, "cell_contents") for cell in cells]
            return
        names, closure = names_in(f.__code__), dict(zip(f.__code__.co_freevars, cells, strict=True))
        merge(self._attributes, names.attributes)
        merge(self._keys, names.keys)
        self.variables.update(names.variables)
        self._bind(weakref.proxy(f), "__code__", Use.HELD)  # which reloading replaces
        for name, use in names.variables.items():
            if name in closure:
                self._bind(closure[name], "cell_contents", use, name)
            elif name.isidentifier() and (name in f.__globals__ or not hasattr(builtins, name)):
                self._bind(f.__globals__, name, use)
        imported = [part for name in names.imports for part in (name, name.partition(".")[0])]
        self._pending += *(f.__defaults__ or ()), f.__kwdefaults__, *map(sys.modules.get, imported)
        self._objects += [(f, {})] * bool(vars(f))

    def _follow_attributes(self, value: Any, done: dict[str, Use]) -> None:
        own, names = getattr(value, "__dict__", {}), self._attributes
        is_class, is_module = isinstance(value, type), type(value) is ModuleType
        if is_module and not self._is_users(value.__name__):
            self._pending += [own[name] for name in names.keys() - done.keys() if name in own]
            return done.update(names)
        bases = (value if is_class else type(value)).__mro__
        classes = [c for c in bases if self._is_users(c.__module__)]
        methods = [name for c in classes for name in vars(c) if name.startswith("__")]
        # A library's methods may read any attribute.
        libraries = {
            c.__module__ for c in bases if c not in classes and {*vars(c)} & {*names, *_OPERATORS}
        }
        libraries -= {"builtins", "enum", "typing"}
        self.repeatable &= all(map(_is_pure, libraries))
        if libraries or "__getattr__" in methods or _BY_ANY_NAME & {*names, *self.variables}:
            slots = [name for c in classes for name in vars(c).get("__slots__", ())]
            names = names | {x: Use.READ for x in (*own, *slots) if not x.startswith("__")}
        if not done and type(own) is dict:
            self.state.collections.append((own, tuple(own)))  # it may gain one that is looked for
        implicit = {name: Use.READ for name in methods if is_class or name not in _NOT_IMPLICIT}
        for name, use in (implicit | names | {"__wrapped__": Use.READ}).items():
            if done.get(name, 0) >= use:
                continue
            done[name], found = use, getattr_static(value, name, MISSING)
            is_code = hasattr(type(found), "__get__") and type(found) is not MemberDescriptorType
            if is_code and (is_class or name not in own):
                for c in classes:  # also those that `super` leads to
                    if type(method := vars(c).get(name)) is FunctionType:
                        self._bind(c, name, Use.READ)
                    elif isinstance(method, _DESCRIPTORS):
                        self._pending.append(method)
            elif found is MISSING and type(own) is dict:
                self._written.bindings.append((own, name, MISSING))
            elif found is not MISSING and name not in implicit:
                self._bind(value, name, use)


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
