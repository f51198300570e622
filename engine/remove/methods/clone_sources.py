"""The plate as a source of moving texture: its pixels, and descriptors of its statistics."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask, Points, convert_to_float
from cleanplate.engine.image.grid import Grid, dilate_mask
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.inpainting.descriptors import (
    TEXTURE_FEATURES,
    blur_known,
    compute_descriptors,
    compute_luma,
    reduce_image,
)
from cleanplate.engine.motion.flow import FlowEstimator, compute_dense_flow
from cleanplate.engine.remove.camera_path import compute_camera_path
from cleanplate.engine.remove.frame_cache import FrameCache
from cleanplate.engine.remove.results import MotionLayer

# After colour and one component of texture: the velocity relative to the camera's translation.
# The last feature is the change from frame to frame.
FLOW_FEATURES = slice(4, 6)


@dataclass(frozen=True)
class CloneSourceParameters:
    """The descriptors of a frame."""

    search_radius: int = 220  # working pixels around the hole
    max_gap: int = 2  # working pixels of fringe between the hole and the plate that it must meet
    samples_per_voxel: int = 2  # on each axis
    flow_weight: float = 4.0  # of a working pixel a frame, relative to colour
    min_flow_side: int = 64  # samples
    change_weight: float = 1.0  # of the mean absolute change to the next frame, relative to colour


PARAMETERS = CloneSourceParameters()


@dataclass(frozen=True)
class CloneSources:
    """Only `read_source` is thread-safe."""

    images: FrameCache
    background: MotionLayer
    flow: FlowEstimator
    _descriptors: dict[tuple[int, int], tuple[Grid, Image]] = field(default_factory=dict)

    def read_source(self, frame: int, window: Window, is_source: bool = True) -> tuple[Image, Mask]:
        """Return the plate's channel groups, and the pixels (bool) that may be cloned.

        `window` may extend past the canvas. Unless `is_source`, a wide fringe is allowed in part.
        """
        margin = self.images.margin
        margin = margin if is_source else min(margin, PARAMETERS.max_gap * self.images.space.scale)
        pixels, allowed = self._read_pixels(frame, window, margin)
        groups = np.stack([pixels.take(order, axis=2) for order in self.images.channel_order])
        return groups, allowed & np.isfinite(cv2.transform(groups[0], np.ones((1, 4))))

    def sample_descriptors(self, frame: int, scale: int, points: Points) -> Image:
        """Return (..., 8) at canvas `points`: descriptors, then 1 where a voxel may be cloned."""
        if (frame, scale) not in self._descriptors:
            self._descriptors[frame, scale] = self._describe_frame(frame, scale)
        grid, descriptors = self._descriptors[frame, scale]
        return np.dstack([grid.sample_field(half, points, 0) for half in descriptors])

    def release_frames(self, first_kept: int) -> None:
        """Forget the descriptors of the frames before `first_kept`."""
        for key in [key for key in self._descriptors if key[0] < first_kept]:
            del self._descriptors[key]

    def _read_pixels(self, frame: int, window: Window, margin: int) -> tuple[Image, Mask]:
        space, kept_margin = self.images.space, self.images.margin + 1
        inner = window & space.canvas
        inner = Window(0, 0, 1, 1) if inner.is_empty else inner
        allowed = ~space.masks.read_excluded(frame, inner, margin)
        if space.has_keep_matte:
            padded = inner.expand_window(kept_margin)
            kept = dilate_mask(space.masks.keep.read_mask(frame, padded), kept_margin)
            allowed &= crop_or_pad(kept, padded, inner) == 0
        pixels = convert_to_float(space.plate.read_window(frame, inner))
        return crop_or_pad(pixels, inner, window), crop_or_pad(allowed, inner, window)

    def _read_tone_mapped(self, frame: int, window: Window, step: int) -> tuple[Image, Mask]:
        """Return finite RGB, reduced by `step`, and where it may be cloned."""
        space = self.images.space
        pixels, allowed = self._read_pixels(frame, window, self.images.margin)
        colour = reduce_image(np.ascontiguousarray(pixels[..., : space.colour_count]), step)
        colour = colour if colour.ndim == 3 else cv2.merge([colour] * 3)
        known = reduce_image(allowed, step) > 0.999
        known &= np.isfinite(cv2.transform(colour, np.ones((1, 3))))
        return space.tone.map_values(cv2.copyTo(colour, known.view(np.uint8))), known

    def _describe_frame(self, frame: int, scale: int) -> tuple[Grid, Image]:
        """Return a grid of voxels, and their eight components as (2, rows, columns, 4)."""
        space = self.images.space
        zoom = PARAMETERS.samples_per_voxel if scale % PARAMETERS.samples_per_voxel == 0 else scale
        hole = space.masks.hole.get_window(space.find_nearest_hole_frame(frame))
        window = hole.expand_window(PARAMETERS.search_radius * space.scale) & space.canvas
        grid, step = Grid.from_window(window, scale), scale // zoom
        tone_mapped, known = self._read_tone_mapped(frame, grid.window, step)
        descriptors = compute_descriptors(tone_mapped, known, zoom)
        texture: Image = np.linalg.norm(descriptors[..., TEXTURE_FEATURES], axis=-1)
        descriptors[..., TEXTURE_FEATURES] = 0
        descriptors[..., TEXTURE_FEATURES.start] = texture
        if len(space.frames) > 1:
            luma = np.where(known, compute_luma(tone_mapped), np.float32(np.nan))
            descriptors[..., FLOW_FEATURES.start :] = self._measure_motion(frame, luma, grid, step)
        voxels = np.dstack([descriptors, (reduce_image(known, zoom) > 0.999).astype(np.float32)])
        return grid, np.stack(np.dsplit(voxels, 2))

    def _measure_motion(self, frame: int, luma: Image, grid: Grid, step: int) -> Image:
        """Return (rows, columns, 3): the flow features, and the change that the flow leaves."""
        direction = 1 if frame + 1 in self.images.space.frames else -1
        first = min(frame, frame + direction)
        camera = direction * compute_camera_path(self.background, range(first, first + 2))[1]
        shift = np.rint(camera)
        window = grid.window.translate_window(*shift.astype(int).tolist())
        colour, known = self._read_tone_mapped(frame + direction, window, step)
        other = np.where(known, compute_luma(colour), np.float32(np.nan))
        flow = np.zeros((*luma.shape, 2), np.float32)
        if min(luma.shape) >= PARAMETERS.min_flow_side and known.any() and np.isfinite(luma).any():
            flow = compute_dense_flow(self.flow, luma, other, fast=True)
        positions = Grid(Window(0, 0, *luma.shape[::-1]), 1).nodes + flow
        warped = cv2.remap(other, positions, None, cv2.INTER_LINEAR, borderValue=(np.nan,))
        velocity: Image = direction * (step * flow + np.float32(shift - camera))
        change: Image = PARAMETERS.change_weight * np.abs(warped - luma)
        is_valid, zoom = np.isfinite(change), grid.cell_size // step
        motion = np.dstack([PARAMETERS.flow_weight / self.images.space.scale * velocity, change])
        sums = reduce_image(cv2.copyTo(motion, is_valid.view(np.uint8)), zoom)
        coverage = reduce_image(is_valid, zoom)
        return blur_known(sums / coverage.clip(1e-6)[..., None], coverage, 1.5)
