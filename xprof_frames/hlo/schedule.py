"""The order in which a program's instructions launch their work."""

import functools
import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Collection

from xprof_frames.hlo import kernels
from xprof_frames.hlo.costs import is_free
from xprof_frames.hlo.launchers import Kernel, Launcher, Role, symbol, unwrapped
from xprof_frames.hlo.syntax.module import Computation, Instruction, Module

CONTROL_FLOW = ("while", "conditional", "call")
_MOST_PENALTY_BETWEEN = 6  # two library calls in a row that launch nothing, or six unknown calls

_Point = Instruction | Computation  # just before an instruction, or at the end of a computation


def _launches(instruction: Instruction) -> bool:
    is_empty = instruction.shape.size_bytes == 0 and instruction.opcode in ("fusion", "copy")
    return not (is_free(instruction) or is_empty or kernels.is_marker(instruction.proto.custom_call_target))


class Schedule:
    """The instructions that launch work, and the ways from one to the next through loops and branches."""

    def __init__(self, module: Module) -> None:
        self._ways: dict[_Point, list[_Point]] = defaultdict(list)
        self._ways_back: dict[_Point, list[_Point]] = defaultdict(list)  # to the next turn, or the next run
        self._launcher_at: dict[_Point, Launcher] = {}
        self._after: dict[Launcher, _Point] = {}
        self.by_name: dict[str, Launcher] = {}
        points_of = functools.cache(lambda computation: [*module.in_order(computation), computation])
        self._start: _Point = points_of(module.entry)[0]
        self._ways_back[module.entry].append(self._start)
        reached = {module.entry}
        for computation in reversed(module.callees_first):
            for each, following in itertools.pairwise(
                points_of(computation) if computation in reached else ()
            ):
                if each.opcode in CONTROL_FLOW:
                    reached.update(each.calls)
                    starts = self._ways[each] = [points_of(callee)[0] for callee in each.calls]
                    for callee in each.calls:
                        self._ways[callee].append(following)
                    if each.opcode == "while" and each.calls:  # It calls its body, and its test.
                        self._ways[each.calls[-1]].append(starts[0])
                        self._ways_back[each.calls[0]] += starts
                    continue
                self._ways[each] = [following]
                if _launches(each):
                    launcher = self._launcher_at[each] = Launcher(unwrapped(each))
                    self._after[launcher] = following
                    self.by_name[each.name] = self.by_name[launcher.name] = launcher
        self.launchers = list(self._after)
        self._authors = {symbol(name): each for name, each in self.by_name.items() if not each.is_custom_call}

    def kernel(self, name: str) -> Kernel:
        """What a kernel's name says. The further kernels of one instruction end in `__1` and so on."""
        name = name.removesuffix(".kd")
        if author := self._authors.get(name) or self._authors.get(re.sub(r"__\d+$", "", name)):
            is_one_of_several = name not in self._authors or name.startswith("sort")
            return Kernel("compute", author, Role.MAIN if is_one_of_several else Role.ONLY)
        return Kernel.of_library(name)

    def successors(
        self, launcher: Launcher | None, among: Collection[Launcher], back_penalty: int
    ) -> dict[Launcher, int]:
        """Those `among` these that may launch next, or first, with a penalty for what is passed over."""
        penalties: dict[Launcher, int] = {}
        tie_break, seen = itertools.count(1), set[_Point]()
        waiting = [(0, 0, self._after[launcher] if launcher else self._start)]
        while waiting:
            penalty, _, point = heapq.heappop(waiting)
            if point in seen or penalty > _MOST_PENALTY_BETWEEN:
                continue
            seen.add(point)
            if (here := self._launcher_at.get(point)) and here in among:
                penalties[here] = penalty
                if here.silence is None:
                    continue
                penalty += here.silence
            for ways, more in ((self._ways[point], 0), (self._ways_back[point], back_penalty)):
                for way in ways:
                    heapq.heappush(waiting, (penalty + more, next(tie_break), way))
        return penalties
