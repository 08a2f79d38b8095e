"""Phases, layers, types and families: on names as frameworks write them, and on programs run live."""

import gzip
import json

import jax
import jax.numpy as jnp
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import xprof_frames as xf
from tests import spaces
from tests.spaces import event, gpu, needs_new_jax, op, profile, rows, shared, space, threads, tpu

BACK = "jit(f)/transpose(jvp(net))"
NAMES = [
    ("jit(f)/jit(main)/jvp(net)/while/body/closed_call/mlp/dot_general[a=(1,)]:", "forward", "net/mlp"),
    (f"{BACK}/while/body/checkpoint/mlp/transpose:", "backward", "net/mlp"),
    (f"{BACK}/while/body/checkpoint/rematted_computation/mlp/mul:", "recompute", "net/mlp"),
    (f"{BACK}/mlp/jvp(net)/mlp/checkpoint/up/mul:", "backward", "net/mlp/up"),
    (f"{BACK}/jit(g)/a/b/a/b/checkpoint/rematted_computation/mul:", "recompute", "net/a/b"),
    (
        f"{BACK}/checkpoint/rematted_computation/a/vmap(splash_mha_dq_block=8)/pallas_call:",
        "backward",
        "net/a",
    ),
    (f"{BACK}/checkpoint/rematted_computation/a/splash_mha_fwd_bwd=0/pallas_call:", "recompute", "net/a"),
    (f"{BACK}/checkpoint/(rematted_computation/a/psum:b/psum):", "backward", "net"),
    ("jit(f)/jvp(net)/a/mul;transpose(jvp(net))/b/add:", "forward", "net/a"),
    (
        "pjit(f)/jvp(vmap(net/a(1)))/jit(shmap_body)/cond/branch_1_fun/body/ab,b->a/dot:",
        "forward",
        "net/a(1)/body",
    ),
    ("jit(f)/jvp(net)/transpose/transpose:", "forward", "net/transpose"),
    ("jit(f)/transpose(jvp())/jit(relu)/max:", "backward", None),
    ("jit(f)/optimizer/mul:", "other", "optimizer"),
    ("state.params['a/b']:", "other", None),
    ("", "other", None),
    ("replica_1/net/dense_1/MatMul:MatMul", "forward", "net/dense_1"),
    ("net/dense_1/BiasAdd/ReadVariableOp:ReadVariableOp", "forward", "net/dense_1"),
    ("gradient_tape/net/dense_1/BiasAdd/BiasAddGrad:BiasAddGrad", "backward", "net/dense_1"),
    ("training/gradients/net/Tanh_grad/TanhGrad:TanhGrad", "backward", "training/net"),
    ("net/while/body/_1/cell/Tanh:Tanh", "forward", "net/cell"),
    ("cond_1/then/_9/cond_1/Adam/update/ResourceApplyAdam:ResourceApplyAdam", "other", "Adam/update"),
    ("IteratorGetNext:IteratorGetNext", "other", None),
]


def one_by_one(*ops):
    """TPU ops of 10 ps each, from their name, category, framework op and shape."""
    return tpu(
        *(
            op(
                name,
                10 * n,
                10,
                category=category,
                meta={"tf_op": origin, "shape_with_layout": shape, "flops": 8, "bytes_accessed": 4},
            )
            for n, (name, category, origin, shape) in enumerate(ops)
        )
    )


def test_phase_and_layer():
    found = profile(one_by_one(*((f"op.{n}", "fusion", each[0], "") for n, each in enumerate(NAMES))))
    assert rows(found.ops, "phase", "layer") == [each[1:] for each in NAMES]


def test_tensorflow_without_xla():
    kernels = [event("void k<float>()", n, 1, tf_op=f"net/dense_{n}/MatMul:MatMul") for n in (1, 2)]
    found = profile(
        gpu([*kernels, event("void ns::scale<8>(int)", 3, 1)]),
        threads([event("launch", 0, 1, tf_op="gradient_tape/net/conv/Conv2D/Conv2DBackpropInput")]),
    )
    assert rows(found.ops, "phase", "layer", "family", "dtype") == [
        ("forward", "net/dense_1", "MatMul net/dense_*", None),
        ("forward", "net/dense_2", "MatMul net/dense_*", None),
        ("other", None, "ns::scale", None),
        ("backward", "net/conv", "Conv2DBackpropInput net/conv", None),
    ]


def test_dtype_is_that_of_the_largest_result():
    shapes = {
        "f8e4m3fn[4]{0:T(128)}": "f8e4m3fn",
        "(f32[16,9]{1,0}, bf16[8,8,8]{2,1,0})": "bf16",
        "(f16[8,8]{1,0}, s8[4194304]{0})": "f16",
        "s8[64]{0}": "s8",
        "pred[]": "pred",
        "()": None,
    }
    found = profile(one_by_one(*((f"op.{n}", "fusion", "", shape) for n, shape in enumerate(shapes))))
    assert found.ops.collect()["dtype"].to_list() == list(shapes.values())
    printed = event("%a = (f32[]{:T(1)}, bf16[2]{0:T(8,128)}) fusion(s32[99]{0} %b)", 0, 1, display="a")
    assert rows(profile(tpu(printed)).ops, "dtype") == [("bf16",)]


def model(number=0):
    loop, product, kernel = "loop fusion", "convolution fusion", "custom-call"
    return one_by_one(
        (f"attend_128-.{number + 1}", kernel, "jit(f)/jvp(net)/block_0/pallas_call:", "bf16[8]"),
        (f"attend_128-.{number + 2}.clone", kernel, "jit(f)/jvp(net)/block_1/pallas_call:", "bf16[8]"),
        (f"attend_256.{number + 3}", kernel, "", "bf16[8]"),
        (f"fusion.{number + 4}", product, "jit(f)/jvp(net)/block_0/mlp/dot_general:", f"bf16[{number + 1}]"),
        (f"fusion.{number + 5}.remat2", product, f"{BACK}/block_1/mlp/dot_general:", "bf16[8]"),
        (f"fusion.{number + 6}", loop, "jit(f)/sub:", "f32[8]{0}"),
        (f"fusion.{number + 7}", loop, "", "f32[8]{0}"),
        (f"fusion.{number + 8}", loop, "", "f32[9]{0}"),
    )


@pytest.mark.parametrize("number", [0, 70])
def test_families_unite_what_is_alike_and_outlast_a_recompile(number):
    assert dict(rows(profile(model(number)).op_metrics("family"), "family", "occurrences")) == {
        "attend_128": 2,
        "attend_256": 1,
        "convolution fusion block_*/mlp/dot_general": 2,
        "loop fusion sub f32[8]": 1,
        "loop fusion f32[8]": 1,
        "loop fusion f32[9]": 1,
    }


@pytest.mark.parametrize(
    ("by", "value", "time_ps"),
    [
        ("phase", "forward", 30),
        ("layer", "net/block_0", 10),
        ("dtype", "f32", 30),
        ("family", "attend_128", 20),
    ],
)
def test_each_works_in_every_answer_and_on_a_store(by, value, time_ps, tmp_path):
    (tmp_path / "a.xplane.pb").write_bytes(space(model()))
    xf.convert(tmp_path / "a.xplane.pb", tmp_path / "store")
    read, stored = xf.read(tmp_path / "a.xplane.pb"), xf.scan(tmp_path / "store")
    assert_frame_equal(read.op_metrics(by), stored.op_metrics(by))
    assert (value, time_ps) in rows(stored.op_metrics(by), by, "self_time_ps")
    assert (value, time_ps) in rows(stored.roofline(by), by, "self_time_ps")
    assert (value, time_ps) in rows(stored.trend(by=by), "name", "value")
    assert stored.filter(**{by: value}).op_metrics()["self_time_ps"].sum() == time_ps
    assert (value, "matched") in rows(xf.diff(stored, profile(model(70)), by), "name", "status")


def test_depth_cuts_layers():
    found = profile(model())
    assert rows(found.op_metrics("layer", depth=1), "layer", "self_time_ps") == [("net", 40), (None, 40)]
    assert set(xf.diff(found, found, "layer", depth=1)["name"]) == {"net", "(none)"}


def test_a_trend_keeps_groups_with_a_null_apart():
    assert ("other:(none)", 40) in rows(profile(model()).trend(by=["phase", "layer"]), "name", "value")


def test_the_icicle_nests_layers_in_phases_and_else_families_in_categories():
    def boxes(found):
        chart = xf.plot.icicle(found.op_metrics(["phase", "layer", "category", "family"])).to_dict()
        return {row["scope"] for data in chart["datasets"].values() for row in data}

    assert {"backward/net/block_1/mlp", "other/(no layer)/attend_256"} <= boxes(profile(model()))
    assert boxes(profile(one_by_one(("copy.1", "data formatting", "", "f32[2]")))) == {
        "data formatting",
        "data formatting/copy f32[2]",
    }


@jax.custom_vjp
def gate(x):
    return jnp.sin(x)


gate.defvjp(lambda x: (gate(x), x), lambda x, gradient: (gradient * jnp.cos(x),))


@needs_new_jax
def test_a_live_program_with_known_products(tmp_path):
    """Each layer has one product forward and two backward, and a checkpointed one has it once more."""

    def dense(name):
        return jax.named_call(lambda x, w: gate(x @ w), name=name)

    block = jax.named_call(jax.checkpoint(dense("up")), name="block")
    whole = jax.sharding.PartitionSpec()
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("i",))
    sharded = jax.shard_map(dense("head"), mesh=mesh, in_specs=whole, out_specs=whole)

    def net(x, first, stack, last):
        x, _ = jax.lax.scan(lambda x, w: (block(x, w), None), jax.jit(dense("stem"))(x, first), stack)
        return sharded(x, last).sum()

    step = jax.jit(jax.value_and_grad(jax.named_call(net, name="net"), argnums=(0, 1, 2, 3)))
    square = jnp.ones((128, 128))
    arguments = square, square, jnp.ones((3, 128, 128)), square
    jax.block_until_ready(step(*arguments))
    with jax.profiler.trace(tmp_path):
        for _ in range(2):
            jax.block_until_ready(step(*arguments))
    found, product = xf.read(tmp_path), 2 * 128**3
    products = found.ops.filter(pl.col("flops") >= product).group_by("layer", "phase", "iteration").len()
    per_step = {"forward": 1, "backward": 2, "recompute": 1}
    assert set(products.collect().rows()) == {
        *(
            (f"net/{name}", phase, None, 2 * per_step[phase])
            for name in ("stem", "head")
            for phase in ("forward", "backward")
        ),
        *(("net/block/up", phase, turn, 2 * count) for phase, count in per_step.items() for turn in range(3)),
    }
    # A profile also has the HLO of other programs that are alive in the process.
    ran = found.hlo.join(found.ops, on="program_id", how="semi")
    assert set(rows(ran.filter(opcode="dot"), "layer", "phase")) == set(rows(products, "layer", "phase"))


def test_real_training_has_its_layers_in_all_phases():
    found = xf.read(shared("traces/tpu_training_ops.xplane.pb.gz")).ops.collect()
    up = found.filter(layer="Transformer/decoder/layers/mlp/wi_0")
    assert set(up["phase"]) == {"forward", "backward", "recompute"}
    kernels = found.filter(pl.col("name").str.contains("splash_mha"), category="custom-call")
    assert set(kernels.select(pl.col("name").str.extract("mha_([a-z]+)"), "phase").rows()) == {
        ("fwd", "forward"),
        ("fwd", "recompute"),
        ("dq", "backward"),
        ("dkv", "backward"),
    }
    assert kernels["layer"].n_unique() == 1


def test_a_real_attention_kernel_is_one_family():
    trace = json.loads(gzip.decompress(shared("traces/tpu_vllm_2chips.trace.json.gz").read_bytes()))
    events = {
        each["name"]: each["args"] for each in trace["traceEvents"] if "hlo_category" in each.get("args", {})
    }
    found = profile(
        one_by_one(*((name, of["hlo_category"], of.get("tf_op", ""), "") for name, of in events.items()))
    )
    attention = found.ops.filter(pl.col("name").str.starts_with("RPA")).group_by("family").len()
    assert attention.collect().rows() == [("RPA-bq_32-bkvp_32-p_128", 64)]


def test_jaxs_own_calls_are_no_layers():
    layers = xf.read(spaces.h100("lm_counters")).op_metrics("layer")["layer"].drop_nulls()
    assert set(layers) == {"embed", "attention", "mlp", "head", "optimizer"}
