"""The progress bar of one public call."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing import parent_process
from threading import current_thread, main_thread
from time import monotonic, time
from typing import TYPE_CHECKING

from .sklearn_compat import get_search_arguments

if TYPE_CHECKING:
    from tqdm import tqdm


DISPLAY_DELAY_SECONDS = 2.0
REFRESH_INTERVAL_SECONDS = 0.2
_SLOW_WARNING_SECONDS = 60


@dataclass(eq=False)
class _LoopState:
    name: str | None
    n_steps: int
    n_completed: int = 0
    start_time: float = field(default_factory=monotonic)


def _is_interactive() -> bool:
    """Return whether to show a bar by default: on a terminal or in a notebook, outside searches.

    Worker threads and processes, as in joblib and Dask, show none, because the bars would overlap.
    """
    is_worker = current_thread() is not main_thread() or parent_process() is not None
    has_display = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
    return (
        sys.stderr is not None and has_display and not is_worker and get_search_arguments() is None
    )


def _create_progress_bar(leave: bool) -> "tqdm":
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # Disable tqdm's monitor thread, which would outlive the call.

    return Bar(desc="smoother", leave=leave, bar_format="{desc}", dynamic_ncols=True)


class ProgressReporter:
    """Track the nested loops on the calling thread, and display the progress of the outermost.

    Between refreshes, the overhead per step is one call of `monotonic`.
    """

    def __init__(self, is_requested: bool) -> None:
        # sys.stderr is None under pythonw.
        self._is_requested = is_requested and sys.stderr is not None
        self._start_time = monotonic()
        self._next_refresh_time = self._start_time + (0 if is_requested else DISPLAY_DELAY_SECONDS)
        self._loops: list[_LoopState] = []
        self._bar: tqdm | None = None
        self._displayed_loop: _LoopState | None = None
        self._has_warned = False

    def track_steps[Item](
        self, steps: Iterable[Item], n_steps: int, name: str | None
    ) -> Iterator[Item]:
        self._loops.append(loop := _LoopState(name, n_steps))
        if self._is_requested and name and self._displayed_loop is None:
            self._next_refresh_time = 0
        try:
            self.update_bar()
            for step in steps:
                yield step
                loop.n_completed += 1
                self.update_bar()
        finally:
            self._loops.remove(loop)

    def update_bar(self) -> None:
        if (now := monotonic()) < self._next_refresh_time:
            return
        if self._bar is None:
            if not (self._is_requested or _is_interactive()):
                self._next_refresh_time = float("inf")
                return
            self._bar = _create_progress_bar(leave=self._is_requested)
        self._next_refresh_time = now + REFRESH_INTERVAL_SECONDS
        # Hide short unnamed loops, because a sequence of them would make the bar flicker.
        visible_loops = [
            loop
            for loop in self._loops
            if loop.name or now - loop.start_time > REFRESH_INTERVAL_SECONDS
        ]
        self._render_bar(
            self._bar, min(visible_loops, key=lambda loop: loop.n_steps < 2, default=None)
        )

    def _render_bar(self, bar: "tqdm", loop: _LoopState | None) -> None:
        self._displayed_loop = loop
        bar.desc = f"smoother: {loop.name if loop and loop.name else 'working'}"
        bar.bar_format = None if loop else "{desc} [{elapsed}]"
        bar.total, bar.n = (loop.n_steps, loop.n_completed) if loop else (None, 0)
        # Backdate the bar to the loop's start time, converted to the wall clock that tqdm uses.
        bar.last_print_t = time()
        bar.start_t = bar.last_print_t - (
            monotonic() - (loop.start_time if loop else self._start_time)
        )
        bar.refresh()

    def warn_if_slow(self, estimated_seconds: float) -> None:
        if (
            estimated_seconds > _SLOW_WARNING_SECONDS
            and not self._has_warned
            and sys.stderr is not None
        ):
            from tqdm import tqdm

            self._has_warned = True
            tqdm.write(
                f"smoother: the exact result will take roughly {estimated_seconds / 60:,.0f} min. "
                "For effective parameters, estimate_effective_parameters is much faster and "
                "returns a standard error. Pass progress=False to suppress this message.",
                file=sys.stderr,
            )

    def close_bar(self) -> None:
        self._next_refresh_time = float("inf")
        if self._bar is not None:
            self._render_bar(self._bar, self._displayed_loop)
            self._bar.close()
