"""Rectangles on the canvas, and cropping between them."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask


class Window(NamedTuple):
    """A rectangle of pixels, counted from the top left of the shot's canvas."""

    x: int
    y: int
    width: int
    height: int

    @staticmethod
    def from_mask(mask: Mask) -> "Window":
        """Return the smallest window that covers every pixel above zero in a 2-D mask."""
        return Window(*cv2.boundingRect((mask > 0).view(np.uint8)))

    @staticmethod
    def from_windows(windows: Iterable["Window"]) -> "Window":
        """Return the smallest window that covers all `windows`, ignoring empty ones."""
        return reduce(Window.__or__, windows, EMPTY_WINDOW)

    @property
    def is_empty(self) -> bool:
        """Whether the window has no pixels."""
        return self.width <= 0 or self.height <= 0

    @property
    def shape(self) -> tuple[int, int]:
        """(height, width), as numpy orders them."""
        return self.height, self.width

    @property
    def slices(self) -> tuple[slice, slice]:
        """The window's rows and columns in an array whose top left is at (0, 0)."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    def get_slices_in(self, data_window: "Window") -> tuple[slice, slice]:
        """Return this window's rows and columns in an array that covers `data_window`."""
        return self.translate_window(-data_window.x, -data_window.y).slices

    def translate_window(self, x: int, y: int) -> "Window":
        """Return the window moved `x` pixels right and `y` pixels down."""
        return Window(self.x + x, self.y + y, self.width, self.height)

    def expand_window(self, margin: int) -> "Window":
        """Return the window with `margin` pixels added on every side."""
        x, y, width, height = self
        return Window(x - margin, y - margin, width + 2 * margin, height + 2 * margin)

    def __and__(self, other: "Window") -> "Window":
        """Return the intersection, or EMPTY_WINDOW."""
        x, y = max(self.x, other.x), max(self.y, other.y)
        right = min(self.x + self.width, other.x + other.width)
        bottom = min(self.y + self.height, other.y + other.height)
        return Window(x, y, right - x, bottom - y) if right > x and bottom > y else EMPTY_WINDOW

    def __or__(self, other: "Window") -> "Window":
        """Return the smallest window that covers both, ignoring an empty one."""
        if self.is_empty or other.is_empty:
            return other if self.is_empty else self
        x, y = min(self.x, other.x), min(self.y, other.y)
        right = max(self.x + self.width, other.x + other.width)
        bottom = max(self.y + self.height, other.y + other.height)
        return Window(x, y, right - x, bottom - y)


EMPTY_WINDOW = Window(0, 0, 0, 0)


def crop_or_pad(
    image: Image, data_window: Window, output_window: Window, fill_value: float = 0
) -> Image:
    """Return `output_window` of `image`, which covers `data_window`; `fill_value` lies outside it.

    The result is a view of `image` if no padding is needed.
    """
    overlap = data_window & output_window
    if overlap == output_window:
        return image[output_window.get_slices_in(data_window)]
    result = np.full(output_window.shape + image.shape[2:], fill_value, image.dtype)
    if not overlap.is_empty:
        result[overlap.get_slices_in(output_window)] = image[overlap.get_slices_in(data_window)]
    return result
