"""The dense motion that remains after the camera's, estimated on unmasked pixels."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from cleanplate.engine.image.arrays import GridField, Image, Points
from cleanplate.engine.image.grid import PIXELS_PER_CELL, dilate_mask
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.motion.align import Aligner, GreyImage
from cleanplate.engine.motion.flow import FlowEstimator
from cleanplate.engine.motion.warp import Warp, create_canvas_matrix


@dataclass(frozen=True)
class TranslationSearchParameters:
    """The exhaustive search that initialises the motion of an isolated object."""

    radius: int = 16  # pixels at half the working scale
    occlusion_penalty: float = 0.03  # penalises translations that mask most of the object


PARAMETERS = TranslationSearchParameters()
_ZERO_OFFSET = np.zeros(2, np.float32)


class ResidualFlow(NamedTuple):
    """Unregularised flow on a grid."""

    warp: Warp
    measured: GridField  # bool: the cells that are visible in both frames, with a margin
    confidence: GridField  # 0 to 1


def estimate_residual(
    flow: FlowEstimator, pair: Aligner, camera: Warp, offset: Points = _ZERO_OFFSET
) -> ResidualFlow:
    """Return `camera` plus the flow between the two images of `pair` once it is compensated.

    `offset` (x, y; pixels) is the initial estimate, and the residual assumed inside a hole.
    """
    grid, translation = camera.grid, np.vstack([np.c_[np.eye(2), offset], [0, 0, 1]])
    target = _stabilise_image(pair.target, Warp.from_homography(grid))
    source = _stabilise_image(
        pair.source, Warp.from_homography(grid, camera.homography @ translation)
    )
    estimate = flow.estimate_flow(target, source)
    masked: Image = dilate_mask(np.isnan(_halve_image(target + source)), 1).astype(np.float32)
    residual, confidence, masked = (
        cv2.resize(field, grid.size, interpolation=cv2.INTER_AREA) for field in (*estimate, masked)
    )
    warp = camera.add_residual(residual * (grid.cell_size // PIXELS_PER_CELL) + offset)
    return ResidualFlow(warp, masked == 0, confidence)


def estimate_object_residual(flow: FlowEstimator, pair: Aligner, camera: Warp) -> ResidualFlow:
    """Return the flow of an object on black, initialised with its best global translation."""
    first = _halve_image(_stabilise_image(pair.target, Warp.from_homography(camera.grid)))
    second = _halve_image(_stabilise_image(pair.source, camera))
    bounds = Window.from_mask((first > 0) | (second > 0))
    if bounds.is_empty:
        return estimate_residual(flow, pair, camera)
    search_window = bounds.expand_window(PARAMETERS.radius)
    target = first[bounds.slices]
    source = crop_or_pad(second, Window(0, 0, *first.shape[::-1]), search_window, np.nan)
    target_valid, source_valid = (np.isfinite(x).astype(np.float32) for x in (target, source))
    target, source = np.nan_to_num(target), np.nan_to_num(source)
    product = cv2.matchTemplate(source, target, cv2.TM_CCORR)
    power = cv2.matchTemplate(source_valid, target * target, cv2.TM_CCORR)
    power = power + cv2.matchTemplate(source * source, target_valid, cv2.TM_CCORR)
    penalty = PARAMETERS.occlusion_penalty * power.max()
    costs = (power - 2 * product + penalty) / (power + penalty + 1)
    offset = (np.array(cv2.minMaxLoc(costs)[2], np.float32) - PARAMETERS.radius) * 2
    return estimate_residual(
        flow, pair, camera, offset * (camera.grid.cell_size // PIXELS_PER_CELL)
    )


def _halve_image(image: Image) -> Image:
    return cv2.resize(image, None, None, 0.5, 0.5, cv2.INTER_AREA)


def _stabilise_image(image: GreyImage, camera: Warp) -> Image:
    """Return `image` resampled by the homography onto `camera.grid`, at the working scale."""
    window, scale = camera.grid.window, camera.grid.cell_size // PIXELS_PER_CELL
    to_canvas = create_canvas_matrix(image.window.x * scale, image.window.y * scale, scale)
    from_canvas = np.linalg.inv(to_canvas)
    matrix = from_canvas @ camera.homography @ create_canvas_matrix(window.x, window.y, scale)
    size = window.width // scale, window.height // scale
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpPerspective(image.pixels, matrix, size, flags=flags, borderValue=(np.nan,))
