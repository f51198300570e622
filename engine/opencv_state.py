"""The OpenCV settings that the engine needs, applied without a lasting effect on the caller."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import cv2


class _ThreadPoolSuspension:
    """A context manager that holds OpenCV at one thread while any thread is inside it.

    The thread count is global, so the first to enter saves it and the last to leave restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0
        self._saved_thread_count = 1

    def __enter__(self) -> None:
        with self._lock:
            if self._user_count == 0:
                self._saved_thread_count = cv2.getNumThreads()
                cv2.setNumThreads(1)
            self._user_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._user_count -= 1
            # Any count but 1 is one that the calling program has set in the meantime.
            if self._user_count == 0 and cv2.getNumThreads() == 1:
                cv2.setNumThreads(self._saved_thread_count)


_THREAD_POOL_SUSPENSION = _ThreadPoolSuspension()


def disable_ipp() -> None:
    """Turn IPP off on a thread that Cleanplate owns. Its rounding depends on an array's address."""
    cv2.ipp.setUseIPP(False)


@contextmanager
def isolate_opencv(single_threaded: bool = False) -> Iterator[None]:
    """Turn IPP off on the calling thread, and restore it on exit. Also usable as a decorator.

    `single_threaded` suspends OpenCV's thread pool, for work that runs frames in parallel.
    Calls may nest, and may overlap on several threads.
    """
    used_ipp = cv2.ipp.useIPP()
    disable_ipp()
    try:
        with _THREAD_POOL_SUSPENSION if single_threaded else nullcontext():
            yield
    finally:
        cv2.ipp.setUseIPP(used_ipp)
