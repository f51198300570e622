"""Convert the tracked detections of one frame to the shapes that a solve stores."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cleanplate.engine.segment.detection import DetectionStore
from cleanplate.engine.segment.inputs import SegmentInputs
from cleanplate.engine.segment.local_motion import MOTION, LocalMotion
from cleanplate.engine.segment.logit_mask import EMPTY_MASK, LogitMask, estimate_overlap
from cleanplate.engine.segment.matting.blur import BLUR, MotionBlur, measure_blur
from cleanplate.engine.segment.matting.edges import ObjectShape
from cleanplate.engine.segment.trackers.conflicts import CONFLICT, is_conflict


class SmoothingParameters(NamedTuple):
    """Temporal smoothing of logits."""

    error_scale_levels: float = 10  # the photometric error at which a neighbour's weight is 1/e
    max_logit: float = 5


SMOOTHING = SmoothingParameters()
REFINEMENT_KEY = SMOOTHING, MOTION, BLUR, CONFLICT  # for cache keys


def refine_frame(
    inputs: SegmentInputs,
    frame: int,
    detections: Mapping[str, DetectionStore],
    prompted_names: Collection[str],
) -> dict[str, ObjectShape]:
    """Return each object's shape on `frame`: smoothed, with its blur, and with overlaps resolved.

    The objects in `prompted_names` have prompts on `frame`, so their masks are not changed.
    """
    subshot = next(subshot for subshot in inputs.subshots if frame in subshot)
    neighbours = [neighbour for neighbour in (frame - 1, frame + 1) if neighbour in subshot]
    shapes = {}
    for name, store in detections.items():
        detection = store[frame]
        mask, blur = detection.object_mask, MotionBlur()
        if not mask.is_empty:
            motion = LocalMotion(inputs, frame, mask, neighbours)
            blur = measure_blur(motion)
            if name not in prompted_names:
                mask = _smooth_temporally(motion, {n: store[n].object_mask for n in neighbours})
        shapes[name] = ObjectShape(mask, detection.visible_wires, blur)
    masks = [shape.object_mask for shape in shapes.values()]
    for name, mask in zip(detections, masks, strict=True):
        if name not in prompted_names:
            shapes[name] = replace(shapes[name], object_mask=_resolve_overlaps(mask, masks))
    return shapes


def _smooth_temporally(motion: LocalMotion, neighbours: Mapping[int, LogitMask]) -> LogitMask:
    """Return the object's mask averaged with its `neighbours`, where their warps are accurate."""
    logits, limit = motion.object_mask.logits.astype(np.float32), SMOOTHING.max_logit
    change, total_weight = np.zeros_like(logits), np.ones_like(logits)
    for frame, mask in neighbours.items():
        if not mask.is_empty:
            warped, error = motion.warp_mask(frame, mask)
            weight = np.exp(-np.square(error / SMOOTHING.error_scale_levels))
            change += weight * (warped.clip(-limit, limit) - logits.clip(-limit, limit))
            total_weight += weight
    return LogitMask.from_logits(motion.object_mask.window, logits + change / total_weight)


def _resolve_overlaps(mask: LogitMask, all_masks: list[LogitMask]) -> LogitMask:
    """Return `mask` without the cells where an adjoining mask is more confident.

    Masks that overlap substantially, such as one inside another, do not affect each other.
    """
    logits = mask.logits.astype(np.float32)
    for other in all_masks:
        if other is not mask and estimate_overlap(mask, other) and not is_conflict(mask, other):
            other_logits = other.resample_logits(mask.window, logits.shape)
            logits = np.minimum(logits, mask.logits - other_logits.clip(0))
    return EMPTY_MASK if mask.is_empty else LogitMask.from_logits(mask.window, logits)
