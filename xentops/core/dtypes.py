"""Which dtypes the ops take, compute in and return."""

from typing import Any, TypeAlias

import numpy as np

from ..runtime.settings import KERNELS

DType: TypeAlias = np.dtype[Any]

BOOL = np.dtype(np.bool_)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


def is_real(dtype: DType) -> bool:
    """Tell whether the kernels can read this dtype."""
    return dtype.kind in "biu" or dtype.char in "efd" or dtype.name == "bfloat16"


def object_hint(name: str, dtype: DType) -> str:
    """Return the end of an error about an array of objects, which may well be numbers."""
    return f" (if it holds numbers, pass np.asarray({name}, float))" if dtype.kind == "O" else ""


def result_dtype(name: str, dtype: DType, *, numpy_path: bool = False) -> DType:
    """Return the dtype of results for the main input `name`."""
    if dtype.kind in "biu":
        return FLOAT64
    if is_real(dtype) or (numpy_path and dtype.kind in "fc"):
        return dtype if dtype.isnative else dtype.newbyteorder("=")
    raise TypeError(
        f"{name} has dtype {dtype}; it must hold float16, bfloat16, float32, float64, "
        f"{'longdouble, complex, ' * numpy_path}integer or bool values" + object_hint(name, dtype)
    )


def compute_dtype(dtype: DType) -> DType:
    """Return the dtype that results of this dtype are computed in."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def kernels_for(dtype: DType) -> Any:
    """Return the kernels for results of this dtype; None means the NumPy path."""
    return KERNELS[compute_dtype(dtype).name] if is_real(dtype) else None


def is_floating(dtype: DType) -> bool:
    """Tell whether values of this dtype can have a gradient."""
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name == "bfloat16")
