"""Lines of text under the names of their sections, as `summary` and `explain` show them."""

from collections.abc import Iterable, Iterator

import polars as pl

from xprof_frames.support.markdown import Sections
from xprof_frames.support.units import printable, shorten, text_table

WIDTH, _MARGIN = 100, 13
_MOST_LETTERS = 2000  # No sentence of ours is so long, but a name in a profile may be.
Lines = Iterator[tuple[str, str]]  # the section and text of each line


class Text(str):
    """Text that shows as itself in a notebook or at the prompt."""

    def __repr__(self) -> str:
        return str(self)


def frame(lines: Iterable[tuple[str, str]]) -> pl.DataFrame:
    return pl.DataFrame(list(lines), {"section": pl.String, "text": pl.String}, orient="row")


def as_text(lines: pl.DataFrame) -> Text:
    """Each section's name stands before its first line."""
    first = pl.when(pl.col("section").is_first_distinct()).then("section").otherwise(pl.lit(""))
    rows = lines.select(first, "text").rows()
    return Text(
        "\n".join(f"{title:<{_MARGIN}}{shorten(printable(text), _MOST_LETTERS)}" for title, text in rows)
    )


def of_sections(sections: Sections) -> Text:
    """Sentences and tables as a screen."""
    texts = {
        title: text_table(body, 2 * WIDTH).split("\n") if isinstance(body, pl.DataFrame) else body
        for title, body in sections.items()
        if len(body)
    }
    return as_text(frame((title, text) for title, lines in texts.items() for text in lines))
