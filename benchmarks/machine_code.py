"""Compiles launches for a card that need not be present, and reads their machine code.

python -m benchmarks.machine_code [--architecture sm_90] [--model modernbert | --entries REGEX] [--json]
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.configs import config_of
from benchmarks.step_counts import Launch, count_step, recorded_launches
from benchmarks.workloads import workload
from mlmfast.kernels.triton_backend import launch

SHARED_MEMORY_LIMITS = {"sm_80": 166_912, "sm_86": 101_376, "sm_90": 232_448, "sm_100": 232_448}
_KERNEL_OF_ENTRY = {"table_gradients": "sum_runs", "pre_norm_backward": "norm_backward"}
_MATRIX_INSTRUCTIONS = ("UTCHMMA", "HGMMA", "HMMA")  # tcgen05 from sm_100 on, sm_90's wgmma, and sm_80's mma
_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+\s+)?(\S+)(.*?);", re.MULTILINE)


@dataclass(frozen=True)
class MachineCode:
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: int
    loop_instructions: int  # in the longest loop; 0 without one
    matrix_instruction: str  # one of `_MATRIX_INSTRUCTIONS`, or ""
    is_serialised: bool  # whether ptxas made each HGMMA wait for the one before it
    widest_load: int  # in bits, from global memory
    widest_store: int
    bytes_moved: int


class _AbsentCard:
    """A Triton driver that compiles for a real card, and hands each launch to `receive` in place of that card."""

    def __init__(self, capability: int, receive: Callable[..., None]) -> None:
        self.capability, self.receive, self.utils = capability, receive, self

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return self.receive

    def load_binary(self, name: str, binary: bytes, shared_bytes: int, device: int) -> tuple[Any, ...]:
        return name, hash(binary), 0, 0, 1024  # module, function, registers, spills, most threads

    def unload_module(self, module: Any) -> None:
        pass

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": SHARED_MEMORY_LIMITS[f"sm_{self.capability}"]}

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return self.capability  # Triton caches by device, so each target needs a number of its own.

    def get_current_stream(self, device: int) -> int:
        return 0


def tables_of(architecture: str) -> AbstractContextManager[Any]:
    return patch.object(launch, "architecture", lambda device: architecture)


def absent_card(capability: int, receive: Callable[..., None] = lambda *args: None) -> AbstractContextManager[Any]:
    return patch.object(triton.runtime.driver, "_active", _AbsentCard(capability, receive))


def compile_launch(own: Launch, architecture: str) -> Any:
    """The specialisation that this launch would get on a card."""
    capability = int(architecture.removeprefix("sm_"))
    with absent_card(capability):
        compiled = own.kernel.run(*own.args, grid=(1,), warmup=True, **own.constants, **launch.compiler_options())
    if compiled.metadata.target.arch != capability:
        raise RuntimeError(f"{own.name} was compiled for sm_{compiled.metadata.target.arch}, not {architecture}")
    return compiled


def disassemble(compiled: Any) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", cubin.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _is_serialised(ptx: str, instructions: list[tuple[str, str, str]]) -> bool:
    """What ptxas's C75xx warnings announce, read from the result, since Triton keeps no log.

    Only the last HGMMA of a group signals the scoreboard `gsb0`. Where ptxas gives up on the groups, every one does.
    """
    has_groups = ptx.count("wgmma.mma_async") > ptx.count("wgmma.commit_group")
    return has_groups and all("gsb0" in operands for _, opcode, operands in instructions if opcode.startswith("HGMMA"))


def read(own: Launch, compiled: Any) -> MachineCode:
    listing = disassemble(compiled)
    usage = {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", listing)}
    instructions = [line for line in _INSTRUCTION.findall(listing) if line[1] != "NOP"]
    jumps = [(int(at, 16), rest) for at, opcode, rest in instructions if opcode.startswith("BRA")]
    loops = [(at - int(rest.split()[-1], 16)) // 16 for at, rest in jumps]
    opcodes = {opcode for _, opcode, _ in instructions}
    kinds = {opcode.split(".")[0] for opcode in opcodes}

    def widest(kind: str) -> int:
        widths = (re.search(r"\.[US]?(8|16|64|128)\b", opcode) for opcode in opcodes if re.match(kind, opcode))
        return max((int(width[1]) if width else 32 for width in widths), default=0)

    return MachineCode(
        name=own.name,
        registers=usage["REG"],
        spilled_bytes=usage["STACK"],
        shared_bytes=compiled.metadata.shared,
        instructions=len(instructions),
        loop_instructions=max(loops, default=0),
        matrix_instruction=next((kind for kind in _MATRIX_INSTRUCTIONS if kind in kinds), ""),
        is_serialised=_is_serialised(compiled.asm["ptx"], instructions),
        widest_load=widest(r"LDG(STS)?\."),
        widest_store=widest(r"STG\."),
        bytes_moved=own.bytes_moved,
    )


def read_all(launches: Iterable[Launch], architecture: str) -> list[MachineCode]:
    """One entry for each distinct binary, described by the largest launch that uses it."""
    distinct = {}
    for own in sorted(launches, key=lambda own: (own.name, -own.bytes_moved)):
        compiled = compile_launch(own, architecture)
        distinct.setdefault(compiled.hash, (own, compiled))
    return [read(*pair) for pair in distinct.values()]


def step_machine_code(architecture: str, model: str) -> list[MachineCode]:
    """Of every launch of a step in bf16."""
    with tables_of(architecture):
        return read_all(count_step(config_of(model)).triton_launches, architecture)


def entry_machine_code(architecture: str, entry: str, sharing: int = 1) -> MachineCode:
    """Of the launch that one entry of the tables governs."""
    kernel = _KERNEL_OF_ENTRY.get(entry, entry.split("/")[0])
    with tables_of(architecture), recorded_launches() as launches:
        workload(entry, torch.device("meta"), sharing=sharing)()
    (code,) = read_all([found for found in launches if found.name == kernel], architecture)
    return code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", choices=SHARED_MEMORY_LIMITS, default="sm_90")
    parser.add_argument("--model", default="base", help="as for the benchmarks")
    parser.add_argument("--entries", help="in place of a step, the entries of the launch table that match this")
    parser.add_argument("--sharing", type=int, default=1, help="for those, the query heads for each key head")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.entries is None:
        kernels = step_machine_code(options.architecture, options.model)
    else:
        entries = [entry for entry in launch.table(options.architecture) if re.search(options.entries, entry)]
        kernels = [entry_machine_code(options.architecture, entry, options.sharing) for entry in entries]
    if options.json:
        print(json.dumps([asdict(kernel) for kernel in kernels]))
        return
    print(
        "| Kernel | Registers | Spilled bytes | Shared bytes | Instructions | In the main loop | MB moved | Products |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|---|")
    for own in kernels:
        cells = (own.registers, own.spilled_bytes, own.shared_bytes, own.instructions, own.loop_instructions or "")
        products = f"{own.matrix_instruction}, serialised" if own.is_serialised else own.matrix_instruction
        print(f"| `{own.name}` | {' | '.join(map(str, cells))} | {own.bytes_moved / 1e6:.0f} | {products} |")


if __name__ == "__main__":
    main()
