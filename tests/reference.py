"""The definitions in the manual, written out in plain longdouble NumPy."""

import numpy as np

WIDE = np.longdouble


def wide(array):
    array = np.asarray(array)
    return (array.astype(np.float32) if array.dtype.name == "bfloat16" else array).astype(WIDE)


@np.errstate(all="ignore")
def logits(x, scale=1.0, bias=None, where=None, softcap=None):
    z = wide(x) * scale + (0 if bias is None else wide(bias))
    if softcap is not None:
        z = softcap * np.tanh(z / softcap)
    return z if where is None else np.where(where, z, -np.inf)


@np.errstate(all="ignore")
def logsumexp(x, axis, keepdims=False, **options):
    z = logits(x, **options)
    peak = np.max(z, axis, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    result = np.log(np.sum(np.exp(z - peak), axis, keepdims=True)) + peak
    return result if keepdims else np.squeeze(result, axis)


@np.errstate(all="ignore")
def log_softmax(x, axis, **options):
    z = logits(x, **options)
    z = z - np.max(z, axis, keepdims=True, initial=-np.inf)
    result = z - np.log(np.sum(np.exp(z), axis, keepdims=True))
    return result if options.get("where") is None else np.where(options["where"], result, -np.inf)


def softmax(x, axis, **options):
    return np.exp(log_softmax(x, axis, **options))


def per_row(values, ndim, axis):
    values = wide(values)
    if values.size == 1:
        return values.reshape(())
    return values if values.ndim == ndim else np.expand_dims(values, axis)


@np.errstate(all="ignore")
def cross_entropy(
    x,
    labels,
    axis=-1,
    reduction="mean",
    sample_weight=None,
    class_weight=None,
    label_smoothing=0.0,
    ignore_index=None,
    z_loss=0.0,
    gradient=False,
    **options,
):
    """With `gradient`, also return that of the loss's sum for z = scale * x + bias."""
    x, labels = np.asarray(x), np.asarray(labels)
    axis %= x.ndim
    along = [-1 if i == axis else 1 for i in range(x.ndim)]
    kept = tuple(1 if i == axis else n for i, n in enumerate(x.shape))
    weight = np.ones(kept, WIDE)
    if sample_weight is not None:
        weight = weight * per_row(sample_weight, x.ndim, axis)
    if labels.shape != x.shape:
        labels = labels.reshape(kept)
        if ignore_index is not None:
            weight = np.where(labels == ignore_index, 0, weight)
        labels = labels == np.arange(x.shape[axis]).reshape(along)
    labels = wide(labels)
    per_class = 1 if class_weight is None else wide(class_weight).reshape(along)
    where = options.get("where")
    inside = np.broadcast_to(True if where is None else where, x.shape)
    uniform = wide(inside) / np.maximum(inside.sum(axis, keepdims=True), 1)
    targets = per_class * ((1 - label_smoothing) * labels + label_smoothing * uniform)
    logp = log_softmax(x, axis, **options)
    terms = np.where((targets == 0) & (logp == -np.inf), 0, -targets * logp)
    losses = terms.sum(axis, keepdims=True)
    mass = targets.sum(axis, keepdims=True)
    if z_loss:
        lse = logsumexp(x, axis, keepdims=True, **options)
        losses, mass = losses + z_loss * lse**2, mass + 2 * z_loss * lse
    row_weight = weight
    if class_weight is not None:
        row_weight = weight * (per_class * labels).sum(axis, keepdims=True)
        weight = np.where((row_weight == 0) & np.isnan(losses), 0, weight)
    losses = np.where(weight == 0, 0, weight * losses)
    divisors = {"mean": row_weight.sum(), "mean_nonzero": np.count_nonzero(row_weight)}
    divisor = WIDE(divisors.get(reduction, 1))
    loss = losses.sum() / divisor if divisor else WIDE(0)
    if reduction == "none":
        loss = np.squeeze(losses, axis)
    if not gradient:
        return loss
    dz = (mass * np.exp(logp) - targets) * weight / divisor
    if (softcap := options.get("softcap")) is not None:
        slope = 1 - (logits(x, **options) / softcap) ** 2
        dz = dz * slope
    return loss, np.where(inside & (weight != 0) & (divisor != 0), dz, 0)
