"""From operands and input flags to a Profile."""

import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields

import polars as pl

from xprof_frames import api
from xprof_frames.files.folders import is_store
from xprof_frames.files.locations import Location
from xprof_frames.profile import Profile
from xprof_frames.support.errors import UsageError, explained, require
from xprof_frames.support.limits import Limits


def executor(scheduler: str | None, workers: int | None) -> AbstractContextManager[Executor | None]:
    """The executor that --scheduler or --workers asks for, if any."""
    if not scheduler and not workers:
        return nullcontext()
    from xprof_frames.core.running import executors

    return executors.dask_executor(scheduler) if scheduler else executors.Processes(workers or 1)


def limits(options: Namespace) -> Limits:
    for name, value in options.limit:
        require("limit", name, [field.name for field in fields(Limits)])
        if not re.fullmatch(r"\d+(_\d+)*", value):
            raise UsageError(f"--limit {name} takes a whole number, not {value!r}")
    return Limits(**{name: int(value) for name, value in options.limit})


def chosen_rows(options: Namespace, rows_of: Callable[[Profile], pl.LazyFrame]) -> pl.DataFrame:
    """Rows about programs, which --where chooses. A condition on events keeps the rows that those ran."""
    from xprof_frames.edit.selection import condition_of

    profile = open_profile(Namespace(**vars(options) | {"where": []}), options.operands)
    columns = set(rows_of(profile).collect_schema())
    conditions = {text: condition_of([text], {}, ()) for text in options.where if text}
    on_events = [text for text, each in conditions.items() if not set(each.meta.root_names()) <= columns]
    rows = rows_of(_filtered(profile, on_events)).filter(pl.col("ran") | (not on_events))
    try:
        return rows.filter(
            True, *(each for text, each in conditions.items() if text not in on_events)
        ).collect()
    except pl.exceptions.PolarsError as error:
        raise explained(error, list(columns)) from None


def _filtered(profile: Profile, conditions: Sequence[str]) -> Profile:
    if conditions and not (profile := profile.filter(*conditions)).runs["events"].sum():
        raise UsageError(f"no event passes --where {' --where '.join(conditions)}")
    return profile


def open_profile(
    options: Namespace, sources: Sequence[str], run: str | None = None, example: str = "synthetic_tpu"
) -> Profile:
    """The sources, or with --example the samples in `example`, narrowed as the input options say."""
    if options.example == bool(sources):
        raise UsageError("give a SOURCE or --example" + (", not both" if sources else ""))
    if options.example:
        profile = api.example(*example.split())
    elif stores := [each for each in sources if is_store(Location.of(each))]:
        if len(sources) > 1 or options.as_run:
            raise UsageError(f"{stores[0]} is a store, which takes no other SOURCE and no --as-run")
        profile = api.scan(sources[0], limits=limits(options))
    else:
        profile = api.read(sources, as_run=options.as_run, on_error=options.on_error, limits=limits(options))
    profile = profile._on(options.executor)
    if options.output:
        from xprof_frames.edit.export import check_not_input

        check_not_input(
            Location.of(options.output), profile._history.origins, getattr(options, "overwrite", None)
        )
    if run := run or options.run:
        profile = profile.filter(run=run)
    if options.hlo:
        profile = profile.with_hlo(options.hlo)
    profile = _filtered(profile, [each for each in options.where if each])
    return profile.steady() if options.steady else profile
