"""Defocus a source that is much sharper than the target, with a kernel fitted on the ring.

The small filter of sharpness.py then corrects what remains.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Points
from cleanplate.engine.image.window import Window
from cleanplate.engine.motion.warp import compute_bounding_window
from cleanplate.engine.remove.frame_cache import SourceImage
from cleanplate.engine.remove.results import SourceMap
from cleanplate.engine.remove.sampling.region import FillRegion


@dataclass(frozen=True)
class DefocusParameters:
    """Sigmas are in working pixels. An error is the fraction of variance that is unexplained."""

    sigmas: tuple[float, ...] = (1, 1.5, 2.2, 3.3, 5, 7.5, 11)
    refinement_factors: tuple[float, ...] = (1.2, 1.1, 1.05)
    min_samples: int = 40  # ring cells
    min_support: float = 0.9  # the unmasked fraction of the kernel at a sample
    max_error_ratio: float = 0.6  # to the error without a kernel


PARAMETERS = DefocusParameters()


def fit_defocus(region: FillRegion, source: SourceMap, image: SourceImage) -> Image | None:
    """Return the Gaussian or disc kernel that best maps `source` to the target, or None."""
    space, images, ring = region.space, region.images, region.ring
    if ring.sum() < PARAMETERS.min_samples or not (source.cells & region.target_cells).any():
        return None
    points = source.positions[ring][None] - 0.5
    window = compute_bounding_window(points, 2 * region.grid.cell_size) & image.window
    if min(window.shape) < 2 * space.cell_size:
        return None
    target = images.sample_images([region.plate], region.grid.nodes[ring][None] - 0.5)[0, :, 1]
    green = images.device.download_array(image.channel_groups)[0, ..., 1]
    green = green[window.get_slices_in(image.window)]
    pair = cv2.merge([np.nan_to_num(green), np.isfinite(green).astype(np.float32)])
    pair = cv2.resize(pair, None, None, 1 / space.scale, 1 / space.scale, cv2.INTER_AREA)
    points = (points - np.array(window[:2], np.float32) + 0.5) / space.scale - 0.5
    stride = 1 + len(target) // 4000
    points, target = points[:, ::stride], space.tone.map_values(target[::stride])

    def compute_error(sigma: float, is_disc: bool = False) -> float:
        blurred = _filter_image(pair, _create_kernel(sigma, is_disc)) if sigma else pair
        total, support = cv2.remap(blurred, points, None, cv2.INTER_LINEAR)[0].T
        valid = (support > PARAMETERS.min_support) & np.isfinite(target)
        if valid.sum() < PARAMETERS.min_samples:
            return np.inf
        first, second = target[valid], space.tone.map_values(total[valid] / support[valid])
        first, second = first - first.mean(), second - second.mean()
        return float(1 - (first @ second) ** 2 / ((first @ first) * (second @ second) + 1e-6))

    sharp_error = compute_error(0)
    error, sigma = sharp_error, 0.0
    for candidate in PARAMETERS.sigmas:
        if (candidate_error := compute_error(candidate)) >= error:
            break
        error, sigma = candidate_error, candidate
    if not error < PARAMETERS.max_error_ratio * sharp_error:
        return None
    fits = []
    for is_disc in False, True:
        best = compute_error(sigma, is_disc), sigma
        for factor in PARAMETERS.refinement_factors:
            trials = best[1] / factor, best[1] * factor
            best = min(best, *((compute_error(trial, is_disc), trial) for trial in trials))
        fits.append((*best, is_disc))
    _, sigma, is_disc = min(fits)
    return _create_kernel(sigma * space.scale, is_disc)


def apply_defocus(
    region: FillRegion, source: SourceMap, image: SourceImage, kernel: Image, estimate: Image
) -> SourceImage:
    """Return `image` filtered by `kernel`. Masked pixels stay masked.

    `estimate` (over `region.window`; NaN where unknown) is the background at the source's exposure.
    It stands in for the source's own hole, where the kernel would otherwise be one-sided.
    """
    device = region.images.device
    groups = device.download_array(image.channel_groups).copy()
    window = compute_bounding_window(source.positions, len(kernel) // 2) & image.window
    colour = groups[0][window.get_slices_in(image.window)]
    is_masked = np.isnan(colour[..., :1])
    matrix = _fit_affine(source.positions, window, region.grid.nodes, region.window)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpAffine(estimate, matrix, window[2:], flags=flags, borderValue=(np.nan,) * 4)
    completed = np.where(is_masked, warped, colour)
    support = _filter_image(np.isfinite(completed[..., 0]).astype(np.float32), kernel)
    total = _filter_image(np.nan_to_num(completed), kernel)
    blurred = total / np.maximum(support, 1e-6)[..., None]
    colour[..., :3] = np.where(is_masked, np.nan, blurred[..., :3])
    return replace(image, channel_groups=device.upload_array(groups))


def _fit_affine(points: Points, window: Window, mapped: Points, mapped_window: Window) -> Image:
    """Return the (2, 3) least-squares map from `points` to `mapped`, relative to their windows."""
    inputs = points.reshape(-1, 2) - np.array(window[:2], np.float64)
    outputs = mapped.reshape(-1, 2) - np.array(mapped_window[:2], np.float64)
    inputs = np.column_stack([inputs, np.ones(len(inputs))])
    return np.asarray(np.linalg.lstsq(inputs, outputs)[0].T)


def _create_kernel(sigma: float, is_disc: bool) -> Image:
    """Return a normalised kernel: a 2-D disc, or one axis of a Gaussian, of deviation `sigma`."""
    if not is_disc:
        return np.asarray(cv2.getGaussianKernel(2 * int(3 * sigma + 1) + 1, sigma), np.float32)
    offsets = np.arange(-int(2 * sigma + 1), int(2 * sigma + 1) + 1)
    disc = np.clip(2 * sigma + 0.5 - np.hypot(offsets, offsets[:, None]), 0, 1)
    return np.asarray(disc / disc.sum(), np.float32)


def _filter_image(image: Image, kernel: Image) -> Image:
    if kernel.shape[1] == 1:
        return cv2.sepFilter2D(image, -1, kernel, kernel)
    return cv2.filter2D(image, -1, kernel)
