"""The C scanner against protobuf's own parser. CI runs this file under the sanitizers too."""

import gzip
import random
import sys
import tempfile
from itertools import chain
from unittest import mock

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import xprof_frames as xf
from tests import spaces
from tests.spaces import event, every_profile, ignore_warnings, mostly_slow
from tools.builder import field
from xprof_frames.core import stat_columns
from xprof_frames.formats import load, plain_reader, shortcuts, wire
from xprof_frames.formats.scanning import scanner
from xprof_frames.intervals import sweep
from xprof_frames.proto.xplane_pb2 import XSpace
from xprof_frames.support.errors import BadDataError
from xprof_frames.support.local import LargeFile
from xprof_frames.tables.ops import totals

pytestmark = ignore_warnings


def content(space):
    """Everything in a Space as plain values."""

    def stats(found):
        return {
            name: (stat.owners.tolist(), stat.kinds.tolist(), stat_columns.values(stat, pl.String).to_list())
            for name, stat in found.items()
        }

    frames = [frame.rows() for frame in (space.planes, space.lines, space.metadata, space.declared_stats)]
    owned = list(map(stats, (space.plane_stats, space.metadata_stats, space.event_stats)))
    return (
        frames,
        [array.tolist() for array in space.events.arrays],
        owned,
        space.hostnames,
        space.errors,
        space.warnings,
    )


def in_pieces(data, piece_bytes):
    with tempfile.TemporaryFile(buffering=0) as file, mock.patch.object(scanner, "_PIECE_BYTES", piece_bytes):
        file.write(data)
        large = LargeFile(file.fileno(), len(data))
        try:
            return content(scanner.scan_file(large, xf.Limits()) or declined(large))
        except BadDataError:
            return None


def declined(file):
    """Of well-formed files, only one with a group outside its lines may be left to a copy."""
    data = file.read()
    space = scanner.scan(data, xf.Limits())
    tops = list(wire.fields(data, 0, len(data)))
    parts = (part for top in tops if top.number == 1 for part in wire.fields(data, top.body, top.end))
    assert any(each.wire_type == wire.GROUP_START for each in chain(tops, parts))
    return space


def outcomes(data):
    results = []
    for read in (scanner.scan, plain_reader.parse):
        try:
            # An exact copy on the heap, so that the sanitizers see any read past its end.
            results.append(content(read(np.frombuffer(data, np.uint8).copy().data, xf.Limits())))
        except BadDataError:
            results.append(None)
    assert in_pieces(data, 1 + len(data) % 50) == results[0]
    return results


def test_the_scanner_is_the_reader_in_use():
    assert load.reader() is scanner.scan


def test_without_the_scanner_the_plain_reader_takes_over_with_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "xprof_frames.formats.scanning.scanner", None)
    load._best_reader.cache_clear()
    try:
        with pytest.warns(xf.XprofFramesWarning, match="C scanner is not built") as warnings:
            heights = [xf.example().op_metrics().height for _ in range(2)]
    finally:
        load._best_reader.cache_clear()
    assert heights == [29, 29]
    assert len(warnings) == 1


@pytest.mark.parametrize("seed", mostly_slow(range(60), quick=2))
def test_generated_spaces_read_as_protobuf_reads_them(seed, monkeypatch):
    monkeypatch.setattr(scanner, "_TASK_BYTES", 200 if seed % 2 else 1 << 20)  # many tasks, or one
    fast, plain = outcomes(spaces.random_space(seed))
    assert fast is not None
    assert fast == plain


@every_profile
def test_both_readers_give_identical_tables(path, monkeypatch):
    fast = xf.read(path)
    monkeypatch.setenv("XPROF_FRAMES_READER", "protobuf")
    spaces.assert_same(fast, xf.read(path), [*spaces.TABLES, "diagnostics"])


@pytest.mark.parametrize("seed", mostly_slow(range(20), quick=2))
def test_self_times_and_parents_are_those_of_the_sweep(seed):
    choose = np.random.default_rng(seed)
    starts, durations = choose.integers(-50, 50, 80), choose.integers(0, 1 + 3 * seed, 80)
    assert shortcuts.self_times(starts, durations) is shortcuts.parents(starts, starts + durations) is None
    order = np.lexsort((-durations, starts))
    starts, durations = starts[order], durations[order]
    parents = sweep.parents(starts, starts + durations)
    assert shortcuts.parents(starts, starts + durations).tolist() == parents.tolist()
    assert shortcuts.self_times(starts, durations).tolist() == sweep.self_times(parents, durations).tolist()


@pytest.mark.parametrize(
    ("starts", "durations", "expected"),
    [
        ([0, 5], [5, 2], [5, 2]),
        ([0, 0], [1, 2], None),
        ([2**63 - 1], [1], None),
        ([0], [-1], None),
        ([0] * 256, [1] * 256, [0] * 255 + [1]),
        ([0] * 257, [1] * 257, None),
    ],
    ids=["flat", "shorter first", "past 64 bits", "negative", "deepest", "too deep"],
)
def test_self_times_at_the_limits(starts, durations, expected):
    found = shortcuts.self_times(np.array(starts), np.array(durations))
    assert (found if found is None else found.tolist()) == expected


@pytest.mark.parametrize("scaled", [{}, {"normalized_time_ps": [None, 3, 4, None] * 25}])
def test_numbers_and_sums_are_those_of_numpy_and_polars(scaled):
    choose = np.random.default_rng(0)
    ops = choose.integers(3, 60, 100, np.uint32)
    numbers, first = shortcuts.number_rows(ops, 70)
    _, expected_first, expected_numbers = np.unique(ops, return_index=True, return_inverse=True)
    assert (numbers.tolist(), first.tolist()) == (expected_numbers.tolist(), expected_first.tolist())
    times = {name: choose.integers(0, 2**55, 100) for name in ("duration_ps", "self_time_ps")}
    ran = pl.DataFrame({"op": ops, **times, **scaled})
    ran = pl.concat([ran[:30], ran[30:]], rechunk=False)
    assert_frame_equal(totals._summed_by_op(ran, 70), totals._summed(ran, ["op"]))
    for factor in (256, -1):
        assert totals._summed_by_op(ran.with_columns(pl.col("self_time_ps") * factor), 70) is None


def test_a_row_past_its_table_is_refused():
    rows, times = np.array([0, 3]), np.array([1, 1])
    with pytest.raises(IndexError):
        shortcuts.number_rows(rows, 3)
    with pytest.raises(IndexError):
        shortcuts.tally_times([(rows, times, times)], 3)


@pytest.mark.parametrize(
    ("stats", "alike"),
    [
        ([{"a": 1, "b": 2, "c": 3}, {}, {"a": 1, "b": 2.0, "c": "x"}], "abc"),
        ([{"a": 1, "b": 2}, {"a": 1}, {"b": 2}], "a"),
        ([{"a": 1, "b": 2}, {"a": 1}], "a"),
        ([{"a": 1, "b": 2}, {"c": 1, "b": 2}, {"a": 1}], "a"),
    ],
    ids=["together", "as many, but apart", "fewer", "after either of two"],
)
def test_only_stats_that_always_come_together_share_their_owners(stats, alike):
    data = spaces.space(spaces.threads([event("e", 1, 2, **each) for each in stats]))
    found = scanner.scan(memoryview(data), xf.Limits()).event_stats
    for name, stat in found.items():
        assert stat.owners.tolist() == [row for row, each in enumerate(stats) if name in each]
        assert np.shares_memory(stat.owners, found["a"].owners) == (name in alike)


def number(field_number, value, padding=0):
    encoded = bytearray(wire.varint(value % 2**64))
    for _ in range(padding):
        encoded[-1] |= 0x80
        encoded.append(0)
    return wire.varint(field_number << 3) + bytes(encoded)


def with_event(body):
    names = field(4, number(1, 1) + field(2, field(2, b"e"))) + field(
        5, number(1, 1) + field(2, field(2, b"s"))
    )
    return field(
        1, field(2, b"/host:CPU") + field(3, field(4, body) + field(2, b"a long enough name")) + names
    )


USUAL = number(1, 1) + number(2, 5) + number(3, 7) + field(4, number(1, 1) + number(4, 9))
UNKNOWN = (
    number(90, 1)
    + field(91, b"\xff")
    + b"\xe5\x05abcd"
    + b"\xe1\x05abcdefgh"
    + b"\xeb\x05"
    + number(1, 2)
    + b"\xec\x05"
)


@pytest.mark.parametrize(
    "body",
    [
        field(4, number(4, 9) + number(1, 1)) + number(3, 7) + number(2, 5) + number(1, 1),
        number(1, 1, 9) + number(2, 5, 7) + number(3, 7, 8) + field(4, number(1, 1, 1) + number(4, 9, 9)),
        number(1, 3) + number(2, 1) + number(3, 1) + USUAL,
        number(5, 4) + USUAL,
        number(1, 1)
        + number(2, 5)
        + number(3, 7)
        + field(4, number(1, 2) + field(5, b"x") + number(4, 9) + number(1, 1)),
        UNKNOWN + USUAL + UNKNOWN,
        USUAL + field(3, b"wrong wire type"),
    ],
    ids=[
        "out of order",
        "padded",
        "repeated scalars",
        "oneof",
        "repeated in a stat",
        "unknown fields",
        "wrong type",
    ],
)
def test_unusual_encodings_mean_the_usual(body):
    assert spaces.rows(
        xf.read(with_event(body)).events, "name", "start_ps", "duration_ps", "occurrences", "s"
    ) == [("e", 5, 7, 1, 9)]
    assert outcomes(with_event(body)) == outcomes(with_event(USUAL))


def test_a_repeated_map_key_keeps_the_last_entry():
    entries = b"".join(field(4, number(1, 1) + field(2, field(2, name))) for name in (b"old", b"new"))
    data = field(1, field(2, b"/host:CPU") + field(3, field(4, number(1, 1))) + entries)
    assert spaces.rows(xf.read(data).events, "name") == [("new",)]
    assert outcomes(data)[0] == outcomes(data)[1]


def test_strings_of_any_length_outlive_their_piece():
    texts = ["", "a", "b" * 65_536, "c" * 65_537, "a", "d" * 65_537, "b" * 65_536, "c" * 65_537, ""]
    fast, plain = outcomes(spaces.space(spaces.threads([event("e", 1, 2, text=text) for text in texts])))
    assert fast == plain
    assert fast[2][2]["text"][2] == texts


def test_concatenated_spaces_are_one():
    first, second = spaces.random_space(1), spaces.random_space(2)
    merged = XSpace.FromString(first)
    merged.MergeFromString(second)
    assert outcomes(first + second)[0] == outcomes(merged.SerializeToString())[1]


SMALL = spaces.space(
    spaces.tpu(
        spaces.op("a", 300, 50, device_offset_ps=2**40, device_duration_ps=9),
        spaces.op("b", 310, 5, text="t"),
    ),
    spaces.threads([event("x:Y", 1, 2, ref=spaces.Ref("r"), ratio=0.5, blob=b"\xff")]),
    hostnames=["h"],
)


def use(data):
    """A result or our own error, with and without salvage."""
    for on_error in ("raise", "salvage"):
        try:
            return xf.read(data, on_error=on_error).op_metrics().height
        except xf.XprofFramesError:
            continue
    return None


@pytest.mark.slow
def test_a_sample_cut_at_every_length():
    heights = set()
    for length in range(len(SMALL)):
        fast, plain = outcomes(SMALL[:length])
        assert fast == plain, length
        heights.add(use(SMALL[:length]))
    assert {None, 2} <= heights


@pytest.mark.slow
def test_a_sample_with_every_byte_flipped():
    valid = 0
    for position in range(len(SMALL)):
        for mask in (0x01, 0x04, 0x80, 0xFF):
            data = bytearray(SMALL)
            data[position] ^= mask
            fast, plain = outcomes(bytes(data))
            assert (fast is None) == (plain is None), (position, mask)
            valid += fast is not None
            if mask == 0x04:
                use(bytes(data))
    assert 0 < valid < 4 * len(SMALL)


@pytest.mark.parametrize("seed", range(3))
def test_random_damage_to_a_real_capture(seed):
    choose, original = random.Random(seed), gzip.decompress(spaces.SAMPLES[-1].read_bytes())
    for _ in range(15):
        data = bytearray(original)
        for _ in range(3):
            data[choose.randrange(len(data))] = choose.randrange(256)
        fast, plain = outcomes(bytes(data))
        assert (fast is None) == (plain is None)
        use(bytes(data))
