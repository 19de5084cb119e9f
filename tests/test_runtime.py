"""CPU targets, thread counts, Python threads and child processes."""

import importlib.util
import multiprocessing
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal

import xentops as xo
from xentops.runtime import settings as runtime

from .processes import run_python

with_threads = pytest.mark.skipif(not runtime.threads.has_openmp, reason="built without OpenMP")
OWN_LIBGOMP = Path(xo.__file__).parent / "_compiled" / "libgomp-xentops.so"
with_own_runtime = pytest.mark.skipif(not OWN_LIBGOMP.exists(), reason="shares its OpenMP runtime")
CPUS = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
with_cpus = pytest.mark.skipif(min(len(CPUS), runtime.cpu_quota()) < 2, reason="needs two CPUs")
USERS_SETTINGS = {"OMP_WAIT_POLICY": "active", "OMP_NUM_THREADS": "3", "OMP_STACKSIZE": "4M"}
COUNT = "import xentops as xo; print(xo.get_num_threads())"


@pytest.mark.parametrize("name", runtime.TARGETS)
def test_a_target_can_be_forced(name):
    shown = run_python("import xentops; xentops.show_config()", XENTOPS_SIMD=name).stdout
    assert f"CPU target: {name} " in shown


def test_an_unknown_target_is_refused():
    result = run_python("import xentops", check=False, XENTOPS_SIMD="avx1024")
    assert "XENTOPS_SIMD='avx1024' is not a target that this CPU can run" in result.stderr


@pytest.mark.parametrize("own", [{}, {"GOMP_SPINCOUNT": "7"}, USERS_SETTINGS])
def test_import_leaves_the_environment_alone(own):
    code = """
        import subprocess, numpy
        before = subprocess.check_output("env")
        import xentops
        print(sorted(subprocess.check_output("env").splitlines()) == sorted(before.splitlines()))
    """
    assert run_python(code, **own).stdout == "True\n"


@with_threads
@pytest.mark.parametrize(("text", "count"), [("1", 1), (" 3,2", 3), ("99999", 1024)])
def test_omp_num_threads(text, count):
    assert run_python(COUNT, OMP_NUM_THREADS=text).stdout == f"{count}\n"


@pytest.mark.parametrize("text", ["", "0", "many"])
def test_a_bad_omp_num_threads_gives_the_default(text):
    assert run_python(COUNT, OMP_NUM_THREADS=text).stdout == run_python(COUNT).stdout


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


@with_own_runtime
def test_a_limit_equal_to_omp_num_threads():
    code = """
        import xentops as xo
        from threadpoolctl import threadpool_limits
        for count in 2, 3:
            with threadpool_limits(1):
                print(xo.get_num_threads())
                xo.set_num_threads(count)
                print(xo.get_num_threads())
            print(xo.get_num_threads())
    """
    assert run_python(code, OMP_NUM_THREADS="1").stdout.split() == list("112113")


# Prints the threads that xentops counts, and whether a call from a new thread reaches a second CPU
# and leaves that thread's affinity alone.
SPREAD = """
import os, threading, numpy as np
def call():
    own, others = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
    xentops.softmax(np.zeros((1000, 1000)))
    workers = set(os.listdir("/proc/self/task")) - others
    cpus = set().union(*(os.sched_getaffinity(int(worker)) for worker in workers))
    print(xentops.get_num_threads(), max(cpus) > min(own), os.sched_getaffinity(0) == own)
(thread := threading.Thread(target=call)).start()
thread.join()
"""


@with_own_runtime
@with_cpus
@pytest.mark.parametrize("binding", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}])
@pytest.mark.parametrize("mode", ["RTLD_LOCAL", "RTLD_GLOBAL"])
@pytest.mark.parametrize("order", [1, -1])
def test_binding_beside_another_runtime(order, mode, binding):
    """scikit-learn keeps its runtime to itself, and PyTorch shows its own to the process."""
    imports = [
        "import xentops",
        f"import ctypes; gomp = ctypes.CDLL('libgomp.so.1', ctypes.{mode})",
    ]
    code = "\n".join([*imports[::order], SPREAD, "print(gomp.omp_get_max_threads())"])
    ours = min(len(CPUS), runtime.cpu_quota())
    assert run_python(code, **binding).stdout == f"{ours} True True\n{len(CPUS)}\n"


@with_own_runtime
@with_cpus
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.parametrize("imports", ["xentops, torch", "torch, xentops"])
def test_binding_beside_pytorch(imports):
    theirs = "print(torch.get_num_threads())"
    alone = run_python(f"import torch; {theirs}", OMP_PROC_BIND="true").stdout
    both = run_python(f"import {imports}{SPREAD}{theirs}", OMP_PROC_BIND="true").stdout
    assert both == f"{min(len(CPUS), runtime.cpu_quota())} True True\n{alone}"


@with_own_runtime
@with_cpus
def test_binding_stays_within_the_affinity_of_the_process():
    code = (
        f"import ctypes, os; os.sched_setaffinity(0, [{max(CPUS)}]); ctypes.CDLL('libgomp.so.1');"
    )
    assert run_python(code + COUNT, OMP_PROC_BIND="true").stdout == "1\n"


@with_own_runtime
def test_no_openmp_call_is_left_to_the_dynamic_linker():
    if not shutil.which("nm"):
        pytest.skip("needs binutils")
    symbols = subprocess.check_output(["nm", "-D", runtime.threads.__file__], text=True)
    assert "PyInit_threads" in symbols
    assert " omp_" not in symbols and " GOMP_" not in symbols


LARGE_CALL = """
    import numpy as np, xentops as xo
    xo.set_num_threads(2)
    print(xo.softmax(np.zeros((1000, 1024)))[-1, -1] * 1024)
"""


@with_own_runtime
def test_a_preloaded_sanitizer():
    if not shutil.which("gcc"):
        pytest.skip("needs GCC")
    library = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(library):
        pytest.skip("needs libasan")
    preload = os.environ.get("LD_PRELOAD", library)
    assert (
        run_python(LARGE_CALL, LD_PRELOAD=preload, ASAN_OPTIONS="detect_leaks=0").stdout == "1.0\n"
    )


@with_own_runtime
def test_a_stack_size_that_no_thread_can_get():
    assert run_python(LARGE_CALL, OMP_STACKSIZE="1000000G").stdout == "1.0\n"


def version_1(group, quota):
    return {f"{group}/cpu.cfs_quota_us": str(quota), f"{group}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, runtime.MAX_THREADS),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "900000 100000"}, 2),
        ("0::/pod:cri:1 2", {"pod:cri:1 2/cpu.max": "200000 100000"}, 2),
        ("1:cpu:/docker/a", version_1("cpu", 50000), 1),
        ("1:cpu:/", version_1("cpu", -1), runtime.MAX_THREADS),
        ("1:cpu,cpuacct:/a:b", version_1("cpu,cpuacct/a:b", 200000), 2),
        ("2:cpuset:/b\n1:cpu:/a\n0::/b", version_1("cpu/a", 400000) | version_1("cpu/b", 1), 4),
        ("", {}, runtime.MAX_THREADS),
    ],
)
def test_container_quota(membership, files, expected, tmp_path):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert runtime.cpu_quota(str(tmp_path), str(tmp_path / "membership")) == expected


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


def import_without(patterns, folder):
    source = Path(xo.__file__).parent
    shutil.copytree(source, folder / "xentops", ignore=shutil.ignore_patterns(*patterns))
    code = f"import sys; sys.path.insert(0, {str(folder)!r}); import xentops; xentops.show_config()"
    return run_python(code, check=False)


def test_importing_an_unbuilt_checkout_says_so(tmp_path):
    assert "no compiled kernels" in import_without(["*.so"], tmp_path).stderr


@pytest.mark.skipif(len(runtime.TARGETS) < 2, reason="needs two targets")
def test_a_build_without_the_best_target(tmp_path):
    best, second, *_ = runtime.TARGETS
    assert f"CPU target: {second} " in import_without([f"{best}_*"], tmp_path).stdout


def test_a_build_without_any_target_that_runs(tmp_path):
    missing = [f"{target}_*" for target in runtime.TARGETS]
    assert "built for none of this CPU's targets" in import_without(missing, tmp_path).stderr
