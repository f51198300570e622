"""Choose the regions of moving texture that fill a hole for a short run of frames.

Frames are translated so that the hole stands still. The search then compares statistics of the run,
not its ripples: mean colour, texture, and change from frame to frame.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cleanplate.engine.image.arrays import Image, Mask, Points
from cleanplate.engine.image.grid import Grid
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.inpainting.descriptors import FEATURE_COUNT, convert_to_rgb, reduce_image
from cleanplate.engine.inpainting.shift_map import Region, select_scale, solve_shift_map
from cleanplate.engine.remove.camera_path import compute_camera_path
from cleanplate.engine.remove.methods import clone_sources
from cleanplate.engine.remove.methods.clone_sources import CloneSources
from cleanplate.engine.remove.methods.protocol import FillInputs


@dataclass(frozen=True)
class ClonePlanParameters:
    """The search for one run's regions."""

    hole_side_voxels: int = 22  # the square root of the hole's area
    max_voxel_side: int = 8  # working pixels
    sample_stride: int = 2  # between the frames whose statistics are averaged
    # Sources are also taken this many frames earlier and later, where no wave has a visible twin.
    delays: tuple[int, ...] = 2, 6
    own_frame_penalty: float = 0.15  # relative
    feather_voxels: float = 1.2


PARAMETERS = ClonePlanParameters()


class _Track(NamedTuple):
    """A source of regions: the plate, `delay` frames later."""

    delay: int
    origins: Mapping[int, Points]  # by target frame: the source's position of the first voxel


@dataclass(frozen=True)
class ClonePlan:
    """The regions of one run of frames."""

    regions: list[Region]
    tracks: list[_Track]  # by source index; the first has no delay, and whole-pixel origins
    colour: Image  # the expected colour of each voxel; NaN where it has no source
    scale: int  # pixels for each voxel

    def list_regions(self, frame: int) -> Iterator[Region]:
        """Yield the regions on the canvas of `frame`. Each `source_index` is a frame number."""
        origin = self.tracks[0].origins[frame]
        for region in self.regions:
            delay, origins = self.tracks[region.source_index]
            transform = region.transform.copy()
            transform[:, 2] += origins[frame] - origin
            window = region.window.translate_window(*origin.astype(int).tolist())
            yield Region(window, region.weight, frame + delay, transform)

    def estimate_colour(self, frame: int, window: Window) -> Image:
        """Return the expected colour over `window` of `frame`; NaN where there is none."""
        x, y = self.tracks[0].origins[frame].astype(int).tolist()
        height, width = (self.scale * length for length in self.colour.shape[:2])
        grid = Grid(Window(x, y, width, height), self.scale)
        return grid.sample_field(self.colour, Grid(window, 1).nodes, np.nan)


def plan_clone(
    inputs: FillInputs,
    sources: CloneSources,
    frames: range,
    read_target: Callable[[int, Window], Mask],
    check_cancelled: Callable[[], None],
) -> ClonePlan | None:
    """Return the regions for `frames`, or None if they have no target or no source.

    `read_target(frame, window)` returns the pixels (bool) of a hole frame that are to be cloned.
    """
    space, holes = inputs.images.space, inputs.images.space.masks.hole
    windows = {n: holes.get_window(n) for n in frames if not holes.get_window(n).is_empty}
    shifts = _fit_hole_motion(windows, frames)
    windows = {n: w.translate_window(*(-shifts[n]).tolist()) for n, w in windows.items()}
    bounds = Window.from_windows(windows.values())
    target = np.zeros(bounds.shape, bool)
    for frame in windows:
        target |= read_target(frame, bounds.translate_window(*shifts[frame].tolist()))
    if not target.any():
        return None
    scale = select_scale(target, PARAMETERS.hole_side_voxels)
    scale = min(scale, PARAMETERS.max_voxel_side * space.scale)
    scale -= scale % 2 if scale > 3 else 0
    window = bounds.expand_window(clone_sources.PARAMETERS.search_radius * space.scale)
    canvases = (space.canvas.translate_window(*(-shift).tolist()) for shift in shifts.values())
    grid = Grid.from_window(window & Window.from_windows(canvases), scale)
    hole = reduce_image(crop_or_pad(target, bounds, grid.window), scale) > 0
    origins = {frame: shift + grid.window[:2] for frame, shift in shifts.items()}
    tracks, images = _list_tracks(inputs, frames, origins), []
    sources.release_frames(frames.start - max(PARAMETERS.delays))
    for track in tracks:
        check_cancelled()
        images.append(_describe_track(sources, track, grid))
    penalties = [PARAMETERS.own_frame_penalty * (not track.delay) for track in tracks]
    shift_map = solve_shift_map(
        inputs.images.device, np.stack(images), penalties, hole, None, None, check_cancelled
    )
    if shift_map is None:
        return None
    colour = space.tone.unmap_values(convert_to_rgb(shift_map.consensus))
    colour[shift_map.labels < 0] = np.nan
    regions = list(shift_map.list_regions(scale, PARAMETERS.feather_voxels))
    return ClonePlan(regions, tracks, colour, scale)


def _fit_hole_motion(windows: Mapping[int, Window], frames: range) -> dict[int, Points]:
    """Return for each frame the whole-pixel displacement of the hole, at a constant velocity."""
    times = np.array(list(windows), float)
    centres = np.array([(x + w / 2, y + h / 2) for x, y, w, h in windows.values()])
    times -= times.mean()
    velocity = (times[:, None] * centres).sum(axis=0) / max(np.square(times).sum(), 1e-6)
    return {frame: np.rint(velocity * index).astype(int) for index, frame in enumerate(frames)}


def _list_tracks(inputs: FillInputs, frames: range, origins: Mapping[int, Points]) -> list[_Track]:
    """Return the run's own frames, then earlier and later ones that follow the camera's motion."""
    tracks, available = [_Track(0, origins)], inputs.images.space.frames
    for delay in (sign * delay for delay in PARAMETERS.delays for sign in (-1, 1)):
        delayed = range(frames.start + delay, frames.stop + delay)
        if all(frame in available and frame in inputs.allowed_frames for frame in delayed):
            span = range(min(frames.start, delayed.start), max(frames.stop, delayed.stop))
            path = dict(zip(span, compute_camera_path(inputs.layers[0], span), strict=True))
            tracks.append(
                _Track(delay, {n: origins[n] + path[n + delay] - path[n] for n in frames})
            )
    return tracks


def _describe_track(sources: CloneSources, track: _Track, grid: Grid) -> Image:
    """Return (rows, columns, 8): the mean descriptors, then 1 where every frame is a source."""
    frames, nodes = list(track.origins), grid.nodes - np.array(grid.window[:2], np.float32)
    samples = np.stack(
        [
            sources.sample_descriptors(
                frame + track.delay, grid.cell_size, nodes + track.origins[frame].astype(np.float32)
            )
            for frame in sorted({*frames[:: PARAMETERS.sample_stride], frames[-1]})
        ]
    )
    mean = samples.mean(axis=0)
    mean[..., FEATURE_COUNT] = mean[..., FEATURE_COUNT] > 0.9999
    return np.asarray(mean)
