"""SQL as people type it: units, digit groups, stray text, and products that pass 64 bits."""

import random
import re
from datetime import date
from decimal import Decimal, localcontext

import polars as pl
import pytest

import xprof_frames as xf
from tests.spaces import op, profile, rows, tpu

MS = 10**9
DURATIONS = {"short": 300, "5ms": MS // 5, "x5ms": 5 * MS, "long": 7_000 * MS}


@pytest.fixture(scope="module")
def found():
    return profile(tpu(*(op(name, n * 10 * MS, ps) for n, (name, ps) in enumerate(DURATIONS.items()))))


@pytest.mark.parametrize(
    ("condition", "names"),
    [
        ("duration_ps > 5ms", ["long"]),
        ("duration_ps = 5 MS", ["x5ms"]),
        *((f"duration_ps = {time}", ["5ms"]) for time in ("0.2 ms", ".2ms", "2e-4s", "200us", "200_000_000")),
        ("duration_ps in (200\u00b5s, 0.3ns)", ["short", "5ms"]),
        ("duration_ps\u00a0\u2264 200\u202f\u03bcs", ["short", "5ms"]),
        ("duration_ps between 1_000ns and 1s -- it's 5min", ["5ms", "x5ms"]),
        ("duration_ps > 1us -- a\rand duration_ps < 1ms", ["5ms"]),
        ("name = '5ms' /* it's /* 2x */ 3x */", ["5ms"]),
        ("name = \u20185ms\u2019", ["5ms"]),
        ("duration_ps * duration_ps > 10000000000000000000", ["x5ms", "long"]),
        ("duration_ps * 1000000000000 / 1s >= 5ms", ["x5ms", "long"]),
        ("power(duration_ps, 2) > 1e19 and lower(name) <> 'long'", ["x5ms"]),
        ("duration_ps * 2 * 3 % 0 is null and start_ps = 0", ["short"]),
    ],
)
def test_conditions(condition, names, found):
    assert [name for (name,) in rows(found.filter(condition).ops, "name")] == names
    assert found.sql(f"select name from ops where {condition}")["name"].to_list() == names


@pytest.mark.parametrize(
    "rest", ["min", " min", " as x", " 'a'", " 000", ",000", "__0", "ms x", ") or (true", "; x", " /* x"]
)
def test_no_condition_is_read_in_part(rest, found):
    for choose in (found.filter, found.ancestors, found.descendants):
        with pytest.raises(xf.UsageError):
            choose("duration_ps > 5" + rest)


def test_names_and_text_keep_their_digits(found):
    query = """select x5ms, "5ms", '1_0 ms' as text, x5ms / 1e3 ns, 2ms as time from t"""
    assert found.sql(query, t={"x5ms": [1000], "5ms": [2]}).row(0, named=True) == {
        "x5ms": 1000,
        "5ms": 2,
        "text": "1_0 ms",
        "ns": 1.0,
        "time": 2 * MS,
    }


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("select duration_ps > 5 ms from ops", "write 5ms"),
        ("select 5min", "the units are"),
        ("-- a", "empty"),
        ("select 1 e5s + 1", "end of statement"),
    ],
)
def test_unclear_queries_are_refused(query, message, found):
    with pytest.raises(xf.UsageError, match=message):
        found.sql(query)


def test_arguments_take_units(found):
    assert rows(found.filter(duration_ps=["5 ms", 300]).ops, "name") == [("short",), ("x5ms",)]
    assert found.idle_gaps(min_duration_ps="9.9ms")["duration_ps"].to_list() == [10 * MS - 300]
    assert found.timeline("10ms", "25ms").equals(found.timeline(10 * MS, 25 * MS))
    assert found.normalize_timestamps("-1us").ops.collect()["start_ps"].min() == 10**6


T = pl.DataFrame({"a": [3 * 2**40, 2**62, 2**62], "b": [2**30, 4, 4], "day": [date(2024, 1, 1)] * 3})
SQUARES = sum(a * a for a in T["a"])


@pytest.mark.parametrize(
    ("query", "value"),
    [
        ("select max(a * 1000000000000 / b) from t", 2**60 * 10**12),
        ("select sum(a) / 2 from t", sum(T["a"].to_list()) / 2),
        ("select max(a + a) / 2 from t", 2**62),
        ("select min(-a - a - a) / 3 from t", -(2**62)),
        ("select sum(a * a) / 1 from t", SQUARES),
        ("select sum(pow(a, 2)) / 1 from t", SQUARES),
        ("with u as (select a as c from t) select sum(z) / 1 from (select c * c as z from u) v", SQUARES),
        ("select sum(a * 4 // (b - 4) * 2 % 1000) from t", 3 * 2**42 // (2**30 - 4) * 2 % 1000),
        ("select max(a * b) / 1 from t where day + interval '1 day' > day", 3 * 2**70),
        ("select max(cast(a as double) * a * a * a) from t", 2**248),
    ],
)
def test_large_integers_give_the_right_value(query, value, found):
    assert found.sql(query, t=T).item() == pytest.approx(value, rel=1e-14)


@pytest.mark.parametrize(
    "query",
    [
        "select a * a from t",
        "select sum(a) from t",
        "select array_agg(a * a) from t",
        "select power(2, 70)",
        "select a * a * a / b from t",
        "select power(a, 3) / b from t",
        "select a // 1 * a * a / b from t",
        "select a % (a + 1) * a * a / b from t",
        "select a * 1 // (b - 4) * 0, a * 1 % (b - 4) as c, a % -t.a::bigint + a * a * a > 0 as d from t",
        "select a * 1 % case when b > 4 then 0 else a + 1 end * a * a > 0 from t",
        "select a * 1 % (b - 4) as c, a // count(*) over () * a * a > 0 as d from t",
        "select z * z / 2 from (select a * a as z from t) u",
        "select count(*) from ops where duration_ps * duration_ps * duration_ps > 0",
    ],
)
def test_what_does_not_fit_says_how_to_cast(query, found):
    with pytest.raises(xf.UsageError, match=r"overflow.*as double"):
        found.sql(query, t=T)


def random_arithmetic(chance, depth):
    if not depth:
        return chance.choice(["a", "a", "b", "-b", "3", "(b - 4)"])
    terms = [random_arithmetic(chance, chance.randrange(depth)) for _ in range(chance.randint(2, 3))]
    text = terms[0] + "".join(
        f" {chance.choice(['*', '*', '+', '-', '//', '%'])} {each}" for each in terms[1:]
    )
    return f"({text})"


def test_random_arithmetic_is_exact_or_refused(found):
    """Decimals divide toward zero, as SQL does. The first row divides by zero, and the check must go on."""
    chance, table = random.Random(0), pl.DataFrame({"a": [1, 2**62 - 1], "b": [4, 2**40 + 1]})
    outcomes = set()
    for _ in range(150):
        text = f"{random_arithmetic(chance, 3)} % 1000003"
        try:
            with localcontext(prec=2000):
                numbers = {name: Decimal(value) for name, value in table.row(1, named=True).items()}
                expected = eval(re.sub(r"\d+", r"D(\g<0>)", text), {"D": Decimal, **numbers})
            value = found.sql(f"select {text} + a * 0 from t", t=table).item(1, 0)
        except ArithmeticError:
            continue
        except xf.UsageError as error:
            assert "overflow" in str(error), text
            outcomes.add("refused")
        else:
            assert value == expected, text
            outcomes.add("exact")
    assert outcomes == {"exact", "refused"}


@pytest.mark.parametrize("sign", "<>")
def test_a_condition_past_128_bits_says_how_to_cast(sign, found):
    with pytest.raises(xf.UsageError, match=r"overflow.*as double"):
        found.filter(f"duration_ps * duration_ps * duration_ps {sign} 0")


@pytest.mark.parametrize(
    "query",
    [
        "select b * 2, count(*) * 2 as n, sum(b) / 3 as c from t group by b * 2 order by n",
        "select *, b::int + 2 as c, 100.0 * b / 3 as d, 1000000 * 1000000 as e, -b * -b as f from t",
        "select b - 1, day + interval '1 day' as next from t limit 1 + 1",
    ],
)
def test_results_that_fit_keep_their_names_and_types(query, found):
    expected, result = pl.SQLContext(t=T).execute(query).collect(), found.sql(query, t=T)
    assert (result.schema, result.rows()) == (expected.schema, expected.rows())


def test_show_tables_and_describe(found):
    assert {"ops", "events", "steps", "mine"} <= set(found.sql("/* all */ SHOW TABLES;", mine=T)["name"])
    assert found.sql("describe ops")["column_name"].to_list() == found.ops.collect_schema().names()


def test_an_open_quote_does_not_pair_with_a_curly_one():
    with pytest.raises(xf.UsageError, match="a quote has no end: 'a or"):
        xf.example().filter("name = 'a or name = \u2018b\u2019")
