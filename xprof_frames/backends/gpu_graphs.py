"""The instructions of kernels in CUDA and HIP graphs, whose events name only a `command_buffer`.

The nth kernel of a kind is the nth instruction of that kind in the schedule, if their numbers agree.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import polars as pl

from xprof_frames.arrays import number_distinct
from xprof_frames.backends import xla
from xprof_frames.model import event_data, layout, stat_columns
from xprof_frames.model.shard import Shard

if TYPE_CHECKING:
    from xprof_frames.hlo.module import Instruction, Module

GRAPH = "command_buffer"
_ANY_COLLECTIVE = "nccl "  # how the kind of every collective starts
_SECOND_HALF = "splitKreduce|PostGSU"  # of a GEMM that was split along its contracted dimension
_PROGRAM = ["plane_row", "program_id"]
_MATCHES = pl.Schema({"event_id": pl.Int64, "instruction": pl.String})
_KINDS = pl.Schema({"kind": pl.String, "instruction": pl.String, "computation": pl.String})


def matches(shard: Shard) -> pl.DataFrame:
    """The `event_id` and `instruction` of each kernel in a graph whose instruction can be found."""
    stats = (each.get("hlo_op") for each in (shard.space.event_stats, shard.space.metadata_stats))
    if not any(stat and stat.texts.str.contains(GRAPH).any() for stat in stats):
        return _MATCHES.to_frame()
    matcher = _Matcher(shard)
    found = matcher.kernels()
    # From the surest comparison to the loosest. Each takes the kernels that are still open.
    for window, with_alike in (("launch", True), ("run", True), ("run", False)):
        found = matcher.by_order(found, window, with_alike)
    # An instruction launches the same kernel each time. If it does not, the order was not the schedule's.
    is_steady = pl.col("kernel").n_unique().over(*_PROGRAM, "ordered") == 1
    instruction = pl.coalesce("instruction", pl.when("is_trusted").then("ordered"))
    of_gemm_before = pl.when(pl.col("kind") == "library gemm").then("instruction").shift().over("line")
    return (
        found.with_columns(is_steady=is_steady)
        .with_columns(
            is_trusted=(pl.col("is_steady") | pl.col("ordered").is_null()).all().over(*_PROGRAM, "kind")
        )
        .with_columns(instruction=instruction)
        .with_columns(pl.col("instruction").fill_null(pl.when("is_second_half").then(of_gemm_before)))
        .filter("in_graph")
        .select(*_MATCHES)
        .drop_nulls()
    )


def _library_kind(kernel: pl.Expr) -> pl.Expr:
    """The kind of a library's kernel, such as a GEMM or an NCCL collective, by its name. Else null."""
    from xprof_frames.hlo.schedule import LIBRARY_KINDS

    patterns = {kind: pattern for kind, (_, pattern) in LIBRARY_KINDS.items() if kind.startswith("nccl")}
    patterns[_ANY_COLLECTIVE] = "^[nr]ccl|^mscclKernel"
    patterns |= {kind: pattern for kind, (_, pattern) in LIBRARY_KINDS.items()}
    return pl.coalesce(
        pl.when(kernel.str.contains(f"(?i){pattern}")).then(pl.lit(kind))
        for kind, pattern in patterns.items()
    )


class _Matcher:
    """Compares a shard's kernels with the schedules of their programs.

    A kernel's `kind` is the name of a kernel that XLA generated, or else its `_library_kind`.
    """

    def __init__(self, shard: Shard) -> None:
        from xprof_frames.hlo.schedule import Schedule

        self._shard, self._hosts = shard, layout.planes(shard)["host_key"].to_list()
        self._schedule_of = functools.cache(Schedule)
        self._named: set[tuple[int, int, str]] = set()  # the ops that ran outside graphs
        self._launched: set[tuple[int, int, str]] = set()  # the names of the kernels that ran
        self._turn = functools.cache(Schedule.turn)

    def kernels(self) -> pl.DataFrame:
        """The kernels of programs by start, with their `kind`, and their `instruction` if only one fits."""
        shard = self._shard
        rows = event_data.having(shard, "hlo_op", layout.events_of(shard, "GPU", "ops"))
        marks = stat_columns.fingerprints(shard.space.event_stats, ["hlo_op", "program_id"], rows)
        alike, first = number_distinct(shard.space.events.metadata[rows], *marks)
        known = xla.recorded(shard, rows[first]).select(
            "program_id",
            "name",
            plane_row=event_data.spans(shard, rows[first])["plane_row"],
            kernel=event_data.stored_names(shard, rows[first]).fill_null("").str.strip_suffix(".kd"),
            in_graph=pl.col("name").str.starts_with(GRAPH).fill_null(False),
        )
        self._named = set(known.filter(~pl.col("in_graph")).select(*_PROGRAM, "name").rows())
        self._launched = set(known.select(*_PROGRAM, "kernel").rows())
        known = known.with_columns(
            library=_library_kind(pl.col("kernel")),
            is_second_half=pl.col("kernel").str.contains(_SECOND_HALF),
        )
        # Where some of NCCL's kernels do not say what they do, only the order of all collectives tells.
        library = pl.col("library")
        is_vague = ((library == _ANY_COLLECTIVE) & pl.col("in_graph")).any().over(_PROGRAM)
        known = known.with_columns(
            library=pl.when(is_vague & library.str.starts_with(_ANY_COLLECTIVE))
            .then(pl.lit(_ANY_COLLECTIVE))
            .when(~pl.col("is_second_half"))
            .then(library)
        )
        described = known.select(*_PROGRAM, "name", "kernel", "library", "in_graph").rows()
        known = known.hstack(pl.DataFrame([self._identify(*row) for row in described], _KINDS, orient="row"))
        return (
            known.drop("name", "library")[alike]
            .with_columns(
                event_id=rows,
                line=shard.space.line_of(rows),
                start_ps=layout.own_times(shard, rows)[0],
                launch=event_data.stat(shard, "correlation_id", rows),
                run=xla.run_ids(shard, rows),
                ordered=pl.lit(None, pl.String),
            )
            .sort("start_ps", "event_id")
        )

    def _module(self, plane: int, program_id: int | None) -> Module | None:
        from xprof_frames.hlo import programs

        model = programs.model(self._shard, self._hosts[plane], program_id)
        return model.module if model else None

    def _candidates(
        self, module: Module, plane: int, program_id: int, kind: str, with_alike: bool = True
    ) -> list[Instruction]:
        """The instructions that may have launched a kernel of this kind in a graph."""
        from xprof_frames.hlo.schedule import LIBRARY_KINDS, kernel_name, unwrapped

        schedule = self._schedule_of(module)
        if kind in (_ANY_COLLECTIVE, *LIBRARY_KINDS):
            found = [
                one
                for each in LIBRARY_KINDS
                if each.startswith(kind)
                for one in schedule.of_kind.get(each, ())
            ]
        elif not with_alike:
            found = schedule.of_kind[kind]
        else:
            found = [
                each
                for each in schedule.sharing(kind)
                if kernel_name(each) == kind or (plane, program_id, kernel_name(each)) not in self._launched
            ]
        return [
            each
            for each in found
            if self._named.isdisjoint((plane, program_id, one.name) for one in (each, unwrapped(each)))
        ]

    def _identify(
        self, plane: int, program_id: int, name: str, kernel: str, library: str | None, in_graph: bool
    ) -> tuple[str | None, str | None, str | None]:
        """A kernel's `kind`, and its `instruction` and `computation` if only one instruction fits."""
        if (module := self._module(plane, program_id)) is None:
            return None, None, None
        if in_graph:
            kind = kernel if kernel in self._schedule_of(module).of_kind else library
            fitting = self._candidates(module, plane, program_id, kind) if kind else []
        else:
            kind, fitting = None, [module.by_name[name]] if name in module.by_name else []
        if len(fitting) != 1:
            return kind, None, None
        return kind, fitting[0].name, fitting[0].computation.name

    def by_order(self, kernels: pl.DataFrame, window: str, with_alike: bool) -> pl.DataFrame:
        """Name instructions in `ordered`, where a `launch` or `run` has the kernels that the schedule has.

        `with_alike` assumes that a fusion with no kernel of its own uses that of an equal fusion.
        """
        is_open = pl.col("kind").is_not_null() & pl.col("instruction").is_null() & pl.col("ordered").is_null()
        place = [*_PROGRAM, window]
        waiting = kernels.with_row_index().filter(is_open)
        if window == "launch":
            waiting = waiting.drop_nulls(window)
        waiting = waiting.with_columns(
            count=pl.len().over(*place, "kind"), nth=pl.int_range(pl.len()).over(*place, "kind")
        )
        shapes = [*_PROGRAM, "kind", "count"]
        distinct = waiting.select(shapes).unique()
        turns = pl.DataFrame(
            [self._order(with_alike, *row) for row in distinct.rows()],
            {"computation": pl.String, "is_entry": pl.Boolean, "order": pl.List(pl.String)},
            orient="row",
        ).hstack(distinct)
        # The kernels that are known tell how often their computation ran.
        seen = (
            kernels.drop_nulls("instruction").group_by(*place, "computation", "instruction", "kernel").len()
        )
        seen = seen.group_by(*place, "computation").agg(seen=pl.col("len").min())
        turns = turns.with_columns(length=pl.col("order").list.len()).filter(pl.col("length") > 0)
        orders = turns["order"].explode()
        turns = turns.with_columns(first=pl.col("length").cum_sum() - pl.col("length")).drop("order")
        length, once = pl.col("length"), pl.col("is_entry") & pl.col(window).is_not_null()
        times = pl.when(once).then(1).otherwise(pl.col("seen").fill_null(pl.col("count") // length))
        fitting = (
            waiting.select("index", "nth", window, *shapes)
            .join(turns, on=shapes)
            .join(seen, on=[*place, "computation"], how="left", nulls_equal=True)
            .filter(pl.col("count") == times * length)
            .select("index", at=pl.col("first") + pl.col("nth") % length)
            .sort("index")
        )
        return kernels.with_columns(
            kernels["ordered"].clone().scatter(fitting["index"], orders[fitting["at"]])
        )

    def _order(
        self, with_alike: bool, plane: int, program_id: int, kind: str, count: int
    ) -> tuple[str | None, bool, list[str]]:
        """The computation that launches `count` such kernels, whether it is the entry, and their order."""
        module = self._module(plane, program_id)
        chosen = tuple(self._candidates(module, plane, program_id, kind, with_alike)) if module else ()
        if not module or not chosen or not (turn := self._turn(self._schedule_of(module), chosen, count)):
            return None, False, []
        computation, instructions = turn
        return computation.name, computation is module.entry, [each.name for each in instructions]
