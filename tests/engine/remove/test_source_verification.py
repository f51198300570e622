"""Sources that must be rejected or adapted: blank, dark, defocused, unmatted and held frames."""

import cv2
import numpy as np
import pytest
from remove_shots import compute_rmse, make_disc_mattes, make_texture, paint_object, render_pan

import cleanplate
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.remove.inputs import RemoveInputs, RemoveSettings
from cleanplate.engine.remove.render import render_patch
from cleanplate.engine.remove.solver import solve_removal

GROUND_TRUTH = render_pan(make_texture(0), 14, (1.3, 0.2))
MATTES = make_disc_mattes(14, (30, 48), (7, 0))
SURFACE = make_texture(2)[:96, :160] * np.float32([1.2, 0.4, 0.9])
OBJECT = np.stack([np.roll(SURFACE, 7 * index, axis=1) for index in range(14)])
PLATE = np.where(MATTES[..., None], OBJECT, GROUND_TRUTH)
FIRST_FRAME = 101


class ArrayClip:
    def __init__(self, frames):
        self.frames = frames.astype(np.float32)

    def read_window(self, frame, window):
        return self.frames[frame - FIRST_FRAME][window.slices]


def remove_object(plate, mattes):
    """Return the result and the warnings, which a second, cached solve must repeat."""
    canvas, frames = Window(0, 0, 160, 96), range(FIRST_FRAME, FIRST_FRAME + len(plate))
    shot, inputs = Shot(ArrayClip(plate), frames, canvas, canvas), RemoveInputs(ArrayClip(mattes))
    settings = RemoveSettings("auto", 8, "auto", "normal", 0, 0, 0, None, None)
    messages, cached_messages = [], []
    for log in messages, cached_messages:
        context = ExecutionContext(1, report_message=log.append)
        solve = solve_removal(shot, inputs, settings, context)
    assert cached_messages == messages
    patches = [render_patch(solve, frame, 1) for frame in frames]
    return np.stack([a.composite_over(b) for a, b in zip(patches, plate, strict=True)]), messages


def quantise_image(image):
    return np.rint(image.clip(0, 1) * 255).astype(np.float32) / 255


@pytest.mark.parametrize(
    ("indices", "value", "noise", "named"),
    [
        ([6], 0, 0, "frame 107"),
        ([4, 5, 9], 1, 0, "frames 105-106, 110"),
        ([0], 0.06, 0.01, "frame 101"),
        ([13], 0, 0, "frame 114"),
    ],
)
def test_a_blank_frame_is_named_and_is_no_source(indices, value, noise, named):
    ground_truth = GROUND_TRUTH.copy()
    ground_truth[indices] = np.random.default_rng(0).normal(value, noise, PLATE[indices].shape)
    plate = PLATE.copy()
    plate[indices] = ground_truth[indices]
    result, messages = remove_object(plate, MATTES)
    is_blank = np.isin(np.arange(14), indices)[:, None, None]
    assert compute_rmse(result, ground_truth, MATTES & ~is_blank) < 0.004
    assert compute_rmse(result, ground_truth, MATTES & is_blank) < 2 * noise + 1e-6
    assert len(messages) == 1
    assert f"blank on {named}," in messages[0]


def test_the_dark_end_of_a_fade_gives_way_to_distant_frames():
    gains = np.float32([1, 1, 1, 1, 1, 1, 1, 1, 0.6, 0.3, 0.1, 0.06, 0.06, 0.06])[
        :, None, None, None
    ]
    noise = np.random.default_rng(0).normal(0, 0.004, PLATE.shape).astype(np.float32)
    mattes = MATTES[[0, 3, 6, 6, 6, 6, 6, 6, 6, 6, 9, 11, 12, 13]]
    plate = quantise_image(paint_object(GROUND_TRUTH, mattes) * gains + noise)
    result, _ = remove_object(plate, mattes)
    assert compute_rmse(result[:8], GROUND_TRUTH[:8], mattes[:8]) < 0.009


@pytest.mark.parametrize("kernel", ["gaussian", "disc"])
def test_the_fill_has_the_focus_of_its_own_frame(kernel):
    disc = cv2.circle(np.zeros((13, 13), np.float32), (6, 6), 6, 1, -1)
    ground_truth = GROUND_TRUTH.copy()
    for frame in ground_truth[7:]:
        is_disc = kernel == "disc"
        frame[:] = (
            cv2.filter2D(frame, -1, disc / disc.sum())
            if is_disc
            else cv2.GaussianBlur(frame, (0, 0), 3)
        )
    mattes = MATTES[[0, 1, 2, 3, 4, 5, 6, 7, 7, 7, 7, 7, 7, 7]]
    result, _ = remove_object(paint_object(ground_truth, mattes), mattes)
    unmatched = compute_rmse(GROUND_TRUTH[7:], ground_truth[7:], mattes[7:])
    assert compute_rmse(result[7:], ground_truth[7:], mattes[7:]) < unmatched / 6


def test_a_sharp_frame_prefers_distant_sharp_sources_to_near_defocused_ones():
    ground_truth = GROUND_TRUTH.copy()
    ground_truth[7:] = [cv2.GaussianBlur(frame, (0, 0), 3) for frame in ground_truth[7:]]
    mattes = MATTES[[0, 1, 6, 6, 6, 6, 6, 10, 11, 12, 13, 13, 13, 13]]
    result, _ = remove_object(paint_object(ground_truth, mattes), mattes)
    assert compute_rmse(result[:7], ground_truth[:7], mattes[:7]) < 0.008


@pytest.mark.parametrize(
    ("indices", "rows", "named"),
    [
        ([6], 96, "frame 107"),
        ([5, 6, 7], 96, "frames 106-108"),
        ([0], 96, "frame 101"),
        ([10, 11, 12, 13], 96, "frames 111-114"),
        ([6], 46, "frame 107"),
    ],
    ids=["one", "three", "first", "ends early", "partial"],
)
def test_a_dropped_matte_is_named_and_its_object_is_not_copied(indices, rows, named):
    mattes = MATTES.copy()
    mattes[indices, :rows] = False
    result, messages = remove_object(PLATE, mattes)
    assert np.array_equal(result[~mattes], PLATE[~mattes])
    assert np.abs(result - GROUND_TRUTH)[mattes].mean() < 0.01
    assert len(messages) == 1
    assert f"object on {named}." in messages[0]


def test_an_object_that_changes_its_appearance_is_found_by_its_colours():
    checks = np.random.default_rng(0).random((14, 24, 40, 1)).repeat(4, 1).repeat(4, 2) > 0.5
    plate = np.where(MATTES[..., None], np.where(checks, [1, 0, 0], [0, 0, 1]), GROUND_TRUTH)
    mattes = MATTES.copy()
    mattes[6] = False
    result, messages = remove_object(plate.astype(np.float32), mattes)
    assert compute_rmse(result, GROUND_TRUTH, mattes) < 0.006
    assert "object on frame 107." in messages[0]


def test_a_frame_without_the_object_is_a_source_and_is_not_named():
    mattes, caption = np.zeros((2, *MATTES.shape), bool)
    mattes[:, 30:66, 50:110] = caption[:, 44:52, 60:100] = True
    mattes[6] = caption[6] = False
    ground_truth = render_pan(make_texture(0), 14, (0.2, 0))
    result, messages = remove_object(paint_object(ground_truth, caption), mattes)
    assert compute_rmse(result, ground_truth, mattes) < 0.006
    assert messages == []


def test_a_part_that_the_matte_always_misses_is_not_continued_into_the_hole():
    shape = make_disc_mattes(12, (45, 48), (4, 0), 32)
    mattes = shape & (np.arange(160) > 36 + 4 * np.arange(12)[:, None, None])
    surface = np.stack([np.roll(SURFACE, 4 * index, axis=1) for index in range(12)])
    result, _ = remove_object(np.where(shape[..., None], surface, GROUND_TRUTH[:12]), mattes)
    assert np.abs(result - GROUND_TRUTH[:12])[mattes].mean() < 0.06  # continued, it gives 0.076


@pytest.mark.parametrize("repeats", [2, [1, 3, 2, 3, 1, 2, 2]])
def test_held_frames_give_identical_results_with_grain(repeats):
    grain = np.random.default_rng(0).normal(0, 0.02, PLATE[::2].shape).astype(np.float32)
    indices = np.repeat(np.arange(7), repeats)
    plate, mattes = (PLATE[::2] + grain)[indices], MATTES[::2][indices]
    result = np.stack(list(cleanplate.remove(plate, mattes)))
    assert np.array_equal(result, result[np.searchsorted(indices, indices)])
    assert not np.array_equal(result, list(cleanplate.remove(plate, mattes, grain=0)))


def test_a_clean_plate_on_a_repeat_applies_to_its_whole_hold():
    indices, mattes = [0, 0, 0, 1, 1, 1], MATTES[[4] * 6]
    result = cleanplate.remove(
        paint_object(GROUND_TRUTH[indices], mattes), mattes, clean={5: GROUND_TRUTH[1]}
    )
    assert compute_rmse(result, GROUND_TRUTH[indices], mattes) < 0.006
