import contextlib
import signal
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo
from xentops.core.signature import forget_bindings
from xentops.ops.linear import chunks as linear_chunks
from xentops.ops.linear import op as linear_op
from xentops.ops.linear import products as linear_products
from xentops.ops.linear import rows as linear_rows

from . import reference
from .strategies import (
    BFLOAT16,
    DTYPES,
    any_layout,
    assert_close,
    broadcastable,
    generators,
    random_logits,
    random_options,
    result_dtype,
)

INF, NAN = np.inf, np.nan
MIB = 1 << 20


@contextlib.contextmanager
def tiny_chunks(size=3000, gather_cost=0):
    """Send small inputs down the paths of large ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear_op, "SMALL", 0)
        patch.setattr(linear_chunks, "CHUNK_BYTES", size)
        patch.setattr(linear_chunks, "SPARE_BYTES", size // 20)
        patch.setattr(linear_products, "BLOCK_BYTES", size // 10)
        patch.setattr(linear_rows, "GATHER_COST", gather_cost)
        forget_bindings()
        try:
            yield
        finally:
            forget_bindings()


def any_path(rng):
    if rng.random() < 0.25:
        return contextlib.nullcontext()
    return tiny_chunks(rng.choice([1, 3000, 30_000]), rng.choice([0, 0, 1000]))


@pytest.fixture(params=["whole", "chunks", "gathered chunks"])
def path(request):
    cost = 1000 if request.param == "chunks" else 0
    with contextlib.nullcontext() if request.param == "whole" else tiny_chunks(300, cost):
        yield


@pytest.fixture
def multiplied(monkeypatch):
    """Count the rows that go through the forward and the backward product."""
    counts = {"logits": 0, "x_gradient": 0}
    for name in counts:

        def counting(self, rows, out, name=name, product=getattr(linear_products.Products, name)):  # noqa: B008
            counts[name] += len(rows)
            product(self, rows, out)

        monkeypatch.setattr(linear_products.Products, name, counting)
    return counts


def random_call(rng, x_dtype, w_dtype):
    """Return x, w, labels and options. No label lies outside `where`."""
    rows = tuple(int(n) for n in rng.choice([1, 2, 3, 7, 19], rng.choice([0, 1, 1, 2, 2])))
    features, classes = int(rng.choice([1, 3, 17])), int(rng.choice([2, 5, 37, 130]))
    shape = (*rows, classes)
    x = random_logits((*rows, features), x_dtype, rng)
    w = any_layout((rng.standard_normal((classes, features)) / features).astype(w_dtype), rng)
    options = random_options(shape, rng)
    options["reduction"] = str(rng.choice(["none", "sum", "mean", "mean_nonzero"]))
    labels = np.asarray(rng.integers(0, classes, rows))
    targets = labels[..., None] == np.arange(classes)
    if rng.random() < 0.3:
        labels = targets = targets + rng.random(shape) * (rng.random(shape) < 0.3) / classes
    elif rng.random() < 0.5:
        options["ignore_index"] = int(rng.choice([-100, 0]))
        labels[rng.random(rows) < 0.4] = options["ignore_index"]
    if "where" in options:
        chosen = np.broadcast_to(options["where"], shape) | (targets > 0)
        shared = options["where"].ndim < 2
        options["where"] = chosen.reshape(-1, classes).any(0) if shared else any_layout(chosen, rng)
    if rng.random() < 0.5:
        weights = rng.choice([0, 0.5, 1, 3], broadcastable(rows, rng, keep_rank=True))
        options["sample_weight"] = any_layout(weights, rng)
    if rng.random() < 0.4:
        options["class_weight"] = any_layout(rng.choice([0, 0.25, 1, 2], classes), rng)
    for name, value in [("label_smoothing", 0.1), ("softcap", 4.0), ("z_loss", 0.01)]:
        if rng.random() < 0.3:
            options[name] = value
    return x, w, any_layout(labels, rng), options


def definition(x, w, labels, **options):
    return reference.cross_entropy(reference.wide(x) @ reference.wide(w).T, labels, **options)


def random_wrt(rng, options):
    names = ["x", "w", *(name for name in ("bias", "sample_weight") if name in options)]
    return tuple(rng.permutation(names)[: rng.integers(1, 6)].tolist())


@given(rng=generators)
def test_loss_and_argmax_match_the_definition(rng, target):
    x, w, labels, options = random_call(rng, DTYPES[rng.integers(8)], DTYPES[rng.integers(6)])
    with any_path(rng):
        loss = xo.linear_cross_entropy(x, w, labels, **options)
        again, argmax = xo.linear_cross_entropy(x, w, labels, return_argmax=True, **options)
    size = 4 * labels.size if options["reduction"] == "sum" else 10
    for value in (loss, again):
        assert_close(value, definition(x, w, labels, **options), size)
    shaping = {k: options[k] for k in ("scale", "bias", "where", "softcap") if k in options}
    z = reference.logits(reference.wide(x) @ reference.wide(w).T, **shaping)
    assert argmax.dtype == np.int64
    assert_allclose(np.take_along_axis(z, argmax[..., None], -1)[..., 0], z.max(-1), atol=1e-5)


@given(rng=generators)
def test_gradients_match_finite_differences(rng):
    x, w, labels, options = random_call(rng, DTYPES[1], DTYPES[1])
    arguments = {"x": x, "w": w, "labels": labels, **options}
    upstream = rng.choice([0, 1, -2.5, 0.3], np.shape(definition(**arguments)))
    wrt = random_wrt(rng, options)
    with any_path(rng):
        loss, gradients = xo.linear_cross_entropy_and_grad(wrt=wrt, upstream=upstream, **arguments)
    assert_close(loss, definition(**arguments), 10)
    for name, gradient in zip(wrt, gradients, strict=True):
        value = reference.wide(arguments[name])
        assert gradient.shape == value.shape
        # Weights move in proportion, so that zeros stay and divisors do not jump.
        direction = rng.standard_normal(value.shape) * (value if name == "sample_weight" else 1)
        after, before = (
            np.sum(upstream * definition(**arguments | {name: value + step * direction}))
            for step in (1e-6, -1e-6)
        )
        terms = gradient * direction
        error = terms.sum() - (after - before) / 2e-6
        assert abs(error) <= 1e-7 * np.abs(terms).sum() + 1e-9 * (1 + abs(after)), name


@given(rng=generators)
def test_gradients_of_any_dtype_match_the_unfused_calls(rng, target):
    x, w, labels, options = random_call(rng, DTYPES[rng.integers(8)], DTYPES[rng.integers(6)])
    wrt = random_wrt(rng, options)
    with any_path(rng):
        loss, gradients = xo.linear_cross_entropy_and_grad(x, w, labels, wrt=wrt, **options)
    rows, weights = (reference.wide(a).astype(np.float64) for a in (x, w))
    others = tuple(name for name in wrt if name not in ("x", "w"))
    _, (dz, *rest) = xo.cross_entropy_and_grad(
        rows @ weights.T, labels, wrt=("logits", *others), **options
    )
    expected = dict(zip(others, rest, strict=True))
    expected.update(x=dz @ weights, w=dz.reshape(-1, len(w)).T @ rows.reshape(-1, w.shape[1]))
    for name, gradient in zip(wrt, gradients, strict=True):
        size = 10 + 4 * np.abs(expected[name]).max()
        computed = gradient.astype(loss.dtype) if gradient.itemsize > loss.itemsize else gradient
        assert_close(computed, expected[name], size)
    if "w" in wrt:
        assert gradients[wrt.index("w")].dtype == result_dtype(w.dtype).newbyteorder("=")


@pytest.mark.parametrize(
    ("x_dtype", "w_dtype", "loss", "dx", "dw"),
    [
        ("f4", "f4", "f4", "f4", "f4"),
        ("f4", "f8", "f8", "f4", "f8"),
        ("f4", "f2", "f4", "f4", "f2"),
        ("f2", BFLOAT16, "f4", "f2", BFLOAT16),
        ("u1", "f4", "f4", "f4", "f4"),
        ("u1", "u1", "f8", "f8", "f8"),
        ("i8", BFLOAT16, "f8", "f8", BFLOAT16),
    ],
)
def test_dtypes(x_dtype, w_dtype, loss, dx, dw):
    x, w = np.array([[200]], x_dtype), np.array([[2], [1]], w_dtype)
    value, gradients = xo.linear_cross_entropy_and_grad(x, w, [1])
    assert [a.dtype for a in (value, *gradients)] == [np.dtype(d) for d in (loss, dx, dw)]
    assert value == 200  # integers do not wrap around
    assert_array_equal(reference.wide(gradients[1]), [[200], [-200]])


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("order", "CF")
def test_gradients_keep_the_memory_order(order, dtype):
    x, w = np.ones((6, 3), dtype, order), np.ones((50, 3), dtype, order)
    for gradient in xo.linear_cross_entropy_and_grad(x, w, np.arange(6))[1]:
        assert gradient.flags[order]


@pytest.mark.usefixtures("path")
def test_known_values():
    loss = xo.linear_cross_entropy(np.ones((1, 3)), np.zeros((2, 3)), [1], bias=[0, np.log(3)])
    assert_allclose(loss, np.log(4 / 3))
    x, w = np.array([[1.0, 2], [3, -1]]), np.array([[0.5, 0], [0, 1], [1, 1]])
    _, (dx, dw) = xo.linear_cross_entropy_and_grad(x, w, [0, 2], reduction="none", upstream=[0, 1])
    dz = np.exp(w @ x[1]) / np.exp(w @ x[1]).sum() - [0, 0, 1]
    assert_allclose(dx, [[0, 0], dz @ w])
    assert_allclose(dw, np.outer(dz, x[1]))


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("held", [NAN, INF])
@pytest.mark.parametrize(
    "options",
    [
        {"ignore_index": 0},
        {"sample_weight": np.arange(20) % 4 > 0},
        {"class_weight": [0, 1, 1, 1]},
        {"upstream": np.arange(20) % 4 > 0, "reduction": "none"},
    ],
)
def test_weightless_rows_may_hold_anything(options, held):
    rng = np.random.default_rng(0)
    x, w, labels = rng.standard_normal((20, 3)), rng.standard_normal((4, 3)), np.arange(20) % 4
    expected = xo.linear_cross_entropy_and_grad(x, w, labels, **options)[1]
    x[::4, 1] = held
    gradients = xo.linear_cross_entropy_and_grad(x, w, labels, **options)[1]
    assert_allclose(np.concatenate(gradients), np.concatenate(expected), equal_nan=False)
    assert not gradients[0][::4].any()


@pytest.mark.usefixtures("path")
def test_absent_classes_may_hold_anything():
    rng = np.random.default_rng(0)
    x, w, labels = rng.standard_normal((20, 3)), rng.standard_normal((6, 3)), np.arange(20) % 4
    loss, (dx, dw) = xo.linear_cross_entropy_and_grad(x, w[:4], labels)
    w[4:] = [[NAN], [-INF]]
    actual = xo.linear_cross_entropy_and_grad(x, w, labels, where=np.arange(6) < 4)
    assert_allclose(actual[0], loss)
    assert_allclose(np.concatenate(actual[1]), np.concatenate([dx, dw, np.zeros((2, 3))]))


@pytest.mark.usefixtures("path")
def test_nan_in_a_row_that_counts_is_not_hidden():
    x = np.array([[1.0, NAN], [1, 2]])
    loss, (dx, dw) = xo.linear_cross_entropy_and_grad(x, np.ones((3, 2)), [0, 1])
    assert np.isnan(loss) and np.isnan(dw).all()
    assert_array_equal(np.isnan(dx), [[True, True], [False, False]])


@pytest.mark.parametrize("dtype", ["f8", "f2"])
@pytest.mark.parametrize(
    ("rows", "features", "classes", "expected"),
    [((0,), 3, 40, 0), ((2, 0), 3, 4, 0), ((2,), 0, 4, np.log(4)), ((2,), 3, 0, 0)],
)
def test_empty_axes(rows, features, classes, expected, dtype):
    x, w = np.ones((*rows, features), dtype), np.ones((classes, features), dtype)
    labels = np.zeros(rows, int) if classes else np.zeros((*rows, 0))
    loss, gradients = xo.linear_cross_entropy_and_grad(x, w, labels)
    assert_allclose(loss, expected)
    for gradient, argument in zip(gradients, (x, w), strict=True):
        assert_array_equal(gradient, np.zeros_like(argument), strict=True)


@pytest.mark.parametrize("options", [{}, {"scale": -2, "reduction": "sum", "z_loss": 0.1}])
@pytest.mark.parametrize("rows", [4, 3000])
def test_plain_calls_of_few_classes_match_the_unfused_calls(rows, options):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((rows, 7)), rng.standard_normal((3, 7))
    labels = rng.integers(0, 3, rows)
    expected, dz = xo.cross_entropy_and_grad(x @ w.T, labels, **options)
    loss, gradients = xo.linear_cross_entropy_and_grad(x, w, labels, **options)
    assert_allclose([loss, xo.linear_cross_entropy(x, w, labels, **options)], expected)
    assert_allclose(np.concatenate(gradients), np.concatenate([dz @ w, dz.T @ x]))
    with pytest.raises(ValueError, match=r"^linear_cross_entropy: labels holds"):
        xo.linear_cross_entropy(x, w, labels + 3)


def test_weightless_rows_skip_the_products(multiplied):
    x, w = np.ones((100, 8), np.float32), np.ones((5000, 8), np.float32)
    labels, weights = np.arange(100) % 2, np.arange(100) < 60
    xo.linear_cross_entropy_and_grad(x, w, labels, ignore_index=0, sample_weight=weights)
    assert multiplied == {"logits": 30, "x_gradient": 30}
    xo.linear_cross_entropy_and_grad(x, w, labels, ignore_index=0, return_argmax=True)
    assert multiplied == {"logits": 30 + 100, "x_gradient": 30 + 50}


def test_half_precision_gradient_is_summed_in_float32():
    # Each row's term is far below half precision's spacing at the total.
    x, w = np.ones((3000, 2), np.float16), np.zeros((2, 2), np.float16)
    with tiny_chunks(1):
        _, dw = xo.linear_cross_entropy_and_grad(x, w, np.zeros(3000, int), wrt="w")
    assert_array_equal(dw, [[-0.5, -0.5], [0.5, 0.5]])


@pytest.mark.parametrize(
    ("rows", "features", "classes", "dtype", "dense"),
    [
        (20_000, 2, 4000, "f4", False),
        (300, 4, 262_144, "f4", False),
        (300, 2, 131_072, "f8", True),
        (4, 192, 262_144, "f2", False),
    ],
)
def test_workspace_is_bounded(rows, features, classes, dtype, dense, monkeypatch):
    peaks, shrink = [], linear_products.WeightGradient.result

    def result(self):  # NumPy 2.6 traces an array that shrinks in place as two arrays
        peaks.append(tracemalloc.get_traced_memory()[1])
        gradient = shrink(self)
        tracemalloc.reset_peak()
        return gradient

    monkeypatch.setattr(linear_products.WeightGradient, "result", result)
    x, w = np.ones((rows, 2, features), dtype)[:, :1], np.zeros((classes, features), dtype)
    labels = np.zeros((rows, 1), int)
    if dense:
        labels = np.broadcast_to(np.arange(classes) == 0, (rows, 1, classes))
    tracemalloc.start()
    loss, gradients = xo.linear_cross_entropy_and_grad(x, w, labels)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    results = sum(gradient.nbytes for gradient in gradients)
    assert held - results < MIB and max([peak, *peaks]) - results <= 128 * MIB
    assert_allclose(loss, np.log(classes), rtol=1e-6)
    assert_allclose(gradients[1][[0, 1, -1], -1], 1 / classes - np.array([1, 0, 0]), rtol=1e-3)


def test_ctrl_c_stops_a_call_between_chunks(monkeypatch):
    chunks = []

    def interrupted(self, x, out):
        chunks.append(len(x))
        out.fill(0)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(linear_products.Products, "logits", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        xo.linear_cross_entropy(np.ones((5000, 2)), np.ones((5000, 2)), np.zeros(5000, int))
    signal.signal(signal.SIGINT, before)
    assert len(chunks) == 1 and chunks[0] < 5000


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"w": np.ones((3, 90_000))}, xo.ShapeError, r"w has shape \(3, 90000\).*pass w\.T"),
        ({"w": np.ones(3)}, xo.ShapeError, r"must be \(classes, 3\)$"),
        ({"x": 1.0}, xo.ShapeError, "x has shape"),
        ({"x": np.ones((4, 3), complex)}, TypeError, "x has dtype complex128"),
        ({"x": np.ma.ones((4, 3))}, TypeError, "x is a masked array"),
        ({"w": None}, TypeError, "w has dtype object"),
        ({"labels": [0, 1, 2]}, xo.ShapeError, r"labels has shape \(3,\)"),
        ({"labels": [0, 1, 2, 90_000]}, ValueError, "90000 at position 3"),
        ({"bias": np.ones(3)}, xo.ShapeError, "bias has shape"),
        ({"upstream": np.ones(4)}, xo.ShapeError, "upstream"),
        ({"wrt": "logits"}, ValueError, "wrt must be"),
        ({"wrt": "bias"}, ValueError, "no bias was given"),
        ({"softcap": -1}, ValueError, "softcap"),
    ],
)
def test_errors_come_before_any_work(change, error, message, multiplied):
    arguments = {"x": np.ones((4, 3)), "w": np.ones((90_000, 3)), "labels": np.arange(4)}
    with pytest.raises(error, match=f"^linear_cross_entropy_and_grad: .*{message}"):
        xo.linear_cross_entropy_and_grad(**arguments | change)
    assert not multiplied["logits"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_argmax_prefers_the_lowest_number_to_blocks_of_minus_infinity(target, dtype):
    bias = np.full(100_000, -np.inf, dtype)
    x, w = np.zeros((2, 1), dtype), np.zeros((len(bias), 1), dtype)
    for first in (None, 99_995, 50_000):
        if first:
            bias[first] = np.finfo(dtype).min
        argmax = xo.linear_cross_entropy(x, w, [99_995] * 2, bias=bias, return_argmax=True)[1]
        assert argmax.tolist() == [first or 0] * 2


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("held", [INF, 1e308, 1e-320])
def test_extreme_features_raise_no_floating_point_error(held):
    x, w = np.array([[held, -held], [1, 2]]), np.array([[0, 0.3], [4, 4], [-4, 1]])
    labels = np.array([0, 1])
    with np.errstate(all="raise"):
        loss = xo.linear_cross_entropy(x, w, labels)
        assert_array_equal(xo.linear_cross_entropy_and_grad(x, w, labels)[0], loss)
        assert np.geterr()["invalid"] == "raise"
    assert np.isfinite(loss) == (held < 1)
