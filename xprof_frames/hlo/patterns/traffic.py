"""Large arrays that go through memory when they need not."""

from collections.abc import Iterator

from xprof_frames.hlo import products
from xprof_frames.hlo.patterns.match import After, Match, Program, text
from xprof_frames.hlo.syntax import flow
from xprof_frames.hlo.syntax.module import Instruction
from xprof_frames.support.units import bytes_text

_FUSED_EFFICIENCY = 0.5  # of cuDNN's attention on an H100, counted by the FLOPs of the dense products
_SCATTER_EFFICIENCY = 0.1  # of the bandwidth. One whose indices do not collide reaches more.
_LEAST_PASSES = 3
_CACHE_BYTES = 50 * 10**6  # An H100 keeps a smaller array in its cache.
_SLICING = ("dynamic-slice", "dynamic-update-slice")
_PLAIN = flow.MOVES | {"fusion", "parameter", "constant", "tuple", "broadcast"}


def _results(program: Program) -> Iterator[tuple[Instruction, list[Instruction]]]:
    """Each product whose result is no smaller than its factors, with the ops that share that result."""
    covered = set[Instruction]()
    for op, (product, *_) in program.products.items():
        count = product.shape.arrays[0].element_count
        if op not in covered and all(count >= each.shape.element_count for each in product.operands[:2]):
            ops = program.sharing(op)
            covered.update(
                each
                for each in ops
                if program.products.get(each, [op])[0].shape.arrays[0].element_count == count
            )
            yield product, ops


def _has_softmax(ops: list[Instruction]) -> bool:
    sums = (
        each for op in ops for each in flow.within(op) if each.opcode.startswith("reduce") and each.operands
    )
    return any(flow.source(each.operands[0]).opcode == "exponential" for each in sums)


def _are_scores(product: Instruction) -> bool:
    """Whether it gives a matrix for each head or example, or a square one. Logits are neither."""
    shape, (left, right) = product.shape.arrays[0], product.operands[:2]
    return shape.rank > 1 and (min(left.shape.rank, right.shape.rank) > 2 or shape.dims[-1] == shape.dims[-2])


def unfused_attention(program: Program) -> Iterator[Match]:
    """Attention writes its scores to memory, and reads them back for the softmax."""
    groups = [(product, ops) for product, ops in _results(program) if _are_scores(product) and len(ops) > 1]
    # In a loop over layers, the backward pass has the scores too, and no softmax.
    sizes = {product.shape.arrays[0].element_count: product for product, ops in groups if _has_softmax(ops)}
    for product, ops in groups:
        if first := sizes.get(count := product.shape.arrays[0].element_count):
            shape = first.shape.arrays[0]
            rows, columns = shape.dims[-2:]
            yield Match(
                first,
                f"Attention scores of {rows} by {columns} go through memory, as {text(shape)}",
                "Use a fused kernel: jax.nn.dot_product_attention(..., implementation='cudnn') on a GPU, "
                "with 16-bit inputs, or Pallas's splash attention on a TPU.",
                {op: After(1, _FUSED_EFFICIENCY) if op in program.products else After() for op in ops},
                count,
            )


def large_intermediate(program: Program) -> Iterator[Match]:
    """A product's result is far larger than its factors, and passes through memory several times."""
    for product, ops in _results(program):
        shape, passes = product.shape.arrays[0], [op for op in ops if op not in program.products]
        is_large = shape.element_count > 2 * sum(each.shape.element_count for each in product.operands[:2])
        if not is_large or len(passes) < _LEAST_PASSES:
            continue
        size = bytes_text(shape.size_bytes or 0)
        seen = f"{text(shape)}, of {size}, passes through memory in {len(passes)} ops besides its products"
        if _has_softmax(passes):
            advice = (
                "Use a fused cross entropy, which gains it all. Or take the loss as logsumexp less the "
                "picked logit, a few rows at a time, so that no log-probabilities are kept."
            )
            yield Match(product, seen, advice, dict.fromkeys(passes, After()), shape.element_count)
        elif shape.element_bits > 16 and (shape.size_bytes or 0) > _CACHE_BYTES:
            yield Match(product, seen, "Keep it in bfloat16.", dict.fromkeys(passes, After(0.5)))


def _is_work(instruction: Instruction) -> bool:
    return products.is_product(instruction) or instruction.opcode.startswith(("reduce", "gather", "scatter"))


def _stacked(op: Instruction, trips: int | None) -> Instruction | None:
    """The array with a slice per turn that an op only reads a slice of, or writes one to."""
    members = flow.within(op)
    # A loop also stacks cheap functions of its values for the backward pass, which could fuse them.
    stores = flow.source(op).opcode == _SLICING[1]
    if any(
        _is_work(each) if stores else each.shape.rank and each.opcode not in _PLAIN | {*_SLICING}
        for each in members
    ):
        return None
    for each in (each for each in members if each.opcode in _SLICING and len(each.operands) > 1):
        whole = each.operands[0].shape
        part = each.shape if each.opcode == _SLICING[0] else each.operands[1].shape
        if part.dims[:1] == (1,) and whole.dims[0] == (trips or whole.dims[0]) and "S(5)" not in whole.tiling:
            return each.operands[0]
    return None


def loop_copies(program: Program) -> Iterator[Match]:
    """A loop copies slices into and out of the arrays that it stacks."""
    for loop in dict.fromkeys(filter(None, program.bodies.values())):
        inside = (op for op in program.ops if program.bodies[op.computation] is loop)
        trips = program.module.trip_count(loop)
        stacks = {op: stack.shape for op in inside if (stack := _stacked(op, trips))}
        if stacks:
            largest = max(stacks.values(), key=lambda each: each.size_bytes or 0)
            sizes = {each.dims for each in stacks.values()}
            # The stacks are filled with zeros, or copied, before the loop.
            fills = [
                op
                for op in loop.computation.instructions
                if op.shape.arrays and op.shape.arrays[0].dims in sizes
                if all(each.opcode in _PLAIN - {"convert"} for each in flow.within(op))
            ]
            yield Match(
                loop,
                f"A loop copies slices of what it stacks, such as {text(largest)}",
                "Unroll it with scan(..., unroll=True) or a Python loop, or wrap its body in "
                "jax.checkpoint so that it stacks less.",
                dict.fromkeys([*stacks, *fills], After()),
            )


def slow_scatter(program: Program) -> Iterator[Match]:
    """A scatter runs far below the bandwidth, as it does when many indices are equal."""
    for op in program.ops:
        for each in flow.within(op):
            if each.opcode == "scatter" and len(each.operands) == 3:
                count, target = each.operands[1].shape.element_count, text(each.shape.arrays[0])
                yield Match(
                    each,
                    f"A scatter of {count:,} indices into {target} runs far below the bandwidth, as when "
                    "many collide",
                    "Sum the updates of equal indices first: sort them, and use jax.ops.segment_sum with "
                    "indices_are_sorted=True. For the gradient of a lookup, gather each distinct id once "
                    "with jnp.unique, or keep the table in f32, whose atomic adds are faster.",
                    {op: After(1, _SCATTER_EFFICIENCY)},
                )
