import random
import struct
import warnings
from collections import Counter

import polars as pl
import pyarrow as pa
import pytest

import xprof_frames as xf
from tests import oracle, spaces
from tests.spaces import event, rows, space, threads
from xprof_frames.formats import riegeli
from xprof_frames.formats.highway import highway_hash, plain_hash
from xprof_frames.formats.wire import varint

CAPTURE = spaces.DATA / "jax_continuous.xplane.riegeli"
CODECS = {"brotli": b"b", "zstd": b"z", "snappy": b"s", None: b"\0"}


def hashed(*fields):
    header = struct.pack(f"<{len(fields)}Q", *fields)
    return struct.pack("<Q", highway_hash(header)) + header


def chunk(records, codec=None, kind=b"r", claimed=None):
    def packed(data, size):
        return varint(size) + pa.compress(data, codec, asbytes=True) if codec else data

    sizes, values = b"".join(varint(len(each)) for each in records), b"".join(records)
    sizes, size = packed(sizes, len(sizes)), claimed or len(values)
    body = CODECS[codec] + varint(len(sizes)) + sizes + packed(values, size)
    return hashed(len(body), highway_hash(body), kind[0] | len(records) << 8, size) + body


def file_of(*chunks):
    """The signature, then the chunks, with a block header every 64 KiB."""
    data = b""
    for each in (hashed(0, highway_hash(b""), ord("s"), 0), *chunks):
        start, room = len(data), -len(data) % 65536
        pieces = [each[at : at + 65536 - 24] for at in range(room, len(each), 65536 - 24)]
        end = start + len(each) + 24 * len(pieces)
        data += each[:room]
        for piece in pieces:
            data += hashed(len(data) - start, end - len(data)) + piece
    return data


def record(name, timestamp_ns, **stats):
    return space(threads([event(name, 5, 1, **stats)], timestamp_ns=timestamp_ns))


def test_a_real_capture_gives_the_events_that_xprof_shows():
    assert len(list(riegeli.records(memoryview(CAPTURE.read_bytes()), xf.Limits()))) == 4
    found = xf.read(CAPTURE)
    shown = [
        each
        for each in oracle.trace_events(CAPTURE)
        if each.get("ph") in ("X", "i") and each["name"] != "ThreadpoolListener::Region"
    ]
    theirs = Counter(
        ("train" if each["name"].startswith("train ") else each["name"], round(each["ts"] * 1000))
        for each in shown
    )
    assert Counter(rows(found.events, "name", pl.col("start_ps") // 1000)) == theirs
    assert found.steps()["step"].to_list() == list(range(12))
    # JAX writes no HLO into such a capture.
    assert rows(found.op_metrics(), "module", "flops") == [("jit_attend", None)]
    assert rows(found.diagnostics, "kind") == [("missing_hlo",)]


@pytest.mark.parametrize("codec", CODECS)
def test_lines_continue_across_records_and_blocks(codec):
    noise = random.Random(0).randbytes(150_000)
    found = xf.read(
        file_of(
            chunk([record("a", 9, blob=noise), record("b", 2)], codec),
            chunk([], kind=b"p"),
            chunk([record("c", 20, n=1)], codec),
        )
    )
    assert rows(found.events, "name", "start_ps", "blob", "n") == [
        ("b", 2005, None, None),
        ("a", 9005, noise, None),
        ("c", 20005, None, 1),
    ]
    assert rows(found.lines, "events") == [(3,)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (file_of(chunk([record("a", 0)], kind=b"t")), "chunk at byte 64 is transposed"),
        (file_of(chunk([record("a", 0)], kind=b"x")), "unknown type 0x78"),
        (file_of(chunk([record("a", 0)]))[:-5], "cut off"),
        (file_of(chunk([record("a", 0)], "brotli", claimed=9)), "does not unpack"),
        (file_of(chunk([record("a", 0)], "zstd", claimed=2**42)), "past the limit unpacked_bytes"),
        (file_of(), "no records"),
    ],
    ids=["transposed", "unknown", "cut", "wrong size", "terabytes", "empty"],
)
def test_refusals(data, message):
    with pytest.raises(xf.FileError, match=message):
        xf.read(data)


def test_salvage_keeps_the_chunks_before_the_cut():
    with pytest.warns(xf.XprofFramesWarning, match="cut off"):
        assert rows(
            xf.read(
                file_of(chunk([record("a", 0)]), chunk([record("b", 0)]))[:-5], on_error="salvage"
            ).events,
            "name",
        ) == [("a",)]


def flipped(data, bit):
    return data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]


def test_both_hashes_agree_at_every_length():
    """The real capture pins the hash itself: Riegeli's own writer made its hashes."""
    noise = random.Random(0).randbytes(100)
    for size in range(len(noise)):
        assert plain_hash(noise[:size]) == highway_hash(noise[:size])


def test_no_flipped_bit_changes_a_record():
    data = CAPTURE.read_bytes()
    whole, refused = list(riegeli.records(memoryview(data), xf.Limits())), 0
    for bit in random.Random(1).sample(range(64, 8 * len(data)), 1000):
        try:
            assert list(riegeli.records(memoryview(flipped(data, bit)), xf.Limits())) == whole
        except xf.XprofFramesError as error:
            refused += "does not match its hash" in str(error)
    assert refused > 990  # the others are in the block header, which holds no data


def test_a_flip_is_an_error_that_names_the_file(tmp_path):
    data = CAPTURE.read_bytes()
    for bit in random.Random(2).sample(range(8 * len(data)), 20) + list(range(0, 64, 9)):
        (tmp_path / "a.xplane.riegeli").write_bytes(flipped(data, bit))
        with pytest.raises(xf.FileError, match=r"a\.xplane\.riegeli: "):
            xf.read(tmp_path)


@pytest.mark.parametrize("size", [10, 70_000, 200_000])
@pytest.mark.parametrize("byte", [9, 45], ids=["header", "data"])
def test_salvage_skips_only_the_damaged_chunk(size, byte):
    first, *others = (chunk([record(name, 0, blob=bytes(size * (name != "a")))]) for name in "abcd")
    with warnings.catch_warnings(action="ignore"):
        found = xf.read(flipped(file_of(first, *others), 8 * (64 + len(first) + byte)), on_error="salvage")
    assert found.events.collect()["name"].sort().to_list() == ["a", "c", "d"]
    assert rows(found.diagnostics, "kind") == [("salvaged",)]
