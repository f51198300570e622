"""EffectNet's training examples: a scene's frames through a camera, with each actor's labels.

Reference frames have the errors of real ones: parallax, drift, exposure and missing borders.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from cleanplate.onnx_models.effects import inputs
from cleanplate.onnx_models.training.effect_actors import HEIGHT, WIDTH
from cleanplate.onnx_models.training.effect_backgrounds import (
    POSITIONS,
    ROWS,
    SHAPE,
    Image,
    TextureBank,
    generate_noise,
)
from cleanplate.onnx_models.training.effect_scenes import Frame, Scene
from cleanplate.onnx_models.training.textures import sample_log_uniform

REFERENCE_COUNT = 8
VISIBLE_LEVELS = 2.5  # of 255: a smaller change is not labelled as an effect
SIZE_LIMITS = 20, 100  # pixels, of an actor that gets labels


class Sample(NamedTuple):
    """One training example."""

    features: Image  # see `inputs.build_features`
    labels: Image  # uint8 (height, width, outputs), in the order of `inputs.Output`


class _Camera:
    """A lens, a pan, and the errors of aligning that pan's frames."""

    def __init__(self, rng: Generator, scene: Scene) -> None:
        self._rng, self._scene = rng, scene
        self._drift = sample_log_uniform(rng, 0.005, 0.2)  # pixels a frame
        self._pan = rng.normal(0, sample_log_uniform(rng, 0.2, 6)) * np.array([1, 0.2])
        self._vignette = rng.uniform(0, 0.4) * (rng.random() < 0.7)
        self._lens_centre = rng.uniform(0, 1, 2) * SHAPE[::-1]
        # Each pixel's parallax, in units of the scene's: a receding floor, and rocks on it.
        self._disparity = (ROWS - float(scene.actors[0].foot[1])) / 100 * rng.integers(2)
        rocks = generate_noise(rng, sample_log_uniform(rng, 8, 50), 0.6)
        self._disparity += np.maximum(rocks, 0) * rng.uniform(0, 0.3) * (rng.random() < 0.3)

    def render_reference(self, time: float) -> tuple[Image, list[Image]]:
        """Return another frame's uint8 pixels, and their state plane for each actor."""
        rng, frame = self._rng, self._scene.render_frame(time)
        drift = min(self._drift * abs(time), 3) + 0.06
        positions = generate_noise(rng, sample_log_uniform(rng, 40, 200), channels=2) * drift
        positions[..., 0] += self._disparity * (self._scene.parallax * time)
        positions += POSITIONS
        image, *masks = (
            cv2.remap(each, positions, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
            for each in (frame.image, *frame.masks)
        )
        shading = generate_noise(rng, 200) * rng.uniform(0, 0.04) + rng.normal(1, 0.03)
        states = np.where(np.stack(masks) > 0.4, inputs.OCCLUDED, inputs.VISIBLE).astype(np.uint8)
        x, y = (self._pan * time).astype(int)
        states[..., : max(x, 0)] = states[..., max(WIDTH + x, 0) :] = inputs.MISSING
        states[:, : max(y, 0)] = states[:, max(HEIGHT + y, 0) :] = inputs.MISSING
        return self.expose_image(image * cv2.merge([shading] * 3), time), list(states)

    def expose_image(self, image: Image, time: float) -> Image:
        """Return uint8 pixels with the vignetting, blur and noise of the frame at `time`."""
        rng = self._rng
        x, y = (self._lens_centre + self._pan * time).tolist()
        radii = np.square(POSITIONS[:1, :, 0] - x) + np.square(ROWS[:, :1] - y)
        falloff = np.maximum(radii * (-2 * self._vignette / WIDTH**2), -0.7)
        image = image * cv2.merge([cv2.exp(falloff)] * 3)
        sigma_x = sample_log_uniform(rng, 0.35, 0.6 + 0.2 * self._scene.shutter * abs(self._pan[0]))
        image = cv2.GaussianBlur(image, (0, 0), sigma_x, None, rng.uniform(0.35, 0.6))
        noise = generate_noise(rng, rng.uniform(2.5, 6), channels=3)
        return cv2.convertScaleAbs(cv2.scaleAdd(noise, rng.uniform(0.1, 1.2), image))


def generate_samples(seed: int) -> Iterator[Sample]:
    """Yield examples without end. Actors of one scene share its pixels and differ in labels."""
    rng = np.random.default_rng(seed)
    bank = TextureBank(rng)
    while True:
        scene = Scene(rng, bank)
        frame, camera = scene.render_frame(0), _Camera(rng, scene)
        masks = {
            index: mask
            for index, actor in enumerate(scene.actors)
            if SIZE_LIMITS[0] < actor.size < SIZE_LIMITS[1]
            and (mask := _simulate_tracker(rng, frame.masks[index], actor.size)).sum()
            > max(0.04 * actor.size**2, 0.5 * frame.alphas[index].sum())
        }
        if not masks:
            continue
        image = camera.expose_image(frame.image, 0)
        references = [camera.render_reference(time) for time in _sample_times(rng)]
        for index, mask in masks.items():
            stack = np.stack([cv2.merge([pixels, states[index]]) for pixels, states in references])
            yield Sample(inputs.build_features(image, mask, stack), _build_labels(frame, index))


def _sample_times(rng: Generator) -> list[float]:
    times = np.geomspace(2, rng.uniform(10, 44), REFERENCE_COUNT)
    past_fraction = 0 if rng.random() < 0.3 else 0.5  # a shot's first frames have no past
    times *= rng.choice([-1, 1], len(times), p=[past_fraction, 1 - past_fraction])
    count = REFERENCE_COUNT if rng.random() < 0.85 else rng.integers(1, REFERENCE_COUNT)
    return [float(time) for time in times[:count]]


def _simulate_tracker(rng: Generator, coverage: Image, size: float) -> Image:
    """Return a boolean mask of `coverage`, which may be too large or lack a piece."""
    mask: Image = (coverage > rng.uniform(0.3, 0.7)).view(np.uint8)
    if rng.random() < 0.15:
        mask = cv2.dilate(mask, np.ones((3, 3), np.uint8))
    if rng.random() < 0.15 and mask.any():
        y, x = rng.choice(np.argwhere(mask)).tolist()
        cv2.circle(mask, (x, y), round(size * rng.uniform(0.05, 0.25)), [0], -1)
    return mask > 0


def _build_labels(frame: Frame, index: int) -> Image:
    darkening, total = frame.darkenings[index], np.sum(frame.darkenings, axis=0)
    brightness = cv2.blur(cv2.cvtColor(frame.image, cv2.COLOR_RGB2GRAY), (9, 9))
    brightness = np.maximum(brightness / (1 - np.minimum(total, 0.9)), 50)
    foreign = (total - darkening) * brightness + np.sum(frame.reflections, axis=0)
    is_hard = (cv2.magnitude(*np.gradient(darkening)) > 0.05) | (darkening > 0.4)
    labels = [
        (darkening * brightness > VISIBLE_LEVELS) * frame.visibility,
        (frame.reflections[index] > VISIBLE_LEVELS) * frame.visibility,
        frame.alphas[index] > 0.15,
        cv2.dilate(is_hard.view(np.uint8), np.ones((3, 3), np.uint8)) == 0,
        (foreign - frame.reflections[index] > 2 * VISIBLE_LEVELS) * frame.visibility,
        np.clip(darkening / inputs.MAX_DENSITY, 0, 1) * frame.visibility,
    ]
    return (255 * np.dstack(labels)).astype(np.uint8)
