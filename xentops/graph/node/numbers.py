"""The numbers that `jit` is passed, while it traces.

Their arithmetic is Python's own. It is recorded on a tape and repeated on each call, so a plan does
not depend on their values. Where Python needs a value, the tape notes the answer that it gave, and
the plan serves only calls that give the same.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

NUMBER_TYPES = int, float, complex, np.number, np.bool_
# Besides ufuncs, these take numbers as operands. Other functions take them as options.
TAKE_OPERANDS = {np.where, np.clip, np.full_like, np.append, np.isclose, np.dot, np.select}
TAKE_OPERANDS |= {np.stack, np.hstack, np.nan_to_num}


class Tape:
    """A call's arguments, and the steps from them to the plan's parameters."""

    def __init__(self, arguments: Sequence[Any], placeholder: Callable[[Any], Any]) -> None:
        self.values = list(arguments)
        self.parameters: dict[int, Any] = {}  # a node, by the position of its value
        self._placeholder = placeholder
        self._steps: list[tuple[Callable[..., Any], tuple[int, ...], Any]] = []
        self._answers: dict[Any, Any] = {}

    def compute(self, function: Callable[..., Any], *operands: Any, ties: bool = False) -> Any:
        """Apply `function` now and on each later call, which must give the same if it `ties`."""
        positions = tuple([self._position(x) for x in operands])
        if (function, positions) not in self._answers:
            try:
                value = function(*[self.values[i] for i in positions])
            except (ArithmeticError, ValueError):  # which the caller may catch
                tied(operands)
                raise
            self._steps.append((function, positions, value if ties else type(value)))
            self._answers[function, positions] = value if ties else Number(self, len(self.values))
            self.values.append(value)
        return self._answers[function, positions]

    def _position(self, operand: Any) -> int:
        if type(operand) is Number and operand._tape is self:
            return operand._position
        value = tied(operand)
        return self.compute(lambda: value)._position

    def value(self, handle: Number) -> Any:
        """Return what a handle stands for in this call."""
        return self.values[handle._position]

    def parameter(self, handle: Number) -> Any:
        """Return the node that stands for a value."""
        if (position := handle._position) not in self.parameters:
            self.parameters[position] = self._placeholder(self.values[position])
        return self.parameters[position]

    def replayer(self) -> Callable[[Sequence[Any]], list[Any] | None]:
        """Return a function from a call's arguments to its parameters, or to None if it differs."""
        steps, positions, asarray = tuple(self._steps), tuple(self.parameters), np.asarray

        def replay(arguments: Sequence[Any]) -> list[Any] | None:
            values = [*arguments]
            for function, operands, expected in steps:
                try:
                    value = function(*map(values.__getitem__, operands))
                except (ArithmeticError, TypeError, ValueError):
                    return None
                if type(value) is not expected and (type(expected) is type or value != expected):
                    return None
                values.append(value)
            return [asarray(values[i]) for i in positions]

        return replay


def _exactly(value: Any) -> Any:
    return value if type(value) is int else np.asarray(value).tobytes()  # tells -0.0 from 0.0


def _fits_int64(value: int) -> bool:
    return -(2**63) <= value < 2**63


def tied(x: Any) -> Any:
    """Return `x` with the values of the numbers that it nests, tying the plan to them."""
    kind = type(x)
    if kind is Number:
        answer(_exactly, x)
        return x._tape.value(x)
    if kind in (tuple, list):
        return kind(map(tied, x))
    return {key: tied(value) for key, value in x.items()} if kind is dict else x


def answer(question: Callable[..., Any], *operands: Any) -> Any:
    """Return ``question(*operands)``, tying the plan to that answer if any is on a tape."""
    tapes = [x._tape for x in operands if type(x) is Number]
    return tapes[0].compute(question, *operands, ties=True) if tapes else question(*operands)


def as_operand(x: Any) -> Any:
    """Return a traced number as a node, unless it is too large for one, and all else as it is."""
    if type(x) is not Number:
        return x
    if x.__class__ is int and not answer(_fits_int64, x):
        return tied(x)
    return x._tape.parameter(x)


def _binary(function: Any, order: int = 1, ties: bool = False) -> Callable[..., Any]:
    def method(self: Number, other: Any, *modulus: Any) -> Any:
        if isinstance(other, NUMBER_TYPES):
            return self._tape.compute(function, *(self, other)[::order], *modulus, ties=ties)
        if hasattr(other, "eval") and hasattr(other, "spec"):
            return NotImplemented  # a lazy value's own operator takes the number
        this = as_operand(self) if type(other) is np.ndarray else tied(self)
        return function(*(this, other)[::order])

    return method


def _unary(function: Any, ties: bool = False) -> Callable[..., Any]:
    return lambda self, *options: self._tape.compute(function, self, *options, ties=ties)


def _of_value(function: Any) -> Callable[..., Any]:
    return lambda self, *args: function(tied(self), *args)


class Number:
    """Stands for a Python number or a NumPy scalar. It cannot be a subclass of theirs, since C code
    would then read its value unseen."""

    __slots__ = ("_position", "_tape")
    __pandas_priority__ = 5000
    answer = staticmethod(answer)

    def __init__(self, tape: Tape, position: int) -> None:
        self._tape, self._position = tape, position

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self._tape.value(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # NumPy's protocols would lead to the value's memory
            raise AttributeError(name)
        found = getattr(self._tape.value(self), name)
        if name not in ("dtype", "shape", "ndim", "size"):
            tied(self)
        return found

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(tied(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.nout != 1:
            return getattr(ufunc, method)(*tied(inputs), **tied(options))
        # An exponential joins the graph, where rewrites keep it from overflowing.
        if ufunc is not np.exp and all(np.isscalar(x) for x in inputs):
            return self._tape.compute(ufunc, *inputs)
        return ufunc(*map(as_operand, inputs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in TAKE_OPERANDS:
            return function(*tied(args), **tied(kwargs))
        args = [type(x)(map(as_operand, x)) if type(x) in (list, tuple) else x for x in args]
        return function(*map(as_operand, args), **{k: as_operand(v) for k, v in kwargs.items()})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__class__, (tied(self),)

    __bool__, __hash__ = _unary(bool, ties=True), _of_value(hash)
    __int__, __index__ = _unary(int, ties=True), _unary(operator.index, ties=True)
    __float__, __complex__ = _of_value(float), _of_value(complex)
    __repr__, __str__, __format__ = _of_value(repr), _of_value(str), _of_value(format)
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__, __round__ = _unary(abs), _unary(operator.invert), _unary(round)
    __floor__, __ceil__, __trunc__ = _unary(math.floor), _unary(math.ceil), _unary(math.trunc)
    __pow__, __rpow__ = _binary(pow), _binary(pow, -1)
    __divmod__, __rdivmod__ = _binary(divmod, ties=True), _binary(divmod, -1, ties=True)


for _name in "add sub mul truediv floordiv mod and or xor lshift rshift".split():  # noqa: SIM905
    setattr(Number, f"__{_name}__", _binary(getattr(operator, f"__{_name}__")))
    setattr(Number, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), -1))
for _name in "lt", "le", "gt", "ge", "eq", "ne":
    setattr(Number, f"__{_name}__", _binary(getattr(operator, _name), ties=True))
