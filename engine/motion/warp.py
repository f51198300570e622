"""A map from one frame to another: a small displacement on a grid, then a homography."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import GridField, Points
from cleanplate.engine.image.grid import Grid
from cleanplate.engine.image.window import Window

Homography = NDArray[Any]  # (3, 3) float64, in canvas pixels


@dataclass(frozen=True)
class Warp:
    """The homography also applies outside `grid`, so a warp is valid over a pan of any length."""

    grid: Grid
    homography: Homography
    residual: GridField  # (rows, columns, 2), in pixels of the frame that is mapped from

    @staticmethod
    def from_homography(grid: Grid, homography: Homography | None = None) -> "Warp":
        """Return a warp with a zero residual; the identity if `homography` is None."""
        matrix = np.eye(3) if homography is None else homography
        return Warp(grid, matrix, np.zeros((*grid.shape, 2), np.float32))

    @cached_property
    def positions(self) -> Points:
        """The mapped position of each node: (rows, columns, 2)."""
        return cv2.perspectiveTransform(self.grid.nodes + self.residual, self.homography)

    @cached_property
    def _inverse_homography(self) -> Homography:
        return np.linalg.inv(self.homography)

    def map_points(self, points: Points) -> Points:
        """Return the mapped positions of `points` (rows, columns, 2)."""
        displaced = points + self.grid.sample_field(self.residual, points)
        return cv2.perspectiveTransform(displaced, self.homography)

    def resample_warp(self, grid: Grid) -> "Warp":
        """Return the same map on another grid of the frame that is mapped from."""
        return Warp(grid, self.homography, self.grid.sample_field(self.residual, grid.nodes))

    def compose_warp(self, second: "Warp") -> "Warp":
        """Return this warp followed by `second`, on this warp's grid."""
        displaced = self.positions + second.grid.sample_field(second.residual, self.positions)
        residual = cv2.perspectiveTransform(displaced, self._inverse_homography) - self.grid.nodes
        return Warp(self.grid, second.homography @ self.homography, residual)

    def invert_warp(self, grid: Grid) -> "Warp":
        """Return the inverse, by fixed-point iteration, on a grid of the frame mapped to."""
        points = displaced = cv2.perspectiveTransform(grid.nodes, self._inverse_homography)
        for _ in range(3):
            points = displaced - self.grid.sample_field(self.residual, points)
        residual = cv2.perspectiveTransform(points, self.homography) - grid.nodes
        return Warp(grid, self._inverse_homography, residual)

    def add_residual(self, increment: GridField) -> "Warp":
        """Return the warp with `increment` (rows, columns, 2; pixels) added to its residual."""
        return replace(self, residual=self.residual + increment)


def create_canvas_matrix(x: int, y: int, scale: int) -> Homography:
    """Return the map to the canvas from an image at `x`, `y` that is reduced by `scale`."""
    centre = (scale - 1) / 2
    return np.array([[scale, 0, x + centre], [0, scale, y + centre], [0, 0, 1]])


def compute_bounding_window(positions: Points, margin: int) -> Window:
    """Return the bounding window of float32 `positions`, expanded by `margin` pixels."""
    points = np.ascontiguousarray(positions).reshape(-1, 2).clip(-1e6, 1e6)
    return Window(*cv2.boundingRect(points)).expand_window(margin)
