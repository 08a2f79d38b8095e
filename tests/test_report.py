import html
import re

import pytest

import xprof_frames as xf
from tests.spaces import synthetic
from tests.test_plots import HOSTILE, hostile
from tools.synthetic_tpu import Job
from xprof_frames.diagnosis.findings import RULES
from xprof_frames.plot.report import report
from xprof_frames.plot.report_of_run import PLOTS_OF_RULES


def headings(page):
    return re.findall("<h2>(.*?)</h2>", page)


def cards(page):
    return [html.unescape(each) for each in re.findall('<section class="finding">.*?</section>', page, re.S)]


def test_findings_come_first_each_beside_a_plot():
    profile = xf.example()
    page, found = report(profile), profile.findings()
    assert headings(page)[0] == "Findings"
    assert {"Steps", "Idle time", "Layers and phases", "Communication", "Memory"} <= set(headings(page))
    assert re.search(r"<title>synthetic_tpu: [\d.]+ ms per step on 4 devices \(synthetic TPU\)<", page)
    for card, row in zip(cards(page), found.iter_rows(named=True), strict=True):
        assert all(row[name] in card for name in ("message", "advice", "query")) and "<svg" in card
    assert "all-reduce.26" in cards(page)[0].partition("<svg")[2]


def test_every_rule_has_a_plot():
    assert set(PLOTS_OF_RULES) == set(RULES)


@pytest.mark.parametrize("hosts", [40, pytest.param(1024, marks=pytest.mark.slow)])
def test_many_hosts_show_the_straggler_the_median_and_the_extremes(hosts):
    profile = synthetic(Job(hosts=hosts, chips=1, steps=6, layers=1, trips=1, late_chip={33: 400 * 10**6}))
    page = report(profile)
    assert len(page.encode()) < 10**6
    assert re.search(rf">Timeline of [3-9] of {2 * hosts:,} cores<", page)
    assert re.search(r"33 TPU:0 \(straggler\)<", page)
    assert all(f"({role} compute)<" in page for role in ("most", "median", "least"))


def test_programs_without_a_trace_show_their_memory(tmp_path):
    page = report(xf.read(xf.example("jax_cpu").write_hlo(tmp_path)))
    assert headings(page) == ["Findings", "Summary", "Memory"]
    assert "no trace" in page and "position in the schedule" in page


def test_many_runs_show_trends_and_findings_by_run():
    profile = xf.example("synthetic_tpu", "synthetic_tpu_slower")
    page, found = report(profile), profile.findings()
    assert "<title>2 runs, 2 with findings" in page and ">Step time<" in page
    assert len(cards(page)) == found["rule"].n_unique()
    for run, rule in found.select("run", "rule").rows():
        assert f"<td>{run}</td><td>{rule}</td>" in page


def test_profile_text_stays_text(tmp_path):
    for name in ("<b>", "<i>"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.xplane.pb").write_bytes(hostile(10))
    for profile in (xf.read(tmp_path), xf.read(hostile(10), as_run=HOSTILE)):
        page = report(profile)
        assert "alert" in page and not re.search("<(script|img|b>|i>)|\x1b", page)
