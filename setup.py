"""Builds bconv._cpu with ninja. It needs no torch, so one build serves every torch version."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import nanobind
from ninja import ninja_syntax
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

CSRC = Path("csrc")
COMPILER = f"{os.environ.get('CXX', 'c++')} {os.environ.get('CXXFLAGS', '')}"
PYTHON_HEADERS = f'-I"{sysconfig.get_path("include")}"'
COMMON_FLAGS = "-std=c++20 -fPIC -fvisibility=hidden -fno-strict-aliasing -pthread -DNDEBUG"
VECTOR_FLAGS = "-O2 -ffp-contract=fast -fno-tree-vectorize -Wall -Wextra -Wno-psabi"

CANNOT_BUILD = """
bconv's CPU kernels could not be built; see the compiler's messages above.
To install without them, and run at plain PyTorch's speed on the CPU, set BCONV_SKIP_CPU_KERNELS=1.
"""


def compiler_macros() -> set[str]:
    """The predefined macros, which tell the compiler and its target.

    There are none if the compiler is missing, is too old or lacks Python's headers.
    """
    probe = subprocess.run(
        f"{COMPILER} {COMMON_FLAGS} {PYTHON_HEADERS} -dM -E -x c++ -",
        input="#include <Python.h>\n#include <dlfcn.h>\n#include <concepts>\n",
        shell=True,
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if probe.returncode:
        print("No usable C++20 compiler: bconv is built without its CPU kernels.", file=sys.stderr)
        return set()
    return set(re.findall(r"^#define (\w+)", probe.stdout, re.MULTILINE))


MACROS = set() if os.environ.get("BCONV_SKIP_CPU_KERNELS") else compiler_macros()


def instruction_sets() -> dict[str, str]:
    """The flags of each instruction set for which csrc/vector is compiled."""
    # The baseline comes first: where objects share an inline function, the linker keeps the first.
    flags = {"baseline": ""}
    if "__x86_64__" in MACROS:
        # GCC's last reordering of instructions slows the transforms, by up to a tenth of a layer.
        flags["avx2"] = "-mavx2 -mfma" + ("" if "__clang__" in MACROS else " -fno-schedule-insns2")
        flags["avx512"] = "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma"
    return flags


def compile_jobs() -> list[tuple[Path, str, str]]:
    """Each object file's source, name and flags."""
    nanobind_root = Path(nanobind.include_dir()).parent
    includes = [f'-I"{nanobind_root / path}"' for path in ("include", "ext/robin_map/include")]
    binding_flags = " ".join(["-O2 -DNB_COMPACT_ASSERTIONS", PYTHON_HEADERS, *includes])
    host_sources = [nanobind_root / "src/nb_combined.cpp", *sorted(CSRC.glob("*.cpp"))]
    # An OpenMP pragma would be ignored, and its loop run by every thread. See csrc/threads.h.
    pragmas = "source-uses-openmp" if "__clang__" in MACROS else "unknown-pragmas"
    return [(source, source.stem, binding_flags) for source in host_sources] + [
        (
            source,
            f"{isa}/{source.stem}",
            f"{VECTOR_FLAGS} -Werror={pragmas} {flags} -DBCONV_ISA={isa}",
        )
        for isa, flags in instruction_sets().items()
        for source in sorted(CSRC.glob("vector/*.cpp"))
    ]


def write_ninja_file(folder: Path, library: str) -> None:
    with (folder / "build.ninja").open("w") as file:
        ninja = ninja_syntax.Writer(file)
        ninja.variable("cxx", COMPILER)
        compile_command = f"$cxx {COMMON_FLAGS} $flags -MMD -MF $out.d -c $in -o $out"
        ninja.rule("compile", compile_command, "compile $out", depfile="$out.d", deps="gcc")
        # Python's own functions come from the interpreter that loads the library.
        linking = "-undefined dynamic_lookup" if "__APPLE__" in MACROS else "-pthread -ldl"
        ninja.rule("link", f"$cxx -shared $in {linking} -o $out", "link $out")
        jobs = compile_jobs()
        for source, name, flags in jobs:
            ninja.build(f"{name}.o", "compile", str(source.resolve()), variables={"flags": flags})
        ninja.build(library, "link", [f"{name}.o" for _, name, _ in jobs])


class NinjaBuild(build_ext):
    """Builds with ninja, since setuptools cannot compile a source once per instruction set."""

    def build_extension(self, ext: Extension) -> None:
        folder, target = Path(self.build_temp), Path(self.get_ext_fullpath(ext.name))
        folder.mkdir(parents=True, exist_ok=True)
        write_ninja_file(folder, target.name)
        # Through Python, since an environment that is not activated has no ninja on PATH.
        command = [sys.executable, "-m", "ninja", "-C", str(folder)]
        if jobs := os.environ.get("MAX_JOBS"):  # as for torch's own extensions
            command += ["-j", jobs]
        if subprocess.run(command, check=False).returncode:
            raise SystemExit(CANNOT_BUILD)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / target.name, target)


setup(
    packages=find_packages(include=["bconv", "bconv.*"]) + find_packages("kernels"),
    package_dir={"bconv_kernels": "kernels/bconv_kernels"},
    package_data={"": ["py.typed", "*.pyi", "*.html", "*.css", "*.js", "*.json", "*.safetensors"]},
    ext_modules=[Extension("bconv._cpu", [])] if MACROS else [],
    cmdclass={"build_ext": NinjaBuild},
)
