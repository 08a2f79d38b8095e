"""The formats that the suffixes of written files name."""

from xprof_frames.support.errors import FileError

_TEXT = ("text", "table", "markdown", "csv", "json", "jsonl")
# The first format is the one that a suffix chooses. Longer suffixes come first.
_FORMATS = {
    **dict.fromkeys([".xplane.pb.gz", ".gz"], ("gzipped xspace",)),
    ".xplane.pb": ("xspace",),
    ".pb": ("binary", "xspace", "perfetto"),
    **dict.fromkeys([".pftrace", ".perfetto-trace"], ("perfetto",)),
    **dict.fromkeys([".pbtxt", ".txtpb", ".textproto"], ("text",)),
    **dict.fromkeys([".jsonl", ".ndjson"], ("jsonl",)),
    **dict.fromkeys([".html", ".htm"], ("html",)),
    ".json": ("json", "jsonl"),
    ".md": ("markdown", "table"),
    ".txt": _TEXT,
    **{
        f".{name}": (name,)
        for name in "csv parquet tsv xlsx xls arrow feather riegeli zip tar tgz png svg pdf yaml xml".split()
    },
}


def formats_named(path: str | None) -> tuple[str, ...]:
    """The formats that a file of this name may hold; none if its name does not tell."""
    return next((each for suffix, each in _FORMATS.items() if (path or "").lower().endswith(suffix)), ())


def check(path: str | None, written: str) -> None:
    """Refuse a name that promises another format."""
    if (named := formats_named(path)) and written not in named:
        raise FileError(
            path, f"is named as {named[0]}, but would hold {written}; change its name or the format"
        )
