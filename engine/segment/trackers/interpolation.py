"""Interpolate a mask between two frames by optical flow."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cleanplate.engine.segment.inputs import SegmentInputs
from cleanplate.engine.segment.local_motion import LocalMotion
from cleanplate.engine.segment.logit_mask import LogitMask, estimate_iou
from cleanplate.engine.segment.mask_ops import compute_distance, select_lines


class InterpolationParameters(NamedTuple):
    """Tests of the agreement between the two source masks."""

    min_aligned_iou: float = 0.75  # with their centroids aligned
    max_distance_cells: float = 1.5  # a warped cell farther from the other mask is uncertain
    max_error_levels: float = 40  # a cell with more photometric error in both warps is uncertain


INTERPOLATION = InterpolationParameters()


def interpolate_mask(
    inputs: SegmentInputs, frame: int, masks: Mapping[int, LogitMask], tolerance: float
) -> LogitMask | None:
    """Return the mean of two non-empty `masks`, by frame number, warped to `frame` between them.

    Return None if they differ in shape, or the uncertain fraction of the mask reaches `tolerance`.
    """
    before, after = masks.values()
    offset = (after.centroid - before.centroid) / 2
    estimate = before.translate_mask(offset)
    iou = estimate_iou(estimate, after.translate_mask(-offset))
    if iou < INTERPOLATION.min_aligned_iou or (estimate.box & inputs.sampler.shot.canvas).is_empty:
        return None
    motion = LocalMotion(inputs, frame, estimate, list(masks))
    logits, errors = zip(*(motion.warp_mask(*item) for item in masks.items()), strict=True)
    first, second = logits[0] > 0, logits[1] > 0
    uncertain = first & (np.minimum(*errors) > INTERPOLATION.max_error_levels)
    for mask, other in (first, second), (second, first):
        uncertain |= mask & (compute_distance(other) > INTERPOLATION.max_distance_cells)
    if np.count_nonzero(uncertain) >= tolerance * np.count_nonzero(first):
        return None
    # The mean of two slightly misaligned lines would be negative.
    mean = np.where(select_lines(first | second), np.maximum(*logits), (logits[0] + logits[1]) / 2)
    return LogitMask.from_logits(estimate.window, mean)
