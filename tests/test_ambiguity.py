"""Arguments with two readings get an error whose advice works; their neighbours keep working."""

import itertools

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.special
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo

rng = np.random.default_rng(0)
Z, BINARY = rng.standard_normal(6), np.array([0, 1, 1, 0, 1, 0])
SQUARE, LABELS = rng.standard_normal((3, 3)), np.array([2, 0, 1])


def traced(f, *arrays):
    return xo.jit(f)(*arrays)


def on_dask(f, *arrays):
    return da.compute(f(*(da.from_array(a, 3) for a in arrays)))[0]


WAYS = pytest.mark.parametrize("run", [lambda f, *arrays: f(*arrays), traced, on_dask])


@WAYS
@pytest.mark.parametrize("loss", [xo.cross_entropy, xo.cross_entropy_and_grad])
@pytest.mark.parametrize("shape", [(6,), (6, 1), (1, 6, 1)])
@pytest.mark.parametrize("labels", [BINARY, BINARY == 1, 2 * BINARY - 1])
def test_binary_labels(run, loss, shape, labels):
    with pytest.raises(ValueError, match=r"binary_cross_entropy.*astype\(float\)"):
        run(loss, Z.reshape(shape), labels.reshape(shape))


def test_binary_labels_elsewhere():
    out = np.zeros(6)
    for call in (
        lambda: xo.cross_entropy(list(Z), list(BINARY)),
        lambda: xo.cross_entropy_and_grad(Z, BINARY, out=out),
        lambda: xo.cross_entropy(da.from_array(Z[:, None], 1), BINARY[:, None]),
        lambda: xo.cross_entropy(Z[:, None], BINARY),
        lambda: xo.grad(xo.cross_entropy)(Z, BINARY),
        lambda: xo.linear_cross_entropy(np.eye(6), Z[None], BINARY[:, None]),
        lambda: xo.linear_cross_entropy_and_grad(np.eye(6), Z[None], BINARY[:, None], wrt="w"),
    ):
        with pytest.raises(ValueError, match="binary loss"):
            call()
    assert not out.any()


def test_the_advice_for_binary_labels_works():
    expected = np.logaddexp(0, Z * (1 - 2 * BINARY)).mean()
    assert_allclose(xo.cross_entropy(np.stack([np.zeros_like(Z), Z], axis=-1), BINARY), expected)
    assert_allclose(xo.linear_cross_entropy(np.eye(6), np.vstack([0 * Z, Z]), BINARY), expected)


@WAYS
@pytest.mark.parametrize(
    "labels", [BINARY * 1.0, BINARY[None], np.eye(6, dtype=int)[2], BINARY + 1, BINARY * 0 + 1]
)
def test_one_dense_row(run, labels):
    expected = -(labels * scipy.special.log_softmax(Z)).sum()
    assert_allclose(run(xo.cross_entropy, Z.reshape(labels.shape), labels), expected)


def test_formulas_keep_numpys_meaning():
    def multi_hot(z, t):
        return -(t * xo.log_softmax(z)).sum()

    def by_column(x, b, keep):
        logp = xo.log_softmax(np.where(keep, x + b, -np.inf), 0)
        return xo.logsumexp(x + b, 0).sum() - logp[LABELS, np.arange(3)].sum()

    for f, arrays in (multi_hot, (Z, BINARY)), (by_column, (SQUARE, Z[:3], np.ones(3, bool))):
        assert_allclose(xo.jit(xo.value_and_grad(f))(*arrays)[0], f(*arrays))
        curvature = xo.grad(lambda *a, f=f: (xo.grad(f)(*a) ** 2).sum())
        assert_allclose(xo.jit(curvature)(*arrays), curvature(*arrays))


@WAYS
@pytest.mark.parametrize(
    "function",
    [xo.softmax, xo.log_softmax, xo.logsumexp, lambda x, **k: xo.cross_entropy(x, LABELS, **k)],
)
def test_a_bias_that_fits_two_axes(run, function):
    vector = Z[:3]

    def call(x, operand, axis):
        return run(lambda x, operand: function(x, axis=axis, bias=operand), x, operand)

    with pytest.raises(ValueError, match=r"bias\[:, None\].*bias\[None, :\]"):
        call(SQUARE, vector, 0)
    assert_allclose(call(SQUARE, vector[:, None], 0), function(SQUARE + vector[:, None], axis=0))
    assert_allclose(call(SQUARE, vector[None, :], 0), function(SQUARE + vector, axis=0))
    assert_allclose(call(SQUARE, vector, 1), function(SQUARE + vector, axis=1))
    tall = np.tile(SQUARE, (2, 1))  # its chunks are square
    assert_allclose(call(tall, vector, 0), function(tall + vector, axis=0))


def test_masks_and_weights_broadcast_as_in_numpy():
    assert_allclose(xo.softmax(SQUARE, 0, where=LABELS > 0).sum(0), [1, 0, 1])
    b = np.arange(3.0) + 1
    assert_allclose(xo.special.logsumexp(SQUARE, 0, b), scipy.special.logsumexp(SQUARE, 0, b))
    wide = xo.logsumexp(SQUARE, 2, b=np.ones((2, 1, 1)), bias=b)
    assert_allclose(wide, [scipy.special.logsumexp(SQUARE + b, 1)] * 2)


FRAME = pd.DataFrame(SQUARE, index=[7, 8, 9], columns=list("abc"))
BY_ROW, BY_CLASS = pd.Series(LABELS, FRAME.index), pd.Series([1.0, 2, 3], FRAME.columns)
CUBE = xr.DataArray(SQUARE, coords={"row": [7, 8, 9], "class": list("abc")})


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        (lambda a: xo.cross_entropy(FRAME, a), BY_ROW),
        (lambda a: xo.cross_entropy(FRAME.T, a, axis=0), BY_ROW),
        (lambda a: xo.cross_entropy(FRAME.T, a), FRAME.T),
        (lambda a: xo.cross_entropy(FRAME, a.T), FRAME.T),
        (lambda a: xo.cross_entropy(CUBE, a), CUBE[:, 0].copy(data=LABELS)),
        (lambda a: xo.cross_entropy(SQUARE, BY_ROW, sample_weight=a), BY_ROW),
        (lambda a: xo.cross_entropy(xo.lazy(SQUARE), BY_ROW, sample_weight=a).eval(), BY_ROW),
        (lambda a: xo.cross_entropy(FRAME, LABELS, class_weight=a), BY_CLASS),
        (lambda a: xo.cross_entropy(SQUARE, BY_ROW, class_weight=a), pd.Series([1, 2, 3])),
        (lambda a: xo.cross_entropy_and_grad(FRAME, LABELS, reduction="none", upstream=a), BY_ROW),
        (lambda a: xo.linear_cross_entropy(FRAME, SQUARE, a), BY_ROW),
        (lambda a: xo.linear_cross_entropy(FRAME, a.T, LABELS), FRAME.T),
        (lambda a: xo.linear_cross_entropy(SQUARE, FRAME.T, LABELS, bias=a), BY_CLASS),
        (lambda a: xo.softmax(FRAME, bias=a), BY_CLASS),
        (lambda a: xo.log_softmax(FRAME, where=a), FRAME > 0),
        (lambda a: xo.special.logsumexp(FRAME, 1, a), BY_CLASS),
        (lambda a: xo.softmax_grad(FRAME, a), FRAME),
        (lambda a: xo.dropout_grad(FRAME, a, 0.5), FRAME > 0),
    ],
)
def test_a_shuffled_index(call, argument):
    with pytest.raises(ValueError, match=r"by label.*by position"):
        call(argument[::-1])
    np.testing.assert_equal(call(argument), call(argument.to_numpy()))


@pytest.mark.parametrize("index", [[0, 1, 2], [8, 9, 10], list("cab"), [(1, 2), (0, 1), (0, 0)]])
def test_other_indexes_pair_by_position(index):
    labels = pd.Series(LABELS, pd.Index(index))
    assert xo.cross_entropy(FRAME, labels) == xo.cross_entropy(SQUARE, LABELS)


def test_weights_may_follow_the_columns_in_any_order():
    frame, weights = pd.DataFrame(SQUARE, columns=LABELS), pd.Series([1, 2, 3], LABELS)
    expected = xo.cross_entropy(SQUARE, LABELS, class_weight=[1, 2, 3])
    assert_allclose(xo.cross_entropy(frame, LABELS, class_weight=weights), expected)


def test_transposed_dimensions():
    with pytest.raises(ValueError, match=r"by name.*by position"):
        xo.cross_entropy(CUBE, CUBE.T)
    with pytest.raises(ValueError, match="dimension 'row'"):
        xo.softmax(CUBE, bias=CUBE[:, 0])


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: da.from_array(x, 2, asarray=False)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "mean_nonzero"])
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("weight", [np.arange(1.0, 5), np.arange(1.0, 5)[:, None], np.array([2.0])])
def test_a_masked_row_is_absent(wrap, reduction, dense, weight):
    x = np.ma.masked_invalid(np.insert(SQUARE, 1, np.nan, 0))
    x[0, 1] = np.ma.masked
    labels, rest = np.array([2, -1, 0, 1]), [0, 2, 3]
    labels = np.eye(3)[labels] if dense else labels
    options = {"reduction": reduction, "label_smoothing": 0.1}
    clean = {"logits": x.data[rest], "labels": labels[rest], "where": ~x.mask[rest], **options}
    assert_allclose(xo.cross_entropy(wrap(x), labels, **options), xo.cross_entropy(**clean))

    wrt, few = ("logits", "sample_weight"), weight if weight.size == 1 else weight[rest]
    loss, (dx, dw) = xo.cross_entropy_and_grad(
        wrap(x), labels, sample_weight=weight, wrt=wrt, **options
    )
    expected, (want_dx, want_dw) = xo.cross_entropy_and_grad(**clean, sample_weight=few, wrt=wrt)
    assert_allclose(loss, expected)
    assert_allclose(dx, np.insert(want_dx, 1, 0, 0))
    assert_allclose(dw, want_dw if weight.size == 1 else np.insert(want_dw, 1, 0, 0), atol=1e-15)


def test_a_masked_row_along_the_first_axis():
    x = np.ma.array(SQUARE, np.float32, mask=[[0, 1, 0]] * 3)
    expected = xo.cross_entropy(x.data, LABELS, axis=0, reduction="none") * np.float32([1, 0, 1])
    assert_array_equal(xo.cross_entropy(x, LABELS, axis=0, reduction="none"), expected, strict=True)
    assert xo.cross_entropy(x[:, 1], 0) == 0


def test_a_masked_row_anywhere_in_a_list():
    masked = np.ma.masked_less(Z, 0)
    for rows in [Z, masked], [[Z], [masked]], [1.0, np.ma.masked]:
        with pytest.raises(TypeError, match="masked arrays"):
            xo.softmax(rows)


def test_tensors_that_require_a_gradient():
    torch = pytest.importorskip("torch")
    for value, call in [
        (SQUARE, lambda t: xo.cross_entropy(t, LABELS)),
        (SQUARE, lambda t: xo.linear_cross_entropy(SQUARE, t, LABELS)),
        (SQUARE, lambda t: xo.special.logsumexp(SQUARE, b=t * t)),
        (SQUARE, lambda t: xo.softmax(list(t * 1))),
        (SQUARE, lambda t: xo.max_pool2d(t[None, None], 2)),
        (SQUARE, xo.jit(xo.softmax)),
        (0.5, lambda t: xo.softmax(SQUARE, scale=t)),
        (0.5, lambda t: xo.cross_entropy(SQUARE, LABELS, label_smoothing=t)),
        (0.5, lambda t: xo.dropout(SQUARE, t, rng=0)),
    ]:
        tensor = torch.tensor(value, dtype=torch.float64, requires_grad=True)
        with pytest.raises(TypeError, match=r"requires a gradient.*detach"):
            call(tensor)
        assert_allclose(call(tensor.detach()), call(value))
        with torch.no_grad():
            assert_allclose(call(tensor), call(value))


def test_infinite_complex_sums_follow_the_plain_formula():
    phases = [0.0, -0.0, 0.5, 2.0, -2.5, 5.0, np.inf]
    entries = [complex(size, phase) for size in (np.inf, -np.inf) for phase in phases]
    rows = np.array(list(itertools.product(entries, repeat=2)))
    with np.errstate(all="ignore"):
        expected = np.log(np.exp(rows).sum(axis=1))
    actual = xo.special.logsumexp(rows, 1)
    assert_array_equal(actual.real, expected.real)
    assert_array_equal(actual.imag, expected.imag)
