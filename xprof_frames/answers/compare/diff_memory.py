"""What the peak memory grew by between two runs."""

import polars as pl

from xprof_frames.answers.compare import diff_pairs
from xprof_frames.answers.costs.group_by import check_depth, if_alike
from xprof_frames.answers.memory import largest_program
from xprof_frames.core import names
from xprof_frames.core.running.runner import Plan
from xprof_frames.core.schema import Table, integer, real, text
from xprof_frames.support.errors import UsageError, require

MEMORY_DIFF = Table(
    "memory_diff",
    "buffer or group at the peak, from `diff` with `metric='peak_bytes'`; largest growth first",
    name=text("The buffer, argument or group; a source line as `file:line`."),
    base_bytes=integer("Its part of the base's peak; with `by='module'`, that program's own peak."),
    new_bytes=integer("The same in the new run."),
    change_bytes=integer("New less base."),
    relative_change=real("That over the base."),
    impact_share=real("The change as a part of the base's peak."),
    status=text("`matched`, `added` or `removed`."),
    layer=text("Its layer, if all of it has one."),
    source_file=text("Its file, if all of it has one."),
    source_line=integer("Its line, if all of it has one."),
    base_run=text("The base."),
    run=text("The new run."),
)
GROUPS = ("op", "layer", "scope", "phase", "kind", "source_line", "module")
_ORIGIN = ["kind", "argument", "layer", "phase", "opcode"]
# In order of trust. Names and source lines move when a program is edited, so they only break ties.
_MATCHES = [[*_ORIGIN, "shape", "source_line"], [*_ORIGIN, "shape"], [*_ORIGIN, "source_line"]]
_PLACE = ["layer", "source_file", "source_line"]
_DESCRIBING = list(dict.fromkeys(["name", *_ORIGIN, "scope", "shape", *_PLACE]))


def plan(by: str, depth: int | None) -> Plan:
    """What `diff` needs of each run."""
    require("by", by, GROUPS)
    check_depth([by], depth)
    return largest_program.candidates() if by == "module" else largest_program.parts(_DESCRIBING)


def _paired(base: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """The buffers of the new run with the bytes of their matches, and then those that are gone."""
    base, new = (each.sort(-pl.col("peak_bytes"), "name") for each in (base, new))
    pairs = diff_pairs.paired(base, new, _MATCHES)
    present, gone = pairs.drop_nulls("new_row"), pairs.filter(pl.col("new_row").is_null())
    base_bytes = base["peak_bytes"].gather(present["base_row"])
    return pl.concat(
        [
            new[present["new_row"]].select(*_DESCRIBING, base_bytes=base_bytes, new_bytes="peak_bytes"),
            base[gone["base_row"]].select(*_DESCRIBING, base_bytes="peak_bytes", is_gone=True),
        ],
        how="diagonal",
    )


def group_name(by: str, depth: int | None = None) -> pl.Expr:
    """The name of a buffer's or program's group, which is the same in each run."""
    if by == "module":
        return names.without_number(pl.col("module"))
    if by == "op":
        return pl.coalesce("argument", "name")
    if by == "source_line":
        return pl.format("{}:{}", "source_file", "source_line")
    return pl.col(by) if depth is None else names.scope_to_depth(pl.col(by), depth)


def _by_module(base: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """Of a function that was compiled several times, the largest program counts."""
    both = [base.select("module", base_bytes="peak_bytes"), new.select("module", new_bytes="peak_bytes")]
    changes = pl.concat(both, how="diagonal").group_by(name=group_name("module"))
    return changes.agg(pl.col("base_bytes", "new_bytes").max().fill_null(0))


def _by_buffers(base: pl.DataFrame, new: pl.DataFrame, by: str, depth: int | None) -> pl.DataFrame:
    apart = ["is_gone"] if by == "op" else []  # another buffer may now have the name of one that is gone
    return (
        _paired(base, new)
        .group_by(*apart, group=group_name(by, depth))
        .agg(pl.col("base_bytes", "new_bytes").sum(), *(if_alike(pl.col(name)) for name in _PLACE))
        .rename({"group": "name"})
    )


def diff(
    base: tuple[str, pl.DataFrame], new: tuple[str, pl.DataFrame], by: str, depth: int | None
) -> pl.DataFrame:
    """The change in each group's bytes. A side is a run's name, and the result of `plan` on it."""
    for title, changes in diff_pairs.titled(base, new).items():
        if not changes.height:
            raise UsageError(f"{title} has no program with a buffer assignment; see its diagnostics")
    (base_run, base_rows), (new_run, new_rows) = base, new
    base_rows, new_rows = largest_program.comparable([base_rows, new_rows])
    before, after = pl.col("base_bytes"), pl.col("new_bytes")
    if by == "module":
        groups, base_peak = _by_module(base_rows, new_rows), before.max()
    else:
        groups, base_peak = _by_buffers(base_rows, new_rows, by, depth), before.sum()
    return MEMORY_DIFF.conform(
        groups.with_columns(
            change_bytes=after - before,
            relative_change=diff_pairs.relative_change(before, after),
            impact_share=pl.when(base_peak > 0).then((after - before) / base_peak),
            status=diff_pairs.status(before == 0, after == 0),
            base_run=pl.lit(base_run),
            run=pl.lit(new_run),
        ).sort(-pl.col("change_bytes"), -after, "name")
    )
