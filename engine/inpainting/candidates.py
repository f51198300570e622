"""Find the few offsets from which a hole is copied, by an exhaustive search of its tiles.

Each anchor is a weighting of the tiles: a disc, or a strip along an edge that enters the hole. Its
candidate is the offset that matches the ring there and may be copied in the hole there.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import Device
from cleanplate.cl_kernels.ops.offsets import TileTargets, compare_tiles
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.window import Window
from cleanplate.engine.inpainting import tiles as tiling
from cleanplate.engine.inpainting.tiles import Tiles

COST_LEVELS, WEIGHT_LEVELS = 16, 4096  # integers in float32 add exactly, in any order
MAX_COST = 250


@dataclass(frozen=True)
class CandidateParameters:
    """A tile's cost is its root mean square difference, in tone-mapped values."""

    bias_tolerance: float = 0.5  # the ignored fraction of a tile's squared mean colour difference
    anchor_radii: tuple[float, ...] = 0.4, 1.0, 4.0  # in depths of the hole
    max_anchors: int = 24  # of each radius, and of edges
    min_edge_strength: float = 0.15
    unknown_percentile: float = 10  # of a ring tile's costs: its cost where the source is masked
    masked_cost: float = 40  # of a hole tile whose source is masked
    distance_penalty: float = 0.04  # relative, for each depth of the hole
    guide_weight: float = 1.0  # of a hole tile, relative to a ring tile, at full confidence
    min_separation: int = 2  # voxels between two candidates


PARAMETERS = CandidateParameters()


class Guide(NamedTuple):
    """An estimate of the hole's content, for each voxel."""

    descriptors: Image
    confidence: Mask  # 0 to 1


class Candidates(NamedTuple):
    """One row for each candidate."""

    source_indices: NDArray[np.intp]
    offsets: NDArray[np.intp]  # (count, 2): x and y, in voxels
    ring_weights: NDArray[Any]  # (count, ring tiles): those of its anchor


def find_candidates(
    device: Device,
    tiles: Tiles,
    target: Image,
    sources: Image,
    source_penalties: Sequence[float],
    guide: Guide | None,
    radius: int,
) -> Candidates:
    """Return distinct offsets of at most `radius` voxels, from the widest anchor to the narrowest.

    `target` is the descriptors of the hole's own image. `sources` is (count, rows, columns, 8):
    descriptors, then 1 where a voxel may be copied. `source_penalties` are relative costs.
    """
    low, high = tiles.points.min(axis=0), tiles.points.max(axis=0)
    span = Window(*-high, *(high - low + target.shape[1::-1]))
    search = span & Window(0, 0, 1, 1).expand_window(radius)
    costs = _compute_tile_costs(device, tiles, target, sources, guide, search)
    anchors = _place_anchors(tiles)
    anchors = np.floor(anchors * (WEIGHT_LEVELS / anchors.sum(axis=1, keepdims=True)))
    totals = anchors.astype(np.float32) @ costs.reshape(len(costs), -1)
    y, x = np.indices(search.shape) + np.array([search.y, search.x])[:, None, None]
    penalty = 1 + PARAMETERS.distance_penalty * np.hypot(x, 2 * y) / tiles.depth
    penalty = np.add.outer(source_penalties, penalty)
    totals += WEIGHT_LEVELS * COST_LEVELS
    totals *= penalty.astype(np.float32).ravel()
    totals = totals.reshape(len(anchors), *costs.shape[1:])
    best = np.zeros((len(anchors), 3), np.intp)
    separation = PARAMETERS.min_separation
    for index, total in enumerate(totals):
        best[index] = source, row, column = np.unravel_index(total.argmin(), total.shape)
        taken = Window(int(column), int(row), 1, 1).expand_window(separation - 1)
        taken &= Window(0, 0, search.width, search.height)
        totals[index + 1 :, source, *taken.slices] = np.inf
    return Candidates(best[:, 0], best[:, :0:-1] + search[:2], anchors[:, : tiles.ring_tile_count])


def _compute_tile_costs(
    device: Device, tiles: Tiles, target: Image, sources: Image, guide: Guide | None, search: Window
) -> NDArray[np.float32]:
    """Return (tiles, sources, *search.shape), as integers up to MAX_COST times COST_LEVELS."""
    ring_count, first = tiles.ring_tile_count, tiles.ring_point_count
    features, weights = tiles.gather_values(target), np.zeros(len(tiles.sizes))
    if guide:
        features[first:] = tiles.gather_values(guide.descriptors)[first:]
        weights = np.add.reduceat(tiles.gather_values(guide.confidence), tiles.starts[:-1])
        weights = weights * PARAMETERS.guide_weight / tiles.sizes
    # Hole tiles are sampled sparsely: they are many, and an estimate has little detail.
    ranks = np.arange(len(features)) - np.repeat(tiles.starts[:-1], tiles.sizes)
    is_used = (np.arange(len(features)) < first) | (ranks % (3 if guide else 7) == 0)
    starts = np.append(0, np.cumsum(is_used))[tiles.starts]
    targets = TileTargets(tiles.points[is_used], features[is_used], starts)
    tolerance = np.repeat([PARAMETERS.bias_tolerance, 0], [3, 4])
    costs = device.download_array(compare_tiles(device, sources, targets, search, tolerance))
    for index, cost in enumerate(costs):
        is_masked = cost < 0
        cost[is_masked] = 0
        np.sqrt(cost, out=cost)
        if index < ring_count:
            samples = cost.ravel()[::7][~is_masked.ravel()[::7]]
            default = np.percentile(samples, PARAMETERS.unknown_percentile) if len(samples) else 0
        else:
            cost *= weights[index]
            default = PARAMETERS.masked_cost * (1 + weights[index])
        cost[is_masked] = default
        np.rint(np.minimum(cost, MAX_COST) * COST_LEVELS, out=cost)
    return costs


def _place_anchors(tiles: Tiles) -> NDArray[Any]:
    """Return the weights (anchors, tiles)."""
    side, centres = tiling.PARAMETERS.side, tiles.centres
    distances = np.linalg.norm(centres[:, None] - centres, axis=-1)
    anchors = []
    for radius in sorted(PARAMETERS.anchor_radii, reverse=True):
        sigma = max(radius * tiles.depth, side * radius)
        nearest = np.full(len(centres), np.inf)
        for _ in range(PARAMETERS.max_anchors):  # farthest-point sampling
            index = int(nearest.argmax())
            if nearest[index] < min(sigma, tiles.depth + side):
                break
            nearest = np.minimum(nearest, distances[index])
            anchors.append(np.exp(-0.5 * np.square(distances[index] / sigma)))
    strips = tiles.compute_edge_weights(centres, side / 2)
    for index in np.argsort(-tiles.edge_strengths, kind="stable")[: PARAMETERS.max_anchors]:
        if tiles.edge_strengths[index] > PARAMETERS.min_edge_strength:
            for length in 4, 1:
                sigma = length * max(tiles.depth, side)
                anchors.append(strips[index] * np.exp(-0.5 * np.square(distances[index] / sigma)))
    return np.asarray(np.array(anchors) * tiles.weights + 1e-9)
