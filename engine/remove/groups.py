"""The groups stage: split a sequence's holes into groups that are cheaper to solve apart.

A group is analysed over the bounding box of its holes on each frame, at a scale that suits that
box. Holes within reach of each other, on one frame or on consecutive ones, always share a group.
"""

from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.grid import Grid, dilate_mask
from cleanplate.engine.image.window import Window
from cleanplate.engine.remove.hole_masks import HoleMasks, MaskSequence


@dataclass(frozen=True)
class GroupParameters:
    """Holes are clustered on a coarse grid over the canvas."""

    cell_count: int = 54  # on the longer side of the canvas
    min_cell_size: int = 16  # pixels
    reach_cells: int = 2  # around a hole; clusters whose boxes then overlap are one
    # A group's cost on each frame apart from its holes, as a fraction of the canvas area.
    fixed_cost: float = 0.1
    max_groups: int = 8


PARAMETERS = GroupParameters()
_Track = list[tuple[int, Window]]  # the frame and the box of each cluster
_Bounds = NDArray[Any]  # (frames, 4): left, top, -right and -bottom; infinite without a hole
_GROUPED_FIELDS = "matte", "shade", "alpha", "hole", "core"


def split_groups(masks: HoleMasks, frames: range, canvas: Window) -> list[HoleMasks]:
    """Return the masks of each group, the largest first. The rest of the hole is `other_holes`."""
    tracks = _link_tracks(masks.hole, frames, canvas)
    fixed_cost = PARAMETERS.fixed_cost * canvas.width * canvas.height * len(frames)
    groups: list[_Track] = []
    bounds: list[_Bounds] = []
    for track in sorted(tracks, key=lambda track: -sum(b.width * b.height for _, b in track)):
        own = _compute_bounds(track, frames)
        costs = [_sum_areas(np.minimum(each, own)) - _sum_areas(each) for each in bounds]
        if len(groups) < PARAMETERS.max_groups:
            costs.append(_sum_areas(own) + fixed_cost)
        index = int(np.argmin(costs))
        if index == len(groups):
            groups.append([])
            bounds.append(own)
        groups[index] += track
        bounds[index] = np.minimum(bounds[index], own)
    if len(groups) == 1:
        return [masks]

    def select_group(group: _Track) -> HoleMasks:
        others = [cluster for other in groups if other is not group for cluster in other]
        own = {name: _select_boxes(getattr(masks, name), group) for name in _GROUPED_FIELDS}
        return replace(masks, **own, other_holes=_select_boxes(masks.hole, others))

    return list(map(select_group, groups))


def _link_tracks(holes: MaskSequence, frames: range, canvas: Window) -> list[_Track]:
    """Return the clusters of all `frames`, joined where they overlap on consecutive frames."""
    cell_size = max(PARAMETERS.min_cell_size, max(canvas.shape) // PARAMETERS.cell_count)
    tracks: list[_Track] = []
    previous: dict[Window, int] = {}  # the index in `tracks` of each box of the previous frame
    for frame in frames:
        current: dict[Window, int] = {}
        for box in _find_clusters(holes, frame, cell_size):
            linked = {index for other, index in previous.items() if not (box & other).is_empty}
            index = current[box] = min(linked, default=len(tracks))
            if not linked:
                tracks.append([])
            tracks[index].append((frame, box))
            for merged in linked - {index}:
                tracks[index] += tracks[merged]
                tracks[merged] = []
            for indices in previous, current:
                indices |= {other: index for other, each in indices.items() if each in linked}
        previous = current
    return [track for track in tracks if track]


def _find_clusters(holes: MaskSequence, frame: int, cell_size: int) -> list[Window]:
    """Return disjoint boxes that contain the hole of `frame` and `reach_cells` around it."""
    window, reach = holes.get_window(frame), PARAMETERS.reach_cells
    if window.is_empty:
        return []
    grid = Grid.from_window(window.expand_window(reach * cell_size), cell_size)
    rows = holes.read_mask(frame, grid.window).reshape(grid.shape[0], cell_size, -1).max(axis=1)
    cells = dilate_mask(rows.reshape(*grid.shape, cell_size).max(axis=2), reach)
    boxes: list[Window] = []
    while True:  # filling the boxes may join components
        stats = cv2.connectedComponentsWithStats(cells)[2]
        previous, boxes = boxes, [Window(*row) for row in stats[1:, :4].tolist()]
        if len(boxes) in (1, len(previous)):
            break
        for box in boxes:
            cells[box.slices] = 255
    scaled = (Window(*(length * cell_size for length in box)) for box in boxes)
    return [box.translate_window(*grid.window[:2]) for box in scaled]


def _compute_bounds(track: _Track, frames: range) -> _Bounds:
    bounds = np.full((len(frames), 4), np.inf)
    for frame, (x, y, width, height) in track:
        row = bounds[frames.index(frame)]
        np.minimum(row, (x, y, -x - width, -y - height), out=row)
    return bounds


def _sum_areas(bounds: _Bounds) -> float:
    sizes: _Bounds = -bounds[:, 2:] - bounds[:, :2]
    return float(sizes.clip(0).prod(axis=1).sum())


def _select_boxes(masks: MaskSequence, clusters: _Track) -> MaskSequence:
    """Return `masks` inside the boxes of `clusters`, and zero elsewhere."""
    boxes_by_frame: dict[int, list[Window]] = {}
    for frame, box in clusters:
        boxes_by_frame.setdefault(frame, []).append(box)
    selected = MaskSequence()
    for frame, boxes in boxes_by_frame.items():
        window = Window.from_windows(boxes)
        mask = np.zeros(window.shape, np.uint8)
        for box in boxes:
            mask[box.get_slices_in(window)] = masks.read_mask(frame, box)
        selected.write_mask(frame, mask, window)
    return selected
