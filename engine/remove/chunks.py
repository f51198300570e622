"""The chunks stage: cut a long sequence into fixed chunks, each solved from the frames near it.

A chunk is analysed in a span of frames around it. The spans are tried from the shortest: each is
twice as long as the last and serves twice as many chunks, and the final one is the whole sequence.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, pairwise
from typing import NamedTuple

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Mask, Points
from cleanplate.engine.image.window import Window
from cleanplate.engine.motion.warp import Homography
from cleanplate.engine.remove.results import DIRECTIONS
from cleanplate.engine.remove.working_space import WorkingSpace


@dataclass(frozen=True)
class ChunkParameters:
    """Lengths are in frames."""

    max_unsplit_frames: int = 96  # in a shorter sequence, a span would cover most of it
    chunk_frames: int = 32
    fade_frames: int = 3  # that a chunk shares with the next
    margin_frames: int = 16  # on each side of the shortest span
    max_span_fraction: float = 0.7  # of the sequence; a longer span saves too little
    mask_block_frames: int = 64  # in which the mask stages run
    probe_stride: int = 6  # between the frames whose hole is tested against a margin
    probe_point_count: int = 400
    clearance: int = 3  # working pixels around a hole that do not count as revealed


PARAMETERS = ChunkParameters()


class Span(NamedTuple):
    """Frames that are analysed together."""

    frames: range
    targets: range  # those whose holes may be filled from this analysis
    margin: int  # the distance within which a target's hole must be revealed; 0 if it need not be


@dataclass(frozen=True)
class Chunk:
    """Consecutive frames that are blended in order, from one analysis."""

    core: range  # the cores partition the sequence
    frames: range  # `core`, and the start of the next core
    spans: tuple[Span, ...]  # from the shortest; the last is the whole sequence

    def compute_weight(self, frame: int) -> float:
        """Return the weight of this chunk in `frame`, where it fades in over the previous one."""
        return min(1, (frame - self.core.start + 1) / (PARAMETERS.fade_frames + 1))


def split_frames(frames: range, length: int) -> list[range]:
    """Return consecutive ranges of `length`. The last is 0.5 to 1.5 times as long."""
    if len(frames) <= PARAMETERS.max_unsplit_frames:
        return [frames]
    starts = frames[: len(frames) - length // 2 + 1 : length]
    return [range(*bounds) for bounds in pairwise([*starts, frames.stop])]


def plan_chunks(frames: range, has_distant_inputs: bool) -> list[Chunk]:
    """Return the chunks of a sequence. With `has_distant_inputs`, all are analysed together."""
    cores, chunks = split_frames(frames, PARAMETERS.chunk_frames), []
    for index, core in enumerate(cores):
        spans = []
        for size in (1 << level for level in count()):
            block = cores[index - index % size :][:size]
            targets = _extend_range(range(block[0].start, block[-1].stop), frames)
            margin = size * PARAMETERS.margin_frames
            start, stop = targets.start - margin, targets.stop + margin
            span = range(max(start, frames.start), min(stop, frames.stop))
            if has_distant_inputs or len(span) > PARAMETERS.max_span_fraction * len(frames):
                break
            spans.append(Span(span, targets, margin))
        chunks.append(Chunk(core, _extend_range(core, frames), (*spans, Span(frames, frames, 0))))
    return chunks


def is_revealed_nearby(
    space: WorkingSpace, homographies: Mapping[int, Homography], span: Span
) -> bool:
    """Return whether, by the camera's motion, frames within the margin show the targets' holes.

    `homographies` maps each frame of the span to the next.
    """
    targets = [frame for frame in space.hole_frames if frame in span.targets]
    for target in {*targets[:: PARAMETERS.probe_stride], targets[-1]}:
        points = _sample_hole(space, target)
        hidden = np.ones(len(points), bool)
        for direction in DIRECTIONS:
            homography = np.eye(3)
            for frame in range(target, target + direction * span.margin, direction):
                if frame + direction not in span.frames or not hidden.any():
                    break
                step = homographies[min(frame, frame + direction)]
                homography = np.linalg.matrix_power(step, direction) @ homography
                positions = cv2.perspectiveTransform(points[None], homography)[0]
                hidden &= _find_hidden_points(space, frame + direction, positions)
        if hidden.any():
            return False
    return True


def _extend_range(core: range, frames: range) -> range:
    return range(core.start, min(core.stop + PARAMETERS.fade_frames, frames.stop))


def _sample_hole(space: WorkingSpace, frame: int) -> Points:
    """Return (count, 2): evenly spaced pixels of the hole of `frame`."""
    window = space.masks.core.get_window(frame)
    pixels = cv2.findNonZero(space.masks.core.read_mask(frame, window)).reshape(-1, 2)
    pixels = pixels[:: 1 + len(pixels) // PARAMETERS.probe_point_count]
    return np.asarray(pixels + np.array(window[:2]), np.float32)


def _find_hidden_points(space: WorkingSpace, frame: int, points: Points) -> Mask:
    """Return which of `points` (count, 2) are excluded on `frame`, or off the canvas."""
    canvas = space.canvas
    hidden = ~((points >= 0) & (points < canvas[2:])).all(axis=1)
    pixels = points[~hidden].astype(np.int32)
    if len(pixels):
        window = Window(*cv2.boundingRect(pixels))
        excluded = space.masks.read_excluded(frame, window, PARAMETERS.clearance * space.scale)
        x, y = (pixels - window[:2]).T
        hidden[~hidden] = excluded[y, x]
    return np.asarray(hidden)
