"""The keyframes stage: inpaint what no source shows on a few frames, which become sources."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import cv2
import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image, Mask, Points
from cleanplate.engine.image.grid import compute_distance_map, dilate_mask
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.inpainting.shift_map import compute_search_radius, measure_depth
from cleanplate.engine.inpainting.still import SourceFrame
from cleanplate.engine.motion.warp import Warp
from cleanplate.engine.remove import working_space
from cleanplate.engine.remove.camera_path import compute_camera_path
from cleanplate.engine.remove.frame_cache import FrameCache, unpack_channels
from cleanplate.engine.remove.grain import Grain
from cleanplate.engine.remove.grey import GreyFrames
from cleanplate.engine.remove.inpainting_model import InpaintingModel
from cleanplate.engine.remove.results import DIRECTIONS, MotionLayer, SourceKind, Sources
from cleanplate.engine.remove.sampling.fuse import fuse_layer
from cleanplate.engine.remove.sampling.region import FillRegion
from cleanplate.engine.remove.visibility import Candidate, LayerVisibility
from cleanplate.engine.storage.scratch import ScratchFile
from cleanplate.errors import CleanplateError


@dataclass(frozen=True)
class KeyframeParameters:
    """The selection of keyframes, and their range."""

    max_ignored_cells: int = 3  # a frame that misses no more than this needs no keyframe
    candidate_fraction: float = 0.9  # of the largest missing area, at which a frame is a candidate
    max_unused_frames: int = 12  # consecutive frames after which propagation stops
    min_paint_cells: int = 3  # the width of a missing area at which painting is suggested...
    min_paint_fraction: float = 0.001  # ...if it is also this fraction of the frame
    max_search_radius: int = 400  # working pixels around the hole
    max_source_frames: int = 2  # that are searched besides the keyframe
    min_source_distance: float = 0.3  # by which their view differs, in sizes of the search window
    max_shared_pixels: int = 3_000_000  # a larger search window is searched in the keyframe alone


PARAMETERS = KeyframeParameters()


def inpaint_keyframes(
    images: FrameCache,
    grey: GreyFrames,
    background: MotionLayer,
    sources: Sources,
    grain: Grain,
    frames: Collection[int],
    allowed_frames: Collection[int],
    model: InpaintingModel,
    context: ExecutionContext,
) -> None:
    """Add keyframes to `images.keyframes` that together show the missing cells of `frames`."""
    space, keyframes, missing = images.space, images.keyframes, ScratchFile()
    visibility = LayerVisibility(images, grey, background)
    counts = {frame: int(sources.missing[frame].sum()) for frame in frames}

    def add_source(frame: int, source: Candidate) -> bool:
        """Add `source` to the list of `frame` if it shows a missing cell, and return whether."""
        cells = (missing if frame in missing else sources.missing)[frame]
        visible = visibility.compute_visibility(source)
        if not (cells & visible.unmasked).any():
            return False
        keyframes.lists.append_source(frame, source.create_map(visible.partial))
        cells = missing[frame] = cells & ~visible.unmasked
        counts[frame] = int(cells.sum())
        return True

    def propagate_keyframe(keyframe: int) -> None:
        identity = Warp.from_homography(space.get_grid(keyframe))
        start = Candidate(keyframe, SourceKind.INPAINTED, identity)
        add_source(keyframe, start)
        counts[keyframe] = 0
        for direction in DIRECTIONS:
            frame, source, unused = keyframe + direction, start, 0
            while frame in space.frames and unused <= PARAMETERS.max_unused_frames:
                context.check_cancelled()
                step = background.compute_warp(frame, frame - direction)
                source = visibility.correct_drift(frame, source.prepend_warp(step))
                unused = 0 if frame in counts and add_source(frame, source) else unused + 1
                frame += direction

    while counts and counts[keyframe := select_keyframe(counts)] > PARAMETERS.max_ignored_cells:
        complete_count = sum(count <= PARAMETERS.max_ignored_cells for count in counts.values())
        context.report_progress("Inpainting", complete_count, len(counts))
        path = zip(space.frames, compute_camera_path(background, space.frames), strict=True)
        positions = {n: point for n, point in path if n in allowed_frames or n == keyframe}
        with images.device.use_all_cores():
            keyframes.images[keyframe] = _inpaint_frame(
                images, keyframe, sources, grain, positions, model, context
            )
            propagate_keyframe(keyframe)


def measure_missing_areas(space: working_space.WorkingSpace, sources: Sources) -> dict[int, int]:
    """Return, for each frame that needs inpainting, the area in pixels that no source shows."""
    counts = {frame: int(sources.missing[frame].sum()) for frame in space.hole_frames}
    limit = PARAMETERS.max_ignored_cells
    return {frame: count * space.cell_size**2 for frame, count in counts.items() if count > limit}


def measure_paint_areas(
    space: working_space.WorkingSpace, sources: Sources, frames: Collection[int]
) -> dict[int, int]:
    """Return the missing area, in pixels, of those `frames` where it is large enough to see."""
    areas, square = {}, np.ones((PARAMETERS.min_paint_cells,) * 2, np.uint8)
    for frame in frames:
        thick = cv2.morphologyEx(sources.missing[frame].view(np.uint8), cv2.MORPH_OPEN, square)
        areas[frame] = cv2.countNonZero(thick) * space.cell_size**2
    limit = PARAMETERS.min_paint_fraction * space.canvas.width * space.canvas.height
    return {frame: area for frame, area in areas.items() if area >= limit}


def select_keyframe(missing_areas: Mapping[int, int]) -> int:
    """Return the median of the frames whose missing area is close to the largest."""
    threshold = PARAMETERS.candidate_fraction * max(missing_areas.values())
    candidates = sorted(frame for frame, area in missing_areas.items() if area >= threshold)
    return candidates[len(candidates) // 2]


def _inpaint_frame(
    images: FrameCache,
    frame: int,
    sources: Sources,
    grain: Grain,
    positions: Mapping[int, Points],
    model: InpaintingModel,
    context: ExecutionContext,
) -> Image:
    """Return the completed background over the frame's grid; NaN where it is still excluded.

    `positions` has the camera's position in `frame`, and in each frame that may be a source.
    """
    space, region = images.space, FillRegion(images, frame)
    background = fuse_layer(region, 0, sources, grain)
    missing = region.hole & ~background.valid
    radius = compute_search_radius(measure_depth(missing) if missing.any() else 0, space.scale)
    radius = min(radius, PARAMETERS.max_search_radius * space.scale)
    grid_window = space.get_grid(frame).window & space.canvas
    window = (region.window.expand_window(radius) | grid_window) & space.canvas
    colour, allowed = _read_source_frame(images, frame, window)
    inner = region.window.get_slices_in(window)
    propagated = background.valid & np.isnan(colour[0, ..., 0][inner])
    colour[:, *inner][:, propagated] = background.colour[:, propagated]
    allowed[inner] |= propagated
    unknown = np.isnan(colour[0, ..., 0])
    if unknown.all():
        raise CleanplateError(
            f"no pixel around the hole may be sampled, from frame {space.frames[0]} to the next "
            "cut: shrink the mattes, or give a clean plate"
        )
    allowed = allowed if allowed.any() else ~unknown
    hole = dilate_mask(crop_or_pad(region.hole, region.window, window), images.margin)
    if (unknown & hole).any():
        others = (
            []
            if window.width * window.height > PARAMETERS.max_shared_pixels
            else (_select_source_frames(frame, positions, window))
        )
        frames = [_read_source_frame(images, other, window) for other in others]
        target = _extend_hole(unknown & hole, allowed, 2 * space.cell_size)
        frames.insert(0, SourceFrame(colour, allowed))
        inpainted = model.inpaint_image(space.tone, frames, target, context)
        np.copyto(colour, inpainted, where=(target & unknown)[..., None])
    fraction = np.ones(window.shape, np.float32)
    fraction[inner][propagated] = background.grain_fraction[propagated]
    crop = grid_window.get_slices_in(window)
    image = np.ascontiguousarray(unpack_channels(colour[:, *crop], space.channel_count))
    is_excluded = (unknown & ~hole)[crop]
    image[is_excluded] = 0
    if grain.strength:
        colours = np.s_[..., : space.colour_count]
        image[colours] = grain.remove_grain(image[colours], fraction[crop])
    image[is_excluded] = np.nan
    return image


def _read_source_frame(images: FrameCache, frame: int, window: Window) -> SourceFrame:
    """Return the plate, NaN where it is excluded or kept. Its occluders may not be copied."""
    colour, labels = images.download_plate(frame, window), images.compute_labels(frame, window)
    kept = dilate_mask(images.space.masks.keep.read_mask(frame, window), images.margin + 1) > 0
    colour[0, kept] = np.nan
    allowed = np.isfinite(colour[0, ..., 0])
    if labels is not None:
        allowed &= labels[..., 1] < 128
    return SourceFrame(colour, allowed)


def _select_source_frames(frame: int, positions: Mapping[int, Points], window: Window) -> list[int]:
    """Return the frames in which `window` shows most of the scene that `frame` does not."""
    frames, points = list(positions), np.array(list(positions.values())) / window[2:]
    selected, distances = [frame], np.full(len(frames), np.inf)
    for _ in range(PARAMETERS.max_source_frames):
        offsets = np.abs(points - points[frames.index(selected[-1])])
        distances = np.minimum(distances, offsets.max(axis=1))
        if distances.max() < PARAMETERS.min_source_distance:
            break
        selected.append(frames[int(distances.argmax())])
    return selected[1:]


def _extend_hole(hole: Mask, allowed: Mask, radius: int) -> Mask:
    """Return `hole` with the pixels around it that are not `allowed`, out to some that are."""
    distance = compute_distance_map(hole)
    return np.asarray(~allowed & (distance <= distance[allowed].min() + radius))
