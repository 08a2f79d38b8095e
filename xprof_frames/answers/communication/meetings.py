"""Which executions of a collective took place together, on any hosts, and how long each member waited."""

from collections import defaultdict, deque

import polars as pl

from xprof_frames.answers.communication import arrivals, membership
from xprof_frames.core.host import by_run
from xprof_frames.core.running.runner import Combined, PerShard, Plan, run
from xprof_frames.core.shard import Shards
from xprof_frames.support.frames import computed
from xprof_frames.support.sequences import in_common_turns

HOST, MEETING = ["run", "host"], ["run", "meeting_id"]
OFFSET = pl.col("clock_offset_ps").fill_null(0)
_OFFSETS = pl.Schema({"run": pl.String, "host": pl.String, "clock_offset_ps": pl.Int64})
# An `op_group` is the devices that should meet in an op, and a `member` is one device.
_OWN = ["op_group", "member"]
_Host = tuple[str, str]  # its run and its name
_ADDED = pl.Schema(
    {
        **dict.fromkeys(["group", "group_shape", "mesh_axis", "wait_note"], pl.String),
        **dict.fromkeys(
            ["meeting_id", "members", "member", "op_key", "turn", "wait_ps", "clock_offset_ps"], pl.Int64
        ),
    }
)
_APART_SHARE = 0.25  # of an op's meetings; if more do not overlap in time, its groups are not as assumed


def matched(met: pl.LazyFrame) -> pl.LazyFrame:
    """Add a `turn`, which the executions of an `op_group` that took place together share. It may be null.

    Each device is compared with the one that ran the op most often. If it ran it as often, its nth
    execution meets the nth, whatever the clocks say, and `is_in_order`. Else each meets the one that
    ends nearest.
    """
    # Two captures that are equally long may still begin at different turns. That shows in the nearest
    # executions being far closer than the nth, and, where clocks may differ, at a steadier distance.
    near, far = pl.col("nearest"), pl.col("same")
    near_jitter, far_jitter = ((each - each.median()).abs().median() for each in (near, far))
    shares_clock = (pl.col("host") == pl.col("host_right")).first()
    is_shifted = (10 * near.abs().median() < far.abs().median()) & (
        shares_clock | ((near.count() > 2) & (2 * near_jitter < far_jitter))
    )
    keeps_order = (pl.col("count") == pl.col("count_right")) & ~is_shifted
    end = pl.col("left_ps") - OFFSET
    ordered = met.sort(end, "member", "event_id")
    ends = ordered.select(*_OWN, "host", at=end, turn=pl.int_range(pl.len()).over(_OWN))
    return pl.concat([ordered, in_common_turns(ends, "op_group", "member", keeps_order)], how="horizontal")


def _chained(distances: pl.DataFrame) -> pl.DataFrame:
    """Each host's offset from the first host that it is linked to, given how far some are ahead of others.

    Hosts that never meet, as in a pipeline, are compared through those between them.
    """
    neighbours: dict[_Host, dict[_Host, int]] = defaultdict(dict)
    for name, first, host, ahead in distances.sort("run", "first", "host").rows():
        neighbours[name, first][name, host] = ahead
        neighbours[name, host][name, first] = -ahead
    offsets: dict[_Host, int] = {}
    for root in sorted(neighbours):
        if root in offsets:
            continue
        offsets[root], waiting = 0, deque([root])
        while waiting:
            host = waiting.popleft()
            for other, ahead in neighbours[host].items():
                if other not in offsets:
                    offsets[other] = offsets[host] + ahead
                    waiting.append(other)
    return pl.DataFrame([(*host, offset) for host, offset in offsets.items()], _OFFSETS, orient="row")


def _clock_offsets(met: pl.LazyFrame) -> pl.DataFrame:
    """Each host's `clock_offset_ps`. A collective ends at once everywhere, so its ends show the offsets."""
    meeting, end = ["op_group", "turn"], pl.col("left_ps")
    ends = met.drop_nulls("turn").filter(pl.len().over(meeting) > 1).group_by(*meeting, *HOST).agg(end.max())
    distances = (
        ends.sort("host")
        .with_columns(first=pl.col("host").first().over(meeting), ahead=end - end.first().over(meeting))
        .group_by("run", "first", "host")
        .agg(pl.col("ahead").median().cast(pl.Int64))
    )
    return _chained(computed(distances))


def _on_one_clock(collectives: pl.DataFrame, met: pl.LazyFrame) -> pl.LazyFrame:
    """`collectives`, with the clock offsets that the meetings in `met` show."""
    return collectives.lazy().drop("clock_offset_ps").join(_clock_offsets(met).lazy(), on=HOST, how="left")


def _is_refuted() -> pl.Expr:
    """Whether the devices that were put together cannot be a group: too many, or too far apart in time."""
    on_host = ["op_group", "turn", "host"]
    gap = (pl.col("came_ps").max() - pl.col("left_ps").min() - pl.col("duration_ps").min()).over(on_host)
    is_apart = pl.when(pl.col("turn").is_not_null(), ~pl.col("is_permute")).then(gap > 0)
    is_crowded = pl.col("member").n_unique().over("op_group") > pl.col("expected")
    return (~pl.col("is_certain") & (is_apart | is_crowded.fill_null(False))).fill_null(False)


def _with_waits(met: pl.LazyFrame) -> pl.LazyFrame:
    """Add `wait_ps`. A member waits for the last one to come; in a permute, for its source and target."""
    came = pl.col("came")
    met = met.with_columns(came=pl.col("came_ps") - OFFSET)
    in_permutes = met.filter("is_permute").unique([*MEETING, "position"])
    for peer in ("source", "target"):
        peers = in_permutes.select(*MEETING, pl.col("position").alias(peer), came.alias(f"{peer}_came"))
        met = met.join(peers, on=[*MEETING, peer], how="left")
    last = (
        pl.when("is_permute")
        .then(pl.max_horizontal(came, "source_came", "target_came"))
        .otherwise(came.max().over(MEETING))
    )
    return met.with_columns(
        wait_ps=pl.when(pl.col("wait_note").is_null()).then((last - came).clip(0, "duration_ps"))
    )


def _numbered(met: pl.LazyFrame) -> pl.LazyFrame:
    """Add `meeting_id`, the number of `members`, and a `wait_note` where a wait cannot be told."""
    holds = ~pl.col("is_refuted")
    alone = pl.when(pl.col("turn").is_null()).then(pl.struct("member", "event_id"))
    return (
        met.with_columns(key=pl.struct("op_group", "turn", alone=alone).rank("dense"))
        .with_columns(
            began=(pl.col("came_ps") - OFFSET).min().over("key"),
            members=pl.when(holds).then(pl.len().over("key")),
        )
        .with_columns(
            pl.when(holds).then("group").name.keep(),
            meeting_id=pl.when(holds).then(pl.struct("began", "key").rank("dense").over("run") - 1),
            wait_note=pl.when(~holds)
            .then(pl.lit("its group is unknown"))
            .when(pl.col("members") < pl.col("expected").fill_null(2))
            .then(pl.lit("not all members were traced")),
        )
    )


def _meetings(collectives: pl.DataFrame, roster: pl.DataFrame) -> pl.DataFrame:
    if not collectives.height:
        return collectives.hstack(_ADDED.to_frame())
    can_meet = pl.col("has_peers") & ~pl.col("is_done")
    members = membership.with_groups(collectives.filter(can_meet), roster)
    members = members.with_columns(
        expected=pl.coalesce("expected", "group_size"), clock_offset_ps=pl.lit(None, pl.Int64)
    )
    unmatched = computed(members)
    met = computed(matched(unmatched.lazy()))
    if not met["is_in_order"].all():
        # Matching by the nearest end needs the clocks' offsets, which the matches in order show.
        met = computed(matched(_on_one_clock(unmatched, met.lazy().filter("is_in_order"))))
    met = met.with_columns(is_refuted=_is_refuted())
    met = met.with_columns(is_refuted=pl.col("is_refuted").mean().over("op_key") > _APART_SHARE)
    numbered = computed(_numbered(_on_one_clock(met, met.lazy().filter(~pl.col("is_refuted")))))
    others = (
        collectives.lazy()
        .filter(~can_meet)
        .with_columns(
            wait_note=pl.when("is_done")
            .then(pl.lit("its start was not traced"))
            .otherwise(pl.lit("its peers are unknown"))
        )
    )
    return computed(pl.concat([_with_waits(numbered.lazy()), others], how="diagonal"))


def plan() -> Plan:
    """The rows of `arrivals.collectives`, with `group`, `meeting_id`, `wait_ps` and `clock_offset_ps`."""
    return Combined(_meetings, PerShard(arrivals.collectives), PerShard(arrivals.roster))


def clock_offsets(shards: Shards) -> list[int]:
    """How far each host's clock is ahead of the others in its run; 0 where no collective tells."""
    if len(by_run(shards.hosts)) == len(shards.hosts):
        return [0] * len(shards.hosts)
    rows = run(shards, plan()).group_by(HOST).agg(OFFSET.max()).rows()
    known = {(name, host): offset for name, host, offset in rows}
    return [known.get((host.run, host.name), 0) for host in shards.hosts]
