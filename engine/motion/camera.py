"""Estimate the background's homography between consecutive frames (Le 2019, 5.3.1)."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.motion.warp import Homography, create_canvas_matrix


@dataclass(frozen=True)
class CameraParameters:
    """Lengths are in thumbnail pixels."""

    max_features: int = 200
    min_feature_quality: float = 0.005  # relative to the strongest corner
    tracker_window: tuple[int, int] = (15, 15)
    ransac_threshold: float = 0.6
    min_inliers: int = 20  # with fewer, ECC replaces the feature estimate
    min_correlation: float = 0.7  # of an ECC estimate that is accepted
    max_distortion: float = 0.15  # relative corner displacement, as a fraction of the frame


PARAMETERS = CameraParameters()


@dataclass(frozen=True)
class Thumbnail:
    """A downsampled full frame."""

    grey: Image  # uint8
    valid: Mask  # uint8: non-zero away from every matte
    scale: int  # canvas pixels per thumbnail pixel

    @property
    def to_canvas(self) -> Homography:
        """The map from thumbnail pixels to canvas pixels."""
        return create_canvas_matrix(0, 0, self.scale)


def estimate_camera_motion(first: Thumbnail, second: Thumbnail) -> Homography:
    """Return the homography from `first` to `second`, from features or else by ECC."""
    second = match_gain(second, first)
    matrix, inlier_count = _fit_features(first, second)
    if inlier_count < PARAMETERS.min_inliers:
        matrix = _maximise_correlation(first, second, matrix)
    if not _is_plausible(matrix, first.grey.shape):
        matrix = np.eye(3)
    return np.asarray(first.to_canvas @ matrix @ np.linalg.inv(first.to_canvas))


def match_gain(thumbnail: Thumbnail, reference: Thumbnail) -> Thumbnail:
    """Return `thumbnail`, scaled to the mean brightness of `reference`."""
    expected, actual = (cv2.mean(each.grey, each.valid)[0] + 1 for each in (reference, thumbnail))
    return replace(thumbnail, grey=cv2.convertScaleAbs(thumbnail.grey, alpha=expected / actual))


def _fit_features(first: Thumbnail, second: Thumbnail) -> tuple[Homography, int]:
    """Return a homography and its inlier count, or the median translation and 0."""
    height, width = shape = second.grey.shape
    spacing, quality = max(3, max(shape) // 32), PARAMETERS.min_feature_quality
    start = cv2.goodFeaturesToTrack(
        first.grey, PARAMETERS.max_features, quality, spacing, mask=first.valid
    )
    if start is None:
        return np.eye(3), 0
    end, status, _ = cv2.calcOpticalFlowPyrLK(
        first.grey, second.grey, start, None, winSize=PARAMETERS.tracker_window, maxLevel=4
    )
    x, y = np.rint(end[:, 0]).astype(int).T
    valid = (status[:, 0] > 0) & (x >= 0) & (y >= 0) & (x < width) & (y < height)
    valid[valid] = second.valid[y[valid], x[valid]] > 0
    if valid.sum() < 4:
        return np.eye(3), 0
    matrix, inliers = cv2.findHomography(
        start[valid], end[valid], cv2.RANSAC, PARAMETERS.ransac_threshold
    )
    inlier_count = 0 if matrix is None else int(inliers.sum())
    if inlier_count >= PARAMETERS.min_inliers and _is_plausible(matrix, shape):
        return matrix, inlier_count
    translation = np.eye(3)
    translation[:2, 2] = np.median((end - start)[valid, 0], axis=0)
    return translation, 0


def _maximise_correlation(first: Thumbnail, second: Thumbnail, initial: Homography) -> Homography:
    """Return the Euclidean transform that ECC reaches from `initial`."""
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 1e-4
    start, valid = initial[:2].astype(np.float32), cv2.min(first.valid, second.valid)
    try:
        score, matrix = cv2.findTransformECC(
            first.grey, second.grey, start, cv2.MOTION_EUCLIDEAN, criteria, valid, 5
        )
    except cv2.error:  # ECC does not converge on a featureless frame
        return initial
    return np.vstack([matrix, [0, 0, 1]]) if score > PARAMETERS.min_correlation else np.eye(3)


def _is_plausible(matrix: Homography, shape: tuple[int, ...]) -> bool:
    """Return whether `matrix` distorts a frame of `shape` by less than `max_distortion`."""
    height, width = shape
    corners = np.array([[[0, 0], [width, 0], [width, height], [0, height]]], np.float64)
    displacements = (cv2.perspectiveTransform(corners, matrix) - corners)[0]
    distortion = np.abs(displacements - displacements.mean(axis=0)).max()
    return bool(distortion < PARAMETERS.max_distortion * max(shape))
