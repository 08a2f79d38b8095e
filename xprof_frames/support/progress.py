"""A progress bar for terminals and notebooks. In a pipe, and for short work, it shows nothing."""

import sys
import time

_QUIET_SECONDS, _REDRAW_SECONDS, _WIDTH = 1.0, 0.1, 30


class Progress:
    """Use it in a `with` block, and call `advance` after each of the `total` steps."""

    def __init__(self, label: str, total: int) -> None:
        self.label, self.total, self.done = label, total, 0
        self.is_wanted = sys.stderr is not None and (
            sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
        )
        self.next_draw, self.is_shown = time.monotonic() + _QUIET_SECONDS, False

    def __enter__(self) -> "Progress":
        return self

    def advance(self) -> None:
        self.done += 1
        if self.is_wanted and time.monotonic() >= self.next_draw:
            self._draw("")

    def __exit__(self, *_: object) -> None:
        if self.is_shown:
            self._draw("\n")

    def _draw(self, end: str) -> None:
        bar = "#" * (_WIDTH * self.done // self.total)
        line = f"\r{self.label} [{bar:<{_WIDTH}}] {self.done:,}/{self.total:,}"
        print(line, end=end, file=sys.stderr, flush=True)
        self.next_draw, self.is_shown = time.monotonic() + _REDRAW_SECONDS, True
