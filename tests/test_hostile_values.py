"""NaN, infinities, the largest and smallest numbers and masked rows, in every kind of tiling."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_array_equal

import xentops as xo
from xentops.runtime import settings as runtime

from . import reference, reference_windows
from .conftest import use_target
from .strategies import DTYPES, any_layout, broadcastable, generators, random_shape
from .test_windows import random_case, scrambled

INF, NAN = np.inf, np.nan
THREADED = 400_000  # values that wake the threads in either precision
# (rows, classes): blocks that are retained, that are computed again, and that threads share.
LONG = [(1, 40_000), (2, 17_001), (9, 70_000), (1, 410_000), (3, 140_001), (70, 6000), (200, 2100)]
LONG += [(20, 4200), (45_000, 9)]

pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning:tests", "error::RuntimeWarning:xentops"
)


@pytest.fixture
def everywhere(set_threads):
    """Give a function that yields a call's results on each CPU target, with any thread count."""

    def run(function, x, *args, **options):
        for target in runtime.threads.cpu_targets():
            use_target(target)
            bits = set()
            for threads in (1, 2, 5) if x.size >= THREADED else (1,):
                set_threads(threads)
                results = function(x, *args, **options)
                parts = results if isinstance(results, tuple) else [results]
                bits.add(b"".join(part.tobytes("A") for part in map(np.asarray, parts)))
            assert len(bits) == 1, f"the thread count changes the bits on {target}"
            yield results

    before = runtime.active_target()
    yield run
    use_target(before)


def random_rows(rng):
    """Return a shape and its class axis."""
    if rng.random() < 0.12:
        shape, axis = LONG[rng.integers(len(LONG))], int(rng.integers(2))
        return shape if axis else shape[::-1], axis
    shape = list(random_shape(rng, 20_000))
    if rng.random() < 0.05:
        shape[rng.integers(len(shape))] = 0
    return tuple(shape), int(rng.integers(len(shape)))


def random_places(shape, axis, rng):
    """Choose single entries, whole rows, or stretches of rows that can cover whole blocks."""
    kept, classes = (*shape[:axis], 1, *shape[axis + 1 :]), shape[axis]
    if rng.random() < 0.5:
        return rng.random(shape) < rng.choice([0.7 / max(classes, 1), 3 / max(classes, 1), 0.5])
    position = np.arange(classes).reshape(-1, *[1] * (len(shape) - axis - 1))
    start, stop = np.sort(rng.uniform(-classes, 2 * classes, (2, *kept)), 0)
    return (start <= position) & (position < stop) & (rng.random(kept) < 0.7)


def any_strides(array, rng):
    """Sometimes repeat a slice of the array by zero strides."""
    if rng.random() < 0.85:
        return any_layout(array, rng)
    part = array[tuple(map(slice, broadcastable(array.shape, rng, keep_rank=True)))]
    return np.broadcast_to(any_layout(part, rng), array.shape)


def hostile(shape, axis, dtype, rng):
    info = ml_dtypes.finfo(dtype)
    specials = [-INF, -INF, -INF, INF, NAN, info.max, info.min, info.min, info.smallest_subnormal]
    specials += [-info.tiny / 2, -0.0, info.max / 4, 1e4, -1e4, -90, -720]
    values = (rng.standard_normal(shape) * rng.choice([0, 1, 3, 40])).astype(dtype)
    for index in rng.integers(len(specials), size=rng.integers(1, 4)):
        values[random_places(shape, axis, rng)] = specials[index]
    return any_strides(values, rng)


def hostile_logits(rng):
    """Return x, its options, and z as the precision of x rounds it, overflow included."""
    (shape, axis), dtype = random_rows(rng), DTYPES[rng.integers(6)]
    x, options = hostile(shape, axis, dtype, rng), {"axis": axis}
    z = x.astype(np.float64 if dtype.itemsize == 8 else np.float32)
    if rng.random() < 0.3:
        small = broadcastable(shape, rng, keep_rank=True)
        options["bias"] = hostile(small, axis, DTYPES[rng.integers(6)], rng)
    if rng.random() < 0.3:
        # These products are exact, so a fused multiply-add gives the same z.
        options["scale"] = float(rng.choice([0.5, -1, 0, -1 if "bias" in options else 4]))
    if rng.random() < 0.4:
        small = broadcastable(shape, rng, keep_rank=True) if rng.random() < 0.3 else shape
        options["where"] = any_strides(~random_places(small, axis, rng), rng)
    bias = np.asarray(options.get("bias", 0)).astype(z.dtype)
    return x, options, z * options.get("scale", 1) + bias


def assert_agrees(actual, expected, size, overflow=1.0):
    """NaN and infinities must match, and the rest within roundings of `size` and of the value.

    Values from `overflow` times the largest number upwards count as infinite.
    """
    assert np.shape(actual) == np.shape(expected)
    info = ml_dtypes.finfo(actual.dtype)
    eps = 32 * float(np.finfo(np.float64 if info.bits == 64 else np.float32).eps)
    limit = float(info.max) * overflow
    actual, expected = (np.clip(reference.wide(a), -limit, limit) for a in (actual, expected))
    size = np.nan_to_num(reference.wide(size), nan=0)
    allowed = eps * size + (eps + float(info.eps)) * np.abs(expected) + float(info.tiny)
    right = (np.abs(actual - expected) <= allowed) | (np.isnan(actual) & np.isnan(expected))
    assert right.all(), (np.argwhere(~right)[:3], actual[~right][:3], expected[~right][:3])


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
@given(rng=generators)
def test_softmax_family(name, everywhere, rng):
    x, options, z = hostile_logits(rng)
    expected = getattr(reference, name)(z, options["axis"], where=options.get("where"))
    # exp turns the rounding of z - max into a relative error.
    size = -expected * np.log(expected) if name == "softmax" else 1
    for actual in everywhere(getattr(xo, name), x, **options):
        assert_agrees(actual, expected, size)


@given(rng=generators)
def test_weighted_logsumexp(everywhere, rng):
    x, options, z = hostile_logits(rng)
    info, axis = ml_dtypes.finfo(x.dtype), options["axis"]
    b = rng.uniform(0.5, 1, x.shape).astype(x.dtype)
    for special in rng.choice(np.array([0, 0, info.max, info.tiny, info.smallest_subnormal]), 2):
        b[random_places(x.shape, axis, rng)] = special
    sign = rng.choice([1, -1])
    b = any_strides(b if sign > 0 else -b, rng)
    # Extreme weights send a row to float64, so entries that overflow z may count either way.
    exact = reference.logits(x, options.get("scale", 1), options.get("bias"))
    overflowed = ~np.isfinite(z) & (z != exact) & ~np.isnan(exact)
    if overflowed.any():
        b = np.where(overflowed, np.zeros_like(b), b)
    where = (b != 0) & options.get("where", True)
    expected = reference.logsumexp(z, axis, bias=np.log(abs(reference.wide(b))), where=where)
    size = 1 + np.max(abs(np.log(abs(reference.wide(b)))), axis, where=where, initial=0)
    signs = np.where(np.isnan(expected), NAN, sign * (expected != -INF))
    sure = expected != np.finfo(z.dtype).min  # with a tiny weight, that may round to -inf
    for actual, actual_sign in everywhere(xo.logsumexp, x, b=b, return_sign=True, **options):
        assert_agrees(actual, expected, size)
        assert_array_equal(reference.wide(actual_sign)[sure], signs[sure])


@pytest.mark.parametrize("log", [False, True])
@given(rng=generators)
def test_gradients_of_hostile_rows(log, everywhere, rng):
    x, options, _ = hostile_logits(rng)
    y, axis = (xo.log_softmax if log else xo.softmax)(x, **options), options["axis"]
    dy = rng.standard_normal(x.shape).astype(x.dtype)
    dy[random_places(x.shape, axis, rng)] = rng.choice([0, NAN, 1e-40])
    dy = any_strides(dy, rng)
    p, up = np.exp(reference.wide(y)) if log else reference.wide(y), reference.wide(dy)
    absent = y == (-INF if log else 0)
    terms = np.where(absent, 0, up if log else p * up)
    absent |= (np.where(absent, 0, up) == 0).all(axis, keepdims=True)  # even a row of NaN
    expected = np.where(absent, 0, terms - p * terms.sum(axis, keepdims=True))
    # Each probability or term below the smallest normal number may count as 0.
    info = np.finfo(np.float64 if x.itemsize == 8 else np.float32)
    floor = info.tiny / info.eps
    size = abs(terms) + (p + floor) * (abs(terms) + floor).sum(axis, keepdims=True)
    size = np.where(absent, 0, size)
    # So may a subnormal dy, and then its row of NaN gives zeros too.
    may_vanish = np.isnan(p) & (abs(np.where(absent, 0, up)) < info.tiny).all(axis, keepdims=True)
    for actual in everywhere(xo.log_softmax_grad if log else xo.softmax_grad, y, dy, axis):
        assert_agrees(actual, np.where(may_vanish & (actual == 0), 0, expected), size)


def random_targets(shape, axis, rng):
    """Return labels, and the options that only a loss has."""
    rows, classes = (*shape[:axis], *shape[axis + 1 :]), shape[axis]
    options = {"reduction": str(rng.choice(["none"] * 4 + ["sum", "mean", "mean_nonzero"]))}
    if classes == 0 or rng.random() < 0.4:
        labels = rng.uniform(0.5, 1, shape) * random_places(shape, axis, rng) / max(classes, 1)
    else:
        labels = np.array(rng.integers(0, classes, rows))
        if rng.random() < 0.4:
            options["ignore_index"] = -100
            labels[rng.random(rows) < 0.5] = -100
    weights = np.array(rng.choice([0, 0.5, 2], rows))
    if rng.random() < 0.3:
        options["class_weight"] = any_strides(rng.choice([0, 0.5, 2], classes), rng)
    elif rng.random() < 0.3:  # NaN times a class weight of 0 is left open
        spoiled = labels if labels.shape == shape else weights
        spoiled[rng.random(spoiled.shape) * spoiled.size < 2] = NAN
    if rng.random() < 0.4:
        options["sample_weight"] = any_strides(weights, rng)
    for name, values in [("label_smoothing", [0.1, 1.0]), ("softcap", [4.0]), ("z_loss", [0.01])]:
        if rng.random() < 0.25:
            options[name] = float(rng.choice(values))
    return any_strides(labels, rng), options


@given(rng=generators)
def test_loss_and_gradient(everywhere, rng):
    x, options, z = hostile_logits(rng)
    axis, where = options["axis"], options.get("where")
    labels, own = random_targets(x.shape, axis, rng)
    loss, dz = reference.cross_entropy(z, labels, axis, where=where, gradient=True, **own)
    # A sum may overflow before it is divided by the number of classes or rows.
    overflow = 0.01 / max(x.size, 1)
    size = 8 + np.max(abs(dz), axis, keepdims=True, initial=0, where=np.isfinite(dz))
    if "z_loss" in own:
        lse = reference.logsumexp(z, axis, True, where=where, softcap=own.get("softcap"))
        size = size + np.where(np.isfinite(lse), abs(lse), 0) * own["z_loss"]
    scale = options.get("scale", 1)
    for actual in everywhere(xo.cross_entropy, x, labels, **options, **own):
        assert_agrees(actual, loss, 4, overflow)
    for actual, gradient in everywhere(xo.cross_entropy_and_grad, x, labels, **options, **own):
        assert_agrees(actual, loss, 4, overflow)
        if scale:  # 0 times the gradient of a NaN row may be either
            assert_agrees(gradient, dz * scale, size)


def test_the_numpy_path_does_not_warn():
    assert np.isnan(xo.softmax(np.longdouble([INF, 0]), bias=[-INF, 0])).all()


@given(rng=generators)
def test_sums_over_windows_keep_nan_and_infinity_in_place(everywhere, rng):
    dtype = DTYPES[rng.integers(6)]

    def check(name, given_shape, *args, **options):
        values = rng.standard_normal(given_shape)
        for special in (INF, -INF, NAN):
            values[rng.random(given_shape) < rng.choice([0, 2 / values.size, 0.02])] = special
        values = scrambled(values.astype(dtype), rng)
        expected = getattr(reference_windows, name.replace("2d", ""))(values, *args, **options)
        for actual in everywhere(getattr(xo, name), values, *args, **options):
            assert_agrees(actual, expected, 20)
        return expected.shape

    shape, (*window, ceil_mode) = random_case(rng, pooling=True)
    options = {"ceil_mode": ceil_mode, "count_include_pad": rng.random() < 0.5}
    pooled = check("avg_pool2d", shape, *window, **options)
    check("avg_pool2d_grad", pooled, shape, *window, **options)
    shape, window = random_case(rng, pooling=False)
    check("col2im", check("im2col", shape, *window), shape, *window)
