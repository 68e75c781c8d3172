"""Drives CMakeLists.txt through ninja. The build needs a C++17 compiler, and no torch."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        modules = [Path(self.get_ext_fullpath(ext.name)).resolve() for ext in self.extensions]
        for module in modules:  # an optional one may be left from an earlier build
            module.unlink(missing_ok=True)
        # A fresh folder each time: a cache would remember an earlier build environment's paths.
        with tempfile.TemporaryDirectory() as folder:
            options = [
                "-GNinja",
                f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={modules[0].parent}",
                f"-DPython_EXECUTABLE={sys.executable}",
                f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            ]
            subprocess.run(["cmake", "-S", str(ROOT), "-B", folder, *options], check=True)
            subprocess.run(["cmake", "--build", folder], check=True)


setup(
    packages=find_packages(include=["gsl_kernels*"]) + find_packages("python"),
    package_dir={"gsl_models": "python/gsl_models"},
    package_data={"": ["py.typed", "*.toml"]},
    # Outside the package, so that they are found even when a checkout shadows the installed copy.
    ext_modules=[
        Extension("_gsl_kernels", sources=[]),
        Extension("_gsl_kernels_cuda", sources=[], optional=True),
    ],
    cmdclass={"build_ext": CMakeBuild},
)
