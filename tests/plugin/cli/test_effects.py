"""Effects in Segment's mattes and layers, their strokes, and in a removal from one box."""

import json
import shlex
from pathlib import Path

import cv2
import numpy as np
import OpenImageIO as oiio
import pytest
from effect_shots import compute_recall, count_distant_pixels, make_effect_shot

import cleanplate
from cleanplate.plugin.cli import main

SHOT = make_effect_shot("shadow", frame_count=8)
BOX = f"--box 0={','.join(map(str, cv2.boundingRect(SHOT.objects[0].view(np.uint8))))}"
OUTLINE = {"frame": 0, "kind": "outline", "points": [[34, 24], [66, 24], [66, 88], [34, 88]]}
SHADOW_POINT = np.argwhere(SHOT.effects[3]).mean(axis=0)[::-1].tolist()


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("effects cache")


@pytest.fixture(autouse=True)
def _write_plates(cache_directory, monkeypatch, tmp_path):
    monkeypatch.setenv("CLEANPLATE_CACHE", str(cache_directory))  # the object is tracked once
    for frame, plate in enumerate(SHOT.plates):
        cv2.imwrite(str(tmp_path / f"p.{frame}.png"), plate[..., ::-1])


def run_command(command, output):
    """Return the output's channels by name, each shaped (frames, height, width)."""
    assert main(shlex.split(f"{command} --quality draft -o {output} --overwrite")) == 0
    images = [oiio.ImageBuf(output.replace("#", str(frame))) for frame in range(len(SHOT.plates))]
    planes = np.moveaxis([image.get_pixels() for image in images], -1, 0)
    return dict(zip(images[0].spec().channelnames, planes, strict=True))


def segment_with_strokes(*strokes):
    return cleanplate.segment(SHOT.plates, [OUTLINE, *strokes], quality="draft")


def test_cover_includes_the_shadow_which_is_also_a_layer():
    channels = run_command(f"segment p.#.png {BOX}", "m.#.exr")
    assert set(channels) == {"A", "object.A", "object_shadow.A"}
    assert compute_recall(channels["A"], SHOT.effects | SHOT.objects) > 0.98
    assert compute_recall(channels["object_shadow.A"], SHOT.effects) > 0.95
    assert compute_recall(channels["object_shadow.A"], SHOT.objects) < 0.3
    assert count_distant_pixels(channels["A"], SHOT.effects | SHOT.objects) < 200


@pytest.mark.parametrize("options", ["--edge tight", "--edge soft", "--effects off"])
def test_other_edges_and_effects_off_exclude_the_shadow(options):
    matte = run_command(f"segment p.#.png {BOX} {options}", "m.#.exr")["A"]
    assert compute_recall(matte, SHOT.objects) > 0.9
    assert compute_recall(matte, SHOT.effects) < 0.2


def test_one_box_removes_the_object_and_its_shadow():
    channels = run_command(f"remove p.#.png {BOX}", "c.#.png")
    error = 255 * np.stack([channels[name] for name in "RGB"], axis=-1) - SHOT.ground_truth
    assert np.sqrt(np.square(error[SHOT.effects | SHOT.objects]).mean()) < 4


def test_a_subtract_stroke_takes_the_shadow_off_every_frame():
    stroke = {"frame": 3, "kind": "subtract", "effect": "shadow", "points": [SHADOW_POINT]}
    mattes = segment_with_strokes(stroke)
    assert compute_recall(mattes, SHOT.objects) > 0.95
    assert compute_recall(mattes, SHOT.effects) < 0.2


def test_a_subtract_brush_takes_only_what_it_paints():
    stroke = {"frame": 3, "kind": "subtract", "effect": "shadow", "points": [SHADOW_POINT]}
    mattes = segment_with_strokes(stroke | {"radius": 5})
    x, y = map(round, SHADOW_POINT)
    assert [mattes[frame][y, x + 7 * (frame - 3)] for frame in (0, 3, 7)] == [0, 0, 0]
    assert 0.5 < compute_recall(mattes, SHOT.effects) < 0.95


def test_an_outline_adds_an_effect_that_is_not_detected():
    plates = SHOT.plates.copy()
    for frame, plate in enumerate(plates):
        cv2.circle(plate, (200 + 2 * frame, 25), 12, (250, 240, 60), -1)
    is_spot = (plates != SHOT.plates).any(axis=-1)
    points = [[183, 8], [217, 8], [217, 42], [183, 42]]
    strokes = [OUTLINE, {"frame": 0, "kind": "outline", "effect": "reflection", "points": points}]
    cover, tight = (
        cleanplate.segment(plates, strokes, quality="draft", edge=edge)
        for edge in ("cover", "tight")
    )
    assert compute_recall(cover, is_spot) > 0.97
    assert compute_recall(tight, is_spot) == 0


def test_an_effect_stroke_needs_its_object(capsys):
    Path("s.json").write_text(json.dumps([OUTLINE | {"object": "boom", "effect": "shadow"}]))
    assert main(shlex.split(f"segment p.#.png {BOX} --strokes s.json -o m.#.png")) == 1
    assert "only the shadow of boom is marked" in capsys.readouterr().err


def test_held_frames_get_identical_mattes():
    strokes = [OUTLINE | {"frame": 1}]
    mattes = list(cleanplate.segment(SHOT.plates[:3].repeat(3, axis=0), strokes, quality="draft"))
    for frame, matte in enumerate(mattes):
        np.testing.assert_array_equal(matte, mattes[frame // 3 * 3])
    assert compute_recall(mattes[::3], SHOT.objects[:3]) > 0.95
