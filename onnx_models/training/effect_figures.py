"""Animated three-dimensional figures that cast the shadows in EffectNet's training scenes.

Coordinates are x forwards, y up and z sideways. The ground is y = 0.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
SUBPIXEL_BITS = 3


@dataclass(frozen=True)
class Part:
    """The convex hull of `points` (count, 3), widened by `radius`."""

    points: ArrayLike
    radius: float
    swing: ArrayLike = 0.0  # the amplitude of each point's periodic motion
    is_filled: bool = True


@dataclass(frozen=True)
class Figure:
    """The parts of a figure in one array, in pixels."""

    points: Array  # (count, 3)
    swing: Array  # (count, 3)
    parts: list[tuple[slice, float, bool]]  # the points, radius and fill of each
    colours: Array  # (parts, 3), 0 to 255

    def compute_pose(self, phase: float) -> Array:
        """Return the points at a phase of the gait, in radians."""
        points = self.points + self.swing * np.sin(phase)
        points[:, 1] = np.abs(points[:, 1])
        return points

    def draw_parts(
        self, image: NDArray[np.uint8], positions: Array, values: Array, zoom: float = 1
    ) -> None:
        """Draw each part in its row of `values`, with the points at `positions` (count, 2)."""
        fixed = np.rint(positions * 2**SUBPIXEL_BITS).clip(-1e5, 1e5).astype(np.int32)
        for (span, radius, is_filled), value in zip(self.parts, values.tolist(), strict=True):
            outline = fixed[span]
            if is_filled and len(outline) > 2:
                outline = np.asarray(cv2.convexHull(outline), np.int32)
                cv2.fillConvexPoly(image, outline, value, shift=SUBPIXEL_BITS)
            thickness = max(1, round(2 * radius * zoom))
            cv2.polylines(image, [outline], len(outline) > 2, value, thickness, shift=SUBPIXEL_BITS)


def create_figure(rng: Generator, size: float, is_flat: bool) -> Figure:
    """Return a random person, animal, vehicle or prop of about `size` pixels.

    A flat figure is a cut-out that faces the camera.
    """
    generate_parts = GENERATORS[rng.integers(len(GENERATORS))]
    parts = list(generate_parts(rng))
    arrays = [np.asarray(part.points, float) for part in parts]
    swings = [np.broadcast_to(p.swing, a.shape) for p, a in zip(parts, arrays, strict=True)]
    lean = rng.normal(0, 0.12 if rng.random() < 0.8 else 0.8)
    lean *= generate_parts is not _generate_vehicle
    heading = rng.normal(0, 0.4) if rng.random() < 0.5 else rng.uniform(0, 2 * np.pi)
    rotation = cv2.Rodrigues(np.array([0, heading, 0]))[0] @ cv2.Rodrigues(np.r_[0, 0, lean])[0]
    rotation[2] *= not is_flat
    points, swing = np.vstack(arrays) @ rotation.T, np.vstack(swings) @ rotation.T
    radii = np.concatenate([[p.radius] * len(a) for p, a in zip(parts, arrays, strict=True)])
    if generate_parts is not _generate_swimmer:
        points[:, 1] -= (points[:, 1] - radii).min()
    scale = size / max((points[:, 1] + radii).max(), 0.6 * (np.ptp(points[:, 0]) + radii.max()))
    ends = np.cumsum([len(array) for array in arrays])
    spans = [
        (slice(end - len(array), end), part.radius * scale, part.is_filled)
        for end, array, part in zip(ends, arrays, parts, strict=True)
    ]
    palette = 255 * rng.random((4, 1)) ** 1.5 * np.exp(rng.normal(0, 0.35, (4, 3)))
    colours = palette[rng.integers(rng.integers(1, 5), size=len(parts))]
    colours *= rng.uniform(0.7, 1.2, (len(parts), 1))
    return Figure(points * scale, swing * scale, spans, colours.clip(4, 250))


def _generate_limb(rng: Generator, root: Array, end: Array, radius: float) -> Iterator[Part]:
    joint = (root + end) / 2 + rng.normal(0, 0.03, 3)
    swing = np.array([np.sign(root[2]) * rng.uniform(0.03, 0.2), rng.normal(0, 0.02), 0])
    yield Part([root, joint], radius, [0 * swing, swing / 2])
    yield Part([joint, end], 0.7 * radius, [swing / 2, swing])


def _create_wheel(x: float, z: float, radius: float, is_filled: bool) -> Part:
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    rim = np.c_[x + radius * np.cos(angles), radius * (1 + np.sin(angles)), np.full(12, z)]
    return Part(rim, radius * (0.2 if is_filled else 0.07), is_filled=is_filled)


def _create_box(low: ArrayLike, high: ArrayLike, radius: float = 0.02) -> Part:
    return Part(list(product(*np.transpose([low, high]))), radius)


def _generate_person(rng: Generator) -> Iterator[Part]:
    girth, kind = rng.uniform(0.8, 1.4), rng.random()
    hip, shoulder = np.array([0, 0.5, 0]), np.array([rng.normal(0.03, 0.05), 0.78, 0])
    for side in -1, 1:
        foot = np.array([rng.normal(0, 0.08), 0.03, side * rng.uniform(0.03, 0.15)])
        yield from _generate_limb(rng, hip + np.r_[0, 0, side * 0.04], foot, 0.045 * girth)
    yield Part([hip, shoulder], 0.08 * girth)
    yield Part([shoulder + np.r_[0, 0.13, 0], shoulder + np.r_[0, 0.16, 0]], 0.055)
    for side in -1, 1:
        hand = shoulder + np.r_[0, -0.2, side * 0.15] + rng.normal(0, 0.12, 3)
        yield from _generate_limb(rng, shoulder + np.r_[0, 0, side * 0.1], hand, 0.03 * girth)
    if kind < 0.3:  # a stick or a racket
        tip = hand + rng.normal(0, 0.3, 3)
        yield Part([hand, tip], rng.uniform(0.005, 0.02))
        yield Part([tip, tip + 0.2 * (tip - hand)], rng.uniform(0.01, 0.06))
    elif kind < 0.45:  # a bicycle
        yield from (_create_wheel(x, 0, 0.2, False) for x in (-0.33, 0.33))
        yield Part([[-0.33, 0.2, 0], [0.33, 0.2, 0], [0.25, 0.55, 0]], 0.015, is_filled=False)
    elif kind < 0.6:  # a pram
        yield from (_create_wheel(x, z, 0.06, True) for x in (0.35, 0.7) for z in (-0.12, 0.12))
        yield _create_box([0.35, 0.15, -0.1], [0.65, rng.uniform(0.3, 0.6), 0.1])
    elif kind < 0.8:  # a bag or a board
        centre = np.r_[rng.normal(0, 0.12), rng.uniform(0.4, 0.75), 0]
        yield Part(centre + rng.normal(0, 0.1, (2, 3)), rng.uniform(0.04, 0.1))


def _generate_animal(rng: Generator) -> Iterator[Part]:
    height, radius = rng.uniform(0.25, 0.8), rng.uniform(0.12, 0.25)
    length, leg_radius = rng.uniform(0.1, 0.45), radius * rng.uniform(0.08, 0.45)
    for x, z in product((-length, length) if length > 0.18 else (0,), (-0.08, 0.08)):
        yield from _generate_limb(rng, np.r_[x, height, z], np.r_[x, 0.02, z], leg_radius)
    yield Part([[-length, height, 0], [length, height + rng.normal(0, 0.04), 0]], radius)
    head = np.r_[length + rng.uniform(0.2, 0.4), height + rng.uniform(-0.15, 0.45), 0]
    yield Part([np.r_[length, height, 0], head], radius * rng.uniform(0.15, 0.7))
    yield Part([head, head + np.r_[0.12, -0.05, 0]], radius * rng.uniform(0.3, 0.6))
    yield Part([[-length, height, 0], [-length - 0.3, height * rng.random(), 0]], 0.02)


def _generate_vehicle(rng: Generator) -> Iterator[Part]:
    length, width = rng.uniform(0.6, 1.9), rng.uniform(0.12, 0.55)
    wheel, waist = rng.uniform(0.12, 0.28), rng.uniform(0.45, 0.75)
    for x, z in product((-0.7 * length, 0.7 * length), (-width, width)):
        yield _create_wheel(x, z, wheel, True)
    yield _create_box([-length, wheel * rng.uniform(0.7, 1.5), -width], [length, waist, width])
    front, back = length * rng.uniform(0.2, 1, 2)
    yield _create_box([-back, waist, -0.9 * width], [front, 1, 0.9 * width], 0.05)
    yield _create_box([-0.8 * back, waist, width], [0.8 * front, 0.9, width])


def _generate_swimmer(rng: Generator) -> Iterator[Part]:
    length, radius = rng.uniform(0.2, 0.7), rng.uniform(0.08, 0.3)
    yield Part([[-length, 0.7 * radius, 0], [length, 0.6 * radius, 0]], radius)
    top = np.r_[length * rng.uniform(-0.5, 1.2), rng.uniform(0.5, 1.5), 0]
    yield Part([np.r_[top[0], radius, 0], top], rng.uniform(0.03, 0.12))
    yield Part(top + rng.normal(0, rng.uniform(0.06, 0.3), (3, 3)), 0.08)


def _generate_prop(rng: Generator) -> Iterator[Part]:
    centre = np.r_[0, 0.5, 0]
    for _ in range(rng.integers(1, 6)):
        points = centre + rng.normal(0, rng.uniform(0.01, 0.3), (rng.integers(2, 5), 3))
        yield Part(points, rng.uniform(0.02, 0.3), rng.normal(0, 0.02, points.shape))
        centre = points[-1]


GENERATORS: tuple[Callable[[Generator], Iterator[Part]], ...] = (
    *[_generate_person] * 5,
    *[_generate_animal] * 2,
    *[_generate_vehicle] * 2,
    _generate_swimmer,
    _generate_prop,
)
