"""The pixel conversion kernels against numpy."""

import numpy as np
import pytest

from cleanplate.cl_kernels.discovery import open_device
from cleanplate.cl_kernels.ops.common import compute_squares
from cleanplate.cl_kernels.ops.pixels import (
    downsample_to_grey,
    downsample_to_tone_mapped,
    pack_colour,
)

WHITE_LEVELS = {"uint8": 255, "uint16": 65535, "float16": 1, "float32": 1}


def make_image(dtype, channel_count):
    """Return a 7 x 11 image of `dtype`, and its values as float64 from 0 to 1."""
    values = np.random.default_rng(0).random((7, 11, channel_count))
    image = (values * WHITE_LEVELS[dtype]).astype(dtype)
    return image, image.astype(float) / WHITE_LEVELS[dtype]


def test_compute_squares():
    device = open_device()
    assert device.download_array(compute_squares(device, 5)).tolist() == [0, 1, 4, 9, 16]


@pytest.mark.parametrize("dtype", WHITE_LEVELS)
def test_pack_colour_reorders_scales_and_masks(dtype):
    device, (image, values) = open_device(), make_image(dtype, 5)
    order, mask = np.array([[2, 1, 0, 3], [4, 0, 0, 0]]), np.eye(7, 11, dtype=bool)
    expected = values[..., order].transpose(2, 0, 1, 3)
    expected[:, mask] = np.nan
    groups = device.download_array(pack_colour(device, image, order, mask))
    np.testing.assert_allclose(groups, expected, atol=1e-6)


def test_pack_colour_masks_infinite_colour_and_zeroes_infinite_depth():
    device = open_device()
    image = np.float32([[[1, np.inf, 1, 1], [1, 2, 3, np.inf], [1e20, 0, 0, 0]]])
    groups = pack_colour(device, image, np.arange(4)[None], np.zeros((1, 3), bool))
    expected = [[np.nan] * 4, [1, 2, 3, 0], [np.nan] * 4]
    np.testing.assert_array_equal(device.download_array(groups)[0, 0], expected)


@pytest.mark.parametrize("dtype", WHITE_LEVELS)
@pytest.mark.parametrize(("channel_count", "scale"), [(1, 1), (2, 2), (4, 3)])
def test_downsample_to_grey_is_the_block_mean_of_luma(dtype, channel_count, scale):
    device, (image, values) = open_device(), make_image(dtype, channel_count)
    if image.dtype.kind == "f":
        image[0, 0], values[0, 0] = np.inf, np.nan
    luma = values[..., :3] @ (0.3, 0.55, 0.15) if channel_count >= 3 else values[..., 0]
    height, width = 7 // scale, 11 // scale
    blocks = luma[: height * scale, : width * scale].reshape(height, scale, width, scale)
    grey = device.download_array(downsample_to_grey(device, image, scale))
    np.testing.assert_allclose(grey, blocks.mean(axis=(1, 3)), atol=1e-5)


@pytest.mark.parametrize("dtype", WHITE_LEVELS)
@pytest.mark.parametrize(("channel_count", "scale"), [(1, 1), (2, 2), (4, 3)])
def test_downsample_to_tone_mapped_is_the_curve_of_the_block_mean(dtype, channel_count, scale):
    device, (image, values) = open_device(), make_image(dtype, channel_count)
    if image.dtype.kind == "f":
        image[0, 0], values[0, 0] = np.inf, np.nan
        image[3], values[3] = -image[3], -values[3]
    height, width = 7 // scale, 11 // scale
    colour = values[: height * scale, : width * scale, [0, 1, 2] if channel_count > 2 else [0] * 3]
    means = colour.reshape(height, scale, width, scale, 3).mean(axis=(1, 3))
    mapped = ((np.arcsinh(means / 0.3) + 0.5) * 120).clip(0, 255)
    expected = np.nan_to_num(np.dstack([mapped, 255 + 0 * mapped[..., 0]]))
    actual = device.download_array(downsample_to_tone_mapped(device, image, scale, 0.3, -0.5, 120))
    np.testing.assert_allclose(actual, expected, atol=0.6)
