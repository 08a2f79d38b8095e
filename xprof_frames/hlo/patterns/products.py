"""Matrix products that do too much, or that the device cannot run at its pace."""

from collections.abc import Iterator

from xprof_frames.hlo import waste
from xprof_frames.hlo.patterns.match import After, Match, Program, text
from xprof_frames.hlo.syntax import flow
from xprof_frames.hlo.syntax.module import Instruction

_GOOD_EFFICIENCY = 0.8  # of large, aligned products on an H100
_GPU_BYTES = 16  # the alignment that a GPU's fast kernels need
_TPU_LANES = 128  # the width of a TPU's tile, and a good multiple on a GPU too
NARROW = (
    "Cast weights and activations to bfloat16 where they are used, keep the f32 weights for the optimizer, "
    "and accumulate in 32 bits with preferred_element_type."
)


def _wasteful(
    program: Program, kind: str
) -> Iterator[tuple[Instruction, waste.Waste, dict[Instruction, After]]]:
    """Each product with this kind of waste, and the ops that multiply or that only make its factor."""
    for op, inside in program.products.items():
        if (wasted := waste.of_product(inside[0])) and wasted.kind == kind:
            makers = dict.fromkeys(map(flow.outermost, flow.path(wasted.factor)), After())
            yield inside[0], wasted, makers | {op: After(1 / wasted.size)}


def one_hot_matmul(program: Program) -> Iterator[Match]:
    """A lookup is done as a product with a one-hot matrix."""
    for product, wasted, ops in _wasteful(program, "one_hot"):
        seen = f"A product with a one-hot matrix only picks rows out of {wasted.size:,}"
        yield Match(
            product, seen, "Index the table instead, as in table[ids] or jnp.take(table, ids, axis=0).", ops
        )


def dense_ragged_dot(program: Program) -> Iterator[Match]:
    """`ragged_dot` runs as a dense product of every row with every group."""
    for product, wasted, ops in _wasteful(program, "ragged"):
        yield Match(
            product,
            f"ragged_dot runs dense over {wasted.size} groups, with {wasted.size} times the FLOPs that it "
            "needs",
            "Use a grouped kernel, such as Pallas's ragged dot or megablox gmm, or give each expert a fixed "
            "capacity and use a batched einsum.",
            ops,
        )


def misaligned_matmul(program: Program) -> Iterator[Match]:
    """A large dimension of a weight does not fit a GPU's fast kernels, or a TPU's tiles.

    Those of the data, such as an image's 197 patches, are seldom the user's to choose.
    """
    arguments = (each.shape for each in program.module.entry.instructions if each.opcode == "parameter")
    of_weights = {size for shape in arguments for each in shape.arrays if each.rank > 1 for size in each.dims}
    for op, (product, *_) in program.products.items():
        is_tiled = "T(" in op.shape.arrays[0].tiling if op.shape.arrays else False
        if "conv" in product.opcode + product.proto.custom_call_target and not is_tiled:
            continue
        arrays = [each.shape.arrays[0] for each in (product, *product.operands[:2]) if each.shape.arrays]
        matrices = {size for shape in arrays if sum(n > 1 for n in shape.dims) == 2 for size in shape.dims}
        for shape in (each for each in arrays if each.rank > 1):
            size = shape.dims[shape.layout[0] if shape.layout else -1]
            padded = -(-size // _TPU_LANES) * _TPU_LANES
            if size <= _TPU_LANES or size not in of_weights & matrices:
                continue
            if is_tiled and size % _TPU_LANES:
                seen = (
                    f"A product's dimension of {size:,} is padded to tiles of {_TPU_LANES}, in {text(shape)}"
                )
                advice = f"Choose {padded - _TPU_LANES:,}, or {padded:,}, which costs no more."
                yield Match(product, seen, advice, {op: After(size / padded)})
            elif not is_tiled and size * min(shape.element_bits, 16) % (8 * _GPU_BYTES):
                seen = f"A product has a dimension of {size:,}, which fast kernels cannot take"
                advice = f"Pad it to {padded:,}, and mask or slice off the extra part."
                yield Match(product, seen, advice, {op: After(1, _GOOD_EFFICIENCY)})


def wide_matmul(program: Program) -> Iterator[Match]:
    """A product that was compiled for a GPU multiplies in 32 bits."""
    for op, (product, *_) in program.products.items():
        is_on_gpu = "cublas" in op.proto.custom_call_target or b"__triton" in (
            program.module.backend_config(op) or b""
        )
        if is_on_gpu and program.model.matmul_type(op) in ("f32", "tf32"):
            seen = f"Matrix products multiply in 32 bits, as that which gives {text(product.shape.arrays[0])}"
            yield Match(product, seen, NARROW, {op: After(0.5)})
