"""Load OpenMP so that its idle threads leave the cores to NumPy's BLAS.

Both pools spin when idle, which makes a loop that alternates between them several times slower.
A runtime reads its spin time once, as it loads, and PyTorch may already have loaded one. So GCC
builds carry a libgomp under a name of their own, and `_threads` is bound to that copy.
"""

import ctypes
import os
import sysconfig

_SHORT_SPIN = {"GOMP_SPINCOUNT": "2000", "KMP_BLOCKTIME": "0"}
_PACKAGE = os.path.dirname(__file__)
_OWN_LIBGOMP = os.path.join(_PACKAGE, "_compiled", "libgomp-x.so")
_THREADS = os.path.join(_PACKAGE, "_threads" + sysconfig.get_config_var("EXT_SUFFIX"))

if not os.path.exists(_THREADS):
    raise ImportError(
        f"{_PACKAGE} holds xentops' source but no compiled kernels. If that is a checkout, leave "
        "its folder to use the installed package, or build it with `pip install -e .`"
    )

_added = [] if "OMP_WAIT_POLICY" in os.environ else list(_SHORT_SPIN.keys() - os.environ.keys())
os.environ.update({name: _SHORT_SPIN[name] for name in _added})
try:
    if os.path.exists(_OWN_LIBGOMP):
        # PyTorch exports its libgomp's symbols to everyone; deep binding looks in ours first.
        ctypes.CDLL(_OWN_LIBGOMP)
        ctypes.CDLL(_THREADS, getattr(os, "RTLD_DEEPBIND", 0))
    from . import _threads as threads
finally:
    for _name in _added:
        del os.environ[_name]

os.register_at_fork(after_in_child=threads.after_fork)

__all__ = ["threads"]
