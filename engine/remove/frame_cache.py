"""Windows of source images on the device, in a least-recently-used cache with a byte limit."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import Device
from cleanplate.cl_kernels.ops.pixels import pack_colour
from cleanplate.cl_kernels.ops.sample import DeviceImage, sample_groups, sample_points
from cleanplate.engine.image.arrays import Image, Mask, Points, convert_to_float
from cleanplate.engine.image.grid import Grid, dilate_mask
from cleanplate.engine.image.shot import Clip
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.remove.results import Keyframes, Occluders, PackedImage, SourceKind
from cleanplate.engine.remove.working_space import WorkingSpace
from cleanplate.engine.storage.scratch import ScratchFile

MAX_CACHED_IMAGES, MAX_CACHED_BYTES = 44, 400 << 20
PREFETCH_CELLS = 7  # loaded beyond the requested window, for the next target frame
PREFETCH_GRID_FRACTION = 0.25  # loaded around a frame's own grid
OCCLUDER_LABEL = 254  # below a kept object's 255, so that an occluder remains a fallback source

SourceImage = DeviceImage[Window]


@dataclass(frozen=True)
class FrameCache:
    """Thread-safe. A copy made by `replace` shares the cached images, so it may only add kinds."""

    space: WorkingSpace
    device: Device
    margin: int  # pixels around a hole that are never sampled
    occluders: Occluders = field(default_factory=Occluders)
    clean_plates: Mapping[int, Clip] = field(default_factory=dict)
    keyframes: Keyframes = field(default_factory=Keyframes)
    _images: dict[tuple[int, SourceKind], SourceImage] = field(default_factory=dict)  # oldest first
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def load_image(
        self, frame: int, window: Window, kind: SourceKind = SourceKind.PLATE
    ) -> SourceImage:
        """Return an image that covers at least the part of `window` that is on the canvas.

        Kernels take canvas positions, so a larger image changes no result.
        """
        space, requested, images = self.space, window & self.space.canvas, self._images
        with self._lock:
            image = images.pop((frame, kind), None)
            if image and image.window & requested == requested:
                images[frame, kind] = image
                return image
        # Other frames sample around this frame's hole, so all of that area is loaded at once.
        surroundings = space.get_grid(frame).window
        padding = int(PREFETCH_GRID_FRACTION * min(surroundings.shape))
        surroundings = surroundings.expand_window(padding)
        window = requested.expand_window(PREFETCH_CELLS * space.cell_size)
        if not (surroundings & window).is_empty:
            window |= surroundings
        window = Window(0, 0, 1, 1) if requested.is_empty else window & space.canvas
        image = self._upload_image(frame, window, kind)
        with self._lock:
            images[frame, kind] = image
            size = sum(cached.channel_groups.nbytes for cached in images.values())
            while len(images) > MAX_CACHED_IMAGES or (size > MAX_CACHED_BYTES and len(images) > 1):
                size -= images.pop(next(iter(images))).channel_groups.nbytes
        return image

    def download_plate(self, frame: int, window: Window) -> PackedImage:
        """Return `window` of the plate, which must be on the canvas; NaN where excluded."""
        image = self.load_image(frame, window)
        rows, columns = window.get_slices_in(image.window)
        groups = self.device.download_array(image.channel_groups)
        return np.ascontiguousarray(groups[:, rows, columns])

    def sample_images(self, images: Sequence[SourceImage], points: Points) -> Image:
        """Return the first channel group of each image at `points` (images, ..., 2), or NaN."""
        samples = sample_points(self.device, images, points, self.space.canvas[2:])
        return self.device.download_array(samples)

    def sample_groups(self, image: SourceImage, points: Points) -> Image:
        """Return every channel group of `image` at `points` (count, 2), or NaN."""
        knee = self.space.black_offset * self.space.tone.is_scene_linear
        samples = sample_groups(self.device, image, points, self.space.canvas[2:], knee)
        return self.device.download_array(samples)

    def read_excluded(
        self, frame: int, window: Window, kind: SourceKind = SourceKind.PLATE
    ) -> Mask:
        """Return the pixels (bool) of an image of `kind` that must not be sampled."""
        if kind == SourceKind.PLATE:
            masks = self.space.masks  # relit shade is a source, though only as a last resort
            return replace(masks, hole=masks.alpha).read_excluded(frame, window, self.margin)
        if kind == SourceKind.CLEAN_PLATE:
            excluded = self.space.masks.avoid.read_mask(frame, window) > 0
            if not (inner := window & self.space.canvas).is_empty:
                pixels = self.clean_plates[frame].read_window(frame, inner)
                excluded[inner.get_slices_in(window)] |= np.isnan(pixels[..., 0])
            return excluded
        return np.zeros(window.shape, bool)

    def compute_labels(self, frame: int, window: Window) -> Image | None:
        """Return uint8 (height, width, 2): foreground coverage, without and with a margin.

        Returns None if the frame has no foreground.
        """
        space = self.space
        if frame not in self.occluders.occlusion and not space.has_keep_matte:
            return None

        def upsample_label(fields: ScratchFile, grid: Grid) -> Mask:
            if frame not in fields:
                return np.zeros(window.shape, np.uint8)
            return grid.upsample_field(fields[frame] * OCCLUDER_LABEL, window).astype(np.uint8)

        occlusion = upsample_label(self.occluders.occlusion, space.canvas_grid)
        if not space.has_keep_matte:
            moving = upsample_label(self.occluders.moving, space.get_grid(frame))
            return cv2.merge([moving, occlusion])
        padded = window.expand_window(self.margin + 1)
        keep_mask, inner = space.masks.keep.read_mask(frame, padded), window.get_slices_in(padded)
        dilated = dilate_mask(keep_mask, self.margin + 1)[inner]
        return cv2.merge([keep_mask[inner], cv2.max(occlusion, dilated)])

    def find_occluded_points(self, frame: int, points: Points) -> NDArray[np.bool_]:
        """Return which of `points` (count, 2) lie on an occluder."""
        if frame not in self.occluders.occlusion:
            return np.zeros(len(points), bool)
        grid, occlusion = self.space.canvas_grid, self.occluders.occlusion[frame]
        return np.asarray(grid.sample_field(occlusion, points[None], 0)[0] > 0.1)

    def _upload_image(self, frame: int, window: Window, kind: SourceKind) -> SourceImage:
        pixels, order = self._read_pixels(frame, window, kind), self.channel_order
        groups = pack_colour(self.device, pixels, order, self.read_excluded(frame, window, kind))
        labels = self.compute_labels(frame, window) if kind == SourceKind.PLATE else None
        self.device.finish_queue()
        return DeviceImage(
            window, groups, None if labels is None else self.device.upload_array(labels)
        )

    def _read_pixels(self, frame: int, window: Window, kind: SourceKind) -> Image:
        space = self.space
        if kind == SourceKind.INPAINTED:
            data_window = space.get_grid(frame).window & space.canvas
            return crop_or_pad(self.keyframes.images[frame], data_window, window, np.nan)
        if kind == SourceKind.PLATE:
            return space.plate.read_window(frame, window)
        clean_plate = self.clean_plates[frame].read_window(frame, window)
        if clean_plate.shape[2] == space.channel_count:
            return clean_plate
        # The channels that a clean plate lacks come from the plate.
        merged = convert_to_float(space.plate.read_window(frame, window)).copy()
        colour_count = min(3 if clean_plate.shape[2] >= 3 else 1, space.colour_count)
        merged[..., : space.colour_count] = convert_to_float(clean_plate[..., :colour_count])
        return merged

    @property
    def channel_order(self) -> NDArray[np.int32]:
        """The channel in each component of a PackedImage: (groups, 4). Grey is repeated as RGB."""
        count = self.space.channel_count
        order = list(range(count)) if count >= 3 else [0, 0, 0, *range(1, count)]
        return np.array(order + [0] * (-len(order) % 4), np.int32).reshape(-1, 4)


def unpack_channels(groups: PackedImage, channel_count: int) -> Image:
    """Return (height, width, `channel_count`), the inverse of `FrameCache.channel_order`."""
    image = groups[0] if len(groups) == 1 else np.concatenate(list(groups), axis=-1)
    return image[..., :channel_count] if channel_count >= 3 else image[..., 2 : 2 + channel_count]
