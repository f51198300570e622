"""The leftovers stage: recognise a part of the object that the matte misses on most frames.

Such a part is tracked as a moving occluder, so it is not sampled as background. Unlike a bystander,
it must not be continued into the hole either.
"""

from dataclasses import dataclass

import numpy as np

from cleanplate.engine.image.grid import dilate_mask
from cleanplate.engine.remove.results import MotionLayer, Occluders
from cleanplate.engine.remove.working_space import WorkingSpace


@dataclass(frozen=True)
class LeftoverParameters:
    """A leftover is smaller than the hole, and touches it as the hole moves."""

    min_frames: int = 12  # with a hole; in fewer, a bystander may not have passed
    min_attached_fraction: float = 0.7  # of those frames
    max_area_ratio: float = 1.0  # of the occluders to the interior of the hole, which a wire lacks


PARAMETERS = LeftoverParameters()


def drop_leftover_layers(
    space: WorkingSpace, layers: tuple[MotionLayer, ...], occluders: Occluders
) -> tuple[MotionLayer, ...]:
    """Return `layers`, or only the background if the foreground belongs to the removed object."""
    frames = space.hole_frames
    is_fixed = len({space.masks.hole.get_window(frame) for frame in frames}) == 1
    if space.has_keep_matte or is_fixed or len(frames) < PARAMETERS.min_frames:
        return layers

    def is_attached(frame: int) -> bool:
        if not any(frame in layer.coverage for layer in layers[1:]):
            return False
        coverage = space.compute_hole_coverage(frame)
        moving = occluders.moving[frame] > 0.5 if frame in occluders.moving else False
        area = np.count_nonzero(moving & (coverage == 0))
        return bool(area < PARAMETERS.max_area_ratio * (~dilate_mask(coverage < 255, 1)).sum())

    attached_count = sum(map(is_attached, frames))
    return (
        layers[:1] if attached_count >= PARAMETERS.min_attached_fraction * len(frames) else layers
    )
