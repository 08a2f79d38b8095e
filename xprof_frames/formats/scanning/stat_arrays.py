"""The arrays that the scanner's tasks fill with stats, laid out from what its first pass counted.

A slot is one stat id on one plane, as one task met it. A column is all slots of one name. Each task
writes its share of a column right after that of the task before it. Two things take no memory: the kinds
of a column that has only one, and the owners of a column that always comes right after another.
"""

import functools
from collections.abc import Sequence

import numpy as np
import polars as pl

from xprof_frames.formats.space import Kind, Stat, Stats
from xprof_frames.support.arrays import Array, bounds_of

# native/scan.h gives the meaning of these fields.
SLOT = np.dtype([(name, np.int64) for name in ("number", "plane", "id", "uses", "kinds", "follows")])
_COLUMN = np.dtype([(name, np.int64) for name in ("next", "end", "kinds")])
_FIRST_SYMBOL_BIT = 1 << Kind.STR


def _owner_sources(columns: Array, followed: Array, totals: Array) -> Array:
    """Per column, the first of the columns that have its very owners.

    `followed` is per slot the column that it always follows, or -1. If every value of a column follows one
    of another, and that has no more values, then they come in pairs.
    """
    sources = np.empty(len(totals), np.int64)
    sources[columns] = followed
    is_paired = (sources >= 0) & (totals[sources] == totals)
    is_paired[columns[followed != sources[columns]]] = False
    sources = np.where(is_paired, sources, np.arange(len(totals)))
    for _ in range(len(totals).bit_length()):  # each round halves the way to the head of a chain
        sources = sources[sources]
    return sources


class StatArrays:
    def __init__(self, slots_of_tasks: Sequence[Array], names: Sequence[str]) -> None:
        """`names` has the stat name of each slot, task after task."""
        self._names = sorted(set(names))
        numbers = {name: number for number, name in enumerate(self._names)}
        columns = np.array([numbers[name] for name in names], np.int64)
        slot_counts = np.array(list(map(len, slots_of_tasks)))
        slots, first_slots = np.concatenate(slots_of_tasks), bounds_of(slot_counts)
        tasks = np.repeat(np.arange(len(slot_counts)), slot_counts)
        self.column_of_slot = np.split(columns, first_slots[1:-1])

        self._counts = np.zeros((len(slot_counts), len(numbers)), np.int64)
        np.add.at(self._counts, (tasks, columns), slots["uses"])
        self._totals = totals = self._counts.sum(axis=0)
        self._kinds = np.zeros(len(numbers), np.int64)
        np.bitwise_or.at(self._kinds, columns, slots["kinds"])
        self._is_mixed = (self._kinds & (self._kinds - 1)) != 0
        followed = np.where(slots["follows"] < 0, -1, columns[first_slots[tasks] + slots["follows"]])
        self._owner_sources = _owner_sources(columns, followed, totals)

        # Columns that need all three arrays come first, so that two of the arrays can end early.
        needs_owners = self._is_mixed | (self._owner_sources == np.arange(len(numbers)))
        order = np.lexsort((~needs_owners, ~self._is_mixed))
        starts = np.empty(len(numbers), np.int64)
        starts[order] = bounds_of(totals[order])[:-1]
        self._starts = starts + np.cumsum(self._counts, axis=0) - self._counts
        self.arrays = (
            np.empty(totals[needs_owners].sum(), np.uint32),
            np.empty(totals[self._is_mixed].sum(), np.uint8),
            np.empty(totals.sum(), np.uint64),
        )

    def columns(self, task: int) -> Array:
        """The rows of each column that a task is to fill."""
        columns = np.empty(len(self._names), _COLUMN)
        columns["next"], columns["kinds"] = self._starts[task], self._kinds
        columns["end"] = self._starts[task] + self._counts[task]
        return columns

    def translate_symbols(self, task: int, meanings: Array) -> None:
        """Replace the symbol numbers that a task wrote for texts and blobs by what they mean."""
        _, kinds, bits = self.arrays
        for column in np.flatnonzero((self._kinds >= _FIRST_SYMBOL_BIT) & (self._counts[task] > 0)):
            start = self._starts[task, column]
            rows = slice(start, start + self._counts[task, column])
            symbols = kinds[rows] >= Kind.STR if self._is_mixed[column] else slice(None)
            bits[rows][symbols] = meanings[bits[rows][symbols].view(np.int64)]

    def stats(self, texts: pl.Series, blobs: pl.Series) -> Stats:
        owners, kinds, bits = self.arrays
        starts, totals = self._starts[0].tolist(), self._totals.tolist()
        rows = [slice(start, start + total) for start, total in zip(starts, totals, strict=True)]

        most = max(totals, default=0)
        constant = functools.cache(lambda bit: np.broadcast_to(np.uint8(bit.bit_length() - 1), most))

        def kinds_of(column: int) -> Array:
            return (
                kinds[rows[column]]
                if self._is_mixed[column]
                else constant(int(self._kinds[column]))[: totals[column]]
            )

        return {
            name: Stat(owners[rows[source]], kinds_of(column), bits[rows[column]], texts, blobs)
            for column, (name, source) in enumerate(zip(self._names, self._owner_sources, strict=True))
        }
