"""An image file is unchanged outside the hole, metadata included."""

import struct
import zlib
from pathlib import Path

import numpy as np
import OpenImageIO as oiio
import pytest
from file_helpers import (
    FORMATS,
    convert_type,
    create_shot,
    create_spec,
    describe_spec,
    has_same_bits,
    read_directory,
    read_image,
    run_command,
    run_refused,
    write_frames,
    write_image,
    write_parts,
    write_png_shot,
)

from cleanplate.plugin.media import exr, exr_chunks

TAGS = {"smpte:TimeCode": ("timecode", (0x01020304, 0)), "shot": "sh010 é", "lens": 35.5}
STRAIGHT = {"oiio:UnassociatedAlpha": 1}
DATED = {"DateTime": "2020:01:02 03:04:05"}
PLATES = {
    "half zip": ("exr", "f2", 3, TAGS | {"compression": "zip", "PixelAspectRatio": 2.0}),
    "half zips rgba": ("exr", "f2", 4, {"compression": "zips"}),
    "float piz": ("exr", "f4", 3, TAGS | {"compression": "piz"}),
    "half raw grey": ("exr", "f2", 1, {"compression": "none"}),
    "half rle up": ("exr", "f2", 3, {"compression": "rle", "openexr:lineOrder": "decreasingY"}),
    "half tiled": ("exr", "f2", 3, {"compression": "zip", "tile": 32}),
    "mixed types": ("exr", "f4", 4, {"types": ("half", "half", "half", "float")}),
    "png": ("png", "u1", 3, {"Comment": "take 3", "XResolution": 300.0, "YResolution": 300.0}),
    "png 16 alpha": ("png", "u2", 4, STRAIGHT),
    "png grey": ("png", "u1", 1, {}),
    "tiff 16": ("tif", "u2", 3, DATED | {"compression": "lzw", "Artist": "comp"}),
    "tiff float": ("tif", "f4", 3, DATED),
    "tiff 32": ("tif", "u4", 3, DATED),
    "dpx 10 log": ("dpx", "u2", 3, {"oiio:BitsPerSample": 10, "dpx:Transfer": "Logarithmic"}),
    "dpx 12": ("dpx", "u2", 3, {"oiio:BitsPerSample": 12, "dpx:Transfer": "Logarithmic"}),
    "dpx 16": ("dpx", "u2", 3, {"dpx:Transfer": "Linear"}),
    "targa": ("tga", "u1", 3, {}),
}  # fmt: skip


def assert_filled(path, shot, index, part=0, tolerance=0.03):
    pixels = read_image(path, part, "float")[1][..., : shot.truth.shape[2]]
    assert np.abs(pixels - shot.truth)[shot.mattes[index]].mean() < tolerance


@pytest.mark.parametrize("kind", PLATES)
def test_only_the_hole_changes(kind):
    suffix, dtype, channels, settings = PLATES[kind]
    shot = create_shot(size=(97, 65), channels=channels)
    write_frames(f"in/p.%04d.{suffix}", convert_type(shot.plates, dtype), **settings)
    write_frames("m.%04d.png", shot.mattes)
    run_command(f"remove in --matte m.####.png -o out/c.####.{suffix}")
    assert list(read_directory("out")) == [f"c.{n}.{suffix}" for n in (1001, 1002, 1003)]
    for index, matte in enumerate(shot.mattes):
        (spec, before), (output_spec, after) = (
            read_image(f"{name}.{1001 + index}.{suffix}") for name in ("in/p", "out/c")
        )
        assert (
            describe_spec(output_spec) == describe_spec(spec)
            and output_spec.tile_width == spec.tile_width
        )
        assert has_same_bits(after[~matte], before[~matte])
        assert_filled(f"out/c.{1001 + index}.{suffix}", shot, index)


@pytest.mark.parametrize("compression", ["dwaa", "b44", "pxr24"])
def test_a_lossy_exr_is_written_back_losslessly(compression):
    shot = create_shot()
    write_frames("p.%04d.exr", convert_type(shot.plates, "f2"), compression=compression, **TAGS)
    write_frames("m.%04d.png", shot.mattes)
    run_command("remove p.####.exr --matte m.####.png -o c.####.exr")
    (_, before), (spec, after) = read_image("p.1002.exr"), read_image("c.1002.exr")
    assert (spec["compression"], spec["shot"]) == ("zip", TAGS["shot"])
    assert has_same_bits(after[~shot.mattes[1]], before[~shot.mattes[1]])
    run_command("remove p.####.exr --matte m.####.png -o d.####.exr --codec dwab:45")
    assert read_image("d.1002.exr")[0]["compression"] == "dwab"
    assert_filled("d.1002.exr", shot, 1)


@pytest.mark.parametrize("compression", ["zip", "piz"])
def test_other_channels_keep_every_bit_even_integer_ids(compression):
    shot = create_shot()
    names = ("R", "G", "B", "Z", "id", "spec.R", "spec.G", "spec.B")
    types = ("half",) * 3 + ("float", "uint") + ("half",) * 3
    ids = np.random.default_rng(1).integers(0, 2**32, shot.mattes.shape[1:], np.uint32)
    for number, plate in enumerate(shot.plates, 1001):
        pixels = np.dstack([plate, plate[..., :2] * 1e3, plate / 2])
        write_image(f"p.{number}.exr", pixels, names=names, types=types, compression=compression)
        if compression == "zip":  # the library cannot write ids that a float does not hold
            spec = read_image(f"p.{number}.exr")[0]
            planes = {n: pixels[..., i].astype("f2") for i, n in enumerate(names)}
            planes |= {"Z": pixels[..., 3], "id": ids}
            version, parts = exr_chunks.read_file(Path(f"p.{number}.exr"))
            parts[0].chunks = exr._encode_part(Path(), planes, spec, range(64), "zip", False).chunks
            exr_chunks.write_file(Path(f"p.{number}.exr"), version, parts)
    write_frames("m.%04d.png", shot.mattes)
    run_command("remove p.####.exr --matte m.####.png -o c.####.exr")
    spec = read_image("c.1001.exr")[0]
    column = spec.channelnames.index("id")
    for type, channels in ("float", [3, 5, 6, 7]), ("uint", [column]):
        before, after = (
            read_image(f"{name}.1001.exr", type=type)[1][..., channels] for name in "pc"
        )
        assert has_same_bits(before, after)
    assert compression != "zip" or has_same_bits(after[..., 0], ids)
    assert_filled("c.1001.exr", shot, 0)


def test_a_stereo_file_is_patched_one_view_at_a_time():
    left, right = create_shot(seed=1), create_shot(seed=2)
    for index in range(3):
        depth = np.full((10, 12, 1), index, "f4")
        parts = [(create_spec(depth, "Z", (5, 6), (0, 0, 96, 64), name="depth"), depth)]
        for view, shot in ("left", left), ("right", right):
            pixels = convert_type(shot.plates[index], "f2")
            parts.append((create_spec(pixels, name=f"rgba.{view}", view=view), pixels))
        write_parts(f"p.{1001 + index}.exr", parts)
    write_frames("m.%04d.png", left.mattes)
    for option, patched, shot in ("", 1, left), ("--layer right", 2, right):
        run_command(f"remove p.####.exr --matte m.####.png -o c.####.exr --overwrite {option}")
        assert_filled("c.1002.exr", shot, 1, patched)
        for part in range(3):
            (spec, before), (output_spec, after) = (
                read_image("p.1002.exr", part),
                read_image("c.1002.exr", part),
            )
            assert describe_spec(spec) == describe_spec(output_spec)
            assert has_same_bits(before, after) == (part != patched)
    assert "left" in run_refused(
        "remove p.####.exr --matte m.####.png -o d.####.exr --layer middle"
    )


def test_overscan_that_moves_is_kept_filled_and_aligned():
    shot, display = create_shot(), (100, 200, 70, 50)  # the scene's (14, 6) is the display's corner
    for index, (plate, matte) in enumerate(zip(shot.plates, shot.mattes, strict=True)):
        image = convert_type(plate[index:, index : 96 - index], "f2")
        write_image(f"p.{index}.exr", image, origin=(86 + index, 194 + index), display=display)
        rows, columns = np.nonzero(matte)  # a roto cropped to its shape, on a display at 0, 0
        corner = columns.min() - 14, rows.min() - 6
        write_image(
            f"m.{index}.exr",
            np.ones((12, 12), "f2"),
            names="A",
            origin=corner,
            display=(0, 0, 70, 50),
        )
    run_command("remove p.#.exr --matte m.#.exr -o c.#.exr")
    run_command("remove p.#.exr --matte m.#.exr -o first --solve saved")
    run_command("remove p.#.exr -o again --solve saved")  # this reads only the rows around the hole
    assert list(read_directory("again").values()) == [
        Path(f"c.{n}.exr").read_bytes() for n in range(3)
    ]
    for index, matte in enumerate(shot.mattes):
        (spec, before), (output_spec, after) = (
            read_image(f"p.{index}.exr"),
            read_image(f"c.{index}.exr"),
        )
        crop = np.s_[index:, index : 96 - index]
        assert describe_spec(spec) == describe_spec(output_spec)
        assert has_same_bits(before[~matte[crop]], after[~matte[crop]])
        assert np.abs(after - shot.truth[crop])[matte[crop]].max() < 0.15


def test_nan_and_inf_stay_where_they_are_and_values_are_not_clamped():
    shot = create_shot()
    plates = (shot.plates * 60 - 15).astype("f4")
    plates[:, 19, 8:60:7], plates[:, 35, 10:80:9, 1] = np.nan, np.inf
    write_frames("p.%04d.exr", plates)
    write_frames("m.%04d.png", shot.mattes)
    run_command("remove p.####.exr --matte m.####.png -o c.####.exr")
    for index, matte in enumerate(shot.mattes):
        after = read_image(f"c.{1001 + index}.exr")[1]
        assert has_same_bits(after[~matte], plates[index][~matte])
        assert np.abs(after - (shot.truth * 60 - 15))[matte].mean() < 2


def test_a_frame_with_an_empty_matte_is_the_plate_s_own_file():
    shot = write_png_shot(4)
    write_image("matte/m.1004.png", np.zeros_like(shot.mattes[0], "u1"))
    run_command("remove plate --matte matte -o out")
    assert Path("out/p.1004.png").read_bytes() == Path("plate/p.1004.png").read_bytes()
    write_frames("p.%04d.exr", convert_type(shot.plates, "f2"), compression="piz")
    run_command("remove p.####.exr --matte matte -o out")
    assert Path("out/p.1004.exr").read_bytes() == Path("p.1004.exr").read_bytes()


def test_png_chunks_of_unknown_types_are_preserved():
    write_png_shot()
    chunk = struct.pack(">I", 4) + b"stUdnote" + struct.pack(">I", zlib.crc32(b"stUdnote"))
    data = Path("plate/p.1001.png").read_bytes()
    Path("plate/p.1001.png").write_bytes(data[:33] + chunk + data[33:])
    run_command("remove plate --matte matte -o out")
    assert chunk in Path("out/p.1001.png").read_bytes()


def test_a_change_of_format_loses_nothing_unless_asked():
    shot = write_png_shot()
    run_command("remove plate --matte matte -o c.####.exr")
    spec, after = read_image("c.1001.exr")
    assert spec.format == oiio.FLOAT
    assert has_same_bits(
        convert_type(after, "u1")[~shot.mattes[0]],
        convert_type(shot.plates, "u1")[0][~shot.mattes[0]],
    )
    assert "--depth 16" in run_refused("remove c.####.exr --matte matte -o d.####.png")
    assert "--codec jpeg" in run_refused("remove plate --matte matte -o d.####.jpg")
    assert "no codec" in run_refused("remove plate --matte matte -o d.####.png --codec prores")
    run_command("remove c.####.exr --matte matte -o d.####.dpx --depth 10")
    assert read_image("d.1001.dpx")[0]["oiio:BitsPerSample"] == 10
    run_command("remove plate --matte matte -o d.####.jpg --codec jpeg:95")
    assert_filled("d.1001.jpg", shot, 0, tolerance=0.05)


def test_straight_alpha_is_multiplied_in_for_exr():
    shot = create_shot(channels=4)
    write_frames("p.%04d.png", convert_type(shot.plates, "u2"), **STRAIGHT)
    write_frames("m.%04d.png", shot.mattes)
    run_command("remove p.####.png --matte m.####.png -o c.####.exr")
    expected = shot.truth[0, 0, :3] * shot.truth[0, 0, 3]
    assert read_image("c.1001.exr")[1][0, 0, :3] == pytest.approx(expected, abs=1e-4)


def test_views_are_written_with_their_own_channels():
    shot = write_png_shot()
    for view, suffix, names in (
        ("patch", "exr", "RGBA"),
        ("matte", "png", "Y"),
        ("origin", "png", "RGB"),
    ):
        run_command(f"remove plate --matte matte -o {view}.####.{suffix} --view {view}")
        spec, pixels = read_image(f"{view}.1002.{suffix}")
        assert spec.channelnames == tuple(names)
        assert np.array_equal(pixels.any(axis=2), shot.mattes[1])


def test_frames_that_differ_in_pixel_type_are_named():
    shot = write_png_shot()
    write_image("plate/p.1002.png", convert_type(shot.plates[1], "u2"))
    assert "p.1002.png has 3 channels of uint16" in run_refused("remove plate --matte matte -o out")
    write_image("plate/p.1002.png", convert_type(shot.plates[1, :60], "u1"))
    assert "p.1002.png is 96x60" in run_refused("remove plate --matte matte -o out")


SAMPLES = sorted(FORMATS.glob("*/*.*"))
REFUSALS = {"Trunks.exr": "deep data", "Rec709_YC.exr": "subsampled chroma"}


@pytest.mark.skipif(not SAMPLES, reason="the public sample files are not beside the checkout")
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_public_samples(sample):
    plate, output = Path(f"plate{sample.suffix}"), f"clean{sample.suffix}"
    plate.write_bytes(sample.read_bytes())
    if sample.name in REFUSALS:
        assert REFUSALS[sample.name] in run_refused(f"remove {plate} --matte {plate} -o {output}")
        return
    spec, before = read_image(plate)
    hole = np.zeros(before.shape[:2], bool)
    hole[spec.height // 2 :, spec.width // 2 :][:8, :8] = True
    display = spec.full_x, spec.full_y, spec.full_width, spec.full_height
    write_image("matte.exr", hole.astype("f2"), names="A", origin=(spec.x, spec.y), display=display)
    run_command(f"remove {plate} --matte matte.exr -o {output} --quality draft")
    output_spec, after = read_image(output)
    storage = ["oiio:RowsPerChunk", "tiff:RowsPerStrip"]
    if sample.name == "Garden.exr":  # its preview would still show the object
        assert "thumbnail_width" in spec and "thumbnail_width" not in output_spec
        storage += "thumbnail_width", "thumbnail_height", "thumbnail_nchannels"
    if sample.name == "ColorCodedLevels.exr":  # lossy, and its smaller levels would show the object
        storage += "compression", "textureformat", "oiio:miplevels", "openexr:roundingmode"
        storage += "openexr:levelmode", "openexr:lineOrder"
    assert describe_spec(output_spec, *storage) == describe_spec(spec, *storage)
    assert has_same_bits(after[~hole], before[~hole])
    for part in range(1, spec.get_int_attribute("oiio:subimages", 1)):
        assert has_same_bits(read_image(output, part)[1], read_image(plate, part)[1])


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_a_scan_stored_bottom_up_takes_an_upright_matte_and_keeps_its_header(bits):
    shot = create_shot()
    write_frames(
        "p.%04d.dpx",
        convert_type(shot.plates[:, ::-1], "u1" if bits == 8 else "u2"),
        **{"oiio:BitsPerSample": 16 if bits == 12 else bits},
    )
    for path in Path().glob("p.*.dpx"):
        data = bytearray(path.read_bytes())
        order = ">" if data[:4] == b"SDPX" else "<"
        struct.pack_into(f"{order}H", data, 768, 2)  # left to right, bottom to top
        if bits == 12:  # one to a word, as scanners write them and the library does not
            struct.pack_into(f"{order}BH", data, 803, 12, 1)
            np.frombuffer(data, f"{order}u2", offset=8192)[:] &= 0xFFF0
        path.write_bytes(data)
    write_frames("m.%04d.png", shot.mattes)
    run_command("remove p.####.dpx --matte m.####.png -o c.####.dpx")
    assert Path("c.1002.dpx").read_bytes()[:2048] == Path("p.1002.dpx").read_bytes()[:2048]
    assert np.abs(read_image("c.1002.dpx", type="float")[1][::-1] - shot.truth).max() < 0.1


def test_views_within_one_part_are_selected_by_name():
    left, right = create_shot(seed=1), create_shot(seed=2)
    names, views = (
        ["R", "G", "B", "right.R", "right.G", "right.B"],
        ("string[2]", ("left", "right")),
    )
    stereo_images = convert_type(np.concatenate([left.plates, right.plates], axis=3), "f2")
    write_frames("p.%04d.exr", stereo_images, names=names, multiView=views)
    write_frames("m.%04d.png", left.mattes)
    assert "other layers" in run_command("remove p.#.exr --matte m.#.png -o a.#.exr --layer left")
    run_command("remove a.#.exr --matte m.#.png -o b.#.exr --layer right")
    assert has_same_bits(read_image("a.1002.exr")[1][..., 3:], stereo_images[1, ..., 3:])
    assert np.abs(read_image("b.1002.exr")[1] - np.dstack([left.truth, right.truth])).max() < 0.1


@pytest.mark.parametrize("output", ["c.#.exr", "c.#.tif", "c.#.dpx", "c.mkv", "c.mov"])
def test_two_runs_write_the_same_bytes_with_no_date_in_them(output):
    write_png_shot()
    for directory in "ab":
        run_command(f"remove plate --matte matte -o {directory}/{output}")
    assert read_directory("a") == read_directory("b")
    assert (
        "#" not in output
        or read_image(next(Path("a").iterdir()))[0].getattribute("DateTime") is None
    )
