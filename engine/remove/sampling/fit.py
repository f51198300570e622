"""Fit each source's illumination to the target frame on the ring, and measure its error there."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import GridField
from cleanplate.engine.poisson import interpolate_field
from cleanplate.engine.remove.sampling.region import FillRegion

SAMPLES_PER_CELL = 8  # as in compare_cells


@dataclass(frozen=True)
class FitParameters:
    """Errors are mean squared differences of tone-mapped values."""

    noise_floor: float = 4.0  # added to every error
    outlier_error: float = 100.0  # at which a cell's weight in the illumination fit is halved
    illumination_data_weight: float = 0.08
    error_data_weight: float = 1.0
    error_prior_weight: float = 0.015  # draws the relative error to zero away from the ring
    min_visible_change: float = 0.02  # relative illumination
    min_uneven_fraction: float = 0.2  # of an overlap, which must differ by `min_visible_change`
    overlap_data_weight: float = 0.2
    outlier_difference: float = 0.3  # a relative difference that is not due to illumination


PARAMETERS = FitParameters()


@dataclass(frozen=True)
class SourceFits:
    """One row per source. Its colour is multiplied by the gain, lifted, then locally corrected."""

    gains: NDArray[Any]  # (sources, 3)
    lifts: NDArray[Any]  # (sources, 3)
    # (sources, rows, columns, 4), on the coarse grid: relative RGB change and relative log error.
    fields: GridField
    weights: GridField  # the data weights with which `fields` were solved


def fit_sources(region: FillRegion, sums: NDArray[Any], has_predecessor: list[bool]) -> SourceFits:
    """Return the fits from the `sums` of compare_cells: (sources, 5, coarse ring cells, 4).

    `has_predecessor` is true for a source that follows its nearer temporal neighbour in the list.
    It inherits that neighbour's exposure as far as it shows too little of the ring.
    """
    ring, offset = region.coarse_ring, region.space.black_offset
    counts = sums[:, 0, :, 3]
    means = np.moveaxis(sums[..., :3], (1, 3), (0, 2)) / np.maximum(counts, 1)[:, None]
    target, source, squared, power, product = np.ascontiguousarray(means)  # (sources, 3, cells)
    slope = np.square(region.space.tone.compute_slope(target))
    difference, coverage = target - source, counts / SAMPLES_PER_CELL
    source_variance, covariance = power - source * source, product - difference * source
    variance = squared - difference * difference

    error = np.maximum((slope * variance).mean(axis=1), 0)
    weight = coverage / (1 + error / PARAMETERS.outlier_error)
    for _ in range(2):
        gains, lifts = _fit_exposure(target, source, weight, has_predecessor, offset)
        change = 1 - gains
        residual = variance + 2 * change * covariance + change * change * source_variance
        corrected = source * gains + lifts
        bias = (slope * np.square(target - corrected)).mean(axis=1)
        error = np.maximum((slope * residual).mean(axis=1), 0) + bias / 2
        weight = coverage / np.square(1 + error / PARAMETERS.outlier_error)

    log_error = np.log(error + PARAMETERS.noise_floor)
    log_error -= (log_error * coverage).sum(axis=0) / np.maximum(coverage.sum(axis=0), 1e-3)
    values = np.zeros((len(sums), *ring.shape, 4), np.float32)
    weights = np.empty_like(values)
    weights[:] = 1e-5, 1e-5, 1e-5, PARAMETERS.error_prior_weight
    change = np.clip((target - corrected) / (np.abs(corrected) + offset), -1, 1)
    values[:, ring] = np.concatenate([change, log_error[:, None]], axis=1).transpose(0, 2, 1)
    data_weights = [weight * PARAMETERS.illumination_data_weight] * 3
    ring_weights = np.stack([*data_weights, coverage * PARAMETERS.error_data_weight], axis=-1)
    weights[:, ring] += ring_weights
    fields = interpolate_field(region.images.device, values, weights)
    return SourceFits(gains[..., 0], lifts[..., 0], fields, weights)


def has_exposure_change(region: FillRegion, fits: SourceFits) -> bool:
    """Return whether any source's exposure differs visibly from the target's."""
    change = fits.gains[:, 1] - 1 + fits.lifts[:, 1] / region.space.tone.knee
    return bool(np.abs(change).max() > 2 * PARAMETERS.min_visible_change)


def match_overlaps(
    region: FillRegion, fits: SourceFits, plate: GridField, samples: GridField, order: list[int]
) -> None:
    """Adjust `fits.fields` in place, so that each source in `order` matches those before it.

    Under a vignette or a moving shadow, one gain fits a distant source on one side of a hole only.
    `plate` and `samples` (one per source) are RGB on the coarse grid, NaN where not visible.
    """
    reference = plate
    for index in order:
        field = fits.fields[index, ..., :3]
        corrected = samples[index] * fits.gains[index] + fits.lifts[index]
        scale = np.abs(corrected) + region.space.black_offset
        difference = (reference - corrected) / scale - field
        deviation = np.square(difference[..., 1:2] / PARAMETERS.outlier_difference)
        weight = np.nan_to_num(1 / np.square(1 + deviation))
        difference = np.nan_to_num(difference)
        total, support = (cv2.blur(x, (5, 5)) for x in (weight * difference[..., 1:2], weight))
        is_uneven = np.abs(total) > PARAMETERS.min_visible_change * (support + 0.1)
        if is_uneven.sum() > PARAMETERS.min_uneven_fraction * weight.sum():
            weight *= PARAMETERS.overlap_data_weight
            weights = fits.weights[index, ..., :3] + weight
            field += interpolate_field(region.images.device, difference * weight / weights, weights)
        reference = np.where(np.isnan(reference), corrected + field * scale, reference)


def _fit_exposure(
    target: NDArray[Any],
    source: NDArray[Any],
    weight: NDArray[Any],
    has_predecessor: list[bool],
    black_offset: float,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return gains and lifts (sources, 3, 1) from cell means (sources, 3, cells).

    Exposure is a gain in a linear plate and a lift in a log one; contrast decides the mix.
    """
    support = weight.sum(axis=1)
    normalised = (weight / np.maximum(support, 1e-6)[:, None])[:, None]
    pair = np.stack([target, source])
    means = (pair * normalised).sum(axis=-1, keepdims=True)
    ratio = (np.abs(means[0]) + black_offset / 16) / (np.abs(means[1]) + black_offset / 16)
    deviations = np.square((pair - means) / (np.abs(source) + black_offset))
    variance = (deviations * normalised).sum(axis=(-1, -2), keepdims=True) + 1e-4
    contrast, change = np.sqrt(variance[0] / variance[1]) - 1, ratio.mean(axis=1, keepdims=True) - 1
    linearity = np.clip((contrast * change + 1e-4) / (change * change + 1e-4), 0, 1)
    gains = 1 + linearity * (ratio - 1)
    lifts = means[0] - gains * means[1]
    for index, confidence in enumerate(support / (support + 2)):
        gain, lift = (gains[index - 1], lifts[index - 1]) if has_predecessor[index] else (1, 0)
        gains[index] = gain + confidence * (gains[index] - gain)
        lifts[index] = lift + confidence * (lifts[index] - lift)
    return gains, lifts
