"""The paint round trip, on the command line and in Python."""

from pathlib import Path

import numpy as np
import pytest
from file_helpers import convert_type, read_image, run_command, run_refused, write_frames
from remove_shots import make_disc_mattes, make_texture, paint_object, render_pan

import cleanplate

BACKGROUND = render_pan(make_texture(0, (140, 200), 3), 5, (0, 0))
MATTES = make_disc_mattes(5, (60, 48), (5, 0), 22)
HIDDEN, PLATE = MATTES.all(axis=0), paint_object(BACKGROUND, MATTES)
PAINT = "paint plate --matte matte"


@pytest.fixture
def _files(_use_temporary_directory):
    write_frames("plate/p.%04d.png", convert_type(PLATE, "u1"))
    write_frames("matte/m.%04d.png", convert_type(MATTES[..., None].astype("f4"), "u1"))


@pytest.mark.usefixtures("_files")
def test_the_command_writes_a_filled_frame_and_its_missing_area():
    assert "--clean 1003=" in run_command(f"{PAINT} -o paint.####.png")
    image, mask = (
        read_image("paint.1003.png")[1] / 255,
        read_image("paint_mask.1003.png")[1][..., 0],
    )
    assert mask[HIDDEN].all() and (mask > 0).sum() < 1.5 * HIDDEN.sum()
    assert np.abs(image - BACKGROUND[2])[mask == 0].max() < 0.06
    assert "already exists" in run_refused(f"{PAINT} -o paint.####.png")
    assert "never seen" not in run_command(
        "remove plate --matte matte -o out --clean 1003=paint.1003.png"
    )
    run_command(f"{PAINT} -o first.exr --frame 1001")
    assert Path("first_mask.exr").exists()


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize(
    ("options", "message"), [("-o p.mov", "movie"), ("-o p.png --frame 7", "not in the shot")]
)
def test_a_wrong_output_is_refused_before_the_solve(options, message):
    assert message in run_refused(f"{PAINT} {options}")


def test_a_sliver_of_inpainting_is_not_worth_painting():
    mattes = np.zeros_like(MATTES)
    mattes[:, 10:80, 70:72] = True
    result = cleanplate.remove(paint_object(BACKGROUND, mattes), mattes)
    with pytest.raises(cleanplate.CleanplateError, match="no frame needs painting"):
        result.get_paint_frame()
    assert np.array_equal(result.get_paint_frame(1).mask > 0, mattes[1])


@pytest.mark.parametrize("is_layer", [False, True], ids=["in_place", "transparent_layer"])
def test_paint_of_another_brightness_leaves_no_outline(is_layer):
    mattes = np.repeat(MATTES[:1], 5, axis=0)
    plate = paint_object(BACKGROUND, mattes)
    frame, image, mask = cleanplate.remove(plate, mattes).get_paint_frame()
    image[mask > 0] = 1.15 * BACKGROUND[frame][mask > 0]
    image = np.dstack([image, mask]) if is_layer else image
    result = np.stack(list(cleanplate.remove(plate, mattes, clean={frame: image})))
    assert np.abs(result - BACKGROUND)[mattes].mean() < 0.015  # the paint is off by 0.075


def test_a_layer_that_covers_only_the_missing_area_is_completed_from_other_frames():
    frame, _, mask = cleanplate.remove(PLATE, MATTES).get_paint_frame()
    result = cleanplate.remove(PLATE, MATTES, clean={frame: np.dstack([BACKGROUND[frame], mask])})
    assert np.abs(np.stack(list(result)) - BACKGROUND)[MATTES].mean() < 0.005
