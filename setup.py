"""What pyproject.toml cannot say: four folders as one package, and a library per C file."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

FOLDERS = {
    "qcompiler": "qcompiler",
    "qcompiler.dialects": "dialects",
    "qcompiler.passes": "passes",
    "qcompiler.runtime": "runtime",
}
# Fused multiply-adds would change the last bit of results that must equal LiteRT's.
C_FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fwrapv", "-pthread"]


def library(package: str, folder: str, source: Path) -> Extension:
    """Describe a plain C library, loaded through ctypes. Without a compiler it is left out."""
    name = ".".join([package, *source.parent.relative_to(folder).parts, f"_{source.stem}"])
    return Extension(
        name,
        [source.as_posix()],
        depends=sorted(header.as_posix() for header in source.parent.glob("*.h")),
        extra_compile_args=C_FLAGS,
        extra_link_args=["-pthread"],
        libraries=["m"],
        optional=not os.environ.get("CIBUILDWHEEL"),  # A wheel for others must have them all.
    )


class BuildWithClang(build_ext):
    """On Windows: MSVC takes no GNU C, and GCC misaligns AVX registers on the stack.

    Clang for MinGW has pthreads, and exports every function.
    """

    def build_extension(self, extension: Extension) -> None:
        if not (clang := shutil.which(os.environ.get("CC", "clang"))):
            raise CompileError("there is no clang on PATH: install llvm-mingw")
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        command = [clang, *C_FLAGS, "-shared", "-static", *extension.sources, "-o", output]
        if subprocess.run(command).returncode:
            raise CompileError(f"{clang} failed: it must be a clang for MinGW, such as llvm-mingw")


setup(
    package_dir=FOLDERS,
    packages=[
        name
        for package, folder in FOLDERS.items()
        for name in [package, *(f"{package}.{inner}" for inner in find_packages(folder))]
    ],
    package_data={"": ["py.typed", "**/*.toml", "*.css", "*.js", "*.html", "*.template"]},
    ext_modules=[
        library(package, folder, source)
        for package, folder in FOLDERS.items()
        for source in sorted(Path(folder).glob("**/native/*.c"))
    ],
    cmdclass={"build_ext": BuildWithClang} if sys.platform == "win32" else {},
    options={"build_ext": {"parallel": 2}},
)
