"""Dask arrays, beside SciPy on each chunk and the same formulas in Dask's own operations."""

import math

import dask
import dask.array as da
import numpy as np
import scipy.special

from ..benchmarks.stack import DASK_CHUNKS, DASK_SHAPE, dask_call, dask_inputs
from .draws import rng, sizes
from .harness import Case, main

FUNCTIONS = ("softmax", "log_softmax", "logsumexp", "cross_entropy", "cross_entropy_and_grad")


def random_case(function):
    """16 million values in about eight chunks, which may split the rows."""
    (classes,), parts = sizes((2, 10**5), most=10**5), int(rng.choice([1, 1, 2]))
    shape = 16_000_000 // classes, classes
    chunks = math.ceil(shape[0] * parts / 8), math.ceil(classes / parts)
    return Case(
        function, f"float32 {shape} in {chunks}, random", {"chunks": chunks, "shape": shape}
    )


CASES = [
    Case(function, f"float32 {DASK_SHAPE}, {name}", {"chunks": chunks, "shape": DASK_SHAPE})
    for function in FUNCTIONS
    for name, chunks in DASK_CHUNKS.items()
] + [random_case(function) for function in FUNCTIONS for _ in range(2)]


def with_dask_operations(function, logits, labels):
    peak = logits.max(1, keepdims=True)
    exps = da.exp(logits - peak)
    total = exps.sum(1, keepdims=True)
    log_sum = da.log(total) + peak
    if not function.startswith("cross_entropy"):
        results = {"softmax": exps / total, "log_softmax": logits - log_sum, "logsumexp": log_sum}
        return results[function]
    classes = da.arange(logits.shape[1], chunks=logits.chunks[1:])
    chosen = labels.rechunk(logits.chunks[:1])[:, None] == classes
    loss = (log_sum[:, 0] - (logits * chosen).sum(1)).mean()
    return (loss, (exps / total - chosen) / len(labels)) if function.endswith("grad") else loss


def with_scipy(function, logits, _labels):
    keep = {"keepdims": True, "chunks": (logits.chunks[0], 1)} if function == "logsumexp" else {}
    return logits.map_blocks(getattr(scipy.special, function), axis=1, dtype=np.float32, **keep)


def copy_chunks(_function, logits, _labels):
    return logits.map_blocks(np.copy)


def library(build):
    def make(case):
        whole_rows = case.settings["chunks"][1] == case.settings["shape"][1]
        if build is with_scipy and not (whole_rows and hasattr(scipy.special, case.function)):
            return None
        if build is copy_chunks and not case.function.endswith(("softmax", "grad")):
            return None
        inputs = dask_inputs(**case.settings)
        return lambda: dask.persist(build(case.function, *inputs))

    return make


LIBRARIES = {
    "xentops": library(dask_call),
    "Dask": library(with_dask_operations),
    "SciPy per chunk": library(with_scipy),
    "floor": library(copy_chunks),
}

if __name__ == "__main__":
    main(__spec__.name)
