"""Tell an object's shadow from others by its direction and length, on which the frames agree.

EffectNet finds the shadows of moving things more reliably than it finds their owners. One light
casts an object's shadow the same way on every frame, into a corridor that starts at its foot.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.window import Window
from cleanplate.onnx_models.effects.inputs import measure_object_size

Histogram = NDArray[Any]  # one value for each angle
Profile = NDArray[Any]  # (2, distances): shadow, and something that stands there


@dataclass(frozen=True)
class AttributionParameters:
    """Lengths are multiples of the object's size."""

    angle_count: int = 120
    distance_count: int = 48
    distance_step: float = 0.1
    max_size_ratio: float = 2.5  # to the square root of its area, so that ropes do not count
    foot_fraction: float = 0.15  # of the object's height, at its bottom: where its shadow starts
    contact_radius: float = 0.25  # a shadow this near has no direction
    min_votes: float = 5e-5  # the mean vote for the best direction
    min_half_width: float = 0.1  # of the corridor,
    divergence: float = 0.04  # and its growth with distance
    profile_quantile: float = 0.25  # over frames: a gap on this many of them ends the shadow
    min_occupancy: float = 0.4  # as a fraction of the highest along the corridor
    min_length_steps: int = 5
    figure_height: float = 0.6  # of the column in which another moving figure is sought,
    min_figure_fraction: float = 0.6  # the part of it that differs from other frames,
    figure_steps: int = 5  # and its distance from the shadow's end
    length_margin: float = 0.2
    corridor_odds: float = 8  # the factor on the odds that a shadow in the corridor is its own,
    distant_odds: float = 0.15  # on those of one past its end,
    other_odds: float = 0.5  # and of any other


PARAMETERS = AttributionParameters()


class Corridor(NamedTuple):
    """The cells of one frame that lie in the shadow's direction."""

    mask: Mask
    distance: Image  # of each cell along it
    cell_side: float


class _FootOffsets(NamedTuple):
    """Each cell's offset from the object's foot. Lengths are multiples of the object's size."""

    x: Image
    y: Image
    object_width: float
    cell_side: float


def collect_votes(shadow: Image, is_object: Mask) -> Histogram:
    """Return the area of `shadow` (rows, columns) in each direction, the nearer weighing more."""
    x, y, _, cell_side = _compute_offsets(is_object)
    radii, angles = cv2.cartToPolar(x, y)
    count = PARAMETERS.angle_count
    bins: NDArray[Any] = np.rint(angles * (count / (2 * np.pi))).astype(int) % count
    weights: Image = (
        shadow * (radii > PARAMETERS.contact_radius) * cell_side**2 / (0.5 + radii) ** 2
    )
    votes = np.bincount(bins.ravel(), weights.ravel(), count)
    return np.asarray(votes + (np.roll(votes, 1) + np.roll(votes, -1)) / 2)


def find_corridor(votes: Sequence[Histogram], is_object: Mask) -> Corridor:
    """Return the corridor that the `votes` of nearby frames choose. It is empty if they are few."""
    mean: Histogram = np.mean(votes, axis=0)
    angle = 2 * np.pi * int(mean.argmax()) / PARAMETERS.angle_count
    x, y, width, cell_side = _compute_offsets(is_object)
    cosine, sine = float(np.cos(angle)), float(np.sin(angle))
    along, across = x * cosine + y * sine, np.abs(y * cosine - x * sine)
    half_width = PARAMETERS.min_half_width + abs(sine) * width / 2 + PARAMETERS.divergence * along
    return Corridor(
        (along > 0) & (across < half_width) & (mean.max() > PARAMETERS.min_votes), along, cell_side
    )


def measure_profile(corridor: Corridor, shadow: Image, is_changed: Mask) -> Profile:
    """Return the maxima across `corridor` of `shadow`, and of the changed fraction above it."""
    height = max(round(PARAMETERS.figure_height / corridor.cell_side), 1)
    above = cv2.blur(is_changed.astype(np.float32), (1, height), anchor=(0, height - 1))
    profile = np.zeros((2, PARAMETERS.distance_count), np.float32)
    bins = _compute_bins(corridor.distance[corridor.mask])
    for maxima, values in zip(profile, (shadow, above), strict=True):
        np.maximum.at(maxima, bins, values[corridor.mask])
    return profile


def attribute_shadow(
    own: Image, foreign: Image, moving: Image, corridor: Corridor, profiles: Sequence[Profile]
) -> tuple[Image, Mask]:
    """Return the probability of the object's shadow, and the cells in which that can be followed.

    `own` and `foreign` are EffectNet's probabilities. `moving` is any evidence of a moving shadow,
    and `profiles` are the measurements of that on nearby frames.
    """
    quantiles: Profile = np.quantile(profiles, PARAMETERS.profile_quantile, axis=0)
    occupancy, figures = quantiles[0], quantiles[1]
    is_occupied = occupancy > PARAMETERS.min_occupancy * occupancy.max()
    start = max(int(is_occupied.argmax()), PARAMETERS.min_length_steps)
    end = start + int(np.append(is_occupied[start:], False).argmin())
    is_reached = corridor.distance < end * PARAMETERS.distance_step + PARAMETERS.length_margin
    reach = corridor.mask & is_reached
    factor = np.where(corridor.mask, PARAMETERS.corridor_odds, PARAMETERS.other_odds)
    odds: Image = own * np.where(is_reached | ~corridor.mask.any(), factor, PARAMETERS.distant_odds)
    shadow: Image = np.minimum(own + foreign, 1) * odds / (odds + foreign + 1e-4)
    # If this light shone from the object, a figure at the far end would lengthen the shadow.
    at_end = figures[max(end - PARAMETERS.figure_steps, start) : end + PARAMETERS.figure_steps]
    if end > start and (at_end > PARAMETERS.min_figure_fraction).any():
        return shadow * ~corridor.mask, np.zeros_like(reach)
    bins = _compute_bins(corridor.distance[reach])
    shadow[reach] = np.maximum(shadow[reach], occupancy[bins] * moving[reach])
    return shadow, reach


def _compute_bins(distances: Image) -> NDArray[np.intp]:
    steps: Image = distances / PARAMETERS.distance_step
    return steps.astype(np.intp).clip(0, PARAMETERS.distance_count - 1)


def _compute_offsets(is_object: Mask) -> _FootOffsets:
    box = Window.from_mask(is_object)
    size, bottom = measure_object_size(box.width, box.height), box.y + box.height
    size = min(size, PARAMETERS.max_size_ratio * float(is_object.sum()) ** 0.5)
    feet = is_object[bottom - 1 - int(PARAMETERS.foot_fraction * box.height) : bottom]
    grid: Image = np.indices(is_object.shape, np.float32)
    x, y = grid[1] - float(np.nonzero(feet)[1].mean()), grid[0] - bottom + 1
    return _FootOffsets(x / size, y / size, box.width / size, 1 / size)
