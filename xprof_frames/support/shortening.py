"""Shortening the names of a column so that they can still be told apart."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from os.path import commonprefix

_WORD = re.compile(r"(?:[^\W\d_]{1,12}|\d{1,12})[\W_]{0,3}|[\W_]{1,3}")
_ARGUMENTS = re.compile(r"(?<=[\w>])\((?=.*[,*&]).*\)$")  # of a C++ function, such as a kernel


def _forks(ordered: Sequence[str]) -> dict[str, list[int]]:
    """For each name, the positions at which it first differs from one of those before it."""
    forks: dict[str, list[int]] = {ordered[0]: []}
    for before, name in pairwise(ordered):
        shared = len(commonprefix([before, name]))  # noqa: RUF071 (these are no paths)
        forks[name] = [position for position in forks[before] if position < shared]
        if shared < len(before):  # Where the other name merely ends, no word is worth its room.
            forks[name].append(shared)
    return forks


def _joined(words: Sequence[str], kept: set[int]) -> str:
    """The kept words, with an ellipsis in place of each stretch of the others."""
    text = "".join("…" + words[n] if n and n - 1 not in kept else words[n] for n in sorted(kept))
    return text if len(words) - 1 in kept else text + "…"


def _label(name: str, forks: Sequence[int], uses: Counter[str], width: int) -> str:
    """One name in `width` letters. `uses` counts the names that have each word.

    It keeps the words at the forks and at both ends, and then their neighbours while there is room.
    """
    words = _WORD.findall(name)
    starts, last = [0, *accumulate(map(len, words[:-1]))], len(words) - 1
    arguments = _ARGUMENTS.search(name)
    kept: set[int] = set()
    tried = {-1, last + 1}

    def keep(number: int) -> None:
        tried.add(number)
        if len(_joined(words, kept | {number})) <= width:
            kept.add(number)

    def dullness(number: int) -> tuple[bool, bool, int, int]:
        """Lowest for a word that is no C++ argument, continues a kept part, is rare and is near an end."""
        is_argument = arguments is not None and starts[number] > arguments.start()
        ends_a_part = [not re.search(r"[\w-]$", words[n]) for n in (number - 1, number)]
        goes_on = (number - 1 in kept and not ends_a_part[0]) or (number + 1 in kept and not ends_a_part[1])
        return is_argument, not goes_on, uses[words[number]], min(number, last - number)

    for position in sorted(forks, reverse=True):
        keep(bisect_right(starts, position) - 1)
    keep(0)
    if not arguments:
        keep(last)
    while beside := {0, last, *(n + 1 for n in kept), *(n - 1 for n in kept)} - tried:
        keep(min(sorted(beside), key=dullness))
    return _joined(words, kept) if kept else name[: width - 1] + "…"


def shorten_apart(names: Sequence[str], width: int) -> list[str]:
    """Each name in at most `width` letters. Names that differ keep the words in which they do."""
    ordered = sorted(set(names))
    if all(len(name) <= width for name in ordered):
        return list(names)
    before, after = _forks(ordered), _forks(ordered[::-1])
    uses = Counter(word for name in ordered for word in set(_WORD.findall(name)))
    labels: dict[str, str] = {}
    taken = Counter(name for name in ordered if len(name) <= width)
    for name in (name for name in ordered if len(name) > width):
        label = _label(name, before[name] + after[name], uses, width)
        taken[label] += 1
        # With too little room for every difference, a number tells the rest apart.
        number = f"…#{taken[label]}" if taken[label] > 1 else ""
        labels[name] = label[: width - len(number)].removesuffix("…") + number if number else label
    return [labels.get(name, name) for name in names]
