"""From strokes to files, with the real tracker."""

import json
from pathlib import Path

import cv2
import file_helpers as helpers
import numpy as np
import pytest
from file_helpers import convert_type, read_image, run_command, run_refused

import cleanplate
from cleanplate.plugin.cli import demo_shot

DRAFT = "--quality draft"


@pytest.fixture(autouse=True)
def _share_cache(tmp_path_factory, monkeypatch):
    """Tracking is slow, so these tests share what has been tracked."""
    monkeypatch.setenv("CLEANPLATE_CACHE", str(tmp_path_factory.getbasetemp() / "tracked"))


@pytest.fixture
def discs():
    """Two frames of a red and a blue disc, with an outline round each on the first."""
    background = helpers.create_shot(1, size=(160, 96)).truth * 0.3 + 0.3
    plates, mattes = np.array([background, background]), np.zeros((2, 2, 96, 160), "u1")
    for index, plate in enumerate(plates):
        for matte, x, colour in zip(mattes[index], (40, 115), ((1, 0, 0), (0, 0, 1)), strict=True):
            plate[cv2.circle(matte, (x + 5 * index, 48), 18, 1, -1) > 0] = colour
    helpers.write_frames("p.%04d.png", convert_type(plates, "u1"))
    strokes = [
        {
            "object": name,
            "frame": 1001,
            "kind": "outline",
            "points": demo_shot.compute_outline(matte),
        }
        for name, matte in zip(("red disc", "blue"), mattes[0], strict=True)
    ]
    Path("strokes.json").write_text(json.dumps({"version": 1, "strokes": strokes}))
    return convert_type(plates, "u1"), mattes > 0


def compute_iou(matte, expected):
    return ((matte > 0.5) & expected).sum() / ((matte > 0.5) | expected).sum()


def test_each_object_is_a_named_layer_and_python_agrees(discs):
    plates, mattes = discs
    run_command(f"segment p.####.png --strokes strokes.json -o m.####.exr --edge tight {DRAFT}")
    spec, pixels = read_image("m.1002.exr")
    layers = {name: pixels[..., index] for index, name in enumerate(spec.channelnames)}
    assert layers.keys() == {"A", "red_disc.A", "blue.A"}
    assert compute_iou(layers["red_disc.A"], mattes[1, 0]) > 0.85
    assert compute_iou(layers["blue.A"], mattes[1, 1]) > 0.85
    assert np.array_equal(layers["A"], np.maximum(layers["red_disc.A"], layers["blue.A"]))
    result = cleanplate.segment(
        plates, "strokes.json", first_frame=1001, edge="tight", quality="draft"
    )
    assert np.array_equal(result[1].astype("f2"), layers["A"])


def test_a_removal_removes_the_selected_object_and_keeps_the_other(discs):
    plates, mattes = discs
    command = f"remove p.####.png --strokes strokes.json --objects blue --solve saved {DRAFT} -o"
    run_command(command, "c.####.png")
    after = read_image("c.1002.png")[1]
    assert np.array_equal(after[:, :80], plates[1][:, :80])
    assert after[mattes[1, 1]][:, 2].max() < 200
    assert "another edge" in run_refused(command, "d.####.png", "--edge", "tight")
    assert "other strokes" in run_refused(command, "d.####.png", "--point", "blue:1002=118,48")
    assert "another objects" in run_refused(
        "remove p.####.png --solve saved -o d --objects", "red disc"
    )


def test_invert_applies_to_a_tracked_matte(discs):
    command = "remove p.####.png --strokes strokes.json --invert --view matte --method propagate"
    run_command(f"{command} -o m.####.png {DRAFT}")
    matte, objects = read_image("m.1002.png")[1][..., 0], discs[1][1].any(axis=0)
    assert (matte[objects] == 0).mean() > 0.8 and (matte[~objects] > 0).mean() > 0.9


def test_the_opencl_device_is_checked_before_tracking(discs):
    status, output, error = helpers.call_main(
        "remove p.####.png --point 1001=40,48 -o out --device gone"
    )
    assert status == 1 and "no OpenCL device" in error and output == ""


def test_a_saved_segmentation_renders_any_of_its_objects_without_strokes(discs):
    run_command(f"segment p.####.png --strokes strokes.json -o m.####.png --solve saved {DRAFT}")
    run_command("segment p.####.png -o blue.####.png --solve saved --objects blue --edge tight")
    spec, pixels = read_image("blue.1002.png", type="float")
    assert spec.nchannels == 1 and compute_iou(pixels[..., 0], discs[1][1, 1]) > 0.85


@pytest.mark.parametrize(
    "prompt", ["--box 1001=18,26,44,44", "--point 1001=40,48", "--key 1001=k.png"]
)
def test_prompts_count_from_the_display_window(discs, prompt):
    plates, mattes = discs
    wide = np.pad(plates[0] / np.float16(255), ((40, 0), (70, 0), (0, 0)), constant_values=0.4)
    helpers.write_image("p.1001.exr", wide, origin=(-70, -40), display=(0, 0, 160, 96))
    helpers.write_image("k.png", convert_type(mattes[0, 0], "u1"))
    run_command(f"segment p.####.exr {prompt} -o m.png --edge tight {DRAFT}")
    assert compute_iou(read_image("m.png", type="float")[1][..., 0], mattes[0, 0]) > 0.85


def test_nothing_to_segment_is_refused(discs):
    assert "--strokes" in run_refused("segment p.####.png -o m.####.png")
    mistyped = "--model deeplab --trained bal.deeplab"
    assert "bal.deeplab: check the name" in run_refused(
        f"segment p.####.png -o m.####.png {mistyped}"
    )


def test_an_object_s_name_is_one_however_its_accents_are_typed(discs):
    name = "cafe\u0301"  # as macOS spells it
    run_command(
        f"segment p.####.png --point {name}:1001=40,48 --objects {name} -o m.####.exr {DRAFT}"
    )
    assert set(read_image("m.1001.exr")[0].channelnames) == {"A", "caf\xe9.A"}


def test_the_demo_removes_the_butterfly(monkeypatch):
    monkeypatch.setattr(demo_shot, "FRAME_COUNT", 8)
    score = run_command("demo -o show").partition("the result is ")[2].split()[0]
    assert float(score) > 22
    assert read_image("show/before-after.png")[1].shape == (720, 1280, 3)
    assert cv2.VideoCapture("show/before-after.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 8
    Path("show/demo-job.json").unlink()
    assert "would replace" in run_refused("demo -o show")


def test_the_doctor_names_devices_and_remedies():
    report = run_command("doctor")
    assert "ok    Kernels: ran on" in report and "ok    Models: SAM 2.1 ran on" in report
    status, report, _ = helpers.call_main("doctor --device no-such-card")
    assert status == 1 and "FAIL  Kernels: there is no OpenCL device that matches" in report
