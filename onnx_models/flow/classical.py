"""Flow by dense inverse search (DIS; Kroeger et al., 2016). It is FlowNet's initial estimate."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from cleanplate.onnx_models.arrays import Image

MIN_SIDE_PIXELS = 32  # OpenCV's DIS rejects smaller images


@dataclass(frozen=True)
class DisParameters:
    """One quality preset of the search."""

    descent_iterations: int = 8
    refinement_iterations: int = 2  # of variational refinement
    patch_stride_pixels: int = 4


ACCURATE_DIS, FAST_DIS = DisParameters(), DisParameters(12, 0)


class FlowEstimate(NamedTuple):
    """Flow and its confidence, at half the resolution of the frames."""

    flow: Image  # (rows, columns, 2): x and y, in full-resolution pixels
    confidence: Image  # (rows, columns): 0 to 1


def get_half_size(frame: Image) -> tuple[int, int]:
    """Return the (width, height) of `frame` at half resolution, rounded up."""
    return (frame.shape[1] + 1) // 2, (frame.shape[0] + 1) // 2


def estimate_dis_flow(first: Image, second: Image, fast: bool = False) -> FlowEstimate:
    """Return the flow from `first` to `second`. `fast` trades accuracy for time.

    Both are grey (height, width), 0 to 255, and NaN where masked. The confidence is 0 where either
    is masked and 1 elsewhere.
    """
    width, height = get_half_size(first)
    half_images = [
        cv2.resize(grey.astype(np.float32, copy=False), (width, height), None, 0, 0, cv2.INTER_AREA)
        for grey in (first, second)
    ]
    visible = np.isfinite(half_images[0] + half_images[1]).astype(np.float32)
    padding = (
        0,
        max(0, MIN_SIDE_PIXELS - height),
        0,
        max(0, MIN_SIDE_PIXELS - width),
        cv2.BORDER_REPLICATE,
    )
    images = [cv2.copyMakeBorder(half, *padding) for half in fill_masked_pair(*half_images)]
    parameters = FAST_DIS if fast else ACCURATE_DIS
    solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    solver.setFinestScale(0)
    solver.setPatchStride(parameters.patch_stride_pixels)
    solver.setGradientDescentIterations(parameters.descent_iterations)
    solver.setVariationalRefinementIterations(parameters.refinement_iterations)
    flow = solver.calc(images[0], images[1], None)  # type: ignore[call-overload]
    return FlowEstimate(2 * flow[:height, :width], visible)


def fill_masked_pair(first: Image, second: Image) -> list[Image]:
    """Return both float32 grey frames as uint8 with equal means, for a method without masks.

    Pixels that are NaN in either get the same smooth fill in both, so that the outline of a hole is
    not tracked as a feature.
    """
    masked = ~np.isfinite(first + second)
    first, second = (np.where(masked, np.float32(0), image) for image in (first, second))
    visible = (~masked).astype(np.float32)
    visible_count = max(float(visible.sum()), 1)
    second += (first.sum() - second.sum()) / visible_count
    if masked.any():
        local_sum = cv2.blur(first, (9, 9)) + 1e-3 * first.sum() / visible_count
        smooth_fill = local_sum / (cv2.blur(visible, (9, 9)) + 1e-3)
        first, second = (np.where(masked, smooth_fill, image) for image in (first, second))
    return [image.clip(0, 255).astype(np.uint8) for image in (first, second)]
