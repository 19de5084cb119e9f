"""What a mask, an index or a zero weight discards adds exactly 0 to every gradient."""

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import xentops as xo
from xentops.graph.numpy.derivatives import GRADIENTS
from xentops.graph.numpy.products import strong_matmul
from xentops.ops.strong import over, times

from .helpers import assert_same, compiled, normal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's own, going forwards

KEPT, LABELS = np.array([True, False, True, True]), np.array([2, 0, 1, 1])
VALUES = st.sampled_from([0.0, 0.0, 1.0, -2.0, 0.5, np.inf, -np.inf, np.nan])
DTYPES = st.sampled_from([np.float16, np.float32, np.float64, np.longdouble])


def strong_product(a, b):
    return np.where((a == 0) | (b == 0), 0, a * b)


@given(st.data(), DTYPES, st.integers(1, 300), st.sampled_from([1, 1, 2, -1]))
def test_elementwise_steps(target, data, dtype, size, step):
    a, b = (
        data.draw(hnp.arrays(dtype, data.draw(st.sampled_from([1, size])), elements=VALUES))[::step]
        for _ in range(2)
    )
    assert_same(times(a, b), strong_product(a, b))
    assert_same(over(a, b), strong_product(a, 1 / b))
    out = np.ones(2 * max(len(a), len(b)), dtype)
    times(a, b, out=out[::2])
    assert_same(out[::2], strong_product(a, b))
    assert (out[1::2] == 1).all()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("step", [1, 2])
def test_spare_lanes_do_not_warn(target, step):
    one, ones = np.array(1.0), np.ones(5)[::step]
    assert_same(over(one, ones), ones)
    assert_same(over(np.zeros(5)[::step], 0 * one), 0 * ones)


@given(st.data(), DTYPES, st.sampled_from([(3,), (2, 3), (2, 7, 3)]))
def test_matrix_products(target, data, dtype, shape):
    a, b = (data.draw(hnp.arrays(dtype, s, elements=VALUES)) for s in (shape, (3, 11)))
    assert_same(strong_matmul(a, b), strong_product(a[..., None], b).sum(-2))


def matrices(x, w):
    z = x @ w
    return z[:, :, None] * z[:, None, :] + 2 * np.eye(3)


def turned(x, w):
    return np.tanh(x[:, :, None] * w)


# Each gives one value per row of x (4, 3), for w (3, 3).
ROWS = [
    "np.tanh(x @ w).sum(1)",
    "(np.exp(x @ w[0]) - x[:, 0]) ** 2",
    "(w @ x.T).max(0) / (1 + x[:, 0] ** 2)",
    "np.einsum('ni,nj,ij->n', x, x, w) ** 2",
    "(turned(x, w) @ turned(x, w)).sum((1, 2))",
    "np.dot(w, turned(x, w)).sum((0, 2))",
    "(x * w[0]).prod(1) + np.cumprod(x * w[1], 1).sum(1)",
    "np.linalg.norm(x @ w, axis=1) + np.linalg.norm(x @ w, 3, 1) + (x @ w).std(1)",
    "1 / (1 + np.exp(x @ w[0])) + np.log1p(np.exp(x @ w[1]))",
    "np.linalg.inv(matrices(x, w)).sum((1, 2))",
    "np.linalg.det(matrices(x, w))",
    "np.linalg.slogdet(matrices(x, w))[1]",
    "np.linalg.solve(matrices(x, w), w).sum((1, 2))",
    "xo.softmax(x @ w)[:, 0]",
    "xo.softmax(x, scale=w[0, 0])[:, 0]",
    "xo.log_softmax(x @ w)[:, 0] ** 2",
    "xo.logsumexp(x @ w, 1)",
    "xo.logsumexp(x @ w, 1, b=w[0] ** 2)",
    "xo.cross_entropy(x @ w, LABELS, reduction='none', z_loss=0.1, softcap=3.0)",
    "xo.cross_entropy(x @ w, xo.softmax(x * w[0]), reduction='none')",
    "xo.cross_entropy(x, LABELS, reduction='none', class_weight=w[0] ** 2)",
    "xo.linear_cross_entropy(x, w, LABELS, reduction='none', label_smoothing=0.1)",
]
DISCARDS = [
    lambda rows: np.where(KEPT, rows, 0).sum(),
    lambda rows: rows[KEPT].sum(),
    lambda rows: rows @ (1.0 * KEPT),
    lambda rows: np.average(rows, weights=KEPT),
]


@pytest.mark.parametrize("case", ROWS)
@pytest.mark.parametrize("order", [1, 2])
def test_a_discarded_row_does_not_matter(case, order):
    rows, x, w = eval(f"lambda x, w: {case}"), normal(4, 3), normal(3, 3)
    for i, discard in enumerate(DISCARDS):
        slope = xo.grad(lambda x, w, discard=discard: discard(rows(x, w)), 1)
        if order == 2:
            slope = xo.grad(lambda x, w, first=slope: (first(x, w) * normal(3, 3, seed=1)).sum(), 1)
        run = compiled(slope, [x, w], rewrite=i != 1)
        for junk in np.nan, np.inf:
            assert_same(run(np.where(KEPT[:, None], x, junk), w), run(x, w), 1e-11)


@pytest.mark.parametrize("name", [name for name in GRADIENTS if name != "_zeta"])
def test_every_ufunc(name):
    ufunc = getattr(np, name, None) or getattr(scipy.special, name)
    x = np.array([np.nan, np.inf, -np.inf, 0, -1, 1])
    slope = xo.grad(lambda x: np.where(False, ufunc(*[x, x[:, None]][: ufunc.nin]), 0).sum())
    assert not slope(x).any()
    assert not xo.grad(lambda x: slope(x).sum())(x).any()


def test_the_branch_not_taken():
    assert xo.grad(lambda x: np.where(x > 0, np.sqrt(x), 3 * x))(-9.0) == 3


def test_missing_targets():
    y, p = np.array([1, np.nan, 5]), np.full(3, 2.0)
    assert_same(xo.grad(lambda p: np.nanmean((p - y) ** 2))(p), [1.0, 0, -3])
    assert_same(xo.grad(lambda w: np.nanmean((np.eye(3) @ w - y) ** 2))(p), [1.0, 0, -3])


def test_a_nan_that_counts_still_shows():
    x = np.array([[1, np.nan], [2, 3]])
    assert_same(xo.grad(lambda w: (x @ w).sum())(np.ones(2)), [3, np.nan])


@pytest.mark.parametrize("rows", [4, 20_000])
def test_unavailable_alternatives(rows):
    x, available = normal(rows, 3, 2), (normal(rows, 3) > 0) | [True, False, False]
    slope = xo.grad(lambda b, x: xo.cross_entropy(x @ b, np.zeros(rows, int), where=available))
    found, expected = (slope(normal(2), np.where(available[..., None], x, v)) for v in (np.nan, 0))
    assert_same(found, expected)


@pytest.mark.parametrize("rewrite", [True, False])
def test_entropy_with_an_impossible_class(target, rewrite):
    x = np.array([0, np.log(3), -np.inf])
    slope = xo.grad(lambda x: -((p := xo.softmax(x)) * np.log(p)).sum())
    assert_same(compiled(slope, [x], rewrite)(x), 3 / 16 * np.log(3) * np.array([1, -1, 0]))


def test_a_discarded_singular_matrix():
    a = np.stack([2 * np.eye(2), np.zeros((2, 2))])
    assert_same(xo.grad(lambda a: np.linalg.slogdet(a)[1][0])(a), a / 4)


def test_an_upstream_that_happens_to_be_zero_still_has_a_slope():
    a = normal(3, 3)
    slope = xo.grad(lambda b: (np.linalg.solve(a, b) ** 2).sum() / 2)
    assert_same(xo.grad(lambda b: slope(b)[0])(np.zeros(3)), np.linalg.inv(a @ a.T)[0], 1e-10)
