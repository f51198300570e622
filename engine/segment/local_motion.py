"""Optical flow round one object, from one frame to its neighbours."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import GridField, Image, Mask
from cleanplate.engine.image.window import Window
from cleanplate.engine.motion.flow import FlowEstimator, compute_dense_flow
from cleanplate.engine.segment.inputs import SegmentInputs
from cleanplate.engine.segment.logit_mask import LogitMask
from cleanplate.engine.segment.mask_ops import (
    Logits,
    Vector,
    compute_distance,
    compute_mean_side,
    create_pixel_grid,
    dilate_mask,
    sample_image,
    select_lines,
)


class LocalMotionParameters(NamedTuple):
    """Motion estimation. Margins are (fraction of the object's mean side, canvas pixels)."""

    window_margin: tuple[float, int] = 0.12, 20
    search_margin: tuple[float, int] = 0.6, 40
    max_mean_side_pixels: int = 200  # of the working image
    min_side_pixels: int = 32
    error_sigma_pixels: float = 1.2
    # The least error of a line, which is too thin for flow, and of a cell that leaves the canvas.
    unresolved_error_levels: float = 30
    flow_check_side_pixels: int = 15  # the box in which dense flow must beat the translation
    match_step_pixels: int = 3  # the downsampling of template matching
    match_padding_steps: int = 8
    min_template_coverage: float = 0.3
    match_noise_variance: float = 25  # in squared 8-bit levels
    shift_penalty: float = 0.003  # the relative cost of each pixel of translation
    copy_tolerance: float = 0.2  # of the median cost; a match this close to the best is a copy
    background_clearance_pixels: int = 6  # from the object and its motion to a background corner
    corner_detection: tuple[int, float, int] = 80, 0.01, 8  # maximum count, quality, distance
    min_corner_count: int = 6
    max_affine_deviation: float = 0.3  # from the identity, in any element of the linear part


MOTION = LocalMotionParameters()


class LocalMotion:
    """The flow of the object in `object_mask`, from `frame` to each of `other_frames`.

    Flow covers `window` of the canvas; `images` cover the larger `search_window`. Both are
    downsampled to working pixels, each of which spans `pixel_size` canvas pixels.
    """

    def __init__(
        self, inputs: SegmentInputs, frame: int, object_mask: LogitMask, other_frames: Sequence[int]
    ) -> None:
        self.frame, self.object_mask, self._canvas = frame, object_mask, inputs.sampler.shot.canvas
        box, shot = object_mask.box, inputs.sampler.shot
        self.window, self.search_window = (
            box.expand_window(int(fraction * compute_mean_side(box)) + pixels) & shot.canvas
            for fraction, pixels in (MOTION.window_margin, MOTION.search_margin)
        )
        zoom = min(1, MOTION.max_mean_side_pixels / compute_mean_side(self.window))
        shape = [max(MOTION.min_side_pixels, round(side * zoom)) for side in self.window.shape]
        self.pixel_size = np.divide(self.window[2:], shape[::-1]).astype(np.float32)
        self.mask = object_mask.resample_logits(self.window, shape) > 0
        offset = np.subtract(self.window[:2], self.search_window[:2], dtype=np.float32)
        self._offset = offset / self.pixel_size
        self.positions = create_pixel_grid(shape) + self._offset  # of `mask`'s pixels in `images`
        search_shape = self.search_window.shape / self.pixel_size[::-1]
        self.search_shape = [max(3, round(side)) for side in search_shape]
        self.images = {
            number: inputs.sampler.view.convert_to_srgb(
                shot.plate.read_window(number, self.search_window), self.search_shape
            )
            for number in (frame, *other_frames)
        }
        self._image = sample_image(self.images[frame], self.positions)
        self.flows = {n: self._estimate_flow(inputs.flow, self.images[n]) for n in other_frames}

    @cached_property
    def search_mask(self) -> Mask:
        """The object's boolean mask on the pixels of `images`."""
        return self.object_mask.resample_logits(self.search_window, self.search_shape) > 0

    @cached_property
    def velocity(self) -> GridField:
        """The velocity (rows, columns, 2) of each pixel of `mask`, in working pixels a frame."""
        velocities = [flow / (frame - self.frame) for frame, flow in self.flows.items()]
        return np.asarray((velocities[0] + velocities[-1]) / 2)

    @cached_property
    def object_velocity(self) -> Vector:
        """The object's median velocity, in canvas pixels a frame."""
        inside = self.velocity[self.mask] if self.mask.any() else np.zeros((1, 2))
        return np.asarray(np.median(inside, axis=0) * self.pixel_size)

    @cached_property
    def background_affines(self) -> dict[int, NDArray[Any]]:
        """The background's (2, 3) affine map from this frame's image to each other frame's."""
        greys = {frame: _convert_to_grey(image) for frame, image in self.images.items()}
        speed = np.linalg.norm(self.object_velocity / self.pixel_size)
        background = compute_distance(self.search_mask) > speed + MOTION.background_clearance_pixels
        grey = greys[self.frame]
        return {n: estimate_background_affine(grey, greys[n], background) for n in self.flows}

    @property
    def background_velocity(self) -> Vector:
        """The background's velocity at the object's centroid, in canvas pixels a frame."""
        centre = (self.object_mask.centroid - self.search_window[:2]) / self.pixel_size
        velocities = [
            (affine @ (*centre, 1) - centre) / (frame - self.frame)
            for frame, affine in self.background_affines.items()
        ]
        return np.asarray(np.mean(velocities, axis=0) * self.pixel_size)

    def warp_mask(self, frame: int, mask: LogitMask) -> tuple[Logits, GridField]:
        """Warp `mask` from `frame` to the cells of `object_mask`.

        Return its logits, and the photometric error of the warp in 8-bit levels.
        """
        target, flow = self.object_mask, self.flows[frame]
        centres = create_pixel_grid(target.logits.shape) + 0.5
        centres *= np.array(target.cell_size, np.float32)
        offset = np.float32(np.subtract(target.window[:2], self.window[:2]))
        positions = (centres + offset) / self.pixel_size - 0.5
        warped = sample_image(self.images[frame], self.positions + flow)
        error = _convert_to_grey(cv2.absdiff(warped, self._image))
        error = cv2.GaussianBlur(error, (0, 0), MOTION.error_sigma_pixels)
        sources = centres + sample_image(flow, positions) * self.pixel_size
        sources += np.subtract(target.window[:2], mask.window[:2])
        source_cells = sources / np.array(mask.cell_size, np.float32) - 0.5
        logits = sample_image(mask.logits.astype(np.float32), source_cells)
        sources += mask.window[:2]
        is_unresolved = ((sources < 0) | (sources > self._canvas[2:])).any(axis=2)
        is_unresolved |= dilate_mask(select_lines(target.logits > 0), 1)
        min_error = np.float32(MOTION.unresolved_error_levels) * is_unresolved
        return logits, np.maximum(sample_image(error, positions), min_error)

    def _estimate_flow(self, estimator: FlowEstimator, other_image: Image) -> GridField:
        """Return dense flow, initialised by a translation so that it finds a small, fast object."""
        shift = self._estimate_translation(other_image)
        first = _convert_to_grey(self._image)
        second = _convert_to_grey(sample_image(other_image, self.positions + shift))
        flow = compute_dense_flow(estimator, first, second)
        weights, side = self.mask.astype(np.float32), MOTION.flow_check_side_pixels
        flow_error, shift_error = (
            cv2.blur(cv2.absdiff(first, image) * weights, (side, side))
            for image in (sample_image(second, create_pixel_grid(first.shape) + flow), second)
        )
        flow[flow_error > shift_error] = 0
        return np.asarray(flow + shift)

    def _estimate_translation(self, other_image: Image) -> Vector:
        """Return the shift in working pixels that best matches the object, favouring short ones."""
        step, pad = MOTION.match_step_pixels, MOTION.match_padding_steps
        source, target, mask = (
            cv2.resize(image, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
            for image in (self._image, other_image, self.mask.astype(np.float32))
        )
        box = Window.from_mask(mask > MOTION.min_template_coverage)
        if box.is_empty:
            return np.zeros(2, np.float32)
        target = cv2.copyMakeBorder(target, pad, pad, pad, pad, cv2.BORDER_REPLICATE)
        source, target = (_convert_to_grey(image).astype(np.float32) for image in (source, target))
        template, weights = source[box.slices], mask[box.slices]
        costs: Image = cv2.matchTemplate(target, template, cv2.TM_SQDIFF, mask=weights)
        steps = create_pixel_grid(costs.shape) - np.array(box[:2], np.float32) - pad
        shifts = step * steps - self._offset
        distances = np.hypot(shifts[..., 0], shifts[..., 1])
        costs += MOTION.match_noise_variance * mask.sum()
        costs *= 1 + MOTION.shift_penalty * distances
        # Among identical objects only sampling noise ranks the matches, so the nearest is taken.
        is_minimum = costs <= cv2.erode(costs, np.ones((2 * np.array(box.shape) + 1), np.uint8))
        tolerance = MOTION.copy_tolerance * (np.median(costs) - costs.min())
        is_copy = is_minimum & (costs <= costs.min() + tolerance)
        best = shifts[is_copy][distances[is_copy].argmin()]
        return np.asarray(np.rint(best) * (np.abs(best) > step / 2), np.float32)


def _convert_to_grey(image: Image) -> Image:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def estimate_background_affine(first: Image, second: Image, background: Mask) -> NDArray[Any]:
    """Return the (2, 3) map of `background` from the uint8 grey image `first` to `second`.

    Return the identity if too few corners are tracked.
    """
    region = background.view(np.uint8)
    corners = cv2.goodFeaturesToTrack(first, *MOTION.corner_detection, mask=region)
    if corners is not None and len(corners) >= MOTION.min_corner_count:
        moved, status, _ = cv2.calcOpticalFlowPyrLK(first, second, corners, corners.copy())
        valid = np.flatnonzero(status)
        if len(valid) >= MOTION.min_corner_count:
            affine, _ = cv2.estimateAffine2D(corners[valid], moved[valid], ransacReprojThreshold=1)
            limit = MOTION.max_affine_deviation
            if affine is not None and np.abs(affine[:, :2] - np.eye(2)).max() < limit:
                return affine
    return np.eye(2, 3)
