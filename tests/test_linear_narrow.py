"""The linear loss of a few classes, against `cross_entropy` of the float64 logits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo
from xentops.ops.linear import narrow, op


@pytest.fixture
def answered(monkeypatch):
    """Whether the block program gave each call's results."""
    answers = []

    def watched(*arguments):
        answers.append((found := narrow.run_narrow(*arguments)) is not None)
        return found

    monkeypatch.setattr(op, "run_narrow", watched)
    return answers


def draw(rng, dtype):
    classes, features = int(rng.integers(2, 33)), int(rng.choice([1, 8, 23, 64, 300]))
    count = 3 * (narrow.FEWEST_VALUES // (classes + features) // 3 + int(rng.integers(1, 50)))
    rows = (count,) if rng.random() < 0.7 else (count // 3, 3)
    order = rng.choice(["C", "F"] if len(rows) == 1 else ["C"])
    x = rng.standard_normal((*rows, features)).astype(dtype, order)
    w = (rng.standard_normal((classes, features)) / features**0.5).astype(
        dtype, rng.choice([*"CF"])
    )
    labels = rng.integers(0, classes, rows)
    choices = {
        "sample_weight": rng.random(rows) * (rng.random(rows) < 0.8),
        "class_weight": rng.random(classes),
        "bias": rng.random(classes).astype(dtype),
        "where": (rng.random((*rows, classes)) < 0.8) | (labels[..., None] == np.arange(classes)),
        **{"label_smoothing": 0.1, "ignore_index": 1, "scale": -0.7, "softcap": 3.0, "z_loss": 0.1},
        "return_argmax": True,
    }
    options = {name: value for name, value in choices.items() if rng.random() < 0.4}
    options["reduction"] = str(rng.choice(["none", "sum", "mean", "mean_nonzero"]))
    options["upstream"] = rng.random(rows if options["reduction"] == "none" else ())
    if "where" in options:
        options.pop("label_smoothing", None)
    if "ignore_index" not in options and rng.random() < 0.3:
        labels = rng.random((*rows, classes)) * options.get("where", 1)
    return x, w, labels, options


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_all_options(target, answered, dtype):
    rng, eps = np.random.default_rng(list((target + dtype).encode())), np.finfo(dtype).eps
    for _ in range(20):
        x, w, labels, options = draw(rng, dtype)
        others = tuple(name for name in ("bias", "sample_weight") if name in options)
        loss, found, *argmax = xo.linear_cross_entropy_and_grad(
            x, w, labels, wrt=("x", "w", *others), **options
        )
        z = x.astype(float) @ w.astype(float).T
        value, (dz, *rest), *best = xo.cross_entropy_and_grad(
            z, labels, wrt=("logits", *others), **options
        )
        rows = [range(x.ndim - 1)] * 2
        expected = value, dz @ w, np.tensordot(dz, x.astype(float), rows), *rest
        for a, b in zip((loss, *found), expected, strict=True):
            assert a.dtype == dtype and a.shape == b.shape
            assert_allclose(a, b, rtol=0, atol=100 * eps * abs(b).max(), err_msg=str([*options]))
        assert all(np.mean(a != b) < 1e-3 for a, b in zip(argmax, best, strict=True))
        assert found[0].flags.f_contiguous == x.flags.f_contiguous
        assert found[1].flags.f_contiguous == w.flags.f_contiguous
    assert answered == [True] * 20


def problem():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((20_000, 20), "f"), rng.standard_normal((5, 20), "f")
    return x, w, rng.integers(0, 5, len(x))


def test_ignored_rows_and_absent_classes_may_hold_anything(target, answered):
    x, w, labels = problem()
    labels[labels == 4] = -1
    options = {"ignore_index": -1, "where": np.arange(5) < 4}
    loss, expected = xo.linear_cross_entropy_and_grad(x, w, labels, **options)
    x[labels == -1, ::2], w[4] = np.inf, np.nan
    value, found = xo.linear_cross_entropy_and_grad(x, w, labels, **options)
    assert value == loss and answered == [True, True]
    assert_allclose(np.vstack(found), np.vstack(expected), atol=1e-6)


def test_a_loss_that_is_not_finite_follows_the_kernel(answered):
    x, w, labels = problem()
    assert xo.linear_cross_entropy(x, w, labels, where=np.arange(5) < 4) == np.inf
    assert answered == [False]


def test_confident_rows_keep_their_digits(target):
    x, w, _ = problem()
    x, w = np.round(2 * x), np.round(w)  # so that the logits are exact
    z = (x @ w.T).astype(float)
    losses = xo.linear_cross_entropy(x, w, z.argmax(axis=1), reduction="none")
    expected = xo.cross_entropy(z, z.argmax(axis=1), reduction="none")
    assert_allclose(losses, expected, rtol=8 * np.finfo("f").eps, atol=1e-37)


def test_same_bits_on_any_thread_count():
    before, results = xo.get_num_threads(), []
    try:
        for count in 1, 3:
            xo.set_num_threads(count)
            results.append(np.vstack(xo.linear_cross_entropy_and_grad(*problem())[1]))
    finally:
        xo.set_num_threads(before)
    assert_array_equal(*results)
