"""Procedural textures and masks for the training scenes. No photograph is used."""

import cv2
import numpy as np
from numpy.random import Generator

from cleanplate.onnx_models.arrays import Image

TEXTURE_SIDE_PIXELS = 448


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    """Return a number between `low` and `high` whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def generate_smooth_noise(rng: Generator, shape: tuple[int, int], knot_count: int) -> Image:
    """Return noise of about unit variance, interpolated from `knot_count` knots on each axis."""
    knots = rng.standard_normal((knot_count, knot_count), np.float32)
    return cv2.resize(knots, shape[::-1], interpolation=cv2.INTER_CUBIC)


def generate_texture(rng: Generator) -> Image:
    """Return a square of dead leaves and fractal noise, with mean 0 and variance 1."""
    leaves = np.full((TEXTURE_SIDE_PIXELS, TEXTURE_SIDE_PIXELS), 128, np.uint8)
    count, min_radius = int(sample_log_uniform(rng, 30, 12000)), sample_log_uniform(rng, 1, 8)
    dominant_angle, rectangle_probability = rng.uniform(0, 180), rng.random() ** 2
    for radius in np.sort(min_radius / rng.uniform(0.0005, 1, count) ** 0.6)[::-1].clip(0, 150):
        centre, grey_value = rng.uniform(0, TEXTURE_SIDE_PIXELS, 2), int(rng.normal(128, 50))
        angle = (
            dominant_angle + 90 * rng.integers(2)
            if rng.random() < rectangle_probability
            else rng.uniform(0, 180)
        )
        sides = radius * 2, radius * 2 * sample_log_uniform(rng, 0.1, 1)
        if rng.random() < rectangle_probability:
            corners = cv2.boxPoints((centre.tolist(), (3 * sides[0], sides[1]), angle))
            cv2.fillConvexPoly(leaves, corners.astype(np.int32), (grey_value,), cv2.LINE_AA)
        else:
            cv2.ellipse(leaves, (centre.tolist(), sides, angle), (grey_value,), -1, cv2.LINE_AA)
    slope = rng.uniform(-0.6, 0.4)
    octaves = [
        generate_smooth_noise(
            rng, (TEXTURE_SIDE_PIXELS, TEXTURE_SIDE_PIXELS), TEXTURE_SIDE_PIXELS >> k
        )
        * (TEXTURE_SIDE_PIXELS >> k) ** slope
        for k in range(8)
    ]
    noise = np.sum(octaves, axis=0)
    noise_gain = np.exp(
        rng.uniform(0, 1)
        * generate_smooth_noise(rng, (TEXTURE_SIDE_PIXELS, TEXTURE_SIDE_PIXELS), 6)
    ).clip(0, 2.5)
    image: Image = (leaves - np.float32(128)) / 50 * rng.uniform(0.1, 1)
    image += noise / noise.std() * noise_gain * sample_log_uniform(rng, 0.05, 1)
    if rng.random() < 0.12:  # periodic patterns make matching ambiguous
        tile = image[: rng.integers(8, 60), : rng.integers(8, 60)]
        image = (
            0.3 * image
            + np.tile(tile, (TEXTURE_SIDE_PIXELS // 8, TEXTURE_SIDE_PIXELS // 8))[
                :TEXTURE_SIDE_PIXELS, :TEXTURE_SIDE_PIXELS
            ]
        )
    image = cv2.GaussianBlur(image.astype(np.float32), (0, 0), rng.uniform(0.4, 0.8))
    return np.asarray((image - image.mean()) / image.std())


def generate_layer_mask(rng: Generator, shape: tuple[int, int]) -> Image:
    """Return the uint8 mask, 0 to 255, of a figure, posts, foliage or a skyline."""
    selector, (height, width) = rng.random(), shape
    if selector < 0.4:
        return generate_figure_mask(rng, shape, sample_log_uniform(rng, 12, 70))
    if selector < 0.58:
        return generate_line_mask(rng, shape, sample_log_uniform(rng, 2, 30))
    if selector < 0.68:
        foliage = generate_smooth_noise(rng, shape, 4) + rng.uniform(
            0, 0.6
        ) * generate_smooth_noise(rng, shape, 24)
        return np.asarray((foliage > rng.uniform(0.2, 1)) * np.uint8(255))
    angle = rng.normal(0, 0.2) + np.pi / 2 * rng.choice([0, 1, 1, 1, 2, 3])
    rows, columns = np.ogrid[:height, :width]
    signed_distance = np.cos(angle) * (columns - width / 2) + np.sin(angle) * (rows - height / 2)
    edge_noise = (
        generate_smooth_noise(rng, shape, 5) + 0.3 * generate_smooth_noise(rng, shape, 20)
    ) * rng.uniform(-6, 12)
    return np.asarray((signed_distance + edge_noise > rng.normal(10, 0.2 * height)) * np.uint8(255))


def generate_figure_mask(rng: Generator, shape: tuple[int, int], size: float) -> Image:
    """Return the uint8 mask of a rectangle or a body with limbs, about `size` pixels wide."""
    mask, centre = np.zeros(shape, np.uint8), rng.uniform(0.15, 0.85, 2) * shape[::-1]
    sides = (size * rng.uniform(0.7, 2.2, 2)).tolist()
    if rng.random() < 0.3:
        corners = cv2.boxPoints((centre.tolist(), sides, rng.normal(0, 10)))
        return cv2.fillConvexPoly(mask, corners.astype(np.int32), (255,), cv2.LINE_AA)
    cv2.ellipse(mask, (centre.tolist(), sides, rng.uniform(0, 180)), (255,), -1, cv2.LINE_AA)
    for _ in range(rng.integers(5)):
        joints = centre + np.cumsum(rng.normal(0, 0.6 * size, (3, 2)) * [[0.3], [1], [1]], 0)
        thickness = max(1, int(size * rng.uniform(0.08, 0.5)))
        cv2.polylines(mask, [joints.astype(np.int32)], False, (255,), thickness, cv2.LINE_AA)
    return mask


def generate_line_mask(rng: Generator, shape: tuple[int, int], thickness: float) -> Image:
    """Return the uint8 mask of one to three straight lines, `thickness` pixels wide."""
    mask, angle = np.zeros(shape, np.uint8), np.pi / 2 * rng.choice([0, 1, 1])
    for _ in range(rng.integers(1, 4)):
        centre, line_angle = rng.uniform(0.1, 0.9, 2) * shape[::-1], rng.normal(angle, 0.3)
        direction = np.array([np.cos(line_angle), np.sin(line_angle)]) * sum(shape)
        ends = np.array([centre - direction, centre + direction], np.int32)
        cv2.polylines(mask, [ends], False, (255,), round(thickness), cv2.LINE_AA)
    return mask
