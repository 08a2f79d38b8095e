"""XLA shapes."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from xprof_frames.support.errors import UsageError

MOST_BYTES = 2**62  # larger sizes count as unknown, so that two always add up within 64 bits

# XLA's PrimitiveType numbers.
_TYPES = {
    1: "pred",
    30: "s1",
    26: "s2",
    21: "s4",
    2: "s8",
    3: "s16",
    4: "s32",
    5: "s64",
    31: "u1",
    27: "u2",
    22: "u4",
    6: "u8",
    7: "u16",
    8: "u32",
    9: "u64",
    10: "f16",
    11: "f32",
    12: "f64",
    16: "bf16",
    15: "c64",
    18: "c128",
    19: "f8e5m2",
    20: "f8e4m3fn",
    23: "f8e4m3b11fnuz",
    24: "f8e5m2fnuz",
    25: "f8e4m3fnuz",
    28: "f8e4m3",
    29: "f8e3m4",
    32: "f4e2m1fn",
    33: "f8e8m0fnu",
    35: "f6e3m2fn",
    36: "f6e2m3fn",
    13: "tuple",
    14: "opaque",
    17: "token",
}
_BITS = {name: int(digits[0]) if (digits := re.search(r"\d+", name)) else 0 for name in _TYPES.values()}
_BITS["pred"] = 8
_ONEDNN_TYPES = ("s32", "u8", "s8", "f16", "bf16", "f32", "f64")
_NUMPY_PREFIXES = {"bool": "pred", "bfloat": "bf", "float": "f", "uint": "u", "int": "s", "complex": "c"}
_MAX_NESTING = 64
_COMBINED = -(2**63)  # the size of a tile's dimension that is folded into the next
_FILLER = re.compile(r"(?:\s|/\*[^*]*\*/)*")
_ARRAY = re.compile(r"([a-z][a-z0-9]*)\[([^\]]*)\](?:\{([\d, ]*)(?::([^{}]*))?\})?", re.ASCII)
_PACKING = re.compile(r"E\(\d{1,4}\)", re.ASCII)
_DIM = re.compile(r"\s*(?:(<=)?(\d{1,18})|\?)\s*", re.ASCII)


@dataclass(frozen=True)
class Shape:
    """The type of an array or a tuple in HLO.

    Attributes:
        element_type: As HLO spells it: `bf16`, `s32`, `pred`, `tuple`.
        dims: The size of each dimension; the bound of a dynamic one; -1 for an unbounded one.
        layout: The dimensions from minor to major, or None where none is given (then row-major).
        tiling: What follows the colon in a layout, such as `T(8,128)S(1)`.
        dynamic: Which dimensions are dynamic.
        elements: The shapes in a tuple.

    >>> shape = xf.Shape.from_text("bf16[8,128]{1,0:T(8,128)}")
    >>> shape.dims, shape.strides, shape.size_bytes, shape.onednn_type
    ((8, 128), (128, 1), 2048, 'bf16')
    >>> print(shape.transposed(), shape.flattened())
    bf16[128,8]{0,1} bf16[1024]{0}
    """

    element_type: str
    dims: tuple[int, ...] = ()
    layout: tuple[int, ...] | None = None
    tiling: str = ""
    dynamic: tuple[int, ...] = ()
    elements: tuple["Shape", ...] = ()

    @classmethod
    def from_proto(cls, proto: Any) -> "Shape":
        """From a ShapeProto of any package.

        >>> from xprof_frames.proto.hlo_pb2 import ShapeProto
        >>> print(xf.Shape.from_proto(ShapeProto(element_type=11, dimensions=[2, 3])))
        f32[2,3]
        """
        element_type = _TYPES.get(proto.element_type, f"type{proto.element_type}")
        if element_type == "tuple":
            return cls("tuple", elements=tuple(map(cls.from_proto, proto.tuple_shapes)))
        dims = tuple(max(size, -1) for size in proto.dimensions)
        dynamic = tuple(axis for axis, flag in enumerate(proto.is_dynamic_dimension[: len(dims)]) if flag)
        layout = proto.layout
        if not proto.HasField("layout") or sorted(layout.minor_to_major) != list(range(len(dims))):
            return cls(element_type, dims, dynamic=dynamic)
        return cls(element_type, dims, tuple(layout.minor_to_major), _tiling(layout), dynamic)

    @classmethod
    def from_text(cls, text: str) -> "Shape":
        """From HLO text.

        >>> xf.Shape.from_text("(f32[2], s8[3])").size_bytes
        11
        """
        shape, end = _parse(text, 0, 0)
        if end < len(text):
            raise _bad_text(text, end)
        return shape

    @classmethod
    def from_numpy(cls, array: Any) -> "Shape":
        """From a NumPy array, with its order in memory as the layout.

        >>> import numpy as np
        >>> print(xf.Shape.from_numpy(np.zeros((2, 3), np.float32).T))
        f32[3,2]{0,1}
        """
        name = array.dtype.name.replace("_", "")
        prefix = next((prefix for prefix in _NUMPY_PREFIXES if name.startswith(prefix)), "")
        element_type = _NUMPY_PREFIXES.get(prefix, "") + name.removeprefix(prefix)
        if element_type not in _BITS:
            raise UsageError(f"XLA has no element type for {array.dtype}")
        layout = list(reversed(range(array.ndim)))
        if not array.flags.c_contiguous:
            layout.sort(key=lambda axis: abs(array.strides[axis]))
        return cls(element_type, tuple(array.shape), tuple(layout))

    @classmethod
    def from_onednn(cls, data_type: str, dims: tuple[int, ...] = ()) -> "Shape | None":
        """From a oneDNN data type and dims; None for a type that XLA does not exchange with it.

        >>> print(xf.Shape.from_onednn("s8", (4,)), xf.Shape.from_onednn("undef"))
        s8[4] None
        """
        return cls(data_type, tuple(dims)) if data_type in _ONEDNN_TYPES else None

    @property
    def onednn_type(self) -> str | None:
        """The oneDNN data type, or None where XLA maps to none."""
        return self.element_type if self.element_type in _ONEDNN_TYPES else None

    @property
    def rank(self) -> int:
        """The number of dimensions."""
        return len(self.dims)

    @property
    def element_bits(self) -> int:
        """The width of the element type, however it is stored; 0 for a tuple or an unknown type."""
        return _BITS.get(self.element_type, 0)

    @cached_property
    def arrays(self) -> tuple["Shape", ...]:
        """Itself, or the arrays in a tuple at any depth."""
        if self.element_type != "tuple":
            return (self,)
        return tuple(array for each in self.elements for array in each.arrays)

    @cached_property
    def element_count(self) -> int:
        """The number of elements in all its arrays. An unbounded dimension counts as 0."""
        return sum(math.prod(max(size, 0) for size in array.dims) for array in self.arrays)

    @property
    def strides(self) -> tuple[int, ...]:
        """Per dimension, the distance between neighbours in elements, tiling aside."""
        strides, stride = [0] * self.rank, 1
        for axis in self._minor_to_major:
            strides[axis] = stride
            stride *= max(self.dims[axis], 0)
        return tuple(strides)

    @cached_property
    def size_bytes(self) -> int | None:
        """The size without the padding of tiles; None for an unknown type or unbounded dimension."""
        if self.element_type == "tuple":
            sizes = [each.size_bytes for each in self.elements]
            return None if None in sizes else sum(filter(None, sizes))
        if self.element_type not in _BITS or -1 in self.dims:
            return None
        # Narrow types take a byte each, unless the layout packs them.
        bits = int(self._packing[2:-1]) if self._packing else -(-self.element_bits // 8) * 8
        return -(-self.element_count * bits // 8)

    def transposed(self) -> "Shape":
        """The same memory, with the last two dimensions swapped.

        >>> xf.Shape.from_text("f32[2,3,4]").transposed().strides
        (12, 1, 4)
        """
        if self.rank < 2:
            raise UsageError(f"{self} has fewer than two dimensions")
        swap = {self.rank - 2: self.rank - 1, self.rank - 1: self.rank - 2}
        return replace(
            self,
            dims=(*self.dims[:-2], self.dims[-1], self.dims[-2]),
            layout=tuple(swap.get(axis, axis) for axis in self._minor_to_major),
            tiling=self._packing,
            dynamic=tuple(sorted(swap.get(axis, axis) for axis in self.dynamic)),
        )

    def flattened(self) -> "Shape":
        """The same elements in one dimension.

        >>> xf.Shape.from_text("f32[2,3]").flattened().dims
        (6,)
        """
        if self.element_type == "tuple":
            return replace(self, elements=tuple(each.flattened() for each in self.elements))
        return Shape(self.element_type, (-1 if -1 in self.dims else self.element_count,), (0,), self._packing)

    @property
    def _packing(self) -> str:
        """The part of the layout that gives the bits per element, such as `E(4)`."""
        packed = _PACKING.search(self.tiling)
        return packed[0] if packed else ""

    @property
    def _minor_to_major(self) -> tuple[int, ...]:
        return tuple(reversed(range(self.rank))) if self.layout is None else self.layout

    @cached_property
    def _text(self) -> str:
        if self.element_type == "tuple":
            return f"({numbered(list(map(str, self.elements)))})"
        dims = (
            "?" if size < 0 else f"<={size}" if axis in self.dynamic else str(size)
            for axis, size in enumerate(self.dims)
        )
        array, layout = f"{self.element_type}[{','.join(dims)}]", ",".join(map(str, self.layout or ()))
        if self.tiling:
            layout += f":{self.tiling}"
        return f"{array}{{{layout}}}" if layout else array

    def __str__(self) -> str:
        return self._text


def _tiling(layout: Any) -> str:
    """What follows the colon in the text of a LayoutProto."""
    tiles = [["*" if size == _COMBINED else str(size) for size in tile.dimensions] for tile in layout.tiles]
    text = "T" + "".join(f"({','.join(tile)})" for tile in tiles) if tiles else ""
    if layout.tail_padding_alignment_in_elements > 1:
        text += f"L({layout.tail_padding_alignment_in_elements})"
    if layout.element_size_in_bits:
        text += f"E({layout.element_size_in_bits})"
    if layout.memory_space:
        text += f"S({layout.memory_space})"
    return text


def numbered(items: list[str]) -> str:
    """A list as HLO prints it, with a comment at every fifth item."""
    if len(items) > 5:
        items = [
            f"/*index={index}*/{item}" if index and index % 5 == 0 else item
            for index, item in enumerate(items)
        ]
    return ", ".join(items)


def _bad_text(text: str, position: int) -> UsageError:
    return UsageError(f"not an HLO shape, at character {position}: {text[:200]!r}")


def _skip(text: str, position: int) -> int:
    """The position after any spaces and comments."""
    filler = _FILLER.match(text, position)
    return filler.end() if filler else position


def _parse(text: str, position: int, depth: int) -> tuple[Shape, int]:
    """The shape that starts at a position, and the position after it."""
    position = _skip(text, position)
    if text.startswith("(", position) and depth < _MAX_NESTING:
        elements: list[Shape] = []
        position = _skip(text, position + 1)
        while not text.startswith(")", position):
            if elements:
                if not text.startswith(",", position):
                    raise _bad_text(text, position)
                position += 1
            element, position = _parse(text, position, depth + 1)
            elements.append(element)
        return Shape("tuple", elements=tuple(elements)), _skip(text, position + 1)
    array = _ARRAY.match(text, position)
    if not array or array[1] not in _BITS or array[1] == "tuple":
        raise _bad_text(text, position)
    parts = array[2].split(",") if array[2].strip() else []
    dims = [dim for part in parts if (dim := _DIM.fullmatch(part))]
    order = [part.strip() for part in array[3].split(",")] if array[3] else []
    layout_fits = array[3] is None or sorted(order) == sorted(map(str, range(len(dims))))
    if len(dims) < len(parts) or not layout_fits:
        raise _bad_text(text, position)
    shape = Shape(
        array[1],
        tuple(int(dim[2] or -1) for dim in dims),
        None if array[3] is None else tuple(map(int, order)),
        array[4] or "",
        tuple(axis for axis, dim in enumerate(dims) if dim[1] or not dim[2]),
    )
    return shape, _skip(text, array.end())
