"""An array counts with the numbers it held when lazy code met it, as it would in NumPy."""

import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import xentops as xo

from .helpers import assert_same, normal

LARGE = 100_000
VIEWS = {
    "itself": lambda a: a,
    "reversed": lambda a: a[::-1],
    "strided": lambda a: a[1::2],
    "broadcast": lambda a: np.broadcast_to(a, (3, len(a))),
    "windows": lambda a: sliding_window_view(a, 3),
    "reversed windows": lambda a: sliding_window_view(a, 3)[::-1, ::-1],
    "read-only buffer": lambda a: np.frombuffer(memoryview(a).toreadonly(), a.dtype),
}


def peak_bytes(call):
    call()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("size", [8, LARGE])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_one_entry_changes_while_tracing(view, size):
    def f(w):
        buffer, total = np.zeros(size), 0
        alias, seen = buffer[:], view(buffer)
        for i in range(1, 4):
            alias[3] = i
            total = total + (w * seen).sum()
            alias[3] = 0
        return total

    traced = xo.value_and_grad(f)
    for run in traced, traced, xo.jit(traced):
        assert run(2.0) == (f(2.0), f(1.0))


@pytest.mark.parametrize("dtype", ["?", "f2", ">f8", "c16", "bfloat16"])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_change_after_tracing(dtype, rows):
    if dtype == "bfloat16":
        dtype = pytest.importorskip("ml_dtypes").bfloat16
    data = np.zeros(3 * LARGE, dtype)
    seen = np.broadcast_to(data, (rows, len(data)))
    f = xo.jit(lambda x: (x * seen).sum() + (x * seen).sum())
    assert f(np.ones(1)) == 0
    data[5] = 1
    assert f(np.ones(1)) == f(np.ones((1, 1))) == 2 * rows


def test_an_inner_gradient_is_taken_at_the_numbers_of_its_time():
    def f(w):
        point, total = np.zeros(2), 0
        for _ in range(3):
            point += 1
            total = total + xo.grad(lambda p: (w * p**2).sum())(point).sum()
        return total

    assert xo.grad(f)(1.0) == xo.jit(f)(1.0) == f(1.0) == 24


def test_uses_of_an_unchanged_array_share_one_copy():
    data = normal(1000, 100)
    data[0, 0] = np.nan
    gradient = xo.grad(lambda w: sum((data.T.T @ (w + i)).sum() for i in range(20)))
    assert peak_bytes(lambda: gradient(np.ones(100))) < 1.5 * data.nbytes


def test_an_array_and_its_transpose_share_one_copy():
    data = normal(2000, 500).round()  # so that sums are exact in any order
    normal_equations = lambda: xo.jit(lambda w: data.T @ (data @ w))(np.ones(500))  # noqa: E731
    assert peak_bytes(normal_equations) < 1.3 * data.nbytes
    assert_same(normal_equations(), data.T @ (data @ np.ones(500)))


def test_a_formula_that_names_a_large_array_twice_is_fused():
    data = 1000 * normal(1000, 100)
    f = xo.jit(lambda w: np.exp(data @ w) / np.exp(data @ w).sum())
    assert_same(f(np.ones(100)), xo.softmax(data @ np.ones(100)))


def test_what_is_not_copied(tmp_path):
    data = normal(1000, 500)
    frozen = data.copy()
    frozen.flags.writeable = False
    np.save(tmp_path / "data.npy", data)
    mapped = np.load(tmp_path / "data.npy", mmap_mode="r")
    repeats = np.broadcast_to(data[0], data.shape), sliding_window_view(normal(1500), 500)[:, ::-1]
    for given in xo.lazy(data), frozen[1:], mapped, mapped.T, *repeats:
        assert peak_bytes(lambda given=given: (xo.lazy(1.0) * given) + given) < 0.1 * data.nbytes
        assert_same((xo.lazy(1.0) * given).eval(), given)
