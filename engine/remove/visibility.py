"""Which cells of a target frame a warped source shows, and drift correction of its warp."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import cv2
import numpy as np

from cleanplate.engine.image.arrays import GridField
from cleanplate.engine.image.grid import Grid, dilate_mask
from cleanplate.engine.motion.warp import Warp
from cleanplate.engine.remove.frame_cache import FrameCache
from cleanplate.engine.remove.grey import GreyFrames
from cleanplate.engine.remove.results import MotionLayer, SourceKind, SourceMap


@dataclass(frozen=True)
class VisibilityParameters:
    """Visibility thresholds (fractions of a cell) and the schedule of drift correction."""

    max_negligible: float = 0.02
    min_complete: float = 0.98
    alignment_stride: int = 4  # a source is realigned at each multiple of this frame distance
    alignment_smoothness: float = 20_000.0
    ring_width_cells: int = 8  # on which a source is realigned


PARAMETERS = VisibilityParameters()


@dataclass(frozen=True)
class Candidate:
    """A potential source image, with the warp to it from the current target frame."""

    frame: int
    kind: SourceKind
    warp: Warp

    def prepend_warp(self, step: Warp) -> "Candidate":
        """Return the candidate for an adjacent target; `step` maps that to the current target."""
        return replace(self, warp=step.compose_warp(self.warp))

    def create_map(self, cells: GridField) -> SourceMap:
        """Return the candidate as a source for `cells` (bool) of the target's grid."""
        return SourceMap(self.frame, self.kind, self.warp.positions, cells)


class Visibility(NamedTuple):
    """Boolean fields on the target's grid."""

    partial: GridField  # some of the cell is not masked
    unmasked: GridField  # none of it is masked, though an occluder may cover it
    clear: GridField  # unmasked, and free of occluders
    occluded: GridField  # covered by an occluder


class LayerVisibility:
    """Visibility queries for one motion layer. Thread-safe."""

    def __init__(self, images: FrameCache, grey: GreyFrames, layer: MotionLayer) -> None:
        self.space, self.layer, self._grey = images.space, layer, grey
        self._get_masking = lru_cache(96)(partial(_compute_masking, images, grey, layer))

    def compute_visibility(self, source: Candidate) -> Visibility:
        """Return the cells of the target's grid that `source` shows."""
        positions, canvas = source.warp.positions, self.space.canvas
        margin = self.space.cell_size / 2
        limits = (-margin, -margin), (canvas.width + margin, canvas.height + margin)
        outside = (cv2.inRange(positions, *limits) == 0).astype(np.float32)
        masking = self._get_masking(source.frame, source.kind)
        masking = self.space.canvas_grid.sample_field(masking, positions)
        masked, occlusion = cv2.max(masking[..., 0], outside), masking[..., 1]
        low, high = PARAMETERS.max_negligible, PARAMETERS.min_complete
        unmasked = masked < low
        return Visibility(masked < high, unmasked, unmasked & (occlusion < low), occlusion > high)

    def read_masking(self, frame: int) -> tuple[GridField, GridField]:
        """Return the masked and the occluded fraction of each cell of the grid of `frame`."""
        masking = self._get_masking(frame, SourceKind.PLATE)
        masking = self.space.get_grid(frame).crop_field(masking, self.space.canvas_grid)
        return masking[..., 0], masking[..., 1]

    def correct_drift(self, frame: int, source: Candidate) -> Candidate:
        """Return `source`, realigned on the ring of target `frame` if its distance is on stride."""
        distance = abs(source.frame - frame)
        if not distance or distance % PARAMETERS.alignment_stride:
            return source
        ring = dilate_mask(self.layer.read_coverage(frame), PARAMETERS.ring_width_cells)
        masked, occlusion = self.read_masking(frame)
        confidence = ring * np.clip(1 - masked - occlusion, 0, 1)
        aligner = self._grey.create_aligner(frame, source.frame, source.warp)
        warp = aligner.refine_warp(source.warp, confidence, PARAMETERS.alignment_smoothness)
        return replace(source, warp=warp)


def _compute_masking(
    images: FrameCache, grey: GreyFrames, layer: MotionLayer, frame: int, kind: SourceKind
) -> GridField:
    """Return (rows, columns, 2) on the canvas grid: the masked and the occluded fraction."""
    space, canvas_grid = images.space, images.space.canvas_grid
    masking = np.zeros((*canvas_grid.shape, 2), np.float32)
    if kind == SourceKind.INPAINTED:
        grid = space.get_grid(frame)
        missing = ~np.isfinite(images.keyframes.images[frame][..., 0])
        visible = 1 - grid.downsample_image(missing, grid.window & space.canvas)
        masking[..., 0] = 1 - canvas_grid.crop_field(visible, grid)
        return masking
    excludes_foreground = kind == SourceKind.PLATE and layer.is_background
    window = space.masks.get_excluded_window(frame) | space.masks.keep.get_window(frame)
    window = space.canvas if kind == SourceKind.CLEAN_PLATE else window  # it may be transparent
    if not window.is_empty:
        window = window.expand_window(images.margin + 1) & space.canvas
        grid = Grid.from_window(window, space.cell_size)
        masked = images.read_excluded(frame, grid.window, kind)
        if excludes_foreground:
            masked |= space.masks.keep.read_mask(frame, grid.window) > 0
        masking[..., 0] = canvas_grid.crop_field(grid.downsample_image(masked), grid)
    if frame in grey.invalid:
        masking[..., 0] += grey.invalid[frame]
    if excludes_foreground and frame in images.occluders.occlusion:
        masking[..., 1] = images.occluders.occlusion[frame]
    return masking
