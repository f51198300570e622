"""Choose crops of the plate, and read them as the 8-bit sRGB images that the models take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cleanplate.engine.image.arrays import Image, Points
from cleanplate.engine.image.colour import DisplayTransform
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.logit_mask import LogitMask
from cleanplate.engine.segment.mask_ops import Vector
from cleanplate.onnx_models.sam2.model import SIDE_STEP_PIXELS, TOKEN_SIDE_PIXELS

CELL_SIDE_PIXELS = 4  # pixels of a crop's image for each SAM 2 logit, on each axis


class CropParameters(NamedTuple):
    """Limits on a crop's window and image."""

    max_aspect_ratio: float = 2.5
    max_zoom: float = 3.0
    min_window_side_pixels: int = 96  # the model identifies a tiny object by its surroundings
    min_image_side_pixels: int = 192
    max_border_cells: int = 2  # a mask with more cells on one side of its crop is truncated


CROP = CropParameters()


@dataclass(frozen=True)
class Crop:
    """A window of the canvas, and the shape (rows, columns) of the image resampled from it."""

    window: Window
    shape: tuple[int, int]

    @property
    def zoom(self) -> Vector:
        """Image pixels for each canvas pixel, in x and y."""
        return np.asarray(np.divide(self.shape[::-1], self.window[2:]))

    def map_points(self, points: Sequence[Sequence[float]] | Points) -> Points:
        """Return `points` (count, 2) converted from canvas pixels to image pixels."""
        return np.asarray((np.subtract(points, self.window[:2]) + 0.5) * self.zoom - 0.5)


@dataclass(frozen=True)
class CropSampler:
    """Reads crops of the plate of `shot` through the display transform `view`."""

    shot: Shot
    view: DisplayTransform

    def create_crop(self, centre: Vector, size: Vector, token_count: int) -> Crop:
        """Return a crop of about `token_count` SAM 2 tokens, with square pixels.

        It spans at least `size` canvas pixels round `centre`, shifted and limited to the canvas.
        """
        pixel_size = np.array([self.shot.pixel_aspect, 1])
        canvas_size = np.array(self.shot.canvas[2:])
        sides = np.minimum(size, canvas_size) * pixel_size
        min_side = max(sides.max() / CROP.max_aspect_ratio, CROP.min_window_side_pixels)
        sides = np.minimum(np.maximum(sides, min_side), canvas_size * pixel_size)
        zoom = min(CROP.max_zoom, TOKEN_SIDE_PIXELS * np.sqrt(token_count / sides.prod()))
        image_size = np.rint(sides * zoom / SIDE_STEP_PIXELS) * SIDE_STEP_PIXELS
        columns, rows = map(int, np.maximum(image_size, CROP.min_image_side_pixels))
        sides = np.clip(np.rint(sides / pixel_size), 1, canvas_size)
        corner: Vector = np.rint(centre - sides / 2)
        corner = corner.clip(0, canvas_size - sides)
        return Crop(Window(*map(int, (*corner, *sides))), (rows, columns))

    def create_crop_around(self, box: Window, margin: float, token_count: int) -> Crop:
        """Return a crop of `box`, padded by `margin` times its mean side."""
        size = np.array(box[2:], float)
        return self.create_crop(box[:2] + size / 2, add_margin(size, margin), token_count)

    def is_truncated(self, mask: LogitMask) -> bool:
        """Return whether `mask` reaches a side of its window that is not a side of the canvas."""
        window, canvas, inside = mask.window, self.shot.canvas, mask.logits > 0
        sides = (
            (inside[:, 0], window.x > 0),
            (inside[0], window.y > 0),
            (inside[:, -1], window.x + window.width < canvas.width),
            (inside[-1], window.y + window.height < canvas.height),
        )
        return any(is_inner and side.sum() > CROP.max_border_cells for side, is_inner in sides)

    def read_image(self, frame: int, crop: Crop) -> Image:
        """Return `crop` of `frame` as uint8 sRGB, shaped (*crop.shape, 3)."""
        return self.view.convert_to_srgb(
            self.shot.plate.read_window(frame, crop.window), crop.shape
        )


def add_margin(size: Vector, margin: float) -> Vector:
    """Return `size` (width, height), padded on every side by `margin` times its mean side."""
    return np.asarray(size + 2 * margin * np.sqrt(size.prod()))
