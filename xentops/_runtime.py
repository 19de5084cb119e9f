"""The CPU target and the thread count."""

from __future__ import annotations

import importlib
import math
import operator
import os
import sys
from types import ModuleType

import numpy as np

from ._openmp import threads

MAX_THREADS = 1024

# The active target's kernels, by the name of the dtype that they compute in.
KERNELS: dict[str, ModuleType] = {}


def use_target(target: str) -> None:
    """Switch every op to the kernels built for `target`."""
    if target not in threads.cpu_targets():
        raise RuntimeError(
            f"XENTOPS_SIMD={target!r} is not a target that this CPU can run; "
            f"use one of {', '.join(threads.cpu_targets())}, or leave it unset"
        )
    for precision in ("float32", "float64"):
        KERNELS[precision] = importlib.import_module(f"xentops._compiled.{target}_{precision}")


def active_target() -> str:
    """Name the CPU target in use."""
    return KERNELS["float32"].__name__.rpartition(".")[2].removesuffix("_float32")


def _words(path: str) -> list[str]:
    try:
        with open(path) as file:
            return file.read().split()
    except OSError:
        return []


def cpu_quota(cgroups: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """Return the CPUs that the process's control groups allow, rounded up."""
    quota = MAX_THREADS
    groups = {""}
    for line in _words(membership):
        parts = line.rpartition(":")[2].split("/")
        groups.update("/".join(parts[:end]) for end in range(2, len(parts) + 1))
    for group in groups:
        version_1 = f"{cgroups}/cpu{group}/cpu.cfs_"
        match _words(f"{cgroups}{group}/cpu.max") or (
            _words(version_1 + "quota_us") + _words(version_1 + "period_us")
        ):
            case [allowed, period] if allowed.isdigit():
                quota = min(quota, math.ceil(int(allowed) / int(period)))
    return quota


def get_num_threads() -> int:
    """Return the number of threads that a large call would use.

    The default respects CPU affinity, a container's CPU quota, ``OMP_NUM_THREADS`` and
    threadpoolctl's limits. It is 1 in a child forked after threads were used.

    Examples
    --------
    >>> xo.get_num_threads() >= 1
    True
    """
    return threads.get_count()


def set_num_threads(n: int) -> None:
    """Set the number of threads for the whole process. Results do not depend on it.

    Parameters
    ----------
    n : int
        From 1 to 1024. A threadpoolctl limit still applies.

    Examples
    --------
    >>> before = xo.get_num_threads()
    >>> xo.set_num_threads(1)
    >>> xo.get_num_threads()
    1
    >>> xo.set_num_threads(before)
    """
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"set_num_threads: n must be an int, got {n!r}")
    if not 1 <= n <= MAX_THREADS:
        raise ValueError(f"set_num_threads: n must be from 1 to {MAX_THREADS}, got {n}")
    threads.set_count(operator.index(n), is_default=False)


def show_config() -> None:
    """Print the versions, CPU target and threads in use.

    Examples
    --------
    >>> xo.show_config()  # doctest: +ELLIPSIS
    xentops ...
    """
    version = sys.modules["xentops"].__version__
    print(
        f"xentops {version} (Python {sys.version.split()[0]}, NumPy {np.__version__})\n"
        f"CPU target: {active_target()} (this CPU runs {', '.join(threads.cpu_targets())})\n"
        f"OpenMP: {'yes' if threads.has_openmp else 'no, built without it'}\n"
        f"threads: {get_num_threads()}"
    )


use_target(os.environ.get("XENTOPS_SIMD") or threads.cpu_targets()[0])
_is_default = not os.environ.get("OMP_NUM_THREADS")
threads.set_count(
    min(threads.get_count(), cpu_quota() if _is_default else MAX_THREADS), _is_default
)
