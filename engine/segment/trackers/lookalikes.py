"""Separate the tracked object from a look-alike that SAM 2 merged with it or selected instead.

Growth alone is no evidence of a merge: objects approach the camera, turn and extend their limbs.
"""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.grid import select_components
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.crops import CropSampler
from cleanplate.engine.segment.keyframes.prompted_crop import (
    Candidate,
    compare_colours,
    create_box_clicks,
    create_interior_clicks,
)
from cleanplate.engine.segment.logit_mask import LogitMask
from cleanplate.engine.segment.mask_ops import (
    CERTAIN_LOGIT,
    Vector,
    compute_coverage,
    compute_distance,
    compute_iou,
    compute_mean_side,
    dilate_mask,
)
from cleanplate.onnx_models.sam2.model import Click


class LookalikeParameters(NamedTuple):
    """Template matching, and the evidence that a mask contains a second object."""

    template_side_pixels: int = 32  # the mean side to which a larger object is downsampled
    template_border_pixels: int = 2  # of background, so that a flat area does not match
    max_match_error: float = 0.25  # a fraction of the median error over the searched window
    max_part_distance: float = 0.5  # from the expected mask, as a fraction of its mean side
    min_shape_iou: float = 0.7  # of the separated object with its expected mask
    min_predicted_iou: float = 0.75
    min_other_fraction: float = 0.2  # the look-alike's visible area over the object's
    min_colour_similarity: float = 0.5  # the intersection of the two colour histograms
    min_other_coverage: float = 0.7  # a mask of the look-alike covers this much of it
    max_object_coverage: float = 0.2  # and at most this much of the object


LOOKALIKE = LookalikeParameters()


def match_nearest_copy(
    sampler: CropSampler, mask: LogitMask, frames: tuple[int, int], window: Window, offset: Vector
) -> Vector | None:
    """Return the offset of the copy of an object that is nearest to the predicted `offset`.

    The object has `mask` on the first of `frames`, and is searched for in `window` of the second.
    Offsets are in canvas pixels. Return None if nothing in `window` resembles it closely.
    """
    step = max(1.0, float(compute_mean_side(mask.box)) / LOOKALIKE.template_side_pixels)
    border = LOOKALIKE.template_border_pixels
    box = mask.box.expand_window(round(border * step)) & sampler.shot.canvas
    if box.is_empty or (np.array(box[2:]) >= window[2:]).any():
        return None
    template, image = (
        sampler.view.convert_to_srgb(
            sampler.shot.plate.read_window(frame, region),
            [max(1, round(side / step)) for side in region.shape],
        ).astype(np.float32)
        for frame, region in zip(frames, (box, window), strict=True)
    )
    weights = dilate_mask(mask.resample_logits(box, template.shape[:2]) > 0, border)
    errors = cv2.matchTemplate(image, template, cv2.TM_SQDIFF, mask=weights.astype(np.float32))
    is_minimum = errors <= cv2.erode(errors, np.ones((5, 5), np.uint8))
    matches = np.argwhere(is_minimum & (errors < LOOKALIKE.max_match_error * np.median(errors)))
    if not len(matches):
        return None
    offsets = step * matches[:, ::-1] + np.subtract(window[:2], box[:2])
    return np.asarray(offsets[np.linalg.norm(offsets - offset, axis=1).argmin()])


def remove_distant_components(mask: LogitMask, expected: LogitMask) -> LogitMask:
    """Return `mask` without components far from `expected`, if the rest has the expected shape."""
    detected, region = mask.logits > 0, expected.resample_logits(mask.window, mask.logits.shape) > 0
    radius = LOOKALIKE.max_part_distance * compute_mean_side(expected.box) / min(mask.cell_size)
    near = select_components(detected, compute_distance(region) <= radius)
    if compute_coverage(near, region) < LOOKALIKE.min_shape_iou:
        return mask
    is_distant = dilate_mask(detected & ~near, 2) & ~near
    return LogitMask.from_logits(mask.window, np.where(is_distant, -CERTAIN_LOGIT, mask.logits))


def separate_lookalike(
    predict_masks: Callable[[list[Click]], list[Candidate]],
    image: Image,
    detected: Mask,
    expected: Mask,
) -> Candidate | None:
    """Return the object at `expected` if the rest of `detected` is another, similar object.

    Masks and clicks are in cells of the logits of the uint8 `image`.
    """
    if not expected.any():
        return None
    candidates = predict_masks(create_box_clicks(Window.from_mask(expected)))
    best = max(candidates, key=lambda c: compute_iou(c.mask, expected) + c.predicted_iou)
    other = detected & ~dilate_mask(best.mask, 1)
    if (
        compute_iou(best.mask, expected) < LOOKALIKE.min_shape_iou
        or best.predicted_iou < LOOKALIKE.min_predicted_iou
        or np.count_nonzero(other) < LOOKALIKE.min_other_fraction * best.area
        or compare_colours(image, best.mask, other) < LOOKALIKE.min_colour_similarity
    ):
        return None
    is_separate = compute_coverage(detected, best.mask) < LOOKALIKE.max_object_coverage or any(
        candidate.predicted_iou > LOOKALIKE.min_predicted_iou
        and compute_coverage(candidate.mask, other) > LOOKALIKE.min_other_coverage
        and compute_coverage(candidate.mask, best.mask) < LOOKALIKE.max_object_coverage
        for candidate in predict_masks(create_interior_clicks(other, 2))
    )
    return best if is_separate else None
