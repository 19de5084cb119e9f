"""Every rule has a case where it fires, and a look-alike where it must not."""

import sys

import numpy as np
import pytest
import scipy.special

import xentops as xo
from xentops.graph import rewriting
from xentops.graph.numpy.elementwise import MULTIPLY

from .helpers import assert_gradients, assert_like_numpy, assert_same, normal

Y, R = np.array([2, 0, -1]), np.arange(3)
MASK = np.array([[True, False, True], [True, True, False], [False, True, True]])
SQUARE = normal(3, 3), normal(3, 3, seed=1)


def top(x, axis=1):
    return x.max(axis, keepdims=True)


def total(x, axis=1):
    return x.sum(axis, keepdims=True)


def soft(x, axis=1):
    return np.exp(x) / total(np.exp(x), axis)


def lse(x, axis=1):
    return np.log(total(np.exp(x), axis))


def logp(x, axis=1):
    return x - lse(x, axis)


def both(value, other):
    return other(value) + value.sum()


# Per rule: cases of x and t, both (3, 3), where it fires, and where it must not.
CASES = {
    "fuse_logcumsumexp": ("np.log(np.exp(x).cumsum(1))", "np.log((x * x).cumsum(1))"),
    "reverse_logcumsumexp": (
        "np.logaddexp.accumulate(x[::-1])[::-1]",
        "np.logaddexp.accumulate(x[::-1], 1)[::-1]",
    ),
    "fuse_segment_logsumexp": (
        "np.log(np.add.reduceat(np.exp(x), [0, 2]))",
        "np.log(np.add.reduceat(x * x, [0, 2]))",
    ),
    "fuse_segment_softmax": (
        "np.exp(x) / np.add.reduceat(np.exp(x), [0, 2])[[0, 0, 1]]",
        "np.exp(x) / np.add.reduceat(np.exp(x), [0, 2])[[0, 1, 1]]",
    ),
    "fuse_segment_log_softmax": (
        "x - xo.segment_logsumexp(x, R // 2)[R // 2]",
        "t - xo.segment_logsumexp(x, R // 2)[R // 2]",
    ),
    "swap_segment_softmax_and_log": (
        "np.log(xo.segment_softmax(x, R // 2))",
        "np.exp(xo.segment_softmax(x, R // 2))",
    ),
    "share_subexpression": ("np.sin(x) + np.sin(x)", "np.sin(x) + np.sin(t); x.sum(0) + x.sum(1)"),
    "fold_constants": ("x + np.exp(np.ones((), like=x))", "x + np.exp(t)"),
    "fold_arange": ("x[R]", "x[Y]"),
    "drop_neutral_operand": (
        "x * 1; 0 + x; x - 0; x / 1; x ** 1; np.ones_like(x) * x",
        "x * 0; 0 - x; 1 / x; (x > 0) * 1; x[0] * np.ones((1, 1)); x.astype('f') * np.ones(1)",
    ),
    "drop_same_cast": (None, None),
    "power_to_square": ("x ** 2", "2 ** x; np.power(x > 0, 2.0)"),
    "power_to_exp": ("np.e ** x; np.e ** x.astype('f')", "2.7 ** x; abs(x) ** np.e"),
    "gather_builtin_sum": (
        "sum(x); np.exp(x[0]) / sum(np.exp(x[0]))",
        "x[1] + x[2]; x[0] + x[1]; t[0] + x[1] + x[2]; x[0] - x[1] + x[2]"
        "; t[0] + x[0] + x[1] + x[2]",
    ),
    "square_of_norm": ("np.linalg.norm(x) ** 2; x.std(0) ** 2", "np.sqrt(abs(x)) ** 2"),
    "fuse_logaddexp": (
        "np.log(1 + np.exp(x)); np.log1p(np.exp(-x)); np.log(np.exp(x) + np.exp(t[0]) + 1)"
        "; np.log(1 + np.exp(x).sum(1)); np.log(np.exp(x) + np.exp(t) + np.exp(-t))",
        "np.log(2 + np.exp(x)); np.log(np.exp(x) + t * t); np.log1p(x * x); np.log(np.exp(x))",
    ),
    "fuse_sigmoid": (
        "1 / (1 + np.exp(-x)); np.exp(x) / (np.exp(x) + 1); t / (1 + np.exp(x[0]))"
        "; (1 + np.exp(x)) ** -1; np.reciprocal(1 + np.exp(x.sum()))",
        "1 / (2 + np.exp(x)); (1 + np.exp(x)) / 2; (1 + np.exp(x)) ** -2",
    ),
    "log_of_sigmoid": (
        "np.log(1 / (1 + np.exp(-x))); np.log(1 - 1 / (1 + np.exp(-x)))"
        "; np.log1p(-1 / (1 + np.exp(-x)))",
        "np.log(2 - 1 / (1 + np.exp(-x))); np.log(2 / (1 + np.exp(-x)))"
        "; np.log1p(1 / (1 + np.exp(-x)))",
    ),
    "fuse_log1mexp": (
        "np.log(1 - np.exp(-1 - x * x)); np.log1p(-np.exp(-abs(x))); np.log(np.expm1(abs(x)))"
        "; np.log(np.exp(1 + x * x) - 1); np.log1p(-(MASK * np.exp(-abs(x))))",
        "np.log(2 - np.exp(-abs(x))); np.log1p(np.exp(x) - 1); np.log1p(np.expm1(x))",
    ),
    "weaken_product": (
        "xo.grad(lambda x: np.sin(x).mean())(x)",
        "xo.grad(lambda x: (t * np.sin(x)).max())(x)",
    ),
    "multiply_while_adding": (None, None),
    "order_einsum": (None, None),
    "cancel_signs": ("-(-x); x + -t; x - -t; -1 * x", "-x - t; x + -(t > 0).astype('B')"),
    "reciprocal_to_division": (
        "np.exp(x) * (1 / total(np.exp(x)))",
        "np.exp(x) * (2 / total(np.exp(x)))",
    ),
    "merge_views": ("x.T.T; x.ravel().reshape(3, 3); x[None].T.swapaxes(0, 1)", "x.T.ravel()"),
    "postpone_broadcast": (
        "np.exp(np.broadcast_to(x[0], (3, 3)))",
        "np.broadcast_to(x[0], (3, 3)) @ t",
    ),
    "logaddexp_to_softplus": ("np.logaddexp(0, x); np.logaddexp(x, 0)", "np.logaddexp(1, x)"),
    "normalize_axis": ("xo.logsumexp(x, -1, keepdims=True)", "xo.softmax(x, 1)"),
    "fuse_softmax": (
        "soft(x); soft(x, None); np.exp(x) / np.exp(x).sum(0)"
        "; np.exp(x) / np.exp(x).sum(1)[:, None]"
        "; (np.exp(x).T / np.exp(x).sum(1)).T; np.exp(x) * total(np.exp(x)) ** -1"
        "; MASK * np.exp(x) / total(MASK * np.exp(x))"
        "; np.where(MASK, np.exp(x[0]), 0) / total(np.where(MASK, np.exp(x[0]), 0))",
        "np.exp(x) / np.exp(x).sum(1); np.exp(x) / total(np.exp(t)); np.exp(x) / total(np.exp(x)).T"
        "; np.exp(x).T / np.exp(x).sum(0); soft(x + 0j)"
        "; np.exp(x * x) / np.exp(x * x).sum(0, int)",
    ),
    "fuse_logsumexp": (
        "lse(x); np.log(np.exp(x).sum()); np.log(np.exp(x).mean(0))"
        "; np.log((t * t * np.exp(x)).sum(1)); np.log(np.exp(x) @ abs(t[0]))"
        "; np.log((abs(t[0]) * np.exp(x) / (1 + t * t)).sum(1)); np.log((MASK * soft(x)).sum(1))"
        "; np.log(np.where(MASK, np.exp(x), 0).sum(1))",
        "np.log(np.exp(x).max(1)); np.log((2 / np.exp(x)).sum(1)); np.log(np.exp(x) @ abs(t))"
        "; np.log((np.exp(x) + 1).sum())",
    ),
    "fuse_logmatmulexp": ("np.log(np.exp(x) @ abs(t))", "np.log(abs(x) @ abs(t))"),
    "logsumexp_as_product": (
        "lse(np.tile(x, (6, 6))[..., None] + np.tile(t, (6, 6)))",
        "lse(x[..., None] + t)",
    ),
    "fuse_log_softmax": (
        "logp(x); lse(x, 0) - x; x - xo.logsumexp(x)",
        "x - xo.logsumexp(x, 1); x - lse(t); x - xo.logsumexp(x, scale=2.0)"
        "; x - xo.logsumexp(x, b=t * t)",
    ),
    "swap_softmax_and_log": (
        "np.log(soft(x)); np.exp(logp(x)); np.log(soft(x).T[0]); np.log(xo.softmax(x, bias=t))",
        "np.log(soft(x) + 1); np.exp(soft(x))",
    ),
    "drop_max_shift": (
        "soft((x - top(x)) / 2); logp(x - x.max()); xo.cross_entropy(x - top(x), [1, 1, 0])",
        "soft(x - x.max(1)); soft(x - top(x, 0)); xo.cross_entropy(x - top(x), R, z_loss=1.0)"
        "; xo.cross_entropy(x - top(x), R, softcap=1.0)",
    ),
    "drop_logsumexp_shift": (
        "lse(x - top(x)) + top(x); x.max(1) + np.log(np.exp(x - top(x)).sum(1))"
        "; lse(x - x.max()) + x.max()",
        "lse(x - top(x)) + x.max(1); lse(x - top(x)) + top(t); lse(x - top(x, 0)) + top(x, 0).T",
    ),
    "argmax_of_softmax": (
        "soft(x).argmax(1); logp(x, 0).argmax(0)"
        "; xo.softmax(x, scale=-2.0, bias=t, where=MASK).argmax(1)",
        "soft(x).argmax(0); soft(x).argmax(); soft(x).argmin(1)",
    ),
    "absorb_scale": ("soft(x / 2); lse(-3 * x); logp(-x)", "soft(2 / x); soft(x * t); soft(x * 0)"),
    "absorb_bias": (
        "soft(x + t); lse(t[0] + 2 * x); soft((x - t[0]) / 2)",
        "soft(x[0] + t[:, :1]); both(x + t, soft); xo.softmax(x + t, bias=t)",
    ),
    "absorb_mask": (
        "soft(np.where(MASK, x / 2 + t, -np.inf)); lse(np.where(~MASK, -np.inf, x))",
        "soft(np.where(MASK, x, -9)); soft(np.where(MASK, x[0], -np.inf))"
        "; xo.cross_entropy(np.where(MASK, x, -np.inf), R, softcap=2.0)",
    ),
    "fuse_picked_loss": (
        "logp(x)[R, Y]; logp(x, 0)[Y, R]; np.take_along_axis(logp(x), Y[:, None], 1); logp(x)[R, R]"
        "; np.log(xo.softmax(x, bias=t))[R, Y]; logp(x[0], 0)[-1]; logp(x)[range(3), [1]]"
        "; logp(x[None], 2)[[[0]], R, Y]",
        "logp(x)[Y, R]; logp(x)[R[:2], Y[:2]]; logp(x)[R[::-1], Y]; logp(x)[R[:, None], Y]"
        "; logp(x)[:, Y]; logp(x, None)[R, Y]; np.take_along_axis(logp(x), Y[None], 0)",
    ),
    "flatten_rows_first": (
        "logp(x[None], 2).reshape(-1, 3)[R, Y]",
        "logp(x[None], 1).reshape(-1, 3)",
    ),
    "pick_before_logsumexp": (
        "lse(x)[:, 0] - x[R, Y]; np.take_along_axis(x, Y[:, None], 1) - lse(x)",
        "lse(x) - x[R, Y]; lse(x, 0)[0] - x[R, Y]; lse(x)[:, 0] - t[R, Y]",
    ),
    "pick_before_division": (
        "np.exp(x)[R, Y] / np.exp(x).sum(1); np.exp(x[R, Y]) / np.exp(x).sum(1)",
        "np.exp(x)[R, Y] / np.exp(x).sum(0); np.exp(t[R, Y]) / np.exp(x).sum(1)",
    ),
    "fuse_entropy": (
        "(soft(x) * np.log(soft(x))).sum(1); np.mean(-logp(x, 0) * -soft(x, 0))"
        "; scipy.special.entr(soft(x)).sum(); scipy.special.xlogy(soft(x), soft(x)).sum(1)",
        "(soft(x) * logp(x)).sum(0); (soft(t) * logp(x)).sum(1); (soft(x, 0) * logp(x)).sum()"
        "; (soft(x).T * logp(x)).sum(); (soft(x) * np.log(soft(x) + 0.1)).sum(1)"
        "; (xo.softmax(x, 1, scale=2) * logp(x)).sum(1); (xo.softmax(x, 1, bias=t) * logp(x)).sum()"
        "; scipy.special.xlogy(soft(x), soft(t)).sum(1); scipy.special.entr(x * x).sum(1)"
        "; (soft(x) * soft(x)).sum(1); (soft(x) * logp(x)).astype('f').sum(1)",
    ),
    "fuse_dense_loss": (
        "-(t * logp(x)).sum(1); (np.log(soft(x)) * -t).sum(); (t[0] * logp(x)).mean()"
        "; (MASK * logp(x, 0)).sum(0); (-(t * logp(x))).sum(1); (soft(t) * logp(x)).sum()"
        "; np.einsum('ij,ij->', t, logp(x))",
        "(t * logp(x)).sum(0); (t * soft(x)).sum(1); (t * logp(x[:1])).sum(1)"
        "; (1j * logp(x)).sum()",
    ),
    "absorb_sum": (
        "logp(x)[R, Y].sum(); (-logp(x)[R, Y]).sum(keepdims=True)",
        "both(logp(x)[R, Y], np.sin); (t[0] * logp(x)[R, Y]).sum(); logp(x)[R, Y].sum(())",
    ),
    "absorb_mean": (
        "-logp(x)[R, Y].mean(); (t * logp(x)).sum() / 3",
        "(t * logp(x)).mean(); xo.cross_entropy(x, R, reduction='sum', sample_weight=t[0]) / 3"
        "; xo.cross_entropy(x, R, reduction='sum', ignore_index=0) / 3",
    ),
    "drop_upstream_broadcast": (
        "xo.cross_entropy_and_grad(x, R, reduction='none', upstream=np.full_like(t[0], 2))[1]",
        "xo.cross_entropy_and_grad(x, R, reduction='none', upstream=t[0])[1]",
    ),
    "merge_losses": (
        "xo.cross_entropy(x, R) + xo.cross_entropy_and_grad(x, R, upstream=t[0, 0])[1]",
        "xo.cross_entropy(t, R) + xo.cross_entropy_and_grad(x, R)[1]",
    ),
    "index_before_product": (
        "(x @ t)[1]; (x @ t)[::-1, None, -1]; (x @ t)[:, [2, -1]]; (x @ t[0])[1:]",
        "both(x @ t, lambda p: p[0]); (x @ t)[Y, R]; (x * t)[0]",
    ),
    "scatter_into_sum": (None, None),
}
EXAMPLES = [
    (rule, case.strip(), fires)
    for rule, pair in CASES.items()
    for text, fires in zip(pair, (True, False), strict=True)
    for case in (text.split(";") if text else ())
]


def test_every_rule_has_cases():
    rules = [
        rule for table in rewriting.RULES.values() for rules in table.values() for rule in rules
    ]
    with_own_tests = ("linear", "binary", "divergence", "probabilities")
    names = {rule.__name__ for rule in rules if not rule.__module__.endswith(with_own_tests)}
    assert names - set(CASES) == {"drop_variable"}


@pytest.mark.parametrize(("rule", "case", "fires"), EXAMPLES)
def test_rule(rule, case, fires):
    f = eval(f"lambda x, t: {case}")
    assert (rule in xo.explain(f, *SQUARE).rewrites) == fires
    assert_like_numpy(f, *SQUARE, named=False)
    if f(*SQUARE).dtype == np.float64 and "'f'" not in case and "argmax" not in case:
        assert_gradients(f, *SQUARE)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sigmoid", [lambda z: 1 / (1 + np.exp(-z)), scipy.special.expit])
def test_logistic_regression_does_not_overflow(dtype, sigmoid):
    z, t = np.array([1000, -1000, 1000, -1000, 0], dtype), np.array([1, 1, 0, 0, 1], dtype)
    for loss in (
        lambda z: -(t * np.log(sigmoid(z)) + (1 - t) * np.log(1 - sigmoid(z))).sum(),
        lambda z: (np.log(1 + np.exp(z)) - t * z).sum(),
    ):
        value, gradient = xo.value_and_grad(loss)(z)
        assert_same(value, dtype(2000 + np.log(2)))
        assert_same(gradient, np.array([0, -1, 1, 0, -0.5], dtype))
    assert_same(xo.grad(lambda z: sigmoid(z).sum())(z), np.array([0, 0, 0, 0, 0.25], dtype))


def test_casts_to_the_same_dtype_go():
    assert "drop_same_cast" in xo.explain(lambda x, c: x * c, normal(3), 2.0).rewrites
    assert "drop_same_cast" not in xo.explain(lambda x, c: x * c, normal(3), 2).rewrites


def test_gradients_of_parts_share_one_buffer():
    x = normal(1000, 100)
    gradient = xo.grad(lambda x: sum((x[i] ** 2).sum() for i in range(20)))
    report = xo.explain(gradient, x)
    assert "scatter_into_sum" in report.rewrites
    assert report.peak_bytes < 1.1 * x.nbytes
    assert_same(gradient(x), 2 * x * (np.arange(1000) < 20)[:, None])
    assert "scatter_into_sum" not in xo.explain(lambda x: x + x.at[0].add(1), x).rewrites


@pytest.mark.parametrize("product", [np.dot, np.matmul])
@pytest.mark.parametrize("a", [(3,), (3, 3), (3, 3, 3), (1, 3, 3), (3, 1, 3, 3)])
@pytest.mark.parametrize("b", [(3, 3), (3, 3, 3), (1, 3, 3)])
def test_indexing_products_of_any_rank(product, a, b):
    arrays = normal(*a), normal(*b, seed=1)
    keys = np.s_[1:], np.s_[..., ::-2], np.s_[-1, None, ...], np.s_[None, ..., [2, 0]], np.s_[:0]
    for key in keys:

        def f(a, b, key=key):
            return product(a, b)[key][()]

        assert_like_numpy(f, *arrays)
    assert (
        "index_before_product" in xo.explain(lambda a, b: product(a, b)[..., 1], *arrays).rewrites
    )


LOSSES = {
    "probabilities": lambda z: -np.log(soft(z)[R, Y]).mean(),
    "shifted": lambda z: -np.mean(np.log(soft(z - top(z))[R, Y])),
    "logsumexp": lambda z: np.mean(lse(z - top(z))[:, 0] - (z - top(z))[R, Y]),
    "dense": lambda z: -np.sum(np.eye(3)[Y] * np.log(soft(z))) / 3,
    "weighted": lambda z: np.average(-logp(z)[R, Y], weights=[2, 2, 2]),
    "squared": lambda z: np.sqrt(logp(z)[R, Y].mean() ** 2),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_loss_and_its_gradient_are_one_stable_call(name, dtype):
    z = (1000 * normal(3, 3)).astype(dtype)
    f = xo.jit(xo.value_and_grad(LOSSES[name]))
    after = str(xo.explain(f, z)).split("After:")[1].split("Rewrites:")[0]
    assert after.count("cross_entropy(") == 1
    assert "exp(" not in after
    for actual, expected in zip(f(z), xo.cross_entropy_and_grad(z, Y % 3), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_logsumexp_of_nothing():
    assert xo.jit(lambda x: np.log(np.sum(np.exp(x))))(np.full(2, -np.inf)) == -np.inf


def test_argmax_along_another_axis():
    x = xo.lazy(np.array([[0.0, 1.0], [5.0, 10.0]]))
    assert np.argmax(xo.softmax(x, axis=1), axis=0).eval().tolist() == [0, 1]


def test_nan_survives_the_identities():
    x = np.array([np.nan, np.inf, 1.0])
    with np.errstate(invalid="ignore"):
        assert_like_numpy(lambda x: x * 0 + (x - x) + x / x, x)
        assert_like_numpy(lambda x: np.stack([np.maximum(x, 2), np.minimum(x, np.nan)]), x)


@pytest.mark.parametrize("rewrite", [True, False])
@pytest.mark.parametrize("label", [3, -4])
def test_a_bad_label_raises_at_the_users_line(rewrite, label):
    x, y = xo.placeholder("x", (3, 3)), xo.placeholder("y", (3,), int)
    picked = logp(x)[R, y]
    with pytest.raises(IndexError, match=r"picked = logp\(x\)"):
        xo.function([x, y], picked.mean(), rewrite=rewrite)(normal(3, 3), [0, 1, label])


@pytest.mark.parametrize("rewrite", [True, False])
def test_a_removed_broadcast_is_still_checked(rewrite):
    x, u = xo.placeholder("x", ("n", 2)), xo.placeholder("u", ("k",))
    labels, upstream = np.zeros_like(x[:, 0], int), np.broadcast_to(u, x.shape[:1])
    gradient = xo.cross_entropy_and_grad(x, labels, reduction="none", upstream=upstream)[1]
    report = xo.explain(gradient)
    assert "drop_upstream_broadcast" in report.rewrites
    assert report.checks[0].startswith("k broadcasts to n")
    f = xo.function([x, u], gradient, rewrite=rewrite)
    for length in (1, 5):
        assert_same(f(np.zeros((5, 2)), np.full(length, 2)), np.tile([-1.0, 1.0], (5, 1)))
    with pytest.raises(xo.ShapeError, match=r"\(3,\) does not broadcast to \(5,\)"):
        f(np.zeros((5, 2)), np.ones(3))


def test_the_driver_turns_down_another_shape_or_dtype(monkeypatch):
    rules = [lambda node: node.inputs[0][0], lambda node: node.inputs[0].astype(np.float32)]
    monkeypatch.setitem(rewriting.RULES["simplify"], MULTIPLY, rules)
    assert_like_numpy(lambda x: x * 3, normal(3, 3))


def test_a_long_chain_needs_no_recursion():
    x = y = xo.placeholder("x", ())
    for _ in range(max(10_000, 2 * sys.getrecursionlimit())):
        y = y + x
    assert xo.function([x], [y, xo.gradients(y, x)])(1.0) == (10_001, 10_001)
    assert "add" in repr(y)
    assert str(xo.explain(y)).count("add(") == 20_000
