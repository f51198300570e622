"""Stabilise a temporal chunk into a volume for the patch search, and map the volume back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import DeviceArray
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image, Mask, convert_to_float
from cleanplate.engine.image.grid import Grid, dilate_mask
from cleanplate.engine.image.window import EMPTY_WINDOW, Window, crop_or_pad
from cleanplate.engine.inpainting.splatting import PatchSplatter
from cleanplate.engine.inpainting.volume import (
    CELL_SIDE_VOXELS,
    FLOW_COMPONENTS,
    FLOW_LEVELS_PER_VOXEL,
    PATCH_SIDE_VOXELS,
    TEXTURE_COMPONENTS,
    Volume,
    compute_features,
    estimate_from_band,
    quantise_tone_mapped,
)
from cleanplate.engine.motion.flow import compute_dense_flow
from cleanplate.engine.remove.camera_path import compute_camera_path
from cleanplate.engine.remove.methods.protocol import FillInputs
from cleanplate.engine.remove.results import Fill

MAX_RESIDENT_BYTES = 250 << 20  # up to this, a chunk's source frames are loaded in full


@dataclass(frozen=True)
class VolumeParameters:
    """The size of a volume, and the detection of foreground in it."""

    max_voxels: int = 12_000_000  # about 40 bytes each, with the device's copies
    min_side_voxels: int = 16 * CELL_SIDE_VOXELS  # the minimum for flow estimation
    min_speed_difference: float = 1.5  # of foreground to background, in voxels per frame
    min_separability: float = 0.75  # Otsu's between-class fraction of the variance of speeds


PARAMETERS = VolumeParameters()


class VolumeOptions(NamedTuple):
    """What a method needs of its volume."""

    context_radius: int  # working pixels around the hole
    is_pixel_exact: bool = False  # no texture features, subpixel offsets or layers in splatting
    excludes_kept_objects: bool = False  # from the sources


class InitialEstimate(NamedTuple):
    """A frame's propagated fill, with masks (0 to 1) over its window."""

    fill: Fill
    replaced_fraction: Mask  # how much of it patches replace
    uncertainty: Mask  # 1 minus its prior weight in the search


class ChunkVolume:
    """The geometry of a chunk's volume. Frames are only translated, so they are not resampled."""

    def __init__(self, inputs: FillInputs, frames: range, options: VolumeOptions) -> None:
        self._inputs, self._frames, self._options = inputs, frames, options
        self._images, self._space = inputs.images, inputs.images.space
        self._path = compute_camera_path(inputs.layers[0], frames)
        space, offsets = self._space, np.rint(self._path).astype(int).tolist()
        bounds, radius = EMPTY_WINDOW, space.scale * options.context_radius
        for frame, (x, y) in zip(frames, offsets, strict=True):
            if not (hole := space.masks.hole.get_window(frame)).is_empty:
                bounds |= (hole.expand_window(radius) & space.canvas).translate_window(-x, -y)
        pixel_count = bounds.width * bounds.height * len(frames)
        scale = next(s for s in count(space.scale) if pixel_count <= PARAMETERS.max_voxels * s**2)
        height, width = (
            max(-(-n // (CELL_SIDE_VOXELS * scale)) * CELL_SIDE_VOXELS, PARAMETERS.min_side_voxels)
            for n in bounds.shape
        )
        self._scale, self._voxel_window = scale, Window(0, 0, width, height)
        window = Window(bounds.x, bounds.y, width * scale, height * scale)
        # The part of each frame that the volume covers, which may extend past the canvas.
        self._windows = {
            frame: window.translate_window(x, y)
            for frame, (x, y) in zip(frames, offsets, strict=True)
        }

    def build_volume(
        self, estimate_frame: Callable[[int], InitialEstimate | None], context: ExecutionContext
    ) -> Volume:
        """Return the volume. `estimate_frame` is called once per frame; None means no hole."""
        shape, has_keep_matte = (
            (len(self._frames), *self._voxel_window.shape),
            self._space.has_keep_matte,
        )
        voxels, prior = np.empty((*shape, 8), np.uint8), np.empty(shape, np.uint8)
        hole, allowed, foreground = np.zeros((3, *shape), bool)

        def stabilise_frame(index: int) -> None:
            frame = self._frames[index]
            estimate = estimate_frame(frame)
            voxels[index], hole[index], allowed[index], prior[index] = self._build_slice(
                frame, estimate
            )
            if has_keep_matte and not self._options.excludes_kept_objects:
                kept = self._downsample_keep_mask(frame, 0) > 127
                if estimate:
                    fill = estimate.fill
                    alpha = self._downsample_image(frame, fill.foreground_alpha, fill.window)
                    kept |= hole[index] & (alpha > 0.5)
                foreground[index] = kept

        def estimate_flow(index: int) -> None:
            pair = [index, index + 1] if index + 1 < shape[0] else [max(index - 1, 0), index]
            first, second = (voxels[each, ..., 1] for each in pair)
            flow = compute_dense_flow(self._inputs.flow, first, second, fast=True)
            quantised = quantise_tone_mapped(flow * FLOW_LEVELS_PER_VOXEL + 128.5)
            voxels[index, ..., FLOW_COMPONENTS] = quantised
            for components in TEXTURE_COMPONENTS, FLOW_COMPONENTS:
                features = voxels[index, ..., components]
                estimate_from_band(self._images.device, features, hole[index], prior[index])

        context.run_parallel("Stabilising", stabilise_frame, range(shape[0]))
        context.run_parallel("Estimating patch flow", estimate_flow, range(shape[0]))
        if not has_keep_matte:
            stride = np.s_[::2, ::CELL_SIDE_VOXELS, ::CELL_SIDE_VOXELS]
            is_sample = allowed[stride]
            if threshold := _find_speed_threshold(_compute_speed(voxels[stride])[is_sample]):
                for mask, frame_voxels in zip(foreground, voxels, strict=True):
                    mask[:] = _compute_speed(frame_voxels) > threshold
        is_source = np.array([frame in self._inputs.allowed_frames for frame in self._frames])
        return Volume(voxels, hole, allowed, foreground, prior, is_source)

    def create_splatter(self, volume: Volume) -> PatchSplatter:
        """Return the splatter that copies the patches of `volume` from the full-size frames."""
        space, device, window = self._space, self._images.device, self._windows[self._frames[0]]
        area = np.prod((window & space.canvas.translate_window(*window[:2])).shape)
        byte_count = 16 * area * len(self._frames) * len(self._images.channel_order)

        def fetch_source(index: int, requested: Window) -> tuple[DeviceArray, Window]:
            bounds = self._windows[self._frames[index]]
            bounds = bounds if byte_count <= MAX_RESIDENT_BYTES else requested & bounds
            image = self._images.load_image(self._frames[index], bounds.expand_window(4))
            return image.channel_groups, image.window

        path, flags = self._path, volume.flags
        if self._options.is_pixel_exact:
            path, flags = np.rint(path), np.zeros_like(flags)
        offset = space.black_offset * space.tone.is_scene_linear
        return PatchSplatter(
            device, device.upload_array(flags), path + window[:2], self._scale, fetch_source, offset
        )

    def extract_texture(self, volume: Volume, frame: int, window: Window) -> Image:
        """Return the texture features over `window` of `frame`, at the working scale."""
        x, y = self._windows[frame][:2]
        voxel_window = Window(*(-(-n // self._scale) for n in window.translate_window(-x, -y)))
        texture = volume.voxels[frame - self._frames[0], ..., TEXTURE_COMPONENTS]
        texture = crop_or_pad(np.ascontiguousarray(texture), self._voxel_window, voxel_window)
        return cv2.resize(texture, [-(-length // self._space.scale) for length in window[2:]])

    def _downsample_image(
        self, frame: int, image: Image, data_window: Window, fill_value: float = 0
    ) -> Image:
        """Return `image`, which covers `data_window` of `frame`, as one slice of the volume."""
        x, y = self._windows[frame][:2]
        data_window = data_window.translate_window(-x, -y)
        # Padding follows downsampling, because a fast pan makes the full-size slice very large.
        grid = Grid.from_window(data_window, self._scale)
        image = crop_or_pad(image, data_window, grid.window, fill_value)
        image = cv2.resize(image, grid.size, interpolation=cv2.INTER_AREA)
        return crop_or_pad(image, grid.cells, self._voxel_window, fill_value)

    def _downsample_keep_mask(self, frame: int, margin: int) -> Mask:
        keep = self._space.masks.keep
        window = keep.get_window(frame).expand_window(margin + 1)
        mask = dilate_mask(keep.read_mask(frame, window), margin)
        return self._downsample_image(frame, mask, window)

    def _build_slice(
        self, frame: int, estimate: InitialEstimate | None
    ) -> tuple[Image, Mask, Mask, Mask]:
        """Return one frame's voxels, hole, source mask and prior weight."""
        space, shape = self._space, self._voxel_window.shape
        downsample = partial(self._downsample_image, frame)
        window = self._windows[frame] & space.canvas
        window = Window(0, 0, 1, 1) if window.is_empty else window
        image = np.empty((*window.shape, 3), np.float32)
        image[:] = convert_to_float(
            space.plate.read_window(frame, window)[..., : space.colour_count]
        )
        excluded = self._images.read_excluded(frame, window)
        target, prior = np.zeros(shape, bool), np.full(shape, 255, np.uint8)
        if estimate:
            fill_window, colour = estimate.fill.window, estimate.fill.colour[0, ..., :3]
            filled = colour.any(axis=-1) | (space.masks.avoid.read_mask(frame, fill_window) == 0)
            inner = fill_window.get_slices_in(window)
            filled &= excluded[inner]
            np.copyto(image[inner], colour, where=filled[..., None])
            target = downsample(estimate.replaced_fraction, fill_window) > 0
            uncertainty = downsample(estimate.uncertainty, fill_window)
            prior[:] = cv2.convertScaleAbs(1 - uncertainty, alpha=255)
        image = np.ascontiguousarray(downsample(image, window, np.nan))
        valid = np.isfinite(cv2.transform(image, np.ones((1, 3))))
        unknown = (downsample(excluded * np.uint8(255), window) > 0) | ~valid
        if self._options.excludes_kept_objects and space.has_keep_matte:
            unknown |= self._downsample_keep_mask(frame, self._images.margin + 1) > 0
        # Unknown voxels within a patch of the hole are solved with it, so that none is matched.
        kernel = np.ones((2 * PATCH_SIDE_VOXELS + 1,) * 2, np.uint8)
        hole = unknown & cv2.dilate(target.view(np.uint8), kernel).view(bool)
        prior[~valid] = 0
        image = _mirror_border(quantise_tone_mapped(space.tone.map_values(image)), valid)
        if self._options.is_pixel_exact:
            voxels = np.pad(image, ((0, 0), (0, 0), (0, 5)))
        else:
            voxels = compute_features(image, valid)
        return voxels, hole, ~dilate_mask(unknown, 1), prior


def _mirror_border(image: Image, valid: Mask) -> Image:
    """Return `image`, reflected at the edges of the bounding window of `valid`."""
    x, y, width, height = bounds = Window.from_mask(valid)
    if bounds.is_empty or bounds.shape == valid.shape:
        return image
    bottom, right = valid.shape[0] - y - height, valid.shape[1] - x - width
    return cv2.copyMakeBorder(image[bounds.slices], y, bottom, x, right, cv2.BORDER_REFLECT)


def _compute_speed(voxels: NDArray[Any]) -> NDArray[Any]:
    """Return the magnitude of the flow features, in voxels per frame."""
    x, y = (voxels[..., component] - np.float32(128) for component in range(8)[FLOW_COMPONENTS])
    return np.asarray(np.hypot(x, y) / FLOW_LEVELS_PER_VOXEL)


def _find_speed_threshold(speeds: NDArray[Any]) -> float:
    """Return Otsu's threshold if `speeds` are clearly bimodal, which water's are not; else 0."""
    if len(speeds) < 2:
        return 0
    quantised = (speeds * FLOW_LEVELS_PER_VOXEL).astype(np.uint8)
    threshold = (cv2.threshold(quantised, 0, 1, cv2.THRESH_OTSU)[0] + 1) / FLOW_LEVELS_PER_VOXEL
    fast = speeds > threshold
    if fast.all() or not fast.any():
        return 0
    difference = speeds[fast].mean() - speeds[~fast].mean()
    separability = fast.mean() * (1 - fast.mean()) * difference**2 / speeds.var()
    is_distinct = difference > PARAMETERS.min_speed_difference
    return threshold if is_distinct and separability > PARAMETERS.min_separability else 0
