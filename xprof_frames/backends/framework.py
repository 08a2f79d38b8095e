"""Host ops: framework ops, tf.data iterators and input-pipeline stages."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import polars as pl

from xprof_frames.backends.base import executions
from xprof_frames.backends.base.backend import Backend
from xprof_frames.backends.base.executions import Ops
from xprof_frames.core import event_data, layout, stat_columns
from xprof_frames.core.names import none_if_empty, parse_framework_ops
from xprof_frames.core.shard import Shard
from xprof_frames.support.arrays import Array, in_threads, number_distinct, subset

_Found = tuple[Array, Array, pl.DataFrame]  # events, the definition of each, the definitions
_MAY_BE_OP = "(?i)^memcpy|:[^: ]|:$|^Iterator:"  # spares most names the slower parsing


def _parsed(texts: pl.Series) -> pl.DataFrame:
    """The definitions that `name:type` texts give, and whether each text `parses` as an op."""
    parsed = parse_framework_ops(texts).with_columns(text=texts)
    return parsed.select(
        name="op_name",
        category="op_type",
        provenance=pl.when(pl.col("op_name") != pl.col("text")).then("text"),
        parses="parses",
    )


def _by_name(shard: Shard, lines: Array, stages: Array) -> _Found:
    """The events of these lines whose name parses as an op, other than the `stages`."""
    space, names = shard.space, shard.space.metadata["name"]
    on_host = np.isin(space.metadata["plane"].to_numpy(), space.lines["plane"].to_numpy()[lines])
    entries = np.flatnonzero(on_host & names.str.contains(_MAY_BE_OP).fill_null(False).to_numpy())
    parsed = _parsed(names[entries])
    entries, parsed = entries[parsed["parses"].to_numpy()], parsed.filter("parses")
    numbers = np.full(len(names), -1, np.int32)
    numbers[entries] = np.arange(len(entries))
    is_op = numbers >= 0
    batches = space.batches(lines) if len(entries) else []
    named = in_threads(lambda rows: subset(rows, np.flatnonzero(is_op[space.events.metadata[rows]])), batches)
    rows = np.concatenate([np.empty(0, np.int64), *named])
    rows = rows[~np.isin(rows, stages)]
    return rows, numbers[space.events.metadata[rows]], parsed


def _by_stage(shard: Shard, stages: Array) -> _Found:
    """The input-pipeline stages among these events: those that also have a category."""
    space = shard.space
    rows = stages[stat_columns.has(space.event_stats, "_ipl_stage_cat", stages)]
    marks = stat_columns.fingerprints(space.event_stats, ["_ipl_stage_id", "_ipl_stage_cat"], rows)
    numbers, first = number_distinct(space.events.metadata[rows], *marks)
    columns = {
        "name": event_data.stored_names(shard, rows[first]),
        "category": event_data.own_stat(shard, "_ipl_stage_cat", rows[first], pl.String),
        "program_id": event_data.own_stat(shard, "_ipl_stage_id", rows[first]),
    }
    return rows, numbers, pl.DataFrame(columns).with_columns(category=none_if_empty(pl.col("category")))


def _by_stat(shard: Shard, rows: Array) -> _Found:
    """These events as the ops that their `tf_op` names."""
    rows = rows[(event_data.own_stat(shard, "tf_op", rows).fill_null("") != "").to_numpy()]
    numbers, first = number_distinct(
        np.zeros(len(rows), np.uint8), *stat_columns.fingerprints(shard.space.event_stats, ["tf_op"], rows)
    )
    return rows, numbers, _parsed(event_data.own_stat(shard, "tf_op", rows[first]))


def _candidates(shard: Shard) -> list[_Found]:
    """What each of the three rules finds on the hosts' threads."""
    space, lines = shard.space, layout.lines_of(shard, "HOST", "thread")

    def having(stat: str) -> Array:
        rows = stat_columns.owners_of(space.event_stats, stat)
        return rows[np.isin(space.line_of(rows), lines)]

    stages, annotated = having("_ipl_stage_id"), having("tf_op")
    named = [_by_name(shard, lines, stages)]
    if len(stages):
        named.append(_by_stage(shard, stages))
    if len(annotated):
        named.append(_by_stat(shard, annotated))
    return named


class Threads(Backend):
    core_type, side, plane_pattern = "HOST", "host", layout.HOST_PLANE
    line_kinds: ClassVar[Mapping[str, str]] = {}
    other_line_kind = "thread"

    def ops(self, shard: Shard) -> Ops:
        """An event with both an op's name and a `tf_op` gives two ops, the second nested in the first."""
        events, numbers_by_rule, described = zip(*_candidates(shard), strict=True)
        rows = np.concatenate(events)
        if not len(rows):
            return executions.NO_OPS
        firsts = np.cumsum([0, *(each.height for each in described[:-1])])
        numbers = np.concatenate([each + first for each, first in zip(numbers_by_rule, firsts, strict=True)])
        order = np.argsort(rows, kind="stable")
        rows, numbers = rows[order], numbers[order]

        planes = shard.space.lines["plane"].to_numpy()[shard.space.line_of(rows)]
        ops, first = number_distinct(numbers, planes)
        # Renumber in order of appearance: where two share a name, XProf keeps the first one's category.
        ops, first = np.argsort(np.argsort(first))[ops], np.sort(first)
        definitions = pl.concat(described, how="diagonal")[numbers[first]].with_columns(
            plane_row=planes[first],
            core_type=pl.lit(self.core_type),
            is_counted=shard.space.planes["name"][planes[first]] == layout.HOST_PLANE,
        )
        return Ops.of(definitions, executions.executions_of(shard, rows, ops))
