"""Build the view stack of a frame from the frames within a fixed distance of it."""

from collections.abc import Collection, Mapping
from dataclasses import astuple, dataclass, field

import cv2
import numpy as np

from cleanplate.cl_kernels.ops.pixels import downsample_to_tone_mapped
from cleanplate.cl_kernels.ops.stack import Array, Views
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.grid import PIXELS_PER_CELL, Grid
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.motion.view_stack import ViewStack
from cleanplate.engine.motion.warp import Homography, Warp, create_canvas_matrix
from cleanplate.engine.remove.fidelity import is_degraded, is_sharper
from cleanplate.engine.remove.frame_cache import FrameCache
from cleanplate.engine.remove.results import DIRECTIONS, Fidelity, MotionLayer, SourceKind
from cleanplate.engine.storage.scratch import ScratchFile


@dataclass(frozen=True)
class ViewParameters:
    """Lengths are in working pixels."""

    # Within each distance in frames, the frames at that stride are views.
    strides: tuple[tuple[int, int], ...] = (3, 1), (12, 2), (24, 4)
    context_radius: int = 72  # around the hole
    travel_radius: int = 128  # around that, within which a view can show a layer
    feather_width: int = 4  # over which a view fades in from its mask
    min_exposure_points: int = 32


PARAMETERS = ViewParameters()


@dataclass(frozen=True)
class ViewReader:
    """Thread-safe. Each frame is converted when it is first used, and kept on disk."""

    images: FrameCache
    background: MotionLayer
    allowed_frames: Collection[int]
    fidelity: Mapping[int, Fidelity]
    _converted: ScratchFile = field(default_factory=ScratchFile)
    _steps: ScratchFile = field(default_factory=ScratchFile)  # residuals, by frame and direction

    def build_stack(self, frame: int) -> ViewStack:
        """Return the stack around the hole of `frame`, or around that of the nearest hole frame."""
        space, device = self.images.space, self.images.device
        hole_window = space.masks.hole.get_window(space.find_nearest_hole_frame(frame))
        extent = hole_window.expand_window(PARAMETERS.context_radius * space.scale) & space.canvas
        grid = Grid.from_window(extent, space.cell_size)
        window, warps = space.convert_to_working(grid.window), self._compose_warps(frame, grid)
        times = sorted(warps, key=abs)
        to_canvas = self.get_canvas_matrix(window)
        from_canvas = np.linalg.inv(self.get_canvas_matrix(Window(0, 0, 0, 0)))
        to_frames = np.array([from_canvas @ warps[time].homography @ to_canvas for time in times])
        crops = [self._select_crop(window, to_frame) for to_frame in to_frames]
        images = np.empty((len(times), *crops[0].shape, 4), np.uint8)
        cameras = to_frames.copy()
        for index, crop in enumerate(crops):
            images[index] = self._read_crop(frame + times[index], crop)
            cameras[index, :2] -= np.outer(crop[:2], to_frames[index, 2])
        residuals: Array = np.stack([warps[time].residual for time in times])
        residuals /= space.scale
        offsets = _match_exposures(images, cameras, residuals)
        views = Views(cameras, residuals, offsets, np.array(times))
        hole = space.masks.hole.read_mask(frame, grid.window)
        hole = cv2.resize(hole, window[2:], interpolation=cv2.INTER_AREA) > 0
        target = crop_or_pad(images[0], crops[0], window).copy()
        array = device.upload_array(images)
        return ViewStack(device, frame, window, array, views, to_frames, target, hole)

    def get_canvas_matrix(self, window: Window) -> Homography:
        """Return the map to canvas pixels from the pixels of `window`, at the working scale."""
        scale = self.images.space.scale
        return create_canvas_matrix(window.x * scale, window.y * scale, scale)

    def _compose_warps(self, frame: int, grid: Grid) -> dict[int, Warp]:
        """Return the background's warp to each view, by its distance in frames."""
        frames, warps = self.images.space.frames, {0: Warp.from_homography(grid)}
        for direction in DIRECTIONS:
            warp = warps[0]
            for distance in range(1, PARAMETERS.strides[-1][0] + 1):
                if (other := frame + direction * distance) not in frames:
                    break
                warp = warp.compose_warp(self._get_step(other - direction, direction))
                stride = next(stride for limit, stride in PARAMETERS.strides if distance <= limit)
                is_on_stride = other == frames[-1] or not (other - frames[0]) % stride
                if is_on_stride and self._is_comparable(frame, other):
                    warps[other - frame] = warp
        return warps

    def _get_step(self, frame: int, direction: int) -> Warp:
        if (frame, direction) not in self._steps:
            step = self.background.compute_warp(frame, frame + direction)
            self._steps[frame, direction, "homography"] = step.homography
            self._steps[frame, direction] = step.residual
        homography = self._steps[frame, direction, "homography"]
        return Warp(self.background.get_grid(frame), homography, self._steps[frame, direction])

    def _is_comparable(self, frame: int, other: int) -> bool:
        """Return whether `other` may be sampled, and is about as sharp as `frame`."""
        is_softer = is_degraded(self.fidelity, frame, other, SourceKind.PLATE)
        differs = is_softer or is_sharper(self.fidelity, frame, other)
        return other in self.allowed_frames and not differs

    def _select_crop(self, window: Window, to_frame: Homography) -> Window:
        """Return the part of a view that is loaded. Its size depends only on `window`."""
        space, radius = self.images.space, PARAMETERS.travel_radius
        canvas = space.convert_to_working(space.canvas_grid.window)
        size = np.minimum(window.expand_window(radius)[2:], canvas[2:])
        centre: Array = np.array(window[2:]) / 2
        mapped: Array = cv2.perspectiveTransform(centre[None, None], to_frame)[0, 0]
        # A subject that the camera follows stays near its position on the screen.
        mapped += np.clip(centre + window[:2] - mapped, -radius / 2, radius / 2)
        x, y = np.clip(mapped - size / 2, 0, canvas[2:] - size).astype(int).tolist()
        return Window(x, y, *size.tolist())

    def _read_crop(self, frame: int, crop: Window) -> Image:
        if frame not in self._converted:
            self._converted[frame] = self._convert_frame(frame)
        return self._converted.read_rows(frame, crop.y, crop.height)[:, crop.slices[1]]

    def _convert_frame(self, frame: int) -> Image:
        """Return uint8 RGB and the feathered mask over the canvas grid, at the working scale."""
        images, space = self.images, self.images.space
        padded = space.canvas_grid.window
        size = space.convert_to_working(padded)[2:]
        plate = space.plate.read_window(frame, space.canvas)
        colour = downsample_to_tone_mapped(images.device, plate, space.scale, *astuple(space.tone))
        pixels = crop_or_pad(
            images.device.download_array(colour),
            space.convert_to_working(space.canvas),
            Window(0, 0, *size),
        )
        masked: Mask = images.read_excluded(frame, padded)
        for masks in space.masks.keep, space.masks.effects:
            masked |= masks.read_mask(frame, padded) > 0
        masked = cv2.resize(masked * np.uint8(255), size, interpolation=cv2.INTER_AREA) > 0
        masked |= cv2.extractChannel(pixels, 3) == 0
        distance = cv2.distanceTransform((~masked).view(np.uint8), cv2.DIST_L2, 3)
        feather = cv2.convertScaleAbs(distance, alpha=255 / PARAMETERS.feather_width)
        return cv2.insertChannel(feather, pixels, 3)


def _match_exposures(images: Image, cameras: Homography, residuals: Array) -> Array:
    """Return (views, 3): the median difference of the target's background from each view's."""
    _, row_count, column_count, _ = residuals.shape
    rows, columns = np.mgrid[1:row_count:3, 1:column_count:3]
    nodes: Array = (np.dstack([columns, rows]) * PIXELS_PER_CELL + 1.5).astype(np.float32)
    offsets, samples = np.zeros((len(images), 3), np.float32), []
    for image, camera, residual in zip(images, cameras, residuals, strict=True):
        positions = cv2.perspectiveTransform(nodes + residual[1::3, 1::3], camera)
        samples.append(cv2.remap(image, positions, None, cv2.INTER_LINEAR).reshape(-1, 4))
    for index, sample in enumerate(samples):
        visible: Mask = np.minimum(sample[:, 3], samples[0][:, 3]) == 255
        if np.count_nonzero(visible) >= PARAMETERS.min_exposure_points:
            difference: Array = np.subtract(samples[0], sample, dtype=np.float32)
            offsets[index] = np.median(difference[visible, :3], axis=0)
    return offsets
