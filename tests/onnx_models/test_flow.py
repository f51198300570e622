"""Each flow estimator against scenes with known motion."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cleanplate
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.motion.flow import compute_dense_flow, create_flow_estimator
from cleanplate.onnx_models.flow.learned import FLOWNET_PATH
from cleanplate.onnx_models.runtime.graph import Graph
from cleanplate.onnx_models.training.flow_scenes import SceneGenerator
from cleanplate.onnx_models.training.textures import generate_texture

SCENES = SceneGenerator(3, texture_count=6)
TEXTURE = (128 + 30 * cv2.resize(generate_texture(np.random.default_rng(4)), (600, 600))).clip(
    0, 255
)
ESTIMATORS = {name: create_flow_estimator(name, ExecutionContext(1)) for name in ("dis", "flownet")}


def make_shifted_pair(shape, x, y):
    """Return two frames between which everything moves by (x, y)."""
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    matrices = (np.float32([[1, 0, 60 - x * t], [0, 1, 60 - y * t]]) for t in (0, 1))
    return [cv2.warpAffine(TEXTURE, matrix, shape[::-1], flags=flags) for matrix in matrices]


def mask_frames(scene):
    return np.where(scene.mattes, np.float32("nan"), scene.frames)


def compute_endpoint_error(flow, true_flow):
    return np.linalg.norm(flow - true_flow, axis=-1)


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("shift", [(0, 0), (0.4, -0.7), (9.3, 4.2)])
def test_a_known_shift_is_found(name, shift):
    flow = compute_dense_flow(ESTIMATORS[name], *make_shifted_pair((150, 211), *shift))
    assert np.median(compute_endpoint_error(flow, shift)) < 0.12


@pytest.mark.parametrize("name", ESTIMATORS)
@settings(max_examples=12)
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([0, 0.5, 1]))
def test_any_size_and_any_matte_gives_a_finite_flow(name, height, width, masked_fraction):
    first, second = make_shifted_pair((height, width), 1, 0)
    first[: round(masked_fraction * height)] = np.nan
    flow, confidence = ESTIMATORS[name].estimate_flow(first, second)
    assert flow.shape == ((height + 1) // 2, (width + 1) // 2, 2)
    assert np.isfinite(flow).all()
    assert 0 <= confidence.min() <= confidence.max() <= 1


def test_flownet_propagates_a_motion_boundary_through_a_hole():
    above, below = make_shifted_pair((160, 192), 2, 0), make_shifted_pair((160, 192), -1, 0)
    frames = np.array([np.vstack([a[:80], b[80:] / 2]) for a, b in zip(above, below, strict=True)])
    frames[:, 30:130, 80:116] = np.nan
    flow = compute_dense_flow(ESTIMATORS["flownet"], *frames)[:, 80:116]
    assert compute_endpoint_error(flow[45:68], (2, 0)).mean() < 0.3
    assert compute_endpoint_error(flow[92:115], (-1, 0)).mean() < 0.3


def test_flownet_improves_on_dis_and_its_confidence_predicts_its_error():
    scenes = [SCENES.generate_scene(seed, (128, 160)) for seed in range(24)]
    true_flow = np.array([cv2.resize(scene.flow, (80, 64)) for scene in scenes])
    classical, learned = (
        [flow.estimate_flow(*mask_frames(s)) for s in scenes] for flow in ESTIMATORS.values()
    )
    before, after = (
        compute_endpoint_error([e.flow for e in item], true_flow) for item in (classical, learned)
    )
    assert after.mean() < 0.6 * before.mean()
    confidence = np.array([item.confidence for item in learned])
    assert 5 * after[confidence > 0.8].mean() < after[confidence < 0.4].mean()


def test_a_generated_scene_has_its_true_flow_and_follows_its_seed():
    is_minimum = []
    for seed in range(12):
        frames, mattes, flow = scene = SCENES.generate_scene(seed, (128, 160))
        assert all(map(np.array_equal, scene, SCENES.generate_scene(seed, (128, 160))))
        first, second = (cv2.GaussianBlur(item.astype("f"), (0, 0), 1) for item in frames)
        positions = np.indices(first.shape, "f")[::-1].transpose(1, 2, 0) + flow
        offsets = (0, 0), (0.5, 0), (-0.5, 0), (0, 0.5), (0, -0.5)
        differences = [
            cv2.remap(second, positions + np.float32(w), None, 1) - first for w in offsets
        ]
        details = [
            np.abs(difference - cv2.blur(difference, (9, 9)))[~mattes.any(0)]
            for difference in differences
        ]
        is_minimum.append(np.argmin([np.median(item) for item in details]) == 0)
    assert sum(is_minimum) >= 11


def write_studio_model(path, *, input_size=("h", "w"), channels=3, mattes=False, planes=2):
    """Write a model that predicts a uniform x flow of 1/32 of its input's width."""
    graph = Graph()
    first = graph.add_input("image1", 1, channels, *input_size)
    graph.add_input("image2", 1, channels, *input_size)
    for name in ("matte1", "matte2") * mattes:
        graph.add_input(name, 1, 1, *input_size)
    zero = graph.add_op("Mul", graph.add_op("ReduceMean", first, [1]), 0.0)
    width = graph.add_op("Cast", graph.slice_shape(first, 3, 4), to=1)
    step = graph.add_op("Mul", width, np.float32([1 / 32, 0, 0][:planes]).reshape(-1, 1, 1))
    path.write_bytes(
        graph.serialize_model(
            {"flow": graph.add_op("Add", zero, step), "confidence": graph.add_op("Add", zero, 0.9)}
        )
    )
    return str(path)


@pytest.mark.parametrize("shape", [{}, {"input_size": (96, 96), "channels": 1}, {"mattes": True}])
def test_a_studio_model_gives_flow_in_frame_pixels(tmp_path, shape):
    first, second = make_shifted_pair((100, 160), 0, 0)
    first[40:60, 40:60] = np.nan
    flow = create_flow_estimator(
        write_studio_model(tmp_path / "own.onnx", **shape), ExecutionContext(1)
    )
    estimate = flow.estimate_flow(first, second)
    assert np.allclose(estimate.flow, (5, 0), atol=1e-4)
    assert estimate.confidence[5, 5] == pytest.approx(0.9)
    assert estimate.confidence[25, 25] == pytest.approx(0.9 * ("mattes" in shape))


def run_removal(**controls):
    frames = np.array(
        [make_shifted_pair((96, 128), 3 * n, 0.5 * n)[1] for n in range(8)]
    ) / np.float32(255)
    matte = np.zeros((96, 128), bool)
    matte[36:60, 56:68] = True
    result = np.array(cleanplate.remove(np.where(matte, np.float32(1), frames), matte, **controls))
    assert np.array_equal(result[:, ~matte], frames[:, ~matte])
    return result, np.abs(result - frames)[:, matte].mean()


def test_remove_uses_the_chosen_flow_on_any_number_of_threads(tmp_path, monkeypatch):
    (classical, _), (learned, mean_error) = (
        run_removal(flow="dis"),
        run_removal(flow="flownet", threads=1),
    )
    assert mean_error < 0.01
    assert not np.array_equal(classical, learned)
    monkeypatch.setenv("CLEANPLATE_CACHE", str(tmp_path))
    assert np.array_equal(learned, run_removal(flow=FLOWNET_PATH, threads=3)[0])


def test_a_model_that_breaks_the_contract_is_named(tmp_path):
    graph = Graph()
    (tmp_path / "one.onnx").write_bytes(
        graph.serialize_model({"y": graph.add_op("Relu", graph.add_input("x", 1))})
    )
    (tmp_path / "text.onnx").write_text("no model")
    write_studio_model(tmp_path / "three.onnx", planes=3)
    for name, cause in {
        "one": "does not take two frames",
        "three": "does not give a flow",
        "text": "is not a model",
        "none": "cannot read",
    }.items():
        with pytest.raises(cleanplate.CleanplateError, match=cause) as raised:
            run_removal(flow=tmp_path / f"{name}.onnx")
        assert f"{name}.onnx" in str(raised.value)
