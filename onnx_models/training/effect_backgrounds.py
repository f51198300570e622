"""Colour textures and still backgrounds for EffectNet's training scenes."""

from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from skimage import data

from cleanplate.onnx_models.training.textures import generate_texture, sample_log_uniform

Image = NDArray[Any]
SHAPE = 128, 224  # of every training image
POSITIONS = cv2.merge(list(np.indices(SHAPE, np.float32)[::-1]))  # (x, y) of each pixel
ROWS = POSITIONS[..., 1].copy()
PHOTOGRAPHS = "grass", "gravel", "brick", "coffee", "chelsea", "rocket", "astronaut", "camera"
TEXTURE_COUNT = 24


def generate_noise(rng: Generator, period: float, squash: float = 1, channels: int = 1) -> Image:
    """Return smooth noise of about unit variance, in the shape of a training image.

    Its features are `period` pixels wide and `period * squash` pixels high.
    """
    rows, columns = int(SHAPE[0] / max(period * squash, 1)) + 2, int(SHAPE[1] / period) + 2
    knots = rng.standard_normal((rows, columns, channels), np.float32)
    return cv2.resize(knots, SHAPE[::-1], interpolation=cv2.INTER_CUBIC)


class TextureBank:
    """Drawn textures and scikit-image's public-domain photographs, recoloured at each use."""

    def __init__(self, rng: Generator) -> None:
        self._rng = rng
        photographs = [np.atleast_3d(getattr(data, name)()) for name in PHOTOGRAPHS]
        photographs = [cv2.resize(each * np.ones(3, "f"), (320, 320)) for each in photographs]
        self._photographs = [self._standardise_image(np.log(each + 10)) for each in photographs]
        self._drawn = [generate_texture(rng) for _ in range(TEXTURE_COUNT)]

    def draw_surface(self, contrast: float, squash: float = 1) -> Image:
        """Return a random float32 sRGB texture, in 8-bit levels that may slightly exceed 255.

        `contrast` is the standard deviation of its logarithm, and `squash` its vertical scale.
        """
        rng = self._rng
        if rng.random() < 0.02:
            self._drawn[rng.integers(TEXTURE_COUNT)] = generate_texture(rng)
        if rng.random() < 0.35:
            pattern = self._warp_texture(self._photographs[rng.integers(len(PHOTOGRAPHS))], squash)
        else:
            first, second = (
                self._warp_texture(self._drawn[index], squash)
                for index in rng.integers(TEXTURE_COUNT, size=2)
            )
            pattern = cv2.merge([first, first + 0.4 * second, first - 0.4 * second])
        mixing = np.full((3, 3), 1 / 3) + rng.normal(0, rng.uniform(0.02, 0.2), (3, 3))
        level = np.log(rng.uniform(30, 215)) + rng.normal(0, rng.uniform(0.02, 0.25), 3)
        surface = cv2.exp(cv2.transform(pattern, np.c_[contrast * mixing, level]))
        return np.minimum(surface, 270)

    def draw_background(self, squash: float, is_ground: bool) -> Image:
        """Return a patchwork of one to three textures, with some straight lines on it.

        `squash` is the textures' vertical scale. `is_ground` selects a lower contrast.
        """
        rng = self._rng
        limits = (0.015, 0.4) if is_ground else (0.06, 0.7)
        image = self.draw_surface(sample_log_uniform(rng, *limits), squash)
        for _ in range(rng.choice(3, p=[0.5, 0.35, 0.15])):
            noise = generate_noise(rng, sample_log_uniform(rng, 40, 300), squash)
            noise += rng.uniform(0, 0.3) * generate_noise(rng, 6, squash)
            coverage = np.clip((noise - rng.uniform(0.3, 1.3)) * rng.uniform(2, 40), 0, 1)
            other = self.draw_surface(sample_log_uniform(rng, 0.03, 0.6), squash)
            image = blend_images(image, other, coverage)
        for _ in range(rng.integers(4) * rng.integers(2)):  # markings, kerbs and rails
            ends = np.array([[-50, 0], [SHAPE[1] + 50, 0]]) + np.array([0, 1]) * rng.normal(
                0, 25, (2, 1)
            )
            start, end = (ends + np.r_[0, rng.uniform(0, SHAPE[0])]).astype(int).tolist()
            cv2.line(image, start, end, [rng.uniform(10, 250)] * 3, int(rng.integers(1, 3)))
        for _ in range(rng.integers(12) * (not is_ground) * rng.integers(2)):  # poles and cables
            ends = rng.uniform(0, SHAPE[1]) + rng.normal(0, rng.uniform(1, 40), 2)
            points = np.c_[ends, rng.uniform([-50, 40], [30, 150])].astype(np.int32)
            cv2.polylines(image, [points], False, [rng.uniform(10, 250)] * 3)
        return image

    def _warp_texture(self, texture: Image, squash: float) -> Image:
        rng = self._rng
        centre = rng.uniform(0, len(texture), 2).tolist()
        zoom = sample_log_uniform(rng, 0.35, 1.6)
        matrix = cv2.getRotationMatrix2D(centre, rng.uniform(0, 360), zoom) * [[1], [squash]]
        return cv2.warpAffine(texture, matrix, SHAPE[::-1], borderMode=cv2.BORDER_REFLECT)

    @staticmethod
    def _standardise_image(image: Image) -> Image:
        return np.asarray((image - image.mean(axis=(0, 1))) / image.std(), np.float32)


def shift_image(image: Image, x: float) -> Image:
    """Return `image` moved `x` pixels to the right, and mirrored at its borders."""
    matrix = np.array([[1, 0, x], [0, 1, 0]], np.float32)
    return cv2.warpAffine(image, matrix, SHAPE[::-1], borderMode=cv2.BORDER_REFLECT) if x else image


def blend_images(under: Image, over: Image, alpha: Image) -> Image:
    """Return `over` composited on `under` with `alpha` (height, width), all float32."""
    alpha = alpha.astype(np.float32, copy=False)
    return cv2.blendLinear(over, under, alpha, 1 - alpha)
