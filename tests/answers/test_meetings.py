"""Groups, meetings and waits, on planted truths."""

import numpy as np
import polars as pl
import pytest

import xprof_frames as xf
from tests.answers.test_communication import spelled
from tests.spaces import event, lookup, op, profile, rows, shared, tpu
from tools.synthetic_communication import WHOLE_BYTES, Loop
from xprof_frames.core import shard

US = 10**6
PAIRS, ACROSS = ((0, 1), (2, 3)), ((0, 2), (1, 3))


def read(*arguments, **named):
    return xf.read(Loop(*arguments, **named).profiles(), as_run="job")


def waits_in_us(found):
    """Per device in order, the one wait that all of its transfers have."""
    return [
        wait and wait / US for *_, wait in sorted(set(rows(found.transfers, "host", "device", "wait_ps")))
    ]


def test_a_member_waits_only_for_its_own_group():
    found = read(PAIRS, late={1: 30, 2: 700, 3: 500}, steps=2)
    assert waits_in_us(found) == [30, 0, 0, 200]
    assert found.transfers.collect()["meeting_id"].to_list() == [0, 2, 0, 2, 1, 3, 1, 3]


@pytest.mark.parametrize("shard_size", [1, 1 << 20])
def test_meetings_span_hosts_whose_clocks_differ(shard_size, monkeypatch):
    monkeypatch.setattr(shard, "SHARD_SIZE", shard_size)
    found = read(ACROSS, hosts=2, late={3: 80}, clock_ahead={1: 7300})
    assert waits_in_us(found) == [0, 80, 0, 0]
    assert (
        rows(found.transfers.filter(host="host0", device="GPU:1"), "group", "members", "wait_ps")
        == [("{1,3}", 2, 80 * US)] * 12
    )
    assert found.transfers.collect()["meeting_id"].n_unique() == 24


def test_hosts_count_in_the_order_of_their_numbers():
    found = read([(n, n + 1) for n in range(0, 12, 2)], hosts=12, steps=1)
    assert lookup(found.transfers, "host", "group")["host10"] == "{10,11}"


def test_recorded_ids_come_before_the_names_of_hosts():
    found = read(PAIRS, hosts=2, is_tpu=True, global_ids=(2, 3, 0, 1), steps=1)
    assert lookup(found.transfers, "host", "group") == {"host0": "{2,3}", "host1": "{0,1}"}


@pytest.mark.parametrize(
    "traced", [{1: slice(2, None)}, {0: slice(None, -2), 1: slice(2, None)}], ids=["shorter", "shifted"]
)
def test_captures_that_begin_at_different_steps(traced):
    delays = np.random.default_rng(0).integers(10, 400, 12)
    found = read(((0, 1),), hosts=2, late={1: delays}, clock_ahead={1: 40}, traced_steps=traced)
    waits = found.transfers.filter(host="host0").collect()["wait_ps"].to_list()
    assert waits == [None, None, *delays[2 : len(waits)] * US]


def test_a_wait_is_unknown_while_a_member_is_missing():
    found = xf.read(Loop(hosts=2, late={1: 50}).profiles()[0])
    assert set(rows(found.transfers, "group", "members", "wait_ps", "wait_note")) == {
        ("{0,1,2,3}", 2, None, "not all members were traced")
    }
    assert rows(found.collectives(), "wait_ps", "bus_without_wait_bytes_per_s", "wait_note") == [
        (None, None, "not all members were traced")
    ]


def test_one_host_of_several_has_waits_in_its_own_groups_but_no_ids():
    found = xf.read(Loop(((0, 1), (2, 3), (4, 5), (6, 7)), hosts=2, late={7: 50}).profiles()[1])
    assert waits_in_us(found) == [0, 0, 50, 0]
    assert set(rows(found.transfers, "group")) == {(None,)}


def test_groups_that_the_times_contradict_are_unknown():
    found = read(ACROSS, "{{0,1},{2,3}}", late={1: 700, 3: 700})
    assert set(rows(found.transfers, "group", "meeting_id", "wait_ps", "wait_note")) == {
        (None, None, None, "its group is unknown")
    }


def test_a_permute_waits_for_its_source_and_target_alone():
    text = "%p = f32[8] collective-permute(f32[8] %x), source_target_pairs={{0,1},{1,2},{2,3},{3,0}}"
    chips = [
        tpu(spelled(text, "collective-permute", came, 70 - came), number=n)
        for n, came in enumerate([0, 5, 50, 0])
    ]
    assert rows(profile(*chips).transfers, "wait_ps", "group_size") == [(5, 2), (45, 2), (0, 2), (50, 2)]


def test_a_barrier_is_no_part_of_the_transfer_after_it():
    found = read(is_tpu=True, has_barrier=True, late={1: 300}, steps=1)
    assert rows(found.transfers, "duration_ps", "wait_ps", "barrier_ps") == [
        (100 * US, 0, held * US) for held in (302, 2, 302, 302)
    ]


def test_bandwidth_without_the_wait():
    (found,) = read(late={2: 400}).collectives().rows(named=True)
    assert found["wait_ps"] == 12 * 3 * 400 * US
    assert found["algorithm_bytes_per_s"] == pytest.approx(WHOLE_BYTES / 400e-6)
    assert found["algorithm_without_wait_bytes_per_s"] == pytest.approx(WHOLE_BYTES / 100e-6)
    assert found["bus_without_wait_bytes_per_s"] == pytest.approx(1.5 * WHOLE_BYTES / 100e-6)


def test_collectives_by_mesh_axis_and_by_group_shape():
    def reduce(name, size, groups, start, duration):
        text = f"%{name} = s8[{size}] all-reduce(s8[{size}] %x), replica_groups={groups}"
        return spelled(text, "all-reduce", start, duration)

    found = profile(
        tpu(
            reduce("a", 100, "mesh['data'=2,'model'=2] {'data'}", 0, 10),
            reduce("b", 500, "mesh['data'=2,'model'=2] {'data'}", 10, 20),
            reduce("c", 100, "mesh['data'=2,'model'=2] {'model'}", 30, 5),
            reduce("d", 100, "[2,2]<=[4]", 40, 4),
        )
    )
    assert rows(found.collectives("mesh_axis"), "mesh_axis", "name", "time_ps", "algorithm_bytes_per_s") == [
        ("data", None, 30, 20e12),
        ("model", "c", 5, 20e12),
        (None, "d", 4, 25e12),
    ]
    assert rows(
        found.collectives(["device", "group_shape"]), "device", "group_shape", "mesh_axis", "time_ps"
    ) == [
        ("TPU:0", "2x2 stride 2", "data", 30),
        ("TPU:0", "2x2", None, 9),
    ]
    with pytest.raises(xf.UsageError, match="did you mean 'mesh_axis'"):
        found.collectives("mesh_axes")


def test_a_done_whose_start_was_cut_off_meets_nobody():
    chips = [tpu(op("all-gather-done.1", n, 10, "all-gather-done"), number=n) for n in range(2)]
    assert (
        rows(profile(*chips).transfers, "meeting_id", "wait_note") == [(None, "its start was not traced")] * 2
    )


def test_real_ranks_wait_for_seconds_in_their_first_all_gather():
    found = xf.read(shared("traces/nvidia_pax_4hosts")).transfers.filter(activity="collective").collect()
    assert set(rows(found, "group", "members")) == {("{0,1,2,3}", 4)}
    first = found.filter(pl.col("meeting_id") == 0).sort("wait_ps")
    assert first["host"][0] == "rank0"
    assert first["wait_ps"].gather([0, 1, 3]).to_list() == pytest.approx([0, 3.6e12, 5.9e12], abs=0.05e12)


def test_a_barrier_inside_a_collective_is_not_handed_to_the_next():
    ops = op("all-reduce.1", 0, 50, "all-reduce"), op("all-reduce.2", 60, 10, "all-reduce")
    found = profile(tpu(*ops, lines={"XLA TraceMe": [event("barrier-cores", 1, 30)]}))
    assert rows(found.transfers, "barrier_ps") == [(None,), (None,)]


def test_more_devices_than_a_group_holds_do_not_meet():
    gather = spelled("%g = f32[8] all-gather(f32[4] %x), dimensions={0}", "all-gather")
    found = profile(*(tpu(gather, number=n) for n in range(4)))
    assert set(rows(found.transfers, "group_size", "meeting_id", "wait_note")) == {
        (2, None, "its group is unknown")
    }
