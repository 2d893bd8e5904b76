"""Ending the pool of threads that GCC's OpenMP keeps for each thread that has computed. Loading a model starts one."""

import ctypes
import os

import torch

_PAUSE_SOFT = 1  # `omp_pause_soft`, which keeps the settings
_library = ctypes.CDLL(torch._C.__file__)
# Otherwise there is no pool, or it is LLVM's or Intel's, which need none of this.
_IS_GCCS = hasattr(_library, "GOMP_parallel") and not hasattr(_library, "__kmpc_fork_call")
_pause = getattr(_library, "omp_pause_resource_all", None) if _IS_GCCS else None  # from GCC 9 on


def end_own_pool() -> None:
    """For a thread that leaves the computing to another. It gets a new pool if it computes again.

    While all pools together have more threads than there are cores, each sleeps between two kernels and must be woken.
    """
    if _pause is not None:
        _pause(_PAUSE_SOFT)


def survive_forks() -> None:
    """A pool outlives a fork, though its threads are gone, and the child would wait for them for ever."""
    if _pause is not None:
        os.register_at_fork(before=end_own_pool)
    elif _IS_GCCS:
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
