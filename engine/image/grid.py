"""The coarse grid on which motion, illumination and weights are solved, and mask morphology."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from cleanplate.engine.image.arrays import GridField, Image, Mask, Points
from cleanplate.engine.image.window import Window, crop_or_pad

PIXELS_PER_CELL = 4  # working pixels on each axis; the kernels assume this value


@dataclass(frozen=True)
class Grid:
    """Square cells over `window`, with a node at each centre. Grids of one cell size align."""

    window: Window  # in canvas pixels, each a multiple of `cell_size`
    cell_size: int  # the side of a cell, in canvas pixels

    @staticmethod
    def from_window(window: Window, cell_size: int) -> "Grid":
        """Return the smallest grid that covers `window` and has at least 2 nodes on each axis."""
        x, y = window.x // cell_size, window.y // cell_size
        column_count = max(2, -(-(window.x + window.width) // cell_size) - x)
        row_count = max(2, -(-(window.y + window.height) // cell_size) - y)
        return Grid(
            Window(x * cell_size, y * cell_size, column_count * cell_size, row_count * cell_size),
            cell_size,
        )

    @cached_property
    def cells(self) -> Window:
        """`window` in units of cells."""
        return Window(*(length // self.cell_size for length in self.window))

    @property
    def shape(self) -> tuple[int, int]:
        """(rows, columns), as numpy orders them."""
        return self.cells.shape

    @property
    def size(self) -> tuple[int, int]:
        """(columns, rows), as OpenCV orders them."""
        return self.cells.width, self.cells.height

    @cached_property
    def nodes(self) -> Points:
        """The canvas position of each node, as float32 (rows, columns, 2)."""
        x = np.arange(self.cells.width) * self.cell_size + self._first_node[0]
        y = np.arange(self.cells.height) * self.cell_size + self._first_node[1]
        nodes = np.empty((*self.shape, 2), np.float32)
        nodes[..., 0], nodes[..., 1] = x, y[:, None]
        return nodes

    @property
    def _first_node(self) -> tuple[float, float]:
        return self.window.x + (self.cell_size - 1) / 2, self.window.y + (self.cell_size - 1) / 2

    def sample_field(
        self, field: GridField, points: Points, fill_value: float | None = None
    ) -> Image:
        """Interpolate `field` bilinearly at canvas `points`, float32 (height, width, 2).

        Outside the grid the value is `fill_value`, or that of the nearest node if that is None.
        """
        (x, y), scale = self._first_node, 1 / self.cell_size
        canvas_to_grid = np.array([[scale, 0, -x * scale], [0, scale, -y * scale]])
        positions = cv2.transform(points, canvas_to_grid)
        border = cv2.BORDER_REPLICATE if fill_value is None else cv2.BORDER_CONSTANT
        return cv2.remap(
            field, positions, None, cv2.INTER_LINEAR, None, border, (fill_value or 0,) * 4
        )

    def downsample_image(self, image: Image, data_window: Window | None = None) -> GridField:
        """Return the float32 mean of `image` in each cell, without rescaling integers.

        `image` covers `data_window`, by default the grid's window, and is zero outside it.
        """
        padded = crop_or_pad(image, data_window or self.window, self.window)
        padded = padded.astype(np.float32, copy=False)
        return cv2.resize(padded, self.size, interpolation=cv2.INTER_AREA)

    def upsample_field(self, field: GridField, window: Window) -> Image:
        """Interpolate `field` bilinearly at every pixel of `window`, with zero outside the grid."""
        overlap = (
            Grid.from_window(window.expand_window(self.cell_size), self.cell_size).window
            & self.window
        )
        if overlap.is_empty:
            return np.zeros(window.shape + field.shape[2:], field.dtype)
        cropped = field[Grid(overlap, self.cell_size).cells.get_slices_in(self.cells)]
        return crop_or_pad(cv2.resize(cropped, (overlap.width, overlap.height)), overlap, window)

    def crop_field(self, field: GridField, source_grid: "Grid") -> GridField:
        """Return `field`, defined on `source_grid`, on this grid, with zero outside the overlap."""
        return crop_or_pad(field, source_grid.cells, self.cells)


def dilate_mask(mask: Mask, radius: int) -> Mask:
    """Return the maximum of `mask` over a disc of `radius` elements, in the same dtype."""
    if radius <= 0 or not mask.size:
        return mask
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    if mask.dtype == bool:
        return cv2.dilate(mask.view(np.uint8), disc).view(bool)
    return cv2.dilate(mask, disc)


def compute_distance_map(mask: Mask, pixel_aspect: float = 1) -> Image:
    """Return each pixel's float32 distance from the non-zero pixels of `mask`, in pixel heights."""
    height, width = mask.shape
    outside: Mask = (mask == 0).view(np.uint8)
    if pixel_aspect == 1:
        return cv2.distanceTransform(outside, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    # Pixels are made square by enlarging, so that no pixel of a thin mask is lost.
    scale_x, scale_y = max(pixel_aspect, 1), max(1 / pixel_aspect, 1)
    size = round(width * scale_x), round(height * scale_y)
    resampled = cv2.resize(outside, size, interpolation=cv2.INTER_NEAREST_EXACT)
    distance: Image = cv2.resize(compute_distance_map(resampled == 0), (width, height)) / scale_y
    distance *= outside
    return distance


def select_components(mask: Mask, seeds: Mask, min_seed_count: int = 1) -> Mask:
    """Return the 8-connected components of `mask` that contain `min_seed_count` of `seeds`."""
    count, components = cv2.connectedComponents(mask.view(np.uint8))
    labels: Mask = np.asarray(components, np.int32)
    is_seed = seeds & mask
    is_selected = np.bincount(labels[is_seed], minlength=count) >= min_seed_count
    return np.asarray(is_selected[labels])
