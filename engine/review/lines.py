"""Find straight edges that continue into the hole, and are missing or bent in the fill."""

from dataclasses import dataclass

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask, Points
from cleanplate.engine.image.window import EMPTY_WINDOW, Window
from cleanplate.engine.review.findings import Finding


@dataclass(frozen=True)
class LineParameters:
    """Lengths are in pixels of the image, and gradients in its 8-bit codes per pixel."""

    min_segment_length: float = 14
    max_segment_count: int = 40  # the longest are followed
    flank_length: int = 14  # beside the hole, in which the edge must be unbroken
    min_gradient: float = 8
    min_flank_fraction: float = 0.5  # of a flank's mean gradient, for each of its samples
    search_radius: int = 1  # across the line
    broken_fraction: float = 0.3  # of the flanks' gradient: a weaker edge is missing
    max_hidden_length: int = 48  # over a longer gap, two edges may be in line by chance
    min_gap_length: int = 4
    min_hidden_gap_length: int = 8  # a post or a joint that the plate hides makes a shorter one
    side_offset: int = 2  # from the line to the grey on each side of it,
    max_side_change: float = 25  # which changes more where the object's own edge continues the line
    min_certain_length: int = 20  # the object's edge does not continue a line this far by chance
    max_slope: float = 0.2  # of the gradient in a flank, from the line's normal


PARAMETERS = LineParameters()


def find_broken_lines(plate: Image, result: Image, hole: Mask) -> Finding:
    """Return the missing length of lines, over the side of a square with the area of `hole`.

    The images are uint8 sRGB, and `hole` is boolean. The region is that of the longest gap.
    """
    greys = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (plate, result)]
    detected = cv2.createLineSegmentDetector(cv2.LSD_REFINE_NONE).detect(greys[0])[0]
    segments = np.zeros((0, 2, 2)) if detected is None else detected.reshape(-1, 2, 2)
    lengths = np.linalg.norm(segments[:, 1] - segments[:, 0], axis=1)
    order = np.argsort(-lengths, kind="stable")[: PARAMETERS.max_segment_count]
    axes = (1, 0), (0, 1)
    field = cv2.merge([cv2.Sobel(g, cv2.CV_32F, *a, scale=1 / 8) for g in greys for a in axes])
    grey, gaps = greys[0].astype(np.float32), np.zeros(hole.shape, np.uint8)
    worst_length, worst_region = 0, EMPTY_WINDOW
    for index in order[lengths.take(order) >= PARAMETERS.min_segment_length]:
        for gap in _follow_line(field, grey, hole, segments[index]):
            points = np.rint(gap).astype(np.int32)
            gaps[points[:, 1], points[:, 0]] = 1
            if len(gap) > worst_length:
                worst_length, worst_region = len(gap), Window(*cv2.boundingRect(points))
    region = worst_region.expand_window(PARAMETERS.flank_length) if worst_length else EMPTY_WINDOW
    return Finding(float(gaps.sum() / np.sqrt(max(hole.sum(), 1))), region)


def _follow_line(field: Image, grey: Image, hole: Mask, segment: Points) -> list[Points]:
    """Return the points at which the line through `segment` lacks its edge, for each crossing.

    `field` holds the x and y gradients of the plate, and then of the result. `grey` is the
    plate's.
    """
    direction = (segment[1] - segment[0]) / np.linalg.norm(segment[1] - segment[0])
    normal, reach = direction[::-1] * (-1, 1), int(np.hypot(*field.shape[:2]))
    points = segment.mean(axis=0) + np.arange(-reach, reach)[:, None] * direction
    x, y = points.T
    points = points[(x >= 0) & (y >= 0) & (x <= hole.shape[1] - 1) & (y <= len(hole) - 1)]
    columns, rows = np.rint(points).astype(int).T
    is_inside = hole[rows, columns]
    if not is_inside.any():
        return []
    offsets = np.arange(-PARAMETERS.search_radius, PARAMETERS.search_radius + 1)
    positions = (points + offsets[:, None, None] * normal).astype(np.float32)
    samples = cv2.remap(field, positions[..., 0], positions[..., 1], cv2.INTER_LINEAR)
    plate, result = samples[..., :2] @ normal, samples[..., 2:] @ normal
    along = samples[..., :2] @ direction
    positions = np.add(points, np.outer([-1, 1], PARAMETERS.side_offset * normal)[:, None])
    x_map, y_map = positions.astype(np.float32).transpose(2, 0, 1)
    sides = cv2.remap(grey, x_map, y_map, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    def measure_flank(start: int) -> float:
        """Return the signed gradient of the edge from `start`, or 0 unless it is unbroken."""
        flank = slice(start, start + PARAMETERS.flank_length)
        if start < 0 or flank.stop > len(points) or is_inside[flank].any():
            return 0
        total = plate[:, flank].sum()
        strengths = (np.sign(total) * plate[:, flank]).max(axis=0)
        weakest, slant = strengths.min(), abs(along[:, flank].sum())
        if weakest < PARAMETERS.min_gradient or slant > PARAMETERS.max_slope * abs(total):
            return 0
        mean = float(strengths.mean())
        return mean * np.sign(total) if weakest >= PARAMETERS.min_flank_fraction * mean else 0

    gaps = []
    changes = np.flatnonzero(np.diff(is_inside, prepend=False, append=False))
    for start, end in changes.reshape(-1, 2).tolist():
        before, after = measure_flank(start - PARAMETERS.flank_length), measure_flank(end)
        if not (gradient := before or after):
            continue
        seen, filled = ((each[:, start:end] / gradient).max(axis=0) for each in (plate, result))
        # The line is known to continue as far as the plate shows it, or if it comes out again.
        is_known = np.zeros(end - start, bool)
        for has_flank, outside, step in (before, start - 1, 1), (after, end, -1):
            if has_flank:
                change: Image = np.abs(sides[:, start:end] - sides[:, outside, None]).max(axis=0)
                is_seen = seen > PARAMETERS.min_flank_fraction
                is_seen = np.logical_and.accumulate(is_seen[::step])[::step]
                if is_seen.sum() < PARAMETERS.min_certain_length:
                    is_seen &= change <= PARAMETERS.max_side_change
                is_known |= np.logical_and.accumulate(is_seen[::step])[::step]
        is_weak = filled < PARAMETERS.broken_fraction
        is_spanned = before * after > 0 and end - start <= PARAMETERS.max_hidden_length
        if is_spanned and is_weak.sum() >= PARAMETERS.min_hidden_gap_length:
            is_known[:] = True
        if (is_missing := is_known & is_weak).sum() >= PARAMETERS.min_gap_length:
            gaps.append(points[start:end][is_missing])
    return gaps
