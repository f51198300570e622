"""Measure the black level of a matte: float noise, a raised black or compression ringing."""

from dataclasses import dataclass

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Mask


@dataclass(frozen=True)
class NoiseParameters:
    """Levels are fractions of white. A faint pixel is above 0 and at most `max_black_level`."""

    max_black_level: float = 0.15  # video-range black is 0.063, and ringing adds to it
    max_float_noise: float = 1e-3
    block_size_pixels: int = 16
    max_tail_blocks: int = 8  # how far a soft edge extends below `max_float_noise`
    min_noisy_fraction: float = 0.75  # of the background blocks, for a raised or noisy black
    min_speckled_fraction: float = 0.1  # of the background blocks, for sparse noise
    max_speckle_density: float = 0.1  # of the pixels in those blocks
    outlier_ratio: float = 3  # a block this far above the median block holds a soft edge
    min_ringing_ratio: float = 4  # faint pixels for each mid-grey pixel, round a hard edge
    min_ringing_peak_fraction: float = 0.1  # of the faint pixels, that are local maxima


NOISE = NoiseParameters()


def get_white_level(matte: Mask) -> int:
    """Return the value that means full coverage in the pixel type of `matte`."""
    return int(np.iinfo(matte.dtype).max) if matte.dtype.kind == "u" else 1


def estimate_black_level(matte: Mask) -> float:
    """Return the largest value of `matte` (height, width) that is background, in its own units.

    The result is 0 for a clean matte: a soft edge decays smoothly to zero next to its shape,
    whereas noise is spread over the background or oscillates round a hard edge.
    """
    white = get_white_level(matte)
    ceiling = NOISE.max_black_level * white if white == 1 else int(NOISE.max_black_level * white)
    faint = (matte > 0) & (matte <= ceiling)
    if not faint.any():
        return 0
    rows, columns = (np.arange(0, length, NOISE.block_size_pixels) for length in matte.shape)
    block_maxima = np.maximum.reduceat(np.maximum.reduceat(matte, columns, axis=1), rows)
    level = _measure_ringing(matte, faint, ceiling)
    if (minimum := matte.min()) <= ceiling:
        level = max(level, float(minimum))
    if white == 1:
        level = max(level, NOISE.max_float_noise * _has_float_noise(block_maxima))
    background = _find_background(block_maxima > ceiling, 1)
    noisy = background & (block_maxima > 0)
    if not noisy.any():
        return level
    counts = np.add.reduceat(np.add.reduceat(faint, columns, axis=1, dtype=np.int32), rows)
    is_sparse = counts[noisy].mean() < NOISE.max_speckle_density * NOISE.block_size_pixels**2
    min_fraction = NOISE.min_speckled_fraction if is_sparse else NOISE.min_noisy_fraction
    if noisy.sum() < min_fraction * background.sum():
        return level
    maxima = block_maxima[noisy]
    return max(level, float(maxima[maxima <= NOISE.outlier_ratio * np.median(maxima)].max()))


def _has_float_noise(block_maxima: Mask) -> bool:
    """Return whether any tiny value is a local maximum, or too far from a shape to be its edge."""
    is_shape = block_maxima > NOISE.max_float_noise
    is_peak = block_maxima == cv2.dilate(block_maxima, np.ones((3, 3), np.uint8))
    is_distant = _find_background(is_shape, NOISE.max_tail_blocks)
    is_noise = (is_peak & ~is_shape) | is_distant
    return bool(block_maxima[is_noise].any())


def _find_background(shape_blocks: Mask, margin_blocks: int) -> Mask:
    """Return the blocks that are more than `margin_blocks` from any of `shape_blocks`."""
    kernel = np.ones((2 * margin_blocks + 1,) * 2, np.uint8)
    return np.asarray(cv2.dilate(shape_blocks.view(np.uint8), kernel) == 0)


def _measure_ringing(matte: Mask, faint: Mask, ceiling: float) -> float:
    """Return the largest faint value if `matte` is a hard mask from a lossy codec, else 0."""
    x, y, width, height = cv2.boundingRect(faint.view(np.uint8))
    matte, faint = (array[y : y + height, x : x + width] for array in (matte, faint))
    faint_count, white_threshold = np.count_nonzero(faint), get_white_level(matte) - ceiling
    grey_count = np.count_nonzero((matte > ceiling) & (matte < white_threshold))
    if faint_count < NOISE.min_ringing_ratio * grey_count or matte.max() < white_threshold:
        return 0
    centre: Mask = matte[1:-1, 1:-1]
    peaks: Mask = faint[1:-1, 1:-1]
    for neighbour in matte[1:-1, :-2], matte[1:-1, 2:], matte[:-2, 1:-1], matte[2:, 1:-1]:
        is_greater = centre > neighbour
        peaks = peaks & is_greater
    has_ringing = np.count_nonzero(peaks) > NOISE.min_ringing_peak_fraction * faint_count
    return float(matte[faint].max()) if has_ringing else 0
