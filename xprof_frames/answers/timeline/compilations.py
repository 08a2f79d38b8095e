"""Each compilation: its function, its time, and for a recompile what changed."""

import functools

import polars as pl

from xprof_frames import intervals
from xprof_frames.backends import autotuning
from xprof_frames.core import carried, event_data
from xprof_frames.core.running.answer import Answer
from xprof_frames.core.running.runner import PerShard, Plan
from xprof_frames.core.schema import Table, flag, integer, shared, text
from xprof_frames.core.shard import Shard
from xprof_frames.hlo import programs
from xprof_frames.hlo.syntax import signatures
from xprof_frames.hlo.syntax.module import Module
from xprof_frames.support.cutoffs import MOST_SKEW_PS
from xprof_frames.tables.host import compile_spans, module_runs
from xprof_frames.tables.host.compile_spans import function_of, key_of
from xprof_frames.tables.steps import step_marks

COMPILATIONS = Table(
    "compilations",
    "compilation, or load from the persistent cache; in order of time on each host",
    "run",
    "host",
    function=text("The name of the function; null where the trace does not tell."),
    step=integer("The step that it held up."),
    **shared("start_ps", "end_ps"),
    duration_ps=integer("The time in XLA's compiler, or in loading the program from the cache."),
    total_ps=integer("The duration plus tracing and lowering. No time counts in two rows of a thread."),
    is_recompile=flag(
        "Whether the function was compiled or ran earlier in the trace; null if that may have been another "
        "of its name."
    ),
    changed_arguments=text(
        "Of a recompile, such as `x: f32[8,64] → f32[9,64]`; empty if no shape or type changed, and null "
        "unless the trace has both programs."
    ),
    outcome=text("`compiled`, `cache_hit`, or without the Python tracer `probable_cache_hit`."),
    is_builtin=flag("Whether the name is that of one of JAX's own small functions, such as `add`."),
    **shared("program_id", "event_id"),
    trial_kernels=integer("The kernels that the autotuner tried on a GPU meanwhile. They are no `ops`."),
    trial_time_ps=integer("Their time on the device."),
)
_BUILTINS = """
    abs absolute add arange argmax argmin argsort array_equal astype atleast_1d atleast_2d bitwise_and
    bitwise_or broadcast_arrays broadcast_in_dim clip concatenate convert_element_type copy cos cumsum div
    divide dot dot_general dynamic_slice dynamic_update_slice einsum equal exp floor_divide full gather
    greater greater_equal integer_pow iota isfinite isnan less less_equal log matmul maximum mean minimum
    mul multiply negative normal not_equal one_hot pad power randint ravel reduce_all reduce_any
    reduce_max reduce_min reduce_prod reduce_sum remainder reshape rev scatter scatter-add select_n
    shuffle sin slice sort split sqrt square squeeze stack stage std sub subtract take tanh
    threefry_fold_in threefry_seed threefry_split tile transpose true_divide truncated_normal uniform
    unstack var where identity_fn multi_slice
""".split()
_NAMELESS = ["<lambda>", "<unknown>", "<unnamed function>", "<unnamed wrapped function>"]
_FUNCTION = ["host_key", "key"]
_MODULE_KEY = key_of(function_of(pl.col("module")))
_LARGEST_COUNTED_ID = 2**31  # CPUs and GPUs count their programs, and TPUs hash them


def _carried(shard: Shard) -> pl.DataFrame:
    """The `host_key`, `program_id` and function `key` of each program in the metadata planes."""
    known = carried.with_ids(
        carried.identify(shard, carried.entry_rows(shard)).unique(), carried.run_ids(shard)
    )
    return known.select(pl.col("host_key").cast(pl.UInt32), "program_id", key=_MODULE_KEY)


def _with_programs(shard: Shard, compiled: pl.DataFrame, runs: pl.DataFrame) -> pl.DataFrame:
    """Add `program_id`: the next new program of that name to run.

    Failing that, a function's last compilations are laid against its programs with the highest ids.
    """
    firsts = runs.unique([*_FUNCTION, "program_id"], keep="first", maintain_order=True).select(
        *_FUNCTION, "program_id", "run_step", ready_ps="start_ps"
    )
    # By a TPU's clock, a program can start before its launch.
    compiled = compiled.with_columns(
        ready_ps=pl.col("end_ps") - (pl.col("duration_ps") // 2).clip(0, MOST_SKEW_PS)
    )
    compiled = compiled.sort("ready_ps").join_asof(
        firsts, on="ready_ps", by=_FUNCTION, strategy="forward", check_sortedness=False
    )
    # Programs that were compiled ahead of time may run in any order.
    is_called = pl.col("call_ps").is_not_null()
    is_last_before_run = pl.struct(*_FUNCTION, "program_id").is_last_distinct()
    is_sure = is_last_before_run & (is_called | (pl.len().over(_FUNCTION) == 1))
    compiled = compiled.with_columns(
        pl.when(is_sure).then("program_id"),
        step=pl.coalesce("step", pl.when(is_sure & is_called).then("run_step")),
        from_last=pl.int_range(pl.len()).reverse().over(_FUNCTION),
        count=pl.len().over(_FUNCTION),
    )
    known = (
        _carried(shard).filter(pl.col("program_id") < _LARGEST_COUNTED_ID).sort("program_id", descending=True)
    )
    known = known.select(*_FUNCTION, counted="program_id")
    known = known.with_columns(
        from_last=pl.int_range(pl.len()).over(_FUNCTION), carried=pl.len().over(_FUNCTION)
    )
    # The ops of a program from the cache keep the id that it had when it was compiled.
    is_new = pl.col("outcome") == "compiled"
    agrees = (pl.col("counted") == pl.when(is_new).then("program_id")).all().over(_FUNCTION)
    counted = pl.when(is_new, agrees, pl.col("carried") >= pl.col("count")).then("counted")
    compiled = compiled.join(known, on=[*_FUNCTION, "from_last"], how="left", maintain_order="left")
    return compiled.with_columns(program_id=pl.coalesce("program_id", counted))


def _with_history(compiled: pl.DataFrame, calls: pl.DataFrame, runs: pl.DataFrame) -> pl.DataFrame:
    """Add `is_recompile`, as far as names tell, and `before`, the function's previous program."""
    ran = (
        calls.filter("has_run")
        .group_by("host_key", key=key_of(pl.col("name")))
        .agg(ran_ps=pl.col("end_ps").min())
    )
    compiled = (
        compiled.with_columns(since_ps=pl.coalesce("call_ps", "start_ps"))
        .sort("since_ps")
        .join_asof(
            runs.select(*_FUNCTION, since_ps="start_ps", last_run="program_id"),
            on="since_ps",
            by=_FUNCTION,
            check_sortedness=False,
        )
        .join(ran, on=_FUNCTION, how="left")
        .sort("host_key", "start_ps", "event_id")
    )
    function, step = pl.col("function"), pl.col("step")
    is_known = pl.any_horizontal(
        ~pl.struct(_FUNCTION).is_first_distinct(),
        pl.col("last_run").is_not_null(),
        (pl.col("ran_ps") <= pl.col("since_ps")).fill_null(False),
    )
    # A built-in serves many places in a program, so only compiling it step after step is a recompile.
    is_builtin = function.str.strip_prefix("_").is_in(_BUILTINS)
    is_same = (
        pl.when(is_builtin).then(step > step.min().over(_FUNCTION)).otherwise(~function.is_in(_NAMELESS))
    )
    return compiled.with_columns(
        is_builtin=is_builtin,
        is_recompile=pl.when(function.is_null())
        .then(None)
        .when(~is_known)
        .then(False)
        .when(is_same)
        .then(True),
        before=pl.coalesce(pl.col("program_id").shift().over(_FUNCTION), "last_run"),
    )


def _compared(shard: Shard, compiled: pl.DataFrame, runs: pl.DataFrame) -> pl.DataFrame:
    """Add `changed_arguments`, and settle by their places in the source which lambdas are recompiles."""
    known = set(_carried(shard).rows())

    def module(host: int, key: str, program_id: int | None) -> Module | None:
        """The program, if it has this name. An id from the persistent cache may be another program's."""
        model = programs.model(shard, host, program_id) if (host, program_id, key) in known else None
        return model.module if model else None

    @functools.cache
    def origin(host: int, key: str, program_id: int | None) -> frozenset[tuple[str, int, int]]:
        """The places in the source that a lambda's program comes from. Empty for other functions."""
        program = module(host, key, program_id)
        return signatures.lambda_places(program) if program and key == "_lambda" else frozenset()

    is_lambda = pl.col("function") == "<lambda>"
    asked = compiled.filter(pl.col("is_recompile").fill_null(is_lambda)).drop_nulls("program_id")
    seen = pl.concat(each.select(*_FUNCTION, "program_id", "start_ps") for each in (compiled, runs))
    seen = seen.join(asked, on=_FUNCTION, how="semi").group_by(*_FUNCTION, "program_id").min()
    latest_first = seen.sort("start_ps", descending=True).rows_by_key(_FUNCTION)
    settled = []
    columns = ["event_id", *_FUNCTION, "program_id", "before", "since_ps", "is_recompile"]
    for event, host, key, own, before, since, is_recompile in asked.select(columns).rows():
        if place := origin(host, key, own):
            if place != origin(host, key, before):
                earlier = [each for each, start in latest_first[host, key] if start < since and each != own]
                before = next((each for each in earlier if origin(host, key, each) == place), None)
                if before is None and earlier and all(origin(host, key, each) for each in earlier):
                    is_recompile = False  # every earlier lambda is known to be another one
            if before is not None:
                is_recompile = True
        old, new = module(host, key, before), module(host, key, own)
        changes = signatures.changes(old, new) if is_recompile and old and new and before != own else None
        settled.append((event, is_recompile, changes))
    schema = pl.Schema({"event_id": pl.Int64, "settled": pl.Boolean, "changed_arguments": pl.String})
    told = pl.DataFrame(settled, schema, orient="row")
    compiled = compiled.join(told, on="event_id", how="left", maintain_order="left")
    return compiled.with_columns(is_recompile=pl.coalesce("settled", "is_recompile"))


def _with_trials(shard: Shard, compiled: pl.DataFrame) -> pl.DataFrame:
    trials = event_data.spans(shard, autotuning.trials(shard))
    trials = intervals.containing(
        trials, compiled.select("host_key", "start_ps", "end_ps", of="event_id"), "host_key"
    )
    sums = trials.group_by(event_id="of").agg(
        trial_kernels=pl.len(), trial_time_ps=(pl.col("end_ps") - pl.col("start_ps")).sum()
    )
    compiled = compiled.join(sums, on="event_id", how="left", maintain_order="left")
    return compiled.with_columns(pl.col("trial_kernels", "trial_time_ps").fill_null(0))


def _compilations(shard: Shard) -> pl.DataFrame:
    if not (spans := compile_spans.find(shard)):
        return COMPILATIONS.empty()
    compiled, calls = spans
    compiled = compiled.with_columns(
        step_marks.step_column(shard, compiled["event_id"]),
        key=key_of(pl.col("function")),
        duration_ps=pl.col("end_ps") - pl.col("start_ps"),
    )
    runs = module_runs.module_runs(shard).sort("start_ps")
    runs = runs.select(
        "host_key",
        "program_id",
        "start_ps",
        key=_MODULE_KEY,
        run_step=step_marks.step_column(shard, runs["event_id"]),
    )
    compiled = _with_history(_with_programs(shard, compiled, runs), calls, runs)
    compiled = _with_trials(shard, compiled)
    return COMPILATIONS.conform(shard.labelled(shard.visible(_compared(shard, compiled, runs))))


def plan() -> Plan:
    return PerShard(_compilations)


ANSWER = Answer(
    table=COMPILATIONS,
    plan=plan,
    shown="function step start_ps duration_ps total_ps outcome is_recompile changed_arguments",
    why_empty="the host's threads show no compilation",
)
