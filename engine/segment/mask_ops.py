"""Operations on boolean masks (rows, columns), logits and sampling grids."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Image, Mask, Points
from cleanplate.engine.image.window import Window

Logits = NDArray[Any]  # (rows, columns) of float; positive on the object
Vector = NDArray[Any]  # (2,): x and y, or width and height
CERTAIN_LOGIT = 10.0


def compute_iou(first: Mask, second: Mask) -> float:
    """Return the intersection over union of two masks; 0 if both are empty."""
    return compute_coverage(first & second, first | second)


def compute_coverage(mask: Mask, region: Mask) -> float:
    """Return the fraction of `region` that `mask` covers; 0 if `region` is empty."""
    return int(np.count_nonzero(mask & region)) / max(1, int(np.count_nonzero(region)))


def compute_mean_side(window: Window) -> np.float64:
    """Return the geometric mean of the width and height of `window`."""
    return np.float64(np.sqrt(window.width * window.height))


def convert_to_logits(mask: Mask) -> Logits:
    """Return float32 CERTAIN_LOGIT inside `mask`, and its negative outside."""
    return np.where(mask, np.float32(CERTAIN_LOGIT), np.float32(-CERTAIN_LOGIT))


def compute_distance(mask: Mask) -> Image:
    """Return the float32 distance from each pixel to the nearest pixel of `mask`."""
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)


def find_boundary(mask: Mask) -> Mask:
    """Return the pixels of `mask` that have a 4-neighbour outside it."""
    return np.asarray(mask & (compute_distance(~mask) <= 1))


def dilate_mask(mask: Mask, radius: float) -> Mask:
    """Return `mask` dilated by a square that extends `radius` pixels, rounded, on each side."""
    side = 2 * round(radius) + 1
    return cv2.dilate(mask.view(np.uint8), np.ones((side, side), np.uint8)).view(bool)


def select_thick_parts(mask: Mask, radius: int = 2) -> Mask:
    """Return `mask` without its lines: its opening by a square that extends `radius` pixels."""
    return dilate_mask(~dilate_mask(~mask, radius), radius)


def select_lines(mask: Mask) -> Mask:
    """Return the pixels of `mask` that are not within 2 pixels of its thick parts."""
    return np.asarray(mask & ~dilate_mask(select_thick_parts(mask), 2))


def fill_holes(mask: Mask) -> Mask:
    """Return `mask` with every enclosed region set."""
    solid = mask.astype(np.uint8)
    contours = cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return cv2.drawContours(solid, contours, -1, [1], cv2.FILLED) > 0


def create_pixel_grid(shape: Sequence[int]) -> Points:
    """Return the float32 (x, y) of every pixel, shaped (rows, columns, 2)."""
    return np.asarray(cv2.merge(list(np.indices(shape, np.float32)[::-1])))


def sample_image(image: Image, positions: Points, border: int = cv2.BORDER_REPLICATE) -> Image:
    """Return bilinear samples of `image` at `positions` (rows, columns, 2), in pixels."""
    positions = positions.astype(np.float32, copy=False)
    no_map: Any = None
    return np.asarray(cv2.remap(image, positions, no_map, cv2.INTER_LINEAR, None, border))
