"""A session in a minimal Host that has nothing of OpenFX."""

import json

import numpy as np
import pytest

from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.storage.hashing import hash_array
from cleanplate.errors import CleanplateError
from cleanplate.plugin.media.pixels import convert_channel_count
from cleanplate.plugin.session.host import HostImage, InputFormat, RenderRequest
from cleanplate.plugin.session.session import Session

PLATE_WINDOW = Window(5, -60, 64, 48)
BACKGROUND = np.float32([0.2, 0.4, 0.3])


class ArrayHost:
    node_name, scale, has_reliable_connections = "remove", (1, 1), True
    edit_count = downstream_check_id = 0
    input_format = InputFormat(range(1, 4), PLATE_WINDOW, 1.0, "", False, {"Source": 4})

    def __init__(self, **controls):
        self.get_control, self.frame = controls.get, 2
        self.frames = {frame: np.zeros((48, 64, 4), np.float32) for frame in range(1, 4)}
        for frame, image in self.frames.items():
            image[..., :3] = BACKGROUND
            image[20:28, 14 * frame : 14 * frame + 8] = 1

    def get_plate_window(self, frame):
        return PLATE_WINDOW

    def fetch_image(self, clip, frame, window, check_id, channel_count):
        pixels = crop_or_pad(self.frames[frame], PLATE_WINDOW, window).copy()
        return HostImage(
            window, convert_channel_count(pixels, channel_count or 4), hash_array(pixels)
        )

    def write_output(self, image, data_window, window):
        self.output = crop_or_pad(image, data_window, window)

    def report_progress(self, fraction):
        assert 0 <= fraction <= 1

    def report_warning(self, text):
        raise AssertionError(text)

    def is_cancelled(self):
        return False


def test_a_pending_lock_is_saved_with_explicit_keys_and_a_damaged_one_is_refused(tmp_path):
    host, request = ArrayHost(solve=str(tmp_path / "solve")), RenderRequest(PLATE_WINDOW)
    session = Session()
    session.pending_lock_directory = tmp_path / "solve"
    session.render_frame(host, request)
    assert np.abs(host.output - [*BACKGROUND, 1]).max() < 0.01

    manifest_path = tmp_path / "solve" / "solve.json"
    manifest = json.loads(manifest_path.read_text())
    expected = {"canvas": [5, -60, 64, 48], "channels": 3, "plate": [1, 3], "alpha_is_matte": True}
    assert manifest["facts"]["host"] == expected
    manifest["facts"]["host"]["canvas"] = [5, -60]
    manifest_path.write_text(json.dumps(manifest))
    with pytest.raises(CleanplateError, match="damaged"):
        Session().render_frame(host, request)
