"""Which devices take part in a collective together, from any spelling of its groups."""

import functools
import math
import re
from typing import NamedTuple

import numpy as np

from xprof_frames.support.arrays import Array

EVERYONE = "{}"
_MOST_DEVICES = 1 << 20
_LISTS = r"\{(?:\s*\{[\d, ]*\},?)*\}"
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
_MESH = r"mesh\[([^\]]*)\](?:, device_ids=\((.*?)\))? \{([^}]*)\}"
_SPELLING = re.compile(
    rf"replica_groups=({_LISTS}|\[[\d,]+\]<={_IOTA}|{_MESH})|(?P<pairs>\bsource_target_pairs={_LISTS})"
)
_AXIS = r"""['"]?([^'",=:\s]+)['"]?"""


class Groups(NamedTuple):
    """The device ids of each group of a collective."""

    members: list[list[int]]
    mesh_axis: str | None = None
    pairs: list[list[int]] | None = None  # the sources and targets of a permute

    @property
    def size(self) -> int | None:
        """The number of devices in a group; None if the groups differ."""
        sizes = set(map(len, self.members))
        return sizes.pop() if len(sizes) == 1 else None

    @property
    def shape(self) -> str:
        """`4x2` for four groups of two neighbours, and `4x2 stride 4` if their ids lie four apart."""
        if self.size is None:
            return f"{len(self.members)} uneven"
        strides = np.unique(np.diff(np.sort(self.members))).tolist()
        apart = "" if strides in ([], [1]) else f" stride {','.join(map(str, strides))}"
        return f"{len(self.members)}x{self.size}{apart}"


def spelling_in(expression: str) -> str | None:
    """The part of an instruction's text that gives its groups or its pairs."""
    spelled = _SPELLING.search(expression)
    return spelled[1] or spelled["pairs"] if spelled else None


def _numbers(text: str | None) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", text or "")]


def _lists(text: str) -> list[list[int]]:
    return [_numbers(each) for each in re.findall(r"\{([\d, ]+)\}", text)]


def _iota(dims: list[int], order: list[int]) -> Array:
    if math.prod(dims) > _MOST_DEVICES:
        raise ValueError("too many devices")
    return np.arange(math.prod(dims)).reshape(dims).transpose(order or range(len(dims)))


def _of_mesh(axes_text: str, ids_text: str | None, used_text: str) -> Groups:
    """The groups of `mesh[axes], device_ids=(ids) {used}`."""
    axes = {name: int(size) for name, size in re.findall(rf"{_AXIS}=(\d+)", axes_text)}
    ids = _iota(list(axes.values()), []).ravel()
    positions = ids
    if ids_text:
        iota = re.fullmatch(_IOTA, ids_text)
        ids = _iota(_numbers(iota[1]), _numbers(iota[2])).ravel() if iota else np.array(_numbers(ids_text))
    # Devices are in one group if their positions differ only along the used axes, or parts of axes.
    first, used = positions, re.findall(rf"{_AXIS}(?::\((\d+)\)(\d+))?", used_text)
    for name, before, part in used:
        size, later = int(part or axes[name]), list(axes.values())[list(axes).index(name) :]
        stride = math.prod(later) // (int(before or 1) * size)
        if not stride:
            raise ValueError("a part is larger than its axis")
        first = first - positions // stride % size * stride
    members = ids[np.argsort(first, kind="stable")].reshape(len(np.unique(first)), -1)
    return Groups(members.tolist(), ",".join(dict.fromkeys(name for name, _, _ in used)) or None)


def _linked(pairs: list[list[int]]) -> Groups:
    """The groups of a permute: devices that its pairs link, directly or through others."""
    rings: dict[int, list[int]] = {}
    for pair in pairs:
        small, large = sorted((rings.setdefault(each, [each]) for each in pair), key=len)
        if small is not large:
            large += small
            rings |= dict.fromkeys(small, large)
    distinct = {id(each): each for each in rings.values()}.values()
    return Groups(sorted(map(sorted, distinct)), pairs=pairs)


def _parsed(spelling: str) -> Groups:
    if mesh := re.fullmatch(_MESH, spelling):
        return _of_mesh(*mesh.groups())
    if iota := re.fullmatch(rf"\[([\d,]+)\]<={_IOTA}", spelling):
        shape, dims, order = map(_numbers, iota.groups())
        return Groups(_iota(dims, order).reshape(-1, shape[-1]).reshape(shape[0], -1).tolist())
    return _linked(_lists(spelling)) if spelling.startswith("source") else Groups(_lists(spelling))


@functools.lru_cache(maxsize=256)
def parse(spelling: str | None) -> Groups | None:
    """The groups that a spelling stands for; None if they are left implicit, or make no sense."""
    try:
        groups = _parsed(spelling or EVERYONE)
    except (ValueError, LookupError, ArithmeticError):
        return None
    ids = [each for members in groups.members for each in members]
    is_partition = ids and all(groups.members) and len(set(ids)) == len(ids) and max(ids) < _MOST_DEVICES
    return groups if is_partition else None


@functools.lru_cache(maxsize=256)
def on_mesh(spelling: str | None, mesh: str) -> str | None:
    """The same groups, spelled as axes of a mesh such as `mesh['data'=2]`; None if they run along no axes."""
    groups = parse(spelling)
    axes = [name for name, size in re.findall(rf"{_AXIS}=(\d+)", mesh.partition("]")[0][5:]) if size != "1"]
    if not groups or groups.pairs or not axes:
        return None

    def along(names: list[str]) -> str:
        return mesh + " {" + ",".join(f"'{name}'" for name in names) + "}"

    def first_group(groups: Groups | None) -> set[int]:
        return set(min(groups.members, key=min)) if groups else set()

    text = along([name for name in axes if first_group(parse(along([name]))) <= first_group(groups)])
    respelled = parse(text)
    is_same = respelled and sorted(map(sorted, respelled.members)) == sorted(map(sorted, groups.members))
    return text if is_same else None
