"""Which replica group of a collective each device is in."""

import polars as pl

from xprof_frames.hlo.syntax import replica_groups
from xprof_frames.support import arrays
from xprof_frames.support.frames import computed

OP = ["run", "module", "name", "groups_key"]  # hosts need not agree on program ids
DEVICE = ["run", "host", "device"]
_SPELLINGS = pl.Schema(
    {
        "replica_groups": pl.String,
        "group_shape": pl.String,
        "mesh_axis": pl.String,
        "groups": pl.Int64,  # how many it lists
        "ids": pl.Int64,  # one more than the highest id that it lists
        "is_permute": pl.Boolean,
    }
)
_GROUPS = arrays.schema({"replica_groups": pl.String, "position": pl.List(pl.Int64)})
_PAIRS = pl.Schema({"replica_groups": pl.String, "source": pl.Int64, "target": pl.Int64})


def _numbered(roster: pl.LazyFrame) -> pl.LazyFrame:
    """Add each device's `rank` in its run: by recorded id, else by its number if unique, else by host."""
    is_unique = {
        name: ((pl.col(name).n_unique() == pl.len()) & ~pl.col(name).has_nulls()).over("run")
        for name in ("global_id", "ordinal")
    }
    host = pl.col("host").str.extract_all(r"\d+|\D+").list.eval(pl.element().str.zfill(20)).list.join("")
    return (
        roster.with_columns(ordinal=pl.col("device").str.extract(r":(\d+)").cast(pl.Int64, strict=False))
        .with_columns(global_id=pl.when(is_unique["global_id"]).then("global_id"))
        .sort("global_id", pl.when(is_unique["ordinal"]).then("ordinal"), host, "host", "ordinal", "device")
        .with_columns(
            rank=pl.int_range(pl.len()).over("run"),
            rank_on_host=pl.int_range(pl.len()).over("run", "host"),
            traced=pl.len().over("run"),
        )
    )


def _tables(spellings: pl.Series) -> tuple[pl.LazyFrame, pl.LazyFrame, pl.LazyFrame]:
    """The parsed texts of replica groups: a row per text, per device that it lists, and per permuted pair."""
    parsed = {text: each for text in spellings if (each := replica_groups.parse(text))}
    whole = [
        (
            text,
            each.shape,
            each.mesh_axis,
            len(each.members),
            max(map(max, each.members)) + 1,
            bool(each.pairs),
        )
        for text, each in parsed.items()
    ]
    groups = [(text, sorted(members)) for text, each in parsed.items() for members in each.members]
    pairs = [(text, *pair) for text, each in parsed.items() for pair in each.pairs or ()]
    members = pl.col("position")
    listed = pl.LazyFrame(groups, _GROUPS, orient="row").with_columns(
        group=pl.format("{{{}}}", members.cast(pl.List(pl.String)).list.join(",")),
        expected=members.list.len(),
    )
    return (
        pl.LazyFrame(whole, _SPELLINGS, orient="row"),
        listed.with_row_index("group_key").explode("position", empty_as_null=False),
        pl.LazyFrame(pairs, _PAIRS, orient="row"),
    )


def _position() -> pl.Expr:
    """The id by which an op's groups list a device, or null where the trace cannot tell."""
    ids, taking_part = pl.col("ids"), pl.len().over(OP)
    return (
        pl.when((taking_part == ids) | (pl.col("is_permute") & (taking_part > ids)))
        .then(pl.col("rank").rank("ordinal").over(OP).cast(pl.Int64) - 1)  # all of the op's were traced
        .when(pl.col("traced") == ids)
        .then("rank")  # all of the job's were
        .when(pl.col("global_id").max().over(OP) < ids)
        .then("global_id")
        .when((pl.col("groups") == 1) & (taking_part < ids))
        .then(0)  # any member of the only group will do
    )


def with_groups(grouped: pl.DataFrame, roster: pl.DataFrame) -> pl.LazyFrame:
    """Add `group`, what describes it, and an `op_group` that the devices which should meet in an op share.

    A device whose `_position` is unknown has no `group`. The devices of its host still form groups as the
    first ids do, since hosts are laid out alike.
    """
    members = grouped.lazy().select(*OP, "host", "device", "replica_groups").unique([*OP, "host", "device"])
    spellings, listed, pairs = _tables(
        computed(members.unique("groups_key").sort("groups_key"))["replica_groups"]
    )
    ids, is_placed, spelled = pl.col("ids"), pl.col("is_placed"), "replica_groups"
    sources = pairs.select(spelled, "source", position="target").unique([spelled, "position"], keep="first")
    targets = pairs.select(spelled, "target", position="source").unique([spelled, "position"], keep="first")
    members = (
        members.join(_numbered(roster.lazy()), on=DEVICE, how="left")
        .join(spellings, on=spelled, how="left")
        .with_columns(position=_position())
        .with_columns(
            pl.col("position").fill_null(pl.col("rank_on_host") % ids),
            is_placed=pl.col("position").is_not_null(),
        )
        .join(listed, on=[spelled, "position"], how="left")
        .join(sources, on=[spelled, "position"], how="left")
        .join(targets, on=[spelled, "position"], how="left")
    )
    is_everyone = pl.col(spelled) == replica_groups.EVERYONE
    is_left_out = ids.is_not_null() & pl.col("group_key").is_null()
    members = members.select(
        *OP,
        *("host", "device", "group_shape", "mesh_axis", "expected", "position", "source", "target"),
        pl.col("is_permute").fill_null(False),
        group=pl.when(is_everyone).then(pl.lit("all")).when(is_placed).then("group"),
        is_certain=(is_everyone | (is_placed & (pl.col("groups") == 1))).fill_null(False),
        op_key=pl.struct(OP).rank("dense"),
        member=pl.struct(DEVICE).rank("dense"),
        op_group=pl.struct(
            *OP,
            "group_key",
            pl.when(ids.is_not_null() & ~is_placed).then("host").name.keep(),
            pl.when(is_left_out).then(pl.col("rank")).name.keep(),
        ).rank("dense"),
    )
    return grouped.lazy().join(
        members, on=[*OP, "host", "device"], how="left", nulls_equal=True, maintain_order="left"
    )
