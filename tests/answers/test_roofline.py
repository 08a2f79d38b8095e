"""Rates, peaks and bounds, against planted shares, data sheets and XProf."""

import json

import polars as pl
import pytest

import xprof_frames as xf
from tests import oracle, spaces
from tests.spaces import event, gpu, h100, ignore_warnings, lookup, op, profile, programs, rows, space, tpu
from tools.synthetic_costs import GEMM_SIZE, OP_PS, TPU_PEAKS, gpu_profile, tpu_profile

pytestmark = ignore_warnings
SHARED = spaces.SHARED.parent
TRACES = [*SHARED.glob("traces/*.xplane.pb*"), *SHARED.glob("traces/*/")]
GEMM_RATE = 2 * GEMM_SIZE**3 / OP_PS * 1e12
CYCLES_PER_S = 100 * 1e9


@pytest.fixture(scope="module")
def planted():
    return xf.read(tpu_profile())


def row(frame, **values):
    return frame.row(by_predicate=pl.all_horizontal(pl.col(k) == v for k, v in values.items()), named=True)


def test_each_memory_counts_against_its_own_peak(planted):
    assert {
        name: rest
        for name, *rest in rows(
            planted.roofline(), "name", "bound", "bound_by", "peak_share", "bandwidth_share"
        )
    } == {
        "matmul": ["compute", "compute", pytest.approx(0.8), pytest.approx(0.1)],
        "stream": ["memory", "hbm", pytest.approx(0.6), pytest.approx(0.6)],
        "from_vmem": ["memory", "vmem_read", pytest.approx(0.5), pytest.approx(0.1)],
        "to_vmem": ["memory", "vmem_write", pytest.approx(0.4), 0],
        "from_cmem": ["memory", "cmem_read", pytest.approx(0.3), 0],
        "to_cmem": ["memory", "cmem_write", pytest.approx(0.2), 0],
        "copy-start": [None] * 4,
        "copy-done": [None] * 4,
    }
    matmul = row(planted.roofline(), name="matmul")
    assert (matmul["intensity"], matmul["on_chip_share"]) == pytest.approx((8e10 / 1e7, 0.25))


def test_a_store_gives_the_same(planted, tmp_path):
    (tmp_path / "host0.xplane.pb").write_bytes(tpu_profile())
    xf.convert(tmp_path / "host0.xplane.pb", tmp_path / "store")
    spaces.assert_same(xf.scan(tmp_path / "store"), planted, ["roofline", "op_metrics"], ["run", "host"])


@pytest.mark.parametrize(
    ("name", "category", "has_rates"),
    [
        ("slice-start.2", "async-start", False),
        ("gather.1.cloned.1.call-update", "async-update", False),
        ("all-gather-done", "all-gather-done", False),
        ("async-collective-start.3", "custom fusion", False),
        ("send.1", "send", False),
        ("recv-done", "host recv-done", False),
        ("dynamic-update-slice.1", "dynamic-update-slice", True),
        ("warm-start", "custom-call", True),
        ("all-reduce", "all-reduce", True),
    ],
)
def test_async_ends_keep_their_costs_and_have_no_rates(name, category, has_rates):
    found = profile(tpu(op(name, 0, 1000, category, meta={"flops": 2, "bytes_accessed": 5}), **TPU_PEAKS))
    rates = (2e9, 5e9) if has_rates else (None, None)
    assert rows(found.op_metrics(), "flops", "bytes_accessed", "flops_per_s", "bytes_per_s") == [
        (2, 5, *rates)
    ]
    assert rows(found.roofline(), "flops_per_s", "bytes_per_s") == [rates]
    assert ("async" in (found.roofline()["note"].item() or "")) != has_rates


@pytest.mark.parametrize("answer", ["op_metrics", "roofline"])
def test_a_groups_rate_is_that_of_the_time_that_it_covers(planted, answer):
    scopes = getattr(planted, answer)("scope")
    found = {scope: rest for scope, *rest in rows(scopes, "scope", "flops_per_s", "cost_coverage")}
    assert found == {
        "attention": pytest.approx([8e14, 0.5]),
        "norm": pytest.approx([1e13, 0.25]),
        "chip": pytest.approx([1e13, 1]),
    }


def test_a_loop_does_not_count_the_time_of_its_body_again():
    free = {"flops": 0, "bytes_accessed": 0}
    found = profile(tpu(op("while", 0, 1000, "while", meta=free), op("dot", 100, 800, meta={"flops": 1600})))
    assert rows(found.op_metrics("device"), "flops_per_s", "cost_coverage") == [(2e12, 0.8)]
    alone = profile(tpu(op("while", 0, 1000, "while", meta={"flops": 3000})))
    assert alone.op_metrics()["flops_per_s"].item() == 3e12


@pytest.mark.parametrize(
    ("category", "recorded", "expected"),
    [
        ("custom-call", (0, 0), (None, None, None, None)),
        ("custom-call", (-1, -1), (None, None, None, None)),
        ("custom-call", (7, 0), (7, 7, None, "trace")),
        ("custom-call", (0, 9), (0, 0, 9, "trace")),
        ("loop fusion", (0, 0), (0, 0, 0, "trace")),
    ],
)
def test_a_custom_call_that_records_0_has_an_unknown_cost(category, recorded, expected):
    found = profile(
        tpu(op("a", 0, 10, category, meta=dict(zip(["flops", "bytes_accessed"], recorded, strict=True))))
    )
    for frame in (found.ops, found.op_metrics()):
        assert rows(frame, "flops", "model_flops", "bytes_accessed", "cost_source") == [expected]


def test_the_case_of_a_pallas_kernel():
    if not (path := SHARED / "cases" / "pallas_without_cost").exists():
        pytest.skip("the cases are not at hand")
    found = xf.read(path)
    assert lookup(found.op_metrics(), "name", "flops") == {"fusion.1": 5e10, "splash_mha_fwd.1": None}
    assert rows(found.roofline("device"), "peak_share", "cost_coverage") == [(pytest.approx(1), 0.5)]


def test_the_copies_of_a_real_tpu_have_no_rates():
    found = xf.read(spaces.real("tpu_v6e_4chips"))
    assert row(found.roofline(), name="copy-start.1")["peak_share"] is None
    assert row(found.op_metrics(), name="copy-start.1")["bytes_per_s"] is None


@pytest.mark.parametrize("name", [None, "tpu_v6e_4chips", "tpu_v6e_torchxla"])
def test_hbm_bandwidth_and_bound_are_xprofs(name):
    source = spaces.real(name) if name else tpu_profile()
    ours = {(each["program_id"], each["name"]): each for each in xf.read(source).roofline().to_dicts()}
    ordinary = [
        each
        for each in oracle.roofline_rows(source)
        if each["rank"]
        and each["bound_by"] != "Unknown"
        and not each["category"].endswith(("-start", "-done"))
    ]
    assert len(ordinary) >= 6
    for theirs in ordinary:
        mine = ours[int(theirs["hlo_module_id"]), theirs["operation"]]
        assert mine["bytes_per_s"] == pytest.approx(theirs["hbm_bw"] * 2**30, rel=1e-5)
        assert mine["bound_by"] == theirs["bound_by"].lower().replace(" ", "_")


@pytest.mark.parametrize("path", [*spaces.REAL, *TRACES], ids=lambda path: path.name.split(".")[0])
def test_no_cost_puts_a_real_op_far_over_its_peak(path):
    """The estimates of these files stay under the limit too."""
    assert rows(xf.read(path).roofline().filter(pl.col("peak_share") > 1.1), "name", "peak_share") == []


def peaks(source):
    return xf.read(source).roofline().select("peak_flops_per_s", "peak_bytes_per_s").max().row(0)


@pytest.mark.parametrize(
    ("vendor", "version", "name"),
    [
        *(("Nvidia", each, None) for each in "2.0 3.0 3.5 5.0 5.2 6.0 6.1 7.0 7.5 8.0 8.6 8.9".split()),
        *(("AMD", each, None) for each in ("9.4", "9.5")),
        *(("AMD", "9.0", each) for each in ("gfx908", "gfx90a")),
    ],
)
def test_the_peak_of_each_gpu_is_xprofs(vendor, version, name):
    source = gpu_profile(vendor, *map(int, version.split(".")), gpu_device_name=name)
    assert peaks(source)[0] == pytest.approx(
        oracle.op_stats(source).perf_env.peak_tera_flops_per_second * 1e12
    )


@pytest.mark.parametrize(
    ("name", "flops_per_s", "bytes_per_s"),
    [
        ("rocm_jax_attention", 1.307e15, 5.3e12),
        ("rocm_jax_fused_attention", 2.517e15, 8.2e12),
        ("nvidia_xla_2gpus", 11.34e12, 484e9),
    ],
)
def test_the_peaks_of_real_gpus(name, flops_per_s, bytes_per_s):
    found = peaks(spaces.real(name))
    assert found == (pytest.approx(flops_per_s, rel=1e-3), pytest.approx(bytes_per_s, rel=1e-2))


@pytest.mark.parametrize(
    ("device", "recorded", "expected"),
    [
        (("AMD", 9, 4), 2662, 5324),
        (("AMD", 9, 5), 4096, 8192),
        (("AMD", 9, 4), 5300, 5300),
        (("AMD", 9, 0), 1638, 1638),
        (("Nvidia", 9, 0), 3350, 3350),
    ],
)
def test_only_a_halved_bandwidth_is_doubled(device, recorded, expected):
    assert peaks(gpu_profile(*device, memory_bandwidth=recorded * 10**9))[1] == expected * 1e9


@pytest.mark.parametrize("device", [("Nvidia", 13, 0, None), ("AMD", 9, 0, "gfx906")])
def test_an_unknown_gpu_gets_no_peak_of_another(device):
    found = xf.read(gpu_profile(*device[:3], gpu_device_name=device[3])).roofline()
    assert rows(found, "peak_flops_per_s", "bound", "note") == [
        (None, None, "a peak of this core is unknown")
    ]


@pytest.mark.parametrize(
    ("device", "per_cycle"),
    [
        (
            ("Nvidia", 9, 0),
            {
                "f8e4m3fn_f8e5m2": 8192 * 0.924,
                "s8_bf16": 4096 * 0.924,
                "f32_f32": 2048 * 0.924,
                "f64_f64": 256,
            },
        ),
        (("Nvidia", 8, 0), {"f8e5m2_f8e5m2": 2048, "u8_s4": 4096, "s16_s16": 2048}),
        (("Nvidia", 10, 3), {"s8_s8": 512 * 0.934, "f8e4m3fn_f8e4m3fn": 16384 * 0.934}),
        (("Nvidia", 7, 0), {"f32_f32": 128}),
        (("AMD", 9, 5), {"f4e2m1fn_f4e2m1fn": 16384, "f4e2m1fn_f8e4m3fn": 8192}),
    ],
)
def test_a_product_counts_against_the_peak_of_its_wider_type(device, per_cycle):
    found = xf.read(gpu_profile(*device, [name.split("_") for name in per_cycle]))
    shares = {name: GEMM_RATE / (count * CYCLES_PER_S) for name, count in per_cycle.items()}
    assert lookup(found.roofline(), "name", "flops_share") == pytest.approx(shares)
    assert found.roofline("device")["flops_share"].item() == pytest.approx(sum(shares.values()) / len(shares))
    assert set(found.roofline(peak_flops_per_s=GEMM_RATE)["flops_share"].round(9)) == {1}


def test_a_fusion_takes_the_type_of_the_product_inside():
    text = """HloModule m
    inner { a = bf16[8,8] parameter(0)
      b = s8[8,8] convert(a)
      ROOT c = s32[8,8] dot(b, b), lhs_contracting_dims={1}, rhs_contracting_dims={0} }
    ENTRY e { x = bf16[8,8] parameter(0)
      ROOT it = s32[8,8] fusion(x), kind=kCustom, calls=inner }"""
    device = gpu(
        [event("k", 0, 9, hlo_op="it", program_id=1)], compute_cap_major=9, core_count=1, clock_rate=1
    )
    assert profile(device, programs({1: text})).roofline()["peak_flops_per_s"].item() == pytest.approx(
        8192e3 * 0.924
    )


@pytest.mark.parametrize("stated", [0.0, -1.0, float("nan"), float("inf")])
def test_a_peak_that_cannot_be_is_unknown(stated):
    ran = op("a", 0, 1000, meta={"flops": 500})
    device = tpu(ran, peak_teraflops_per_second=stated, peak_hbm_bw_gigabytes_per_second=stated)
    assert peaks(space(device)) == (None, None)


def test_an_idle_gpu_does_not_lend_its_peak_to_a_busy_one():
    def card(number, name, major, *kernels):
        stats = {"gpu_device_name": name, "compute_cap_major": major, "core_count": 1, "clock_rate": 1}
        return spaces.plane(f"/device:GPU:{number}", {"Stream #1": kernels}, **stats)

    found = profile(card(0, "display", 5), card(1, "H100", 9, event("k", 0, 9, hlo_op="a", flops=1)))
    assert found.runs["hardware"].item() == "H100"
    assert found.roofline()["peak_flops_per_s"].item() == pytest.approx(4096e3 * 0.924)


def test_each_host_counts_against_its_own_peaks():
    hosts = [
        space(tpu(op("a", 0, 1000, meta={"flops": 500}), peak_teraflops_per_second=peak))
        for peak in (1.0, 2.0)
    ]
    assert xf.read(hosts, as_run="r").roofline("host")["flops_share"].to_list() == pytest.approx([0.5, 0.25])


@pytest.mark.parametrize(
    ("name", "capability", "cores", "mhz", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), 132, 1980, 989.4),
        ("NVIDIA H100 PCIe", (9, 0), 114, 1755, 756),
        ("NVIDIA B200", (10, 0), 148, 1965, 2250),
        ("NVIDIA RTX A6000", (8, 6), 84, 1800, 154.8),
        ("NVIDIA GeForce RTX 3090", (8, 6), 82, 1695, 71),
        ("NVIDIA GeForce RTX 4090", (8, 9), 128, 2520, 165.2),
        ("NVIDIA GeForce RTX 5090", (12, 0), 170, 2407, 209.5),
    ],
)
def test_the_16_bit_peak_is_the_data_sheets(name, capability, cores, mhz, teraflops):
    stats = dict(zip(["compute_cap_major", "compute_cap_minor"], capability, strict=True))
    source = space(
        gpu(
            [event("k", 0, 9, hlo_op="a", flops=1)],
            gpu_device_name=name,
            core_count=cores,
            clock_rate=mhz * 1000,
            **stats,
        )
    )
    assert peaks(source)[0] == pytest.approx(teraflops * 1e12, rel=0.015)


@pytest.mark.parametrize(
    ("options", "per_cycle"),
    [
        ("", 1024),
        (", operand_precision={highest,highest}", 128),
        (", algorithm=dot_bf16_bf16_f32_x3", 2048 / 3),
        (", algorithm=dot_f32_f32_f32", 128),
    ],
)
def test_the_precision_of_a_product_chooses_its_peak(options, per_cycle):
    text = f"""HloModule m
    ENTRY e {{ x = f32[8,8] parameter(0)
      ROOT it = f32[8,8] dot(x, x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}{options} }}"""
    device = gpu(
        [event("k", 0, 9, hlo_op="it", program_id=1)], compute_cap_major=8, core_count=1, clock_rate=1
    )
    assert profile(device, programs({1: text})).roofline()["peak_flops_per_s"].item() == pytest.approx(
        per_cycle * 1e3
    )


def test_a_tpu_that_states_no_peaks_has_those_of_its_kind():
    device = tpu(op("a", 0, 1000, meta={"flops": 500}), device_type_string="TPU v5 Lite")
    assert peaks(space(device)) == (197e12, 0.82e12)


def test_real_kernels_have_their_costs_and_come_close_to_their_peaks():
    found = xf.read(h100("kernels"))
    metrics, shares = found.op_metrics("module"), lookup(found.roofline("module"), "module", "flops_share")
    for name, facts in json.loads((spaces.DATA / "h100" / "kernels.json").read_text()).items():
        ours = row(metrics, module=f"jit_{name}")
        for fact, column in (("flops", "flops"), ("bytes", "bytes_accessed")):
            assert fact not in facts or ours[column] == pytest.approx(5 * facts[fact], rel=0.02), name
        assert not name.startswith("matmul") or 0.7 < shares[f"jit_{name}"] < 1, name


def test_no_op_of_a_real_model_passes_its_peak():
    found = xf.example("h100_gpt")
    assert rows(found.roofline().filter(pl.col("peak_share") > 1.5), "name") == []
    assert "of a 16-bit peak of 989 TFLOP/s" in found.summary()
