"""Divide a hole and the ring around it into tiles, which are matched separately."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.grid import compute_distance_map, dilate_mask
from cleanplate.engine.inpainting.descriptors import blur_known


@dataclass(frozen=True)
class TileParameters:
    """Lengths are in voxels."""

    side: int = 8
    ring_width: int = 3
    context_width: int = 10  # of a sparser ring outside that, which reveals a repeating pattern
    context_side: int = 12
    context_weight: float = 0.4  # of each of its voxels, relative to the inner ring's
    hole_weight: float = 0.5
    min_ring_voxels: int = 6  # in a tile
    edge_contrast: float = 3.0  # the gradient, in tone-mapped values, that counts as half an edge


PARAMETERS = TileParameters()


@dataclass(frozen=True)
class Tiles:
    """The ring's tiles, then the hole's."""

    points: NDArray[np.intp]  # (count, 2): the x and y of their voxels, sorted by tile
    starts: NDArray[np.intp]  # (tiles + 1,): indices into `points`
    weights: NDArray[Any]  # (tiles,): the importance of each
    ring_tile_count: int
    depth: float  # of the hole, in voxels
    # For each ring tile: the position and unit tangent of its dominant edge, and how clear it is.
    edge_points: NDArray[Any]
    edge_tangents: NDArray[Any]
    edge_strengths: NDArray[Any]  # 0 to 1

    @property
    def ring_point_count(self) -> int:
        """The number of `points` on the ring, which come first."""
        return int(self.starts[self.ring_tile_count])

    @cached_property
    def sizes(self) -> NDArray[np.intp]:
        """The number of voxels in each tile."""
        return np.diff(self.starts)

    @cached_property
    def centres(self) -> NDArray[Any]:
        """The mean position (tiles, 2) of each tile."""
        return np.asarray(np.add.reduceat(self.points, self.starts[:-1]) / self.sizes[:, None])

    def gather_values(self, image: Image) -> Image:
        """Return the elements of `image` (rows, columns, ...) at `points`."""
        return np.asarray(image[self.points[:, 1], self.points[:, 0]])

    def compute_edge_weights(self, points: NDArray[Any], width: float) -> NDArray[Any]:
        """Return (ring tiles, count): how near `points` are to the line of each tile's edge."""
        x, y = (points[:, axis] - self.edge_points[:, axis, None] for axis in range(2))
        across = x * self.edge_tangents[:, 1:] - y * self.edge_tangents[:, :1]
        return np.asarray(np.exp(-0.5 * np.square(across / width)))


def divide_into_tiles(luma: Image, hole: Mask, known: Mask) -> Tiles | None:
    """Return the tiles of the bool `hole` and of its `known` ring, or None if it has no ring."""
    distance, min_size = compute_distance_map(hole), PARAMETERS.min_ring_voxels
    ring = known & (distance > 0) & (distance <= PARAMETERS.ring_width + 0.5)
    context = known & ~ring & (distance > 0) & (distance <= PARAMETERS.context_width)
    context[::2, ::2] = context[1::2, 1::2] = False
    groups = [
        _group_voxels(ring, PARAMETERS.side, min_size),
        _group_voxels(context, PARAMETERS.context_side, min_size),
        _group_voxels(hole, PARAMETERS.side, 1),
    ]
    ring_points, ring_sizes = map(np.concatenate, zip(*groups[:2], strict=True))
    if not len(ring_sizes):
        return None
    hole_points, hole_sizes = groups[2]
    starts = np.cumsum([0, *ring_sizes, *hole_sizes])
    factors = 1, PARAMETERS.context_weight, PARAMETERS.hole_weight
    weights = np.concatenate([f * sizes for f, (_, sizes) in zip(factors, groups, strict=True)])
    smooth, (x, y) = blur_known(luma, known, 0.7), ring_points.T
    interior = ~dilate_mask(~known, 1)
    dx, dy = (
        (cv2.Scharr(smooth, cv2.CV_32F, *order, scale=1 / 32) * interior)[y, x]
        for order in ((1, 0), (0, 1))
    )
    energy = dx * dx + dy * dy + 1e-6
    moments = np.stack([dx * dx - dy * dy, 2 * dx * dy, energy, energy * x, energy * y], axis=-1)
    cosine, sine, total, *centre = np.add.reduceat(moments, starts[: len(ring_sizes)]).T
    coherence = np.hypot(cosine, sine) / (total + ring_sizes * PARAMETERS.edge_contrast**2)
    angle = np.arctan2(sine, cosine) / 2
    return Tiles(
        np.concatenate([ring_points, hole_points]),
        starts,
        weights,
        len(ring_sizes),
        float(compute_distance_map(~hole).max()),
        np.stack(centre, axis=-1) / total[:, None],
        np.stack([-np.sin(angle), np.cos(angle)], axis=-1),
        np.square(coherence) * weights[: len(ring_sizes)] / ring_sizes,
    )


def _group_voxels(
    mask: Mask, side: int, min_size: int
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the points of `mask`, sorted by tile, and the size of each tile."""
    points = np.argwhere(mask)[:, ::-1]
    cells = (points - points.min(axis=0, initial=max(mask.shape))) // side
    keys = cells[:, 1] * mask.shape[1] + cells[:, 0]
    order = np.argsort(keys, kind="stable")
    sizes = np.unique(keys, return_counts=True)[1]
    return points[order][np.repeat(sizes >= min_size, sizes)], sizes[sizes >= min_size]
