"""Symbolic sizes, and the shape rules that eager and lazy calls share.

A size is an int or a `Symbolic`. The predicates `same_shape`, `broadcasts_to` and `at_least` answer
True unless they can prove otherwise. What they could not prove becomes a `Check` on the node being
built, and runs when the sizes are bound.

A symbolic size is an integer polynomial in names, in one normal form. What is not a polynomial (a
floor division, a maximum, a broadcast) becomes an *atom*, which it treats like another name.
"""

from __future__ import annotations

import copyreg
import enum
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np
from numpy.exceptions import AxisError

from .runtime.takeover import backend

Size: TypeAlias = "int | Symbolic"


_LONGEST_TEXT = 200


class _Atom:
    """A name, or `compute` applied to `args`. Its text identifies it."""

    __slots__ = ("args", "compute", "spelled_out", "text")

    def __init__(
        self, text: str, compute: Callable[..., Size] | None = None, args: tuple[Size, ...] = ()
    ) -> None:
        # Nesting can double the text at each level, so a long one goes by a digest.
        self.spelled_out = not compute or len(text) <= _LONGEST_TEXT
        if not self.spelled_out:
            import hashlib

            text = f"size_{hashlib.sha256(text.encode()).hexdigest()[:20]}"
        self.text, self.compute, self.args = text, compute, args

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: Any) -> bool:
        return self.text == other.text and self.compute is other.compute


_Monomial: TypeAlias = tuple[_Atom, ...]
_Term: TypeAlias = tuple[_Monomial, int]


def _arithmetic(
    function: Callable[[Any, Any], Any], on_sizes: Callable[[Size, Size], Size] | None = None
) -> tuple[Callable[[Symbolic, Any], Any], Callable[[Symbolic, Any], Any]]:
    """Make an operator and its reflection: a size with integers, else a lazy value."""

    def apply(size: Symbolic, other: Any, order: int) -> Any:
        if on_sizes and isinstance(other, (Symbolic, Integral)):
            return on_sizes(*(size, as_size(other))[::order])
        return function(*(backend("lazy").accept(size), other)[::order])

    return (lambda size, other: apply(size, other, 1), lambda size, other: apply(size, other, -1))


def _add(a: Size, b: Size) -> Size:
    return _polynomial([*_terms(a), *_terms(b)])


def _multiply(a: Size, b: Size) -> Size:
    return _polynomial(
        (tuple(sorted(m + n, key=lambda atom: atom.text)), c * d)
        for m, c in _terms(a)
        for n, d in _terms(b)
    )


def _floor_divide(a: Size, b: Size) -> Size:
    if isinstance(b, Symbolic):
        return _exact_quotient(a, b) or _atom(f"({_group(a)} // {_group(b)})", _floor_divide, a, b)
    if isinstance(a, int):
        return a // b
    if b < 0:
        return _floor_divide(-a, -b)
    whole = _polynomial((m, c // b) for m, c in a.terms)
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    inner, offset = _atom_plus_constant(rest)
    if inner and inner.compute is _floor_divide and isinstance(divisor := inner.args[1], int):
        return whole + _floor_divide(inner.args[0] + offset * divisor, divisor * b)
    return whole + _atom(f"({_group(rest)} // {b})", _floor_divide, rest, b)


class Symbolic:
    """A size that is known only once its names are bound.

    It takes ``+``, ``-``, ``*``, ``//`` and ``%`` with integers and other sizes. ``==`` tells
    whether two sizes are the same expression; ask `compare` whether they can differ. ``<`` and
    its kin answer only what can be proved. With a float or an array it acts as a lazy integer.
    """

    __slots__ = ("_text", "terms")
    __array_priority__ = 100  # NumPy's operators defer to ours

    def __init__(self, terms: tuple[_Term, ...]) -> None:
        self.terms = terms
        self._text = " + ".join(map(_term_text, terms)).replace("+ -", "- ")

    def __repr__(self) -> str:
        return self._text

    def __reduce__(self) -> Any:
        backend("lazy")  # registers how sizes are stored
        return copyreg.dispatch_table[Symbolic](self)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return self.terms == (((_Atom(other),), 1),)
        return isinstance(other, Symbolic) and self.terms == other.terms

    __add__, __radd__ = _arithmetic(operator.add, _add)
    __sub__, __rsub__ = _arithmetic(operator.sub, lambda a, b: _add(a, -b))
    __mul__, __rmul__ = _arithmetic(operator.mul, _multiply)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, _floor_divide)
    __mod__, __rmod__ = _arithmetic(operator.mod, lambda a, b: a - a // b * b)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __pow__, __rpow__ = _arithmetic(operator.pow)

    def __neg__(self) -> Size:
        return _multiply(self, -1)

    # NumPy's ufuncs call these on an object, as in np.sqrt(d) and np.log(n).
    def sqrt(self) -> Any:
        """Return the square root, as a lazy value."""
        return np.sqrt(backend("lazy").accept(self))

    def log(self) -> Any:
        """Return the logarithm, as a lazy value."""
        return np.log(backend("lazy").accept(self))

    def __ge__(self, other: Size) -> bool:
        low, high = bounds(self - other)
        if low < 0 <= high:
            raise TypeError(f"cannot order the sizes {self} and {other} until they are bound")
        return low >= 0

    def __gt__(self, other: Size) -> bool:
        return self >= other + 1

    def __le__(self, other: Size) -> bool:
        return not self > other

    def __lt__(self, other: Size) -> bool:
        return not self >= other

    def __index__(self) -> NoReturn:
        raise TypeError(
            f"the size {self} has no value until it is bound; to make an array from it, "
            "pass like= any lazy value, as in np.arange(n, like=x)"
        )


def as_size(size: Any) -> Size:
    """Return an integer, a name or a size as a size.

    >>> 2 * (xo.shape.as_size("n") + 1) - 2
    2*n
    """
    if isinstance(size, str):
        return Symbolic((((_Atom(size),), 1),))
    return size if isinstance(size, Symbolic) else operator.index(size)


def size_name(size: Size) -> str | None:
    """Return the name that `size` is, or None if it is a number or arithmetic."""
    atom, offset = _atom_plus_constant(size)
    return atom.text if atom and not atom.compute and not offset else None


class Comparison(enum.Enum):
    """What is known of two sizes."""

    EQUAL = "equal"
    UNEQUAL = "unequal"
    UNKNOWN = "unknown"


def compare(a: Size, b: Size) -> Comparison:
    """Tell whether two sizes are equal for every binding, for none, or neither is proved.

    >>> n = xo.shape.as_size("n")
    >>> [xo.shape.compare(n + n, size).value for size in (2 * n, 7, 8)]
    ['equal', 'unequal', 'unknown']
    """
    difference = a - b
    if isinstance(difference, int):
        return Comparison.UNEQUAL if difference else Comparison.EQUAL
    low, high = bounds(difference)
    step = math.gcd(*(c for m, c in difference.terms if m))
    if low > 0 or high < 0 or dict(difference.terms).get((), 0) % step:
        return Comparison.UNEQUAL
    return Comparison.UNKNOWN


def ceil_div(a: Size, b: Size) -> Size:
    """Divide by a positive `b`, rounding up."""
    return (a + b - 1) // b


def maximum(a: Size, b: Size) -> Size:
    """Return the larger size."""
    return b + _positive_part(a - b)


def minimum(a: Size, b: Size) -> Size:
    """Return the smaller size."""
    return a - _positive_part(a - b)


def wrap(position: Size, length: Size) -> Size:
    """Count a negative `position` from the end."""
    low, high = bounds(position)
    if low < 0 <= high:
        return _atom(f"wrap({position}, {length})", wrap, position, length)
    return position if low >= 0 else position + length


def broadcast_size(*sizes: Size) -> Size:
    """Return the length that `sizes` broadcast to, given that they do."""
    parts: set[Size] = set()
    for size in sizes:
        parts.update(broadcast_parts(size))
    ordered = sorted(parts - {1}, key=str)
    for size in ordered:
        if len(ordered) == 1 or compare(size, 1) is Comparison.UNEQUAL:
            return size
    if not ordered:
        return 1
    return _atom(f"broadcast({', '.join(map(str, ordered))})", broadcast_size, *ordered)


def broadcast_parts(size: Size) -> tuple[Size, ...]:
    """Return the sizes that `size` is the broadcast of, or itself alone."""
    atom, offset = _atom_plus_constant(size)
    return atom.args if atom and atom.compute is broadcast_size and not offset else (size,)


def substitute(value: Any, bound: Mapping[str, int], memo: dict[Any, Any] | None = None) -> Any:
    """Put numbers for the names in a size, or in nested tuples that hold sizes.

    Raises KeyError for a name that is not bound. Calls with the same `bound` may share a `memo`.
    """
    memo = {} if memo is None else memo
    if isinstance(value, tuple):
        items = [substitute(item, bound, memo) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if not isinstance(value, Symbolic):
        return value
    for atom in [atom for monomial, _ in value.terms for atom in monomial if atom not in memo]:
        args = substitute(atom.args, bound, memo)
        memo[atom] = atom.compute(*args) if atom.compute else bound[atom.text]
    return sum(c * math.prod(memo[atom] for atom in monomial) for monomial, c in value.terms)


def is_symbolic(value: object) -> bool:
    """Tell whether `value` is, or is a nested tuple that holds, a symbolic size."""
    return any(map(is_symbolic, value)) if isinstance(value, tuple) else type(value) is Symbolic


@lru_cache(maxsize=4096)
def bounds(size: Size) -> tuple[float, float]:
    """Return limits that `size` keeps to, whatever its names are bound to."""
    if isinstance(size, int):
        return size, size
    kinks = [(m[0], c) for m, c in size.terms if len(m) == 1 and m[0].compute is _positive_part]
    if 0 < len(kinks) <= 3 and kinks[0][0].spelled_out:  # each one doubles the work
        atom, coefficient = kinks[0]
        flat = size - _polynomial([((atom,), coefficient)])
        lows, highs = zip(bounds(flat), bounds(flat + coefficient * atom.args[0]), strict=True)
        pick = max if coefficient > 0 else min
        return pick(lows), pick(highs)
    low = high = 0.0
    for monomial, coefficient in size.terms:
        ends = [float(coefficient)]
        for atom in monomial:
            products = [a * b if a and b else 0 for a in ends for b in _atom_bounds(atom)]
            ends = [min(products), max(products)]
        low, high = low + ends[0], high + ends[-1]
    return low, high


def _atom_bounds(atom: _Atom) -> tuple[float, float]:
    signed = atom.compute in (_floor_divide, wrap) and any(bounds(a)[0] < 0 for a in atom.args)
    return -math.inf if signed else 0, math.inf


def _positive_part(size: Size) -> Size:
    """Return max(size, 0): the one atom behind every minimum and maximum."""
    low, high = bounds(size)
    if low >= 0 or high <= 0:
        return size if low >= 0 else 0
    if _terms(size)[0][1] < 0:
        return size + _positive_part(-size)
    inner, offset = _atom_plus_constant(size)
    if inner and inner.compute is _positive_part:
        return _positive_part(inner.args[0] + offset)
    return _atom(f"max({size}, 0)", _positive_part, size)


def _exact_quotient(a: Size, b: Symbolic) -> Symbolic | int | None:
    """Divide by a single term that divides every term of `a`; None if it is not one."""
    factors, divisor = Counter(b.terms[0][0]), b.terms[0][1]
    if len(b.terms) > 1 or any(c % divisor or factors - Counter(m) for m, c in _terms(a)):
        return None
    return _polynomial(
        (tuple((Counter(m) - factors).elements()), c // divisor) for m, c in _terms(a)
    )


def _terms(size: Size) -> tuple[_Term, ...]:
    return size.terms if isinstance(size, Symbolic) else (((), size),)


def _polynomial(terms: Iterable[_Term]) -> Size:
    total: dict[_Monomial, int] = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    kept = [term for term in total.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return total.get((), 0)
    kept.sort(key=lambda term: (-len(term[0]), [(bool(a.compute), a.text) for a in term[0]]))
    return Symbolic(tuple(kept))


def _atom(text: str, compute: Callable[..., Size], *args: Size) -> Symbolic:
    return Symbolic((((_Atom(text, compute, args),), 1),))


def _atom_plus_constant(size: Size) -> tuple[_Atom | None, int]:
    match _terms(size):
        case (((atom,), 1),):
            return atom, 0
        case (((atom,), 1), ((), constant)):
            return atom, constant
    return None, 0


def _group(size: Size) -> str:
    return f"({size})" if len(_terms(size)) > 1 or "*" in str(size) else str(size)


def _term_text(term: _Term) -> str:
    monomial, coefficient = term
    product = "*".join(atom.text for atom in monomial)
    if product and abs(coefficient) == 1:
        return product if coefficient > 0 else f"-{product}"
    return f"{coefficient}*{product}" if product else str(coefficient)


Shape: TypeAlias = tuple[Any, ...]  # of sizes; eager code knows that they are ints
Axis: TypeAlias = int | Sequence[int] | None


class ShapeError(ValueError):
    """Shapes that do not fit together."""


# Checks


class Check(NamedTuple):
    """A claim about two sizes: `a` "equals", "is at least" or "broadcasts to" `b`."""

    a: Size
    relation: str
    b: Size

    def __str__(self) -> str:
        return f"{self.a} {self.relation} {self.b}"

    def verdict(self) -> bool | None:
        """Return whether the claim holds, or None if that depends on the binding."""
        if self.relation == "is at least":
            low, high = bounds(self.a - self.b)
            return None if low < 0 <= high else low >= 0
        answers = {compare(self.a, self.b)}
        if self.relation == "broadcasts to":
            answers.add(compare(self.a, 1))
        if Comparison.EQUAL in answers:
            return True
        return None if Comparison.UNKNOWN in answers else False


# While a node is being built, the list that receives its checks.
pending_checks: ContextVar[list[Check] | None] = ContextVar("pending_checks", default=None)


def _assume(checks: Iterable[Check]) -> bool:
    """Tell whether all the claims may hold, and if so record those that are unproved."""
    verdicts = {check: check.verdict() for check in checks}
    if False in verdicts.values():
        return False
    if (pending := pending_checks.get()) is not None:
        pending.extend(check for check, verdict in verdicts.items() if verdict is None)
    return True


def same_shape(a: Shape, b: Shape) -> bool:
    """Tell whether two shapes can match."""
    if len(a) != len(b):
        return False
    return a == b or _assume(Check(m, "equals", n) for m, n in zip(a, b, strict=True))


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Tell whether `shape` can broadcast to `target` without changing it."""
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and _assume(
        Check(size, "broadcasts to", wanted) for size, wanted in pairs if size not in (1, wanted)
    )


def at_least(a: Size, b: Size) -> bool:
    """Tell whether `a` can be `b` or more."""
    return _assume([Check(a, "is at least", b)])


# Axes and broadcasting


def normalize_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """Return `axis` as sorted, non-negative axes; None means all of them."""
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    given = axis if isinstance(axis, (tuple, list)) else (axis,)
    if any(isinstance(a, bool) or not hasattr(a, "__index__") for a in given):
        raise TypeError(f"axis must be an int, a tuple of ints or None, got {axis!r}")
    axes = [operator.index(a) for a in given]
    for a in axes:
        if not -ndim <= a < ndim:
            raise AxisError(f"axis {a} is out of bounds for an array of {ndim} dimensions")
    if len({a % ndim for a in axes}) < len(axes):
        raise ValueError(f"axis {axis!r} names an axis twice; give each axis once")
    return tuple(sorted(a % ndim for a in axes))


def reduce_shape(shape: Shape, axes: Sequence[int], keepdims: bool = False) -> Shape:
    """Return `shape` without `axes`, or with them at length 1."""
    if keepdims:
        return tuple(1 if i in axes else size for i, size in enumerate(shape))
    return tuple(size for i, size in enumerate(shape) if i not in axes)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape that NumPy broadcasts `shapes` to."""
    if shapes and shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for i, size in enumerate(shape, len(result) - len(shape)):
            if result[i] == 1:
                result[i] = size
            elif size not in (1, result[i]):
                both = size, result[i]
                result[i] = broadcast_size(*both)
                if not broadcasts_to(both, (result[i], result[i])):
                    raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def pad_shape(shape: Shape, ndim: int) -> Shape:
    """Return `shape` with the leading ones that broadcasting to `ndim` axes gives it."""
    return (1,) * (ndim - len(shape)) + shape


# Reshaping and slicing


def as_shape(shape: Any) -> Shape:
    """Return a size, or a sequence of sizes, as a shape."""
    single = isinstance(shape, str) or not isinstance(shape, Iterable)
    return (as_size(shape),) if single else tuple(map(as_size, shape))


def element_count(shape: Iterable[Any]) -> Any:
    """Return the number of elements in an array of this shape."""
    return math.prod(shape)


def reshaped(shape: Shape, wanted: Shape) -> Shape:
    """Return `wanted` with its -1 worked out, if an array of `shape` can take it.

    >>> xo.shape.reshaped(xo.shape.as_shape(("n", 4, 6)), (-1, 8))
    (3*n, 8)
    """
    total, result = element_count(shape), wanted
    if wanted.count(-1) == 1:
        known = element_count(size for size in wanted if size != -1)
        if at_least(known, 1):
            result = tuple(total // known if size == -1 else size for size in wanted)
    if not all(at_least(n, 0) for n in result) or not same_shape(
        (element_count(result),), (total,)
    ):
        raise ShapeError(f"cannot reshape an array of shape {shape} into {wanted}")
    return result


class Slice(NamedTuple):
    """A slice that can be hashed, and whose ends may be symbolic."""

    start: Size | None = None
    stop: Size | None = None
    step: int = 1

    def length(self, size: Size) -> Size:
        """Return how many of `size` positions the slice picks.

        >>> xo.shape.Slice(1, None).length(xo.shape.as_size("n"))
        max(n - 1, 0)
        """
        if not is_symbolic((size, *self)):
            return len(range(size)[slice(*self)])
        start, stop, step = self
        if step < 0:  # the same count as going forwards through the reversed axis
            start, stop = (end if end is None else -1 - end for end in (start, stop))
        start, step = start or 0, abs(step)
        if type(start) is int and start >= 0 and (stop is None or (type(stop) is int and stop < 0)):
            span = size + (stop or 0) - start  # trimming both ends needs no clamping
        else:
            high = size if stop is None else minimum(wrap(stop, size), size)
            span = high - maximum(wrap(start, size), 0)
        return maximum(ceil_div(span, step), 0)


# Sliding windows


def window_count(
    size: Size,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    ceil_mode: bool = False,
) -> Size:
    """Return how many windows lie along an axis; below 1 if the window does not fit.

    Parameters
    ----------
    size : int or symbolic size
        The axis' length, without padding.
    kernel, stride, padding, dilation : int
        The window's taps, its step, the padding at each end and the taps' spacing.
    ceil_mode : bool
        Count a last window that hangs over the padding, unless it starts in it.

    Examples
    --------
    >>> from xentops.shape import window_count
    >>> window_count(5, 2, 2), window_count(5, 2, 2, ceil_mode=True)
    (2, 3)
    """
    # Where the last window may start, from the end of the axis. It does not depend on `size`.
    last_start = 2 * padding - (kernel - 1) * dilation - 1
    if ceil_mode:
        last_start = min(last_start + stride - 1, padding - 1)
    return (size + last_start) // stride + 1
