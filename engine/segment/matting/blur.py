"""Measure an object's motion blur from its difference to the background of adjacent frames.

Both the shutter angle and the position of the mask's edge within the blur are unknown.
Distances are in the working pixels of `LocalMotion`; extents are fractions of a frame's motion.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from cleanplate.engine.image.arrays import GridField, Image, Mask, Points
from cleanplate.engine.image.grid import select_components
from cleanplate.engine.image.window import EMPTY_WINDOW, Window
from cleanplate.engine.segment.local_motion import LocalMotion
from cleanplate.engine.segment.logit_mask import EMPTY_MASK, LogitMask
from cleanplate.engine.segment.mask_ops import (
    Vector,
    compute_distance,
    convert_to_logits,
    create_pixel_grid,
    find_boundary,
    sample_image,
)
from cleanplate.engine.storage.store import Record

RAY_EXTENTS = np.linspace(0, 1, 41, dtype=np.float32)  # sampled along each ray from the mask's edge


class BlurParameters(NamedTuple):
    """Velocity smoothing, the fit of the blur's extent, and the detection of fragments."""

    default_extent: float = 0.35  # each way, if it is not measurable: above a 180 degree shutter
    velocity_step_pixels: int = 6  # between stored vectors
    max_depth_pixels: int = 6  # a vector's weight grows with its depth in the mask, up to this
    velocity_sigmas: tuple[float, float] = 0.8, 4  # in vectors: smoothing and extrapolation
    extrapolation_weight: float = 0.02
    min_speed_pixels: float = 2  # a frame
    min_relative_speed: float = 0.5  # against the background, as a fraction of the object's speed
    min_normal_cosine: float = 0.7  # between the motion and an edge normal that starts a ray
    ray_count_range: tuple[int, int] = 8, 4000
    background_clearance: float = 0.3  # the extent round the object that is not background
    difference_sigma_pixels: float = 0.6
    extent_gain: float = 1.15  # scales the fitted extent
    interior_extent: float = 0.8  # from the blur's outer end to where the object's colour is read
    edge_alpha_range: tuple[float, float] = 0.1, 0.6
    max_total_extent: float = 1.1
    max_fragment_lengths: float = 6  # a fragment's distance from the mask, in blur lengths
    max_fragment_sides: float = 0.5  # and in square roots of the mask's area


BLUR = BlurParameters()


@dataclass(frozen=True)
class MotionBlur:
    """One object's motion blur on one frame. The default value means no blur."""

    window: Window = EMPTY_WINDOW
    # (rows, columns, 2) over `window`: x and y in canvas pixels a frame.
    velocity: GridField = field(default_factory=lambda: np.zeros((1, 1, 2), np.float16))
    outward_extent: float = 0  # beyond the mask's edge, as a fraction of `velocity`
    inward_extent: float = 0
    fragments: LogitMask = EMPTY_MASK  # parts too blurred for the tracker to detect

    @staticmethod
    def from_record(record: Record, prefix: str) -> "MotionBlur":
        """Return the blur that `to_record` stored under `prefix`."""
        window, (outward, inward) = (record[prefix + key].tolist() for key in ("window", "shares"))
        fragments = LogitMask.from_record(record, f"{prefix}strays.")
        return MotionBlur(Window(*window), record[f"{prefix}velocity"], outward, inward, fragments)

    def to_record(self, prefix: str) -> Record:
        """Return the stored arrays, with `prefix` before each key."""
        return self.fragments.to_record(f"{prefix}strays.") | {
            f"{prefix}window": np.array(self.window),
            f"{prefix}velocity": self.velocity,
            f"{prefix}shares": np.array([self.outward_extent, self.inward_extent]),
        }

    @property
    def max_speed(self) -> float:
        """The speed of the fastest part, in canvas pixels a frame."""
        return float(np.linalg.norm(self.velocity.astype(np.float32), axis=2).max())


def measure_blur(motion: LocalMotion) -> MotionBlur:
    """Return the blur of the object of `motion`; none if `motion` has no other frame."""
    if not motion.flows or not motion.mask.any():
        return MotionBlur()
    coarse_velocity = _extrapolate_velocity(motion)
    stored_velocity = np.asarray(coarse_velocity * motion.pixel_size, np.float16)
    origins, rays = _select_edge_rays(motion, cv2.resize(coarse_velocity, motion.mask.shape[::-1]))
    # If the object moves with the background, adjacent frames reveal nothing behind its blur.
    min_speed = BLUR.min_relative_speed * np.linalg.norm(motion.object_velocity)
    if (
        len(origins) < BLUR.ray_count_range[0]
        or np.linalg.norm(motion.object_velocity - motion.background_velocity) < min_speed
    ):
        return MotionBlur(motion.window, stored_velocity, BLUR.default_extent, BLUR.default_extent)
    velocity = motion.object_velocity / motion.pixel_size
    difference = _compute_background_difference(motion, velocity)
    positions = origins[:, None] + rays[:, None] * RAY_EXTENTS[:, None]
    is_inside = sample_image(motion.search_mask.view(np.uint8), positions) > 0
    outward, height = _fit_ramp(sample_image(difference, positions), is_inside)
    # The ramp continues inside the mask until it reaches the object's full contrast.
    extents = np.array([[outward], [outward - BLUR.interior_extent]], np.float32)
    positions = origins[:, None] + rays[:, None] * extents
    colours = sample_image(motion.images[motion.frame], positions).astype(np.float32)
    contrast = np.abs(colours[:, 0] - colours[:, 1]).mean()
    edge_alpha = np.clip(height / (contrast + 1e-6), *BLUR.edge_alpha_range)
    max_inward = max(BLUR.max_total_extent - outward, outward)
    inward = float(np.clip(outward * (1 - edge_alpha) / edge_alpha, 0, max_inward))
    fragments = _find_fragments(motion, difference, outward * float(np.linalg.norm(velocity)))
    return MotionBlur(motion.window, stored_velocity, outward, inward, fragments)


def _extrapolate_velocity(motion: LocalMotion) -> GridField:
    """Return coarse velocities from the mask's interior, as flow at an edge mixes two motions."""
    weight = np.minimum(compute_distance(~motion.mask), BLUR.max_depth_pixels)
    weight *= weight * weight
    weighted_velocity: GridField = motion.velocity * weight[..., None]
    weighted = cv2.merge([weighted_velocity, weight])
    size = [side // BLUR.velocity_step_pixels for side in motion.mask.shape[::-1]]
    reduced = cv2.resize(weighted, size, interpolation=cv2.INTER_AREA)
    near, far = (cv2.GaussianBlur(reduced, (0, 0), sigma) for sigma in BLUR.velocity_sigmas)
    total = near + BLUR.extrapolation_weight * far
    return np.asarray(total[..., :2] / np.maximum(total[..., 2:], 1e-9))


def _select_edge_rays(motion: LocalMotion, velocity: GridField) -> tuple[Points, Points]:
    """Return points on the leading and trailing edges, and their velocities turned outwards."""
    soft_mask = cv2.GaussianBlur(motion.mask.astype(np.float32), (0, 0), 2)
    edge = np.nonzero(find_boundary(motion.mask))
    normals = -np.column_stack([slope[edge] for slope in np.gradient(soft_mask)[::-1]])
    vectors = velocity[edge]
    speeds = np.linalg.norm(vectors, axis=1)
    cosines = (vectors * normals).sum(axis=1) / (speeds * np.linalg.norm(normals, axis=1) + 1e-9)
    is_usable = (np.abs(cosines) > BLUR.min_normal_cosine) & (speeds > BLUR.min_speed_pixels)
    indices = np.flatnonzero(is_usable)[: BLUR.ray_count_range[1]]
    return motion.positions[edge][indices], (vectors * np.sign(cosines)[:, None])[indices]


def _compute_background_difference(motion: LocalMotion, velocity: Vector) -> Image:
    """Return the least difference to an adjacent frame's background, in 8-bit levels.

    It is NaN where the object, which moves at `velocity`, occludes the background in both.
    """
    image, grid = motion.images[motion.frame], create_pixel_grid(motion.search_shape)
    distance, last_pixel = compute_distance(motion.search_mask), grid[-1, -1].astype(float)
    clearance = BLUR.background_clearance * np.linalg.norm(velocity)
    result = np.full(motion.search_shape, np.nan, np.float32)
    for frame, affine in motion.background_affines.items():
        positions = cv2.transform(grid, affine)
        difference: Image = cv2.absdiff(sample_image(motion.images[frame], positions), image)
        difference = cv2.transform(difference.astype(np.float32), np.full((1, 3), 1 / 3))
        difference = cv2.GaussianBlur(difference, (0, 0), BLUR.difference_sigma_pixels)
        visible = cv2.inRange(positions, np.zeros(2), last_pixel) > 0
        visible &= sample_image(distance, positions - velocity * (frame - motion.frame)) > clearance
        result = np.fmin(result, np.where(visible, difference, np.nan))
    return result


def _fit_ramp(differences: Image, is_inside: Mask) -> tuple[float, float]:
    """Fit a falling ramp to `differences` (rays, samples); return its extent and its height."""
    is_valid = np.isfinite(differences).all(axis=1) & ~is_inside[:, 8:].any(axis=1)
    if np.count_nonzero(is_valid) < BLUR.ray_count_range[0]:
        return BLUR.default_extent, np.inf
    extents = RAY_EXTENTS[1:25]
    ramps = np.maximum(1 - RAY_EXTENTS / extents[:, None], 0)
    ramps -= ramps.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(ramps, axis=1)
    projections = (ramps * differences[is_valid].mean(axis=0)).sum(axis=1) / norms
    best = projections.argmax()
    if projections[best] <= 0:
        return BLUR.default_extent, np.inf
    return float(extents[best]) * BLUR.extent_gain, float(projections[best] / norms[best])


def _find_fragments(motion: LocalMotion, difference: Image, blur_length: float) -> LogitMask:
    """Return changed regions that adjoin the blur. One that extends far is another object."""
    distance = compute_distance(motion.search_mask)
    noise = difference[(distance > 2 * blur_length) & np.isfinite(difference)]
    if blur_length < BLUR.min_speed_pixels or not len(noise):
        return EMPTY_MASK
    changed = difference > 2 * np.percentile(noise, 75) + 3
    changed = cv2.morphologyEx(changed.view(np.uint8), cv2.MORPH_OPEN, np.ones((2, 2))) > 0
    changed &= distance > blur_length / 2
    side = np.sqrt(np.count_nonzero(motion.search_mask))
    max_distance = min(BLUR.max_fragment_lengths * blur_length, BLUR.max_fragment_sides * side)
    fragments = select_components(changed, distance < blur_length)
    fragments &= ~select_components(changed, distance > max_distance)
    logits = convert_to_logits(fragments)
    return LogitMask.from_logits(motion.search_window, logits) if fragments.any() else EMPTY_MASK
