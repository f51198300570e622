"""The edges of rendered mattes, which the overlay draws so that no tint enters the output."""

import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Mask, Points
from cleanplate.engine.image.window import Window
from cleanplate.plugin.session.host import Scale

Colour = tuple[float, float, float]

OBJECT_COLOURS: dict[str, Colour] = {
    "green": (0.1, 0.9, 0.3),
    "blue": (0.2, 0.6, 1.0),
    "yellow": (1.0, 0.8, 0.1),
    "pink": (0.9, 0.4, 1.0),
    "cyan": (0.1, 0.9, 0.9),
}
EFFECT_COLOURS: dict[str, Colour] = {"shadow": (1.0, 0.35, 0.0), "reflection": (0.45, 0.15, 1.0)}
DOUBT_COLOUR = 1.0, 0.7, 0.3
TOLERANCE_PIXELS = 0.7  # of a polygon from the matte's edge
MAX_STORED_FRAMES = 2000


class Outline(NamedTuple):
    """The edge of one matte. Its polygons follow the even-odd rule."""

    colour: Colour
    polygons: list[Points]  # each is (count, 2), with the corner of a pixel at whole numbers

    def move_to_host(self, canvas: Window, scale: Scale) -> "Outline":
        """Return an outline on `canvas`, which is at `scale`, in full-size host pixels."""
        return self._replace(polygons=[(each + canvas[:2]) / scale for each in self.polygons])


def get_colour_name(name: str, object_names: Sequence[str]) -> str:
    """Return an object's key in OBJECT_COLOURS, from its index in `object_names`."""
    return list(OBJECT_COLOURS)[[*object_names, name].index(name) % len(OBJECT_COLOURS)]


def trace_outline(matte: Mask, colour: Colour) -> Outline:
    """Return the contour at which `matte` is one half."""
    contours, _ = cv2.findContours((matte > 0.5).view("B"), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    polygons = (cv2.approxPolyDP(contour, TOLERANCE_PIXELS, True) for contour in contours)
    return Outline(colour, [np.add(polygon.reshape(-1, 2), 0.5) for polygon in polygons])


def outline_regions(regions: Iterable[Window]) -> Outline:
    """Return a box round each of `regions`, in the colour of a doubt."""
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], float)
    boxes = [corners * region[2:] + region[:2] for region in regions if not region.is_empty]
    return Outline(DOUBT_COLOUR, boxes)


class OutlineStore:
    """The outlines of the latest renders, since a host redraws a cached frame without a render.

    It is thread-safe. `key` stands for the frame and the controls.
    """

    def __init__(self) -> None:
        self._outlines: dict[str, list[Outline]] = {}
        self._lock = threading.Lock()

    def set_outlines(self, key: str, outlines: list[Outline]) -> None:
        with self._lock:
            self._outlines.pop(key, None)
            self._outlines[key] = outlines
            if len(self._outlines) > MAX_STORED_FRAMES:
                del self._outlines[next(iter(self._outlines))]

    def get_outlines(self, key: str) -> list[Outline]:
        return self._outlines.get(key, [])
