"""The layers stage: the motion layers of a subshot, and the occluders on each frame."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from cleanplate.cl_kernels.device import Device
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import GridField
from cleanplate.engine.image.grid import Grid, dilate_mask
from cleanplate.engine.motion.change import CHANGED, UNKNOWN
from cleanplate.engine.poisson import interpolate_field
from cleanplate.engine.remove.results import MotionLayer, Occluders, PairMotions
from cleanplate.engine.remove.working_space import WorkingSpace
from cleanplate.engine.storage.scratch import ScratchFile


@dataclass(frozen=True)
class LayerParameters:
    """The detection and extent of the foreground."""

    min_evidence: float = 0.4  # at which a cell is a moving occluder
    margin_occlusion: float = 0.96  # below 1, so that an occluder's margin is the better fallback
    padding_cells: int = 20  # beyond a frame's grid, for an occluder that is partly on it
    distant_gap_cells: int = 4  # the radius of the flat areas that belong to a distant occluder
    distant_margin_cells: int = 2
    extrapolation_frames: int = 6  # over which masked foreground keeps its relative motion
    keep_history_frames: int = 4  # on each side, in which a kept object predicts foreground
    min_foreground_cells: int = 8  # of the hole, adjacent to foreground
    keep_radius_cells: int = 14  # by which a kept object may extend into the hole
    occluder_radius_cells: int = 5  # the same for a moving occluder
    limb_radius_cells: int = 12  # within which motion outliers belong to a moving occluder


PARAMETERS = LayerParameters()


def build_layers(
    space: WorkingSpace, pairs: PairMotions, device: Device, context: ExecutionContext
) -> tuple[tuple[MotionLayer, ...], Occluders]:
    """Return the layers that cover part of a hole, from back to front, and the occluders."""
    background = MotionLayer(0, pairs, (pairs.background,), space.get_grid)
    residuals = pairs.foreground, _extrapolate_motion(pairs), pairs.background
    foreground = replace(background, index=1, residuals=residuals, coverage=ScratchFile())
    occluders = Occluders()

    def detect_occluders(frame: int) -> None:
        moving, occlusion = _detect_occluders(background, foreground, frame, device)
        if moving.any():
            occluders.moving[frame] = moving
        grid, canvas_grid = space.get_grid(frame), space.canvas_grid
        distant = PARAMETERS.margin_occlusion * _detect_distant_occluders(space, pairs, frame)
        field = distant.astype(np.float32)
        if occlusion.any():
            margin = PARAMETERS.margin_occlusion * dilate_mask(occlusion, 1)
            occlusion = np.maximum(-dilate_mask(-occlusion, 1), margin)
            padding = PARAMETERS.padding_cells
            padded = Grid(grid.window.expand_window(padding * grid.cell_size), grid.cell_size)
            occlusion = canvas_grid.crop_field(np.pad(occlusion, padding, "edge"), padded)
            field = np.maximum(field, occlusion)
        if field.any():
            occluders.occlusion[frame] = field

    def compute_coverage(frame: int) -> None:
        hole = background.coverage[frame] = space.compute_hole_coverage(frame) > 0
        coverage = _compute_foreground_coverage(space, occluders, frame, hole)
        if coverage.any():
            foreground.coverage[frame] = coverage

    context.run_parallel("Finding foreground", detect_occluders, space.frames)
    context.run_parallel("Assigning layers", compute_coverage, space.hole_frames)
    has_foreground = any(frame in foreground.coverage for frame in space.hole_frames)
    return (background, foreground) if has_foreground else (background,), occluders


def _extrapolate_motion(pairs: PairMotions) -> ScratchFile:
    """Return foreground residuals for untracked pairs, from the nearest tracked pair."""
    residuals, radius = ScratchFile(), PARAMETERS.extrapolation_frames
    tracked = {frame for frame in pairs.grids if frame in pairs.foreground}
    for frame in pairs.grids.keys() - tracked:
        if nearby := tracked.intersection(range(frame - radius, frame + radius + 1)):
            other = min(nearby, key=lambda other: (abs(other - frame), other))
            relative = pairs.foreground[other] - pairs.background[other]
            relative = pairs.grids[other].sample_field(relative, pairs.grids[frame].nodes)
            residuals[frame] = pairs.background[frame] + relative
    return residuals


def _detect_occluders(
    background: MotionLayer, foreground: MotionLayer, frame: int, device: Device
) -> tuple[GridField, GridField]:
    """Return the moving occluders of `frame` and its occlusion mask, from both adjacent pairs."""
    pairs, grid, previous = background.pairs, background.get_grid(frame), frame - 1
    evidence, outliers = [], [np.full(grid.shape, np.nan, np.float32)]
    if pair_grid := pairs.grids.get(frame):
        evidence.append(grid.crop_field(pairs.evidence[frame], pair_grid))
        outliers.append(grid.crop_field(pairs.outliers[frame], pair_grid))
    if pair_grid := pairs.grids.get(previous):
        earlier = pairs.evidence[previous]
        positions = background.compute_warp(frame, previous).positions
        evidence.append(pair_grid.sample_field(np.minimum(earlier, 0), positions, 0))
        outliers.append(pair_grid.sample_field(pairs.outliers[previous], positions, np.nan))
        if previous in pairs.foreground:
            positions = foreground.compute_warp(frame, previous).positions
            evidence.append(pair_grid.sample_field(np.maximum(earlier, 0), positions, 0))
    # Background that is being occluded or disoccluded is an outlier in one direction only.
    is_outlier = (np.fmin.reduce(outliers) > 0.3).astype(np.float32)
    occlusion = dilate_mask((cv2.blur(is_outlier, (3, 3)) > 0.6).astype(np.float32), 1)
    if not (evidence and np.max(evidence) > PARAMETERS.min_evidence):
        return np.zeros_like(occlusion), occlusion
    positive, negative = np.maximum(evidence, 0).sum(axis=0), -np.minimum(evidence, 0).sum(axis=0)
    background_prior = np.where(dilate_mask(positive > PARAMETERS.min_evidence, 4), 0.01, 0.11)
    weight = positive + negative + background_prior
    probability = interpolate_field(device, (positive / weight)[..., None], 2 * weight)[..., 0]
    moving = np.clip((probability - 0.5) * 4 + 0.5, 0, 1)
    return moving, np.maximum(occlusion, moving)


def _detect_distant_occluders(space: WorkingSpace, pairs: PairMotions, frame: int) -> GridField:
    """Return the cells (bool) of the canvas grid, off the frame's own, that the camera misses.

    Dense motion does not reach them, but a distant frame's hole may be filled from there.
    """
    canvas_grid, gap = space.canvas_grid, PARAMETERS.distant_gap_cells
    change = np.full(canvas_grid.shape, UNKNOWN, np.uint8)
    for index, pair in enumerate((frame, frame - 1)):
        if pair in pairs.changes:
            change = np.minimum(change, pairs.changes.read_rows(pair, index, 1)[0])
    changed = dilate_mask(change == CHANGED, gap + PARAMETERS.distant_margin_cells)
    grid = space.get_grid(frame)
    return ~(dilate_mask(~changed, gap) | canvas_grid.crop_field(np.ones(grid.shape, bool), grid))


def _compute_foreground_coverage(
    space: WorkingSpace, occluders: Occluders, frame: int, hole: GridField
) -> GridField:
    """Return the cells of `hole` (bool) into which a foreground object may extend."""
    grid, objects = space.get_grid(frame), np.zeros_like(hole)
    if space.has_keep_matte:
        radius, history = PARAMETERS.keep_radius_cells, PARAMETERS.keep_history_frames
        for other in range(frame - history, frame + history + 1):
            if other in space.frames:
                objects |= grid.downsample_image(space.masks.keep.read_mask(other, grid.window)) > 0
    else:
        radius = PARAMETERS.occluder_radius_cells
        for other in frame - 1, frame, frame + 1:
            if other in occluders.moving:
                objects |= grid.crop_field(occluders.moving[other], space.get_grid(other)) > 0.5
        if objects.any() and frame in occluders.occlusion:
            occlusion = grid.crop_field(occluders.occlusion[frame], space.canvas_grid)
            objects |= (occlusion > 0.5) & dilate_mask(objects, PARAMETERS.limb_radius_cells)
    if np.count_nonzero(hole & dilate_mask(objects, 2)) < PARAMETERS.min_foreground_cells:
        return np.zeros_like(hole)
    return np.asarray(hole & dilate_mask(objects, radius))
