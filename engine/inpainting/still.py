"""Inpaint the holes of one frame with large regions of that frame and of others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

import cv2
import numpy as np

from cleanplate.cl_kernels.device import Device
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.grid import compute_distance_map
from cleanplate.engine.image.tone import ToneCurve
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.inpainting.alignment import align_candidates, differentiate_sources
from cleanplate.engine.inpainting.bending import bend_regions
from cleanplate.engine.inpainting.candidates import Guide
from cleanplate.engine.inpainting.compositing import Composite
from cleanplate.engine.inpainting.descriptors import (
    compute_descriptors,
    compute_luma,
    convert_to_rgb,
    reduce_image,
)
from cleanplate.engine.inpainting.shift_map import (
    ShiftMap,
    compute_search_radius,
    measure_depth,
    select_scale,
    solve_shift_map,
)
from cleanplate.engine.inpainting.volume import compute_padded_window
from cleanplate.engine.poisson import CONSTRAINT_WEIGHT, interpolate_field

# Returns an estimate of an image, given it as tone-mapped RGB, the bool mask of its unknown pixels,
# and the hole's window.
PredictImage = Callable[[Image, Mask, Window], Image]


@dataclass(frozen=True)
class StillParameters:
    """The division of the holes, and the blending of their regions."""

    min_depth_pixels: float = 1.5  # a thinner hole is interpolated
    min_gap_pixels: int = 8  # holes that are closer are solved together
    max_hole_count: int = 6  # above this, the gap is widened
    max_pass_count: int = 4  # what has no source in one pass may be copied from that pass's fill
    other_frame_penalty: float = 0.15  # relative
    feather_voxels: float = 0.5
    estimate_sigma_voxels: float = 6  # broader colour follows the consensus of the candidates


PARAMETERS = StillParameters()


class SourceFrame(NamedTuple):
    """An image from which regions are copied."""

    channel_groups: Image  # (groups, height, width, 4); colour is first
    allowed: Mask  # bool: the pixels that are finite and may be copied

    def read_window(self, window: Window) -> tuple[Image, Mask]:
        """Return both arrays over `window`, which may extend past them."""
        bounds = Window(0, 0, *self.allowed.shape[::-1])
        groups = [crop_or_pad(group, bounds, window) for group in self.channel_groups]
        return np.stack(groups), crop_or_pad(self.allowed, bounds, window)


@dataclass(frozen=True)
class StillInpainter:
    """`predict_image` guides the choice of sources; none of its pixels is copied."""

    device: Device
    tone: ToneCurve
    hole_side: int  # the square root of a hole's area in voxels, which selects their size
    predict_image: PredictImage | None
    check_cancelled: Callable[[], None]

    def inpaint_image(self, frames: Sequence[SourceFrame], hole: Mask) -> Image:
        """Return the channel groups of `frames[0]`, with the bool `hole` filled from `frames`.

        The frames have one size, and the first must allow some pixel outside `hole`.
        """
        target = SourceFrame(frames[0].channel_groups.copy(), frames[0].allowed & ~hole)
        for _ in range(PARAMETERS.max_pass_count):
            filled = np.zeros_like(hole)
            for part in _split_hole(hole):
                if (depth := measure_depth(part)) < PARAMETERS.min_depth_pixels:
                    continue
                scale = select_scale(part, self.hole_side)
                crop = compute_padded_window(part, compute_search_radius(depth, scale)).slices
                sources = [
                    SourceFrame(groups[:, *crop], np.ascontiguousarray(allowed[crop]))
                    for groups, allowed in (target, *frames[1:])
                ]
                filled[crop] |= self._fill_hole(sources, np.ascontiguousarray(part[crop]), scale)
            hole, target = hole & ~filled, target._replace(allowed=target.allowed | filled)
            if not (hole.any() and filled.any()):
                break
        for part in _split_hole(hole):
            self._interpolate_hole(target, part)
        return target.channel_groups

    def _fill_hole(self, frames: list[SourceFrame], hole: Mask, scale: int) -> Mask:
        """Fill `hole` in `frames[0]`, in place, and return the pixels that found a source."""
        filled, shift_map = np.zeros_like(hole), self._find_regions(frames, hole, scale)
        if shift_map is None:
            return filled
        voxels = compute_padded_window(shift_map.labels >= 0, 2)
        padded = Window(*(scale * length for length in voxels))
        window = padded & Window(0, 0, *hole.shape[::-1])
        groups, known = (
            frames[0].channel_groups[:, *window.slices],
            frames[0].allowed[window.slices],
        )
        composite = Composite(window, len(groups), self.tone)
        for region in shift_map.list_regions(scale, PARAMETERS.feather_voxels):
            self.check_cancelled()
            composite.add_region(region, frames[region.source_index].read_window)
        consensus = self.tone.unmap_values(convert_to_rgb(shift_map.consensus[voxels.slices]))
        consensus[shift_map.labels[voxels.slices] < 0] = np.nan
        estimate = crop_or_pad(cv2.resize(consensus, padded[2:]), padded, window)
        sigma = PARAMETERS.estimate_sigma_voxels * scale
        blended = composite.blend_into(self.device, groups[0], known, estimate, sigma)
        filled[window.slices] = hole[window.slices] & composite.coverage
        np.copyto(groups, blended, where=filled[window.slices][..., None])
        return filled

    def _find_regions(self, frames: list[SourceFrame], hole: Mask, scale: int) -> ShiftMap | None:
        guide, sources, lumas = None, [], []
        voxel_hole = reduce_image(hole, scale) > 0
        for groups, allowed in frames:
            colour = cv2.cvtColor(cv2.copyTo(groups[0], allowed.view(np.uint8)), cv2.COLOR_RGBA2RGB)
            tone_mapped = self.tone.map_values(colour)
            is_source = (reduce_image(allowed, scale) > 0.999).astype(np.float32)
            sources.append(np.dstack([compute_descriptors(tone_mapped, allowed, scale), is_source]))
            lumas.append(compute_luma(tone_mapped))
            if self.predict_image and not guide:
                estimate = self.predict_image(tone_mapped, ~allowed, Window.from_mask(hole))
                descriptors = compute_descriptors(estimate, allowed | hole, scale)
                guide = Guide(descriptors, voxel_hole.astype(np.float32))
        gradients = differentiate_sources(lumas, [frame.allowed for frame in frames], scale)
        penalties = [0, *[PARAMETERS.other_frame_penalty] * len(frames[1:])]
        align = partial(align_candidates, gradients)
        shift_map = solve_shift_map(
            self.device,
            np.stack(sources),
            penalties,
            voxel_hole,
            guide,
            align,
            self.check_cancelled,
        )
        return shift_map and bend_regions(self.device, shift_map, gradients)

    def _interpolate_hole(self, frame: SourceFrame, hole: Mask) -> None:
        """Fill `hole` smoothly, in place, from the nearest pixels that are allowed."""
        crops = (compute_padded_window(hole, 4 << index).slices for index in count())
        crop = next(crop for crop in crops if frame.allowed[crop].any())
        groups, known = frame.channel_groups[:, *crop], frame.allowed[crop]
        weights = np.repeat(CONSTRAINT_WEIGHT * known[None], len(groups), 0)
        smooth = interpolate_field(self.device, np.where(known[..., None], groups, 0), weights, 3)
        np.copyto(groups, smooth, where=hole[crop][..., None])


def _split_hole(hole: Mask) -> list[Mask]:
    """Return the groups of nearby components of `hole`, each as a mask of the same shape."""
    if not hole.any():
        return []
    crop, gap = Window.from_mask(hole).slices, PARAMETERS.min_gap_pixels
    distance = compute_distance_map(hole[crop])
    while True:
        label_count, labels = cv2.connectedComponents((distance <= gap / 2).view(np.uint8))
        if label_count <= PARAMETERS.max_hole_count + 1:
            break
        gap *= 2
    parts = [np.zeros_like(hole) for _ in range(1, label_count)]
    for label, part in enumerate(parts, 1):
        part[crop] = hole[crop] & (labels == label)
    return parts
