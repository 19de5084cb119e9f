"""What running in blocks promises: memory, bits, digits, edge values and errors."""

import tracemalloc

import numpy as np
import pytest

import xentops as xo
from asv_bench.benchmarks.models import MODELS, XENTOPS
from xentops.graph import trees

from .helpers import in_blocks_and_not, normal

DTYPES = [np.float32, np.float64]
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 3.0, -750.0, 95.0, np.inf, -np.inf, np.nan]


def leaves(tree):
    found = []
    trees.flatten(tree, found)
    return found


def regions(f, *args):
    return str(xo.explain(f, *args)).count("= blocks(")


def mixture(means, x):
    return -xo.logsumexp(-0.5 * ((x[:, None, :] - means) ** 2).sum(axis=2), axis=1).mean()


@pytest.mark.parametrize("name", [name for name in MODELS if "sparse" not in name])
def test_models_match_numpy(name):
    model = MODELS[name]
    f, args = model.prepare(XENTOPS, [2 * tiny + 1 for tiny in model.sizes("tiny")])
    found, expected = in_blocks_and_not(f, *args)
    for x, y in zip(leaves(found), leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=0, atol=300 * np.spacing(abs(y).max()))


def test_a_mixture_and_its_gradient_are_one_region_in_little_memory(set_threads):
    set_threads(2)
    f, args = xo.value_and_grad(mixture), (normal(10, 16), normal(100_000, 16))
    report, jitted = xo.explain(f, *args), xo.jit(f)
    assert regions(f, *args) == 1
    assert "100000 rows" in str(report) and "logsumexp" in report.to_dot()
    assert 10_000 < report.peak_bytes < 1 << 20
    tracemalloc.start()
    jitted(*args)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_small_arrays_are_left_to_numpy():
    assert regions(xo.value_and_grad(mixture), normal(3, 4), normal(50, 4)) == 0


def test_bits_do_not_depend_on_the_threads(target, set_threads):
    f, args, results = xo.jit(xo.value_and_grad(mixture)), (normal(7, 5), normal(30_011, 5)), []
    for count in 1, 2, 3, 7:
        set_threads(count)
        results.append([x.tobytes() for x in f(*args)])
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "axis"), [((3_000_001,), 0), ((300_001, 3), 0), ((9, 100_003), 1)]
)
def test_long_sums_keep_their_digits(target, dtype, shape, axis):
    x = np.broadcast_to(dtype(0.1), shape)
    found = xo.jit(lambda x: abs(x).sum(axis))(x)
    np.testing.assert_allclose(
        found, np.longdouble(x.flat[0]) * shape[axis], 16 * np.finfo(dtype).eps
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_edge_values_are_those_of_numpy(target, dtype):
    info = np.finfo(dtype)
    edges = np.array([*EDGES, info.smallest_subnormal, -info.tiny, info.max], dtype)

    def f(a, b):
        one = [np.exp, np.expm1, np.log, np.log1p, np.tanh, np.sqrt, np.sign, np.isinf, np.isfinite]
        two = [np.add, np.multiply, np.divide, np.maximum, np.minimum, np.power, np.logaddexp]
        two += [np.less_equal, np.not_equal, np.logical_or, np.logical_xor]
        rows = np.where(a > 0, a, b).reshape(-1, 2)
        others = [a**3, a**-1, a * b - b * a, rows.max(1), rows.min(1), rows.all(1), rows.sum(1)]
        return [g(a) for g in one] + [g(a, b) for g in two] + others

    a, b = (x.ravel() for x in np.meshgrid(edges, edges))
    with np.errstate(all="ignore"):
        for x, y in zip(in_blocks_and_not(f, a, b)[0], f(a, b), strict=True):
            assert x.dtype == y.dtype
            np.testing.assert_allclose(x * 1.0, y * 1.0, 6 * info.eps, 2 * info.smallest_subnormal)


@pytest.mark.parametrize("dtype", DTYPES)
def test_confident_rows_keep_their_digits(target, dtype):
    z, labels = np.tile(np.array([17, 0, -3], dtype), (40, 1)), np.zeros(40, int)

    def f(z):
        z = np.maximum(z, -3)
        loss, grad = xo.cross_entropy_and_grad(z, labels, reduction="none")
        return loss, grad, xo.log_softmax(z), xo.logsumexp(z - 17, 1)

    for x, y in zip(in_blocks_and_not(f, z)[0], f(z), strict=True):
        np.testing.assert_allclose(x, y, 28 * np.finfo(dtype).eps)


@pytest.mark.parametrize("bad", [5, -6, 2**62, -(2**63)])
def test_a_bad_index_raises(target, bad):
    table, indices = normal(5, 3), np.arange(9000) % 10 - 5

    def f(table, indices):
        return np.tanh(table[indices]).sum()

    for g in f, xo.grad(f):
        jitted = xo.jit(g)
        assert regions(g, table, indices) == 1
        np.testing.assert_allclose(jitted(table, indices), g(table, indices))
        with pytest.raises(IndexError, match="out of bounds"):
            jitted(table, np.where(np.arange(9000) == 8999, bad, indices))


@pytest.mark.parametrize("bad", [3, -1, 1.5, np.nan])
def test_a_bad_label_raises(bad):
    z, labels = normal(9000, 3), np.append(np.zeros(8999, type(bad)), bad)
    with pytest.raises(ValueError, match="position 8999"):
        xo.jit(lambda z, labels: xo.cross_entropy(np.tanh(z), labels))(z, labels)


def test_large_integers_compare_exactly():
    big = 2**60 + np.arange(9000)
    found = xo.jit(lambda a, b: np.where(a == b, 1.0, 0.0).sum())(big, big + 1)
    assert found == 0


def test_one_plan_takes_any_layout(target):
    f, means, x = xo.jit(xo.grad(mixture)), normal(4, 6), normal(3001, 6)
    unaligned = np.frombuffer(b"x" + x.tobytes(), offset=1).reshape(x.shape)
    expected = f(means, x)
    for same in (
        np.asfortranarray(x),
        np.repeat(x, 2, 0)[::2],
        x[:, ::-1].copy()[:, ::-1],
        unaligned,
    ):
        np.testing.assert_allclose(f(means, same), expected, 1e-12)
