"""The command `xprof-frames`: a thin layer over the API."""

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Sequence

from xprof_frames.cli.parser import parse
from xprof_frames.support import interrupts
from xprof_frames.support.errors import XprofFramesError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, interrupts.INTERRUPTED


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(sys.argv[1:] if arguments is None else arguments)
    # These load Polars, which --help must not wait for.
    from xprof_frames.cli import commands
    from xprof_frames.cli.output import note

    try:
        with warnings.catch_warnings(action="default"):
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            is_good = commands.run(options)
    except (XprofFramesError, OSError) as error:
        note(f"error: {error}")
        return BAD_INPUT
    except MemoryError as error:
        note(f"error: {str(error) or 'out of memory'}")
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0 if is_good else FAILED


def run_process() -> None:
    """`main`, with the settings that suit a short process of its own."""
    interrupts.leave_on_ctrl_c()
    gc.set_threshold(200_000)  # The imports then finish without a search for garbage.
    # Importing NumPy starts a thread per core for linear algebra. They spin, and nothing here uses them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A query that was cut short may still be running, and would abort the interpreter as that shuts down.
    # So the process ends in the last exit handler. All output is flushed by then.
    statuses: list[int] = []
    atexit.register(lambda: statuses and os._exit(statuses[0]))
    statuses.append(main())
    sys.exit(statuses[0])
