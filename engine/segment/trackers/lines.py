"""Keep tracking a straight line, such as a rope, on which SAM 2's logits have turned negative."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Mask
from cleanplate.engine.segment.mask_ops import Logits, dilate_mask, select_lines


class LineParameters(NamedTuple):
    """What continues a line of the previous mask. Lengths are in cells of the logits."""

    ridge_side: int = 5  # a ridge is narrower than this
    min_ridge_height: float = 1  # in logits, above its surroundings
    min_logit: float = -5
    min_length: int = 14
    max_gap: int = 3
    max_shift: int = 5
    max_turn_radians: float = 0.2
    line_logit: float = 1  # that a continued line gets


LINES = LineParameters()


def continue_lines(logits: Logits, evidence: Logits, previous_mask: Mask) -> Logits:
    """Return `logits`, raised on the ridges of `evidence` beside the lines of `previous_mask`."""
    previous_lines = select_lines(previous_mask)
    if not len(previous := _find_segments(previous_lines)):
        return logits
    kernel = np.ones((LINES.ridge_side,) * 2, np.uint8)
    heights = cv2.morphologyEx(cv2.blur(evidence, (2, 2)), cv2.MORPH_TOPHAT, kernel)
    is_ridge = (heights > LINES.min_ridge_height) & (evidence > LINES.min_logit)
    segments = _find_segments(is_ridge & dilate_mask(previous_lines, LINES.max_shift))
    turns = np.subtract.outer(_compute_angles(segments), _compute_angles(previous))
    is_parallel = (np.abs(np.sin(turns)) < LINES.max_turn_radians).any(axis=1)
    lines = cv2.polylines(np.zeros(logits.shape, np.uint8), list(segments[is_parallel]), False, [1])
    is_line = dilate_mask(lines > 0, 1) & is_ridge
    return np.where(is_line, np.maximum(logits, LINES.line_logit), logits)


def _find_segments(mask: Mask) -> NDArray[np.int32]:
    """Return the straight segments of `mask`: (count, 2 ends, x and y)."""
    length, gap = LINES.min_length, LINES.max_gap
    segments = cv2.HoughLinesP(mask.view(np.uint8), 1, np.pi / 90, length, None, length, gap)
    return np.array([] if segments is None else segments, np.int32).reshape(-1, 2, 2)


def _compute_angles(segments: NDArray[np.int32]) -> NDArray[np.float64]:
    x, y = (segments[:, 1] - segments[:, 0]).T
    return np.asarray(np.arctan2(y, x))
