"""The calibration stage: the object's fringe and the plate's grain, from aligned frames."""

from dataclasses import dataclass
from functools import partial

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import Device
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image, Points
from cleanplate.engine.image.grid import Grid, compute_distance_map
from cleanplate.engine.image.window import Window
from cleanplate.engine.motion.warp import compute_bounding_window
from cleanplate.engine.remove.frame_cache import FrameCache
from cleanplate.engine.remove.grain import Grain
from cleanplate.engine.remove.results import Calibration, MotionLayer
from cleanplate.engine.remove.working_space import WorkingSpace


@dataclass(frozen=True)
class CalibrationParameters:
    """Strengths are standard deviations in tone-mapped values."""

    block_size: int = 8  # pixels
    pair_count: int = 4  # of consecutive frames
    max_blocks: int = 1500  # from each frame pair
    min_blocks: int = 24
    max_brightness_bins: int = 6
    min_strength: float = 0.2  # weaker grain is ignored
    certain_strength: float = 0.8
    min_variance_fraction: float = 0.2  # required of grain below `certain_strength`
    ripple_strength: float = 3.0  # noise above this strength...
    ripple_correlation: float = 0.6  # ...and this correlation is water or foliage, not grain
    max_correlation: float = 0.9  # of adjacent pixels
    max_misalignment: float = 0.005  # half the squared position error, in pixels
    min_grain_fraction: float = 0.75  # of the variance of the flattest blocks
    max_fringe_width: int = 10  # working pixels
    max_rays: int = 500  # on each frame
    min_rays: int = 40
    min_fringe_fraction: float = 0.35  # of the rays, which must differ at a given distance


PARAMETERS = CalibrationParameters()


def calibrate_subshot(
    space: WorkingSpace,
    background: MotionLayer,
    grain: Grain | None,
    device: Device,
    context: ExecutionContext,
) -> Calibration:
    """Return the fringe width, and `grain` or else the grain measured outside that fringe."""
    fringe_width = _measure_fringe(space, background, device, context)
    images = FrameCache(space, device, fringe_width)
    return Calibration(fringe_width, grain or measure_grain(images, background, context))


def list_grain_pairs(space: WorkingSpace) -> list[range]:
    """Return the pairs of frames that `measure_grain` reads, of a space with two frames or more."""
    frames = space.select_hole_frames(PARAMETERS.pair_count)
    return [range(n, n + 2) for n in (min(frame, space.frames[-2]) for frame in frames)]


def measure_grain(images: FrameCache, background: MotionLayer, context: ExecutionContext) -> Grain:
    """Return the grain, from the differences of flat aligned blocks of consecutive frames."""
    space, offset = images.space, images.space.black_offset
    if len(space.frames) < 2:
        return Grain()
    sample_blocks = partial(_sample_block_pairs, images, background)
    frames = space.select_hole_frames(PARAMETERS.pair_count)
    blocks = context.map_parallel("Measuring grain", sample_blocks, frames)
    pairs = np.concatenate(list(blocks), axis=1)
    pairs = pairs[:, np.isfinite(pairs.sum(axis=(0, 2, 3, 4))), ..., : space.colour_count]
    if pairs.shape[1] < PARAMETERS.min_blocks:
        return Grain()
    means = pairs.mean(axis=(2, 3))
    gain = np.clip((np.abs(means[0]) + offset) / (np.abs(means[1]) + offset), 0.5, 2)
    first, second = pairs - means[:, :, None, None]
    second = second * gain[:, None, None]
    noise, signal = (first - second) / np.sqrt(2), (first + second) / np.sqrt(2)
    variance = np.square(noise).mean(axis=(1, 2))
    # The sum of two frames contains as much grain as their difference, and is independent of it.
    detail = np.square(np.diff(signal, axis=1)).mean(axis=(1, 2))
    detail += np.square(np.diff(signal, axis=2)).mean(axis=(1, 2))

    values, deviations, totals, flat_blocks = [], [], [], []
    bin_count = int(np.clip(len(detail) // 40, 1, PARAMETERS.max_brightness_bins))
    for channel in range(pairs.shape[-1]):
        bins = np.array_split(np.argsort(means[0, :, channel], kind="stable"), bin_count)
        bins = [rows[np.argsort(detail[rows, channel])] for rows in bins]
        slope = _measure_misalignment(variance[:, channel], detail[:, channel], bins)
        bins = [rows[: len(rows) // 3 + 1] for rows in bins]
        values.append([float(np.median(means[0, rows, channel])) for rows in bins])
        deviations.append(
            [_estimate_deviation(variance[r, channel], detail[r, channel], slope) for r in bins]
        )
        totals.append([np.median(variance[rows, channel]) for rows in bins])
        flat_blocks += bins
    strength = float(np.median(np.array(deviations) * space.tone.compute_slope(np.array(values))))
    if strength < PARAMETERS.min_strength:
        return Grain()

    samples = noise[np.unique(np.concatenate(flat_blocks))]
    samples /= np.sqrt(np.square(samples).mean(axis=(1, 2), keepdims=True)) + 1e-12
    measured = _measure_correlation(samples)
    if strength > PARAMETERS.ripple_strength and max(measured) > PARAMETERS.ripple_correlation:
        return Grain()
    correlation, retained = _invert_measurement(measured)
    for channel, block_means in enumerate(means[0].T):
        # Once there is grain, the estimate of misalignment may remove only so much of it.
        floor = PARAMETERS.min_grain_fraction * np.array(totals[channel])
        corrected = np.sqrt(np.maximum(np.square(deviations[channel]), floor) / retained).tolist()
        values[channel], deviations[channel] = _extend_curve(
            values[channel], corrected, block_means
        )
    pixels = samples.reshape(-1, samples.shape[-1]).astype(np.float64)
    mixing = np.linalg.cholesky(pixels.T @ pixels / len(pixels) + 1e-4 * np.eye(pixels.shape[1]))
    mixing /= np.linalg.norm(mixing, axis=1, keepdims=True)
    grain = Grain(values, deviations, mixing.tolist(), correlation, strength)
    ratios = np.square(grain.compute_deviation(means[0])) / np.maximum(variance / retained, 1e-30)
    fraction = min(float(np.median(ratios)), 1)
    if strength > PARAMETERS.certain_strength or fraction > PARAMETERS.min_variance_fraction:
        return msgspec.structs.replace(grain, variance_fraction=fraction)
    return Grain()


def _measure_correlation(blocks: Image) -> list[float]:
    """Return the correlation of adjacent pixels, in x and y, of `blocks` of unit variance."""
    pairs = (blocks[:, :, 1:], blocks[:, :, :-1]), (blocks[:, 1:], blocks[:, :-1])
    return [float(np.multiply(*pair).mean()) for pair in pairs]


def _invert_measurement(measured: list[float]) -> tuple[list[float], float]:
    """Return the true correlation, and the fraction of the variance that the measurement retains.

    Resampling, subtracting each block's mean and taking a median all lose variance, by amounts that
    depend on the grain's size. So they are applied to synthetic grain until it measures the same.
    """
    size, count, correlation, retained = PARAMETERS.block_size, 24, np.array(measured), 1.0
    shifts = np.random.default_rng(0).uniform(-0.25, 0.25, (count, count, 2)).astype(np.float32)
    window = Window(0, 0, count * size, count * size)
    positions = Grid(window, 1).nodes + shifts.repeat(size, axis=0).repeat(size, axis=1)
    for _ in range(3):
        model = Grain(mixing=[[1.0]], correlation=correlation.tolist())
        noise = np.ascontiguousarray(model.synthesise_noise(window, 0))
        sampled = cv2.remap(noise, positions, None, cv2.INTER_LANCZOS4, None, cv2.BORDER_REFLECT)
        blocks: Image = (
            sampled.reshape(count, size, count, size).swapaxes(1, 2).reshape(-1, size, size)
        )
        blocks = blocks - blocks.mean(axis=(1, 2), keepdims=True)
        variances: Image = np.square(blocks).mean(axis=(1, 2), keepdims=True)
        retained = float(np.median(variances) / noise.var())
        error = np.subtract(measured, _measure_correlation(blocks / np.sqrt(variances)))
        correlation = np.clip(correlation + error, 0, PARAMETERS.max_correlation)
    return correlation.tolist(), retained


def _extend_curve(
    values: list[float], deviations: list[float], block_means: Image
) -> tuple[list[float], list[float]]:
    """Return a denser curve that spans `block_means`. Its variance is linear, as a sensor's is."""
    if len(values) < 3:
        return values, deviations
    points, variances = list(values), [deviation**2 for deviation in deviations]
    for near, far, limit in (0, 2, float(block_means.min())), (-1, -3, float(block_means.max())):
        rise, run = deviations[near] ** 2 - deviations[far] ** 2, values[near] - values[far]
        slope = max(rise / run, 0) if run else 0
        variance = deviations[near] ** 2 + slope * (limit - values[near])
        index = len(points) if near else 0
        points.insert(index, limit)
        variances.insert(index, max(variance, deviations[near] ** 2 / 4))
    steps = np.arange(2 * len(points) - 1) / 2
    dense_values, dense_variances = (np.interp(steps, steps[::2], y) for y in (points, variances))
    return np.maximum.accumulate(dense_values).tolist(), np.sqrt(dense_variances).tolist()


def _measure_misalignment(variance: Image, detail: Image, bins: list[NDArray[np.intp]]) -> float:
    """Return the variance that a unit of detail adds. Each of `bins` is sorted by detail."""
    slopes = []
    for rows in bins:
        flat, detailed, _ = np.array_split(rows, 3)
        rise, run = (
            np.median(each[detailed]) - np.median(each[flat]) for each in (variance, detail)
        )
        slopes.append(rise / max(run, 1e-30))
    return float(np.clip(np.median(slopes), 0, PARAMETERS.max_misalignment))


def _estimate_deviation(variance: Image, detail: Image, misalignment: float) -> float:
    """Return the grain's deviation in blocks, less the variance that misaligned detail adds."""
    grain = np.median(variance)
    for _ in range(2):
        grain = np.median(variance - misalignment * np.maximum(detail - 4 * grain, 0))
    return float(np.sqrt(max(grain, 0)))


def _sample_colour(images: FrameCache, frame: int, points: Points) -> Image:
    """Return the first channel group (..., 4) of the plate at `points`; NaN where excluded."""
    image = images.load_image(frame, compute_bounding_window(points, 4))
    return np.asarray(images.sample_images([image], points[None])[0])


def _sample_block_pairs(images: FrameCache, background: MotionLayer, frame: int) -> Image:
    """Return aligned blocks of `frame` and its neighbour: (2, blocks, size, size, 4)."""
    space, size = images.space, PARAMETERS.block_size
    other = frame + 1 if frame + 1 in space.frames else frame - 1
    x, y, width, height = space.get_grid(frame).window & space.canvas
    # An odd stride keeps the blocks out of step with those of a codec.
    stride = max(size, int(np.sqrt(width * height / PARAMETERS.max_blocks))) | 1
    corners = np.mgrid[y : y + height : stride, x : x + width : stride]
    corners = corners[::-1].reshape(2, 1, -1).transpose(1, 2, 0).astype(np.float32)
    centre = np.float32((size - 1) / 2)
    mapped = background.compute_warp(frame, other).map_points(corners + centre) - centre
    offsets = np.mgrid[:size, :size][::-1].transpose(1, 2, 0).astype(np.float32)
    # Each frame is shifted by half the subpixel offset, so that both lose the same grain.
    shift = (mapped - np.rint(mapped)) / 2
    first = _sample_colour(images, frame, (corners - shift)[0, :, None, None] + offsets)
    second = _sample_colour(images, other, (mapped - shift)[0, :, None, None] + offsets)
    return np.stack([first, second])


def _measure_fringe(
    space: WorkingSpace, background: MotionLayer, device: Device, context: ExecutionContext
) -> int:
    """Return how many pixels beyond its matte the object shows, as blur, a halo or a missed edge.

    Along rays that leave the matte, a fringe differs from other frames more than the far end does.
    """
    width = PARAMETERS.max_fringe_width
    targets, sources = FrameCache(space, device, 0), FrameCache(space, device, width * space.scale)
    compare_rays = partial(_compute_ray_errors, targets, sources, background)
    results = context.map_parallel("Measuring fringe", compare_rays, space.select_hole_frames(3))
    errors = np.concatenate(list(results))
    if len(errors) < PARAMETERS.min_rays:
        return space.scale
    baseline = errors[:, width:].mean(axis=1, keepdims=True)
    is_fringe = (errors[:, :width] > 2 * baseline + 2).mean(axis=0) > PARAMETERS.min_fringe_fraction
    return (int(np.argmin([*is_fringe, False])) + 1) * space.scale


def _compute_ray_errors(
    targets: FrameCache, sources: FrameCache, background: MotionLayer, frame: int
) -> NDArray[np.float32]:
    """Return (rays, steps): each ray's difference from the nearest frame that shows all of it."""
    space, width = targets.space, PARAMETERS.max_fringe_width
    rays = _cast_rays(space, frame, width + 4)
    errors = [np.zeros((0, rays.shape[1]), np.float32)]
    if not len(rays):
        return errors[0]
    target = space.tone.map_values(_sample_colour(targets, frame, rays)[..., :3])
    remaining = np.ones(len(rays), bool)
    for other in frame + 2, frame - 2, frame + 5, frame - 5:
        if other in space.frames:
            mapped = background.compute_warp(frame, other).map_points(rays)
            source = space.tone.map_values(_sample_colour(sources, other, mapped)[..., :3])
            difference, gradient = target - source, np.abs(np.gradient(source, axis=1))
            visible = remaining & np.isfinite(difference).all(axis=(1, 2))
            if visible.any():
                illumination = np.median(difference[visible, width:], axis=(0, 1))
                excess = np.abs(difference - illumination) - gradient  # allows one step of error
                errors.append(excess[visible].max(axis=-1).clip(0))
            remaining &= ~visible
    return np.concatenate(errors)


def _cast_rays(space: WorkingSpace, frame: int, step_count: int) -> Points:
    """Return (rays, `step_count`, 2): outward normals of the hole, in steps of a working pixel."""
    window = space.masks.hole.get_window(frame).expand_window((step_count + 2) * space.scale)
    distance = compute_distance_map(space.masks.hole.read_mask(frame, window))
    y_gradient, x_gradient = np.gradient(cv2.GaussianBlur(distance, (0, 0), 2))
    y, x = (each[:: len(each) // PARAMETERS.max_rays + 1] for each in np.nonzero(distance == 1))
    normals = np.stack([x_gradient[y, x], y_gradient[y, x]], axis=-1)
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True) + 1e-6
    lengths = np.arange(step_count)[:, None] * space.scale + space.scale // 2
    rays = np.rint(np.stack([x, y], axis=-1)[:, None] + normals[:, None] * lengths).astype(int)
    is_outward = distance[rays[:, -1, 1], rays[:, -1, 0]] > lengths[-1] - 1
    is_kept = space.masks.keep.read_mask(frame, window)[rays[..., 1], rays[..., 0]].any(axis=1)
    return np.asarray(rays[is_outward & ~is_kept] + window[:2], np.float32)
