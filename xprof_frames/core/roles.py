"""What a host event does for the device, as the name that the runtime gave it says.

The Python tracer names a frame `$file.py:line function`, without its package. So libraries are known by
the names of their files, and any other file is the user's. The user's own names never decide a role.
"""

import re
import sys

import numpy as np
import polars as pl

from xprof_frames.core import layout
from xprof_frames.core.names import in_ascii
from xprof_frames.core.shard import Shard, remembered
from xprof_frames.support.arrays import Array

_FRAME = r"^\$(?:.*[/\\])?([^/\\]+?)(?:\.py)?:\d+ (.+)$"  # the file's stem, and the function
# An event has the first role whose pattern its name matches.
_PATTERNS = {
    "next_element": r"^(EagerExecute: )?(MultiDevice)?IteratorGetNext",
    "iterator": r"^Iterator::|^\$iterator_ops\.py:\d+ (__next__|get_next)$",
    "call": r"^(Pjit|Pmap|JaxCompiled)Function\(|^TFE_Py_Execute|^SyncTensorsGraph$",
    "execute": r"^\w*Executable(::|_)Execute(Sharded|Portable|Helper\w*)?( \(.*\))?$"
    r"|^ExecuteReplicated\.__call__$|^EagerExecute\b|^SessionRun$",
    "completion": r"^(CompleteCallbacks|tpu::System::Execute=>Done)$",
    "compile": r"^backend_compile|^PJRT_Client_Compile$|^\w*(Client|Compiler)::(Compile|RunBackend)",
    "lower": r"^lower_((sharding|mesh)_computation|(parallel|xla)_callable)$"
    r"|^\$partial_eval\.py:\d+ trace_to_jaxpr|^\$compiler\.py:\d+ compile_or_get_cached$"
    r"|^\$stages\.py:\d+ (lower|compile)$",
    "peers": r"^\$multihost_utils\.py:\d+ (sync_global_devices|process_allgather|broadcast_one_to_all)$",
    "fetch": r"^np\.asarray\(jax\.Array\)$|^\$api\.py:\d+ device_get$|::(ToLiteral\w*|TransferFromServer)$"
    r"|^\$array(_methods)?\.py:\d+ (_value|_?item|tolist|__(array|float|int|bool|index|str|repr|format)__)$"
    r"|^\$ops\.py:\d+ _?numpy$|^PjRtComputationClient::TransferFromDevice$",
    "wait": r"Buffer::Await$|BlockHostUntilReady|BlockUntilReady|^(\$.* |jax\.)?block_until_ready$"
    r"|^\$api\.py:\d+ effects_barrier$",
    "upload": r"^(shard_args$|(Batched)?DevicePut|batched_device_put$)|^\$api\.py:\d+ device_put"
    r"|^\$array\.py:\d+ make_array_from_|::BufferFromHostBuffer|^PjRtComputationClient::TransferToDevice$",
    "copy": r"^(H2D|D2H) Dispatch$|^tpu::System::Transfer(To|From)Device$|^(Xla)?(Del|L)inearize$"
    r"|^Memcpy(H2D|D2H)$|::async_copy_to_device$",
    "queue": r"^\$queues?\.py:\d+ get$|^\$_queue\.\w+ get$",
    "garbage_collection": r"^\$gc collect$|^Python::CollectGarbage$",
    "save": r"^\$_?npyio(_impl)?\.py:\d+ save\w*$|^\$_pickle dump$|^\$\S+ tofile$"
    r"|^\$(\w*checkpointer|checkpoint_manager|serialization|saving_api)\.py:\d+ (save\w*|to_bytes)$",
    "sleep": r"^\$time sleep$",
    "pytree": r"^\$tree(_util)?\.py:",
    # Time in JAX's and TensorFlow's own Python is the cost of launching.
    "framework": r"^\$(array(_\w+)?|lax(_numpy)?|ufunc(s|_api)|reductions|indexing|slicing|scatter|einsum"
    r"|tensor_contractions|pjit|pxla|prng|partial_eval|api_util|linear_util|custom_derivatives|shard_map"
    r"|dtypes|dispatch"
    r"|\w+_sharding|sharding_impls|xla_bridge|stages|scalar_types|convolution|windowed_reductions|conditionals"
    r"|ad(_checkpoint)?|batching|mlir|(polymorphic|concrete|atomic)_function|tracing_compilation)\.py:",
}
# These may call the user's code, or share their name with a file of the user's.
_LIBRARY_FILES = (
    "api core config profiler traceback_util tree tree_util source_info_util mesh sharding "
    "partition_spec literals abstract_arrays basearray errors deprecations monitoring multihost_utils "
    "functions initializers special fft loops vectorize pmap util state effects layout "
    "numeric fromnumeric multiarray shape_base function_base arrayprint numerictypes getlimits npyio format "
    "linalg memmap iterator_ops dataset_ops gen_dataset_ops ops constant_op execute context "
    "thread process queues connection synchronize pool encoder decoder handlers popen_fork iostream"
)
# Any other event that is not named like this is taken for an annotation of the user's.
_RUNTIME = (
    r"::|^\$|^end: |^(PJRT_|TFE_|Eager[A-Z]|tf\.|cu(da)?[A-Z]|hip[A-Z]|Memory(A|Dea)llocation$|Wait for )"
    r"|^(DoEnqueueProgram|ParseArguments|LoadProgram|StepMarker|SyncLiveTensorsGraph)$"
    r"|^(Prefetch|ParallelMap|MapAndBatch)(Produce|Consume)$"
)
ROLES = [*_PATTERNS, "function", "annotation"]
ROLE = pl.Enum(ROLES)

_NAME = pl.col("name")
FILE, _FUNCTION = _NAME.str.extract(_FRAME, 1), _NAME.str.extract(_FRAME, 2)
_IS_UNNAMED = _FUNCTION.str.contains("^(__|<)")
_IS_OWN = ~(
    FILE.is_in([*sys.stdlib_module_names, *_LIBRARY_FILES.split()])
    | (FILE.str.contains("^(_|<frozen )") & (FILE != "__main__"))
    # Code from a string is a script of the user's, or a method that a dataclass wrote.
    | (FILE.str.starts_with("<") & _IS_UNNAMED)
)
_ROLE = pl.coalesce(
    *(
        pl.when(_NAME.str.contains(in_ascii(pattern))).then(pl.lit(role))
        for role, pattern in _PATTERNS.items()
    ),
    pl.when(_IS_OWN).then(pl.lit("function")),
    pl.when(~_NAME.str.contains(_RUNTIME)).then(pl.lit("annotation")),
).cast(ROLE)
# The name to show a person: `load` of the frame `$train.py:7 load`, and `step` of `PjitFunction(step)`.
LABEL = pl.coalesce(
    pl.when(_IS_UNNAMED).then(FILE + ".py " + _FUNCTION),
    _FUNCTION,
    _NAME.str.extract(r"^[A-Za-z]+Function\((.*)\)$"),
    _NAME.str.replace(in_ascii(r"^\$(\w+) (\w+)$"), "$1.$2"),
)


def place_of(name: str | None) -> tuple[str | None, int | None]:
    """The file and the first line of a Python frame's function. Other events have neither."""
    frame = re.match(r"\$(.+):(\d{1,9}) ", name or "")
    return (frame[1], int(frame[2])) if frame else (None, None)


@remembered
def of_entries(shard: Shard) -> pl.Series:
    """The role of each metadata entry of a host's plane. The inner frames of libraries have none."""
    entries = shard.space.metadata
    on_host = (layout.planes(shard)["core_type"] == "HOST")[entries["plane"]]
    names = entries.lazy().select(name=pl.when(on_host).then(_NAME))
    known = names.unique().with_columns(role=_ROLE)
    return names.join(known, on="name", how="left", maintain_order="left").collect(engine="in-memory")["role"]


def are_frames(shard: Shard, rows: Array) -> Array:
    """Whether each of these events is a call that the Python tracer recorded."""
    of_names = shard.space.metadata["name"].str.starts_with("$").fill_null(False).to_numpy()
    return np.asarray(of_names[shard.space.events.metadata[rows]])


@remembered
def _codes(shard: Shard) -> Array:
    return of_entries(shard).to_physical().fill_null(len(ROLES)).to_numpy()


def events_with(shard: Shard, *roles: str) -> Array:
    """The events on the hosts' threads that have one of these roles, and a place in time."""
    is_wanted = np.array([role in roles for role in (*ROLES, None)])[_codes(shard)]
    if not is_wanted.any():
        return np.empty(0, np.int64)
    rows, events = layout.events_of(shard, "HOST", "thread"), shard.space.events
    rows = rows[is_wanted[events.metadata[rows]]]
    return np.asarray(rows[~events.aggregated[rows]])


def spans(shard: Shard, *roles: str) -> pl.DataFrame:
    """The `event_id`, `host_key`, `line`, metadata `entry`, `role` and times of `events_with` these roles."""
    rows = events_with(shard, *roles)
    (starts, durations), entries = layout.own_times(shard, rows), shard.space.events.metadata[rows]
    places = {"host_key": shard.host_of(rows), "line": shard.space.line_of(rows), "entry": entries}
    times = {"start_ps": starts, "end_ps": starts + durations}
    return pl.DataFrame({"event_id": rows, **places, "role": of_entries(shard)[entries], **times})
