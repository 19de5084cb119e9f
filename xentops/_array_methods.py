"""The ndarray interface of a lazy value. Every method forwards to the handler of a function."""

from __future__ import annotations

import functools
import importlib
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

import numpy as np

from .shape import Shape, Size, element_count

_Function = TypeVar("_Function", bound=Callable[..., Any])

# True while a user's function runs on lazy values on behalf of jit or grad.
tracing: ContextVar[bool] = ContextVar("tracing", default=False)


class _Handlers(dict[Any, Callable[..., Any]]):
    def __missing__(self, function: Any) -> Callable[..., Any]:
        # An unpickled node, or one made from a named size, can come before the lazy layer loads.
        importlib.import_module("xentops.graph")
        if function not in self:
            raise unsupported(f"{function.__module__}.{function.__name__}")
        return self[function]


# Keyed by NumPy's functions, and by name for what NumPy has no function for.
HANDLERS = _Handlers()


def call_traced(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `f`, refusing to evaluate any lazy value meanwhile."""
    token = tracing.set(True)
    try:
        return f(*args, **kwargs)
    finally:
        tracing.reset(token)


def handles(*functions: Any) -> Callable[[_Function], _Function]:
    """Register the decorated function as what `functions` do to lazy values."""

    def register(handler: _Function) -> _Function:
        HANDLERS.update(dict.fromkeys(functions, handler))
        # Python's own error for an unsupported keyword then names what the user called.
        handler.__qualname__ = f"lazy {getattr(functions[0], '__name__', functions[0])}"
        return handler

    return register


def newer(module: Any, name: str) -> Any:
    """Return a function that NumPy 1 lacks, or there a key that is never looked up."""
    return getattr(module, name, name)


def _method(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: HANDLERS[function](*args, **kwargs)


def _operator(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda *operands: HANDLERS["operator"](ufunc, operands)


def _operators(ufunc: np.ufunc) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(ufunc), lambda right, left: HANDLERS["operator"](ufunc, (left, right))


def unsupported(name: str) -> TypeError:
    """Return the error for a piece of NumPy that lazy values do not take."""
    return TypeError(f"{name} is not supported on lazy values; wrap it with xentops.custom_op")


class ArrayMethods:
    """Operators, methods and NumPy's protocols for `Expr`."""

    __slots__ = ("dtype", "shape", "weak")
    __pandas_priority__ = 5000  # so that `series * expr` is ours to handle

    shape: Shape
    dtype: np.dtype[Any]
    weak: bool  # stands for a Python number

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Size:
        """The number of elements."""
        return element_count(self.shape)

    @property
    def T(self) -> Any:
        """The array with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Any:
        """The array with its last two axes swapped."""
        return self.swapaxes(-1, -2)

    @property
    def at(self) -> Any:
        """Indexed updates: ``x.at[index].add(y)`` and ``.set(y)`` return a new array."""
        return HANDLERS["at"](self)

    def eval(self, /, **values: Any) -> Any:
        """Compute the array, given the placeholders' values by name."""
        return HANDLERS["eval"](self, values)

    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__ = _operators(np.remainder)
    __pow__, __rpow__ = _operators(np.power)
    __matmul__, __rmatmul__ = _operators(np.matmul)
    __and__, __rand__ = _operators(np.bitwise_and)
    __or__, __ror__ = _operators(np.bitwise_or)
    __xor__, __rxor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__ = _operators(np.right_shift)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __neg__, __pos__ = _operator(np.negative), _operator(np.positive)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.invert)
    __hash__ = object.__hash__
    __getitem__ = _method("index")

    sum, mean, prod = _method(np.sum), _method(np.mean), _method(np.prod)
    var, std, cumsum = _method(np.var), _method(np.std), _method(np.cumsum)
    max, min, any, all = _method(np.max), _method(np.min), _method(np.any), _method(np.all)
    argmax, argmin, argsort = _method(np.argmax), _method(np.argmin), _method(np.argsort)
    round, cumprod, conj = _method(np.round), _method(np.cumprod), _operator(np.conjugate)
    real = property(_method(np.real))
    ravel, flatten, squeeze = _method(np.ravel), _method(np.ravel), _method(np.squeeze)
    swapaxes, take, repeat = _method(np.swapaxes), _method(np.take), _method(np.repeat)
    diagonal, trace = _method(np.diagonal), _method(np.trace)
    dot, clip, copy, astype = _method(np.dot), _method(np.clip), _method(np.copy), _method("astype")

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        """Return the same elements in another shape."""
        return HANDLERS[np.reshape](self, shape[0] if len(shape) == 1 else shape, order)

    def transpose(self, *axes: Any) -> Any:
        """Return the array with its axes permuted."""
        return HANDLERS[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            raise TypeError(
                f"{ufunc.__name__} cannot write a lazy value into an array; "
                "use its result instead, as in `a = a + b` for `a += b`"
            )
        if method not in ("__call__", "reduce", "accumulate", "outer"):
            raise unsupported(f"{ufunc.__name__}.{method}")
        return HANDLERS["ufunc" if method == "__call__" else method](ufunc, *inputs, **kwargs)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d lazy value")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError("a lazy value is immutable; write x = x.at[index].set(y) or .add(y)")

    def _value(self, caller: str, advice: str) -> Any:
        if tracing.get():
            raise TypeError(f"{caller} needs a value, but this one is being traced; {advice}")
        return self.eval()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        advice = (
            "whichever fits:\n"
            "- drop np.asarray or np.array, and join a list of lazy values with np.stack\n"
            "- take SciPy's softmax and logsumexp from xentops.special\n"
            "- for a NumPy array a, write xentops.lazy(a)[index] and a @ x\n"
            "- for a pandas object, use its to_numpy()\n"
            "- wrap other code, such as a sparse product, with xentops.custom_op"
        )
        return np.asarray(self._value("conversion to a NumPy array", advice), dtype)

    def __float__(self) -> float:
        return float(self._value("float()", "return it as it is, or close over a number"))

    def item(self) -> Any:
        """Compute the one element, as a Python number."""
        return self._value("item()", "return it as it is").item()

    def __format__(self, spec: str) -> str:
        advice = "return it, and print it outside"
        return format(self._value("formatting a number", advice), spec) if spec else repr(self)

    def __int__(self) -> int:
        return int(self._value("int()", "use .astype(int), or close over a number"))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "bool() of a lazy value is not known yet; choose with np.where. "
            "If this is np.arange of a named size, pass like= any lazy value"
        )

    def __index__(self) -> NoReturn:
        raise TypeError(
            "a lazy value cannot be a size, an axis or a Python index; "
            "take sizes from .shape, or close over the number"
        )


class _MissingAttribute(TypeError, AttributeError):
    """An ndarray attribute that lazy values lack; `hasattr` needs an AttributeError."""


def _refuse(name: str, _value: object) -> NoReturn:
    raise _MissingAttribute(*unsupported(f"ndarray.{name}").args)


# Properties, since a `__getattr__` would slow down every attribute of every node.
for _name in set(dir(np.ndarray)) - set(dir(ArrayMethods)):
    if not _name.startswith("_"):
        setattr(ArrayMethods, _name, property(functools.partial(_refuse, _name)))
