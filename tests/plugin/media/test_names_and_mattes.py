"""Every spelling of a sequence name, and every way to store a matte, gives the same result."""

import os
import shutil
import sys
import unicodedata
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from file_helpers import (
    convert_type,
    read_directory,
    read_image,
    run_command,
    run_refused,
    write_frames,
    write_image,
    write_png_shot,
)
from hypothesis import given
from hypothesis import strategies as st

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import convert_to_float
from cleanplate.plugin.media.clips import Plate, open_matte
from cleanplate.plugin.media.names import Pattern, find_frame_files
from cleanplate.plugin.media.source import open_source


def create_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


@pytest.mark.parametrize(
    "name",
    [
        "s/p.####.exr",
        "s/p.%04d.exr",
        "s/p.$F4.exr",
        "s/p.@@@@.exr",
        "s/p.#.exr",
        "s",
        "s/p.0010.exr",
    ],
)
def test_spellings_of_one_sequence(name):
    create_files(
        "s/p.0009.exr", "s/p.0010.exr", "s/._p.0009.exr", "s/Thumbs.db", "s/p.0011.exr.bak"
    )
    assert find_frame_files(Path(name)) == {9: Path("s/p.0009.exr"), 10: Path("s/p.0010.exr")}


@pytest.mark.parametrize(
    ("files", "name", "frames"),
    [
        (["p.-002.exr", "p.-001.exr", "p.0000.exr"], "p.-001.exr", [-2, -1, 0]),
        (["p.-0001.exr", "p.0000.exr"], "p.####.exr", [-1, 0]),
        (["p-0001.exr", "p-0002.exr"], "p-0001.exr", [1, 2]),
        (["p.9.exr", "p.10.exr"], "p.%d.exr", [9, 10]),
        (["00000.png", "00001.png"], ".", [0, 1]),
        (["P.0001.EXR", "P.0002.EXR"], "P.####.exr", [1, 2]),
        (["take #2/sh 10@2x.0007.exr"], "take #2/sh 10@2x.####.exr", [7]),
        (["clean.0007@2x.exr"], "clean.####@2x.exr", [7]),
        (["clean.0007_take#2.exr"], "clean.%04d_take#2.exr", [7]),
        (["50%d [a]_v003.0007.exr"], "50%d [a]_v003.%04d.exr", [7]),
        ([unicodedata.normalize("NFD", "été.0001.exr")], "été.####.exr", [1]),
        (["roto_v001.png", "roto_v002.png"], "roto_v002.png", [1]),
    ],
)
def test_unusual_file_names(files, name, frames):
    create_files(*files)
    assert list(find_frame_files(Path(name))) == frames


@given(st.text("aZ é_.-[]{}'", max_size=6), st.integers(1, 8), st.integers(-99999, 99999))
def test_a_pattern_writes_the_frame_that_printf_would(prefix, padding, frame):
    for token in "#" * padding, f"%0{padding}d", f"$F{padding}":
        pattern = Pattern.parse_pattern(Path(f"x{prefix}{token}.exr"))
        assert pattern.get_path(frame).name == f"x{prefix}" + f"%0{padding}d.exr" % frame


def test_negative_frames_capitals_spaces_and_accents_end_to_end():
    shot = write_png_shot()
    run_command("remove plate --matte matte -o plain")
    write_frames("Plan été/Mon Plan.%04d.PNG", convert_type(shot.plates, "u1"), first=-1)
    write_frames("m_%d.png", shot.mattes, first=-1)
    run_command("remove --matte m_0.png --frames -1-0 -o", "à moi/c.$F3.PNG", "Plan été")
    assert list(read_directory("à moi")) == ["c.-01.PNG", "c.000.PNG"]
    assert list(read_directory("à moi").values()) == list(read_directory("plain").values())[:2]


def read_mattes(name, channel="", invert=False):
    plate = Plate(open_source(Path("plate")), range(1001, 1004))
    matte = open_matte(Path(name), plate, ExecutionContext(1).threads, channel, invert)
    return np.array(
        [
            convert_to_float(matte.read_window(frame, plate.shot.canvas))
            for frame in plate.shot.frames
        ]
    )


def stack_channels(*channels):
    return np.stack(np.broadcast_arrays(*channels), axis=-1).astype("f4")


@pytest.mark.parametrize(
    ("suffix", "create_image", "settings", "channel"),
    [
        ("png", lambda m: convert_type(stack_channels(m), "u2"), {}, ""),
        (
            "png",
            lambda m: convert_type(stack_channels(0.5, 0.5, 0.5, m), "u1"),
            {"oiio:UnassociatedAlpha": 1},
            "",
        ),
        ("png", lambda m: convert_type(stack_channels(m, m, m, 1), "u1"), {}, ""),
        ("png", lambda m: convert_type(stack_channels(m, 1), "u1"), {}, ""),
        ("tif", lambda m: convert_type(stack_channels(~m, m, 0), "u1"), {}, "green"),
        ("exr", lambda m: stack_channels(m, m, m, 1), {}, ""),
        ("exr", lambda m: stack_channels(np.where(m, 3, np.nan)), {"names": "A"}, ""),
        ("exr", lambda m: stack_channels(np.where(m, 1, -0.5)), {"names": ["mask.a"]}, ""),
        ("exr", lambda m: stack_channels(1, 0, m), {"names": ["A", "stand.A", "boom.A"]}, "boom"),
        (
            "exr",
            lambda m: stack_channels(0, m, 0),
            {"names": ["roto.red", "roto.green", "roto.blue"]},
            "roto.green",
        ),
    ],
)
def test_a_matte_is_found_wherever_it_was_saved(suffix, create_image, settings, channel):
    shot = write_png_shot()
    write_frames(f"r.%04d.{suffix}", create_image(shot.mattes), **settings)
    assert np.array_equal(read_mattes(f"r.####.{suffix}", channel), shot.mattes)
    assert np.array_equal(read_mattes(f"r.####.{suffix}", channel, invert=True), ~shot.mattes)


def test_alpha_that_is_solid_on_some_frames_only_is_still_the_matte():
    shot = write_png_shot()
    shot.mattes[:2] = True
    write_frames("r.%04d.exr", stack_channels(0.3, 0.3, 0.3, shot.mattes))
    assert np.array_equal(read_mattes("r.####.exr"), shot.mattes)


def test_every_colour_of_a_palette_is_matte():
    shot = write_png_shot()
    for index, matte in enumerate(shot.mattes):
        image = PIL.Image.fromarray(matte * np.uint8(index + 1), "P")
        image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 0, 0, 128])
        image.save(f"r.{1001 + index}.png")
    assert np.array_equal(read_mattes("r.####.png"), shot.mattes)


def test_the_ringing_of_a_jpeg_matte_is_not_matte():
    shot = write_png_shot()
    write_frames("r.%04d.jpg", shot.mattes, compression="jpeg:90")
    assert (read_image("r.1001.jpg")[1][~shot.mattes[0]] > 0).any()
    assert np.array_equal(read_mattes("r.####.jpg") > 0, shot.mattes)


def test_one_image_is_used_for_every_frame():
    shot = write_png_shot()
    shutil.copy("matte/m.1002.png", "logo.png")
    assert np.array_equal(read_mattes("logo.png"), shot.mattes[[1, 1, 1]])


def test_frames_limits_what_is_written_and_range_what_is_read():
    write_png_shot(5)
    run_command("remove plate --matte matte -o all")
    run_command("remove plate --matte matte -o some --frames 1001-1005x4")
    assert read_directory("some") == {
        n: read_directory("all")[n] for n in ("p.1001.png", "p.1005.png")
    }
    Path("plate/p.1005.png").write_bytes(b"damaged")
    run_command("remove plate --matte matte -o short --range 1002-1004")
    assert list(read_directory("short")) == ["p.1002.png", "p.1003.png", "p.1004.png"]


def make_uniform_writer(value):
    return lambda: write_frames("matte/m.%04d.png", np.full((3, 64, 96), value, "u1"))


@pytest.mark.parametrize(
    ("corrupt_input", "options", "cause"),
    [
        (Path("plate/p.1002.png").unlink, "", "gap at frame 1002"),
        (Path("matte/m.1002.png").unlink, "", "gap at frame 1002"),
        (Path("matte/m.1003.png").unlink, "", "has frames 1001-1002 and the shot 1001-1003"),
        (
            lambda: write_image("matte/m.1001.png", np.ones((32, 48), "u1")),
            "",
            "48x32 and the plate 96x64",
        ),
        (
            lambda: write_image("matte/m.1003.png", np.ones((32, 48), "u1")),
            "",
            "m.1003.png is 48x32",
        ),
        (make_uniform_writer(0), "", "empty"),
        (make_uniform_writer(255), "", "invert"),
        (
            lambda: create_files("plate/q.1001.png"),
            "",
            "several sequences (p.####.png, q.####.png)",
        ),
        (lambda: shutil.rmtree("plate"), "", "no file matches"),
        (str, "--channel Z", "no layer or channel named Z"),
        (str, "--frames 1003-1005", "1004-1005 are not in the shot"),
        (str, "--frames soon", "frames cannot be 'soon'"),
        (str, "--range 999-1003", "goes beyond the plate"),
        (str, "--grow -1", "from 0 to 200"),
        (str, "--quality great", "draft, normal, best"),
        (str, "--clean 7=plate/p.1001.png", "frame 7, outside the shot"),
        (str, "--clean paint.png", "FRAME=FILE"),
        (str, "--point 1001=3,4", "give one of them"),
        (str, "--device no-such-card", "no-such-card"),
        (str, "--colour red", "unrecognized arguments"),
        (str, "-o one.png", "one.####.png"),
        (str, "-o c.####.xyz", "cannot write .xyz"),
        (str, "-o plate/p.1001.png/c.####.png", "cannot write in"),
    ],
)
def test_invalid_input_gets_one_line_and_changes_nothing(corrupt_input, options, cause):
    write_png_shot()
    corrupt_input()
    assert cause in run_refused(f"remove plate --matte matte -o out {options}")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only Unicode names")
def test_a_name_from_an_old_latin_1_disk():
    write_png_shot()
    name = os.fsdecode(b"\xe9t\xe9")
    Path("plate").rename(name)
    assert "not UTF-8" in run_refused("remove --matte matte -o out", name)


def test_the_soft_tail_of_a_movie_s_alpha_is_matte():
    write_png_shot()
    run_command("remove plate --matte matte -o r.mov --view patch --codec prores4444 --feather 20")
    alpha = np.array([open_source(Path("r.mov")).read_frame(n)[..., 3] for n in (1, 2, 3)])
    assert ((alpha > 0) & (alpha < 0.02)).any()
    assert np.array_equal(read_mattes("r.mov"), alpha)
