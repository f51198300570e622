"""Both nodes for Python: arrays or lazy sequences in, lazy sequences of arrays out."""

import logging
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np

from cleanplate.directories import expand_user
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image, Mask, convert_to_float
from cleanplate.engine.image.shot import Clip, Shot
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.segment.prompts import DEFAULT_OBJECT, KeyMask, Prompts, Stroke
from cleanplate.engine.storage.solve import Solve
from cleanplate.errors import CleanplateError
from cleanplate.plugin.array_clip import ArrayClip, Frames, convert_to_array
from cleanplate.plugin.controls import (
    ControlValues,
    describe_ineffective_controls,
    resolve_controls,
)
from cleanplate.plugin.legacy import adapt_drawing, is_legacy_solve
from cleanplate.plugin.mattes import Matte
from cleanplate.plugin.media.clean_plate import prepare_clean_plate
from cleanplate.plugin.media.pixels import convert_channel_count, copy_changed_pixels
from cleanplate.plugin.nodes.base import Node, select_shot_range
from cleanplate.plugin.nodes.builder import build_node, create_context
from cleanplate.plugin.nodes.doubts import list_doubts
from cleanplate.plugin.nodes.inputs import NodeInputs, get_matte_options
from cleanplate.plugin.nodes.remove import RemoveNode, check_opencl_device
from cleanplate.plugin.strokes import Drawing, parse_strokes, read_strokes_file

LOGGER = logging.getLogger("cleanplate")
DISPLAY_VALUE_RANGE = -0.1, 1.1  # a first frame within it is taken as sRGB


def remove(
    frames: Frames,
    mattes: Frames | None,
    *,
    keep: Frames | None = None,
    avoid: Frames | None = None,
    shade: Frames | None = None,
    clean: Mapping[int, Image] | None = None,
    strokes: object = None,
    first_frame: int = 0,
    pixel_aspect: float = 1.0,
    **controls: Any,
) -> "RenderedSequence":
    """Return `frames` with what `mattes` cover removed, in the same shape and type.

    A frame is (height, width) or (height, width, channels), with red, green and blue first.
    `mattes`, `keep`, `avoid` and `shade` each have a matte for every frame, or are one array for
    all frames. `mattes` may be None to render a saved solve. `clean` has clean plates by frame
    number. `strokes`, in any form that `segment` takes, has strokes of the kind "plane". Frames
    are numbered from `first_frame`. The other keywords are Remove's controls. An access solves
    what its frame needs.
    """
    values = resolve_controls("remove", controls)
    context = _create_logging_context(values)
    for message in describe_ineffective_controls("remove", values):
        warnings.warn(message, stacklevel=2)
    plate, shot = _open_plate(frames, first_frame, pixel_aspect)
    saved_solve = _open_saved_solve(values)
    prompts = Prompts(_map_strokes(strokes, shot, saved_solve))
    if prompts.items:
        raise CleanplateError("remove takes only strokes of the kind plane: give others to segment")
    shot = replace(shot, frames=select_shot_range(shot.frames, values["range"]))
    is_legacy = is_legacy_solve(saved_solve)
    if not saved_solve:
        if mattes is None:
            raise CleanplateError("mattes cannot be None without a saved solve: give the mattes")
        check_opencl_device(context)  # before a lazy matte is read, which may run the tracker
    matte_clips = {
        name: Matte(
            plate.wrap_matching(arrays, name), shot, *get_matte_options(name, values), (), is_legacy
        )
        for name, arrays in {"matte": mattes, "keep": keep, "avoid": avoid, "shade": shade}.items()
        if arrays is not None
    }
    clean_plates: dict[int, Clip] = {}
    for frame, clip in _wrap_by_frame(clean, "clean plate", plate, shot).items():
        clean_image, plate_image = (each.read_window(frame, shot.canvas) for each in (clip, plate))
        if is_legacy:  # release 0.1.0 ignored transparency
            image = convert_channel_count(convert_to_float(clean_image), plate.channel_count)
        else:
            image = prepare_clean_plate(clean_image, plate_image, plate.channel_count)
        clean_plates[frame] = plate.wrap_matching(image, "clean plate")
    inputs = NodeInputs(matte_clips, clean_plates, prompts, explicit_controls=set(controls))
    node = build_node("remove", shot, inputs, values, context)

    def render_frame(frame: int) -> Image:
        result = node.render_frame(frame)
        if values["view"] != "result":
            return result[..., 0] if values["view"] in ("matte", "missing") else result
        if plate.dtype == np.float64:  # the engine works in float32; other pixels keep every bit
            exact = np.atleast_3d(plate.read_array(frame)).copy()
            copy_changed_pixels(list(exact.transpose(2, 0, 1)), exact.astype(np.float32), result)
            result = exact
        return result.reshape(plate.shape)

    return RenderedSequence(node, render_frame, node.shot.frames)


def segment(
    frames: Frames,
    strokes: object = None,
    *,
    keys: Mapping[int, Mask] | None = None,
    first_frame: int = 0,
    pixel_aspect: float = 1.0,
    **controls: Any,
) -> "RenderedSequence":
    """Return a float32 matte for each frame: the union of the objects that `strokes` mark.

    `strokes` is a strokes file's path, its JSON, its decoded form or only its list. `keys` has
    masks by frame number. Float frames are taken as sRGB if the first lies within 0 to 1, and as
    linear otherwise; `colorspace` overrides that. The other keywords are Segment's controls.
    """
    values = resolve_controls("segment", controls)
    plate, shot = _open_plate(frames, first_frame, pixel_aspect)
    first_image = convert_to_float(plate.read_window(shot.frames[0], shot.canvas))
    is_linear = (first_image < DISPLAY_VALUE_RANGE[0]) | (first_image > DISPLAY_VALUE_RANGE[1])
    shot = replace(shot, colorspace="" if is_linear.any() else "srgb_tx")
    saved_solve = _open_saved_solve(values)
    key_masks = tuple(
        KeyMask(DEFAULT_OBJECT, frame, Matte(clip, shot, is_legacy=is_legacy_solve(saved_solve)))
        for frame, clip in _wrap_by_frame(keys, "key", plate, shot).items()
    )
    mapped = _map_strokes(strokes, shot, saved_solve)
    inputs = NodeInputs(prompts=Prompts(mapped, keys=key_masks), explicit_controls=set(controls))
    node = build_node("segment", shot, inputs, values, _create_logging_context(values))
    return RenderedSequence(node, node.render_frame, node.shot.frames)


class PaintFrame(NamedTuple):
    """A frame to paint, and to give back to `remove` as `clean={frame: image}`."""

    frame: int
    image: Image  # the result: filled wherever the background is known, and inpainted elsewhere
    mask: Mask  # float32 (height, width): 1 where it is inpainted


class RenderedSequence(Sequence[Image]):
    """Frames that are rendered on access, in any order. `frames` has their numbers."""

    def __init__(self, node: Node, render_frame: Callable[[int], Image], frames: range) -> None:
        self._node, self._render_frame, self.frames = node, render_frame, frames

    def __len__(self) -> int:
        return len(self.frames)

    @overload
    def __getitem__(self, index: int) -> Image: ...
    @overload
    def __getitem__(self, index: slice) -> "RenderedSequence": ...
    def __getitem__(self, index: int | slice) -> "Image | RenderedSequence":
        if isinstance(index, slice):
            return RenderedSequence(self._node, self._render_frame, self.frames[index])
        return self._node.retry_on_cache_loss(partial(self._render_frame, self.frames[index]))

    def find_doubts(self) -> dict[int, list[str]]:
        """Return the reasons of each doubtful frame, by frame number. It solves, if necessary."""
        frames = sorted(self.frames)
        doubts = self._node.find_doubts(frames)
        return list_doubts(self._node.review_frames(frames)) if doubts is None else doubts

    def get_paint_frame(self, frame: int | None = None) -> PaintFrame:
        """Return `frame` of a removal, by default the one where a clean plate would help most.

        Without `frame`, raises CleanplateError if no visible area is inpainted.
        """
        node = self._node
        if not isinstance(node, RemoveNode) or node.values["view"] != "result":
            raise CleanplateError('only a removal with view="result" has a frame to paint')
        frame = node.select_paint_frame(frame)
        image = node.retry_on_cache_loss(partial(self._render_frame, frame))
        patch = node.render_patch(frame, grain=0)
        return PaintFrame(frame, image, crop_or_pad(patch.missing, patch.window, node.shot.canvas))


def _create_logging_context(values: ControlValues) -> ExecutionContext:
    return replace(
        create_context(values),
        report_message=LOGGER.warning,
        report_advice=LOGGER.warning,
        report_status=LOGGER.info,
    )


def _open_saved_solve(values: ControlValues) -> Solve | None:
    return Solve.open_saved(Path(values["solve"])) if values["solve"] else None


def _open_plate(frames: Frames, first_frame: int, pixel_aspect: float) -> tuple[ArrayClip, Shot]:
    if not isinstance(first_frame, Integral):
        raise CleanplateError(f"first_frame cannot be {first_frame!r:.60}: give an integer")
    if not (isinstance(pixel_aspect, Real) and 0 < float(pixel_aspect) < math.inf):
        raise CleanplateError(f"pixel_aspect cannot be {pixel_aspect!r:.60}: give a number above 0")
    plate = ArrayClip(frames, int(first_frame), "frame")
    canvas = Window(0, 0, plate.shape[1], plate.shape[0])
    return plate, Shot(plate, plate.frames, canvas, canvas, float(pixel_aspect))


def _wrap_by_frame(images: object, name: str, plate: ArrayClip, shot: Shot) -> dict[int, ArrayClip]:
    """Return a clip for each entry of `images`, a mapping from frame number to one image."""
    if images is None or (isinstance(images, Sequence) and not images):
        return {}
    if not isinstance(images, Mapping):
        raise CleanplateError(
            f"{name}s cannot be a {type(images).__name__}: give a dict from frame number to array"
        )
    for frame in images:
        if frame not in shot.frames:
            raise CleanplateError(
                f"the {name} for frame {frame!r:.60} is outside the shot: "
                f"use frames within {shot.frames[0]}-{shot.frames[-1]}, or set first_frame"
            )
    return {
        int(frame): plate.wrap_matching(convert_to_array(image, name), name)
        for frame, image in images.items()
    }


def _map_strokes(strokes: object, shot: Shot, saved_solve: Solve | None) -> tuple[Stroke, ...]:
    drawing = adapt_drawing(_load_drawing(strokes), shot.frames, saved_solve)
    return drawing.map_to_canvas(shot, partial(warnings.warn, stacklevel=5))


def _load_drawing(strokes: object) -> Drawing:
    is_path_text = isinstance(strokes, str) and strokes.lstrip("\ufeff \t\r\n")[:1] not in "{["
    if is_path_text or isinstance(strokes, PathLike):
        return read_strokes_file(expand_user(str(strokes)))
    return parse_strokes([] if strokes is None else strokes)
