"""The lazy layer: hand-written models under jit, and the cost of making a plan."""

import numpy as np

import xentops as xo

# Each is (rows, features, classes).
SIZES = [(64, 32, 10), (1000, 100, 30), (20_000, 64, 100)]


def softmax_regression(params, x, y, xp=np):
    w, b = params
    z = x @ w + b
    e = xp.exp(z - z.max(axis=1, keepdims=True))
    p = e / e.sum(axis=1, keepdims=True)
    return -xp.log(p[xp.arange(y.shape[0]), y]).mean()


def two_layer_network(params, x, y, xp=np):
    w, b, *last = params
    return softmax_regression(last, xp.maximum(x @ w + b, 0), y, xp)


MODELS = {"softmax regression": softmax_regression, "two-layer network": two_layer_network}


def make_arguments(model, size, dtype):
    """Return seeded parameters, features and labels."""
    rng = np.random.default_rng(0)
    rows, features, classes = size
    hidden = [(features, features), (features,)] if model == "two-layer network" else []
    shapes = [*hidden, (features, classes), (classes,)]
    params = tuple((rng.standard_normal(s) / features**0.5).astype(dtype) for s in shapes)
    x = rng.standard_normal((rows, features)).astype(dtype)
    return params, x, rng.integers(0, classes, rows)


class ValueAndGrad:
    params = (list(MODELS), SIZES, ["float32", "float64"])
    param_names = ("model", "size", "dtype")

    def setup(self, model, size, dtype):
        self.args = make_arguments(model, size, dtype)
        self.traced = xo.value_and_grad(MODELS[model])
        self.jitted = xo.jit(self.traced)
        self.traced(*self.args)
        self.jitted(*self.args)

    def time_jit(self, *_):
        self.jitted(*self.args)

    def time_without_jit(self, *_):
        self.traced(*self.args)

    def time_first_call(self, *_):
        xo.jit(self.traced)(*self.args)

    def peakmem_jit(self, *_):
        self.jitted(*self.args)


class SmallLoss:
    """What tracing and dispatch add to a kernel call."""

    def setup(self):
        self.args = np.ones((8, 10), np.float32), np.zeros(8, int)
        self.traced = xo.value_and_grad(xo.cross_entropy)
        self.jitted = xo.jit(self.traced)
        self.traced(*self.args)
        self.jitted(*self.args)

    def time_jit(self):
        self.jitted(*self.args)

    def time_without_jit(self):
        self.traced(*self.args)


class LongChain:
    params = (1000, 10_000)
    param_names = ("nodes",)

    def time_build_differentiate_and_plan(self, nodes):
        x = y = xo.placeholder("x", (4,))
        for _ in range(nodes // 2):
            y = np.tanh(y + x)
        xo.function([x], xo.gradients(y.sum(), x))(np.ones(4))


class ElementwiseChain:
    def setup(self):
        self.x = np.ones(10_000_000)
        self.chain = xo.jit(lambda x: np.sqrt(np.exp(-(x * x) / 2) + 1) * 3)

    def time_chain(self):
        self.chain(self.x)

    def peakmem_chain(self):
        self.chain(self.x)
