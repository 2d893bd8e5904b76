"""Python runs this at its start, wherever the emulator is on. Each library is adapted once something imports it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def adapt_torch(torch: ModuleType) -> None:
    from tests.emulator import card, torch_kernels

    card.install()
    torch_kernels.install()


def adapt_inductor(config: Any) -> None:
    """It still lowers the graph and checks our ops' strides, but calls torch's ops in place of its own kernels."""
    config.fallback_by_default = True
    # It then cannot see through a view, so these passes would drop or move a kernel that changes one in place.
    config.use_dce = config.allow_buffer_reuse = config.reorder_for_peak_memory = False


def adapt_tritons_compiler(compiler: ModuleType) -> None:
    """A driver loads PTX as well as machine code, so the last stage, ptxas, is left out. Such a binary has its own key
    in Triton's cache. benchmarks/machine_code.py compiles under a driver of its own, and still gets machine code.
    """
    backend = compiler.CUDABackend
    assemble, cache_key = backend.make_cubin, backend.hash

    def is_for_the_emulator() -> bool:
        from triton.backends.nvidia.driver import CudaDriver
        from triton.runtime import driver

        return isinstance(driver.active, CudaDriver)

    def make_cubin(self: Any, ptx: str, *options: Any) -> bytes:
        return ptx.encode() if is_for_the_emulator() else assemble(self, ptx, *options)

    backend.make_cubin = make_cubin
    backend.hash = lambda self: cache_key(self) + ("-ptx" if is_for_the_emulator() else "")


def adapt_native_module(installed: ModuleType) -> None:
    from tests.emulator.environment import JOBS

    rebuilt = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_native", JOBS / "_native.so"))
    rebuilt.__spec__.loader.exec_module(rebuilt)
    for name in ("with_cuda", "device_obstacle", "check_layout", "sample", "pack"):
        setattr(installed, name, getattr(rebuilt, name))


class AfterImport:
    """A finder that leaves the finding to the others, and calls a function when the module has run."""

    def __init__(self, adapters: dict[str, Callable[[ModuleType], None]]) -> None:
        self.adapters = adapters

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name not in self.adapters:
            return None
        specs = (finder.find_spec(name, *where) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None:
            run_module = spec.loader.exec_module

            def run_and_adapt(module: ModuleType) -> None:
                run_module(module)
                self.adapters[name](module)

            spec.loader.exec_module = run_and_adapt
        return spec


sys.meta_path.insert(
    0,
    AfterImport(
        {
            "torch": adapt_torch,
            "torch._inductor.config": adapt_inductor,
            "triton.backends.nvidia.compiler": adapt_tritons_compiler,
            "mlmfast.kernels._native": adapt_native_module,
        }
    ),
)
