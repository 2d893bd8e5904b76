"""Letting a forked process compute.

GCC's OpenMP keeps its pool of threads across a fork, though the threads are gone, and the child then waits for them for
ever. Loading a model is enough to start that pool. So it is ended before each fork, and both processes start a new one.
"""

import ctypes
import os

import torch

_PAUSE_SOFT = 1  # `omp_pause_soft`, which keeps the settings


def survive_forks() -> None:
    library = ctypes.CDLL(torch._C.__file__)
    pause = getattr(library, "omp_pause_resource_all", None)
    if not hasattr(library, "GOMP_parallel") or hasattr(library, "__kmpc_fork_call"):
        return  # There is no pool, or it is LLVM's or Intel's, which do this themselves.
    if pause is None:  # before GCC 9
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    else:
        os.register_at_fork(before=lambda: pause(_PAUSE_SOFT))
