"""Fit a wire: a thin line that differs from both its sides, in a strip straightened along it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Image, Points, convert_to_float
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.crops import CropSampler
from cleanplate.engine.segment.mask_ops import sample_image
from cleanplate.engine.segment.polylines import (
    compute_length,
    compute_normals,
    resample_polyline,
    smooth_samples,
)

CONTROL_POINT_COUNT = 64
Wire = NDArray[Any]  # (CONTROL_POINT_COUNT, 4): x, y, half-width and blur radius, in canvas pixels


class WireFitParameters(NamedTuple):
    """Ridge detection and path fitting. Radii are multiplied by `WireFitter.scale`."""

    reference_height_pixels: int = 1000  # the scale is 1 up to this plate height
    samples_per_control_point: int = 8
    refinement_radius_pixels: int = 3  # the search radius of the second iteration
    extension_radius_pixels: int = 4
    extension_fraction: float = 0.15  # of the length, probed beyond each end
    clutter_radius_pixels: int = 12  # sampled beyond the search radius, to measure clutter
    clutter_weight: float = 2.5  # with `noise_floor`, the ridge height that scores 0.5
    noise_floor: float = 5  # 8-bit levels
    opposite_contrast_factor: float = 0.7  # scales the score of a bright line if the wire was dark
    offset_penalty: float = 0.15  # subtracted from the score at the search radius
    slope_penalty: float = 0.3
    smoothness_weight: float = 300
    outlier_residual: float = 1.5  # times (half-width + 1 pixel); halves a point's evidence
    min_evidence: float = 0.45  # a control point with more is on a wire


WIRE_FIT = WireFitParameters()


@dataclass(frozen=True)
class WireFit:
    """A fitted centre line and the image evidence for it."""

    line: Points  # (CONTROL_POINT_COUNT, 2), in canvas pixels
    evidence: NDArray[Any]  # (CONTROL_POINT_COUNT,), from 0 to 1
    half_width: float  # pixels
    contrast: NDArray[Any]  # (3,): the wire's 8-bit sRGB colour minus that of its sides

    @property
    def inlier_fraction(self) -> float:
        """The fraction of control points that lie on a wire."""
        return float((self.evidence > WIRE_FIT.min_evidence).mean())

    def to_wire(self, blur_radius: NDArray[Any] | float = 0) -> Wire:
        """Return the fit as a wire. `blur_radius` is in pixels: a scalar, or one for each point."""
        columns = np.broadcast_arrays(np.full(CONTROL_POINT_COUNT, self.half_width), blur_radius)
        return np.column_stack([self.line, *columns]).astype(np.float32)


class WireFitter:
    """Fits wires on one frame, preferring those whose contrast has the sign of `contrast`."""

    def __init__(
        self, sampler: CropSampler, frame: int, contrast: NDArray[Any] | None = None
    ) -> None:
        self._sampler, self._contrast, self._canvas = sampler, contrast, sampler.shot.canvas
        self._plate = sampler.shot.plate.read_window(frame, self._canvas)
        self.scale = max(1, self._canvas.height / WIRE_FIT.reference_height_pixels)

    def fit_wire(self, line: Points, search_radius: float, half_width: float) -> WireFit:
        """Return the best wire of `half_width` within `search_radius` pixels of `line`."""
        indices = np.arange(CONTROL_POINT_COUNT)
        refinement_radius = min(search_radius, WIRE_FIT.refinement_radius_pixels * self.scale)
        for radius in search_radius, refinement_radius:
            offsets, scores, contrasts = self._score_offsets(line, radius, half_width)
            step = max(compute_length(line) / CONTROL_POINT_COUNT, 1)
            penalised = scores - WIRE_FIT.offset_penalty * (offsets / radius) ** 2
            path = _find_best_path(penalised, WIRE_FIT.slope_penalty / step, int(step / 2) + 1)
            evidence = scores[indices, path]
            adjacent = (path[:, None] + np.arange(-1, 2)).clip(0, len(offsets) - 1)
            weights = np.linalg.norm(contrasts[indices[:, None], adjacent], axis=2) ** 2 + 1e-6
            subpixel_offsets = (offsets[adjacent] * weights).sum(axis=1) / weights.sum(axis=1)
            ridge = line + compute_normals(line) * subpixel_offsets[:, None]
            line = smooth_samples(ridge, evidence**2 + 1e-3, WIRE_FIT.smoothness_weight)
            residuals = np.linalg.norm(ridge - line, axis=1) / (half_width + 1)
            weights = evidence**2 / (1 + residuals**4) + 1e-4
            line = smooth_samples(ridge, weights, WIRE_FIT.smoothness_weight)
            evidence = evidence / (1 + (residuals / WIRE_FIT.outlier_residual) ** 4)
        return WireFit(line, evidence, half_width, np.median(contrasts[indices, path], axis=0))

    def adjust_ends(self, fit: WireFit) -> WireFit:
        """Return `fit` with each end moved a limited way towards where the visible wire stops."""
        line, count = fit.line, CONTROL_POINT_COUNT
        ends = [
            end + (end - inner) * WIRE_FIT.extension_fraction * (count - 1) / 4
            for end, inner in ((line[0], line[4]), (line[-1], line[-5]))
        ]
        probe = resample_polyline(np.vstack([ends[0], line, ends[1]]), 8 * count)
        probe = probe[((probe > -2) & (probe < np.add(self._canvas[2:], 1))).all(axis=1)]
        if len(probe) < count:
            return fit
        radius = WIRE_FIT.extension_radius_pixels * self.scale
        extended = self.fit_wire(resample_polyline(probe, count), radius, fit.half_width)
        # Keep the interval that maximises the sum of evidence above the threshold.
        gains = np.concatenate([[0], (extended.evidence - WIRE_FIT.min_evidence).cumsum()])
        first = int(gains[: count // 3].argmin())
        last = 2 * count // 3 + int(gains[2 * count // 3 :].argmax())
        points = np.column_stack([extended.line, extended.evidence])[first:last]
        points = resample_polyline(points, count)
        return WireFit(points[:, :2], points[:, 2], fit.half_width, fit.contrast)

    def _score_offsets(
        self, line: Points, radius: float, half_width: float
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Return offsets along the normals, scores (points, offsets) and contrasts (..., 3)."""
        side_offset, sample_count = round(half_width + 1.5), WIRE_FIT.samples_per_control_point
        max_offset = int(radius) + side_offset + WIRE_FIT.clutter_radius_pixels * round(self.scale)
        offsets = np.arange(-max_offset, max_offset + 1)
        dense = resample_polyline(line, CONTROL_POINT_COUNT * sample_count)
        dense += (dense - dense.mean(axis=0)) / (CONTROL_POINT_COUNT - 1)  # centres the samples
        positions = dense[:, None] + compute_normals(dense)[:, None] * offsets[:, None]
        strip = self._sample_strip(positions.astype(np.float32))
        strip = strip.reshape(CONTROL_POINT_COUNT, sample_count, -1, 3).mean(axis=1)
        core = cv2.GaussianBlur(strip, (2 * side_offset + 1, 1), max(half_width / 2, 0.4))
        left, right = (core - np.roll(core, shift, axis=1) for shift in (side_offset, -side_offset))
        min_contrast = np.minimum(np.linalg.norm(left, axis=2), np.linalg.norm(right, axis=2))
        correlation: Image = np.maximum((left * right).sum(axis=2), 0)
        ridge = np.minimum(np.sqrt(correlation), min_contrast)
        contrast = (left + right) / 2
        clutter = np.median(np.linalg.norm(contrast, axis=2), axis=1, keepdims=True)
        noise = WIRE_FIT.clutter_weight * clutter + WIRE_FIT.noise_floor
        scores = ridge**2 / (ridge**2 + noise**2)
        if self._contrast is not None:
            has_same_sign = (contrast * self._contrast).sum(axis=2) > 0
            scores *= np.where(has_same_sign, 1, WIRE_FIT.opposite_contrast_factor)
        in_range = np.abs(offsets) <= radius
        return offsets[in_range], scores[:, in_range], contrast[:, in_range]

    def _sample_strip(self, positions: Points) -> Image:
        """Return float32 sRGB from 0 to 255 at canvas `positions` (rows, columns, 2)."""
        box = Window(*cv2.boundingRect(positions.reshape(-1, 2))).expand_window(2) & self._canvas
        if box.is_empty:
            return np.zeros((*positions.shape[:2], 3), np.float32)
        pixels = self._plate[box.slices][..., :3]
        pixels = convert_to_float(pixels) if pixels.dtype == np.float16 else pixels
        strip = sample_image(pixels, positions - np.array(box[:2], np.float32))
        return self._sampler.view.convert_to_srgb(np.atleast_3d(strip)).astype(np.float32)


def _find_best_path(scores: NDArray[Any], step_penalty: float, max_step: int) -> NDArray[Any]:
    """Return one column for each row of `scores`, maximising their sum by dynamic programming.

    A step of n columns between rows costs `step_penalty` * n**2; n is at most `max_step`.
    """
    columns = np.arange(scores.shape[1])
    sources = (columns[:, None] + np.arange(-max_step, max_step + 1)).clip(0, columns[-1])
    penalties = step_penalty * (sources - columns[:, None]) ** 2
    totals, predecessors = scores[0], []
    for row in scores[1:]:
        incoming = totals[sources] - penalties
        predecessors.append(sources[columns, incoming.argmax(axis=1)])
        totals = row + incoming.max(axis=1)
    path = [int(totals.argmax())]
    for predecessor in reversed(predecessors):
        path.append(predecessor[path[-1]])
    return np.array(path[::-1])
