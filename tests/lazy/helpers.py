from unittest import mock

import numpy as np

import xentops as xo
from xentops.graph.blocks import partition


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def compiled(f, arrays, rewrite=True, named=False):
    """Trace `f` on placeholders; with `named`, each size above 1 becomes a name."""
    inputs = [
        xo.placeholder(f"x{i}", [f"n{n}" if named and n > 1 else n for n in a.shape], a.dtype)
        for i, a in enumerate(arrays)
    ]
    return xo.function(inputs, f(*inputs), rewrite=rewrite)


def assert_same(actual, expected, tolerance=None):
    expected = np.asarray(expected)
    assert isinstance(actual, np.ndarray if expected.ndim else np.generic)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "fc":
        tolerance = tolerance or 200 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_like_numpy(f, *arrays, named=True):
    """Compare with NumPy, with and without rewrites, and check that the inputs are left alone."""
    before = [a.copy() for a in arrays]
    expected = f(*arrays)
    for rewrite, symbolic in (True, False), (False, False), (True, named):
        assert_same(compiled(f, arrays, rewrite, symbolic)(*arrays), expected)
    for a, b in zip(arrays, before, strict=True):
        np.testing.assert_array_equal(a, b)


def assert_gradients(f, *arrays, order=2, tolerance=2e-6):
    """Compare derivatives with central differences along a random direction, up to `order`."""
    directions = [normal(*a.shape, seed=10 * order + i) for i, a in enumerate(arrays)]

    def cost(*args):
        y = f(*args)
        return (np.sin(y / 4) * normal(*y.shape, seed=99)).sum()

    def slope(*args):
        gradients = xo.grad(cost, tuple(range(len(args))))(*args)
        for g, a in zip(gradients, args, strict=True):
            assert (g.shape, g.dtype) == (a.shape, a.dtype)
        return sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))

    plain, step = compiled(cost, arrays, rewrite=False), 1e-6
    ahead, behind = (
        plain(*[a + h * d for a, d in zip(arrays, directions, strict=True)]) for h in (step, -step)
    )
    for rewrite in (True, False):
        found = compiled(slope, arrays, rewrite)(*arrays)
        np.testing.assert_allclose(found, (ahead - behind) / (2 * step), tolerance, tolerance)
    if order > 1:
        assert_gradients(slope, *arrays, order=order - 1, tolerance=tolerance)


def in_blocks_and_not(f, *arrays):
    """Return the results of `f` with even small arrays in blocks, and with none."""
    results = []
    for fewest in 16, np.inf:
        with mock.patch.object(partition, "FEWEST_ENTRIES", fewest):
            results.append(xo.jit(lambda *args: f(*args))(*arrays))
    return results
