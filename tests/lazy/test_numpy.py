"""Each supported piece of NumPy gives NumPy's result, and its derivatives are right."""

import re

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import xentops as xo
from xentops.graph.numpy.derivatives import GRADIENTS

from .helpers import assert_gradients, assert_like_numpy, assert_same, compiled, normal

ROWS, COLUMNS = np.array([2, 0, 2, -1]), np.array([1, 1, 1, 3])
MASK = normal(3, 4, seed=5) > 0

# Of x with shape (3, 4) and y with shape (4,). Those in FIXED need sizes that are numbers.
SMOOTH = """
x + y; y - x; 2 * x / y; 1 / (3 + x); x ** 2; x ** 3; 2 ** x; abs(x) ** y; -x; +x; x % 0.7
np.where(x > y, x, y * 2); np.where(MASK, 0, x); np.clip(x, -0.5, y + 3); x.clip(max=0.1)
np.maximum(x, 0); x.sum(); x.sum(0); x.sum((0, 1), keepdims=True); x.sum(()); x.mean(-1)
x.max(); x.max(1, keepdims=True); np.min(x, 0); x.prod(1); np.prod(x * MASK, 1); x.cumsum(1)
np.cumsum(x); x.var(0, ddof=1); x.std(); np.average(x, 1, y * y); np.linalg.norm(x)
np.linalg.norm(x, 1, axis=1); np.linalg.norm(y, np.inf); np.diff(x); np.trace(x); x.diagonal(1)
np.diag(y, -1); np.tril(x); np.triu(x, 1); x @ y; y @ x.T; y @ y; x.T @ x; np.dot(x, 2.0)
np.outer(x, y); np.inner(x, y); np.tensordot(x, x, 2); np.tensordot(x, x, (0, 0))
x.reshape(-1); x.reshape(2, -1, 3); x.reshape(4, 3, order="F"); x.T; x.ravel(); x.flatten()
x[None].transpose(2, 0, 1); np.moveaxis(x[None], 0, -1); x.swapaxes(0, 1); x[:, None].squeeze()
np.expand_dims(x, (0, 2)); np.broadcast_to(y, (2, 3, 4)); np.flip(x); np.atleast_2d(y)
np.concatenate([x, y[None], x]); np.concatenate([x, y], None); np.stack([y, 2 * y], -1)
np.vstack([x, y]); np.hstack([x, x]); np.split(x, 2, 1)[1]; np.split(y, [1, 3])[1]; x.copy()
np.repeat(x, 2, 0); np.tile(x, (2, 1, 2)); np.pad(x, ((1, 0), (2, 1)), constant_values=3)
np.zeros_like(x) + y; np.ones_like(y) * x; np.full_like(x, 2) * x; x.astype(float)
x[-1]; x[1, 2]; x[::-1, 1:]; x[..., None, ::-2]; x[5:]; x[ROWS]; x[:, COLUMNS]; x[ROWS, COLUMNS]
x[ROWS[:, None], COLUMNS]; x[0, COLUMNS]; x[MASK]; x[[]]; x[ROWS, None, COLUMNS]; x.take([1, 7])
x[ROWS, ..., COLUMNS]; np.take(x, ROWS, 1); np.take_along_axis(x, x.argmin(1)[:, None], 1)
np.take_along_axis(x, ROWS[None], 0); np.roll(x, 1, 1); np.roll(x, -5); np.column_stack([y, y])
np.einsum("ij,j->i", x, y); np.einsum("ij,kj", x, x); np.einsum("...j,j,j->j...", x, y, y)
np.einsum("ij->", x); np.einsum("ij,ij->i", x, x); np.vdot(x, x); np.sort(x); np.sort(x, 0)
np.logaddexp.reduce(x, 1); np.subtract.outer(x, y); np.add.accumulate(x)
np.einsum("ii", x[:, :1] * x[:, 0])
np.einsum("iji->ji", x[:, :, None] * x[:, 0]); np.kron(x, y); np.ptp(x, 1)
np.median(x); np.median(x, 0)
x.sum(1, where=MASK); x.max(0, None, True, -1, MASK); x.prod(initial=2); x.mean(1, where=y < 9)
np.nansum(np.where(MASK, x, np.nan)); np.nanmean(np.where(MASK, x, np.nan)); np.nanmin(x, 0)
np.nanmax(np.where(MASK, x, np.nan)); np.bincount(COLUMNS, y, 6); np.diff(x, prepend=0, append=x)
np.insert(x, 0, 0, axis=1); np.insert(x, -1, y, 0); np.insert(y, 4, [1, 2]); np.dstack([x, x])
np.array_split(x, 3, 1)[1]; np.hsplit(x, 2)[1]; np.vsplit(x, [1])[1]; np.fliplr(x); np.flipud(x)
np.select([x > 1, x > 0], [x, y], 2); np.meshgrid(y, x[:, 0])[0]; np.roll(x, (1, 2), (0, 1))
np.lib.stride_tricks.sliding_window_view(x, (2, 3)); np.tril(y); x.real.conj()
x[:0].max(0, initial=1)
np.linalg.multi_dot([x.T, x, y]); np.linalg.inv(x @ x.T); np.linalg.det(x @ x.T)
np.linalg.solve(x @ x.T, x); np.linalg.solve(np.stack([x @ x.T] * 2), x[None])
np.linalg.slogdet(x @ x.T)[1]
np.linalg.solve(x @ x.T, x[:, 0])
np.linalg.cholesky(x @ x.T + np.tril(x[:, :1] * x[:, 1], -1) / 99)
np.nan_to_num(x); np.append(y, x); np.real(x); np.sum([x, x * y][1] * [1, 2, 3, 4])
np.var(x, 0, None, None, 1); np.std(x, 1, correction=1); x.var(1, where=MASK | (y < 9))
x.std(where=MASK)
np.std(x, 0, mean=y[None], keepdims=True); np.nanvar(np.where(MASK, x, np.nan), ddof=1)
np.nanstd(x, 1); np.nansum(x, where=MASK); np.nanmax(x, 0, None, True, -1, MASK); np.ptp(x, 0, None)
np.sort(x, stable=True); np.median(+x, 0, None, True); np.reshape(x, -1, copy=True)
x.sum().cumsum(0)
np.take(x, [-1, 9], 1, mode="wrap"); x.take([-1, 99], None, None, "clip"); np.trace(x, dtype=float)
np.average(x, 1, y * y, True)[1]; np.atleast_2d(y, x)[0]; np.nan_to_num(x, True, 1.0)
np.zeros_like(x, None, "F", False, (4,)) + y; np.broadcast_to(y, (2, 4), subok=True); x.dot(y, None)
np.linalg.cholesky(x @ x.T, upper=True); np.linalg.norm(x, 3, 1, True); np.linalg.norm(y, -np.inf)
np.linalg.norm(x, 1); np.linalg.norm(x, np.inf, (1, 0)); np.linalg.norm(y, 0.5)
x.sum().repeat(2, 0)
np.einsum("ij,kj,kl,l->i", x, x, x, y); np.einsum("ij,i,j,k", x, x[:, 0], y[:1], y, optimize=True)
np.linalg.multi_dot([y, x.T, x, y]); np.lib.stride_tricks.sliding_window_view(x, (2, 2), (1, 1))
np.lib.stride_tricks.sliding_window_view(y, 3) @ x; 1 - xo.logsumexp(y, 1, b=x * x)
"""
FIXED = """
np.repeat(x, [1, 0, 2], 0); sum(x); len(x) * y; x[np.arange(len(x)), 0]; np.delete(x, [0, 2], 1)
x.sum().cumprod(0); np.cumprod(x * MASK, 1); x.cumprod(); np.logaddexp.accumulate(x)
np.maximum.accumulate(y)
np.pad(x, 2, "reflect"); np.pad(x, ((0, 0), (1, 5)), "edge")
"""
if hasattr(np, "matvec"):
    SMOOTH += """np.vecdot(x, y); np.matvec(x, y); np.matrix_transpose(x)
    np.linalg.vector_norm(x, ord=1, keepdims=True); np.linalg.vector_norm(x, axis=0)"""
    FIXED += "np.unstack(x, axis=1)[2]"
STEPPED = """
x > y; x == x; (x > 0) & ~(y < 0); x // 0.3; x.argmax(); x.argmax(0, keepdims=True)
np.argmin(x, -1); (x > 0).any(1); np.all(x > -9); (x > 0).sum(); (x > 0).mean(0); np.isnan(x)
(x * 9).astype(np.int8).sum(1); x.astype(np.float32) * 2.5; x.astype(np.float16).mean()
x.astype(np.float32) * np.float64(2); (x > 0).astype(np.uint8) + 1; np.sign(x); np.round(x, 1)
np.add(x, y, dtype=np.float32); x.astype(np.uint8) < -1; x + 1j * y; np.count_nonzero(x > 0, 1)
np.select([x > 0, x < -1], [x.astype("f"), 1]); np.median(np.where(MASK, x, np.nan), 0)
np.stack([x, x], dtype="f"); np.hstack([y, y], dtype=int, casting="unsafe"); x.var(dtype="f")
np.isclose(np.where(MASK, x, np.nan), np.nan, equal_nan=True); np.linalg.norm(y, 0)
np.einsum("ij,j", x, y, dtype="f", casting="same_kind"); np.argsort(x > 0, stable=True)
np.argsort(x); x.round(); np.isclose(x, y, 1); np.add.reduce(x); np.maximum.reduce(x, 1)
"""


def cases(text):
    return [case.strip() for line in text.strip().splitlines() for case in line.split(";")]


def as_function(case):
    if np.__version__ < "2.1" and re.search("stable=|correction=|mean=|upper=|copy=True", case):
        pytest.skip("needs a newer NumPy")
    return eval(f"lambda x, y: {case}")


@pytest.mark.parametrize("case", cases(SMOOTH) + cases(FIXED) + cases(STEPPED))
def test_values(case):
    x = abs(normal(3, 4)) if "uint8" in case else normal(3, 4)
    named = case not in cases(FIXED) and "[MASK]" not in case
    assert_like_numpy(as_function(case), x, normal(4), named=named)


@pytest.mark.parametrize("case", cases(SMOOTH) + cases(FIXED))
def test_derivatives(case):
    assert_gradients(as_function(case), normal(3, 4), normal(4))


@pytest.mark.parametrize("name", [name for name in GRADIENTS if name != "_zeta"])
def test_ufunc_derivatives(name):
    ufunc = getattr(np, name, None) or getattr(scipy.special, name)
    x = np.linspace(0.15, 0.85, 6).reshape(2, 3) + (name == "arccosh")
    arrays = [x, np.array([0.37, 0.61, 0.23])][: ufunc.nin]
    assert_like_numpy(ufunc, *arrays)
    assert_gradients(ufunc, *arrays)


@pytest.mark.parametrize("product", [np.dot, np.matmul])
@pytest.mark.parametrize("a", [(3,), (2, 3), (4, 2, 3), (2, 1, 3, 3)])
@pytest.mark.parametrize("b", [(3,), (3, 3), (4, 3, 2), (2, 1, 3, 2)])
def test_products(product, a, b):
    assert_like_numpy(product, normal(*a), normal(*b, seed=1))
    assert_gradients(product, normal(*a), normal(*b, seed=1))


@given(st.data())
def test_basic_indexing(data):
    x = normal(*data.draw(hnp.array_shapes(min_dims=0, min_side=0, max_side=4)))
    index = data.draw(hnp.basic_indices(x.shape, allow_newaxis=True))
    assert_like_numpy(lambda x: x[index][()], x)


KEYS = [
    np.s_[:, 1:3],
    np.s_[-1],
    np.s_[::-2, None, 0],
    np.s_[ROWS],
    np.s_[:, COLUMNS],
    np.s_[ROWS, COLUMNS],
    np.s_[MASK],
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
@pytest.mark.parametrize("method", ["add", "set"])
@pytest.mark.parametrize("scalar", [False, True])
def test_indexed_updates(key, method, scalar):
    x = normal(3, 4)
    y, expected = normal(*(() if scalar else x[key].shape), seed=1), x.copy()
    (np.add.at if method == "add" else np.ndarray.__setitem__)(expected, key, y)

    def update(x, y):
        return getattr(x.at[key], method)(y)

    assert_same(xo.jit(update)(x, y), expected)
    assert_same(xo.jit(lambda x, y: update(x + 0.0 * x, y))(x, y), expected)
    assert_same(x, normal(3, 4))
    assert_gradients(update, x, y)


@pytest.mark.parametrize("rows", [2, 100_000])
@pytest.mark.parametrize("shape", [(3,), (1, 3), (1,), ()])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_added_values_broadcast(rows, shape, dtype):
    index, y = np.tile([[0, 1, 2], [2, 1, 0]], (rows // 2, 1)), normal(*shape).astype(dtype)
    expected = np.bincount(index.ravel(), np.broadcast_to(y, index.shape).ravel()).astype(dtype)
    assert_same(xo.lazy(np.zeros(3, dtype)).at[index].add(y).eval(), expected, 1e-6)


def test_ties_share_the_gradient():
    x = np.array([0.0, 2.0, 2.0])
    assert_same(xo.grad(np.max)(x), [0, 0.5, 0.5])
    assert_same(xo.grad(lambda x: np.maximum(x, 2).sum())(x), [0, 0.5, 0.5])


def test_norms_at_zero():
    zero = np.zeros(2)
    for f in np.linalg.norm, np.std, lambda x: np.hypot(*x):
        assert_same(xo.grad(f)(zero), zero)
    slope = xo.grad(lambda x: np.linalg.norm(x) ** 2)
    assert_same(xo.grad(lambda x: slope(x).sum())(zero), zero + 2)


def test_logaddexp_at_infinity():
    a, b = np.array([-np.inf, np.inf, 1e300]), np.array([-np.inf, 0, 1e300])
    assert_same(xo.grad(lambda a: np.logaddexp(a, b).clip(-1e301).sum())(a), [0, 1, 0.5])


def test_ufuncs_of_a_named_size():
    x = xo.placeholder("x", ("n",))
    assert_same((x / np.sqrt(x.size) + np.log(x.size)).eval(x=np.ones(4)), [0.5 + np.log(4)] * 4)


def test_clip_beyond_the_dtype():
    x = np.arange(3, dtype=np.uint8)
    assert_same(xo.jit(lambda x: x.clip(-1, 300))(x), x)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.longdouble])
@pytest.mark.parametrize("last", [0.25, 0])
def test_what_a_limit_cuts_off_has_no_gradient(dtype, last):
    x = np.array([-1, 4, last], dtype)
    with np.errstate(divide="ignore"):
        gradient = xo.grad(lambda x: np.sqrt(np.maximum(x, 0)).sum())(x)
    assert_same(gradient, np.array([0, 0.25, 1 if last else np.inf], dtype))


def test_power_at_zero():
    assert_same(xo.grad(lambda x: (x**0 + x**2).sum())(np.zeros(2)), np.zeros(2))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("np.linalg.svd(x)", "linalg.svd"),
        ("x.nonzero()", "nonzero"),
        ("np.subtract.reduce(x)", "subtract.reduce"),
        ("np.exp(x, where=MASK)", "where="),
        ("x.sum(out=np.ones(()))", "out"),
        ("np.cumsum(x, 0, None, np.ones((3, 4)))", "cumsum.*out="),
        ("np.nan_to_num(x, copy=False)", "copy=False"),
        ("np.pad(x, 1, 'reflect', reflect_type='odd')", "reflect_type"),
        ("np.sum([x, x])", "np.stack"),
        ("x[x > 0]", "np.where"),
        ("x.__setitem__(0, 1)", r"\.at"),
        ("np.ones(4).__iadd__(y)", "a = a"),
        ("1 if x.sum() else 0", "bool"),
        ("float(x.sum())", "traced"),
        ("np.asarray(x)", "traced"),
        ("x.eval()", "traced"),
    ],
)
def test_what_is_unsupported_is_named(case, message):
    with pytest.raises(TypeError, match=message):
        xo.jit(as_function(case))(normal(3, 4), normal(4))


def test_augmented_assignment_rebinds():
    def f(x):
        z = x
        z -= 1
        return z * x

    assert_same(compiled(f, [normal(3)])(normal(3)), (normal(3) - 1) * normal(3))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("axis", [0, 2, (0, 2), None, ()])
def test_large_sums(target, dtype, axis):
    x = normal(40, 9, 5).astype(dtype)
    special = x.copy()
    special[0, 0, 0], special[1, 1, 1], special[2, 2, 2] = np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        for a in (
            x,
            x.T,
            x[::-1],
            np.broadcast_to(x[0], x.shape),
            special,
            abs(special[:2]).repeat(20, 0),
        ):
            assert_same(xo.jit(lambda x: x.sum(axis))(a), a.sum(axis))


def test_a_bad_row_in_an_update_raises():
    with pytest.raises(IndexError, match="4611686018427387904"):
        xo.lazy(np.zeros((3, 4))).at[np.array([2**62])].add(1).eval()


def test_an_array_from_a_named_size_points_to_like():
    n = xo.placeholder("x", ("n",)).shape[0]
    for make in np.arange, lambda n: np.zeros((n, 2)), np.eye, range:
        with pytest.raises(TypeError, match="like="):
            make(n)
