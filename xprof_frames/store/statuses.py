"""What `convert` and `check_store` return. Listing these tables loads no Parquet or cloud code."""

from xprof_frames.core.schema import Table, text

CONVERSION = Table(
    "conversion",
    "input of `convert`",
    "run",
    "host",
    file=text("The input."),
    status=text("`converted`, `replaced`, `repaired`, `unchanged`, `duplicate` or `failed`."),
    cause=text("Why it failed."),
    copy_of=text("The run and host that hold the same capture."),
)
STORE_CHECK = Table(
    "store_check",
    "stored host or stray file, from `check_store`",
    "run",
    "host",
    file=text("The file or folder in the store."),
    status=text(
        "`ok`; `damaged`, also for a missing file; `readable`, for a host of format 1, which has no "
        "checksums; `duplicate`, for a copy of a manifest; or `unused`, for what `clean_store` deletes."
    ),
    cause=text("What is damaged."),
)
