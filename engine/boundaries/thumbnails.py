"""The small images on which boundaries are detected, and their comparison."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, convert_to_float


@dataclass(frozen=True)
class ThumbnailParameters:
    """Lengths are in thumbnail pixels."""

    size: tuple[int, int] = 64, 36  # width, height
    samples_per_pixel: int = 4  # on each axis; a larger frame is subsampled before averaging
    black_offset: float = 0.1  # a fraction of the mean value, added before the logarithm
    band_pass_sigmas: tuple[float, float] = 0.8, 4
    min_contrast: float = 0.1  # the standard deviation below which a thumbnail is featureless
    max_shift: tuple[int, int] = 12, 6  # x, y: the translation that a comparison searches


PARAMETERS = ThumbnailParameters()
CACHED_DETAIL_COUNT = 80


class Match(NamedTuple):
    """The translation at which two thumbnails agree best."""

    correlation: float  # from -1 to 1
    shift: tuple[int, int]  # x, y: added to a position in the second, it gives that in the first


class ThumbnailSequence:
    """The `count` thumbnails that `read_thumbnail(index)` returns, with their recent details."""

    def __init__(self, read_thumbnail: Callable[[int], Image], count: int) -> None:
        self._read_thumbnail, self._count = read_thumbnail, count
        self.get_detail = lru_cache(CACHED_DETAIL_COUNT)(
            lambda index: extract_detail(read_thumbnail(index))
        )

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Image:
        return self._read_thumbnail(index)

    def correlate_frames(self, first: int, second: int) -> float:
        """Return the highest correlation of two frames' details under a translation."""
        return match_details(self.get_detail(first), self.get_detail(second)).correlation


def compute_thumbnail(image: Image) -> Image:
    """Return the green of `image` (height, width, channels), as finite float32 (36, 64)."""
    size = PARAMETERS.size
    step = max(1, min(image.shape[:2]) // (PARAMETERS.samples_per_pixel * size[1]))
    green = convert_to_float(image[::step, ::step, 1 if image.shape[2] >= 3 else 0])
    finite: Image = np.nan_to_num(green, posinf=0, neginf=0)
    return cv2.resize(finite, size, interpolation=cv2.INTER_AREA)


def filter_band(image: Image) -> Image:
    """Return `image` without its grain and its illumination."""
    fine, coarse = (cv2.GaussianBlur(image, (0, 0), s) for s in PARAMETERS.band_pass_sigmas)
    return np.asarray(fine - coarse)


def extract_detail(small: Image) -> Image:
    """Return a thumbnail's band-passed logarithm, which exposure and encoding hardly change."""
    black_offset = PARAMETERS.black_offset * np.abs(small).mean()
    positive: Image = np.maximum(small, 0) + black_offset + 1e-12
    detail = filter_band(np.log(positive))
    # Compress the amplitude, so that one high-contrast object cannot dominate the correlation.
    detail /= np.abs(detail).mean() + 1e-3
    detail = np.tanh(detail)
    # Horizontal structure, such as a horizon, is similar in unrelated scenes, so it is halved.
    detail -= detail.mean(axis=1, keepdims=True) / 2
    return detail


def match_details(first: Image, second: Image) -> Match:
    """Return the best translation between two results of `extract_detail`."""
    if max(float(first.std()), float(second.std())) < PARAMETERS.min_contrast:
        return Match(1.0, (0, 0))
    x, y = PARAMETERS.max_shift
    correlations = cv2.matchTemplate(first, second[y:-y, x:-x], cv2.TM_CCOEFF_NORMED)
    _, correlation, _, (column, row) = cv2.minMaxLoc(correlations)
    return Match(correlation, (column - x, row - y))


def warp_image(image: Image, matrix: Image) -> Image:
    """Return `image` at the positions that the affine `matrix` (2, 3) gives; NaN outside it."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix, PARAMETERS.size, flags=flags, borderValue=(np.nan,))


def estimate_affine(first: Image, second: Image) -> Image:
    """Return the matrix with which `warp_image` aligns the detail `first` with `second`."""
    x, y = match_details(first, second).shift
    matrix = np.array([[1, 0, x], [0, 1, y]], np.float32)
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 1e-3
    mask = np.ones(first.shape, np.uint8)
    with suppress(cv2.error):  # if it diverges, the translation stands
        _, refined = cv2.findTransformECC(
            second, first, matrix.copy(), cv2.MOTION_AFFINE, criteria, mask, 1
        )
        return np.asarray(refined)
    return matrix
