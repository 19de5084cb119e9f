"""The ndarray interface of a lazy value. Every method forwards to the handler of a function."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context
from typing import Any, NoReturn, Protocol, TypeVar

import numpy as np

from ...runtime.takeover import tracing
from ...shape import Shape, ShapeError, Size, broadcasts_to, element_count
from .origins import is_library_code

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Self = TypeVar("_Self")


class _Method(Protocol):
    """To a type checker, a method that returns its own class."""

    def __get__(self, value: _Self, owner: Any, /) -> Callable[..., _Self]: ...


class Memory:
    """Shared by the lazy values that would be views of one array."""

    __slots__ = ("is_argument", "overwritten_in")

    def __init__(self, is_argument: bool = False) -> None:
        self.is_argument = is_argument
        self.overwritten_in: Tracer | None = None


class Tracer:
    """Carries out NumPy's calls on lazy values. `Trace` does so for a user's function."""

    has_numbers = False
    refusal = ""  # why the user's code could not have a value
    repeatable = True  # running the function again would give the same graph

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return HANDLERS[function](*args, **kwargs)

    def call_ufunc(
        self, ufunc: np.ufunc, apply: Callable[..., Any], operands: Sequence[Any]
    ) -> Any:
        return apply(*operands)

    def overwrite(self, target: Any) -> None:
        """Take note of an in-place operator."""


_DIRECT = Tracer()


_PLAIN = {np.ndarray, float, int, np.float64, np.float32}


class _Handlers(dict[Any, Callable[..., Any]]):
    def __missing__(self, function: Any) -> NoReturn:
        raise unsupported(f"{function.__module__}.{function.__name__}")


# Keyed by NumPy's functions, and by name for what NumPy has no function for.
HANDLERS = _Handlers(to_numpy=lambda x: x)


def call_traced(
    f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], tracer: Tracer = _DIRECT
) -> Any:
    """Call `f`, refusing to evaluate any lazy value meanwhile."""
    context = copy_context()  # a `finally` that resets the variable could be interrupted
    context.run(tracing.set, tracer)
    return context.run(f, *args, **kwargs)


def dispatch(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call the handler of one of NumPy's functions."""
    return (tracing.get() or _DIRECT).call(function, args, kwargs)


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


def _is_scipy_sparse(frame: Any) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("scipy.sparse._")


def _method(function: Any) -> _Method:
    return lambda *args, **kwargs: dispatch(function, args, kwargs)


def _are_plain(operands: Sequence[Any]) -> bool:
    for x in operands:
        if type(x) not in _PLAIN and (not isinstance(x, ArrayMethods) or x.container):
            return False
    return True


def _operator(ufunc: np.ufunc) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        return HANDLERS["operator"](ufunc, operands)

    def method(*operands: Any) -> Any:
        if _are_plain(operands):
            return HANDLERS["operator"](ufunc, operands)
        other = operands[-1]
        if getattr(type(other), "__array_ufunc__", True) is None:
            return NotImplemented
        if ufunc in (np.equal, np.not_equal) and (other is None or type(other) in (str, bytes)):
            return np.full_like(operands[0], ufunc is np.not_equal, bool)
        return (tracing.get() or _DIRECT).call_ufunc(ufunc, apply, operands)

    return method


def _operators(ufunc: np.ufunc) -> tuple[_Method, ...]:
    """Return an operator, its reflection and its in-place form."""
    method = _operator(ufunc)

    def in_place(target: Any, other: Any) -> Any:
        result = method(target, other)
        if result is NotImplemented or not (target.ndim or target.memory):
            return result  # a scalar is only rebound
        if not broadcasts_to(result.shape, target.shape):
            raise ShapeError(
                f"{ufunc.__name__}: a result of shape {result.shape} cannot be written in place "
                f"to shape {target.shape}; to broadcast, write `a = a + b` for `a += b`"
            )
        if result.spec != target.spec:
            result = np.broadcast_to(result, target.shape).astype(target.dtype, casting="same_kind")
        result.container, result.memory = target.container, Memory()
        (tracing.get() or _DIRECT).overwrite(target)
        return result

    return method, lambda right, left: method(left, right), in_place


def _refusal(message: str, depth: int) -> TypeError:
    """Return an error, and note it if it goes to the user's code. Libraries try things out."""
    code, tracer = sys._getframe(depth).f_code, tracing.get()
    if (
        tracer not in (None, _DIRECT)
        and not is_library_code(code)
        and "-packages" not in code.co_filename
    ):
        tracer.refusal = message
    return TypeError(message)


def unsupported(name: str) -> TypeError:
    """Return the error for a piece of NumPy that lazy values do not take."""
    return TypeError(f"{name} is not supported on lazy values; wrap it with xentops.custom_op")


class ArrayMethods:
    """Operators, methods and NumPy's protocols for `Expr`."""

    __slots__ = ("container", "dtype", "memory", "shape", "weak")
    __pandas_priority__ = 5000  # so that `series * expr` is ours to handle

    shape: Shape
    dtype: np.dtype[Any]
    weak: bool  # stands for a Python number
    memory: Memory | None  # None if it is a scalar, or no other value is known to share it
    container: Any  # what it would be in the plain function, if not NumPy's

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Let `isinstance` in a traced function answer as it does in the plain one."""
        frame: Any = sys._getframe(1)
        while frame.f_code.co_name in ("__instancecheck__", "isscalar"):
            frame = frame.f_back
        if not tracing.get() or is_library_code(frame.f_code) or _is_scipy_sparse(frame):
            return type(self)
        if self.container or self.shape or self.memory:
            return self.container.kind if self.container else np.ndarray
        return type(self.dtype.type().item()) if self.weak else self.dtype.type

    def __hash__(self) -> int:
        # Looking a traced number up in a dict would quietly find nothing.
        if not self.shape and tracing.get() and not is_library_code(sys._getframe(1).f_code):
            raise TypeError("a traced value cannot be a key; index a lazy array with it instead")
        return id(self) >> 4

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

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __neg__, __pos__ = _operator(np.negative), _operator(np.positive)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.invert)
    __getitem__ = _method("index")

    sum, mean, prod = _method(np.sum), _method(np.mean), _method(np.prod)
    var, std, cumsum = _method(np.var), _method(np.std), _method(np.cumsum)
    max, min, any, all = _method(np.max), _method(np.min), _method(np.any), _method(np.all)
    argmax, argmin, argsort = _method(np.argmax), _method(np.argmin), _method(np.argsort)
    round, cumprod = _method(np.round), _method(np.cumprod)
    real = property(lambda self: dispatch(np.real, (self,), {}))
    ravel, squeeze = _method(np.ravel), _method(np.squeeze)
    swapaxes, take, repeat = _method(np.swapaxes), _method(np.take), _method(np.repeat)
    diagonal, trace = _method(np.diagonal), _method(np.trace)
    clip, copy, astype = _method(np.clip), _method(np.copy), _method("astype")

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        """Return the same elements in another shape."""
        return dispatch(np.reshape, (self, shape[0] if len(shape) == 1 else shape, order), {})

    def dot(self, b: Any, out: None = None) -> Any:
        """Return the dot product."""
        return self @ b if self.container else dispatch(np.dot, (self, b, out), {})

    def conj(self) -> Any:
        """Return the complex conjugate, which for a real array is that array."""
        return np.conjugate(self) if self.dtype.kind == "c" else self

    def flatten(self, order: str = "C") -> Any:
        """Return a copy with one axis."""
        return self.ravel(order).copy()

    def to_numpy(self) -> Any:
        """Return what stands for a pandas object as a plain lazy array."""
        return dispatch("to_numpy", (self,), {})

    values = property(to_numpy)

    def transpose(self, *axes: Any) -> Any:
        """Return the array with its axes permuted."""
        return dispatch(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            raise TypeError(
                f"{ufunc.__name__} cannot write a lazy value into an array; "
                "use its result instead, as in `a = a + b` for `a += b`"
            )
        if method not in ("__call__", "reduce", "reduceat", "accumulate", "outer"):
            raise unsupported(f"{ufunc.__name__}.{method}")
        if method != "__call__":
            return dispatch(method, (ufunc, *inputs), kwargs)
        if _are_plain(inputs):
            return HANDLERS["ufunc"](ufunc, *inputs, **kwargs)
        apply = functools.partial(HANDLERS["ufunc"], ufunc, **kwargs)
        return (tracing.get() or _DIRECT).call_ufunc(ufunc, apply, inputs)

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
            raise _refusal(f"{caller} needs a value, but this one is being traced; {advice}", 3)
        return self.eval()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if _is_scipy_sparse(frame := sys._getframe(1)) and "mul_dispatch" in frame.f_code.co_name:
            return np.array(None)  # only for such an operand does SciPy leave `@` to us
        advice = (
            "whichever fits:\n"
            "- drop np.asarray or np.array, and join a list of lazy values with np.stack\n"
            "- take SciPy's softmax and logsumexp from xentops.special\n"
            "- for a NumPy array a, write xentops.lazy(a)[index] and a @ x\n"
            "- for a pandas object, use its to_numpy()\n"
            "- wrap other code with xentops.custom_op"
        )
        return np.asarray(self._value("conversion to a NumPy array", advice), dtype)

    def __float__(self) -> float:
        return float(self._value("float()", "return it as it is"))

    def item(self) -> Any:
        """Compute the one element, as a Python number."""
        return self._value("item()", "return it as it is").item()

    def __format__(self, spec: str) -> str:
        advice = "return it, and print it outside"
        return format(self._value("formatting a number", advice), spec) if spec else repr(self)

    def __int__(self) -> int:
        return int(self._value("int()", "use .astype(int)"))

    def __bool__(self) -> NoReturn:
        raise _refusal(
            "bool() of a lazy value is not known yet; choose with np.where. "
            "If this is np.arange of a named size, pass like= any lazy value",
            2,
        )

    def __index__(self) -> NoReturn:
        raise TypeError(
            "a lazy value cannot be a size, an axis or a Python index; "
            "take sizes from .shape, or pass a Python int"
        )


class _MissingAttribute(TypeError, AttributeError):
    """An ndarray attribute that lazy values lack; `hasattr` needs an AttributeError."""


def _refuse(name: str, value: Any) -> NoReturn:
    if value.dtype == object:
        raise _MissingAttribute(
            f"a Generator that jit is passed serves only xentops' draws; for {name}, close over it"
        )
    raise _MissingAttribute(*unsupported(f"ndarray.{name}").args)


# Properties, since a `__getattr__` would slow down every attribute of every node.
for _name in {*dir(np.ndarray), *dir(np.random.Generator)} - set(dir(ArrayMethods)):
    if not _name.startswith("_"):
        setattr(ArrayMethods, _name, property(functools.partial(_refuse, _name)))
