"""Adds the cpu vendor's native library and dlpatch.pth to the build. Everything else is in pyproject.toml."""

import runpy
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

VENDOR = Path("dlpatch/vendors/cpu")
compiler = runpy.run_path(str(VENDOR / "compiler.py"))


class BuildKernels(build_ext):
    """Without a working compiler the installation goes on, and the reference ops run."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_suffix(".so"))

    def run(self) -> None:
        # Built beside the sources, so that installing a checkout again does not compile it again.
        library = VENDOR / compiler["LIBRARY_NAME"]
        try:
            compiler["build"](library)
        except compiler["BuildFailed"] as error:
            print(f"warning: dlpatch is installed without its cpu kernels: {error}", file=sys.stderr)
            self.extensions = []
            return
        if not self.inplace:
            target = Path(self.build_lib, library)
            target.parent.mkdir(parents=True, exist_ok=True)
            self.copy_file(str(library), str(target))


class BuildWithPathFile(build_py):
    """Python reads a .pth file only at the top of site-packages, where package data cannot go."""

    def run(self) -> None:
        # Sources left by an earlier build would change the fingerprint that the library must match.
        shutil.rmtree(Path(self.build_lib, VENDOR, "native"), ignore_errors=True)
        super().run()
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file("_dlpatch_entry/site/dlpatch.pth", str(Path(top, "dlpatch.pth")))


class AnyPythonWheel(bdist_wheel):
    """The library is loaded by ctypes, so one wheel serves every Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("dlpatch.vendors.cpu._kernels", sources=[], optional=True)],
    cmdclass={"build_ext": BuildKernels, "build_py": BuildWithPathFile, "bdist_wheel": AnyPythonWheel},
)
