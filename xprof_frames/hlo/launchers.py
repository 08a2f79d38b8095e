"""Which kernels an instruction may launch on a GPU, as far as their names tell."""

import re
from collections.abc import Hashable
from enum import Enum, auto
from typing import NamedTuple

from xprof_frames.core.names import COPY_KERNEL, FILL_KERNEL
from xprof_frames.hlo.syntax.module import Instruction

# Per kind of call, a pattern for the start of its opcode or target, and one for its main kernel.
_COLLECTIVES = {
    "all-reduce": "AllReduce",
    "all-gather": "AllGather",
    "reduce-scatter": "ReduceScatter",
    "collective-broadcast": "Broadcast",
    "collective-reduce": "_Reduce_",
    "(ragged-)?all-to-all|collective-permute|send|recv": "SendRecv|AllToAll",
}
_GEMM = r"__(cu|hip|roc)blas"
_LIBRARIES = {
    r"__cudnn\$fmha": "fmha|sdpa|flash",
    r"__(cudnn|miopen)\$conv": "fprop|[dw]grad|convol|conv[123]d|winograd|implicit_gemm",
    _GEMM: "nvjet|gem[mv]|cutlass|cublas|^Cijk_",
}
_MAY_CALL_LIBRARIES = (
    "custom-call",
    "fft",
    "cholesky",
    "triangular-solve",
    "sort",
    "partition-id",
    "replica-id",
)
_COPYING = ("copy", "copy-start", "slice", "dynamic-slice", "dynamic-update-slice")


class Role(Enum):
    """What a kernel would be to an instruction."""

    ONLY = auto()  # the kernel that XLA generated, or the copy that stands for it
    MAIN = auto()  # a library's kernel of the right kind
    HELPER = auto()  # another kernel of the same library
    STRANGER = auto()  # a kernel whose name does not suit
    SETUP = auto()  # a fill or a copy, which usually comes first
    FINISH = auto()  # follows the main kernel


def unwrapped(instruction: Instruction) -> Instruction:
    """What an async start runs, or else the instruction itself. XLA names a kernel's op so too."""
    is_wrapper = instruction.opcode == "async-start" and instruction.calls
    return (instruction.calls[0].root if is_wrapper else None) or instruction


def symbol(name: str) -> str:
    """The name of the kernel that XLA generates for an instruction of this name."""
    return re.sub(r"\W", "_", name)


def _code(instruction: Instruction) -> Hashable:
    """A key that is equal for instructions that could share a kernel. XLA compiles those once."""
    members = instruction.fused or [instruction]
    return frozenset((each.opcode, each.shape.element_type, each.shape.dims) for each in members)


def _result_opcode(instruction: Instruction) -> str:
    """The opcode that makes the result, within a fusion too."""
    root = instruction.calls[0].root if instruction.fused else instruction
    if root and root.opcode == "bitcast" and root.operands:
        root = root.operands[0]
    return root.opcode if root else ""


def _kind_of_call(instruction: Instruction, kinds: dict[str, str]) -> str | None:
    labels = {each.proto.custom_call_target or each.opcode for each in instruction.fused or [instruction]}
    return next((kind for kind in kinds if any(re.match(kind, label) for label in labels)), None)


class Kernel(NamedTuple):
    """What the name of a kernel says."""

    lane: str  # `compute`, `collective` or `copy`. A graph may run these side by side.
    author: "Launcher | None" = None  # the instruction after which XLA named it
    role: Role | None = None  # if the name settles that
    kinds: frozenset[str] = frozenset()  # the calls whose main kernel it may be
    is_fill: bool = False
    is_of_dnn: bool = False

    @classmethod
    def of_library(cls, name: str) -> "Kernel":
        def kinds(patterns: dict[str, str]) -> frozenset[str]:
            return frozenset(kind for kind, main in patterns.items() if re.search(main, name, re.IGNORECASE))

        if re.match("[nr]ccl|mscclKernel", name):
            return cls("collective", kinds=kinds(_COLLECTIVES) or frozenset(_COLLECTIVES))
        if re.match(COPY_KERNEL, name):
            return cls("copy", role=Role.SETUP)
        if re.match(FILL_KERNEL, name):
            return cls("compute", role=Role.SETUP, is_fill=True)
        if re.search("splitKreduce|PostGSU", name):  # adds up the parts of a GEMM that was split
            return cls("compute", role=Role.FINISH, kinds=frozenset([_GEMM]))
        return cls("compute", kinds=kinds(_LIBRARIES), is_of_dnn=bool(re.search("(?i)cudnn|miopen", name)))


class Launcher:
    """An instruction that puts work on the device."""

    def __init__(self, instruction: Instruction) -> None:
        self.name, self.code = instruction.name, _code(instruction)
        self.is_custom_call = instruction.opcode == "custom-call"
        self._original = instruction.proto.metadata.deduplicated_name or self.name
        is_fusion, result = instruction.opcode == "fusion", _result_opcode(instruction)
        is_generated = (
            instruction.opcode not in _MAY_CALL_LIBRARIES and instruction.proto.fusion_kind != "kCustom"
        )
        self.collective = _kind_of_call(instruction, _COLLECTIVES)
        self._library = _kind_of_call(instruction, _LIBRARIES)
        self.may_copy, self._may_fill = result in _COPYING, result == "broadcast"
        self._has_setup = not is_generated or bool(self.collective) or result == "scatter"
        self._is_unknown = not (is_generated or self.collective or self._library or self.may_copy)
        # The penalty for launching nothing; None where that cannot be. XLA may spare a copy.
        self.silence = (
            None
            if is_fusion and not self.may_copy
            else 3
            if self.collective or self._library or self.may_copy
            else 1
        )

    def role(self, kernel: Kernel) -> Role | None:
        """None if it cannot have launched this kernel."""
        if author := kernel.author:
            return kernel.role if author.code == self.code or author._original == self._original else None
        if kernel.role is Role.SETUP:
            if self._may_fill if kernel.is_fill else self.may_copy:
                return Role.ONLY
            return Role.SETUP if self._has_setup else None
        if (self.collective or self._library) in kernel.kinds:
            return kernel.role or Role.MAIN
        if self._is_unknown:
            return Role.STRANGER if kernel.lane == "collective" or kernel.role else Role.MAIN
        if kernel.lane == "collective" or not (self.collective or self._library):
            return None
        return Role.HELPER if kernel.is_of_dnn and self._library not in (None, _GEMM) else Role.STRANGER
