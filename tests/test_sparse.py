"""Sparse features, against the same code on dense arrays."""

import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo
from xentops.ops.linear import chunks

sparse = pytest.importorskip("scipy.sparse")
KINDS = [f"{name}_array" for name in ("csr", "csc", "coo", "bsr", "dia", "dok", "lil")]
KINDS += ["csr_matrix", "csc_matrix", "coo_matrix", "dok_matrix"]


def messy(n, d, dtype=float, most=6, index=np.int32, seed=0):
    """A CSR matrix with empty rows, and unsorted, repeated, skewed columns."""
    rng = np.random.default_rng(seed)
    starts = np.r_[0, rng.integers(0, most + 1, n).cumsum()] * (d > 0)
    columns = ((d + 1) ** rng.random(starts[-1])).astype(int) - 1
    x = sparse.csr_array((n, d), dtype=dtype)
    x.data = rng.uniform(0.5, 3, starts[-1]).astype(dtype)
    x.indices, x.indptr = columns.astype(index), starts.astype(index)
    x.has_canonical_format = False
    return x


def problem(n=12, d=9, classes=4, **options):
    rng = np.random.default_rng(1)
    return messy(n, d, **options), rng.normal(size=(classes, d)), rng.integers(0, classes, n)


def both_products(x, b, c):
    return x @ b, x.T @ c, c.T @ x, b.T @ x.T


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("n", "d", "most"), [(0, 3, 2), (4, 0, 2), (7, 5, 300), (3000, 700, 9)])
def test_products(target, dtype, n, d, most):
    rng, products = np.random.default_rng(0), xo.jit(both_products)
    for i, width in enumerate([(), (0,), (1,), (2,), (7,), (16,), (21,), (40,), (64,), (70,)]):
        x = messy(n, d, dtype, most, [np.int32, np.int64, np.uint16][i % 3])
        b, c = (rng.random((size, *width)).astype(dtype, "CF"[i % 4 == 0]) for size in (d, n))
        plain = messy(n, d, dtype, most).astype(float).toarray()
        for found, expected in zip(products(x, b, c), both_products(plain, b, c), strict=True):
            assert found.dtype == dtype and found.shape == expected.shape
            assert_allclose(found, expected, rtol=30 * np.finfo(dtype).eps)


@pytest.mark.parametrize("own", ["bool", "int8", "uint16", "int64", "f4", "f8", "g", "complex64"])
@pytest.mark.parametrize("other", ["int32", "f4", ">f8", "complex128"])
def test_dtypes_are_scipys(own, other):
    x, b = messy(6, 5, own), np.arange(20).reshape(5, 4).astype(other)[::-1, ::2]
    for matrix in x, sparse.csc_array((x.data, x.indices, x.indptr), (5, 6)).T, x.T.tocoo().T:
        found, expected = xo.jit(lambda x, b: x @ b)(matrix, b), matrix @ b
        assert found.dtype == expected.dtype
        assert_allclose(found, expected, rtol=1e-6)


def objective(w, x, y):
    return xo.cross_entropy(np.tanh(x @ w.T), y) + ((y @ x) * w[0]).sum() + (x @ w[1]).sum()


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_by_every_route(kind):
    x, w, y = problem()
    x, dense = getattr(sparse, kind)(x.toarray()), x.toarray()

    def closed(w):
        return xo.cross_entropy(np.tanh(x @ w.T), y) + (w @ x.T).sum()

    expected = xo.grad(objective)(w, dense, y)
    assert_allclose(xo.jit(xo.grad(objective))(w, x, y), expected)
    assert_allclose(xo.grad(objective)(w, xo.lazy(x), y), expected)
    expected = xo.grad(lambda w: xo.cross_entropy(np.tanh(dense @ w.T), y) + (w @ dense.T).sum())(w)
    assert_allclose(xo.grad(closed)(w), expected)
    assert_allclose(xo.jit(xo.grad(closed))(w), expected)
    assert_allclose((x @ xo.lazy(w.T)).eval(), dense @ w.T)
    assert_allclose(xo.lazy(x).dot(w[0]).eval(), dense @ w[0])
    assert_allclose(xo.jit(lambda x, w: x @ w.T)(xo.lazy(x), w).eval(), dense @ w.T)
    assert_allclose(xo.linear_cross_entropy(x, w, y), xo.cross_entropy(dense @ w.T, y))


@pytest.mark.parametrize("loss", [objective, lambda w, x, y: xo.linear_cross_entropy(x, w, y)])
def test_third_derivatives(loss):
    x, w, y = problem()
    for _ in range(2):
        loss = lambda w, *data, f=loss: (xo.grad(f)(w, *data) ** 2).sum()  # noqa: E731
    expected = xo.grad(loss)(w, x.toarray(), y)
    assert_allclose(xo.grad(loss)(w, x, y), expected)
    assert_allclose(xo.jit(xo.grad(loss))(w, x, y), expected)


def test_other_entries_make_no_new_plan():
    traces = []
    product = xo.jit(lambda data, v: traces.append(1) or data["x"] @ v)
    for x in messy(5, 5), messy(5, 5, most=20, index=np.int64), messy(5, 5, seed=3).T:
        assert_allclose(product({"x": x}, np.arange(5.0)), x @ np.arange(5.0))
    assert len(traces) == 1


def test_when_a_matrix_is_read():
    x, w, y = problem()
    before, loss = x @ w.T, xo.linear_cross_entropy(x, w, y)
    live, fixed = xo.lazy(x) @ w.T, x @ xo.lazy(w.T)
    fixed_loss, closed = xo.linear_cross_entropy(x, xo.lazy(w), y), xo.jit(lambda w: x @ w.T)
    closed(w)
    x.data *= 2
    assert_allclose(fixed_loss.eval(), loss)
    for value, expected in (fixed, before), (live, 2 * before):
        assert_allclose(value.eval(), expected)
        assert_allclose(pickle.loads(pickle.dumps(value)).eval(), expected)
    assert_allclose(closed(w), 2 * before)
    x.resize(3, 9)
    with pytest.raises(ValueError, match="new shape"):
        live.eval()


@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("chunk_bytes", [2000, chunks.CHUNK_BYTES])
@pytest.mark.parametrize(("classes", "order"), [(3, "C"), (3, "F"), (50, "C"), (50, "F")])
def test_linear_loss_with_options(monkeypatch, form, chunk_bytes, classes, order):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", chunk_bytes)
    (x, w, y), rng = problem(200, 40, classes), np.random.default_rng(2)
    y[::2] = -1
    options = {
        "wrt": ("w", "bias", "sample_weight"),
        "bias": rng.random(classes),
        "sample_weight": rng.random(200),
        "class_weight": rng.random(classes),
        **{"ignore_index": -1, "scale": 0.5, "label_smoothing": 0.1, "return_argmax": True},
    }
    w = w.copy(order)
    found = xo.linear_cross_entropy_and_grad(x.asformat(form), w, y, **options)
    expected = xo.linear_cross_entropy_and_grad(x.toarray(), w, y, **options)
    for a, b in zip(*[(r[0], *r[1], r[2]) for r in (found, expected)], strict=True):
        assert_allclose(a, b, atol=1e-14)


@pytest.mark.parametrize("own", ["float32", "float64", "int64"])
@pytest.mark.parametrize("other", ["float16", "float32"])
def test_default_wrt_gives_none_for_x(own, other):
    x, w, y = problem(dtype=own)
    expected = xo.linear_cross_entropy_and_grad(x.toarray(), w := w.astype(other), y, wrt="w")
    for function in xo.linear_cross_entropy_and_grad, xo.jit(xo.linear_cross_entropy_and_grad):
        loss, (dx, dw) = function(x, w, y)
        assert dx is None and dw.dtype == other and loss.dtype == expected[0].dtype
        assert_allclose(dw, expected[1], atol=4 * np.finfo(other).eps)


def test_pandas_labels_and_dask():
    x, w, y = problem()
    series, blocks = pytest.importorskip("pandas").Series(y), pytest.importorskip("dask.array")
    assert xo.linear_cross_entropy(x, w, series) == xo.linear_cross_entropy(x, w, y)
    with pytest.raises(TypeError, match="compute the Dask arguments"):
        xo.linear_cross_entropy(x, w, blocks.from_array(y, 5))


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_discarded_rows_may_hold_anything(target, form):
    x, w, y = problem()
    dense, kept = x.toarray(), np.arange(12) > 1
    expected = xo.linear_cross_entropy_and_grad(dense[kept], w, y[kept], wrt="w", reduction="sum")
    dense[0, :3], dense[1, 2:] = np.nan, np.inf
    x = sparse.csr_array(dense).asformat(form)
    found = xo.linear_cross_entropy_and_grad(x, w, y, wrt="w", reduction="sum", sample_weight=kept)
    assert_allclose(found[1], expected[1])
    masked = xo.grad(lambda v: np.where(kept, x @ v, 0).sum())(w[0])
    assert_allclose(masked, dense[kept].sum(axis=0))


@pytest.mark.parametrize("width", [1, 5, 130])
def test_same_bits_on_any_thread_count(width):
    x, rng, before = (
        messy(9000, 5000, "float32", 60),
        np.random.default_rng(0),
        xo.get_num_threads(),
    )
    b, c = (rng.standard_normal((size, width), np.float32) for size in x.shape[::-1])
    results = []
    try:
        for count in 1, 2, 3:
            xo.set_num_threads(count)
            results.append(xo.jit(lambda x, b, c: (x @ b, x.T @ c))(x, b, c))
    finally:
        xo.set_num_threads(before)
    for other in results[1:]:
        assert_array_equal(np.vstack(other), np.vstack(results[0]))


def test_a_common_word_keeps_its_digits():
    n = 10**6
    x = sparse.csr_array((np.full(n, 0.1, "f"), np.full(n, 7), np.arange(n + 1)), (n, 10**6))
    for matrix in x, x.tocsc():  # SciPy is off by 1e-2
        assert_allclose(xo.jit(lambda x, v: v @ x)(matrix, np.ones(n, "f"))[7], 1e5, rtol=2e-4)


def test_memory_is_that_of_the_gradient():
    x, w = messy(2000, 10**6, "float32"), np.zeros((4, 10**6), "float32")
    tracemalloc.start()
    xo.linear_cross_entropy_and_grad(x, w, np.zeros(2000, int))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * w.nbytes


@pytest.mark.parametrize(
    ("form", "damage"),
    [
        *[
            (form, damage)
            for form in ("csr", "csc")
            for damage in (
                "x.indices[3] = 12",
                "x.indices[0] = -1",
                "x.indptr[-1] += 1",
                "x.indptr[2] = 10**6",
                "x.indptr[0] = -5",
                "x.indptr = x.indptr[:-1]",
                "x.data = x.data[:-1]",
                "x.indices = x.indices + 0.5",
            )
        ],
        ("coo", "x.row[0] = 12"),
        ("coo", "x.col[0] = -1"),
        ("coo", "x.data = x.data[1:]"),
    ],
)
def test_corrupt_matrices(form, damage):
    x, w, y = problem()
    x, product = x.asformat(form), xo.jit(lambda x, w: x @ w.T)
    product(x, w)
    exec(damage)
    for call in (lambda: product(x, w), lambda: xo.linear_cross_entropy(x, w, y)):
        with pytest.raises(ValueError, match="is corrupt"):
            call()


@pytest.mark.parametrize(
    "use",
    [
        *["x", "x.sum()", "x[0]", "x * 2", "v * x", "v + x", "x @ x.T", "x == 0", "np.exp(x)"],
        *["np.dot(x, v)", "np.asarray(x)", "xo.softmax(x)", "x.toarray()", "np.ones(9) * x"],
    ],
)
def test_other_uses_say_what_to_write(use):
    with pytest.raises(TypeError, match="takes only `@`"):
        xo.jit(eval(f"lambda x, v: {use}"))(messy(12, 9), np.ones(9))


def test_gradients_and_shapes_that_do_not_exist():
    x, w, y = problem()
    for call in (
        lambda: xo.linear_cross_entropy_and_grad(x, w, y, wrt=("x", "w")),
        lambda: xo.grad(objective, 1)(w, x, y),
        lambda: xo.jit(xo.grad(objective, (0, 1)))(w, x, y),
    ):
        with pytest.raises(TypeError, match="has no gradient"):
            call()
    with pytest.raises(xo.ShapeError, match=r"shape \(12, 9\)"):
        xo.lazy(x) @ w
    with pytest.raises(xo.ShapeError, match=r"pass w\.T"):
        xo.linear_cross_entropy(x, w.T, y)


def test_named_sizes_and_reports():
    x, w, y = problem()
    product = x @ xo.placeholder("b", (9, "k"))
    assert_allclose(product.eval(b=w.T), x @ w.T)
    assert "sparse_matmul" in str(xo.explain(xo.jit(xo.grad(objective)), w, x, y))


def test_scipy_is_not_imported():
    code = "import sys, xentops; xentops.jit(abs)(1.0); assert 'scipy' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
