"""Small steps on frames that Polars would run as whole queries."""

import polars as pl


def computed(query: pl.LazyFrame) -> pl.DataFrame:
    """Collect a query over frames that are in memory. The streaming engine costs more than most of those."""
    return query.collect(engine="in-memory")


def having(frame: pl.DataFrame, *columns: pl.Series, **named: pl.Series) -> pl.DataFrame:
    """`with_columns`, for columns that are computed already."""
    result = frame.clone()
    for column in (*columns, *(values.alias(name) for name, values in named.items())):
        if column.name in result:
            result.replace_column(result.get_column_index(column.name), column)
        else:
            result.hstack([column], in_place=True)
    return result
