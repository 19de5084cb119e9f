import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import xentops as xo
from xentops.ops.loss import gradients as loss_gradients

from . import reference
from .strategies import (
    DTYPES,
    FLOATS,
    any_layout,
    assert_close,
    broadcastable,
    generators,
    random_logits,
    random_options,
    random_shape,
    result_dtype,
)

pytestmark = pytest.mark.usefixtures("target")
INF, NAN, LN2 = np.inf, np.nan, np.log(2)


def random_call(rng, dtype, finite=False):
    """Return logits, labels and options. With `finite`, no label lies outside `where`."""
    shape = random_shape(rng, 30_000)
    axis = int(rng.integers(len(shape)))
    classes, kept = shape[axis], (*shape[:axis], 1, *shape[axis + 1 :])
    options = random_options(shape, rng)
    options.update(axis=axis, reduction=str(rng.choice(["none", "sum", "mean", "mean_nonzero"])))
    if rng.random() < 0.4:
        labels = rng.random(shape) * (rng.random(shape) < 0.7) / classes
    else:
        labels = rng.integers(0, classes, kept)
    if finite and "where" in options:
        chosen = labels == np.arange(classes).reshape(-1, *[1] * (len(shape) - axis - 1))
        if labels.dtype.kind == "f":
            chosen = (labels > 0) | (labels == labels.max(axis, keepdims=True))
        options["where"] = options["where"] | chosen
    if labels.dtype.kind == "i":
        if rng.random() < 0.4:
            options["ignore_index"] = int(rng.choice([-100, 0]))
            labels[rng.random(kept) < 0.3] = options["ignore_index"]
        labels = labels.astype(rng.choice([np.int64, np.int32, np.float64]))
        if classes == 1 or rng.random() < 0.7:
            labels = labels.squeeze(axis)
    if rng.random() < 0.5:
        weights = rng.choice([0, 0.5, 1, 3], broadcastable(kept, rng, keep_rank=True))
        weights = weights.squeeze(axis) if rng.random() < 0.7 else weights
        options["sample_weight"] = any_layout(weights, rng)
    if rng.random() < 0.4:
        options["class_weight"] = any_layout(rng.choice([0.25, 1, 2], classes), rng)
    for name, values in [("label_smoothing", [0.1, 1.0]), ("softcap", [4.0]), ("z_loss", [0.01])]:
        if rng.random() < 0.3:
            options[name] = float(rng.choice(values))
    return random_logits(shape, dtype, rng), any_layout(labels, rng), options


@given(rng=generators)
def test_loss_matches_the_definition(rng):
    dtype = DTYPES[rng.integers(8)]
    x, labels, options = random_call(rng, dtype)
    if dtype.kind == "f" and rng.random() < 0.3:
        x[rng.random(x.shape) < rng.choice([0.001, 0.3])] = rng.choice([-INF, -INF, INF, NAN])
    loss = xo.cross_entropy(x, labels, **options)
    assert loss.dtype == (np.float64 if result_dtype(dtype).itemsize == 8 else np.float32)
    assert_close(loss, reference.cross_entropy(x, labels, **options))
    with_gradient, gradient = xo.cross_entropy_and_grad(x, labels, **options)
    assert_close(with_gradient, reference.wide(loss))
    assert gradient.dtype == result_dtype(dtype)
    assert not np.any(gradient.astype(float), where=~np.asarray(options.get("where", True)))


@given(rng=generators)
def test_gradients_match_finite_differences(rng):
    x, labels, options = random_call(rng, FLOATS[1], finite=True)
    arguments = {"logits": x} | {k: options[k] for k in ("bias", "sample_weight") if k in options}
    if labels.shape == x.shape:
        arguments["labels"] = labels
    upstream = rng.standard_normal(np.shape(xo.cross_entropy(x, labels, **options)))
    wrt = tuple(rng.permutation(list(arguments))[: rng.integers(1, 5)].tolist())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loss_gradients, "CHUNK", 3000)
        _, gradients = xo.cross_entropy_and_grad(x, labels, wrt=wrt, upstream=upstream, **options)
    for name, gradient in zip(wrt, gradients, strict=True):
        value = reference.wide(arguments[name])
        assert gradient.shape == value.shape
        # Weights and labels move in proportion, so that zeros stay and divisors do not jump.
        direction = rng.standard_normal(value.shape) * (1 if name in ("logits", "bias") else value)

        def cost(step, name=name, value=value, direction=direction):
            moved = {"logits": x, "labels": labels, **options, name: value + step * direction}
            losses = reference.cross_entropy(moved.pop("logits"), **moved)
            return np.sum(upstream * losses)

        terms = np.where(direction == 0, 0, gradient) * direction
        error = terms.sum() - (cost(1e-5) - cost(-1e-5)) / 2e-5
        assert abs(error) <= 1e-7 * np.abs(terms).sum() + 1e-9 * (1 + abs(cost(0))), name


@given(rng=generators)
def test_low_precision_gradients_match_float64(rng):
    x, labels, options = random_call(rng, DTYPES[rng.choice([0, 4, 5])])
    _, expected = xo.cross_entropy_and_grad(x.astype(np.float64), labels, **options)
    out = x if rng.random() < 0.5 else any_layout(np.zeros_like(x), rng)
    assert xo.cross_entropy_and_grad(x, labels, out=out, **options)[1] is out
    assert_close(out, expected, size=6)


@given(rng=generators)
def test_argmax_is_numpys(rng):
    shape = random_shape(rng)
    axis = int(rng.integers(len(shape)))
    x = any_layout(rng.integers(0, rng.choice([2, 5000]), shape).astype(rng.choice(FLOATS)), rng)
    for special in rng.choice([-INF, INF, NAN], 2):
        x[rng.random(shape) < rng.choice([0, 0.0002, 0.05, 1])] = special
    labels = np.zeros(x.sum(axis, where=False).shape, int)
    _, argmax = xo.cross_entropy(x, labels, axis=axis, return_argmax=True)
    assert_array_equal(argmax, x.argmax(axis), strict=True)


@pytest.mark.parametrize(("shape", "axis"), [((3, 90_001), 1), ((3000, 90), 0), ((40_000, 7), 1)])
@pytest.mark.parametrize("dense", [False, True])
def test_large_inputs_give_the_same_bits_for_any_thread_count(shape, axis, dense, set_threads):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape).astype(np.float32)
    labels = rng.integers(0, shape[axis], shape[1 - axis])
    labels = xo.softmax(x[::-1], axis) if dense else labels
    options = {"axis": axis, "label_smoothing": 0.1, "sample_weight": rng.random(shape[1 - axis])}
    options["class_weight"] = rng.random(shape[axis])
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(xo.cross_entropy_and_grad(x, labels, **options))
        np.testing.assert_equal(results[0], results[-1])
    assert_close(results[0][0], reference.cross_entropy(x, labels, **options))
    assert_allclose(results[0][1].sum(axis, dtype=float), 0, atol=1e-6)


def check(logits, labels, loss, gradient, rtol=1e-15, **options):
    actual = xo.cross_entropy_and_grad(logits, labels, **options)
    assert_allclose(actual[0], loss, rtol=rtol)
    assert_allclose(actual[1], gradient, rtol=rtol)


def test_one_finite_logit_in_a_long_row():
    x = np.full(100_000, -INF, np.float32)
    x[50_000] = 10
    check(x, 50_000, 0, 0)


def test_zero_times_minus_infinity_is_zero():
    check([-INF, 0, 0], [0, 1, 0], LN2, [0, -0.5, 0.5])


@pytest.mark.parametrize("held", [-INF, INF, NAN])
def test_weightless_rows_add_nothing(held):
    x, gradient = [[held, held], [0, 0]], [[0, 0], [0.5, -0.5]]
    check(x, [-100, 1], LN2, gradient, ignore_index=-100)
    check(x, [0, 1], LN2, gradient, sample_weight=[0, 2])
    check(x, [0, 1], LN2, gradient, class_weight=[0, 2])
    check(x, [[NAN, NAN], [0, 1]], LN2, gradient, sample_weight=[0, 2], class_weight=[1, 1])


@pytest.mark.parametrize("labels", [0, [1, 0]])
def test_a_tiny_loss_and_its_gradient_keep_their_digits(labels):
    check(np.float32([17, 0]), labels, 4.1399376e-8, [-4.1399375e-8, 4.1399375e-8], rtol=3e-7)


def test_huge_equal_logits():
    check(np.float32([1e8, 1e8]), 1, LN2, [0.5, -0.5], rtol=1e-7)


def test_all_zero_dense_labels():
    check([1.0, 2.0], [0, 0], 0, [0, 0])


def test_class_weights_smoothing_and_ignored_rows_together():
    options = {"ignore_index": -100, "class_weight": [0.2, 0.3], "label_smoothing": 0.1}
    assert xo.cross_entropy([[1, 2], [3, 0.4]], [-100, 1], **options) == pytest.approx(2.5404506)


def test_ignore_index_beyond_the_classes():
    labels = np.array([255, 1], np.uint8)
    losses = xo.cross_entropy(np.zeros((2, 3)), labels, ignore_index=255, reduction="none")
    assert_allclose(losses, [0, np.log(3)])


def test_smoothing_spreads_over_the_class_axis():
    x, labels = np.zeros((2, 3, 4)), np.zeros((2, 3), int)
    _, gradient = xo.cross_entropy_and_grad(x, labels, label_smoothing=0.1, reduction="sum")
    assert_allclose(gradient[..., 1:], 1 / 4 - 0.1 / 4)


@pytest.mark.parametrize(("reduction", "divisor"), [("mean", 7), ("mean_nonzero", 3)])
def test_sample_weights_scale_rows(reduction, divisor):
    weights, options = np.array([0, 1, 2, 4]), {"reduction": reduction}
    gradient = weights[:, None] * (0.25 - np.eye(4)) / divisor
    loss = np.log(4) * 7 / divisor
    check(np.zeros((4, 4)), np.arange(4), loss, gradient, sample_weight=weights, **options)


def test_label_gradient_of_an_underflowing_class():
    check([0, -800], [1, 0], 0, [0, 800], wrt="labels")


def test_gradient_for_a_zero_weight_is_the_rows_loss():
    options = {"sample_weight": [0, 1], "reduction": "sum", "wrt": "sample_weight"}
    check(np.zeros((2, 2)), [0, 1], LN2, [LN2, LN2], **options)


@pytest.mark.parametrize("size", [1e-60, 1e60])
def test_a_mean_does_not_depend_on_the_size_of_the_weights(size):
    gradient = [[-0.125, 0.125], [0.375, -0.375]]
    weights = [size, 3 * size]
    check(np.zeros((2, 2), np.float32), [0, 1], LN2, gradient, 3e-7, sample_weight=weights)


def test_a_zero_divisor_gives_zero():
    check(np.ones((2, 2)), [7, 7], 0, 0, ignore_index=7)
    check(np.ones((2, 2)), [0, 1], 0, 0, sample_weight=[1, -1])
    check(np.ones((0, 2)), np.zeros(0, int), 0, np.zeros((0, 2)))
    check(np.ones((2, 0)), np.ones((2, 0)), 0, np.zeros((2, 0)))


def test_a_label_outside_where_costs_infinity():
    check([0, 0, NAN], 2, INF, [0.5, 0.5, 0], where=[True, True, False])
    check([0, 0], 1, INF, [0, 0], where=False)


def test_nan_reaches_the_gradient_of_capped_logits():
    check([-1e4, NAN], 0, NAN, [NAN, NAN], softcap=4.0)


@pytest.mark.parametrize("rows", [2, 8, 17, 32, 40])
def test_a_sum_of_losses_overflows_to_infinity(rows):
    x = np.tile(np.float32([0, -3e38]), (rows, 1))
    assert xo.cross_entropy(x, np.ones(rows, int), reduction="sum") > 3e38


def test_absent_entries_have_no_gradient_whatever_the_weight():
    options = {"sample_weight": NAN, "reduction": "sum", "where": [True, True, False]}
    check([0, 0, 0], 0, NAN, [NAN, NAN, 0], **options)


def test_z_loss_that_cancels_the_probabilities_in_the_gradient():
    check([-0.5, -INF], 0, 0.25, [-1, 0], z_loss=1.0)


def test_bool_labels_are_indices():
    assert_allclose(xo.cross_entropy(np.log([[1, 3], [1, 1]]), [True, False]), np.log(8 / 3) / 2)


@pytest.mark.parametrize("weights", [None, np.ones(2)])
@pytest.mark.parametrize("name", ["axis", "ignore_index"])
def test_a_remembered_int_does_not_admit_its_look_alikes(name, weights):
    logits, labels = np.zeros((2, 3)), np.array([0, 2])
    xo.cross_entropy(logits, labels, sample_weight=weights, **{name: 1})
    for value in (1.0, True):
        with pytest.raises(TypeError, match=f"cross_entropy: {name} must be an int"):
            xo.cross_entropy(logits, labels, sample_weight=weights, **{name: value})


@pytest.mark.parametrize("wrt", ["logits", "bias"])
def test_a_sum_beyond_float32_is_infinite_without_a_warning(wrt):
    x = np.tile(np.float32([0, -3e37]), (600_000, 1))
    x[np.arange(len(x)) % 20_000 != 0] = 0  # only the last additions overflow
    labels, bias = np.ones(len(x), int), np.zeros(2)
    assert xo.cross_entropy_and_grad(x, labels, reduction="sum", bias=bias, wrt=wrt)[0] == INF


@pytest.mark.parametrize("labels", [[0, 1], [[1, 0], [0, 1]]])
@pytest.mark.parametrize("size", [1e-300, 1e308, INF])
def test_extreme_weights_raise_no_floating_point_error(labels, size):
    logits, weights = np.zeros((2, 2), np.float32), np.full(2, size)
    with np.errstate(all="raise"):
        for others in ({}, {"class_weight": weights}):
            options = {"sample_weight": weights, **others}
            loss, _ = xo.cross_entropy_and_grad(logits, labels, wrt="sample_weight", **options)
            assert_allclose(xo.cross_entropy(logits, labels, **options), loss)


def test_arrays_of_one_shape_are_not_mistaken_for_each_other():
    logits, labels, values = np.log([[1.0, 3], [1, 1]]), np.array([0, 1]), np.array([1.0, 3])
    for name in ("sample_weight", "class_weight", "bias"):
        expected = reference.cross_entropy(logits, labels, **{name: values})
        assert_allclose(xo.cross_entropy(logits, labels, **{name: values}), expected)
    with pytest.raises(TypeError, match="where has dtype float64"):
        xo.cross_entropy(logits, labels, where=values)
