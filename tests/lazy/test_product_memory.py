"""Chains of products and window views need no more memory than NumPy, nor do their gradients."""

import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import xentops as xo

from .helpers import assert_same, compiled, normal

X, A, S = normal(2000, 60), normal(60, 60), normal(20_000)
CASES = {
    "einsum": (lambda x, a: np.einsum("ni,nj,ij->n", x, x, a), X, A),
    "multi_dot": (lambda x, a: np.linalg.multi_dot([x, x.T, x, a[0]]), X, A),
    "long multi_dot": (lambda x, a: np.linalg.multi_dot([x, x.T / 999] * 4 + [x, a]), X, A),
    "moving mean": (lambda s, k: sliding_window_view(s, 250).mean(-1) * k[0], S, A[0]),
    "long windows": (lambda s, k: sliding_window_view(s, 19_900).sum(-1) * k[0], S, A[0]),
    "moving box": (lambda x, a: sliding_window_view(x, (9, 9)).sum((2, 3)) * a[0, 0], X, A),
}


def peak_bytes(f, *arrays):
    f(*arrays)
    tracemalloc.start()
    try:
        f(*arrays)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("named", [False, True])
def test_memory(name, named):
    f, *arrays = CASES[name]
    value = compiled(f, arrays, named=named)
    assert_same(value(*arrays), f(*arrays), 1e-7)
    assert peak_bytes(value, *arrays) < 4 * X.nbytes
    slopes = compiled(xo.grad(lambda *xs: np.sin(f(*xs)).sum(), (0, 1)), arrays, named=named)
    assert peak_bytes(slopes, *arrays) < 12 * X.nbytes


def test_the_gradient_of_a_filter_holds_no_windows():
    k = normal(250)
    slope = xo.jit(xo.grad(lambda s, g: (sliding_window_view(s, 250) @ k) @ g))
    assert_same(slope(S, S[249:]), np.convolve(S[249:], k), 1e-11)
    assert peak_bytes(slope, S, S[249:]) < 6 * S.nbytes
