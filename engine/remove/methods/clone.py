"""The `clone` method: fill moving texture with large regions of it from elsewhere in the shot.

Whole regions keep the size, speed and grain of real waves. Each run of frames has its own regions,
and cross-fades into the next.
"""

import threading
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import cv2
import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.grid import Grid, compute_distance_map
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.inpainting.compositing import Composite
from cleanplate.engine.inpainting.shift_map import Region
from cleanplate.engine.remove.methods.clone_plan import ClonePlan, plan_clone
from cleanplate.engine.remove.methods.clone_sources import CloneSources
from cleanplate.engine.remove.methods.dynamic_texture import DynamicTexture
from cleanplate.engine.remove.methods.protocol import FillInputs
from cleanplate.engine.remove.patch import Origin
from cleanplate.engine.remove.results import Fill
from cleanplate.engine.remove.sampling.region import FillRegion
from cleanplate.engine.remove.seam import measure_seam


@dataclass(frozen=True)
class CloneParameters:
    """The runs of frames, and the blending of their regions."""

    run_frames: int = 6  # from the start of one run to the next
    fade_frames: int = 5  # by which a run overlaps the next
    detail_side: int = 15  # working pixels: finer detail keeps its contrast in a cross-fade
    estimate_sigma: float = 1  # voxels: broader colour follows the consensus of the sources
    mirror_width: float = 1  # voxels, over which the plate is continued by reflection
    whole_fraction: float = 0.85  # a hole with more moving texture than this is cloned whole


PARAMETERS = CloneParameters()


class CloneMethod:
    """A FillMethod that replaces the whole hole, or only `selection` if that is given."""

    def __init__(
        self, inputs: FillInputs, context: ExecutionContext, selection: DynamicTexture | None = None
    ) -> None:
        self._inputs, self._context, self._selection = inputs, context, selection
        self._frames = set(selection.frames if selection else inputs.images.space.hole_frames)
        self._runs = plan_runs(inputs.images.space.frames)
        self._plans: dict[range, ClonePlan | None] = {}  # of the latest runs
        self._sources = CloneSources(inputs.images, inputs.layers[0], inputs.flow)
        self._lock = threading.Lock()

    @property
    def propagated_frames(self) -> list[int]:
        """The hole frames that are not wholly moving texture, and so may need keyframes."""
        return [n for n in self._inputs.images.space.hole_frames if not self._is_whole(n)]

    def plan_chunks(self) -> list[list[int]]:
        """Return the runs of hole frames that need the same plans."""
        hole_frames = self._inputs.images.space.hole_frames
        return [list(frames) for _, frames in groupby(hole_frames, self._find_runs)]

    def prepare_chunk(self, frames: list[int]) -> None:
        """Plan the runs that contain `frames`, and release the others."""
        self._get_plans(frames[0])

    def compute_fill(self, frame: int) -> Fill:
        """See `FillMethod`."""
        images, plans = self._inputs.images, self._get_plans(frame)
        if not plans:
            return self._inputs.propagate_fill(frame)
        space, region = images.space, FillRegion(images, frame)
        window, hole = region.window, region.hole
        plate = self._sources.read_source(frame, window, is_source=False)
        composite, estimate, source_frames = self._composite_regions(frame, window, plans, plate)
        fraction = self._compute_fraction(frame, window) * composite.coverage
        base, known, fill = plate[0][0], plate[1], None
        if fraction[hole].min() < 1 or images.clean_plates or space.has_keep_matte:
            fill = self._inputs.propagate_fill(frame)
            fraction *= fill.origin != Origin.CLEAN_PLATE
            if space.has_keep_matte:  # a kept object is rebuilt from its own pixels
                fraction *= 1 - fill.foreground_alpha
            base = np.where(hole[..., None], fill.colour[0], base)
            known = known | (hole & (fraction == 0) & (fill.foreground_alpha == 0))
        sigma = PARAMETERS.estimate_sigma * _get_voxel_side(plans)
        cloned = composite.blend_into(images.device, base, known, estimate, sigma)
        if fill:
            return _mix_fills(fill, cloned, fraction, source_frames)
        ring, zeros = plate[1] & composite.coverage, np.zeros(window.shape, np.float32)
        seam = measure_seam(space, region.grid, window, base, cloned[0], hole, ring)
        origin = np.full(window.shape, Origin.PATCH, np.uint8)
        return Fill(
            window, region.grid, cloned, zeros + 1, origin, zeros, seam, sorted(source_frames)
        )

    def _composite_regions(
        self, frame: int, window: Window, plans: dict[range, ClonePlan], plate: tuple[Image, Mask]
    ) -> tuple[Composite, Image, set[int]]:
        """Return the composite over `window`, its expected colour, and the frames that it uses."""
        space, groups, known = self._inputs.images.space, *plate
        side = PARAMETERS.detail_side * space.scale
        composite = Composite(window, len(groups), space.tone, side)
        distance = compute_distance_map(known)
        mirrored = np.exp(-np.square(distance / (PARAMETERS.mirror_width * _get_voxel_side(plans))))
        source_frames, estimates, fades = {frame}, [], []
        for run, plan in plans.items():
            fade, regions = _compute_fade(run, frame, space.frames), list(plan.list_regions(frame))
            weights = [crop_or_pad(region.weight, region.window, window) for region in regions]
            factor: Mask = fade * (1.001 - mirrored) / (np.sum(weights, axis=0) + 1e-12)
            for region in regions:
                weight = region.weight * crop_or_pad(factor, window, region.window)
                read_source = partial(self._sources.read_source, region.source_index)
                composite.add_region(region._replace(weight=weight), read_source)
                source_frames.add(region.source_index)
            estimates.append(plan.estimate_colour(frame, window))
            fades.append(fade)
        if known.any():
            read_plate = partial(self._sources.read_source, frame, is_source=False)
            weight = mirrored * (mirrored > 0.01) * composite.coverage
            composite.add_region(
                Region(window, weight, frame, np.eye(2, 3), _compute_reflection(known)), read_plate
            )
        return composite, np.average(estimates, 0, fades).astype(np.float32), source_frames

    def _find_runs(self, frame: int) -> list[range]:
        return [run for run in self._runs if frame in run and frame in self._frames]

    def _get_plans(self, frame: int) -> dict[range, ClonePlan]:
        with self._lock:
            if (runs := self._find_runs(frame)) and runs != list(self._plans):
                self._plans = {
                    run: self._plans[run] if run in self._plans else self._plan_run(run)
                    for run in runs
                }
            return {run: plan for run in runs if (plan := self._plans[run])}

    def _plan_run(self, run: range) -> ClonePlan | None:
        inputs, holes = self._inputs, self._inputs.images.space.masks.hole

        def read_target(frame: int, window: Window) -> Mask:
            hole = holes.read_mask(frame, window) > 0
            return np.asarray(hole & (self._compute_fraction(frame, window) > 0))

        with inputs.images.device.use_all_cores():
            return plan_clone(
                inputs, self._sources, run, read_target, self._context.check_cancelled
            )

    def _is_whole(self, frame: int) -> bool:
        if self._selection is None:
            return True
        hole = self._inputs.images.space.compute_hole_coverage(frame) > 0
        return bool(self._selection.compute_field(frame)[hole].mean() > PARAMETERS.whole_fraction)

    def _compute_fraction(self, frame: int, window: Window) -> Mask:
        """Return how much of each pixel is moving texture, from 0 to 1."""
        if self._selection is None or self._is_whole(frame):
            return np.ones(window.shape, np.float32)
        grid = self._inputs.images.space.get_grid(frame)
        return grid.upsample_field(self._selection.compute_field(frame), window)


def plan_runs(frames: range) -> list[range]:
    """Return runs that cover `frames`, and overlap by the length of a fade."""
    length, fade = PARAMETERS.run_frames, PARAMETERS.fade_frames
    starts = frames[: max(1, len(frames) - fade - length // 2) : length]
    stops = [*(start + fade for start in starts[1:]), frames.stop]
    return [range(start, stop) for start, stop in zip(starts, stops, strict=True)]


def _get_voxel_side(plans: dict[range, ClonePlan]) -> float:
    return sum(plan.scale for plan in plans.values()) / len(plans)


def _compute_reflection(known: Mask) -> Image:
    """Return the whole-pixel displacement that mirrors each pixel in the edge of `known`."""
    _, labels = cv2.distanceTransformWithLabels(
        (~known).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    nodes = Grid(Window(0, 0, *known.shape[::-1]), 1).nodes
    nearest: Image = nodes[known].take(np.asarray(labels, np.intp) - 1, axis=0)
    return np.asarray(np.rint(cv2.blur(2 * (nearest - nodes), (3, 3))) * ~known[..., None])


def _mix_fills(fill: Fill, cloned: Image, fraction: Mask, source_frames: set[int]) -> Fill:
    """Return the propagated `fill` with `fraction` of it replaced."""
    # The clone already meets the plate, so the seam needs no correction there.
    remaining: Mask = 1 - fill.grid.downsample_image(fraction, fill.window).clip(0, 1)
    difference, error = fill.seam.difference * remaining[..., None], fill.seam.error * remaining
    change: Image = cloned - fill.colour
    return replace(
        fill,
        colour=fill.colour + fraction[..., None] * change,
        grain_fraction=fill.grain_fraction + fraction * (1 - fill.grain_fraction),
        origin=np.where(fraction > 0.5, np.uint8(Origin.PATCH), fill.origin),
        seam=fill.seam._replace(difference=difference, error=error),
        source_frames=sorted(source_frames.union(fill.source_frames)),
    )


def _compute_fade(run: range, frame: int, frames: range) -> float:
    """Return the weight of `run` at `frame`. The weights of overlapping runs add up to 1."""
    rise = frame - run.start + 1 if run.start > frames.start else np.inf
    fall = run.stop - frame if run.stop < frames.stop else np.inf
    return float(min(rise, fall, PARAMETERS.fade_frames + 1) / (PARAMETERS.fade_frames + 1))
