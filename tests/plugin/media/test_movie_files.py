"""A movie is patched in its own planes, and keeps its sound, timing and tags."""

import random
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from file_helpers import (
    convert_type,
    create_shot,
    has_same_bits,
    read_image,
    run_command,
    run_refused,
    write_frames,
    write_image,
    write_png_shot,
)
from hypothesis import given
from hypothesis import strategies as st
from movie_helpers import (
    MOVIES,
    RATE,
    decode_frames,
    get_planes,
    read_audio,
    read_side_data,
    write_movie,
)

from cleanplate.engine.image.arrays import convert_to_float
from cleanplate.plugin.media.planar_format import PlanarFormat
from cleanplate.plugin.media.source import open_source
from cleanplate.plugin.media.timecode import advance_timecode


@pytest.mark.parametrize("kind", MOVIES)
def test_only_the_hole_changes(kind):
    suffix, *settings = MOVIES[kind]
    shot = create_shot(6, size=(256, 128) if kind == "dnxhr" else (96, 64))
    write_movie(plate := f"p.{suffix}", shot.plates, *settings)
    write_frames("m.%04d.png", shot.mattes, first=1001)
    run_command(f"remove {plate} --matte m.####.png -o c.{suffix} --grow 3")
    output = f"c.{suffix}"
    assert read_side_data(output) == read_side_data(plate)
    assert read_audio(output) == read_audio(plate)
    for before, after, matte in zip(
        decode_frames(plate), decode_frames(output), shot.mattes, strict=True
    ):
        grown_matte = cv2.dilate(matte.view("u1"), np.ones((7, 7))) > 0
        if kind == "rgb":
            pairs = [(before.to_ndarray(format="rgb24"), after.to_ndarray(format="rgb24"))]
        elif kind == "prores 4444":  # QuickTime has no lossless codec for its 12 bits with alpha
            pairs = [
                (old << 4, new)
                for old, new in zip(get_planes(before), get_planes(after), strict=True)
            ][:3]
        else:
            assert after.format.name == before.format.name
            pairs = zip(get_planes(before), get_planes(after), strict=True)
        for old, new in pairs:
            rows, columns = old.shape[:2]
            hole_samples = grown_matte.reshape(rows, len(grown_matte) // rows, columns, -1).any(
                axis=(1, 3)
            )
            assert has_same_bits(old[~hole_samples], new[~hole_samples])
        filled = after.to_ndarray(format="rgb24", src_colorspace=1) / 255
        assert np.abs(filled - shot.truth)[matte].mean() < 0.06


def test_a_rotated_movie_takes_upright_mattes_and_stays_rotated():
    shot = create_shot()
    stored = [np.rot90(plate, 1) for plate in shot.plates]
    write_movie("p.mov", stored, "png", "rgb24", rotation=-90)
    write_frames("m.%d.png", shot.mattes, first=1)
    run_command("remove p.mov --matte m.#.png -o c.mov")
    run_command("remove p.mov --matte m.#.png -o c.#.png")
    assert read_side_data("c.mov") == read_side_data("p.mov")
    upright = np.rot90(decode_frames("c.mov")[1].to_ndarray(format="rgb24"), -1)
    assert np.array_equal(upright, read_image("c.2.png")[1])
    assert np.abs(upright / 255 - shot.truth).max() < 0.1


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "mts"])
def test_any_frame_of_a_long_gop_movie_in_any_order(suffix):
    images = create_shot(1).truth * np.linspace(0.3, 1.3, 40)[:, None, None, None]
    options = {"g": "7", "bf": "3", "x264-params": "open-gop=1"}
    write_movie(path := f"p.{suffix}", images, "libx264", "yuv420p", options)
    expected = [get_planes(frame)[0] for frame in decode_frames(path)]
    for seed in range(3):
        movie = open_source(Path(path))
        assert movie.frames == range(1, 41)
        for index in random.Random(seed).sample(range(40), 12):
            assert has_same_bits(movie.read_planes(index + 1)[0], expected[index])


@pytest.mark.parametrize("format", ["yuv420p", "yuv422p10le", "yuv444p12le", "gbrp10le", "gray"])
def test_every_code_survives_a_round_trip_through_rgb(format):
    planar = PlanarFormat.from_frame(av.VideoFrame(33, 17, format))
    codes = np.random.default_rng(0).integers
    original_planes = [
        codes(0, 2**planar.bit_depth, planar.get_plane_shape(n, 33, 17)).astype(planar.dtype)
        for n in range(planar.channel_count)
    ]
    assert all(
        map(
            has_same_bits,
            planar.encode_image(planar.decode_planes(original_planes)),
            original_planes,
        )
    )


def test_yuv_is_read_with_its_tagged_matrix():
    red = np.broadcast_to(np.float32([0.8, 0.2, 0.1]), (1, 64, 96, 3))
    write_movie("p.mkv", red, "ffv1", "yuv444p10le")
    assert open_source(Path("p.mkv")).read_frame(1)[9, 9] == pytest.approx(
        [0.8, 0.2, 0.1], abs=0.01
    )


def test_a_trimmed_movie_keeps_its_sound_and_timecode_synchronised():
    shot = create_shot(6)
    write_movie("p.mov", shot.plates, *MOVIES["prores"][1:])
    write_frames("m.%d.png", shot.mattes, first=1)
    run_command("remove p.mov --matte m.#.png -o c.mov --frames 3-5")
    rate, times, *_, timecode, _ = read_side_data("c.mov")
    assert (rate, times, timecode) == (RATE, [0, 0.042, 0.083], "01:02:03:06")
    with av.open("c.mov") as movie:
        samples = np.hstack([f.to_ndarray()[0] for f in movie.decode(audio=0)]) / 2**31
    assert len(samples) < 4 * 2002  # sound is copied in whole packets
    assert samples[: 3 * 2002] == pytest.approx(
        np.sin(np.arange(2 * 2002, 5 * 2002) / 9) / 2, abs=1e-3
    )
    assert "cannot skip" in run_refused("remove p.mov --matte m.#.png -o d.mov --frames 1,3")


def test_drop_frame_timecode():
    assert advance_timecode("00:00:59;29", 1, Fraction(30000, 1001)) == "00:01:00;02"
    assert advance_timecode("00:09:59;29", 1, Fraction(30000, 1001)) == "00:10:00;00"
    assert advance_timecode("23:59:59:24", 2, Fraction(25)) == "00:00:00:01"


@given(st.integers(0, 10**6), st.integers(0, 10**6), st.sampled_from(":;"))
def test_timecodes_add_up(first, second, separator):
    start, rate = f"00:00:00{separator}00", Fraction(30000, 1001)
    assert advance_timecode(advance_timecode(start, first, rate), second, rate) == advance_timecode(
        start, first + second, rate
    )


@pytest.mark.parametrize(
    ("codec", "name"),
    [("", "png"), ("prores", "prores"), ("dnxhr", "dnxhd"), ("h264:10", "h264"), ("hevc", "hevc")],
)
def test_a_sequence_becomes_a_movie_that_is_lossless_unless_a_codec_is_named(codec, name):
    shot = write_png_shot(size=(256, 128))
    run_command("remove plate --matte matte -o c.mov --codec", codec)
    with av.open("c.mov") as movie:
        assert movie.streams.video[0].codec_context.name == name
    error = np.abs(
        open_source(Path("c.mov")).read_frame(2)
        - convert_type(shot.plates[1], "u1") / (255 if codec else 1)
    )
    assert error[~shot.mattes[1]].mean() < (0.03 if codec else 1e-9)


def test_a_lossy_movie_serves_as_a_matte():
    shot = write_png_shot()
    write_movie("m.mp4", shot.mattes[..., None].repeat(3, 3), "libx264", "yuv420p", {"crf": "12"})
    run_command("remove plate --matte m.mp4 -o m.####.png --view matte")
    assert np.array_equal(read_image("m.1002.png")[1][..., 0] > 0, shot.mattes[1])
    write_movie("short.mp4", shot.plates[:2], "libx264", "yuv420p")
    assert "has frames 1-2" in run_refused("remove plate --matte short.mp4 -o out")


@pytest.mark.parametrize("kind", ["prores", "h264", "h264 10-bit"])
def test_a_truncated_movie_is_refused(kind):
    suffix, codec, format, options, _ = MOVIES[kind]
    images = np.random.default_rng(0).random((12, 64, 96, 3))
    write_movie(path := f"p.{suffix}", images, codec, format, options)
    Path(path).write_bytes(Path(path).read_bytes()[: Path(path).stat().st_size * 2 // 3])
    write_image("m.png", convert_type(create_shot().mattes[0], "u1"))
    assert "truncated" in run_refused(f"remove {path} --matte m.png -o c.mkv")


@pytest.mark.parametrize("suffix", ["mov", "mp4", "mkv"])
@pytest.mark.parametrize(
    ("format", "size"),
    [
        ("yuv420p", (97, 65)),
        ("yuv444p12le", (96, 64)),
        ("yuva444p12le", (96, 64)),
        ("yuva420p", (96, 64)),
        ("yuv422p16le", (96, 64)),
        ("gbrp10le", (96, 64)),
        ("rgba64le", (96, 64)),
        ("gray", (96, 64)),
    ],
)
def test_no_container_loses_a_sample(format, size, suffix):
    shot = create_shot(size=size)
    write_movie("p.mkv", shot.plates, "ffv1", format)
    write_frames("m.%d.png", shot.mattes, first=1)
    run_command(f"remove p.mkv --matte m.#.png -o c.{suffix}")
    before, after = (
        convert_to_float(open_source(Path(name)).read_frame(2)) for name in ("p.mkv", f"c.{suffix}")
    )
    assert after[40:] == pytest.approx(before[40:], abs=1e-5)
    assert np.abs(after - before)[shot.mattes[1]].max() > 0.2


@pytest.mark.parametrize("suffix", ["mov", "mkv", "avi"])
def test_a_tag_that_is_not_utf8_is_preserved(suffix):
    shot = create_shot()
    write_movie(plate := f"p.{suffix}", shot.plates, "libx264", "yuv420p")
    title = "été 1".encode("latin-1")
    Path(plate).write_bytes(Path(plate).read_bytes().replace(b"sh010", title))
    write_frames("m.%d.png", shot.mattes, first=1)
    run_command(f"remove {plate} --matte m.#.png -o c.mkv --report report")
    assert title in Path("c.mkv").read_bytes()
