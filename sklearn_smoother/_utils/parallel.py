"""Run short tasks on threads, with ordered results. Tasks do not depend on the thread count."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from numbers import Integral
from threading import get_ident, local
from typing import Self

from joblib import effective_n_jobs

from .cost_model import BATCH_COST_NS, MIN_PARALLEL_COST_NS
from .progress import REFRESH_INTERVAL_SECONDS, ProgressReporter

_MAX_THREADS = 256


def split_range(length: int, max_size: float) -> list[slice]:
    """Split range(length) into near-equal, nonempty slices of at most max(1, max_size) elements."""
    n_slices = -(-length // max(1, int(max_size)))
    return [slice(length * k // n_slices, length * (k + 1) // n_slices) for k in range(n_slices)]


def split_into_batches(n_tasks: int, cost_ns: float) -> list[slice]:
    """Split `n_tasks` tasks of total cost `cost_ns` into batches of about BATCH_COST_NS each."""
    return split_range(n_tasks, n_tasks * BATCH_COST_NS / max(cost_ns, 1))


def shift_slice(index_slice: slice, offset: int) -> slice:
    return slice(index_slice.start + offset, index_slice.stop + offset)


def resolve_thread_count(n_jobs: int | None) -> int:
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be None or a nonzero integer, got {n_jobs!r}.")
    return min(int(effective_n_jobs(n_jobs)), _MAX_THREADS)


class _ThreadState(local):
    current_context: "ExecutionContext | None" = None


_THREAD_STATE = _ThreadState()


class ExecutionContext:
    """The thread pool and the progress bar of one public call.

    Threads start on demand and are joined on exit, because a persistent pool would hang after fork.
    With `progress=None`, a bar appears after `DISPLAY_DELAY_SECONDS`, but a nested context uses its
    parent's progress reporter instead, and shows nothing if the parent has none.
    """

    def __init__(self, n_jobs: int | None = 1, progress: bool | None = False) -> None:
        self.n_threads = 1 if n_jobs == 1 else resolve_thread_count(n_jobs)
        self._parent_context = _THREAD_STATE.current_context
        self._progress: ProgressReporter | None = None
        self._owned_progress: ProgressReporter | None = None
        if progress is None and self._parent_context is not None:
            self._progress = self._parent_context._progress
        elif progress is None or progress:
            self._progress = self._owned_progress = ProgressReporter(is_requested=bool(progress))
        self._executor: ThreadPoolExecutor | None = None
        self._is_closed = False
        self._caller_thread_id = get_ident()

    def __enter__(self) -> Self:
        self._update_progress()
        _THREAD_STATE.current_context = self
        return self

    def __exit__(self, *exc_info: object) -> None:
        _THREAD_STATE.current_context = self._parent_context
        self._is_closed = True
        if self._executor is not None:
            self._executor.shutdown(cancel_futures=True)
        if self._owned_progress is not None:
            self._owned_progress.close_bar()

    def _update_progress(self) -> None:
        if self._progress is not None and get_ident() == self._caller_thread_id:
            self._progress.update_bar()

    def check_cancelled(self) -> None:
        """Raise CancelledError if the context has exited, so that a long task stops early."""
        if self._is_closed:
            raise CancelledError
        self._update_progress()

    def warn_if_slow(self, cost_ns: float) -> None:
        """Warn if an exact statistic with single-threaded cost `cost_ns` will be slow."""
        if self._progress is not None:
            self._progress.warn_if_slow(cost_ns / 1e9 / self.n_threads)

    def map_tasks[Item, Result](
        self, task: Callable[[Item], Result], items: Sequence[Item], cost_ns: float
    ) -> Iterator[Result]:
        """Yield `task(item)` for each item in order, prefetching up to 2 * n_threads results.

        A nested call from a worker thread runs serially on that thread.
        """
        is_parallelizable = (
            self.n_threads > 1 and len(items) > 1 and cost_ns >= MIN_PARALLEL_COST_NS
        )
        uses_threads = is_parallelizable and get_ident() == self._caller_thread_id
        results = self._map_on_threads(task, items) if uses_threads else map(task, items)
        yield from self.track_progress(results, len(items))

    def _map_on_threads[Item, Result](
        self, task: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        if self._executor is None:
            self._executor = ThreadPoolExecutor(self.n_threads)
        pending_futures: deque[Future[Result]] = deque()
        for item in items:
            pending_futures.append(self._executor.submit(task, item))
            if len(pending_futures) > 2 * self.n_threads:
                yield self._wait_for_result(pending_futures.popleft())
        while pending_futures:
            yield self._wait_for_result(pending_futures.popleft())

    def _wait_for_result[Result](self, future: Future[Result]) -> Result:
        while not future.done() and wait([future], REFRESH_INTERVAL_SECONDS).not_done:
            self._update_progress()
        return future.result()

    def run_tasks[Item](
        self, task: Callable[[Item], object], items: Sequence[Item], cost_ns: float
    ) -> None:
        deque(self.map_tasks(task, items, cost_ns), maxlen=0)

    def run_task_batches[Result](
        self, task: Callable[[int], Result], n_tasks: int, cost_ns: float
    ) -> list[Result]:
        """Return `task(i)` for each i in range(n_tasks), submitting short tasks in batches."""
        batches = split_into_batches(n_tasks, cost_ns)
        results = self.map_tasks(
            lambda batch: list(map(task, range(n_tasks)[batch])), batches, cost_ns
        )
        return [result for batch in results for result in batch]

    def track_progress[Item](
        self, steps: Iterable[Item], n_steps: int, name: str | None = None
    ) -> Iterable[Item]:
        """Wrap `steps` so that iteration advances the progress bar, which is labeled `name`."""
        if self._progress is None or get_ident() != self._caller_thread_id:
            return steps
        return self._progress.track_steps(steps, n_steps, name)
