"""FlowNet in torch: the shipped file is that network, and training resumes exactly."""

import numpy as np
import onnx
import pytest
import torch

from cleanplate.onnx_models.flow.classical import estimate_dis_flow
from cleanplate.onnx_models.flow.learned import FLOWNET_PATH, build_flownet_inputs
from cleanplate.onnx_models.runtime.session import Runtime
from cleanplate.onnx_models.training import flow
from cleanplate.onnx_models.training.flow_scenes import SceneGenerator

SCENES = SceneGenerator(3, texture_count=4)


@pytest.mark.parametrize("shape", [(128, 160), (200, 88), (24, 32)])
def test_the_onnx_file_agrees_with_the_torch_model(shape):
    frames, mattes, _ = SCENES.generate_scene(1, shape)
    pair = np.where(mattes, np.float32("nan"), frames)
    inputs = build_flownet_inputs(*pair, estimate_dis_flow(*pair))
    inputs = {name: tensor[None] for name, tensor in inputs.items()}
    with torch.no_grad():
        expected_outputs = flow.load_flownet(FLOWNET_PATH)(*map(torch.from_numpy, inputs.values()))
    for actual, expected in zip(
        Runtime().open_session(FLOWNET_PATH).run_graph(inputs), expected_outputs, strict=True
    ):
        assert expected.std() > 0
        np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_flownet_is_within_its_size_limits():
    assert (
        sum(tensor.numel() for tensor in flow.load_flownet(FLOWNET_PATH).parameters()) < 2_000_000
    )
    assert FLOWNET_PATH.stat().st_size < 8_000_000


def test_interrupted_training_ends_with_the_same_weights(tmp_path):
    parameters = flow.TrainingParameters(3, batch_size=1, checkpoint_interval_steps=1)
    uninterrupted = flow.train_flownet(
        tmp_path / "uninterrupted.pt", SCENES, parameters
    ).state_dict()

    class InterruptedScenes:
        def generate_scene(self, seed, shape):
            if seed == 2:
                raise KeyboardInterrupt
            return SCENES.generate_scene(seed, shape)

    with pytest.raises(KeyboardInterrupt):
        flow.train_flownet(tmp_path / "resumed.pt", InterruptedScenes(), parameters)
    resumed = flow.train_flownet(tmp_path / "resumed.pt", SCENES, parameters).state_dict()
    assert uninterrupted["stages.0.head.weight"].any()
    assert all(torch.equal(uninterrupted[name], resumed[name]) for name in uninterrupted)


def test_an_export_keeps_the_stored_tensor_and_weight_names():
    exported = onnx.load_from_string(flow.export_flownet(flow.load_flownet(FLOWNET_PATH))).graph
    shipped = onnx.load(FLOWNET_PATH).graph
    for field in "input", "output", "initializer":
        actual, expected = (
            [tensor.name for tensor in getattr(graph, field)] for graph in (exported, shipped)
        )
        assert actual == expected
