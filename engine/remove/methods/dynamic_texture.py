"""Detect dynamic texture (water, smoke, fire) around a hole, which propagation cannot reproduce.

On a few probe frames, the detail around the hole is compared with that of a later frame, warped by
the background's motion. Occluders and parallax also fail that test, but pass it under free flow.
"""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import GridField, Image, Mask
from cleanplate.engine.image.grid import PIXELS_PER_CELL, Grid, dilate_mask
from cleanplate.engine.image.window import crop_or_pad
from cleanplate.engine.inpainting.volume import quantise_tone_mapped
from cleanplate.engine.motion.flow import compute_dense_flow
from cleanplate.engine.motion.warp import compute_bounding_window
from cleanplate.engine.poisson import interpolate_field
from cleanplate.engine.remove.methods.protocol import FillInputs
from cleanplate.engine.remove.working_space import WorkingSpace
from cleanplate.engine.storage.scratch import ScratchFile


@dataclass(frozen=True)
class TextureParameters:
    """A loss is the fraction of the detail's energy that differs between two frames."""

    probe_stride: int = 10  # frames between probes
    probe_distance: int = 4  # between the two frames of a probe
    noise_floor: float = 2.0  # detail energy, in squared tone-mapped values
    data_weight: float = 0.02  # losses are pooled over about 1 / sqrt(data_weight) cells
    strong_loss: float = 0.52  # detects dynamic texture
    weak_loss: float = 0.38  # gives its extent
    ramp_width: float = 0.1  # of both thresholds
    min_hole_fraction: float = 0.15  # that must exceed `strong_loss`
    max_energy_ratio: float = 3.0  # of the two frames' detail; more is a fade or a change of focus
    min_flow_cells: int = 16  # the minimum grid side for flow estimation


PARAMETERS = TextureParameters()


@dataclass(frozen=True)
class DynamicTexture:
    """The result of the probes, interpolated in time."""

    space: WorkingSpace
    probes: list[int]
    dynamic_probes: set[int]
    fields: ScratchFile  # 0 to 1, on the grid of each of `dynamic_probes`

    @property
    def frames(self) -> list[int]:
        """The hole frames that have dynamic texture."""
        return [frame for frame in self.space.hole_frames if self._find_probes(frame)]

    def compute_field(self, frame: int) -> GridField:
        """Return the degree of dynamic texture (0 to 1) on the grid of `frame`."""
        grid = self.space.get_grid(frame)
        field = np.zeros(grid.shape, np.float32)
        for probe, weight in self._find_probes(frame):
            field += weight * self.space.get_grid(probe).sample_field(
                self.fields[probe], grid.nodes
            )
        return field

    def _find_probes(self, frame: int) -> list[tuple[int, float]]:
        """Return the dynamic probes adjacent to `frame`, with their interpolation weights."""
        index = bisect_right(self.probes, frame)
        adjacent = self.probes[max(0, index - 1) : index + 1]
        phase = (frame - adjacent[0]) / (adjacent[1] - adjacent[0]) if len(adjacent) == 2 else 0
        pairs = zip(adjacent, (1 - phase, phase), strict=False)
        return [
            (probe, weight) for probe, weight in pairs if weight and probe in self.dynamic_probes
        ]


def detect_dynamic_texture(inputs: FillInputs, context: ExecutionContext) -> DynamicTexture:
    """Probe the subshot. Two consecutive probes must agree, since one may be an occluder."""
    space, fields = inputs.images.space, ScratchFile()
    if len(space.frames) <= PARAMETERS.probe_distance:
        return DynamicTexture(space, [], set(), fields)
    probes = space.select_hole_frames(max(3, len(space.hole_frames) // PARAMETERS.probe_stride))

    def run_probe(frame: int) -> None:
        if (field := _probe_frame(inputs, frame)) is not None:
            fields[frame] = field

    context.run_parallel("Checking the background", run_probe, probes)
    confirmed = [pair for pair in pairwise(probes) if all(probe in fields for probe in pair)]
    return DynamicTexture(space, probes, {probe for pair in confirmed for probe in pair}, fields)


def _probe_frame(inputs: FillInputs, frame: int) -> GridField | None:
    """Return the degree of dynamic texture on the frame's grid, or None if too little is in it."""
    space, grain, grid = inputs.images.space, inputs.grain, inputs.images.space.get_grid(frame)
    noise_floor = PARAMETERS.noise_floor + 0.5 * (grain.strength * grain.variance_fraction) ** 2
    hole = space.compute_hole_coverage(frame) > 0

    def pool_loss(loss: GridField, confidence: GridField) -> GridField:
        weights = PARAMETERS.data_weight * (confidence + 0.02)  # the prior is no loss
        values = loss * PARAMETERS.data_weight * confidence / weights
        return interpolate_field(inputs.images.device, values[..., None], weights)[..., 0]

    def is_dynamic(pooled: GridField) -> bool:
        degree = _threshold_loss(pooled, PARAMETERS.strong_loss)
        return bool(degree[hole].mean() >= PARAMETERS.min_hole_fraction)

    target, source = _load_aligned_pair(inputs, frame)
    valid = np.isfinite(target + source)
    target, source = _extract_detail(target, valid), _extract_detail(source, valid)
    weaker, stronger = sorted(np.square(detail).sum() for detail in (target, source))
    if stronger > PARAMETERS.max_energy_ratio * weaker:
        return None
    loss, confidence = _compute_loss(grid, target, source, valid, noise_floor)
    if not is_dynamic(pool_loss(loss, confidence)):
        return None
    if min(grid.shape) >= PARAMETERS.min_flow_cells:
        first, second = (quantise_tone_mapped(128 + 3 * detail) for detail in (target, source))
        positions = compute_dense_flow(inputs.flow, first, second, fast=True)
        positions += np.indices(valid.shape, np.float32)[::-1].transpose(1, 2, 0)
        source = cv2.remap(source, positions, None, cv2.INTER_LINEAR)
        valid &= cv2.remap(valid.astype(np.float32), positions, None, cv2.INTER_LINEAR) > 0.99
        flow_loss, flow_confidence = _compute_loss(grid, target, source, valid, noise_floor)
        min_loss: GridField = np.minimum(loss, flow_loss)
        mean_loss = (loss + min_loss) / 2
        loss = np.where(flow_confidence > 0, mean_loss, loss)
        confidence = np.minimum(confidence, flow_confidence)
    pooled = pool_loss(loss, confidence)
    return _threshold_loss(pooled, PARAMETERS.weak_loss) if is_dynamic(pooled) else None


def _load_aligned_pair(inputs: FillInputs, frame: int) -> tuple[Image, Image]:
    """Return the grey of `frame` over its grid, and that of a nearby frame warped onto it."""
    space, distance = inputs.images.space, PARAMETERS.probe_distance
    frames, grid = space.frames, space.get_grid(frame)
    other = frame + distance if frame + distance in frames else max(frame - distance, frames[0])
    other = frames[-1] if other == frame else other
    size = tuple(PIXELS_PER_CELL * cells for cells in grid.size)
    positions = cv2.resize(inputs.layers[0].compute_warp(frame, other).positions, size)
    image = inputs.grey.load_image(frame, grid.window)
    target = crop_or_pad(image.pixels, image.window, space.convert_to_working(grid.window), np.nan)
    image = inputs.grey.load_image(other, compute_bounding_window(positions, 2))
    positions = (positions + 0.5) / space.scale - np.array(image.window[:2], np.float32) - 0.5
    source = cv2.remap(image.pixels, positions, None, cv2.INTER_LINEAR, borderValue=(np.nan,))
    if space.has_keep_matte:
        keep_mask = cv2.resize(space.masks.keep.read_mask(frame, grid.window), size)
        source[dilate_mask(keep_mask, 4) > 0] = np.nan
    return target, source


def _compute_loss(
    grid: Grid, target: Image, source: Image, valid: Mask, noise_floor: float
) -> tuple[GridField, GridField]:
    """Return each cell's loss and the confidence in it, both from 0 to 1."""
    weight = valid.astype(np.float32)
    difference = target - source
    images: list[Image] = [weight, target * target + source * source, difference * difference]
    coverage, energy, error = (
        cv2.blur(cv2.resize(image * weight, grid.size, interpolation=cv2.INTER_AREA), (3, 3))
        for image in images
    )
    noise = noise_floor * coverage + 1e-6
    loss, confidence = error / (energy + noise), (coverage > 0.4) * energy / (energy + 2 * noise)
    return np.minimum(loss, 1), confidence


def _threshold_loss(loss: GridField, threshold: float) -> GridField:
    return np.asarray(np.clip((loss - threshold) / PARAMETERS.ramp_width + 0.5, 0, 1), np.float32)


def _extract_detail(grey: Image, valid: Mask) -> Image:
    """Return a band-pass that rejects grain and illumination; zero outside `valid`."""
    weight, known = valid.astype(np.float32), np.where(valid, grey, np.float32(0))
    fine, coarse = (
        cv2.blur(known, size) / (cv2.blur(weight, size) + 1e-6) for size in ((3, 3), (11, 11))
    )
    return np.asarray((fine - coarse) * weight)
