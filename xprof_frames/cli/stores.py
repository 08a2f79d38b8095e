"""The subcommands that fill a store and look after it."""

import warnings
from argparse import Namespace
from collections.abc import Callable

import polars as pl

from xprof_frames import api
from xprof_frames.cli import output
from xprof_frames.cli.opening import executor, limits
from xprof_frames.files.sources import find
from xprof_frames.support.errors import UsageError

_FEW_FILES = 16  # for which starting processes costs more than it saves


def _operands(options: Namespace, *names: str) -> list[str]:
    if len(options.operands) != len(names):
        raise UsageError(f"give one {' and one '.join(names)}")
    return list(options.operands)


def _show_statuses(result: pl.DataFrame, options: Namespace, is_plain: pl.Expr, detail: str) -> bool:
    """Print each row's status, each failure's cause and the counts. Gives whether nothing failed."""
    shown = result
    if output.format_of(options) == "table":  # What needs attention comes first.
        shown = result.sort(pl.col("cause").is_null(), is_plain, maintain_order=True)
    output.show(shown, options, ["run", "host", "status", detail])
    for file, cause in result.drop_nulls("cause").select("file", "cause").rows():
        output.note(f"error: {file}: {cause}")
    counts = result["status"].value_counts().sort("status").rows()
    output.note(", ".join(f"{count:,} {status}" for status, count in counts) or "the store has no runs")
    return not result["cause"].count()


def _convert(options: Namespace) -> bool:
    if len(options.operands) < 2:
        raise UsageError("give a SOURCE and a STORE")
    *sources, store = options.operands
    with warnings.catch_warnings(action="ignore"):  # The conversion finds the files again, and warns then.
        is_many = not options.workers and len(find(sources, limits=limits(options))) > _FEW_FILES
    with executor(options.scheduler, pl.thread_pool_size() if is_many else options.workers) as pool:
        result = api.convert(
            sources,
            store,
            as_run=options.as_run,
            tags=dict(options.tag),
            executor=pool,
            on_error=options.on_error,
            limits=limits(options),
        )
    return _show_statuses(result, options, pl.col("copy_of").is_null(), "copy_of")


def _check(options: Namespace) -> bool:
    result = api.check_store(*_operands(options, "STORE"))
    return _show_statuses(result, options, pl.col("status") == "ok", "file")


def _remove(options: Namespace) -> None:
    store, run = _operands(options, "STORE", "RUN")
    api.remove_run(store, run)
    output.note(f"removed {run}")


def _clean(options: Namespace) -> None:
    (store,) = _operands(options, "STORE")
    deleted = api.clean_store(store, force=options.force)
    for path in deleted or ["nothing"]:
        output.note(f"deleted {path}")


COMMANDS: dict[str, Callable[[Namespace], bool | None]] = {
    "convert": _convert,
    "check-store": _check,
    "remove-run": _remove,
    "clean-store": _clean,
}
