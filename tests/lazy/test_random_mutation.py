"""Random programs with writes, aliases, closures and Python numbers, run plainly and traced."""

import copy

import numpy as np
from hypothesis import given

import xentops as xo

from ..strategies import generators
from .helpers import assert_same

ARRAYS = ["{a} + {b}", "{a}.copy()", "np.tanh({a}) * {n}", "{a}[[2, 0, 1]]", "{a} - {a}.mean()"]
ALIASES = ["{a}", "{a}.T", "{a}[::-1]", "{a}.reshape(3, 3)", "np.flip({a})", "{a}[:, :]"]
OPERANDS = ["{a}", "{n}", "{a}[0]", "{a}[k % 3]", "held", "box['w']", "{a}.sum()"]
NUMBERS = ["k", "c", "level", "c / (k + 1)", "2 ** -k", "{{1: 3, 2: 5}}.get(k, 7)", "round(c * 9)"]
STATEMENTS = [
    "{new} = {array}",
    "{new} = {array}",
    "{new} = {alias}",
    "{a} += {operand}",
    "{a} *= {operand}",
    "{a} = {a} - {operand}",
    "for _ in range(k): {a} = {a} / 2",
    "if c > 0.5: {a} = -{a}",
    "row = {a}[1]; row -= {operand}",
    "held[0] += 1",
    "box['w'] = box['w'] * 2",
]


def random_source(rng):
    names, lines = ["x", "a", "b"], ["a = x + 0", "b = x * c"]

    def pick(options):
        a, b = (rng.choice(names[rng.random() > 0.15 :]) for _ in range(2))
        return {"text": rng.choice(options), "a": a, "b": b, "n": rng.choice(NUMBERS).format()}

    def filled(options):
        parts = pick(options)
        return parts["text"].format(**parts)

    for i in range(rng.integers(1, 6)):
        parts = pick(STATEMENTS)
        parts |= {"array": filled(ARRAYS), "alias": filled(ALIASES), "operand": filled(OPERANDS)}
        lines.append(parts["text"].format(new=f"v{i}", **parts))
        names += [f"v{i}"] * ("{new}" in parts["text"])
    return "\n ".join(["def f(x, k, c):", *lines, f"return {filled(ARRAYS)}"])


def compare(rng):
    """Tell whether the traced program ran. If so, it has done all that the plain one has."""
    source = random_source(rng)
    state = {"held": rng.normal(size=3), "box": {"w": rng.normal(size=3)}, "level": 1.5}
    plain, traced = ({"np": np, **copy.deepcopy(state)} for _ in range(2))
    exec(source, plain)
    exec(source, traced)
    jitted = xo.jit(traced["f"])
    for _ in range(5):
        x, k, c = rng.normal(size=(3, 3)), int(rng.integers(1, 4)), float(rng.random())
        change = rng.choice(["pass", "pass", "held[1] += 1", "level *= 2", "box['w'] = -box['w']"])
        for scope in plain, traced:
            exec(change, scope)
        try:
            expected = plain["f"](theirs := x.copy(), k, c)
        except ValueError:
            expected = None
        try:
            found = jitted(x, k, c)
        except TypeError as error:
            assert "write `a = a + b`" in str(error), source
            return False
        except ValueError:
            assert expected is None, source
            return False
        assert_same(found, expected)
        for ours, right in (x, theirs), (traced["held"], plain["held"]):
            assert_same(ours, right)
        assert_same(traced["box"]["w"], plain["box"]["w"])
    return True


@given(rng=generators)
def test_a_traced_program_equals_the_plain_one_or_raises(rng):
    compare(rng)


def test_most_programs_run():
    assert sum(compare(np.random.default_rng(seed)) for seed in range(60)) > 35
