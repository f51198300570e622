"""Neighbour embedding, on a red walker who passes behind a post."""

import numpy as np
import pytest
from dynamic_shots import MAGENTA, SHAPE, compute_fraction, make_matte, make_rock, remove_uncached

FRAME_COUNT = 20


def make_walker_shot():
    """Return the ground truth, the walker's masks and the post's masks."""
    ground_truth, walker = make_rock(FRAME_COUNT), np.zeros((FRAME_COUNT, *SHAPE), bool)
    texture = make_rock(1, seed=5)[0, :44, :28] * np.float32([2.8, 0.4, 0.3])
    post = np.zeros_like(walker)
    for frame in range(FRAME_COUNT):
        region = np.s_[frame, 34:78, 30 + 5 * frame : 58 + 5 * frame]
        ground_truth[region], walker[region] = texture, True
        post[frame, :, 110 - 3 * frame : 122 - 3 * frame] = True
    return ground_truth, walker, post


@pytest.mark.parametrize("method", ["embed", "patch"])
@pytest.mark.parametrize("has_keep_matte", [True, False])
def test_the_walker_is_completed_and_does_not_leak_into_the_background(method, has_keep_matte):
    ground_truth, walker, post = make_walker_shot()
    controls = {"keep": walker & ~post} if has_keep_matte else {}
    result = remove_uncached(ground_truth, post, method=method, **controls)
    is_red = result[..., 0] - result[..., 2] > 0.2
    occluded_count, min_recall = np.count_nonzero(walker & post), 0.98 if has_keep_matte else 0.88
    assert np.count_nonzero(is_red & ~walker) < 0.05 * occluded_count
    assert np.count_nonzero(is_red & walker & post) > min_recall * occluded_count


def test_several_neighbours_have_a_lower_error_than_template_matching():
    ground_truth, _, post = make_walker_shot()
    noise = np.random.default_rng(0).normal(0, 0.02, ground_truth.shape).astype(np.float32)
    errors = []
    for count in 8, 1:
        result = remove_uncached(
            ground_truth + noise, post, method="embed", neighbours=count, grain=0
        )
        errors.append(np.square(result - ground_truth)[post].mean())
    assert errors[0] < 0.95 * errors[1]


def test_auto_embeds_a_wire_that_moves_with_the_walker_and_propagates_the_rest():
    ground_truth, walker, _ = make_walker_shot()
    ground_truth = np.hstack([make_rock(FRAME_COUNT, 2)[:, :48], ground_truth])
    walker = np.pad(walker, ((0, 0), (48, 0), (0, 0)))
    wires = np.zeros_like(walker)
    for frame, wire in enumerate(wires):
        wire[:, 42 + 5 * frame : 46 + 5 * frame] = True
    origin = remove_uncached(ground_truth, wires, view="origin")
    assert compute_fraction(origin[wires & walker], MAGENTA) > 0.6
    assert compute_fraction(origin[:, :16][wires[:, :16]], MAGENTA) == 0


def test_the_origin_view_identifies_the_method():
    mattes = make_matte(6, np.s_[:, :, 80:84])
    origin = remove_uncached(make_rock(6), mattes, method="embed", view="origin")
    assert compute_fraction(origin[mattes], MAGENTA) == 1
