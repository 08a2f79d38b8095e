"""Allocators and their peaks, against planted ones and XProf."""

import polars as pl
import pytest

import xprof_frames as xf
from tests import oracle, spaces
from tests.spaces import event, every_profile, ignore_warnings, lookup, profile, rows, threads
from tools.synthetic_costs import OP_PS, tpu_profile
from xprof_frames.backends.base.hardware import hardware

pytestmark = ignore_warnings


def peaks(found):
    return lookup(found.memory().filter("is_peak"), "allocator", "peak_bytes")


def assert_peaks_are_xprofs(source):
    ours = {name.removeprefix("TPU:"): size for name, size in peaks(xf.read(source)).items()}
    assert ours == oracle.memory_peaks(source)


def test_the_peak_includes_what_is_reserved():
    found = xf.read(tpu_profile()).memory().filter("is_peak")
    assert rows(found, "allocator", "start_ps", "bytes_allocated", "bytes_in_use", "peak_bytes") == [
        ("TPU:0", 2 * OP_PS, 3e9, 23e9, 23e9),
        ("TPU:1", 2 * OP_PS, 4e9, 24e9, 24e9),
    ]
    assert_peaks_are_xprofs(tpu_profile())


@every_profile
def test_each_peak_is_xprofs(path):
    assert_peaks_are_xprofs(path)


def test_the_peak_of_a_real_tpu():
    assert peaks(xf.read(spaces.real("tpu_v6e_torchxla"))) == {"TPU:0": pytest.approx(32.90e9, abs=5e6)}


def test_devices_that_share_an_allocators_name_stay_apart():
    changes = [("HBM", 0, 5), ("HBM", 1, 7), ("pinned", 0, 2)]
    found = profile(
        threads(
            [
                event(
                    "MemoryAllocation",
                    10 * n,
                    1,
                    allocator_name=name,
                    device_ordinal=device,
                    bytes_allocated=size,
                )
                for n, (name, device, size) in enumerate(changes)
            ]
        )
    )
    assert peaks(found) == {"HBM TPU:0": 5, "HBM TPU:1": 7, "pinned": 2}
    assert peaks(found.filter("end_ps < 5")) == {"HBM TPU:0": 5}


def changes(*listed, **stats):
    """From each change's address and size, which is negative for a deallocation."""
    events, used = [], 0
    for number, (address, size) in enumerate(listed):
        used += size
        sizes = {"allocation_bytes": abs(size), "bytes_allocated": used, "bytes_available": 100 - used}
        name = "MemoryAllocation" if size > 0 else "MemoryDeallocation"
        events.append(event(name, 10 * number, 1, **sizes, **stats, **({"addr": address} if address else {})))
    return threads(events)


def test_what_is_live_at_the_peak():
    listed = [(1, 5), (2, 7), (1, -5), (1, 20), (None, 3), (3, 50), (2, -7), (3, -50), (4, 1)]
    found = profile(changes(*listed, allocator_name="a", tf_op="net/MatMul", shape="(null)"))
    live = [False, True, False, True, None, True, False, False, False]
    assert found.memory()["is_live_at_peak"].to_list() == live
    peak = found.memory().filter("is_peak")
    assert rows(peak, "address", "framework_op", "shape", "capacity_bytes", "capacity_share") == [
        (3, "net/MatMul", None, 100, 0.8)
    ]
    allocations = found.filter(name="MemoryAllocation").memory()
    assert allocations.filter("is_live_at_peak")["change_bytes"].to_list() == [7, 20, 50]


def allocators(path):
    return oracle._tool(path, "memory_profile").get("memoryProfilePerAllocator", {})


@every_profile
def test_each_capacity_is_xprofs(path):
    ours = lookup(xf.read(path).memory().filter("is_peak"), "allocator", "capacity_bytes")
    assert {name.removeprefix("TPU:"): size for name, size in ours.items()} == {
        name: int(each["profileSummary"]["memoryCapacity"]) for name, each in allocators(path).items()
    }


@pytest.mark.parametrize(
    "name",
    [
        "nvidia_xla_2gpus",
        "rocm_jax_conv_8gpus",
        "rocm_jax_fused_attention",
        "tpu_v6e_4chips",
        "tpu_v6e_torchxla",
    ],
)
def test_live_allocations_are_xprofs(name, tmp_path):
    found = xf.read(spaces.real(name))
    memory = found.memory()
    # Of equal peaks XProf takes the last, so its copy ends at the first.
    later = memory.filter(pl.col("is_peak").cum_sum().over("allocator") > 0, ~pl.col("is_peak"))
    [cut] = found.filter(~pl.col("event_id").is_in(later["event_id"].to_list())).write_xspace(tmp_path)
    theirs = [
        (allocator, int(of["memoryProfileSnapshots"][index]["activityMetadata"]["allocationBytes"]))
        for allocator, of in allocators(cut).items()
        for each in of["activeAllocations"]
        if (index := int(each["snapshotIndex"])) >= 0
        for _ in range(int(each["numOccurrences"]))
    ]
    ours = rows(
        memory.filter("is_live_at_peak"), pl.col("allocator").str.strip_prefix("TPU:"), "change_bytes"
    )
    assert theirs and sorted(ours) == sorted(theirs)


@pytest.mark.parametrize(
    "name", ["nvidia_tf_2020", "nvidia_tf_cupti_failed", "rocm_jax_attention", "rocm_jax_conv_older"]
)
def test_live_allocations_add_up_to_the_allocators_own_count(name):
    """On these XProf lists some allocations that were freed, and leaves out some that were not."""
    for own in xf.read(spaces.real(name)).memory().partition_by("allocator"):
        own = own.head(own["is_peak"].arg_max() + 1)
        before = own["bytes_allocated"][0] - own["change_bytes"][0]
        older_freed = own.filter(pl.col("address").is_first_distinct(), pl.col("change_bytes") < 0)
        live = own.filter("is_live_at_peak")
        assert (
            before + older_freed["change_bytes"].sum() + live["change_bytes"].sum()
            == own["bytes_allocated"][-1]
        )


def test_the_size_of_a_devices_memory():
    def size(*planes):
        [shard] = profile(*planes)._shards
        return hardware(shard)["memory_bytes"].item()

    kernel, op = [event("k", 0, 1)], spaces.op("a", 0, 1)
    assert size(spaces.gpu(kernel, memory_size=4096), changes((1, 5), allocator_name="GPU_0_bfc")) == 4096
    assert size(spaces.tpu(op, device_type_string="TPU v5 Lite")) == 16 * 2**30
    assert size(spaces.tpu(op, device_type_string="TPU v4 Lite")) == 8 * 2**30
    assert size(spaces.tpu(op, device_type_string="TPU v7x")) == 192 * 2**30 // 2
    assert size(spaces.tpu(op, device_type_string="TPU v99"), changes((1, 5), index_on_host=0)) == 100
    assert size(spaces.gpu(kernel), changes((1, 5), allocator_name="xla_gpu_host_bfc")) is None
    assert size(changes((1, 5), allocator_name="a")) is None
