"""Restore the screen-fixed content that a hole covers."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from cleanplate.engine.image.arrays import Mask, convert_to_float
from cleanplate.engine.image.grid import dilate_mask
from cleanplate.engine.remove.hole_masks import MaskSequence
from cleanplate.engine.remove.sampling.consensus import Overlay
from cleanplate.engine.remove.sampling.region import FillRegion
from cleanplate.engine.remove.screen import BAR


@dataclass(frozen=True)
class RestorationParameters:
    """The search for a frame that shows the content."""

    max_distance: int = 40  # frames


PARAMETERS = RestorationParameters()


def restore_screen_content(
    region: FillRegion, screen: MaskSequence, allowed_frames: Collection[int]
) -> Overlay | None:
    """Return each pixel of `screen` in the hole from the nearest frame that shows it, if any.

    A bar is flat, so what no frame shows of it takes the colour of the rest.
    """
    images, space, window = region.images, region.space, region.window
    labels = screen.read_mask(region.frame, window)
    missing: Mask = (labels > 0) & region.hole
    if not missing.any():
        return None
    order, limit = images.channel_order, PARAMETERS.max_distance
    colour = np.zeros((len(order), *window.shape, 4), np.float32)
    alpha, source_frames, bar_colour = np.zeros(window.shape, np.float32), [], None
    for distance in sorted(range(-limit, limit + 1), key=abs):
        frame = region.frame + distance
        if distance and not (frame in space.frames and frame in allowed_frames):
            continue
        hidden = dilate_mask(space.masks.hole.read_mask(frame, window), images.margin) > 0
        shown: Mask = (screen.read_mask(frame, window) == labels) & (labels > 0) & ~hidden
        if distance and not (shown & missing).any():
            continue
        plate = convert_to_float(space.plate.read_window(frame, window))
        shown &= np.isfinite(plate).all(axis=2)
        if bar_colour is None and (bar := shown & (labels == BAR)).any():
            bar_colour = np.median(plate[bar], axis=0)[order]
        if (shown := shown & missing).any():
            colour[:, shown], alpha[shown] = np.moveaxis(plate[shown][:, order], 1, 0), 1
            source_frames.append(frame)
        if not (missing := missing & ~shown).any():
            break
    if bar_colour is not None:
        missing &= labels == BAR
        colour[:, missing], alpha[missing] = bar_colour[:, None], 1
    return Overlay(colour, alpha, np.ones_like(alpha), source_frames)
