"""The grey stage: the tone-mapped, masked frames on which motion is estimated."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import cv2
import numpy as np

from cleanplate.cl_kernels.device import Device
from cleanplate.cl_kernels.ops.pixels import downsample_to_grey
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Mask
from cleanplate.engine.image.grid import Grid, dilate_mask
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.motion.align import Aligner, GreyImage
from cleanplate.engine.motion.camera import Thumbnail
from cleanplate.engine.motion.warp import Warp, compute_bounding_window
from cleanplate.engine.remove.working_space import WorkingSpace
from cleanplate.engine.storage.scratch import ScratchFile


@dataclass(frozen=True)
class GreyParameters:
    """The thumbnails on which the camera is tracked, in their own pixels."""

    thumbnail_width: int = 320
    thumbnail_margin: int = 6  # around every matte


PARAMETERS = GreyParameters()


@dataclass(frozen=True)
class GreyFrames:
    """The frames of a subshot at the working scale, on disk and NaN where they are excluded."""

    space: WorkingSpace
    device: Device
    hashes: dict[int, list[str]] = field(default_factory=dict)  # of each frame's plate and masks
    images: ScratchFile = field(default_factory=ScratchFile)  # over the canvas grid
    invalid: ScratchFile = field(default_factory=ScratchFile)  # each cell's non-finite fraction

    def load_image(self, frame: int, window: Window) -> GreyImage:
        """Return `window` (canvas pixels) and a margin of one cell, which may be off the canvas."""
        space, bounds, cell = self.space, self.space.canvas_grid.window, self.space.cell_size
        window = window.expand_window(cell) & bounds.expand_window(cell)
        window = Grid.from_window(window, cell).window
        rows = space.convert_to_working(Window(0, window.y, bounds.width, window.height) & bounds)
        window = space.convert_to_working(window)
        pixels = crop_or_pad(
            self.images.read_rows(frame, rows.y, rows.height), rows, window, np.nan
        )
        return GreyImage(window, pixels, self.device.upload_array(pixels))

    def create_aligner(self, frame: int, other: int, warp: Warp, radius_cells: int = 1) -> Aligner:
        """Return an aligner from `frame` to `other` for warps within `radius_cells` of `warp`."""
        window = compute_bounding_window(warp.positions, radius_cells * self.space.cell_size)
        target = self.load_image(frame, warp.grid.window)
        return Aligner(self.device, target, self.load_image(other, window))

    def create_thumbnail(self, frame: int) -> Thumbnail:
        """Return the downsampled frame, which is invalid near excluded pixels and kept objects."""
        image = self.images[frame]
        step = max(1, round(max(image.shape) / PARAMETERS.thumbnail_width))
        size = max(1, image.shape[1] // step), max(1, image.shape[0] // step)
        image = image[: size[1] * step, : size[0] * step]
        image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        masked, scale = np.isnan(image), step * self.space.scale
        if self.space.has_keep_matte:
            window = Window(0, 0, size[0] * scale, size[1] * scale)
            keep_mask = self.space.masks.keep.read_mask(frame, window)
            masked |= cv2.resize(keep_mask, size, interpolation=cv2.INTER_AREA) > 0
        valid = ~dilate_mask(masked, PARAMETERS.thumbnail_margin)
        grey = cv2.patchNaNs(image, 128).clip(0, 255).astype(np.uint8)
        return Thumbnail(grey, valid.view(np.uint8), scale)

    def isolate_kept_objects(self, frame: int, image: GreyImage) -> GreyImage:
        """Return `image` with zero outside the keep matte, and lifted so that it has an outline."""
        window = Window(*(length * self.space.scale for length in image.window))
        keep_mask = self.space.masks.keep.read_mask(frame, window)
        keep_mask = cv2.resize(keep_mask, image.window[2:], interpolation=cv2.INTER_AREA)
        pixels = (0.75 * image.pixels + 64) * (keep_mask / np.float32(255))
        return GreyImage(image.window, pixels, self.device.upload_array(pixels))


def convert_to_grey(
    grey: GreyFrames, plate_hashes: Mapping[int, str], context: ExecutionContext
) -> GreyFrames:
    """Add the frames of its space that `grey` lacks. `plate_hashes` has their content hashes."""
    space, device, canvas_grid = grey.space, grey.device, grey.space.canvas_grid
    data_window, padded = map(space.convert_to_working, (space.canvas, canvas_grid.window))

    def convert_frame(frame: int) -> None:
        plate = space.plate.read_window(frame, space.canvas)
        image = device.download_array(downsample_to_grey(device, plate, space.scale))
        image = space.tone.map_values(image)
        if (invalid := np.isnan(image)).any():
            coverage: Mask = crop_or_pad(invalid, data_window, padded).astype(np.float32)
            grey.invalid[frame] = cv2.resize(
                coverage, canvas_grid.size, interpolation=cv2.INTER_AREA
            )
        image = crop_or_pad(image, data_window, padded, np.nan)
        window = space.masks.get_excluded_window(frame)
        if not window.is_empty:
            window = window.expand_window(space.scale) & space.canvas
            window = Grid.from_window(window, space.cell_size).window & canvas_grid.window
            excluded: Mask = space.masks.read_excluded(frame, window, space.scale) * np.uint8(255)
            window = space.convert_to_working(window)
            excluded = cv2.resize(excluded, window[2:], interpolation=cv2.INTER_AREA) > 0
            image[window.slices][excluded] = np.nan
        grey.images[frame] = image
        grey.hashes[frame] = [plate_hashes[frame], *space.masks.hash_frame(frame)]

    frames = [frame for frame in space.frames if frame not in grey.hashes]
    context.run_parallel("Preparing", convert_frame, frames)
    return grey
