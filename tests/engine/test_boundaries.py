"""The detection of cuts, jump cuts and dissolves, and the cache of a plate's scan."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from remove_shots import make_disc_mattes, make_texture, paint_object, render_pan

from cleanplate.engine.boundaries.thumbnails import compute_thumbnail
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.scan import scan_plate


class CountingClip:
    def __init__(self, frames):
        self.frames, self.read_frames = frames, set()

    def read_window(self, frame, window):
        self.read_frames.add(frame)
        return self.frames[frame][window.slices]


def make_shot(frames):
    canvas = Window(0, 0, frames.shape[2], frames.shape[1])
    return Shot(CountingClip(frames), range(len(frames)), canvas, canvas)


def find_cuts_in(*parts, read_ignored=None):
    index = scan_plate(make_shot(np.concatenate(parts)), None, ExecutionContext(1), read_ignored)
    return [subshot.start for subshot in index.subshots[1:]]


def make_landscape(seed):
    frames = render_pan(make_texture(seed), 8)
    frames[:, :40] += 0.5
    return frames


def test_a_cut_is_found_between_scenes_that_share_a_horizon():
    assert find_cuts_in(make_landscape(0), make_landscape(1), make_landscape(2)) == [8, 16]


@pytest.mark.parametrize("length", [1, 3])
def test_a_flash_to_white_is_not_a_cut(length):
    frames = render_pan(make_texture(0), 12)
    frames[5 : 5 + length] = 1
    assert find_cuts_in(frames) == []


def test_a_fast_pan_and_pure_noise_are_not_cuts():
    assert find_cuts_in(render_pan(make_texture(0), 10, (40, 0))) == []
    assert find_cuts_in(np.random.default_rng(0).random((10, 36, 64, 3), np.float32)) == []


@pytest.mark.parametrize("length", [3, 8, 20])
def test_a_dissolve_between_moving_scenes_is_a_subshot(length):
    count = length + 20
    weights = np.clip((np.arange(count, dtype=np.float32) - 9) / (length + 1), 0, 1)
    first, second = render_pan(make_texture(0), count, (1, 0)), render_pan(make_texture(1), count)
    frames = first + weights[:, None, None, None] * (0.7 * second - first)
    assert find_cuts_in(frames) == pytest.approx([10, 10 + length], abs=1)


def test_a_wipe_a_fade_and_a_slow_change_of_texture_are_not_dissolves():
    first, second = (render_pan(make_texture(seed), 30, (0.5, 0)) for seed in (0, 1))
    phase = np.clip((np.arange(30, dtype=np.float32) - 8) / 14, 0, 1)[:, None, None, None]
    assert find_cuts_in(np.where(np.arange(160)[:, None] < 160 * phase, second, first)) == []
    assert find_cuts_in(first * (1 - 0.9 * np.sin(np.pi * phase))) == []
    angle = phase * np.pi / 2  # as on water, the contrast stays the same
    assert find_cuts_in(0.5 + (first - 0.5) * np.cos(angle) + (second - 0.5) * np.sin(angle)) == []


def test_a_new_take_on_one_backdrop_is_a_cut_unless_only_ignored_pixels_change():
    backdrop = render_pan(make_texture(0), 20, (0.3, 0))
    takes = [make_disc_mattes(10, (x, 48), (1, 0), 20) for x in (30, 110)]
    mattes = np.concatenate(takes)
    frames = paint_object(backdrop, mattes)
    assert find_cuts_in(frames) == [10]
    thumbnails = [compute_thumbnail(matte[..., None].astype(np.float32)) > 0 for matte in mattes]
    assert find_cuts_in(frames, read_ignored=thumbnails.__getitem__) == []


def test_a_dropped_frame_a_jolt_and_a_change_of_focus_are_not_cuts():
    frames = paint_object(render_pan(make_texture(0), 20), make_disc_mattes(20))
    assert find_cuts_in(frames[:9], frames[10:]) == []
    assert find_cuts_in(frames[:9, :, :-9], frames[9:, :, 9:]) == []
    assert find_cuts_in(frames[:9], [cv2.GaussianBlur(x, (0, 0), 4) for x in frames[9:]]) == []


def test_only_frames_near_a_changed_signature_are_read_again():
    frames = np.random.default_rng(0).random((70, 8, 8, 3), np.float32)
    signatures, context = dict.fromkeys(range(70), "old"), ExecutionContext(1)
    scan_plate(replace(make_shot(frames), plate_signatures=signatures), (), context)
    frames[66] = 0
    shot = replace(make_shot(frames), plate_signatures=signatures | {66: "new"})
    actual, expected = (scan_plate(each, (), context) for each in (shot, make_shot(frames)))
    assert shot.plate.read_frames == {0, *range(64, 70)}
    assert actual.frame_hashes == expected.frame_hashes
    assert all(np.array_equal(actual.thumbnails[n], expected.thumbnails[n]) for n in range(70))
