"""Separate the flow between two frames into background and foreground.

Each is interpolated across the hole independently, which preserves motion boundaries there.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from cleanplate.engine.image.arrays import GridField
from cleanplate.engine.image.grid import PIXELS_PER_CELL, dilate_mask
from cleanplate.engine.motion.align import Aligner
from cleanplate.engine.motion.flow import FlowEstimator
from cleanplate.engine.motion.residual import estimate_object_residual, estimate_residual
from cleanplate.engine.motion.warp import Warp
from cleanplate.engine.poisson import interpolate_field


@dataclass(frozen=True)
class SeparationParameters:
    """Errors are mean squared differences of tone-mapped values."""

    min_relative_speed: float = 1.6  # of foreground to background, in working pixels per frame
    min_hole_confidence: float = 0.8  # at which learned flow is used inside a hole
    data_weight: float = 0.5  # of the raw flow, in the background's interpolation
    background_smoothness: float = 3000.0
    foreground_smoothness: float = 1000.0
    min_occluder_cells: int = 6
    certain_log_ratio: float = 2.0  # the log error ratio that gives an evidence of 1
    min_evidence: float = 0.4  # at which a cell is foreground
    noise_floor: float = 8.0  # added to every error
    contested_radius_cells: int = 6  # around an occluder, in which both layers are compared
    occluded_error_factor: float = 4.0  # times the median error, assumed for a masked match
    outlier_error_factor: float = 8.0  # an outlier exceeds this times the median error...
    outlier_error_offset: float = 80.0  # ...plus this


PARAMETERS = SeparationParameters()


@dataclass(frozen=True)
class SeparatedMotion:
    """The motion of one frame pair. All fields are on one grid."""

    background: Warp
    foreground: Warp | None  # None if nothing moves across the background
    evidence: GridField  # from -1 (background) to 1 (foreground)
    outliers: GridField  # 1 where the background's motion fails, 0 where it fits, NaN if masked


def separate_motion(
    flow: FlowEstimator,
    pair: Aligner,
    camera: Warp,
    alignment_steps: int,
    keep_coverage: GridField,
    isolated_pair: Aligner | None,
) -> SeparatedMotion:
    """Return the background and foreground motion of `pair`, on the grid of `camera`.

    `keep_coverage` (0 to 1) is the fraction of each cell that is known to be foreground.
    `isolated_pair` shows only that foreground, so that a small or fast object is tracked by its
    outline; it is None if there is none.
    """
    raw, measured, confidence = estimate_residual(flow, pair, camera)
    min_distance = PARAMETERS.min_relative_speed * (camera.grid.cell_size // PIXELS_PER_CELL)
    if flow.is_learned:
        measured |= confidence > PARAMETERS.min_hole_confidence
    usable = measured & ~dilate_mask(keep_coverage > 0, 1)

    smooth = camera.residual
    for radius_cells, tolerance in (16, 2), (6, 1):
        distance = _compute_distance(raw.residual, smooth) / min_distance
        agreement = usable / np.square(1 + np.square(distance / tolerance))
        smooth = interpolate_field(pair.device, raw.residual, agreement / radius_cells**2)
    distance = _compute_distance(raw.residual, smooth) / min_distance
    evidence = _detect_occluders(pair, raw, replace(camera, residual=smooth), distance, measured)

    is_background = ~dilate_mask((evidence > 0.3) | (keep_coverage > 0), 1)
    weights = usable * is_background / (1 + np.square(np.square(distance)))
    background = camera.add_residual(
        interpolate_field(pair.device, raw.residual, weights * PARAMETERS.data_weight)
    )
    for _ in range(alignment_steps):
        background = pair.refine_warp(background, is_background, PARAMETERS.background_smoothness)
    errors = pair.compute_errors(background, np.ones_like(is_background))
    valid = measured & (errors >= 0)
    median_error = np.median(errors[valid]) if valid.any() else 0
    max_error = PARAMETERS.outlier_error_factor * median_error + PARAMETERS.outlier_error_offset
    outliers = np.where(np.isnan(errors), errors, errors > max_error)
    if isolated_pair:
        raw, measured, _ = estimate_object_residual(flow, isolated_pair, camera)
        kept = keep_coverage > 0.2
        foreground = _fit_foreground(isolated_pair, raw, kept * measured, kept, alignment_steps + 2)
        return SeparatedMotion(background, foreground, evidence, outliers)

    confidence = np.clip(evidence, 0, 1)
    # The static edge of the hole biases the adjacent flow towards zero.
    weights = confidence * (distance > 1) * measured * np.where(dilate_mask(~measured, 2), 0.02, 1)
    if foreground := _fit_foreground(pair, raw, weights, confidence, alignment_steps):
        contested = evidence > PARAMETERS.min_evidence
        contested = dilate_mask(contested, PARAMETERS.contested_radius_cells)
        contested &= _compute_distance(foreground.residual, background.residual) > min_distance
        masked_error = PARAMETERS.occluded_error_factor * (median_error + PARAMETERS.noise_floor)
        ratio = _compare_errors(errors, pair.compute_errors(foreground, contested), masked_error)
        evidence = np.where(contested, ratio, evidence)
        for _ in range(2):
            foreground = pair.refine_warp(
                foreground, evidence.clip(0, 1), PARAMETERS.foreground_smoothness
            )
    return SeparatedMotion(background, foreground, evidence, outliers)


def _compute_distance(first: GridField, second: GridField) -> GridField:
    difference = first - second
    return cv2.magnitude(difference[..., 0], difference[..., 1])


def _fit_foreground(
    pair: Aligner, raw: Warp, weights: GridField, confidence: GridField, steps: int
) -> Warp | None:
    """Return `raw` interpolated under `weights` and aligned under `confidence`, if any weight."""
    if not weights.any():
        return None
    residual = interpolate_field(pair.device, raw.residual, weights * np.float32(2))
    warp = replace(raw, residual=residual)
    for _ in range(steps):
        warp = pair.refine_warp(warp, confidence, PARAMETERS.foreground_smoothness)
    return warp


def _compare_errors(background: GridField, foreground: GridField, masked_error: float) -> GridField:
    """Return the evidence (-1 to 1) from two layers' errors; `masked_error` replaces NaN."""
    background, foreground = (
        np.nan_to_num(errors + PARAMETERS.noise_floor, nan=masked_error)
        for errors in (background, foreground)
    )
    log_error_ratio = np.log(background / foreground) / PARAMETERS.certain_log_ratio
    return np.asarray(log_error_ratio.clip(-1, 1), np.float32)


def _detect_occluders(
    pair: Aligner, raw: Warp, smooth: Warp, distance: GridField, measured: GridField
) -> GridField:
    """Return the evidence (-1 to 1) that each cell moves by `raw` rather than by `smooth`.

    Flow also deviates in flat areas, so a `distance` above 1 counts only if it lowers the error.
    """
    evidence = np.where(measured & (distance < 0.6), np.float32(-0.5), np.float32(0))
    candidates = measured & (distance > 1)
    if candidates.sum() < PARAMETERS.min_occluder_cells:
        return evidence
    cells = dilate_mask(candidates, 1)
    errors = pair.compute_errors(smooth, cells), pair.compute_errors(raw, cells)
    ratio = np.nan_to_num(_compare_errors(*errors, np.nan)) * candidates
    confirmed = (ratio > PARAMETERS.min_evidence).view(np.uint8)
    _, components, stats, _ = cv2.connectedComponentsWithStats(confirmed)
    labels = np.asarray(components, np.int32)
    is_large = stats[:, cv2.CC_STAT_AREA] >= PARAMETERS.min_occluder_cells
    is_large[0] = False
    near_large, negative = dilate_mask(is_large[labels], 2), np.minimum(ratio, 0)
    ratio = np.where(near_large, ratio, negative)
    return np.where(candidates, ratio, evidence)
