"""Finds two known faults of the compiler in Hopper's machine code, as `cuobjdump -sass` lists it.

A matrix instruction (HGMMA) runs on after it is issued. The first fault overwrites a register that
one is still reading. The second hands one a descriptor register that nothing has set.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_MOST_GROUPS = 9  # No wait leaves so many groups of matrix instructions running.


class Instruction(NamedTuple):
    text: str
    name: str
    operands: list[str]
    writes: frozenset[str]
    successors: list[int]

    @property
    def multiplies(self) -> bool:
        return self.name.startswith("HGMMA")

    @property
    def ends_group(self) -> bool:
        return self.multiplies and "gsb0" in self.text


def faults(listing: str) -> list[str]:
    code = list(_parsed(listing))
    set_before = _set_uniforms(code)
    found = [
        f"{code[i].text} reads {', '.join(sorted(unset))}, which nothing has set"
        for i, known in set_before.items()
        if (unset := _uniform_reads(code[i]) - known)
    ]
    return found + [
        f"{code[i].text} still reads what {writer.text} overwrites"
        for i in set_before
        if (writer := _overwriter(code, i))
    ]


def _parsed(listing: str) -> Iterator[Instruction]:
    lines = re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(@\S+\s+)?(\S+?)(?:\s+(.*?))?\s*;", listing)
    places = {int(line[0], 16): i for i, line in enumerate(lines)}
    for i, (_, condition, name, rest) in enumerate(lines):
        operands = [operand.strip() for operand in rest.split(",")]
        successors = [i + 1] if i + 1 < len(lines) and (condition or name != "EXIT") else []
        if name.startswith("BRA"):
            target = places[int(re.findall(r"0x(\w+)", operands[-1])[0], 16)]
            successors = [target, *(successors if condition or len(operands) > 1 else [])]
        yield Instruction(f"{name} {rest}", name, operands, _writes(name, operands), successors)


def _writes(name: str, operands: list[str]) -> frozenset[str]:
    if re.match("LOP3|ULOP3|SHFL|R2UR", name):  # These may name a predicate first.
        operands = [own for own in operands[:2] if not re.fullmatch(r"!?U?P[T\d]", own)] or [""]
    register = re.fullmatch(r"(U?R)(\d+)", operands[0])
    if not register or re.match("ST|BRA|HGMMA", name):
        return frozenset()
    pair = re.search(r"\.64|WIDE|^CS2R$|LDSM.*\.2$|^D(ADD|MUL|FMA)|F2F\.F64", name)
    count = 4 if re.search(r"\.128|LDSM.*\.4$", name) else 2 if pair else 1
    return _run(register[1], int(register[2]), count)


def _run(kind: str, first: int, count: int) -> frozenset[str]:
    return frozenset(f"{kind}{first + i}" for i in range(count))


def _set_uniforms(code: list[Instruction]) -> dict[int, frozenset[str]]:
    """For each instruction that can run, the uniform registers that every path to it has set."""
    known, waiting = {0: frozenset[str]()}, [0]
    while waiting:
        i = waiting.pop()
        after = known[i] | {register for register in code[i].writes if register[0] == "U"}
        for j in code[i].successors:
            if (common := known.get(j, after) & after) != known.get(j):
                known[j] = common
                waiting.append(j)
    return known


def _held(own: Instruction) -> frozenset[str]:
    """The registers of a matrix instruction's left operand, if that is not in shared memory."""
    register = (
        own.multiplies and own.operands[0] != "RZ" and re.fullmatch(r"R(\d+)", own.operands[1])
    )
    return _run("R", int(register[1]), 4) if register else frozenset()


def _uniform_reads(own: Instruction) -> frozenset[str]:
    if not own.multiplies:
        return frozenset(re.findall(r"UR\d+", ",".join(own.operands[bool(own.writes) :])))
    descriptor = re.search(r"gdesc\[UR(\d+)\]", own.text)
    if not descriptor or own.operands[0] == "RZ":
        return frozenset()
    skipped = 2 if _held(own) else 0  # The first two registers describe the left operand.
    return _run("UR", int(descriptor[1]) + skipped, 4 - skipped)


def _overwriter(code: list[Instruction], start: int) -> Instruction | None:
    """Follow every path until a wait covers this instruction, counting the groups that end."""
    if not (held := _held(code[start])):
        return None
    seen, waiting = set(), [(j, int(code[start].ends_group)) for j in code[start].successors]
    while waiting:
        i, groups = state = waiting.pop()
        own = code[i]
        waited = own.name.startswith("WARPGROUP.DEPBAR") and groups > int(own.operands[-1], 16)
        if waited or state in seen:
            continue
        if own.writes & held:
            return own
        seen.add(state)
        waiting += [(j, min(groups + own.ends_group, _MOST_GROUPS)) for j in own.successors]
    return None
