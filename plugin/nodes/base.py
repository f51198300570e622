"""What both nodes share: solve at first use, and save or open the solve."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import EMPTY_WINDOW
from cleanplate.engine.review.findings import Check, Finding, Findings
from cleanplate.engine.storage.scratch import DiskCachedClip
from cleanplate.engine.storage.solve import MissingRecordError, Solve
from cleanplate.errors import CleanplateError, MachineError, explain_os_error
from cleanplate.plugin import limits
from cleanplate.plugin.controls import ControlValues, get_control_names
from cleanplate.plugin.nodes.doubts import Doubts, attach_doubts, list_doubts, read_doubts
from cleanplate.plugin.nodes.inputs import NodeInputs
from cleanplate.plugin.nodes.provenance import Provenance

UNCERTAIN_KEY = "uncertain"  # in a solve's metadata: the indices of frames with a doubtful matte


class Node(ABC):
    """One shot under one set of controls. Any edit that affects the solve needs a new node."""

    name: ClassVar[str]

    def __init__(
        self, shot: Shot, inputs: NodeInputs, values: ControlValues, context: ExecutionContext
    ) -> None:
        self.shot = replace(shot, frames=select_shot_range(shot.frames, values["range"]))
        limits.check_size(shot.canvas.width, shot.canvas.height, "the plate")
        limits.check_length(len(self.shot.frames))
        self.inputs, self.values, self._uncertain_frames = inputs, values, set[int]()

        def record_doubtful_frames(frames: Sequence[int]) -> None:
            uncertain_frames.update(frames)
            context.report_doubtful_frames(frames)

        uncertain_frames = self._uncertain_frames  # a closure over `self` would be a cycle
        self.context = replace(context, report_doubtful_frames=record_doubtful_frames)
        self._solve_directory = Path(values["solve"]) if values["solve"] else None
        self._provenance = Provenance(self.name, self.shot, inputs, values, context)
        self._solve: Solve | None = None
        self._adopted_solve: Solve | None = None
        self._discard_count = 0
        self._findings: dict[int, Findings] = {}  # of the last review
        self._lock = threading.Lock()

    def set_render_controls(self, values: ControlValues) -> None:
        """Take from `values` the controls that affect only the render."""
        names = get_control_names(self.name, "render") & values.keys()
        self.values = self.values | {name: values[name] for name in names}

    def adopt_solve(self, solve: Solve) -> None:
        """Render from `solve`, and check neither its provenance nor the plate against it."""
        self._solve = self._adopted_solve = solve

    def find_saved_solve(self) -> Solve | None:
        """Return the adopted solve, or else the one in the `solve` directory, unverified."""
        if self._adopted_solve or not self._solve_directory:
            return self._adopted_solve
        solve = Solve.open_saved(self._solve_directory)
        if solve and solve.node != self.name:
            raise CleanplateError(
                f"{self._solve_directory} holds a {solve.node} solve: "
                f"give {self.name} a directory of its own"
            )
        return solve

    def get_solve(self, frames: Collection[int] | None = None) -> Solve:
        """Return the saved solve, refusing a stale one, or else a cached or new solve.

        A solve that is not to be saved may be partial: it has at least `frames`, by default all.
        """
        frames = self.shot.frames if frames is None or self._solve_directory else frames
        with self._lock:
            solve = self._solve = self._solve or self._open_verified_solve()
            if solve is None or not solve.unsolved_frames.isdisjoint(frames):
                solve = self._solve = self._create_solve(frames)
            return solve

    def prepare_solve(self, frames: Collection[int]) -> None:
        """Put in the cache the part of the solve that starts on `frames`, for a later solve.

        With no `frames`, that is what every other part needs. A saved solve needs nothing.
        """
        if not self.find_saved_solve():
            with self._guard_solve():
                self._cache_part(frames)

    def retry_on_cache_loss[Result](self, render: Callable[[], Result]) -> Result:
        """Return `render()`, solving once more if the cache loses a record under it."""
        discard_count = self._discard_count
        try:
            return render()
        except MissingRecordError:
            if self._solve_directory or self._adopted_solve:
                raise
            with self._lock:
                if self._discard_count == discard_count:  # or another thread has solved again
                    self._discard_count += 1
                    self._discard_solve()
            return render()

    def read_plate(self, frame: int) -> Image:
        """Return the whole canvas of `frame`, refusing a plate that differs from the solve's."""
        solve = self.get_solve([frame])
        plate = self.shot.plate.read_window(frame, self.shot.canvas)
        if not (self._adopted_solve or solve.matches_input("plate", frame, plate)):
            raise CleanplateError(
                f"frame {frame} is not the plate that the solve in {solve.store.directory} was "
                "made from: restore the plate, or solve again into an empty directory"
            )
        return plate

    def review_frames(self, frames: Sequence[int]) -> dict[int, Findings]:
        """Return what the checks find on each of `frames`, which are in order."""
        return self._review_once(self.get_solve(frames), frames)

    def find_doubts(self, frames: Sequence[int]) -> Doubts | None:
        """Return the doubts of `frames`. It is None for a saved solve that does not list them."""
        solve = self.get_solve(frames)
        if not solve.solve_id:
            return list_doubts(self._review_once(solve, frames))
        doubts, requested = read_doubts(solve), set(frames)
        return doubts and {frame: each for frame, each in doubts.items() if frame in requested}

    @abstractmethod
    def check_inputs(self) -> None:
        """Refuse inputs that cannot be solved, as far as that shows without reading the shot."""

    @abstractmethod
    def render_frame(self, frame: int) -> Image:
        """Return the node's output for `frame`, on the whole canvas."""

    @abstractmethod
    def _compute_solve(self, frames: Collection[int]) -> Solve:
        """Return a solve that has at least `frames`, and the frames of earlier calls."""

    def _cache_part(self, frames: Collection[int]) -> None:
        """Do the work of `prepare_solve`. By default a solve has one part."""
        if not frames:
            self._compute_solve(self.shot.frames)

    def _review_solve(self, solve: Solve, frames: Sequence[int]) -> dict[int, Findings]:
        indices, finding = set(solve.metadata.get(UNCERTAIN_KEY, ())), Finding(1, EMPTY_WINDOW)
        return {
            frame: {Check.UNCERTAIN: finding} if solve.frames.index(frame) in indices else {}
            for frame in frames
        }

    def _review_once(self, solve: Solve, frames: Sequence[int]) -> dict[int, Findings]:
        if list(self._findings) != list(frames):
            self._findings = self._review_solve(solve, frames)
        return self._findings

    def _discard_solve(self) -> None:
        self._solve = None

    def _open_verified_solve(self) -> Solve | None:
        if solve := self.find_saved_solve():
            self._provenance.verify_solve(solve)
        return solve

    def _create_solve(self, frames: Collection[int]) -> Solve:
        with self._guard_solve():
            solve = self._compute_solve(frames)
            if indices := sorted(map(solve.frames.index, self._uncertain_frames)):
                solve = replace(solve, metadata=solve.metadata | {UNCERTAIN_KEY: indices})
            if self._solve_directory:
                solve = attach_doubts(solve, list_doubts(self._review_once(solve, solve.frames)))
                solve = self._provenance.attach_to_solve(solve)
                # Another job may have saved a solve there meanwhile.
                solve = self._open_verified_solve() or solve.save_copy(self._solve_directory)
        return solve

    @contextmanager
    def _guard_solve(self) -> Iterator[None]:
        """Check the inputs and cache the plate on disk; afterwards, limit the cache's size."""
        self.check_inputs()
        try:
            if not isinstance(self.shot.plate, DiskCachedClip):
                plate = DiskCachedClip(self.shot.plate, self.shot.canvas)
                self.shot = replace(self.shot, plate=plate)
            yield
        except OSError as error:
            path = error.filename or "its temporary files (TMPDIR)"
            raise MachineError(f"the solve cannot use {path}: {explain_os_error(error)}") from error
        self.context.cache.evict_entries()


def select_shot_range(plate_frames: range, selected_frames: tuple[int, ...] | None) -> range:
    """Return the shot's frames for the `range` control's sorted value; all if that is empty."""
    if not selected_frames:
        return plate_frames
    first, last = selected_frames[0], selected_frames[-1]
    if first not in plate_frames or last not in plate_frames:
        raise CleanplateError(
            f"the range {first}-{last} goes beyond the plate: "
            f"use frames within {plate_frames[0]}-{plate_frames[-1]}"
        )
    if gap := set(range(first, last + 1)).difference(selected_frames):
        raise CleanplateError(
            f"the range has a gap at frame {min(gap)}, and a shot is consecutive frames: "
            f"give {first}-{last}, and limit what is sampled with sources or written with --frames"
        )
    return range(first, last + 1)
