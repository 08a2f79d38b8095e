import html
import re

import pytest

import xprof_frames as xf
from tests.plot.test_plots import HOSTILE, browser, hostile
from tests.spaces import h100, synthetic
from tools.synthetic_tpu import Job
from xprof_frames.diagnosis import op_rules
from xprof_frames.diagnosis.findings import RULES
from xprof_frames.plot.report import report
from xprof_frames.plot.report_of_run import PLOTS_OF_RULES


def headings(page):
    return re.findall("<h2>(.*?)</h2>", page)


def cards(page):
    return [html.unescape(each) for each in re.findall('<section class="finding">.*?</section>', page, re.S)]


def test_the_budget_and_the_findings_come_first():
    profile = xf.example()
    page, found = report(profile), profile.findings()
    assert headings(page)[:3] == ["Budget", "Findings", "A typical step"]
    assert {"Steps", "Idle time", "Layers and phases", "Communication", "Memory"} <= set(headings(page))
    assert re.search(r"<title>synthetic_tpu: [\d.]+ ms per step on 4 devices \(synthetic TPU\)<", page)
    for card, row in zip(cards(page), found.iter_rows(named=True), strict=True):
        assert all(row[name] in card for name in ("message", "advice", "query")) and "<svg" in card
    assert "all-reduce.26" in cards(page)[0].partition("<svg")[2]


def test_every_rule_has_a_plot_or_ops():
    assert {*PLOTS_OF_RULES, *op_rules.RULES} == set(RULES)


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
    assert headings(page) == ["Findings", "Source", "Summary", "Memory"]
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


@pytest.fixture
def source_root(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root" / "lm.py").write_text("".join(f"code_{n} = '<b>'\n" for n in range(1, 100)))
    return tmp_path / "root"


def test_every_link_has_its_target_and_lines_have_their_source(source_root):
    page = report(xf.example("h100_gpt_slower"), source_root=source_root)
    links = set(re.findall('href="#([^"]*)"', page))
    assert len(links) > 5 and links <= set(re.findall(' id="([^"]*)"', page))
    assert re.search(r"35\.\d ms</td>.*?GB</td>.*?>37</td><td class=\"code\">code_37 = &#x27;&lt;b&gt;", page)
    assert "layer_3" in page.partition("A typical step")[2].partition("<h2>")[0] and len(page) < 400_000


def test_no_file_outside_the_source_root_is_read(source_root):
    secret = (source_root / "lm.py").rename(source_root.parent / "lm.py")
    (source_root / "lm.py").symlink_to(secret)
    for folder in ("/srv/job", str(secret.parent), "..", "x/../.."):
        profile = xf.example("h100_gpt").anonymize({"/srv/job": folder})
        assert "code_" not in report(profile, source_root=source_root)
    with pytest.raises(xf.FileError, match="is no folder"):
        report(profile, source_root=secret)


def test_a_finding_about_some_steps_shows_one_of_them():
    page = report(xf.read(h100("lm_checkpoint")))
    assert "write_state" in page.partition("A slow step")[2].partition("<h2>")[0]


@pytest.mark.slow
def test_a_browser_follows_a_finding_to_its_op_and_its_line(source_root, tmp_path):
    (tmp_path / "report.html").write_text(
        report(xf.example("h100_gpt_slower"), source_root=source_root), "utf-8"
    )
    with browser() as page:
        page.goto((tmp_path / "report.html").as_uri())
        page.locator(".finding li a").first.click()
        assert page.locator(":target").is_visible() and "f32[8,16,2048,2048]" in page.inner_text(":target")
        page.locator(":target a").click()
        assert "code_37" in page.inner_text(":target")
