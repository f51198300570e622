"""Jump cuts: a change of take on one backdrop, where consecutive frames still correlate.

What remains of the difference after alignment is then several times that of every nearby pair.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from cleanplate.engine.boundaries.thumbnails import (
    ThumbnailSequence,
    estimate_affine,
    extract_detail,
    warp_image,
)
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.grid import dilate_mask


@dataclass(frozen=True)
class JumpCutParameters:
    """A residual is the fraction of two frames' detail energy that differs, from 0 to about 1."""

    neighbour_frames: int = 5  # on each side; they include the other end of a flash
    min_take_frames: int = 3
    min_residual: float = 0.04
    min_residual_ratio: float = 3.0  # to the largest neighbour's; one dropped frame gives about 2
    noise_residual: float = 0.004  # added to each neighbour's
    focus_sigmas: tuple[float, ...] = 0.6, 0.9, 1.3, 1.9, 2.7  # a blur that explains it is no cut
    ignored_margin: int = 2  # thumbnail pixels
    min_compared_fraction: float = 0.25  # of the thumbnail


PARAMETERS = JumpCutParameters()


def find_jump_cuts(
    thumbnails: ThumbnailSequence,
    correlations: Sequence[float],
    read_ignored: Callable[[int], Mask] | None,
) -> list[int]:
    """Return the indices of the frames that begin a new take.

    `correlations` compares each frame with the one before it. `read_ignored(index)` gives the
    pixels (bool) of a thumbnail in which a change does not count.
    """
    radius, count, cuts = PARAMETERS.neighbour_frames, len(thumbnails), []

    @lru_cache(4 * radius)
    def get_residual(index: int, blur_sigma: float = 0) -> float:
        ignored = None if read_ignored is None else read_ignored(index - 1) | read_ignored(index)
        first, second = thumbnails[index - 1], thumbnails[index]
        return _measure_residual(first, second, ignored, blur_sigma)

    for index in range(PARAMETERS.min_take_frames, count - PARAMETERS.min_take_frames + 1):
        nearby = range(max(1, index - radius), min(count, index + radius + 1))
        neighbours = [other for other in nearby if other != index]
        if correlations[index] >= min(correlations[other] for other in neighbours):
            continue
        if not get_residual(index) > PARAMETERS.min_residual:
            continue
        baseline = np.max([get_residual(other) for other in neighbours]) + PARAMETERS.noise_residual
        threshold = max(PARAMETERS.min_residual_ratio * baseline, PARAMETERS.min_residual)
        sigmas = [0, *(sign * sigma for sigma in PARAMETERS.focus_sigmas for sign in (1, -1))]
        if np.isfinite(baseline) and all(get_residual(index, s) > threshold for s in sigmas):
            cuts.append(index)
    return cuts


def _measure_residual(
    first: Image, second: Image, ignored: Mask | None, blur_sigma: float
) -> float:
    """Return the residual of two thumbnails outside `ignored` (bool); NaN if too little is left.

    A positive `blur_sigma` blurs `second`, and a negative one `first`.
    """
    compared = np.ones(first.shape, bool)
    if ignored is not None:
        compared = ~dilate_mask(ignored, PARAMETERS.ignored_margin)
        if not compared.any():
            return np.nan
        first, second = (np.where(ignored, x[compared].mean(), x) for x in (first, second))
    if blur_sigma > 0:
        second = cv2.GaussianBlur(second, (0, 0), blur_sigma)
    elif blur_sigma < 0:
        first = cv2.GaussianBlur(first, (0, 0), -blur_sigma)
    first, second = extract_detail(first), extract_detail(second)
    first = warp_image(first, estimate_affine(first, second))
    compared &= np.isfinite(first)
    if compared.mean() < PARAMETERS.min_compared_fraction:
        return np.nan
    first, second = first[compared], second[compared]
    energy = float(first @ first + second @ second)
    return float(np.square(first - second).sum()) / (
        energy + PARAMETERS.noise_residual * len(first)
    )
