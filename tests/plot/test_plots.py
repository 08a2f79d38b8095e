import contextlib
import json
import shutil
import sys
from xml.etree import ElementTree

import pytest

import xprof_frames as xf
from tests import spaces
from tests.spaces import event, op, space, synthetic, tpu
from tools.synthetic_tpu import Job
from xprof_frames.cli import main

HOSTILE = "</svg></script><script>alert(1)</script><img src=x onerror=alert(1)>\"'&{{a}}\x1b"
CUT_OFF_TEXTS = """[...document.querySelectorAll("svg text")].filter(text => {
    const own = text.getBoundingClientRect(), frame = text.closest("svg").getBoundingClientRect();
    return own.width && (own.left < frame.left || own.right > frame.right || own.bottom > frame.bottom);
}).map(text => text.textContent)"""
CHARTS = {
    "top": lambda p: xf.plot.top(p.op_metrics()),
    "categories": lambda p: xf.plot.top(p.op_metrics("category")),
    "steps": lambda p: xf.plot.steps(p.steps()),
    "timeline": lambda p: xf.plot.timeline(p.timeline()),
    "icicle": lambda p: xf.plot.icicle(p.op_metrics("scope")),
    "roofline": lambda p: xf.plot.roofline(p.roofline()),
    "trend": lambda p: xf.plot.trend(p.trend(by="category")),
}


def hostile(time):
    facts = {"tf_op": f"{HOSTILE}/x:", "flops": 5, "bytes_accessed": 5}
    return space(
        tpu(
            *(op(HOSTILE, 100 * n, time, HOSTILE, meta=facts) for n in range(4)),
            lines={"Steps": [event(str(n), 100 * n, 90) for n in range(4)]},
        ),
        warnings=[HOSTILE],
    )


def drawn(chart, folder):
    chart.save(str(folder / "chart.svg"))
    return ElementTree.parse(folder / "chart.svg").getroot()


def texts(chart, folder):
    return [each.text for each in drawn(chart, folder).iter() if each.tag.endswith("text")]


@pytest.mark.parametrize("name", CHARTS)
def test_charts_draw_on_every_backend(name, tmp_path):
    for sample in ("synthetic_tpu", "synthetic_gpu", "jax_cpu"):
        chart = CHARTS[name](xf.example(sample))
        assert any(
            unit in text for text in filter(None, texts(chart, tmp_path)) for unit in ("ms", "µs", "FLOP/s")
        )
    chart.save(str(tmp_path / "chart.png"))
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", CHARTS)
def test_an_empty_answer_gives_a_labelled_chart(name, tmp_path):
    assert any(
        text.startswith("No ") for text in texts(CHARTS[name](xf.example().filter(name="nothing")), tmp_path)
    )


@pytest.mark.parametrize("name", CHARTS)
def test_names_stand_only_in_the_data(name, tmp_path):
    chart = CHARTS[name](xf.read(hostile(10)))
    assert "alert" not in json.dumps(
        {key: value for key, value in chart.to_dict().items() if key != "datasets"}
    )
    assert not any(each.tag.endswith(("script", "img")) for each in drawn(chart, tmp_path).iter())
    assert "<script>alert" not in chart.to_html()


def test_long_names_are_shortened_and_stay_apart(tmp_path):
    names = [f"{'a' * 60}{n}{'z' * 60}" for n in range(2)]
    chart = xf.plot.top(
        spaces.profile(tpu(*(op(name, 10 * n, 5) for n, name in enumerate(names)))).op_metrics()
    )
    assert len({text for text in texts(chart, tmp_path) if "…" in text and len(text) < 50}) == 2
    assert [row["name"] for row in next(iter(chart.to_dict()["datasets"].values()))] == names


def test_a_long_timeline_is_binned_and_shows_sparse_cores(tmp_path):
    chart = xf.plot.timeline(synthetic(Job(steps=300)).timeline())
    assert max(map(len, chart.to_dict()["datasets"].values())) <= 8 * 200 * 3
    assert [text for text in texts(chart, tmp_path) if text.startswith("TPU")][:3] == [
        "TPU:0",
        "TPU:0 SparseCore 0",
        "TPU:1",
    ]


def test_many_steps_keep_a_stall(tmp_path):
    starts = [100 * n + 5000 * (n > 301) for n in range(500)]
    marks = [event(str(n), start, 90) for n, start in enumerate(starts)]
    steps = spaces.profile(tpu(*(op("a", start, 90) for start in starts), lines={"Steps": marks})).steps()
    (data,) = xf.plot.steps(steps).to_dict()["datasets"].values()
    assert len({row["step"] for row in data}) <= 200
    assert max(data, key=lambda row: row["value"])["step"] == 301


def test_the_wrong_answer_and_a_missing_extra(monkeypatch):
    with pytest.raises(xf.UsageError, match=r"result of steps\(\)"):
        xf.plot.steps(xf.example().idle())
    monkeypatch.setitem(sys.modules, "altair", None)
    with pytest.raises(xf.XprofFramesError, match="pip install altair vl-convert-python"):
        xf.plot.top(xf.example().op_metrics())


@contextlib.contextmanager
def browser():
    """A page in a Chromium that reaches no network."""
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium
    with sync_playwright() as playwright:
        arguments = [*quiet, "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=chromium, args=arguments).new_page()


@pytest.mark.slow
@pytest.mark.parametrize("is_hostile", [False, True])
def test_the_report_renders_with_no_error_and_no_request(is_hostile, tmp_path):
    base, new = spaces.SAMPLES[2:4]
    if is_hostile:
        base, new = tmp_path / "a.pb", tmp_path / "b.pb"
        base.write_bytes(hostile(10))
        new.write_bytes(hostile(20))
    report = tmp_path / "report.html"
    assert main(["report", str(new), "--baseline", str(base), "--as-run", HOSTILE, "-o", str(report)]) == 0
    with browser() as page:
        heard, requests = [], []
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda message: heard.append(message))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri(), wait_until="networkidle")
        assert (heard, requests) == ([], [report.as_uri()])
        assert page.locator("svg").count() >= 7 and page.locator("script, img").count() == 0
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate(CUT_OFF_TEXTS) == []
        assert "Against" in page.inner_text("body")
        assert page.locator("svg title").count() > 5
