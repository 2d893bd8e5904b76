"""Builds the native module with CMake and ninja. The rest of the packaging is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

if sys.platform == "win32":
    raise SystemExit("mlmfast does not build on Windows itself. Install it under WSL, the Windows Subsystem for Linux.")


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "MLMFAST_CUDA": os.environ.get("MLMFAST_CUDA", "AUTO"),
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        # --fresh: a cached configuration would name the tools of an earlier, deleted build environment.
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", str(Path(__file__).parent), "-B", self.build_temp]
        subprocess.run(configure + [f"-D{name}={value}" for name, value in options.items()], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(ext_modules=[Extension("mlmfast.kernels._native", sources=[])], cmdclass={"build_ext": CMakeBuild})
