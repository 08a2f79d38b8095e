import polars as pl
import pytest

import xprof_frames as xf
from tests.spaces import event, gpu, lookup, profile, real, rows, space, tpu
from xprof_frames.hlo.moved_data import from_text

HBM, VMEM, HOST, FLAG = "f32[8]{0}", "f32[8]{0:S(1)}", "f32[8]{0:T(8)S(5)}", "u32[]{:S(2)}"
LARGE, INDEX = "f32[64]{0:S(5)}", "s32[]"


@pytest.mark.parametrize(
    ("text", "direction", "size"),
    [
        (f"({HOST}, {HBM}, {FLAG}) copy-start({HBM} %a)", "to_host", 32),
        (f"({HBM}, {HOST}, {FLAG}) copy-start({HOST} %a)", "to_device", 32),
        (f"({HBM}, {HBM}, {FLAG}) copy-start({HBM} %a)", "on_device", 32),
        (f"{HBM} copy-done(({HBM}, {VMEM}, {FLAG}) %a)", "on_chip", 32),
        (f"{HOST} copy({HOST} %a)", "on_host", 32),
        (f"(({LARGE}), {HBM}, {FLAG}) async-start({LARGE} %a), calls=%c", "to_device", 32),
        (f"{HBM} async-done((({LARGE}), {HBM}, {FLAG}) %a)", "to_device", 32),
        (f"{LARGE} dynamic-update-slice({LARGE} %a, {HBM} %b, {INDEX} %i)", "to_host", 32),
        (
            f"(({LARGE}, {HBM}, {INDEX}), {LARGE}, {FLAG}) async-start({LARGE} %a, {HBM} %b, {INDEX} %i)",
            "to_host",
            32,
        ),
        (f"{LARGE} async-done((({LARGE}, {HBM}, {INDEX}), {LARGE}, {FLAG}) %a)", "to_host", 32),
        (f"{LARGE} fusion({LARGE} %a, {HBM} %b), kind=kLoop", "to_host", None),
        (f"{HBM} fusion({HOST} %a), kind=kLoop", "to_device", 32),
        (f"(({HBM}, {HBM}), token[]) infeed(token[] %a)", "to_device", 64),
        (f"token[] outfeed({HBM} %a, token[] %b)", "to_host", 32),
        (f"{HBM} custom-call({HBM} %a)", None, None),
        (f"({HBM}, {HOST}, {FLAG}) copy-start(%a)", None, None),
    ],
)
def test_what_the_text_of_a_copy_tells(text, direction, size):
    assert from_text(f"%op.1 = {text}") == (direction, size)


def _op(name, text, start, duration, category):
    meta = {"hlo_category": category, "program_id": 1, "symbol_id": len(name)}
    return event(f"%{name} = {text}", start, duration, display=name, meta=meta)


def _offloading():
    whole = f"({HOST}, {HBM}, {FLAG})"
    start = ("copy-start", f"{whole} copy-start({HBM} %a)")
    return tpu(
        _op(*start, 0, 1, "copy-start"),
        _op("add", f"{HBM} add({HBM} %a, {HBM} %a)", 1, 30, "add"),
        _op("copy-done", f"{HOST} copy-done({whole} %copy-start)", 31, 69, "copy-done"),
        _op(*start, 200, 1, "copy-start"),
    )


def test_a_start_without_its_done_has_a_size_but_no_rate():
    found = profile(_offloading())
    assert rows(found.transfers, "direction", "payload_bytes", "bytes_per_s") == [
        ("to_host", 32, 32e10),
        ("to_host", 32, None),
    ]
    columns = [
        "name",
        "payload_bytes",
        "occurrences",
        "time_ps",
        "exposed_time_ps",
        "total_bytes",
        "bytes_per_s",
    ]
    assert rows(found.copies(), *columns) == [("copy-start", 32, 2, 101, 71, 64, 32e10)]


def test_copies_add_up_over_hosts():
    found = xf.read([space(_offloading(), hostnames=[name]) for name in "ab"], as_run="job")
    assert rows(found.copies(), "occurrences", "total_bytes") == [(4, 128)]
    assert lookup(found.copies(by="host"), "host", "total_bytes") == {"a": 64, "b": 64}
    with pytest.raises(xf.UsageError, match="direction"):
        found.copies(by="way")


def test_a_gpu_records_each_size():
    kernels = {
        "MemcpyH2D": "to_device",
        "MemcpyD2H": "to_host",
        "MemcpyD2D": "on_device",
        "MemcpyP2P": "between_devices",
        "CopyDeviceToDevice": "device_to_device",
    }
    details = "kind_src:pinned kind_dst:device size:{} dest:0 async:1"
    events = [
        event(name, 100 * n, 10, correlation_id=n, memcpy_details=details.format(n))
        for n, name in enumerate([*kernels, "MemcpyH2D"], 1)
    ]
    found = profile(
        gpu([*events, event("Memset", 900, 10, memset_details="kind:device num_bytes:7 async:1")])
    )
    directions = [*kernels.values(), "to_device", "on_device"]
    assert rows(found.transfers, "direction", "payload_bytes") == [*zip(directions, range(1, 8), strict=True)]
    assert rows(found.copies().head(1), "name", "payload_bytes", "total_bytes", "bytes_per_s") == [
        ("MemcpyH2D", None, 7, 35e10)
    ]


def test_the_kernels_of_one_execution_add_up():
    op = {"hlo_op": "copy.1", "hlo_module": "m", "program_id": 1, "correlation_id": 1}
    fill = event("Memset", 10, 5, memset_details="num_bytes:10", **op)
    found = profile(gpu([fill, event("MemcpyD2D", 20, 5, memcpy_details="size:20", **op)]))
    assert rows(found.transfers, "direction", "payload_bytes") == [("on_device", 30)]


def test_real_offloading_goes_to_the_host_and_back():
    found = xf.read(real("tpu_v6e_4chips")).copies(by="direction").sort("direction")
    size = 4 * 5 * 1024 * 1024 * 256
    assert rows(found, "direction", "payload_bytes", "occurrences") == [
        ("to_device", size, 1200),
        ("to_host", size, 1200),
    ]


@pytest.mark.parametrize("name", ["nvidia_tf_2020", "rocm_jax_conv_older"])
def test_real_gpu_copies_have_the_recorded_bytes(name):
    found = xf.read(real(name))
    recorded = pl.col("memcpy_details").str.extract(r"size:(\d+)").cast(pl.Int64).sum()
    on_devices = found.events.filter(plane_kind="device")
    assert found.copies()["total_bytes"].sum() == on_devices.select(recorded).collect().item()
