"""Track an outlined surface through a sequence, with one homography for each frame."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask, Points
from cleanplate.engine.image.grid import dilate_mask
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.motion.warp import Homography, compute_bounding_window


@dataclass(frozen=True)
class PlaneTrackParameters:
    """Lengths are in working pixels."""

    margin: int = 48  # around the outline, in which its features may be found again
    max_features: int = 300
    min_feature_quality: float = 0.01  # relative to the strongest corner
    feature_spacing: int = 4
    window_radius: int = 5  # of the tracker; a feature is this far from every mask
    ransac_threshold: float = 0.7
    min_similarity_inliers: int = 4
    min_homography_inliers: int = 24
    min_homography_width: float = 40.0  # of the inliers; a narrow strip leaves it undetermined
    min_key_fraction: float = 0.5  # of the last step's inliers, for the key frame to be trusted


PARAMETERS = PlaneTrackParameters()


def track_plane(
    read_grey: Callable[[int], Image], outline: Points, frames: range, steps: list[Homography]
) -> Iterator[Homography]:
    """Yield the homography from `frames[0]`, on which `outline` is drawn, to each later element.

    `read_grey` returns a frame, NaN where it is masked. `steps` has the camera's motion between
    consecutive elements. Each frame is matched to the previous one, and then to the first while
    that still resembles it, which prevents drift. A hidden plane keeps its relative velocity.
    """
    key = previous = read_grey(frames[0])
    total, relative = np.eye(3), np.eye(3)
    for frame, camera in zip(frames[1:], steps, strict=True):
        image, moved = read_grey(frame), cv2.perspectiveTransform(outline[None], total)[0]
        step, step_count = _align_outline(previous, image, moved, camera @ relative)
        total = step @ total
        anchored, key_count = _align_outline(key, image, outline, total)
        if key_count >= PARAMETERS.min_key_fraction * step_count:
            total = anchored
        if step_count:
            centre = moved.mean(axis=0)[None, None]
            shift = cv2.perspectiveTransform(centre, np.linalg.solve(camera, step)) - centre
            relative[:2, 2] = shift[0, 0]
        previous = image
        yield total


def draw_outline(outline: Points, window: Window) -> Image:
    """Return the coverage (float32, 0 to 1) of `window` by the polygon `outline` (count, 2)."""
    corners: Points = np.rint(16 * (outline - window[:2]).clip(-1e4, 1e4)).astype(np.int32)
    mask = cv2.fillPoly(np.zeros(window.shape, np.uint8), [corners], (255,), cv2.LINE_AA, 4)
    return mask / np.float32(255)


def _align_outline(
    first: Image, second: Image, outline: Points, estimate: Homography
) -> tuple[Homography, int]:
    """Return the motion of `outline` from `first` to `second` and its inliers, or `estimate`, 0."""
    canvas = Window(0, 0, *first.shape[::-1])
    window = compute_bounding_window(outline, PARAMETERS.margin) & canvas
    if window.is_empty:
        return estimate, 0
    to_canvas = np.array([[1, 0, window.x], [0, 1, window.y], [0, 0, 1.0]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    second = cv2.warpPerspective(
        second, estimate @ to_canvas, window[2:], flags=flags, borderValue=(np.nan,)
    )
    first, inside = crop_or_pad(first, canvas, window), draw_outline(outline, window) > 0.5
    start, end = _match_features(first, second, inside)
    if len(start) < PARAMETERS.min_similarity_inliers:
        return estimate, 0
    threshold = PARAMETERS.ransac_threshold
    similarity, inliers = cv2.estimateAffinePartial2D(start, end, None, cv2.RANSAC, threshold)
    if similarity is None or (count := int(inliers.sum())) < PARAMETERS.min_similarity_inliers:
        return estimate, 0
    correction = np.vstack([similarity, [0, 0, 1]])
    if len(start) >= PARAMETERS.min_homography_inliers:
        matrix, inliers = cv2.findHomography(start, end, cv2.RANSAC, threshold)
        points = start[:0] if matrix is None else start[inliers[:, 0] > 0]
        is_supported = len(points) >= max(count, PARAMETERS.min_homography_inliers)
        if is_supported and min(cv2.minAreaRect(points)[1]) >= PARAMETERS.min_homography_width:
            correction, count = matrix, len(points)
    return estimate @ to_canvas @ correction @ np.linalg.inv(to_canvas), count


def _match_features(first: Image, second: Image, inside: Mask) -> tuple[Points, Points]:
    """Return the corners of `first` that are `inside`, and their positions in `second`."""
    radius, masked = PARAMETERS.window_radius, np.isnan(first + second)
    valid: Mask = ~dilate_mask(masked, radius)
    no_points = np.zeros((0, 2), np.float32)
    if not (allowed := inside & valid).any():
        return no_points, no_points
    # Each image is centred on the plane's mean, which is also what its masked pixels become.
    first, second = (
        np.where(masked, 128, image - image[allowed].mean() + 128).clip(0, 255).astype(np.uint8)
        for image in (first, second)
    )
    limits = PARAMETERS.max_features, PARAMETERS.min_feature_quality, PARAMETERS.feature_spacing
    start = cv2.goodFeaturesToTrack(first, *limits, mask=allowed.view(np.uint8))
    if start is None:
        return no_points, no_points
    size = (2 * radius + 1,) * 2
    end, status, _ = cv2.calcOpticalFlowPyrLK(first, second, start, None, winSize=size, maxLevel=2)
    is_found: Mask = status.ravel() > 0
    return start.reshape(-1, 2)[is_found], end.reshape(-1, 2)[is_found]
