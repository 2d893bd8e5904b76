"""Builds the emulator, and gives the environment in which a process has it as its card."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
BUILD = ROOT / "build" / "emulator" / sys.implementation.cache_tag
DRIVER = BUILD / "libcuda.so.1"
JOBS = BUILD / "jobs"


def obstacle() -> str | None:
    """Why the emulator cannot be built here, if it cannot."""
    if sys.platform != "linux":
        return "the emulator needs Linux"
    missing = [tool for tool in ("make", "g++", "nvcc") if shutil.which(tool) is None]
    return f"the emulator needs {' and '.join(missing)} on PATH" if missing else None


def build() -> None:
    if reason := obstacle():
        raise SystemExit(reason)
    BUILD.mkdir(parents=True, exist_ok=True)
    jobs = len(os.sched_getaffinity(0))
    command = ["make", "--silent", f"--jobs={jobs}", "-C", HERE, f"BUILD={BUILD}", f"PYTHON={sys.executable}"]
    with FileLock(BUILD / "lock"):
        subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"MAKEFLAGS": ""})


def variables(card: str, caching_allocator: bool = False) -> dict[str, str]:
    """A Python that starts with these has the card, and so do its children."""
    search_path = [HERE / "startup", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return inherited | {
        "MLMFAST_EMULATED_CARD": card,
        "MLMFAST_EMULATED_CACHING": "1" if caching_allocator else "",
        "LD_PRELOAD": str(DRIVER),
        "TRITON_LIBCUDA_PATH": str(BUILD),
        "TRITON_CACHE_DIR": str(BUILD / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(BUILD / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(map(str, search_path)),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
