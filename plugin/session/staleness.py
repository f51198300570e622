"""Choose the input frames that a render compares with its solve. Hosts do not report changes."""

import secrets
import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from cleanplate.engine.image.window import Window
from cleanplate.plugin.session.host import Host, RenderRequest
from cleanplate.plugin.session.inputs import InputFrame


@dataclass(frozen=True)
class StalenessParameters:
    scrub_interval_seconds: float = 0.5  # no edit is assumed between renders this close together
    run_timeout_seconds: float = 5  # a longer pause between final renders ends a run
    run_timeout_factor: float = 10  # or this many durations of a shot check, if that is longer
    scrub_source_count: int = 1  # source frames that a scrubbing render checks, round-robin
    other_frame_count: int = 1  # unrelated frames that a viewer render checks, round-robin
    downstream_history_length: int = 16  # ids of completed downstream checks to remember


STALENESS = StalenessParameters()


class CheckScope(Enum):
    FRAME = auto()  # the rendered frame only, within a run whose shot has been checked
    SCRUB = auto()  # also some of its source frames and some others
    VIEW = auto()  # also all its source frames and some others
    SHOT = auto()  # every frame


@dataclass(frozen=True)
class Check:
    """One staleness check. Nodes upstream receive `id`, so each runs it once and not per fetch."""

    scope: CheckScope
    id: float  # positive for a check of the shot, else negative

    def select_frames(
        self, read_frames: Sequence[InputFrame], frame: int, source_frames: Collection[int]
    ) -> list[InputFrame]:
        """Return which of `read_frames` (least recently fetched first) to compare for `frame`."""
        if self.scope == CheckScope.SHOT:
            return sorted(read_frames, key=lambda key: key.frame)
        selected = [key for key in read_frames if key.frame == frame]
        if self.scope == CheckScope.FRAME:
            return selected
        sources = [key for key in read_frames if key.frame != frame and key.frame in source_frames]
        source_count = STALENESS.scrub_source_count if self.scope == CheckScope.SCRUB else None
        selected += sources[:source_count]
        excluded = set(selected)
        others = [key for key in read_frames if key not in excluded]
        return selected + others[: STALENESS.other_frame_count]


def create_check(scope: CheckScope) -> Check:
    """Return a check with a new random id."""
    magnitude = float(1 + secrets.randbits(48))
    return Check(scope, magnitude if scope == CheckScope.SHOT else -magnitude)


class CheckScheduler:
    """Chooses each render's check, by inferring where one run of final renders ends.

    A run ends at an edit, a viewer render, a pause, or a repeated frame.
    """

    def __init__(self) -> None:
        self._run_check_id: float | None = None
        self._rendered_windows: dict[int, list[Window]] = {}  # by frame, in this run
        self._downstream_check_ids: deque[float] = deque(maxlen=STALENESS.downstream_history_length)
        self._edit_count = 0
        self._last_frame: int | None = None
        self._last_render_time = self._check_seconds = 0.0

    def choose_check(self, host: Host, request: RenderRequest) -> Check:
        idle_seconds = time.monotonic() - self._last_render_time
        if host.edit_count != self._edit_count:
            return create_check(CheckScope.SHOT)
        if check_id := host.downstream_check_id:
            if check_id in self._downstream_check_ids:
                return Check(CheckScope.FRAME, check_id)
            return Check(CheckScope.SHOT if check_id > 0 else CheckScope.SCRUB, check_id)
        if request.is_interactive:
            is_scrubbing = (
                host.frame != self._last_frame and idle_seconds < STALENESS.scrub_interval_seconds
            )
            return create_check(CheckScope.SCRUB if is_scrubbing else CheckScope.VIEW)
        windows = self._rendered_windows.get(host.frame, ())
        is_repeat = any(not (request.window & window).is_empty for window in windows)
        timeout_seconds = max(
            STALENESS.run_timeout_seconds, STALENESS.run_timeout_factor * self._check_seconds
        )
        if self._run_check_id is None or is_repeat or idle_seconds > timeout_seconds:
            self._run_check_id = None
            return create_check(CheckScope.SHOT)
        return Check(CheckScope.FRAME, self._run_check_id)

    def record_check(self, check: Check, host: Host, starts_run: bool, seconds: float) -> None:
        """Record a completed `check` that took `seconds`. An aborted one is chosen again."""
        self._edit_count = host.edit_count
        if check_id := host.downstream_check_id:
            if check_id not in self._downstream_check_ids:
                self._downstream_check_ids.append(check_id)
        elif check.scope == CheckScope.SHOT:
            self._run_check_id, self._rendered_windows = check.id if starts_run else None, {}
            self._check_seconds = seconds

    def record_render(self, host: Host, request: RenderRequest) -> None:
        self._last_render_time = time.monotonic()
        if not host.downstream_check_id:
            self._last_frame = host.frame
            self._rendered_windows.setdefault(host.frame, []).append(request.window)
            if request.is_interactive:
                self._run_check_id, self._rendered_windows = None, {}
