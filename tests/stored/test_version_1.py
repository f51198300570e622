"""Files written by release 0.1.0 open whole, and its solves render the same pixels.

The fixtures in v1/ are never regenerated. Their absolute paths start with /shots/v1.
"""

import json
import shlex
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import cleanplate
from cleanplate.plugin.cli import main

FIXTURE_DIRECTORY = Path(__file__).parent / "v1"
FRAMES = range(1001, 1005)
PLATE = "plate/plate.####.png"
SEGMENT_PROMPTS = (
    "--strokes strokes.json --box box:1002=70,40,20,18 --key key:1002=matte/matte.1002.png "
    "--point box:1002=80,50 --quality draft"
)


@pytest.fixture(autouse=True)
def _copy_fixtures(tmp_path, monkeypatch):
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("*_job.json"):
        path.write_text(path.read_text().replace("/shots/v1", tmp_path.as_posix()))
    monkeypatch.chdir(tmp_path)


def run_command(command):
    assert main(shlex.split(command)) == 0


def read_sequence(pattern):
    paths = (pattern.replace("####", str(frame)) for frame in FRAMES)
    return np.stack([cv2.imread(path, cv2.IMREAD_UNCHANGED) for path in paths])


def load_expected(name):
    with np.load("expected.npz") as arrays:
        expected = arrays[name]
    is_difference = expected.dtype == np.int16  # stored relative to the plate
    return expected + read_sequence(PLATE) if is_difference else expected


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("remove", f"remove {PLATE} --solve remove.solve"),
        ("remove_origin", f"remove {PLATE} --solve remove.solve --view origin"),
        ("prompted", f"remove {PLATE} --solve prompted.solve"),
        ("prompted", f"remove {PLATE} --solve prompted.solve --strokes strokes.json"),
        ("segment_cover", f"segment {PLATE} --solve segment.solve"),
        ("segment_cover", f"segment {PLATE} --solve segment.solve {SEGMENT_PROMPTS}"),
        ("segment_tight", f"segment {PLATE} --solve segment.solve --edge tight"),
        ("segment_soft", f"segment {PLATE} --solve segment.solve --edge soft"),
    ],
)
def test_saved_solve_renders_the_same_pixels(name, command):
    run_command(f"{command} -o result.####.png")
    np.testing.assert_array_equal(read_sequence("result.####.png"), load_expected(name))


@pytest.mark.parametrize(
    ("job_file", "output", "name"),
    [
        ("remove_job.json", "out/clean.####.png", "remove"),
        ("segment_job.json", "out/matte.####.png", "segment_soft"),
    ],
)
def test_job_file_matches_its_saved_solve(job_file, output, name):
    run_command(f"run {job_file}")
    np.testing.assert_array_equal(read_sequence(output), load_expected(name))


def test_saved_solve_renders_the_same_pixels_from_python():
    plates, mattes = read_sequence(PLATE)[..., ::-1], read_sequence("matte/matte.####.png")
    controls = {"feather": 2, "sources": "1001-1004", "cuts": "none", "solve": "remove.solve"}
    clean = {1004: cv2.imread("clean.png")[..., ::-1]}
    result = cleanplate.remove(plates, mattes, clean=clean, first_frame=1001, **controls)
    np.testing.assert_array_equal(np.stack(list(result))[..., ::-1], load_expected("remove"))


def test_strokes_file_keeps_every_field():
    run_command(f"segment {PLATE} --strokes strokes.json -o result.####.png --save-job job.json")
    saved = json.loads(Path("job.json").read_bytes())["strokes"]
    assert saved == json.loads(Path("strokes.json").read_bytes())


def test_trained_model_finds_its_object():
    options = "--model deeplab --trained ball.deeplab --edge tight"
    run_command(f"segment {PLATE} {options} -o result.####.png")
    actual, expected = read_sequence("result.####.png") > 0, load_expected("trained") > 0
    assert (actual & expected).sum() > 0.95 * (actual | expected).sum()


def test_report_is_listed_in_an_index():
    run_command("index report -o index.html")
    doubt = json.loads(Path("report/report.json").read_bytes())["doubt"]
    page = Path("index.html").read_text("utf-8")
    assert "./report/index.html" in page and str(doubt) in page
