"""Side data reaches the output, or the job is refused with a format that can hold it."""

import json
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import PIL.Image
import PIL.ImageCms
import PIL.ImageOps
import pytest
from file_helpers import (
    convert_type,
    create_shot,
    read_image,
    run_command,
    run_refused,
    write_frames,
    write_image,
    write_png_shot,
)
from movie_helpers import decode_frames, get_planes, write_movie

from cleanplate.engine.image.arrays import convert_to_float
from cleanplate.engine.storage.solve import Solve
from cleanplate.errors import CleanplateError
from cleanplate.plugin.media import exr_chunks, png
from cleanplate.plugin.media.clips import Plate, RenderedFrame
from cleanplate.plugin.media.encoding import Encoding
from cleanplate.plugin.media.source import open_source
from cleanplate.plugin.media.write_images import ImageWriter
from cleanplate.plugin.media.write_movie import MovieWriter

BT709_TAGS = 1, 1
EXIF_ORIENTATION = 0x0112


def open_plate(path):
    source = open_source(Path(path))
    return Plate(source, source.frames)


def copy_plate(plate_path, output, depth="", codec="", frames=None):
    """Write a plate unchanged through the writer for `output`, and return that writer."""
    plate, encoding = open_plate(plate_path), Encoding(Path(output).suffix, depth, codec)
    source, canvas, frames = plate.source, plate.shot.canvas, frames or plate.shot.frames
    images = {frame: plate.read_window(frame, canvas) for frame in frames}
    results = {frame: RenderedFrame(image, canvas, image) for frame, image in images.items()}
    if encoding.format.is_movie:
        writer = MovieWriter(plate, encoding, source.depth, True, len(source.channels), frames)
        writer.write_movie(Path(output), map(writer.convert_frame, frames, results.values()), 1)
    else:
        writer = ImageWriter(plate, encoding, source.depth if source.is_exact else "16", True)
        writer.write_frame(Path(output), frames[0], results[frames[0]])
    return writer


def write_oriented(path, stored_image, tag):
    exif = PIL.Image.Exif()
    exif[EXIF_ORIENTATION] = tag
    PIL.Image.fromarray(stored_image).save(path, exif=exif, quality=98)


def read_displayed(path):
    with PIL.Image.open(path) as image:
        return np.asarray(PIL.ImageOps.exif_transpose(image))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("tag", range(1, 9))
def test_an_oriented_image_is_read_and_written_as_it_is_displayed(suffix, tag):
    write_oriented(plate := f"p.{suffix}", convert_type(create_shot().plates[0], "u1"), tag)
    image = open_source(Path(plate)).read_frame(1)
    assert image == pytest.approx(read_displayed(plate).astype(int), abs=2)
    for output, depth in ("a.png", ""), ("b.tif", ""), ("c.png", "16"), ("d.tga", ""):
        copy_plate(plate, output, depth)
        assert np.array_equal(read_displayed(output), image)


@pytest.mark.parametrize("matte_turns", [0, 1])
def test_a_rotated_jpeg_takes_a_matte_in_either_orientation(matte_turns):
    shot = create_shot()
    for frame, plate in enumerate(convert_type(shot.plates, "u1"), 1001):
        write_oriented(f"p.{frame}.jpg", np.rot90(plate), 6)
    write_frames("m.%d.png", np.rot90(shot.mattes, matte_turns, axes=(1, 2)))
    run_command("remove p.#.jpg --matte m.#.png -o c.#.jpg --codec jpeg:98")
    assert np.abs(read_displayed("c.1002.jpg") / 255 - shot.truth).max() < 0.2


def test_a_solve_made_from_the_stored_orientation_keeps_that_decoding():
    shot = write_png_shot()
    run_command("remove plate --matte matte -o out --solve saved")
    for frame, plate in enumerate(convert_type(shot.plates, "u1"), 1001):
        write_oriented(f"plate/p.{frame}.png", plate, 3)
    plate = open_plate("plate")
    plate.match_solve(Solve.open_saved(Path("saved")))
    stored = convert_type(shot.plates[0], "u1")
    assert np.array_equal(plate.shot.plate.read_window(1001, plate.shot.canvas), stored)


@pytest.mark.parametrize(
    ("suffix", "codec", "pixel_format"),
    [
        ("webm", "libvpx-vp9", "yuva420p"),
        ("webm", "libvpx", "yuva420p"),
        ("mkv", "libvpx-vp9", "yuva420p"),
        ("mov", "prores_ks", "yuva444p10le"),
        ("mov", "qtrle", "argb"),
        ("mov", "png", "ya8"),
        ("avi", "utvideo", "gbrap"),
        ("mkv", "ffv1", "bgra"),
    ],
)
def test_alpha_is_read_and_carried_in_every_codec(suffix, codec, pixel_format):
    shot = create_shot(4)
    images = np.concatenate([shot.plates, 1 - shot.mattes[..., None]], axis=3)
    options = {"auto-alt-ref": "0", "g": "2"} if "vpx" in codec else {}
    write_movie(plate := f"p.{suffix}", images, codec, pixel_format, options, tags=BT709_TAGS)
    for output in "c.mov", "c.mkv", "c.mp4", "c.png":
        copy_plate(plate, output, depth="16" * (output == "c.png"))
        alpha = convert_to_float(open_source(Path(output)).read_frame(1))[..., -1]
        assert np.array_equal(alpha < 0.5, shot.mattes[0])
    assert np.array_equal(
        convert_to_float(open_source(Path(plate)).read_frame(4))[..., -1] < 0.5, shot.mattes[3]
    )


@pytest.mark.parametrize("field_order", ["tff", "bff"])
@pytest.mark.parametrize(
    ("output", "codec"),
    [(f"c.{suffix}", "") for suffix in ("mp4", "mov", "mkv", "avi", "mxf")]
    + [("c.mp4", "h264"), ("c.mov", "prores")],
)
def test_field_order_is_carried(field_order, output, codec):
    options = {"flags": "+ildct+ilme", "x264-params": f"{field_order}=1"}
    images = create_shot().plates
    write_movie("p.mp4", images, "libx264", "yuv420p", options, field_order=field_order)
    assert open_source(Path("p.mp4")).field_order == field_order
    copy_plate("p.mp4", output, codec=codec)
    assert open_source(Path(output)).field_order == field_order
    assert decode_frames(output)[0].interlaced_frame


@pytest.mark.parametrize("suffix", ["mxf", "avi"])
@pytest.mark.parametrize(
    ("settings", "lost_data"),
    [({"rotation": 90}, "rotation"), ({"timestamps": [0, 1, 2, 6, 7]}, "variable frame times")],
)
def test_a_container_that_drops_side_data_is_refused(suffix, settings, lost_data):
    write_movie("p.mp4", create_shot(5).plates, "libx264", "yuv420p", **settings)
    with pytest.raises(CleanplateError, match=f"{lost_data}: write .mov or .mkv"):
        copy_plate("p.mp4", f"c.{suffix}")
    copy_plate("p.mp4", "c.mkv")
    for before, after in zip(decode_frames("p.mp4"), decode_frames("c.mkv"), strict=True):
        assert (after.rotation, after.time) == pytest.approx(
            (before.rotation, before.time), abs=1e-3
        )


def test_a_mirrored_movie_is_read_as_displayed_and_stays_mirrored():
    images = convert_type(create_shot().plates, "u1")
    write_movie("p.mov", images / 255, "png", "rgb24", mirrored=True)
    copy_plate("p.mov", "c.mov")
    assert np.array_equal(open_source(Path("c.mov")).read_frame(1), images[0, :, ::-1])
    assert np.array_equal(decode_frames("c.mov")[0].to_ndarray(format="rgb24"), images[0])


def write_tracks(path):
    """Write a movie with two H.264 tracks, a subtitle track and a chapter."""
    write_movie("eye.mp4", create_shot(6).plates, "libx264", "yuv420p", {"bf": "2"})
    Path("s.srt").write_text("1\n00:00:00,000 --> 00:00:00,200\nCaption\n")
    with av.open(path, "w") as output:
        inputs = [av.open(name) for name in ("eye.mp4", "eye.mp4", "s.srt")]
        streams = [output.add_stream_from_template(c.streams[0], opaque=True) for c in inputs]
        chapter = {"id": 1, "start": 0, "end": 200, "time_base": Fraction(1, 1000)}
        output.set_chapters([chapter | {"metadata": {"title": "Intro"}}])
        for container, stream in zip(inputs, streams, strict=True):
            for packet in [
                packet for packet in container.demux(container.streams[0]) if packet.size
            ]:
                packet.stream = stream
                output.mux(packet)
            container.close()


def read_track(path, index):
    with av.open(path) as container:
        return [bytes(packet) for packet in container.demux(container.streams[index])]


def test_other_tracks_and_chapters_are_copied():
    write_tracks("p.mkv")
    assert "first video track" in copy_plate("p.mkv", "c.mkv").notes[0]
    for index in 1, 2:
        assert read_track("c.mkv", index) == read_track("p.mkv", index)
    with av.open("c.mkv") as container:
        assert container.chapters()[0]["metadata"]["title"] == "Intro"
    with pytest.raises(CleanplateError, match=r"subtitle or video tracks: write \.mkv"):
        copy_plate("p.mkv", "c.mov")
    with pytest.raises(CleanplateError, match="cannot be trimmed"):
        copy_plate("p.mkv", "d.mkv", frames=range(3, 5))
    assert "other video tracks" in copy_plate("p.mkv", "c.exr").notes[0]


def test_an_attachment_is_copied_or_reported():
    with av.open("p.mkv", "w") as container:
        stream = container.add_stream("ffv1", 24, width=64, height=48)
        container.add_attachment("notes.txt", "text/plain", b"lens 35")
        container.mux([*stream.encode(av.VideoFrame(64, 48, "yuv420p")), *stream.encode(None)])
    assert not copy_plate("p.mkv", "c.mkv").notes and b"lens 35" in Path("c.mkv").read_bytes()
    assert "attachments cannot be copied" in copy_plate("p.mkv", "c.mov").notes[0]


@pytest.mark.parametrize("code", [250, 4])
def test_super_whites_and_sub_blacks_are_never_clipped_unasked(code):
    def add_band(frame):
        get_planes(frame)[0][:4] = code

    write_movie("p.mkv", create_shot().plates, "ffv1", "yuv420p", tags=BT709_TAGS, edit=add_band)
    expected = open_source(Path("p.mkv")).read_frame(1)
    assert np.abs(expected - 0.5).max() > 0.55
    copy_plate("p.mkv", "c.tif")
    assert np.array_equal(read_image("c.tif")[1], expected)
    for output in "c.png", "c.dpx":
        with pytest.raises(CleanplateError, match=r"clip them .* write \.exr, \.tif"):
            copy_plate("p.mkv", output)
        copy_plate("p.mkv", output, depth="16")
        assert read_image(output, type="float")[1] == pytest.approx(expected.clip(0, 1), abs=1e-4)


def test_ringing_beyond_white_is_not_a_super_white():
    write_movie("p.mp4", create_shot().plates, "libx264", "yuv420p", tags=BT709_TAGS)
    assert open_source(Path("p.mp4")).read_frame(1).max() > 1
    copy_plate("p.mp4", "c.tif")
    assert read_image("c.tif")[1].dtype == np.uint16


@pytest.mark.parametrize(("size", "matrix"), [((1280, 32), 1), ((32, 578), 1), ((720, 576), 5)])
def test_an_untagged_movie_has_the_matrix_that_players_assume(size, matrix):
    colour = np.full((*size[::-1], 3), (40, 200, 60), np.uint8)
    frame = av.VideoFrame.from_ndarray(colour, "rgb24")
    frame = frame.reformat(format="yuv444p", dst_colorspace=matrix)
    frame.colorspace = 2
    with av.open("p.mkv", "w") as container:
        stream = container.add_stream("ffv1", 24, width=size[0], height=size[1], pix_fmt="yuv444p")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    source = open_source(Path("p.mkv"))
    assert source.read_frame(1)[9, 9] * 255 == pytest.approx((40, 200, 60), abs=2)
    assert (source.open_legacy() is not None) == (matrix == 1)


def test_hdr_tags_are_carried_between_movies_and_images():
    write_movie("p.mkv", create_shot().plates, "ffv1", "yuv444p10le", tags=(9, 16))
    copy_plate("p.mkv", "c.png")
    assert b"cICP\x09\x10\x00\x01" in Path("c.png").read_bytes()
    copy_plate("c.png", "c.mov")
    frame = decode_frames("c.mov")[0]
    assert (frame.color_primaries, frame.color_trc) == (9, 16)
    copy_plate("p.mkv", "c.exr")
    assert read_image("c.exr")[0]["colorInteropID"] == "pq_rec2020_display"
    for output in "c.dpx", "c.avi":
        with pytest.raises(CleanplateError, match=r"colour tags: write .*\.mov"):
            copy_plate("c.png", output)


def test_a_change_of_depth_keeps_png_colour_chunks():
    chunks = [(b"cICP", bytes([9, 16, 0, 1])), (b"gAMA", struct.pack(">I", 45455))]
    png.write_png(Path("p.png"), convert_type(create_shot().truth, "u2"), chunks)
    copy_plate("p.png", "c.png", depth="8")
    assert all(kind + data in Path("c.png").read_bytes() for kind, data in chunks)


def test_an_icc_profile_is_carried_or_refused():
    profile = PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("sRGB")).tobytes()
    image = PIL.Image.fromarray(convert_type(create_shot().truth, "u1"))
    image.save("srgb.png", icc_profile=profile)
    copy_plate("srgb.png", "srgb.exr")
    profile = profile.replace("sRGB".encode("utf-16-be"), "Wide".encode("utf-16-be"))
    image.save("p.png", icc_profile=profile)
    copy_plate("p.png", "c.tif")
    assert PIL.Image.open("c.tif").info["icc_profile"] == profile
    with pytest.raises(CleanplateError, match=r"ICC profile: write \.png or \.tif"):
        copy_plate("p.png", "c.exr")


@pytest.mark.parametrize(
    ("settings", "lost_data"),
    [
        ({"names": ["R", "G", "B", "Z"]}, "other layers"),
        ({"origin": (-4, -4), "display": (0, 0, 80, 50)}, "overscan"),
        ({"chromaticities": ("float[8]", (0.7, 0.3, 0, 1, 0, 0, 0.32, 0.34))}, "chromaticities"),
    ],
)
def test_what_only_exr_holds_is_dropped_only_on_request(settings, lost_data):
    write_image("p.exr", create_shot(channels=4).truth, **settings)
    with pytest.raises(CleanplateError, match=rf"{lost_data}: write \.exr"):
        copy_plate("p.exr", "c.tif")
    copy_plate("p.exr", "c.tif", depth="float")
    assert read_image("c.tif")[0].width == open_source(Path("p.exr")).size[0]


def test_b44_decodes_correctly_from_perceptually_linear_channels():
    image = create_shot().truth.astype("f2")
    write_image("p.exr", image, compression="zip")
    version, parts = exr_chunks.read_file(Path("p.exr"))
    channels = bytearray(parts[0].attributes[b"channels"][1])
    channels[6::18] = b"\x01" * 3  # pLinear, after each one-letter name and its pixel type
    parts[0].replace_attribute(b"channels", bytes(channels))
    parts[0].attributes[b"preview"] = b"preview", struct.pack("<II", 1, 1) + bytes(4)
    exr_chunks.write_file(Path("p.exr"), version, parts)
    copy_plate("p.exr", "c.exr", codec="b44")
    assert read_image("c.exr")[1] == pytest.approx(image, abs=0.02)
    assert b"preview" not in exr_chunks.read_file(Path("c.exr"))[1][0].attributes


@pytest.mark.parametrize("output", ["c.avi", "c.mxf", "c.exr", "c.mov"])
def test_cover_art_and_chapters_are_not_dropped_silently(output):
    write_image("cover.png", np.zeros((8, 8, 3), "u1"))
    with av.open("p.mkv", "w") as container:
        stream = container.add_stream("ffv1", 24, width=64, height=48)
        container.add_attachment("cover.png", "image/png", Path("cover.png").read_bytes())
        chapter = {"id": 1, "start": 0, "end": 1, "time_base": Fraction(1, 24), "metadata": {}}
        container.set_chapters([chapter])
        container.mux([*stream.encode(av.VideoFrame(64, 48, "yuv420p")), *stream.encode(None)])
    notes = " ".join(copy_plate("p.mkv", output, depth="8" * (output != "c.exr")).notes)
    assert "cover art" in notes
    assert ("chapters" in notes) == (output != "c.mov")


@pytest.mark.parametrize(("suffix", "output"), [("tif", "c.#.png"), ("dpx", "c.mov")])
def test_premultiplied_colour_above_alpha_is_never_clipped_unasked(suffix, output):
    shot = write_png_shot()
    images = np.concatenate([shot.plates, np.ones_like(shot.plates[..., :1])], axis=3)
    images[:, :4] = 0.25
    write_frames(f"p.%d.{suffix}", convert_type(images, "u1"))
    command = f"remove p.#.{suffix} --matte matte -o"
    run_command(command, f"valid/{output}")
    images[2, :4, :, 0] = 0.5
    write_frames(f"p.%d.{suffix}", convert_type(images, "u1"))
    assert "above its alpha, and would clip it (frame 1003)" in run_refused(command, output)
    run_command(command, output, "--depth", "8")


@pytest.mark.parametrize(("band_code", "expected_count"), [(None, 0), (250, 3 * 8 * 96)])
def test_the_report_counts_only_the_clipping_that_a_writer_refuses(band_code, expected_count):
    def add_band(frame):
        get_planes(frame)[0][:8] = band_code

    images = write_png_shot().plates
    images[:, 41:51, 31:61] = 0, 0.9, 0
    edit, options = band_code and add_band, {"crf": "12"}
    write_movie("p.mp4", images, "libx264", "yuv420p", options, tags=BT709_TAGS, edit=edit)
    assert open_source(Path("p.mp4")).read_frame(1)[38:].min() < -0.01
    run_command("remove p.mp4 --matte matte -o c.#.png --report report" + " --depth 8" * bool(edit))
    assert json.loads(Path("report/report.json").read_text())["outside"] == expected_count
