"""Compare the fill with another frame of the result, along the optical flow between them.

Images are uint8 sRGB (height, width, 3), and masks are boolean.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from cleanplate.engine.image.arrays import GridField, Image, Mask
from cleanplate.engine.image.grid import dilate_mask
from cleanplate.engine.image.window import Window
from cleanplate.engine.review.findings import Finding


@dataclass(frozen=True)
class ConsistencyParameters:
    """Lengths are in pixels of the images, and errors in their 8-bit codes."""

    min_side: int = 32  # of an image whose flow can be measured
    ring_width: int = 24
    patch_side: int = 7  # an error is the mean over such a square
    shift_tolerance: float = 0.3  # misalignment that is not an error
    ring_quantile: float = 0.97  # of the ring's errors: what the plate itself does
    error_floor: float = 4  # is added to that, since a smaller error is invisible
    min_ring_count: int = 200
    worst_count: int = 50  # the fill's error is the smallest among this many worst pixels


PARAMETERS = ConsistencyParameters()


def estimate_flow(image: Image, other: Image, initial: GridField | None = None) -> GridField:
    """Return the displacement (height, width, 2) of each pixel of `image` in `other`."""
    search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    search.setFinestScale(1)
    first, second = (cv2.cvtColor(each, cv2.COLOR_RGB2GRAY) for each in (image, other))
    return search.calc(first, second, None if initial is None else initial.copy())  # type: ignore[arg-type]


def warp_image(image: Image, flow: GridField) -> Image:
    """Return float32 `image` at the positions that `flow` points to, and NaN outside it."""
    rows, columns = np.indices(flow.shape[:2], np.float32)
    x, y = columns + flow[..., 0], rows + flow[..., 1]
    values = image.astype(np.float32, copy=False)
    return cv2.remap(values, x, y, cv2.INTER_LINEAR, borderValue=(np.nan,) * 4)


def chain_flows(first: GridField, second: GridField) -> GridField:
    """Return the flow of `first` followed by `second`, whose median continues it at the edges."""
    step = warp_image(second, first)
    median: GridField = np.median(second[::8, ::8], axis=(0, 1))
    completed: GridField = np.where(np.isnan(step), median, step)
    return cv2.add(first, completed)


def compare_frames(image: Image, other: Image, flow: GridField, hole: Mask) -> Finding | None:
    """Return the worst local error in `hole` over the typical worst in the ring around it.

    The region is in the pixels of `image`. It is None if the frames overlap too little.
    """
    side, warped = PARAMETERS.patch_side, warp_image(other, flow)
    is_valid = ~dilate_mask(np.isnan(warped[..., 0]), side // 2 + 1)
    inside, ring = hole & is_valid, dilate_mask(hole, PARAMETERS.ring_width) & ~hole & is_valid
    if inside.sum() < PARAMETERS.worst_count or ring.sum() < PARAMETERS.min_ring_count:
        return None
    own, warped = cv2.blur(image.astype("f"), (3, 3)), cv2.blur(cv2.patchNaNs(warped), (3, 3))
    own_mean, warped_mean = (np.mean(cv2.mean(each, ring.view("B"))[:3]) for each in (own, warped))
    warped *= np.float32((own_mean + 1) / (warped_mean + 1))  # a change of exposure is no error
    contrast = cv2.morphologyEx(own, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    excess = cv2.scaleAdd(contrast, -PARAMETERS.shift_tolerance / 2, cv2.absdiff(own, warped))
    largest: Mask = np.maximum.reduce(cv2.split(excess))
    errors: Mask = cv2.blur(largest.clip(0), (side, side))
    reference = np.quantile(errors[ring], PARAMETERS.ring_quantile) + PARAMETERS.error_floor
    worst = np.partition(errors[inside], -PARAMETERS.worst_count)[-PARAMETERS.worst_count]
    region = Window.from_mask(inside & (errors >= worst)).expand_window(side)
    return Finding(float(worst / reference), region)
