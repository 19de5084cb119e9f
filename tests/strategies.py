"""Arrays in the shapes, layouts and dtypes that users have."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from . import reference

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype(np.float32), np.dtype(np.float64)]
DTYPES = [*FLOATS, *FLOATS, np.dtype(np.float16), BFLOAT16, np.dtype(np.int32), np.dtype(np.uint8)]
LAYOUTS = ["C", "C", "F", "permuted", "sliced", "stepped", "reversed", "unaligned", "swapped"]

generators = st.integers(0, 2**32).map(np.random.default_rng)


def random_shape(rng, most=60_000):
    """Lengths around the vector widths and tile sizes, with a few long ones."""
    lengths = [1, 2, 3, 4, 5, 7, 8, 10, 15, 16, 17, 31, 33, 64, 100, 130, 515, 1030, 4100, 20_001]
    if rng.random() < 0.1:  # a few classes before a short axis
        shape = tuple(int(rng.integers(*limits)) for limits in [(8, 70), (1, 12), (3, 26)])
        if np.prod(shape) <= most:
            return shape
    while True:
        shape = tuple(int(n) for n in rng.choice(lengths, rng.integers(1, 5)))
        if np.prod(shape) <= most:
            return shape


def laid_out(array, layout, rng):
    """Return an array of the same values that lies differently in memory."""
    array = np.asarray(array)
    if array.ndim == 0 or layout == "C":
        return array.copy()
    if layout == "F":
        return array.copy("F")
    if layout == "swapped":
        return array if array.dtype == BFLOAT16 else array.astype(array.dtype.newbyteorder())
    if layout == "permuted":
        order = rng.permutation(array.ndim)
        return array.transpose(order).copy().transpose(np.argsort(order))
    if layout == "unaligned":
        view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    elif layout == "sliced":
        view = np.zeros([n + 1 for n in array.shape], array.dtype)[(slice(1, None),) * array.ndim]
    else:
        steps = rng.choice([1, 2] if layout == "stepped" else [1, -1], array.ndim)
        view = np.zeros(np.abs(steps) * array.shape, array.dtype)
        view = view[tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    return view


def any_layout(array, rng):
    return laid_out(array, rng.choice(LAYOUTS), rng)


def broadcastable(shape, rng, keep_rank=False):
    shape = tuple(n if rng.random() < 0.6 else 1 for n in shape)
    return shape if keep_rank else shape[rng.integers(0, len(shape) + 1) :]


def random_logits(shape, dtype, rng):
    values = rng.standard_normal(shape) * 3
    return any_layout((np.abs(values) if dtype.kind == "u" else values).astype(dtype), rng)


def random_options(shape, rng):
    options = {}
    if rng.random() < 0.4:
        options["scale"] = float(rng.choice([0.5, -1.25, 2.0]))
    if rng.random() < 0.4:
        options["bias"] = random_logits(broadcastable(shape, rng), DTYPES[rng.integers(8)], rng)
        if options["bias"].ndim == 1 and shape[-1] in shape[:-1]:  # a vector might be ambiguous
            options["bias"] = options["bias"][None]
    if rng.random() < 0.4:
        options["where"] = any_layout(rng.random(broadcastable(shape, rng)) < 0.8, rng)
    return options


def result_dtype(dtype):
    return np.dtype(np.float64) if dtype.kind in "biu" else dtype


def assert_close(actual, expected, size=1.0):
    """Allow the roundings of logits up to about 30, and one of the result's own dtype."""
    dtype = np.asarray(actual).dtype
    computed = 64 * float(np.finfo(np.float64 if dtype.itemsize == 8 else np.float32).eps)
    rtol = computed + float(ml_dtypes.finfo(dtype.newbyteorder("=")).eps)
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(reference.wide(actual), expected, rtol=rtol, atol=computed * size)


def random_axis(ndim, rng):
    if ndim and rng.random() < 0.5:
        return int(rng.integers(-ndim, ndim))
    axes = tuple(rng.permutation(ndim)[: rng.integers(ndim + 1)].tolist())
    return None if rng.random() < 0.3 else axes


def leaves(results):
    """Return the arrays in nested tuples of results."""
    return [b for a in results for b in leaves(a)] if type(results) is tuple else [results]
