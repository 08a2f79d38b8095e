"""Following a value through a program, across the borders of fusions."""

from collections.abc import Iterator

from xprof_frames.hlo.syntax.module import Instruction

# These change a value's type, shape or place, and no more.
MOVES = frozenset("bitcast copy convert reshape transpose opt-barrier reduce-precision".split())
_MOST_STEPS = 64


def outermost(instruction: Instruction) -> Instruction:
    """The instruction that runs as an op: the fusion that holds this one, or itself."""
    for _ in range(_MOST_STEPS):
        if not instruction.computation.fusion:
            break
        instruction = instruction.computation.fusion
    return instruction


def within(instruction: Instruction) -> list[Instruction]:
    """The instruction and all that it fuses, at any depth."""
    members, seen = [instruction], set()
    for each in members:
        if each.opcode == "fusion" and each.calls not in seen:
            seen.add(each.calls)
            members += each.fused
    return members


def _handed_on(instruction: Instruction) -> Instruction | None:
    """The instruction whose value this one only hands on, if any."""
    opcode, operands, fusion = instruction.opcode, instruction.operands, instruction.computation.fusion
    if opcode == "parameter" and fusion:
        return _at(fusion.operands, instruction.proto.parameter_number)
    if opcode == "fusion" and instruction.calls:
        return instruction.calls[0].root
    if opcode == "get-tuple-element" and operands:
        whole = operands[0].calls[0].root if operands[0].fused else operands[0]
        if whole and whole.opcode == "tuple":
            return _at(whole.operands, instruction.proto.tuple_index)
        return whole if whole and whole.opcode == "custom-call" else None
    return operands[0] if opcode in MOVES and operands else None


def _at(operands: tuple[Instruction, ...], position: int) -> Instruction | None:
    return operands[position] if 0 <= position < len(operands) else None


def path(instruction: Instruction) -> Iterator[Instruction]:
    """The instruction, and those that handed its value on, back to the one that made it."""
    current: Instruction | None = instruction
    for _ in range(_MOST_STEPS):
        if current is None:
            return
        yield current
        current = _handed_on(current)


def source(instruction: Instruction) -> Instruction:
    """The instruction that computed this value."""
    *_, last = path(instruction)
    return last


def unspread(instruction: Instruction) -> Instruction:
    """`source`, which also looks through broadcasts."""
    made = source(instruction)
    for _ in range(_MOST_STEPS):
        if made.opcode != "broadcast" or not made.operands:
            break
        made = source(made.operands[0])
    return made
