"""An instruction's attributes as text pairs, in the order and spelling in which XLA prints them."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from xprof_frames.hlo.syntax.module import Instruction, Outline
from xprof_frames.hlo.syntax.shape import numbered

Attributes = Iterator[tuple[str, str]]

_WITH_DIMENSIONS = frozenset({"broadcast", "concatenate", "reduce", "reverse", "transpose", "sort", "map"})
_API_VERSIONS = {0: "UNSPECIFIED", 2: "STATUS_RETURNING", 3: "STATUS_RETURNING_UNIFIED", 4: "TYPED_FFI"}
_FFT_TYPES = dict(enumerate(["FFT", "IFFT", "RFFT", "IRFFT"]))
_PRECISIONS = {0: "default", 1: "high", 2: "highest"}
_REPLICATED, _MAXIMAL, _TUPLE, _TILED, _MANUAL = range(5)  # the types of an OpSharding
_GROUPED = (
    "all-reduce",
    "all-gather",
    "all-to-all",
    "reduce-scatter",
    "collective-broadcast",
    "collective-reduce",
    "ragged-all-to-all",
)


def _commas(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


def _braces(values: Iterable[object], separator: str = ",") -> str:
    return "{" + separator.join(map(str, values)) + "}"


def _lists(message: Any, *names: str, always: bool = False) -> Attributes:
    """These repeated fields. An empty one is left out, unless `always`."""
    for name in names:
        if (values := getattr(message, name)) or always:
            yield name, _braces(values[:])


def _flags(proto: Any, *names: str) -> Attributes:
    """Those of these boolean fields that are set."""
    return ((name, "true") for name in names if getattr(proto, name))


def _window(proto: Any) -> Attributes:
    if not (dims := proto.window.dimensions):
        return
    parts = {  # the values per dimension, and the default that goes unprinted
        "size": ([each.size for each in dims], None),
        "stride": ([each.stride for each in dims], 1),
        "pad": ([f"{each.padding_low}_{each.padding_high}" for each in dims], "0_0"),
        "lhs_dilate": ([each.base_dilation for each in dims], 1),
        "rhs_dilate": ([each.window_dilation for each in dims], 1),
        "rhs_reversal": ([int(each.window_reversal) for each in dims], 0),
    }
    shown = [
        f"{key}={'x'.join(map(str, values))}"
        for key, (values, usual) in parts.items()
        if any(v != usual for v in values)
    ]
    yield "window", _braces(shown, " ")


def _labels(spatial: Iterable[int], **lettered: int) -> str:
    """A character per axis, such as `b01f`. The spatial axes are numbered."""
    labels = {axis: str(number) for number, axis in enumerate(spatial)}
    labels |= {axis: letter for letter, axis in lettered.items()}
    return "".join(labels[axis] for axis in sorted(labels))


def _convolution(proto: Any) -> Attributes:
    yield from _window(proto)
    if proto.HasField("convolution_dimension_numbers"):
        n = proto.convolution_dimension_numbers
        image = _labels(n.input_spatial_dimensions, b=n.input_batch_dimension, f=n.input_feature_dimension)
        kernel = _labels(
            n.kernel_spatial_dimensions,
            i=n.kernel_input_feature_dimension,
            o=n.kernel_output_feature_dimension,
        )
        result = _labels(
            n.output_spatial_dimensions, b=n.output_batch_dimension, f=n.output_feature_dimension
        )
        yield "dim_labels", f"{image}_{kernel}->{result}"
    for name in ("feature_group_count", "batch_group_count"):
        if getattr(proto, name) > 1:
            yield name, str(getattr(proto, name))
    yield from _precision(proto)


def _precision(proto: Any) -> Attributes:
    if proto.HasField("precision_config") and any(precisions := proto.precision_config.operand_precision[:]):
        yield "operand_precision", _braces(_PRECISIONS.get(each, each) for each in precisions)


def _dot(proto: Any) -> Attributes:
    yield from _dot_axes(proto.dot_dimension_numbers)
    yield from _precision(proto)


def _ragged_dot(proto: Any) -> Attributes:
    numbers = proto.ragged_dot_dimension_numbers
    yield from _dot_axes(numbers.dot_dimension_numbers)
    if axes := numbers.lhs_ragged_dimensions:
        yield "lhs_ragged_dims", _braces(axes)
    if axes := numbers.rhs_group_dimensions:
        yield "rhs_group_dims", _braces(axes)
    yield from _precision(proto)


def _dot_axes(numbers: Any) -> Attributes:
    if axes := numbers.lhs_batch_dimensions:
        yield "lhs_batch_dims", _braces(axes[:])
    yield "lhs_contracting_dims", _braces(numbers.lhs_contracting_dimensions[:])
    if axes := numbers.rhs_batch_dimensions:
        yield "rhs_batch_dims", _braces(axes[:])
    yield "rhs_contracting_dims", _braces(numbers.rhs_contracting_dimensions[:])


def _gather(proto: Any) -> Attributes:
    numbers = proto.gather_dimension_numbers
    yield from _lists(numbers, "offset_dims", "collapsed_slice_dims", "start_index_map", always=True)
    yield from _lists(numbers, "operand_batching_dims", "start_indices_batching_dims")
    yield "index_vector_dim", str(numbers.index_vector_dim)
    yield "slice_sizes", _braces(proto.gather_slice_sizes)
    yield from _flags(proto, "indices_are_sorted")


def _scatter(proto: Any) -> Attributes:
    numbers = proto.scatter_dimension_numbers
    yield from _lists(
        numbers, "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims", always=True
    )
    yield from _lists(numbers, "input_batching_dims", "scatter_indices_batching_dims")
    yield "index_vector_dim", str(numbers.index_vector_dim)
    yield from _flags(proto, "indices_are_sorted", "unique_indices")


def _slice(proto: Any) -> Attributes:
    dims = proto.slice_dimensions
    if any(each.stride != 1 for each in dims):
        yield "slice", _braces((f"[{each.start}:{each.limit}:{each.stride}]" for each in dims), ", ")
    else:
        yield "slice", _braces((f"[{each.start}:{each.limit}]" for each in dims), ", ")


def _pad(proto: Any) -> Attributes:
    dims = proto.padding_config.dimensions
    pads = [f"{each.edge_padding_low}_{each.edge_padding_high}" for each in dims]
    if any(each.interior_padding for each in dims):
        pads = [f"{edges}_{each.interior_padding}" for edges, each in zip(pads, dims, strict=True)]
    yield "padding", "x".join(pads)


def _compare(proto: Any) -> Attributes:
    yield "direction", proto.comparison_direction
    if proto.comparison_type == "TOTALORDER":
        yield "type", proto.comparison_type


def _iota(reshape: Iterable[int], permutation: Iterable[int]) -> str:
    """Device ids that count up, are reshaped and then transposed, such as `[2,4]T(1,0)`."""
    order = list(permutation)
    transposed = f"T({_commas(order)})" if order != sorted(order) else ""
    return f"[{_commas(reshape)}]{transposed}"


def _axes(mesh: Any, references: Any) -> str:
    used = []
    for each in references:
        name = mesh.axes[each.mesh_axis_index].name if 0 <= each.mesh_axis_index < len(mesh.axes) else ""
        part = each.sub_axis_info
        used.append(f"'{name}':({part.pre_size}){part.size}" if part.size else f"'{name}'")
    return _braces(used)


def mesh_text(mesh: Any) -> str:
    ids = _commas(mesh.device_ids)
    if (iota := mesh.iota_transform).reshape_dims:
        ids = _iota(iota.reshape_dims, iota.transpose_perm)
    axes = ",".join(f"'{axis.name}'={axis.size}" for axis in mesh.axes)
    order = f", device_ids=({ids})" if ids else ""
    return f"mesh[{axes}]{order}"


def _replica_groups(proto: Any) -> str:
    iota = (
        proto.iota_collective_device_list
        if proto.HasField("iota_collective_device_list")
        else proto.collective_device_list.iota_replica_group_list
    )
    if iota.num_devices_per_group:
        devices = _iota(iota.iota_reshape_dims, iota.iota_transpose_perm)
        return f"[{iota.num_replica_groups},{iota.num_devices_per_group}]<={devices}"
    if proto.HasField("mesh_axes_replica_group_list"):
        groups = proto.mesh_axes_replica_group_list
        return f"{mesh_text(groups.mesh)} {_axes(groups.mesh, groups.axes)}"
    groups = proto.replica_groups or proto.collective_device_list.replica_groups
    return _braces(_braces(each.replica_ids) for each in groups)


def _collective(proto: Any) -> Attributes:
    yield "replica_groups", _replica_groups(proto)
    yield from _flags(proto, "constrain_layout")
    if proto.opcode.startswith("all-gather"):
        yield from _lists(proto, "dimensions")
    yield from _flags(proto, "use_global_device_ids")
    if not proto.opcode.startswith("all-gather"):
        yield from _lists(proto, "dimensions")


def _permute_or_transfer(proto: Any) -> Attributes:
    if pairs := proto.source_target_pairs:
        yield "source_target_pairs", _braces(_braces((each.source, each.target)) for each in pairs)
    if proto.HasField("cross_program_prefetch_index"):
        yield "cross_program_prefetch_index", str(proto.cross_program_prefetch_index)
    yield from _flags(proto, "is_host_transfer")


def _named_sharding(named: Any) -> str:
    mesh = named.mesh
    if not mesh.axes and len(mesh.device_ids) == 1:
        return f"single_device[device_id={mesh.device_ids[0]}]"
    if not any(each.axes for each in named.dim_shardings):
        return f"{mesh_text(mesh)}, replicated"
    return f"{mesh_text(mesh)}, [{', '.join(_axes(mesh, each.axes) for each in named.dim_shardings)}]"


def _sharding(sharding: Any) -> str:
    if sharding.HasField("named_sharding"):
        return "{" + _named_sharding(sharding.named_sharding) + "}"
    if sharding.type == _TUPLE:
        return "{" + numbered(list(map(_sharding, sharding.tuple_shardings))) + "}"
    devices = _commas(sharding.tile_assignment_devices)
    if sharding.type == _TILED:
        if sharding.iota_reshape_dims:
            devices = "<=" + _iota(sharding.iota_reshape_dims, sharding.iota_transpose_perm)
        replicated = " last_tile_dim_replicate" if sharding.replicate_on_last_tile_dim else ""
        return f"{{devices=[{_commas(sharding.tile_assignment_dimensions)}]{devices}{replicated}}}"
    texts = {_REPLICATED: "replicated", _MAXIMAL: f"maximal device={devices}", _MANUAL: "manual"}
    return "{" + texts.get(sharding.type, "unknown") + "}"


def _aliasing(proto: Any) -> Attributes:
    pairs = [
        f"{_braces(each.output_shape_index)}: ({each.operand_index}, {_braces(each.operand_shape_index)})"
        for each in proto.output_operand_aliasing
    ]
    if pairs:
        yield "output_to_operand_aliasing", _braces(pairs, ", ")


def _custom_call(proto: Any, module: Outline) -> Attributes:
    yield from _convolution(proto)
    yield "custom_call_target", json.dumps(proto.custom_call_target)
    if proto.constrain_layout:
        shapes = map(module.shapes.of, proto.operand_shapes_with_layout)
        yield "operand_layout_constraints", _braces(shapes, ", ")
    yield from _flags(proto, "custom_call_has_side_effect")
    yield from _aliasing(proto)
    if proto.custom_call_api_version in _API_VERSIONS:
        yield "api_version", f"API_VERSION_{_API_VERSIONS[proto.custom_call_api_version]}"


_BY_OPCODE: dict[str, Callable[[Any], Iterable[tuple[str, str]]]] = {
    "fusion": lambda proto: [("kind", proto.fusion_kind), *_aliasing(proto)],
    "get-tuple-element": lambda proto: [("index", str(proto.tuple_index))],
    "iota": lambda proto: [("iota_dimension", _commas(proto.dimensions))],
    "dynamic-slice": lambda proto: [("dynamic_slice_sizes", _braces(proto.dynamic_slice_sizes))],
    "reduce-precision": lambda proto: [
        (name, str(getattr(proto, name))) for name in ("exponent_bits", "mantissa_bits")
    ],
    "fft": lambda proto: [("fft_type", _FFT_TYPES.get(proto.fft_type, "")), *_lists(proto, "fft_length")],
    "convolution": _convolution,
    "reduce-window": _window,
    "select-and-scatter": _window,
    "dot": _dot,
    "scaled-dot": _dot,
    "ragged-dot": _ragged_dot,
    "gather": _gather,
    "scatter": _scatter,
    "slice": _slice,
    "pad": _pad,
    "compare": _compare,
    **{name + suffix: _collective for name in _GROUPED for suffix in ("", "-start")},
}


def attributes_of(instruction: Instruction, module: Outline) -> Attributes:
    """The name and text of each attribute of an instruction, but for its metadata and `backend_config`."""
    proto, opcode = instruction.proto, instruction.opcode
    if proto.channel_id > 0:
        yield "channel_id", str(proto.channel_id)
    if opcode in _BY_OPCODE:
        yield from _BY_OPCODE[opcode](proto)
    elif opcode == "custom-call":
        yield from _custom_call(proto, module)
    elif opcode in _WITH_DIMENSIONS or proto.dimensions:
        yield "dimensions", _braces(proto.dimensions)
        yield from _flags(proto, "is_stable")
    elif opcode.startswith(("collective-permute", "send", "recv", "copy-start")):
        yield from _permute_or_transfer(proto)
    if instruction.calls:
        yield from _callees(instruction)
    if proto.HasField("sharding"):
        yield "sharding", _sharding(proto.sharding)
    if proto.frontend_attributes.map:
        pairs = sorted(proto.frontend_attributes.map.items())
        texts = (f"{key}={value if value.startswith('{') else json.dumps(value)}" for key, value in pairs)
        yield "frontend_attributes", _braces(texts)
    if instruction.predecessors:
        yield "control-predecessors", _braces((f"%{each.name}" for each in instruction.predecessors), ", ")


def _callees(instruction: Instruction) -> Iterable[tuple[str, str]]:
    opcode, names = instruction.opcode, [f"%{each.name}" for each in instruction.calls]
    if opcode == "while":  # the body is stored first, and printed last
        return reversed(list(zip(("body", "condition"), names, strict=False)))
    if opcode == "select-and-scatter":
        return zip(("select", "scatter"), names, strict=False)
    if opcode == "conditional":
        if instruction.operands and instruction.operands[0].shape.element_type == "pred":
            return zip(("true_computation", "false_computation"), names, strict=False)
        return [("branch_computations", _braces(names, ", "))]
    if opcode == "custom-call":
        return [("called_computations", _braces(names, ", "))]
    return [("calls" if opcode == "fusion" or opcode.startswith("async") else "to_apply", ", ".join(names))]
