"""Inputs and xentops calls that the asv suite and the peer tables share."""

import numpy as np

import xentops as xo

FUNCTIONS = ["softmax", "log_softmax", "logsumexp", "cross_entropy", "cross_entropy_and_grad"]
OPTIONS = ["scale", "bias", "where"]
LOSS_OPTIONS = [
    "label_smoothing",
    "sample_weight",
    "class_weight",
    "ignore_index",
    "softcap",
    "z_loss",
]
# Each is a shape and its class axis.
SHAPES = [
    ((10,), 0),
    ((32, 10), 1),
    ((200_000, 10), 1),
    ((4096, 128), 1),
    ((8192, 1000), 1),
    ((1, 128_256), 1),
    ((512, 50_257), 1),
    ((2000, 2000), 0),
    ((8, 21, 256, 256), 1),
    ((500_000, 3), 1),
    ((300, 777), 1),
]


def make_inputs(shape, axis, dtype, values="normal", layout="C", labels="index", **_):
    """Return seeded logits and labels."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, np.float32)
    indices = np.asarray(rng.integers(0, shape[axis], shape[:axis] + shape[axis + 1 :]))
    picks = np.expand_dims(indices, axis)
    if values == "spread":
        x *= 40
    elif values == "masked":
        x[rng.random(shape, np.float32) < 0.5] = -np.inf
        np.put_along_axis(x, picks, 0, axis)
    elif values == "confident":
        np.put_along_axis(x, picks, 95, axis)
    if dtype == "bfloat16":
        import ml_dtypes  # noqa: F401 (registers the name)
    x = x.astype(dtype, order="F" if layout == "F" else "C")
    if layout == "strided":
        x = x.repeat(2, -1)[..., ::2]
    if labels == "dense":
        return x, xo.softmax(rng.standard_normal(shape, np.float32), axis).astype(dtype)
    return x, indices


def make_options(shape, axis, dtype, option=None, **_):
    """Return the keyword arguments that switch one option on."""
    rng = np.random.default_rng(1)
    along = [n if i == axis else 1 for i, n in enumerate(shape)]

    def mask():  # keeps each row's label, or the loss would be infinite
        keep = rng.random(shape, np.float32) < 0.9
        np.put_along_axis(keep, np.expand_dims(make_inputs(shape, axis, dtype)[1], axis), 1, axis)
        return keep

    makers = {
        "scale": lambda: 0.7,
        "label_smoothing": lambda: 0.1,
        "softcap": lambda: 30.0,
        "z_loss": lambda: 1e-4,
        "ignore_index": lambda: 0,
        "bias": lambda: rng.standard_normal(along).astype(dtype),
        "where": mask,
        "class_weight": lambda: rng.random(shape[axis]).astype(dtype),
        "sample_weight": lambda: rng.random(shape[:axis] + shape[axis + 1 :]).astype(dtype),
    }
    return {option: makers[option]()} if option else {}


def make_call(function, settings, reuse_output=False):
    """Return a call of an xentops function; None if it has no large output to reuse."""
    x, labels = make_inputs(**settings)
    options, axis, run = make_options(**settings), settings["axis"], getattr(xo, function)
    if reuse_output:
        if function in ("logsumexp", "cross_entropy"):
            return None
        options["out"] = np.empty_like(x)
    if function.endswith("softmax_grad"):
        y = getattr(xo, function.removesuffix("_grad"))(x, axis)
        return lambda: run(y, x, axis, **options)
    if function.startswith("cross_entropy"):
        if options:
            return lambda: run(x, labels, axis=axis, **options)
        return lambda: run(x, labels, axis=axis)
    return (lambda: run(x, axis, **options)) if options else lambda: run(x, axis)
