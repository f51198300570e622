"""No option or control is accepted and then silently ignored."""

import json
import tracemalloc
from pathlib import Path

import file_helpers as helpers
import pytest
from file_helpers import read_directory, run_command, run_refused
from movie_helpers import MOVIES, write_movie

from cleanplate.errors import CleanplateError
from cleanplate.plugin.controls import resolve_controls

REMOVE = "remove plate --matte matte -o out"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{REMOVE} --range 1001,1003", "gap at frame 1002"),
        (f"{REMOVE} --keep matte --keep plate", "--keep takes one value"),
        (f"{REMOVE} --clean 1001=a.png --clean 1001=b.png", "two clean plates"),
        (f"{REMOVE} --neighbours 2.5", "whole number"),
        (f"{REMOVE} --cuts 1001.5", "whole frames"),
        (f"{REMOVE} --solve plate/p.1001.png", "p.1001.png"),
        ("remove plate --point 1001=5,5 -o out --channel boom", "use objects"),
        ("remove p.mp4 --matte matte -o c.mp4 --layer left", "no layers"),
        ("run job.json --frames 1001 --openjd-frames 1002", "not allowed with"),
        ("run job.json --on-error defer", "give --solve"),
        ("run job.json --solve saved --step report --frames 1001", "only with --step render"),
    ],
)
def test_an_option_that_would_be_misapplied_is_refused(command, message):
    write_movie("p.mp4", helpers.write_png_shot().plates, *MOVIES["h264"][1:])
    run_command(f"{REMOVE} --save-job job.json")
    assert message in run_refused(command)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ("--edge soft", "edge"),
        ("--model deeplab", "model"),
        ("--colorspace ACEScg", "colorspace"),
        ("--method propagate --neighbours 3", "neighbours"),
        ("--view matte --grain 0", "grain"),
    ],
)
def test_a_control_without_effect_is_named(options, name):
    assert f"{name} has no effect" in run_command(f"{REMOVE} {options} --save-job job.json")


def test_a_run_names_only_the_controls_without_effect():
    helpers.write_png_shot()
    output = run_command(f"{REMOVE} --edge soft --model sam2 --neighbours 3 --grain 0")
    assert output.count("has no effect") == 1 and "edge has no effect" in output


def test_repeated_strokes_files_are_all_used():
    for name in "a", "b":
        stroke = {"object": name, "frame": 1, "kind": "add", "points": [[5, 5]]}
        Path(f"{name}.json").write_text(json.dumps([stroke]))
    run_command("segment plate --strokes a.json --strokes b.json -o out --save-job job.json")
    strokes = json.loads(Path("job.json").read_text())["strokes"]["strokes"]
    assert [stroke["object"] for stroke in strokes] == ["a", "b"]


def test_a_trailing_separator_names_a_directory_in_a_job_file_too():
    helpers.write_png_shot()
    run_command("remove plate --matte matte -o clean.final/ --save-job job.json")
    run_command("run job.json")
    assert len(read_directory("clean.final")) == 3


@pytest.mark.parametrize("name", ["range", "sources", "cuts"])
@pytest.mark.parametrize(
    "frames", ["1-9999999", "1-9999999:2", "1-9999999y2", "1-9:9999999999", "1-2x0.0000001"]
)
def test_a_huge_frame_list_is_refused_without_being_expanded(name, frames):
    resolve_controls("remove", {name: "1"})  # so that imports are not counted
    tracemalloc.start()
    try:
        with pytest.raises(CleanplateError, match="over the limit"):
            resolve_controls("remove", {name: frames})
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
