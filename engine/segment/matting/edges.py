"""Draw an object's matte at the plate's resolution, from one plate and its stored shape."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.grid import select_components
from cleanplate.engine.image.window import Window
from cleanplate.engine.opencv_state import isolate_opencv
from cleanplate.engine.segment.crops import CropSampler
from cleanplate.engine.segment.logit_mask import LogitMask
from cleanplate.engine.segment.mask_ops import (
    compute_distance,
    compute_mean_side,
    create_pixel_grid,
    dilate_mask,
    sample_image,
)
from cleanplate.engine.segment.matting.blur import MotionBlur
from cleanplate.engine.segment.prompts import EFFECT_NAMES
from cleanplate.engine.segment.wire_fit import Wire
from cleanplate.engine.storage.store import Record


class EdgeParameters(NamedTuple):
    """The three edge modes. Cells are those of the object's logits; pixels are the plate's."""

    max_working_side_pixels: int = 600  # the mean side of the grid for colours and blur
    edge_sigma_pixels: float = 0.7
    ridge_gain: float = 0.3  # restores parts thinner than a cell
    max_ridge_logit: float = 1.5
    foreground_logit: float = 2  # `tight` samples the object's colour above this
    background_logit: float = -3  # and the background's below this
    colour_gain_range: tuple[float, float] = 3, 10  # limits the logits that colour adds
    tight_logit: float = -0.1
    uncertain_logit: float = -2.5  # `cover` includes adjoining logits above this
    uncertain_radius_cells: float = 4
    min_cover_alpha: float = 0.01
    fragment_extent_fraction: float = 0.3  # of the object's outward blur extent
    fringe_pixels: float = 1.5  # the spread of an edge by the lens and the codec
    fringe_cells: float = 0.15
    blur_alpha_range: tuple[float, float] = 0.002, 0.998  # `soft` treats this as blurred
    opaque_fraction: float = 0.97  # of the highest blurred alpha
    alpha_noise_floor: float = 0.03  # grain is not transparency
    colour_noise_variance: float = 600.0  # in squared 8-bit RGB distance
    min_sample_coverage: float = 0.99  # of a working pixel whose colour is sampled
    colour_sigma_steps: float = 1.5  # in working pixels
    colour_tail_weight: float = 0.03  # of each coarser level
    max_blur_samples: int = 12  # on each side
    wire_cover_padding_pixels: float = 0.5
    wire_tight_padding_pixels: float = 0.25


EDGE = EdgeParameters()
STORED_EFFECT_NAMES = *EFFECT_NAMES, "remainder", "soft_shadow"


@dataclass(frozen=True)
class ObjectShape:
    """One object on one frame, as a solve stores it."""

    object_mask: LogitMask
    wires: Wire  # the visible wires, stacked on axis 0
    blur: MotionBlur
    effects: Mapping[str, LogitMask] = field(default_factory=dict)  # by STORED_EFFECT_NAMES

    @staticmethod
    def from_record(record: Record, index: int) -> "ObjectShape":
        """Return the shape of the object at `index` from a frame record."""
        mask, wires = LogitMask.from_record(record, f"{index}."), record[f"{index}.wires"]
        effects = {
            name: LogitMask.from_record(record, f"{index}.{name}.")
            for name in STORED_EFFECT_NAMES
            if f"{index}.{name}.window" in record
        }
        return ObjectShape(mask, wires, MotionBlur.from_record(record, f"{index}.blur."), effects)

    def drop_soft_shadow(self) -> "ObjectShape":
        """Return the shape with only the part of its shadow that cannot be relit."""
        effects = dict(self.effects)
        if (soft_shadow := effects.pop("soft_shadow", None)) and "shadow" in effects:
            effects["shadow"] = effects["shadow"].subtract_mask(soft_shadow)
        return replace(self, effects=effects)

    def to_record(self, index: int) -> Record:
        """Return the arrays of a frame record that store this shape as the object at `index`."""
        record = self.object_mask.to_record(f"{index}.") | {f"{index}.wires": self.wires}
        for name, mask in self.effects.items():
            record |= mask.to_record(f"{index}.{name}.")
        return record | self.blur.to_record(f"{index}.blur.")


@isolate_opencv()
def draw_matte(shape: ObjectShape, plate: Image, sampler: CropSampler, edge: str) -> Mask:
    """Return the float32 matte (height, width) of `shape`, from 0 to 1, on the full-frame `plate`.

    `edge` is "cover", "tight" or "soft". Only "cover" includes the shape's effects.
    """
    matte = np.zeros(plate.shape[:2], np.float32)
    if not shape.object_mask.is_empty:
        drawer = _EdgeDrawer(shape, plate, sampler)
        modes = {"cover": drawer.draw_cover, "tight": drawer.draw_tight, "soft": drawer.draw_soft}
        matte[drawer.window.slices] = modes[edge]()
    for wire in shape.wires:
        _draw_wire(matte, wire, edge)
    for mask in shape.effects.values() if edge == "cover" else ():
        draw_effect(matte, mask)
    return matte


def draw_effect(matte: Mask, effect: LogitMask) -> Mask:
    """Set the full-frame `matte` to 1 within `effect`, in place, and return it."""
    window = effect.box.expand_window(int(max(effect.cell_size))) & Window(0, 0, *matte.shape[::-1])
    if not window.is_empty:
        is_effect = effect.resample_logits(window) > 0
        matte[window.slices][is_effect] = 1
    return matte


class _EdgeDrawer:
    """Draws the mattes of an object's mask, without its wires, over `window` of the canvas."""

    def __init__(self, shape: ObjectShape, plate: Image, sampler: CropSampler) -> None:
        mask, blur = shape.object_mask, shape.blur
        self._blur, self._cell_side = blur, max(1.0, float(np.mean(mask.cell_size)))
        margin = int(blur.max_speed * blur.outward_extent + 6 * self._cell_side) + 8
        bounds = mask.compute_bounds(EDGE.uncertain_logit) | blur.fragments.box
        self.window = bounds.expand_window(margin) & sampler.shot.canvas
        self._image = sampler.view.convert_to_srgb(plate[self.window.slices])
        # Colours and blur are computed on a working grid about twice as fine as the logits.
        min_step = compute_mean_side(self.window) / EDGE.max_working_side_pixels
        self._step = max(1.0, self._cell_side / 2, float(min_step))
        self._working_size = [max(1, round(side / self._step)) for side in self.window[2:]]
        self._is_exact = mask.cell_size == (1, 1)  # an exact key mask
        mask = mask if self._is_exact else _boost_thin_parts(mask)
        self._logits = mask.resample_logits(self.window)

    def draw_tight(self) -> Mask:
        """Return the boolean mask with its edge moved to where the plate's colours change."""
        logits = self._logits
        if self._is_exact:
            return logits > 0
        band = _compute_edge_band(logits > 0, self._cell_side + 1)
        foreground, background = logits > EDGE.foreground_logit, logits < EDGE.background_logit
        alpha, confidence = self._estimate_alpha(foreground, background, band)
        evidence = np.zeros_like(logits)
        evidence[band] = confidence * (2 * alpha - 1)
        evidence = cv2.GaussianBlur(evidence, (0, 0), EDGE.edge_sigma_pixels)
        gain = np.clip(self._cell_side, *EDGE.colour_gain_range)
        return np.asarray(logits + gain * evidence > EDGE.tight_logit)

    def draw_cover(self) -> Mask:
        """Return the tight mask extended by uncertain cells, motion blur and a fringe."""
        tight, blur = self.draw_tight(), self._blur
        mask = tight | (self._logits > 0)
        uncertain = select_components(self._logits > EDGE.uncertain_logit, mask)
        mask |= uncertain & dilate_mask(mask, EDGE.uncertain_radius_cells * self._cell_side)
        mask |= self._blur_mask(tight, blur.outward_extent) > EDGE.min_cover_alpha
        if not blur.fragments.is_empty:
            fragments = blur.fragments.resample_logits(self.window) > 0
            extent = EDGE.fragment_extent_fraction * blur.outward_extent
            mask |= self._blur_mask(fragments, extent) > EDGE.min_cover_alpha
        return compute_distance(mask) <= EDGE.fringe_pixels + EDGE.fringe_cells * self._cell_side

    def draw_soft(self) -> Mask:
        """Return float32 alpha: from colour where that is reliable, else from the blurred mask."""
        tight = self.draw_tight()
        outward, inward = self._blur.outward_extent, self._blur.inward_extent
        unknown = np.abs(self._logits) < -EDGE.uncertain_logit
        unknown |= _compute_edge_band(tight, 2 + self._cell_side / 2)
        matte, foreground = tight.astype(np.float32), tight & ~unknown
        prior = cv2.GaussianBlur(matte, (0, 0), EDGE.edge_sigma_pixels)
        if self._blur.max_speed * (outward + inward) > 2 * self._step:
            edge_alpha = outward / (outward + inward)
            inner = np.clip(2 * self._blur_mask(tight, inward) - 1, 0, 1)
            outer = np.clip(2 * self._blur_mask(tight, outward), 0, 1)
            ramp = np.where(tight, edge_alpha + (1 - edge_alpha) * inner, edge_alpha * outer)
            is_blurred = (ramp > EDGE.blur_alpha_range[0]) & (ramp < EDGE.blur_alpha_range[1])
            prior, unknown = np.where(is_blurred, ramp, prior), unknown | is_blurred
            foreground &= ramp > EDGE.opaque_fraction * ramp.max()
        alpha, confidence = self._estimate_alpha(foreground, ~tight & ~unknown, unknown)
        alpha = np.clip((alpha - EDGE.alpha_noise_floor) / (1 - 2 * EDGE.alpha_noise_floor), 0, 1)
        matte[unknown] = confidence * alpha + (1 - confidence) * prior[unknown]
        return matte

    def _estimate_alpha(
        self, foreground: Mask, background: Mask, unknown: Mask
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return alpha and its confidence, from 0 to 1, for each pixel of `unknown`.

        Alpha is the pixel's position between the local mean colours of the two known regions.
        """
        image = self._downsample_image(self._image).astype(np.float32)
        moments = cv2.merge([image, cv2.transform(image * image, np.ones((1, 3)))])
        rows, columns = np.nonzero(unknown)
        height, width = self.window.shape
        indices = rows * image.shape[0] // height, columns * image.shape[1] // width
        means, variance, has_samples = [], np.full(len(rows), EDGE.colour_noise_variance), True
        for region in foreground, background:
            coverage = self._downsample_image(region.astype(np.float32))
            weights = (coverage > EDGE.min_sample_coverage).astype(np.float32)
            local = _diffuse_values(moments * weights[..., None])[indices]
            local /= _diffuse_values(weights)[indices][:, None] + 1e-12
            means.append(local[:, :3])
            variance += np.maximum(local[:, 3] - np.square(local[:, :3]).sum(axis=1), 0)
            has_samples &= bool(weights.any())
        axis = means[0] - means[1]
        separation = np.square(axis).sum(axis=1)
        alpha = ((self._image[rows, columns] - means[1]) * axis).sum(axis=1) / (separation + 1e-6)
        return np.clip(alpha, 0, 1), has_samples * separation / (separation + variance)

    def _blur_mask(self, mask: Mask, extent: float) -> Mask:
        """Return `mask` as float32, averaged over `extent` times its velocity in each direction."""
        blur, length = self._blur, self._blur.max_speed * extent
        if length < 0.5:
            return mask.astype(np.float32)
        sample_count = min(int(np.ceil(length / self._step / 2)), EDGE.max_blur_samples)
        grid = create_pixel_grid(self._working_size[::-1])
        step = np.divide(self.window[2:], self._working_size, dtype=np.float32)
        cell_size = np.divide(blur.window[2:], blur.velocity.shape[1::-1])
        start = np.subtract(self.window[:2], blur.window[:2]) + step / 2
        velocity = sample_image(blur.velocity / step, (grid * step + start) / cell_size - 0.5)
        reduced = self._downsample_image(mask.astype(np.float32))
        times = np.linspace(-extent, extent, 2 * sample_count + 1).tolist()
        blurred = np.mean([sample_image(reduced, grid + time * velocity) for time in times], axis=0)
        return cv2.resize(blurred, self.window[2:])

    def _downsample_image(self, image: Image) -> Image:
        return cv2.resize(image, self._working_size, interpolation=cv2.INTER_AREA)


def _compute_edge_band(mask: Mask, radius: float) -> Mask:
    """Return the pixels within `radius` of both `mask` and its complement."""
    return np.asarray(dilate_mask(mask, radius) & dilate_mask(~mask, radius))


def _boost_thin_parts(mask: LogitMask) -> LogitMask:
    """Raise ridges of negative logits, which is how a part thinner than a cell appears."""
    logits = np.clip(mask.logits.astype(np.float32), -8, 0)
    ridges = cv2.morphologyEx(logits, cv2.MORPH_TOPHAT, np.ones((5, 5), np.uint8))
    boost = np.minimum(EDGE.ridge_gain * ridges, EDGE.max_ridge_logit)
    return LogitMask.from_logits(mask.window, mask.logits + boost)


def _diffuse_values(values: Image) -> Image:
    """Blur with a long-tailed pyramid kernel, so that distant pixels get the nearest values."""
    near = cv2.GaussianBlur(values, (0, 0), EDGE.colour_sigma_steps)
    if min(values.shape[:2]) < 8:
        return near
    far = _diffuse_values(cv2.resize(near, None, fx=1 / 3, fy=1 / 3, interpolation=cv2.INTER_AREA))
    return cv2.scaleAdd(cv2.resize(far, values.shape[1::-1]), EDGE.colour_tail_weight, near)


def _draw_wire(matte: Mask, wire: Wire, edge: str) -> None:
    """Draw `wire` into the full-frame `matte` in place, one segment at a time."""
    canvas = Window(0, 0, *matte.shape[::-1])
    for (*start, half_width, blur_radius), (*end, _, _) in pairwise(wire.tolist()):
        cover_padding = blur_radius + EDGE.fringe_pixels + EDGE.wire_cover_padding_pixels
        radius = half_width + (cover_padding if edge == "cover" else EDGE.wire_tight_padding_pixels)
        ends = np.array([start, end], np.float32)
        margin = int(radius + blur_radius) + 2
        window = Window(*cv2.boundingRect(ends)).expand_window(margin) & canvas
        if window.is_empty:
            continue
        offsets = np.indices(window.shape)[::-1].transpose(1, 2, 0) + window[:2] - ends[0]
        segment = ends[1] - ends[0]
        projection = (offsets * segment).sum(axis=2) / (np.square(segment).sum() + 1e-9)
        distance = np.linalg.norm(offsets - projection.clip(0, 1)[..., None] * segment, axis=2)
        if edge == "soft":  # the wire's width, convolved with a box of its blur and one pixel
            box_radius = blur_radius + 0.5
            upper = np.minimum(distance + box_radius, half_width)
            lower = np.maximum(distance - box_radius, -half_width)
            alpha = np.clip((upper - lower) / (2 * box_radius), 0, 1)
        else:
            alpha = distance <= radius
        region: Mask = matte[window.slices]
        np.maximum(region, alpha, out=region, casting="same_kind")
