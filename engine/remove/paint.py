"""The paint stage: blend a clean plate that was painted only inside the matte into its own frame.

Sources are matched to the plate on the ring around a hole. Such paint is identical to the plate
there, or transparent, so a difference in its colour would show as the outline of the matte.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from cleanplate.cl_kernels.device import Device
from cleanplate.engine.image.arrays import Image, Mask, convert_to_float
from cleanplate.engine.image.grid import Grid, compute_distance_map, dilate_mask
from cleanplate.engine.image.shot import Clip
from cleanplate.engine.image.tone import correct_illumination
from cleanplate.engine.image.window import Window
from cleanplate.engine.poisson import interpolate_field
from cleanplate.engine.remove.working_space import WorkingSpace
from cleanplate.engine.storage.scratch import ScratchFile


@dataclass(frozen=True)
class PaintParameters:
    """The measurement of a step in colour across the outline."""

    ring_cells: int = 8  # of the plate that is put around transparent paint, to match sources on
    band_width: float = 1.5  # working pixels; a step is measured on two bands each side
    smoothing_cells: float = 1.0  # along the outline
    evidence_cells: float = 5.0  # over which a step must exceed the plate's own
    min_significance: float = 1.5  # the ratio at which a step starts to be removed; all at twice it
    min_outline_fraction: float = 0.25  # with a clear step, at which the rest is taken to have one
    uncertain_weight: float = 0.2  # of the step on that rest
    data_weight: float = 2.0


PARAMETERS = PaintParameters()


@dataclass(frozen=True)
class _PatchedClip:
    """A Clip whose pixels in `window` are replaced by `pixels[0]`."""

    clip: Clip
    window: Window
    pixels: ScratchFile

    def read_window(self, frame: int, window: Window) -> Image:
        image = convert_to_float(self.clip.read_window(frame, window)).copy()
        if not (overlap := window & self.window).is_empty:
            patch: Image = self.pixels[0]
            image[overlap.get_slices_in(window)] = patch[overlap.get_slices_in(self.window)]
        return image


def blend_clean_plate(
    space: WorkingSpace, clip: Clip, frame: int, fringe_width: int, device: Device
) -> Clip:
    """Return the clean plate `clip` of `frame`, without a step along the outline of the hole."""
    if frame not in space.frames or (bounds := space.masks.hole.get_window(frame)).is_empty:
        return clip
    window = bounds.expand_window(fringe_width + PARAMETERS.ring_cells * space.cell_size)
    window &= space.canvas
    image = convert_to_float(clip.read_window(frame, window)).copy()
    plate = convert_to_float(space.plate.read_window(frame, window))
    hole = space.masks.hole.read_mask(frame, window) > 0
    is_paint = np.isfinite(image[..., 0]) & hole
    if not is_paint.any() or plate.shape[2] < image.shape[2]:
        return clip
    distance = compute_distance_map(is_paint)
    is_ring = distance <= fringe_width + PARAMETERS.ring_cells * space.cell_size
    is_ring &= ~space.masks.read_excluded(frame, window, 0) & np.isnan(image[..., 0])
    is_ring &= space.masks.keep.read_mask(frame, window) == 0
    np.copyto(image, plate[..., : image.shape[2]], where=is_ring[..., None])

    colour = image[..., : min(space.colour_count, image.shape[2])]
    grid = Grid.from_window(window, space.cell_size)
    signed_distance: Image = distance - 0.5 - (fringe_width - space.scale)
    signed_distance[distance <= fringe_width - space.scale] = np.nan
    signed_distance[is_paint] = (0.5 - compute_distance_map(~is_paint))[is_paint]
    # Where the paint ends inside the hole, the bands of its two sides would not face each other.
    signed_distance[dilate_mask(hole & ~is_paint, 3 * space.cell_size + fringe_width)] = np.nan
    change, weights = _measure_step(space, grid, window, colour, signed_distance)
    if change.any():
        field = interpolate_field(device, change, PARAMETERS.data_weight * weights, 3)
        change = grid.upsample_field(field, window).reshape(colour.shape)
        corrected = correct_illumination(colour, change, space.black_offset)
        np.copyto(colour, corrected, where=is_paint[..., None])
    pixels = ScratchFile()
    pixels[0] = image
    return _PatchedClip(clip, window, pixels)


def _measure_step(
    space: WorkingSpace, grid: Grid, window: Window, colour: Image, signed_distance: Image
) -> tuple[Image, Mask]:
    """Return for each cell the relative change that removes the step, and its weight (0 to 1)."""
    width, is_finite = PARAMETERS.band_width * space.scale, np.isfinite(colour).all(axis=-1)

    def smooth_field(field: Image, sigma: float) -> Image:
        return cv2.GaussianBlur(field, (0, 0), sigma).reshape(*grid.shape, -1)

    means, coverages = [], []
    for index in range(-2, 4):
        band = is_finite & (np.floor(signed_distance / width) == index)
        sums, coverage = (
            smooth_field(grid.downsample_image(values, window), PARAMETERS.smoothing_cells)
            for values in (np.where(band[..., None], colour, 0), band)
        )
        means.append(sums / coverage.clip(1e-6))
        coverages.append(coverage)
    magnitude: Image = np.abs(means[1]) + space.black_offset
    # A step is a third difference. The same measure on the plate alone tells how much is texture.
    differences: Image = -np.diff(means, 3, axis=0) / (2 * magnitude)
    step, plate_step = differences[0].clip(-1, 1), differences[2] * (coverages[-1] > 1e-3)
    weights: Image = np.min(coverages[:4], axis=0)
    signal, noise = (
        smooth_field(weights * energy.sum(axis=-1, keepdims=True), PARAMETERS.evidence_cells)
        for energy in (np.square(step), np.square(plate_step))
    )
    significance: Image = np.sqrt(signal / (noise + 1e-12)) / PARAMETERS.min_significance
    certainty: Image = (significance - 1).clip(0, 1) * (weights > 1e-3)
    if np.sum(certainty * weights) > PARAMETERS.min_outline_fraction * weights.sum():
        return step, (weights * (certainty + PARAMETERS.uncertain_weight))[..., 0]
    return step * certainty, weights[..., 0]
