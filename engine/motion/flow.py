"""Dense optical flow for both nodes, from the estimator that the `flow` control selects."""

import threading
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Protocol

import cv2
import xxhash

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import GridField, Image
from cleanplate.errors import CleanplateError, explain_os_error
from cleanplate.onnx_models.flow import classical, learned
from cleanplate.onnx_models.flow.classical import FlowEstimate
from cleanplate.onnx_models.runtime.session import Runtime


class FlowEstimator(Protocol):
    """Estimates flow between grey images (height, width), 0 to 255, that are NaN where masked."""

    is_learned: bool

    @property
    def identity(self) -> str:
        """A cache key for everything that the estimates depend on."""

    def estimate_flow(self, first: Image, second: Image, fast: bool = False) -> FlowEstimate:
        """Return the flow from `first` to `second`. `fast` trades accuracy for time."""


class DisEstimator:
    """Dense inverse search (Kroeger et al., 2016)."""

    is_learned = False
    identity = "dis"

    def estimate_flow(self, first: Image, second: Image, fast: bool = False) -> FlowEstimate:
        """See `FlowEstimator`."""
        return classical.estimate_dis_flow(first, second, fast)


class OnnxEstimator:
    """FlowNet or a studio's model. The session opens at the first estimate."""

    is_learned = True

    def __init__(self, path: Path, context: ExecutionContext) -> None:
        self._path, self._context, self._lock = path, context, threading.Lock()
        try:
            self._graph = path.read_bytes()
        except OSError as error:
            reason = explain_os_error(error)
            raise CleanplateError(f"cannot read the flow model {path}: {reason}") from None

    @property
    def identity(self) -> str:
        """The hash of the model file, and the device."""
        return f"{xxhash.xxh3_128_hexdigest(self._graph)} on {self._runtime.identity}"

    def estimate_flow(self, first: Image, second: Image, fast: bool = False) -> FlowEstimate:
        """See `FlowEstimator`. `fast` has no effect."""
        with self._lock:
            network = self._network
        return network(first, second)

    @cached_property
    def _runtime(self) -> Runtime:
        # One thread, because frames run in parallel instead.
        return Runtime.select_device(self._context.device, 1, list_opencl_gpus)

    @cached_property
    def _network(self) -> Callable[[Image, Image], FlowEstimate]:
        return learned.open_network(self._graph, str(self._path), self._runtime)


def list_opencl_gpus() -> list[str]:
    """Return the names of the OpenCL GPUs. The import is deferred, as Segment runs no kernel."""
    from cleanplate.cl_kernels.discovery import list_gpu_names

    return list_gpu_names()


def create_flow_estimator(name: str, context: ExecutionContext) -> FlowEstimator:
    """Return the estimator for `name`: "auto", "dis", "flownet" or the path of an ONNX file."""
    if name in ("auto", "dis"):  # FlowNet costs more and fills no better
        return DisEstimator()
    return OnnxEstimator(learned.FLOWNET_PATH if name == "flownet" else Path(name), context)


def compute_dense_flow(
    estimator: FlowEstimator, first: Image, second: Image, fast: bool = False
) -> GridField:
    """Return the flow (height, width, 2), in pixels, at the size of `first`."""
    return cv2.resize(estimator.estimate_flow(first, second, fast).flow, first.shape[::-1])
