"""SQL as people type it, with units, digit groups and a word processor's quotes, made plain for Polars."""

import math
import re
from typing import NamedTuple

from xprof_frames.support.errors import UsageError
from xprof_frames.support.units import NUMBER, TIME_UNIT, exact_picoseconds, shorten

_TOKEN = re.compile(
    rf"""(?P<space>[\s\u200b\ufeff]+)
    |(?P<comment>--[^\r\n]*|/\*)
    |(?P<quoted>e'(?:\\.|''|[^'\\])*'|'(?:''|[^'])*'|"(?:""|[^"])*"|`[^`]*`|(?P<tag>\$\w*\$).*?(?P=tag))
    |(?P<curly>[\u2018\u2019].*?[\u2018\u2019]|[\u201c\u201d].*?[\u201c\u201d])
    |(?P<number>0x[0-9a-f]+|{NUMBER})
    |(?P<word>\w+)
    |(?P<sign>->|//|.)""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_NUMBER, _TIME_UNIT = re.compile(NUMBER, re.IGNORECASE), re.compile(TIME_UNIT, re.IGNORECASE)
_SIGNS = {"\u2265": ">=", "\u2264": "<=", "\u2260": "<>", "\u2212": "-"}
_CLAUSES = {"select", "from", "where", "group", "having", "order", "limit", "union", "intersect", "except"}
KEYWORDS = _CLAUSES | {"and", "or", "not", "case", "when", "then", "else", "as", "by", "on", "in", "is"}
KEYWORDS |= {"between", "distinct", "all"}


class Token(NamedTuple):
    kind: str
    text: str
    gap: str  # the spaces and comments before it

    @property
    def key(self) -> str:
        return self.text.lower()


def _comment_end(text: str, start: int) -> int:
    """The position after a `/* */` comment, which may hold others."""
    depth = 0
    for mark in re.finditer(r"/\*|\*/", text[start:]):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return start + mark.end()
    raise UsageError("a comment that starts with /* has no end")


def _straight(curly: str) -> str:
    quote = "'" if curly[0] in "\u2018\u2019" else '"'
    return quote + curly[1:-1].replace(quote, quote * 2) + quote


def _split(text: str) -> list[Token]:
    tokens, gap, position = [], "", 0
    while match := _TOKEN.match(text, position):
        kind, position = str(match.lastgroup), match.end()
        if match[0] == "/*":
            position = _comment_end(text, match.start())
        if match[0] in ("'", '"'):  # It would pair with a quote that is made straight here.
            raise UsageError(f"a quote has no end: {shorten(text[match.start() :], 30)}")
        if kind == "space":
            gap += re.sub(r"[^\n]", " ", re.sub(r"\r\n?", "\n", match[0]))
        elif kind == "comment":
            gap += text[match.start() : position]
        else:
            plain = _straight(match[0]) if kind == "curly" else _SIGNS.get(match[0], match[0])
            tokens.append(Token(kind, plain, gap))
            gap = ""
    return tokens


def _is_conversion(before: Token, number: Token) -> bool:
    """Whether this is the `/ 1e9` of `select duration_ps / 1e9 ms`, where `ms` names the column."""
    size = float(number.text)
    return before.text in ("/", "//", "*") and size > 0 and abs(math.log10(size)) >= 3


def tokens_of(text: str) -> list[Token]:
    """The text's tokens, with each time as a number of picoseconds."""
    pieces, tokens = _split(text), list[Token]()
    clauses = [""]  # the clause that is open at each depth of brackets
    for token, following in zip(pieces, [*(each.key for each in pieces[1:]), ";"], strict=False):
        if token.text in ("(", "["):
            clauses.append("")
        elif token.text in (")", "]") and len(clauses) > 1:
            clauses.pop()
        elif token.key in _CLAUSES:
            clauses[-1] = token.key
        if token.kind == "number":
            token = token._replace(text=token.text.replace("_", ""))
        elif token.kind == "word" and tokens and (number := tokens[-1]).kind == "number":
            if _NUMBER.fullmatch(number.text) and _TIME_UNIT.fullmatch(token.text):
                may_name = token.gap and clauses[-1] == "select" and following in {",", ")", ";", *_CLAUSES}
                if not may_name:
                    value = exact_picoseconds(number.text, token.text)
                    tokens[-1] = Token("time", f"{value:f}", number.gap)
                    continue
                if not _is_conversion(tokens[-2], number):
                    raise UsageError(
                        f"'{number.text} {token.text}' may be a time or a column's name: "
                        f"write {number.text}{token.text}, or {number.text} as {token.text}"
                    )
            elif not token.gap and token.key not in {*KEYWORDS, "end"}:
                raise UsageError(
                    f"{number.text + token.text!r} is neither a number nor a time; "
                    "the units are ps, ns, us, ms and s"
                )
        tokens.append(token)
    return tokens


def text_of(tokens: list[Token]) -> str:
    return "".join(token.gap + token.text for token in tokens)
