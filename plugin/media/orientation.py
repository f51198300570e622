"""The transform between an image as it is stored and as it is displayed (upright)."""

from collections.abc import Sequence
from typing import NamedTuple

from cleanplate.engine.image.arrays import Image


class Orientation(NamedTuple):
    """The steps that make a stored image upright, in order."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @staticmethod
    def from_exif(tag: int) -> "Orientation":
        """Return the orientation for an EXIF or TIFF `tag` (1 to 8); upright for other values."""
        return Orientation(tag in (5, 6, 7, 8), tag in (2, 3, 6, 7), tag in (3, 4, 7, 8))

    @staticmethod
    def from_display_matrix(matrix: Sequence[int]) -> "Orientation":
        """Return the orientation nearest to FFmpeg's 3x3 display `matrix`, given row by row."""
        x_from_x, y_from_x, _, x_from_y, y_from_y = matrix[:5]
        if abs(x_from_x) >= abs(y_from_x):
            return Orientation(False, x_from_x < 0, y_from_y < 0)
        return Orientation(True, x_from_y < 0, y_from_x < 0)

    def make_upright(self, stored_image: Image) -> Image:
        """Return a view of `stored_image` (height, width, ...) as it is displayed."""
        return self._flip_axes(stored_image.swapaxes(0, 1) if self.transpose else stored_image)

    def make_stored(self, upright_image: Image) -> Image:
        """Return a view of `upright_image` as it is stored: the inverse of `make_upright`."""
        flipped = self._flip_axes(upright_image)
        return flipped.swapaxes(0, 1) if self.transpose else flipped

    def transform_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the stored (width, height) for an upright `size`, or the reverse."""
        return (size[1], size[0]) if self.transpose else size

    def _flip_axes(self, image: Image) -> Image:
        return image[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]


UPRIGHT = Orientation()
