"""One frame's fill, ready to composite over the plate."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from cleanplate.engine.image.arrays import (
    Image,
    Mask,
    convert_to_dtype,
    convert_to_float,
    gather_pixels,
    scatter_pixels,
)
from cleanplate.engine.image.window import Window


class Origin(IntEnum):
    """The source of a pixel of the result. Frame records store these numbers."""

    PLATE = 0
    OTHER_FRAMES = 1
    CLEAN_PLATE = 2
    INPAINTED = 3
    RELIT = 4
    PATCH = 5
    EMBED = 6


@dataclass(frozen=True)
class Patch:
    """The images cover `window` of the canvas."""

    window: Window  # empty on a frame with nothing to remove
    colour: Image  # float32, with the plate's channels, not multiplied by alpha
    alpha: Mask  # float32: the effective matte
    origin: Image  # uint8, an Origin for each pixel

    @property
    def missing(self) -> Mask:
        """The part of `alpha` whose background no frame shows."""
        return np.asarray(self.alpha * (self.origin == Origin.INPAINTED))

    def composite_over(self, plate: Image) -> Image:
        """Return a copy of the full frame `plate` with the patch on it, exact where alpha is 0."""
        result = plate.copy()
        if self.window.is_empty:
            return result
        target, covered = result[self.window.slices], self.alpha > 0
        colour, original = gather_pixels(self.colour, covered), gather_pixels(target, covered)
        alpha = self.alpha[covered][:, None]
        with np.errstate(invalid="ignore"):
            mixed = np.where(
                alpha < 1, colour * alpha + convert_to_float(original) * (1 - alpha), colour
            )
        # Under a feather, the plate's own NaN or Inf is preserved.
        values = np.where(np.isfinite(mixed), convert_to_dtype(mixed, plate.dtype), original)
        scatter_pixels(target, covered, values)
        return result
