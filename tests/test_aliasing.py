"""`out` may share memory with any input in any way, and nothing else is written."""

import numpy as np
import pytest
from hypothesis import given
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import xentops as xo

from . import reference
from .strategies import DTYPES, assert_close, generators, leaves, random_shape

pytestmark = pytest.mark.usefixtures("target")
LOGITS = ["x", "bias", "where"]
ROWS = ["sample_weight", "class_weight", "upstream"]
INPUTS = {
    "softmax": LOGITS,
    "log_softmax": LOGITS,
    "logsumexp": [*LOGITS, "b"],
    "softmax_grad": ["y", "dy"],
    "log_softmax_grad": ["y", "dy"],
    "cross_entropy_and_grad": ["logits", "labels", "bias", "where", *ROWS],
}


def view_into(memory, shape, dtype, rng):
    """Return a view near the start of the bytes, in any order of axes and either direction."""
    flat = memory.view(dtype)[rng.choice([0, 0, 1, 17]) :: rng.choice([1, 1, 2])]
    order = rng.permutation(len(shape)) if rng.random() < 0.4 else np.arange(len(shape))
    flat = flat[: int(np.prod(shape))][:: rng.choice([1, 1, -1])]
    return flat.reshape([shape[i] for i in order]).transpose(np.argsort(order))


def random_inputs(name, shape, axis, dtype, rng):
    rows = (*shape[:axis], *shape[axis + 1 :])
    shapes = {"sample_weight": rows, "upstream": rows, "class_weight": (shape[axis],)}
    if rng.random() < 0.3:
        shapes["bias"] = (1, shape[-1])[-len(shape) :]
    inputs = {key: np.array(rng.random(shapes.get(key, shape)), dtype) for key in INPUTS[name]}
    if "where" in inputs:
        inputs["where"] = rng.random(shape) < rng.choice([0.9, 1])
    if "labels" in inputs and rng.random() < 0.5:
        inputs["labels"] = np.array(rng.integers(0, shape[axis], rows))
    required = ("x", "y", "dy", "logits", "labels")
    return {key: a for key, a in inputs.items() if key in required or rng.random() < 0.5}


@pytest.mark.parametrize("name", INPUTS)
@given(rng=generators)
def test_out_overlaps_an_input(name, rng):
    shape, dtype = random_shape(rng, 10_000), DTYPES[rng.integers(6)]
    if rng.random() < 0.05:  # several blocks, and threads
        shape = [(3, 140_001), (2100, 200)][rng.integers(2)]
    options = {"axis": int(rng.integers(len(shape)))}
    inputs = random_inputs(name, shape, options["axis"], dtype, rng)
    if "labels" in inputs:
        dense = inputs["labels"].shape == shape
        others = [k for k in ["bias", "sample_weight", *["labels"] * dense] if k in inputs]
        options["wrt"] = ("logits", *(key for key in others if rng.random() < 0.5))
        options["reduction"] = "none" if "upstream" in inputs else "mean"
        options["label_smoothing"] = float(rng.choice([0, 0.1]))
        options |= {"softcap": [None, None, 4.0][rng.integers(3)], "return_argmax": True}
    function, main = getattr(xo, name), "labels" in inputs
    expected = leaves(function(**inputs, **options))

    memory = np.zeros(16 * int(np.prod(shape)) + 256, np.uint8)
    key = rng.choice(list(inputs))
    shared = view_into(memory, inputs[key].shape, inputs[key].dtype, rng)
    shared[...], inputs[key] = inputs[key], shared
    out = view_into(memory, expected[main].shape, dtype, rng)
    if (shared.shape, shared.dtype) == (out.shape, out.dtype) and rng.random() < 0.5:
        out = shared if rng.random() < 0.5 else shared[...]
    before, out_before = memory.copy(), out.copy()
    results = leaves(function(**inputs, **options, out=out))
    assert results[main] is out
    for actual, wanted in zip(results, expected, strict=True):
        wanted = reference.wide(wanted)
        size = np.max(abs(wanted), initial=1, where=np.isfinite(wanted))
        if actual.dtype.kind == "i":
            assert_array_equal(actual, wanted)
        else:
            assert_close(actual, wanted, size)
    out[...] = out_before
    assert_array_equal(memory, before)


def test_in_place_on_rows_that_share_their_memory():
    row = np.arange(100.0)
    expected = xo.softmax(row)
    x = as_strided(row, (500, 100), (0, 8))  # as a tensor's expand() gives
    assert_close(xo.softmax(x, out=x), np.tile(expected, (500, 1)))


@pytest.mark.parametrize("name", ["cross_entropy", "binary_cross_entropy", "kl_divergence"])
def test_out_holds_the_upstream_that_the_weights_gradient_needs(name):
    rng = np.random.default_rng(0)
    x, other = rng.normal(size=(5, 3)), rng.dirichlet(np.ones(3), 5)
    out = rng.normal(size=x.shape)
    upstream = out[::-1] if name.startswith("binary") else out[:, 0]
    function, first = getattr(xo, f"{name}_and_grad"), "p_logits" if "kl" in name else "logits"
    options = {"sample_weight": rng.random(upstream.shape), "upstream": upstream}
    options |= {"reduction": "none", "wrt": (first, "sample_weight")}
    expected = leaves(function(x, other, **options))
    for found, wanted in zip(leaves(function(x, other, **options, out=out)), expected, strict=True):
        assert_array_equal(found, wanted)
