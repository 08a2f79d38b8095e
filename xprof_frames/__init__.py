"""XLA profiles (XSpace, `*.xplane.pb`) as dataframes.

>>> p = xf.example()  # or xf.read("path/to/logdir")
>>> p.op_metrics(by="category").columns[:4]
['run', 'core_type', 'category', 'occurrences']
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from xprof_frames import intervals, plot
    from xprof_frames.api import (
        capture,
        check_store,
        clean_store,
        convert,
        diff,
        example,
        explain_diff,
        from_events,
        map_profiles,
        merge,
        read,
        remove_run,
        scan,
    )
    from xprof_frames.batch.mapping import BatchResult
    from xprof_frames.hlo.syntax.shape import Shape
    from xprof_frames.profile import Profile
    from xprof_frames.support.errors import FileError, UsageError, XprofFramesError, XprofFramesWarning
    from xprof_frames.support.limits import Limits
    from xprof_frames.support.units import readable
    from xprof_frames.xprof.messages import from_op_metrics_db, to_op_metrics_db

__all__ = [
    "BatchResult",
    "FileError",
    "Limits",
    "Profile",
    "Shape",
    "UsageError",
    "XprofFramesError",
    "XprofFramesWarning",
    "capture",
    "check_store",
    "clean_store",
    "convert",
    "diff",
    "example",
    "explain_diff",
    "from_events",
    "from_op_metrics_db",
    "intervals",
    "map_profiles",
    "merge",
    "plot",
    "read",
    "readable",
    "remove_run",
    "scan",
    "to_op_metrics_db",
]

# Imported on first use, so that `xprof-frames --help` need not wait for Polars.
_HOMES = {
    **dict.fromkeys(["FileError", "UsageError", "XprofFramesError", "XprofFramesWarning"], "support.errors"),
    **dict.fromkeys(["from_op_metrics_db", "to_op_metrics_db"], "xprof.messages"),
    "BatchResult": "batch.mapping",
    "Limits": "support.limits",
    "Profile": "profile",
    "Shape": "hlo.syntax.shape",
    "readable": "support.units",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("intervals", "plot"):
            return importlib.import_module(f"{__name__}.{name}")
        if name in __all__:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)
            return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
