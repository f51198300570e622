"""The types that pass between stages, so that no stage imports another.

A ScratchFile field holds one array per frame on disk, keyed by frame number. Only the stage that
creates a result writes to it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import GridField, Image, Mask, Points
from cleanplate.engine.image.grid import Grid
from cleanplate.engine.image.window import Window
from cleanplate.engine.motion.warp import Homography, Warp
from cleanplate.engine.remove.grain import Grain
from cleanplate.engine.storage.scratch import ScratchFile

PackedImage = NDArray[Any]  # float32 (channel groups, height, width, 4); colour is first
DIRECTIONS = -1, 1  # in time


@dataclass(frozen=True)
class PairMotions:
    """The motion from each frame to the next, on `grids[frame]`. See SeparatedMotion."""

    grids: dict[int, Grid] = field(default_factory=dict)
    homographies: dict[int, Homography] = field(default_factory=dict)
    background: ScratchFile = field(default_factory=ScratchFile)  # Warp.residual
    foreground: ScratchFile = field(default_factory=ScratchFile)  # absent where none is tracked
    evidence: ScratchFile = field(default_factory=ScratchFile)
    outliers: ScratchFile = field(default_factory=ScratchFile)
    # (2, rows, columns) on the canvas grid: `detect_change` of the first and the second frame.
    changes: ScratchFile = field(default_factory=ScratchFile)


@dataclass(frozen=True)
class MotionLayer:
    """A part of the scene that has its own motion and is filled from its own sources."""

    index: int  # its identifier and depth order: 0 is the background
    pairs: PairMotions
    residuals: tuple[ScratchFile, ...]  # the first that has a frame gives its Warp.residual
    get_grid: Callable[[int], Grid]
    coverage: ScratchFile = field(default_factory=ScratchFile)  # absent where it is empty

    @property
    def is_background(self) -> bool:
        """Whether this is the rearmost layer, which covers the whole hole."""
        return self.index == 0

    def read_coverage(self, frame: int) -> GridField:
        """Return the cells (bool, on the frame's grid) of the hole that this layer may fill."""
        if frame in self.coverage:
            return self.coverage[frame]
        return np.zeros(self.get_grid(frame).shape, bool)

    def compute_warp(self, frame: int, other: int, grid: Grid | None = None) -> Warp:
        """Return the warp from `frame` to `other`, on `grid` or else the grid of `frame`."""
        direction = 1 if other > frame else -1
        first, grid = min(frame, frame + direction), grid or self.get_grid(frame)
        residual = next(file for file in self.residuals if first in file)[first]
        warp = Warp(self.pairs.grids[first], self.pairs.homographies[first], residual)
        warp = warp.resample_warp(grid) if direction > 0 else warp.invert_warp(grid)
        for between in range(frame + direction, other, direction):
            warp = warp.compose_warp(self.compute_warp(between, between + direction))
        return warp


@dataclass(frozen=True)
class Occluders:
    """Objects that cross the background: fields from 0 to 1, absent on frames that have none."""

    moving: ScratchFile = field(default_factory=ScratchFile)  # tracked ones, on the frame's grid
    # On the canvas grid: tracked occluders and motion outliers. Neither is sampled as background.
    occlusion: ScratchFile = field(default_factory=ScratchFile)


class Calibration(NamedTuple):
    """Statistics of a subshot."""

    fringe_width: int  # canvas pixels around a hole that the object still affects
    grain: Grain


class Fidelity(NamedTuple):
    """A frame's amplitudes around the hole, in stops relative to the sequence's first frame."""

    detail: float  # at the finest scale, which both defocus and a fade lower
    contrast: float  # at a coarse scale, which a fade lowers


class SourceKind(IntEnum):
    """Which image of a frame is sampled."""

    PLATE = 0
    CLEAN_PLATE = 1
    INPAINTED = 2


class SourceMap(NamedTuple):
    """A source image as one target frame uses it. The arrays are on the target's grid."""

    frame: int
    kind: SourceKind
    positions: Points  # of each node in the source
    cells: GridField  # bool: where the source may contribute


class SourceLists:
    """A list of SourceMap for each target frame, with the arrays on disk."""

    def __init__(self) -> None:
        self._lists: dict[int, list[tuple[int, SourceKind]]] = {}
        self._positions, self._cells = ScratchFile(), ScratchFile()

    def append_source(self, target: int, source: SourceMap) -> None:
        """Add `source` to the end of the list of frame `target`."""
        sources = self._lists.setdefault(target, [])
        self._positions[target, len(sources)] = source.positions
        self._cells[target, len(sources)] = source.cells
        sources.append((source.frame, source.kind))

    def read_sources(self, target: int) -> list[SourceMap]:
        """Return the list of frame `target`, which may be empty."""
        return [
            SourceMap(frame, kind, self._positions[target, index], self._cells[target, index])
            for index, (frame, kind) in enumerate(self._lists.get(target, []))
        ]


@dataclass(frozen=True)
class Sources:
    """The frames from which each hole is filled."""

    lists: dict[tuple[int, int], SourceLists]  # by layer index and direction; nearest source first
    required_count: int  # background sources for each pixel, in each direction
    missing: ScratchFile  # bool, on each hole frame's grid: the cells that no source shows
    fidelity: dict[int, Fidelity]  # by frame


@dataclass(frozen=True)
class Keyframes:
    """Frames whose background was completed by inpainting, and their use as sources."""

    images: ScratchFile = field(default_factory=ScratchFile)  # over the frame's grid and canvas
    lists: SourceLists = field(default_factory=SourceLists)


@dataclass(frozen=True)
class FusedLayer:
    """The weighted mean of one layer's sources. The images cover the fill region's window."""

    colour: PackedImage
    valid: Mask  # bool: a source contributed
    grain_fraction: Mask  # of the plate's grain variance that `colour` contains
    clean_fraction: Mask  # of `colour` that comes from clean plates
    inpainted: Mask  # bool: only keyframes contributed
    observed: Mask  # bool: a source is unmasked here, whichever layer it shows
    coverage: Mask  # the weighted fraction of those sources that show this layer
    source_frames: list[int]


class Seam(NamedTuple):
    """How a fill differs from the plate on the ring, for each cell of the fill's grid."""

    colour: GridField  # (rows, columns, 3): the mean of the filled frame before blending
    hole: GridField  # the fraction of the cell that is filled
    difference: GridField  # (rows, columns, 3): plate minus fill, relative to `colour`
    ring: GridField  # the fraction of the cell that is ring
    error: GridField  # the mean squared difference, in tone-mapped values


@dataclass(frozen=True)
class Fill:
    """One frame's fill before blending. The images cover `window`: the hole and a narrow ring."""

    window: Window
    grid: Grid
    colour: PackedImage
    grain_fraction: Mask  # of the plate's grain variance that `colour` contains
    origin: Image  # uint8: an Origin for each pixel
    foreground_alpha: Mask
    seam: Seam
    source_frames: list[int]
