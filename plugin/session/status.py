"""The text of a node's status line. The shim recognises its first word."""

from collections.abc import Collection, Sequence

from cleanplate.engine.storage.solve import Solve
from cleanplate.errors import format_frames
from cleanplate.plugin.session.host import FULL_SCALE, Scale

MAX_FRAMES_TEXT_LENGTH = 60


def describe_solve(
    solve: Solve, scale: Scale, doubtful_frames: Collection[int] | None, notes: Sequence[str]
) -> str:
    """Return the status of an unlocked `solve` that was made at `scale`.

    `doubtful_frames` is None before the solve is reviewed. `notes` name the devices.
    """
    state = "Solved" if scale == FULL_SCALE else f"Solved at {scale[1]:.0%} size"
    if solve.unsolved_frames:
        count = len(solve.frames)
        state += f" on {count - len(solve.unsolved_frames)} of {count} frames"
    return "\n".join([f"{state}. {_describe_doubts(solve, doubtful_frames)}", *notes])


def describe_lock(solve: Solve, doubtful_frames: Collection[int] | None) -> str:
    """Return the status of a node that renders the saved `solve`."""
    frames = format_frames(list(solve.frames))
    doubts = _describe_doubts(solve, doubtful_frames) if doubtful_frames else ""
    return f"Locked: {frames}. {doubts}".strip()


def _describe_doubts(solve: Solve, frames: Collection[int] | None) -> str:
    if frames is None:
        text = "Analyse finds the doubtful frames."
    elif not frames:
        text = "No frame is doubtful."
    elif len(listed := format_frames(list(frames))) <= MAX_FRAMES_TEXT_LENGTH:
        text = f"Doubtful: {listed}."
    else:
        text = f"{len(frames)} frames are doubtful."
    paint_index = solve.metadata.get("paint")
    return text if paint_index is None else f"{text}\nPaint frame {solve.frames[paint_index]}."
