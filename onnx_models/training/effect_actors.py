"""The moving figures of an EffectNet training scene, and the light that each one stands in."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from cleanplate.onnx_models.training.effect_backgrounds import SHAPE, Image
from cleanplate.onnx_models.training.effect_figures import Array, Figure, create_figure
from cleanplate.onnx_models.training.textures import sample_log_uniform

HEIGHT, WIDTH = SHAPE


@dataclass(frozen=True, eq=False)
class Sun:
    """A distant light. Lengths are multiples of an actor's size."""

    ray: Array  # (x, -1, z)
    opacity: float  # the fraction of linear light that a shadow blocks
    penumbra: float  # the blur of the shadow of an actor's top
    drop: Array | None  # if set, the shadow is the silhouette shifted by this, as on a backdrop


@dataclass(frozen=True, eq=False)
class Actor:
    """A figure on a path. Distances are in pixels and times in frames."""

    figure: Figure
    size: float
    foot: Array  # (x, y) of the ground under it at time 0
    velocity: Array  # in the image
    altitude: float
    cadence: float  # radians a frame
    phase: float
    growth: float  # of the logarithm of its size
    is_missed: NDArray[np.bool_]  # for each part: the tracker leaves it out
    rope_ends: Array  # (count, 2): the far end of each rope, relative to the figure's centre
    rope_colour: Array  # RGB and alpha, 0 to 255
    sun: Sun


class Pose(NamedTuple):
    """An actor at one time."""

    actor: Actor
    points: Array  # (count, 3)
    origin: Array  # the image position of the points' origin


class Sprite(NamedTuple):
    """An actor as the camera sees it. All arrays are float32 and have the scene's shape."""

    colour: Image  # not premultiplied
    alpha: Image
    tracked: Image  # the part of `alpha` that a tracker would give


def create_sun(rng: Generator, is_shining: bool) -> Sun:
    """Return a random light, which casts no shadow unless `is_shining`."""
    azimuth, length = rng.uniform(0, 2 * np.pi), sample_log_uniform(rng, 0.25, 4)
    if rng.random() < 0.35:  # a low sun from the side casts a long, thin shadow
        azimuth = rng.normal(0, 0.3) + np.pi * rng.integers(2)
        length = sample_log_uniform(rng, 0.8, 7)
    return Sun(
        np.array([length * np.cos(azimuth), -1, length * np.sin(azimuth)]),
        rng.uniform(0.25, 0.97) * is_shining,
        sample_log_uniform(rng, 0.005, 0.1),
        rng.normal(0.1, 0.35, 2) if rng.random() < 0.12 else None,
    )


def create_actors(rng: Generator, sun: Sun, sine: float, speed_gain: float) -> list[Actor]:
    """Return one to four actors. `sine` is that of the camera's elevation.

    Some keep pace with the first, or cast a shadow across its feet, so that only the shape and the
    origin of a shadow say whose it is.
    """
    size, is_flat = sample_log_uniform(rng, 24, 80), rng.random() < 0.25
    row = min(rng.uniform(0.7 * size + 14, HEIGHT), 8 + rng.uniform(0.9, 2.2) * max(size, 42))
    foot = np.array([WIDTH * rng.beta(1.5, 1.5), row])

    def sample_velocity() -> Array:
        speed = speed_gain * size * sample_log_uniform(rng, 0.007, 0.2) * (rng.random() > 0.07)
        heading = rng.normal(0, 0.5) + np.pi * rng.integers(2)
        return np.asarray(speed * np.array([np.cos(heading), sine * np.sin(heading)]))

    actors = [_create_actor(rng, size, foot, sample_velocity(), sun, is_flat)]
    for _ in range(rng.choice(4, p=[0.1, 0.4, 0.35, 0.15])):
        other_size = size * rng.uniform(0.6, 1.5) * (1 if rng.random() < 0.9 else 0.2)
        other_sun = sun if rng.random() < 0.75 else create_sun(rng, rng.random() < 0.8)
        side = rng.choice([-1, 1]) * rng.uniform(0.4, 3.5)
        offset = size * np.array([side, rng.normal(-0.05, 0.35)])
        if rng.random() < 0.35:
            reach = other_size * other_sun.ray[[0, 2]] * [1, sine]
            offset = -reach * rng.uniform(0.4, 1.3) + size * rng.normal(0, 0.12, 2)
        velocity = sample_velocity()
        if rng.random() < 0.35:
            velocity = actors[0].velocity + 0.15 * velocity
        actors.append(_create_actor(rng, other_size, foot + offset, velocity, other_sun, is_flat))
    return actors


def _create_actor(
    rng: Generator, size: float, foot: Array, velocity: Array, sun: Sun, is_flat: bool
) -> Actor:
    figure = create_figure(rng, size, is_flat)
    is_missed = rng.random(len(figure.parts)) < 0.15
    is_missed[-2:] |= rng.random() < 0.6
    is_missed &= rng.random() < 0.45
    angles = rng.normal(0, 0.6) + rng.normal(0, 0.1, rng.integers(1, 4) * (rng.random() < 0.15))
    return Actor(
        figure,
        size,
        foot,
        velocity,
        size * rng.uniform(0, 0.7) * (rng.random() < 0.15),
        rng.uniform(0.05, 0.4) * (velocity.any() or rng.random() < 0.5),
        rng.uniform(0, 13),
        rng.normal(0, 0.004),
        is_missed,
        size * rng.uniform(1, 4) * np.c_[np.sin(angles), -np.cos(angles)],
        np.r_[np.full(3, rng.uniform(10, 250)), rng.uniform(70, 250)],
        sun,
    )


def compute_pose(actor: Actor, time: float) -> Pose:
    """Return the actor's points and position at `time`."""
    phase = actor.phase + actor.cadence * time
    points = actor.figure.compute_pose(phase) * np.exp(actor.growth * time)
    points[:, 1] += actor.altitude * (1 + 0.6 * np.sin(phase / 2))
    return Pose(actor, points, actor.foot + actor.velocity * time)


def draw_sprite(pose: Pose, projection: Array, shutter: float) -> Sprite:
    """Draw an actor with the `projection` (3, 2), blurred by its motion in `shutter` frames."""
    actor, positions = pose.actor, pose.points @ projection + pose.origin
    layer = np.zeros((*SHAPE, 4), np.uint8)
    centre = positions.mean(axis=0)
    for index, end in enumerate(actor.rope_ends):
        start = centre + np.array([0.1 * index * actor.size, 0])
        anchor = start + end - 0.5 * (pose.origin - actor.foot)
        alpha = actor.rope_colour[3]
        value = [*(actor.rope_colour[:3] * alpha / 255), alpha]
        cv2.polylines(layer, [np.array([start, anchor], np.int32)], False, value, 1, cv2.LINE_AA)
    actor.figure.draw_parts(layer, positions, np.c_[actor.figure.colours, 255 - actor.is_missed])
    tracked: Image = (layer[..., 3] == 255).astype(np.float32)
    blurred: Image = layer.astype(np.float32)
    if (width := 1 + 2 * int(abs(actor.velocity[0]) * shutter / 2)) > 1:
        tracked, blurred = cv2.blur(tracked, (width, 1)), cv2.blur(blurred, (width, 1))
    coverage = blurred[..., 3] / 255
    colour = cv2.cvtColor(blurred, cv2.COLOR_RGBA2RGB) / cv2.merge([coverage + 1e-4] * 3)
    return Sprite(colour, coverage, tracked)
