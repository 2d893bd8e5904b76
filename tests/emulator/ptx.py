"""PTX's syntax: from a module's text to one kernel's declarations and statements."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_COMMENT_OR_LOCATION = re.compile(r"//.*|\.loc\s.*")
_BODY_END = re.compile(r"^\}\s*$(?=\s*(\Z|\.(file|entry|visible|section|weak|func)))", re.MULTILINE)
_LABEL_OR_STATEMENT = re.compile(
    r"(?P<label>[\w$]+):(?!:)|(?:@(?P<negated>!?)(?P<guard>[%\w]+)\s+)?(?P<opcode>[.a-z][\w.:]*)(?P<rest>[^;]*);"
)
_OPERAND = re.compile(r"\[.*?\]|\{.*?\}|\(.*?\)|[^,\s]+", re.DOTALL)
_NAME = re.compile(r"[^\s,{}()|]+")
_PARAMETER = re.compile(r"\.param (?:\.align (\d+) )?\.[bsuf](\d+)[^,]*? ([\w$]+)(?:\[(\d+)\])?\s*(?:,|\Z)")
_ARRAY = re.compile(r"\.(shared|local|global) \.align \d+ \.b8\s+([\w$]+)\[(\d*)\](?: = \{(.*?)\})?;")


class Address(NamedTuple):
    base: str
    offset: str


# A register, a constant or a symbol is a list of one name. A vector, or a pair of outputs, has several.
Operand = list[str] | Address


class Statement(NamedTuple):
    opcode: str
    operands: list[Operand]
    guard: str | None
    negates_guard: bool
    line: int


class Parameter(NamedTuple):
    name: str
    offset: int
    size: int


class Array(NamedTuple):
    space: str
    name: str
    contents: bytes


@dataclass
class Entry:
    parameters: list[Parameter]
    arrays: list[Array]
    statements: list[Statement] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # the statement that follows each
    register_bits: dict[str, int] = field(default_factory=dict)  # "%r<9>" declares %r0 to %r8, and stands as "%r"

    def bits_of(self, register: str) -> int | None:
        return self.register_bits.get(register) or self.register_bits.get(register.rstrip("0123456789"))


def parse(text: str, name: str) -> Entry:
    text = _COMMENT_OR_LOCATION.sub("", text)
    header = re.search(rf"\.entry {re.escape(name)}\((.*?)\)[^{{]*\{{", text, re.DOTALL)
    body = text[header.end() : _BODY_END.search(text, header.end()).start()]
    declarations = text[: text.index(".entry")] + body
    entry = Entry(_parameters(header[1]), [_array(*found) for found in _ARRAY.findall(declarations)])
    line, counted = 1 + text.count("\n", 0, header.end()), 0
    for found in _LABEL_OR_STATEMENT.finditer(body):
        line += body.count("\n", counted, found.start())
        counted = found.start()
        label, negated, guard, opcode, rest = found.groups()
        if label:
            entry.labels[label] = len(entry.statements)
        elif opcode in (".reg", ".param"):  # A call's parameters are treated as registers.
            _declare_registers(entry, rest)
        elif not opcode.startswith("."):
            operands = [_operand(operand) for operand in _OPERAND.findall(rest)]
            entry.statements.append(Statement(opcode, operands, guard, bool(negated), line))
    return entry


def source_of(text: str, line: int) -> str:
    """A line of PTX for people: its statement, and the line of source that it came from."""
    lines = text.split("\n")[:line]
    statement = " ".join(lines[-1].split())
    if len(statement) > 80:
        statement = statement[:77] + "..."
    locations = re.findall(r"\.loc\s+(\d+) (\d+)", "\n".join(lines))
    if not locations:
        return f"`{statement}` (PTX line {line})"
    file_number, source_line = locations[-1]
    path = re.search(rf'\.file\s+{file_number} "(.*?)"', text)[1]
    return f"`{statement}` (PTX line {line}, {Path(path).name}:{source_line})"


def _parameters(text: str) -> list[Parameter]:
    parameters, end = [], 0
    for alignment, bits, name, count in _PARAMETER.findall(text):
        size = int(bits) // 8 * int(count or 1)
        offset = end + -end % int(alignment or size)
        parameters.append(Parameter(name, offset, size))
        end = offset + size
    return parameters


def _array(space: str, name: str, size: str, values: str) -> Array:
    contents = bytes(map(int, re.findall(r"\d+", values)))
    return Array(space, name, contents.ljust(int(size or 0), b"\0"))


def _declare_registers(entry: Entry, declaration: str) -> None:
    """Inline assembly may use one name in several scopes. It gets room for the widest."""
    kind, *names = _NAME.findall(declaration)
    bits = 1 if kind == ".pred" else int(re.search(r"\d+", kind)[0])
    for name in names:
        stem = name.partition("<")[0]
        entry.register_bits[stem] = max(bits, entry.register_bits.get(stem, 0))


def _operand(text: str) -> Operand:
    if text.startswith("["):
        base, _, offset = text[1:-1].replace(" ", "").partition("+")
        return Address(base, offset or "0")
    return _NAME.findall(text)
