"""The view-stack kernels, against numpy on integer shifts."""

import numpy as np
import pytest

from cleanplate.cl_kernels.discovery import open_device
from cleanplate.cl_kernels.ops import stack

TOLERANCE, TIMES, SHIFTS = 12, np.array([0, -1, 1, -2, 2]), np.array([0, -3, 3, -6, 6])
SCENE = np.random.default_rng(0).integers(0, 256, (24, 64, 4), np.uint8) | np.uint8([0, 0, 0, 255])
IMAGES = np.stack([np.roll(SCENE, shift, axis=1) for shift in SHIFTS])
IDENTITIES = np.tile(np.eye(3), (5, 1, 1))
WARPS = IDENTITIES + np.multiply.outer(SHIFTS, [[0, 0, 1], [0, 0, 0], [0, 0, 0]])
WINDOW = 16, 4, 24, 12
INNER = np.s_[4:16, 16:40]


def upload_images(images, cameras=IDENTITIES):
    device = open_device("auto", 1)
    views = stack.Views(cameras, np.zeros((5, 2, 2, 2)), np.zeros((5, 3)), TIMES)
    return stack.upload_stack(device, device.upload_array(images), views, TOLERANCE)


def make_template():
    y, x = np.mgrid[INNER].reshape(2, -1)
    colours = np.float32(SCENE[y, x])
    colours[:, 3] = TOLERANCE
    return stack.Template(np.float32([x, y]).T.copy(), colours)


def test_a_warp_is_scored_on_the_points_that_a_view_shows():
    images, template = IMAGES.copy(), make_template()
    images[2, :10, :, 3] = 0
    scores = stack.score_warps(upload_images(images), 2, template, WARPS[:, :2])
    for shift, (mismatch, count) in zip(SHIFTS, scores, strict=True):
        difference = np.float32(images[2, 10:16, 16 + shift : 40 + shift]) - SCENE[10:16, 16:40]
        squared = np.square(difference[..., :3]).sum(axis=2)
        assert count == squared.size
        assert mismatch == pytest.approx((squared / (squared + 3 * TOLERANCE**2)).sum(), abs=0.01)


def test_the_linearisation_has_central_differences_and_no_error_at_the_true_warp():
    terms = stack.linearise_points(
        upload_images(IMAGES), np.array([4]), make_template(), WARPS[4:]
    )[0]
    y_gradient, x_gradient = (g[INNER] for g in np.gradient(np.float32(SCENE), axis=(0, 1)))
    products = x_gradient * x_gradient, y_gradient * y_gradient, x_gradient * y_gradient
    assert np.allclose(terms[:, :3].T, np.sum(products, axis=3).reshape(3, -1), atol=0.1)
    assert np.array_equal(terms[:, 3:], np.tile([0, 0, 0, 1, 0], (len(terms), 1)))


def test_a_masked_target_takes_its_reference_from_a_view_that_is_consistent_only_as_a_layer():
    images = IMAGES.copy()
    images[0] = 0
    colours, sums = stack.measure_consistency(
        upload_images(images), WARPS, np.ones(5), (16, 4, 1, 0), np.ones((12, 24), bool)
    )
    assert np.allclose(colours[..., :3], SCENE[INNER][..., :3], atol=0.01)
    assert sums[..., 0].max() == 0
    assert (sums[..., 2] / sums[..., 3]).mean() > 0.3


def test_the_consensus_outvotes_one_view():
    images, priors = IMAGES.copy(), np.ones((5, 12, 24), np.float32)
    images[1, ..., :3] += 128
    priors[0], ghost = 0, np.float32(SCENE[INNER] + np.uint8(128))
    consensus = stack.find_consensus(upload_images(images, WARPS), None, WINDOW, priors, ghost)
    assert np.abs(consensus.colour - SCENE[INNER][..., :3]).max() < 0.2
    assert np.allclose(consensus.total_votes, (1 / (4 + np.abs(TIMES[1:]))).sum())
    assert (consensus.votes > 1.5 * consensus.estimate_votes).all()


def test_the_filter_does_not_cross_an_edge_of_the_guide():
    guide, values = np.ones((8, 16, 4), np.float32), np.zeros((8, 16, 2), np.float32)
    guide[:, 8:, :3], values[:, 7] = 200, 1
    result = stack.filter_by_colour(open_device("auto", 1), guide, values, (1,), TOLERANCE)
    assert np.allclose(result[:, 7], 1 / 3, atol=0.01)
    assert result[:, 8:].max() < 0.001
