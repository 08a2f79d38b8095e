"""Laying the kernels of a CUDA or HIP graph along the program's schedule.

    kernels    convert_1  Memset  nvjet  splitKreduce  convert_1  memcpy128
    schedule   convert.1  custom-call.4 ─────────────  convert.2  copy.7

Each way to lay them has a penalty for what is unusual in it, such as a call that launches nothing. A kernel
gets an instruction only if all the ways with the least penalty agree on it.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from xprof_frames.hlo.launchers import Kernel, Launcher, Role
from xprof_frames.hlo.schedule import Schedule

# How far an instruction has come: it has launched only fills and copies, also helpers, or its main kernel.
_SET_UP, _HELPED, _DONE = range(3)
# For a kernel's role and each stage, the penalty and the next stage. None where that cannot be.
_MOVES: dict[Role, tuple[tuple[int, int] | None, ...]] = {
    Role.ONLY: ((0, _DONE), (0, _DONE), None),
    Role.MAIN: ((0, _DONE), (0, _DONE), (1, _DONE)),
    Role.HELPER: ((1, _HELPED), (1, _HELPED), (1, _DONE)),
    Role.STRANGER: ((2, _HELPED), (2, _HELPED), (2, _DONE)),
    Role.SETUP: ((0, _SET_UP), (1, _HELPED), (1, _DONE)),
    Role.FINISH: (None, (0, _HELPED), (0, _DONE)),
}
_MOST_BEHIND = 12  # Ways with this much more penalty than the best are given up, which bounds the work.

_State = tuple[Launcher, int]  # an instruction and its stage
_Way = tuple[_State | None, bool]  # the state before, and whether the kernel starts an execution
_Seen = Kernel | Launcher  # a kernel, or the instruction that its event names
_Named = tuple[tuple[str, str | None], ...]  # kernels by their name, and their op where the event has one


class Place(NamedTuple):
    instruction: str
    starts_execution: bool
    starts_run: bool  # whether a run of the program may begin with this instruction


def _role(launcher: Launcher, seen: _Seen) -> Role | None:
    if isinstance(seen, Launcher):
        return Role.MAIN if seen is launcher else None
    return launcher.role(seen)


def _fit(
    schedule: Schedule, before: list[_Seen], own: list[_Seen], after: list[_Seen], among: set[Launcher]
) -> list[Place | None] | None:
    """The place of each `own` kernel, where that is clear. None if they do not fit the schedule at all."""
    successors = functools.cache(lambda launcher, back: schedule.successors(launcher, among, back).items())

    def options(penalties: dict[_State, int], back_penalty: int) -> Iterator[tuple[_State, int, _Way]]:
        """Who may launch the next kernel. The first may belong to any instruction, at any stage."""
        if not penalties:
            for launcher in among:
                yield (launcher, _SET_UP), 0, (None, True)
                yield (launcher, _DONE), 0, (None, True)
        for state, penalty in penalties.items():
            yield state, penalty, (state, False)
            launcher, stage = state
            if stage == _SET_UP:
                if launcher.silence is None:
                    continue
                penalty += launcher.silence + 1
            for following, between in successors(launcher, back_penalty):
                yield (following, _SET_UP), penalty + between, (state, True)

    penalties: dict[_State, int] = {}
    best_ways: list[dict[_State, list[_Way]]] = []
    for position, kernel in enumerate([*before, *own, *after], -len(before)):
        reached: dict[_State, int] = {}
        ways: dict[_State, list[_Way]] = {}
        # A graph seldom reaches from one turn or run into the next.
        for (launcher, stage), penalty, way in options(penalties, int(0 < position < len(own))):
            if (role := _role(launcher, kernel)) and (move := _MOVES[role][stage]):
                state, total = (launcher, move[1]), penalty + move[0]
                if total < reached.get(state, total + 1):
                    reached[state], ways[state] = total, []
                if total == reached[state]:
                    ways[state].append(way)
        if not reached:
            return None
        most = min(reached.values()) + _MOST_BEHIND
        penalties = {state: penalty for state, penalty in reached.items() if penalty <= most}
        best_ways.append(ways)

    least, firsts = min(penalties.values(), default=0), dict(successors(None, 0))
    states = {state for state, penalty in penalties.items() if penalty == least}
    places: list[Place | None] = []
    for ways in reversed(best_ways):
        (launcher, *others), taken = (
            {each for each, _ in states},
            [way for each in states for way in ways[each]],
        )
        starts = all(starts for _, starts in taken)
        places.append(None if others else Place(launcher.name, starts, launcher in firsts))
        states = {before for before, _ in taken if before}
    return places[::-1][len(before) :][: len(own)]


def _lanes(own: list[_Seen], is_concurrent: bool) -> Callable[[_Seen], str]:
    """Kernels of one lane run in the schedule's order. Collectives and copies may run beside the rest."""
    generated = {each.author.code for each in own if isinstance(each, Kernel) and each.author}

    def lane(seen: _Seen) -> str:
        if not is_concurrent:
            return "compute"
        if isinstance(seen, Kernel):
            return seen.lane
        if seen.collective:
            return "collective"
        return "copy" if seen.may_copy and seen.code not in generated else "compute"

    return lane


def places(
    schedule: Schedule, before: _Named, own: _Named, after: _Named, is_concurrent: bool
) -> list[Place | None]:
    """The places of a graph's `own` kernels. It `is_concurrent` if they are on several streams.

    The kernels around them tell apart graphs that look alike, such as those of two layers. They are left out
    if they do not fit, since the trace may have lost what lay between.
    """
    kernel = functools.cache(schedule.kernel)

    def context(kernels: _Named) -> list[_Seen]:
        """Without the ops that launch nothing by the schedule, such as a loop that copies its test."""
        return list(filter(None, (schedule.by_name.get(op) if op else kernel(name) for name, op in kernels)))

    window = (
        context(before),
        [schedule.by_name.get(op or "") or kernel(name) for name, op in own],
        context(after),
    )
    lane, of_lanes = _lanes(window[1], is_concurrent), {}
    for name in dict.fromkeys(map(lane, window[1])):
        earlier, inside, later = ([each for each in part if lane(each) == name] for part in window)
        among = {each for each in schedule.launchers if lane(each) == name}
        fitted = _fit(schedule, earlier, inside, later, among) or _fit(schedule, [], inside, [], among)
        if not fitted and name == "compute":  # Then nothing vouches for this being the graph's program.
            return [None] * len(own)
        of_lanes[name] = iter(fitted or ())
    return [next(of_lanes[lane(each)], None) for each in window[1]]
