"""Bad arguments get a message that names the function and the argument, and `out` is untouched."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.exceptions import AxisError

import xentops as xo

X = np.arange(12.0).reshape(3, 4)
LABELS = np.array([0, 3, 1])
MASKED = np.ma.masked_array(np.ones(4), [0, 1, 0, 0])

SHARED = [
    ({"axis": 2}, AxisError, "axis 2"),
    ({"axis": 1.0}, TypeError, "axis"),
    ({"axis": True}, TypeError, "axis"),
    ({"scale": np.nan}, ValueError, "scale must be finite"),
    ({"scale": 10**400}, ValueError, "scale is too large"),
    ({"scale": -Fraction(10**400, 3)}, ValueError, "scale is too large"),
    ({"scale": [1, 2]}, TypeError, "scale"),
    ({"scale": "2"}, TypeError, "scale"),
    ({"bias": np.ones(3)}, xo.ShapeError, r"bias has shape \(3,\)"),
    ({"bias": np.ones((2, 3, 4))}, xo.ShapeError, "bias"),
    ({"bias": np.ones(4, complex)}, TypeError, "bias"),
    ({"bias": MASKED}, TypeError, "bias is a masked array"),
    ({"where": np.ones(4)}, TypeError, "where"),
    ({"where": np.ones(5, bool)}, xo.ShapeError, "where"),
]
LOSS = [
    ({"labels": [0, 4, 1]}, ValueError, "4 at position 1"),
    ({"labels": [0, 1, -1]}, ValueError, "-1 at position 2.*ignore_index=-1"),
    ({"labels": [0, -1, 1], "ignore_index": -100}, ValueError, "-1 at position 1"),
    ({"labels": [0, 1.5, 1]}, ValueError, "1.5 at position 1"),
    ({"labels": [0, -np.inf, 1]}, ValueError, "-inf at position 1"),
    ({"labels": [0, np.nan, 1]}, ValueError, "nan at position 1"),
    ({"labels": np.array([0, 2**64 - 1, 1], "u8"), "ignore_index": -1}, ValueError, "position 1"),
    ({"labels": [0, 1]}, xo.ShapeError, r"labels has shape \(2,\)"),
    ({"labels": np.ones((3, 2))}, xo.ShapeError, "labels"),
    ({"labels": ["a", "b", "c"]}, TypeError, "labels"),
    ({"labels": None}, TypeError, "labels"),
    ({"labels": X, "ignore_index": 0}, ValueError, "ignore_index needs class indices"),
    ({"ignore_index": 1.0}, TypeError, "ignore_index"),
    ({"ignore_index": 2**70}, ValueError, "ignore_index"),
    ({"reduction": "average"}, ValueError, "reduction"),
    ({"label_smoothing": 1.5}, ValueError, "label_smoothing"),
    ({"softcap": 0}, ValueError, "softcap"),
    ({"softcap": 10**400}, ValueError, "softcap is too large"),
    ({"z_loss": 10**400}, ValueError, "z_loss is too large"),
    ({"label_smoothing": 10**400}, ValueError, "label_smoothing is too large"),
    ({"z_loss": -1}, ValueError, "z_loss"),
    ({"sample_weight": np.ones(4)}, xo.ShapeError, "sample_weight"),
    ({"class_weight": np.ones(3)}, xo.ShapeError, "class_weight"),
]
GRADIENT = [
    ({"wrt": "weights"}, ValueError, "wrt"),
    ({"wrt": ()}, ValueError, "wrt"),
    ({"wrt": ("logits", "bias")}, ValueError, "no bias was given"),
    ({"wrt": ("logits", "labels")}, ValueError, "dense labels"),
    ({"wrt": "bias", "bias": np.ones(4)}, ValueError, "wrt needs 'logits'"),
    ({"upstream": np.ones(3)}, xo.ShapeError, "upstream"),
]


def assert_refused(name, arguments, error, message, out_shape=None):
    if out_shape:
        arguments = {**arguments, "out": np.full(out_shape, 7.0)}
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        getattr(xo, name)(X, **arguments)
    assert not out_shape or (arguments["out"] == 7).all()


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize(
    ("arguments", "error", "message"), [*SHARED, ({"axis": (1, -1)}, ValueError, "twice")]
)
def test_softmax_family(name, arguments, error, message):
    shape = (3,) if name == "logsumexp" else X.shape
    assert_refused(name, {"axis": 1, **arguments}, error, message, shape)


@pytest.mark.parametrize(("arguments", "error", "message"), SHARED + LOSS)
def test_loss(arguments, error, message):
    xo.cross_entropy(X, LABELS, axis=1, ignore_index=1)  # no cached answer may let 1.0 through
    labels = arguments.get("labels", LABELS)
    arguments = {**arguments, "labels": labels if labels is None else np.asarray(labels)}
    assert_refused("cross_entropy", {"axis": 1, **arguments}, error, message)
    assert_refused("cross_entropy_and_grad", arguments, error, message)


@pytest.mark.parametrize(("arguments", "error", "message"), SHARED + LOSS + GRADIENT)
def test_loss_and_gradient(arguments, error, message):
    arguments = {"labels": LABELS, **arguments}
    assert_refused("cross_entropy_and_grad", arguments, error, message, X.shape)


def test_a_bad_label_in_the_last_row_comes_before_any_write():
    x, labels = np.ones((300_000, 3)), np.zeros(300_000, int)
    labels[-1] = 3
    with pytest.raises(ValueError, match="3 at position 299999"):
        xo.cross_entropy_and_grad(x, labels, out=x)
    assert (x == 1).all()


def test_weights_cannot_slide_onto_another_axis():
    with pytest.raises(xo.ShapeError, match="sample_weight"):
        xo.cross_entropy(np.ones((2, 2, 5)), np.ones((2, 2), int), sample_weight=[1, 0])


@pytest.mark.parametrize(
    ("out", "error"),
    [
        (np.empty((4, 3)), xo.ShapeError),
        (np.empty((3, 4), np.float32), TypeError),
        (np.broadcast_to(0.0, (3, 4)), ValueError),
        (X.tolist(), TypeError),
    ],
)
def test_bad_out(out, error):
    with pytest.raises(error, match=r"^softmax: out"):
        xo.softmax(X, out=out)


@pytest.mark.parametrize("name", ["softmax_grad", "log_softmax_grad"])
def test_gradient_functions(name):
    assert_refused(name, {"dy": np.ones(3)}, xo.ShapeError, "dy", X.shape)
    assert_refused(name, {"dy": X * 1j}, TypeError, "dy", X.shape)
    assert_refused(name, {"dy": X, "axis": -3}, AxisError, "axis", X.shape)


@pytest.mark.parametrize("x", [None, "text", np.array([1, 2], "M8[s]"), [object()]])
def test_values_that_are_not_numbers(x):
    with pytest.raises(TypeError, match=r"^softmax: x"):
        xo.softmax(x)


def test_a_weight_beyond_float64():
    assert_refused("logsumexp", {"b": 10**400}, ValueError, "b is too large")


def test_labels_that_fit_another_axis_name_it():
    with pytest.raises(xo.ShapeError, match="pass axis=1"):
        xo.cross_entropy(np.zeros((4, 3, 7)), np.zeros((4, 7), int))
