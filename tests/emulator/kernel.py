"""One kernel, from its PTX to the arrays that the executor runs."""

import ctypes
from itertools import accumulate

from tests.emulator import native, ptx
from tests.emulator.decoder import SCRATCH, Step, decode

_UNWRITTEN = 0xFFFF_FFFF  # NaN as a float


class Registers:
    """Gives each name its slot. A constant or a symbol gets a register of 64 bits that nobody writes."""

    def __init__(self, entry: ptx.Entry, symbols: dict[str, int]) -> None:
        self._entry, self._symbols = entry, symbols
        self._slots = {name: slot for slot, name in enumerate(native.SPECIAL_REGISTERS)}
        self.initial_values = [0] * len(self._slots)

    def slot(self, name: str) -> int:
        if name not in self._slots:
            self._slots[name] = len(self.initial_values)
            self.initial_values += self._initial_values_of(name)
        return self._slots[name]

    def _initial_values_of(self, name: str) -> list[int]:
        if name in self._symbols:
            value = self._symbols[name]
        elif name[:2].lower() in ("0f", "0d"):  # a float's bits
            value = int(name[2:], 16)
        elif name[0] in "-0123456789":
            value = int(name.removesuffix("U"), 0)
        elif name.startswith(SCRATCH):
            return [_UNWRITTEN]
        elif bits := self._entry.bits_of(name):
            return [_UNWRITTEN] * (2 if bits == 64 else 1)
        else:
            raise NotImplementedError(f"the emulator lacks the operand {name}")
        return [value & 0xFFFF_FFFF, value >> 32 & 0xFFFF_FFFF]


class Kernel:
    def __init__(self, text: str, name: str) -> None:
        self.text, self.name = text, name
        entry = ptx.parse(text, name)
        self.parameters = entry.parameters
        self.array_bytes = {"shared": 0, "local": 0}
        symbols = {parameter.name: parameter.offset for parameter in entry.parameters}
        symbols |= {array.name: self._place(array) for array in entry.arrays}
        self._assemble(entry, Registers(entry, symbols))

    def _place(self, array: ptx.Array) -> int:
        if array.space == "global":
            return native.copy_to_card(array.contents)
        offset = self.array_bytes[array.space]
        self.array_bytes[array.space] += len(array.contents) + -len(array.contents) % 16
        return offset

    def _assemble(self, entry: ptx.Entry, registers: Registers) -> None:
        decoded = [decode(statement, entry) for statement in entry.statements]
        first_steps = [0, *accumulate(map(len, decoded))]
        steps = [(statement, step) for statement, own in zip(entry.statements, decoded, strict=True) for step in own]
        slots = [registers.slot(name) for _, step in steps for name in step.outputs + step.inputs]
        self._operands = (ctypes.c_uint32 * len(slots))(*slots)
        instructions, operands = [], ctypes.addressof(self._operands)
        for statement, step in steps:
            instruction = native.Instruction(
                operation=_operation_of(step),
                operands=operands,
                outputs=len(step.outputs),
                inputs=len(step.inputs),
                guard=-1 if statement.guard is None else registers.slot(statement.guard),
                negates_guard=statement.negates_guard,
                **step.fields,
            )
            instruction.target = first_steps[instruction.target]  # The decoder counts statements.
            instructions.append(instruction)
            operands += 4 * (len(step.outputs) + len(step.inputs))
        self._instructions = (native.Instruction * len(steps))(*instructions)
        self._initial_values = (ctypes.c_uint32 * len(registers.initial_values))(*registers.initial_values)
        self._reached = (ctypes.c_bool * len(steps))()
        self._lines = [statement.line for statement, _ in steps]

    def pack_arguments(self, addresses: "ctypes._Pointer[ctypes.c_void_p]") -> bytes:
        """A launch gives the address of each argument, which is good only until the launch returns."""
        packed = b""
        for number, (_, offset, size) in enumerate(self.parameters):
            packed = packed.ljust(offset, b"\0") + ctypes.string_at(addresses[number], size)
        return packed

    def run(self, arguments: bytes, shape: native.Shape, backwards: bool) -> native.Outcome:
        return native.run(
            native.Launch(
                instructions=self._instructions,
                initial_values=self._initial_values,
                parameters=arguments,
                slots=len(self._initial_values),
                parameter_bytes=len(arguments),
                shared_bytes=shape.shared_bytes + self.array_bytes["shared"],
                local_bytes=self.array_bytes["local"],
                grid=shape.grid,
                threads=shape.threads,
                runs_backwards=backwards,
                reached=self._reached,
            )
        )

    def describe_fault(self, outcome: native.Outcome) -> str:
        place = ptx.source_of(self.text, self._lines[outcome.instruction])
        message = f"{outcome.fault.decode()} in {self.name}, block {outcome.block}, thread {outcome.thread}, at {place}"
        if outcome.earlier_instruction >= 0:
            message += f", against {ptx.source_of(self.text, self._lines[outcome.earlier_instruction])}"
        return message

    def lines_reached(self) -> set[int]:
        """The lines of PTX that have run, in any launch so far."""
        return {line for line, reached in zip(self._lines, self._reached, strict=True) if reached}


def _operation_of(step: Step) -> int | None:
    if step.operation is None:
        return None
    operation = native.find_operation(step.operation)
    if operation is None:
        raise NotImplementedError(f"the emulator lacks {step.operation}")
    return operation
