"""Track one wire from frame to frame."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Points
from cleanplate.engine.segment.crops import CropSampler
from cleanplate.engine.segment.polylines import compute_normals, smooth_samples
from cleanplate.engine.segment.wire_fit import CONTROL_POINT_COUNT, Wire, WireFitter


class WireTrackingParameters(NamedTuple):
    """Wire search. Radii are multiplied by `WireFitter.scale`."""

    near_radius_pixels: int = 8
    far_radius_pixels: int = 24  # the last search adds this again for each missed frame
    max_extrapolation_frames: int = 8
    min_continued_inliers: float = 0.5  # the inlier fraction of a near fit after a detection
    min_recovered_inliers: float = 0.65  # of any other fit
    blur_fraction: float = 0.25  # of a frame's motion, on each side: a 180 degree shutter
    speed_smoothness_weight: float = 1e4


WIRE_TRACKING = WireTrackingParameters()


class WireState:
    """Tracks `wire` away from `keyframe`, in one direction.

    For each next frame call `detect_wire`, unless its result is cached, and then `update_state`.
    """

    def __init__(self, sampler: CropSampler, keyframe: int, wire: Wire) -> None:
        self._sampler, self._line, self._half_width = sampler, wire[:, :2], float(wire[0, 2])
        fitter = WireFitter(sampler, keyframe)
        self._contrast = fitter.fit_wire(self._line, 2, self._half_width).contrast
        self._normal_speed = np.zeros(CONTROL_POINT_COUNT)  # tangential motion is unobservable
        self._miss_count = 0

    def detect_wire(self, frame: int) -> Wire:
        """Return the wire on `frame`, or NaN if it is not found."""
        fitter, tuning = WireFitter(self._sampler, frame, self._contrast), WIRE_TRACKING
        offsets = self._normal_speed * min(self._miss_count + 1, tuning.max_extrapolation_frames)
        expected = self._line + compute_normals(self._line) * offsets[:, None]
        near, far = tuning.near_radius_pixels, tuning.far_radius_pixels
        for radius in near, far, far * (2 + min(self._miss_count, tuning.max_extrapolation_frames)):
            fit = fitter.fit_wire(expected, radius * fitter.scale, self._half_width)
            is_continued = radius == near and not self._miss_count
            minimum = tuning.min_continued_inliers if is_continued else tuning.min_recovered_inliers
            if fit.inlier_fraction > minimum:
                fit = fitter.adjust_ends(fit)
                return fit.to_wire(np.abs(self._measure_speed(fit.line)) * tuning.blur_fraction)
        return np.full((CONTROL_POINT_COUNT, 4), np.nan, np.float32)

    def update_state(self, wire: Wire) -> None:
        """Update the position and speed with the result of `detect_wire` for the next frame."""
        if np.isnan(wire[0, 0]):
            self._miss_count += 1
        else:
            self._normal_speed = self._measure_speed(wire[:, :2])
            self._line, self._miss_count = wire[:, :2], 0

    def _measure_speed(self, line: Points) -> NDArray[Any]:
        """Return the speed of each point of `line` along its normal, in pixels a frame."""
        nearest = np.linalg.norm(line[:, None] - self._line, axis=2).argmin(axis=1)
        offsets = ((line - self._line[nearest]) * compute_normals(line)).sum(axis=1)
        speeds = offsets / (self._miss_count + 1)
        return smooth_samples(speeds, np.ones(len(line)), WIRE_TRACKING.speed_smoothness_weight)
