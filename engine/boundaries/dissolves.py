"""Dissolves: frames that are a mix of two unrelated frames around them, all over the image.

A pan or a wipe also leads to an unrelated frame, but there each part of the middle frame matches
only one of the two. Any gradual change resembles a mix, but only a mix lowers the contrast.
"""

from dataclasses import dataclass
from itertools import combinations

import cv2
import numpy as np

from cleanplate.engine.boundaries.thumbnails import (
    ThumbnailSequence,
    estimate_affine,
    filter_band,
    warp_image,
)
from cleanplate.engine.image.arrays import Image


@dataclass(frozen=True)
class DissolveParameters:
    """A frame is regressed on two anchor frames, at one of `distances` on each side of it."""

    distances: tuple[int, ...] = 2, 3, 4, 6, 8, 12, 16, 24, 36
    max_anchor_correlation: float = 0.45
    min_middle_correlation: float = 0.2  # with each anchor
    min_correlation_sum: float = 0.7  # of those two
    tile_counts: tuple[int, int] = 4, 3  # columns, rows
    min_tile_count: int = 6  # that both anchors cover
    min_share: float = 0.2  # of each anchor in the mix
    min_tile_share: float = 0.15  # the same in a tile that is mixed
    min_mixed_fraction: float = 0.55  # of the tiles
    min_explained: float = 0.45  # the fraction of the middle frame's detail energy
    # Of that energy to the anchors': 0.5 for an even mix of unrelated images, and 1 under motion.
    max_energy_ratio: float = 0.77
    extent_ratio: float = 1.75  # to the anchors' distance, within which the ends are sought
    energy_weight: float = 2.0  # of the error in log energy, to that in the share
    margin_fraction: float = 0.05  # of the length, added at each end


PARAMETERS = DissolveParameters()


def find_dissolves(thumbnails: ThumbnailSequence) -> list[range]:
    """Return the indices of the mixed frames of each dissolve."""
    count, candidates = len(thumbnails), []
    for middle in range(count):
        for distance in PARAMETERS.distances:
            is_due = middle % max(1, distance // 3) == 0 and distance <= middle < count - distance
            if is_due and (ratio := _test_mix(thumbnails, middle, distance)):
                candidates.append((ratio, middle, distance))
    dissolves: list[range] = []
    for _, middle, distance in sorted(candidates):
        if not any(each.start - distance < middle < each.stop + distance for each in dissolves):
            dissolves.append(_measure_extent(thumbnails, middle, distance))
    return sorted(dissolves, key=lambda frames: frames.start)


def _test_mix(thumbnails: ThumbnailSequence, middle: int, distance: int) -> float:
    """Return the energy ratio of frame `middle` to its anchors, or 0 if it is not their mix."""
    anchors = middle - distance, middle + distance
    if thumbnails.correlate_frames(*anchors) > PARAMETERS.max_anchor_correlation:
        return 0
    correlations = [thumbnails.correlate_frames(anchor, middle) for anchor in anchors]
    if (
        min(correlations) < PARAMETERS.min_middle_correlation
        or sum(correlations) < PARAMETERS.min_correlation_sum
    ):
        return 0
    moments = _compute_moments(thumbnails, middle, anchors)
    total = moments.sum(axis=0)
    weights, explained = _solve_weights(total)
    if len(moments) < PARAMETERS.min_tile_count or explained < PARAMETERS.min_explained:
        return 0
    if weights.min() <= PARAMETERS.min_share * abs(weights.sum()):
        return 0
    min_weight = PARAMETERS.min_tile_share * weights.sum()
    mixed_fraction = np.mean([_solve_weights(tile)[0].min() > min_weight for tile in moments])
    ratio = float(total[2, 2] / np.average(total.diagonal()[:2], weights=weights))
    is_mix = mixed_fraction >= PARAMETERS.min_mixed_fraction and ratio < PARAMETERS.max_energy_ratio
    return ratio if is_mix else 0


def _compute_moments(thumbnails: ThumbnailSequence, index: int, anchors: tuple[int, int]) -> Image:
    """Return (tiles, 3, 3): the products of the aligned anchors and of frame `index`.

    Tiles that the anchors mostly do not cover are left out.
    """
    detail, images = thumbnails.get_detail(index), []
    for anchor in anchors:
        matrix = estimate_affine(thumbnails.get_detail(anchor), detail)
        images.append(warp_image(filter_band(thumbnails[anchor]), matrix))
    stack = np.dstack([*images, filter_band(thumbnails[index])]).astype(np.float64)
    is_valid = np.isfinite(stack).all(axis=-1)
    stack[~is_valid] = 0
    products = (stack[..., None] * stack[..., None, :]).reshape(*is_valid.shape, 9)
    products = np.dstack([products, is_valid])
    tiles = cv2.resize(products, PARAMETERS.tile_counts, interpolation=cv2.INTER_AREA)
    rows = tiles.reshape(-1, 10)
    is_covered = rows[:, 9] > 0.5
    return np.asarray(rows[is_covered, :9].reshape(-1, 3, 3))


def _solve_weights(moments: Image) -> tuple[Image, float]:
    """Return the least-squares weight of each anchor, and the fraction of the energy explained."""
    weights = np.linalg.lstsq(moments[:2, :2], moments[:2, 2])[0]
    return weights, float(weights @ moments[:2, 2] / max(moments[2, 2], 1e-300))


def _measure_extent(thumbnails: ThumbnailSequence, middle: int, distance: int) -> range:
    """Return the mixed frames around `middle`.

    A linear ramp is fitted to the later scene's share of each frame, which motion disturbs, and to
    the dip in contrast, which it does not.
    """
    radius = round(PARAMETERS.extent_ratio * distance) + 1
    frames = range(max(0, middle - radius), min(len(thumbnails), middle + radius + 1))
    shares, energies = [], [filter_band(thumbnails[n]).var(dtype=float) + 1e-300 for n in frames]
    for index in frames:
        moments = _compute_moments(thumbnails, index, (frames[0], frames[-1]))
        weights = _solve_weights(moments.sum(axis=0))[0].clip(0)
        shares.append(weights[1] / weights.sum() if weights.any() else float(index > middle))

    def compute_error(ends: tuple[int, int]) -> float:
        ramp = np.interp(frames, ends, (0, 1))
        first, last = (energies[frames.index(end)] for end in ends)
        expected = first * np.square(1 - ramp) + last * np.square(ramp)
        energy_error = np.square(np.log(expected / energies)).sum()
        return float(np.square(ramp - shares).sum() + PARAMETERS.energy_weight * energy_error)

    pairs = (ends for ends in combinations(frames, 2) if ends[0] < middle < ends[1])
    start, stop = min(pairs, key=compute_error)
    margin = int(PARAMETERS.margin_fraction * (stop - start))
    return range(max(start + 1 - margin, 1), min(stop + margin, len(thumbnails) - 1))
