"""The hole of one target frame and the ring around it, on the grids that sampling uses."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import GridField
from cleanplate.engine.image.grid import Grid, dilate_mask
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.remove.frame_cache import FrameCache


@dataclass(frozen=True)
class RegionParameters:
    """Ring widths, measured from the outside of the fringe."""

    fit_ring_cells: int = 5  # on which sources are compared with the plate
    seam_ring_cells: int = 2  # which is also filled, to measure the seam


PARAMETERS = RegionParameters()


class FillRegion:
    """The hole of `frame`, or the part of it in `cells` (bool, on the frame's grid)."""

    def __init__(self, images: FrameCache, frame: int, cells: GridField | None = None) -> None:
        space = images.space
        self.images, self.space, self.frame = images, space, frame
        bounds, frame_grid = space.masks.hole.get_window(frame), space.get_grid(frame)
        if cells is not None:
            selected = Window(*(length * space.cell_size for length in Window.from_mask(cells)))
            bounds &= selected.translate_window(*frame_grid.window[:2])
        bounds = bounds.expand_window(images.margin)
        fit_window = bounds.expand_window(PARAMETERS.fit_ring_cells * space.cell_size)
        seam_window = bounds.expand_window(PARAMETERS.seam_ring_cells * space.cell_size)
        self.grid = Grid.from_window(fit_window & space.canvas & frame_grid.window, space.cell_size)
        self.coarse_grid = Grid.from_window(self.grid.window, 2 * space.cell_size)
        self.window = seam_window & space.canvas & self.grid.window  # the pixels that are filled
        self.hole = space.masks.hole.read_mask(frame, self.window) > 0
        self.plate = images.load_image(frame, self.coarse_grid.window)

        hole_cells = self.grid.downsample_image(self.hole, self.window) > 0
        if cells is not None:
            hole_cells &= self.grid.crop_field(cells, frame_grid)
        margin_cells = -(-images.margin // space.cell_size)
        self.target_cells = dilate_mask(hole_cells, PARAMETERS.seam_ring_cells - 1 + margin_cells)
        excluded = space.masks.read_excluded(frame, self.grid.window, images.margin)
        self.ring = dilate_mask(hole_cells, PARAMETERS.fit_ring_cells + margin_cells)
        self.ring &= self.grid.downsample_image(excluded) < 1
        padded = Grid(self.coarse_grid.window, space.cell_size)
        ring = crop_or_pad(self.ring, self.grid.cells, padded.cells)
        self.coarse_ring: GridField = ring[::2, ::2] | ring[1::2, 1::2]


def list_cells(cells: GridField, grid: Grid) -> NDArray[np.int32]:
    """Return (count, 2): the column and row of `cells` (bool), from the canvas origin."""
    indices = cv2.findNonZero(cells.view(np.uint8))
    if indices is None:
        return np.zeros((0, 2), np.int32)
    return np.asarray(indices.reshape(-1, 2) + np.array(grid.cells[:2], np.int32))
