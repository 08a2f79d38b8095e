"""Which arrays of a program grow with its batch, as their shapes tell."""

from collections import Counter
from collections.abc import Callable, Sequence

from xprof_frames.hlo.syntax.shape import Shape


def _outline(shape: Shape) -> tuple[int, ...]:
    """What stays the same when an array is cast or transposed."""
    return tuple(sorted(size for size in shape.dims if size > 1))


def growth_test(arguments: Sequence[Shape], results: Sequence[Shape]) -> Callable[[Shape], bool] | None:
    """A test of whether an array grows with the batch, or None if no argument looks like one.

    The batch is the first dimension of the last argument that the program does not give back, as it does
    weights. Integer ids come before other arguments. All else that is shaped like no weight grows.
    """
    returned, inputs = Counter(each.dims for each in results), []
    for each in arguments:
        returned[each.dims] -= 1
        is_random_key = (each.element_type, each.dims) == ("u32", (2,))
        if returned[each.dims] < 0 and each.rank and not is_random_key:
            inputs.append(each)
    ids = [each for each in inputs if each.element_type[0] in "su" and each.element_bits > 8]
    if not (candidates := ids or inputs or [each for each in arguments[-1:] if each.rank > 1]):
        return None
    batch = candidates[-1].dims[0]
    # A cache of keys and values is given back too, and has the batch first or after its layers.
    data = {each.dims for each in (*candidates[-1:], *ids, *inputs[-2:]) if each.dims[0] == batch}
    data |= {each.dims for each in arguments if each.rank > 3 and batch in each.dims[:2] and batch > 7}
    weights = [each for each in arguments if each.dims not in data]
    fixed = {_outline(each) for each in weights} | {
        _outline(Shape("", each.dims[1:])) for each in weights if each.rank > 2
    }
    flat = {each.element_count for each in weights}

    def grows(shape: Shape) -> bool:
        is_workspace = shape.rank == 1 and shape.element_type in ("s8", "u8")
        is_weight = _outline(shape) in fixed or (
            shape.element_count in flat and not any(size % batch == 0 for size in shape.dims[:1])
        )
        return shape.dims in data or (
            shape.rank > 0 and not is_workspace and not is_weight and not shape.element_count % max(batch, 1)
        )

    return grows
