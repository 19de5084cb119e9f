"""Write format-1.pickle with the release 0.2.0. From the root of a built checkout of that release:

    python - path/to/format-1.pickle < path/to/write_format_1.py

Reading the script from stdin imports that checkout, and keeps local paths out of the nodes.

The file is a list of (object, arguments, expected result), to be run in order. The object is an
`Expr` (arguments by name), a callable (by position), or bytes: such a list in another protocol.
A public name that gives no array has the arguments None, and its own name as the result.
"""

# isort: skip_file
import pickle
import sys
from pathlib import Path

import numpy as np
import scipy.special

import xentops as xo
from xentops import _op
from xentops.graph.walk import topological
from xentops.ops.basics.derivatives import GRADIENTS

# Rewrites and differentiation make these inside a plan, which is never pickled.
ONLY_IN_PLANS = {"clip", "if_larger", "sigmoid", "softplus", "tuple", "unbroadcast", "wrap_index"}

rng = np.random.default_rng(0)
VALUES = {
    "x": rng.standard_normal((4, 3)),
    "t": rng.dirichlet(np.ones(3), 4),
    "y": np.array([2, 0, 1, 2]),
    "keep": np.array([[1, 0, 1], [1, 1, 1], [0, 1, 1], [1, 1, 1]], bool),
    "w": rng.standard_normal((3, 3)),
    "s": np.array(0.7),
    "images": rng.standard_normal((1, 2, 4, 5)).astype(np.float32),
    "u": np.array([0.25, 0.625]),
    "v": np.array([0.75, 0.375]),
    "i": np.array([12, 5]),
    "j": np.array([2, 3]),
}
SHAPES = {"x": ("n", 3), "t": ("m", 3), "y": ("n",), "keep": ("n", 3), "images": (1, "c", "h", 5)}
LEAVES = {k: xo.placeholder(k, SHAPES.get(k, a.shape), a.dtype) for k, a in VALUES.items()}
x, t, y, keep, w, s, images, u, v, i, j = LEAVES.values()
n = x.shape[0]


def as_function(outputs, **options):
    listed = [*outputs.values()] if isinstance(outputs, dict) else outputs
    used = [node for node in topological(listed) if node.op is _op.PLACEHOLDER]
    return xo.function(used, outputs, **options), tuple(VALUES[p.params["name"]] for p in used)


def as_expression(expr):
    names = [node.params["name"] for node in topological([expr]) if node.op is _op.PLACEHOLDER]
    return expr, {name: VALUES[name] for name in names}


def ufuncs():
    """NumPy's elementwise ufuncs, those of SciPy that have a derivative, and one that has none."""
    found = {f for f in vars(np).values() if isinstance(f, np.ufunc)} - {np.isnat}
    found |= {getattr(scipy.special, name, None) for name in [*GRADIENTS, "i0"]}
    found = [f for f in found if isinstance(f, np.ufunc) and f.nout == 1 and not f.signature]
    outputs = {"_zeta": scipy.special._ufuncs._zeta(u + 1, v)}
    for f in sorted(found, key=lambda f: (f.__name__, f.types)):
        operands = (u, v) if any(loop.startswith("d" * f.nin) for loop in f.types) else (i, j)
        operands = {np.arccosh: [u + 1], np.ldexp: [u, j]}.get(f, operands)
        library = "np." if getattr(np, f.__name__, None) is f else ""  # both have a log1p
        outputs[library + f.__name__] = f(*operands[: f.nin])
    assert len(outputs) == len(found) + 1
    assert set(GRADIENTS) <= {node.op.name for node in outputs.values()}
    return outputs


def basics():
    square = w @ w.T + np.eye(3)
    return [
        *(x.reshape(-1), x.T, np.broadcast_to(w[0], (n, 3)), np.concatenate([x, t[1:]])),
        *(np.arange(n, like=x), np.zeros_like(x), x / n, y.astype(np.int8) + n),
        *(x.astype(np.float32) * 2, np.where(keep, x, -1), x.clip(-0.5, 0.5), np.dot(x, w[None])),
        *(np.einsum("ni,ij->nj", x, w), np.linalg.norm(x, axis=1), x.std(0), x.mean()),
        *(np.linalg.inv(square), np.linalg.det(w), np.linalg.cholesky(square)),
        *(*np.linalg.slogdet(w), np.linalg.solve(square, w[0]), x.sum(1, keepdims=True)),
        *(x.prod(0), x.max(1), x.min(), keep.any(0), keep.all(1), x.argmax(1), x.argmin()),
        *(np.argsort(x, 0), np.sort(x), x.cumsum(0), x[None, 1:, ::-2], x[-1], x[::2].ravel()),
        *(x[np.arange(n, like=x), y], w[y], x.at[y].add(1.5), x.at[1:, 0].set(s)),
        *(x.at[[0, 2], 1:].set(0), x[: n // 2], x[:2], x[n - 1], np.tile(x, (2, 1))),
        *(np.pad(x, 1), np.tril(w), np.nanmean(x), np.median(x, 0), np.cumprod(w, 1)),
        *(np.lib.stride_tricks.sliding_window_view(x, 2, 0), np.logaddexp.reduce(x, 1)),
    ]


def kernels():
    z = {"scale": -0.5, "bias": w[0], "where": keep}
    loss = {"sample_weight": t[:, 0], "class_weight": w[1] ** 2, "label_smoothing": 0.1, **z}
    loss |= {"softcap": 5.0, "z_loss": 0.01, "return_argmax": True}
    wrt = ("logits", "bias", "sample_weight", "labels")
    dense = xo.cross_entropy_and_grad(x, t * keep, wrt=wrt, upstream=s, **loss)
    linear = xo.linear_cross_entropy_and_grad(x, w, y, wrt=("x", "w", "bias"), **loss)
    pooled, indices = xo.max_pool2d(images, (2, 3), 2, 1, ceil_mode=True, return_indices=True)
    means, cols = xo.avg_pool2d(images, 3, 2, 1), xo.im2col(images, 2, (1, 3), 0, (2, 1))
    return [
        *(xo.softmax(x, **z), xo.softmax(x, None, scale=s), xo.log_softmax(x, (0, 1), **z)),
        *(xo.logsumexp(x), *xo.logsumexp(x, 1, b=t - 0.3, keepdims=True, return_sign=True, **z)),
        *(xo.softmax_grad(t, x), xo.log_softmax_grad(np.log(t), x, 1)),
        *(xo.cross_entropy(x, y, reduction=r) for r in ("none", "sum", "mean", "mean_nonzero")),
        *(xo.cross_entropy(x.T, y, axis=0, ignore_index=1, scale=s), dense[0], *dense[1], dense[2]),
        *(xo.linear_cross_entropy(x, w, t), linear[0], *linear[1], linear[2]),
        *(pooled, indices, xo.max_pool2d(images, 2)),
        xo.max_pool2d_grad(pooled, indices, images.shape),
        *(means, xo.avg_pool2d_grad(means, images.shape, 3, 2, 1, count_include_pad=False)),
        *(cols, xo.col2im(cols, images.shape, 2, (1, 3), 0, (2, 1)), xo.dropout_grad(x, keep, s)),
    ]


def draws():
    generator = np.random.default_rng(1)
    noisy = xo.dropout(x, 0.5, rng=generator)
    return [
        *(noisy, xo.gradients(np.square(noisy).sum(), x)),
        *xo.dropout(x, s, rng=np.random.default_rng(2), return_mask=True),
        *(xo.bernoulli(0.5, (n, 4), rng=np.random.default_rng(3)), xo.bernoulli(t * 0)),
    ]


def gradients():
    e = np.exp(x @ w)
    cost = -(t * np.log(e / e.sum(1, keepdims=True))).sum() + np.log(1 + np.exp(s * w)).mean()
    for_w, for_s = xo.gradients(cost, [w, s])
    return [cost, for_w, for_s, xo.gradients((for_w**2).sum(), w), xo.grad(np.linalg.norm)(x)]


def training():
    """The second call sees what the first one wrote."""
    weights, mean = xo.lazy(np.zeros((3, 3))), xo.lazy(np.zeros(4, np.float32))
    cost = xo.cross_entropy(x @ weights, y) + xo.dropout(mean, 0.5, rng=rng.spawn(1)[0]).sum()
    updates = {weights: weights - 0.5 * xo.gradients(cost, weights), mean: x.mean(1) + mean[0]}
    return [(xo.function([x, y], cost, updates=updates), (VALUES["x"], VALUES["y"]))] * 2


def public_functions():
    x, t, y, keep, w, _, images, *_ = VALUES.values()
    pooled, indices = xo.max_pool2d(images, 2, return_indices=True)
    arguments = {
        **dict.fromkeys(["softmax", "log_softmax", "logsumexp"], (x,)),
        **dict.fromkeys(["softmax_grad", "log_softmax_grad"], (t, x)),
        **dict.fromkeys(["cross_entropy", "cross_entropy_and_grad"], (x, y)),
        **dict.fromkeys(["linear_cross_entropy", "linear_cross_entropy_and_grad"], (x, w, y)),
        **dict.fromkeys(["max_pool2d", "avg_pool2d", "im2col"], (images, 2, 2)),
        "max_pool2d_grad": (pooled, indices, images.shape),
        "avg_pool2d_grad": (pooled, images.shape, 2),
        "col2im": (xo.im2col(images, 2, 2), images.shape, 2, 2),
        "dropout": (x, 0.0),
        "dropout_grad": (x, keep, 0.25),
        "bernoulli": (keep,),
    }
    names = [name for name in xo.__all__ if name != "special"]
    calls = [(getattr(xo, name), arguments.get(name)) for name in names]
    return calls + [(getattr(xo.special, name), (x,)) for name in xo.special.__all__]


def with_results(calls):
    """Run a copy, so that what is stored has drawn and updated nothing."""
    results = [
        f.__name__ if given is None else f.eval(**given) if type(given) is dict else f(*given)
        for f, given in pickle.loads(pickle.dumps(calls))
    ]
    return [(*call, result) for call, result in zip(calls, results, strict=True)]


def main(path):
    assert xo.__version__ == "0.2.0"
    groups = [ufuncs(), basics(), kernels(), draws(), gradients()]
    calls = [as_function(outputs) for outputs in groups] + training() + public_functions()
    calls += [as_function(groups[-1], rewrite=False)]
    calls += [as_expression(expr) for expr in (groups[-1][1], groups[2][0], (x + t)[1:].ravel())]
    calls += [as_expression(xo.lazy(np.arange(3.0)) * 2)]

    outputs = [node for f, _ in calls for node in getattr(f, "outputs", ())]
    missing = set(_op._OPS) - {node.op.name for node in topological(outputs)} - ONLY_IN_PLANS
    assert not missing, missing
    assert any(node.checks for node in topological(outputs))

    # Protocols differ in how they name classes, arrays and bytes. The list itself has protocol 4.
    pooled = xo.max_pool2d(images, 2)[..., 1:, :].sum()
    few = [*training(), as_expression(np.exp(x + t) + pooled), (xo.softmax, (VALUES["x"],))]
    nested = [(pickle.dumps(with_results(few), protocol), (), None) for protocol in (2, 3, 5)]
    Path(path).write_bytes(pickle.dumps(with_results(calls) + nested, 4))


if __name__ == "__main__":
    main(sys.argv[1])
