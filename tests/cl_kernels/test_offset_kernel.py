"""The exhaustive tile comparison, against numpy."""

import numpy as np

from cleanplate.cl_kernels.discovery import open_device
from cleanplate.cl_kernels.ops.offsets import TileTargets, compare_tiles


def test_compare_tiles_matches_a_direct_evaluation():
    device, random = open_device(), np.random.default_rng(0)
    sources = random.normal(0, 9, (2, 11, 13, 8))
    sources[..., 7] = random.random((2, 11, 13)) < 0.9
    points, features = random.integers(0, 11, (20, 2)), random.normal(3, 9, (20, 7))
    targets, tolerance = TileTargets(points, features, np.array([0, 9, 20])), random.random(7)
    costs = device.download_array(
        compare_tiles(device, sources, targets, (-4, -3, 8, 6), tolerance)
    )
    padded, expected = (
        np.pad(sources, ((0, 0), (4, 4), (4, 4), (0, 0))),
        np.full((2, 2, 6, 8), -1.0),
    )
    for tile, source, row, column in np.ndindex(expected.shape):
        rows = slice(*targets.starts[tile : tile + 2])
        voxels = padded[source, points[rows, 1] + row + 1, points[rows, 0] + column]
        if (is_valid := voxels[:, 7] > 0).mean() >= 0.7:
            difference = (voxels[:, :7] - features[rows])[is_valid]
            errors = np.square(difference).mean(0) - tolerance * np.square(difference.mean(0))
            expected[tile, source, row, column] = errors.sum()
    assert 0.1 < (expected < 0).mean() < 0.9
    np.testing.assert_allclose(costs, expected, rtol=1e-4)
