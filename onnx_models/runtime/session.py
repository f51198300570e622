"""Select an ONNX Runtime execution provider, and run graphs on it."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cleanplate.errors import MachineError
from cleanplate.onnx_models.arrays import Array

GpuLister = Callable[[], list[str]]  # returns the names of the GPUs that OpenCL can use
MEMORY_FIX = "free some memory or lower the quality"


@dataclass(frozen=True)
class Provider:
    """An execution provider of ONNX Runtime."""

    identifier: str  # ONNX Runtime's name for it
    label: str  # for messages
    device_keywords: tuple[str, ...] = ()  # substrings of a `device` value that select it
    options: tuple[tuple[str, str], ...] = ()
    memory_type: str = "cpu"  # ONNX Runtime's name for where an output may stay between graphs


CPU = Provider("CPUExecutionProvider", "CPU")
CUDA = Provider(
    "CUDAExecutionProvider",
    "NVIDIA GPU (CUDA)",
    ("cuda", "nvidia", "geforce", "quadro", "tesla", "rtx", "gtx"),
    # The convolution algorithm must depend on neither timing nor free memory.
    (
        ("cudnn_conv_algo_search", "HEURISTIC"),
        ("cudnn_conv_use_max_workspace", "0"),
        ("use_ep_level_unified_stream", "1"),  # nor on the thread that calls
    ),
    memory_type="cuda",
)
GPU_PROVIDERS = (  # in order of preference
    CUDA,
    Provider("MIGraphXExecutionProvider", "AMD GPU (MIGraphX)", ("radeon", "instinct", "gfx")),
    Provider("DmlExecutionProvider", "GPU (DirectML)", ("directml",)),
    Provider(
        "CoreMLExecutionProvider",
        "Apple GPU (Core ML)",
        ("coreml",),
        options=(("ModelFormat", "MLProgram"), ("MLComputeUnits", "CPUAndGPU")),
    ),
)


@dataclass(frozen=True)
class Runtime:
    """The provider and the number of CPU threads that sessions run on."""

    provider: Provider = CPU
    thread_count: int = 1

    @staticmethod
    def select_device(device: str, threads: int, list_opencl_gpus: GpuLister = list) -> "Runtime":
        """Return the runtime for `device`: "auto", "cpu", "gpu" or part of a device's name.

        "auto" tries CUDA and "gpu" tries every GPU provider. A requested GPU with no working
        provider gives the CPU if `list_opencl_gpus` lists it, and MachineError otherwise.
        """
        requested = device.lower()
        requested_providers = [
            provider
            for provider in GPU_PROVIDERS
            if requested == "gpu" or any(word in requested for word in provider.device_keywords)
        ]
        for provider in [CUDA] if requested == "auto" else requested_providers:
            if _probe_provider(provider):
                return Runtime(provider, threads)
        if requested_providers and not any(
            requested == "gpu" or requested in name.lower() for name in list_opencl_gpus()
        ):
            raise MachineError(
                f"a GPU was asked for (device {device!r}), but neither ONNX Runtime nor OpenCL "
                "finds one: install the graphics driver, or set device to cpu"
            )
        return Runtime(CPU, threads)

    @property
    def is_gpu(self) -> bool:
        """Whether graphs run on a GPU."""
        return self.provider != CPU

    @property
    def name(self) -> str:
        """The device, for messages."""
        return f"{self.provider.label}, through ONNX Runtime"

    @property
    def identity(self) -> str:
        """A cache key: results differ between providers, but not between thread counts."""
        return self.provider.identifier

    def open_session(self, graph: Path | bytes, unsigned_weights: bool = False) -> "Session":
        """Load an ONNX model on the provider, or raise MachineError. It never falls back.

        `unsigned_weights` selects slower 8-bit products that cannot saturate on x86 without VNNI.
        """
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.thread_count
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # a plan would be cached for every input shape
        options.use_deterministic_compute = self.is_gpu  # reductions use atomic adds otherwise
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.x64quantprecision", str(int(unsigned_weights)))
        providers = [(self.provider.identifier, dict(self.provider.options))]
        fix = f"delete {graph.parent}" if isinstance(graph, Path) else "use a valid model file"
        with _translate_errors(self.is_gpu, fix):
            session = onnxruntime.InferenceSession(graph, options, providers, enable_fallback=False)
            # A provider whose libraries fail to load is dropped with only a warning.
            if self.provider.identifier not in session.get_providers():
                raise RuntimeError(f"{self.provider.identifier} did not load")
        return Session(session, self.provider)


@dataclass(frozen=True)
class DeviceTensor:
    """An output that has stayed in the memory of its provider."""

    ort_value: Any
    owner: "Session"  # whose allocator must outlive it


class Session:
    """A loaded graph that any thread may run.

    `input_shapes` maps each input's name to its shape, with None for a dynamic dimension.
    """

    def __init__(self, inference_session: Any, provider: Provider) -> None:
        self._session, self._provider, is_gpu = inference_session, provider, provider != CPU
        # DirectML forbids concurrent runs, and cuBLAS is reproducible on one stream only.
        self._lock = threading.Lock() if is_gpu else nullcontext()
        self.input_shapes: dict[str, list[int | None]] = {
            tensor.name: [size if isinstance(size, int) else None for size in tensor.shape]
            for tensor in inference_session.get_inputs()
        }

    def run_graph(self, inputs: Mapping[str, Array]) -> list[Array]:
        """Return the outputs, in the graph's order, for `inputs` keyed by ONNX input name."""
        with self._lock, _translate_errors(self._provider != CPU, MEMORY_FIX):
            return list(self._session.run(None, inputs))

    def run_bound(
        self, inputs: Mapping[str, Array | DeviceTensor], resident_count: int = 0
    ) -> tuple[list[DeviceTensor], list[Array]]:
        """Run the graph with I/O binding, and return its outputs in two parts.

        The first `resident_count` stay on the device, as inputs for a session of this provider.
        """
        with self._lock, _translate_errors(self._provider != CPU, MEMORY_FIX):
            binding = self._session.io_binding()
            # A binding does not keep its arrays alive.
            arrays = {
                name: np.require(value, requirements="C")
                for name, value in inputs.items()
                if not isinstance(value, DeviceTensor)
            }
            for name, value in inputs.items():
                if isinstance(value, DeviceTensor):
                    binding.bind_ortvalue_input(name, value.ort_value)
                else:
                    binding.bind_cpu_input(name, arrays[name])
            for index, output in enumerate(self._session.get_outputs()):
                memory_type = self._provider.memory_type if index < resident_count else "cpu"
                binding.bind_output(output.name, memory_type)
            binding.synchronize_inputs()
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            outputs = binding.get_outputs()
            resident = [DeviceTensor(value, self) for value in outputs[:resident_count]]
            return resident, [np.array(value.numpy()) for value in outputs[resident_count:]]


@contextmanager
def _translate_errors(is_gpu: bool, cpu_fix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base class
        cause = " ".join(str(error).split())[-160:]
        device, fix = ("GPU", "set device to cpu") if is_gpu else ("CPU", cpu_fix)
        raise MachineError(f"the model failed on the {device} ({cause}): {fix}") from error


def _probe_provider(provider: Provider) -> bool:
    """Return whether `provider` computes a convolution correctly.

    A build lists its providers even without the hardware, the driver or cuDNN.
    """
    import onnxruntime

    if provider.identifier not in onnxruntime.get_available_providers():
        return False
    from cleanplate.onnx_models.runtime.graph import Graph

    if provider == CUDA:
        onnxruntime.preload_dlls()
    graph, ones = Graph(), np.ones((1, 1, 3, 3), np.float32)
    total = graph.add_op("Conv", graph.add_input("x", *ones.shape), ones)
    try:
        session = Runtime(provider).open_session(graph.serialize_model({"total": total}))
        return bool(np.allclose(session.run_graph({"x": ones})[0], ones.size))
    except MachineError:
        return False
