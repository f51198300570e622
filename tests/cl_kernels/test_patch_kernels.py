"""The patch and embedding kernels against brute-force numpy."""

import numpy as np
import pytest
from scipy import ndimage

from cleanplate.cl_kernels.discovery import open_device
from cleanplate.cl_kernels.ops import patch
from cleanplate.cl_kernels.ops.embed import embed_patches
from cleanplate.cl_kernels.ops.patch import VoxelFlag

BASE_COST = 2000


def make_voxels(shape, seed=0):
    """Return random voxels with zero flow."""
    voxels = np.random.default_rng(seed).integers(0, 256, (*shape, 8), np.uint8)
    voxels[..., 6:] = 128
    return voxels


def upload_volume(voxels, flags, weights):
    arrays = [open_device().upload_array(array, np.uint8) for array in (voxels, flags, weights)]
    return patch.DeviceVolume(*arrays, flow_scale=1 / 8)


def test_search_patches_finds_the_minimum_of_an_exhaustive_search():
    device, shape = open_device(), (3, 12, 28)
    voxels, weights = make_voxels(shape), np.random.default_rng(1).integers(1, 17, shape)
    flags, costs = np.zeros(shape), np.full((2, 2, 6), -1, np.float32)
    flags[:, :5, 14:20], costs[:, :, :2] = VoxelFlag.SOURCE_CORNER, np.inf
    reuse_penalty = np.zeros_like(costs)
    reuse_penalty[:, :, 4] = 0.05
    offsets = np.zeros((*costs.shape, 4), np.int32)
    offsets[..., 0] = 14
    volume = upload_volume(voxels, flags, weights)
    lattice = patch.Lattice(device.upload_array(offsets), device.upload_array(costs), 4, 2)
    penalties, reuse = patch.OffsetPenalties(0, 0, 0.01, 0), device.upload_array(reuse_penalty)
    for seed in range(400):
        search_pass = patch.SearchPass(jump=3, radius=8, random_search_period=1, seed=seed)
        patch.search_patches(device, volume, lattice, range(2), search_pass, penalties, reuse)
    offsets, actual_costs = map(device.download_array, lattice[:2])

    assert (actual_costs[costs < 0] == -1).all()
    for node in np.argwhere(costs > 0):
        target, candidates = (
            np.s_[:, 4 * node[1] : 4 * node[1] + 8, 4 * node[2] : 4 * node[2] + 8],
            [],
        )
        for y, x in np.argwhere(flags[0]):
            difference = voxels[target].astype(float) - voxels[:, y : y + 8, x : x + 8]
            cost = (weights[target][..., None] * difference**2).sum() + 3 * BASE_COST
            dx, dy = x - 4 * node[2], y - 4 * node[1]
            factor = 1 + 0.01 * np.hypot(dx, 2 * dy) + reuse_penalty[0, y // 4, x // 4]
            candidates.append((cost * factor, cost, [dx, dy, 0, 0]))
        _, expected_cost, expected_offset = min(candidates)
        assert offsets[*node].tolist() == expected_offset
        assert actual_costs[*node] == pytest.approx(expected_cost, rel=1e-5)


def test_vote_patches_is_the_weighted_mean_of_the_sources():
    device, rng, shape = open_device(), np.random.default_rng(0), (3, 12, 32)
    voxels, prior, prior_weight = (
        make_voxels(shape),
        make_voxels(shape, 1),
        rng.integers(0, 256, shape),
    )
    hole, foreground = np.zeros(shape, bool), rng.random(shape) < 0.3
    hole[:, 2:10, 3:14] = True
    offsets, vote_weights = np.zeros((2, 2, 7, 4), np.int32), np.zeros((2, 2, 7), np.float32)
    offsets[:, :, :2, 0], vote_weights[:, :, :2] = (
        rng.integers(14, 20, (2, 2, 2)),
        rng.random((2, 2, 2)),
    )
    base_blend, weighted_blend = 0.4 * rng.random((2, 8))

    sums, totals, tent = np.zeros(voxels.shape), np.zeros(shape), np.array([1, 2, 3, 4, 4, 3, 2, 1])
    for index, row, column, frame in np.ndindex(2, 2, 2, 3):
        x, source_x = 4 * column, 4 * column + offsets[index, row, column, 0]
        target, source = (np.s_[frame, 4 * row : 4 * row + 8, u : u + 8] for u in (x, source_x))
        weight = (
            vote_weights[index, row, column] * np.outer(tent, tent) * (3 - abs(frame - 2 * index))
        )
        weight *= np.where(foreground[target] == foreground[source], 1, 1e-4)
        sums[target] += weight[..., None] * voxels[source]
        totals[target] += weight
    means = np.divide(sums, totals[..., None], out=prior.astype(float), where=totals[..., None] > 0)
    blend = base_blend + weighted_blend * prior_weight[..., None] / 255
    expected = np.where(hole[..., None], means + blend * (prior - means), voxels)

    volume = upload_volume(voxels, hole + 2 * foreground, np.ones(shape))
    weights = device.upload_array(vote_weights)
    lattice = patch.Lattice(device.upload_array(offsets), weights, 4, 2)
    arrays = device.upload_array(prior), device.upload_array(prior_weight, np.uint8)
    vote_prior = patch.VotePrior(*arrays, base_blend, weighted_blend)
    for frames in range(1), range(1, 3):
        patch.vote_patches(device, volume, lattice, (1, 1, 14, 10), frames, weights, vote_prior)
    np.testing.assert_allclose(device.download_array(volume.voxels), expected, atol=0.501, rtol=0)


@pytest.mark.parametrize("shift", [(2, -1), (0.5, 0)])
def test_splat_patches_accumulates_tent_weighted_patches(shift):
    device, rng, scale, origin = open_device(), np.random.default_rng(0), 2, np.array([5, 6])
    pixels, foreground = 1 + rng.random((2, 48, 56, 4), np.float32), rng.random((2, 16, 20)) < 0.3
    offsets = np.pad(rng.integers(0, 4, (2, 2, 2, 2)), [(0, 0)] * 3 + [(0, 2)])
    offsets[..., 2] = rng.random((2, 2, 2)) < 0.7
    weights = rng.random((2, 2, 2, 2))
    if shift[0] == 0.5:
        distances = np.arange(-2.5, 3)
        taps = np.sinc(distances) * np.sinc(distances / 3)
        shifted = ndimage.correlate1d(pixels, taps / taps.sum(), axis=2, origin=-1)
    else:
        shifted = np.roll(pixels, (1, -2), (1, 2))

    colours, totals = np.zeros(pixels.shape), np.zeros(pixels.shape[1:3])
    tent = (1 - np.abs((np.arange(16) + 0.5) / 8 - 1)) ** 2
    for choice in np.argwhere(offsets[..., 2] == 1):
        corner = np.array([choice[1] + 1, choice[0]]) * 4
        (x, y), (u, v) = corner, corner + offsets[*choice, :2]
        is_same_layer = foreground[0, y : y + 8, x : x + 8] == foreground[1, v : v + 8, u : u + 8]
        weight = np.outer(tent, tent) * np.kron(np.where(is_same_layer, 1, 1e-4), np.ones((2, 2)))
        (x, y), (u, v) = origin + scale * np.array([[x, y], [u, v]])
        source = shifted[:, v : v + 16, u : u + 16]
        colours[:, y : y + 16, x : x + 16] += weights[*choice, 0] * weight[..., None] * source
        totals[y : y + 16, x : x + 16] += weights[*choice, 1] * weight

    nodes, upload = (1, 0, 2, 2), device.upload_array
    sums = device.allocate_zeros((2, 20, 21, 4)), device.allocate_zeros((20, 21))
    patch.splat_patches(
        device,
        upload(foreground * VoxelFlag.FOREGROUND, np.uint8),
        patch.SplatChoices(nodes, upload(offsets, np.int32), upload(weights, np.float32)),
        nodes,
        patch.SplatSource(upload(pixels[:, 1:, 2:]), (2, 1, 54, 47), 1, shift, black_offset=0),
        patch.SplatTarget(*sums, (14, 8, 21, 20), 0, tuple(origin), scale),
    )
    np.testing.assert_allclose(device.download_array(sums[0]), colours[:, 8:28, 14:35], atol=2e-3)
    np.testing.assert_allclose(device.download_array(sums[1]), totals[8:28, 14:35], atol=1e-5)


@pytest.mark.parametrize(
    ("gain", "noise_sigmas", "is_noise_shared", "expected_method"),
    [
        (1, (0, 12, 15), False, "copy"),
        (1, (4, 9, 15), True, "lle"),
        (1.3, (9, 12, 15), False, "nmf"),
    ],
)
def test_embed_patches_fills_with_the_best_fit_of_the_nearest_neighbours(
    gain, noise_sigmas, is_noise_shared, expected_method
):
    device, rng, shape = open_device(), np.random.default_rng(0), (4, 24, 28)
    noise = rng.normal(0, 1, (1 if is_noise_shared else 4, *shape[1:], 8))
    voxels = make_voxels(shape[1:]) // 2 + 30 + noise * np.reshape([0, *noise_sigmas], (4, 1, 1, 1))
    voxels[0] *= gain
    voxels = np.stack([np.roll(frame, index, 1) for index, frame in enumerate(voxels.clip(0, 255))])
    voxels = voxels.round().astype(np.uint8)
    voxels[..., 6:] = 136, 128  # a flow of 1 voxel a frame in x
    flags, weights = np.zeros(shape), np.full(shape, 16)
    flags[1:, :17, :21] = VoxelFlag.SOURCE_CORNER | VoxelFlag.SOURCE_FRAME
    weights[0, 8:16, 10:13] = 2

    def get_template(frame, x, y):
        scale = np.sqrt(weights[0, 4:20, 4:20, None])
        return (scale * voxels[frame, y - 4 : y + 12, x - 4 : x + 12]).reshape(-1, 8)

    target = get_template(0, 8, 8)
    candidates = [(t, 8 + t + x - 3, 5 + y) for t in (1, 2, 3) for y, x in np.ndindex(7, 7)]
    nearest = sorted(candidates, key=lambda c: np.square(get_template(*c) - target).sum())[:3]
    basis = np.array([get_template(*candidate)[:, :3].ravel() for candidate in nearest])
    colour = target[:, :3].ravel()
    gram = (basis - colour) @ (basis - colour).T
    lle = np.linalg.solve(gram + (1 + 0.2 * gram.trace() / 3) * np.eye(3), np.ones(3))
    solutions = {"copy": np.eye(3)[0], "lle": lle / lle.sum()}
    nmf = solutions["nmf"] = np.maximum(solutions["lle"], 0.01)
    for _, index in np.ndindex(8, 3):
        nmf[index] *= basis[index] @ colour / (basis[index] @ (nmf @ basis))
    residuals = {name: np.square(w @ basis - colour).sum() for name, w in solutions.items()}
    assert min(residuals, key=residuals.get) == expected_method
    expected_weights = solutions[expected_method]
    mixture = np.tensordot(
        expected_weights, [voxels[t, y : y + 8, x + 2 : x + 5, :3] for t, x, y in nearest], 1
    )
    expected_voxels = voxels.astype(float)
    expected_voxels[0, 8:16, 10:13, :3] = mixture.clip(0, 255)

    volume = upload_volume(voxels, flags, weights)
    results = embed_patches(device, volume, np.array([[8, 8, 0, 0]]), 3, filled_weight=4)
    offsets, choice_weights = (device.download_array(array)[0] for array in results)
    assert offsets.tolist() == [[x - 8, y - 8, frame, 0] for frame, x, y in nearest]
    np.testing.assert_allclose(choice_weights[:, 0], expected_weights, atol=5e-3)
    np.testing.assert_allclose(choice_weights[:, 1], 1 / 3, rtol=1e-5)
    np.testing.assert_allclose(
        device.download_array(volume.voxels), expected_voxels, atol=1, rtol=0
    )
    assert np.array_equal(device.download_array(volume.weights), np.maximum(weights, 4))
