"""A host script saved with release 0.1.0 opens whole, and its locks render the same pixels."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from ofx_host import Footage

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "stored" / "v1"


def read_frames(name):
    paths = sorted((FIXTURE_DIRECTORY / name).iterdir())
    return np.stack([cv2.imread(str(path))[..., ::-1] / np.float32(255) for path in paths])


@pytest.fixture
def open_script(open_host, tmp_path):
    """Return a function that restores a node's raw parameter values, as a host does."""
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    text = (tmp_path / "host_script.json").read_text().replace("/shots/v1", tmp_path.as_posix())

    def restore_node(kind, inputs):
        node, values = open_host().add_node(kind, inputs), json.loads(text)[kind]
        assert values.keys() <= node.values.keys()
        node.values |= values
        return node

    return restore_node


def load_expected(name):
    with np.load(FIXTURE_DIRECTORY / "expected.npz") as arrays:
        return arrays[name]


def test_segment_script_keeps_its_strokes_and_lock(open_script):
    node = open_script("Segment", {"Source": Footage(read_frames("plate"))})
    [(_, outline)] = node.get_overlay_lines()
    assert len(outline) == 11 and np.allclose(outline[0], node.convert_to_canonical(36, 30))
    mattes = np.stack(node.render_sequence())[..., 3]
    np.testing.assert_allclose(mattes, load_expected("host_segment"), atol=1e-5)


def test_remove_script_keeps_its_controls_and_lock(open_script):
    plates, mattes = read_frames("plate"), read_frames("matte")[..., 0]
    node = open_script("Remove", {"Source": Footage(plates), "Matte": Footage(mattes)})
    fills = np.stack(node.render_sequence())[..., :3][mattes > 0]
    np.testing.assert_allclose(fills, load_expected("host_remove"), atol=1e-6)
