"""The wires stage: subtract wires from a keep matte that was drawn across them.

A thin part of the matte that lies on a kept object is in front of it if the plate has a line there
that the adjacent part of the object does not have.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Mask, convert_to_float
from cleanplate.engine.image.grid import compute_distance_map, dilate_mask
from cleanplate.engine.image.window import Window
from cleanplate.engine.remove.hole_masks import HoleMasks, MaskSequence
from cleanplate.engine.remove.working_space import WorkingSpace


@dataclass(frozen=True)
class WireParameters:
    """Lengths are in working pixels, and contrasts in tone-mapped values."""

    max_half_width: int = 8  # of a wire's matte
    min_length: int = 8
    contrast_factor: float = 1.5  # a wire's contrast exceeds this times the object's...
    contrast_offset: int = 4  # ...plus this


PARAMETERS = WireParameters()


def subtract_wires(space: WorkingSpace, context: ExecutionContext) -> HoleMasks:
    """Return `space.masks` with the wires that pass in front of kept objects out of `keep`."""
    masks, keep = space.masks, MaskSequence(space.masks.keep)

    def process_frame(frame: int) -> None:
        overlap = masks.matte.get_window(frame) & masks.keep.get_window(frame)
        if overlap.is_empty:
            return
        window = overlap.expand_window(4 * PARAMETERS.max_half_width * space.scale) & space.canvas
        wires = _detect_wires(space, frame, window)
        if wires.any():
            bounds = masks.keep.get_window(frame) | window
            mask = masks.keep.read_mask(frame, bounds) > 0
            mask[window.get_slices_in(bounds)] &= ~wires
            keep.write_mask(frame, mask, bounds)

    context.run_parallel("Finding wires", process_frame, space.hole_frames)
    return replace(masks, keep=keep)


def _detect_wires(space: WorkingSpace, frame: int, window: Window) -> Mask:
    """Return the pixels (bool) of `window` where a wire is in front of a kept object."""
    max_radius = PARAMETERS.max_half_width * space.scale
    min_length = PARAMETERS.min_length * space.scale
    matte, keep = (x.read_mask(frame, window) > 0 for x in (space.masks.matte, space.masks.keep))
    depth, wires = compute_distance_map(~matte), np.zeros_like(keep)
    # A loose matte only overlaps the object's edge; a wire's medial axis lies on the object.
    axis = matte & keep & (depth >= dilate_mask(depth, max_radius) - 0.5) & (depth <= max_radius)
    axis &= ~dilate_mask(matte & ~keep, space.scale)
    if axis.sum() < min_length:
        return wires
    radius = int(np.ceil(np.median(depth[axis])))
    colour = convert_to_float(space.plate.read_window(frame, window))[..., : space.colour_count]
    tone_mapped = np.nan_to_num(space.tone.map_values(colour)).clip(0, 255).astype(np.uint8)
    contrast = cv2.absdiff(tone_mapped, cv2.medianBlur(tone_mapped, 4 * radius + 1))
    contrast = dilate_mask(np.atleast_3d(contrast).max(axis=-1), radius)
    unmasked = keep & ~dilate_mask(matte, radius + space.scale)

    count, labels = cv2.connectedComponents((matte & keep).view(np.uint8))
    for component in (labels == label for label in range(1, count)):
        on_axis = contrast[component & axis]
        adjacent = contrast[dilate_mask(component, 3 * radius) & unmasked]
        if min(len(on_axis), len(adjacent)) < min_length:
            continue
        threshold = PARAMETERS.contrast_factor * np.median(adjacent) + PARAMETERS.contrast_offset
        if np.percentile(on_axis, 25) > threshold:
            wires |= component
    return wires
