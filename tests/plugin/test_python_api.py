import gc
import logging
import os
import subprocess
import sys
from collections.abc import Sequence

import cv2
import file_helpers as helpers
import numpy as np
import pytest
from file_helpers import convert_type, has_same_bits

import cleanplate


class CountingSequence(Sequence):
    def __init__(self, arrays):
        self.arrays, self.read_count = arrays, 0

    def __len__(self):
        return len(self.arrays)

    def __getitem__(self, index):
        self.read_count += 1
        return self.arrays[index]


@pytest.mark.parametrize("dtype", ["u1", "u2", "f2", "f4", "f8"])
@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_frames_come_back_in_their_own_shape_and_type(dtype, grey):
    shot = helpers.create_shot()
    plates = convert_type(shot.plates.astype("d") * 0.999, dtype)[..., 0 if grey else slice(None)]
    result = np.array(list(cleanplate.remove(plates, shot.mattes)))
    assert result.shape == plates.shape
    assert has_same_bits(result[~shot.mattes], plates[~shot.mattes])
    white = convert_type(np.ones(1), dtype)[0]
    assert np.abs(np.atleast_3d(result[1] / white)[..., 0] - shot.truth[..., 0]).max() < 0.1


def test_result_equals_the_command_line_result():
    shot = helpers.write_png_shot()
    helpers.run_command("remove plate --matte matte -o out --feather 3")
    result = cleanplate.remove(
        list(convert_type(shot.plates, "u1")), shot.mattes.astype(int), feather=3
    )
    assert has_same_bits(result[-1], helpers.read_image("out/p.1003.png")[1])


def test_input_and_output_are_lazy_and_each_frame_is_read_once():
    shot = helpers.create_shot(6)
    frames = CountingSequence(shot.plates)
    result = cleanplate.remove(
        frames, CountingSequence(shot.mattes), first_frame=1001, range="1002-1005"
    )
    subsequence = result[1::2]
    assert (len(result), list(subsequence.frames), frames.read_count) == (4, [1003, 1005], 1)
    assert has_same_bits(subsequence[1], result[3]) and len(list(result)) == 4
    assert frames.read_count == 1 + 4


def test_one_matte_applies_to_every_frame_and_keep_overrides_it():
    shot = helpers.create_shot()
    hole = shot.mattes.any(axis=0)
    result = cleanplate.remove(shot.plates, hole, keep=shot.mattes[0], view="matte")
    assert np.array_equal(result[2] > 0, hole & ~shot.mattes[0])


def test_a_saved_solve_refuses_other_mattes():
    shot = helpers.create_shot()
    first = cleanplate.remove(shot.plates, shot.mattes, solve="saved")[0]
    assert has_same_bits(cleanplate.remove(shot.plates, shot.mattes, solve="saved")[0], first)
    with pytest.raises(cleanplate.CleanplateError, match="another matte on frame 0"):
        cleanplate.remove(shot.plates, shot.mattes[::-1], solve="saved")[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda shot: {"frames": []}, "no frame"),
        (lambda shot: {"frames": iter(shot.plates)}, "no frame"),
        (lambda shot: {"frames": shot.plates.astype(int)}, "cannot be int"),
        (lambda shot: {"frames": shot.plates.transpose(0, 3, 1, 2)}, "shape"),
        (lambda shot: {"frames": [*shot.plates[:2], shot.plates[2, :9]]}, "frame 2 is"),
        (lambda shot: {"mattes": shot.mattes[:2]}, "matte is 2 of"),
        (lambda shot: {"mattes": shot.mattes[0, :9]}, "plate's size"),
        (lambda shot: {"grwo": 2}, "no control named grwo"),
        (lambda shot: {"frames": {1001: shot.plates[0]}}, "no frame to read in this dict"),
        (lambda shot: {"frames": [[[1.0, 2.0], [3.0]]]}, "not an array"),
        (lambda shot: {"mattes": None}, "mattes cannot be None"),
        (lambda shot: {"keep": np.array(1)}, "no keep"),
        (lambda shot: {"clean": [shot.truth]}, "give a dict"),
        (lambda shot: {"clean": {"1": shot.truth}}, "frame '1' is outside the shot"),
        (lambda shot: {"clean": {1: shot.truth.astype(int)}}, "clean plate cannot be int"),
        (lambda shot: {"pixel_aspect": -1}, "pixel_aspect cannot be -1"),
        (lambda shot: {"pixel_aspect": float("nan")}, "pixel_aspect cannot be nan"),
        (lambda shot: {"first_frame": "1001"}, "first_frame cannot be '1001'"),
        (lambda shot: {"range": "0,2"}, "gap at frame 1"),
        (lambda shot: {"sources": range(10**12)}, "over the limit"),
    ],
)
def test_invalid_arguments_raise_cleanplate_error(change, message):
    shot = helpers.create_shot()
    with pytest.raises(cleanplate.CleanplateError, match=message):
        cleanplate.remove(**{"frames": shot.plates, "mattes": shot.mattes} | change(shot))[0]


def test_a_saved_solve_renders_without_mattes():
    shot = helpers.create_shot()
    expected = cleanplate.remove(shot.plates, shot.mattes, solve="saved")[1]
    assert has_same_bits(cleanplate.remove(shot.plates, None, solve="saved")[1], expected)


def test_a_transparent_part_of_a_clean_plate_is_not_used():
    shot = helpers.create_shot()
    hole, clean = shot.mattes.any(axis=0), np.zeros((64, 96, 4), np.float32)
    clean[:, :36] = np.dstack([shot.truth, np.ones((64, 96))])[:, :36]
    plates = np.dstack([shot.truth, np.ones((64, 96), np.float32)])[None].repeat(2, axis=0)
    result = cleanplate.remove(plates, hole, clean={0: clean})[0]
    assert np.abs(result - plates[0])[:, :30].max() < 0.05
    assert result[..., :3].min() > 0.02 and result[..., 3].min() > 0.99


def test_engine_messages_are_logged_and_only_advice_is_a_warning(caplog):
    shot = helpers.create_shot(2)
    with caplog.at_level(logging.INFO, "cleanplate"):
        cleanplate.remove(shot.plates, shot.mattes.any(axis=0) | shot.mattes[0][::-1])[0]
    messages = {record.levelname: record.getMessage() for record in caplog.records}
    assert "runs on" in messages["INFO"] and "clean plate" in messages["WARNING"]


def test_an_ineffective_control_warns_at_the_call():
    shot = helpers.create_shot()
    with pytest.warns(UserWarning, match="neighbours has no effect") as records:
        cleanplate.remove(shot.plates, shot.mattes, method="patch", neighbours=2)
    assert records[0].filename == __file__


def test_the_device_is_checked_before_a_lazy_matte_is_read():
    shot = helpers.create_shot()
    mattes = CountingSequence(shot.mattes)
    with pytest.raises(cleanplate.CleanplateError, match="no OpenCL device"):
        cleanplate.remove(shot.plates, mattes, device="no-such-card")
    assert mattes.read_count == 0


def test_the_settings_of_the_calling_process_are_unchanged():
    def get_state():
        opencv_state = cv2.getNumThreads(), cv2.ipp.useIPP()
        return dict(os.environ), opencv_state, np.geterr(), gc.get_threshold()

    shot, expected = helpers.create_shot(), get_state()
    cleanplate.remove(shot.plates, shot.mattes, threads=1)[0]
    assert get_state() == expected


def test_importing_the_package_does_not_import_numpy():
    code = "import sys, cleanplate; sys.exit('numpy' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0
