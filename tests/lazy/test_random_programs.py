"""Seeded random programs agree with NumPy in values, shapes, dtypes and errors."""

import random

import numpy as np
import pytest
from hypothesis import settings

import xentops as xo

from .helpers import assert_gradients, assert_same, compiled

pytestmark = pytest.mark.hypothesis  # the longer profiles run more programs
BATCHES = settings().max_examples // 10

# a and b are earlier values, i and j axes, k a keepdims flag, c a number, y labels, s a slice.
STEPS = """
a + b; a - b; a * b; a / (2 + b * b); a * c; c * a; a + c; a / 2; -a; np.tanh(a); a ** 2
np.maximum(a, b); np.where(b > 0.1, a, c); a.sum(i, keepdims=k); a.mean(i, keepdims=k); a.sum()
a.mean(); a.max(i, keepdims=k); a.T; a[None]; a[..., None]; a.reshape(-1); a[s]; a[..., s]; a[-1]
a[y]; a @ b; np.dot(a, b); (a @ b)[s]; (a @ b.T)[..., s]; np.dot(a, b)[-1, None, s]; (a @ b)[y]
np.concatenate([a, b], i); np.broadcast_to(a, b.shape); np.broadcast_to(a, b.shape) * c
a - a.max(i, keepdims=k); soft(a, i, k); soft(a - a.max(j, keepdims=True), i, k)
soft(a * c + b, i, True); soft(c * (a - b), i, True); lse(a, i, k); a - lse(a, i, k)
lse(a - a.max(i, keepdims=True), j, k) + a.max(i, keepdims=k); np.log(soft(a, i, k))
np.exp(a - lse(a, i, k)); np.log(np.exp(a).mean(i, keepdims=k)); np.log((np.exp(a) * 2).sum(i))
pick(np.log(soft(a, i, True)), y); np.log(pick(soft(a + b, i, True), y)).mean()
-pick(a - lse(a, i, True), y).sum(); lse(a, i, k) - pick(a, y)
np.log(pick(np.exp(a), y) / np.exp(a).sum(i, keepdims=k)); (b * (a - lse(a, i, True))).sum(j)
-(b * np.log(soft(a, i, True))).sum(); (-b * (a - lse(a, i, k))).sum(j, keepdims=k).mean()
np.take_along_axis(a - lse(a, i, True), along(a, y, j), j); (a - lse(a, 0, True))[y, rows(a.T)]
soft(np.where(first(a, i), a * c, -np.inf), i, True); (np.exp(a).T / np.exp(a).sum(i)).T
"""
DISCRETE = (
    "a > b + 0.01; a.argmax(i); soft(a, i, True).argmax(j); a.astype(np.float32); (a > 0.01) * 2"
)


def soft(a, axis, keepdims):
    return np.exp(a) / np.exp(a).sum(axis, keepdims=keepdims)


def lse(a, axis, keepdims):
    return np.log(np.exp(a).sum(axis, keepdims=keepdims))


def rows(a):
    return np.arange(a.shape[0], like=np.atleast_1d(a))


def pick(a, y):
    return a[rows(a), y]


def along(a, y, axis):
    return np.expand_dims(y, axis)


def first(a, axis):
    return np.cumsum(np.ones_like(a), axis) < 3


def draw_program(seed, templates):
    """Return inputs, a function, and the error that its last step raises in NumPy, if any."""
    choose, rng = random.Random(seed).choice, np.random.default_rng(seed)
    sizes = choose([[3], [3], [3, 1], [2, 3], [1, 2, 4]])
    dtype = np.float64 if templates is SMOOTH else choose([np.float64, np.float32])
    shapes = [[choose(sizes) for _ in range(choose([1, 2, 2, 2, 3]))] for _ in range(3)]
    inputs = [rng.uniform(-1, 1, shape).astype(dtype) for shape in shapes]
    steps, values, error = [], list(inputs), None

    def run(step, values):
        code, a, b, names = step
        return eval(code, {**globals(), **names, "a": values[a], "b": values[b]})

    while len(steps) < 6 and error is None:
        names = {
            "i": choose([0, 1, -1]),
            "j": choose([0, 1, -1]),
            "k": choose([False, True]),
            "c": choose([0, 1, -1, 0.5, 2]),
            "y": rng.integers(-2, 3, choose([*sizes, 1])),
            "s": slice(choose([None, 1, -1]), choose([None, 2, -9]), choose([1, 1, -1, 2])),
        }
        recent = [*range(len(values)), len(values) - 1, len(values) - 1]
        step = choose(templates), choose(recent), choose(recent), names
        if values[step[1]].dtype.kind != "f" or not values[step[1]].ndim:
            continue
        try:
            with np.errstate(all="raise"):
                value = run(step, values) if values[step[1]].size else np.inf
            if not np.all(abs(value * 1.0) < 20):
                continue
            values.append(value)
        except (FloatingPointError, RuntimeWarning):
            continue
        except (ValueError, IndexError, TypeError) as raised:
            if choose(range(25)):
                continue
            error = next(e for e in (ValueError, IndexError, TypeError) if isinstance(raised, e))
        steps.append(step)
    kept = [-1, *{choose(range(len(values))) for _ in range(choose([0, 1, 3]))}]

    def program(*inputs):
        values = list(inputs)
        for step in steps:
            values.append(run(step, values))
        return [values[i] for i in kept]

    return inputs, program, error, steps


def split(text):
    return [step.strip() for line in text.strip().splitlines() for step in line.split(";")]


SMOOTH = split(STEPS)


@pytest.mark.parametrize("batch", range(BATCHES))
def test_values_and_errors(batch):
    for seed in range(40 * batch, 40 * batch + 40):
        inputs, program, error, steps = draw_program(seed, SMOOTH + split(DISCRETE)[: 2 + seed % 4])
        print(seed, [(a.shape, a.dtype) for a in inputs], steps)
        before = [a.copy() for a in inputs]
        for rewrite, named in (True, False), (False, False), (True, True):
            if error:
                # A step can be wrong twice. Indices and named sizes are checked only when it runs.
                with pytest.raises((error, IndexError, ValueError)) as raised:
                    compiled(program, inputs, rewrite, named)(*inputs)
                if not (named or raised.errisinstance(error)):
                    assert error is IndexError
                    with pytest.raises(ValueError):  # the other fault needs no values
                        compiled(program, inputs, rewrite, named)
                continue
            run = compiled(program, inputs, rewrite, named)
            results = run(*inputs)
            narrow = "float32" in str((steps, inputs))
            for actual, expected in zip(results, program(*inputs), strict=True):
                assert_same(actual, expected, 1e-4 if narrow else 1e-11)
                others = [a for a in (*inputs, *results) if a is not actual]
                assert not any(np.shares_memory(actual, other) for other in others)
            assert "Peak memory" in str(xo.explain(run))
        assert all(map(np.array_equal, inputs, before))


@pytest.mark.parametrize("batch", range(BATCHES))
def test_gradients(batch):
    for seed in range(10 * batch, 10 * batch + 10):
        inputs, program, error, steps = draw_program(seed, SMOOTH)
        print(seed, [a.shape for a in inputs], steps)
        if not error:
            assert_gradients(
                lambda *a, f=program: sum(x.sum() for x in f(*a)), *inputs, tolerance=2e-5
            )


@pytest.mark.parametrize("batch", range(BATCHES))
def test_programs_from_one_source_line_keep_their_plans_apart(batch):
    for seed in range(10 * batch, 10 * batch + 10):
        inputs, program, error, steps = draw_program(seed, SMOOTH)
        print(seed, [a.shape for a in inputs], steps)
        if error:
            continue

        def cost(first, *others, f=program):
            return sum(x.sum() for x in f(first, *map(xo.lazy, others)))

        traced = xo.value_and_grad(cost)
        for factor in 1, 0.99:
            args = [a * factor for a in inputs]
            for actual, expected in zip(traced(*args), xo.jit(traced)(*args), strict=True):
                assert_same(actual, expected, 1e-11)
