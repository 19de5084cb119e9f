"""Seeded random programs and their gradients, in blocks and through NumPy."""

import copy
import os

import numpy as np
import pytest

import xentops as xo

from .helpers import in_blocks_and_not

SEEDS = int(os.environ.get("XENTOPS_BLOCK_SEEDS", "30"))
UNARY = [
    np.negative,
    np.abs,
    np.tanh,
    np.square,
    np.sign,
    lambda x: np.exp(np.clip(x, -5, 2)),
    lambda x: np.expm1(np.minimum(x, 1)),
    lambda x: np.log(x * x + 0.5),
    lambda x: np.log1p(abs(x)),
    lambda x: np.sqrt(x * x + 1),
    lambda x: 1 / (1 + np.exp(-x)),
    lambda x: np.logaddexp(0, x),
    lambda x: np.tanh(x) ** 3,
    lambda x: (abs(x) + 1) ** -0.7,
    lambda x: np.maximum(x, 0.1),
    lambda x: np.sin(x),  # not blocked
    lambda x: x.astype(np.float64),
    lambda x: np.where(np.isfinite(x) & ~(x > 0.3), x, 0.25),
]
BINARY = [
    np.add,
    np.subtract,
    np.multiply,
    np.multiply,
    np.logaddexp,
    lambda a, b: a / (1 + b * b),
    lambda a, b: np.maximum(a, b + 0.123),
    lambda a, b: np.where(a > 0.37, a, b),
    lambda a, b: (a < 0.21) * b,
]


def in_some_layout(rng, array):
    kind = rng.integers(8)
    if kind == 0:
        return np.asfortranarray(array) if array.ndim else array
    if kind == 1 and array.ndim:
        return np.repeat(array, 2, axis=-1)[..., ::2]
    if kind == 2 and array.ndim:
        return array[::-1].copy()[::-1]
    if kind == 3:
        return array.astype(array.dtype.newbyteorder())
    return array


class Program:
    """Draws its steps anew from one seed each time, and its arrays the first time."""

    def __init__(self, seed, hostile):
        self.seed, self.hostile = seed, hostile
        self.dtype = np.dtype("fd"[seed % 2])
        self.arrays = []
        self(None)

    def leaf(self, shape, dtype=None, below=None):
        self.used += 1
        if self.given is not None:
            return self.given[self.used - 1]
        rng = np.random.default_rng([self.seed, self.used])
        if below:
            array = rng.integers(-below * (dtype == "i4"), below, shape).astype(dtype)
        else:
            array = np.asarray(rng.standard_normal(shape), dtype or self.dtype)
            if self.hostile and array.size > 20:
                wild = rng.choice([np.nan, np.inf, -np.inf, 0.0], 2)
                array.flat[rng.integers(0, array.size, 2)] = wild
        self.arrays.append(in_some_layout(rng, array))
        return xo.lazy(self.arrays[-1])

    def __call__(self, given):
        rng = self.rng = np.random.default_rng(self.seed)
        self.given, self.used = given, 0
        shape = [int(rng.choice([1, 2, 3, 5, 8, 17, 33, 70])) for _ in range(rng.integers(3))]
        shape.insert(rng.choice([0, 0, len(shape)]), int(rng.choice([9, 64, 131, 300])))
        values = [self.leaf(shape)]
        for _ in range(rng.integers(3, 12)):
            x = values[-1] if rng.random() < 0.7 else self.choose(values)
            values.append(self.step(x if x.ndim else values[0], values))
        return values[-1], self.choose(values)

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def partner(self, x, values):
        fitting = [
            y
            for y in values
            if all(n in (1, m) for n, m in zip(y.shape[::-1], x.shape[::-1], strict=False))
        ]
        if self.rng.random() < 0.6:
            return self.choose(fitting)
        shape = [n if self.rng.random() < 0.6 else 1 for n in x.shape]
        if self.rng.random() < 0.3:
            return self.leaf(shape, self.choose(["i1", "u2", "i8", "?"]), below=2).astype(x.dtype)
        return self.leaf(shape[self.rng.integers(x.ndim) :])

    def step(self, x, values):
        rng, choose = self.rng, self.choose
        axis, width = int(rng.integers(x.ndim)), choose([1, 2, 7, 16, 40, 67])
        kind = rng.integers(15) if x.size < 50_000 else 5
        if kind < 2:
            return choose(UNARY)(x)
        if kind < 5:
            return choose(BINARY)(*[x, self.partner(x, values)][:: choose([1, -1])])
        if kind == 5:
            reduce = choose([np.mean, np.mean, np.max, np.min, xo.logsumexp])
            return reduce(
                x, choose([axis, axis, (0, axis)[: 1 + bool(axis)]]), keepdims=rng.random() < 0.6
            )
        if kind == 6:
            mask = self.leaf(x.shape[axis:], "?", below=8) if rng.random() < 0.3 else None
            if rng.random() < 0.5:
                return xo.softmax(x, axis, where=mask, scale=choose([1.0, 0.5]))
            return np.maximum(xo.log_softmax(x, axis, where=mask), -30)
        if kind == 7:
            batch = x.shape[:-2] if rng.random() < 0.3 else ()
            shape = choose([(*batch, x.shape[-1], width), x.shape[-1:]])
            return x @ self.leaf(shape) / x.shape[-1] ** 0.5
        if kind == 8 and x.ndim > 1 and x.shape[-1] < 100:
            return x.mT @ np.tanh(x) / x.shape[-2]
        if kind == 9:
            return x.transpose(rng.permutation(x.ndim).tolist())
        if kind == 10:
            if x.ndim > 2 or rng.random() < 0.5:
                return x.reshape(*x.shape[: max(axis - 1, 0)], -1, *x.shape[axis + 1 :])
            return x[..., None] * self.leaf([min(width, 16)])
        if kind == 11:
            part = choose([slice(None, None, -1), slice(0, None, 2), -1, None])
            return x[(slice(None),) * axis + (part,)] if x.ndim < 4 else x
        if kind == 12:
            if rng.random() < 0.5:
                return x + self.leaf([5, *x.shape[1:]])[self.leaf(x.shape[:1], "i4", below=5)]
            shape = [2 if i == axis else n for i, n in enumerate(x.shape)]
            return np.take_along_axis(x, self.leaf(shape, "i4", below=x.shape[axis]), axis)
        if kind == 13 and x.shape[axis] > 1:
            rows = x.shape[:axis] + x.shape[axis + 1 :]
            dense = rng.random() < 0.3
            labels = abs(self.leaf(x.shape)) if dense else self.leaf(rows, "i8", x.shape[axis])
            options = choose([
                {"reduction": "mean"},
                {"reduction": "mean", "label_smoothing": 0.1, "scale": 0.5},
                {"sample_weight": self.leaf(rows, "u1", below=3)},
                {"class_weight": self.leaf([x.shape[axis]], "u1", below=3)},
                {"ignore_index": None if dense else 1, "bias": self.leaf(x.shape[axis:])},
            ])  # fmt: skip
            return xo.cross_entropy(x, labels, axis=axis, **{"reduction": "none", **options})
        return x - x.mean(axis, keepdims=True)


def check(seed, hostile):
    program = Program(seed, hostile)
    floats = [i for i, a in enumerate(program.arrays) if a.dtype.kind == "f"]

    def results(*arrays):
        outputs = copy.copy(program)(arrays)
        cost = sum(np.tanh(y).sum() for y in outputs)
        return *outputs, outputs[0] > 0.11, *xo.gradients(cost, [arrays[i] for i in floats])

    with np.errstate(all="ignore"):
        found, expected = in_blocks_and_not(results, *program.arrays)
    tolerance = 1e-3 if program.dtype == np.float32 else 1e-11
    for x, y in zip(found, expected, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        scale = 1 + np.max(abs(y * 1.0), where=np.isfinite(y), initial=0)
        np.testing.assert_allclose(
            x * 1.0, y * 1.0, rtol=0, atol=tolerance * scale, err_msg=f"{seed}"
        )


@pytest.mark.parametrize("hostile", [False, True])
def test_random_programs_match_numpy(target, hostile):
    first = 1000 * len(target)
    for seed in range(first, first + SEEDS):
        check(seed, hostile)
