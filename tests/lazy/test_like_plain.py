"""A traced function gives what the plain one gives, or raises and says what to write."""

import collections
import contextvars
import dataclasses
import functools
import math
import numbers
import random
import threading
import types

import numpy as np
import pandas as pd
import pytest

import xentops as xo

from .helpers import assert_same, normal

X = np.array([1.0, 2.0, 3.0])
A = np.array([[1.0, 2.0], [3.0, 4.0]])


def counting(f):
    """Return `f` jitted, and a list that gains an item each time it is traced."""
    traces = []

    def counted(*args):
        traces.append(1)
        return f(*args)

    return xo.jit(counted), traces


def program(source, **names):
    scope = {"np": np, "xo": xo, **names}
    exec("def f(x):\n " + source.replace("; ", "\n "), scope)
    return scope["f"]


@pytest.mark.parametrize(
    "source",
    [
        "z = x * 2; z -= z.max(); return z",
        "b = x.copy(); b += 1; return b + x",
        "b = x.astype(float); b += 1; return b + x",
        "b = x.flatten(); b *= 2; return b.sum() + x",
        "b = x[[1, 0]]; b /= 2; return b + x",
        "b = np.tile(x, 1); b **= 2; return b + x",
        "a = x + 0; m = a.max(1, keepdims=True); a -= m; return a * m",
        "s = x[0, 0]; t = s; s += 1; return x * s + t",
        "s = x.sum(); s += x; return s",
        "a = np.zeros_like(x); b = np.zeros_like(x); a += x; a += x; return a - b",
        "a = x.astype('f'); a -= x / 3; return a",
        "a = x + 0; a @= x; return a",
        "parts = [x + 0, x + 1]; parts[0] += parts[1]; return parts[0]",
        "return np.transpose(a=x) + np.broadcast_to(array=x[0], shape=(2, 2))",
        "return (x == None) | (x != 'a')",
        "return x * isinstance(x, np.ndarray) + isinstance(x.sum(), float) + np.isscalar(x)",
    ],
)
def test_programs_that_run(source):
    f, x = program(source), A.copy()
    assert_same(xo.jit(f)(x), f(A.copy()))
    assert_same(xo.value_and_grad(lambda x: f(x).sum() * 1.0)(x)[0], f(A.copy()).sum() * 1.0)
    assert_same(x, A)


@pytest.mark.parametrize(
    "source",
    [
        "a = x + 0; b = a; a += 1; return b",
        "a = x + 0; b = a.T; a += 1; return b * 2",
        "a = x + 0; b = a.diagonal(); a += 1; return b.copy()",
        "a = x + 0; b = np.split(a, 2)[0]; b += 1; return a",
        "a = x + 0; b = a.astype(float, copy=False); b += 1; return a",
        "a = x + 0; b = np.einsum('ii->i', a); b += 1; return a",
        "a = np.zeros_like(x.sum()); b = a; a += x.sum(); return b",
        "a = x + 0; for row in a:\n  row /= row.sum(); return a",
        "a = x + 0; row = a[x[0].argmax()]; row += 1; return a",
        "a = x + 0; b = a.conj(); b += 1; return a",
        "x -= 1; return x",
        "v = x.reshape(-1); v *= 2; return v",
    ],
)
def test_a_write_that_another_name_would_see_is_refused(source):
    f = program(source)
    for run in xo.jit(f), xo.grad(lambda x: f(x).sum()):
        with pytest.raises(TypeError, match=r"write `a = a \+ b`"):
            run(A)


def test_in_place_operators_keep_shape_and_kind():
    for source, error in [
        ("e = x[:, None] * 1; e -= x; return e", ValueError),
        ("e = x.astype(int); e /= 2; return e", TypeError),
    ]:
        for run in program(source), xo.jit(program(source)):
            with pytest.raises(error):
                run(X)


@pytest.mark.parametrize(
    "change",
    [
        lambda p: p.update(w=p["w"] * 2),
        lambda p: p.update(new=1),
        lambda p: p["more"].reverse(),
        lambda p: p["more"].pop(),
    ],
)
def test_a_change_to_an_argument_container_is_refused(change):
    def f(p):
        change(p)
        return p["w"].sum()

    for run in xo.jit(f), xo.grad(f):
        with pytest.raises(TypeError, match="return a new one"):
            run({"w": X, "more": [X, X]})


def test_a_stored_traced_value_is_refused_and_taken_back():
    model, history, table = types.SimpleNamespace(w=X), [0], {"a": 1}

    class Model:
        def step(self, x):
            self.loss = x.sum()

    other = Model()

    def update(x):
        model.w = model.w - x

    for f in update, other.step, lambda x: history.append(x), lambda x: table.update(b=x):
        with pytest.raises(TypeError, match="store it outside"):
            xo.jit(f)(X)
    assert (model.w is X, history, table, vars(other)) == (True, [0], {"a": 1}, {})


def test_a_write_to_an_argument_through_a_closure_is_refused():
    data = X.copy()
    with pytest.raises(TypeError, match="pass a copy"):
        xo.jit(lambda x: (x * 2, data.fill(0)))(data)
    with pytest.raises(TypeError, match="pass a copy"):
        xo.grad(lambda x: (x.sum(), data.fill(1))[0])(data)


def test_a_refusal_cannot_be_swallowed():
    def f(x):
        try:
            return x * float(x[1])
        except TypeError:
            return x

    with pytest.raises(TypeError, match="needs a value"):
        xo.jit(f)(X)


def test_comparisons_of_numbers_count_under_grad():
    assert xo.value_and_grad(lambda x: x * ((x > 0) + (x > 1)))(5.0) == (10, 2)


NUMBER_USES = [
    lambda x, k: x * {1: 10, 2: 20}.get(k, 1),
    lambda x, k: x * (k in {2, 5}),
    lambda x, k: x * isinstance(k, int) + isinstance(k / 2, numbers.Integral),
    lambda x, k: x * (type(k) is int),
    lambda x, k: sum(x**i for i in range(k)),
    lambda x, k: x[:k].sum() + x[k - 1],
    lambda x, k: np.ones((k, 3)) @ x + np.arange(k),
    lambda x, k: x if k > 1 else -x,
    lambda x, k: x / (k * 1_000_000) ** 3 + 10**-k,
    lambda x, k: x * math.log(k) + len([0] * k) + len(f"{k * 5}"),
    lambda x, k: x * int(np.ceil(k / 2)) + k.bit_length() + divmod(7, k)[1],
    lambda x, k: np.repeat(x, k).reshape(-1, k).sum(axis=k % 2),
    lambda x, k: x + np.random.default_rng(k).normal(),
    lambda x, k: x.astype("f") * max(k / 4, 0.3) + np.where(k < X, k, np.float32(0)),
    lambda x, k: x * np.array([k, 1, 2]) + X[k - 1],
    lambda x, k: x * (2 ** (k - 2)) // 1,
    lambda x, k: xo.cross_entropy(x, 0, label_smoothing=k / 10, scale=1 / k, axis=k * 0),
]


@pytest.mark.parametrize("f", NUMBER_USES)
@pytest.mark.parametrize("kind", [int, np.int64])
def test_numbers_keep_their_meaning(f, kind):
    jitted = xo.jit(f)
    for k in map(kind, (2, 1, 3, 2)):
        try:
            with np.errstate(all="raise"):
                expected = f(X, k)
        except (ArithmeticError, AttributeError, ValueError) as error:
            with np.errstate(all="raise"), pytest.raises(type(error)):
                jitted(X, k)
        else:
            assert_same(jitted(X, k), expected)


def test_arithmetic_does_not_tie_a_plan():
    def step(w, rate, t):
        warm = np.clip(t / 10, 0, 1) * np.sqrt(1 - 0.99**t) if rate > 0 else 0
        return w - rate * warm / (1 - 0.9**t) * xo.softmax(w, scale=rate)[t % 3], t + 1

    jitted, traces = counting(step)
    for t in range(1, 20):
        found, expected = jitted(X, 0.1 / t, t), step(X, 0.1 / t, t)
        assert_same(found[0], expected[0])
        assert type(found[1]) is int and found[1] == t + 1
    assert len(traces) == 1
    inverse = xo.jit(lambda c: 1 / c)
    assert inverse(2) == 0.5
    with pytest.raises(ZeroDivisionError):
        inverse(0)


def test_a_formula_of_numbers_is_made_stable():
    assert xo.jit(lambda z: np.log(1 + np.exp(2 * z)))(1000.0) == 2000


def test_each_tied_value_is_traced_once():
    jitted, traces = counting(lambda x, n, c: x[:n] * c)
    for i in range(9):
        assert_same(jitted(X, i % 3, i / 2), X[: i % 3] * (i / 2))
    assert len(traces) == 3


def test_a_traced_value_is_no_key():
    for run in xo.jit(lambda x: {2: 1}.get(x.argmax(), 0)), xo.grad(lambda a: a * (a in {1.0})):
        with pytest.raises(TypeError, match="cannot be a key"):
            run(np.array(1.0))


def test_an_operand_can_opt_out_of_ufuncs():
    class Own:
        __array_ufunc__ = None

        def __radd__(self, other):
            return "own"

    assert xo.lazy(X) + Own() == X + Own() == "own"


FACTOR = 2.0


def scaled(x):
    return x * FACTOR


@dataclasses.dataclass(slots=True)
class Layer:
    w: np.ndarray
    gain: float = 1.0

    @property
    def weights(self):
        return self.w * self.gain

    def __call__(self, x):
        return x * self.weights


class Network:
    shift = 0.0

    def __init__(self):
        self.layers, self.options, self.p0 = [Layer(X.copy())], {"power": 1}, 1.0

    @functools.cached_property
    def offsets(self):
        return np.zeros(1)

    def predict(self, x):
        for layer in self.layers:
            x = layer(x)
        return scaled(x) ** self.options["power"] + self.shift + self.offsets


@pytest.mark.parametrize(
    "change",
    [
        lambda net, patch: net.layers[0].w.fill(5),
        lambda net, patch: setattr(net.layers[0], "w", -X),
        lambda net, patch: setattr(net.layers[0], "gain", 3),
        lambda net, patch: net.layers.append(Layer(X)),
        lambda net, patch: net.options.update(power=2),
        lambda net, patch: setattr(net, "shift", 1),
        lambda net, patch: patch.setattr(Network, "shift", 1),
        lambda net, patch: net.offsets.fill(1),
        lambda net, patch: patch.setattr(Layer, "__call__", lambda self, x: x),
        lambda net, patch: patch.setitem(globals(), "FACTOR", 7),
    ],
)
def test_jit_notices_changes(change, monkeypatch):
    net = Network()
    functions = net.predict, lambda x: net.predict(x), functools.partial(Network.predict, net)
    runs = [*map(xo.jit, functions), xo.jit(xo.jit(net.predict))]
    slope, before = xo.jit(xo.grad(lambda x: net.predict(x).sum())), net.predict(X)
    for changed in False, True:
        assert np.array_equal(net.predict(X), before) != changed
        for run in runs:
            assert_same(run(X), net.predict(X))
        assert_same(slope(X), xo.grad(lambda x: net.predict(x).sum())(X))
        changed or change(net, monkeypatch)


def test_jit_notices_changes_in_other_holders():
    sparse = pytest.importorskip("scipy.sparse").csr_array(A)
    net, frame, large = Network(), pd.DataFrame(A.copy()), np.zeros((300, 300))
    queue, number = collections.deque([1.0]), 1

    def f(x, defaults=large):
        held = getattr(net, f"p{0}") + frame[0].sum() + sparse.sum() + defaults[::2].mean()
        return x * (held + queue[0] + number)

    jitted = xo.jit(f)
    for statement in [
        "net.p0 = 2",
        "frame.loc[0, 0] = 9",
        "sparse.data[0] = 9",
        "large[2, 1] = 9e4",
        "queue.appendleft(4)",
    ]:
        jitted(X)
        exec(statement)
        assert_same(jitted(X), f(X))
    number = 5
    assert_same(jitted(X), f(X))


def test_what_jit_does_not_trace_again_for():
    net, data, count = Network(), np.zeros(3), 0

    def f(x):
        nonlocal count
        count += 1
        return net.predict(x) + xo.lazy(data)

    jitted = xo.jit(f)
    assert not net.offsets.any()
    for i in range(4):
        net.unrelated = data[0] = i
        assert_same(jitted(X[: 1 + 2 * (i % 2)]), net.predict(X[: 1 + 2 * (i % 2)]) + data)
    assert count == 2


def test_attributes_that_appear_later():
    model = Network()

    def f(x):
        if not hasattr(model, "w"):
            model.w = np.ones(3)
        return x * model.w * getattr(model, "k", 1)

    jitted = xo.jit(f)
    for change in "pass", "pass", "model.w += 1", "model.k = 5":
        exec(change)
        assert_same(jitted(X), f(X))


def test_only_the_items_that_are_read_are_watched():
    table = {"rate": 2, "data": np.zeros(3), "other": 0}
    jitted, traces = counting(lambda x: x * table["rate"] + xo.lazy(table["data"]))
    for i in range(4):
        table["rate"], table["other"], table["data"][0] = i // 2, i, i
        assert_same(jitted(X), X * (i // 2) + table["data"])
    assert len(traces) == 2


def test_state_that_cannot_be_seen():
    local, variable = threading.local(), contextvars.ContextVar("variable")
    for f in lambda x: x * local.k, lambda x: x * variable.get():
        jitted = xo.jit(f)
        for local.k in 1, 2:
            variable.set(local.k)
            assert_same(jitted(X), X * local.k)


def test_shuffled_labels_are_refused_when_traced():
    jitted = xo.jit(xo.cross_entropy)
    assert_same(jitted(pd.DataFrame(A), pd.Series([0, 1])), xo.cross_entropy(A, [0, 1]))
    for run in jitted, xo.grad(xo.cross_entropy):
        with pytest.raises(ValueError, match="different order"):
            run(pd.DataFrame(A), pd.Series([0, 1], [1, 0]))


def test_state_that_the_function_advances():
    def make():
        state, totals, numbers = types.SimpleNamespace(t=0), np.zeros(1), iter(range(9))

        def advance(x):
            state.t += 1
            return x * state.t

        return advance, lambda x: x + np.add(totals, 1, out=totals), lambda x: x * next(numbers)

    for plain, jitted in zip(make(), map(xo.jit, make()), strict=True):
        for _ in range(3):
            assert_same(jitted(X), plain(X))


def test_no_draw_is_frozen():
    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    jitted = xo.jit(lambda x: x + ours.normal(size=3))
    for _ in range(3):
        assert_same(jitted(X), X + theirs.normal(size=3))
    stats = pytest.importorskip("scipy.stats")
    for f in [
        lambda x: x + np.random.normal(),
        lambda x: x + np.random.default_rng().normal(),
        lambda x: x + random.random(),
        lambda x: x + stats.norm.rvs(),
        lambda x: x + stats.qmc.LatinHypercube(1).random()[0],
    ]:
        jitted = xo.jit(f)
        assert len({jitted(X)[0] for _ in range(3)}) == 3
    with pytest.raises(TypeError, match="close over"):
        xo.jit(lambda x, rng: x + rng.normal())(X, ours)


def test_a_seed_gives_the_same_draw_everywhere():
    def f(x):
        return xo.dropout(x, 0.5, rng=0).sum()

    x, jitted = normal(64), xo.jit(f)
    for _ in range(2):
        assert_same(jitted(x), f(x))
        assert_same(xo.value_and_grad(f)(x)[0], f(x))


GAPS = pd.Series([1.0, np.nan, 5.0])


@pytest.mark.parametrize(
    ("f", "given"),
    [
        (lambda d: d - d.mean(), pd.DataFrame(A)),
        (lambda s: s.std() + s.mean(), GAPS),
        (lambda s: s[0], pd.Series(X, [2, 1, 0])),
        (lambda m: m / m.sum(1), A.view(np.matrix)),
        (lambda x: ((x - GAPS) ** 2).mean() + np.max(GAPS * x), X),
        (lambda x: (x @ pd.DataFrame(A) - pd.Series([1, 2])).to_numpy().std(), X[:2]),
        (lambda x: (pd.DataFrame(A) * x).sum(axis=1), X[:2]),
        (lambda x: xo.softmax(pd.DataFrame(A) * x).std(), X[:2]),
    ],
)
def test_containers_give_their_own_result(f, given):
    jitted = xo.jit(f)
    for _ in range(2):
        assert_same(jitted(given), f(given))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (x * GAPS).std(),
        lambda x: (x * GAPS)[0],
        lambda x: (x * GAPS + GAPS[::-1]).sum(),
        lambda x: (pd.DataFrame(np.eye(3)) * x).mean(),
        lambda x: (np.eye(3).view(np.matrix) @ x).sum(),
    ],
)
def test_what_a_container_would_do_differently_is_refused(f):
    for run in xo.jit(f), xo.grad(f):
        with pytest.raises(TypeError, match=r"to_numpy|asarray"):
            run(X)


def test_tables_share_a_plan_while_their_labels_agree():
    def loss(w, frame, y):
        return ((frame @ w - y) ** 2).mean()

    jitted, traces = counting(xo.value_and_grad(loss))
    for index in [0, 1], [7, 3]:
        frame, y = pd.DataFrame(A, index), pd.Series(X[:2], index)
        assert_same(jitted(X[:2], frame, y)[0], loss(X[:2], frame, y))
    assert len(traces) == 1
    with pytest.raises(TypeError, match="to_numpy"):
        jitted(X[:2], frame, y[::-1])


def test_containers_as_arguments_of_grad():
    assert_same(xo.grad(lambda s: (s * 2).mean())(GAPS), [1.0, 0.0, 1.0])
    with pytest.raises(TypeError, match="to_numpy"):
        xo.grad(lambda s: s.std())(GAPS)


def test_a_tensor_does_not_pass_for_an_array():
    tensor = pytest.importorskip("torch").tensor(X)
    assert_same(xo.jit(lambda t: (t * 2).sum())(tensor), 12.0)
    assert_same(xo.jit(lambda t: (t * 2).std())(tensor), 2.0)
    with pytest.raises(TypeError, match=r"tensor\.numpy"):
        xo.grad(lambda t: (t * 2).std())(tensor)


def test_lazy_reads_lists_and_tables_anew():
    items, frame = [1.0, 2.0], pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5]})
    total = xo.lazy(items) + xo.lazy(frame)
    items[0], frame.loc[1, "b"] = 10, 7.0
    assert_same(total.eval(), items + frame.to_numpy())
    items.append(1)
    with pytest.raises(ValueError, match="build the expression again"):
        total.eval()


def test_a_memory_map_that_is_refilled(tmp_path):
    mapped = np.memmap(tmp_path / "data", float, "w+", shape=100_000)

    def f(w):
        total = 0
        for i in 1, 2:
            mapped[:] = i
            total = total + (w * mapped).sum()
        return total

    assert xo.jit(f)(1.0) == xo.grad(f)(1.0) == f(1.0)
