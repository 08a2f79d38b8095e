"""The events of a JSON trace as columns. The text is parsed in pieces, so that it takes little memory."""

import codecs
import contextlib
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from xprof_frames.support.arrays import in_threads
from xprof_frames.support.errors import BadDataError

PIECE_BYTES = 1 << 21
NO_TRACE = "is JSON, but no trace: it has no list of traceEvents"
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# An XSpace starts with a line break too, and may go on with a brace and a quote, so a whole key must follow.
_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\0-\x1f]*("\s*:|\Z)|\s*(\{\s*\}|\[\s*\])\s*\Z|\[["\d]', re.ASCII)
# This cannot match inside a string, where the quotes would be escaped.
_BETWEEN_EVENTS = re.compile(rb'\}\s*(,)\s*\{\s*"(?:ph|args)"\s*:')
_OPEN, _CLOSE = b'{"traceEvents":[', b"]}"
_KEY_END = np.frombuffer(b'":', np.uint16)[0]
_NUMBERS = {"pid": pl.Int64, "tid": pl.Int64, "ts": pl.Float64, "dur": pl.Float64}
_FIELDS: dict[str, Any] = {**_NUMBERS, "ph": pl.String, "name": pl.String}


@dataclass(frozen=True)
class Piece:
    """Some entries of `traceEvents`. Texts are Categorical, since most of them repeat."""

    names: pl.DataFrame  # `pid`, `tid`, `name` and `value` of the entries that name a process or thread
    events: pl.DataFrame  # `pid`, `tid`, `ts`, `dur` and `name` of the complete events
    args: dict[str, pl.DataFrame]  # per key, the `row` in `events` and the `value`
    others: int  # entries that are neither
    has_bad_text: bool


def is_json(data: memoryview) -> bool:
    head = bytes(data[:256])
    return bool(_START.match(head.decode("utf-16" if head[:2] in _UTF16 else "utf-8-sig", "replace")))


def pieces(data: memoryview, losses: list[str] | None) -> list[Piece]:
    """Parse a trace. With a list for `losses`, what does not parse is left out and noted there."""
    if bytes(data[:2]) in _UTF16:
        data = memoryview(str(data, "utf-16", "replace").encode())
    data = data[3:] if bytes(data[:3]) == codecs.BOM_UTF8 else data
    is_bare_list = bytes(data[:256]).lstrip().startswith(b"[")
    texts = pl.Categorical(pl.Categories.random())
    known_args: dict[str, None] = {}

    def parse(span: tuple[int, int]) -> Piece | None:
        before = _OPEN if span[0] else _OPEN[:-1] if is_bare_list else b""
        after = _CLOSE if span[1] < len(data) else b"}" if is_bare_list else b""
        return _parse(b"".join([before, data[span[0] : span[1]], after]), texts, known_args)

    spans = _spans(data)
    parsed = in_threads(parse, spans)
    readable = [each for each in parsed if each]
    if bad := [span for span, each in zip(spans, parsed, strict=True) if not each]:
        start, stop = bad[0]
        is_closed = re.search(rb"\]\s*\Z" if is_bare_list else rb"(\]|\}\s*)\s*\}\s*\Z", data[-256:])
        if stop == len(data) and (len(spans) > 1 or not is_closed):
            cause = f"is JSON that is cut off or damaged at its end, at byte {stop:,}"
        else:
            cause = f"is malformed JSON between bytes {start:,} and {stop:,}"
        if losses is None or not readable:
            advice = "; on_error='salvage' or --on-error salvage reads what is left" if readable else ""
            raise BadDataError(cause + advice)
        losses.append(cause)
    return readable


def _spans(data: memoryview) -> list[tuple[int, int]]:
    """Ranges of whole events. The last event stands alone, so that a cut-off file loses only that."""
    commas = [-1]
    while boundary := _BETWEEN_EVENTS.search(data, commas[-1] + PIECE_BYTES):
        commas.append(boundary.start(1))
    commas += [each.start(1) for each in _BETWEEN_EVENTS.finditer(data, commas[-1] + 1)][-1:]
    return list(zip([comma + 1 for comma in commas], [*commas[1:], len(data)], strict=True))


def _has_keys(text: bytes, count: int) -> bool:
    """Whether a colon follows just this many quotes that are not escaped."""
    # Comparing 16-bit numbers is ten times as fast as `bytes.count`, and releases the GIL.
    pairs = (np.frombuffer(text, np.uint16, (len(text) - start) // 2, start) for start in (0, 1))
    key_ends = sum(np.count_nonzero(each == _KEY_END) for each in pairs)
    return count == key_ends or count == key_ends - text.count(b'\\":')


def _entries(text: bytes, known_args: dict[str, None]) -> pl.Series | None:
    """The list `traceEvents`, or None if the text is no JSON. Adds to the keys of args that are known.

    Finding the schema takes as long as parsing, so the known keys are tried first.
    """
    with contextlib.suppress(pl.exceptions.PolarsError):
        if known_args:
            entry = pl.Struct(_FIELDS | {"args": pl.Struct(dict.fromkeys(list(known_args), pl.String))})
            listed = pl.read_json(text, schema={"traceEvents": pl.List(entry)})["traceEvents"].explode()
            fields = _fields(listed)
            values = 1 + sum(each.count() for each in (*fields.values(), *_fields(fields["args"]).values()))
            # The parser skips what the schema lacks. It skipped nothing if each key gave a value.
            if _has_keys(text, values):
                return listed
    try:
        document = pl.read_json(text, infer_schema_length=None)
    except pl.exceptions.PolarsError:
        return None
    if not isinstance(document.schema.get("traceEvents"), pl.List):
        raise BadDataError(NO_TRACE)
    listed = document["traceEvents"].explode().drop_nulls()
    if listed.dtype not in (pl.Null, pl.Struct):
        raise BadDataError(NO_TRACE)
    if (args := _fields(listed).get("args")) is not None:
        known_args |= {key: None for key, each in _fields(args).items() if each.dtype == pl.String}
    return listed


def _parse(text: bytes, texts: pl.Categorical, known_args: dict[str, None]) -> Piece | None:
    """None if the text is no JSON. A file's pieces share the type `texts`, so that they can be stacked."""
    valid = text if text.isascii() else text.decode(errors="replace").encode()
    if (listed := _entries(valid, known_args)) is None:
        return None
    entries = _fields(listed)

    def column(fields: dict[str, pl.Series], name: str, dtype: type[pl.DataType]) -> pl.Series:
        if name not in fields or fields[name].dtype.is_nested():
            return pl.Series(name, dtype=dtype).extend_constant(None, len(listed))
        return fields[name].cast(dtype, strict=False).alias(name)

    args = _fields(entries["args"]) if "args" in entries else {}
    frame = pl.DataFrame([column(entries, *each) for each in _FIELDS.items()])
    is_event = (frame["ph"] == "X").fill_null(False) & frame["ts"].is_not_null()
    for name in entries.keys() & _NUMBERS:  # A missing number counts as 0, and a bad one must not.
        is_event &= frame[name].is_finite().fill_null(False) | entries[name].is_null()
    is_label = (frame["ph"] == "M").fill_null(False)
    labels = frame.with_columns(value=column(args, "name", pl.String)).filter(is_label)
    own_args = args if is_event.all() else {key: each.filter(is_event) for key, each in args.items()}
    return Piece(
        names=labels.select("pid", "tid", "name", "value"),
        events=frame.filter(is_event).drop("ph").cast({"name": texts}),
        args={key: _sparse(values, texts) for key, values in own_args.items() if values.count()},
        others=frame["ph"].count() - int(is_event.sum()) - labels.height,
        has_bad_text=valid != text,
    )


def _fields(objects: pl.Series) -> dict[str, pl.Series]:
    """The values of JSON objects, by key."""
    if not isinstance(objects.dtype, pl.Struct) or not objects.dtype.fields:
        return {}
    # Polars would take a name such as `*` for a pattern.
    return {each.name: each.alias("value") for each in objects.struct.unnest()}


def _sparse(values: pl.Series, texts: pl.Categorical) -> pl.DataFrame:
    """The `row` and `value` where an arg is present: integers if all are, and else text."""
    rows = np.flatnonzero(values.is_not_null().to_numpy()).astype(np.uint32)
    if values.has_nulls():
        values = values.drop_nulls()
    if values.dtype.is_nested():
        values = values.to_frame().to_struct().struct.json_encode().str.slice(len('{"value":')).str.head(-1)
        values = values.alias("value")
    values = values.cast(pl.String)
    is_integer = values[0].lstrip("-").isdigit() and are_integers(values, pl.Int64)
    return pl.DataFrame([pl.Series("row", rows), values.cast(pl.Int64 if is_integer else texts)])


def are_integers(texts: pl.Series, dtype: type[pl.DataType]) -> bool:
    """Whether all texts can become integers with no loss, which `007` cannot."""
    return texts.cast(dtype, strict=False).cast(pl.String).equals(texts)
