"""Facts about the processor that this process runs on."""

import functools
import platform
from pathlib import Path

import torch

_CPU_INFO = Path("/proc/cpuinfo")
# The instructions that multiply bf16 numbers: AVX-512's, AMX's and Arm's. torch and Linux give them the same names.
_BF16_PRODUCTS = ("avx512_bf16", "amx_bf16", "bf16")
# The fields of /proc/cpuinfo that number a design, on x86 and then on Arm, and what to call each.
_DESIGN_NUMBERS = {"cpu family": "family", "model": "model", "CPU implementer": "implementer", "CPU part": "part"}


@functools.cache
def has_bf16_products() -> bool:
    """Whether the processor itself multiplies in bf16, and this torch has the library that makes it do so."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    return _has_any(_BF16_PRODUCTS)  # The test above also passes on plain AVX-512, where oneDNN only emulates bf16.


@functools.cache
def has_bf16_matrix_unit() -> bool:
    """Whether torch multiplies in bf16 with instructions that our own product does not use: AMX's, or Arm's."""
    return has_bf16_products() and _has_any(_BF16_PRODUCTS[1:])


def _has_any(instructions: tuple[str, ...]) -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        capabilities = torch.cpu.get_capabilities()
        return any(capabilities.get(name) for name in instructions)
    facts = _cpu_info()
    flags = facts.get("flags", facts.get("Features", "")).split()
    return any(name in flags for name in instructions)


@functools.cache
def processor_name() -> str:
    """Such as "AMD EPYC (family 25, model 1)". In a virtual machine, only the numbers tell generations apart."""
    facts = _cpu_info()
    name = " ".join(facts.get("model name", "").split()) or platform.processor() or platform.machine()
    numbers = [f"{label} {facts[field]}" for field, label in _DESIGN_NUMBERS.items() if field in facts]
    return f"{name} ({', '.join(numbers)})" if numbers else name


def _cpu_info() -> dict[str, str]:
    """What Linux says of the first core. Elsewhere, nothing."""
    if not _CPU_INFO.exists():
        return {}
    first_core = _CPU_INFO.read_text().partition("\n\n")[0]
    lines = (line.partition(":") for line in first_core.splitlines())
    return {field.strip(): value.strip() for field, _, value in lines}
