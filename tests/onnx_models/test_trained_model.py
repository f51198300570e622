"""The file format of a trained DeepLab model."""

import io
import json
import zipfile

import pytest

from cleanplate.errors import CleanplateError
from cleanplate.onnx_models.deeplab.model import TrainedModel

MANIFEST = {"version": 1, "objects": ["ball", "café"], "height": 192}


def build_archive(manifest_text):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("model.json", manifest_text)
        archive.writestr("backbone.onnx", b"backbone")
        archive.writestr("head.onnx", b"head")
    return buffer.getvalue()


def test_the_stored_keys_are_read_and_written():
    model = TrainedModel.from_bytes(build_archive(json.dumps(MANIFEST)), "ball.deeplab")
    assert model == TrainedModel(["ball", "café"], 192, b"backbone", b"head")
    with zipfile.ZipFile(io.BytesIO(model.to_bytes())) as archive:
        assert archive.namelist() == ["model.json", "backbone.onnx", "head.onnx"]
        assert json.loads(archive.read("model.json")) == MANIFEST


@pytest.mark.parametrize(
    ("manifest_text", "cause"),
    [
        ('{"version": 2}', "newer Cleanplate"),
        (json.dumps(MANIFEST | {"objects": "ball"}), "damaged.*objects"),
        (json.dumps(MANIFEST | {"height": 0}), "damaged.*height"),
        ("{", "damaged"),
    ],
)
def test_an_invalid_manifest_is_rejected(manifest_text, cause):
    with pytest.raises(CleanplateError, match=rf"ball\.deeplab .*{cause}"):
        TrainedModel.from_bytes(build_archive(manifest_text), "ball.deeplab")
