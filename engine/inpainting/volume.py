"""The input of the patch search: frames with eight bytes of features for each voxel."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import Device
from cleanplate.cl_kernels.ops.patch import DeviceVolume, VoxelFlag
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.grid import compute_distance_map
from cleanplate.engine.image.window import Window
from cleanplate.engine.poisson import CONSTRAINT_WEIGHT, interpolate_field

PATCH_SIDE_VOXELS, CELL_SIDE_VOXELS, TEMPORAL_STRIDE_FRAMES = 8, 4, 2  # as in patch.cl
COLOUR_COMPONENTS, TEXTURE_COMPONENTS, FLOW_COMPONENTS = slice(0, 3), slice(3, 6), slice(6, 8)
FLOW_LEVELS_PER_VOXEL = 8  # the quantisation of flow; level 128 is no motion


@dataclass(frozen=True)
class FeatureParameters:
    """The texture features, and their initial estimate in a hole."""

    gradient_weight: float = 6.0  # of the mean absolute gradient, relative to colour
    contrast_weight: float = 14.0  # of the band-pass contrast, relative to colour
    band_width_voxels: int = 24  # round a hole, from which its texture and flow are estimated
    band_data_weight: float = 0.1  # of that band, in the Poisson solve


PARAMETERS = FeatureParameters()


@dataclass(frozen=True)
class Volume:
    """Arrays (frames, height, width, ...), with both sides a multiple of CELL_SIDE_VOXELS."""

    voxels: NDArray[np.uint8]  # (..., 8); an initial estimate in the hole
    hole: Mask  # bool, as are the next two
    source_mask: Mask  # the voxels that may be copied
    foreground: Mask  # the voxels that move relative to the background
    prior_weight: NDArray[np.uint8]  # the confidence in the initial estimate, 0 to 255
    is_source_frame: NDArray[np.bool_]  # (frames,): whether other frames may copy from it
    downscale: int = 1  # the voxel size, in voxels of the finest pyramid level

    @property
    def size(self) -> tuple[int, int, int]:
        """The width, height and frame count."""
        frame_count, height, width = self.hole.shape
        return width, height, frame_count

    @cached_property
    def source_corners(self) -> Mask:
        """The top left corners of the patches that lie entirely in `source_mask`."""
        return apply_patch_morphology(cv2.MORPH_ERODE, self.source_mask)

    @cached_property
    def flags(self) -> NDArray[np.uint8]:
        """The VoxelFlag bits of each voxel."""
        return np.asarray(
            self.hole.view(np.uint8) * np.uint8(VoxelFlag.HOLE)
            + self.foreground.view(np.uint8) * np.uint8(VoxelFlag.FOREGROUND)
            + self.source_corners.view(np.uint8) * np.uint8(VoxelFlag.SOURCE_CORNER)
            + self.is_source_frame[:, None, None] * np.uint8(VoxelFlag.SOURCE_FRAME)
        )

    @cached_property
    def hole_depth(self) -> NDArray[np.uint8]:
        """Each voxel's distance to the nearest voxel of its frame outside the hole, up to 255."""
        depths = np.zeros(self.hole.shape, np.uint8)
        for depth, hole in zip(depths, self.hole, strict=True):
            if hole.any():
                crop = compute_padded_window(hole, 1).slices
                depth[crop] = np.minimum(np.ceil(compute_distance_map(~hole[crop])), 255)
        return depths

    def make_weights(self, known_weight: int, hole_weight: int) -> NDArray[np.uint8]:
        """Return `hole_weight` for each voxel in the hole, and `known_weight` for the others."""
        return np.where(self.hole, np.uint8(hole_weight), np.uint8(known_weight))

    def upload_volume(self, device: Device, weights: NDArray[np.uint8]) -> DeviceVolume:
        """Return a device copy, in which `weights` weight each target voxel in a match cost."""
        voxels, flags = device.upload_array(self.voxels), device.upload_array(self.flags)
        flow_scale = 1 / (FLOW_LEVELS_PER_VOXEL * self.downscale)
        return DeviceVolume(voxels, flags, device.upload_array(weights), flow_scale)

    def downsample_volume(self) -> "Volume":
        """Return the volume at half the width and height, padded to complete cells."""
        width, height, _ = self.size
        size = [-(-n // (2 * CELL_SIDE_VOXELS)) * CELL_SIDE_VOXELS for n in (width, height)]
        border = 0, 2 * size[1] - height, 0, 2 * size[0] - width, cv2.BORDER_REPLICATE

        def downsample_frames(frames: Iterable[Image]) -> NDArray[np.uint8]:
            padded = (cv2.copyMakeBorder(frame, *border) for frame in frames)
            return np.stack([cv2.resize(p, size, interpolation=cv2.INTER_AREA) for p in padded])

        hole_counts, source_counts, foreground_counts = (  # of the 4 finer voxels
            downsample_frames(frame.view(np.uint8) * np.uint8(4) for frame in mask)
            for mask in (self.hole, self.source_mask, self.foreground)
        )
        source_counts[:, height // 2 :] = source_counts[:, :, width // 2 :] = 0
        return Volume(
            downsample_frames(self.voxels),
            hole_counts > 0,
            source_counts == 4,
            foreground_counts > 2,
            downsample_frames(self.prior_weight),
            self.is_source_frame,
            2 * self.downscale,
        )


def compute_padded_window(mask: Mask, margin: int) -> Window:
    """Return the bounding window of `mask`, expanded by `margin` and clipped to the array."""
    return Window.from_mask(mask).expand_window(margin) & Window(0, 0, *mask.shape[::-1])


def apply_patch_morphology(operation: int, masks: Mask) -> Mask:
    """Erode or dilate bool `masks` (frames, height, width) by a patch anchored at its corner."""
    square = np.ones((PATCH_SIDE_VOXELS, PATCH_SIDE_VOXELS), np.uint8)
    return np.stack(
        [
            cv2.morphologyEx(mask, operation, square, None, (0, 0), 1, cv2.BORDER_CONSTANT, (0,))
            for mask in masks.view(np.uint8)
        ]
    ).view(bool)


def quantise_tone_mapped(tone_mapped: Image) -> Image:
    """Return float32 `tone_mapped` (0 to 255) as uint8. Its NaNs are set to 0 in place."""
    return cv2.patchNaNs(tone_mapped, 0).clip(0, 255).astype(np.uint8)


def compute_features(tone_mapped: Image, valid_mask: Mask) -> Image:
    """Return voxels (height, width, 8) with zero flow, from uint8 `tone_mapped` (height, width, 3).

    Texture (Newson et al. 2014) distinguishes a flat patch from a detailed one of equal mean. It is
    measured only on the bool `valid_mask`.
    """
    grey = cv2.transform(tone_mapped, np.array([[0.3, 0.55, 0.15]])).astype(np.float32)
    valid = valid_mask.astype(np.float32)
    interior = cv2.erode(valid, np.ones((3, 3), np.uint8))
    coverages = {side: cv2.blur(interior, (side, side)) + 1e-3 for side in (5, 9)}

    def average_magnitude(values: Image, side: int, weight: float) -> Image:
        mean = cv2.blur(np.abs(values) * interior, (side, side)) / coverages[side]
        return np.asarray(cv2.convertScaleAbs(mean, alpha=weight))

    fine, broad = (
        cv2.blur(grey * valid, (side, side)) / (cv2.blur(valid, (side, side)) + 1e-6)
        for side in (5, 15)
    )
    gradients = [
        average_magnitude(cv2.filter2D(grey, -1, stencil), 5, PARAMETERS.gradient_weight)
        for stencil in (np.array([[-1.0, 1]]), np.array([[-1.0], [1]]))
    ]
    contrast = average_magnitude(fine - broad, 9, PARAMETERS.contrast_weight)
    zero_flow = np.full_like(contrast, 128)
    return cv2.merge([*cv2.split(tone_mapped), *gradients, contrast, zero_flow, zero_flow])


def estimate_from_band(device: Device, components: Image, hole: Mask, prior_weight: Mask) -> None:
    """Interpolate uint8 `components` (height, width, 2 to 4) over `hole` from a band, in place.

    Each voxel keeps the fraction `prior_weight` / 255 of its present value.
    """
    if not prior_weight[hole].min(initial=255) < 255:
        return
    band_width, data_weight = PARAMETERS.band_width_voxels, PARAMETERS.band_data_weight
    crop = compute_padded_window(hole, band_width).slices
    prior, weight = np.ascontiguousarray(components[crop]), prior_weight[crop] / np.float32(255)
    estimate = interpolate_hole(device, prior, hole[crop], band_width, data_weight)
    components[crop] = cv2.blendLinear(prior, estimate, weight, 1 - weight)


def interpolate_hole(
    device: Device,
    values: Image,
    hole: Mask,
    band_width: int = 2 * CELL_SIDE_VOXELS,
    data_weight: float = CONSTRAINT_WEIGHT,
) -> Image:
    """Return uint8 `values` (height, width, 2 to 4), smoothly interpolated over the bool `hole`.

    The data are the `band_width` voxels round the hole, with `data_weight` in the Poisson solve.
    """
    if not hole.any():
        return values
    crop = compute_padded_window(hole, band_width).slices
    known, size = (~hole[crop]).astype(np.float32), hole[crop].shape[::-1]
    grid_size = tuple(max(2, length // CELL_SIDE_VOXELS) for length in size)
    coverage = cv2.resize(known, grid_size, interpolation=cv2.INTER_AREA)
    sums = cv2.resize(values[crop] * known[..., None], grid_size, interpolation=cv2.INTER_AREA)
    means = sums / np.maximum(coverage, 1e-6)[..., None]
    field = cv2.resize(interpolate_field(device, means, data_weight * coverage, 2), size)
    result = values.copy()
    np.copyto(result[crop], cv2.convertScaleAbs(field), where=hole[crop][..., None])
    return result
