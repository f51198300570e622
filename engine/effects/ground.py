"""The homography that the ground under an object follows from one frame to the next."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Image, Mask, Points
from cleanplate.engine.image.window import Window
from cleanplate.onnx_models.effects.inputs import measure_object_size

Homography = NDArray[np.float64]  # (3, 3)


@dataclass(frozen=True)
class GroundParameters:
    """Lengths are in pixels of the images that are aligned."""

    feature_counts: tuple[int, int] = 120, 70  # on the ground, and above it
    feature_spacing: int = 7
    object_margin: int = 5
    round_trip_tolerance: float = 0.7
    min_feature_count: int = 10
    horizon_fraction: float = (
        0.25  # of the object's size: the ground begins this far above its foot
    )
    far_weight: float = 0.05  # of a feature above the ground, against one on it
    residual_scales: tuple[float, ...] = 3, 1.5, 0.7, 0.4  # of the robust fit's iterations
    prior_weight: float = 0.3  # holds the ground to the camera's motion where it has few features


PARAMETERS = GroundParameters()


def estimate_ground_motion(first: Image, second: Image, mask: Mask) -> Homography:
    """Return the map from `first` to `second`, both 8-bit grey, for the ground under `mask`.

    The camera's homography is corrected by a robust affine fit that favours nearby ground, which
    has parallax against the distance. With an empty mask the camera's is returned.
    """
    box = Window.from_mask(mask)
    size = max(measure_object_size(box.width, box.height), 1)
    horizon = max(0, round(box.y + box.height - PARAMETERS.horizon_fraction * size))
    start, end = _track_features(first, second, mask, horizon)
    if len(start) < PARAMETERS.min_feature_count:
        return np.eye(3)
    affine, _ = cv2.estimateAffinePartial2D(start, end, ransacReprojThreshold=1.5)
    if affine is None:
        return np.eye(3)
    camera = np.vstack([affine, [0, 0, 1]])
    offsets = (start - (box.x + box.width / 2, box.y + box.height)) / size
    weights = np.where(start[:, 1] >= horizon, 1, PARAMETERS.far_weight)
    weights = (
        weights / (1 + np.square(offsets / 3).sum(axis=1)) if mask.any() else np.ones(len(start))
    )
    return _refine_homography(camera, start, end, weights, max(first.shape))


def _track_features(first: Image, second: Image, mask: Mask, horizon: int) -> tuple[Points, Points]:
    side = 2 * PARAMETERS.object_margin + 1
    allowed = 1 - cv2.dilate(mask.view(np.uint8), np.ones((side, side), np.uint8))
    features = [np.zeros((0, 2), np.float32)]
    bands = (horizon, len(first)), (0, horizon)
    for (top, bottom), count in zip(bands, PARAMETERS.feature_counts, strict=True):
        if bottom - top > side:
            corners = cv2.goodFeaturesToTrack(
                first[top:bottom], count, 1e-3, PARAMETERS.feature_spacing, mask=allowed[top:bottom]
            )
            features += [] if corners is None else [corners[:, 0] + np.array([0, top], np.float32)]
    start = np.concatenate(features)
    if not len(start):
        return start, start
    end, found, _ = cv2.calcOpticalFlowPyrLK(first, second, start, None, winSize=(15, 15))
    back, _, _ = cv2.calcOpticalFlowPyrLK(second, first, end, None, winSize=(15, 15))
    is_consistent = np.linalg.norm(back - start, axis=1) < PARAMETERS.round_trip_tolerance
    is_consistent &= found[:, 0] > 0
    return start[is_consistent], end[is_consistent]


def _refine_homography(
    initial: Homography, start: Points, end: Points, weights: NDArray[np.float64], span: int
) -> Homography:
    """Fit a small homography to the residual of `initial`, by reweighted least squares."""
    normalise = np.array([[2 / span, 0, -1], [0, 2 / span, -0.5], [0, 0, 1]])
    x, y = cv2.perspectiveTransform(start[None].astype(float), normalise @ initial)[0].T
    target = cv2.perspectiveTransform(end[None].astype(float), normalise)[0].T
    one, zero = np.ones_like(x), np.zeros_like(x)
    design = np.array(
        [
            [x, y, one, zero, zero, zero, -x * x, -x * y],
            [zero, zero, zero, x, y, one, -x * y, -y * y],
        ]
    )
    residual, step = target - (x, y), np.zeros(8)
    for scale in PARAMETERS.residual_scales:
        errors = np.square(residual - step @ design).sum(axis=0) * (span / 2 / scale) ** 2
        weighted = design * (weights / np.square(1 + errors))
        normal = (
            np.einsum("ain,ajn->ij", weighted, design) + PARAMETERS.prior_weight * np.eye(8) / 10
        )
        step = np.linalg.solve(normal, np.einsum("ain,an->i", weighted, residual))
    correction = np.eye(3) + np.append(step, 0).reshape(3, 3)
    return np.asarray(np.linalg.inv(normalise) @ correction @ normalise @ initial)
