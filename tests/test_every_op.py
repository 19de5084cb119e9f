"""What every op must do. The calls and references are in op_cases/."""

import importlib
import inspect
import pickle
import pkgutil

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from numpy.testing import assert_array_equal

import xentops as xo
from xentops import graph
from xentops.graph.node.face import call_traced
from xentops.graph.walk import topological

from . import op_cases, strategies
from .lazy.helpers import assert_gradients, compiled
from .op_cases import CASES
from .reference import wide
from .strategies import any_layout, generators, leaves

for module in pkgutil.iter_modules(op_cases.__path__):
    importlib.import_module(f"{op_cases.__name__}.{module.name}")


def for_every_op(calls):
    """Run a test on so many random calls of each function; more in the longer profiles."""
    count = calls * settings().max_examples // settings.get_profile("quick").max_examples
    chosen = settings(max_examples=count, phases=[Phase.generate])
    every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
    return lambda test: every_case(chosen(given(rng=generators)(test)))


def arrays_in(arguments, but=()):
    return {k: x for k, x in arguments.items() if isinstance(x, np.ndarray) and k not in but}


def varied_call(case, rng, most):
    """Return arguments in any layout, with the data in any dtype."""
    arguments, dtype = case.arguments(rng, most), case.dtypes[rng.integers(len(case.dtypes))]
    for name in case.data or list(arguments)[:1]:
        x = arguments[name]
        arguments[name] = np.asarray(abs(x) if dtype.kind == "u" else x).astype(dtype)
    return arguments | {name: any_layout(x, rng) for name, x in arrays_in(arguments).items()}


def in_terms_of(case, arguments, names):
    """Return the call as a function of these arguments, with a flat tuple of results."""
    return lambda *values: tuple(
        leaves(case.function(**arguments | dict(zip(names, values, strict=True))))
    )


def assert_close(actual, expected):
    """Allow roundings relative to the largest entry, since sums may cancel."""
    for found, wanted in zip(actual, expected, strict=True):
        if found.dtype.kind in "biu":
            assert found.shape == np.shape(wanted)
            assert_array_equal(found, wanted)
        else:
            wanted = wide(wanted)
            largest = np.max(abs(wanted), where=np.isfinite(wanted), initial=1)
            strategies.assert_close(found, wanted, float(largest))


def specs(results):
    return [(x.shape, x.dtype) for x in results]


def bits(arrays):
    return [(x.shape, x.dtype, x.tobytes()) for x in arrays]


def test_every_public_op_has_a_case():
    no_ops = {"ShapeError", "get_num_threads", "set_num_threads", "show_config", "special"}
    assert set(CASES) == set(xo.__all__) - set(graph.__all__) - no_ops


@pytest.mark.usefixtures("target")
@for_every_op(12)
def test_matches_the_reference_and_leaves_its_inputs(case, rng):
    arguments = varied_call(case, rng, int(rng.choice([50, 5000])))
    before = bits(arrays_in(arguments).values())
    results = leaves(case.function(**arguments))
    assert bits(arrays_in(arguments).values()) == before
    if "drawn" in inspect.signature(case.reference).parameters:
        arguments["drawn"] = results
    with np.errstate(all="ignore"):
        expected = leaves(case.reference(**arguments))
    assert_close(results, expected)


@for_every_op(2)
def test_bits_do_not_depend_on_the_threads(case, rng):
    arguments, before, found = varied_call(case, rng, 300_000), xo.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            xo.set_num_threads(count)
            found.append(bits(leaves(case.function(**arguments))))
    finally:
        xo.set_num_threads(before)
    assert all(other == found[0] for other in found[1:])


@for_every_op(6)
def test_lazy_equals_eager_and_survives_a_pickle(case, rng):
    arguments = varied_call(case, rng, 200)
    arrays = arrays_in(arguments, case.whole)
    f, values = in_terms_of(case, arguments, arrays), list(arrays.values())
    expected = f(*values)
    assert specs(f(*map(xo.lazy, values))) == specs(expected)  # as the op declares them
    for named in (False, True):
        function = compiled(f, values, named=named)
        stored, results = pickle.dumps(function), function(*values)  # a call advances its draws
        assert specs(results) == specs(expected)
        assert_close(results, expected)
    assert bits(pickle.loads(stored)(*values)) == bits(results)
    assert pickle.loads(pickle.dumps(case.function)) is case.function


@for_every_op(3)
def test_two_derivatives_match_finite_differences(case, rng):
    arguments = case.arguments(rng, 30)
    arrays = arrays_in(arguments, case.fixed + case.whole)
    arrays = {name: x for name, x in arrays.items() if x.dtype.kind == "f"}
    f = in_terms_of(case, arguments, arrays)

    def finite_results(*values):
        real = [y for y in f(*values) if y.dtype.kind == "f"]
        return np.concatenate([np.where(np.isfinite(y), y, 0).ravel() for y in real])

    if not any(y.dtype.kind == "f" for y in f(*arrays.values())):
        pytest.skip("no result has a derivative")
    # Only in a traced function does a seed give the same draw at each evaluation.
    assert_gradients(lambda *values: call_traced(finite_results, values, {}), *arrays.values())


def chunked(array, rng, uncut):
    """Cut at random, into some empty chunks too."""
    chunks = []
    for axis, n in enumerate(array.shape):
        is_whole = axis in uncut or axis - array.ndim in uncut
        cuts = np.sort(rng.integers(0, n + 1, 0 if is_whole else rng.integers(3)))
        chunks.append(tuple(np.diff([0, *cuts, n]).tolist()))
    return da.from_array(array, tuple(chunks))


@for_every_op(6)
def test_dask_equals_eager(case, rng):
    arguments = varied_call(case, rng, 200)
    arrays, uncut = arrays_in(arguments, case.whole), case.uncut(arguments)
    names = [name for name in arrays if rng.random() < 0.8] or list(arrays)[:1]
    f = in_terms_of(case, arguments, names)
    expected = f(*map(arrays.get, names))
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed at the call")):
        declared = f(*[chunked(arrays[name], rng, uncut.get(name, ())) for name in names])
    assert all(isinstance(x, da.Array) for x in declared)
    results = dask.compute(*declared, scheduler="sync")
    assert specs(declared) == specs(results) == specs(expected)
    assert_close(results, expected)


def run_in_two_parts(node, inputs, params, dims, dim, cut):
    """Run an op on either side of a cut, and put the results together as `Dims` says."""

    def axis_of(x, places):
        is_cut = x is not None and dim in (places or ()) and x.shape[places.index(dim)] > 1
        return places.index(dim) if is_cut else None

    parts = []
    for side in (0, 1):
        own = [
            x if (axis := axis_of(x, places)) is None else np.split(x, [cut], axis)[side]
            for x, places in zip(inputs, dims.inputs, strict=True)
        ]
        sized = dict(params)
        if "shape" in params:
            shape = list(params["shape"])
            shape[dim] = shape[dim] - cut if side else cut
            sized["shape"] = tuple(shape)
        parts.append(leaves(node.op(*own, **sized)))
    axes = map(axis_of, node.op.bound(inputs, params).specs, dims.outputs)
    return [
        a + b if axis is None else np.concatenate([a, b], axis)
        for a, b, axis in zip(*parts, axes, strict=True)
    ]


@for_every_op(6)
def test_ops_can_be_cut_where_they_say(case, rng):
    arguments = case.arguments(rng, 200)
    arrays = arrays_in(arguments, case.whole)
    results = in_terms_of(case, arguments, arrays)(*map(xo.lazy, arrays.values()))
    nodes = [node for node in topological(results) if node.op.layout]
    assert nodes
    for node in nodes:
        if node.op.kind == "draw":  # a part must be told its place, which the Dask test covers
            continue
        inputs = [x if x is None else np.asarray(x.eval()) for x in node.inputs]
        params = dict(node.params)
        if params.get("reduction", "none") != "none":  # a mean's parts have other divisors
            params["reduction"] = "sum"
        dims, whole = node.op.dims(*inputs, **params), leaves(node.op(*inputs, **params))
        sizes = {
            dim: size
            for x, places in zip(inputs, dims.inputs, strict=True)
            for dim, size in zip(places or (), np.shape(x), strict=False)
            if size > 1 and dim not in dims.core
        }
        for dim, size in sizes.items():
            cut = int(rng.integers(1, size))
            assert_close(run_in_two_parts(node, inputs, params, dims, dim, cut), whole)
