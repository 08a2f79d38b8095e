"""What to call a run in front of a person. The profiler names a run by its time, which says little."""

import re

import polars as pl

_TIMESTAMP = re.compile(r"(^|/)\d{4}([_-]\d\d){5}$")
_PLUGIN_FOLDERS = re.compile(r"(^|/)plugins/profile(?=/)")
# What a `label` has before its `run`; empty if nothing.
FOLDER = pl.col("label").str.strip_suffix(pl.col("run")).str.strip_suffix("/").alias("folder")


def _parts(file: str | None) -> list[str]:
    path = _PLUGIN_FOLDERS.sub("", (file or "").replace("\\", "/"))
    return [part for part in path.split("/") if part not in ("", ".", "..")]


def labels(runs: pl.DataFrame, least_folders: int = 0) -> list[str]:
    """A label for each row of `runs`. A timestamp follows as many folders as tell the logdirs apart."""
    folders = [_parts(file)[:-1] for file in runs["files"].list.first()]
    logdirs = {tuple(folder[:-1]) for folder in folders}
    depth = least_folders
    if len(logdirs) > 1:
        depth = max(depth, 1)
    while len({logdir[-depth:] for logdir in logdirs}) < len(logdirs):
        depth += 1
    paths = ["/".join(folder[-depth - 1 :]) for folder in folders]
    return [
        path if _TIMESTAMP.search(run) and path.endswith(f"/{run}") else run
        for run, path in zip(runs["run"], paths, strict=True)
    ]


def labelled(runs: pl.DataFrame) -> pl.DataFrame:
    return runs.with_columns(label=pl.Series(labels(runs), dtype=pl.String))


def titles(runs: pl.DataFrame) -> list[str]:
    """Labels that stand alone. A lone file outside a logdir goes by its own name, and not by its folder's."""
    shown, depth = [], 1 + max(run.count("/") for run in runs["run"])
    for label, files in zip(labels(runs, least_folders=depth), runs["files"].to_list(), strict=True):
        parts = _parts(files[0])
        is_loose = len(files) == 1 and not _PLUGIN_FOLDERS.search(files[0] or "")
        shown.append(f"{label}/{parts[-1]}" if is_loose and parts[-2:-1] == [label] else label)
    return shown
