"""A shot's doubtful frames: as a saved solve stores them, and as a run names them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import msgspec

from cleanplate.engine.review.findings import Findings, select_doubts
from cleanplate.engine.storage.solve import Solve
from cleanplate.errors import format_frames

Doubts = dict[int, list[str]]  # by frame number, the reasons of each doubtful frame

METADATA_KEY = "doubtful"  # by reason, the indices of its frames
DISPLAY_NAMES = {"invented area": "inpainted area"}  # of the reasons whose stored name differs


def list_doubts(findings: Mapping[int, Findings]) -> Doubts:
    """Return the checks that reach their limits, on the frames that have any."""
    doubts = {frame: list(map(str, select_doubts(each))) for frame, each in findings.items()}
    return {frame: reasons for frame, reasons in doubts.items() if reasons}


def attach_doubts(solve: Solve, doubts: Doubts) -> Solve:
    """Return `solve` with `doubts` in its metadata, so that a render needs no review."""
    frames = _group_by_reason(doubts)
    indices = {reason: list(map(solve.frames.index, frames[reason])) for reason in frames}
    return replace(solve, metadata=solve.metadata | {METADATA_KEY: indices})


def read_doubts(solve: Solve) -> Doubts | None:
    """Return the doubts that `solve` stores, or None if it has no valid record of them."""
    try:
        indices = msgspec.convert(solve.metadata.get(METADATA_KEY), dict[str, set[int]])
    except msgspec.ValidationError:
        return None
    return {
        frame: reasons
        for index, frame in enumerate(solve.frames)
        if (reasons := [reason for reason in indices if index in indices[reason]])
    }


def describe_doubts(doubts: Mapping[int, Iterable[str]] | None) -> str:
    """Return one line that lists the frames of each reason, the most frequent reason first."""
    if doubts is None:
        return "This saved solve does not list its doubtful frames: --report finds them"
    frames = _group_by_reason(doubts)
    ordered = sorted(frames, key=lambda reason: -len(frames[reason]))
    parts = [
        f"{DISPLAY_NAMES.get(name, name)} on {format_frames(frames[name])}" for name in ordered
    ]
    return f"Doubtful: {'; '.join(parts)}" if parts else "No frame is doubtful"


def _group_by_reason(doubts: Mapping[int, Iterable[str]]) -> dict[str, list[int]]:
    frames = defaultdict[str, list[int]](list)
    for frame, reasons in doubts.items():
        for reason in reasons:
            frames[reason].append(frame)
    return frames
