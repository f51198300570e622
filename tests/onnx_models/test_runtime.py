"""Provider selection, session errors and checkpoint verification."""

import hashlib
import socket

import numpy as np
import onnxruntime
import pytest

from cleanplate.errors import MachineError
from cleanplate.onnx_models.runtime.graph import Graph
from cleanplate.onnx_models.runtime.registry import Checkpoint
from cleanplate.onnx_models.runtime.session import CPU, CUDA, GPU_PROVIDERS, Runtime

_, MIGRAPHX, DIRECTML, COREML = GPU_PROVIDERS


def build_reshape_graph():
    graph = Graph()
    return graph.serialize_model({"y": graph.add_reshape(graph.add_input("x", "count"), 2, 2)})


@pytest.fixture
def provider_states(monkeypatch):
    """Mock the GPU providers: map each to "working", "unloadable", "failing" or "incorrect"."""
    states, session_class = {}, onnxruntime.InferenceSession

    class MockSession(session_class):
        def __init__(self, graph, options, providers, **keywords):
            super().__init__(graph, options, [CPU.identifier], **keywords)
            self.provider = next(p for p in states if p.identifier == providers[0][0])
            assert options.use_deterministic_compute
            assert keywords == {"enable_fallback": False}

        def get_providers(self):
            is_loaded = states[self.provider] != "unloadable"
            return [self.provider.identifier] * is_loaded + [CPU.identifier]

        def run(self, names, inputs):
            if states[self.provider] == "failing":
                raise RuntimeError("no kernel image is available")
            outputs = super().run(names, inputs)
            return [output + (states[self.provider] == "incorrect") for output in outputs]

    monkeypatch.setattr(onnxruntime, "InferenceSession", MockSession)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: [p.identifier for p in (*states, CPU)]
    )
    return states


@pytest.mark.parametrize(
    ("device", "states", "expected"),
    [
        ("gpu", {DIRECTML: "working", CUDA: "working"}, CUDA),
        ("gpu", {CUDA: "unloadable", MIGRAPHX: "working", DIRECTML: "working"}, MIGRAPHX),
        ("gpu", {CUDA: "failing", DIRECTML: "working"}, DIRECTML),
        ("GPU", {COREML: "working"}, COREML),
        ("Radeon", {CUDA: "working", MIGRAPHX: "working"}, MIGRAPHX),
        ("directml", {CUDA: "working", DIRECTML: "working"}, DIRECTML),
        ("CoreML", {COREML: "working"}, COREML),
        ("auto", {CUDA: "working"}, CUDA),
        ("auto", {CUDA: "failing"}, CPU),
        ("auto", {CUDA: "incorrect"}, CPU),
        ("auto", {COREML: "working"}, CPU),
        ("cpu", {CUDA: "working"}, CPU),
    ],
)
def test_the_best_working_provider_is_selected_and_named(provider_states, device, states, expected):
    provider_states.update(states)
    runtime = Runtime.select_device(device, 1)
    assert runtime.provider == expected
    assert runtime.name.startswith(expected.label)


@pytest.mark.parametrize("device", ["gpu", "radeon"])
def test_a_gpu_without_a_provider_is_an_error_unless_opencl_lists_it(provider_states, device):
    assert Runtime.select_device(device, 1, lambda: ["AMD Radeon Pro W7800"]).provider == CPU
    with pytest.raises(MachineError, match="a GPU was asked for"):
        Runtime.select_device(device, 1, list)
    with pytest.raises(MachineError, match="'geforce'"):
        Runtime.select_device("geforce", 1, lambda: ["AMD Radeon Pro W7800"])


def test_identity_depends_on_the_provider_and_not_on_the_thread_count():
    providers = CPU, *GPU_PROVIDERS
    identities = {Runtime(provider, count).identity for provider in providers for count in (1, 8)}
    assert len(identities) == len(providers)


@pytest.mark.parametrize("state", ["unloadable", "failing"])
def test_a_gpu_session_that_fails_does_not_fall_back_to_the_cpu(provider_states, state):
    provider_states[CUDA] = state
    with pytest.raises(MachineError, match=r"^the model failed on the GPU .*: set device to cpu$"):
        Runtime(CUDA).open_session(build_reshape_graph()).run_graph({"x": np.zeros(4, np.float32)})


def test_a_cpu_failure_is_one_line_with_a_suggested_fix(tmp_path):
    with pytest.raises(MachineError, match=r"^the model failed on the CPU .*lower the quality$"):
        Runtime().open_session(build_reshape_graph()).run_graph({"x": np.zeros(3, np.float32)})
    (tmp_path / "truncated.onnx").write_bytes(b"truncated")
    with pytest.raises(MachineError, match="delete"):
        Runtime().open_session(tmp_path / "truncated.onnx")


def test_a_resident_output_is_an_input_of_another_session():
    graph = Graph()
    x = graph.add_input("x", "count")
    model = graph.serialize_model(
        {"twice": graph.add_op("Add", x, x), "minus": graph.add_op("Neg", x)}
    )
    runtime, values = Runtime.select_device("auto", 1), np.arange(8, dtype=np.float32)[::2]
    (twice,), (minus,) = runtime.open_session(model).run_bound({"x": values}, 1)
    _, outputs = runtime.open_session(model).run_bound({"x": twice})
    assert np.array_equal([minus, *outputs], [-values, 4 * values, -2 * values])


def test_weights_are_read_from_a_directory_and_verified(tmp_path, monkeypatch):
    monkeypatch.delattr(socket, "socket")
    checkpoint = Checkpoint("owner/net", "0" * 40, hashlib.sha256(b"weights").hexdigest())
    with pytest.raises(MachineError, match="no weights are in"):
        checkpoint.fetch_file(tmp_path)
    path = tmp_path / "net" / "model.safetensors"
    path.parent.mkdir()
    path.write_bytes(b"weight")
    with pytest.raises(MachineError, match="fails its checksum"):
        checkpoint.fetch_file(tmp_path)
    path.write_bytes(b"weights")
    monkeypatch.setenv("CLEANPLATE_WEIGHTS", str(tmp_path))
    assert checkpoint.fetch_file() == path
