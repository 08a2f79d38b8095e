"""Text and tables as Markdown, in which no text can become a link, a mention, HTML or a further cell."""

import re
from collections.abc import Mapping, Sequence

import polars as pl

from xprof_frames.support.units import cell_text, printable, shorten

Sections = Mapping[str, Sequence[str] | pl.DataFrame]  # by their titles: sentences, or a table
# A word or a number, with its punctuation. A backslash would not stop GitHub from linking anything else.
_PLAIN = re.compile(r"\(?([^\W\d_]+(['-][^\W\d_]+)*|[+-]?\d[\d,]*(\.\d+)?%?|\d+-bit|[^\W_]{1,6}|→)\)?[,.;:]?")
_WORD = re.compile(r"(.*?)([,.;:]?)", re.S)
_IN_CODE = str.maketrans("`|", "'¦")
_LONGEST_CELL = 90


def _word(word: str) -> str:
    if _PLAIN.fullmatch(word):
        return word
    code, end = _WORD.fullmatch(word).groups()  # type: ignore[union-attr]
    code, end = (code, end) if code else (end, "")
    return f"`{code.translate(_IN_CODE)}`{end}"


def text(value: str) -> str:
    words = " ".join(map(_word, printable(value).split()))
    return re.sub("`(,? )`", r"\1", words)  # Neighbours share one pair of backticks.


def fenced(lines: Sequence[str]) -> str:
    return "\n".join(["```", *(printable(each).translate(_IN_CODE) for each in lines), "```"])


def table(frame: pl.DataFrame) -> str:
    header = [name.removesuffix("_ps").removesuffix("_bytes").replace("_", " ") for name in frame.columns]
    rules = ["--:" if dtype.is_numeric() else "---" for dtype in frame.dtypes]
    cells = (
        [text(shorten(cell_text(*each), _LONGEST_CELL)) for each in row.items()] for row in frame.to_dicts()
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rules, *cells))


def page(sections: Sections) -> str:
    parts = []
    for title, body in sections.items():
        if len(body):
            shown = (
                table(body)
                if isinstance(body, pl.DataFrame)
                else "\n".join(f"- {text(each)}" for each in body)
            )
            parts += [f"**{title}**", shown]
    return "\n\n".join(parts) + "\n"
