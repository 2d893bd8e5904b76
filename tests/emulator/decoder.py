"""From PTX's statements to the executor's operations, still with their operands' names.

An opcode or a modifier that is not known here raises NotImplementedError: nothing is skipped in silence.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tests.emulator.native import SPACE_SHIFT, Control, Space
from tests.emulator.ptx import Entry, Statement

SCRATCH = "$scratch_"  # It begins the name of a register for a statement that takes several operations.
_SPACES = {
    None: Space.GENERIC,
    "global": Space.GLOBAL,
    "shared": Space.SHARED,
    "shared::cta": Space.SHARED,
    "local": Space.LOCAL,
    "param": Space.PARAMETER,
    "param::entry": Space.PARAMETER,
}
_SPACE = r"(?:\.(?P<space>global|shared|shared::cta|local|param|param::entry))?"
_CACHE_HINTS = r"(?:\.(?:nc|ca|cg|cs|wb|L1::\w+|L2::\w+))*"
_IGNORES_SIGN = re.compile(r"(mov|selp|neg|add|sub|mul\.lo|mad\.lo|setp\.eq|setp\.ne)\.[su](\d+)")
_WHOLE_WARP = {"needs_all_lanes": True}


class Step(NamedTuple):
    """`fields` are those of native.Instruction. Control flow has no operation."""

    operation: str | None
    outputs: list[str]
    inputs: list[str]
    fields: dict[str, Any] = {}  # noqa: RUF012 (it is never changed)


Rule = Callable[[re.Match[str], Statement, Entry], list[Step]]
_rules: list[tuple[re.Pattern[str], Rule]] = []


def decode(statement: Statement, entry: Entry) -> list[Step]:
    rule, match = _rule_for(statement.opcode)
    return rule(match, statement, entry)


@functools.cache
def _rule_for(opcode: str) -> tuple[Rule, re.Match[str]]:
    return next((rule, match) for pattern, rule in _rules if (match := pattern.fullmatch(opcode)))


def _decodes(pattern: str) -> Callable[[Rule], Rule]:
    """The first rule whose pattern matches the whole opcode is taken."""

    def register(rule: Rule) -> Rule:
        _rules.append((re.compile(pattern), rule))
        return rule

    return register


def _names(operands: list[Any]) -> list[str]:
    return [name for operand in operands for name in operand]


# Control flow


@_decodes(r"bra(\.uni)?")
def _branch(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    (label,) = _names(statement.operands)
    return [Step(None, [], [], {"control": Control.BRANCH, "target": entry.labels[label]})]


@_decodes(r"ret|exit")
def _exit(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    return [Step(None, [], [], {"control": Control.EXIT})]


@_decodes(r"(bar|barrier)\.sync(\.aligned)?")
def _block_barrier(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    if statement.operands != [["0"]]:
        raise NotImplementedError("the emulator lacks barriers for a part of a block")
    return [Step(None, [], [], {"control": Control.BARRIER} | _WHOLE_WARP)]


@_decodes(r"call(\.uni)?")
def _call(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    *_, (function,), arguments = statement.operands
    return [Step(function, [], arguments)]


@_decodes(r"trap")
def _trap(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    return [Step("trap", [], [])]


# Waits and fences


@_decodes(
    r"(?P<name>bar\.warp\.sync|cp\.async\.(commit|wait)_group|wgmma\.(commit|wait)_group|fence\.proxy\.async)"
    r"(\.sync\.aligned|\.shared::cta)?"
)
def _wait_or_fence(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    return [Step(match["name"], [], _names(statement.operands), _WHOLE_WARP)]


@_decodes(r"wgmma\.fence\.sync\.aligned")
def _register_fence(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    """It orders the machine's registers, which only ptxas knows."""
    return []


# Memory


@_decodes(rf"(?P<name>ld|st)(?P<volatile>\.volatile)?{_SPACE}{_CACHE_HINTS}(\.v[24])?\.(?P<kind>[bsuf])(?P<bits>\d+)")
def _load_or_store(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    loads, space = match["name"] == "ld", _SPACES[match["space"]]
    values, address = statement.operands if loads else reversed(statement.operands)
    if space is Space.PARAMETER and re.fullmatch(r"(param|retval)\d+", address.base):
        to, source = (values, [address.base]) if loads else ([address.base], values)
        return [Step(f"mov.b{match['bits']}", to, source)]
    if not loads:
        return [Step(f"st.{match['bits']}", [], [*address, *values], {"space": space})]
    fields = {
        "space": space,
        "is_signed": match["kind"] == "s",
        "is_volatile": bool(match["volatile"]),
        "has_wide_outputs": entry.bits_of(values[0]) == 64,
    }
    return [Step(f"ld.{match['bits']}", values, [*address], fields)]


@_decodes(rf"atom{_SPACE}\.min\.u64")
def _atomic_minimum(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    before, address, value = statement.operands
    return [Step("atom.min.u64", before, [*address, *value], {"space": _SPACES[match["space"]]})]


@_decodes(rf"cp\.async\.c[ag]\.shared\.global{_CACHE_HINTS}")
def _copy(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    to, source, *sizes = statement.operands
    written, read = sizes[0][0], sizes[-1][0]
    return [Step("cp.async", [], [*to, *source, read], {"element_bytes": int(written, 0)})]


@_decodes(r"(?P<name>(ld|st)matrix)\.sync\.aligned\.m8n8\.x[124](?P<turned>\.trans)?\.shared(::cta)?\.b16")
def _matrices(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    fields = {"transposes": bool(match["turned"])} | _WHOLE_WARP
    if match["name"] == "ldmatrix":
        values, address = statement.operands
        return [Step("ldmatrix", values, [*address], fields)]
    return [Step("stmatrix", [], _names(statement.operands), fields)]


@_decodes(rf"cvta(?P<inward>\.to)?{_SPACE}\.u64")
def _change_space(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    (to, source), space = statement.operands, _SPACES[match["space"]]
    tag = 0 if space is Space.GLOBAL else space << SPACE_SHIFT
    return [Step("sub.b64" if match["inward"] else "add.b64", to, [*source, str(tag)])]


# Tensor cores, and a warp's exchanges


@_decodes(r"mma\.sync\.aligned\.m16n8k\d+\.row\.col\.f32\.(?P<factor>\w+)\.(?P=factor)\.f32")
def _mma(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    sums, *inputs = statement.operands
    return [Step(f"mma.{match['factor']}", sums, _names(inputs), _WHOLE_WARP)]


@_decodes(r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k\d+\.f32\.(?P<factor>\w+)\.(?P=factor)")
def _wgmma(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    sums, a, b, adds, a_sign, b_sign, *flags = statement.operands
    if a_sign != ["1"] or b_sign != ["1"]:
        raise NotImplementedError("the emulator lacks wgmma's negated factors")
    # Only a 16-bit factor in shared memory has a flag, which says whether it is transposed.
    *_, transposes_a, transposes_b = ["0", "0", *_names(flags)]
    return [Step(f"wgmma.{match['factor']}", sums, [*a, *b, *adds, transposes_a, transposes_b], _WHOLE_WARP)]


@_decodes(r"(shfl|redux)\.sync\..*")
def _exchange(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    outputs, *inputs, _lanes = statement.operands
    return [Step(statement.opcode, outputs, _names(inputs), _WHOLE_WARP)]


# Arithmetic


@_decodes(r"mov\.[bsuf](?P<bits>\d+)")
def _move(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    (to, source), kind, fields = statement.operands, f"b{match['bits']}", {"only_moves": True}
    if len(to) == len(source) == 1:
        return [Step(f"mov.{kind}", to, source, fields)]
    if len(source) == 2:
        return [Step(f"pack.{kind}", to, source, fields)]
    if len(to) != 2:
        raise NotImplementedError("the emulator lacks moves of vectors of four")
    halves = zip(("low_half", "high_half"), to, strict=True)
    return [Step(f"{half}.{kind}", [name], source, fields) for half, name in halves if name != "_"]


@_decodes(r"selp\.f(?P<bits>\d+)")
def _select_float(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    to, *inputs = statement.operands
    return [Step(f"selp.b{match['bits']}", to, _names(inputs))]


@_decodes(r"(?!cvt)(?P<single>.*f(?P<bits>16|32))x2")
def _on_pairs(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    """Once for each half of the registers. A comparison has a predicate for each, and any other result is packed."""
    (to, *inputs), pair_kind = statement.operands, f"b{2 * int(match['bits'])}"
    steps, results = [], to if len(to) == 2 else [f"{SCRATCH}low", f"{SCRATCH}high"]
    for half, result in zip(("low_half", "high_half"), results, strict=True):
        halves = [f"{SCRATCH}{number}" for number in range(len(inputs))]
        steps += [Step(f"{half}.{pair_kind}", [own], pair) for own, pair in zip(halves, inputs, strict=True)]
        steps.append(Step(_canonical(match["single"]), [result], halves))
    return steps if len(to) == 2 else [*steps, Step(f"pack.{pair_kind}", to, results)]


@_decodes(r"(min|max)(\.ftz)?(\.NaN)?\.f32")
def _extreme(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    """From sm_100 on, it can take a third input."""
    to, first, second, *third = statement.operands
    if not third:
        return [Step(statement.opcode, to, first + second)]
    of_two = [f"{SCRATCH}extreme"]
    return [Step(statement.opcode, of_two, first + second), Step(statement.opcode, to, of_two + _names(third))]


@_decodes(r".*")
def _lanewise(match: re.Match[str], statement: Statement, entry: Entry) -> list[Step]:
    """One output from each lane's inputs. Whether the executor has this opcode shows when it is looked up."""
    to, *inputs = statement.operands
    if len(to) != 1:
        raise NotImplementedError(f"the emulator lacks {statement.opcode} with two outputs")
    return [Step(_canonical(statement.opcode), to, _names(inputs))]


@functools.cache
def _canonical(opcode: str) -> str:
    if match := _IGNORES_SIGN.fullmatch(opcode):
        return f"{match[1]}.b{match[2]}"
    return re.sub(r"^shr\.b", "shr.u", opcode.replace(".rn.", "."))
