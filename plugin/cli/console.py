"""What a command prints: messages, progress for a terminal or a farm, and one line on failure."""

import math
import sys
import threading
import time
from contextlib import suppress
from typing import Any, TextIO

from cleanplate.plugin.progress import ProgressEstimator

LOG_INTERVAL_SECONDS = 2  # between lines of progress


class Console:
    """Thread-safe output. `progress_style` is bar, lines, openjd or none."""

    def __init__(self) -> None:
        self.progress_style = "bar" if sys.stderr.isatty() else "lines"
        self.stop_signal = 0  # the number of the signal that asked the job to stop
        self._lock = threading.RLock()
        self._stage, self._stage_start_time, self._last_log_time = "", 0.0, 0.0
        self.estimator = ProgressEstimator(["output"])  # a command replaces it with its job's
        self._bar: Any = None
        self._printed_messages: set[str] = set()

    def print_message(self, message: str) -> None:
        """Print a line on standard output, unless it has been printed already."""
        with self._lock:
            if message not in self._printed_messages:
                self._printed_messages.add(message)
                self._print_line(message, sys.stdout)

    def print_error(self, message: str) -> None:
        """Print a line on standard error, and for a farm on standard output too."""
        self.close_bar()
        if self.progress_style == "openjd":
            self._print_line(f"openjd_fail: {message}", sys.stdout)
        self._print_line(f"cleanplate: {message}", sys.stderr)

    def report_progress(self, stage: str, done_count: int, total_count: int) -> None:
        """Show that `done_count` of the `total_count` items of `stage` are finished."""
        with self._lock:
            if stage != self._stage:
                self.close_bar()
                self._stage, self._stage_start_time = stage, time.monotonic()
            if self.progress_style == "bar":
                self._draw_bar(done_count, total_count)
            elif self.progress_style != "none":
                self._log_progress(done_count, total_count)

    def close_bar(self) -> None:
        """Erase the progress bar, if there is one."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _draw_bar(self, done_count: int, total_count: int) -> None:
        if self._bar is None:
            from tqdm import tqdm

            bar_format = "{desc:12} {percentage:3.0f}% {bar} {n}/{total}, {remaining} left"
            self._bar = tqdm(
                desc=self._stage, total=total_count, bar_format=bar_format, leave=False
            )
        self._bar.total = total_count
        self._bar.update(done_count - self._bar.n)

    def _log_progress(self, done_count: int, total_count: int) -> None:
        now = time.monotonic()
        fraction = self.estimator.record_step(self._stage, done_count, total_count)
        is_finished = done_count == total_count and math.isclose(fraction, 1)
        if now - self._last_log_time < LOG_INTERVAL_SECONDS and not is_finished:
            return
        self._last_log_time = now
        status = f"{self._stage} {done_count}/{total_count}"
        if 0 < done_count < total_count:
            item_seconds = (now - self._stage_start_time) / done_count
            status += f", {item_seconds * (total_count - done_count):.0f} s left"
        if self.progress_style == "openjd":
            self._print_line(f"openjd_status: {status}", sys.stdout)
            self._print_line(f"openjd_progress: {100 * fraction:.1f}", sys.stdout)
        else:
            self._print_line(f"Progress: {100 * fraction:.0f}% ({status})", sys.stdout)

    def _print_line(self, text: str, stream: TextIO) -> None:
        """Escape control characters: a farm would obey a line that a file name started."""
        line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
        encoding = stream.encoding or "utf-8"
        line = line.encode(encoding, "backslashreplace").decode(encoding)
        if self._bar is not None:
            self._bar.clear()
        with suppress(OSError):  # a closed or full log must not end a render
            print(line, file=stream, flush=True)
