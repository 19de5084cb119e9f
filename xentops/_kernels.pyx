"""One build of the kernels: the entry points of every module in kernels/, under their own names.

setup.py links all of those modules into this library, once per CPU target and precision. The entry
points trust their callers in xentops.ops for shapes, dtypes and options.
"""

import _imp
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec

cdef extern from *:
    const char* XO_MODULES  # their names, each after those that it cimports


cdef dict entry_points(str library):
    """Start the modules. They find each other in sys.modules, by names that all builds share."""
    cdef dict found = {}
    names = XO_MODULES.decode().split()
    try:
        for name in names:
            loader = ExtensionFileLoader(name, library)
            module = loader.create_module(ModuleSpec(name, loader, origin=library))
            sys.modules[name] = module
            loader.exec_module(module)
            for key, value in vars(module).items():
                if callable(value) and key[0] != "_" and found.setdefault(key, value) is not value:
                    raise ImportError(f"{name} and another kernel module both define {key}")
    finally:
        for name in names:
            sys.modules.pop(name, None)
    return found


def __getattr__(name):
    """Start the modules at the first use, which keeps `import xentops` quick."""
    if name.startswith("__"):
        raise AttributeError(name)
    _imp.acquire_lock()  # one lock for all builds, which is also safe across a fork
    try:
        if "__getattr__" in globals():
            globals().update(entry_points(globals()["__file__"]))
            del globals()["__getattr__"]
    finally:
        _imp.release_lock()
    if name not in globals():
        raise AttributeError(f"no kernel is named {name}")
    return globals()[name]
