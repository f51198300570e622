"""The screen stage: find what is fixed to the screen, such as letterbox bars, captions and logos.

It is excluded from motion and sources, so it cannot spread into the scene. Under a hole it is
restored from the same position in other frames.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import accumulate

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.grid import dilate_mask, select_components
from cleanplate.engine.image.window import crop_or_pad
from cleanplate.engine.motion.warp import Homography, create_canvas_matrix
from cleanplate.engine.remove.grey import GreyFrames
from cleanplate.engine.remove.hole_masks import MaskSequence
from cleanplate.engine.remove.working_space import WorkingSpace


@dataclass(frozen=True)
class ScreenParameters:
    """Lengths are in working pixels, and differences tone-mapped."""

    # Frames between probes, probes in a window, and frames between windows. A short window finds
    # a brief caption; a long one sees behind a hole.
    windows: tuple[tuple[int, int, int], ...] = (4, 4, 4), (8, 6, 16)
    min_probes: int = 3  # that show a pixel
    max_variation: float = 6.0  # of a fixed pixel
    min_contrast: float = 24.0  # of its edge in every probe, and against the camera's prediction
    min_travel: float = 3.0  # of the camera in a window
    min_edge_pixels: int = 24  # of one item
    item_radius: int = 8  # from its edges
    max_area_fraction: float = 0.2  # beyond it, the camera's estimate is what is wrong
    min_bar_step: float = 12.0  # from a bar to the picture...
    min_bar_step_fraction: float = 0.6  # ...along this much of its edge


PARAMETERS = ScreenParameters()
GRAPHIC, BAR = 128, 255  # the values of a screen mask


def detect_screen_content(grey: GreyFrames, homographies: Mapping[int, Homography]) -> MaskSequence:
    """Return a mask for each frame that is GRAPHIC or BAR where the screen has fixed content."""
    space, frames, result = grey.space, grey.space.frames, MaskSequence()
    read_probe = lru_cache(8)(grey.images.__getitem__)
    to_canvas, padded = create_canvas_matrix(0, 0, space.scale), space.canvas_grid.window
    for stride, probe_count, hop in PARAMETERS.windows:
        stride = min(stride, max(1, (len(frames) - 1) // (probe_count - 1)))
        length = stride * (probe_count - 1) + 1
        for start in sorted({*frames[: max(0, len(frames) - length) : hop], *frames[-length:][:1]}):
            window = range(start, min(start + length, frames.stop))
            probes = [read_probe(frame) for frame in window[::stride]]
            if len(probes) < PARAMETERS.min_probes:
                continue
            steps = [homographies[frame] for frame in window[:-1]]
            totals = list(accumulate(steps, lambda total, step: step @ total, initial=to_canvas))
            cameras = np.linalg.solve(to_canvas, np.array(totals[::stride]))
            if (mask := _detect_in_window(probes, cameras)).any():
                mask = cv2.resize(mask, padded[2:], interpolation=cv2.INTER_NEAREST)
                mask = crop_or_pad(mask, padded, space.canvas)
                for frame in window:
                    union = np.maximum(mask, result.read_mask(frame, space.canvas))
                    result.write_mask(frame, union, space.canvas)
    return result


def exclude_screen_content(space: WorkingSpace, screen: MaskSequence) -> WorkingSpace:
    """Return `space` with `screen`, and its soft edge, added to the `avoid` mask."""
    avoid = MaskSequence(space.masks.avoid)
    for frame in space.frames:
        if not (window := screen.get_window(frame)).is_empty:
            window = window.expand_window(space.scale + 1) & space.canvas
            mask = dilate_mask(screen.read_mask(frame, window), space.scale + 1)
            avoid.add_mask(frame, mask > 0, window)
    return replace(space, masks=replace(space.masks, avoid=avoid))


def _detect_in_window(probes: list[Image], cameras: Homography) -> Mask:
    """Return the screen mask of `probes`. `cameras` map the first of them to each."""
    mask = np.zeros(probes[0].shape, np.uint8)
    if (graphics := _detect_graphics(probes, cameras)) is not None:
        mask[graphics] = GRAPHIC
    for view, images in (mask, probes), (mask.T, [probe.T for probe in probes]):
        first, last = _measure_bar(images), _measure_bar([image[::-1] for image in images])
        if first and last:
            view[:first] = view[-last:] = BAR
    return mask


def _measure_bar(probes: list[Image]) -> int:
    """Return the number of leading rows that are one flat, dark bar in all `probes`, or 0."""
    low, high, height = np.inf, -np.inf, len(probes[0])
    for index in range(height // 3):
        rows = np.stack([probe[index] for probe in probes])
        if not len(values := rows[np.isfinite(rows)]):
            continue
        if max(high, values.max()) - min(low, values.min()) > PARAMETERS.max_variation:
            picture = np.stack([probe[min(index + 2, height - 1)] for probe in probes])
            is_step = picture[np.isfinite(picture)] > high + PARAMETERS.min_bar_step
            has_edge = is_step.sum() > PARAMETERS.min_bar_step_fraction * len(is_step)
            return index if np.isfinite(high) and has_edge else 0
        low, high = min(low, values.min()), max(high, values.max())
    return 0


def _detect_graphics(probes: list[Image], cameras: Homography) -> Mask | None:
    """Return the constant pixels near edges that stay in place while the camera moves, if any."""
    height, width = probes[0].shape
    centre = np.array([[[width / 2, height / 2]]])
    if np.abs(cv2.perspectiveTransform(centre, cameras[-1]) - centre).max() < PARAMETERS.min_travel:
        return None
    values: Image = reduce(np.fmax, probes)
    constant: Mask = values - reduce(np.fmin, probes) < PARAMETERS.max_variation
    kernel, edges = np.ones((3, 3), np.uint8), constant.copy()
    visible_counts = np.zeros((height, width), np.uint8)
    for probe in probes:
        edges &= ~(cv2.morphologyEx(probe, cv2.MORPH_GRADIENT, kernel) < PARAMETERS.min_contrast)
        visible_counts += np.isfinite(probe)
    constant &= visible_counts >= PARAMETERS.min_probes
    edges &= constant
    if np.count_nonzero(edges) < PARAMETERS.min_edge_pixels:
        return None
    seeds, points = np.zeros_like(edges), cv2.findNonZero(edges.view(np.uint8)).astype(np.float32)
    for probe, camera in zip(probes[1:], cameras[1:], strict=True):
        x, y = np.rint(cv2.perspectiveTransform(points.reshape(1, -1, 2), camera)[0]).astype(int).T
        predicted: Image = probe[y.clip(0, height - 1), x.clip(0, width - 1)]
        seeds[edges] |= np.abs(predicted - values[edges]) > PARAMETERS.min_contrast
    seeds &= cv2.blur(seeds.astype(np.float32), (7, 7)) > 0.15
    seeds &= select_components(dilate_mask(seeds, 3), seeds, PARAMETERS.min_edge_pixels)
    if not seeds.any():
        return None
    outlines: Mask = edges & select_components(constant, seeds)
    graphics = select_components(constant & dilate_mask(outlines, PARAMETERS.item_radius), seeds)
    return graphics if graphics.mean() <= PARAMETERS.max_area_fraction else None
