"""The shard, and the tables that are derived from it. What differs between devices is in `backends/`."""

# These declare what a store caches, so they must be loaded wherever a host is.
from xprof_frames.model import carried, checks, hardware, history, step_windows, structure  # noqa: F401
