"""Ragged groups and prefixes. test_every_op.py covers layouts, dtypes and the usual options."""

import functools
import tracemalloc

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo

from .op_cases import segments as reference

INF, NAN = np.inf, np.nan
GROUPED = ("segment_logsumexp", "segment_softmax", "segment_log_softmax")
HOSTILE = st.sampled_from([-INF, -INF, INF, NAN, 0.0, 1.0, -800.0, 800.0, 1e300, -1e300])
by_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def pull_back(function, x, upstream, *args, **options):
    return xo.grad(lambda x, g: (function(x, *args, **options) * g).sum())(x, upstream)


def test_inputs_that_broke_other_libraries(target):
    pair = 2.313261687518223
    assert_allclose(xo.logcumsumexp([-INF, -INF, 1, -INF, 2]), [-INF, -INF, 1, 1, pair], 1e-15)
    assert_array_equal(xo.logcumsumexp([INF, INF, 1]), [INF] * 3)
    found = xo.segment_logsumexp([-INF, 1, 2], [0, 2, 2], 4)
    assert_allclose(found, [-INF, -INF, pair, -INF], 1e-15)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(HOSTILE, st.integers(0, 3), st.booleans()), max_size=9), st.integers(0, 3)
)
def test_each_group_is_a_row(target, entries, variant):
    entries = sorted(entries, key=lambda entry: entry[1]) if variant % 2 else entries
    x, ids, where = (np.array([e[i] for e in entries], t) for i, t in enumerate([float, int, bool]))
    if variant > 1:
        x, where = np.repeat(x[:, None], 9, 1), where[:, None]
    sums = xo.segment_logsumexp(x, ids, 4, where=where)
    for own in range(4):
        rows = ids == own
        assert_allclose(sums[own], xo.logsumexp(x[rows], 0, where=where[rows]), 1e-14)
        for name in "softmax", "log_softmax":
            found = getattr(xo, "segment_" + name)(x, ids, where=where)[rows]
            assert_allclose(found, getattr(xo, name)(x[rows], 0, where=where[rows]), 1e-14)


@settings(max_examples=40)
@given(st.lists(HOSTILE, min_size=1, max_size=6), st.sampled_from([1, 70, 900]))
def test_hostile_prefixes(target, values, repeats):
    x = np.repeat(values, repeats)
    with np.errstate(all="ignore"):
        expected = reference.logcumsumexp(x, 0).astype(float)
    assert_allclose(xo.logcumsumexp(x), expected, 1e-14)
    assert_allclose(xo.logcumsumexp(x[::-1].copy(), reverse=True), expected[::-1], 1e-14)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("shape", [(9000,), (9000, 2), (3000, 7), (700, 150), (500, 2, 20)])
def test_groups_of_every_length_across_tiles(target, shape, shuffled):
    rng = np.random.default_rng(shape)
    lengths = (shape[0] ** rng.random(300) ** 4).astype(int)
    ids = np.repeat(np.cumsum(rng.integers(1, 3, 300)), lengths)[: shape[0]]
    ids = np.sort(np.resize(ids, shape[0]))
    ids, x = rng.permutation(ids) if shuffled else ids, 5 * rng.standard_normal(shape)
    if len(shape) == 3:
        x = x.transpose(1, 0, 2).copy().transpose(1, 0, 2)
    p = reference.segment_softmax(x, ids)
    for spacing in 1, 100:
        count = ids.max() * spacing + 1
        expected = reference.segment_logsumexp(x[..., :9] if x.ndim > 1 else x, ids, ids.max() + 1)
        found = xo.segment_logsumexp(x[..., :9] if x.ndim > 1 else x, ids * spacing)
        assert len(found) == count
        assert_allclose(found[::spacing], expected, 1e-14, 1e-14)
        assert_allclose(xo.segment_softmax(x, ids * spacing), p, 1e-13)
    g = rng.standard_normal((ids.max() + 1, *shape[1:]))
    assert_allclose(pull_back(xo.segment_logsumexp, x, g, ids), p * g[ids], 1e-13)
    assert xo.segment_softmax(x, ids, out=x) is x
    assert_allclose(x, p, 1e-13)


@by_dtype
@pytest.mark.parametrize(("groups", "columns"), [(3, 5), (700, 8), (150, 19)])
def test_many_rows_in_few_shuffled_groups(target, set_threads, dtype, groups, columns):
    rng, rows = np.random.default_rng(0), 12_000
    ids, tolerance = 2 + rng.integers(groups, size=rows), 100 * np.finfo(dtype).eps
    x, g = rng.standard_normal((2, rows, columns + 1), dtype)[..., 1:]
    x[0, 0] = NAN  # must stay in its group and column
    bias, where = x[1:2].copy(), rng.random((rows, 1)) < 0.99
    z = np.where(where | (ids == ids[0])[:, None], x + bias, -INF)
    where, upstream = z[:, -1:] != -INF, g[: groups + 2]
    totals, weighted = np.zeros((2, groups + 2, columns))
    np.add.at(totals, ids, e := np.exp(z.astype(float)))
    np.add.at(weighted, ids, (p := e / totals[ids]) * g)
    with np.errstate(divide="ignore"):
        expected = [np.log(totals), p, np.log(p), p * upstream[ids], p * (g - weighted[ids])]
    results = []
    for threads, own in (1, x), (3, x.copy()):
        set_threads(threads)
        found = [getattr(xo, name)(own, ids, bias=bias, where=where) for name in GROUPED]
        for function, dy in (xo.segment_logsumexp, upstream), (xo.segment_softmax, g):
            found.append(pull_back(function, z, dy, ids))
        results.append(found)
    for first, second, exact in zip(*results, expected, strict=True):
        assert_array_equal(first, second)
        known = ~np.isnan(exact)
        assert_allclose(first[known], exact[known], tolerance, tolerance / 100)
        assert np.isnan(first[0 if len(first) == rows else ids[0], 0])


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4"])
def test_any_integers_as_ids(dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    names = np.array([limits.min, limits.max, 1, limits.max // 2 + 1, limits.max - 1], dtype)
    numbers, x = rng.integers(5, size=99), rng.standard_normal(99)
    for ids in names[numbers], np.sort(names[numbers]), names[numbers][::-1]:
        assert_allclose(xo.segment_softmax(x, ids), reference.segment_softmax(x, ids), 1e-14)
    expected = reference.segment_logsumexp(x, numbers, 5)
    assert_allclose(xo.segment_logsumexp(x, numbers.astype(dtype)), expected, 1e-14)


def test_many_customer_numbers():
    rng = np.random.default_rng(0)
    ids, x = rng.integers(200_000, size=300_000) << 40, rng.standard_normal(300_000)
    assert_allclose(xo.segment_softmax(x, ids), reference.segment_softmax(x, ids), 1e-14)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("groups", [2, 5000, 300_000])
def test_the_same_bits_on_any_thread_count(set_threads, groups, is_sorted):
    rng = np.random.default_rng(0)
    x, ids = rng.standard_normal(600_000, np.float32), rng.integers(groups, size=600_000)
    ids, results = np.sort(ids) if is_sorted else ids, []
    for threads in 1, 3:
        set_threads(threads)
        results.append([getattr(xo, name)(x, ids) for name in GROUPED] + [xo.logcumsumexp(x)])
    assert all(map(np.array_equal, *results))
    assert_allclose(results[0][2], reference.segment_log_softmax(x, ids), 1e-6)


def test_no_temporary_of_the_input_size():
    x, ids = np.zeros(1_000_000), np.arange(1_000_000) // 2
    shuffled = ids % 10
    for call, results in [
        (lambda: xo.segment_softmax(x, ids, out=x), 0),
        (lambda: xo.segment_log_softmax(x, shuffled, bias=x, out=x), 0),
        (lambda: xo.segment_logsumexp(x, ids), 0.5),
        (lambda: xo.logcumsumexp(x[::-1]), 1),
    ]:
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < (results + 0.05) * x.nbytes


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: xo.segment_logsumexp([1, 2], [0, 2], 2), ValueError, "holds 2.*num_segments, 2"),
        (lambda: xo.segment_logsumexp([1, 2], [0, -1]), ValueError, "holds -1"),
        (lambda: xo.segment_logsumexp([1], np.uint64([2**63])), ValueError, "holds 9223"),
        (lambda: xo.segment_logsumexp([1, 2], [0, 0], -1), ValueError, "not be negative"),
        (lambda: xo.segment_logsumexp([1, 2], [0, 0], 1.0), TypeError, "must be an int"),
        (lambda: xo.segment_logsumexp([1], xo.lazy(np.array([0]))), TypeError, "need num_segments"),
        (lambda: xo.segment_softmax([1, 2], [0.0, 1.0]), TypeError, "must hold integers"),
        (lambda: xo.segment_softmax([1, 2], ["a", "b"]), TypeError, "np.unique"),
        (lambda: xo.segment_softmax([1, 2], [0]), xo.ShapeError, "one id per entry"),
        (lambda: xo.segment_softmax(1.0, 0), xo.ShapeError, "one id per entry"),
        (lambda: xo.segment_softmax(np.eye(2), [0, 0], bias=[0, 1]), xo.ShapeError, "ambiguous"),
        (lambda: xo.logcumsumexp([1.0], 1), np.exceptions.AxisError, "logcumsumexp"),
        (lambda: xo.logcumsumexp([1j]), TypeError, "complex128"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_nothing_to_sum():
    assert xo.segment_logsumexp([], []).shape == xo.segment_softmax([], []).shape == (0,)
    assert_array_equal(xo.segment_logsumexp([], [], 2), [-INF, -INF])
    assert xo.segment_logsumexp(np.ones((2, 0)), [0, 2]).shape == (3, 0)
    assert xo.logcumsumexp(np.ones((3, 0))).shape == (3, 0)


def test_what_is_discarded_adds_nothing_to_a_gradient(target):
    x, ids, g = np.array([0, 0, NAN, -INF, 5, -INF]), [0, 0, 1, 2, 3, 3], np.array([2.0, 0, 1, 1])
    gradient = xo.gradients((xo.segment_logsumexp(x := xo.lazy(x), ids) * g).sum(), x)
    assert_array_equal(gradient.eval(), [1, 1, 0, 0, 1, 0])
    for function, first in (xo.segment_softmax, 0.25), (xo.segment_log_softmax, 0.5):
        gradient = xo.gradients(function(x, ids)[0], x)
        assert_allclose(gradient.eval(), [first, -first, 0, 0, 0, 0], 1e-15)
    x = xo.lazy(np.array([-INF, 1e300, 1e300, -INF, NAN]))
    assert_array_equal(xo.gradients(xo.logcumsumexp(x)[:4].sum(), x).eval(), [0, 2, 1, 0, 0])


# Accuracy. Long rows repeat few values, which keeps mpmath quick and lets roundings pile up.
def _rows():
    rng = np.random.default_rng(0)
    yield from (rng.standard_normal(60) * spread for spread in (1e-3, 1, 10, 300, 1e30))
    yield from (rng.standard_normal(300) + centre for centre in (-5000, -6, 1e6))
    yield np.array([0.0, -17, -30, -80])
    yield np.array([-30.0, 0, -40])
    yield np.linspace(0, 1, 3000)
    yield np.linspace(-300, 300, 3000)
    yield np.append(0, np.full(600_000, -30.1))
    yield rng.choice([0.1, 0.2, -1.3], 600_000)


@functools.cache
@mpmath.workdps(60)
def exact_rows(dtype):
    """Return rows with some ends, and for the prefix up to each its maximum and log1p(the rest)."""
    found = []
    for row in _rows():
        row = row.astype(dtype)
        exp = functools.cache(lambda a, b: mpmath.exp(mpmath.mpf(a) - b))
        ends, logs = np.unique(np.linspace(1, len(row), 5).astype(int)), []
        for end in ends:
            values, counts = (a.tolist() for a in np.unique(row[:end], return_counts=True))
            counts[-1] -= 1
            rest = mpmath.fsum(n * exp(v, values[-1]) for v, n in zip(values, counts, strict=True))
            logs.append((values[-1], mpmath.log1p(rest)))
        found.append((row, ends, logs))
    return found


def assert_within(found, exact, bound, dtype):
    limits = np.finfo(dtype)
    assert abs(float(found) - exact) <= bound * float(limits.eps) + float(limits.tiny)


def assert_log_sum(found, peak, log_sum, row):
    size = abs(peak) + (8 + float(np.ptp(row))) * log_sum
    assert_within(found, peak + log_sum, min(size, abs(peak) + 8 + 8 * log_sum), row.dtype)


@by_dtype
@mpmath.workdps(60)
def test_accuracy_of_prefixes(target, dtype):
    for row, ends, logs in exact_rows(dtype):
        many = np.broadcast_to(row, (9 if len(row) < 10_000 else 1, len(row)))
        for found in xo.logcumsumexp(row), xo.logcumsumexp(many)[-1]:
            for end, (peak, log_sum) in zip(ends, logs, strict=True):
                assert_log_sum(found[end - 1], peak, log_sum, row[:end])
        last = (np.arange(len(row)) == len(row) - 1).astype(dtype)
        assert_probabilities(pull_back(xo.logcumsumexp, row, last), None, row, *logs[-1])


def assert_probabilities(p, log_p, row, peak, log_sum):
    bound = 8 + float(np.ptp(row))
    for i in {row.argmax(), *np.linspace(0, len(row) - 1, 9).astype(int)}:
        exact = (mpmath.mpf(float(row[i])) - peak) - log_sum
        assert_within(p[i], mpmath.exp(exact), bound * mpmath.exp(exact), row.dtype)
        if log_p is not None:
            assert_within(log_p[i], exact, -bound * exact, row.dtype)


@by_dtype
@pytest.mark.parametrize(("is_sorted", "columns"), [(True, 1), (False, 1), (False, 5)])
@mpmath.workdps(60)
def test_accuracy_of_groups(target, dtype, is_sorted, columns):
    rows = [entry for entry in exact_rows(dtype) if columns == 1 or len(entry[0]) < 10_000]
    ids = np.repeat(np.arange(len(rows))[:: 1 if is_sorted else -1], [len(r[0]) for r in rows])
    x = np.concatenate([r[0] for r in rows])[:, None].repeat(columns, 1)
    sums, p, log_p = (getattr(xo, name)(x, ids)[:, -1] for name in GROUPED)
    start = 0
    for row, _, logs in rows:
        assert_log_sum(sums[ids[start]], *logs[-1], row)
        assert_probabilities(p[start:], log_p[start:], row, *logs[-1])
        start += len(row)


@pytest.mark.parametrize(("shape", "axis"), [((5000,), 0), ((2500, 20), 0), ((3, 700), 1)])
@pytest.mark.parametrize("reverse", [False, True])
def test_two_derivatives_of_long_prefixes(target, shape, axis, reverse):
    x, g, u = np.random.default_rng(0).standard_normal((3, *shape))
    x += np.indices(shape)[axis] * (-0.01 if reverse else 0.01)

    def cumsum(values, backward):
        flipped = axis if backward else ()
        return np.flip(np.flip(values, flipped).cumsum(axis), flipped)

    def first(x):
        return pull_back(xo.logcumsumexp, x, g, axis, reverse=reverse)

    e = np.exp(x.astype(np.longdouble))
    sums = cumsum(e, reverse)
    gradient, mean = e * cumsum(g / sums, not reverse), cumsum(u * e, reverse) / sums
    assert_allclose(first(x), gradient, 1e-13, 1e-13)
    second = u * gradient - e * cumsum(g * mean / sums, not reverse)
    assert_allclose(pull_back(first, x, u), second, 1e-12, 1e-12)


@by_dtype
def test_extremes_across_chunks(dtype):
    da = pytest.importorskip("dask.array")
    x = np.array([0, -INF, 1e30, -40, INF, -INF, 1e30, NAN, 1, 2, -1e30], dtype)
    ids = np.array([0, 1, 2, 0, 3, 1, 2, 4, 3, 4, 6])
    chunked, tolerance = da.from_array(x, 2), 50 * np.finfo(dtype).eps
    for name, *count in (GROUPED[0], 8), GROUPED[1:2], GROUPED[2:]:
        found = getattr(xo, name)(chunked, da.from_array(ids, 3), *count)
        assert_allclose(found.compute(), getattr(xo, name)(x, ids, *count), tolerance)
    for reverse in False, True:
        found = xo.logcumsumexp(chunked, reverse=reverse)
        assert found.chunks == chunked.chunks
        assert_allclose(found.compute(), xo.logcumsumexp(x, reverse=reverse), tolerance)
    with pytest.raises(ValueError, match="holds 6"):
        xo.segment_logsumexp(chunked, ids, 6).compute()
    with pytest.raises(TypeError, match="need num_segments"):
        xo.segment_logsumexp(x, da.from_array(ids))
