import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo

from . import reference_windows as reference
from .strategies import DTYPES, FLOATS, any_layout, assert_close, generators, result_dtype

SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 50, 130]


def channels_last(x):
    return x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)


def scrambled(x, rng):
    return channels_last(x) if rng.random() < 0.25 else any_layout(x, rng)


def random_values(shape, dtype, rng):
    return (rng.random(shape) * 100 if dtype.kind in "iu" else rng.standard_normal(shape)).astype(
        dtype
    )


def random_case(rng, pooling):
    """Return a shape and (kernel, stride, padding, then ceil_mode or dilation)."""
    while True:
        shape = (rng.integers(1, 4), rng.choice([1, 2, 3, 5, 16, 19, 40]), *rng.choice(SIZES, 2))
        shape = tuple(map(int, shape))
        kernel = rng.choice([1, 2, 2, 3, 3, 3, 4, 5, 7, 8, 18, 35], 2)
        stride = rng.choice([1, 1, 2, 2, 3, 5, 17], 2)
        padding = rng.integers(0, kernel + (0 if pooling else 3)) * (rng.random() < 0.6)
        dilation = np.ones(2, int) if pooling else rng.choice([1, 1, 1, 2, 5], 2)
        ceil_mode = pooling and rng.random() < 0.4
        if rng.random() < 0.1:
            kernel, padding = np.array(shape[2:]), 0 * padding
        options = zip(shape[2:], kernel, stride, padding, dilation, strict=True)
        windows = np.prod([reference.count(*o, ceil_mode) for o in options])
        if 0 < windows * np.prod([*shape[:2], *kernel]) < 300_000 and kernel.prod() < 300:
            kernel, stride, padding, dilation = map(
                reference.pair, (kernel, stride, padding, dilation)
            )
            return shape, (kernel, stride, padding, ceil_mode if pooling else dilation)


def check_max(x, window, rng):
    *geometry, ceil_mode = window
    expected, positions = reference.max_pool(x, *window)
    y, indices = xo.max_pool2d(x, *geometry, ceil_mode=ceil_mode, return_indices=True)
    assert (y.dtype, indices.dtype) == (result_dtype(x.dtype).newbyteorder("="), np.int64)
    assert_array_equal(y.astype(float), expected)
    assert_array_equal(indices, positions)
    assert_array_equal(xo.max_pool2d(x, *geometry, ceil_mode=ceil_mode).astype(float), expected)
    dy = random_values(y.shape, y.dtype, rng)
    expected = reference.max_pool_grad(dy, indices, x.shape)
    dx = xo.max_pool2d_grad(np.positive(dy, np.empty_like(y)), indices, x.shape)
    assert_close(dx, expected, 10)
    small = indices.astype(np.min_scalar_type(indices.max() * rng.choice([1, -2])))
    assert_close(
        xo.max_pool2d_grad(scrambled(dy, rng), scrambled(small, rng), x.shape), expected, 10
    )


def check_mean(x, window, rng):
    *geometry, ceil_mode = window
    options = {"ceil_mode": ceil_mode, "count_include_pad": rng.random() < 0.5}
    y = xo.avg_pool2d(x, *geometry, **options)
    assert_close(y, reference.avg_pool(x, *geometry, **options))
    clean = xo.avg_pool2d(np.ascontiguousarray(x), *geometry, **options)
    assert y.tobytes() == clean.tobytes() or geometry[0] == x.shape[2:]
    dy = random_values(y.shape, x.dtype.newbyteorder("="), rng)
    expected = reference.avg_pool_grad(dy, x.shape, *geometry, **options)
    for laid_out in (dy, channels_last(dy), any_layout(dy, rng)):
        assert_close(xo.avg_pool2d_grad(laid_out, x.shape, *geometry, **options), expected)


def check_patches(x, window, rng):
    cols = xo.im2col(x, *window)
    assert cols.dtype == result_dtype(x.dtype).newbyteorder("=")
    assert_array_equal(cols.astype(float), reference.im2col(x, *window))
    cols = random_values(cols.shape, x.dtype.newbyteorder("="), rng)
    expected = reference.col2im(cols, x.shape, *window)
    for laid_out in (cols, any_layout(cols, rng)):
        assert_close(xo.col2im(laid_out, x.shape, *window), expected, 10)


@given(rng=generators)
def test_max_pooling(target, rng):
    shape, window = random_case(rng, pooling=True)
    dtype = rng.choice(DTYPES)
    x = random_values(shape, dtype, rng)
    if dtype.kind not in "iu" and rng.random() < 0.6:  # ties of every kind
        x = rng.choice([0, 1, -np.inf, np.inf, np.nan], shape, p=[0.2, 0.1, 0.66, 0.02, 0.02])
    check_max(scrambled(x.astype(dtype), rng), window, rng)


@given(rng=generators)
def test_average_pooling(target, rng):
    shape, window = random_case(rng, pooling=True)
    check_mean(scrambled(random_values(shape, rng.choice(DTYPES), rng), rng), window, rng)


@given(rng=generators)
def test_patches(target, rng):
    shape, window = random_case(rng, pooling=False)
    check_patches(scrambled(random_values(shape, rng.choice(DTYPES), rng), rng), window, rng)


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((1, 1, 500, 400), (3, 2, 1, True)),
        ((1, 2, 5, 20_000), ((2, 3), (1, 2), 1, False)),
        ((1, 2, 20_000, 2), ((3, 2), 1, 1, False)),
        ((1, 1, 80, 3000), ((70, 2), (5, 1), (9, 0), True)),
        ((2, 700, 9, 21), (3, 2, 1, False)),
        ((900, 3, 4, 4), (2, 2, 0, False)),
        ((1, 1, 40, 9000), ((1, 2), (39, 8000), 0, True)),
    ],
)
@pytest.mark.parametrize("lay_out", [np.array, channels_last, np.asfortranarray, np.float16])
def test_pooling_across_tiles(shape, window, lay_out):
    rng = np.random.default_rng(0)
    x = lay_out(rng.standard_normal(shape, np.float32))
    check_max(x, window, rng)
    check_mean(x, window, rng)


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((1, 1, 300, 250), (3, 1, 1, 1)),
        ((1, 2, 3, 30_000), ((2, 3), 2, 1, 1)),
        ((2, 700, 5, 6), (3, 1, 1, 1)),
        ((900, 2, 4, 4), (2, 1, 0, 1)),
        ((1, 2, 250, 260), (3, 2, 40, (100, 70))),
        ((1, 2, 2, 12_000), ((2, 3), 1, 0, (1, 5000))),
        ((1, 1, 1, 5003), ((1, 5000), 1, 0, 1)),
    ],
)
@pytest.mark.parametrize("lay_out", [np.array, channels_last, np.asfortranarray, np.float16])
def test_patches_across_tiles(shape, window, lay_out):
    rng = np.random.default_rng(0)
    check_patches(lay_out(rng.standard_normal(shape, np.float32)), window, rng)


@given(rng=generators)
def test_agrees_with_pytorch(rng):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    shape, (kernel, stride, padding, ceil_mode) = random_case(rng, pooling=True)
    padding = tuple(min(p, k // 2) for p, k in zip(padding, kernel, strict=True))
    x, geometry = rng.integers(0, 9, shape).astype(float), (kernel, stride, padding)
    x[rng.random(shape) < 0.02] = np.nan
    tensor = torch.from_numpy(x)
    try:
        expected = functional.max_pool2d(tensor, *geometry, 1, ceil_mode, return_indices=True)
    except RuntimeError:
        with pytest.raises(xo.ShapeError):
            xo.max_pool2d(x, *geometry, ceil_mode=ceil_mode)
        return
    assert_array_equal(
        xo.max_pool2d(x, *geometry, ceil_mode=ceil_mode, return_indices=True), np.array(expected)
    )
    for counted in (True, False):
        y = xo.avg_pool2d(x, *geometry, ceil_mode=ceil_mode, count_include_pad=counted)
        assert_allclose(y, functional.avg_pool2d(tensor, *geometry, ceil_mode, counted))


def test_patches_make_a_convolution():
    signal = pytest.importorskip("scipy.signal")
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 3, 9, 8)), rng.standard_normal((4, 3, 3, 2))
    expected = [[signal.correlate(image, f, "valid")[0] for f in w] for image in x]
    assert_allclose((xo.im2col(x, (3, 2)) @ w.reshape(4, -1).T).transpose(0, 3, 1, 2), expected)


def test_output_lengths():
    assert xo.max_pool2d(np.zeros((1, 1, 4, 4)), 2, 2).shape == (1, 1, 2, 2)
    assert xo.avg_pool2d(np.zeros((1, 1, 5, 5)), 2, 2, 1, ceil_mode=True).shape == (1, 1, 3, 3)


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_minus_infinity_in_every_lane(target, dtype):
    x = np.tile(np.array([[1, np.nan], [5, 6]], dtype), (1, 1, 1, 37))
    assert np.isnan(xo.max_pool2d(x, 2)).all()
    y, indices = xo.max_pool2d(np.full_like(x, -np.inf), 2, padding=1, return_indices=True)
    assert np.isneginf(y).all()
    assert_array_equal(indices[0, 0], np.add.outer([0, 74], np.maximum(2 * np.arange(38) - 1, 0)))


def test_infinity_stays_in_its_windows(target):
    x = np.ones((1, 1, 40, 80))
    x[0, 0, 3, 3] = np.inf
    assert_array_equal(xo.avg_pool2d(x, 40), [[[[np.inf, 1]]]])


@pytest.mark.parametrize("dtype", FLOATS)
def test_subnormals_survive(target, dtype):
    tiny = np.finfo(dtype).smallest_subnormal * 8
    x = np.full((2, 3, 4, 40), tiny, dtype)
    y, indices = xo.max_pool2d(x, 2, return_indices=True)
    for kept in (y, xo.max_pool2d(x, 2), xo.avg_pool2d(x, 2), xo.im2col(x, 2)):
        assert (kept == tiny).all()
    assert xo.max_pool2d_grad(y, indices, x.shape).max() == tiny
    assert (xo.avg_pool2d_grad(y, x.shape, 2) == tiny / 4).all()
    assert (xo.col2im(xo.im2col(x, 2, 2), x.shape, 2, 2) == tiny).all()


@pytest.mark.parametrize("size", [(1000, 1000), (1, 1_000_000), (1_000_000, 1)])
def test_large_windows_keep_their_digits(size):
    x = np.full((1, 1, *size), 0.1, np.float32)
    assert_allclose(xo.avg_pool2d(x, size), np.float32(0.1), rtol=1e-6)
    x.flat[777_777] = 1
    assert xo.max_pool2d(x, size, return_indices=True)[1] == 777_777


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 35, 7, 9), (3, 1, 1, 1)),
        ((1, 16, 3, 3), (3, 1, 0, 1)),
        ((1, 16, 9, 8), (3, (2, 1), (0, 4), (2, 1))),
        ((1, 16, 9, 8), (3, (1, 2), 1, 1)),
        ((1, 16, 9, 8), (3, 1, 1, (1, 2))),
        ((1, 16, 150, 120), (3, 1, 1, 1)),
    ],
)
def test_3x3_patches_of_many_channels(target, shape, window, dtype):
    rng = np.random.default_rng(0)
    check_patches(rng.standard_normal(shape, dtype), window, rng)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(1, 1, 700, 701), (1, 67, 90, 91), (1, 600, 30, 31)])
@pytest.mark.parametrize("lay_out", [np.array, channels_last, np.float16])
def test_max_gradient_of_large_planes(set_threads, threads, shape, lay_out):
    set_threads(threads)
    rng = np.random.default_rng(0)
    pooled, pixels = (*shape[:2], 20, 21), shape[2] * shape[3]
    dy = lay_out(rng.integers(-4, 5, pooled).astype(np.float32))
    indices = np.empty_like(dy, np.int64)
    indices[...] = rng.integers(pixels, size=pooled)
    expected = reference.max_pool_grad(dy, indices, shape)
    assert_array_equal(xo.max_pool2d_grad(dy, indices, shape), expected)
    indices[0, 0, 7, 7] = pixels
    with pytest.raises(ValueError, match=f"holds {pixels} at"):
        xo.max_pool2d_grad(dy, indices, shape)


def test_far_reaching_windows_cost_nothing():
    x, big = np.arange(6.0).reshape(1, 1, 2, 3), 2**31 - 1
    y, indices = xo.max_pool2d(x, big, big, big - 1, return_indices=True)
    assert_array_equal([y, indices], [[[[[0, 2], [3, 5]]]]] * 2)
    means = xo.avg_pool2d(x, big, big, big - 1, count_include_pad=False)
    assert_array_equal(means[0, 0], [[0, 1.5], [3, 4.5]])
    assert xo.avg_pool2d_grad(y, x.shape, big, big, big - 1, count_include_pad=False).sum() == 10
    cols = xo.im2col(x + 1, 2, big, big, big)
    assert_array_equal(cols[0].sum(-1), [[1, 1], [1, 1]])
    assert_array_equal(xo.col2im(cols, x.shape, 2, big, big, big), [[[[4, 0, 0], [0, 0, 0]]]])


def test_indices_beyond_32_bits():
    column = np.zeros((70_000, 1), np.float32)
    column[69_999] = 1
    x = np.broadcast_to(column, (1, 1, 70_000, 70_000))
    indices = xo.max_pool2d(x, 2, 69_998, return_indices=True)[1]
    assert indices[0, 0, 1, 1] == 69_999 * 70_000 + 69_998


def every_result(x):
    y, indices = xo.max_pool2d(x, 3, 2, 1, return_indices=True)
    cols = xo.im2col(x, 3, 2, 1)
    yield from (y, indices, xo.max_pool2d_grad(y, indices, x.shape), xo.avg_pool2d(x, 3, 2, 1))
    yield from (xo.avg_pool2d_grad(y, x.shape, 3, 2, 1), cols, xo.col2im(cols, x.shape, 3, 2, 1))


@pytest.mark.parametrize("shape", [(5, 7, 60, 61), (1, 1, 600, 610)])
def test_same_bits_for_any_thread_count(set_threads, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append([result.tobytes() for result in every_result(x)])
    assert results[0] == results[1]


def test_results_keep_the_memory_order():
    x = np.zeros((2, 3, 8, 8))
    assert all(result.flags.c_contiguous for result in every_result(x))
    assert all(result.flags.f_contiguous for result in every_result(np.asfortranarray(x)))
    assert all(result.flags.c_contiguous for result in every_result(np.broadcast_to(0.0, x.shape)))
    assert xo.max_pool2d(channels_last(x), 2).strides[1] == 8


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 0, 4, 4)])
def test_empty_batches(shape):
    sizes = [result.size for result in every_result(np.zeros(shape))]
    assert sizes == [0] * 7


def test_patches_of_padding_alone():
    assert_array_equal(xo.im2col(np.zeros((1, 2, 0, 1)), 2, padding=1), np.zeros((1, 1, 2, 8)))
    assert not xo.max_pool2d_grad(
        np.zeros((1, 1, 0, 0)), np.zeros((1, 1, 0, 0), int), (1, 1, 2, 2)
    ).any()


@pytest.mark.parametrize("lay_out", [channels_last, np.asfortranarray, np.float16])
def test_no_hidden_copies(lay_out):
    x = lay_out(np.zeros((4, 8, 128, 128), np.float32))
    tracemalloc.start()
    results = list(every_result(x))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(result.nbytes for result in results) + x.nbytes / 10


X = np.zeros((1, 2, 4, 4))
DY, INDICES = np.zeros((1, 2, 2, 2)), np.zeros((1, 2, 2, 2), int)


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("max_pool2d", (X, 2, 0), ValueError, "stride must be from 1"),
        ("max_pool2d", (X, (2, -1)), ValueError, "kernel must be from 1"),
        ("max_pool2d", (X, 2, 2, 2), ValueError, "padding must be less than the kernel"),
        ("max_pool2d", (X, 5), xo.ShapeError, "larger than the padded image"),
        ("max_pool2d", (X, 2**63 - 1), ValueError, "kernel must be from 1"),
        ("max_pool2d", (X, (2.0, 2.0)), TypeError, "kernel must be an int or a pair"),
        ("max_pool2d", (X, True), TypeError, "kernel must be an int or a pair"),
        ("max_pool2d", (X, [2, 2, 2]), ValueError, "kernel must be an int or a pair"),
        ("max_pool2d", (X[0], 2), xo.ShapeError, r"pass x\[None\]"),
        ("max_pool2d", (X[:, :, :0], 2, 1, 1), xo.ShapeError, "no pixels"),
        ("avg_pool2d", (X.astype(complex), 2), TypeError, "x has dtype complex128"),
        ("avg_pool2d", (np.ma.array(X), 2), TypeError, "masked"),
        ("im2col", (X, 2, 1, 2**63 - 1), ValueError, "padding must be from 0"),
        ("im2col", (X, 2, 1, 2**31 - 1), ValueError, "larger than any array"),
        ("im2col", (X, 2, 1, 0, 0), ValueError, "dilation must be from 1"),
        ("im2col", (X, 2, 1, 0, 4), xo.ShapeError, "larger than the padded image"),
        ("col2im", (X, X.shape, 2), xo.ShapeError, r"cols has shape .* has \(1, 3, 3, 8\)"),
        ("col2im", (X, (4, 4), 2), xo.ShapeError, "4 sizes"),
        ("col2im", (X, 4, 2), TypeError, "shape must be a tuple"),
        ("col2im", (X, (1, 2.0, 4, 4), 2), TypeError, "shape must be a tuple of ints"),
        ("avg_pool2d_grad", (DY, (1, 2, 9, 9), 2), xo.ShapeError, "dy has shape"),
        ("avg_pool2d_grad", (DY, (1, 2, -4, 4), 2), ValueError, "negative"),
        ("max_pool2d_grad", (DY, INDICES[0], X.shape), xo.ShapeError, "indices has shape"),
        ("max_pool2d_grad", (DY, INDICES, (1, 3, 4, 4)), xo.ShapeError, "N and C"),
        ("max_pool2d_grad", (DY, DY, X.shape), TypeError, "must hold integers"),
        ("max_pool2d_grad", (DY, INDICES, (1, 2, 0, 4)), ValueError, r"\[0, 0\)"),
        ("max_pool2d_grad", (DY, INDICES, (1, 2, 2**40, 2**40)), ValueError, "larger than any"),
    ],
)
def test_errors_name_their_cause(name, arguments, error, message):
    xo.max_pool2d(X, (2, 2))  # equal options of the right type must not hide the error
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        getattr(xo, name)(*arguments)


@pytest.mark.parametrize("size", [4, 400])
@pytest.mark.parametrize("lay_out", [np.array, channels_last])
def test_indices_out_of_range(size, lay_out):
    for bad in (-1, size * size, -(2**63), np.uint64(2**64 - 1)):
        indices = INDICES.astype(type(bad))
        indices[0, 1, 1, 0] = bad
        with pytest.raises(ValueError, match=rf"holds {bad} at \(0, 1, 1, 0\)"):
            xo.max_pool2d_grad(lay_out(DY), lay_out(indices), (1, 2, size, size))
