"""log_softmax_top_k and categorical, on short rows, rows of one block, and longer ones."""

import sys

import dask.array as da
import mpmath
import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo
from xentops.ops.sampling.categorical import CATEGORICAL

from .op_cases.choosing import kept_classes
from .processes import SANITIZED, run_python
from .test_memory import STATUS

DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])
FILTERS = [{}, {"top_k": 3}, {"top_k": 20, "top_p": 0.8}, {"top_p": 0.6}, {"top_k": 1100}]
LAST_WORD = 2**64 - 1


def hard_rows(n, dtype):
    rng, limits = np.random.default_rng(n), np.finfo(dtype)
    normal, steps = 3 * rng.standard_normal(n), np.arange(n)
    rows = [
        normal,
        np.sort(normal),
        -np.sort(normal),
        np.zeros(n),
        np.round(normal),
        np.where(steps % 2, 0.0, -0.0),
        np.where(steps % (n // 3 + 1) == n // 4, normal, -np.inf),
        np.where(steps < n - 2, limits.min, normal),
        np.full(n, limits.min),
        rng.integers(-50, 50, n) * float(limits.smallest_subnormal),
        -(2.0 ** rng.uniform(limits.minexp, limits.maxexp - 1, n)),
        1 + rng.integers(0, 40, n) * float(limits.eps),
    ]
    return np.array(rows, dtype)


@DTYPES
@pytest.mark.parametrize("n", [1, 2, 17, 64, 65, 1000, 4096, 4097, 20_001])
def test_top_k_of_hard_rows(target, dtype, n):
    x = hard_rows(n, dtype)
    order, log_p = np.argsort(-x, kind="stable"), xo.log_softmax(x)
    for k in {min(k, n) for k in (0, 1, 5, 50, 700, 3000, 5000, n)}:
        values, indices = xo.log_softmax_top_k(x, k)
        assert_array_equal(indices, order[:, :k])
        assert_allclose(values, np.take_along_axis(log_p, indices, 1), 8 * np.finfo(dtype).eps)


@DTYPES
@pytest.mark.parametrize("n", [6, 300, 9000])
def test_top_k_is_within_4_eps(target, dtype, n):
    """Each row has few distinct values, which keeps mpmath quick."""
    rng, k = np.random.default_rng(n), min(n, 100)
    for spread, offset, lead in [(1e-3, 0, 0), (1, 1e4, 0), (30, -50, 0), (1, 0, 70), (1e30, 0, 0)]:
        x = rng.choice(offset + spread * rng.standard_normal(40), n).astype(dtype)
        x[n // 2] += lead
        values, indices = xo.log_softmax_top_k(x, k)
        with mpmath.workdps(80):
            top = mpmath.mpf(float(x.max()))
            terms = zip(*map(np.ndarray.tolist, np.unique(x, return_counts=True)), strict=True)
            log_sum = mpmath.log(mpmath.fsum(count * mpmath.exp(z - top) for z, count in terms))
            exact = np.array([float(z - top - log_sum) for z in x[indices].tolist()])
        bound = np.full(k, 4.0)
        bound[0] += lead / 2  # the winner's tiny value feels the rounding of z - max
        assert np.all(abs(values - exact) <= bound * np.finfo(dtype).eps * abs(exact))


@pytest.mark.parametrize("n", [4, 600, 9000])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_top_k_of_undefined_rows(target, n, bad):
    x, where = np.zeros((4, n)), np.ones((4, n), bool)
    x[0, -1], x[1], where[1, 3:], where[:2, 0], where[2] = bad, -np.inf, False, False, False
    values, indices = xo.log_softmax_top_k(x, 3, where=where)
    assert_array_equal(indices, [[1, 2, 3], [1, 2, 0], [0, 1, 2], [0, 1, 2]])
    assert_allclose(values, np.take_along_axis(xo.log_softmax(x, where=where), indices, 1))


def test_top_k_gradient_keeps_a_winners_digits_and_strong_zeros():
    x = np.array([[0, -50, -np.inf], [np.nan, 0, 1]])
    weights = np.array([[1.0, 0, np.inf], [0, 0, 0]])

    def total(x):
        values = xo.log_softmax_top_k(x, 3)[0]
        return np.where(weights != 0, values * weights, 0).sum()

    with np.errstate(invalid="ignore"):
        assert_allclose(xo.grad(total)(x), [[np.exp(-50), -np.exp(-50), 0], [0, 0, 0]], 1e-13)


def assert_frequencies(draws, p):
    """A chi-square test, in which rare classes are pooled with their neighbours."""
    counts = np.bincount(draws, minlength=len(p))
    assert not counts[p == 0].any()
    expected = p * len(draws)
    pools = np.unique(np.floor(np.cumsum(expected) / 20 - 1e-9)[p > 0], return_inverse=True)[1]
    counts, expected = (np.bincount(pools, values[p > 0]) for values in (counts, expected))
    assert len(counts) == 1 or scipy.stats.chisquare(counts, expected).pvalue > 1e-5


@DTYPES
@pytest.mark.parametrize(("n", "rows"), [(7, 50_000), (90, 20_000), (700, 5000), (9000, 1000)])
@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_frequencies(target, dtype, n, rows, options):
    rng = np.random.default_rng(n)
    z = np.where(rng.random(n) < 0.2, -np.inf, np.round(4 * rng.standard_normal(n)) / 2)
    p = scipy.special.softmax(np.where(kept_classes(z, **options), z, -np.inf))
    logits = np.broadcast_to(z.astype(dtype), (rows, n))
    assert_frequencies(xo.categorical(logits, rng=rng, **options), p)


@pytest.mark.parametrize(("n", "rows"), [(64, 2_000_000), (4000, 50_000), (50_000, 4000)])
def test_frequencies_in_the_far_tail(n, rows):
    """Classes so light that they hold no whole ticket, behind one that absorbs them in float32."""
    z = np.full(n, -13.0 if n < 5000 else -15.5, np.float32)
    z[0], z[1::2] = 0, z[1::2] - 1.5
    draws = xo.categorical(np.broadcast_to(z, (rows, n)), rng=n)
    groups = np.where(np.arange(n) == 0, 0, 1 + np.arange(n) % 2)
    p = np.bincount(groups, scipy.special.softmax(z.astype(float)))
    assert scipy.stats.chisquare(np.bincount(groups[draws]), p * rows).pvalue > 1e-4
    assert scipy.stats.kstest(draws[draws > 0] / n, "uniform").pvalue > 1e-4


@DTYPES
@pytest.mark.parametrize("n", [20, 100, 600, 9000])
def test_filters_on_hard_rows(target, dtype, n):
    x = hard_rows(n, dtype)
    for options in [*FILTERS, {"top_k": 1}, {"top_p": 1e-300}, {"top_p": 0.0123}]:
        draws = xo.categorical(np.broadcast_to(x, (10, *x.shape)), rng=0, **options)
        assert kept_classes(x, **options)[np.arange(len(x)), draws].all()


@DTYPES
@pytest.mark.parametrize("padding", [0, 400, 5000])
def test_a_run_that_just_reaches_top_p_ends_there(dtype, padding):
    for p, top_p, count in [
        *[([0.1] * 10, i / 10, i) for i in range(1, 11)],
        ([0.5, 0.3, 0.2], 0.5, 1),
        ([0.5, 0.3, 0.2], 0.8, 2),
        ([0.5, 0.3, 0.2], 0.8001, 3),
    ]:
        z = np.r_[np.log(p), [-np.inf] * padding].astype(dtype)
        draws = xo.categorical(np.broadcast_to(z, (200, len(z))), top_p=top_p, rng=0)
        assert set(draws) == set(range(count))


def draw_with(z, first, second=0, **options):
    """Draw with chosen random words, by running Philox backwards to a position and a key."""
    mask = 2**32 - 1
    a, b, c, d = first & mask, first >> 32, second & mask, second >> 32
    for step in reversed(range(10)):
        old_a, old_c = d * pow(0xD2511F53, -1, 2**32) & mask, b * pow(0xCD9E8D57, -1, 2**32) & mask
        b = a ^ old_c * 0xCD9E8D57 >> 32 ^ step * 0x9E3779B9 & mask
        d = c ^ old_a * 0xD2511F53 >> 32 ^ step * 0xBB67AE85 & mask
        a, c = old_a, old_c
    inputs = z, None, None, np.array([0, d << 32 | c], np.uint64)
    params = {"axis": -1, "scale": 1.0, "top_k": None, "top_p": None} | options
    return CATEGORICAL.bound(inputs, params).run(*inputs, place=(b << 32 | a,))


@DTYPES
@pytest.mark.parametrize("padding", [0, 400, 5000])
@pytest.mark.parametrize("options", [{}, {"top_k": 4}, {"top_p": 0.9}], ids=str)
def test_the_ends_of_the_uniform_draw_no_impossible_class(target, dtype, padding, options):
    z = np.array([-np.inf, 0, -np.inf, 0, -np.inf] + [-np.inf] * padding, dtype)
    assert draw_with(z, 0, **options) == 1
    for second in (0, 1, LAST_WORD):
        assert draw_with(z, LAST_WORD, second, **options) in (1, 3)


def first_word(holds):
    """Return the least word for which a rising condition holds, or 2**64."""
    low, high = 0, 2**64
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle + 1, high)
    return low


@DTYPES
@pytest.mark.parametrize("padding", [0, 400])
def test_each_probability_is_within_its_bound(target, dtype, padding):
    """Measure the share of the random words that draws each class, at once or by its spare ticket.

    A spare ticket that loses gives an unrelated draw, so it is tried on several neighbouring words.
    """
    z = np.array([0.3, -3.1, -9.9, -11.3, -14, -21.7, -33, -0.7] + [-np.inf] * padding, dtype)
    gaps = [mpmath.mpf(float(value)) - float(z[0]) for value in z[:8]]
    ends = [first_word(lambda w, i=i: w > 2**64 - 2**55 or draw_with(z, w) > i) for i in range(7)]
    tickets = round(2**64 * 2**18 / ends[0])  # the winner has 2**18
    whole = np.diff([round(end * tickets / 2**64) for end in [0, *ends]]).tolist()
    whole += [tickets - len(z) - sum(whole)]
    for i in range(1, 8):
        word = (2 * (tickets - len(z) + i) + 1) * 2**63 // tickets
        wins = first_word(lambda v, i=i, w=word: any(draw_with(z, w + j, v) != i for j in range(9)))
        error = (whole[i] + mpmath.mpf(wins) / 2**64) / 2**18 / mpmath.exp(gaps[i]) - 1
        assert abs(error) <= (2 - gaps[i] / 2) * np.finfo(dtype).eps + 1e-9


@pytest.mark.parametrize("padding", [0, 400])
def test_float32_can_draw_a_class_of_e_to_the_minus_56(target, padding):
    z = np.array([0] + [-np.inf] * padding + [-56], np.float32)
    assert draw_with(z, LAST_WORD, 1) == len(z) - 1
    assert draw_with(z, LAST_WORD, 4) == 0


@pytest.mark.parametrize("n", [10, 50, 300, 9000])
@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_draws_depend_on_neither_layout_nor_chunks(n, options):
    x = np.random.default_rng(0).standard_normal((5, n, 18), np.float32)
    expected = xo.categorical(x, 1, rng=7, **options)
    packed = np.ascontiguousarray(x.swapaxes(1, 2))
    assert_array_equal(xo.categorical(packed, rng=7, **options), expected)
    assert_array_equal(xo.categorical(np.asfortranarray(x), 1, rng=7, **options), expected)
    chunked = da.from_array(x, (3, n // 2, 17))
    assert_array_equal(xo.categorical(chunked, 1, rng=7, **options).compute(), expected)


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_threads_may_share_one_row(set_threads, options):
    x, found = np.random.default_rng(0).standard_normal(700_001, np.float32), []
    for count in (1, 2, 5):
        set_threads(count)
        draws = [xo.categorical(x, rng=seed, **options) for seed in range(3)]
        found.append([*draws, *np.concatenate(xo.log_softmax_top_k(x, 9))])
    assert found[0] == found[1] == found[2]


def test_lazy_draws_follow_dropouts_rules():
    x = np.random.default_rng(0).standard_normal((100, 9))
    eager, lazy = np.random.default_rng(1), np.random.default_rng(1)
    step = xo.jit(lambda x, t, k: xo.categorical(x, scale=1 / t, top_k=k, rng=lazy))
    for t, k in [(0.5, 3), (0.5, 3), (2.0, 4)]:
        assert_array_equal(step(x, t, k), xo.categorical(x, scale=1 / t, top_k=k, rng=eager))
    seeded = xo.jit(lambda x: xo.categorical(x, rng=3))
    assert_array_equal([seeded(x), seeded(x)], [xo.categorical(x, rng=3)] * 2)
    fresh = xo.categorical(xo.lazy(x))
    assert not np.array_equal(fresh.eval(), fresh.eval())


def test_a_gradient_sees_the_same_draw():
    def score(x):
        picks = xo.categorical(x)[:, None]
        return np.take_along_axis(xo.log_softmax(x), picks, 1).sum()

    x = np.random.default_rng(0).standard_normal((50, 4))
    value, gradient = xo.value_and_grad(score)(x)
    assert_allclose(value, xo.log_softmax(x)[gradient > 0].sum())


@pytest.mark.parametrize("n", [5, 100, 600, 9000])
@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_a_row_with_nothing_to_draw_leaves_the_generator(target, n, options):
    rng, good = np.random.default_rng(0), np.random.default_rng(1).standard_normal((3, n))
    for part, value in [(slice(None), -np.inf), (0, np.nan), (-1, np.nan), (-1, np.inf)]:
        x = good.copy()
        x[1, part] = value
        with pytest.raises(ValueError, match=r"categorical: row \[1\] has nothing to draw"):
            xo.categorical(x, rng=rng, **options)
    with pytest.raises(ValueError, match="a row has nothing to draw"):
        xo.categorical(good[0], where=False, rng=rng, **options)
    assert rng.random() == np.random.default_rng(0).random()
    assert xo.categorical(x, where=np.isfinite(x), **options)[1] < n - 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_k": 0}, ValueError, "top_k must be at least 1"),
        ({"top_k": 2.0}, TypeError, "top_k must be an int"),
        ({"top_p": 0}, ValueError, "top_p must be above 0 and at most 1"),
        ({"top_p": 90}, ValueError, "top_p must be above 0 and at most 1"),
        ({"top_p": np.nan}, ValueError, "top_p must be finite"),
        ({"axis": (0, 1)}, TypeError, "axis must be an int"),
        ({"axis": 2}, ValueError, "out of bounds"),
        ({"logits": np.zeros((2, 0))}, ValueError, "no class to draw"),
    ],
)
def test_bad_arguments_leave_the_generator(options, error, message):
    rng = np.random.default_rng(0)
    with pytest.raises(error, match=f"categorical: .*{message}"):
        xo.categorical(**{"logits": np.zeros((2, 3)), "rng": rng} | options)
    assert rng.random() == np.random.default_rng(0).random()


def test_k_must_fit_the_row():
    for k in (-1, 4):
        with pytest.raises(ValueError, match=f"k must be from 0 to the row's length, 3, got {k}"):
            xo.log_softmax_top_k(np.zeros((5, 3)), k)
    values, _ = xo.log_softmax_top_k(xo.placeholder("x", ("n",)), 4)
    with pytest.raises(ValueError, match="4"):
        values.eval(x=np.zeros(3))


def test_no_rows():
    assert xo.categorical(np.zeros((0, 3))).shape == xo.categorical(np.zeros((0, 0))).shape == (0,)
    assert xo.log_softmax_top_k(np.zeros((0, 3)), 2)[1].shape == (0, 2)


@pytest.mark.skipif(sys.platform != "linux" or SANITIZED, reason="reads /proc")
def test_a_long_row_needs_no_temporary_of_its_size():
    run_python(
        STATUS
        + """
        x = np.arange(8_000_000, dtype=np.float32)
        xo.categorical(x[:500_000], top_k=2)
        before = status("VmHWM")
        xo.log_softmax_top_k(x, 1000), xo.log_softmax_top_k(x, 100_000)
        for k in (None, 50, 4_000_000):
            xo.categorical(x, scale=1e-7, top_k=k, top_p=0.5)
        assert status("VmHWM") - before < x.nbytes / 4
        """
    )
