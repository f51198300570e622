"""The demo's shot: a drawn butterfly over a photograph, with a moving camera and grain.

The photograph is scikit-image's `coffee`, by Rachel Michetti (CC0).
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Image, Mask, convert_to_dtype

FRAME_SIZE_PIXELS = 640, 360
FRAME_COUNT = 24
GRAIN_SIGMA = 0.012  # white is 1
SPRITE_SIDE_PIXELS = 400  # the butterfly is drawn at this size and scaled down
BODY_COLOUR = 0.05, 0.04, 0.08, 1.0


class DemoFrame(NamedTuple):
    """One frame of the demo's shot."""

    plate: Image  # uint8 RGB
    ground_truth: Image  # the plate without the butterfly
    matte: Mask  # float32


def generate_frames() -> Iterator[DemoFrame]:
    """Yield the frames of the shot, which are the same on every call."""
    from skimage.data import coffee

    photograph = coffee().astype(np.float32) / 255  # type: ignore[no-untyped-call]
    sprite = cv2.GaussianBlur(_draw_butterfly(), (0, 0), 1.6)
    generator, size = np.random.default_rng(0), FRAME_SIZE_PIXELS
    for index in range(FRAME_COUNT):
        time = index / (FRAME_COUNT - 1)
        camera = _build_affine((280 + 40 * time, 185 + 30 * time), 2 * time - 1, 1.22 + 0.06 * time)
        camera[:, 2] += size[0] / 2, size[1] / 2
        background = cv2.warpAffine(
            photograph, camera, size, None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT
        )
        centre = SPRITE_SIDE_PIXELS / 2
        pose = _build_affine((centre, centre), -55 + 20 * np.sin(5 * time), 0.3)
        pose[:, 2] += 90 + 460 * time, 250 - 130 * time + 25 * np.sin(7 * time)
        layer = cv2.warpAffine(sprite, pose, size)
        grain = generator.normal(0, GRAIN_SIGMA, background.shape)
        composite = background * (1 - layer[..., 3:]) + layer[..., :3]
        plate, ground_truth = (
            convert_to_dtype(image + grain, np.uint8) for image in (composite, background)
        )
        yield DemoFrame(plate, ground_truth, layer[..., 3])


def compute_outline(matte: Mask) -> list[list[float]]:
    """Return the (x, y) vertices of a loose polygon around `matte`, like a hand-drawn outline."""
    dilated = cv2.dilate((matte > 0).view(np.uint8), np.ones((15, 15), np.uint8))
    hull = cv2.convexHull(cv2.findNonZero(dilated))
    return list(cv2.approxPolyDP(hull, 3, closed=True).reshape(-1, 2).tolist())


def _build_affine(centre: tuple[float, float], degrees: float, scale: float) -> NDArray[np.float64]:
    """Return the 2x3 matrix that rotates and scales about `centre`, and moves it to the origin."""
    matrix = np.asarray(cv2.getRotationMatrix2D(centre, degrees, scale), np.float64)
    matrix[:, 2] -= centre
    return matrix


def _draw_butterfly() -> Image:
    """Return the sprite as premultiplied RGBA. Its right half is drawn, and then mirrored."""
    half = np.zeros((SPRITE_SIDE_PIXELS, SPRITE_SIDE_PIXELS // 2, 4), np.float32)
    for centre, axes, angle in ((68, 262), (82, 56), 48), ((92, 145), (108, 66), -38):
        cv2.ellipse(half, centre, axes, angle, 0, 360, BODY_COLOUR, -1)
        for fraction in np.linspace(0.82, 0.2, 12):
            inner_axes = round(axes[0] * fraction), round(axes[1] * fraction)
            wing_colour = 0.5 - 0.55 * fraction, 1.0 - 0.7 * fraction, 1.0, 1.0
            cv2.ellipse(half, centre, inner_axes, angle, 0, 360, wing_colour, -1)
        for spot in cv2.ellipse2Poly(centre, (axes[0] - 9, axes[1] - 6), angle, -80, 80, 20):
            cv2.circle(half, tuple(map(int, spot)), 4, (0.95, 0.95, 0.9, 1.0), -1)
            vein_end = (spot[0] * 7) // 8, (spot[1] * 7 + 205) // 8
            cv2.line(half, (0, 205), vein_end, BODY_COLOUR, 2)
    cv2.ellipse(half, (0, 210), (14, 85), 0, 0, 360, BODY_COLOUR, -1)
    cv2.circle(half, (0, 122), 17, BODY_COLOUR, -1)
    return np.hstack([half[:, ::-1], half])
