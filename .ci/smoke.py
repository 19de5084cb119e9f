"""Check an installed xentops against plain NumPy, on every CPU target that this machine has."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import xentops as xo
from xentops.runtime.settings import TARGETS


def check(dtype):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 500, 8)).astype(dtype)
    labels, logits = rng.integers(0, 500, 500), x @ w.T
    p = np.exp(logits.astype(float))
    p /= p.sum(1, keepdims=True)
    dz = (p - np.eye(500)[labels]) / 500
    close = {"rtol": 300 * np.finfo(dtype).eps, "atol": np.finfo(dtype).eps}

    loss, grad = xo.cross_entropy_and_grad(logits, labels)
    np.testing.assert_allclose(loss, -np.log(p[np.arange(500), labels]).mean(), **close)
    np.testing.assert_allclose(grad, dz, **close)
    np.testing.assert_allclose(xo.special.softmax(logits, axis=1), p, **close)
    _, dw = xo.linear_cross_entropy_and_grad(x, w, labels, wrt="w")
    np.testing.assert_allclose(dw, dz.T @ x, **close)


if __name__ == "__main__":
    assert Path(__file__).resolve().parents[1] != Path(xo.__file__).parents[1], "not installed"
    if "XENTOPS_SIMD" in os.environ:
        check(np.float32)
        check(np.float64)
        xo.show_config()
    else:
        for target in TARGETS:
            subprocess.run(
                [sys.executable, __file__], env={**os.environ, "XENTOPS_SIMD": target}, check=True
            )
