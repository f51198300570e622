"""Find the frames on which a finished track is uncertain, so that the artist can check them."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from cleanplate.engine.segment.detection import DetectionStore


class UncertaintyParameters(NamedTuple):
    """The signs of a tracking error."""

    min_predicted_iou: float = 0.6
    max_iou_drop: float = 0.2  # below the track's median predicted IoU
    context_frames: int = 3  # an area is compared with the medians of this many on each side
    max_area_ratio: float = 1.5
    max_dropout_frames: int = 4  # a longer absence is taken to be an occlusion


UNCERTAINTY = UncertaintyParameters()


def list_uncertain_frames(store: DetectionStore, subshot: range) -> list[int]:
    """Return the frames of `subshot`, ascending, on which the mask in `store` may be wrong.

    These have a low predicted IoU, an area far above or far below that on both sides, or no mask
    for a few frames. Steady growth, entering and leaving the frame are not uncertain.
    """
    detections = map(store.__getitem__, subshot)
    areas, ious = np.array([(d.object_mask.area, d.predicted_iou) for d in detections]).T
    is_present = areas > 0
    if not is_present.any():
        return []
    typical_iou = float(np.median(ious[is_present]))
    min_iou = max(UNCERTAINTY.min_predicted_iou, typical_iou - UNCERTAINTY.max_iou_drop)
    is_uncertain = is_present & (ious < min_iou)
    count, ratio = UNCERTAINTY.context_frames, UNCERTAINTY.max_area_ratio
    for index in 1 + np.flatnonzero(is_present[1:-1]):
        sides = areas[max(0, index - count) : index], areas[index + 1 : index + 1 + count]
        if all(side.all() for side in sides):  # otherwise the object is entering or leaving
            low, high = sorted(np.median(side) for side in sides)
            is_uncertain[index] |= not low / ratio <= areas[index] <= high * ratio
    runs = [list(run) for _, run in groupby(range(len(subshot)), is_present.__getitem__)]
    for run in runs[1:-1]:
        is_uncertain[run] |= not is_present[run[0]] and len(run) <= UNCERTAINTY.max_dropout_frames
    return [subshot[index] for index in np.flatnonzero(is_uncertain)]
