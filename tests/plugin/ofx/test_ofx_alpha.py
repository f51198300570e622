"""Alpha in Source, Clean and the output: as the matte, as transparency, or unused."""

import cv2
import numpy as np
import ofx_shots as shots
import OpenImageIO as oiio
import pytest
from ofx_host import Footage

import cleanplate
from cleanplate.engine.image.arrays import convert_to_dtype
from cleanplate.plugin.cli import main

pytestmark = pytest.mark.usefixtures("warm_cache")

RAMP = np.tile(np.linspace(0.2, 1, shots.WIDTH, dtype=np.float32), (shots.HEIGHT, 1))


def add_alpha(alphas):
    return [np.dstack(pair) for pair in zip(shots.make_plates(), alphas, strict=True)]


def get_label(node):
    return node.get_clip_preferences()["OfxImageEffectPropPreMultiplication"]


@pytest.mark.parametrize("label", ["OfxImageAlphaUnPremultiplied", "OfxImageOpaque"])
def test_alpha_that_is_the_matte_becomes_one(open_host, label):
    mattes = shots.make_mattes()
    plate, inverted = Footage(add_alpha(mattes)), Footage(add_alpha([1 - m for m in mattes]))
    dilated = Footage([cv2.dilate(matte, np.ones((3, 3))) for matte in mattes])
    node = open_host(premultiplication=label).add_node("Remove", range="1001-1004")
    for source, matte, invert in (
        (plate, None, 0),
        (plate, plate, 0),
        (plate, dilated, 0),
        (inverted, None, 1),
        (inverted, inverted, 1),
    ):
        node.connect_input("Source", source)
        node.connect_input("Matte", matte)
        node.set_values(invert=invert)
        for frame in 1005, 1003, 1005:  # outside the range, before and after the solve
            result = node.render_frame(frame)
            assert (result[..., 3] == 1).all()
            expected = shots.make_background() if frame == 1003 else shots.make_plates()[4]
            assert np.abs(result[..., :3] - expected).max() < 0.1
        assert get_label(node) == (label if matte else "OfxImageOpaque")


def test_transparency_is_filled_and_keeps_its_label(open_host):
    label, mattes = "OfxImageAlphaUnPremultiplied", shots.make_mattes()
    plates = add_alpha([np.where(matte > 0, np.float32(1), RAMP) for matte in mattes])
    inputs = {"Source": Footage(plates), "Matte": Footage(mattes)}
    node = open_host(premultiplication=label).add_node("Remove", inputs, range="1001-1004")
    assert np.array_equal(node.render_frame(1005), plates[4])
    assert np.abs(node.render_frame(1003)[..., 3] - RAMP).max() < 0.05
    assert get_label(node) == label


def test_a_noisy_matte_in_the_sources_alpha_changes_nothing_outside_the_object(open_host):
    mattes, random = shots.make_mattes(), np.random.default_rng(0)
    noise = 1e-5 * random.random((shots.HEIGHT, shots.WIDTH), np.float32)
    plate = Footage(add_alpha([np.maximum(matte, noise) for matte in mattes]))
    expected = cleanplate.remove(shots.make_plates(), mattes)[2]
    node = open_host().add_node("Remove", {"Source": plate})
    for matte in None, plate:
        node.connect_input("Matte", matte)
        result = node.render_frame(1003)
        shots.assert_same_rgb([result], [expected])
        assert (result[..., 3] == 1).all()


def test_the_transparent_part_of_a_clean_plate_is_not_used(open_host):
    background, matte = shots.make_background(), shots.make_mattes()[2]
    opaque = np.ones_like(matte)
    plates = [np.dstack([shots.make_plates()[2], opaque])] * 2
    clean_plate = np.dstack([background, opaque])
    clean_plate[:36] = 0
    inputs = {"Source": Footage(plates), "Matte": Footage([matte] * 2)}
    node = open_host().add_node("Remove", inputs | {"Clean": Footage([clean_plate])}, clean="1001")
    result = node.render_frame(1002)
    assert np.abs(result[38:46, 58:70, :3] - background[38:46, 58:70]).max() < 0.05
    assert result[28:34, 58:70, 1].min() > 0.1 and result[..., 3].min() > 0.99
    assert not node.messages  # the advice to paint a frame is not a warning


def test_a_command_line_solve_from_the_plates_alpha_renders_opaque(open_host, tmp_path):
    mattes = [*shots.make_mattes(4), np.zeros_like(RAMP)]
    plates = [convert_to_dtype(plate, "float16") for plate in add_alpha(mattes)]
    for frame, plate in enumerate(plates, 1001):
        oiio.ImageBuf(plate).write(str(tmp_path / f"plate.{frame}.exr"))
    command = "remove plate.####.exr --matte plate.####.exr -o clean.####.exr --solve solve"
    assert not main(command.split())
    node = open_host().add_node("Remove", {"Source": Footage(plates)}, solve=f"{tmp_path}/solve")
    assert (node.render_frame(1005)[..., 3] == 1).all()  # its matte is empty
    result = node.render_frame(1003)
    assert (result[..., 3] == 1).all()
    assert np.abs(result[..., :3] - shots.make_background()).max() < 0.1
