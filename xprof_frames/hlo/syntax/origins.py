"""Which of the user's ops a value comes from, even if the compiler left its instruction without metadata."""

from xprof_frames.core.names import user_frame
from xprof_frames.hlo.syntax.module import LOCAL_ID, stack_frames
from xprof_frames.proto.hlo_pb2 import HloInstructionProto, HloModuleProto, OpMetadata

_MOVES = frozenset("copy copy-start copy-done bitcast reshape transpose convert get-tuple-element".split())
_MOST_MOVES = 16  # that are followed in a row, so that a cycle ends

# The op's name and type, its file and line, and the user's own.
Origin = tuple[str | None, str, str | None, int | None, str | None, int | None]


def _is_named(metadata: OpMetadata) -> bool:
    return bool(metadata.op_name or metadata.source_file or metadata.stack_frame_id)


class Origins:
    """Finds the origins of a program's instructions, on the bare proto."""

    def __init__(self, module: HloModuleProto) -> None:
        self._module = module
        self._computations = {each.id: each for each in module.computations}
        self.by_id = {each.id: each for part in module.computations for each in part.instructions}
        self._sources: dict[int, list[tuple[str, int]]] = {}
        self._fusions: dict[int, tuple[OpMetadata | None, bool]] = {}

    def of(self, instruction: HloInstructionProto) -> Origin:
        metadata = self._metadata(instruction)
        if (frame_id := metadata.stack_frame_id) not in self._sources:
            self._sources[frame_id] = [
                each[:2] for each in stack_frames(self._module.stack_frame_index, frame_id)
            ]
        frames = self._sources[frame_id]
        frames = [(metadata.source_file, metadata.source_line), *frames] if metadata.source_file else frames
        (file, line), (user_file, user_line) = frames[0] if frames else (None, None), user_frame(frames)
        return (
            metadata.op_name or None,
            metadata.op_type,
            file,
            line,
            user_file,
            user_line,
        )

    def _metadata(self, instruction: HloInstructionProto) -> OpMetadata:
        """The instruction's metadata, or else that of the last op fused into it or of the value it moves."""
        for _ in range(_MOST_MOVES):
            if _is_named(own := instruction.metadata):
                return own
            inner, is_move = self._fused(instruction)
            if inner is not None:
                return inner
            if not (is_move and instruction.operand_ids):
                break
            operand = self.by_id.get((instruction.id & ~LOCAL_ID) | (instruction.operand_ids[0] & LOCAL_ID))
            if operand is None or operand.opcode == "parameter":
                break
            instruction = operand
        return OpMetadata()

    def _fused(self, instruction: HloInstructionProto) -> tuple[OpMetadata | None, bool]:
        """The metadata of the last named op fused into it, and whether it only moves its operand."""
        if instruction.opcode != "fusion":
            return None, instruction.opcode in _MOVES
        if instruction.id not in self._fusions:
            members = [
                each
                for number in instruction.called_computation_ids
                if number in self._computations
                for each in self._computations[number].instructions
                if each.opcode not in ("parameter", "constant")
            ]
            named = next((each.metadata for each in reversed(members) if _is_named(each.metadata)), None)
            self._fusions[instruction.id] = named, all(each.opcode in _MOVES for each in members)
        return self._fusions[instruction.id]
