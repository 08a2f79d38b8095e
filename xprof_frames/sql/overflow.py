"""SQL arithmetic that does not wrap around, as Polars' integers do.

Polars cannot rewrite a query's plan, so the text is rewritten: `a * b` becomes `a * 1::hugeint * b`, which
is computed in 128 bits if both are integers, and as before if not. Several products may pass even 128 bits.
A second form of the text, in decimals, whose overflow is an error, finds that out.
"""

from collections.abc import Collection, Iterable, Iterator

import polars as pl

from xprof_frames.sql.tokenizer import KEYWORDS, Token

_WIDE = "hugeint"
_CHECKED = "decimal(38, 0)"
_NEUTRAL = {"*": 1, "+": 0, "-": 0}
_POWERS = ("pow", "power")
_DATE_WORDS = {"interval", "date", "datetime", "timestamp", "time", "strptime"}
_CONTINUE_VALUE = ("(", "[", ".", ":", "over", "filter")


def _ends_value(token: Token) -> bool:
    return token.text in (")", "]") or (token.kind != "sign" and token.key not in KEYWORDS)


def _places(tokens: list[Token]) -> Iterator[int]:
    """The positions of the operators and functions that can overflow."""
    for index, token in enumerate(tokens[:-1]):
        is_call = token.key in ("sum", *_POWERS) and tokens[index + 1].text == "("
        if is_call or (index and token.text in _NEUTRAL and _ends_value(tokens[index - 1])):
            yield index


def _unbracketed(tokens: list[Token], start: int) -> Iterator[int]:
    """The positions from `start` on that lie in no bracket and no `case` that opens there."""
    depth = 0
    for index in range(start, len(tokens)):
        if not depth:
            yield index
        depth += (tokens[index].key in ("(", "[", "case")) - (tokens[index].key in (")", "]", "end"))


def _first_argument(tokens: list[Token], function: int) -> tuple[int, int]:
    """The positions of a call's first argument, and of the comma or bracket after it."""
    start = function + 2 + (tokens[function + 2].key in ("distinct", "all"))
    ends = (index for index in _unbracketed(tokens, start) if tokens[index].text in (",", ")"))
    return start, next(ends, len(tokens) - 1)


def _divisor_end(tokens: list[Token], operator: int) -> int:
    """The position after the right operand of `//` or `%`."""
    for index in _unbracketed(tokens, operator + 1):
        before = tokens[index - 1]
        if _ends_value(before) and before.key != "over" and tokens[index].key not in _CONTINUE_VALUE:
            return index
    return len(tokens)


def _rewritten(tokens: list[Token], places: Collection[int], dtype: str) -> str:
    """The text with these places computed in `dtype`."""
    texts = [token.gap + token.text for token in tokens]
    # Dividing a decimal by zero is an error, which would end the check early.
    for index, token in enumerate(tokens if dtype == _CHECKED else ()):
        if token.text == "/":
            texts[index] = f" * 1e0 {texts[index]}"
        elif token.text in ("//", "%"):
            texts[index] += " nullif("
            texts[_divisor_end(tokens, index) - 1] += ", 0)"
    for index in sorted(places, reverse=True):
        if (operator := tokens[index].text) in _NEUTRAL:
            texts[index] += f" {_NEUTRAL[operator]}::{dtype} {operator} "
            continue
        start, end = _first_argument(tokens, index)
        argument = f" ({''.join(texts[start:end])}) * 1::{dtype}"
        if dtype == _CHECKED and tokens[index].key in _POWERS:  # Only a product of decimals is checked.
            exponent = tokens[end + 1].text
            if exponent.isdecimal() and int(exponent) and tokens[end + 2].text == ")":
                argument = " * ".join([argument] * min(int(exponent), 128))
                texts[index], texts[end], texts[end + 1] = tokens[index].gap, "", ""
        texts[start:end] = [argument] + [""] * (end - start - 1)
    return "".join(texts)


def safe_forms(tokens: list[Token], schemas: Iterable[pl.Schema]) -> tuple[str, str | None]:
    """The text that gives the values and, if they may pass 128 bits, a second text that fails when they do.

    A date takes no wide number, so a query that names one keeps its sums and differences as they are.
    """
    dates = {name.lower() for schema in schemas for name, dtype in schema.items() if dtype.is_temporal()}
    has_dates = any(token.key.strip('"') in dates | _DATE_WORDS for token in tokens)
    places = [each for each in _places(tokens) if not has_dates or tokens[each].key in ("*", *_POWERS)]
    operations = [tokens[index].key for index in places]
    may_overflow = operations.count("*") > 1 or any(name in operations for name in _POWERS)
    return _rewritten(tokens, places, _WIDE), _rewritten(tokens, places, _CHECKED) if may_overflow else None
