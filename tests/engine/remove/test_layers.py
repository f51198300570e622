"""Scenes with several depths: rigid parts, planes, ghosts and screen-fixed content."""

import json

import cv2
import numpy as np
import pytest
from remove_shots import compute_rmse, make_disc_mattes, make_texture, paint_object, render_pan

import cleanplate
from cleanplate.engine.motion.plane_track import track_plane
from cleanplate.engine.remove import rigid_layers
from cleanplate.errors import CleanplateError
from cleanplate.plugin.cli import main

SIZE, FRAME_COUNT = (128, 192), 17
BACKGROUND = render_pan(make_texture(0), FRAME_COUNT, (1.0, 0.1), SIZE)
MATTES = make_disc_mattes(FRAME_COUNT, (40, 64), (7, 0), 22, SIZE)


def add_sprite(frames, seed, tint, polygon, warps):
    """Return `frames` with a textured `polygon` moved by affine `warps`, and its masks."""
    texture = make_texture(seed, SIZE, 2) * np.float32(tint)
    alpha = cv2.fillPoly(np.zeros(SIZE, np.float32), [np.int32(polygon)], 1)
    alphas, colours = (
        np.stack([cv2.warpAffine(image, np.float32(w), SIZE[::-1], None, 1, 2) for w in warps])
        for image in (alpha, texture)
    )
    return frames + alphas[..., None] * (colours - frames), alphas > 0.5


def add_poles(seed):
    """Return a scene with two poles that sway and drift differently, and their union."""
    random, scene, masks = np.random.default_rng(seed), BACKGROUND, []
    for x, speed, tint in (66, 2.0, (1.2, 0.3, 0.3)), (138, -2.5, (0.3, 0.4, 1.2)):
        shears = 0.05 * np.sin(random.uniform(0, 6) + 0.5 * np.arange(FRAME_COUNT))
        warps = [[[1, s, speed * (i - 8) - 128 * s], [0, 1, 0]] for i, s in enumerate(shears)]
        polygon = [(x - 6, 0), (x + 6, 0), (x + 6, 127), (x - 6, 127)]
        scene, mask = add_sprite(scene, seed + x, tint, polygon, warps)
        masks.append(mask)
    return scene, np.any(masks, axis=0)


def remove_disc(scene, mattes=MATTES, **options):
    return np.stack(list(cleanplate.remove(paint_object(scene, mattes), mattes, **options)))


def test_poles_with_different_motions_are_continued_through_the_hole():
    scene, poles = add_poles(1)
    result = remove_disc(scene, method="propagate")
    assert compute_rmse(result, scene, MATTES & poles) < 0.04
    assert compute_rmse(result, scene, MATTES & ~poles) < 0.08
    assert np.array_equal(result[~MATTES], scene[~MATTES])


def test_rigid_layers_do_not_depend_on_threads(tmp_path, monkeypatch):
    scene, results = add_poles(0)[0][:6], []
    for threads in 1, 3:
        monkeypatch.setenv("CLEANPLATE_CACHE", str(tmp_path / str(threads)))
        results.append(remove_disc(scene, MATTES[:6], method="propagate", threads=threads))
    assert np.array_equal(*results)


def test_a_scene_at_one_depth_is_never_searched_for_parts(monkeypatch):
    searches = []
    monkeypatch.setattr(rigid_layers, "discover_parts", lambda views: searches.append(views) or [])
    assert compute_rmse(remove_disc(BACKGROUND), BACKGROUND, MATTES) < 0.005
    assert searches == []


def test_a_bystander_far_from_the_hole_is_not_stamped_into_other_frames():
    size, count = (96, 320), 12
    scene = render_pan(make_texture(0), count, (0.5, 0), size)
    mattes = make_disc_mattes(count, (60, 48), (0, 0), 14, size)
    mattes[:8] = make_disc_mattes(8, (260, 48), (0, 0), 14, size)
    for index, y in (5, 0), (6, 10), (7, 36):  # it reaches the later hole just before that appears
        scene[index, y : y + 26, 50:76] = make_texture(5, (26, 26)) * np.float32([0.3, 0.2, 0.3])
    result = remove_disc(scene, mattes, method="propagate")
    assert compute_rmse(result[8:], scene[8:], mattes[8:]) < 0.04


SIGN = [(50, 20), (130, 24), (130, 104), (50, 108)]


def add_sign(tint=(1, 1, 1), speed=0.6):
    warps = [[[1 + 0.004 * i, 0, speed * i], [0, 1, -0.7 * i]] for i in range(FRAME_COUNT)]
    return *add_sprite(BACKGROUND, 7, tint, SIGN, warps), np.float32(warps)


def test_a_plane_is_tracked_past_a_hole_without_drift():
    scene, _, warps = add_sign()
    grey = np.where(MATTES, np.float32(np.nan), 255 * scene.mean(axis=3))
    outline, steps = np.float32(SIGN), [np.eye(3)] * (FRAME_COUNT - 1)
    track = track_plane(grey.__getitem__, outline, range(FRAME_COUNT), steps)
    for homography, expected in zip(track, warps[1:], strict=True):
        actual = cv2.perspectiveTransform(outline[None], homography)
        assert np.abs(actual - cv2.transform(outline[None], expected)).max() < 1


def test_a_plane_stroke_improves_its_surface_in_python_and_on_the_command_line(tmp_path):
    scene, sign, _ = add_sign(speed=-1.5)
    scene = np.rint(255 * scene).astype(np.uint8)
    plate = np.where(MATTES[..., None], np.uint8(0), scene)
    strokes = [{"frame": 0, "kind": "plane", "points": SIGN}]
    automatic, guided = (
        np.stack(list(cleanplate.remove(plate, MATTES, strokes=each))) for each in (None, strokes)
    )
    errors = [compute_rmse(each / 255, scene / 255, MATTES & sign) for each in (automatic, guided)]
    assert errors[1] < min(0.8 * errors[0], 0.015)

    for index in range(FRAME_COUNT):
        cv2.imwrite(str(tmp_path / f"plate.{index:04d}.png"), plate[index, ..., ::-1])
        cv2.imwrite(str(tmp_path / f"matte.{index:04d}.png"), MATTES[index] * np.uint8(255))
    (tmp_path / "planes.json").write_text(json.dumps({"version": 1, "strokes": strokes}))
    paths = [str(tmp_path / f"{name}.####.png") for name in ("plate", "matte", "result")]
    options = ["--matte", paths[1], "-o", paths[2], "--strokes", str(tmp_path / "planes.json")]
    assert main(["remove", paths[0], *options]) == 0
    assert np.array_equal(cv2.imread(str(tmp_path / "result.0008.png"))[..., ::-1], guided[8])


@pytest.mark.parametrize(
    ("stroke", "message"),
    [
        ({"frame": 40}, "the plane at 40 is outside the shot"),
        ({"kind": "outline"}, "only strokes of the kind plane"),
        ({"points": SIGN[:2]}, "too few points"),
    ],
)
def test_an_invalid_plane_is_refused(stroke, message):
    with pytest.raises(CleanplateError, match=message):
        remove_disc(BACKGROUND, strokes=[{"frame": 0, "kind": "plane", "points": SIGN} | stroke])


def test_letterbox_bars_are_restored_and_do_not_spread_under_a_tilt():
    scene = render_pan(make_texture(0), FRAME_COUNT, (0.5, 2.5), SIZE)
    scene[:, :24] = scene[:, -24:] = 0
    mattes = make_disc_mattes(FRAME_COUNT, (80, 36), (2.5, 0), 22, SIZE)
    result = remove_disc(scene, mattes)
    assert np.abs(result[:, :24]).max() < 0.004
    assert result[:, 24:-24].min() > 0.08  # the scene has no black, even where it is inpainted
    assert compute_rmse(result[12:], scene[12:], mattes[12:]) < 0.01


def test_a_caption_is_restored_and_does_not_spread_under_a_slow_pan():
    text = cv2.putText(np.zeros(SIZE, np.uint8), "CAPTION", (30, 72), 0, 1.0, 255, 3) > 127
    scene = np.where(text[..., None], np.float32(1), BACKGROUND)
    result = remove_disc(scene)
    assert compute_rmse(result, scene, MATTES & text) < 0.03
    assert result.min(axis=3)[:, ~text].max() < 0.95  # the scene has no white
