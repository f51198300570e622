"""The Segment node: its solve, and the one path from a solve to mattes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial, reduce
from unicodedata import normalize

import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image, Mask, convert_to_float
from cleanplate.engine.image.colour import DisplayTransform
from cleanplate.engine.image.shot import Clip, Shot
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.opencv_state import isolate_opencv
from cleanplate.engine.segment import pipeline
from cleanplate.engine.segment.crops import CropSampler
from cleanplate.engine.segment.logit_mask import EMPTY_MASK, LogitMask
from cleanplate.engine.segment.matting import edges
from cleanplate.engine.segment.metadata import read_metadata
from cleanplate.engine.storage.scratch import ScratchFile
from cleanplate.engine.storage.solve import Solve
from cleanplate.errors import CleanplateError
from cleanplate.plugin import limits
from cleanplate.plugin.controls import ControlValues, build_settings
from cleanplate.plugin.nodes.base import Node
from cleanplate.plugin.nodes.inputs import NodeInputs


class SegmentNode(Node):
    """Tracks the objects that the prompts mark. Its mattes are float32 (height, width), 0 to 1."""

    name = "segment"

    def __init__(
        self, shot: Shot, inputs: NodeInputs, values: ControlValues, context: ExecutionContext
    ) -> None:
        super().__init__(shot, inputs, values, context)
        self.prompts = inputs.prompts.drop_planes()
        point_count = sum(len(stroke.points) for stroke in self.prompts.strokes)
        limits.check_prompts(len(self.prompts.names), len(self.prompts.items), point_count)
        self._settings = build_settings(pipeline.SegmentSettings, values)

    @cached_property
    def object_names(self) -> list[str]:
        """Every object: those of the saved solve, if there is one."""
        if solve := self.find_saved_solve():
            return read_metadata(solve).object_names
        return pipeline.list_objects(self.prompts, self._settings)

    @property
    def selected_names(self) -> list[str]:
        """The objects that the `objects` control selects."""
        known_names = self.object_names
        requested = [normalize("NFC", name) for name in self.values["objects"] or ()] or known_names
        for name in requested:
            if known_names and name not in known_names:
                raise CleanplateError(f"no object is named {name}: use {', '.join(known_names)}")
        return [name for name in known_names if name in requested]

    def check_inputs(self) -> None:
        if not self.selected_names and self._settings.trained:
            raise CleanplateError(
                f"there is no model at {self._settings.trained}: "
                "check the name, or mark the object to train one"
            )

    def render_frame(self, frame: int) -> Mask:
        """Return the union of the selected objects' mattes."""
        return self._render_union(frame, self.selected_names, self.values["edge"])

    def render_mattes(self, frame: int, plate: Image | None = None) -> dict[str, Mask]:
        """Return each selected object's matte by name.

        `plate` is the frame's whole canvas, if the caller has already read and verified it.
        """
        plate = self.read_plate(frame) if plate is None else plate
        shapes = pipeline.read_shapes(self.get_solve(), frame)
        names, edge = self.selected_names, self.values["edge"]
        return self._draw_mattes(shapes, names, plate, self._display_transform, edge)

    def render_effects(self, frame: int) -> dict[tuple[str, str], Mask]:
        """Return a matte by object and effect name, for the effects that any frame has."""
        solve = self.get_solve()
        shapes, effect_names = pipeline.read_shapes(solve, frame), read_metadata(solve).effect_names
        return {
            (name, effect): edges.draw_effect(
                np.zeros(self.shot.canvas.shape, np.float32),
                shapes[name].effects.get(effect, EMPTY_MASK),
            )
            for name in self.selected_names
            for effect in effect_names.get(name, ())
        }

    def preview_mattes(self, frame: int) -> dict[str, Mask]:
        """Return `render_mattes` for the objects that are prompted on `frame`, without a solve."""
        shot, settings = self.shot, self._settings
        shapes = pipeline.preview_frame(shot, self.prompts, settings, self.context, frame)
        plate = shot.plate.read_window(frame, shot.canvas)
        names = [name for name in self.selected_names if name in shapes]
        transform = DisplayTransform(settings.colorspace or shot.colorspace)
        return self._draw_mattes(shapes, names, plate, transform, self.values["edge"])

    def build_removal_mattes(
        self, user_mattes: Mapping[str, Clip], invert: bool
    ) -> dict[str, Clip]:
        """Return `user_mattes` with Remove's "matte", and additions to its "keep" and "shade".

        Unselected objects are kept, with tight edges so that they protect nothing else. Soft
        shadows move from "matte" to "shade". `invert` inverts "matte", and adds nothing else.
        """
        other_names = [name for name in self.object_names if name not in self.selected_names]
        if invert:
            inverted = _RenderedMatteClip(lambda frame: 1 - self.render_frame(frame))
            return {**user_mattes, "matte": inverted}
        additions = {"matte": self._render_replaced}
        if other_names:
            additions["keep"] = lambda frame: self._render_union(frame, other_names, "tight")
        if self.values["edge"] == "cover" and any(map(self._read_soft_shadows, self.shot.frames)):
            additions["shade"] = self._render_soft_shadows

        def render_matte(name: str, frame: int) -> Mask:
            matte = additions[name](frame)
            if name in user_mattes:
                user_matte = user_mattes[name].read_window(frame, self.shot.canvas)
                matte = np.maximum(matte, convert_to_float(user_matte))
            return matte

        clips = {name: _RenderedMatteClip(partial(render_matte, name)) for name in additions}
        return {**user_mattes, **clips}

    def _read_soft_shadows(self, frame: int) -> list[LogitMask]:
        shapes = pipeline.read_shapes(self.get_solve(), frame)
        masks = (shapes[name].effects.get("soft_shadow") for name in self.selected_names)
        return [mask for mask in masks if mask]

    def _render_soft_shadows(self, frame: int) -> Mask:
        matte = np.zeros(self.shot.canvas.shape, np.float32)
        return reduce(edges.draw_effect, self._read_soft_shadows(frame), matte)

    def _render_replaced(self, frame: int) -> Mask:
        """Return the selected objects' union, without the soft shadows that are relit instead."""
        edge = self.values["edge"]
        return self._render_union(frame, self.selected_names, edge, has_soft_shadows=False)

    def _compute_solve(self, frames: Collection[int]) -> Solve:
        return pipeline.solve_segmentation(self.shot, self.prompts, self._settings, self.context)

    @cached_property
    def _display_transform(self) -> DisplayTransform:
        return DisplayTransform(read_metadata(self.get_solve()).colorspace)

    def _draw_mattes(
        self,
        shapes: Mapping[str, edges.ObjectShape],
        names: Sequence[str],
        plate: Image,
        transform: DisplayTransform,
        edge: str,
    ) -> dict[str, Mask]:
        sampler = CropSampler(self.shot, transform)
        with isolate_opencv():
            return {name: edges.draw_matte(shapes[name], plate, sampler, edge) for name in names}

    def _render_union(
        self, frame: int, names: Sequence[str], edge: str, has_soft_shadows: bool = True
    ) -> Mask:
        plate, shapes = self.read_plate(frame), pipeline.read_shapes(self.get_solve(), frame)
        if not has_soft_shadows:
            shapes = {name: shape.drop_soft_shadow() for name, shape in shapes.items()}
        mattes = (  # one at a time, to bound memory
            self._draw_mattes(shapes, [name], plate, self._display_transform, edge)[name]
            for name in names
        )
        union = next(mattes)
        for matte in mattes:
            np.maximum(union, matte, out=union)
        return union


class _RenderedMatteClip:
    """A clip that renders each frame's matte once, and caches its bounding window on disk."""

    def __init__(self, render_matte: Callable[[int], Mask]) -> None:
        self._render_matte, self._crops = render_matte, ScratchFile()
        self._data_windows: dict[int, Window] = {}

    def read_window(self, frame: int, window: Window) -> Mask:
        if frame not in self._data_windows:
            matte = self._render_matte(frame)
            data_window = Window.from_mask(matte)
            self._crops[frame] = matte[data_window.slices]
            self._data_windows[frame] = data_window
        return crop_or_pad(self._crops[frame], self._data_windows[frame], window)
