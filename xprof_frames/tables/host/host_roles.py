"""What the name of a host event says: whose code it is, and what it does for the device.

The Python tracer names a frame `$file.py:line function`, without its package. So libraries are known by
the names of their files, and any other file is the user's.
"""

import sys

import polars as pl

from xprof_frames.core import layout
from xprof_frames.core.shard import Shard, remembered

# Its groups are the file's stem and the function.
_FRAME = r"^\$(?:.*[/\\])?([^/\\]+?)(?:\.py)?:\d+ (.+)$"
# Time in these is the framework's own, and counts as dispatch.
_JAX_FILES = (
    "array array_methods array_constructors array_creation lax lax_numpy ufuncs ufunc_api reductions "
    "indexing slicing scatter tensor_contractions einsum dispatch pjit pxla prng partial_eval api_util "
    "linear_util custom_derivatives shard_map sharding_impls named_sharding xla_bridge dtypes stages "
    "scalar_types convolution windowed_reductions conditionals ad batching mlir ad_checkpoint "
    "polymorphic_function tracing_compilation concrete_function atomic_function"
)
# These may call the user's code, or share their name with a file of the user's, so they give no cause.
_OTHER_LIBRARY_FILES = (
    "__init__ api core config profiler traceback_util tree tree_util source_info_util mesh sharding "
    "partition_spec literals abstract_arrays basearray errors deprecations monitoring multihost_utils "
    "functions initializers special fft loops vectorize pmap util state effects layout "
    "numeric fromnumeric multiarray shape_base function_base arrayprint numerictypes getlimits npyio format "
    "linalg memmap iterator_ops dataset_ops gen_dataset_ops ops constant_op execute context "
    "thread process queues connection synchronize pool encoder decoder handlers popen_fork iostream"
)
# An event has the first role whose pattern its name matches.
_ROLES = {
    "next_element": r"^(EagerExecute: )?(MultiDevice)?IteratorGetNext",
    "iterator": r"^Iterator::|^\$iterator_ops\.py:\d+ (__next__|get_next)$",
    "call": r"^(Pjit|Pmap)Function\(|^ExecuteReplicated\.__call__$|^TFE_Py_Execute|^SyncTensorsGraph$",
    "execute": r"^\w*Executable::Execute(Sharded|Portable|Helper\w*)?$|^PJRT_LoadedExecutable_Execute$"
    r"|^EagerExecute\b|^SessionRun$",
    "compile": r"^backend_compile|^lower_(sharding_computation|parallel_callable)$|^PJRT_Client_Compile$"
    r"|^\w*(Client|Compiler)::Compile|^\$partial_eval\.py:\d+ trace_to_jaxpr"
    r"|^\$compiler\.py:\d+ compile_or_get_cached$|^\$stages\.py:\d+ (lower|compile)$",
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
}
# Any other event that is not named like this is taken for an annotation of the user's.
_RUNTIME = (
    r"::|^\$|^end: |^(PJRT_|TFE_|Eager[A-Z]|tf\.|cu(da)?[A-Z]|hip[A-Z]|Memory(A|Dea)llocation$|Wait for )"
    r"|^(DoEnqueueProgram|CompleteCallbacks|ParseArguments|LoadProgram|StepMarker|SyncLiveTensorsGraph)$"
    r"|^(Prefetch|ParallelMap|MapAndBatch)(Produce|Consume)$"
)
# Calls of single array operations. What they upload is a scalar or an index, and no batch.
_OPERATION = (
    r"^PjitFunction\((_(threefry|reduce|where|power|mean|normal|uniform|take)\w*|add|subtract|multiply"
    r"|(true|floor)_divide|remainder|power|sqrt|exp|log|m(ax|in)imum|clip|(less|greater|not)(_equal)?|equal"
    r"|dynamic_slice|gather|broadcast_in_dim|convert_element_type)\)$"
)
ROLE = pl.Enum([*_ROLES, "framework", "function", "annotation"])

# A name says input if it has an input word, and none of the other two lists.
_INPUT_WORDS = (
    r"\b(data(set|loader)?s?|(pre)?load(er|ing)?|read(er|ing)?|inputs?|(mini)?batch(es)?|prefetch\w*|next"
    r"|iter(ator)?|getitem|augment\w*|preprocess\w*|collate|tokeni[sz]e|(in)?feed)\b"
)
_OTHER_WORDS = (
    r"\b(log(s|ger|ging)?|metrics?|report\w*|print\w*|summar\w+|writer?|save|checkpoint\w*|ckpt|loss"
    r"|progress|wandb|tensorboard|plot|garbage|gc|sync)\b"
)
_LOOP_WORDS = r"\b(step|epoch|loop|main|run|fit|update|on)\b"


def _described(names: pl.Series) -> pl.DataFrame:
    name = pl.col("name")
    file, function = name.str.extract(_FRAME, 1), name.str.extract(_FRAME, 2)
    libraries = [*sys.stdlib_module_names, *_OTHER_LIBRARY_FILES.split()]
    is_private = file.str.contains(r"^(_|<frozen )") & (file != "__main__")
    # Code from a string is a script of the user's, or a method that a dataclass wrote.
    is_generated = file.str.starts_with("<") & function.str.contains(r"^(__|<)")
    is_own = ~(file.is_in(libraries) | is_private | is_generated)
    role = pl.coalesce(
        *(pl.when(name.str.contains(pattern)).then(pl.lit(each)) for each, pattern in _ROLES.items()),
        pl.when(file.is_in(_JAX_FILES.split())).then(pl.lit("framework")),
        pl.when(is_own).then(pl.lit("function")),
        pl.when(~name.str.contains(_RUNTIME)).then(pl.lit("annotation")),
    )
    label = pl.coalesce(
        pl.when(function.str.contains(r"^(__|<)")).then(file + ".py " + function),
        function,
        name.str.extract(r"^P\w+Function\((.*)\)$"),
        name,
    )
    words = pl.coalesce(function, name).str.replace_all(r"([a-z])([A-Z])", "$1 $2").str.to_lowercase()
    words = words.str.replace_all("[^a-z]", " ")
    return names.to_frame("name").select(
        "name",
        role=role.cast(ROLE),
        label=label,
        is_operation=name.str.contains(_OPERATION),
        says_input=pl.when(words.str.contains(_OTHER_WORDS))
        .then(False)
        .when(words.str.contains(_INPUT_WORDS), ~words.str.contains(_LOOP_WORDS))
        .then(True),
    )


def _thread_entries(shard: Shard) -> pl.DataFrame:
    """The `event_id` and metadata `entry` of the events on host threads that have a time."""
    rows = layout.events_of(shard, "HOST", "thread")
    rows = rows[~shard.space.events.aggregated[rows]]
    return pl.DataFrame({"event_id": rows, "entry": shard.space.events.metadata[rows]})


@remembered
def meanings(shard: Shard) -> pl.DataFrame:
    """What the name of each metadata entry means, in a row per entry.

    `role` is null for the inner frames of libraries, and `label` is the name to show. `says_input` is true if
    its words name input, false if they name other work, and else null.
    """
    names = shard.space.metadata.select("name")
    used = names["name"].gather(_thread_entries(shard)["entry"].unique()).unique()
    return names.join(_described(used), on="name", how="left", maintain_order="left").drop("name")


@remembered
def with_roles(shard: Shard) -> pl.DataFrame:
    """The host events that have a `role`, with their `entry`, `line`, host and times."""
    found = _thread_entries(shard)
    found = found.with_columns(meanings(shard)["role"].gather(found["entry"])).drop_nulls("role")
    rows = found["event_id"].to_numpy()
    starts, durations = layout.own_times(shard, rows)
    lines = shard.space.line_of(rows)
    return found.with_columns(
        layout.lines(shard)["host_key"].gather(lines),
        line=pl.Series(lines).cast(pl.Int64),
        start_ps=starts,
        end_ps=starts + durations,
    )
