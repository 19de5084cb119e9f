"""Chains over wide ranges and long sequences. test_every_op.py covers layouts and dtypes."""

import re
import tracemalloc
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo
from xentops.graph.autodiff import differentiate
from xentops.graph.walk import topological

from . import reference_chains as reference
from .lazy.helpers import assert_gradients, normal
from .strategies import generators

EPS = np.finfo(float).eps
FUNCTIONS = xo.chain_logsumexp, xo.chain_marginals, xo.chain_argmax


def hostile_chain(rng, shape):
    """Scores of any size, with transitions that are dense, left-to-right or ruled out at random."""
    count = shape[-1]
    scale, other = rng.choice([1, 30, 1000], 2)
    e, a = scale * rng.standard_normal(shape), other * rng.standard_normal((count, count))
    initial, gap = scale * rng.standard_normal(count), np.subtract.outer(*[np.arange(count)] * 2)
    a[
        [gap != gap, gap > 0, (gap > 0) | (gap < -1), rng.random(a.shape) < 0.5][rng.integers(4)]
    ] = -np.inf
    initial[rng.random(count) < rng.choice([0, 0.5])] = -np.inf
    e[rng.random(shape) < rng.choice([0, 0, 0.02, 0.3])] = -np.inf
    return e, a, initial


def assert_within_bounds(found, expected, e, a, initial):
    """The bounds of docs/chains.md."""
    size = 1 + sum(np.max(abs(x), where=np.isfinite(x), initial=0) for x in (e, a, initial))
    bound, rounding = 4 * EPS * e.shape[-2] * size, np.finfo(e.dtype).eps / 2
    assert all(x.dtype == e.dtype for x in found)
    assert_allclose(found[0], np.asarray(expected[0], float), rtol=rounding, atol=bound)
    floor = max(1e-160, float(np.finfo(e.dtype).tiny))
    for x, wanted in zip(found[1:], expected[1:], strict=True):
        assert_allclose(x, wanted.astype(float), rtol=bound + rounding, atol=floor)


@pytest.mark.usefixtures("target")
@settings(max_examples=25)
@given(generators)
def test_against_every_path_in_mpmath(rng):
    e, a, initial = hostile_chain(rng, (rng.integers(1, 5), rng.integers(1, 4)))
    *expected, best = reference.by_enumeration(e, a, initial)
    for copies in (1, 9):  # states in the lanes, and sequences
        stack = np.stack([e] * copies)
        found = [x[-1] for x in xo.chain_marginals(stack, a, initial)]
        assert_within_bounds(found, expected, e, a, initial)
        assert xo.chain_logsumexp(stack, a, initial)[-1] == found[0]
        score, path = (x[-1] for x in xo.chain_argmax(stack, a, initial))
        assert_within_bounds([score], [best], e, a, initial)
        if best > -np.inf:
            own = initial[path[0]] + e[range(len(e)), path].sum() + a[path[:-1], path[1:]].sum()
            assert_within_bounds([own], [best], e, a, initial)


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize(
    "shape", [(1, 600, 2), (11, 300, 3), (2, 290, 7), (10, 20, 13), (2, 140, 19), (3, 9, 43)]
)
@settings(max_examples=5)
@given(generators)
def test_hostile_chains_of_any_lengths(shape, rng):
    e, a, initial = hostile_chain(rng, shape)
    e = e.astype(rng.choice(["f", "d"]))
    lengths = np.minimum(rng.integers(0, 2 * shape[1], shape[0]), shape[1])
    e[np.arange(shape[1]) >= lengths[:, None]] = np.nan
    found = xo.chain_marginals(e, a, initial, lengths=lengths)
    assert_within_bounds(found, reference.chain_marginals(e, a, initial, lengths), e, a, initial)
    score, path = xo.chain_argmax(e, a, initial, lengths=lengths)
    expected = reference.chain_argmax(e, a, initial, lengths)
    assert_within_bounds([score], expected[:1], e, a, initial)
    assert_array_equal(path, expected[1])


@pytest.mark.usefixtures("target")
def test_the_likeliest_emission_is_out_of_reach():
    with np.errstate(divide="ignore"):
        a, initial = np.log([[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]]), np.log([1, 0, 0])
    log_z, states, _ = xo.chain_marginals([[0, 0, 0], [-1000, -1001, 0]], a, initial)
    assert log_z == pytest.approx(-1000.379885493042, rel=1e-15)
    assert_allclose(states, [[1, 0, 0], [0.7310586, 0.2689414, 0]], rtol=1e-6)


@pytest.mark.usefixtures("target")
def test_a_state_comes_back_from_far_below():
    e = np.repeat([[-900.0, 0], [0, -900]], 500, axis=0)
    log_z, states, pairs = xo.chain_marginals(e, [[0, -np.inf], [-np.inf, 0]], [0, np.log(3)])
    assert log_z == pytest.approx(np.log(4) - 450_000, rel=1e-15)
    assert_allclose(states, np.tile([0.25, 0.75], (1000, 1)), rtol=1e-12)
    assert_allclose(pairs, 999 * np.diag([0.25, 0.75]), rtol=1e-12)


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_the_lowest_float_as_a_mask(dtype):
    e, a, lowest = normal(9, 6, 3).astype(dtype), normal(3, 3).astype(dtype), np.finfo(dtype).min
    e[:, 2, 0] = a[1, 2] = lowest
    masked = [np.where(x == lowest, -np.inf, x) for x in (e, a)]
    for function in FUNCTIONS[1:]:
        for found, wanted in zip(function(e, a), function(*masked), strict=True):
            assert_allclose(found, wanted, rtol=1e-6)
    assert xo.chain_logsumexp(np.array([[lowest, 0]], dtype), a[:2, :2], [0, -np.inf]) == (
        pytest.approx(lowest, rel=1e-15)
    )


@pytest.mark.parametrize("left_to_right", [False, True])
def test_float32_over_a_million_steps(left_to_right):
    """Equal rows of transitions make the steps independent; the other chain has T paths."""
    e = (normal(1_000_000, 2) * [1, 0.01][left_to_right] - 5).astype("f")
    x = e.astype(np.longdouble)
    if left_to_right:
        a, initial = [[0, 0], [-np.inf, 0]], [0, -np.inf]
        scores = np.cumsum(x[:, 0] - x[:, 1])
        shares = np.exp(scores - (total := np.logaddexp.reduce(scores)))
        log_z, first, best = total, np.cumsum(shares[::-1])[::-1], scores.max()
    else:
        a, initial, gaps = np.zeros((2, 2)), None, x[:, 0] - x[:, 1]
        log_z, first = np.logaddexp(gaps, 0).sum(), 1 / (1 + np.exp(-gaps))
        best = np.maximum(gaps, 0).sum()
    found, states, pairs = xo.chain_marginals(e, a, initial)
    assert_allclose(found, float(log_z + x[:, 1].sum()), rtol=6e-8)
    assert_allclose(states[:, 0], first.astype(float), rtol=7e-8)
    assert_allclose(pairs[0].sum(), float(first[:-1].sum()), rtol=2e-7)
    assert_allclose(xo.chain_argmax(e, a, initial)[0], float(best + x[:, 1].sum()), rtol=6e-8)


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("count", [2, 40])
def test_a_sequence_without_a_result_leaves_the_others(count):
    e, a = normal(9, 5, count), normal(count, count)
    expected, paths = xo.chain_marginals(e, a), xo.chain_argmax(e, a)[1]
    e[0, 2], e[1, 4, 1], e[2, 0, 0] = -np.inf, np.nan, np.inf
    found, (score, path) = xo.chain_marginals(e, a), xo.chain_argmax(e, a)
    assert_array_equal([found[0][:3], score[:3]], [[-np.inf, np.nan, np.nan]] * 2)
    assert not found[1][0].any() and not found[2][0].any() and (path[:3] == -1).all()
    assert np.isnan(found[1][1:3]).any((1, 2)).all()
    for x, wanted in zip((*found, path), (*expected, paths), strict=True):
        assert_allclose(x[3:], wanted[3:], rtol=1e-13)
    gradients = xo.grad(lambda *x: xo.chain_logsumexp(*x)[3:].sum(), (0, 1))(e, a)
    assert not gradients[0][:3].any()
    assert_allclose(gradients[1], expected[2][3:].sum(0), rtol=1e-13)


@pytest.mark.parametrize("shape", [(0, 4, 3), (9, 0, 3), (0, 3), (1, 3)])
def test_no_sequences_steps_or_transitions(shape):
    e, a = np.zeros(shape), np.ones((3, 3))
    log_z, states, pairs = xo.chain_marginals(e, a)
    assert_allclose(log_z, np.full(shape[:-2], np.log(3) * shape[-2]))
    assert states.shape == shape and not pairs.any()
    assert xo.chain_argmax(e, a)[1].shape == shape[:-1]
    for function in FUNCTIONS[1:]:
        assert not xo.grad(lambda a, f=function: sum(x.sum() for x in f(e, a)))(a).any()
    assert not xo.grad(lambda a: xo.chain_logsumexp(e, a).sum())(a).any()


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"emissions": np.zeros(3)}, xo.ShapeError, "steps, states"),
        ({"emissions": np.zeros((4, 0))}, xo.ShapeError, "at least one state"),
        ({"emissions": np.zeros((4, 3), complex)}, TypeError, "emissions has dtype"),
        ({"transitions": np.zeros((3, 2))}, xo.ShapeError, r"transitions .* need \(3, 3\)"),
        ({"initial": np.zeros((2, 3))}, xo.ShapeError, r"initial .* need \(3,\)"),
        ({"lengths": [1.0, 2.0]}, TypeError, "must hold integers"),
        ({"lengths": [1, 2, 3]}, xo.ShapeError, "lengths has shape"),
        ({"lengths": [1, 5]}, ValueError, "lengths holds 5"),
        ({"lengths": [-1, 4]}, ValueError, "lengths holds -1"),
    ],
)
def test_errors(function, wrong, error, message):
    with pytest.raises(error, match=message):
        function(**{"emissions": np.zeros((2, 4, 3)), "transitions": np.zeros((3, 3))} | wrong)


@pytest.mark.parametrize("result", [0, 1, 2])
def test_three_derivatives_with_impossible_moves(result):
    allowed, lengths = np.triu(np.ones((3, 3), bool)), np.array([4, 0, 1, 3])

    def f(e, a, initial):
        chain = e, np.where(allowed, a, -np.inf), np.where(allowed[1], initial, -np.inf)
        if result:
            return xo.chain_marginals(*chain, lengths=lengths)[result]
        return xo.chain_logsumexp(*chain, lengths=lengths)

    assert_gradients(f, normal(4, 4, 3), normal(3, 3), normal(3), order=3)


def test_derivatives_do_not_grow_with_the_sequence():
    def nodes(steps):
        e, a = xo.lazy(normal(steps, 3)), xo.lazy(normal(3, 3))
        cost = sum((x**2).sum() for x in xo.chain_marginals(e, a)) + xo.chain_argmax(e, a)[0]
        gradients = xo.gradients(cost + xo.chain_logsumexp(e, a), [e, a])
        return len(topological(differentiate(gradients)))

    assert nodes(5) == nodes(5000)


def test_gradient_of_the_marginals_of_a_long_chain():
    """Independent steps have a softmax's derivative, whatever the other steps add."""
    e, g = normal(100_000, 3), normal(100_000, 3, seed=1) + 100
    found = xo.grad(lambda e: (xo.chain_marginals(e, np.zeros((3, 3)))[1] * g).sum())(e)
    assert_allclose(found, xo.softmax_grad(xo.softmax(e), g), atol=1e-10)


def test_a_value_and_its_gradient_take_one_call_and_no_temporary():
    e, a = normal(3000, 6, 60).astype("f"), normal(60, 60).astype("f")
    f = xo.jit(xo.value_and_grad(lambda e, a: xo.chain_logsumexp(e, a).mean(), (0, 1)))
    assert "merge_chains" in str(xo.explain(f, e, a))
    f(e, a)
    tracemalloc.start()
    value, (for_e, for_a) = f(e, a)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * e.nbytes
    log_z, states, pairs = xo.chain_marginals(e.astype(float), a)
    for found, wanted in (value, log_z.mean()), (for_e, states / 3000), (for_a, pairs.mean(0)):
        assert_allclose(found, wanted, rtol=1e-6)


@settings(max_examples=12)
@given(generators)
def test_dask_passes_messages_between_chunks(rng):
    e, a, initial = hostile_chain(rng, (10, 12, 3))
    e[0, rng.integers(12)], lengths = -np.inf, np.array([12, 12, 0, 1, 4, 5, 6, 9, 11, 12])
    chunked = da.from_array(e, ((9, 1), (5, 1, 6), 3))
    for function in FUNCTIONS[1:]:
        results = function(chunked, a, initial, lengths=lengths)
        assert results[1].chunks[1] == (5, 1, 6)
        found = dask.compute(*results, scheduler="sync")
        for x, wanted in zip(found, function(e, a, initial, lengths=lengths), strict=True):
            assert_allclose(x, wanted, rtol=1e-10, atol=1e-150)


def test_large_workspaces():
    e, a = normal(2, 3, 700), normal(700, 700)
    assert_allclose(xo.chain_marginals(e, a)[1].sum(-1), 1, rtol=1e-13)
    e = np.broadcast_to(normal(1_100_000, 1), (1_100_000, 4))
    assert (xo.chain_argmax(e, np.diag([0, 0, 1, 0]))[1] == 2).all()


def test_the_recipe_agrees_with_hmmlearn():
    hmm = pytest.importorskip("hmmlearn.hmm")
    page = (Path(__file__).parents[1] / "docs" / "chains.md").read_text()
    recipe = {}
    exec(re.search(r"## Baum-Welch.*?```python\n(.*?)```", page, re.DOTALL)[1], recipe)
    x, lengths, start = recipe["x"], recipe["lengths"], recipe["guess"]
    model = hmm.GaussianHMM(2, n_iter=20, tol=-np.inf, init_params="", covars_prior=0)
    model.startprob_, model.transmat_ = start[:2]
    model.means_, model.covars_ = start[2][:, None], start[3][:, None]
    seen = np.arange(x.shape[1]) < lengths[:, None]
    model.fit(x[seen, None], lengths)
    theirs = model.startprob_, model.transmat_, model.means_.ravel(), model.covars_.ravel()
    for found, wanted in zip(recipe["params"], theirs, strict=True):
        assert_allclose(found, wanted, rtol=1e-8)
    score, path = model.decode(x[seen, None], lengths)
    assert_allclose(recipe["score"].sum(), score, rtol=1e-10)
    assert_array_equal(recipe["path"][seen], path)
