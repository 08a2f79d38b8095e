"""Which kind of kernel an instruction launches, and the order in which a program launches them."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping

from xprof_frames.hlo.module import Computation, Instruction, Module

CONTROL_FLOW = ("while", "conditional", "call")
# Per kind, two patterns: for the start of an instruction's opcode or call target, and for a kernel's name.
LIBRARY_KINDS = {
    "nccl all-reduce": ("all-reduce", r"^[nr]ccl.*AllReduce"),
    "nccl all-gather": ("all-gather", r"^[nr]ccl.*AllGather"),
    "nccl reduce-scatter": ("reduce-scatter", r"^[nr]ccl.*ReduceScatter"),
    "nccl broadcast": ("collective-broadcast", r"^[nr]ccl.*Broadcast"),
    "nccl send": ("(ragged-)?all-to-all|collective-permute|send|recv", r"^[nr]ccl.*SendRecv"),
    "library attention": (r"__cudnn\$fmha", r"fmha|sdpa|flash"),
    "library convolution": (
        r"__(cudnn|miopen)\$conv",
        r"fprop|[dw]grad|convol|conv[123]d|winograd|implicit_gemm",
    ),
    "library gemm": (r"__(cu|hip|roc)blas", r"nvjet|gem[mv]|cutlass|cublas|^Cijk_"),
}


def _own_kind(instruction: Instruction) -> str | None:
    label = instruction.proto.custom_call_target or instruction.opcode
    if label.endswith("-done"):
        return None
    return next((kind for kind, (start, _) in LIBRARY_KINDS.items() if re.match(start, label)), None)


def _library_kind(instruction: Instruction, wrapped: Mapping[Computation, str | None]) -> str | None:
    """The kind of library kernel that an instruction launches, itself or through what it wraps."""
    is_wrapper = instruction.opcode in ("fusion", "async-start", "call") and instruction.calls
    return wrapped[instruction.calls[0]] if is_wrapper else _own_kind(instruction)


def _wrapped_kinds(module: Module) -> dict[Computation, str | None]:
    """Per computation, the first kind of library kernel that it launches."""
    wrapped: dict[Computation, str | None] = {}
    for computation in module.callees_first:
        kinds = (_library_kind(each, wrapped) for each in computation.instructions)
        wrapped[computation] = next(filter(None, kinds), None)
    return wrapped


class Schedule:
    """The instructions that a program runs, in order and by the kind of kernel that they launch.

    A kind is a key of `LIBRARY_KINDS`, or the name of a kernel that XLA generated.
    """

    def __init__(self, module: Module) -> None:
        self.module = module
        self.of_kind: dict[str, list[Instruction]] = defaultdict(list)
        self._control_flow: dict[Computation, list[Instruction]] = defaultdict(list)
        self._alike: dict[Hashable, list[Instruction]] = defaultdict(list)
        self._positions: dict[Instruction, int] = {}
        wrapped = _wrapped_kinds(module)
        reached = {module.entry}
        for computation in reversed(module.callees_first):
            for each in module.in_order(computation) if computation in reached else ():
                self._positions[each] = len(self._positions)
                if each.opcode in CONTROL_FLOW:
                    self._control_flow[computation].append(each)
                    reached.update(each.calls)
                elif kind := _library_kind(each, wrapped):
                    self.of_kind[kind].append(each)
                else:
                    self._alike[_code(each)].append(each)
                    twin = _as_symbol(unwrapped(each).proto.metadata.deduplicated_name)
                    for name in {kernel_name(each), twin} - {""}:
                        self.of_kind[name].append(each)

    def sharing(self, kernel: str) -> list[Instruction]:
        """The instructions that may launch a generated kernel. XLA compiles those that are alike once."""
        codes = dict.fromkeys(map(_code, self.of_kind.get(kernel, [])))
        return [each for code in codes for each in self._alike[code]]

    def turn(
        self, chosen: Collection[Instruction], most: int
    ) -> tuple[Computation, list[Instruction]] | None:
        """The innermost computation that runs all these instructions, and their order in one turn of it.

        None where that order depends on the data, or is longer than `most`.
        """
        members = defaultdict(list)
        for each in chosen:
            members[each.computation].append(each)
        orders: dict[Computation, list[Instruction]] = {}
        for computation in self.module.callees_first:
            order = orders[computation] = []
            relevant = members[computation] + self._control_flow[computation]
            for each in sorted(relevant, key=self._positions.__getitem__):
                inner = [one for callee in each.calls for one in orders[callee]]
                if each.opcode not in CONTROL_FLOW:
                    order.append(each)
                elif inner:
                    times = self._times(each)
                    if times is None or times * len(inner) > most:
                        return None
                    order += inner * times
            if len(set(order)) == len(chosen):
                return computation, order
        return None

    def _times(self, caller: Instruction) -> int | None:
        """How often control flow runs its callee; None where the data decides."""
        return 1 if caller.opcode == "call" else self.module.trip_count(caller)


def unwrapped(instruction: Instruction) -> Instruction:
    """What an async start runs, or else the instruction itself."""
    is_wrapper = instruction.opcode == "async-start" and instruction.calls
    return (instruction.calls[0].root if is_wrapper else None) or instruction


def _as_symbol(name: str) -> str:
    return re.sub(r"\W", "_", name)


def kernel_name(instruction: Instruction) -> str:
    """The name that XLA gives the kernel that it generates for this instruction."""
    return _as_symbol(unwrapped(instruction).name)


def _code(instruction: Instruction) -> Hashable:
    """A key that is equal for fusions that could share a kernel."""
    return tuple((each.opcode, id(each.shape)) for each in unwrapped(instruction).fused) or instruction
