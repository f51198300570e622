"""Find, over the whole frame, what does not follow the camera between two thumbnails."""

from dataclasses import dataclass

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.motion.camera import Thumbnail, match_gain
from cleanplate.engine.motion.warp import Homography


@dataclass(frozen=True)
class ChangeParameters:
    """Lengths are in thumbnail pixels."""

    min_difference: int = 12  # tone-mapped, from every pixel next to the predicted position
    window_size: int = 5
    min_density: float = 0.15  # of such pixels in the window


PARAMETERS = ChangeParameters()
UNCHANGED, CHANGED, UNKNOWN = 0, 1, 2  # the minimum of two maps prefers a known answer


def detect_change(first: Thumbnail, second: Thumbnail, homography: Homography) -> Mask:
    """Return uint8 over `first`: whether each pixel is CHANGED in `second`, UNCHANGED or UNKNOWN.

    `homography` maps the canvas pixels of `first` to those of `second`.
    """
    matrix = np.linalg.solve(second.to_canvas, homography @ first.to_canvas)
    size, flags = first.grey.shape[::-1], cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    channels = cv2.merge([match_gain(second, first).grey, second.valid * np.uint8(255)])
    warped, valid = cv2.split(cv2.warpPerspective(channels, matrix, size, flags=flags))
    kernel = np.ones((3, 3), np.uint8)
    known: Mask = (cv2.erode(valid, kernel) == 255) & (first.valid > 0)
    excess = cv2.max(
        cv2.subtract(first.grey, cv2.dilate(warped, kernel)),
        cv2.subtract(cv2.erode(warped, kernel), first.grey),
    )
    differs: Image = ((excess > PARAMETERS.min_difference) & known) * np.uint8(255)
    is_changed = cv2.blur(differs, (PARAMETERS.window_size,) * 2) > 255 * PARAMETERS.min_density
    return np.where(known, is_changed, np.uint8(UNKNOWN))
