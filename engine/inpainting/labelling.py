"""Assign each voxel of a hole to one candidate, with seams where they show least.

This is the shift map of He and Sun, "Statistics of patch offsets for image completion" (2012).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.inpainting.alignment import Transforms, sample_sources
from cleanplate.engine.inpainting.candidates import Guide
from cleanplate.engine.inpainting.descriptors import (
    COLOUR_FEATURES,
    FEATURE_COUNT,
    TEXTURE_FEATURES,
)
from cleanplate.engine.inpainting.graph_cut import Labels, minimise_labelling
from cleanplate.engine.inpainting.tiles import Tiles


@dataclass(frozen=True)
class LabellingParameters:
    """Costs are distances between descriptors. Lengths are in voxels."""

    bias_tolerance: float = 0.35  # the ignored fraction of a tile's mean colour difference
    unknown_percentile: float = 50  # of a ring tile's errors: its error where the source is masked
    distance_exponent: float = 3.0  # of the inverse distance at which a ring tile counts
    edge_gain: float = 0.5  # of a weight that is added along the line of the tile's edge...
    edge_exponent: float = 1.0  # ...and reaches further
    edge_width: float = 2.5
    temperature: float = 0.12  # the relative excess error at which a candidate's vote falls by e
    ring_weight: float = 0.3  # of the nearby ring's error, relative to a seam
    consensus_weight: float = 0.3  # of the distance from the mean of the candidates
    texture_tolerance: float = 1.0  # of that distance, relative to the expected texture
    guide_weight: float = (
        2.0  # of the distance from a confident guide, relative to the ring's error
    )
    seam_offset: float = 3.0  # the cost of any seam
    salient_distance: float = 30.0  # the distance at which its cost per unit is doubled
    max_labels: int = 32
    cycle_count: int = 2


PARAMETERS = LabellingParameters()


class Labelling(NamedTuple):
    """The solution. The arrays have a row for each hole voxel of the tiles."""

    labels: Labels  # an index of a candidate; -1 where none may be copied
    consensus: Image  # (count, FEATURE_COUNT): the expected descriptors


def label_hole(
    tiles: Tiles,
    target: Image,
    sources: Image,
    source_indices: NDArray[Any],
    transforms: Transforms,
    guide: Guide | None,
    check_cancelled: Callable[[], None],
) -> Labelling:
    """Return the best of `transforms` for each hole voxel. See `find_candidates` for the images."""
    first = tiles.ring_point_count
    halves = [[np.ascontiguousarray(source[..., i : i + 4]) for source in sources] for i in (0, 4)]
    samples = np.dstack(
        [sample_sources(h, source_indices, transforms, tiles.points) for h in halves]
    )
    features, is_valid = samples[..., :FEATURE_COUNT], samples[..., FEATURE_COUNT] > 0.999
    voxel_errors, tile_errors = _compute_ring_errors(tiles, target, features, is_valid)
    features, is_valid, points = features[:, first:], is_valid[:, first:], tiles.points[first:]

    errors = np.einsum("kt,tn->kn", tile_errors, _compute_tile_weights(tiles, points))
    if guide:
        confidence = tiles.gather_values(guide.confidence)[first:]
        difference = _measure_distance(features, tiles.gather_values(guide.descriptors)[first:])
        errors += PARAMETERS.guide_weight * confidence * difference
    costs = PARAMETERS.ring_weight * errors
    errors = np.where(is_valid, errors, np.float32(1e6))
    votes = np.exp((1 - (errors + 1) / (errors.min(axis=0) + 1)) / PARAMETERS.temperature)
    consensus = np.einsum("kn,knf->nf", votes / votes.sum(axis=0), features)
    # The mean has no texture, so that much difference is free; or flat sources would be preferred.
    tolerance: Image = PARAMETERS.texture_tolerance * consensus[:, TEXTURE_FEATURES.start]
    excess: Image = _measure_distance(features, consensus) - tolerance
    costs += PARAMETERS.consensus_weight * _penalise_distance(excess.clip(0))

    indices = np.full(np.add(target.shape[:2], 2), -1)
    indices[tiles.points[:, 1] + 1, tiles.points[:, 0] + 1] = np.arange(len(tiles.points))
    x, y = points.T + 1
    neighbours = np.stack(
        [indices[y, x + 1], indices[y + 1, x], indices[y, x - 1], indices[y - 1, x]]
    )
    for neighbour in neighbours:
        on_ring = (neighbour >= 0) & (neighbour < first)
        costs[:, on_ring] += 2 * _penalise_distance(voxel_errors[:, neighbour[on_ring]])
    costs[~is_valid] = np.inf
    is_covered = is_valid.any(axis=0)
    is_edge = (neighbours[:2] >= first) & is_covered & is_covered[(neighbours[:2] - first).clip(0)]
    if not is_covered.any():
        return Labelling(np.full(len(points), -1), consensus)
    costs[:, ~is_covered] = 0
    edges = np.stack([np.nonzero(is_edge)[1], neighbours[:2][is_edge] - first])
    kept = _select_labels(costs[:, is_covered])
    flat = np.ascontiguousarray(features[kept]).reshape(-1, FEATURE_COUNT)

    def compute_seam_costs(selected: NDArray[Any], a: Labels, b: Labels) -> NDArray[Any]:
        total = PARAMETERS.seam_offset * (a != b)
        for nodes in edges[:, selected]:
            pair = (flat.take(label * len(points) + nodes, axis=0) for label in (a, b))
            total += _penalise_distance(_measure_distance(*pair))
        return total

    labels = minimise_labelling(
        costs[kept], edges, compute_seam_costs, PARAMETERS.cycle_count, check_cancelled
    )
    return Labelling(np.where(is_covered, kept[labels], -1), consensus)


def _compute_tile_weights(tiles: Tiles, points: NDArray[Any]) -> Image:
    """Return (ring tiles, points), with a sum of 1 for each point: near, or on the tile's edge."""
    centres: Image = tiles.centres[: tiles.ring_tile_count, None]
    distances: Image = np.linalg.norm(points - centres, axis=-1)
    weights: Image = np.power(distances + 2, -PARAMETERS.distance_exponent)
    tile_weights: Image = tiles.weights[: tiles.ring_tile_count, None]
    edge_gains: Image = PARAMETERS.edge_gain * tiles.edge_strengths[:, None]
    edge_gains = edge_gains * tiles.compute_edge_weights(points, PARAMETERS.edge_width)
    edge_gains *= np.power(distances + 2, -PARAMETERS.edge_exponent)
    weights = np.multiply(weights + edge_gains, tile_weights)
    return np.asarray(weights / weights.sum(axis=0), np.float32)


def _measure_distance(first: Image, second: Image) -> Image:
    difference = first - second
    return np.asarray(np.sqrt(np.einsum("...f,...f->...", difference, difference)))


def _penalise_distance(distance: Image) -> Image:
    """Return a superlinear cost: a broken line or a stray object shows more than its area."""
    return np.asarray(distance * (1 + np.minimum(distance / PARAMETERS.salient_distance, 3)))


def _compute_ring_errors(
    tiles: Tiles, target: Image, features: Image, is_valid: NDArray[np.bool_]
) -> tuple[Image, Image]:
    """Return each candidate's error at each ring voxel, and over each ring tile."""
    first, count = tiles.ring_point_count, tiles.ring_tile_count
    starts, sizes, is_valid = tiles.starts[:count], tiles.sizes[:count], is_valid[:, :first]
    difference = (features[:, :first] - tiles.gather_values(target)[:first]) * is_valid[..., None]
    counts = np.add.reduceat(is_valid, starts, axis=1, dtype=np.float32)
    colour = difference[..., COLOUR_FEATURES]
    bias = np.add.reduceat(colour, starts, axis=1) / np.maximum(counts, 1)[..., None]
    colour -= PARAMETERS.bias_tolerance * np.repeat(bias, sizes, axis=1)
    errors = _measure_distance(difference, np.zeros(1, np.float32))
    for column, is_known in zip(errors.T, is_valid.T, strict=True):
        if not is_known.all():
            known = np.sort(column[is_known]) if is_known.any() else np.zeros(1)
            column[~is_known] = known[int(len(known) * PARAMETERS.unknown_percentile / 100)]
    mean_squares = np.add.reduceat(np.square(errors), starts, axis=1) / sizes.astype(np.float32)
    return errors, np.sqrt(mean_squares)


def _select_labels(costs: Image) -> Labels:
    """Return the candidates that, added greedily, most lower the sum of each voxel's least cost."""
    costs, selected = np.minimum(costs, 1e6), list[int]()
    least = np.full(costs.shape[1], 1e6, np.float32)
    for _ in range(min(PARAMETERS.max_labels, len(costs))):
        totals = np.minimum(costs, least).sum(axis=1, dtype=np.float64)
        totals[selected] = np.inf
        selected.append(int(totals.argmin()))
        least = np.minimum(least, costs[selected[-1]])
    return np.array(selected)
