"""Convert a stroke to the wire that it runs along."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Points
from cleanplate.engine.segment.crops import CropSampler
from cleanplate.engine.segment.polylines import compute_length, resample_polyline, smooth_samples
from cleanplate.engine.segment.prompts import Stroke
from cleanplate.engine.segment.wire_fit import CONTROL_POINT_COUNT, Wire, WireFit, WireFitter


class WireStrokeParameters(NamedTuple):
    """Wire detection. Half-widths and the search radius are multiplied by `WireFitter.scale`."""

    min_stroke_length_pixels: int = 40
    smoothness_weight: float = 30
    search_radius_pixels: int = 10
    half_widths_pixels: tuple[float, ...] = 0.5, 1, 1.5, 2.5, 4
    contrast_weight: float = 0.02  # against mean evidence, in choosing the half-width
    min_inlier_fraction: float = 0.7
    min_length_half_widths: int = 20
    max_extension_count: int = 12
    min_extension_ratio: float = 1.02  # extension stops when the length grows by less
    contact_distance_pixels: int = 3  # beyond the wire's half-width


WIRE_STROKE = WireStrokeParameters()


def detect_wire(sampler: CropSampler, frame: int, stroke: Stroke) -> Wire | None:
    """Return the wire along `stroke`, extended to its ends, or None if there is none."""
    if compute_length(stroke.points) < WIRE_STROKE.min_stroke_length_pixels:
        return None

    def score_fit(fit: WireFit) -> float:
        bonus = WIRE_STROKE.contrast_weight * np.linalg.norm(fit.contrast) / 255
        return float(fit.evidence.mean() + bonus)

    fitter, line = WireFitter(sampler, frame), resample_polyline(stroke.points, CONTROL_POINT_COUNT)
    line = smooth_samples(line, np.ones(len(line)), WIRE_STROKE.smoothness_weight)
    radius = max(stroke.radius, WIRE_STROKE.search_radius_pixels * fitter.scale)
    half_widths = (half_width * fitter.scale for half_width in WIRE_STROKE.half_widths_pixels)
    fit = max((fitter.fit_wire(line, radius, width) for width in half_widths), key=score_fit)
    is_short = compute_length(fit.line) < WIRE_STROKE.min_length_half_widths * fit.half_width
    if is_short or fit.inlier_fraction < WIRE_STROKE.min_inlier_fraction:
        return None
    for _ in range(WIRE_STROKE.max_extension_count):
        fit, previous_length = fitter.adjust_ends(fit), compute_length(fit.line)
        if compute_length(fit.line) < WIRE_STROKE.min_extension_ratio * previous_length:
            break
    return fit.to_wire()


def touches_wire(stroke: Stroke, wire: Wire) -> bool:
    """Return whether the brush of `stroke` comes within the contact distance of `wire`."""
    distance = _compute_distances(resample_polyline(stroke.points, 256), wire).min()
    return bool(distance < WIRE_STROKE.contact_distance_pixels + stroke.radius + wire[0, 2])


def is_same_wire(wire: Wire, other: Wire) -> bool:
    """Return whether at least half of `wire` lies within the contact distance of `other`."""
    distance = np.median(_compute_distances(wire[:, :2], other))
    return bool(distance < WIRE_STROKE.contact_distance_pixels + wire[0, 2])


def _compute_distances(points: Points, wire: Wire) -> NDArray[Any]:
    """Return the distance in pixels from each of `points` to the centre line of `wire`."""
    offsets = points[:, None] - resample_polyline(wire[:, :2], 1024)
    return np.asarray(np.linalg.norm(offsets, axis=2).min(axis=1))
