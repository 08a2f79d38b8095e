"""A real capture, repeated to any length."""

from xprof_frames.proto.xplane_pb2 import XSpace

# These number something that happens once, so each copy needs its own, which differs in high bits.
_COUNTERS = {"correlation_id", "step_num", "run_id", "group_id", "_p", "_c", "scope_range_id"}


def repeated(data, times):
    """The bytes of an XSpace in which each line's events follow themselves so many times."""
    space = XSpace.FromString(data)
    lines = [(plane, line) for plane in space.planes for line in plane.lines if line.events]
    span = max(event.offset_ps + event.duration_ps for _, line in lines for event in line.events)
    for plane, line in lines:
        counters = {key: each.name for key, each in plane.stat_metadata.items() if each.name in _COUNTERS}
        originals = list(line.events)
        for copy in range(1, times):
            line.events.extend(originals)
            for event in line.events[-len(originals) :]:
                event.offset_ps += copy * span
                for stat in event.stats:
                    if stat.metadata_id in counters and (kind := stat.WhichOneof("value")).endswith(
                        "64_value"
                    ):
                        setattr(stat, kind, getattr(stat, kind) ^ copy << 24)
    return space.SerializeToString()
