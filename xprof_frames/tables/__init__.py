"""The public tables. Each folder builds on those before it: host, steps, raw, ops, timeline."""

from xprof_frames import backends  # noqa: F401 (each enlists itself)
