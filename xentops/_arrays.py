"""Turn what users pass into arrays that the kernels can read."""

from __future__ import annotations

from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
_Error = TypeVar("_Error", bound=Exception)


def named_error(function: str, error: _Error) -> _Error:
    """Return `error` again, with the function's name in front."""
    return type(error)(f"{function}: {error}")


def is_masked(value: object) -> bool:
    """Recognise a masked array without importing numpy.ma."""
    return isinstance(value, np.ndarray) and hasattr(value, "_mask")


def as_array(name: str, value: Any) -> Array:
    """Convert the argument called `name`, without a copy where NumPy needs none."""
    if is_masked(value):
        raise TypeError(f"{name} is a masked array; fill it first, as in {name}.filled(0)")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
