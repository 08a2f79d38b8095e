"""The manual is true: its snippets run, its tables hold, and its notebooks execute."""

import doctest
import re
import shlex

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import xprof_frames as xf
from tests.spaces import ROOT, SAMPLES, event, plane, profile
from tools import generate_docs
from xprof_frames import cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_in(text):
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)


def blocks(page):
    return blocks_in(text_of(page))


def anchors(page):
    """Of a heading, GitHub keeps the words."""
    headings = re.findall(r"^#+ (.*)", text_of(page).lower(), re.M)
    return [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("name", generate_docs.PAGES)
def test_generated_pages_are_current(name):
    assert text_of(f"docs/{name}") == generate_docs.PAGES[name](), "run: make docs"


@every_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), anchor


@every_page
def test_snippets_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    xf.example("synthetic_tpu", "synthetic_tpu_slower").write_xspace("logs")
    names = {}
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
        elif language == "pycon":
            example = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
            runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
            assert not runner.run(example, clear_globs=False).failed
            names |= example.globs
        elif language == "console":
            for command, shown in re.findall(r"^\$ xprof-frames (.*)\n((?:[^$].*\n)*)", code, re.M):
                capsys.readouterr()
                assert cli.main(shlex.split(command)) == 0, command
                printed = capsys.readouterr().out
                assert doctest.OutputChecker().check_output(shown or "...", printed, doctest.ELLIPSIS), (
                    printed
                )


def test_the_cookbook_finds_what_the_generator_planted():
    first_cells = [
        "all-reduce.26",
        "model.py",
        re.compile(r".*/attention/qkv"),
        "all-reduce.26",  # it waits for whoever is late
        0,  # the warm-up step
        "convolution fusion",
        re.compile(r"all-reduce.*"),
        "bf16[4096,4096]{1,0:T(8,128)}",
        "HBM",
        "all-reduce",
        "TPU:2",
        "Iterator::Prefetch",
        "matched",
        "XLA Ops",
        "while",
    ]
    questions = text_of("docs/sql.md").partition("## Rebuilding the answers")[0]
    questions = re.sub(r"(?s)## The graph.*?\n## ", "", questions)  # test_no_trace.py has a program for those
    queries = [code for language, code in blocks_in(questions) if language == "sql"]
    for query, expected in zip(queries, first_cells, strict=True):
        found = xf.example().sql(query).item(0, 0)
        assert expected.fullmatch(found) if isinstance(expected, re.Pattern) else found == expected, (
            query,
            found,
        )


def recipe(heading):
    """The first snippet under a heading of the cookbook."""
    return blocks_in(text_of("docs/sql.md").split(f"\n### {heading}\n")[1])[0][1]


def assert_rebuilds(rebuilt, built_in, columns):
    assert built_in.height and set(columns) <= set(rebuilt.columns)
    assert_frame_equal(rebuilt, built_in.select(rebuilt.columns), check_row_order=False)


@pytest.fixture(scope="module")
def samples():
    return xf.read(SAMPLES)


def test_the_cookbook_rebuilds_overlap(samples):
    built_in = samples.overlap()
    assert_rebuilds(samples.sql(recipe("overlap")), built_in, built_in.columns)


def test_the_cookbook_rebuilds_the_parts_of_steps(samples):
    parts = ["compute_ps", "exposed_collective_ps", "exposed_copy_ps", "idle_ps"]
    assert_rebuilds(samples.sql(recipe("steps")), samples.steps().drop_nulls("device"), parts)


def test_the_cookbook_rebuilds_idle(samples):
    times = ["total_time_ps", "busy_time_ps", "idle_time_ps"]
    assert_rebuilds(samples.sql(recipe("idle")), samples.idle(), times)


def test_the_cookbook_rebuilds_self_time_and_offloads(samples):
    names = {}
    exec(recipe("Self time") + recipe("Offloads"), names)
    assert_rebuilds(names["self_times"](samples), samples.events.collect(), ["event_id", "self_time_ps"])
    assert_rebuilds(names["offloads"](samples), samples.offloads(), ["launch_op", "sparsecore_time_ps"])


def _values(result, column, **where):
    frame = (result.events if isinstance(result, xf.Profile) else result).lazy()
    return frame.filter(True, **where).collect()[column].to_list()


def _devices(result):
    return set(_values(result, "device"))


# The example has 4 chips with a SparseCore each, and 8 steps.
CHIPS = [f"TPU:{number}" for number in range(4)]
UTILITIES = {
    "FindPlaneWithName": lambda r, p: _devices(r) == {"TPU:1"},
    "FindPlanesWithNames": lambda r, p: _devices(r) == {"TPU:1", None},
    "FindPlanesWithPrefix": lambda r, p: _devices(r) == {"TPU:1", "TPU:1 SparseCore 0"},
    "FindPlanes": lambda r, p: _devices(r) == {f"{chip} SparseCore 0" for chip in CHIPS},
    "FindOrAddMutablePlaneWithName": lambda r, p: (
        _values(r, "name", plane_kind="custom") == _values(p, "name", device="TPU:3")
    ),
    "FindLineWithId, FindLinesWithId": lambda r, p: _values(r, "line") == ["Steps"],
    "FindLineWithName": lambda r, p: _values(r, "events") == [8] * 4,
    "RemovePlane, RemovePlanes": lambda r, p: _devices(r.planes) == {*CHIPS, None},
    "RemoveLine": lambda r, p: set(_values(p.lines, "line")) - set(_values(r.lines, "line")) == {"Steps"},
    "RemoveEvents": lambda r, p: len(_values(p, "name")) - len(_values(r, "name")) == 32,
    "events in a time window": lambda r, p: _values(r, "step", line="Steps") == [0] * 4,
    "RemoveEmptyPlanes, RemoveEmptyLines": lambda r, p: (
        _values(r.lines, "line") == ["Stream", "copy"] and _devices(r.planes) == {"GPU:0"}
    ),
    "without derived lines": lambda r, p: _values(r.lines, "line") == ["Stream"],
    "IsHostPlane, IsDevicePlane, IsCustomPlane": lambda r, p: (
        len(_values(r, "plane", plane_kind="device")) == 8
    ),
    "IsOpLineName": lambda r, p: set(_values(r, "line")) == {"XLA Ops", "Sparse Core Ops"},
    "IsEmpty": lambda r, p: r is False,
    "IsXSpaceGrouped": lambda r, p: set(_values(r, "is_grouped")) == {False},
    "GetStartTimestampNs": lambda r, p: (
        _values(r, "timestamp_ns", plane="/host:CPU")
        == [min(_values(p.lines, "timestamp_ns", plane="/host:CPU"))]
    ),
    "XEventTimespan": lambda r, p: (
        _values(r.select(d=pl.col("end_ps") - pl.col("start_ps")), "d") == _values(p, "duration_ps")
    ),
    "GetDeviceEventTimespan": lambda r, p: (
        set(
            _values(
                r.join(p.events.filter(line="XLA Ops"), on="event_id").select(
                    d=pl.col("end_ps") - pl.col("start_ps") - pl.col("device_duration_ps")
                ),
                "d",
            )
        )
        == {0}
    ),
    "FindOrAddMutableStat": lambda r, p: (
        _values(r, "duration_us") == pytest.approx([each / 1e6 for each in _values(p, "duration_ps")])
    ),
    "SortXSpace, SortXPlane": lambda r, p: pl.Series(
        _values(r, "start_ps", device="TPU:0", line="XLA Ops")
    ).is_sorted(),
    "SortPlanesById, SortXLinesBy": lambda r, p: (
        _values(r.lines, "line", device="TPU:0") == ["Async XLA Ops", "Steps", "XLA Modules", "XLA Ops"]
    ),
    "GetSortedEvents": lambda r, p: _values(r, "start_ps") == sorted(_values(p, "start_ps")),
    "NormalizeTimestamps": lambda r, p: (
        _values(r, "start_ps") == [each - 10**6 for each in _values(p, "start_ps")]
    ),
    "MergePlanes": lambda r, p: _values(r.lines, "events", line="Steps") == [8, 24],
    "adding an HLO proto": lambda r, p: set(_values(r.hlo, "program_id")) == {7, 1001},
    "AddFlowsToXplane": lambda r, p: r.sql("select count(flow) from events").item() == 2 * 32,
    "GetContainingEvent": lambda r, p: r["step"].equals(r["step_right"]),
    "GetOverlappingEvent": lambda r, p: r["step_right"].sort().to_list() == sorted([*range(8)] * 4),
    "AncestorStack, upward": lambda r, p: set(_values(r, "hlo_category")) == {"while"},
    "AncestorStack, downward": lambda r, p: min(_values(r, "depth")) == 1,
    "GetDevicePlaneFingerprint": lambda r, p: len(set(_values(r, "fingerprint")) - {0}) == 1,
    "AggregateXPlane": lambda r, p: _values(r, "occurrences", name="fusion.5") == [2] * 32,
}


def test_each_plane_utility_does_what_its_row_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spellings = dict(re.findall(r"^\| (.*?) \| `(.*)` \|$", text_of("docs/editing.md"), re.M))
    assert spellings.keys() == UTILITIES.keys()
    # The example has no empty or derived lines to remove.
    lines = {(1, "Stream"): [event("k")], (2, "empty"): [], (-559038737, "copy"): [event("k")]}
    untidy = profile(plane("/device:GPU:0", lines), plane("/device:GPU:1", {}))
    for name, code in spellings.items():
        p = untidy if name.startswith(("RemoveEmpty", "without derived")) else xf.example()
        assert UTILITIES[name](eval(code, {"p": p, "xf": xf, "pl": pl, "col": pl.col}), p), name


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run(path):
    from tools.run_notebooks import executed

    outputs = [output for cell in executed(path).cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [
        output for output in outputs if output.get("name") == "stderr" and "XprofFrames" in output.text
    ]
