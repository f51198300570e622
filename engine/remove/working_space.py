"""The space stage: the working scale, tone curve and grids in which a subshot is analysed."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from cleanplate.engine.image.arrays import GridField
from cleanplate.engine.image.grid import PIXELS_PER_CELL, Grid
from cleanplate.engine.image.shot import Clip, Shot
from cleanplate.engine.image.tone import ToneCurve
from cleanplate.engine.image.window import Window
from cleanplate.engine.remove.hole_masks import HoleMasks


@dataclass(frozen=True)
class SpaceParameters:
    """The extent of the analysis around a hole."""

    context_radius: int = 40  # working pixels in which motion is estimated
    patch_radius: int = 120  # working pixels from which patches are copied
    tone_step: float = 0.125  # stops, to which the knee and the contrast are rounded
    black_step: float = 8  # tone-mapped values, to which the black level is rounded


@dataclass(frozen=True)
class QualityPreset:
    """The meaning of one value of the `quality` control."""

    max_working_area: int  # of a hole with its context, in working pixels
    min_width: int  # of the frame's longer side, in working pixels
    max_width: int
    alignment_steps: int
    source_count: int  # for each pixel, in each temporal direction
    patch_iterations: int


PARAMETERS = SpaceParameters()
QUALITY_PRESETS = {
    "draft": QualityPreset(60_000, 420, 960, 1, 1, 2),
    "normal": QualityPreset(200_000, 840, 1920, 1, 1, 4),
    "best": QualityPreset(800_000, 1680, 4096, 3, 2, 8),
}
_get_shared_grid = lru_cache(64)(Grid.from_window)  # a Grid caches its nodes


@dataclass(frozen=True)
class WorkingSpace:
    """The plate and masks of one subshot, with the scale and tone curve of their analysis."""

    plate: Clip
    masks: HoleMasks
    canvas: Window
    channel_count: int
    frames: range
    hole_frames: list[int]  # the frames whose hole is to be filled, in order
    grid_frames: list[int]  # all of `frames` with a hole
    has_keep_matte: bool  # if so, the keep matte defines the foreground instead of the motion
    scale: int  # canvas pixels per working pixel
    tone: ToneCurve

    @property
    def cell_size(self) -> int:
        """The side of a grid cell, in canvas pixels."""
        return PIXELS_PER_CELL * self.scale

    @property
    def colour_count(self) -> int:
        """The number of colour channels: 3, or 1 for a grey plate."""
        return 3 if self.channel_count >= 3 else 1

    @property
    def black_offset(self) -> float:
        """Added to a value before an illumination ratio is taken, so that black can change."""
        return self.tone.knee / 4

    @cached_property
    def canvas_grid(self) -> Grid:
        """The grid over the full frame."""
        return Grid.from_window(self.canvas, self.cell_size)

    def select_frames(self, frames: range) -> "WorkingSpace":
        """Return the space of `frames` alone, with the same scale and tone curve."""
        hole_frames = [frame for frame in self.grid_frames if frame in frames]
        return replace(self, frames=frames, hole_frames=hole_frames, grid_frames=hole_frames)

    def select_targets(self, frames: range) -> "WorkingSpace":
        """Return the space in which only `frames` are filled. The others remain sources."""
        return replace(self, hole_frames=[frame for frame in self.hole_frames if frame in frames])

    def get_grid(self, frame: int) -> Grid:
        """Return the grid around the hole of `frame`, or of the nearest frame that has one."""
        hole = self.masks.core.get_window(self.find_nearest_hole_frame(frame))
        window = hole.expand_window(PARAMETERS.context_radius * self.scale) & self.canvas
        return _get_shared_grid(window, self.cell_size)

    def compute_hole_coverage(self, frame: int) -> GridField:
        """Return the hole's coverage (0 to 255) of each cell of `get_grid(frame)`."""
        grid = self.get_grid(frame)
        return grid.downsample_image(self.masks.hole.read_mask(frame, grid.window))

    def select_hole_frames(self, count: int) -> list[int]:
        """Return up to `count` evenly spaced frames of `hole_frames`."""
        indices = {(2 * i + 1) * len(self.hole_frames) // (2 * count) for i in range(count)}
        return [self.hole_frames[index] for index in sorted(indices)]

    def find_nearest_hole_frame(self, frame: int) -> int:
        """Return the frame of `grid_frames` nearest to `frame`; the earlier one in a tie."""
        index = bisect_left(self.grid_frames, frame)
        candidates = self.grid_frames[max(0, index - 1) : index + 1]
        return min(candidates, key=lambda other: abs(other - frame))

    def convert_to_working(self, window: Window) -> Window:
        """Return `window`, which is in canvas pixels, in working pixels."""
        return Window(*(length // self.scale for length in window))


def compute_working_space(
    shot: Shot, frames: range, masks: HoleMasks, quality: str
) -> WorkingSpace:
    """Return the working space of the subshot `frames`, which must contain a hole."""
    hole_frames = [frame for frame in frames if not masks.hole.get_window(frame).is_empty]
    holes = [masks.core.get_window(frame) for frame in hole_frames]
    space = WorkingSpace(
        shot.plate,
        masks,
        shot.canvas,
        count_channels(shot.plate, frames[0]),
        frames,
        hole_frames,
        hole_frames,
        has_keep_matte=any(not masks.keep.get_window(frame).is_empty for frame in frames),
        scale=_select_scale(shot.canvas, holes, QUALITY_PRESETS[quality]),
        tone=ToneCurve(1, 0, 1),
    )
    return replace(space, tone=_fit_tone_curve(space))


def count_channels(plate: Clip, frame: int) -> int:
    """Return the number of channels of one frame of `plate`."""
    return int(plate.read_window(frame, Window(0, 0, 1, 1)).shape[2])


def _select_scale(canvas: Window, holes: list[Window], preset: QualityPreset) -> int:
    """Return the finest scale of `preset` at which the mean hole fits `max_working_area`."""
    length = min(max(canvas.shape), min(canvas.shape) * preset.min_width)  # keeps at least one row
    finest, coarsest = max(1, length // preset.max_width), max(1, length // preset.min_width)
    for scale in range(finest, coarsest):
        shapes = [hole.expand_window(PARAMETERS.context_radius * scale).shape for hole in holes]
        if np.prod(shapes, axis=1).mean() <= preset.max_working_area * scale**2:
            return scale
    return coarsest


def _fit_tone_curve(space: WorkingSpace) -> ToneCurve:
    """Return the tone curve of the pixels around the hole on three frames.

    It is quantised, so that an edit to those frames' mattes seldom changes it.
    """
    samples, stride = [], np.s_[:: space.cell_size, :: space.cell_size]
    for frame in space.select_hole_frames(3):
        radius = 4 * PARAMETERS.context_radius * space.scale
        window = space.get_grid(frame).window.expand_window(radius) & space.canvas
        visible = space.masks.core.read_mask(frame, window)[stride] == 0
        samples.append(space.plate.read_window(frame, window)[stride][visible][:, :3])
    curve, step = ToneCurve.from_samples(np.concatenate(samples)), PARAMETERS.tone_step
    knee, contrast = (
        2 ** (round(math.log2(x) / step) * step) for x in (curve.knee, curve.contrast)
    )
    centre = math.asinh(math.sinh(curve.black + 127.5 / curve.contrast) * curve.knee / knee)
    black_step = PARAMETERS.black_step / contrast
    return ToneCurve(knee, round((centre - 127.5 / contrast) / black_step) * black_step, contrast)
