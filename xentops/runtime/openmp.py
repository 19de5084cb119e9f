"""Load OpenMP so that it takes no cores from the other libraries in the process.

A runtime reads its settings once, as it loads, and PyTorch may already have loaded one. So GCC
builds carry a libgomp under a name of their own, which gets settings of its own.
"""

import contextlib
import ctypes
import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

MAX_THREADS = 1024
_PACKAGE = Path(__file__).parents[1]


def _settings() -> dict[str, str | None]:
    # OpenMP and BLAS both spin when idle, which slows a loop that alternates between them.
    spin = {"GOMP_SPINCOUNT": "2000", "KMP_BLOCKTIME": "0"}
    # Clang's runtime would abort on finding Intel's.
    defaults = {"KMP_DUPLICATE_LIB_OK": "true"} | ({} if "OMP_WAIT_POLICY" in os.environ else spin)
    settings: dict[str, str | None] = {k: os.environ.get(k, v) for k, v in defaults.items()}
    if (_PACKAGE / "_compiled" / "libgomp-xentops.so").exists():
        # The runtime's count is only a ceiling, so any limit from threadpoolctl shows as a change.
        # Its stacks are those that `can_start` tries out.
        settings.update(OMP_NUM_THREADS=str(MAX_THREADS), OMP_STACKSIZE=None, GOMP_STACKSIZE=None)
    return settings


def _swap_environment(settings: dict[str, str | None]) -> dict[str, str | None]:
    before = {name: os.environ.pop(name, None) for name in settings}
    os.environ.update({name: value for name, value in settings.items() if value is not None})
    return before


def _places() -> Iterator[set[int]]:
    """Yield the sets of CPUs that the libgomps in the process bind their threads to."""
    with contextlib.suppress(OSError):
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
        for path in set(re.findall(r" (/.*/libgomp[^/\n]*\.so[.\d]*)$", maps, re.MULTILINE)):
            runtime = ctypes.CDLL(path, os.RTLD_NOLOAD)
            for place in range(getattr(runtime, "omp_get_num_places", int)()):
                cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
                runtime.omp_get_place_proc_ids(place, cpus)
                yield set(cpus)


@contextlib.contextmanager
def _unbound() -> Iterator[None]:
    """Under OMP_PROC_BIND, libgomp binds the thread that loads it to one place, and the next
    runtime takes that for the whole machine. Lift an earlier binding meanwhile, and leave none."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    before, places = os.sched_getaffinity(0), list(_places())
    if before in places:
        os.sched_setaffinity(0, before.union(*places))
    try:
        yield
    finally:
        if os.sched_getaffinity(0) != before:
            os.sched_setaffinity(0, before)


if not (_PACKAGE / "runtime" / f"threads{sysconfig.get_config_var('EXT_SUFFIX')}").exists():
    raise ImportError(
        f"{_PACKAGE} holds xentops' source but no compiled kernels. If that is a checkout, leave "
        "its folder to use the installed package, or build it with `pip install -e .`"
    )

_before = _swap_environment(_settings())
try:
    with _unbound():
        import xentops.runtime.threads as threads
finally:
    _swap_environment(_before)

os.register_at_fork(after_in_child=threads.after_fork)

__all__ = ["MAX_THREADS", "threads"]
