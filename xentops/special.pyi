# mypy: disable-error-code="overload-overlap"

from typing import Any, Literal, overload

from numpy.typing import ArrayLike

from . import _Lazy
from .core.arrays import Array
from .shape import Axis

# fmt: off
@overload
def softmax(x: _Lazy, axis: Axis = ...) -> _Lazy: ...
@overload
def softmax(x: ArrayLike, axis: Axis = ...) -> Array: ...

@overload
def log_softmax(x: _Lazy, axis: Axis = ...) -> _Lazy: ...
@overload
def log_softmax(x: ArrayLike, axis: Axis = ...) -> Array: ...

@overload
def logsumexp(a: _Lazy, axis: Axis = ..., b: ArrayLike | None = ..., keepdims: bool = ...,
    return_sign: Literal[False] = ...) -> _Lazy: ...
@overload
def logsumexp(a: ArrayLike, axis: Axis = ..., b: ArrayLike | None = ..., keepdims: bool = ...,
    return_sign: Literal[False] = ...) -> Array: ...
@overload
def logsumexp(a: _Lazy, axis: Axis = ..., b: ArrayLike | None = ..., keepdims: bool = ...,
    *, return_sign: Literal[True]) -> tuple[_Lazy, _Lazy]: ...
@overload
def logsumexp(a: ArrayLike, axis: Axis = ..., b: ArrayLike | None = ..., keepdims: bool = ...,
    *, return_sign: Literal[True]) -> tuple[Array, Array]: ...
@overload
def logsumexp(a: ArrayLike, axis: Axis = ..., b: ArrayLike | None = ..., keepdims: bool = ...,
    return_sign: bool = ...) -> Any: ...
