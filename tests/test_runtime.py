"""CPU targets, thread counts, Python threads and child processes."""

import multiprocessing
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal

import xentops as xo
from xentops import _runtime

from .processes import run_python

with_threads = pytest.mark.skipif(not _runtime.threads.has_openmp, reason="built without OpenMP")
COUNT = "import xentops as xo; print(xo.get_num_threads())"


@pytest.mark.parametrize("name", _runtime.threads.cpu_targets())
def test_a_target_can_be_forced(name):
    shown = run_python("import xentops; xentops.show_config()", XENTOPS_SIMD=name).stdout
    assert f"CPU target: {name} " in shown


def test_an_unknown_target_is_refused():
    result = run_python("import xentops", check=False, XENTOPS_SIMD="avx1024")
    assert "XENTOPS_SIMD='avx1024' is not a target that this CPU can run" in result.stderr


@pytest.mark.parametrize("own", [{}, {"GOMP_SPINCOUNT": "7"}, {"OMP_WAIT_POLICY": "active"}])
def test_import_leaves_the_environment_alone(own):
    code = """
        import subprocess, numpy
        before = subprocess.check_output("env")
        import xentops
        print(sorted(subprocess.check_output("env").splitlines()) == sorted(before.splitlines()))
    """
    assert run_python(code, **own).stdout == "True\n"


@with_threads
def test_omp_num_threads():
    assert run_python(COUNT, OMP_NUM_THREADS="1").stdout == "1\n"
    assert run_python(COUNT, OMP_NUM_THREADS="3").stdout == "3\n"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no CPU affinity")
@pytest.mark.parametrize("first", ["", "import xentops;"])
def test_affinity(first):
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
    assert run_python(first + pin + COUNT).stdout == "1\n"


@with_threads
def test_threadpoolctl(set_threads):
    set_threads(4)
    with threadpoolctl.threadpool_limits(1):
        assert xo.get_num_threads() == 1 or os.cpu_count() == 1
    assert xo.get_num_threads() == 4


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, _runtime.MAX_THREADS),
        ({"a/cpu.max": "200000 100000", "a/b/cpu.max": "900000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, _runtime.MAX_THREADS),
    ],
)
def test_container_quota(files, expected, tmp_path):
    for name, text in {**files, "membership": "0::/a/b"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _runtime.cpu_quota(str(tmp_path), str(tmp_path / "membership")) == expected


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (10**6, ValueError), (2.0, TypeError)])
def test_bad_thread_counts(n, error):
    with pytest.raises(error, match="set_num_threads"):
        xo.set_num_threads(n)


def test_subnormals_survive_in_the_callers_thread():
    xo.softmax(np.zeros((1000, 1000), np.float32))
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def loss_of(seed):
    rng = np.random.default_rng(seed)
    shape = [(7, 5), (600, 400), (1, 200_000)][seed % 3]
    x, labels = rng.standard_normal(shape), rng.integers(0, shape[1], shape[0])
    return xo.cross_entropy_and_grad(x, labels)[1]


def test_calls_from_many_python_threads(set_threads):
    set_threads(3)
    expected = [loss_of(seed) for seed in range(6)]
    with ThreadPoolExecutor(8) as pool:
        for call, grad in enumerate(pool.map(loss_of, [*range(6)] * 20)):
            assert_array_equal(grad, expected[call % 6])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_pools_started_after_threads_were_used(method, set_threads):
    set_threads(2)
    expected = [loss_of(seed) for seed in range(3)]
    with multiprocessing.get_context(method).Pool(2) as pool:
        for grad, own in zip(pool.map_async(loss_of, range(3)).get(300), expected, strict=True):
            assert_array_equal(grad, own)


def test_forks_while_another_thread_is_in_a_kernel():
    code = """
        import os, signal, threading, numpy as np, xentops as xo
        xo.set_num_threads(2)
        x = np.zeros((500, 1024))
        done = threading.Event()
        def compute():
            while not done.is_set():
                xo.softmax(x)
        threading.Thread(target=compute).start()
        statuses = []
        for _ in range(10):
            if (child := os.fork()) == 0:
                signal.alarm(120)
                xo.set_num_threads(2)
                os._exit(int(xo.softmax(x)[-1, -1] != 1 / 1024))
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        print(set(statuses))
    """
    assert run_python(code).stdout == "{0}\n"


def test_importing_an_unbuilt_checkout_says_so(tmp_path):
    source = Path(xo.__file__).parent
    shutil.copytree(source, tmp_path / "xentops", ignore=shutil.ignore_patterns("*.so"))
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import xentops"
    assert "no compiled kernels" in run_python(code, check=False).stderr
