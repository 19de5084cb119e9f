"""The CPU target and the thread count."""

import importlib.util
import itertools
import math
import operator
import os
import re
import sys
from pathlib import Path
from types import ModuleType

import numpy as np

from .openmp import MAX_THREADS, threads

# The active target's kernels, by the name of the dtype that they compute in.
KERNELS: dict[str, ModuleType] = {}
# Those that this CPU runs and this build has, best first.
TARGETS = [
    target
    for target in threads.cpu_targets()
    if importlib.util.find_spec(f"xentops._compiled.{target}_float64")
]
if not TARGETS:
    raise ImportError(
        f"xentops was built for none of this CPU's targets ({', '.join(threads.cpu_targets())}); "
        "build it again without XENTOPS_TARGETS"
    )


def use_target(target: str) -> None:
    """Switch every op to the kernels built for `target`."""
    if target not in TARGETS:
        raise RuntimeError(
            f"XENTOPS_SIMD={target!r} is not a target that this CPU can run and this build has; "
            f"use one of {', '.join(TARGETS)}, or leave it unset"
        )
    for precision in ("float32", "float64"):
        KERNELS[precision] = importlib.import_module(f"xentops._compiled.{target}_{precision}")


def active_target() -> str:
    """Name the CPU target in use."""
    return KERNELS["float32"].__name__.rpartition(".")[2].removesuffix("_float32")


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def cpu_quota(cgroups: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """Return the CPUs that the process's control group and those above it allow, rounded up."""
    quota = MAX_THREADS
    for controllers, path in re.findall(r"(?m)^\d+:([^:]*):/(.*)", _read(Path(membership))):
        if not controllers:
            mounts, files = {""}, ["cpu.max"]
        elif "cpu" in controllers.split(","):  # version 1
            mounts, files = {"cpu", controllers}, ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        for mount, group in itertools.product(mounts, [path, *Path(path).parents]):
            match " ".join(_read(Path(cgroups, mount, group, file)) for file in files).split():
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


use_target(os.environ.get("XENTOPS_SIMD") or TARGETS[0])
if _asked := re.match(r"\s*\+?0*([1-9]\d*)\s*(,|$)", os.environ.get("OMP_NUM_THREADS", "")):
    threads.set_count(min(int(_asked[1]), MAX_THREADS), is_default=False)
else:
    threads.set_count(cpu_quota(), is_default=True)
