"""function, eval, jit, grad, custom_op and explain."""

import collections
import copy
import gc
import pickle
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import xentops as xo
from xentops.core.op import Op
from xentops.core.specs import Spec
from xentops.graph import plans, structure
from xentops.graph.node.expr import defer

from .helpers import assert_gradients, assert_same, normal


def test_importing_xentops_leaves_the_lazy_layer_unloaded():
    code = "import sys, xentops; assert 'xentops.graph' not in sys.modules; xentops.jit"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "made",
    ["pickle.load(sys.stdin.buffer)", "xo.shape.as_size('n') * 0.5", "xo.bernoulli(1, ['n'])"],
)
def test_a_node_can_come_before_the_lazy_layer_is_loaded(made):
    code = f"import pickle, sys, numpy as np, xentops as xo; assert np.sum({made}).eval(n=2) > 0"
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(xo.lazy(1)), check=True)


def test_function_returns_as_its_outputs_were_given():
    x, y = xo.placeholder("x", ("n",)), xo.placeholder("y", (), np.int8)
    assert_same(xo.function([x, y], x * y)([1, 2], y=3), [3.0, 6.0])
    assert xo.function([x], [x.sum()])([1, 2]) == (3,)
    assert_same(np.asarray(xo.lazy([1, 2]) * 2), [2, 4])
    assert_same(xo.function([x], x * 2)(xo.lazy(np.ones(2))).eval(), [2.0, 2.0])


def test_bad_calls():
    x, y = xo.placeholder("x", (2,)), xo.placeholder("y", (), np.int8)
    f = xo.function([x, y], x * y)
    for error, message, call in [
        (TypeError, r"takes \(x, y\)", lambda: f([1, 2])),
        (TypeError, "y has dtype float64", lambda: f([1, 2], 0.5)),
        (ValueError, "do not fit", lambda: f([1, 2], 300)),
        (xo.ShapeError, r"x has shape \(1, 2\)", lambda: f([[1, 2]], 1)),
        (TypeError, "placeholder 'y'", lambda: (x * y).eval(x=[1, 2])),
        (ValueError, "placeholder 'y'", lambda: xo.function([x], x * y)),
        (TypeError, "placeholders", lambda: xo.function([x * 2], x)),
        (TypeError, "ints and names", lambda: xo.placeholder("z", (None, 3))),
        (xo.ShapeError, "scalar", lambda: xo.gradients(x, x)),
        (TypeError, "int8", lambda: xo.gradients(x.sum(), y)),
        (TypeError, "argnums", lambda: xo.grad(np.sum, 1)(np.ones(2))),
        (TypeError, "complex", lambda: xo.grad(lambda x: abs(x * 1j).sum())(np.ones(2))),
        (TypeError, "single index", lambda: x[None].at[0][1].set(2)),
        (TypeError, "got object", lambda: xo.jit(lambda x: x)(object())),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_updates_are_written_after_every_read():
    a, b = np.array([1.0, 2.0]), np.array([3.0, 4.0], np.float32)
    x, y = xo.lazy(a), xo.lazy(b)
    assert_same(xo.function([], x, updates={x: y[::-1], y: x})(), [1.0, 2.0])
    assert (a.tolist(), b.tolist()) == ([4, 3], [1, 2])


def test_a_failed_call_updates_nothing():
    a, b = np.zeros(2), np.zeros(2)
    x, y = xo.lazy(a), xo.lazy(b)
    i, v = xo.placeholder("i", (), int), xo.placeholder("v", ("n",))
    f = xo.function([i, v], x[i], updates={x: x + 1, y: v})
    with pytest.raises(IndexError):
        f(2, [1, 1])
    with pytest.raises(xo.ShapeError):
        f(0, [1])
    b.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        f(0, [1, 1])
    assert not a.any()


def test_gradients_for_intermediate_values():
    x = xo.placeholder("x", (3,))
    e, unused = np.exp(x), xo.placeholder("unused", (2,))
    cost = np.log(e.sum()) + np.exp(x).sum()
    for_x, for_e, zero = xo.gradients(cost, [x, e, unused])
    curvature = xo.gradients(for_e.sum(), e)
    found = xo.function([x, unused], [for_x, for_e, curvature, zero])(np.zeros(3), [1, 1])
    for actual, expected in zip(found, [4 / 3, 1 / 3, -1 / 3, 0], strict=True):
        np.testing.assert_allclose(actual, expected)


def test_nested_arguments():
    pair = collections.namedtuple("pair", "w b")

    def f(params, scale, *, square):
        w, b = params["layers"][0]
        return scale * ((w * b) ** 2 if square else w * b).sum()

    params = {"layers": [pair(np.float32([1, 2]), 3.0)], "off": None}
    for g in xo.grad(f, (0, -1)), xo.jit(xo.grad(f, (0, -1))), xo.grad(xo.jit(f), (0, -1)):
        for_params, for_scale = g(params, 2, square=False)
        assert_same(for_params["layers"][0].w, np.float32([6, 6]))
        assert (for_params["layers"][0].b, for_params["off"], for_scale) == (6, None, 9)
        assert g(params, 2, square=True)[1] == 45


def test_arguments_in_any_container_or_layout():
    f, x = xo.jit(lambda x: xo.softmax(x * 2)[::-1] + x), normal(3, 2)
    for given in pd.DataFrame(x), x.astype(">f8"), np.asfortranarray(x), x.repeat(2, 1)[:, ::2]:
        assert_same(f(given), xo.softmax(x * 2)[::-1] + x)
    assert xo.jit(lambda x, c: x * c)(np.float32([1]), 0.1).dtype == np.float32


def test_nested_gradients_keep_their_variables_apart():
    assert xo.grad(lambda x: x * xo.grad(lambda y: x + y)(x))(1.0) == 1
    assert xo.grad(lambda x: xo.grad(lambda y: x * x * y)(2.0))(3.0) == 6
    assert xo.jit(lambda x: xo.grad(lambda a, b: a * b)(x, x))(3.0) == 3
    assert xo.grad(xo.grad(xo.grad(lambda x: x**4)))(2.0) == 48


def test_jit_traces_once_per_shape_and_dtype():
    seen = []
    f = xo.jit(lambda x, c: seen.append(x.shape) or x * c)
    for x, c in (np.ones(2), 1.0), (np.zeros(2), 2.0), (np.ones(3), 3.0), (np.ones(3, "f"), 4.0):
        assert_same(f(x, c), x * c)
    assert seen == [(2,), (3,), (3,)]


def test_grad_sees_closures_change_and_reuses_its_plan(monkeypatch):
    made = []
    monkeypatch.setattr(structure, "make_plan", lambda *a: made.append(1) or plans.make_plan(*a))
    gradient = xo.grad(lambda x: (x * data).sum() * factor)
    for data, factor in (normal(5), 2), (normal(5, seed=1), 2), (normal(5), 3):
        assert_same(gradient(np.ones(5)), data * factor)
    assert len(made) == 2


@pytest.mark.parametrize("size", [4, 100_000])
def test_caches_keep_no_array_alive(size):
    def f(x, y):
        return (x * y).sum()

    kept = xo.jit(f), xo.grad(f), lambda x, y: f(xo.lazy(x), y).eval()
    for run in kept:
        arrays = np.ones(size), np.ones(size)
        references = [weakref.ref(a) for a in arrays]
        gc.disable()
        try:
            run(*arrays)
            del arrays
            assert [reference() for reference in references] == [None, None]
        finally:
            gc.enable()


@pytest.mark.parametrize("enabled", [True, False])
def test_planning_leaves_the_garbage_collector_as_it_was(monkeypatch, enabled):
    monkeypatch.setattr(plans, "_LARGE_GRAPH", 0)
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(TypeError, match="cannot be differentiated"):
            xo.grad(np.spacing)(1.0)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_threads_share_a_jitted_function():
    f = xo.jit(xo.grad(lambda x: np.log(np.exp(x).sum())))
    inputs = [normal(2 + i % 7, seed=i) for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(f, inputs), strict=True):
            assert_same(result, xo.softmax(x))


def test_a_random_op_draws_afresh_and_its_gradient_shares_the_draw():
    rng = np.random.default_rng(0)
    draw = Op("draw", (), lambda: (Spec((), np.dtype(float)), rng.random), kind="random")

    def f(x):
        first, second = defer(draw, (), {}), defer(draw, (), {})
        return np.exp(np.log(second)) * x[1] + first * x[0]

    run, expected = xo.jit(xo.value_and_grad(f)), np.random.default_rng(0).random((2, 2))
    for draws in expected:
        value, gradient = run(np.ones(2))
        assert_same(gradient, draws)
        assert_same(value, draws.sum())


def test_custom_op():
    outer = xo.custom_op(
        lambda a, b: np.multiply.outer(a, b),
        lambda a, b: a + b,
        lambda inputs, output, upstream: (upstream @ inputs[1], inputs[0] @ upstream),
    )
    a, b = normal(2), normal(3)
    assert_same(outer(a, list(b)), np.outer(a, b))
    assert outer(xo.placeholder("a", ("n",)), b).shape == ("n", 3)
    assert_same(outer(np.float32([1]), 2.0), np.float32([2]))
    assert_gradients(outer, a, b)


def test_custom_op_errors():
    def shorten(x):
        return x[1:]

    x = xo.lazy(np.ones(3))
    with pytest.raises(TypeError, match="shorten cannot be differentiated"):
        xo.gradients(xo.custom_op(shorten, lambda s: (s[0] - 1,))(x).sum(), x)
    wrong = xo.custom_op(shorten, lambda s: s)
    for call in lambda: wrong(np.ones(3)), wrong(x).eval:
        with pytest.raises(xo.ShapeError, match=r"shorten: .*\(2,\).*\(3,\)"):
            call()
    with pytest.raises(ValueError, match="read-only"):
        xo.custom_op(lambda x: np.negative(x, out=x), lambda s: s)(x).eval()
    misshapen = xo.custom_op(shorten, lambda s: (2,), lambda inputs, y, g: [g])
    with pytest.raises(xo.ShapeError, match="shorten"):
        xo.grad(lambda x: misshapen(x).sum())(np.ones(3))


def test_explain():
    x, w = xo.placeholder("x", ("n", "d")), xo.placeholder("w", (4, 3))
    e = np.exp(x @ w)
    f = xo.function([x, w], e / e.sum(1, keepdims=True))
    report = xo.explain(f)
    before, after = str(report).split("After:")
    assert "exp(" in before
    assert "softmax(%2, axis=1, scale=1.0)  # float64 (n, 3), in place of %2" in after
    assert report.rewrites == ["fuse_softmax"]
    assert report.checks[0].startswith("d equals 4 (test_functions.py:")
    assert report.peak_bytes == 24 * x.shape[0]
    assert xo.explain(f, normal(5, 4), normal(4, 3)).peak_bytes == 120


def test_names_stay_text():
    name = "a\"];\n\\N<b>&amp; {x} '); 1/0 #"
    x = xo.placeholder(name, (name,))
    assert xo.function([x], {name: x.sum()})(**{name: [1, 2]}) == {name: 3}
    if not shutil.which("dot"):
        pytest.skip("needs Graphviz")
    source = xo.explain(x.sum()).to_dot()
    svg = subprocess.run(["dot", "-Tsvg"], input=source, text=True, capture_output=True, check=True)
    assert svg.stdout.count('class="node"') == 4
    assert "\\N&lt;b&gt;&amp;amp; {x}" in svg.stdout


def test_control_characters_stay_out_of_dot():
    source = xo.explain(xo.placeholder("a\0\x1b\r", ())).to_dot()
    assert source.replace("\n", "").isprintable()


def test_expressions_travel_to_other_processes():
    x, w = xo.placeholder("x", ("n",)), xo.lazy(np.zeros(2))
    cost = np.log(np.exp(x + w).sum()) + np.sin(w).sum()
    f = xo.function([x], xo.gradients(cost, x))
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)([1000, 1000]))"
    command = [sys.executable, "-c", code]
    child = subprocess.run(command, input=pickle.dumps(f), capture_output=True, check=True)
    assert child.stdout.strip() == b"[0.5 0.5]"


def test_traced_functions_travel_to_other_processes():
    cloudpickle = pytest.importorskip("cloudpickle")
    f = xo.jit(xo.grad(lambda x: x**3))
    assert f(2.0) == cloudpickle.loads(cloudpickle.dumps(f))(2.0) == 12


def test_a_dask_array_is_refused_rather_than_loaded():
    chunked = pytest.importorskip("dask.array").ones(4)
    for call in xo.lazy, xo.jit(np.sum), xo.grad(np.sum), xo.lazy(np.ones(4)).__add__:
        with pytest.raises(TypeError, match="map_blocks"):
            call(chunked)


def test_a_traced_python_int_does_not_wrap_around():
    add = xo.jit(lambda x, c: x + c)
    assert_same(add(np.uint8([1]), 200), np.uint8([201]))
    with pytest.raises(OverflowError):
        xo.jit(lambda x: x + 300)(np.uint8([1]))
    with pytest.raises(OverflowError):
        add(np.uint8([1]), 300)


def test_a_deep_copy_has_arrays_of_its_own():
    a = np.ones(2)
    copied = copy.deepcopy(xo.lazy(a) + 1)
    a += 1
    assert_same(copied.eval(), [2.0, 2.0])


def test_lists_of_numbers_reach_our_functions_under_jit():
    logits, labels, weights = [[1.0, 2.0], [3, 0.5]], [0, 1], (1, 2.5)
    expected = xo.cross_entropy(logits, labels, sample_weight=weights)
    assert xo.jit(xo.cross_entropy)(logits, labels, sample_weight=weights) == expected
    np.testing.assert_allclose(xo.grad(xo.logsumexp)(logits), xo.softmax(logits, None))


@pytest.mark.parametrize("read", [lambda x: x.item(), lambda x: f"{x:.2f}"])
def test_reading_a_number_works_only_outside_a_trace(read):
    assert read(xo.lazy(1.5) * 2) == read(np.float64(3))
    with pytest.raises(TypeError, match="needs a value, but this one is being traced"):
        xo.jit(read)(np.array(1.5))
