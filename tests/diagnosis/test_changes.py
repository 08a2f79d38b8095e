"""The diff's explanation and its gate, as text, Markdown and JSON."""

import itertools
import json
import re

import polars as pl
import pytest

import xprof_frames as xf
from tests.diagnosis.test_findings import MS, at
from tests.spaces import h100, op, rows, space, tpu
from xprof_frames import cli
from xprof_frames.support import markdown


def command(capsys, *arguments):
    return cli.main(list(map(str, arguments))), capsys.readouterr().out


def test_three_lines_tell_the_change_its_cause_and_its_mend():
    page = xf.explain_diff(xf.example("h100_gpt"), xf.example("h100_gpt_slower"), markdown=True)
    change, cause, mend = re.findall("^- (.*)", page, re.M)[:3]
    assert "25.7 ms to 57.6 ms" in change and "9.75 GB to 22.6 GB" in change
    assert re.search(r"scores of 2048 by 2048.*`lm.py:37`.*fused attention .* gave way to", cause)
    assert "dot_product_attention" in mend and len(page) < 2500


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capture", "cause"),
    {
        "lm_f32": "32-bit.*lm.py:64",
        "lm_highest": "32-bit.*lm.py:64",
        "lm_odd_vocab": "50,257.*lm.py:64",
        "lm_one_hot": "one-hot.*lm.py:54",
        "lm_scan": "loop copies.*lm.py:56",
        "lm_remat": "Recomputing.*lm.py:37",
        "lm_offload": "Exposed copies.*lm.py:56",
        "lm_lean_loss": "passes through memory.*lm.py:64",
        "lm_undonated": "arguments beside outputs",
        "lm_batch1": r"0\.1[23] times the model's FLOPs",
        "lm_batch32": r"(3\.99|4\.00) times the model's FLOPs",
        "lm_slow_loader": "input.*tokenize",
        "lm_sync_logging": "waited for a result.*report",
        "lm_callback": "callback.*lm.py:62",
        "lm_checkpoint": "save.*write_state",
        "lm_garbage_collection": "garbage collection",
        "lm_eval": "loss_of",
        "lm_eager_optimizer": "launched",
        "lm_recompile": "compiled again",
    }.items(),
)
def test_the_first_cause_is_the_planted_one(capture, cause):
    page = xf.explain_diff(h100("lm_base"), h100(capture), markdown=True)
    assert re.search(cause, re.findall("^- (.*)", page, re.M)[1])


def test_json_has_the_verdict_and_parts_that_add_up(capsys):
    status, out = command(
        capsys, "diff", h100("lm_base"), h100("lm_counters"), "--format", "json", "--fail-above", "5%"
    )
    found = json.loads(out)
    assert (status, found["verdict"]["passed"], found["verdict"]["limit"]) == (1, False, 0.05)
    for table in ("budget", "places"):
        assert sum(row["change_ps"] for row in found["explanation"][table]) == pytest.approx(
            (32.3 - 25.9) * MS, rel=0.03
        )
    assert found["rows"][0]["change_ps"] > 0


def test_the_same_program_has_no_significant_op():
    runs = [xf.read(h100(name)) for name in ("lm_base", "lm_base_again", "lm_bare", "lm_base_elsewhere")]
    for base, new in itertools.combinations(runs, 2):
        assert xf.diff(base, new).filter("is_significant", pl.col("change_ps").abs() > 50 * 10**6).is_empty()


@pytest.mark.parametrize("by", ["user_line", "source_line"])
def test_a_line_that_only_moved_is_no_change(by):
    changes = xf.diff(h100("lm_base"), h100("lm_base_elsewhere"), by)
    assert set(changes["status"]) == {"matched"} and (changes["name"] != changes["base_name"]).any()
    assert changes["impact_share"].abs().max() < 0.01


def test_a_loop_over_layers_is_set_against_all_of_them():
    base, scanned = (xf.read(h100(name)) for name in ("lm_base", "lm_counters"))
    assert xf.diff(base, scanned).filter(pl.col("change_ps") > MS // 10)["relative_change"].max() < 1
    layers = xf.diff(base, scanned, "layer")
    assert set(layers["status"]) == {"matched"}
    assert abs(layers.filter(name="attention")["relative_change"].item()) < 0.1


def server(path, decodes, decode=2, module="jit_decode(2)"):
    """Five requests, each a prefill of 80 ms and so many decodes."""
    ops, runs, now = [], [], 0
    for program, name, time in [(1, "jit_prefill(1)", 80), *[(2, module, decode)] * decodes] * 5:
        ops.append(op(f"fusion.{program}", now * MS, time * MS, program=program))
        runs.append(at(name, now, now + time))
        now += time + 1
    path.write_bytes(space(tpu(*ops, lines={"XLA Modules": runs})))
    return path


def test_more_prefills_pass_the_gate_and_slower_decodes_do_not(tmp_path, capsys):
    base = server(tmp_path / "base.pb", 30)
    for new, status in ((server(tmp_path / "short.pb", 7), 0), (server(tmp_path / "slow.pb", 30, 3), 1)):
        assert command(capsys, "diff", base, new, "--fail-above", "5%")[0] == status
    assert rows(xf.diff(base, tmp_path / "slow.pb"), "name", "is_significant") == [
        ("fusion.2", True),
        ("fusion.1", False),
    ]


def test_an_incomplete_trace_never_passes(capsys):
    status, out = command(capsys, "diff", h100("lm_base"), h100("lm_dropped_events"), "--fail-above", "50%")
    assert status == 1 and "The new trace is incomplete" in out


def test_runs_that_share_no_program_never_pass(capsys):
    status, out = command(
        capsys, "diff", h100("moe"), h100("decode_stream"), "--by", "category", "--fail-above", "50%"
    )
    assert status == 1 and "The runs share no program" in out


def test_the_set_up_is_told(capsys):
    text = xf.explain_diff(h100("decode_stream"), h100("nccl_fsdp_tensor_late"))
    assert "Devices: 1 → 4" in text and "In the base run, the profiler slowed it" in text


HOSTILE = "[a](http://x.example) ![b](c) <img src=x> @someone #12 GH-3 www.x.example a@b.example | `` ` **b** :x: $y$\n# z"


def outside_code(page):
    return re.sub("`[^`\n]+`", "", page)


def test_profile_text_stays_text_in_markdown(tmp_path, capsys):
    assert not re.search(r"[\[\]<>@#|`*$\n]|www|GH-|:x", outside_code(markdown.text(HOSTILE)))
    base, new = (server(tmp_path / f"{time}.pb", 9, time, f"{HOSTILE}(2)") for time in (2, 9))
    _, page = command(capsys, "diff", base, new, "--format", "markdown")
    assert "http" in page and not re.search("http|<img|@|www", outside_code(page))
    for table in re.findall(r"(?:^\|.*\n)+", page, re.M):
        assert len({line.count("|") for line in table.splitlines()}) == 1


def test_a_summary_as_markdown(capsys):
    _, page = command(capsys, "summary", h100("lm_counters"), "--format", "markdown")
    assert re.findall(r"^\*\*(.*)\*\*", page, re.M) == ["Summary", "Findings", "Budget", "Opportunities"]
    assert "`lm.py:56`" in page and "unroll=True" in page


def test_advice_is_never_cut(capsys):
    _, out = command(capsys, "findings", h100("moe"))
    assert all(
        " ".join(each.split()) in " ".join(out.split()) for each in xf.read(h100("moe")).findings()["advice"]
    )
