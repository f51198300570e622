"""Poisson blending with a temporal term (Le 2019, 4.3.3), solved on the grid.

The unknown is a smooth relative change of the fill's illumination, constrained by the ring. Where
ring and fill differ in detail, the ring is unreliable and the previous frame constrains it instead.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from cleanplate.cl_kernels.device import Device
from cleanplate.engine.image.arrays import GridField, Image, Mask
from cleanplate.engine.image.grid import Grid
from cleanplate.engine.image.window import Window
from cleanplate.engine.poisson import interpolate_field
from cleanplate.engine.remove.results import Seam
from cleanplate.engine.remove.working_space import WorkingSpace


@dataclass(frozen=True)
class SeamParameters:
    """The data terms of the Poisson solve."""

    ring_weight: float = 2.0
    outlier_error: float = 150.0  # the `Seam.error` at which a cell's weight is quartered
    temporal_weight: float = 0.02
    temporal_tolerance: float = 0.1  # the relative change at which that weight is halved


PARAMETERS = SeamParameters()


def measure_seam(
    space: WorkingSpace,
    grid: Grid,
    window: Window,
    plate: Image,
    fill: Image,
    hole: Mask,
    ring: Mask,
) -> Seam:
    """Compare `plate` and `fill` (height, width, 4) on `ring` (bool). All cover `window`."""
    ring_coverage = grid.downsample_image(ring, window)
    difference = cv2.subtract(plate, fill, mask=ring.view(np.uint8))
    divisor = np.maximum(ring_coverage, 1e-6)[..., None]
    filled = np.nan_to_num(cv2.copyTo(fill, (hole | ring).view(np.uint8), plate.copy()))
    coverage = np.maximum(grid.downsample_image(np.ones(window.shape, np.float32), window), 1e-6)
    colour = (grid.downsample_image(filled, window) / coverage[..., None])[..., :3]
    error = grid.downsample_image(cv2.multiply(difference, difference), window)[..., :3] / divisor
    error = (error * np.square(space.tone.compute_slope(colour))).sum(axis=-1) / 3
    relative = grid.downsample_image(difference, window)[..., :3] / divisor
    relative = (relative / (np.abs(colour) + space.black_offset)).clip(-1, 1)
    return Seam(colour, grid.downsample_image(hole, window), relative, ring_coverage, error)


def solve_illumination(
    device: Device, seam: Seam, previous_colour: GridField | None, black_offset: float
) -> tuple[GridField, GridField]:
    """Return the relative illumination change and the blended colour, both (rows, columns, 3).

    `previous_colour` is the previous frame's blended colour, warped to the seam's grid. Both
    colours are NaN outside the hole and its ring.
    """
    confidence = seam.ring / np.square(1 + seam.error / PARAMETERS.outlier_error)
    weights = PARAMETERS.ring_weight * confidence + 1e-5
    weighted = PARAMETERS.ring_weight * confidence[..., None] * seam.difference
    scale = np.abs(seam.colour) + black_offset
    if previous_colour is not None and seam.ring.any():
        temporal = (previous_colour - seam.colour) / scale
        known = np.isfinite(temporal).all(axis=-1)
        if (known * confidence).sum() > 1:
            temporal[~known] = 0
            # The ring measures any real change of illumination since the previous frame.
            temporal += np.average(seam.difference - temporal, (0, 1), known * confidence)
            agreement = (confidence / np.maximum(seam.ring, 1e-6))[..., None]
            uncertainty = 1 - interpolate_field(device, agreement, seam.ring)[..., 0]
            deviation = np.square(temporal / PARAMETERS.temporal_tolerance).sum(axis=-1)
            weight = PARAMETERS.temporal_weight * uncertainty.clip(0, 1) * seam.hole * known
            weight = weight / (1 + deviation)
            weights, weighted = weights + weight, weighted + weight[..., None] * temporal
    change = interpolate_field(device, weighted / weights[..., None], weights)
    blended = seam.colour + change * scale
    blended[(seam.hole == 0) & (seam.ring == 0)] = np.nan
    return change, blended.astype(np.float32)
