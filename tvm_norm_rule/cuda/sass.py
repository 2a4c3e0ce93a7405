"""Reads the machine code in a cubin, with NVIDIA's disassembler.

ptxas reorders loads, so the PTX does not say when a kernel waits for memory.
"""

import re
import subprocess
import tempfile
from collections.abc import Container
from dataclasses import dataclass
from functools import cache

MISSING = "NVIDIA's disassembler was not found; pip install nvidia-cuda-nvdisasm"
_LINE = re.compile(
    r"^(?P<label>\.L\w+):"
    r"|/\*[0-9a-f]{4,}\*/\s+(?P<guard>@!?\w+ )?(?P<opcode>[\w.]+)(?P<operands>.*?);"
    r"\s+/\* 0x[0-9a-f]{16} \*/\s+/\* 0x(?P<high>[0-9a-f]{16}) \*/",
    re.MULTILINE,
)
# From sm_70 on, the upper word names the scoreboard that an instruction sets when its result
# arrives, and has a bit for each one that it waits for.
_SETS_AT = 46
_WAITS_AT = 52
_SCOREBOARDS = 6


@dataclass(frozen=True)
class Instruction:
    opcode: str  # with its modifiers, such as LDG.E.128
    operands: str
    sets: int | None
    waits: frozenset[int]
    successors: tuple[int, ...]  # the positions of those that can run next

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def loads_global(self) -> bool:
        return self.name in ("LDG", "LDGSTS")


@cache
def disassembler() -> str | None:
    try:
        from cuda.pathfinder import find_nvidia_binary_utility
    except ImportError:  # it is as optional as the disassembler
        return None
    return find_nvidia_binary_utility("nvdisasm")


def kernels_in(cubin: bytes, names: Container[str] | None = None) -> list[list[Instruction]]:
    """Return the code of each kernel, or of those with these names."""
    if (program := disassembler()) is None:
        raise FileNotFoundError(MISSING)
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([program, "-c", "-hex", "-ndf", file.name], text=True)
    sections = re.split(r"\.section\s+\.text\.", text)[1:]
    return [_instructions(s) for s in sections if names is None or s.partition(",")[0] in names]


def _instructions(text: str) -> list[Instruction]:
    lines = list[re.Match[str]]()
    labels = {}
    for line in _LINE.finditer(text):
        if line["label"]:
            labels[line["label"]] = len(lines)
        else:
            lines.append(line)

    def instruction(at: int, line: re.Match[str]) -> Instruction:
        opcode = line["opcode"]
        operands = line["operands"].strip()
        high = int(line["high"], 16)
        name = opcode.partition(".")[0]
        sets = high >> _SETS_AT & 7
        waits = {board for board in range(_SCOREBOARDS) if high >> _WAITS_AT + board & 1}
        if name == "DEPBAR":
            waits.update(map(int, re.findall(r"SB(\d)", operands)))
        jumps = [labels[to] for to in re.findall(r"\.L\w+", operands)] if name == "BRA" else []
        is_conditional = line["guard"] or "," in operands
        goes_on = at + 1 < len(lines) and (is_conditional or name not in ("BRA", "EXIT", "RET"))
        successors = (*jumps, at + 1) if goes_on else tuple(jumps)
        return Instruction(
            opcode, operands, sets if sets < _SCOREBOARDS else None, frozenset(waits), successors
        )

    return [instruction(at, line) for at, line in enumerate(lines)]


def round_trips(code: list[Instruction]) -> int | None:
    """Return the most trips to global memory that a thread makes one after another.

    A load begins a new trip if the thread has waited for an earlier one. None if it does that in a
    loop, as the count then depends on the width.
    """
    loads = sum(instruction.loads_global for instruction in code)
    most = 0
    # In front of each instruction: the last trip that has come back, the last that has left, and
    # the trip that each scoreboard stands for.
    states = {0: (0,) * (2 + _SCOREBOARDS)}
    waiting = {0}
    while waiting:
        at = min(waiting)
        waiting.remove(at)
        instruction = code[at]
        (back, left, *boards) = states[at]
        back = max([back, *(boards[board] for board in instruction.waits)])
        if instruction.loads_global:
            left = back + 1
            most = max(most, left)
            if most > loads:
                return None
        # Copies to shared memory share the scoreboard of the LDGDEPBAR behind them.
        if instruction.name in ("LDG", "LDGDEPBAR") and instruction.sets is not None:
            boards[instruction.sets] = left
        state = (back, left, *boards)
        for following in instruction.successors:
            merged = tuple(map(max, state, states.get(following, state)))
            if merged != states.get(following):
                states[following] = merged
                waiting.add(following)
    return most
