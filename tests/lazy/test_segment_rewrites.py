"""Hand-written sums over groups and prefixes, and the NumPy that they are written in."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xentops as xo

from .helpers import assert_gradients, assert_like_numpy, assert_same, normal

IDS, STARTS = np.array([2, 0, 1, 2, 2, 0, 1]), np.array([0, 2, 3])
LENGTHS, X = np.diff(STARTS, append=7), normal(7)


def added(base, ids, values):
    if isinstance(values, xo.Expr):
        return (base if isinstance(base, xo.Expr) else xo.lazy(base)).at[ids].add(values)
    np.add.at(base := base.copy(), ids, values)
    return base


def totals(x, ids):
    return np.bincount(ids, np.exp(x), 3)


# By the kernel that must appear: a form, and its index array, which is tried as lazy and constant.
FORMS = {
    "logcumsumexp": [
        (lambda x, _: np.log(np.cumsum(np.exp(x))), IDS),
        (lambda x, _: np.logaddexp.accumulate(x), IDS),
        (lambda x, _: np.log(np.exp(x)[::-1].cumsum()[::-1]), IDS),
        (lambda x, _: np.log(np.flip(np.cumsum(np.exp(np.flip(x))))), IDS),
        (lambda x, i: np.log(np.cumsum(np.exp(x)[i], dtype=float)[i]), IDS),
        (lambda x, _: np.log(np.exp(x[:, None] + X.astype(x.dtype)).cumsum(0)), IDS),
    ],
    "segment_logsumexp": [
        (lambda x, i: np.log(totals(x, i)), IDS),
        (lambda x, i: np.log(totals(x, i)[i]), IDS.astype(np.uint8)),
        (lambda x, i: np.log(np.add.reduceat(np.exp(x), i)), STARTS),
        (lambda x, i: np.log(np.add.reduceat(np.exp(x * np.ones((2, 1))), i, 1)), STARTS + 1),
        (lambda x, _: np.log(np.add.reduceat(np.exp(x), [4, 1, 1, 5, 0])), IDS),
        (lambda x, i: np.logaddexp.reduceat(x, i), STARTS + 2),
        (lambda x, i: np.log(added(np.zeros(3, like=x), i, np.exp(x))), IDS - 1),
        (lambda x, i: np.log(added(np.zeros(3), i, np.exp(x))), IDS),
    ],
    "segment_softmax": [
        (lambda x, i: np.exp(x) / totals(x, i)[i], IDS),
        (lambda x, i: np.exp(x) / totals(x, i)[i], IDS.astype(np.int32)),
        (lambda x, i: np.exp(x) / added(np.zeros(3), i, np.exp(x))[i], IDS - 2),
        (lambda x, _: np.exp(x) / np.add.reduceat(np.exp(x), STARTS).repeat(LENGTHS), IDS),
    ],
    "segment_log_softmax": [
        (lambda x, i: x - np.log(totals(x, i))[i], IDS),
        (lambda x, i: np.log(totals(x, i)[i]) - x, IDS),
        (lambda x, i: np.log((np.exp(x) / totals(x, i)[i])[1:]), IDS),
    ],
}


@pytest.mark.parametrize(
    ("kernel", "form", "index"), [(name, *case) for name in FORMS for case in FORMS[name]]
)
def test_forms_become_kernels(kernel, form, index):
    for x in X, X.astype(np.float32):
        assert_same(xo.jit(form)(x, index), form(x, index), 200 * np.finfo(x.dtype).eps)
    assert_like_numpy(form, X, index, named=False)
    assert_gradients(lambda x: form(x, index), X, order=1)
    # Shifting x shifts a sum by as much, and leaves a softmax and every gradient as they are.
    shift = 1000 * kernel.endswith("exp")
    for f, args in (form, (index,)), (lambda x: form(x, index), ()):
        lazy_args = [xo.lazy(a) for a in (X + 1000, *args)]
        assert kernel + "(" in str(xo.explain(f(*lazy_args)))
        assert_allclose(xo.jit(f)(X + 1000, *args) - shift, form(X, index), 1e-11, 1e-11)
        gradient = xo.grad(lambda x, *args, f=f: (f(x, *args) * normal(*f(x, *args).shape)).sum())
        assert_allclose(gradient(X + 1000, *args), gradient(X, *args), 1e-11, 1e-11)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, i: np.exp(x) / totals(x, i)[i[::-1]],
        lambda x, i: np.exp(2 * x) / totals(x, i)[i],
        lambda x, i: x - np.log(totals(x, i))[2 - i],
        lambda x, i: 2 * x - np.log(totals(x, i))[i],
        lambda x, i: np.log(added(np.array([1.0, 0, -0.01]), i, np.exp(x))),
        lambda x, i: np.exp(x) / added(np.array([1.0, 0, -9]), i, np.exp(x))[i],
        lambda x, i: np.log(added(np.zeros(3), i, np.exp(x[0]))),
        lambda x, i: np.log(np.cumsum(np.exp(x) + 1)),
        lambda x, i: np.logaddexp.accumulate(x[::-1])[::-2],
        lambda x, i: np.log(totals(x / 3 + X, i)),
        lambda x, i: np.log(np.bincount(i, np.exp(x) * (IDS < 3), 3)),
    ],
)
def test_look_alikes_keep_their_values(form):
    assert_like_numpy(form, X, IDS)
    assert_gradients(lambda x: form(x, IDS), X, order=1)


def test_a_reversed_sum_needs_no_flips():
    text = str(xo.explain(np.log(np.exp(xo.lazy(X))[::-1].cumsum()[::-1])))
    assert "reverse=True" in text


@pytest.mark.parametrize(
    ("f", "arrays"),
    [
        (lambda i: np.bincount(i, minlength=5), [IDS]),
        (lambda i: np.bincount(i > 0, X, 2), [IDS]),
        (lambda i, w: np.bincount(i, w, 3), [IDS, IDS]),
        (lambda a, i: np.add.reduceat(a, i, axis=-1), [normal(2, 7), STARTS + 1]),
        (lambda i: np.add.reduceat(X, i), [STARTS]),
        (lambda a: np.add.reduceat(a, [0, 3, 3, 6, 2]), [IDS.astype(np.int8)]),
        (lambda a: np.add.reduceat(a > 0, STARTS), [X]),
        (lambda a: np.add.reduceat(a, STARTS[:0]), [X]),
        (lambda a: np.add.reduceat(a, STARTS, dtype=np.float32), [X]),
    ],
)
def test_like_numpy(f, arrays):
    assert_like_numpy(f, *arrays, named=False)


@pytest.mark.parametrize(
    ("f", "index", "error", "message"),
    [
        (lambda x, i: np.bincount(i, x), IDS, TypeError, "needs a minlength"),
        (lambda x, i: np.bincount(i, x, 2), IDS, ValueError, "hold 2"),
        (lambda x, i: np.bincount(i, x, 3), IDS - 1, ValueError, "hold -1"),
        (lambda x, i: np.bincount(i, x, 3), IDS / 2, TypeError, "must hold integers"),
        (lambda x, i: np.exp(x) / totals(x, i)[i], IDS + 1, ValueError, "hold 3"),
        (lambda x, i: x - xo.segment_logsumexp(x, i, 2)[i], IDS, ValueError, "hold 2"),
        (lambda x, i: np.log(added(np.zeros(2), i, np.exp(x))), IDS, IndexError, "out of bounds"),
        (np.add.reduceat, np.array([0, 2, 2]), ValueError, "rise strictly"),
        (np.add.reduceat, np.array([0, 7]), IndexError, "out of bounds"),
        (lambda x, _: np.add.reduceat(x, [0, 7]), IDS, IndexError, "out-of-bounds"),
        (np.maximum.reduceat, STARTS, TypeError, "maximum.reduceat"),
    ],
)
def test_what_cannot_give_numpys_result_raises(f, index, error, message):
    with pytest.raises(error, match=message):
        xo.jit(f)(X, index)


def test_third_derivatives():
    assert_gradients(xo.logcumsumexp, X, order=3)
    for function in xo.segment_logsumexp, xo.segment_softmax, xo.segment_log_softmax:
        assert_gradients(lambda x, f=function: f(x, IDS, scale=0.7), X, order=3)
