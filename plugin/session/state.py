"""A node's validated controls and geometry, derived from a Host."""

import math
from functools import cache, cached_property, reduce
from operator import or_
from pathlib import Path
from typing import Any

from cleanplate.directories import expand_user
from cleanplate.engine.image.shot import Clip, Shot
from cleanplate.engine.image.window import EMPTY_WINDOW, Window
from cleanplate.engine.storage.hashing import hash_json
from cleanplate.errors import CleanplateError
from cleanplate.plugin import limits
from cleanplate.plugin.controls import Control, ControlValues, list_controls
from cleanplate.plugin.nodes.base import select_shot_range
from cleanplate.plugin.session.host import FULL_SCALE, Host, Scale

ROUNDING_TOLERANCE_PIXELS = 1e-3  # absorbs the error of a scale or a pixel aspect such as 1.33


def round_window(left: float, top: float, right: float, bottom: float) -> Window:
    """Return the smallest window that contains a rectangle with fractional edges."""
    x, y = (math.floor(edge + ROUNDING_TOLERANCE_PIXELS) for edge in (left, top))
    x_end, y_end = (math.ceil(edge - ROUNDING_TOLERANCE_PIXELS) for edge in (right, bottom))
    return Window(x, y, x_end - x, y_end - y)


def scale_window(window: Window, scale: Scale) -> Window:
    """Return the pixels at `scale` that cover the full-size `window`."""
    (x, y, width, height), (x_scale, y_scale) = window, scale
    return round_window(x * x_scale, y * y_scale, (x + width) * x_scale, (y + height) * y_scale)


class NodeState:
    """A node during one action. `state[name]` is a control's validated, full-size value."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._controls = index_controls(host.node_name)
        self._values: ControlValues = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            value = self.host.get_control(name)
            for control in self._controls.values():
                if control.replaces == name and (path := self.get_path(control.name)):
                    value = str(path)
            self._values[name] = self._controls[name].parse_value(value)
        return self._values[name]

    @cached_property
    def values(self) -> ControlValues:
        """Every control that can change the output, with lengths at the render scale."""
        return {
            name: self[name] * self.host.scale[1] if control.pixels else self[name]
            for name, control in self._controls.items()
            if control.affects != "nothing"
        }

    @property
    def frame_key(self) -> str:
        """A hash of the frame number and the controls, which is the same at every render scale."""
        return hash_json([self.host.frame, *(repr(self[name]) for name in self.values)])

    @property
    def model_paths(self) -> list[Path]:
        """The files that controls name and that the output depends on."""
        names = (name for name in self.values if self._controls[name].type == "file")
        return [path for path in map(self.get_path, names) if path]

    @property
    def is_proxy(self) -> bool:
        return self.host.scale != FULL_SCALE

    @cached_property
    def shot_frames(self) -> range:
        """The plate's frames that the `range` control selects."""
        frames = select_shot_range(self.host.input_format.frames, self["range"])
        limits.check_length(len(frames))
        return frames

    def get_label(self, name: str) -> str:
        return self._controls[name].label

    def get_path(self, name: str) -> Path | None:
        """Return a control's path, or None if it is empty.

        A relative path is an error, since a host's working directory is arbitrary.
        """
        path = expand_user(self[name]) if self[name] else None
        if path and not path.is_absolute():
            raise CleanplateError(f"{self.get_label(name)} is {path}: give an absolute path")
        return path

    def check_plate_frame(self) -> None:
        """Raise CleanplateError if the current frame is outside the plate's range."""
        frame, frames = self.host.frame, self.host.input_format.frames
        if frame not in frames:
            raise CleanplateError(
                f"frame {frame} is outside the plate: go to one in {frames[0]}-{frames[-1]}"
            )

    def compute_canvas(self, frames: range, scale: Scale) -> Window:
        """Return the union of the display window and the data windows of `frames`, at `scale`."""
        windows = {self.host.input_format.display_window, *map(self.host.get_plate_window, frames)}
        return scale_window(reduce(or_, windows, EMPTY_WINDOW), scale)

    def build_shot(self, plate: Clip, canvas: Window, frames: range, scale: Scale) -> Shot:
        """Return the engine's Shot, whose origin is the top left of the host-space `canvas`."""
        input_format, offset = self.host.input_format, (-canvas.x, -canvas.y)
        display_window = scale_window(input_format.display_window, scale) & canvas
        return Shot(
            plate,
            frames,
            canvas.translate_window(*offset),
            display_window.translate_window(*offset),
            input_format.pixel_aspect * scale[1] / scale[0],
            input_format.colorspace,
        )


@cache
def index_controls(node_name: str) -> dict[str, Control]:
    """Return the controls that a compositing host shows on a node, by name."""
    return {control.name: control for control in list_controls(node_name, "ofx")}
