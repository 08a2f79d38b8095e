"""Replaying XLA's record of when a program's temporaries take and free their storage."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from xprof_frames.proto.hlo_pb2 import BufferAssignmentProto
from xprof_frames.support.errors import BadDataError

_ALLOCATE, _FREE, _SHARE = range(3)


@dataclass
class Heap:
    """The temporaries of one memory space over time.

    A position is the number of an event in the trace. Buffers are given by their ids.
    """

    buffers: list[int] = field(default_factory=list)  # per position, which buffer comes or goes
    in_use: list[int] = field(default_factory=list)  # per position, the bytes after it
    starts: dict[int, int] = field(default_factory=dict)
    ends: dict[int, int] = field(default_factory=dict)
    held: dict[int, int] = field(default_factory=dict)  # the bytes of those that took storage
    sharing: set[int] = field(default_factory=set)  # those that take over storage, or hand it on

    @property
    def peak_bytes(self) -> int:
        return max(self.in_use, default=0)

    @property
    def peak_position(self) -> int:
        return self.in_use.index(self.peak_bytes) if self.in_use else 0

    def held_at_peak(self) -> dict[int, int]:
        """The bytes of each buffer that holds storage at the peak."""
        peak = self.peak_position
        return {key: size for key, size in self.held.items() if self.starts[key] <= peak < self.ends[key]}


def replay(events: Iterable[BufferAssignmentProto.HeapEvent], sizes: Mapping[int, int]) -> Heap:
    """The heap that these events describe.

    Storage that buffers share counts once, for the one that took it, until the last of them is freed.
    An id that `sizes` lacks raises KeyError.
    """
    heap, in_use = Heap(), 0
    storage_of: dict[int, int] = {}  # storage is named by the buffer that it was made for
    holders: dict[int, int] = {}  # per storage in use, the buffer that took it
    users = defaultdict[int, int](int)  # per storage, how many buffers use it now
    for position, event in enumerate(events):
        buffer, kind = event.buffer_id, event.kind
        if buffer not in sizes:
            raise KeyError(buffer)
        if kind == _SHARE:
            other = event.share_with_canonical_id
            storage_of[buffer] = storage_of.get(other, other)
            heap.sharing.update((buffer, other))
        storage = storage_of.get(buffer, buffer)
        if kind in (_ALLOCATE, _SHARE):
            heap.starts[buffer] = position
            users[storage] += 1
            if users[storage] == 1:
                holders[storage], heap.held[buffer] = buffer, sizes[storage]
                in_use += sizes[storage]
        elif kind == _FREE and users[storage]:
            heap.ends[buffer] = position
            users[storage] -= 1
            if not users[storage]:
                heap.ends[holders.pop(storage)] = position
                in_use -= sizes[storage]
        else:
            raise BadDataError(
                f"event {position} of a heap trace neither takes storage nor frees what is taken"
            )
        heap.buffers.append(buffer)
        heap.in_use.append(in_use)
    for buffer in (*holders.values(), *(heap.starts.keys() - heap.ends.keys())):
        heap.ends[buffer] = len(heap.buffers)
    return heap
