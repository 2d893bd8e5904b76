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


def adapt_tritons_compiler(compiler: ModuleType) -> None:
    """A driver loads PTX as well as machine code. So the last stage, ptxas, is left out."""
    compiler.CUDABackend.make_cubin = lambda backend, ptx, *options: ptx.encode()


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
            "triton.backends.nvidia.compiler": adapt_tritons_compiler,
            "mlmfast.kernels._native": adapt_native_module,
        }
    ),
)
