"""Rules about the trace itself."""

from collections.abc import Iterator

import polars as pl

from xprof_frames.diagnosis.evidence import Finding, rows_of


def lost_data(trouble: pl.DataFrame, lost: pl.DataFrame, split: pl.DataFrame) -> Iterator[Finding]:
    """Part of the trace is missing, so the other figures may be off. At stake is the lost time, if known."""
    if not trouble.height:
        return
    lost = lost.group_by("run").agg(pl.col("lost_ps").max())
    trouble = (
        trouble.group_by("run", maintain_order=True)
        .agg(pl.col("kind", "message").first(), more=pl.len() - 1)
        .join(lost, on="run", how="left")
        .join(split.select("run", "total_time_ps"), on="run", how="left")
        .with_columns(share=pl.col("lost_ps") / (pl.col("lost_ps") + pl.col("total_time_ps")))
    )
    for row in trouble.iter_rows(named=True):
        yield Finding(
            row["run"],
            row["kind"],
            row["share"],
            row["message"] + (f", and {row['more']} more" if row["more"] else ""),
            "Read the other figures with care. Mend the cause and capture again, with fewer steps if "
            "buffers were dropped.",
            rows_of("diagnostics", row, "severity <> 'info'"),
        )
