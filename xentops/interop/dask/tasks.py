"""What runs on a worker around each chunk's function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...runtime.openmp import threads


def run_task(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Dask already runs a task per core, so the kernels of each keep to one thread."""
    before = threads.limit_calling_thread(1)
    try:
        with np.errstate(all="ignore"):
            return function(*args, **options)
    finally:
        threads.limit_calling_thread(before)
