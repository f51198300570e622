"""Sample one layer of a frame: load its sources, fit them, and average them weighted by fit."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from cleanplate.cl_kernels.ops import sample
from cleanplate.engine.image.grid import dilate_mask
from cleanplate.engine.motion.warp import compute_bounding_window
from cleanplate.engine.remove.fidelity import is_degraded, is_sharper
from cleanplate.engine.remove.frame_cache import SourceImage
from cleanplate.engine.remove.grain import Grain
from cleanplate.engine.remove.results import DIRECTIONS, FusedLayer, SourceKind, SourceMap, Sources
from cleanplate.engine.remove.sampling import fit
from cleanplate.engine.remove.sampling.defocus import apply_defocus, fit_defocus
from cleanplate.engine.remove.sampling.region import FillRegion, list_cells
from cleanplate.engine.remove.sampling.sharpness import match_sharpness


@dataclass(frozen=True)
class FusionParameters:
    """A source's weight is 1 / (its relative ring error x its distance in frames)."""

    max_log_error: int = 6  # the relative log error is clipped to this magnitude
    grain_distance: int = 4  # frames added under pure grain, where averaging beats proximity


PARAMETERS = FusionParameters()


def fuse_layer(region: FillRegion, layer_index: int, sources: Sources, grain: Grain) -> FusedLayer:
    """Return the weighted mean, over `region.window`, of the sources of one motion layer."""
    space, is_foreground = region.space, layer_index > 0
    groups = _read_source_groups(region, layer_index, sources)
    maps = [source for group in groups for source in group]
    is_first = [index == 0 for group in groups for index in range(len(group))]
    images = [_load_source(region, source) for source in maps]
    grid = sample.LayerGrid(
        space.canvas[2:], region.grid.cells, region.grid.cell_size, is_foreground
    )
    fits = _fit_sources(region, grid, maps, images, is_first)
    passes = _plan_passes(region.frame, maps, is_first, sources, is_foreground)
    accumulate = partial(_accumulate_sources, region, grid, maps, passes, sources, grain)
    if is_foreground:
        return accumulate(images, fits)
    kernels = {
        index: kernel
        for index, source in enumerate(maps)
        if is_sharper(sources.fidelity, region.frame, source.frame)
        and (kernel := fit_defocus(region, source, images[index])) is not None
    }
    if kernels:
        fused = accumulate(images, fits)
        for index, kernel in kernels.items():
            estimate = np.where(fused.valid[..., None], fused.colour[0], np.float32(np.nan))
            estimate[..., :3] = (estimate[..., :3] - fits.lifts[index]) / fits.gains[index]
            images[index] = apply_defocus(region, maps[index], images[index], kernel, estimate)
        fits = _fit_sources(region, grid, maps, images, is_first)
    return accumulate(match_sharpness(region, maps, images), fits)


class _Step(NamedTuple):
    """One source's turn in the accumulation."""

    source_index: int
    starts_pass: bool  # each pass counts the sources of a pixel from the start
    is_fallback: bool  # its pass contributes only where no earlier pass did


def _plan_passes(
    frame: int, maps: list[SourceMap], is_first: list[bool], sources: Sources, is_foreground: bool
) -> list[_Step]:
    """Return the earlier and the later sources, the degraded ones from the best, then keyframes."""
    directions: list[list[int]] = []
    degraded: list[int] = []
    inpainted: list[int] = []
    for index, source in enumerate(maps):
        directions += [[]] if is_first[index] else []
        if source.kind == SourceKind.INPAINTED:
            inpainted.append(index)
        elif not is_foreground and is_degraded(sources.fidelity, frame, source.frame, source.kind):
            degraded.append(index)
        else:
            directions[-1].append(index)
    degraded.sort(key=lambda index: -sources.fidelity[maps[index].frame].detail)
    passes = [*((indices, False) for indices in directions), (degraded, True), (inpainted, True)]
    return [
        _Step(index, index == indices[0], is_fallback)
        for indices, is_fallback in passes
        for index in indices
    ]


def _accumulate_sources(
    region: FillRegion,
    grid: sample.LayerGrid,
    maps: list[SourceMap],
    steps: list[_Step],
    sources: Sources,
    grain: Grain,
    images: list[SourceImage],
    fits: fit.SourceFits,
) -> FusedLayer:
    space, device, is_foreground = region.space, region.images.device, grid.is_foreground
    shape, propagated = region.window.shape, None
    colours = device.allocate_zeros((len(region.images.channel_order), *shape, 4))
    totals = device.allocate_zeros((*shape, 4))
    for index, starts_pass, is_fallback in steps:
        source = maps[index]
        is_inpainted = source.kind == SourceKind.INPAINTED
        required_count = 1 if is_fallback or is_foreground else sources.required_count
        if starts_pass and is_fallback:
            is_filled = device.download_array(totals)[..., 0] > 0
            counts = device.upload_array(is_filled.astype(np.float32))
            propagated = is_filled if is_inpainted else None
        elif starts_pass:
            counts = device.allocate_zeros(shape)
        distance = max(abs(source.frame - region.frame), 1)
        field, limit = fits.fields[index].copy(), PARAMETERS.max_log_error
        weight = np.exp(-field[..., 3].clip(-limit, limit))
        field[..., 3] = weight / (distance + PARAMETERS.grain_distance * grain.variance_fraction**2)
        illumination = sample.Illumination(
            field,
            region.coarse_grid.cells,
            fits.gains[index],
            fits.lifts[index],
            space.black_offset,
            space.tone.is_scene_linear,
        )
        contribution = sample.SourceContribution(
            list_cells(source.cells, region.grid),
            required_count,
            0 if is_inpainted else grain.compute_resampled_fraction(source.positions),
            source.kind == SourceKind.CLEAN_PLATE,
        )
        warped = sample.WarpedSource(images[index], source.positions)
        sums = sample.Accumulators(region.window, counts, colours, totals)
        sample.accumulate_source(device, warped, grid, illumination, contribution, sums)

    weight, noise, clean, unlabelled_weight = np.moveaxis(device.download_array(totals), -1, 0)
    valid = weight > 0
    inverse = np.divide(1, weight, out=np.zeros_like(weight), where=valid)
    return FusedLayer(
        colour=device.download_array(colours) * inverse[..., None],
        valid=valid,
        grain_fraction=noise * inverse * inverse,
        clean_fraction=clean * inverse,
        inpainted=np.zeros_like(valid) if propagated is None else valid & ~propagated,
        observed=unlabelled_weight > 0,
        coverage=weight / np.maximum(unlabelled_weight, 1e-20),
        source_frames=sorted({source.frame for source in maps}),
    )


def _read_source_groups(
    region: FillRegion, layer_index: int, sources: Sources
) -> list[list[SourceMap]]:
    """Return the earlier, the later and the inpainted sources, cropped to `region.grid`."""
    lists = [sources.lists[layer_index, direction] for direction in DIRECTIONS]
    lists += [] if layer_index else [region.images.keyframes.lists]
    groups = [source_lists.read_sources(region.frame) for source_lists in lists]
    if groups[0] and groups[0][0].frame == region.frame:  # its own clean plate comes first
        own, grid = groups[0][0], region.space.get_grid(region.frame)
        excluded = region.images.read_excluded(region.frame, region.window, own.kind) & region.hole
        unpainted = dilate_mask(grid.downsample_image(excluded, region.window) > 0, 1)
        others = ([s._replace(cells=s.cells & unpainted) for s in group] for group in groups)
        groups = [
            [own],
            *([s for s in group if s.cells.any() and s[:2] != own[:2]] for group in others),
        ]
    frame_grid = region.space.get_grid(region.frame)

    def crop_source(source: SourceMap) -> SourceMap:
        positions = np.ascontiguousarray(region.grid.crop_field(source.positions, frame_grid))
        cells = region.grid.crop_field(source.cells, frame_grid) & region.target_cells
        return source._replace(positions=positions, cells=cells)

    return [list(map(crop_source, group)) for group in groups]


def _load_source(region: FillRegion, source: SourceMap) -> SourceImage:
    window = compute_bounding_window(source.positions, 3 * region.grid.cell_size + 4)
    return region.images.load_image(source.frame, window, source.kind)


def _fit_sources(
    region: FillRegion,
    grid: sample.LayerGrid,
    maps: list[SourceMap],
    images: list[SourceImage],
    is_first: list[bool],
) -> fit.SourceFits:
    """Compare every source with the target on the ring, and with the others in the hole."""
    device, cells = region.images.device, list_cells(region.coarse_ring, region.coarse_grid)
    if not len(cells) or not maps:
        fields = np.zeros((len(maps), *region.coarse_grid.shape, 4), np.float32)
        return fit.SourceFits(np.ones((len(maps), 3)), np.zeros((len(maps), 3)), fields, fields)
    warped = [sample.WarpedSource(a, b.positions) for a, b in zip(images, maps, strict=True)]
    sums = device.download_array(sample.compare_cells(device, region.plate, warped, grid, cells))
    fits = fit.fit_sources(region, sums, [not first for first in is_first])
    if grid.is_foreground or len(maps) < 2 or not fit.has_exposure_change(region, fits):
        return fits

    hole = dilate_mask(region.coarse_grid.downsample_image(region.hole, region.window) > 0, 1)
    nodes = region.coarse_grid.nodes[hole][None]
    points = np.concatenate([nodes, *(region.grid.sample_field(s.positions, nodes) for s in maps)])
    colours = region.images.sample_images([region.plate, *images], points)[..., :3]
    frames = [region.frame, *(source.frame for source in maps)]
    for colour, positions, frame in zip(colours, points, frames, strict=True):
        colour[region.images.find_occluded_points(frame, positions)] = np.nan
    samples = np.full((len(points), *hole.shape, 3), np.nan, np.float32)
    samples[:, hole] = colours
    ranks = [(s.kind == SourceKind.INPAINTED, abs(s.frame - region.frame)) for s in maps]
    order = sorted(range(len(ranks)), key=ranks.__getitem__)
    fit.match_overlaps(region, fits, samples[0], samples[1:], order)
    return fits
