"""The effects stage: find the shadow and the reflection of what the matte covers.

They are sampled only where no frame has a clear view. Within `shadow` pixels of the matte they are
removed too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from cleanplate.engine.effects.detector import EffectDetector
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Mask
from cleanplate.engine.image.colour import DisplayTransform
from cleanplate.engine.image.grid import compute_distance_map, dilate_mask
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.remove.hole_masks import HoleMasks, MaskSequence
from cleanplate.engine.remove.inputs import RemoveSettings
from cleanplate.engine.remove.masks.effective import derive_holes
from cleanplate.engine.remove.results import Occluders
from cleanplate.engine.remove.working_space import WorkingSpace
from cleanplate.engine.storage.scratch import ScratchFile


@dataclass(frozen=True)
class EffectParameters:
    """The probes that spare a shot without effects the detector's full cost."""

    probe_interval: int = 64  # frames
    probe_offsets: tuple[int, ...] = -12, -6, 0, 6, 12  # the frames that one probe compares
    min_area_fraction: float = 0.15  # of the matte's area: smaller effects do not count
    occlusion: float = 0.96  # below 1, so that a false detection is still better than inpainting
    confirmed_margin_cells: int = 3  # an effect is avoided this far from where it is measurable


PARAMETERS = EffectParameters()


@dataclass(frozen=True)
class MatteMasks:
    """Implements ObjectMasks."""

    matte: MaskSequence
    canvas: Window

    def get_box(self, frame: int) -> Window:
        return self.matte.get_window(frame)

    def sample_mask(self, frame: int, shape: Sequence[int]) -> Mask:
        mask = self.matte.read_mask(frame, self.canvas)
        return cv2.resize(mask, shape[::-1], interpolation=cv2.INTER_AREA) > 127


def add_effects(
    shot: Shot, frames: range, masks: HoleMasks, settings: RemoveSettings, context: ExecutionContext
) -> HoleMasks:
    """Return `masks` for `frames`, with their `effects`, and those nearby in the matte."""
    view = DisplayTransform("")
    object_masks = MatteMasks(masks.matte, shot.canvas)

    def run_probe(centre: int) -> bool:
        nearby = [centre + step for step in PARAMETERS.probe_offsets if centre + step in frames]
        detector = EffectDetector(shot, nearby, object_masks, view)
        detector.predict_frames(replace(context, report_progress=lambda *_: None))
        if (effects := detector.get_effects(centre)) is None:
            return False
        is_object = masks.matte.read_mask(centre, effects.window) > 0
        area = np.count_nonzero(_enlarge_cells(effects.confirmed, effects.window) & ~is_object)
        return bool(area > PARAMETERS.min_area_fraction * np.count_nonzero(is_object))

    present = [frame for frame in frames if not masks.matte.get_window(frame).is_empty]
    probe_count = -(-len(present) // PARAMETERS.probe_interval)
    centres = [present[(2 * i + 1) * len(present) // (2 * probe_count)] for i in range(probe_count)]
    if not settings.shadow and not any(map(run_probe, centres)):
        return masks
    detector = EffectDetector(shot, frames, object_masks, view)
    detector.predict_frames(context)
    matte, found_effects = MaskSequence(masks.matte), MaskSequence()

    def write_masks(frame: int) -> None:
        if (effects := detector.get_effects(frame)) is None:
            return
        window, visible = effects.window, effects.shadow | effects.reflection
        is_free = masks.keep.read_mask(frame, window) == 0
        if settings.shadow:
            is_object = masks.matte.read_mask(frame, window)
            is_near = compute_distance_map(is_object, shot.pixel_aspect) <= settings.shadow
            found = _enlarge_cells(visible | effects.remainder, window)
            matte.add_mask(frame, found & is_near & is_free, window)
        if settings.effects != "off":
            confirmed = dilate_mask(effects.confirmed, PARAMETERS.confirmed_margin_cells)
            found = _enlarge_cells(visible & confirmed, window) & is_free
            found_effects.write_mask(frame, found & (matte.read_mask(frame, window) == 0), window)

    context.run_parallel("Masking effects", write_masks, frames)
    masks = replace(masks, matte=matte, effects=found_effects)
    return derive_holes(masks, shot, frames, settings.grow, settings.feather)


def occlude_effects(space: WorkingSpace, occluders: Occluders) -> Occluders:
    """Return `occluders` with effects and shade as further occlusion, not as foreground."""
    effects, shade = space.masks.effects, space.masks.shade
    if effects.is_empty and shade.is_empty:
        return occluders
    occlusion, moving = ScratchFile(), ScratchFile()
    for frame in space.frames:
        grid = space.canvas_grid
        mask = effects.read_mask(frame, grid.window) | shade.read_mask(frame, grid.window)
        field = (grid.downsample_image(mask) > 0) * np.float32(PARAMETERS.occlusion)
        if frame in occluders.moving:
            is_effect = space.get_grid(frame).crop_field(dilate_mask(field, 1), grid) > 0
            moving[frame] = np.where(is_effect, np.float32(0), occluders.moving[frame])
        if frame in occluders.occlusion:
            field = np.maximum(field, occluders.occlusion[frame])
        if field.any():
            occlusion[frame] = field
    return replace(occluders, occlusion=occlusion, moving=moving)


def _enlarge_cells(cells: Mask, window: Window) -> Mask:
    """Return the detector's boolean `cells` at the full size of `window`."""
    return cv2.resize(cells * np.uint8(255), window[2:]) > 127
