"""measure_cells and build_cell_equations against per-pixel numpy."""

import numpy as np
import pytest
from scipy import ndimage

from cleanplate.cl_kernels.discovery import open_device
from cleanplate.cl_kernels.ops import align


def evaluate_keys_kernel(distance, a=-0.6):
    d = np.abs(distance)
    return np.where(d < 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4))


def sample_cubic(image, x, y):
    columns, rows = int(x) + np.arange(-1, 3), int(y) + np.arange(-1, 3)
    taps = image[np.ix_(rows, columns)]
    return evaluate_keys_kernel(rows - y) @ taps @ evaluate_keys_kernel(columns - x)


@pytest.mark.parametrize("scale", [1, 2])
def test_the_equations_equal_those_of_weighted_least_squares(scale):
    device, rng = open_device(), np.random.default_rng(0)
    target, source = 30 * rng.random((2, 32, 36), np.float32)
    target[8:11, 12:16] = source[17, 20] = np.nan
    confidence = rng.uniform(0.2, 1, (3, 4))
    confidence[2, 0] = 0
    matrix, translation = np.array([[1.02, 0.03], [-0.01, 0.97]]), np.array([0.713, -0.431])
    cells = np.s_[8:20, 8:24]

    pixels = np.mgrid[cells][::-1].transpose(1, 2, 0) @ matrix.T + translation
    difference = target[cells] - [[sample_cubic(source, *p) for p in row] for row in pixels]
    stencil = np.array([1, -8, 0, 8, -1]) / 12
    gx, gy = (ndimage.correlate1d(target.astype(float), stencil, axis)[cells] for axis in (1, 0))
    is_valid = np.isfinite(difference + gx + gy) & (np.kron(confidence, np.ones((4, 4))) > 0)

    def sum_cells(values):
        return np.where(is_valid, values, 0).reshape(3, 4, 4, 4).sum(axis=(1, 3))

    counts = sum_cells(1.0)
    pooled_sum, pooled_count = (
        ndimage.correlate(sums, np.ones((3, 3)), mode="nearest")
        for sums in (sum_cells(difference), counts)
    )
    residual = difference - np.kron(pooled_sum / pooled_count, np.ones((4, 4)))
    errors = sum_cells(residual**2) / np.maximum(counts, 1)
    uncertainty = errors + 0.02 * sum_cells(gx**2 + gy**2) / np.maximum(counts, 1)
    weight = confidence / (3 * (1 + uncertainty / 8**2))

    nodes = (pixels.reshape(3, 4, 4, 4, 2).mean(axis=(1, 3)) + 0.5) * scale - 0.5
    equations = align.build_alignment_equations(
        device,
        align.DeviceGrey((2, 3, 34, 29), device.upload_array(target[3:, 2:])),
        align.DeviceGrey((1, 2, 35, 30), device.upload_array(source[2:, 1:])),
        align.AlignmentGrid(nodes, (8, 8), scale),
        align.AlignmentWeights(confidence, smoothness_weight=3, error_tolerance=8),
    )
    diagonal, cross_term, right_hand_side, actual_errors = map(device.download_array, equations)
    assert (counts < 4).sum() == 2
    for actual, expected in [
        (diagonal[..., 0], weight * sum_cells(gx * gx)),
        (diagonal[..., 1], weight * sum_cells(gy * gy)),
        (cross_term, weight * sum_cells(gx * gy)),
        (right_hand_side[..., 0], weight * sum_cells(gx * residual)),
        (right_hand_side[..., 1], weight * sum_cells(gy * residual)),
        (actual_errors, np.where(counts >= 4, errors, np.nan)),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-2)
