"""End a pass from a correction where it rejoins the track that was corrected.

Once the difference that the strokes made has died out, the earlier pass is used instead, which an
interactive job has cached. The result is a function of the prompts and their order alone.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from cleanplate.engine.image.grid import dilate_mask
from cleanplate.engine.segment.detection import Detection
from cleanplate.engine.segment.logit_mask import LogitMask, resample_to_common_grid


class RejoinParameters(NamedTuple):
    """A difference is the area of each mask that is not within a cell of the other."""

    max_remaining_fraction: float = 0.35  # of the difference on the corrected frame
    negligible_fraction: float = 0.001  # of the object's area: such a correction changed nothing...
    noise_fraction: float = 0.005  # ...and is compared with the usual difference of two passes
    agreeing_frames: int = 6  # consecutive; an added part may be hidden for a moment
    max_compared_frames: int = 24  # a correction that lasts longer is tracked to the end
    min_predicted_iou: float = 0.6  # of the earlier pass, while it is used
    max_area_ratio: float = 1.5  # between its consecutive masks


REJOIN = RejoinParameters()


def rejoin_pass(
    keyframe: Detection,
    own: Iterator[Detection],
    earlier: Iterator[Detection],
    check_cancelled: Callable[[], None],
) -> Iterator[Detection]:
    """Yield the detections after a corrected `keyframe`: `own`, until it agrees with `earlier`.

    `earlier` starts on the corrected frame, and `own` on the next. If `earlier` later ends or
    becomes uncertain, `own` is tracked up to that frame and used from there on.
    """
    mask = keyframe.object_mask
    difference = measure_difference(mask, next(earlier).object_mask)
    tolerance = REJOIN.max_remaining_fraction * difference
    if difference <= REJOIN.negligible_fraction * mask.area:
        tolerance = REJOIN.noise_fraction * mask.area
    agreeing_count, skipped_count = 0, 0
    for _, other, detection in zip(range(REJOIN.max_compared_frames), earlier, own, strict=False):
        yield detection
        mask = other.object_mask
        agrees = not mask.is_empty and measure_difference(detection.object_mask, mask) <= tolerance
        agreeing_count = agreeing_count + 1 if agrees else 0
        if agreeing_count == REJOIN.agreeing_frames:
            for other in earlier:
                if not _is_reliable(other, mask):
                    break
                yield other
                mask, skipped_count = other.object_mask, skipped_count + 1
            break
    for index, detection in enumerate(own):
        check_cancelled()
        if index >= skipped_count:
            yield detection


def measure_difference(first: LogitMask, second: LogitMask) -> float:
    """Return the area, in canvas pixels, by which two masks differ beyond the noise of an edge."""
    if first.is_empty or second.is_empty:
        return first.area + second.area
    window, logits = resample_to_common_grid([first, second])
    one, other = (each > 0 for each in logits)
    differs = (one & ~dilate_mask(other, 1)) | (other & ~dilate_mask(one, 1))
    return float(np.mean(differs)) * window.width * window.height


def _is_reliable(detection: Detection, previous: LogitMask) -> bool:
    smaller, larger = sorted((detection.object_mask.area, previous.area))
    is_steady = larger <= REJOIN.max_area_ratio * smaller
    return is_steady and detection.predicted_iou >= REJOIN.min_predicted_iou
