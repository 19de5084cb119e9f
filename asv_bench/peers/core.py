"""The softmax family and cross-entropy beside SciPy, PyTorch, JAX and ONNX Runtime."""

from ..benchmarks.inputs import FUNCTIONS, SHAPES
from .harness import Case, main
from .libraries import LIBRARIES

__all__ = ["CASES", "LIBRARIES"]


def describe(shape, axis, dtype):
    return f"{dtype} {shape}" + (f" axis {axis}" if axis != len(shape) - 1 else "")


CASES = [
    Case(function, describe(shape, axis, dtype), {"shape": shape, "axis": axis, "dtype": dtype})
    for function in FUNCTIONS
    for dtype in ("float32", "float64")
    for shape, axis in SHAPES
]

if __name__ == "__main__":
    main(__spec__.name)
