"""The sampling kernels against numpy and scipy, on a 32 x 24 canvas with 4-pixel cells."""

import numpy as np
import pytest
from scipy import ndimage

from cleanplate.cl_kernels.discovery import open_device
from cleanplate.cl_kernels.ops import sample

CANVAS_SIZE = 32, 24
GRID_CELLS = 1, 1, 6, 4
SHIFT = np.array([1.25, -0.625])
POSITIONS = np.mgrid[1:5, 1:7][::-1].transpose(1, 2, 0) * 4 + 1.5 + SHIFT


def make_groups(seed, group_count=1):
    return 0.5 + np.random.default_rng(seed).random((group_count, 24, 32, 4), np.float32)


def make_labels(seed):
    return np.random.default_rng(seed).integers(0, 256, (24, 32, 2), np.uint8)


def upload_image(groups, labels=None):
    """Return a DeviceImage of all but the first two columns and the first row."""
    upload = open_device().upload_array
    labels = None if labels is None else upload(labels[1:, 2:])
    return sample.DeviceImage((2, 1, 30, 23), upload(groups[:, 1:, 2:]), labels)


def sample_bilinear(image, x, y):
    planes = np.moveaxis(image.astype(float), -1, 0)
    return np.array([ndimage.map_coordinates(plane, [[y], [x]], order=1)[0] for plane in planes])


def sample_lanczos(image, x, y):
    x_weights, y_weights = (
        np.sinc(distance) * np.sinc(distance / 3) * (np.abs(distance) < 3)
        for distance in (np.arange(32) - x, np.arange(24) - y)
    )
    return np.einsum("y,x,yxc->c", y_weights / y_weights.sum(), x_weights / x_weights.sum(), image)


def test_sample_points_is_lanczos():
    device, images = open_device(), [make_groups(0), make_groups(1)]
    points = np.random.default_rng(0).random((2, 25, 2)) * (22, 14) + 5
    values = sample.sample_points(device, list(map(upload_image, images)), points, CANVAS_SIZE)
    expected = [[sample_lanczos(images[i][0], *point) for point in points[i]] for i in range(2)]
    np.testing.assert_allclose(device.download_array(values), expected, atol=1e-3, rtol=0)


def test_sample_points_excludes_masked_pixels_and_points_off_the_canvas():
    device, groups = open_device(), make_groups(0)
    groups[0, 10, 10] = np.nan
    points = np.array([[[9.5, 9.5], [-2, 5], [5, 25], [11.5, 10.5]]])
    values = sample.sample_points(device, [upload_image(groups)], points, CANVAS_SIZE)
    substituted = groups[0].copy()
    substituted[10, 10] = groups[0, 10:12, 11:13].mean(axis=(0, 1))
    expected = [*np.full((3, 4), np.nan), sample_lanczos(substituted, 11.5, 10.5)]
    np.testing.assert_allclose(device.download_array(values)[0], expected, atol=1e-3)


@pytest.mark.parametrize("is_foreground", [False, True])
def test_compare_cells_sums_the_pixels_of_one_layer(is_foreground):
    device, target, sources = open_device(), make_groups(0), [make_groups(1), make_groups(2)]
    target_labels, source_labels = make_labels(3), make_labels(4)
    target[0, 9, 9:16] = np.nan
    coarse_cells, expected = np.array([[1, 1], [2, 1]]), np.zeros((2, 5, 2, 4))
    for source_index, cell_index, row, column in np.ndindex(2, 2, 4, 4):
        x, y = coarse_cells[cell_index] * 8 + 1 + (2 * column, 2 * row)
        t, (u, v) = target[0, y, x], SHIFT + np.array([x, y])
        if (row + column) % 2 or np.isnan(t[0]) or (target_labels[y, x, 0] > 127) != is_foreground:
            continue
        if is_foreground or source_labels[int(v), int(u), 1] <= 127:
            s = sample_bilinear(sources[source_index][0], u, v)
            expected[source_index, :, cell_index] += [
                (*t[:3], 1),
                s,
                (t - s) ** 2,
                s**2,
                (t - s) * s,
            ]
    sums = sample.compare_cells(
        device,
        upload_image(target, target_labels),
        [sample.WarpedSource(upload_image(s, source_labels), POSITIONS) for s in sources],
        sample.LayerGrid(CANVAS_SIZE, GRID_CELLS, 4, is_foreground),
        coarse_cells,
    )
    assert expected[:, 0, :, 3].sum() >= 4
    np.testing.assert_allclose(device.download_array(sums), expected, atol=1e-4)


@pytest.mark.parametrize("is_foreground", [False, True])
@pytest.mark.parametrize("is_scene_linear", [False, True])
def test_accumulate_source_adds_weighted_corrected_samples(is_foreground, is_scene_linear):
    device, groups, labels = open_device(), make_groups(0, group_count=2), make_labels(1)
    gain, lift, cells = np.array([1.1, 0.9, 1.2]), np.array([0.1, 0, -0.1]), [[2, 2], [3, 3]]
    counts = np.random.default_rng(2).uniform(0, 2.5, (7, 6)).astype(np.float32)

    def evaluate_field(x, y):
        return np.stack([0.01 * x, -0.01 * y, 0.005 * (x - y), 0.5 + 0.02 * x], axis=-1)

    expected_counts, colours, totals = counts.copy(), np.zeros((2, 7, 6, 4)), np.zeros((7, 6, 4))
    for row, column in np.argwhere(counts < 2):
        x, y = 9 + column, 8 + row
        if [x // 4, y // 4] not in cells:
            continue
        u, v = SHIFT + np.array([x, y])
        colour, extra = (sample_lanczos(group, u, v) for group in groups)
        if is_scene_linear:
            taps = groups[0, int(v) : int(v) + 2, int(u) : int(u) + 2].reshape(4, 4)
            pivot = np.sqrt((taps.min(axis=0) + 0.2) * (taps.max(axis=0) + 0.2))
            compressed = sample_lanczos(groups[0] / (groups[0] + pivot), u, v)
            colour = pivot * compressed / (1 - compressed)
        field = evaluate_field(x, y)
        colour[:3] = colour[:3] * gain + lift
        colour[:3] += field[:3] * (colour[:3] + 0.2)
        background = 1 - labels[round(v), round(u), 1] / 255
        coverage = sample_bilinear(labels, u, v)[0] / 255 if is_foreground else background
        unlabelled_weight = field[3] * min(2 - counts[row, column], 1)
        weight = unlabelled_weight * coverage
        expected_counts[row, column] += 1 if is_foreground else coverage
        colours[:, row, column] = weight * colour, weight * extra
        totals[row, column] = weight, 0.7 * weight**2, weight, unlabelled_weight

    arrays = [
        device.upload_array(counts),
        *map(device.allocate_zeros, (colours.shape, totals.shape)),
    ]
    field = evaluate_field(*np.mgrid[:3, :4][::-1] * 8 + 3.5)
    sample.accumulate_source(
        device,
        sample.WarpedSource(upload_image(groups, labels), POSITIONS),
        sample.LayerGrid(CANVAS_SIZE, GRID_CELLS, 4, is_foreground),
        sample.Illumination(field, (0, 0, 4, 3), gain, lift, 0.2, is_scene_linear),
        sample.SourceContribution(np.array(cells), 2, grain_fraction=0.7, is_clean_plate=True),
        sample.Accumulators((9, 8, 6, 7), *arrays),
    )
    assert np.count_nonzero(totals[..., 0]) > 10
    for array, expected in zip(arrays, (expected_counts, colours, totals), strict=True):
        np.testing.assert_allclose(device.download_array(array), expected, atol=2e-3)


def test_filter_sharpness_adds_second_differences_to_the_first_group():
    device, groups, labels = open_device(), make_groups(0, group_count=2), make_labels(1)
    groups[:, 10, 10] = np.nan
    offsets, weights = np.array([[1, 0], [2, -2]]), np.array([-0.4, 0.1])
    expected = groups.copy()
    for (x, y), weight in zip([*offsets, *-offsets], [*weights, *weights], strict=True):
        expected[0] += weight * np.nan_to_num(np.roll(groups[0], (y, x), (0, 1)) - groups[0])
    assert (expected < 0.5 * groups).any()
    expected = np.maximum(expected, 0.5 * groups)
    image = upload_image(groups, labels)
    result = sample.filter_sharpness(device, image, (6, 5, 12, 9), offsets, weights)
    actual = device.download_array(result.channel_groups)
    np.testing.assert_allclose(actual, expected[:, 5:14, 6:18], atol=1e-5)
    assert np.array_equal(device.download_array(result.labels), labels[5:14, 6:18])
