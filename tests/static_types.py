"""What users' type checkers must see. mypy checks this file in `make lint`; it is never run."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import xentops as xo
from xentops import Expr

Array = NDArray[Any]


class Chunked:
    def __dask_graph__(self) -> None: ...


def arrays_and_lazy_values(a: NDArray[np.float32], e: Expr, chunked: Chunked) -> None:
    assert_type(xo.softmax(a, 0, scale=2, where=a > 0, out=a), Array)
    assert_type(xo.softmax([[1.0, 2.0]]), Array)
    assert_type(xo.softmax(x=e, bias=a), Expr)
    assert_type(xo.softmax(chunked), Chunked)
    assert_type(xo.entropy(e, scale=e), Expr)
    assert_type(xo.softmax_grad(a, e), Expr)
    assert_type(xo.cross_entropy(a, a), Array)
    assert_type(xo.cross_entropy(e, a), Expr)
    assert_type(xo.cross_entropy(a, e), Expr)
    assert_type(xo.linear_cross_entropy(a, e, [0, 1], reduction="sum"), Expr)
    assert_type(xo.col2im(e, e.shape, (2, 2)), Expr)
    assert_type(xo.special.softmax(a), Array)
    assert_type(xo.special.logsumexp(e, 0, a), Expr)


def flags(a: Array, e: Expr, flag: bool) -> None:
    assert_type(xo.logsumexp(a, return_sign=False), Array)
    assert_type(xo.logsumexp(a, return_sign=True), tuple[Array, Array])
    assert_type(xo.logsumexp(a, return_sign=flag), Any)
    assert_type(xo.special.logsumexp(e, return_sign=True), tuple[Expr, Expr])
    assert_type(xo.dropout(e, 0.5, return_mask=True), tuple[Expr, Expr])
    assert_type(xo.max_pool2d(a, 2, return_indices=True), tuple[Array, Array])
    assert_type(xo.cross_entropy(e, a, return_argmax=True), tuple[Expr, Expr])
    assert_type(xo.cross_entropy_and_grad(a, a), tuple[Array, Array])
    assert_type(xo.cross_entropy_and_grad(e, a, return_argmax=True), tuple[Expr, Expr, Expr])
    assert_type(xo.cross_entropy_and_grad(a, a, wrt=("logits", "bias")), tuple[Any, ...])
    assert_type(xo.linear_cross_entropy_and_grad(a, a, a), tuple[Array, tuple[Array, ...]])


def operators(a: Array, e: Expr) -> None:
    assert_type(xo.softmax(2 * e @ a + 1), Expr)
    assert_type(e[0].sum(axis=0), Expr)


def mistakes(a: Array, e: Expr) -> None:
    """Strict mypy reports an ignore that is not needed."""
    xo.softmax(a, scael=2.0)  # type: ignore[call-overload]
    xo.cross_entropy(e, a, smoothing=0.1)  # type: ignore[call-overload]
    xo.entropy(a, axis="last")  # type: ignore[arg-type]
    xo.sofmax(a)  # type: ignore[attr-defined]
