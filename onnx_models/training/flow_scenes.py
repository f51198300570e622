"""Layered scenes with exact flow, each a function of its seed.

A layer is defined in the second frame, and the first frame samples it at x + flow(x), so any flow
field is exact.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from cleanplate.onnx_models.arrays import Image
from cleanplate.onnx_models.training.textures import (
    TEXTURE_SIDE_PIXELS,
    generate_figure_mask,
    generate_layer_mask,
    generate_line_mask,
    generate_smooth_noise,
    generate_texture,
    sample_log_uniform,
)

TEXTURE_COUNT = 160
GRID_SPACING_PIXELS = 8  # between the grid nodes at which a layer's flow is computed


class Scene(NamedTuple):
    """A pair of grey frames with an occluder, and the true flow behind it."""

    frames: Image  # (2, height, width), uint8, with the occluder in them
    mattes: Image  # the same shape, bool
    flow: Image  # (height, width, 2): of all but the occluder, from the first frame to the second


class SceneGenerator:
    """A dataset of scenes. Different values of `dataset_seed` share no random numbers."""

    def __init__(self, dataset_seed: int, texture_count: int = TEXTURE_COUNT) -> None:
        self._dataset_seed = dataset_seed
        self._textures = [
            generate_texture(np.random.default_rng([dataset_seed, 0, n]))
            for n in range(texture_count)
        ]

    def generate_scene(self, seed: int, shape: tuple[int, int]) -> Scene:
        """Return the scene number `seed`, with frames of `shape` (height, width)."""
        rng = np.random.default_rng([self._dataset_seed, 1, seed])
        positions = np.ascontiguousarray(np.indices(shape, np.float32)[::-1].transpose(1, 2, 0))
        camera, shutter = _Camera(rng, shape), rng.uniform(0, 0.5) * (rng.random() < 0.5)
        frames, flow = np.zeros((2, *shape), np.float32), np.zeros_like(positions)
        for depth in range(rng.choice([1, 2, 3, 4], p=[0.2, 0.35, 0.3, 0.15])):
            motion = camera.generate_flow(depth)
            mask = generate_layer_mask(rng, shape) if depth else None
            coverage = self._composite_layer(rng, frames, positions, motion, mask, shutter)
            cv2.copyTo(motion, coverage[0].view(np.uint8), flow)
        mattes = np.zeros((2, *shape), bool)
        if rng.random() < 0.85:
            if rng.random() < 0.25:
                mask = generate_line_mask(rng, shape, sample_log_uniform(rng, 1, 8))
            else:
                mask = generate_figure_mask(rng, shape, min(shape) * rng.uniform(0.15, 0.45))
            occluder_shift = rng.normal(0, sample_log_uniform(rng, 0.3, 8), 2).astype(np.float32)
            coverage = self._composite_layer(
                rng, frames, positions, camera.generate_flow(0) + occluder_shift, mask, 0
            )
            side = 2 * int(rng.integers(1, 5)) + 1
            disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))
            mattes = np.array([cv2.dilate(plane.view(np.uint8), disc) for plane in coverage], bool)
        if rng.random() < 0.25:  # the undefined border of a stabilised frame
            rotated_mattes = np.rot90(mattes, int(rng.integers(4)), (1, 2))
            rotated_mattes[1, : rng.integers(1, 14)] = True
        return Scene(_degrade_frames(rng, frames), mattes, flow)

    def _composite_layer(
        self,
        rng: Generator,
        frames: Image,
        positions: Image,
        motion: Image,
        mask: Image | None,
        shutter: float,
    ) -> Image:
        """Composite a layer over `frames` in place, and return its bool coverage in each."""
        image = self._textures[rng.integers(len(self._textures))]
        angle = rng.choice([0, 90, rng.uniform(0, 360)])
        texture_transform = cv2.getRotationMatrix2D(
            (0, 0), angle, sample_log_uniform(rng, 0.5, 1.2)
        )
        texture_transform[:, 2] = (
            rng.normal(TEXTURE_SIDE_PIXELS / 2, 50, 2)
            - texture_transform[:, :2] @ positions[-1, -1] / 2
        )
        brightness, contrast = rng.uniform(40, 210), 48 * rng.beta(1.6, 1.8)
        speed = motion[len(motion) // 2, motion.shape[1] // 2] + rng.normal(0, 2, 2)
        blur_sigma = np.clip(np.abs(speed) * shutter / 3, 0.01, 2.5)
        coverage = []
        for frame, sample_positions in zip(frames, (positions + motion, positions), strict=True):
            source = cv2.transform(sample_positions, texture_transform)
            colour = cv2.remap(image, source, None, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)
            alpha = np.ones_like(colour)
            if mask is not None:
                alpha = cv2.remap(
                    mask, sample_positions, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
                )
                alpha = alpha / np.float32(255)
            coverage.append(alpha > 0.5)
            if blur_sigma.max() > 0.4:
                x, y = blur_sigma * rng.uniform(0.8, 1.2)
                colour, alpha = (cv2.GaussianBlur(a, (0, 0), x, None, y) for a in (colour, alpha))
            frame += alpha * (colour * contrast + brightness - frame)
        return np.array(coverage)


class _Camera:
    def __init__(self, rng: Generator, shape: tuple[int, int]) -> None:
        self._rng, self._shape = rng, shape
        self._grid_shape = shape[0] // GRID_SPACING_PIXELS, shape[1] // GRID_SPACING_PIXELS
        self._positions = (
            np.indices(self._grid_shape)[::-1].transpose(1, 2, 0) * GRID_SPACING_PIXELS / 160 - 0.5
        )
        # Remove stabilises the frames first, which leaves little but parallax.
        stabilised = rng.random() < 0.6
        self._pan = self._generate_affine_flow(
            sample_log_uniform(rng, *((0.03, 1) if stabilised else (0.5, 16)))
        )
        self._parallax = sample_log_uniform(rng, *((0.15, 5) if stabilised else (0.3, 8)))
        heading = rng.normal(0, (1, 0.5)) + rng.normal(0, 0.4) * self._positions
        self._heading = self._parallax * heading
        self._disparity = 0.0

    def generate_flow(self, depth: int) -> Image:
        """Return the flow (height, width, 2) of the next nearer layer; `depth` 0 is the first."""
        rng = self._rng
        self._disparity += rng.uniform(0.05, 0.8) * bool(depth)
        tilt = self._positions @ rng.normal(0, (0.2, 0.3))
        ground_plane = np.maximum(self._positions[..., 1] - rng.normal(0, 0.3), 0) * rng.uniform(
            -1, 2
        )
        relief = generate_smooth_noise(rng, self._grid_shape, int(rng.integers(3, 7)))
        relief *= sample_log_uniform(rng, 0.004, 0.1)
        disparity = self._disparity + tilt + ground_plane.clip(0) + relief
        motion = self._pan + self._heading * disparity[..., None]
        if depth and rng.random() < 0.3:
            speed = sample_log_uniform(rng, 0.5, 8)
            deformation = np.stack(
                [generate_smooth_noise(rng, self._grid_shape, 5) for _ in range(2)], axis=-1
            )
            motion = (
                motion
                + self._generate_affine_flow(speed)
                + deformation * speed * rng.uniform(0, 0.2)
            )
        return np.asarray(cv2.resize(motion.astype(np.float32), self._shape[::-1]))

    def _generate_affine_flow(self, speed: float) -> Image:
        shift, strain = self._rng.normal(0, speed, 2), self._rng.normal(0, speed / 4, (2, 2))
        return np.asarray(shift + self._positions @ strain)


def _degrade_frames(rng: Generator, frames: Image) -> Image:
    """Return uint8 frames with lens blur, flicker, grain and, at random, JPEG compression."""
    shape, blur_sigma = frames.shape[1:], sample_log_uniform(rng, 0.25, 1)
    grain, grain_sigma = sample_log_uniform(rng, 0.2, 5), rng.uniform(0.2, 0.8)
    flicker, quality = sample_log_uniform(rng, 0.001, 0.08), int(rng.uniform(45, 160))
    degraded = []
    for frame in frames:
        gain = 1 + flicker * (rng.normal() + 0.5 * generate_smooth_noise(rng, shape, 3))
        noise = cv2.GaussianBlur(rng.standard_normal(shape, np.float32), (3, 3), grain_sigma)
        exposed = cv2.GaussianBlur(frame, (0, 0), blur_sigma) * gain + grain * noise
        quantized = np.rint(exposed).clip(0, 255).astype(np.uint8)
        if quality < 100:
            jpeg = cv2.imencode(".jpg", quantized, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
            quantized = cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE)
        degraded.append(quantized)
    return np.array(degraded)
