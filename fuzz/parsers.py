"""Coverage-guided fuzzing of the Python parsers, with atheris.

python -m fuzz.parsers TARGET CORPUS [libFuzzer flags]

A target is a function of this file. It lets only the package's own errors pass.
"""

import contextlib
import gzip
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import atheris
import polars as pl

with atheris.instrument_imports(include=["xprof_frames"], exclude=["xprof_frames.proto"]):
    import xprof_frames as xf
    from fuzz import mutators
    from xprof_frames import api, catalog  # noqa: F401 (importing them here instruments the readers and answers)
    from xprof_frames.core import names
    from xprof_frames.edit import selection
    from xprof_frames.files import sources
    from xprof_frames.formats import decoding, json_events
    from xprof_frames.formats.highway import highway_hash
    from xprof_frames.formats.riegeli import records
    from xprof_frames.hlo import collectives, kernels, moved_data, terms
    from xprof_frames.hlo.syntax import replica_groups
    from xprof_frames.hlo.syntax.shape import Shape
    from xprof_frames.sql import queries as sql_answer
    from xprof_frames.sql import tokenizer
    from xprof_frames.support.errors import UsageError, XprofFramesError
    from xprof_frames.support.limits import Limits


def riegeli(data):
    # A fuzzer cannot forge hashes. With all of them 0, it reaches what lies behind them.
    for hashing in (highway_hash, lambda _: 0):
        with (
            mock.patch("xprof_frames.formats.riegeli.highway_hash", hashing),
            contextlib.suppress(XprofFramesError),
        ):
            assert sum(map(len, records(memoryview(data), Limits(), []))) <= max(len(data), 256 << 20)


def shapes(data):
    try:
        shape = Shape.from_text(data.decode(errors="replace"))
    except UsageError:
        return
    assert str(Shape.from_text(str(shape))) == str(shape)
    for array in shape.arrays:
        assert len(array.strides) == array.rank
        assert array.rank < 2 or array.transposed().transposed().strides == array.strides
    assert shape.flattened().element_count == shape.element_count
    assert shape.size_bytes is None or shape.size_bytes >= 0


@atheris.instrument_func
def plain_parse(text):
    """The rules a row at a time. The fuzzer cannot see into Polars, so this also guides it."""
    name, colon, kind = text.partition(":")
    if not colon:
        return text, next(
            (
                f"Memcpy{way}"
                for way in ("HToD", "DToH", "DToD", "HToH")
                if text.encode().lower().startswith(b"memcpy" + way.lower().encode())
            ),
            None,
        )
    if name == "Iterator":
        return text, "Dataset"
    if re.fullmatch(r"[A-Za-z0-9.][A-Za-z0-9_./>-]*", name) and re.fullmatch(r"[A-Z_][A-Za-z0-9_]*", kind):
        return name, kind
    derived = kind or re.sub(r"(^|_)[+-]?[0-9]+\Z", "", name.rpartition("/")[2])
    if re.fullmatch(r"[a-z_][a-z0-9_]*(\[.*\])?", derived):
        return name, derived.partition("[")[0]
    return (text, None) if kind else (name, derived or None)


def op_names(data):
    texts = pl.Series(data.decode(errors="replace").split("\0"))
    assert names.parse_framework_ops(texts).select("op_name", "op_type").rows() == list(
        map(plain_parse, texts)
    )
    text = pl.lit(texts)
    pl.select(a=names.scope(names.framework_op(text)), b=names.module_program_id(text))
    # Each text is tried in each column that phases, layers, types and families come from.
    columns = {name for each in terms.DERIVED.values() for name in each.meta.root_names()}
    pl.DataFrame(dict.fromkeys(columns, texts)).select(**terms.DERIVED)


def _events_of_json(data, piece_bytes):
    with mock.patch.object(json_events, "PIECE_BYTES", piece_bytes), contextlib.suppress(XprofFramesError):
        profile = xf.read(data)
        profile.op_metrics()
        return profile.events.collect()


def _has_plain_numbers(event):
    ids, times = (event.get("pid", 0), event.get("tid", 0)), (event.get("ts"), event.get("dur", 0))
    return all(type(each) is int and abs(each) < 2**53 for each in ids) and all(
        type(each) in (int, float) and abs(each) < 2**63 for each in times
    )


def _without_repeats(pairs):
    if len(dict(pairs)) < len(pairs):
        raise ValueError("JSON does not say which value of a repeated key counts")
    return dict(pairs)


def json_traces(data):
    """The size of the pieces changes nothing, and the events are those that `json` finds."""
    if not json_events.is_json(memoryview(data)):
        return
    whole, in_pieces = (_events_of_json(data, piece_bytes) for piece_bytes in (1 << 20, 2))
    if whole is None or in_pieces is None:
        with contextlib.suppress(XprofFramesError):
            xf.read(data, on_error="salvage")
        return
    if re.search(rb'"(pid|tid|ts|dur|ph|name)": ?(true|false|\[)', data):
        return  # Polars gives a column one type, so what becomes of these depends on the values around them.
    core = ["plane", "line_id", "start_ps", "duration_ps"]
    # A name that is a number is spelled 1 or 1.0, as the names around it decide.
    if not re.search(rb'"name":\s*-?\d', data):
        core.append("name")
    assert whole.select(core).equals(in_pieces.select(core))
    with contextlib.suppress(ValueError):  # Polars takes some text that is not quite JSON
        document = json.loads(data, object_pairs_hook=_without_repeats)
        entries = document["traceEvents"] if isinstance(document, dict) else document
        complete = [each for each in entries if isinstance(each, dict) and each.get("ph") == "X"]
        assert sum(map(_has_plain_numbers, complete)) <= whole.height <= len(complete)


def archives(data):
    """No member passes the limit, and what unpacks as gzip is what `gzip` finds."""
    limits = Limits(unpacked_bytes=1 << 20)
    if data.startswith(decoding.GZIP_MAGIC):
        with contextlib.suppress(XprofFramesError):
            unpacked = decoding.gunzip(data, limits)
            with contextlib.suppress(gzip.BadGzipFile, EOFError):  # for what follows the last member
                assert unpacked == gzip.decompress(data)
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(XprofFramesError):
        path = Path(folder, "logs.zip")  # The content tells which kind of archive it is.
        path.write_bytes(data)
        for member in sources.find(path, limits=limits):
            with contextlib.suppress(XprofFramesError):
                assert len(member.read()) == member.size <= limits.unpacked_bytes
                assert ".." not in member.folder


def hlo_protos(data):
    """The buffers at a program's peak add up to that peak."""
    try:
        profile = xf.read(data)
    except XprofFramesError:
        return
    profile.hlo.collect()
    profile.diagnostics.collect()
    at_peak = profile.buffers.collect()["bytes_at_peak"]
    assert sum(at_peak) == sum(profile.peak_memory()["peak_bytes"])


def hlo_expressions(data):
    """Sizes fit their columns, and no device is in two groups."""
    text = data.decode(errors="replace")
    kinds = ("all-gather", "reduce-scatter", "collective-permute", collectives.OTHER)
    found = [collectives.from_text(text, kind) for kind in kinds]
    sizes = [moved_data.from_text(text).payload_bytes, *kernels.bytes_of_expression(text)]
    sizes += [size for each in found for size in (each.payload_bytes, each.group_size)]
    assert all(size is None or 0 <= size < 2**63 for size in sizes)
    if groups := replica_groups.parse(replica_groups.spelling_in(text)):
        devices = [device for members in groups.members for device in members]
        assert len(set(devices)) == len(devices)
        assert groups.shape


def sql(data):
    """Plain text stays as it is. On small numbers, the guard against overflow changes no result."""
    text = data.decode(errors="replace")
    table = pl.DataFrame({"a": [1, 2, 3], "b": [0, -4, 5], "name": ["x", "5ms", None]})
    try:
        tokens = tokenizer.tokens_of(text)
    except UsageError:
        return
    plain = tokenizer.text_of(tokens)
    if all(token.kind != "time" for token in tokens):  # In `5ms s`, the name would become a second unit.
        assert tokenizer.text_of(tokenizer.tokens_of(plain)) == plain
    if re.search(r"read_|copy|file", plain, re.I):  # SQL can name any file or address.
        return
    with contextlib.suppress(UsageError):
        selection.condition_of([text], {}, [])
    try:
        result = sql_answer.sql(text, (), None, {"t": table}, lazy=False)
    except UsageError:
        return
    if not re.search(r"\d{4}|\d\s*e|pow|rand|now|current|limit|explain", plain, re.I):
        with contextlib.suppress(pl.exceptions.PolarsError):
            expected = pl.SQLContext(t=table).execute(plain).collect()
            assert result.schema == expected.schema
            assert sorted(map(repr, result.rows())) == sorted(map(repr, expected.rows()))


MUTATORS = {"json_traces": mutators.json_values, "hlo_protos": mutators.hlo_fields, "sql": mutators.sql_words}

if __name__ == "__main__":
    warnings.simplefilter("ignore", xf.XprofFramesWarning)
    target = sys.argv.pop(1)
    options = {"custom_mutator": MUTATORS[target]} if target in MUTATORS else {}
    atheris.Setup(sys.argv, globals()[target], **options)
    atheris.Fuzz()
