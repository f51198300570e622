"""Moving water for EffectNet's training scenes."""

import cv2
import numpy as np
from numpy.random import Generator

from cleanplate.onnx_models.training.effect_backgrounds import (
    POSITIONS,
    ROWS,
    Image,
    blend_images,
    generate_noise,
    shift_image,
)
from cleanplate.onnx_models.training.textures import sample_log_uniform


class Water:
    """Waves on `surface`. With a `shoreline` row, they cover only the ground above that row."""

    def __init__(
        self, rng: Generator, sine: float, surface: Image, shoreline: float | None
    ) -> None:
        self._rng, self._surface, self._shoreline = rng, surface, shoreline
        self._period, self._squash = sample_log_uniform(rng, 4, 48), sine**0.7
        self._swells = generate_noise(rng, self._period, self._squash, channels=2)
        self._frequency = sample_log_uniform(rng, 0.03, 1)  # radians a frame
        self._chop = rng.uniform(0.1, 0.7)
        self._contrast = sample_log_uniform(rng, 0.03, 0.7) * rng.normal(1, 0.3, (3, 1))
        self._sharpness = sample_log_uniform(rng, 0.7, 4)
        self._current = rng.normal(0, sample_log_uniform(rng, 0.1, 1.3))  # pixels a frame
        self._ripple = sample_log_uniform(rng, 0.2, 3 if shoreline is None else 0.6)  # pixels
        self._coast = ROWS + rng.normal(0, 0.08) * (POSITIONS[..., 0] - ROWS.shape[1] / 2)
        self._coast += rng.uniform(0, 2) * generate_noise(rng, 40)
        self._tide = rng.normal(0, 0.2)  # rows a frame
        self._foam_width, self._wetness = rng.uniform(0.7, 5), rng.uniform(0, 0.3)

    def render_surface(self, ground: Image, time: float) -> Image:
        """Return `ground` with the water on it at `time`, in frames."""
        angle = self._frequency * time
        waves = cv2.transform(self._swells, np.array([[np.cos(angle), np.sin(angle)]]))
        waves = shift_image(waves, self._current * time)
        waves += self._chop * generate_noise(self._rng, max(self._period / 4, 4), self._squash)
        image = self.apply_ripples(shift_image(self._surface, self._current * time), 2)
        image *= cv2.exp(cv2.transform(np.tanh(self._sharpness * waves), self._contrast))
        if self._shoreline is None:
            return image
        distance = (
            self._coast + waves / 2 - self._shoreline - self._tide * time
        ) / self._foam_width
        wet = 1 - self._wetness * np.clip(2 - distance / 2, 0, 1)
        image = blend_images(ground * wet[..., None], image, np.clip(-distance, 0, 1))
        foam = np.clip(1 - np.abs(distance) + waves / 3, 0, 1)
        return blend_images(image, np.full_like(image, 230), foam)

    def apply_ripples(self, image: Image, gain: float = 1) -> Image:
        """Return `image` distorted as a reflection in this water is, `gain` times as much."""
        noise = generate_noise(self._rng, self._period, 0.25, channels=2)
        positions = POSITIONS + noise * (gain * self._ripple)
        return cv2.remap(image, positions, None, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)
