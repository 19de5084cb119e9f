"""Build the kernels' one source once per CPU target and precision.

XENTOPS_OPENMP=0 builds without OpenMP. XENTOPS_TARGETS=avx2,baseline builds only those targets,
for quicker work on the kernels.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from graphlib import TopologicalSorter
from pathlib import Path

import numpy
from Cython.Build import cythonize
from Cython.Build.Dependencies import create_dependency_tree
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError
from setuptools.modified import newer_group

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
DIRECTIVES["binding"] = False  # plain built-in functions are quicker to compile and to import
GENERATED = Path("build", "cython")
KERNELS = Path("xentops/kernels")
HEADERS = sorted(KERNELS.rglob("*.h"))
OWN_LIBGOMP = "libgomp-xentops.so"


def extension(name, sources, flags=()):
    return Extension(
        name,
        [str(source) for source in sources],
        language="c++",
        include_dirs=[*sorted({str(path.parent) for path in HEADERS}), numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=[*FLAGS, *flags],
        depends=[str(path) for path in HEADERS],
    )


def translate(sources):
    """Run Cython, and return an extension for each source."""
    modules = [extension(".".join(path.with_suffix("").parts), [path]) for path in sources]
    return cythonize(modules, build_dir=str(GENERATED), compiler_directives=DIRECTIVES)


def in_import_order(sources):
    needs = create_dependency_tree().all_dependencies
    order = TopologicalSorter()
    for source in sources:
        cimported = {Path(os.path.relpath(path)).with_suffix(".pyx") for path in needs(str(source))}
        order.add(source, *sorted(cimported.intersection(sources) - {source}))
    return order.static_order()


def kernel_build(front, modules, target, precision):
    """Link `front`, which is _kernels.pyx, and the modules into one library of another name."""
    name = f"{target}_{precision}"
    wrapper = GENERATED / f"{name}.cpp"
    text = (
        f"#define PyInit__kernels PyInit_{name}\n"
        f'#define XO_MODULES "{" ".join(module.name for module in modules)}"\n'
        f'#include "{Path(front.sources[0]).relative_to(GENERATED)}"\n'
    )
    if not wrapper.exists() or wrapper.read_text() != text:
        wrapper.write_text(text)
    sources = [wrapper, *(module.sources[0] for module in modules)]
    build = extension(f"xentops._compiled.{name}", sources, TARGETS[target])
    build.depends += front.sources
    build.define_macros += [
        ("XO_REAL", PRECISIONS[precision]),
        # The loops pick their formula by a constant argument, so they must be inlined.
        ("CYTHON_INLINE", "inline __attribute__((always_inline))"),
    ]
    return build


def extensions():
    """Return the modules that are built once, and then the builds of the kernels."""
    sources = sorted(Path("xentops").rglob("*.pyx"))
    plain = translate(path for path in sources if KERNELS not in path.parents)
    [front] = [module for module in plain if module.name == "xentops._kernels"]
    plain.remove(front)
    modules = translate(in_import_order([path for path in sources if KERNELS in path.parents]))
    targets = os.environ.get("XENTOPS_TARGETS", ",".join(TARGETS)).split(",")
    return plain + [kernel_build(front, modules, t, p) for t in targets for p in PRECISIONS]


def is_kernel_build(module):
    return module.name.startswith("xentops._compiled.")


class BuildKernels(build_ext):
    def finalize_options(self):
        super().finalize_options()
        self.parallel = self.parallel or True

    def build_extensions(self):
        [threads] = [module for module in self.extensions if module.name.endswith(".threads")]
        if os.environ.get("XENTOPS_OPENMP") == "0" or not self.has_openmp():
            print("xentops: building without OpenMP; kernels will use one thread", file=sys.stderr)
        else:
            threads.extra_compile_args.append("-fopenmp")
            self.link_openmp(threads)
        if self.is_gcc() and not SANITIZED:
            for kernels in filter(is_kernel_build, self.extensions):
                # These interleave the exps of an unrolled loop.
                kernels.extra_compile_args += ["-fschedule-insns", "-fsched-pressure"]
        super().build_extensions()

    def build_extension(self, module):
        """Give each build of the kernels its own objects, and compile only the outdated ones."""
        if not is_kernel_build(module):
            return super().build_extension(module)
        folder = Path(self.build_temp, module.name)
        options = {"macros": module.define_macros, "include_dirs": module.include_dirs}
        options |= {"output_dir": str(folder), "extra_postargs": module.extra_compile_args}
        objects = self.compiler.object_filenames(module.sources, output_dir=str(folder))
        for source, target in zip(module.sources, objects, strict=True):
            if self.force or newer_group([source, *module.depends, __file__], target):
                self.compiler.compile([source], **options)
        library = self.get_ext_fullpath(module.name)
        self.compiler.link_shared_object(objects, library, target_lang="c++")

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
        """Give a GCC build a runtime of its own; see openmp.py."""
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
        threads.sources.append("xentops/runtime/own_openmp.cpp")
        threads.define_macros.append(("XO_OWN_LIBGOMP", f'"{OWN_LIBGOMP}"'))
        threads.extra_link_args = ["-Wl,--no-as-needed", str(copy), "-ldl", "-pthread"]
        threads.extra_link_args += ["-Wl,-rpath,$ORIGIN/../_compiled"]

    def run(self):
        self.copies_to_source = self.inplace  # setuptools clears the flag while it builds
        super().run()


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildKernels})
