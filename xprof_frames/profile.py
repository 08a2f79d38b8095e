"""The Profile. Its methods are the documented surface, and leave the work to the layers below."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, overload

import polars as pl

from xprof_frames.core import lazy
from xprof_frames.core.history import History
from xprof_frames.core.host import Host, by_run, tag_schema
from xprof_frames.core.running.runner import PerShard, Plan, run
from xprof_frames.core.schema import Table
from xprof_frames.core.shard import Shard, Shards
from xprof_frames.directory import ANSWERS, answer_named
from xprof_frames.files.locations import PathLike
from xprof_frames.support.errors import UsageError, expect, listing, require
from xprof_frames.support.units import time_argument
from xprof_frames.tables.ops import ops as ops_table
from xprof_frames.tables.raw import events, structure

if TYPE_CHECKING:
    import pyarrow as pa
    from duckdb import DuckDBPyConnection

    from xprof_frames.answers.costs.given_costs import Costs
    from xprof_frames.edit import dumps
    from xprof_frames.proto.op_metrics_pb2 import OpMetricsDb

By = str | Sequence[str]


class Profile:
    """One or more runs, each of one or more hosts. Immutable, and safe to share between threads.

    Get one from `read`, `scan`, `example`, `capture` or `from_events`. Tables are LazyFrames, and
    answers are DataFrames. Every one has `run`, and runs are never summed together.

    >>> p = xf.example()
    >>> p.op_metrics(by="category")["category"][0]
    'convolution fusion'
    """

    __slots__ = ("_history", "_shards")

    def __init__(self, _hosts: Iterable[Host] | Shards, _history: History | None = None, /) -> None:
        self._shards = _hosts if isinstance(_hosts, Shards) else Shards(_hosts)
        self._history = _history or History.of(self._hosts)

    # Tables

    @property
    def events(self) -> pl.LazyFrame:
        """Every XEvent, with a column per stat. Lines overlap in time, so add up `ops` instead.

        >>> xf.example().events.filter(line="Steps").select(pl.len()).collect().item()
        32
        """
        return events.table(self._shards)

    @property
    def ops(self) -> pl.LazyFrame:
        """Every execution of an op, with the same columns on TPU, GPU, CPU and host.

        >>> xf.example().ops.filter(category="all-reduce").select(pl.len()).collect().item()
        32
        """
        return ops_table.table(self._shards)

    @property
    def module_runs(self) -> pl.LazyFrame:
        """Every execution of a program on a device.

        >>> xf.example().module_runs.filter(device="TPU:0").collect()["step"].to_list()
        [0, 1, 2, 3, 4, 5, 6, 7]
        """
        from xprof_frames.tables.timeline import timeline_tables

        return self._rows(timeline_tables.MODULE_RUNS, timeline_tables.module_run_rows)

    @property
    def host_events(self) -> pl.LazyFrame:
        """Every event on the hosts' threads, with its role for the device.

        >>> xf.example("h100_gpt").host_events.filter(role="call").collect()["label"][0]
        'train_step'
        """
        from xprof_frames.tables.host import host_events

        return self._rows(host_events.HOST_EVENTS, host_events.table_rows)

    @property
    def launches(self) -> pl.LazyFrame:
        """Every run of a program, with the call that started it.

        >>> xf.example("h100_gpt").launches.select("module", "function", "paired_by").collect().row(0)
        ('jit_train_step', 'train_step', 'ids')
        """
        from xprof_frames.tables.host import launches

        return self._rows(launches.LAUNCHES, launches.table_rows)

    @property
    def transfers(self) -> pl.LazyFrame:
        """Every collective and copy, from its start to its done.

        >>> xf.example().transfers.select(pl.col("kind").unique().sort()).collect()["kind"].to_list()
        ['all-gather', 'all-reduce', 'copy']
        """
        from xprof_frames.answers.communication import transfers

        return transfers.table(self._shards)

    @property
    def states(self) -> pl.LazyFrame:
        """Each device's time, cut into stretches of compute, exposed collective, exposed copy and idle.

        >>> xf.example().states.filter(device="TPU:0").head(2).collect()["state"].to_list()
        ['compute', 'idle']
        """
        from xprof_frames.tables.timeline import timeline_tables

        return self._rows(timeline_tables.STATES, timeline_tables.state_rows)

    @property
    def counters(self) -> pl.LazyFrame:
        """Every sample of a GPU's hardware counters, where the capture asked for them.

        >>> xf.example().counters.collect().columns
        ['run', 'host', 'device', 'counter', 'time_ps', 'value']
        """
        from xprof_frames.tables.timeline import counters

        return self._rows(counters.COUNTERS, counters.samples)

    @property
    def stats(self) -> pl.LazyFrame:
        """Every stat of every plane, metadata entry and event, as stored.

        >>> xf.example().stats.filter(name="device_type_string").collect()["value"][0]
        'synthetic TPU'
        """
        return structure.stats_table(self._shards)

    @property
    def planes(self) -> pl.LazyFrame:
        """Every plane, with a column per plane stat.

        >>> xf.example().planes.filter(core_type="TENSOR_CORE").collect()["device"].to_list()
        ['TPU:0', 'TPU:1', 'TPU:2', 'TPU:3']
        """
        return structure.planes_table(self._shards)

    @property
    def lines(self) -> pl.LazyFrame:
        """Every line.

        >>> xf.example().lines.filter(device="TPU:0").collect()["line"].to_list()
        ['Steps', 'XLA Modules', 'XLA Ops', 'Async XLA Ops']
        """
        return self._rows(structure.LINES, structure.line_rows)

    @property
    def hlo(self) -> pl.LazyFrame:
        """Every HLO instruction, with shapes, source lines and estimated costs.

        >>> xf.example().hlo.filter(opcode="all-reduce").collect()["group_size"].item()
        4
        """
        from xprof_frames.answers.costs import hlo

        return hlo.table(self._shards)

    @property
    def hlo_edges(self) -> pl.LazyFrame:
        """Every operand of every HLO instruction: what feeds what.

        >>> xf.example().hlo_edges.filter(to_opcode="all-reduce").collect()["operand_index"].to_list()
        [0]
        """
        from xprof_frames.answers.costs import hlo

        return hlo.edge_table(self._shards)

    @property
    def buffers(self) -> pl.LazyFrame:
        """Every logical buffer of every program, with its size, its life and the code that made it.

        >>> xf.example("jax_cpu").buffers.filter("is_live_at_peak").collect()["memory_space"][0]
        0
        """
        from xprof_frames.answers.memory import buffers

        return buffers.table(self._shards)

    @property
    def flows(self) -> pl.LazyFrame:
        """Pairs of linked events: launch and kernel, producer and consumer.

        >>> xf.example().flows.collect()["from_name"][0]
        'DoEnqueueProgram'
        """
        return self._rows(structure.FLOWS, structure.flow_rows)

    @property
    def diagnostics(self) -> pl.LazyFrame:
        """Problems in the files. Collecting this parses all HLO, to check it.

        >>> xf.example().diagnostics.collect().height
        0
        """
        from xprof_frames.diagnosis import diagnostics

        return diagnostics.table(self._shards, pl.concat([self._history.unread, self._history.lost_runs]))

    @property
    def runs(self) -> pl.DataFrame:
        """The runs, with their hosts, files and hardware. It is small, and so a DataFrame.

        >>> xf.example().runs.select("run", "devices").rows()
        [('synthetic_tpu', 4)]
        """
        return self._answer("runs")

    def peek(self, table: str = "ops", rows: int = 10) -> pl.DataFrame:
        """The first rows of any table or answer, without the columns that are empty in them.

        >>> xf.example().peek("events", 3).height
        3
        """
        head = self._table(table).head(rows).collect()
        return head.select(column.name for column in head if column.count() or not head.height)

    def to_arrow(self, table: str = "events") -> pa.Table:
        """Any table or answer as Arrow, with text as dictionaries.

        >>> xf.example().to_arrow("idle").num_rows
        8
        """
        from xprof_frames.edit import export

        return export.to_arrow(self._table(table).collect())

    @overload
    def sql(self, query: str, /, *, lazy: Literal[False] = False, **frames: Any) -> pl.DataFrame: ...
    @overload
    def sql(self, query: str, /, *, lazy: Literal[True], **frames: Any) -> pl.LazyFrame: ...
    def sql(self, query: str, /, *, lazy: bool = False, **frames: Any) -> pl.DataFrame | pl.LazyFrame:
        """Polars SQL over the tables and answers, and over your own frames, passed by name.

        >>> teams = pl.DataFrame({"category": ["all-reduce"], "team": ["network"]})
        >>> xf.example().sql("select distinct team from ops join teams using (category)", teams=teams).item()
        'network'
        """
        from xprof_frames import catalog
        from xprof_frames.sql import queries

        return queries.sql(query, catalog.IN_SQL, self._table, frames, lazy)

    def duckdb(self) -> DuckDBPyConnection:
        """A new DuckDB connection in which every table and answer is a view, computed when queried.

        It needs the `duckdb` extra.

        >>> xf.example().duckdb().sql("select count(*) from steps where device = 'TPU:0'").fetchall()
        [(8,)]
        """
        from xprof_frames import catalog
        from xprof_frames.sql import duck

        return duck.connect(catalog.IN_SQL, self._table)

    # Answers

    def summary(self, *, tokens_per_step: float | None = None) -> str:
        """Hardware, completeness, step time, where the time goes, top ops and findings, on one screen.

        It describes the steady steps, where there are any. For scripts, see `overview` and `findings`.

        Args:
            tokens_per_step: The tokens of a step, over all devices, to give tokens per second.

        >>> print(xf.example().summary())
        Run          synthetic_tpu
        Hardware     synthetic TPU: 4 devices on 1 host, ...
        """
        from xprof_frames.diagnosis import screen, summary

        plan = summary.plan(self._hosts, self._history.unread, tokens_per_step)
        return screen.as_text(run(self._shards, plan))

    def overview(self) -> pl.DataFrame:
        """The summary's figures as numbers, a row per run: step time, shares of time, causes of idle, MFU.

        >>> xf.example().overview().select("devices", "steady_steps", "is_complete").row(0)
        (4, 7, True)
        """
        return self._answer("overview")

    def budget(self, by: By | None = None, *, depth: int | None = None) -> pl.DataFrame:
        """Where every millisecond of the mean step goes. Its parts add up to the step.

        Args:
            by: Split the parts by `"layer"`, `"phase"`, `"family"`, `"user_line"`, `"op"` and the like.
            depth: With `by="layer"`, how many of its parts to keep.

        >>> xf.example("h100_gpt").budget().select("part", pl.col("share").round(1)).row(0)
        ('model_flops', 0.4)
        """
        return self._answer("budget", by, depth)

    def explain(self, name: str) -> str:
        """All that is known of an op, a family, a layer, or a line such as `"model.py:42"`.

        >>> print(xf.example().explain("all-reduce.26"))
        Time ...
        """
        from xprof_frames.diagnosis import explain, screen

        expect("name", name, str, "the name of an op, a family, a layer or a line")
        self._one_run("explain")
        return screen.as_text(run(self._shards, explain.plan(name, self._history.unread)))

    def findings(self, rules: By | None = None) -> pl.DataFrame:
        """Why each run is slow, most time at stake first, with advice and SQL that shows the evidence.

        Args:
            rules: Only these, such as `"input_bound"`. By default all.

        >>> p = xf.example()
        >>> first = p.findings().row(0, named=True)
        >>> first["rule"], p.sql(first["query"])["name"][0]
        ('exposed_collective', 'all-reduce.26')
        """
        return self._answer("findings", rules)

    def op_metrics(self, by: By = "op", *, side: str | None = None, depth: int | None = None) -> pl.DataFrame:
        """Counts, times, shares, FLOPs and bytes, most self time first.

        Args:
            by: `"op"`, `"source_line"` (or `"source"`), or any columns of `ops`, such as `category`,
                `module`, `scope`, `framework_op`, `device`, `host` or `step`.
            side: `"device"` or `"host"`. By default device ops, or host ops in a run that has none.
            depth: With `by="scope"` or `"layer"`, how many of its parts to keep.

        >>> xf.example().op_metrics("scope", depth=2)["scope"][0]
        'jit(train_step)/model'
        """
        return self._answer("op_metrics", by, side, depth, tag_schema(self._hosts).names())

    def op_metrics_db(
        self, side: str = "device", *, complete: bool = True, estimate_costs: bool = True
    ) -> OpMetricsDb:
        """One run's OpMetricsDb, with all its ops.

        Args:
            side: `"device"` or `"host"`.
            complete: False gives XProf's own, which counts CUDA graphs and XLA:CPU ops as idle.
            estimate_costs: Include FLOPs and bytes that are derived from HLO.

        >>> db = xf.example().op_metrics_db()
        >>> db.total_time_ps > db.total_op_time_ps > 0
        True
        """
        from xprof_frames.xprof import database

        require("side", side, ops_table.SIDES)
        self._one_run("an OpMetricsDb")
        plan = PerShard(database.of_shard, (side, complete, estimate_costs), database.added)
        db: OpMetricsDb = run(self._shards, plan)
        return db

    def idle(self) -> pl.DataFrame:
        """Busy and idle time per device, with XProf's figures beside them.

        >>> xf.example().idle().filter(device="TPU:0")["idle_share"].item() < 0.1
        True
        """
        return self._answer("idle")

    def idle_gaps(self, *, min_duration_ps: int | str = 0) -> pl.DataFrame:
        """Each gap on a device, longest first, with the ops around it and what the host was doing.

        >>> xf.example().idle_gaps()["host_activity"][0]
        'Iterator::Prefetch'
        """
        return self._answer("idle_gaps", min_duration_ps)

    def idle_causes(self, by: By = ("cause", "subject")) -> pl.DataFrame:
        """Idle time by `cause`, `subject`, `host`, `device` or `step`, most time first.

        >>> xf.example().idle_causes().select("cause", "subject").row(0)
        ('input', 'Iterator::Prefetch')
        """
        return self._answer("idle_causes", by)

    def clocks(self) -> pl.DataFrame:
        """Each device's clock offset from its host, with its bounds and how it was found.

        >>> xf.example().clocks().select("device", "offset_ps", "method").row(0)
        ('TPU:0', 0, 'ids')
        """
        return self._answer("clocks")

    def offloads(self) -> pl.DataFrame:
        """Each SparseCore execution, with its launch, its delay and how long the TensorCore waited.

        >>> xf.example().offloads().select("launch_delay_ps", "status").row(0)
        (4000000, 'matched')
        """
        return self._answer("offloads")

    def steps(self) -> pl.DataFrame:
        """Each step of each device, split into compute, exposed collective, exposed copy and idle.

        >>> xf.example().steps().filter(device="TPU:0")["is_warmup"].to_list()[:3]
        [True, False, False]
        """
        return self._answer("steps")

    def calls(self, pattern: str = "", *, kind: str | None = None, each: bool = False) -> pl.DataFrame:
        """Device time per call of the ops, kernels, modules and scopes that match.

        Args:
            pattern: A regular expression, which may match anywhere in a name.
            kind: Only `"op"`, `"module"` or `"scope"`.
            each: Give the single calls, not their statistics.

        >>> xf.example().calls("train_step", kind="module").select("name", "count").rows()
        [('jit_train_step', 32)]
        """
        return self._answer("calls", pattern, kind, each)

    def step_kinds(self) -> pl.DataFrame:
        """Each kind of step, such as a decode or a prefill of one length, with its count and its times.

        >>> xf.example().step_kinds().select("kind", "steps").rows()
        [('train_step', 8)]
        """
        return self._answer("step_kinds")

    def overlap(self) -> pl.DataFrame:
        """Compute, collective and copy time per device, hidden and exposed.

        >>> (xf.example().overlap()["hidden_collective_ps"] > 0).sum()
        4
        """
        return self._answer("overlap")

    def collectives(self, by: By = "op") -> pl.DataFrame:
        """Each collective op, with its size, exposed time and bandwidth.

        >>> xf.example().collectives()["kind"].to_list()
        ['all-reduce', 'all-gather']
        """
        return self._answer("collectives", by)

    def copies(self, by: By = "op") -> pl.DataFrame:
        """Each copy op, with its direction, size, exposed time and rate.

        >>> xf.example().copies(by="direction").columns[:3]
        ['run', 'name', 'direction']
        """
        return self._answer("copies", by)

    def compilations(self) -> pl.DataFrame:
        """Each compilation, with its function, its time and, for a recompile, the arguments that changed.

        >>> xf.example().compilations().filter("is_recompile").height
        0
        """
        return self._answer("compilations")

    def stragglers(self, by: str = "device", *, on: str | None = None) -> pl.DataFrame:
        """Who comes last, how often and by how much, with clock offsets removed.

        Args:
            by: `"device"` or `"host"`.
            on: `"collectives"` or `"steps"`. By default collectives, or steps where there are none.

        >>> xf.example().stragglers()["device"][0]
        'TPU:2'
        """
        return self._answer("stragglers", by, on)

    def critical_path(self, by: By | None = None, *, depth: int | None = None) -> pl.DataFrame:
        """The chain of stretches that sets the time of each step, across devices and hosts.

        Args:
            by: Sum the path's time by `"op"`, `"cause"`, `"layer"`, `"host"`, `"device"`, `"step"` or other
                columns that describe an op. Only steady steps count, unless it is by step.
            depth: With `by="scope"` or `"layer"`, how many of its parts to keep.

        >>> xf.example().critical_path("cause")["cause"].to_list()[:2]
        ['compute', 'collective']
        """
        return self._answer("critical_path", by, depth)

    def what_if(
        self,
        *conditions: pl.Expr | str | bool,
        speedup: float | None = None,
        without: By | None = None,
        **constraints: object,
    ) -> pl.DataFrame:
        """The step time that each run would have, by a replay of its dependencies.

        Args:
            conditions: The ops that get faster, chosen as in `filter`, together with `constraints`.
            speedup: How many times faster they get, by default 2. With no condition, it holds for all ops.
            without: The waits to remove: any of `"stragglers"`, `"collectives"`, `"copies"` and `"host"`.

        >>> xf.example().what_if(category="convolution fusion", without="stragglers")["speedup"].item() > 1.4
        True
        """
        from xprof_frames.answers.replay import what_if

        what_if.check(speedup, without)
        savings = None
        if conditions or constraints:
            savings = what_if.savings(self.filter(*conditions, **constraints)._shards, speedup or 2)
        elif speedup:
            savings = what_if.savings(self._shards, speedup)
        return self._answer("what_if", savings, without)

    def kernels(self) -> pl.DataFrame:
        """GPU kernels, with grid, block, registers, shared memory and occupancy.

        >>> xf.example("synthetic_gpu").kernels().select("grid_x", "block_x").row(0)
        (132, 256)
        """
        return self._answer("kernels")

    def roofline(
        self,
        by: By = "op",
        *,
        depth: int | None = None,
        peak_flops_per_s: float | str | None = None,
        peak_bytes_per_s: float | str | None = None,
        costs: Costs = None,
    ) -> pl.DataFrame:
        """How close ops come to the device's peaks: their intensity, rates, share of peak and bound.

        Args:
            by: The groups, as in `op_metrics`.
            depth: With `by="scope"` or `"layer"`, how many of its parts to keep.
            peak_flops_per_s: The peak of one device, such as `"989T"`; by default from the trace.
            peak_bytes_per_s: The bandwidth of its main memory, by default from the trace.
            costs: The FLOPs and bytes of your own kernels; see docs/roofline.md.

        >>> xf.example().roofline("category").select("category", "bound").row(0)
        ('convolution fusion', 'compute')
        """
        return self._answer("roofline", by, depth, peak_flops_per_s, peak_bytes_per_s, costs)

    def utilization(
        self,
        by: By = "run",
        *,
        depth: int | None = None,
        costs: Costs = None,
        peak_flops_per_s: float | str | None = None,
        peak_bytes_per_s: float | str | None = None,
    ) -> pl.DataFrame:
        """MFU and hardware FLOPs utilization over step time. The arguments are those of `roofline`.

        >>> xf.example().utilization().select(pl.col("mfu").is_between(0, 1)).item()
        True
        """
        return self._answer("utilization", by, depth, costs, peak_flops_per_s, peak_bytes_per_s)

    def memory(self) -> pl.DataFrame:
        """Allocator use after each allocation and deallocation, with its peak.

        >>> xf.example().memory().filter("is_peak")["allocator"].to_list()
        ['HBM']
        """
        return self._answer("memory")

    def peak_memory(
        self, by: By | None = None, *, depth: int | None = None, batch_scale: float | None = None
    ) -> pl.DataFrame:
        """The most memory that each program needs at once on a device, largest first.

        Args:
            by: Split each peak by `"source_line"`, or by any columns of `buffers`, such as `kind` or `layer`.
            depth: With `by="scope"` or `"layer"`, how many of its parts to keep.
            batch_scale: Predict the peak for a batch this many times as large.

        >>> xf.example("jax_cpu").peak_memory().select(pl.col("peak_bytes") <= pl.col("total_bytes")).row(0)
        (True,)
        """
        return self._answer("peak_memory", by, depth, batch_scale)

    def recomputing(self, *, depth: int | None = None) -> pl.DataFrame:
        """What `jax.checkpoint` around each layer would save at the peak, and cost per step.

        >>> xf.example("h100_gpt").recomputing(depth=1)["layer"].sort().to_list()[:2]
        ['layer_0', 'layer_1']
        """
        return self._answer("recomputing", depth)

    def memory_timeline(self) -> pl.DataFrame:
        """The bytes that each program has in use over its schedule, the largest program first.

        >>> p = xf.example("jax_cpu")
        >>> p.memory_timeline()["bytes_in_use"].max() == p.peak_memory()["peak_bytes"][0]
        True
        """
        return self._answer("memory_timeline")

    def timeline(
        self, start_ps: int | str | None = None, end_ps: int | str | None = None, *, bins: int = 200
    ) -> pl.DataFrame:
        """What each device did in a window: op by op up to 2,000 ops, else in bins.

        >>> xf.example().timeline(10**9, 2 * 10**9)["activity"].unique().sort().to_list()
        ['collective', 'compute']
        """
        return self._answer("timeline", start_ps, end_ps, bins)

    def trend(
        self,
        metric: str = "self_time_ps",
        by: By | None = None,
        *,
        per: str | None = None,
        depth: int | None = None,
    ) -> pl.DataFrame:
        """One metric over the runs, in order of their start.

        Args:
            metric: `"step_time_ps"` (from start to start), `"device_time_ps"`, a number of `op_metrics`,
                or `"peak_bytes"`, the memory of the largest program.
            by: The groups, as in `op_metrics`. By default the whole run.
            per: `"step"` or `"run"`. By default per step, if every run has steps.
            depth: With `by="scope"` or `"layer"`, how many of its parts to keep.

        >>> xf.example("synthetic_tpu", "synthetic_tpu_slower").trend()["relative_change"][1] > 0.05
        True
        """
        return self._answer("trend", metric, by, per, depth)

    # Selections and edits

    def filter(self, *predicates: pl.Expr | str | bool, **constraints: object) -> Profile:
        """The events that pass, given as expressions or SQL, or as `column=value` or `column=[values]`.

        Conditions take the columns of `events`, and those that only `ops` has, such as `scope`, which
        are null for other events. A column that both have, such as `device`, takes the op's value too.

        Events keep their ids, steps and self times: a loop does not absorb the children that were
        removed. Lines and planes that are left with no events go too.

        >>> xf.example().filter(pl.col("step") >= 2, device="TPU:0").steps().height
        6
        >>> xf.example().filter(category=["all-reduce", "infeed"]).op_metrics()["name"][0]
        'all-reduce.26'
        """
        from xprof_frames.edit import selection

        condition = selection.condition_of(predicates, constraints, self._hosts)
        return self._narrowed(selection.keep(self._shards, condition))

    def steady(self) -> Profile:
        """The events of steady steps and those between them, so that any answer leaves out the warm-up.

        >>> xf.example().steady().steps()["step"].min()
        1
        """
        from xprof_frames.answers.timeline import steps
        from xprof_frames.tables.timeline import steady

        counted = run(self._shards, steps.per_run()).filter(pl.col("steady_steps") > 0)
        if without := [name for name in by_run(self._hosts) if name not in counted["run"]]:
            raise UsageError(f"these runs have no steady steps: {listing(without)}; see steps()")
        return self._narrowed([host for shard in self._shards for host in steady.hosts(shard)])

    def ancestors(self, *predicates: pl.Expr | str | bool, **constraints: object) -> Profile:
        """The events that contain, on their line, an event that passes.

        >>> xf.example().ancestors(hlo_category="all-gather-start").op_metrics()["category"].to_list()
        ['while']
        """
        from xprof_frames.edit import selection

        condition = selection.condition_of(predicates, constraints, self._hosts)
        return self._narrowed(selection.relatives(self._shards, condition, above=True))

    def descendants(self, *predicates: pl.Expr | str | bool, **constraints: object) -> Profile:
        """The events that lie, on their line, within an event that passes.

        >>> xf.example().descendants(hlo_category="while").collectives()["kind"].to_list()
        ['all-gather']
        """
        from xprof_frames.edit import selection

        condition = selection.condition_of(predicates, constraints, self._hosts)
        return self._narrowed(selection.relatives(self._shards, condition, above=False))

    def with_stat(self, name: str, value: pl.Expr) -> Profile:
        """Add or set a stat from an expression over `events`. Where it is null, the event stays as it is.

        >>> slow = pl.when(pl.col("duration_ps") > 3 * 10**9).then(pl.lit("yes"))
        >>> xf.example().with_stat("slow", slow).sql("select max(slow) from events").item()
        'yes'
        """
        from xprof_frames.edit import edits, selection

        values = selection.evaluate(self._shards, value, self._shards)
        return self._with(
            edits.set_stat(host, name, *each) for host, each in zip(self._singly(), values, strict=True)
        )

    def with_flows(self) -> Profile:
        """Add `flow` stats to linked events, which XProf draws as arrows.

        >>> xf.example().with_flows().sql("select count(flow) from events").item()
        64
        """
        from xprof_frames.edit import edits

        return self._with(map(edits.with_flows, self._singly()))

    def with_instructions(self) -> Profile:
        """Write each graph kernel's instruction into its `hlo_op`, so that XProf shows the ops.

        >>> xf.example("h100_gpt").with_instructions().sql("select count(distinct hlo_op) from events").item()
        227
        """
        from xprof_frames.edit import edits

        return self._with(map(edits.with_instructions, self._singly()))

    def with_hlo(self, source: dumps.HloSource, *, program_id: int | None = None) -> Profile:
        """Add HLO protos: a file, an XLA dump folder, bytes or a message. A program that is present stays.

        A program's id is `program_id`, else that in a file name from `write_hlo`, else the module's own.

        >>> p = xf.example("jax_cpu")
        >>> file = p.write_hlo(folder / "hlo")[0]
        >>> p.with_hlo(file, program_id=99).sql("select max(program_id) from hlo").item()
        99
        """
        from xprof_frames.edit import dumps

        loaded = dumps.load_programs(source, program_id)
        return self._with(dumps.add_programs(host, loaded) for host in self._singly())

    def sort(self, *, planes_by: str = "id", lines_by: str = "name") -> Profile:
        """Order planes and lines by `"id"` or `"name"`, and events by start, longer first. Event ids change.

        >>> xf.example().sort().lines.collect()["line"][0]
        'Async XLA Ops'
        """
        from xprof_frames.edit import edits

        return self._with(edits.sort(host, planes_by, lines_by) for host in self._singly())

    def normalize_timestamps(self, origin_ps: int | str | None = None) -> Profile:
        """Start each run's time axis at `origin_ps`, by default at its first event, to the nanosecond.

        >>> xf.example().normalize_timestamps().sql("select min(start_ps) from events").item()
        0
        """
        from xprof_frames.edit import edits

        origin_ps = time_argument("origin_ps", origin_ps)
        return self._with(
            host
            for members in by_run(self._hosts).values()
            for host in edits.normalize(list(map(Shard.of, members)), origin_ps)
        )

    def merge_planes(self, planes: Sequence[str], *, into: str) -> Profile:
        """Merge planes into one, on every host. Lines with one id become one line.

        >>> xf.example().merge_planes(["/device:TPU:1"], into="/device:TPU:0").runs["devices"].item()
        3
        """
        from xprof_frames.edit import merging

        return self._with(
            merging.merge_planes(list(self._singly()), [planes] if isinstance(planes, str) else planes, into)
        )

    def aggregate(self) -> Profile:
        """Replace the ops on TPU planes by one event per op and step. The step line stays.

        >>> xf.example().aggregate().sql("select max(occurrences) from ops").item()
        6
        """
        from xprof_frames.edit import aggregation

        return self._with(map(aggregation.aggregate, self._singly()))

    def anonymize(self, source_prefixes: Mapping[str, str] | None = None) -> Profile:
        """Replace the names of runs, hosts and users, and every absolute path, in HLO too.

        Args:
            source_prefixes: Your own replacements for the starts of paths. By default, your files go under
                `src`, and libraries under `site-packages`.

        >>> xf.example("h100_gpt").anonymize().lines.select("run", "host").collect().row(0)
        ('run0', 'host0')
        """
        from xprof_frames.edit import anonymize

        expect("source_prefixes", source_prefixes or {}, Mapping, "a dict from old prefix to new")
        hosts, history = anonymize.anonymize(self._hosts, self._history, source_prefixes or {})
        return Profile(Shards(hosts, self._shards.executor), history)

    # Output. Each file appears whole or not at all.

    def write_xspace(
        self, path: PathLike, *, compress: bool | None = None, overwrite: bool = False
    ) -> list[str]:
        """Write a logdir that XProf opens, with a file per host, and return the files.

        Args:
            path: The logdir; or for one host, a file that ends in `.pb` or `.gz`.
            compress: Use gzip, which XProf does not open. By default only for a `.gz` file.
            overwrite: Allow replacing a file that this profile was read from.

        >>> (file,) = xf.example().filter(step=3).write_xspace(folder / "step3")
        >>> xf.read(file).steps()["step"].unique().to_list()
        [3]
        """
        from xprof_frames.edit import export

        return export.write_xspace(self._hosts, self._history, path, compress, overwrite)

    def write_perfetto(self, path: PathLike, *, overwrite: bool = False) -> str:
        """Write every event, with its own stats and flows, as a trace for ui.perfetto.dev.

        Devices are moved onto their host's clock; see `clocks`.

        >>> xf.example().write_perfetto(folder / "example.pftrace").endswith(".pftrace")
        True
        """
        from xprof_frames.edit import export

        return export.write_perfetto(self._hosts, self._history.origins, path, overwrite)

    def write_hlo(self, folder: PathLike) -> list[str]:
        """Save each program as `<module>(<program id>).hlo_proto.pb`, and return the files.

        >>> xf.example().write_hlo(folder / "hlo")[0].endswith("jit_train_step(1001).hlo_proto.pb")
        True
        """
        from xprof_frames.edit import dumps

        self._one_run("a folder of programs")
        return dumps.save_programs(self._shards, folder)

    def __repr__(self) -> str:
        from xprof_frames.diagnosis import summary

        return summary.description(self._hosts, self._history.unread, self.runs)

    def _repr_html_(self) -> str:
        import html  # Its table of entities takes a while to load.

        return f"<pre>{html.escape(repr(self))}</pre>"

    @property
    def _hosts(self) -> tuple[Host, ...]:
        return self._shards.hosts

    def _singly(self) -> Iterable[Shard]:
        """Each host as a shard of its own, which is how edits take them."""
        return map(Shard.of, self._hosts)

    def _on(self, executor: Executor | None) -> Profile:
        return Profile(Shards(self._hosts, executor), self._history)

    def _with(self, edited: Iterable[Host]) -> Profile:
        return Profile(Shards(edited, self._shards.executor), self._history)

    def _narrowed(self, hosts: Sequence[Host]) -> Profile:
        """A Profile of these filtered hosts. It forgets the skipped files of the runs that are gone."""
        gone = list({host.run for host in self._hosts} - {host.run for host in hosts})
        unread = self._history.unread.filter(~pl.col("run").is_in(gone))
        return Profile(self._shards.narrowed(hosts), replace(self._history, unread=unread))

    def _rows(self, table: Table, rows: Callable[[Shard], pl.DataFrame]) -> pl.LazyFrame:
        return lazy.of_shards(self._shards, table.schema, rows)

    def _table(self, name: str) -> pl.LazyFrame:
        from xprof_frames import catalog

        require("table", name, catalog.IN_SQL)
        if name in ANSWERS:
            return answer_named(name).lazy(self._shards, *self._leading_arguments(name))
        frame: pl.LazyFrame = getattr(self, name)
        return frame

    def _leading_arguments(self, name: str) -> list[pl.DataFrame]:
        return [self._history.unread] if answer_named(name).takes_unread else []

    def _one_run(self, what: str) -> str:
        """The name of the only run. With more or none, the error says that `what` needs one."""
        if len(names := by_run(self._hosts)) != 1:
            raise UsageError(
                f"{what} needs exactly one run; choose with filter(run=...) or --run. Runs: {listing(names)}"
            )
        return self._hosts[0].run

    def _side_of_diff(self) -> Plan:
        from xprof_frames.diagnosis import changes, summary

        return changes.plan(summary.unread_of(self._one_run("each side of a diff"), self._history.unread))

    def _answer(self, name: str, *arguments: Any) -> pl.DataFrame:
        return answer_named(name).frame(self._shards, *self._leading_arguments(name), *arguments)
