"""Collect a node's inputs from a host's clips, and pass them to the node builder."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import cv2

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image, Mask, convert_to_float
from cleanplate.engine.image.shot import Clip
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.prompts import KeyMask, Prompts
from cleanplate.engine.storage.scratch import DiskCachedClip
from cleanplate.errors import CleanplateError
from cleanplate.plugin.mattes import Matte
from cleanplate.plugin.media.clean_plate import prepare_clean_plate
from cleanplate.plugin.nodes.builder import AnyNode, build_node, create_context
from cleanplate.plugin.nodes.inputs import MATTE_NAMES, NodeInputs, get_matte_options
from cleanplate.plugin.nodes.remove import check_opencl_device
from cleanplate.plugin.progress import ProgressEstimator
from cleanplate.plugin.session.inputs import CallbackClip, HostInputs
from cleanplate.plugin.session.packed_strokes import read_strokes
from cleanplate.plugin.session.renderer import AlphaRole

if TYPE_CHECKING:
    from cleanplate.plugin.nodes.segment import SegmentNode

MIN_INVERTED_BLACK = 0.9  # the value of a noisy or raised black in an inverted matte


@dataclass
class SolveLog:
    """What the engine has reported of one solve."""

    progress: ProgressEstimator
    is_shown: bool = True  # on the host's standard error, and as progress; a preview is not
    stage: str = "Reading"  # the one that is running
    statuses: list[str] = field(default_factory=list)  # the devices in use
    warnings: list[str] = field(default_factory=list)  # which every render shows


class EmptyMatteError(CleanplateError):
    """Remove has nothing to remove yet, which is an error only in a final render."""


def create_host_context(inputs: HostInputs, log: SolveLog) -> ExecutionContext:
    """Return a context that writes to `log`, and is cancelled with the current action."""

    def report_progress(stage: str, done_count: int, total_count: int) -> None:
        log.stage = stage or log.stage
        inputs.state.host.report_progress(log.progress.record_step(stage, done_count, total_count))

    def record_message(messages: list[str], text: str) -> None:
        messages.append(text)
        if log.is_shown:
            print(f"Cleanplate: {text}", file=sys.stderr)

    context = create_context(inputs.state.values)
    cv2.setNumThreads(context.threads)  # a session has its own process, separate from the host's
    return replace(
        context,
        report_progress=report_progress,
        report_message=partial(record_message, log.warnings),
        report_advice=partial(record_message, []),  # the status line names the frame to paint
        report_status=partial(record_message, log.statuses),
        is_cancelled=lambda: inputs.state.host.is_cancelled(),
    )


def build_host_node(inputs: HostInputs, context: ExecutionContext) -> tuple[AnyNode, AlphaRole]:
    """Return the node for a host's inputs, and what Source's alpha is to it."""
    state = inputs.state
    if state.host.node_name == "segment":
        return build_segment_node(inputs, context), AlphaRole.UNUSED
    check_opencl_device(context)  # before a fetch makes a Segment upstream track the shot
    mattes = open_mattes(inputs)
    if "matte" in mattes:
        _check_coverage(inputs, mattes)
    alpha_role = classify_source_alpha(inputs, mattes.get("matte"))
    if "matte" not in mattes:
        mattes["matte"] = _open_source_matte(inputs)
    clean_frames = _get_marked_frames(inputs, "Clean", "clean")
    clean_clip = _open_clean_plates(inputs, alpha_role.channel_count)
    node_inputs = NodeInputs(mattes, dict.fromkeys(clean_frames, clean_clip))
    shot = inputs.build_shot(alpha_role.channel_count)
    values = state.values | {"solve": ""}
    return build_node("remove", shot, node_inputs, values, context), alpha_role


def build_segment_node(inputs: HostInputs, context: ExecutionContext) -> "SegmentNode":
    state, shot, keys = inputs.state, inputs.build_shot(3), []
    for frame in _get_marked_frames(inputs, "Keys", "key"):
        matte = Matte(
            inputs.open_matte_source("Keys"), replace(shot, frames=range(frame, frame + 1))
        )
        keys.append(KeyMask(state["key_object"].strip(), frame, matte))
    prompts = Prompts(read_strokes(state, shot, context.report_message), keys=tuple(keys))
    values = state.values | {"solve": ""}  # the session saves and opens a host's lock
    return build_node("segment", shot, NodeInputs(prompts=prompts), values, context)


def open_mattes(inputs: HostInputs) -> dict[str, Clip]:
    """Return Remove's connected matte inputs, by their names in MATTE_NAMES."""
    shot, frames, values = inputs.build_shot(3), _order_frames(inputs), inputs.state.values
    return {
        name: Matte(inputs.open_matte_source(name.title()), shot, *get_matte_options(name, values))
        for name in MATTE_NAMES
        if inputs.is_connected(name.title(), frames)
    }


def classify_source_alpha(inputs: HostInputs, matte: Clip | None) -> AlphaRole:
    """Return the role of Source's alpha in Remove. `matte` is the Matte input, if connected."""
    input_format = inputs.state.host.input_format
    if input_format.channel_counts["Source"] != 4:
        return AlphaRole.UNUSED
    if matte is None and not inputs.state["channel"]:
        return AlphaRole.MATTE
    if _is_alpha_inside_matte(inputs, matte or _open_source_matte(inputs)):
        return AlphaRole.MATTE
    return AlphaRole.UNUSED if input_format.is_opaque else AlphaRole.TRANSPARENCY


def _is_alpha_inside_matte(inputs: HostInputs, matte: Clip) -> bool:
    """Return whether Source's alpha covers nothing but the object, on the first frame with one.

    Then it is a copy of the matte, perhaps from before a dilation: as transparency, it would leave
    an empty output.
    """
    shot = inputs.build_shot(3)
    for frame in shot.frames:
        values = convert_to_float(matte.read_window(frame, shot.canvas))[shot.display.slices]
        object_mask: Mask = values < MIN_INVERTED_BLACK if inputs.state["invert"] else values > 0
        if object_mask.any() and not object_mask.all():
            source = inputs.open_matte_source("Source").read_window(frame, shot.canvas)
            alpha = convert_to_float(source[shot.display.slices][..., -1])
            covered: Mask = alpha > alpha.max() / 2
            return bool(covered.any() and object_mask[covered].all())
    return False


def _check_coverage(inputs: HostInputs, mattes: Mapping[str, Clip]) -> None:
    """Raise EmptyMatteError unless Matte or Shade covers something on some frame."""
    canvas = Window(0, 0, *inputs.canvas[2:])
    clips = [mattes[name] for name in ("matte", "shade") if name in mattes]
    if not any(c.read_window(f, canvas).any() for f in _order_frames(inputs) for c in clips):
        raise EmptyMatteError(
            "the matte is empty on every frame: draw round the object in Segment, or pick a Channel"
        )


def _order_frames(inputs: HostInputs) -> list[int]:
    """Return the shot's frames with the current one, which the host has cached, first."""
    return sorted(inputs.state.shot_frames, key=lambda frame: frame != inputs.state.host.frame)


def _get_marked_frames(inputs: HostInputs, clip: str, control_name: str) -> Sequence[int]:
    """Return the frames at which `clip` is read. The clip and the control require each other."""
    frames, shot_frames = inputs.state[control_name] or (), inputs.state.shot_frames
    for frame in frames:
        if frame not in shot_frames:
            raise CleanplateError(
                f"{control_name} frame {frame} is outside the shot: "
                f"use {shot_frames[0]}-{shot_frames[-1]}"
            )
    is_connected = inputs.is_connected(clip, frames or _order_frames(inputs)[:1])
    if frames and not is_connected:
        raise CleanplateError(f"there are {control_name} frames but no {clip} input: connect it")
    if is_connected and not frames:
        raise CleanplateError(
            f"{clip} is connected but has no {control_name} frames: "
            f"go to one and press Mark {control_name}"
        )
    return frames


def _open_source_matte(inputs: HostInputs) -> Clip:
    """Return the matte in Source's alpha or `channel`, which must be partial on some frame."""
    state, shot = inputs.state, inputs.build_shot(3)
    if state["channel"] or state.host.input_format.channel_counts["Source"] == 4:
        source = inputs.open_matte_source("Source")
        matte = Matte(source, shot, state["channel"] or "A", state["invert"])
        for frame in _order_frames(inputs):
            covered: Mask = matte.read_window(frame, shot.canvas)[shot.display.slices] > 0
            if covered.any() and not covered.all():
                return matte
    raise EmptyMatteError("there is no matte: connect one to Matte, or put one in Source's alpha")


def _open_clean_plates(inputs: HostInputs, channel_count: int) -> Clip:
    canvas = Window(0, 0, inputs.canvas.width, inputs.canvas.height)
    channel_counts = inputs.state.host.input_format.channel_counts

    def read_window(frame: int, window: Window) -> Image:
        clean_image, plate_image = (
            inputs.open_image_clip(clip, 3 if channel_counts[clip] == 3 else 4).read_window(
                frame, canvas
            )
            for clip in ("Clean", "Source")
        )
        return prepare_clean_plate(clean_image, plate_image, channel_count)[window.slices]

    return DiskCachedClip(CallbackClip(read_window), canvas)
