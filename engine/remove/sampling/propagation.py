"""The propagated fill of one frame: its motion layers, composited from back to front."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.grid import dilate_mask, select_components
from cleanplate.engine.image.window import Window
from cleanplate.engine.motion.rigid_parts import RigidLayer
from cleanplate.engine.poisson import CONSTRAINT_WEIGHT, interpolate_field
from cleanplate.engine.remove.frame_cache import FrameCache
from cleanplate.engine.remove.grain import Grain
from cleanplate.engine.remove.patch import Origin
from cleanplate.engine.remove.results import (
    Fill,
    FusedLayer,
    MotionLayer,
    PackedImage,
    Seam,
    Sources,
)
from cleanplate.engine.remove.rigid_layers import RigidLayerFinder
from cleanplate.engine.remove.sampling.consensus import Overlay, StackSampler
from cleanplate.engine.remove.sampling.foreground import reconstruct_foreground
from cleanplate.engine.remove.sampling.fuse import fuse_layer
from cleanplate.engine.remove.sampling.region import FillRegion
from cleanplate.engine.remove.sampling.screen_content import restore_screen_content
from cleanplate.engine.remove.seam import measure_seam


@dataclass(frozen=True)
class PropagationParameters:
    """The use of rigid layers."""

    unexplained_error: float = 400.0  # the `Seam.error` of a cell that the background misses
    min_unexplained_cells: int = 5  # connected ones, at which a frame gets a view stack
    superseded_radius: int = 60  # working pixels around a rigid layer
    thin_hole_radius: int = 14  # working pixels


PARAMETERS = PropagationParameters()
type Slices = tuple[slice, slice]
_WHOLE = slice(None), slice(None)


@dataclass
class _Composite:
    """A fill while its layers are added. The arrays cover the fill region's window."""

    colour: PackedImage
    grain_fraction: Mask
    origin: Image
    foreground_alpha: Mask
    source_frames: set[int]

    def add_overlay(self, overlay: Overlay, is_foreground: bool, inner: Slices = _WHOLE) -> None:
        """Composite `overlay`, which covers the part `inner` of the window."""
        alpha, colour = overlay.alpha, self.colour[:, *inner]
        grain_fraction, foreground_alpha = self.grain_fraction[inner], self.foreground_alpha[inner]
        colour += alpha[..., None] * (overlay.colour - colour)
        grain_fraction += alpha * (overlay.grain_fraction - grain_fraction)
        if is_foreground:
            foreground_alpha += alpha * (1 - foreground_alpha)
        self.origin[inner][alpha > 0.5] = Origin.OTHER_FRAMES
        self.source_frames.update(overlay.source_frames)


def propagate_fill(
    images: FrameCache,
    layers: Sequence[MotionLayer],
    sources: Sources,
    grain: Grain,
    finder: RigidLayerFinder,
    frame: int,
) -> Fill:
    """Return the fill of `frame`, which must have a hole. Thread-safe."""
    space, region = images.space, FillRegion(images, frame)
    window, grid = region.window, region.grid
    plate = images.download_plate(frame, window)
    background = fuse_layer(region, layers[0].index, sources, grain)
    ring = background.valid & np.isfinite(plate[0, ..., 0]) & ~region.hole
    fill = _start_composite(region, plate, background, grain)
    # A shadow on the ring would bleed into the fill.
    seam_ring = ring & (space.masks.effects.read_mask(frame, window) == 0)
    compare_ring = partial(measure_seam, space, grid, window, plate[0], fill.colour[0], region.hole)
    seam, sampler, rigid_layers = compare_ring(seam_ring), None, list[RigidLayer]()

    needs_stack = finder.has_plane(frame) or _has_unexplained_ring(region, seam)
    if needs_stack and frame not in images.clean_plates:
        views = finder.reader.build_stack(frame)
        sampler = StackSampler(region, finder.reader, views, grain)
        rigid_layers = finder.find_layers(views)
        _correct_background(region, sampler, rigid_layers, plate, background, fill)
    dense_layers = [layer for layer in layers[1:] if frame in layer.coverage]

    def add_dense_layers(opacity: Mask | None) -> None:
        for layer in dense_layers:
            layer_region = FillRegion(images, frame, layer.coverage[frame])
            fused = fuse_layer(layer_region, layer.index, sources, grain)
            inner = layer_region.window.get_slices_in(window)
            colour, alpha = reconstruct_foreground(
                layer_region, plate[:, *inner], fill.colour[0][inner], ring[inner], fused
            )
            alpha = alpha if opacity is None else alpha * opacity[inner]
            overlay = Overlay(colour, alpha, np.ones_like(alpha), fused.source_frames)
            fill.add_overlay(overlay, True, inner)

    if not space.has_keep_matte:
        opacity = None
        if sampler and rigid_layers and dense_layers:
            opacity = _fade_occluder(region, sampler, rigid_layers)
        add_dense_layers(opacity)
    if sampler:
        for rigid_layer in rigid_layers:
            fill.add_overlay(sampler.sample_layer(rigid_layer, fill.colour[0]), True)
    if space.has_keep_matte:
        add_dense_layers(None)
    if overlay := restore_screen_content(region, finder.screen, finder.reader.allowed_frames):
        fill.add_overlay(overlay, True)
    if space.channel_count > space.colour_count:
        _restore_constant_channels(fill.colour, plate, ring)
    if sampler or dense_layers:
        seam = compare_ring(seam_ring)
    arrays = fill.colour, fill.grain_fraction, fill.origin, fill.foreground_alpha
    return Fill(window, grid, *arrays, seam, sorted(fill.source_frames))


def _start_composite(
    region: FillRegion, plate: PackedImage, background: FusedLayer, grain: Grain
) -> _Composite:
    """Return `background`, completed and with its grain removed."""
    colour = background.colour
    origin = np.where(background.clean_fraction > 0.5, Origin.CLEAN_PLATE, Origin.OTHER_FRAMES)
    origin = origin.astype(np.uint8)
    origin[background.inpainted | ~background.valid] = Origin.INPAINTED
    _interpolate_missing(region, colour, plate, background.valid, region.hole & ~background.valid)
    if grain.strength:
        components = slice(3) if region.space.colour_count == 3 else slice(2, 3)
        colour[0, ..., :3] = grain.remove_grain(
            colour[0, ..., components], background.grain_fraction
        )
    # Borrowed grain repeats from frame to frame, so it is texture and does not count as grain.
    grain_fraction, alpha = np.zeros((2, *region.window.shape), np.float32)
    return _Composite(colour, grain_fraction, origin, alpha, set(background.source_frames))


def _has_unexplained_ring(region: FillRegion, seam: Seam) -> bool:
    """Return whether the background misses something on the ring that is not a kept object."""
    unexplained = (seam.error > PARAMETERS.unexplained_error) & (seam.ring > 0.3)
    if region.space.has_keep_matte:
        keep_mask = region.space.masks.keep.read_mask(region.frame, region.grid.window)
        unexplained &= ~dilate_mask(region.grid.downsample_image(keep_mask) > 0, 2)
    # Grain and highlights give scattered cells, and another surface a connected region.
    unexplained = select_components(unexplained, unexplained, PARAMETERS.min_unexplained_cells)
    if unexplained.any():
        unexplained &= region.grid.downsample_image(_find_thick_hole(region), region.window) > 0
    return int(np.count_nonzero(unexplained)) >= PARAMETERS.min_unexplained_cells


def _correct_background(
    region: FillRegion,
    sampler: StackSampler,
    layers: Sequence[RigidLayer],
    plate: PackedImage,
    background: FusedLayer,
    fill: _Composite,
) -> None:
    """Remove from `fill` what most views contradict, and the copies of `layers` that it holds."""
    overlay, unseen = sampler.outvote_background(fill.colour[0], layers)
    is_editable = background.clean_fraction < 0.5
    fill.add_overlay(overlay._replace(alpha=overlay.alpha * is_editable), False)
    if layers and (unseen := unseen & is_editable & region.hole).any():
        unknown = dilate_mask(unseen, 2 * region.space.scale) | (
            sampler.enlarge_alpha(layers, 1) > 0.3
        )
        valid = (background.valid | region.hole) & ~unknown
        outside = np.where(unknown[..., None], np.float32(np.nan), plate)
        _interpolate_missing(region, fill.colour, outside, valid, unseen)


def _fade_occluder(region: FillRegion, sampler: StackSampler, layers: Sequence[RigidLayer]) -> Mask:
    """Return the opacity of the densely tracked occluder, which rigid `layers` supersede.

    It stays opaque in a thin hole, where the plate on both sides determines it.
    """
    scale, radius = region.space.scale, PARAMETERS.superseded_radius
    size = (2 * radius * scale // 3 + 1,) * 2
    nearby: Mask = cv2.blur(sampler.enlarge_alpha(layers, radius), size)
    return 1 - nearby * cv2.blur(_find_thick_hole(region).astype(np.float32), size)


def _find_thick_hole(region: FillRegion) -> Mask:
    """Return the pixels (uint8, 0 or 1) in and around the parts of the hole that are not thin."""
    size = 2 * PARAMETERS.thin_hole_radius * region.space.scale + 1
    core = cv2.erode(region.hole.view(np.uint8), np.ones((size, size), np.uint8))
    return cv2.dilate(core, np.ones((5 * size, 5 * size), np.uint8))


def _restore_constant_channels(colour: PackedImage, plate: PackedImage, ring: Mask) -> None:
    """Undo rounding error in non-colour channels, in place, so that an alpha of 1 stays exact."""
    pixel = np.unravel_index(ring.argmax(), ring.shape)
    for group, component in np.ndindex(len(colour), 4):
        if group or component == 3:
            value, channel = plate[group][pixel][component], colour[group, ..., component]
            channel[np.abs(channel - value) <= 1e-5 * abs(value)] = value


def _interpolate_missing(
    region: FillRegion, colour: PackedImage, plate: PackedImage, valid: Mask, missing: Mask
) -> None:
    """Interpolate `missing`, in place, from the `valid` pixels of `colour` and from `plate`."""
    if not missing.any():
        return
    bounds = Window.from_mask(missing).expand_window(region.images.margin + 2)
    inner = (bounds & Window(0, 0, *valid.shape[::-1])).slices
    colour, plate, valid, missing = (
        colour[:, *inner],
        plate[:, *inner],
        valid[inner],
        missing[inner],
    )
    known = np.where(valid[..., None], colour, plate)
    weights = CONSTRAINT_WEIGHT * (valid | np.isfinite(plate[0, ..., 0]))
    weights = np.repeat(weights[None], len(colour), 0)
    smooth = interpolate_field(region.images.device, np.nan_to_num(known), weights, 2)
    colour[:, missing] = smooth[:, missing]
