"""The resources and callbacks that a host gives the engine for one job, and parallel loops."""

import operator
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace

from cleanplate.engine.opencv_state import disable_ipp
from cleanplate.engine.storage.cache import Cache
from cleanplate.errors import Cancelled

POLL_INTERVAL_SECONDS = 0.1
THREADS_PER_TASK = 3  # that the loops of one task keep busy; each concurrent task costs its memory


@dataclass(frozen=True)
class ExecutionContext:
    """How a job runs. No field changes the pixels that it produces on one kind of device.

    In every method, `stage` is the label under which progress is reported.
    """

    threads: int  # the maximum number of worker threads
    device: str = "auto"  # the value of the `device` control
    cache: Cache = field(default_factory=Cache)
    report_progress: Callable[[str, int, int], None] = lambda stage, done_count, total_count: None
    # Each shows the user one line: a warning, a way to improve a valid result, or information such
    # as the name of the device.
    report_message: Callable[[str], None] = lambda text: None
    report_advice: Callable[[str], None] = lambda text: None
    report_status: Callable[[str], None] = lambda text: None
    # Receives the numbers of frames that a message has called uncertain, for a list of them all.
    report_doubtful_frames: Callable[[Sequence[int]], None] = lambda frames: None
    is_cancelled: Callable[[], bool] = lambda: False  # may be called from any thread

    def check_cancelled(self) -> None:
        """Raise Cancelled if the host has asked the job to stop."""
        if self.is_cancelled():
            raise Cancelled

    def iterate_steps[Item](self, stage: str, items: Sequence[Item]) -> Iterator[Item]:
        """Yield `items`, reporting progress and checking for cancellation before each."""
        for index, item in enumerate(items):
            self.check_cancelled()
            self.report_progress(stage, index, len(items))
            yield item
        if items:
            self.report_progress(stage, len(items), len(items))

    def map_parallel[Item, Result](
        self, stage: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Yield `function(item)` for `items` in order, computing at most `threads` items ahead."""
        if self.threads == 1:  # a worker beside the caller would use a second core
            yield from map(function, self.iterate_steps(stage, items))
            return
        pool = ThreadPoolExecutor(self.threads, initializer=disable_ipp)
        pending: deque[Future[Result]] = deque()
        try:
            for index in self.iterate_steps(stage, range(len(items))):
                for item in items[index + len(pending) : index + self.threads + 1]:
                    pending.append(pool.submit(function, item))
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def run_parallel[Item](
        self, stage: str, function: Callable[[Item], object], items: Sequence[Item]
    ) -> None:
        """Call `function` on every item, on threads, and discard the results."""
        deque(self.map_parallel(stage, function, items), maxlen=0)

    def run_tasks(self, stage: str, tasks: Sequence[Callable[["ExecutionContext"], None]]) -> None:
        """Call each of `tasks` with a context that has its share of the threads.

        A single task reports its own stages. Several are reported together, as `stage`.
        """
        if len(tasks) == 1:
            return tasks[0](self)
        worker_count = min(len(tasks), self.threads // THREADS_PER_TASK)
        if worker_count <= 1:
            for index in self.iterate_steps(stage, range(len(tasks))):
                tasks[index](
                    replace(self, report_progress=self._bind_progress(stage, index, tasks))
                )
            return None
        stop_event = threading.Event()
        shared = replace(
            self,
            threads=-(-self.threads // worker_count),
            report_progress=lambda *_: None,
            is_cancelled=lambda: stop_event.is_set() or self.is_cancelled(),
        )
        iterators = [map(operator.call, [task], [shared]) for task in tasks]
        return replace(self, threads=worker_count).run_iterators(stage, iterators, 1, stop_event)

    def _bind_progress(
        self, stage: str, index: int, items: Sequence[object]
    ) -> Callable[[str, int, int], None]:
        return lambda *_: self.report_progress(stage, index, len(items))

    def run_iterators(
        self,
        stage: str,
        iterators: Sequence[Iterator[object]],
        step_count: int,
        stop_event: threading.Event | None = None,
    ) -> None:
        """Exhaust `iterators` concurrently. `step_count` estimates each one's length.

        `stop_event` is set when all have ended, or one has failed.
        """
        done_counts, stop_event = [0] * len(iterators), stop_event or threading.Event()

        def exhaust_iterator(index: int) -> None:
            for _ in iterators[index]:
                if stop_event.is_set():
                    return
                done_counts[index] += 1

        total_count = step_count * len(iterators)
        with ThreadPoolExecutor(self.threads, initializer=disable_ipp) as pool:
            running = {pool.submit(exhaust_iterator, index) for index in range(len(iterators))}
            try:
                while running:
                    self.check_cancelled()
                    self.report_progress(stage, min(sum(done_counts), total_count - 1), total_count)
                    finished, running = wait(running, timeout=POLL_INTERVAL_SECONDS)
                    for future in finished:
                        future.result()
            finally:
                stop_event.set()
        self.report_progress(stage, total_count, total_count)
