"""Dask results equal the eager ones for any chunking, and no task gathers the data."""

import importlib.util
import math

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from dask.callbacks import Callback
from dask.distributed import Client, LocalCluster
from dask.sizeof import sizeof
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo

from . import reference
from .processes import run_python
from .strategies import (
    DTYPES,
    assert_close,
    broadcastable,
    generators,
    leaves,
    random_axis,
    random_logits,
    random_options,
)

INF, NAN = np.inf, np.nan
PLANNING = hasattr(da.Array, "expr")
not_with_planning = pytest.mark.skipif(PLANNING, reason="the test needs what this backend lacks")
pytestmark = pytest.mark.filterwarnings("error::FutureWarning")


def refuse_to_compute(*_args, **_options):
    raise AssertionError("computed while the graph was built")


@pytest.fixture(autouse=True)
def _nothing_computes_unasked():
    with dask.config.set(scheduler=refuse_to_compute):
        yield


def compute(results, scheduler="sync"):
    return dask.compute(results, scheduler=scheduler)[0]


def chunked(array, rng):
    """Cut at random, into some empty chunks too."""
    cuts = [np.sort(rng.integers(0, n + 1, rng.integers(3))) for n in array.shape]
    chunks = [np.diff([0, *cut, n]).tolist() for cut, n in zip(cuts, array.shape, strict=True)]
    return da.from_array(array, tuple(map(tuple, chunks)))


def assert_as_eager(function, arguments, rng, size=10):
    arrays = [name for name, value in arguments.items() if isinstance(value, np.ndarray)]
    chosen = [name for name in arrays if rng.random() < 0.8] or arrays[:1]
    lazy = function(**arguments | {name: chunked(arguments[name], rng) for name in chosen})
    expected = leaves(function(**arguments))
    for declared, actual, wanted in zip(leaves(lazy), leaves(compute(lazy)), expected, strict=True):
        assert isinstance(declared, da.Array)
        assert declared.shape == actual.shape == wanted.shape
        assert declared.dtype == actual.dtype == wanted.dtype
        if wanted.dtype.kind in "ib":
            assert_array_equal(actual, wanted)
        else:
            assert_close(actual, reference.wide(wanted), size)


def small_shape(rng, least=0):
    return tuple(rng.choice([1, 2, 3, 5, 8], rng.integers(least, 4)).tolist())


def with_special_values(x, rng):
    if x.dtype.kind == "f" and rng.random() < 0.3:
        x[rng.random(x.shape) < rng.choice([0.1, 0.7])] = rng.choice([-INF, -INF, INF, NAN])
    return x


@pytest.mark.parametrize("function", [xo.softmax, xo.log_softmax, xo.logsumexp])
@given(rng=generators)
def test_softmax_family(function, rng):
    shape = small_shape(rng)
    x = with_special_values(random_logits(shape, DTYPES[rng.integers(8)], rng), rng)
    arguments = {"x": x, "axis": random_axis(len(shape), rng), **random_options(shape, rng)}
    if function is xo.logsumexp:
        arguments.update(keepdims=rng.random() < 0.5, return_sign=rng.random() < 0.5)
        if rng.random() < 0.5:
            weights = [0, 1, 2.5] if np.any(x == INF) else [0, 1, 2.5, -1]
            arguments["b"] = np.array(rng.choice(weights, broadcastable(shape, rng)))
    assert_as_eager(function, arguments, rng)


@pytest.mark.parametrize("function", [xo.softmax, xo.log_softmax, xo.logsumexp])
@pytest.mark.parametrize("dtype", "gD")
def test_the_numpy_path(function, dtype):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((4, 9)) * (1 + 1j if dtype == "D" else 1)).astype(dtype)
    actual = compute(function(da.from_array(x, (2, 4)), 1))
    assert actual.dtype == dtype
    assert_allclose(actual, function(x, 1), rtol=100 * np.finfo(dtype).eps)


def loss_arguments(shape, axis, rng):
    """Return labels and options, and the names other than the logits' that `wrt` may hold."""
    classes, kept = shape[axis], (*shape[:axis], 1, *shape[axis + 1 :])
    reduction = str(rng.choice(["none", "sum", "mean", "mean", "mean_nonzero"]))
    given = {"reduction": reduction, **random_options(shape, rng)}
    if rng.random() < 0.4:
        given["labels"] = rng.random(shape) * (rng.random(shape) < 0.7)
    else:
        labels = rng.integers(0, classes, kept)
        given["labels"] = labels.squeeze(axis) if classes == 1 or rng.random() < 0.7 else labels
        if rng.random() < 0.4:
            given["ignore_index"] = 0
    for name in ("sample_weight", "upstream"):
        if rng.random() < 0.5:
            values = rng.choice([0, 0.5, 1, 3], broadcastable(kept, rng, keep_rank=True))
            values = values.squeeze(axis) if rng.random() < 0.7 else values
            given[name] = np.array(2.5) if name == "upstream" and reduction != "none" else values
    if rng.random() < 0.5:
        given["class_weight"] = rng.choice([0, 0.25, 1, 2], classes)
    extras = {"label_smoothing": 0.1, "softcap": 4.0, "z_loss": 0.01, "return_argmax": True}
    given.update({name: value for name, value in extras.items() if rng.random() < 0.3})
    return given, [name for name in ("bias", "sample_weight") if name in given]


def assert_loss_as_eager(name, arguments, names, rng):
    wrt = tuple(rng.permutation(names)[: rng.integers(5)].tolist())
    if wrt:
        assert_as_eager(getattr(xo, f"{name}_and_grad"), {**arguments, "wrt": wrt}, rng, size=100)
    else:
        arguments.pop("upstream", None)
        assert_as_eager(getattr(xo, name), arguments, rng)


@given(rng=generators)
def test_cross_entropy(rng):
    shape = small_shape(rng, least=1)
    axis = int(rng.integers(len(shape)))
    arguments, names = loss_arguments(shape, axis, rng)
    names += ["logits", *["labels"] * (arguments["labels"].shape == shape)]
    logits = random_logits(shape, DTYPES[rng.integers(8)], rng)
    assert_loss_as_eager("cross_entropy", {"logits": logits, "axis": axis, **arguments}, names, rng)


@given(rng=generators)
def test_linear_cross_entropy(rng):
    shape, dtype = small_shape(rng, least=1), DTYPES[rng.integers(6)]
    arguments, names = loss_arguments(shape, len(shape) - 1, rng)
    x, w = (rng.standard_normal((*s, 4)).astype(dtype) for s in (shape[:-1], shape[-1:]))
    arguments.update(x=x, w=w)
    assert_loss_as_eager("linear_cross_entropy", arguments, [*names, "x", "w"], rng)


@settings(max_examples=40)
@given(rng=generators)
def test_draws_do_not_depend_on_the_chunks(rng):
    shape = small_shape(rng)
    x, p = np.array(rng.standard_normal(shape)), np.array(rng.random(broadcastable(shape, rng)))
    assert_as_eager(xo.dropout, {"x": x, "p": 0.4, "rng": 1, "return_mask": True}, rng)
    assert_as_eager(xo.dropout_grad, {"dy": x, "mask": np.array(p < 0.5), "p": 0.4}, rng)
    assert_as_eager(xo.bernoulli, {"p": p, "shape": shape, "rng": 1}, rng)


@pytest.mark.parametrize("wrap", [np.asarray, lambda x: da.from_array(x, 3)])
def test_a_dask_chance_is_not_computed_at_the_call(wrap):
    x, p = np.arange(20.0).reshape(4, 5), da.full(2, 0.25).max()
    y, mask = xo.dropout(wrap(x), p, rng=0, return_mask=True)
    for actual in compute((y, xo.dropout_grad(x, mask, p))):
        assert_array_equal(actual, xo.dropout(x, 0.25, rng=0))
    too_likely = xo.dropout(wrap(x), p + 1)
    with pytest.raises(ValueError, match=r"p must be in \[0, 1\], got 1\.25"):
        compute(too_likely)


def test_a_dask_scalar_counts_as_a_vector():
    assert compute(xo.special.logsumexp(da.ones(2).max(), keepdims=True)).tolist() == [1]


def test_dask_scalars():
    one = da.ones(2).max()
    with pytest.raises(TypeError, match="scale must be a single real number, got a Dask array"):
        xo.softmax([0, 1], scale=one)
    with pytest.raises(TypeError, match="ignore_index must be an int"):
        xo.cross_entropy([0, 1], 0, ignore_index=one.astype(int))
    with pytest.raises(TypeError, match=r"x is a sequence of Dask arrays; pass dask\.array\.stack"):
        xo.softmax([one, one])


def test_two_draws_on_one_array_differ():
    x = da.ones(100, chunks=50)
    first, second = compute((xo.dropout(x, 0.5), xo.dropout(x, 0.5)))
    assert (first != second).any()


def test_digits_survive_a_split_row():
    def split(values, dtype="f"):
        return da.from_array(np.array(values, dtype), 1)

    assert_allclose(compute(xo.log_softmax(split([0, -40])))[0], -4.248354e-18, rtol=1e-6)
    assert_array_equal(compute(xo.softmax(split([1e8, -INF, 1e8]))), [0.5, 0, 0.5])
    assert_allclose(compute(xo.logsumexp(split([0, -40], "d"))), 4.248354255291589e-18, rtol=1e-14)
    assert compute(xo.logsumexp(split([1000, 1000, 999]), b=[1, -1, 1])) == 999
    assert_allclose(compute(xo.cross_entropy(split([17, 0]), 0)), 4.1399376e-8, rtol=1e-6)


@pytest.mark.parametrize("chunk_size", ["128MiB", "1B"])  # rows that are joined, and too long ones
@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
@pytest.mark.parametrize("dtype", "fd")
def test_weights_that_nearly_cancel_between_chunks(chunk_size, wrap, dtype):
    x, b = np.array([1e4, 1e4, 2e4, -INF], dtype), np.array([1, -0.9999, 0, 1], dtype)
    with dask.config.set({"array.chunk-size": chunk_size}):
        actual = compute(xo.logsumexp(da.from_array(x, 1), b=wrap(b)))
    assert_allclose(actual, 1e4 + math.log(1 + float(b[1])), rtol=np.finfo(dtype).eps)


@settings(max_examples=20)
@given(rng=generators)
def test_weights_that_cancel_leave_the_smallest_entry(rng):
    large, order = np.cumsum(rng.uniform(800, 5000, 6)), rng.permutation(13)
    x, b = np.r_[large, large, 2.0][order], np.r_[[1] * 6, [-1] * 6, -1][order]
    result = xo.logsumexp(chunked(x, rng), b=chunked(b, rng), return_sign=True)
    assert_allclose(compute(result), (2, -1), rtol=1e-12)


@settings(max_examples=40)
@given(rng=generators)
def test_signed_weights_on_rows_too_long_to_join(rng):
    shape = small_shape(rng)
    x = with_special_values(random_logits(shape, DTYPES[rng.integers(8)], rng), rng)
    b = np.array(rng.choice([0, 1, 2.5, -1], broadcastable(shape, rng)))
    arguments = {"x": x, "b": b, "axis": random_axis(len(shape), rng), "return_sign": True}
    with dask.config.set({"array.chunk-size": "1B"}):
        assert_as_eager(xo.logsumexp, arguments | random_options(shape, rng), rng)


def test_gradients_of_split_rows_skip_absent_entries():
    y, dy = np.array([0.5, 0.5, 0]), np.array([1, 3, NAN])
    assert_allclose(compute(xo.softmax_grad(da.from_array(y, 1), dy)), [-0.5, 0.5, 0])
    y = np.array([-math.log(2), -math.log(2), -INF])
    assert_allclose(compute(xo.log_softmax_grad(da.from_array(y, 1), dy)), [-1, 1, 0])
    confident = da.from_array(np.array([-math.exp(-40), -40]), 1)
    assert_allclose(compute(xo.log_softmax_grad(confident, [1, 0]))[0], math.exp(-40))


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("weights", [None, np.full(300, 100.0)])
def test_smoothing_over_a_mask_of_the_lowest_number(dtype, weights):
    lowest = np.finfo(dtype).min
    x = da.from_array(np.tile(np.array([0, lowest], dtype), (300, 1)), (100, 1))
    loss = xo.cross_entropy(x, np.zeros(300, int), label_smoothing=0.1, sample_weight=weights)
    assert_allclose(compute(loss), -0.05 * float(lowest), rtol=1e-5)


@pytest.mark.parametrize("w_chunks", [-1, 1])
def test_ignored_rows_may_hold_nan(w_chunks):
    x, w, labels = np.array([[NAN, NAN], [1.0, 2.0]]), np.eye(2), [-100, 1]
    lazy = da.from_array(x), da.from_array(w, w_chunks)
    actual = compute(xo.linear_cross_entropy_and_grad(*lazy, labels, ignore_index=-100))
    expected = xo.linear_cross_entropy_and_grad(x, w, labels, ignore_index=-100)
    for ours, theirs in zip(leaves(actual), leaves(expected), strict=True):
        assert_allclose(ours, theirs, equal_nan=False)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_arrays(shape):
    rng, x = np.random.default_rng(0), np.zeros(shape)
    assert_as_eager(xo.softmax, {"x": x}, rng)
    assert_as_eager(xo.logsumexp, {"x": x, "axis": 1}, rng)
    assert_as_eager(xo.cross_entropy_and_grad, {"logits": x, "labels": x}, rng)


def test_masked_chunks():
    x = np.ma.array(np.arange(6.0).reshape(2, 3), mask=[[0, 1, 0], [1, 0, 0]])
    assert_allclose(compute(xo.softmax(da.from_array(x, 2))), xo.softmax(x))
    with pytest.raises(TypeError, match="softmax: bias is a masked array"):
        xo.softmax(x.data, bias=da.from_array(x, 2))


@not_with_planning
def test_xarray_keeps_its_chunks_lazy():
    scores = xr.DataArray(np.arange(12.0).reshape(3, 4), dims=("class", "sample"))
    core = {"input_core_dims": [["class"]], "output_core_dims": [["class"]]}
    result = xr.apply_ufunc(xo.softmax, scores.chunk(2), dask="allowed", **core)
    assert_allclose(compute(result.data), xo.softmax(scores.values.T))


def test_errors_come_while_the_graph_is_built():
    x = da.zeros((6, 4), chunks=2)
    with pytest.raises(xo.ShapeError, match="cross_entropy: labels has shape"):
        xo.cross_entropy(x, da.zeros(5, dtype=int))
    with pytest.raises(ValueError, match="labels holds 4 at position 5"):
        xo.cross_entropy(x, [0, 0, 0, 0, 0, 4])
    with pytest.raises(ValueError, match=r"softmax: x .* x\.compute_chunk_sizes\(\)"):
        xo.softmax(x.map_blocks(np.copy, chunks=((NAN,) * 3, (2, 2))))
    with pytest.raises(TypeError, match="out cannot be used"):
        xo.softmax(x, out=np.empty(x.shape))
    with pytest.raises(TypeError, match="is a Dask array"):
        xo.custom_op(np.exp, lambda shape: shape)(x)
    with pytest.raises(TypeError, match="is a Dask array"):
        xo.softmax(xo.lazy(np.zeros(x.shape)), bias=x)


def test_a_bad_label_is_named_by_its_position_in_the_whole():
    labels = np.zeros((4, 6), int)
    labels[3, 4] = 7
    loss = xo.cross_entropy(da.zeros((4, 6, 5), chunks=3), da.from_array(labels, 2))
    with pytest.raises(ValueError, match=r"cross_entropy: labels holds 7 at position \(3, 4\)"):
        compute(loss)


def large_jobs(chunks):
    rng = da.random.default_rng(0)
    logits, labels = rng.random((400, 400), chunks=chunks), rng.integers(0, 400, 400, chunks=70)
    x, w = rng.random((400, 400), chunks=(50, 400)), rng.random((400, 400), chunks=chunks)
    return {
        "softmax": (xo.softmax(logits, None), xo.log_softmax(logits, 0)),
        "logsumexp": xo.logsumexp(logits),
        "softmax_grad": xo.softmax_grad(logits, logits),
        "loss": xo.cross_entropy_and_grad(logits, labels, ignore_index=0),
        "linear": xo.linear_cross_entropy_and_grad(x, w, labels),
    }


@pytest.mark.parametrize("chunks", [(50, 400), (400, 50), (140, 140)])
def test_no_task_gathers_the_data(chunks):
    sizes = []
    with Callback(posttask=lambda _key, result, *_: sizes.append(sizeof(result))):
        compute([result.sum() for job in large_jobs(chunks).values() for result in leaves(job)])
    assert 160_000 <= max(sizes) < 200_000


def test_results_keep_the_chunks_of_their_argument():
    jobs = large_jobs((400, 50))
    for result in (*jobs["softmax"], jobs["loss"][1], jobs["linear"][1][1]):
        assert result.chunks == ((400,), (50,) * 8)


def test_the_weight_gradient_is_added_in_a_tree():
    x, labels = da.ones((640, 3), chunks=(10, 3)), da.zeros(640, dtype=int, chunks=10)
    _, dw = xo.linear_cross_entropy_and_grad(x, np.ones((5, 3)), labels, wrt="w")
    dependencies, _ = dask.core.get_deps(dict(dw.dask))
    computed = [[key for key in keys if dependencies[key]] for keys in dependencies.values()]
    assert max(map(len, computed)) <= 4


class CountsThreads(np.ndarray):
    """A chunk that notes the thread count in force when an op reads it."""

    seen = ()

    @property
    def _mask(self):
        if self.size:
            CountsThreads.seen += (xo.get_num_threads(),)
        raise AttributeError


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
def test_each_task_keeps_to_one_thread(scheduler, monkeypatch):
    monkeypatch.setattr(CountsThreads, "seen", ())
    before = xo.get_num_threads()
    x = da.ones((4, 4), chunks=(2, 4)).map_blocks(np.ndarray.view, CountsThreads, dtype=float)
    compute(xo.softmax(x), scheduler)
    assert set(CountsThreads.seen) == {1}
    assert xo.get_num_threads() == before


@pytest.mark.skipif(PLANNING, reason="already running with it")
def test_with_query_planning():
    """Dask picks its backend on import, so this file runs again in a process of its own."""
    code = f"""
        import hypothesis, pytest, tests.conftest
        hypothesis.settings.register_profile("few", hypothesis.settings.default, max_examples=15)
        options = ["-qx", "-pno:cacheprovider", "--hypothesis-profile=few", "-k", "not cluster"]
        pytest.main([{__file__!r}, *options])
    """
    report = run_python(code, DASK_ARRAY__QUERY_PLANNING="True").stdout
    assert " passed" in report and " failed" not in report and " error" not in report, report


def test_arrays_of_the_dask_array_package_are_not_gathered():
    if not importlib.util.find_spec("dask_array"):  # importing it would change Dask's dispatch
        pytest.skip("needs dask-array")
    code = """
        import dask.array, dask_array, numpy as np, pytest, xentops as xo
        x = dask_array.ones((4, 4), chunks=2)
        with dask.config.set(scheduler=pytest.fail), pytest.raises(TypeError) as refusal:
            xo.softmax(x)
        print(xo.softmax(eval(str(refusal.value).partition("convert it with ")[2])).max().compute())
    """
    assert run_python(code, DASK_ARRAY__QUERY_PLANNING="False").stdout == "0.25\n"


def test_on_a_cluster():
    jobs = large_jobs((140, 140))
    expected = compute(jobs)
    with dask.config.set({"array.rechunk.method": "p2p"}):  # what a cluster picks for large jobs
        jobs["loss"] = large_jobs((140, 140))["loss"]
    address = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    http = {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **address, **http) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        actual = compute(jobs, client.get)
        assert set(client.run(xo.get_num_threads).values()) == {1}
    for name in jobs:
        for ours, theirs in zip(leaves(actual[name]), leaves(expected[name]), strict=True):
            # BLAS rounds by its thread count.
            assert_allclose(ours, theirs, rtol=0, atol=1e-13 if name == "linear" else 0)
