"""Build the one kernel source once per CPU target and precision.

XENTOPS_OPENMP=0 builds without OpenMP. XENTOPS_TARGETS=avx2,baseline builds only those targets,
for quicker work on the kernels.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
TARGETS = {"baseline": []}
if sysconfig.get_platform().endswith("x86_64"):
    TARGETS["avx2"] = AVX2
    TARGETS["avx512"] = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
PRECISIONS = {"float32": "float", "float64": "double"}

# -fno-wrapv undoes Python's own flag, which keeps loops from being vectorised.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-wrapv", "-fno-trapping-math"]
FLAGS += ["-fno-strict-aliasing", "-fvisibility=hidden"]
FLAGS += ["-Wno-uninitialized"]  # GCC 12 warns about its own AVX-512 header
FLAGS += os.environ.get("XENTOPS_FLAGS", "").split()
SANITIZED = any(flag.startswith("-fsanitize") for flag in FLAGS)
DIRECTIVES = {"boundscheck": False, "wraparound": False, "cdivision": True, "language_level": 3}
GENERATED = Path("build", "cython")
HEADERS = [str(path) for path in Path("xentops/kernels").glob("*.h")]
OWN_LIBGOMP = "libgomp-xentops.so"


def extension(name, source, flags=()):
    return Extension(
        name,
        [str(source)],
        language="c++",
        include_dirs=["xentops/kernels", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=[*FLAGS, *flags],
        depends=HEADERS,
    )


def kernel_build(kernels, target, precision):
    """Wrap the generated C++ so that it compiles to a module of its own."""
    name = f"{target}_{precision}"
    wrapper = GENERATED / f"{name}.cpp"
    text = (
        f"#define XO_REAL {PRECISIONS[precision]}\n"
        f"#define PyInit__kernels PyInit_{name}\n"
        # Row primitives pick their formula by a constant argument, so they must be inlined.
        "#define CYTHON_INLINE inline __attribute__((always_inline))\n"
        '#include "xentops/_kernels.cpp"\n'
    )
    if not wrapper.exists() or wrapper.read_text() != text:
        wrapper.write_text(text)
    build = extension(f"xentops._compiled.{name}", wrapper, TARGETS[target])
    build.depends = [*HEADERS, *kernels.sources]
    return build


def extensions():
    names = "_threads", "_bindings", "_kernels"
    *plain, kernels = cythonize(
        [extension(f"xentops.{name}", f"xentops/{name}.pyx") for name in names],
        build_dir=str(GENERATED),
        compiler_directives=DIRECTIVES,
    )
    targets = os.environ.get("XENTOPS_TARGETS", ",".join(TARGETS)).split(",")
    return [*plain, *(kernel_build(kernels, t, p) for t in targets for p in PRECISIONS)]


class BuildKernels(build_ext):
    def finalize_options(self):
        super().finalize_options()
        self.parallel = self.parallel or True

    def build_extensions(self):
        threads = self.extensions[0]
        if os.environ.get("XENTOPS_OPENMP") == "0" or not self.has_openmp():
            print("xentops: building without OpenMP; kernels will use one thread", file=sys.stderr)
        else:
            threads.extra_compile_args.append("-fopenmp")
            self.link_openmp(threads)
        if self.is_gcc() and not SANITIZED:
            for kernels in self.extensions[1:]:  # interleave the exps of an unrolled loop
                kernels.extra_compile_args += ["-fschedule-insns", "-fsched-pressure"]
        super().build_extensions()

    def ask_compiler(self, flag):
        return subprocess.check_output([*self.compiler.compiler_cxx, flag], text=True).strip()

    def is_gcc(self):
        return "clang" not in self.ask_compiler("--version")

    def has_openmp(self):
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text("#include <omp.h>\nint main() { return omp_get_max_threads(); }\n")
            flags = {"output_dir": folder, "extra_postargs": ["-fopenmp"]}
            try:
                objects = self.compiler.compile([str(source)], **flags)
                self.compiler.link_executable(objects, "probe", target_lang="c++", **flags)
            except (CompileError, LinkError):
                return False
        return True

    def link_openmp(self, threads):
        """Give a GCC build a runtime of its own; see _openmp.py."""
        original = Path(self.ask_compiler("-print-file-name=libgomp.so.1"))
        if not self.is_gcc() or not original.is_absolute():
            threads.extra_link_args = ["-fopenmp"]
            return
        # libgomp.a is not position-independent, so it takes a copy of the shared library. Under
        # its usual name, that would stand in for PyTorch's: rename it as auditwheel does.
        tools = {"PATH": os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])}
        for root in [self.build_lib, "."] if self.copies_to_source else [self.build_lib]:
            copy = Path(root, "xentops", "_compiled", OWN_LIBGOMP)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.unlink(missing_ok=True)  # a running process may have it mapped
            shutil.copyfile(original, copy)
            subprocess.check_call(
                ["patchelf", "--set-soname", OWN_LIBGOMP, copy], env=os.environ | tools
            )
        threads.sources.append("xentops/_own_openmp.cpp")
        threads.define_macros.append(("XO_OWN_LIBGOMP", f'"{OWN_LIBGOMP}"'))
        threads.extra_link_args = ["-Wl,--no-as-needed", str(copy), "-ldl", "-pthread"]
        threads.extra_link_args += ["-Wl,-rpath,$ORIGIN/_compiled"]

    def run(self):
        self.copies_to_source = self.inplace  # setuptools clears the flag while it builds
        super().run()


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildKernels})
