"""Open a job's files, connect them to its node, and render frames for the writers."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.prompts import DEFAULT_OBJECT, Box, KeyMask, Prompts, Stroke
from cleanplate.engine.storage.solve import Solve
from cleanplate.errors import CleanplateError
from cleanplate.plugin.batch.job_spec import JobSpec
from cleanplate.plugin.batch.paths import get_input_signature
from cleanplate.plugin.controls import list_controls
from cleanplate.plugin.legacy import adapt_drawing
from cleanplate.plugin.media.clips import (
    FileMatte,
    Plate,
    RenderedFrame,
    open_clean_plate,
    open_key_mask,
    open_matte,
)
from cleanplate.plugin.media.source import open_source
from cleanplate.plugin.nodes.base import select_shot_range
from cleanplate.plugin.nodes.builder import build_node
from cleanplate.plugin.nodes.inputs import NodeInputs, get_matte_options
from cleanplate.plugin.nodes.provenance import read_provenance
from cleanplate.plugin.nodes.remove import RemoveNode
from cleanplate.plugin.strokes import Drawing

# Given a frame and its patch's window, returns the window of the plate that a writer requires.
GetRequiredWindow = Callable[[int, Window], Window]
MAX_LAYER_NAME_LENGTH = 60


class Graph:
    """A job's files and node. Building it reads only headers and key masks."""

    def __init__(self, job_spec: JobSpec, context: ExecutionContext) -> None:
        self.values = values = job_spec.resolve_values()
        directory = job_spec.solve_directory
        saved_solve = Solve.open_saved(directory) if directory else None
        if saved_solve and not (job_spec.layer or job_spec.has_prompts or job_spec.mattes):
            layer = read_provenance(saved_solve).controls.get("layer", "")
            job_spec = replace(job_spec, layer=str(layer))
        self.job_spec, self.context = job_spec, context
        source = open_source(job_spec.plate, job_spec.layer, context.threads)
        if job_spec.layer and not source.is_numbered:
            raise CleanplateError(f"the movie {source.name} has no layers: leave --layer out")
        self.plate = plate = Plate(source, select_shot_range(source.frames, values["range"]))
        if saved_solve:
            plate.match_solve(saved_solve)
        mattes = {
            name: open_matte(path, plate, context.threads, *get_matte_options(name, values))
            for name, path in job_spec.mattes.items()
        }
        clean_plates = {
            frame: open_clean_plate(Path(file), frame, plate)
            for _, frame, file in job_spec.clean_plates
        }
        keys = [open_key_mask(Path(file), frame, plate) for _, frame, file in job_spec.keys]

        named_clips = {"plate": plate} | {name: matte.file_clip for name, matte in mattes.items()}
        self._clips = [*named_clips.values(), *clean_plates.values(), *(k.file_clip for k in keys)]
        paths = {clip.get_path(frame) for clip in self._clips for frame in clip.source_frames}
        self._signatures = {path: get_input_signature(path) for path in paths}
        frame_signatures = {
            name: [self._signatures[clip.get_path(frame)] for frame in clip.source_frames]
            for name, clip in named_clips.items()
        }
        prompts, control_names = self._build_prompts(keys, saved_solve), set(job_spec.controls)
        inputs = NodeInputs(
            mattes, clean_plates, prompts, control_names, frame_signatures, job_spec.layer
        )
        origin = f"{plate.get_path(plate.shot.frames[0]).resolve()} {job_spec.layer}"
        numbered = zip(plate.source_frames, frame_signatures["plate"], strict=True)
        signatures = {frame: f"{origin} {frame} {signature}" for frame, signature in numbered}
        shot = replace(plate.shot, plate_signatures=signatures)
        self.node = build_node(job_spec.command, shot, inputs, values, context)

    @property
    def shot(self) -> Shot:
        """The node's shot, whose plate is cached on disk once a solve has begun."""
        return self.node.shot

    @property
    def remove_node(self) -> RemoveNode:
        """The node of a removal."""
        assert isinstance(self.node, RemoveNode)
        return self.node

    @property
    def outputs_plate(self) -> bool:
        """Whether the output is the patched plate, not a matte or another view."""
        return self.job_spec.command == "remove" and self.values["view"] == "result"

    @cached_property
    def input_signatures(self) -> list[str]:
        """A list that changes when any image or flow model that the job reads is written again."""
        signatures = list(self._signatures.values())
        for control in list_controls(self.job_spec.command):
            # Not a trained model, which the job itself may write.
            if control.suffix and control.names_file(path := self.values[control.name]):
                with control.explain_read_errors(path):
                    signatures.append(get_input_signature(Path(path)))
        return sorted(signatures)

    def list_input_paths(self) -> list[Path]:
        """Return every input file, including the frames of a sequence that the job skips."""
        frame_paths = {path for clip in self._clips for path in clip.source.files.values()}
        return [*frame_paths, *self.job_spec.list_input_paths()]

    def render_frame(
        self,
        frame: int,
        with_layers: bool = False,
        get_required_window: GetRequiredWindow | None = None,
    ) -> RenderedFrame:
        """Return an output frame. `with_layers` adds a channel for each object and each effect.

        A patched plate covers only what `get_required_window` returns, if that is given.
        """
        return self.node.retry_on_cache_loss(
            lambda: self._render_frame(frame, with_layers, get_required_window)
        )

    def _build_prompts(self, keys: list[FileMatte], saved_solve: Solve | None) -> Prompts:
        job_spec, shot = self.job_spec, replace(self.plate.shot, frames=self.plate.source.frames)
        left, top = shot.display.x, shot.display.y
        drawing = adapt_drawing(job_spec.drawing or Drawing(), shot.frames, saved_solve)
        strokes = list(drawing.map_to_canvas(shot, self.context.report_message))
        boxes, key_masks = [], []
        for point in job_spec.points:
            position = point.numbers[0] + left, point.numbers[1] + top
            name = point.object_name or DEFAULT_OBJECT
            strokes.append(Stroke(name, point.frame, "add", (position,)))
        for box in job_spec.boxes:
            x, y, width, height = box.numbers
            name = box.object_name or DEFAULT_OBJECT
            boxes.append(Box(name, box.frame, x + left, y + top, width, height))
        for (name, frame, _), key in zip(job_spec.keys, keys, strict=True):
            mattes = ({} if name else key.split_labels(frame)) or {name or DEFAULT_OBJECT: key}
            key_masks += [KeyMask(label, frame, matte) for label, matte in mattes.items()]
        return Prompts(tuple(strokes), tuple(boxes), tuple(key_masks))

    def _render_frame(
        self, frame: int, with_layers: bool, get_required_window: GetRequiredWindow | None
    ) -> RenderedFrame:
        node, canvas = self.node, self.shot.canvas
        if not isinstance(node, RemoveNode):
            mattes = node.render_mattes(frame)
            channels = {"A": np.maximum.reduce(list(mattes.values()))}
            if with_layers:
                effects = node.render_effects(frame)
                layers = [*mattes, *map("_".join, effects)]
                planes = [*mattes.values(), *effects.values()]
                channels |= zip(_build_channel_names(layers), planes, strict=True)
            return RenderedFrame(
                np.dstack(list(channels.values())), canvas, channel_names=tuple(channels)
            )
        if not self.outputs_plate:
            names = ("A",) if self.values["view"] in ("matte", "missing") else ()
            return RenderedFrame(node.render_frame(frame), canvas, channel_names=names)
        # The file's signature stands for the plate's hash, so that most of it need not be read.
        path = self.plate.get_path(frame)
        if get_input_signature(path) != self._signatures[path]:
            plate = self.plate.read_window(frame, canvas)
            if not node.get_solve([frame]).matches_input("plate", frame, plate):
                raise CleanplateError(f"{path} changed while the job ran: run it again")
        patch = node.render_patch(frame)
        window = get_required_window(frame, patch.window) if get_required_window else canvas
        window |= patch.window
        window = Window(0, 0, 1, 1) if window.is_empty else window
        plate = self.shot.plate.read_window(frame, window)
        return RenderedFrame(
            node.apply_patch(patch, plate, window), patch.window, plate, (), window
        )


def _build_channel_names(object_names: list[str]) -> list[str]:
    """Return a distinct EXR channel for each object. A layer's name has letters, digits and _."""
    channel_names: list[str] = []
    for name in object_names:
        layer = "".join(c if c.isalnum() else "_" for c in name)[:MAX_LAYER_NAME_LENGTH]
        while f"{layer}.A" in channel_names:
            layer += "_"
        channel_names.append(f"{layer}.A")
    return channel_names
