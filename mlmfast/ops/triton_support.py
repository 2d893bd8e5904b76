"""Whether Triton can run our kernels on a device, and if not, why."""

import functools
import os
import shutil
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

from mlmfast.errors import first_line


@functools.cache
def triton_obstacle(device: torch.device) -> str | None:
    """Why Triton cannot run here, in words that follow "because". None if it can."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({first_line(error)})"
    if device.type != "cuda" or triton.knobs.runtime.interpret:
        return None  # Nothing is built or launched.
    return _toolchain_obstacle() or _assembler_obstacle(device) or _driver_obstacle()


def _toolchain_obstacle() -> str | None:
    """Triton compiles its launchers from C as it runs. This looks for its tools where `triton.runtime.build` does."""
    from triton import knobs

    if knobs.build.impl is not None:
        return None  # The program builds them in a way of its own.
    named = os.environ.get("CC")
    if named is not None and shutil.which(named) is None:
        return f"Triton needs a C compiler, and CC is {named!r}, which is not a program"
    if named is None and shutil.which("gcc") is None and shutil.which("clang") is None:
        return "Triton needs a C compiler, and there is none (install gcc or clang, or set CC)"
    headers = _python_headers()
    searched_by_compiler = [
        folder for name in ("CPATH", "C_INCLUDE_PATH") for folder in os.environ.get(name, "").split(os.pathsep)
    ]
    folders = [headers, *knobs.build.backend_dirs, *searched_by_compiler]
    if not any(Path(folder, "Python.h").is_file() for folder in folders if folder):
        return f"Triton needs Python.h, which is not in {headers} (install Python's headers, such as python3-dev)"
    return None


def _python_headers() -> str:
    """Debian's own scheme names a folder under /usr/local, which does not hold them."""
    scheme = sysconfig.get_default_scheme()
    return sysconfig.get_paths("posix_prefix" if scheme == "posix_local" else scheme)["include"]


def _assembler_obstacle(device: torch.device) -> str | None:
    """Triton brings its own ptxas, which may be older than the card: Triton 3.6's does not know sm_110."""
    import triton

    major, minor = torch.cuda.get_device_capability(device)
    if major < 10:
        return None
    card = f"sm_{major}{minor}"
    command = [triton.knobs.nvidia.ptxas_blackwell.path, "--help"]
    if card in subprocess.run(command, capture_output=True, text=True).stdout:
        return None
    return f"the ptxas of Triton {triton.__version__} does not know {card} (upgrade torch and Triton)"


def _driver_obstacle() -> str | None:
    """Builds and loads what a first launch would. A compiler without libc's headers, or a read-only cache, fails it."""
    from triton.runtime import driver

    try:
        driver.active.get_current_device()
    except subprocess.CalledProcessError as error:  # The compiler has printed why.
        return f"Triton could not build its launcher ({error.cmd[0]} ended with status {error.returncode})"
    except Exception as error:  # It fails in many classes, of which AssertionError is one.
        return f"Triton could not build its launcher ({type(error).__name__}: {first_line(error)})"
    return None
