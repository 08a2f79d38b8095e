"""Async ops come as a chain: a start, any number of updates, and a done. Each names the one before it."""

import polars as pl

from xprof_frames.support.frames import computed

_NAME, _CATEGORY = pl.col("name"), pl.col("category")
_MOST_ROUNDS = 8  # each round doubles the length of the chains that are followed, up to 256 links
_STEP = r"-(?:update|done)((?:\.[[:word:]]+)*)$"


def _phase(phase: str) -> pl.Expr:
    return (
        _CATEGORY.str.ends_with(f"-{phase}") | _NAME.str.contains(rf"-{phase}(\.[[:word:]]+)*$")
    ).fill_null(False)


IS_START = _phase("start") | _CATEGORY.str.contains("^(host )?(send|recv)$").fill_null(False)
IS_UPDATE, IS_DONE = _phase("update"), _phase("done")
IS_LINK = IS_START | IS_UPDATE | IS_DONE


def _as_start(name: pl.Expr) -> pl.Expr:
    """The start's name that goes with a link's name: `copy-start.1` for `copy-done.1`."""
    return name.str.replace(f"^(send|recv){_STEP}", "$1$2").str.replace(_STEP, "-start$1")


def start_names(links: pl.DataFrame, place: list[str]) -> pl.Series:
    """The name of the start of each link's chain. `place` are the columns within which names are unique."""

    def looked_up(frame: pl.LazyFrame, column: str) -> pl.LazyFrame:
        """Add `earlier`: the name of the link before the one that each row names in `column`."""
        known = frame.select(*place, **{column: "name"}, earlier="before").unique([*place, column])
        return frame.join(known, on=[*place, column], how="left", nulls_equal=True, maintain_order="left")

    # A done's number need not be its start's, so follow its first operand. Guess from the name only if that
    # is no link, as with a fusion, which takes the elements of its start's tuple.
    operand = pl.col("long_name").str.extract(r" = .*?%([^ ,()]+)[,)]")
    is_link = operand.str.contains(r"-(start|update)(\.[[:word:]]+)*$|^(send|recv)(\.|$)")
    named = links.lazy().select(
        *place, "name", operand=operand, is_link=is_link, is_start=IS_START, before=_NAME
    )
    is_operand = pl.col("is_link") | pl.col("earlier").is_not_null()
    before = pl.when("is_start").then(_NAME).when(is_operand).then("operand").otherwise(_as_start(_NAME))
    links = computed(looked_up(named, "operand").select(*place, "name", before=before))
    for _ in range(_MOST_ROUNDS):
        further = computed(
            looked_up(links.lazy(), "before").select(*place, "name", before=pl.coalesce("earlier", "before"))
        )
        if further["before"].equals(links["before"]):
            break
        links = further
    return links.select(start_name=_as_start(pl.col("before"))).to_series()
