"""The blend stage: blend each frame's fill in order, and write the record that rendering reads.

A record's keys are part of the stored format:

    window     x, y, width and height of the hole
    alpha      uint8 over `window`: the effective matte
    origin     uint8 over `window`: an Origin
    colour     float32 (count, channels), for the pixels where alpha is above 0
    grainless  uint8 (count,): the fraction of the grain's variance that those pixels lack
    sources    the indices of the frames that were sampled
    grid       the window of the grid of `light`
    light      the blended colour of each cell, for the next frame's temporal term
    seed       only on the repeats of a held frame: the index that seeds the grain
"""

from collections.abc import Collection, Mapping

import numpy as np

from cleanplate.cl_kernels.device import Device
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import GridField, gather_pixels
from cleanplate.engine.image.grid import Grid
from cleanplate.engine.image.tone import correct_illumination
from cleanplate.engine.image.window import Window
from cleanplate.engine.remove.frame_cache import unpack_channels
from cleanplate.engine.remove.methods.protocol import FillMethod
from cleanplate.engine.remove.patch import Origin
from cleanplate.engine.remove.results import Fill, MotionLayer
from cleanplate.engine.remove.seam import solve_illumination
from cleanplate.engine.remove.shade import refine_shade
from cleanplate.engine.remove.working_space import WorkingSpace
from cleanplate.engine.storage.solve import get_record_name
from cleanplate.engine.storage.store import Record, RecordStore


def blend_fills(
    space: WorkingSpace,
    method: FillMethod,
    background: MotionLayer,
    frames: Collection[int],
    store: RecordStore,
    indices: Mapping[int, int],
    device: Device,
    context: ExecutionContext,
) -> None:
    """Fill and blend the hole frames `frames` in order, and write their records to `store`.

    A frame whose record is already in `store` is not computed again. `indices` gives the index in
    the shot of every frame of `space`: those indices name the records and list their sources.
    """

    def read_record(frame: int) -> Record | None:
        return store.read_record(get_record_name(indices[frame]))

    def fetch_frame(frame: int) -> Record | Fill:
        return read_record(frame) or method.compute_fill(frame)

    previous: dict[int, Record] = {}
    planned = ([frame for frame in chunk if frame in frames] for chunk in method.plan_chunks())
    for chunk in filter(None, planned):
        if not all(map(read_record, chunk)):
            method.prepare_chunk(chunk)
        results = context.map_parallel("Filling", fetch_frame, chunk)
        for frame, result in zip(chunk, results, strict=True):
            if isinstance(result, Fill):
                warped = None
                if record := previous.get(frame - 1):
                    grid = Grid(Window(*record["grid"].tolist()), space.cell_size)
                    warp = background.compute_warp(frame, frame - 1, result.grid)
                    warped = grid.sample_field(record["light"], warp.positions, np.nan)
                change, light = solve_illumination(device, result.seam, warped, space.black_offset)
                sources = np.array([indices[source] for source in result.source_frames], np.int64)
                result = _create_record(space, frame, result, change)
                result |= {"sources": sources, "light": light}
                store.write_record(get_record_name(indices[frame]), result)
            previous = {frame: result}


def _create_record(space: WorkingSpace, frame: int, fill: Fill, change: GridField) -> Record:
    """Apply the illumination `change` to `fill`, then the `shade` and `keep` masks."""
    masks, window = space.masks, space.masks.hole.get_window(frame)
    inner = window.get_slices_in(fill.window)
    groups = np.ascontiguousarray(fill.colour[:, *inner])
    change = fill.grid.upsample_field(np.pad(change, ((0, 0), (0, 0), (0, 1))), window)
    groups[0] = correct_illumination(groups[0], change, space.black_offset)
    colour = unpack_channels(groups, space.channel_count)
    alpha, origin = masks.alpha.read_mask(frame, window).copy(), fill.origin[inner]
    missing_grain = (1 - fill.grain_fraction[inner]).clip(0, 1)
    missing_grain = np.rint(255 * missing_grain).astype(np.uint8)

    shade = (masks.shade.read_mask(frame, window) > 0) & (alpha < 255)
    if shade.any():
        relit, colour = refine_shade(space, frame, window, colour, origin == Origin.INPAINTED)
        relit = relit[shade]
        mix = alpha[shade][:, None] / np.float32(255)
        colour[shade] = relit + mix * (colour[shade] - relit)
        missing_grain[shade] = missing_grain[shade] * np.square(mix[:, 0])
        origin[shade & (alpha < 128)], alpha[shade] = Origin.RELIT, 255
    alpha[masks.keep.read_mask(frame, window) > 0] = 0
    covered = alpha > 0
    return {
        "window": np.array(window),
        "alpha": alpha,
        "origin": origin * covered,
        "colour": gather_pixels(colour, covered),
        "grainless": missing_grain[covered],
        "grid": np.array(fill.grid.window),
    }
