"""The package's functions: getting a Profile, comparing and merging several, and keeping a store."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from xprof_frames.core import checks, reading
from xprof_frames.core.history import History
from xprof_frames.core.host import Host
from xprof_frames.core.running.runner import Plan, run
from xprof_frames.files import folders, naming, sources
from xprof_frames.files.locations import Location, PathLike
from xprof_frames.files.sources import Source
from xprof_frames.profile import Profile
from xprof_frames.support.errors import UsageError, expect, import_optional, require
from xprof_frames.support.limits import Limits

if TYPE_CHECKING:
    from xprof_frames.batch.mapping import BatchResult

_BATCH_ON_ERROR = ("skip", "salvage")
_SAMPLES = Path(__file__).parent / "samples"


def read(
    source: Source,
    *,
    as_run: str | None = None,
    on_error: str = "raise",
    filesystem: Any = None,
    limits: Limits | None = None,
) -> Profile:
    """Read profiles into memory. The profiles of one folder are one run, on one time axis.

    Args:
        source: A file (`.xplane.pb`, `.xplane.riegeli`, plain or gzip), a run folder, a logdir, a
            glob, a `gs://` or `s3://` URL, bytes, an open file, an XSpace message, or a list of these.
            For programs without a trace: an HLO proto, an XLA dump folder, or the result of
            `jax.jit(f).lower(...).compile()`.
        as_run: Take all of them for one run of this name, whatever their folders.
        on_error: For a bad file, `"raise"`, `"skip"` it, or `"salvage"` what decodes. `diagnostics`
            records the last two.
        filesystem: A PyArrow or fsspec filesystem on which the paths lie.
        limits: Bounds other than the default ones.

    >>> files = xf.example().write_xspace(folder / "logs")
    >>> xf.read(folder / "logs").runs["run"].to_list()
    ['synthetic_tpu']
    """
    expect("limits", limits, Limits | None, "an xf.Limits")
    inputs = sources.find(source, run=as_run, filesystem=filesystem, limits=limits)
    hosts, unread = reading.read_hosts(inputs, limits or Limits(), on_error)
    return _checked(hosts, unread, [each.origin for each in inputs])


def scan(
    store: PathLike, *, filesystem: Any = None, limits: Limits | None = None, executor: Executor | None = None
) -> Profile:
    """Open a store made by `convert`. Only the hosts and columns that a query needs are read.

    With an `executor`, answers run there, a shard of hosts per task. Its workers must reach the store.

    >>> _ = xf.convert(xf.example().write_xspace(folder / "logs"), folder / "store")
    >>> xf.scan(folder / "store").op_metrics().equals(xf.example().op_metrics())
    True
    """
    from xprof_frames.core.running.executors import expect_executor
    from xprof_frames.store.scanning import stored_hosts

    expect_executor(executor)
    hosts, unread, lost_runs = stored_hosts(Location.of(store, filesystem), limits or Limits())
    return _checked(hosts, unread, lost_runs=lost_runs)._on(executor)


def _checked(
    hosts: list[Host],
    unread: pl.DataFrame | None = None,
    origins: Iterable[str | None] = (),
    lost_runs: pl.DataFrame | None = None,
) -> Profile:
    """A Profile of these hosts, after a warning about skipped files and serious problems."""
    history = History.of(hosts, unread, origins)
    if lost_runs is not None:
        history = replace(history, lost_runs=lost_runs)
    left_out = pl.concat([history.lost_runs, history.unread]).select("file", "message")
    skipped = [f"{file}: skipped: {cause}" for file, cause in left_out.rows()]
    reading.warn_once([*skipped, *checks.serious(hosts)])
    return Profile(hosts, history)


def example(*names: str) -> Profile:
    """Bundled samples, each a run. By default `synthetic_tpu`.

    `synthetic_tpu`, `synthetic_tpu_slower` and `synthetic_gpu` are generated, and their numbers are
    invented. `h100_gpt`, `h100_gpt_slower`, `jax_cpu` and `tensorflow_cpu` are real captures.

    >>> xf.example("jax_cpu").runs["hardware"].item()
    'CPU'
    """
    for name in names:
        require("example", name, sorted(folder.name for folder in _SAMPLES.iterdir() if folder.is_dir()))
    inputs = sources.find([_SAMPLES / name for name in names or ["synthetic_tpu"]])
    inputs = [replace(each, label=f"<example {each.run}>") for each in inputs]
    return Profile(reading.read_hosts(inputs, Limits(), "raise")[0])


def from_events(frame: pl.DataFrame | pl.LazyFrame) -> Profile:
    """A Profile from a frame with `name`, `start_ps`, and `duration_ps` or `end_ps`.

    It may have `run`, `host`, `plane`, `line`, `line_id`, `long_name` and `occurrences`. The other
    core columns of `events` are derived again, and all further columns become stats. An event with
    several occurrences is an aggregated one, for which XSpace keeps no start.

    >>> frame = pl.DataFrame({"name": ["outer", "inner"], "start_ps": [0, 2], "duration_ps": [10, 3]})
    >>> xf.from_events(frame).events.collect()["self_time_ps"].to_list()
    [7, 3]
    """
    from xprof_frames.edit import building

    frame = frame.collect() if isinstance(frame, pl.LazyFrame) else pl.DataFrame(frame)
    return _checked(reading.arrange(list(building.hosts_from(frame))))


@contextlib.contextmanager
def capture(logdir: PathLike | None = None, *, python_tracer: bool = False) -> Iterator[Profile]:
    """Profile the JAX code in a `with` block. The Profile is empty until the block ends.

    JAX runs ahead of the device, so call `block_until_ready()` within the block. If the block raises,
    what was captured until then is kept. Python's garbage collections are recorded too.

    Args:
        logdir: Where to keep the capture. By default it is not kept. Hosts that capture into one
            folder at the same time make one run there.
        python_tracer: Record Python calls too, which slows the host.

    >>> import jax
    >>> square, x = jax.jit(lambda x: x @ x), jax.numpy.ones((256, 256))
    >>> with xf.capture() as p:
    ...     _ = [square(x).block_until_ready() for _ in range(5)]
    >>> p.calls("lambda", kind="module")["count"].item()
    5
    """
    from xprof_frames.files import captures

    jax = import_optional("jax", "jax")
    profiler = jax.profiler
    settings = {}
    if hasattr(profiler, "ProfileOptions"):
        settings["profiler_options"] = profiler.ProfileOptions()
        settings["profiler_options"].python_tracer_level = int(python_tracer)
    profile, started = Profile([]), time.localtime()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with profiler.trace(scratch, **settings), captures.garbage_collections(profiler.TraceAnnotation):
                yield profile
        finally:
            if files := Location.of(scratch).files():  # none, if the profiler did not start
                if logdir:
                    files = captures.keep(files, Location.of(logdir), started, jax.process_index())
                own = [str(file) for file in files if naming.is_profile_name(file.parts[-1])]
                captured = read(own, as_run=None if logdir else "capture")
                profile._shards, profile._history = captured._shards, captured._history


def _opened(each: Profile | Source) -> Profile:
    return each if isinstance(each, Profile) else read(each)


def merge(profiles: Profile | Source | Iterable[Profile | Source], *, host: str = "merged") -> Profile:
    """Make one host of all hosts of these profiles, so that a viewer shows them together.

    Devices are numbered on from host to host, and threads get their host's name. Each program gets one
    id. The hosts of a run are moved onto one clock, as far as collectives tell; runs start together.

    >>> xf.merge([xf.example(), xf.example("synthetic_tpu_slower")]).runs["devices"].item()
    8
    """
    from xprof_frames.answers.communication import meetings
    from xprof_frames.edit import merging, renumbering

    listed: list[Any] = [profiles] if isinstance(profiles, Profile) else sources.as_list(profiles)
    has_profiles = any(isinstance(each, Profile) for each in listed)
    parts = list(map(_opened, listed)) if has_profiles else [read(listed)]
    hosts = [each for part in parts for each in part._hosts]
    if not hosts:
        raise UsageError("there is nothing to merge")
    offsets = [each for part in parts for each in meetings.clock_offsets(part._shards)]
    merged = merging.merge_hosts(renumbering.with_shared_ids(hosts), offsets, host)
    return Profile([merged], History.of_merge([part._history for part in parts], hosts))


def diff(
    base: Profile | Source,
    new: Profile | Source,
    by: str = "op",
    *,
    per: str | None = None,
    depth: int | None = None,
    metric: str = "self_time_ps",
) -> pl.DataFrame:
    """What changed between two runs, largest regression first. Ops are matched across recompiles.

    Args:
        base: The run to compare against: a Profile of one run, or anything that `read` takes.
        new: The run that may have changed, in the same forms.
        by: `"op"`, `"category"`, `"scope"`, `"module"`, `"phase"`, `"layer"`, `"iteration"`, `"dtype"`,
            `"family"`, `"user_line"` or `"source_line"`; or `"cause"`, which splits the step time into
            compute, communication and idle.
        per: `"step"` or `"call"`. By default per step, if both have steady steps.
        depth: With `by="scope"` or `"layer"`, how many of its parts to keep.
        metric: `"peak_bytes"` compares the peak memory of the largest programs, by `"op"`, `"layer"`,
            `"scope"`, `"phase"`, `"kind"`, `"source_line"` or `"module"`.

    >>> xf.diff(xf.example(), xf.example("synthetic_tpu_slower")).select("scope", "is_significant").row(0)
    ('jit(train_step)/model/layer1/mlp/up', True)
    """
    plan, compare = _comparison(by, per, depth, metric)
    sides = [_opened(base), _opened(new)]
    names = [each._one_run("each side of a diff") for each in sides]
    return compare(*((name, run(each._shards, plan)) for name, each in zip(names, sides, strict=True)))


def explain_diff(base: Profile | Source, new: Profile | Source, *, markdown: bool = False) -> str:
    """Why two runs differ: their step times and peaks, the cause, and the parts and lines that changed.

    Args:
        base: The run to compare against, as in `diff`.
        new: The run that may have changed.
        markdown: Give a comment for a pull request, not a screen.

    >>> print(xf.explain_diff(xf.example(), xf.example("synthetic_tpu_slower")))
    Change       The mean step went from ...
    """
    from xprof_frames.diagnosis import changes, screen
    from xprof_frames.support.markdown import page

    sections = changes.explained(
        *(run(each._shards, each._side_of_diff()) for each in map(_opened, (base, new)))
    )
    return screen.Text(page(sections)) if markdown else screen.of_sections(sections)


def _comparison(
    by: str, per: str | None, depth: int | None, metric: str
) -> tuple[Plan, Callable[..., pl.DataFrame]]:
    """What to ask of each run, and how to compare the two results."""
    from xprof_frames.answers.compare import diff as diffing
    from xprof_frames.answers.compare import diff_causes, diff_memory
    from xprof_frames.answers.memory import largest_program
    from xprof_frames.diagnosis import overview

    require("metric", metric, ["self_time_ps", largest_program.METRIC])
    if metric == largest_program.METRIC:
        if per:
            raise UsageError(f"{metric} belongs to a program, and takes no `per`")
        return diff_memory.plan(by, depth), partial(diff_memory.diff, by=by, depth=depth)
    require("by", by, [*diffing.GROUPS, "cause"])
    if by != "cause":
        return diffing.plan(by, per, depth), partial(diffing.diff, by=by, per=per)
    if per == "call" or depth is not None:
        raise UsageError("by='cause' is per step, and takes no depth")
    return overview.time_split(), diff_causes.diff


def _on_profile(function: Callable[[Profile], Any], host: Host) -> Any:
    return function(Profile([host]))


def map_profiles(
    function: Callable[[Profile], pl.DataFrame | pl.LazyFrame | Mapping[str, Any]],
    source: Source,
    *,
    as_run: str | None = None,
    executor: Executor | None = None,
    on_error: str = "skip",
    filesystem: Any = None,
    limits: Limits | None = None,
) -> BatchResult:
    """Apply a function to each host's Profile, and stack the results with `run` and `host`.

    Each file is read alone, so its times count from its own start. A file that cannot be read, or
    on which the function fails, costs only itself.

    Args:
        function: Takes a Profile, and returns a frame, or a dict for one row.
        source: A store, or anything that `read` takes. `as_run`, `filesystem` and `limits` are as there.
        executor: Where to run; by default on threads here. For Dask, `client.get_executor(pure=False)`.
        on_error: `"skip"` a bad file, or `"salvage"` what decodes.

    >>> files = xf.example("synthetic_tpu", "jax_cpu").write_xspace(folder / "logs")
    >>> xf.map_profiles(lambda p: {"steps": p.steps()["step"].n_unique()}, files).frame.rows()
    [('jax_cpu', 'host0', 12), ('synthetic_tpu', 'host0', 8)]
    """
    from xprof_frames.batch.mapping import BatchResult, map_hosts

    require("on_error", on_error, _BATCH_ON_ERROR)
    work = partial(_on_profile, function)
    if isinstance(source, str | os.PathLike) and folders.is_store(Location.of(source, filesystem)):
        if as_run:
            raise UsageError(f"{source} is a store, whose runs keep their names; leave out as_run")
        stored = scan(source, filesystem=filesystem, limits=limits)
        frame, failures = map_hosts(work, stored._hosts, executor, limits or Limits(), on_error)
        lost = stored._history.lost_runs.select("run", "host", "file", cause="message")
        return BatchResult(frame, pl.concat([lost, failures]))
    inputs = sources.find(source, run=as_run, filesystem=filesystem, limits=limits)
    return map_hosts(work, inputs, executor, limits or Limits(), on_error)


def convert(
    source: Source,
    store: PathLike,
    *,
    as_run: str | None = None,
    tags: Mapping[str, object] | None = None,
    executor: Executor | None = None,
    on_error: str = "skip",
    filesystem: Any = None,
    store_filesystem: Any = None,
    limits: Limits | None = None,
) -> pl.DataFrame:
    """Add profiles to a Parquet store, for `scan`. Unchanged inputs are skipped, changed ones replaced.

    An input whose stored files are missing or damaged is converted again. A run holds each capture once.
    Returns a row per input, with its `status`, and the `cause` where it failed.

    Args:
        source: Anything that `read` takes. `as_run`, `filesystem` and `limits` are as there.
        store: A new or empty folder, or a store; here or in a bucket.
        tags: Values for the text columns `tag_<name>` of these runs. If the source has several runs,
            the unchanged ones keep the values that they have.
        executor: Where to run; by default on threads here. Workers must reach the inputs and the store.
        on_error: `"skip"` a bad file, or `"salvage"` what decodes.
        store_filesystem: A PyArrow or fsspec filesystem on which the store lies.

    >>> files = xf.example().write_xspace(folder / "logs")
    >>> [xf.convert(files, folder / "store", tags={"commit": "3f2a"})["status"].item() for _ in range(2)]
    ['converted', 'unchanged']
    """
    from xprof_frames.core.running.executors import expect_executor
    from xprof_frames.store import updating

    require("on_error", on_error, _BATCH_ON_ERROR)
    expect("tags", tags or {}, Mapping, "a dict")
    expect_executor(executor)
    return updating.convert(
        sources.find(source, run=as_run, filesystem=filesystem, limits=limits),
        Location.of(store, store_filesystem),
        is_named=as_run is not None,
        tags=tags or {},
        executor=executor,
        limits=limits or Limits(),
        on_error=on_error,
    )


def check_store(store: PathLike, *, filesystem: Any = None, executor: Executor | None = None) -> pl.DataFrame:
    """Verify every file of a store, and change nothing. Returns a `status` per host and per stray file.

    >>> _ = xf.convert(xf.example().write_xspace(folder / "logs"), folder / "store")
    >>> xf.check_store(folder / "store").select("run", "host", "status").rows()
    [('synthetic_tpu', 'host0', 'ok')]
    """
    from xprof_frames.store import upkeep

    return upkeep.check(Location.of(store, filesystem), executor)


def remove_run(store: PathLike, run: str, *, filesystem: Any = None) -> None:
    """Delete a run from a store, also one whose manifest is damaged.

    >>> _ = xf.convert(xf.example("jax_cpu", "synthetic_gpu").write_xspace(folder / "logs"), folder / "store")
    >>> xf.remove_run(folder / "store", "jax_cpu")
    >>> xf.scan(folder / "store").runs["run"].to_list()
    ['synthetic_gpu']
    """
    from xprof_frames.store import upkeep

    upkeep.remove_run(Location.of(store, filesystem), run)


def clean_store(store: PathLike, *, force: bool = False, filesystem: Any = None) -> list[str]:
    """Delete the parts that no manifest names, and half-written files. Returns what it deleted.

    It refuses while a `convert` runs. Buckets and Windows have no lock to tell that by, so there it
    spares what is not known to be a day old, unless you pass `force`.

    >>> _ = xf.convert(xf.example().write_xspace(folder / "logs"), folder / "store")
    >>> xf.clean_store(folder / "store")
    []
    """
    from xprof_frames.store import upkeep

    return upkeep.clean(Location.of(store, filesystem), force)
