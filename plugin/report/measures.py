"""Measure a fill without a ground truth, and decide which frames need review.

Images are float32 (height, width, 3), display-referred. A `hole` is uint8 and 1 inside.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from msgspec import structs

from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.review.findings import Check, compute_severity
from cleanplate.plugin.report.summary import FrameSummary


@dataclass(frozen=True)
class MeasureParameters:
    """The regions that the measures compare, and the limits at which a frame needs review."""

    ring_width_pixels: int = 16  # around the hole, for the reference grain
    seam_offset_pixels: int = 4  # from the hole's edge to the two reference contours
    min_grain_pixel_count: int = 50  # in the hole and in the ring
    grain_sample_count: int = 4000  # of pixels, at least, where there are more
    grain_clip_quantile: float = 0.75  # stronger responses are image detail
    noise_floor: float = 0.25 / 255  # added to both terms of a ratio, to keep it stable
    seam_limit: float = 1.5
    grain_limit: float = 1.5  # applies to the ratio and to its reciprocal
    changed_outside_uncertainty: float = 10.0
    worst_frame_fraction: float = 0.1  # that a shot's uncertainty averages


PARAMETERS = MeasureParameters()
# On both axes, it has no response to gradients, or to horizontal and vertical lines.
_GRAIN_KERNEL = np.array([1, -2, 1], np.float32)


def add_review_reasons(frame: FrameSummary) -> FrameSummary:
    """Return `frame` with the name of each measure that reaches its limit, and its region."""
    reasons = [reason for reason, value in _compute_uncertainties(frame).items() if value >= 1]
    regions = {reason: box for reason, box in frame.regions.items() if reason in reasons}
    return structs.replace(frame, review_reasons=reasons, regions=regions)


def compute_shot_uncertainty(frames: Sequence[FrameSummary]) -> float:
    """Return the mean, over the worst frames, of each frame's largest scaled measure."""
    values = sorted((max(_compute_uncertainties(frame).values()) for frame in frames), reverse=True)
    return float(np.mean(values[: math.ceil(len(values) * PARAMETERS.worst_frame_fraction)]))


def compute_seam_ratio(image: Image, hole: Mask) -> float | None:
    """Return the step across the hole's edge, over the larger step across a parallel contour.

    It is about 1 for an invisible seam, and None if there is no edge or no such contour.
    """
    blurred = cv2.blur(image, (3, 3))  # grain would otherwise dominate the step
    kernel = np.ones((2 * PARAMETERS.seam_offset_pixels + 1,) * 2, np.uint8)
    masks = hole, cv2.dilate(hole, kernel), cv2.erode(hole, kernel)
    edge_step, *contour_steps = (_compute_boundary_step(blurred, mask) for mask in masks)
    reference_steps = [step for step in contour_steps if step is not None]
    if edge_step is None or not reference_steps:
        return None
    return (edge_step + PARAMETERS.noise_floor) / (max(reference_steps) + PARAMETERS.noise_floor)


def compute_grain_ratio(image: Image, hole: Mask) -> float | None:
    """Return the grain amplitude in the hole over that in its ring, or None if either is small."""
    response = cv2.sepFilter2D(image, -1, _GRAIN_KERNEL, _GRAIN_KERNEL / 6)
    kernel = np.ones((3, 3), np.uint8)
    interior = cv2.erode(hole, kernel) > 0
    dilated = cv2.dilate(hole, kernel, iterations=PARAMETERS.ring_width_pixels)
    ring = dilated > cv2.dilate(hole, kernel)
    if min(map(np.count_nonzero, (interior, ring))) < PARAMETERS.min_grain_pixel_count:
        return None
    return _estimate_amplitude(response, interior) / _estimate_amplitude(response, ring)


def _compute_uncertainties(frame: FrameSummary) -> dict[str, float]:
    """Return each measure, scaled so that its limit is 1. The keys are stored in report.json."""
    grain = math.log(frame.grain_ratio or 1) / math.log(PARAMETERS.grain_limit)
    changed = PARAMETERS.changed_outside_uncertainty * (frame.changed_outside_count > 0)
    return {
        "pixels changed outside the matte": changed,
        **{name: compute_severity(Check(name), v) for name, v in frame.check_values.items()},
        "seam": ((frame.seam_ratio or 1) - 1) / (PARAMETERS.seam_limit - 1),
        "too much grain" if grain > 0 else "too little grain": abs(grain),
    }


def _compute_boundary_step(image: Image, mask: Mask) -> float | None:
    pixels, steps = image.reshape(-1, 3), []
    for stride, differs in (1, mask[:, 1:] != mask[:, :-1]), (mask.shape[1], mask[1:] != mask[:-1]):
        rows, columns = np.divmod(np.flatnonzero(differs), max(differs.shape[1], 1))
        indices = rows * mask.shape[1] + columns
        steps.append(pixels.take(indices + stride, axis=0) - pixels.take(indices, axis=0))
    return float(np.abs(np.concatenate(steps)).mean()) if sum(map(len, steps)) else None


def _estimate_amplitude(response: Image, mask: Mask) -> float:
    """Return the winsorised mean of a sample of `response` within `mask`, plus the noise floor."""
    indices = np.flatnonzero(mask)
    indices = indices[:: max(1, len(indices) // PARAMETERS.grain_sample_count)]
    responses = np.abs(response.reshape(-1, 3).take(indices, axis=0))
    limit = np.quantile(responses, PARAMETERS.grain_clip_quantile)
    return float(np.minimum(responses, limit).mean()) + PARAMETERS.noise_floor
