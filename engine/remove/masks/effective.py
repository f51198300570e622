"""The masks stage: read each matte once, then grow and feather the removal matte."""

import math
from dataclasses import dataclass, replace

import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Mask
from cleanplate.engine.image.grid import compute_distance_map
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.remove.hole_masks import DERIVED_FIELDS, HoleMasks, MaskSequence
from cleanplate.engine.remove.inputs import RemoveInputs
from cleanplate.engine.storage.hashing import hash_array
from cleanplate.errors import CleanplateError


@dataclass(frozen=True)
class CoreParameters:
    """How `grow` and `feather`, in pixels, are quantised for `HoleMasks.core`."""

    grow_step: int = 4
    max_ignored_grow: int = 2
    feather_step: int = 10  # a feather lies on the background, but the grids must contain it


PARAMETERS = CoreParameters()


def read_masks(
    shot: Shot, inputs: RemoveInputs, grow: float, feather: float, context: ExecutionContext
) -> tuple[HoleMasks, dict[str, list[str]]]:
    """Return the shot's masks, and the per-frame content hashes of each input matte by name.

    `grow` and `feather` are in pixel heights.
    """
    masks, clips = HoleMasks(), inputs.matte_clips
    sequences: dict[str, MaskSequence] = {name: getattr(masks, name) for name in clips}

    def read_frame(frame: int) -> tuple[dict[str, str], bool]:
        mattes = {name: clip.read_window(frame, shot.canvas) for name, clip in clips.items()}
        covered = {name: matte > 0 for name, matte in mattes.items()}
        for name, mask in covered.items():
            sequences[name].write_mask(frame, mask, shot.canvas)
        _write_hole(masks, shot, frame, grow, feather)
        is_full = bool(covered["matte"][shot.display.slices].all())
        return {name: hash_array(matte) for name, matte in mattes.items()}, is_full

    results = context.map_parallel("Reading mattes", read_frame, shot.frames)
    hashes, full_frames = zip(*results, strict=True)
    if all(full_frames):
        raise CleanplateError(
            "the matte covers the whole of every frame: pick its channel, or invert it"
        )
    if masks.hole.is_empty:
        raise CleanplateError(
            "the matte is empty on every frame: pick its channel, or draw round the object"
        )
    for name, sequence in sequences.items():
        if name != "matte" and sequence.is_empty:
            context.report_message(
                f"The {name} matte is empty on every frame, so it has no effect: "
                "check its channel and frame range"
            )
    return masks, {name: [frame_hashes[name] for frame_hashes in hashes] for name in clips}


def derive_holes(
    masks: HoleMasks, shot: Shot, frames: range, grow: float, feather: float
) -> HoleMasks:
    """Return `masks` with new DERIVED_FIELDS, derived from `matte` for `frames` only."""
    derived = replace(masks, **{name: MaskSequence() for name in DERIVED_FIELDS})
    for frame in frames:
        _write_hole(derived, shot, frame, grow, feather)
    return derived


def _write_hole(masks: HoleMasks, shot: Shot, frame: int, grow: float, feather: float) -> None:
    if grow or feather:
        masks.alpha.write_mask(frame, *_grow_matte(masks, shot, frame, grow, feather))
    else:
        masks.alpha.share_mask(masks.matte, frame)
    _add_shade(masks.hole, masks.alpha, masks.shade, frame, is_binary=not feather)
    steps = math.ceil((grow - PARAMETERS.max_ignored_grow) / PARAMETERS.grow_step)
    radius = steps * PARAMETERS.grow_step + feather - feather % PARAMETERS.feather_step
    if (radius, 0) == (grow, feather):
        masks.core.share_mask(masks.hole, frame)
    elif radius:
        masks.core.write_mask(frame, *_grow_matte(masks, shot, frame, radius, 0))
        _add_shade(masks.core, masks.core, masks.shade, frame, is_binary=False)
    else:
        _add_shade(masks.core, masks.matte, masks.shade, frame, is_binary=True)


def _add_shade(
    output: MaskSequence, alpha: MaskSequence, shade: MaskSequence, frame: int, is_binary: bool
) -> None:
    """Write to `output` where `alpha` or `shade` is above 0. `is_binary` allows sharing `alpha`."""
    if is_binary and shade.get_window(frame).is_empty:
        output.share_mask(alpha, frame)
    else:
        window = alpha.get_window(frame) | shade.get_window(frame)
        union = alpha.read_mask(frame, window) | shade.read_mask(frame, window)
        output.write_mask(frame, union > 0, window)


def _grow_matte(
    masks: HoleMasks, shot: Shot, frame: int, grow: float, feather: float
) -> tuple[Mask, Window]:
    """Return the grown and feathered matte of `frame` (0 to 255), and the window that it covers."""
    window, aspect = masks.matte.get_window(frame), shot.pixel_aspect
    if not window.is_empty:
        window = window.expand_window(int((grow + feather) / min(aspect, 1)) + 1) & shot.canvas
    alpha = masks.matte.read_mask(frame, window)
    if not window.is_empty:
        distance = compute_distance_map(alpha, aspect)
        ramp = np.clip((grow + feather + 1 - distance) / (feather + 1), 0, 1)
        smoothstep = ramp * ramp * (3 - 2 * ramp) if feather else ramp >= 1
        alpha = np.rint(smoothstep * 255).astype(np.uint8)
    return alpha, window
