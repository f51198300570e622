"""A shot: a frame range, its geometry and a plate that is read on demand."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.window import Window


class Clip(Protocol):
    """Frames that are read on demand, from any thread."""

    def read_window(self, frame: int, window: Window) -> Image:
        """Return `window` of the canvas at the frame number `frame`. Do not modify the result.

        An image is (height, width, channels), with red, green and blue, or grey, first; it is NaN
        where this frame has no data. A matte is (height, width), and zero where it has none.
        """


@dataclass(frozen=True)
class Shot:
    """A plate with its frame numbers, geometry and colour space."""

    plate: Clip
    frames: range
    canvas: Window  # at (0, 0); covers the display window and every frame's overscan
    display: Window  # stroke coordinates are relative to its top left
    pixel_aspect: float = 1.0  # the width of a pixel divided by its height
    colorspace: str = ""  # an OpenColorIO name; empty where neither file, host nor user gives one
    # If given, a value for each frame number that changes whenever the frame's pixels may have.
    plate_signatures: Mapping[int, str] | None = None
