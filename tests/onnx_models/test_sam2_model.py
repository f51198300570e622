"""SAM 2's graphs against the reference implementation, and how they are built."""

import os
import subprocess
import sys

import cv2
import numpy as np
import pytest

from cleanplate.onnx_models.runtime import registry
from cleanplate.onnx_models.runtime.session import Runtime
from cleanplate.onnx_models.sam2 import build, graphs
from cleanplate.onnx_models.sam2 import model as sam2

SIDE = 448  # the size at which our windows are the reference's
SHAPE = SIDE, SIDE
RED, BLUE = (210, 50, 40), (40, 70, 210)
CLICK = 150.0, 220.0
# The logits of `track_with_reference` along one row, for machines without transformers.
ROW = np.s_[55, 4::8]
REFERENCE_ROW = np.ravel(
    [
        [-16.44, -16.52, -16.24, -16.68, 16.79, 17.45, 18.06],
        [18.06, 14.19, -26.95, -29.39, -31.34, -32.44, -29.98],
    ]
)


def draw_frame(index):
    """Return a gradient with a static blue disc and a red disc that moves 25 pixels a frame."""
    image = np.dstack([*np.indices(SHAPE) // 3, np.full(SHAPE, 90)]).astype(np.uint8)
    rows, columns = np.indices(SHAPE)
    image[np.hypot(columns - 330, rows - 120) <= 60] = BLUE
    image[np.hypot(columns - 150 - 25 * index, rows - 220) <= 80] = RED
    return image


FRAMES = [draw_frame(index) for index in range(3)]


def track_with_onnx(quantized):
    """Return the last frame's logits, tracked from a click on the first, as the reference does."""
    model = sam2.Sam2(Runtime(), quantized)
    first, second, third = map(model.encode_image, FRAMES)
    prediction = model.decode_masks(first, clicks=[(*CLICK, sam2.FOREGROUND_LABEL)])
    mask = (cv2.resize(prediction.logits[prediction.best_index], SHAPE) > 0).astype(np.float32)
    memories, pointer = (
        [(0, model.encode_memory(first, mask))],
        prediction.pointers[prediction.best_index],
    )
    prediction = model.decode_masks(second, model.attend_memory(second, memories, [(7.5, pointer)]))
    logits = cv2.resize(prediction.logits[prediction.best_index], SHAPE)
    memories.append((1, model.encode_memory(second, 0.5 + 0.5 * np.tanh(logits / 2))))
    # With three frames in all, the reference counts a pointer's age in halves of its span.
    pointers = [(15, pointer), (7.5, prediction.pointers[prediction.best_index])]
    prediction = model.decode_masks(third, model.attend_memory(third, memories, pointers))
    return prediction.logits[prediction.best_index]


def track_with_reference():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    source = {
        "pretrained_model_name_or_path": registry.SAM2.repository,
        "revision": registry.SAM2.revision,
    }
    config = transformers.Sam2VideoConfig.from_pretrained(**source)
    config.image_size = config.prompt_encoder_config.image_size = SIDE
    config.vision_config.backbone_feature_sizes = [[SIDE // step] * 2 for step in (4, 8, 16)]
    config.memory_attention_rope_feat_sizes = [SIDE // 16] * 2
    model = transformers.Sam2VideoModel.from_pretrained(**source, config=config).eval()
    video = (np.array(FRAMES) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    video = torch.from_numpy(video).float().permute(0, 3, 1, 2)
    session = transformers.Sam2VideoInferenceSession(video, SIDE, SIDE, dtype=torch.float32)
    click = {"point_coords": torch.tensor([[[CLICK]]]), "point_labels": torch.tensor([[[1]]])}
    session.add_point_inputs(session.obj_id_to_idx(1), 0, click)
    session.obj_with_new_inputs = [1]
    with torch.inference_mode():
        return [model(session, frame_idx=index) for index in range(3)][-1].pred_masks[0, 0].numpy()


def test_the_stored_logits_match_the_reference():
    assert track_with_reference()[ROW] == pytest.approx(REFERENCE_ROW, abs=0.02)


@pytest.mark.parametrize(
    ("quantized", "tolerance"), [(False, 0.05), (True, 1.5)], ids=["float", "int8"]
)
def test_the_graphs_match_the_reference(quantized, tolerance):
    assert track_with_onnx(quantized)[ROW] == pytest.approx(REFERENCE_ROW, abs=tolerance)


def test_the_probe_runs_the_model_and_imports_no_torch():
    script = (
        "import sys; from cleanplate.onnx_models.sam2.probe import probe_sam2; "
        "print(probe_sam2('cpu')); "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    assert "CPU" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_files_are_written_in_the_build_directory_and_inherit_its_permissions(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("CLEANPLATE_DATA", str(tmp_path))
    monkeypatch.setattr(build.directories, "get_user_cache_directory", lambda: tmp_path / "user")
    monkeypatch.setattr(graphs, "GRAPH_BUILDERS", {"total": graphs.build_saturation_probe})
    source_directories, replace = set(), os.replace

    def record_replace(source, target):
        source_directories.add(os.fspath(source.parent))
        replace(source, target)

    monkeypatch.setattr(os, "replace", record_replace)
    directory = build.prepare_graphs()
    assert source_directories == {str(directory)}
    names = {path.name for path in directory.iterdir()}
    assert names == {"total-float.onnx", "total-int8.onnx", "tables.npz"}
