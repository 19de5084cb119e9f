"""What the lazy layer itself costs: tracing, planning and dispatch."""

import numpy as np

import xentops as xo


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
