"""What runs on a worker around each chunk's function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._op import Op
from .._openmp import threads
from ..ops import (
    bernoulli,
    dropout,
    linear,
    logsumexp,
    loss_op,
    softmax,
    windows_patches,
    windows_pooling,
)

# Tasks carry an op's name and not its code, so that each worker uses the kernels for its own CPU.
OPS = {
    op.name: op
    for module in (
        bernoulli,
        dropout,
        linear,
        logsumexp,
        loss_op,
        softmax,
        windows_patches,
        windows_pooling,
    )
    for op in vars(module).values()
    if isinstance(op, Op)
}


def call(name: str, *arrays: Any, **params: Any) -> Any:
    """Run the op called `name` on chunks."""
    return OPS[name](*arrays, **params)


def run_task(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Dask already runs a task per core, so the kernels of each keep to one thread."""
    before = threads.limit_calling_thread(1)
    try:
        with np.errstate(all="ignore"):
            return function(*args, **options)
    finally:
        threads.limit_calling_thread(before)
