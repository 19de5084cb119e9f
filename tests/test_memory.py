"""Calls stay inside their arrays, hold no hidden copy, and fail cleanly without memory."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_array_equal

import xentops as xo

from .processes import SANITIZED, run_python
from .strategies import DTYPES, generators, random_shape

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
plain_allocator = pytest.mark.skipif(SANITIZED, reason="under a sanitizer")
STATUS = """
        import numpy as np, xentops as xo
        def status(name):
            return int(open("/proc/self/status").read().split(name + ":")[1].split()[0]) << 10
"""


def fenced(values, rng):
    """Return a copy that starts or ends at an unreadable page."""
    page, size = mmap.PAGESIZE, -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for fence in (0, page + size):
        address = ctypes.c_void_p(memory.ctypes.data + fence)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (size - values.nbytes) * (rng.random() < 0.8)
    flat = memory[start : start + values.nbytes].view(values.dtype)
    copy = flat.reshape(values.shape, order=rng.choice(["C", "F"]))
    copy[...] = values
    return copy


@pytest.mark.usefixtures("target")
@given(rng=generators)
def test_arrays_beside_unreadable_pages(rng):
    shape, dtype = random_shape(rng), DTYPES[rng.integers(6)]
    axis = int(rng.integers(len(shape)))
    x, other, out = (fenced(rng.random(shape).astype(dtype), rng) for _ in range(3))
    labels = fenced(np.array(rng.integers(0, shape[axis], np.delete(shape, axis))), rng)
    options = {"axis": axis}
    if rng.random() < 0.5:
        options |= {"bias": other, "where": fenced(rng.random(shape) < 0.9, rng)}
    expected = xo.softmax(x, **options)
    actual = xo.softmax(x, **options, out=out)
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), 0.01, 1e-7)
    xo.logsumexp(x, b=other, **options)
    xo.softmax_grad(x, other, axis, out=out)
    xo.log_softmax_grad(x, other, axis, out=out)
    xo.cross_entropy_and_grad(x, other, **options, out=out)
    weights = fenced(rng.random(labels.shape), rng), fenced(rng.random(shape[axis]), rng)
    options |= {"sample_weight": weights[0], "class_weight": weights[1]}
    xo.cross_entropy_and_grad(x, labels, **options, return_argmax=True, out=out)
    # Every second value, the last of which ends the array.
    xo.softmax(x.reshape(-1, order="A")[(x.size + 1) % 2 :: 2])


@pytest.mark.usefixtures("target")
@given(rng=generators)
def test_images_beside_unreadable_pages(rng):
    shape = (*rng.integers(1, 4, 2), *rng.integers(3, 40, 2))
    x = fenced(rng.random(shape).astype(DTYPES[rng.integers(6)]), rng)
    kernel = tuple(rng.integers(1, 4, 2))
    window = kernel, tuple(rng.integers(1, 4, 2)), tuple(rng.integers(0, kernel))
    y, indices = xo.max_pool2d(x, *window, return_indices=True)
    assert_array_equal(y, xo.max_pool2d(x.copy(), *window))
    xo.max_pool2d_grad(fenced(y, rng), fenced(indices, rng), shape)
    xo.avg_pool2d_grad(fenced(xo.avg_pool2d(x, *window), rng), shape, *window)
    xo.col2im(fenced(xo.im2col(x, *window), rng), shape, *window)
    xo.dropout_grad(x, fenced(xo.dropout(x, 0.5, rng=0, return_mask=True)[1], rng), 0.5)


@plain_allocator
def test_no_hidden_copies():
    code = """
        x = np.ones((4000, 4000), np.float32)
        out, half, mask, labels = x.copy(), x.astype(np.float16), x > 0, np.zeros(4000, int)
        for call in [
            "xo.softmax(x, out=out)",
            "xo.softmax(x, None, out=x)",
            "xo.log_softmax(x[::-1], 0, bias=half, where=mask[0], out=out.T)",
            "xo.softmax_grad(x, half, out=out)",
            "xo.logsumexp(half[:, ::2], 0, b=x[:1, ::2])",
            "xo.logsumexp(mask)",
            "xo.cross_entropy(half.T, labels, label_smoothing=0.1, where=mask)",
            "xo.cross_entropy_and_grad(x, mask, class_weight=x[0], out=out)",
            "xo.cross_entropy_and_grad(half, labels, bias=x[0], scale=2.0, wrt='bias')",
        ]:
            before = status("VmRSS")
            open("/proc/self/clear_refs", "w").write("5")
            eval(call)
            print(status("VmHWM") - before, call)
    """
    for line in run_python(STATUS + code, OMP_NUM_THREADS="2").stdout.splitlines():
        assert int(line.split()[0]) < 8 << 20, line  # the smallest input takes 16 MB


@plain_allocator
@pytest.mark.parametrize("shape", [(512, 128), (1, 128_256), (16, 50_257)])
def test_repeated_calls_touch_no_fresh_pages(shape):
    code = f"""
        import resource
        x = np.ones({shape}, np.float32)
        for _ in range(2):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            for _ in range(50):
                xo.softmax(x)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    """
    assert int(run_python(STATUS + code, OMP_NUM_THREADS="1").stdout) < 500


@plain_allocator
def test_a_failed_allocation_is_a_memory_error():
    code = """
        import resource
        x = np.ones((64, 60_000), np.float32)
        out, labels, images = x.copy(), np.zeros(64, int), x.reshape(4, 16, 200, 300)
        calls = [
            lambda: xo.softmax(x),
            lambda: xo.softmax(x, out=out),
            lambda: xo.softmax(x[:1], out=out[:1]),
            lambda: xo.cross_entropy_and_grad(x, labels, label_smoothing=0.1, out=out),
            lambda: xo.im2col(images, 3),
            lambda: xo.dropout(x, 0.5, rng=0),
        ]
        xo.dropout(x[0, :4], 0.5, rng=0)  # imports numpy.random
        for spare in [0, 1 << 16, 1 << 20, 6 << 20, 20 << 20]:
            for call in calls:
                resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + spare, -1))
                try:
                    call()
                    outcome = "ran"
                except MemoryError:
                    outcome = "refused"
                resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
                print(outcome)
        print(xo.softmax(x)[0, 0] == np.float32(1 / 60_000))
    """
    printed = run_python(STATUS + code, OMP_NUM_THREADS="4").stdout.split()
    assert set(printed) == {"ran", "refused", "True"}


@plain_allocator
@pytest.mark.stress
def test_a_million_calls_do_not_grow_the_process():
    code = """
        x, labels, images = np.ones((4, 5)), np.zeros(4, int), np.ones((1, 1, 4, 4))
        step = xo.jit(xo.value_and_grad(lambda x: -xo.log_softmax(x)[np.arange(4), labels].mean()))
        def refused():
            try:
                xo.cross_entropy(x, labels - 1)
            except ValueError:
                pass
        for repeats, call in [
            (10**6, lambda: xo.softmax(x)),
            (10**6, lambda: xo.logsumexp(x, 1)),
            (10**6, lambda: xo.cross_entropy_and_grad(x, labels)),
            (10**6, lambda: xo.cross_entropy(x, labels, sample_weight=x[:, 0], reduction="none")),
            (10**6, lambda: xo.max_pool2d(images, 2, return_indices=True)),
            (10**6, lambda: step(x)),
            (10**5, lambda: xo.linear_cross_entropy_and_grad(x, x, labels)),
            (10**5, lambda: xo.dropout(x, 0.5, rng=1)),
            (10**5, refused),
        ]:
            for count in (1000, repeats):
                before = status("VmRSS")
                for _ in range(count):
                    call()
            print(status("VmRSS") - before)
    """
    assert max(map(int, run_python(STATUS + code).stdout.split())) < 1 << 20


@pytest.mark.stress
@pytest.mark.parametrize("shape", [(2**31 + 7,), (2**16 + 1, 2**15), (3, 2**30)])
def test_more_than_2_to_the_31_elements(shape):
    """Needs 7 GB."""
    x = np.zeros(shape, np.float16)
    x.reshape(-1)[-1] = 30
    others = x.size - 1
    np.testing.assert_allclose(xo.logsumexp(x), np.log(others + np.exp(30)), rtol=1e-3)
    labels = np.full(shape[:-1], shape[-1] - 1)
    losses, argmax = xo.cross_entropy(x, labels, reduction="none", return_argmax=True)
    assert argmax.reshape(-1)[-1] == shape[-1] - 1
    expected = np.log1p((shape[-1] - 1) * np.exp(-30))
    np.testing.assert_allclose(losses.reshape(-1)[-1], expected, rtol=5e-6)
    xo.log_softmax(x, 0, out=x)
    expected = -np.log1p((shape[0] - 1) * np.exp(-30))
    np.testing.assert_allclose(x.reshape(-1)[-1], expected, rtol=1e-3, atol=1e-7)
