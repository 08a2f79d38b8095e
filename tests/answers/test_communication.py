"""What an op is, how large it is, and where its transfer begins and ends."""

import polars as pl
import pytest

import xprof_frames as xf
from tests.spaces import event, gpu, lookup, needs_new_jax, op, profile, programs, real, rows, shared, tpu
from tools import synthetic_communication as forms
from tools.synthetic_communication import WHOLE_BYTES
from xprof_frames.hlo.syntax import replica_groups

US, MIB = 10**6, 2**20
PARTS = ["compute_ps", "exposed_collective_ps", "exposed_copy_ps", "offload_wait_ps"]
SIZES = ["kind", "payload_bytes", "group_size", "occurrences", "time_ps"]


def parts_in_us(found):
    return tuple(
        each / US
        for each in rows(found.overlap().filter(~pl.col("device").str.contains("Sparse")), *PARTS)[0]
    )


def spelled(text, category, start=0, duration=10):
    name = text.split()[0][1:]
    return event(
        text, start, duration, display=name, meta={"hlo_category": category, "program_id": 1, "symbol_id": 1}
    )


@pytest.mark.parametrize(
    ("space", "kind", "payload", "size"),
    [
        (forms.async_collective_fusion, "all-gather", WHOLE_BYTES, 4),
        (forms.gpu_collective_fusion, "all-reduce", WHOLE_BYTES, 4),
        (forms.collective_of_several_kernels, "ragged-all-to-all", WHOLE_BYTES, 4),
        (forms.across_slices, "all-reduce", WHOLE_BYTES, None),
        (
            lambda: forms.offload("reduce-scatter.4.cloned.1", "OFFLOAD_COLLECTIVE"),
            "reduce-scatter",
            WHOLE_BYTES,
            4,
        ),
        (lambda: forms.offload("reduce-scatter.4.cloned.1", updates=0), "reduce-scatter", WHOLE_BYTES, 4),
        (lambda: forms.offload("fusion.9.cloned.1", "OFFLOAD_COLLECTIVE", updates=5), "other", None, None),
    ],
)
def test_each_form_is_one_collective(space, kind, payload, size):
    found = xf.read(space())
    assert parts_in_us(found) == (60, 40, 0, 0)
    assert rows(found.collectives(), *SIZES) == [(kind, payload, size, 1, 100 * US)]


def test_an_async_update_of_host_memory_is_one_copy():
    found = xf.read(forms.to_host_memory())
    assert parts_in_us(found) == (60, 0, 40, 0)
    assert rows(found.transfers, "kind", "duration_ps") == [("copy", 100 * US)]


def test_a_store_remembers_what_an_op_wraps(tmp_path):
    (tmp_path / "host.xplane.pb").write_bytes(forms.gpu_collective_fusion())
    xf.convert(tmp_path / "host.xplane.pb", tmp_path / "store")
    times = lookup(xf.scan(tmp_path / "store").op_metrics("activity"), "activity", "self_time_ps")
    assert times == {"collective": 100 * US, "compute": 60 * US}


@pytest.mark.parametrize(
    ("text", "category", "activity"),
    [
        ("%psum.1 = f32[8] all-reduce(f32[8] %x), to_apply=%add", "unknown", "collective"),
        ("%all-reduce.1.fusion = f32[8] fusion(f32[8] %all-reduce.1), kind=kLoop", "loop fusion", "compute"),
        ("%all_gather.3 = f32[8] copy(f32[8] %x)", "data formatting", "compute"),
        ("%all_gather_matmul.1 = f32[8] custom-call(f32[8] %x)", "custom-call", "compute"),
        ("%copy.1 = f32[8]{0:S(5)} copy(f32[8]{0} %x)", "data formatting", "copy"),
        ("%copy.1 = f32[8]{0:S(1)} copy(f32[8]{0} %x)", "data formatting", "compute"),
        ("%f.1 = f32[2]{0} fusion(f32[8]{0:S(5)} %x), kind=kLoop", "loop fusion", "copy"),
        ("%while.1 = (f32[8]{0:S(5)}) while((f32[8]{0:S(5)}) %x)", "while", "compute"),
        (
            '%s = (f32[8]{0:S(5)}) async-start(f32[8] %x), async_execution_thread="host"',
            "async-start",
            "compute",
        ),
        ("%dynamic-update-slice-start.1 = (f32[8]) async-start(f32[8] %x)", "async-start", "copy"),
        ("%send.1 = (f32[8]) send(f32[8] %x, token[] %t), is_host_transfer=true", "host send", "copy"),
        ("%send.1 = (f32[8]) send(f32[8] %x, token[] %t), channel_id=1", "send", "collective"),
    ],
)
def test_activity_comes_from_what_an_op_is(text, category, activity):
    assert rows(profile(tpu(spelled(text, category))).ops, "activity") == [(activity,)]


@pytest.mark.parametrize(
    ("kernel", "activity"),
    [
        ("ncclDevKernel_AllGather_RING", "collective"),
        ("all_reduce_1", "collective"),
        ("reduce_scatter_fusion", "compute"),
    ],
)
def test_a_bare_kernel_has_only_its_name(kernel, activity):
    assert rows(profile(gpu([event(kernel, 0, 5)])).ops, "activity") == [(activity,)]


@pytest.mark.parametrize(
    ("root", "expected"),
    [
        ("f32[8,8] negate(r)", [("all-reduce", 256, 2)]),
        ("f32[8,8] dot(r, r), lhs_contracting_dims={1}, rhs_contracting_dims={0}", []),
    ],
)
def test_a_tpu_fusion_is_the_collective_inside_it_unless_a_matmul_hides_that(root, expected):
    text = f"""HloModule m
    add {{ a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT s = f32[] add(a, b) }}
    inner {{ p = f32[8,8] parameter(0)
      r = f32[8,8] all-reduce(p), replica_groups={{{{0,1}}}}, to_apply=add\n ROOT t = {root} }}
    ENTRY e {{ x = f32[8,8] parameter(0)\n ROOT fusion.3 = f32[8,8] fusion(x), kind=kCustom, calls=inner }}"""
    found = profile(tpu(op("fusion.3", 0, 10, "custom fusion")), programs({1: text}))
    assert rows(found.collectives(), *SIZES[:3]) == expected


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ("s4[1024]{0:T(1024)(128)(8,1)E(4)}", 512),
        ("f4e2m1fn[64]{0:E(4)}", 32),
        ("s4[64]{0}", 64),
        ("f32[<=8]", 32),
    ],
)
def test_sizes_honour_packed_types(shape, size):
    text = f"%a = {shape} all-to-all({shape} %x), control-predecessors={{%y}}"
    assert rows(profile(tpu(spelled(text, "all-to-all"))).collectives(), "payload_bytes") == [(size,)]


GROUPS = [
    ("{{0,1},{2,3}}", [[0, 1], [2, 3]], "2x2"),
    ("[2,3]<=[6]", [[0, 1, 2], [3, 4, 5]], "2x3"),
    ("[4,2]<=[2,4]T(1,0)", [[0, 4], [1, 5], [2, 6], [3, 7]], "4x2 stride 4"),
    ("mesh['x'=2,'y'=3] {'y'}", [[0, 1, 2], [3, 4, 5]], "2x3"),
    ("mesh['x'=2,'y'=3] {'x'}", [[0, 3], [1, 4], [2, 5]], "3x2 stride 3"),
    ("mesh['x'=2,'y'=2,'z'=2] {'x','z'}", [[0, 1, 4, 5], [2, 3, 6, 7]], "2x4 stride 1,3"),
    ("mesh['x'=8] {'x':(2)2}", [[0, 2], [1, 3], [4, 6], [5, 7]], "4x2 stride 2"),
    ("mesh['x'=2,'y'=2], device_ids=(0,3,1,2) {'y'}", [[0, 3], [1, 2]], "2x2 stride 1,3"),
    ("mesh['x'=2,'y'=3], device_ids=([3,2]T(1,0)) {'y'}", [[0, 2, 4], [1, 3, 5]], "2x3 stride 2"),
]


@pytest.mark.parametrize("is_tpu", [True, False], ids=["from the text", "from the proto"])
@pytest.mark.parametrize(("spelling", "members", "shape"), GROUPS)
@needs_new_jax
def test_every_spelling_of_groups(spelling, members, shape, is_tpu):
    found = xf.read(forms.Loop(members, spelling, steps=1, is_tpu=is_tpu).profiles()).transfers
    labels = {each: "{" + ",".join(map(str, group)) + "}" for group in members for each in group}
    assert rows(found, "group", "group_size", "group_shape") == [
        (labels[each], len(members[0]), shape) for each in sorted(labels)
    ]


@pytest.mark.parametrize(
    "spelling",
    [
        "[2,2]<=[5]",
        "[1,2]<=[2]T(3)",
        "[1,99999999999]<=[99999999999]",
        "{{0,1},{1,2}}",
        "mesh['x'=2] {'y'}",
        "mesh['x'=2] {'x':(4)2}",
        "mesh['x'=0] {'x'}",
    ],
)
def test_groups_that_make_no_sense_are_unknown(spelling):
    assert replica_groups.parse(spelling) is None


def test_one_replica_stands_for_all_of_its_partitions():
    text = "%a = f32[8] all-reduce(f32[8] %x), channel_id=1, replica_groups={{0}}, to_apply=%add"
    assert rows(profile(tpu(spelled(text, "all-reduce"))).transfers, "group", "group_size") == [("all", None)]


@pytest.mark.parametrize(
    ("case", "parts", "collective"),
    [
        ("async_collective_fusion", (60, 40), ("all-gather", 2 * MIB, 4, 1, 100 * US)),
        ("gpu_collective_fusion", (60, 40), ("all-reduce", 4 * MIB, 4, 1, 40 * US)),
        ("megascale_recv_done", (60, 40), ("all-reduce", 32, None, 1, 100 * US)),
        ("sparsecore_collective_with_update", (60, 40), ("reduce-scatter", 4 * MIB, 4, 1, 100 * US)),
        ("mesh_replica_groups", (0, 100), ("all-reduce", 4 * MIB, 4, 1, 100 * US)),
        ("ragged_all_to_all_kernels", (0, 100), ("ragged-all-to-all", 4 * MIB, 4, 1, 100 * US)),
    ],
)
def test_the_public_cases(case, parts, collective):
    found = xf.read(shared(f"cases/{case}"))
    assert parts_in_us(found) == (*parts, 0, 0)
    rate = pytest.approx(collective[1] / collective[-1] * 1e12)
    assert rows(found.collectives(), *SIZES, "algorithm_bytes_per_s") == [(*collective, rate)]
    assert found.offloads()["tensorcore_wait_ps"].to_list() == ([38 * US] if "sparsecore" in case else [])


def test_a_quarter_of_a_real_tpu_training_job_is_collective():
    found = xf.read(shared("traces/tpu_training_ops.xplane.pb.gz"))
    assert lookup(found.op_metrics("activity"), "activity", "share")["collective"] == pytest.approx(
        0.266, abs=5e-4
    )
    fused = found.collectives().filter(pl.col("name").str.starts_with("async-collective"))
    assert rows(fused, "kind", "group_size", "occurrences") == [("all-gather", 4, 1)] * 14


def test_real_tpus_are_placed_in_their_groups_by_the_ids_that_they_record():
    found = xf.read(real("tpu_v6e_4chips")).transfers.filter(activity="collective")
    assert set(rows(found, "device", "group", "wait_note")) == {
        (f"TPU:{n}", f"{{{n},{n + 4}}}", "not all members were traced") for n in range(4)
    }
