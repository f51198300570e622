"""The dropouts stage: find the object on frames whose matte is empty or misses a part of it.

Where a matte shrinks abruptly, each part of the adjacent frame's matte is searched for in the
plate. What is found outside the matte stays in its own frame, but is never sampled.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image, Mask, convert_to_float
from cleanplate.engine.image.grid import Grid, dilate_mask
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.remove.hole_masks import HoleMasks, MaskSequence
from cleanplate.engine.remove.results import DIRECTIONS
from cleanplate.engine.remove.working_space import WorkingSpace


@dataclass(frozen=True)
class DropoutParameters:
    """Lengths are in template pixels; errors are mean squares of tone-mapped differences."""

    max_gap_frames: int = 8  # a matte that recovers within this many frames has a gap
    gap_area_ratio: float = 0.92  # to the areas on both sides of a gap
    lost_area_ratio: float = 0.75  # the same, for a gap that a change of pose cannot explain
    collapse_area_ratio: float = 0.6  # to the previous area, for a matte that does not recover
    max_end_frames: int = 2  # at an end of the sequence, where a matte cannot recover
    min_explained_fraction: float = 0.4  # of the lost area, in which the object must be found
    max_components: int = 6  # of a matte, the largest first
    template_size: int = 48  # the longer side of a compact component
    max_template_size: int = 256  # and of a thin one
    search_radius: int = 32
    ring_width: int = 5
    matte_tolerance: int = 2  # by which the outlines of two good mattes differ
    min_missing_pixels: int = 30  # fewer match the background by chance
    max_colour_samples: int = 400
    distinct_error: float = 300.0  # from the nearest colour of the ring
    min_distinct_fraction: float = 0.05  # of the missing part
    max_error_ratio: float = 0.3  # of a match, to the expected error against the background
    max_lookalike_ratio: float = 0.5  # and to the error of the most similar background
    min_ring_error_ratio: float = 3.0  # to the match's error, if the object has its own motion
    noise_floor: float = 10.0
    min_colour_ratio: float = 0.4  # of the distinct colours, that remain in a deformed object
    dilation: int = 6
    deformed_dilation: int = 12


PARAMETERS = DropoutParameters()


def exclude_dropouts(space: WorkingSpace, context: ExecutionContext) -> tuple[HoleMasks, list[int]]:
    """Return the masks with the unmatted parts of the object in `avoid`, and their frames."""
    matte, avoid, suspect_frames = space.masks.matte, MaskSequence(space.masks.avoid), set()
    areas = {f: _count_pixels(matte, f) for f in space.frames}
    for direction in DIRECTIONS:
        frames, completed = space.frames[::direction], MaskSequence(matte)
        previous_area = areas[frames[0]]
        for index, frame in enumerate(frames[1:], 1):
            context.check_cancelled()
            following = frames[index + 1 : index + 1 + PARAMETERS.max_gap_frames]
            recovered_area = min(previous_area, max((areas[f] for f in following), default=0))
            is_gap = areas[frame] < PARAMETERS.gap_area_ratio * recovered_area
            is_lost = areas[frame] < PARAMETERS.lost_area_ratio * recovered_area
            is_collapse = areas[frame] < PARAMETERS.collapse_area_ratio * previous_area
            is_brief = is_gap or len(following) < PARAMETERS.max_end_frames
            lost_area = previous_area - areas[frame]
            previous, previous_area = frame - direction, areas[frame]
            if not (is_gap or is_collapse):
                continue
            searches = (
                _ObjectSearch(space, previous, frame, *component)
                for component in _list_components(completed, previous)
            )
            results = (each.find_missing_part(is_brief, is_lost) for each in searches)
            matches = [match for match in results if match]
            found_area = sum(np.count_nonzero(missing & moved) for missing, moved, _ in matches)
            if found_area < PARAMETERS.min_explained_fraction * lost_area:
                continue
            for missing, moved, window in matches:
                completed.add_mask(frame, missing & moved, window)
                outside_hole = space.masks.hole.read_mask(frame, window) == 0
                avoid.add_mask(frame, missing & outside_hole, window)
            previous_area = _count_pixels(completed, frame)
            suspect_frames.add(frame)
    return replace(space.masks, avoid=avoid), sorted(suspect_frames)


def _count_pixels(masks: MaskSequence, frame: int) -> int:
    return int(np.count_nonzero(masks.read_mask(frame, masks.get_window(frame))))


def _compute_distances(first: Image, second: Image) -> Image:
    """Return the mean squared difference (m, n) between colours (m, channels) and (n, channels)."""
    return np.asarray(np.square(first[:, None] - second).mean(axis=-1))


def _list_components(masks: MaskSequence, frame: int) -> list[tuple[Mask, Window]]:
    """Return the largest connected components (bool), each with its bounding window."""
    window = masks.get_window(frame)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(masks.read_mask(frame, window))
    largest = 1 + np.argsort(-stats[1:, cv2.CC_STAT_AREA], kind="stable")
    boxes = {label: Window(*stats[label, :4].tolist()) for label in largest}
    return [
        (labels[box.slices] == label, box.translate_window(*window[:2]))
        for label, box in list(boxes.items())[: PARAMETERS.max_components]
    ]


@dataclass(frozen=True)
class _ObjectSearch:
    """A search in `frame` for what `component` (bool, over `window`) covers in `previous`."""

    space: WorkingSpace
    previous: int
    frame: int
    component: Mask
    window: Window

    def find_missing_part(
        self, is_brief: bool, is_lost_matte: bool
    ) -> tuple[Mask, Mask, Window] | None:
        """Return the dilated unmatted part and the moved component (bool), and their window.

        A loose matte also covers background, which matches too. So the part must move against its
        ring, or differ from it in colour if `is_brief`. `is_lost_matte` waives both conditions.
        """
        space, radius, side = self.space, PARAMETERS.search_radius, max(self.window.shape)
        thickness = int(np.count_nonzero(self.component)) // side
        step = min(side // PARAMETERS.template_size, thickness // 4)
        step = max(step, side // PARAMETERS.max_template_size, space.scale)
        padding = step * (PARAMETERS.ring_width + PARAMETERS.matte_tolerance)
        grid = Grid.from_window(self.window.expand_window(padding), step)
        inside = grid.downsample_image(self.component, self.window) > 0.5
        if inside.sum() < PARAMETERS.min_missing_pixels:
            return None
        search_grid = Grid(grid.window.expand_window(radius * step), step)
        template, is_excluded = self._read_image(self.previous, grid)
        image, is_covered = self._read_image(self.frame, search_grid)
        costs = cv2.matchTemplate(image, template, cv2.TM_SQDIFF, mask=inside.astype(np.float32))
        x, y = cv2.minMaxLoc(costs)[2]
        match = Window(x, y, *grid.size).slices
        errors = np.square(image[match] - template).mean(axis=-1)
        is_open = ~dilate_mask(is_covered, PARAMETERS.matte_tolerance)[match]
        missing = inside & is_open
        ring = ~dilate_mask(inside | is_excluded, PARAMETERS.matte_tolerance)
        if min(missing.sum(), ring.sum()) < PARAMETERS.min_missing_pixels:
            return None

        def sample_pixels(values: Image, mask: Mask) -> Image:
            return np.asarray(values[mask][:: 1 + mask.sum() // PARAMETERS.max_colour_samples])

        interior = ~dilate_mask(~inside, PARAMETERS.matte_tolerance)
        core = missing & interior
        if core.sum() < PARAMETERS.min_missing_pixels:
            if 2 * interior.sum() > inside.sum():  # only the rim of a thick matte: it was loose
                return None
            core = missing
        colours, ring_colours = sample_pixels(template, core), sample_pixels(template, ring)
        distances = _compute_distances(colours, ring_colours)
        distinct = distances.min(axis=1) > PARAMETERS.distinct_error
        is_distinct = distinct.mean() > PARAMETERS.min_distinct_fraction

        def matches_rigidly() -> bool:
            error, limits = errors[core].mean(), PARAMETERS.max_error_ratio * distances.mean(axis=1)
            excess = sample_pixels(errors, core) - limits
            if excess.mean() >= 0 or (is_distinct and excess[distinct].mean() >= 0):
                return False
            # Background that resembles the part is also beside the object in the previous frame.
            scene, is_hidden = self._read_image(self.previous, search_grid)
            scene[is_hidden | np.pad(inside, radius)] = 1000
            costs = cv2.matchTemplate(scene, template, cv2.TM_SQDIFF, mask=core.astype(np.float32))
            if error > PARAMETERS.max_lookalike_ratio * costs.min() / template[core].size:
                return False
            ring_error = (errors * (ring & is_open)).sum() / max((ring & is_open).sum(), 1)
            ratio = ring_error / (error + PARAMETERS.noise_floor)
            is_moving = ratio > PARAMETERS.min_ring_error_ratio
            return bool(is_moving or is_lost_matte or (is_brief and is_distinct))

        def has_object_colours() -> bool:
            found = sample_pixels(image[match], core)
            to_object = _compute_distances(found, colours[distinct]).min(axis=1)
            to_ring = _compute_distances(found, ring_colours).min(axis=1)
            is_object = (to_object < to_ring) & (to_ring > PARAMETERS.distinct_error)
            return bool(is_object.mean() > PARAMETERS.min_colour_ratio * distinct.mean())

        if matches_rigidly():
            dilation = PARAMETERS.dilation
        elif is_lost_matte and is_distinct and has_object_colours():  # it has changed its shape
            dilation = PARAMETERS.deformed_dilation
        else:
            return None
        bounds = grid.window.translate_window((x - radius) * step, (y - radius) * step)
        bounds = bounds.expand_window(dilation * step)
        dilated = dilate_mask(np.pad(missing, dilation), dilation)
        dilated = dilated.repeat(step, axis=0).repeat(step, axis=1)
        window = bounds & space.canvas
        moved = self.window.translate_window((x - radius) * step, (y - radius) * step)
        component = crop_or_pad(self.component, moved, window)
        return crop_or_pad(dilated, bounds, window), component, window

    def _read_image(self, frame: int, grid: Grid) -> tuple[Image, Mask]:
        """Return the tone-mapped cell means, and the cells that are masked or off the canvas."""
        space, window = self.space, grid.window & self.space.canvas
        pixels = convert_to_float(space.plate.read_window(frame, window)[..., : space.colour_count])
        means = np.atleast_3d(grid.downsample_image(pixels, window))
        masked = space.masks.hole.read_mask(frame, window) | space.masks.keep.read_mask(
            frame, window
        )
        is_masked = grid.downsample_image(masked == 0, window) < 0.99
        return space.tone.map_values(np.nan_to_num(means, posinf=0, neginf=0)), is_masked
