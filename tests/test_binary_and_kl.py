"""What test_every_op.py does not see of the binary loss and the KL divergence: edges and digits."""

import dask.array as da
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo

from .op_cases import binary_and_kl as reference

INF, NAN = np.inf, np.nan
FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float64])
REDUCTIONS = pytest.mark.parametrize("reduction", ["none", "sum", "mean", "mean_nonzero"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def exact(values):
    return [mpmath.mpf(float(x)) for x in values]


def test_binary_edges(target):
    z, y = [-INF, INF, -INF, 40, -40], [0, 1, 0.9, 1, 0]
    loss, grad = xo.binary_cross_entropy_and_grad(z, y, reduction="none")
    tiny = 4.248354255291589e-18
    assert_allclose(loss, [0, 0, INF, tiny, tiny], rtol=1e-15)
    assert_allclose(grad, [0, 0, -0.9, -tiny, tiny], rtol=1e-15)
    assert np.isnan(xo.binary_cross_entropy([NAN, 0], [1, 1]))
    assert xo.binary_cross_entropy(np.zeros((0, 3)), np.zeros((0, 3))) == 0
    assert_allclose(xo.binary_cross_entropy_and_grad(0.0, True), [np.log(2), -0.5], rtol=1e-15)


@FLOATS
@mpmath.workprec(200)
def test_binary_accuracy(target, dtype, rng):
    reach = -np.log(np.finfo(dtype).tiny) - 3
    z = np.r_[rng.uniform(-reach, reach, 150), rng.normal(0, 2, 150), 1e30, -1e30].astype(dtype)
    y = np.where(rng.random(z.size) < 0.7, rng.integers(0, 2, z.size), rng.random(z.size))
    y, eps, losses = y.astype(dtype), np.finfo(dtype).eps, []
    found = xo.binary_cross_entropy_and_grad(z, y, reduction="none", pos_weight=2.5)
    for x, t, loss, grad in zip(*map(exact, (z, y, *found)), strict=True):
        up, down = (1 - t) / (1 + mpmath.exp(-x)), 2.5 * t / (1 + mpmath.exp(x))
        losses += [2.5 * t * mpmath.log1p(mpmath.exp(-x)) + (1 - t) * mpmath.log1p(mpmath.exp(x))]
        assert abs(loss - losses[-1]) <= 4 * eps * losses[-1] + 1e-320
        assert abs(grad - (up - down)) <= 4 * eps * (up + down) + 1e-320
    long = xo.binary_cross_entropy(np.tile(z[:300], 4000), np.tile(y[:300], 4000), pos_weight=2.5)
    assert_allclose(long, float(mpmath.fsum(losses[:300]) / 300), rtol=4 * eps)


@FLOATS
def test_means_of_huge_losses_and_weights_are_finite(target, dtype):
    lowest = np.full((50, 40), np.finfo(dtype).min)
    assert_allclose(xo.binary_cross_entropy(lowest, lowest < 0), -lowest[0, 0], rtol=1e-6)
    lowest[:, :20] = 0
    assert_allclose(xo.kl_divergence(0 * lowest, lowest), -lowest[0, -1] / 2, rtol=1e-6)
    z = np.array([[0.0, 1.0], [2.0, -1.0]], dtype)
    for f, other in (xo.binary_cross_entropy_and_grad, z > 0), (xo.kl_divergence_and_grad, z.T):
        for size in 1e-200, 1e200:
            results = (f(z, other, sample_weight=np.array([[s], [3 * s]])) for s in (size, 1))
            for a, b in zip(*results, strict=True):
                assert_allclose(a, b, rtol=1e-6)


@REDUCTIONS
def test_entries_outside_where_do_not_count(target, reduction):
    z, y, w = np.array([[1.0, NAN, -2, INF, 3], [0, 7, 1, NAN, 1], [1, NAN, 2, 5, 0]])
    where, wrt = np.array([1, 0, 1, 0, 1], bool), ("logits", "labels", "sample_weight")
    options = {"reduction": reduction, "wrt": wrt}
    loss, grads = xo.binary_cross_entropy_and_grad(z, y, sample_weight=w, where=where, **options)
    kept = xo.binary_cross_entropy_and_grad(z[::2], y[::2], sample_weight=w[::2], **options)
    assert_allclose(loss.sum(), kept[0].sum(), rtol=1e-15)
    assert_allclose(np.array(grads)[:, ::2], kept[1], rtol=1e-15)
    assert not np.array(grads)[:, 1::2].any()
    masked = np.ma.array(z, mask=~where)
    assert_array_equal(
        xo.binary_cross_entropy(masked, y, sample_weight=w, reduction=reduction), loss
    )


@pytest.mark.parametrize("wrap", [np.asarray, xo.lazy, lambda x: da.from_array(x, 2)])
@pytest.mark.parametrize("shapes", [((5, 1), (5,)), ((5,), (5, 1))])
def test_a_last_axis_of_length_one_is_ignored(wrap, shapes, rng):
    z, y, w = rng.random((3, 5))
    wrt = "logits", "labels", "sample_weight"
    wanted = xo.binary_cross_entropy_and_grad(z, y, sample_weight=w, wrt=wrt)
    z, y, w = z.reshape(shapes[0]), y.reshape(shapes[1]), w.reshape(shapes[1])
    loss, grads = xo.binary_cross_entropy_and_grad(wrap(z), wrap(y), sample_weight=wrap(w), wrt=wrt)
    value = (lambda x: x.eval()) if wrap is xo.lazy else np.asarray
    assert_allclose(value(loss), wanted[0])
    for grad, argument, right in zip(grads, (z, y, w), wanted[1], strict=True):
        assert_allclose(value(grad), right.reshape(argument.shape), strict=True)


@pytest.mark.parametrize("bad", [-1, 2, NAN, 1.001, -1e-20, INF])
def test_a_bad_label_is_named_before_anything_is_written(target, bad):
    z, y = np.ones((300, 70), np.float32), np.ones((300, 70))
    y[299, 69] = bad
    with pytest.raises(ValueError, match=r"labels holds .* at position \(299, 69\)"):
        xo.binary_cross_entropy_and_grad(z, y, out=z)
    assert (z == 1).all()
    with pytest.raises(ValueError, match="from 0 to 1"):
        xo.binary_cross_entropy(z, y)


def test_a_bad_label_in_a_chunk_has_its_place_in_the_whole():
    y = da.from_array(np.array([0, 1, 1, 0, 3]), 2)
    with pytest.raises(ValueError, match="binary_cross_entropy: labels holds 3 at position 4"):
        xo.binary_cross_entropy(np.zeros(5), y).compute()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda z: xo.binary_cross_entropy(z, z[0]), "labels has shape"),
        (lambda z: xo.binary_cross_entropy(z, z[:, :1]), "labels has shape"),
        (lambda z: xo.binary_cross_entropy(z, z, sample_weight=z[0]), "sample_weight has shape"),
        (lambda z: xo.binary_cross_entropy(z, z, pos_weight=np.ones(2)), "pos_weight has shape"),
        (lambda z: xo.kl_divergence(z[0], z), "must be the same"),
        (lambda z: xo.kl_divergence_and_grad(z, z, wrt="logits"), "wrt must be"),
        (lambda z: xo.kl_divergence_and_grad(z, z, wrt="sample_weight"), "no sample_weight"),
        (lambda z: xo.cross_entropy(z[0], [1, 0, 1]), r"xo\.binary_cross_entropy\(logits"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.zeros((3, 3)))


def differences(f, x):
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(f(x + step) - f(x - step)) / 2e-6 for step in steps], x.shape)


@REDUCTIONS
@pytest.mark.parametrize("name", ["binary_cross_entropy", "kl_divergence"])
def test_every_gradient_eagerly_and_on_dask(name, reduction, rng):
    a, b = rng.uniform(0.1, 0.9, (2, 4, 3))
    given = {"p_logits": a, "q_logits": b}
    if name == "binary_cross_entropy":
        given = {"logits": a, "labels": b, "bias": rng.random(3)}
    given["sample_weight"] = rng.random((4, 1))
    options = {"reduction": reduction, "scale": -1.5, "where": rng.random((4, 3)) < 0.8}
    if "labels" in given:
        options |= {"pos_weight": rng.random(3), "label_smoothing": 0.2}
    upstream = rng.random(np.shape(getattr(xo, name)(**given, **options)))
    with_grad = getattr(xo, name + "_and_grad")
    _, grads = with_grad(**given, **options, upstream=upstream, wrt=tuple(given))
    chunked = {key: da.from_array(x, 2) for key, x in given.items()}
    _, in_chunks = with_grad(**chunked, **options, upstream=upstream, wrt=tuple(given))
    for key, grad, other in zip(given, grads, da.compute(*in_chunks), strict=True):

        def total(x, key=key):
            return (upstream * getattr(reference, name)(**given | {key: x}, **options)[0]).sum()

        assert_allclose(grad, differences(total, given[key]).astype(float), atol=1e-8)
        assert_allclose(other, grad, atol=1e-14)
        assert_allclose(with_grad(**given, **options, upstream=upstream, wrt=key)[1], grad, 1e-13)


@pytest.mark.parametrize("shape", [(7, 3), (3, 70_000)])
def test_gradients_in_place(target, shape, rng):
    a, b = rng.random((2, *shape))
    for f, wrt in (
        (xo.binary_cross_entropy_and_grad, "logits"),
        (xo.kl_divergence_and_grad, "q_logits"),
        (xo.kl_divergence_and_grad, "p_logits"),
    ):
        for place in 0, 1:
            pair = a.copy(), b.copy()
            loss, grad = f(*pair, wrt=wrt, out=pair[place])
            assert grad is pair[place] and loss == f(a, b)[0]
            assert_array_equal(grad, f(a, b, wrt=wrt)[1])


@pytest.mark.parametrize("padding", [0, 40_000])
def test_divergence_edges(target, padding):
    def divergence(p, q, **options):
        p, q = (np.r_[x[:1], np.full(padding, -INF), x[1:]] for x in (p, q))
        loss, grads = xo.kl_divergence_and_grad(p, q, wrt=("p_logits", "q_logits"), **options)
        return loss, *[np.delete(grad, np.s_[1 : 1 + padding]) for grad in grads]

    loss, dp, dq = divergence([0, np.log(3), -INF], [0, 0, -INF])
    assert_allclose([loss, *dq], [0.130812035941137, 0.25, -0.25, 0], rtol=1e-14)
    assert_allclose(dp, np.log(3) * np.array([-3, 3, 0]) / 16, rtol=1e-14)
    assert_allclose(np.hstack(divergence([0, -INF], [0, 0])), [np.log(2), 0, 0, -0.5, 0.5])
    loss, _, dq = divergence([0, 0], [0, -INF])
    assert_allclose([loss, *dq], [INF, 0.5, -0.5], rtol=1e-15)
    assert divergence([0, -1e4], [0, -INF])[0] == INF == divergence([-1e4, 0], [-INF, 0])[0]
    assert_allclose(divergence([0, -1e308], [0, 0], scale=5.0)[0], np.log(2))
    for p, q in ([0, NAN], [0, -INF]), ([0, 0], [NAN, 0]), ([0, INF], [0, 0]), ([-INF] * 2, [0, 0]):
        assert np.isnan(divergence(p, q)[0])
        assert not np.hstack(divergence(p, q, sample_weight=0.0, reduction="sum")).any()
    assert not np.hstack(divergence([NAN, 1], [0, INF], where=False)).any()


def test_a_masked_row_has_no_weight(rng):
    p, q = rng.random((2, 3, 4))
    masked = np.ma.array(p, mask=np.arange(12).reshape(3, 4) >= 7)
    wanted = xo.kl_divergence(p[:2], q[:2], where=~masked.mask[:2])
    assert_allclose(xo.kl_divergence(masked, q), wanted, rtol=1e-15)
    assert xo.kl_divergence(p[:, :0], q[:, :0]) == 0 == xo.kl_divergence(p[:0], q[:0])


@FLOATS
@pytest.mark.parametrize("shape", [(40, 2), (20, 100), (2, 150_000), (3000, 40)])
@pytest.mark.parametrize("axis", [0, 1])
def test_equal_rows_give_exactly_zero_and_close_ones_no_less(target, dtype, shape, axis, rng):
    p = (np.round(rng.normal(0, 5, shape) * 256) / 256).astype(dtype)
    options = {"axis": axis, "scale": 0.3, "reduction": "none"}
    for q in p.copy(), p + 1000:
        loss, grads = xo.kl_divergence_and_grad(p, q, wrt=("p_logits", "q_logits"), **options)
        assert not loss.any() and not np.any(grads)
    nearest = np.nextafter(p, rng.choice([-INF, INF], shape).astype(dtype))
    assert (xo.kl_divergence(p, nearest, **options) >= 0).all()


@FLOATS
@pytest.mark.parametrize("repeats", [1, 5000])
@pytest.mark.parametrize("spread", [0.1, 3, 20])
@mpmath.workprec(400)
def test_divergence_accuracy(target, dtype, repeats, spread, rng):
    """Repeating every class leaves the divergence as it is, and makes a row of many blocks."""
    eps = np.finfo(dtype).eps
    for noise, shift in (1e-6, 0), (1e-3, 0), (1e-2, 100), (0.3, -2), (1, 0), (10, 0):
        a = np.sort(rng.normal(0, spread, 24)).astype(dtype)
        b = (a + shift + rng.normal(0, noise, a.size)).astype(dtype)
        p, q = ([mpmath.exp(x / 2) for x in exact(row)] for row in (a, b))
        p, q = (np.array(row) / mpmath.fsum(row) for row in (p, q))
        ratios = np.array([mpmath.log(x) for x in p / q])
        wanted = mpmath.fdot(p, ratios)
        rows = np.repeat([a, b], repeats, axis=1)
        loss, grads = xo.kl_divergence_and_grad(*rows, scale=0.5, wrt=("p_logits", "q_logits"))
        bound = (16 + max(np.ptp(a), np.ptp(b)) / 2) * eps
        assert abs(float(loss) - wanted) <= bound * wanted
        for grad, slope in zip(grads, (p * (ratios - wanted), q - p), strict=True):
            error = abs(grad[::repeats].astype(float) * 2 * repeats - slope).max()
            assert error <= bound * max(abs(slope).max(), wanted)


def test_a_lazy_scale_reaches_both_sides(rng):
    p, q = rng.normal(size=(2, 3, 4))
    p[0, 0] = q[0, 0] = -INF
    value, slope = xo.value_and_grad(lambda s: xo.kl_divergence(p, q, scale=s))(np.array(0.7))
    assert_allclose(value, xo.kl_divergence(p, q, scale=0.7))
    assert_allclose(slope, differences(lambda s: xo.kl_divergence(p, q, scale=s), np.array(0.7)))
    _, grad = xo.jit(lambda s: xo.kl_divergence_and_grad(p, q, scale=s))(np.array(0.7))
    assert_allclose(grad, xo.kl_divergence_and_grad(p, q, scale=0.7)[1])
