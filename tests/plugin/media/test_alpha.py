"""Alpha is a matte, transparency, image data or unused, and each is treated as what it is."""

from pathlib import Path

import numpy as np
import pytest
from file_helpers import convert_type, create_shot, read_image, run_command, write_frames
from movie_helpers import write_movie

from cleanplate.engine.image.arrays import convert_to_float
from cleanplate.errors import CleanplateError
from cleanplate.plugin.media.clean_plate import prepare_clean_plate
from cleanplate.plugin.media.source import open_source

STRAIGHT = {"oiio:UnassociatedAlpha": 1}
SHOT = create_shot()
RAMP = np.linspace(0, 1, 96, dtype=np.float32) * np.ones((64, 1), np.float32)


def add_alpha(image, alpha):
    alpha = np.broadcast_to(alpha, image.shape[:-1])[..., None]
    return np.concatenate([image, alpha], axis=-1).astype(np.float32)


@pytest.mark.parametrize(
    ("plate", "output"),
    [("p.#.png", f"c.{suffix}") for suffix in ("#.exr", "#.png", "#.tif", "mov")]
    + [("p.mov", "c.mov"), ("p.webm", "c.#.exr")],
)
def test_the_result_is_opaque_if_the_plate_s_alpha_was_the_matte(plate, output):
    grey = [0, 0, 0]  # WebM's chroma is subsampled
    images = add_alpha(SHOT.plates[..., grey], SHOT.mattes)
    write_frames("p.%d.png", convert_type(images, "u1"), first=1, **STRAIGHT)
    write_movie("p.mov", images, "qtrle", "argb")
    write_movie("p.webm", images, "libvpx-vp9", "yuva420p", {"lossless": "1"})
    run_command(f"remove {plate} --matte {plate} -o {output}")
    result = convert_to_float(open_source(Path(output)).read_frame(2))
    assert result == pytest.approx(add_alpha(SHOT.truth[..., grey], 1), abs=0.1)


def test_a_copy_of_the_plate_s_alpha_in_another_pixel_type_is_recognised():
    write_frames("p.%d.png", convert_type(add_alpha(SHOT.plates, SHOT.mattes), "u2"), **STRAIGHT)
    write_frames("m.%d.png", SHOT.mattes)
    run_command("remove p.#.png --matte m.#.png -o c.#.exr")
    assert read_image("c.1002.exr")[1] == pytest.approx(add_alpha(SHOT.truth, 1), abs=0.1)


def test_unused_alpha_does_not_hide_a_converted_image():
    write_frames("p.%d.exr", add_alpha(SHOT.plates, 0))
    write_frames("m.%d.png", SHOT.mattes)
    run_command("remove p.#.exr --matte m.#.png -o c.#.png --depth 16")
    result = read_image("c.1002.png", type="float")[1]
    assert result == pytest.approx(add_alpha(SHOT.truth, 1), abs=0.1)


def test_tiff_keeps_the_colour_under_straight_alpha():
    plates = convert_type(add_alpha(SHOT.plates, RAMP), "u1")
    write_frames("p.%d.png", plates, **STRAIGHT)
    write_frames("m.%d.png", SHOT.mattes)
    run_command("remove p.#.png --matte m.#.png -o c.#.tif")
    spec, result = read_image("c.1002.tif")
    assert spec["oiio:UnassociatedAlpha"] and np.array_equal(result[:20], plates[1, :20])


@pytest.mark.parametrize("plate_alpha", [None, 1, 0, RAMP, SHOT.mattes[0]])
def test_a_patch_is_ignored_where_it_is_transparent(plate_alpha):
    plate = SHOT.plates[0] if plate_alpha is None else add_alpha(SHOT.plates[0], plate_alpha)
    patch = add_alpha(SHOT.truth, 1)
    patch[:25] = 0
    result = prepare_clean_plate(patch, plate, plate.shape[2])
    assert np.isnan(result[:25]).all() and np.array_equal(result[25:, :, :3], SHOT.truth[25:])


@pytest.mark.parametrize("alpha", [1, 0, RAMP, SHOT.mattes[0]])
def test_a_repainted_copy_of_the_plate_is_used_whole(alpha):
    clean = add_alpha(SHOT.truth, alpha)
    assert np.array_equal(prepare_clean_plate(clean, add_alpha(SHOT.plates[0], alpha), 4), clean)


def test_a_clean_plate_with_unused_alpha_is_opaque_and_an_empty_one_is_refused():
    plate = add_alpha(SHOT.plates[0], 1)
    result = prepare_clean_plate(add_alpha(SHOT.truth, 0), plate, 4)
    assert np.array_equal(result, add_alpha(SHOT.truth, 1))
    with pytest.raises(CleanplateError, match="no opaque pixel"):
        prepare_clean_plate(np.zeros_like(plate), plate, 4)
