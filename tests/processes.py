"""Run code in an interpreter of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import xentops

SETTINGS = ("OMP_", "GOMP_", "KMP_", "MALLOC_", "XENTOPS_SIMD")
# A sanitizer has its own allocator, which holds on to freed memory and needs a huge address space.
SANITIZED = "ASAN_OPTIONS" in os.environ


def run_python(code, check=True, **variables):
    """Return the finished process. It gets no thread or allocator settings but those given."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(SETTINGS)}
    env |= {"PYTHONPATH": str(Path(xentops.__file__).parents[1]), **variables}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0 or not check, result.stderr
    return result
